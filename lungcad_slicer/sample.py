"""The job behind the sample button."""

from typing import Any

from lungcad_core.errors import LungCADError
from lungcad_core.progress import Progress
from lungcad_core.samples import DEMO_NODULE_LPS, demo_scan_path, phantom


def fetch_sample(progress: Progress) -> dict[str, Any]:
    """The demo scan's `path` or, as hospital networks often forbid downloads, a generated `scan`; and a `nodule`."""
    progress(0, "Fetching the sample CT (35 MB, once)…")
    try:
        return {"path": demo_scan_path(), "nodule": DEMO_NODULE_LPS}
    except LungCADError:
        chest = phantom()
        return {"scan": chest.scan, "nodule": chest.nodules_lps[0]}
