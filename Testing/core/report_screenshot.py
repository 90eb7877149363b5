"""Take the picture of the demo scan's report: `python Testing/core/report_screenshot.py`. Needs Chromium."""

import subprocess
import tempfile
from pathlib import Path

import lungcad_core as lc
from lungcad_core.samples import demo_scan_path

PICTURE = Path(__file__).resolve().parents[2] / "Resources" / "Screenshots" / "report.png"


def run_chromium(directory, *options):
    """Open the folder's report.html, with a profile of its own and without the network."""
    isolation_options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command = ["chromium", *isolation_options, f"--user-data-dir={Path(directory, 'profile')}", *options, "report.html"]
    subprocess.run(command, cwd=directory, capture_output=True, check=True, timeout=120)


if __name__ == "__main__":
    exam = lc.analyse(lc.load_scan(demo_scan_path()), lc.Patient(setting="first-screen"))
    with tempfile.TemporaryDirectory() as results:
        lc.write_exam(exam, results)
        run_chromium(results, "--hide-scrollbars", "--window-size=1000,900", f"--screenshot={PICTURE}")
