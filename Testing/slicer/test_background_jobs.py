"""The job runner, with real child processes behind a launcher like Slicer's."""

from pathlib import Path

import numpy as np
import psutil
import pytest
import slicer

import lungcad_core as lc


def list_job_directories():
    return list(Path(slicer.app.temporaryPath).glob("lungcad-job-*"))


@pytest.fixture
def panel(app, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    yield app.open_module("NoduleClassifier").panel
    app.wait_until(lambda: not list_job_directories(), 10)


def run_job(app, panel, function, **arguments):
    results = []
    panel.startJob(f"job_examples:{function}", arguments, results.append)
    app.wait_until(lambda: panel.job is None)
    assert not panel.header.jobRow.visible
    return results


def test_scans_and_arrays_travel_both_ways(app, panel):
    hu = np.random.default_rng(0).integers(-1000, 100, (3, 8, 9), np.int16)
    details = lc.ScanDetails(kernel="B70f", thickness_mm=1.5, files=(Path("ä b.dcm"),))
    scan = lc.Scan.from_affine(hu, np.diag([0.7, -0.8, 1.5, 1]), details)
    (result,) = run_job(app, panel, "threshold_scan", scan=scan, above=-500)
    assert np.array_equal(result["mask"], hu > -500) and result["count"] == (hu > -500).sum()
    assert result["scan"].details == details and np.array_equal(result["scan"].ijk_to_lps, scan.ijk_to_lps)


def test_failures_are_shown_and_the_next_job_runs(app, panel, caplog):
    assert run_job(app, panel, "raise_user_error") == []
    assert panel.header.statusLabel.text == "No lung: choose a chest CT."
    assert run_job(app, panel, "raise_memory_error") == []
    assert "stopped unexpectedly" in panel.header.statusLabel.text and "MemoryError: too large" in caplog.text


def test_the_next_job_gets_the_same_process_unless_that_has_died_or_its_gpu_has_failed(app, panel):
    (first,) = run_job(app, panel, "get_process_id")
    assert run_job(app, panel, "raise_user_error") == [] and run_job(app, panel, "get_process_id") == [first]
    assert run_job(app, panel, "raise_gpu_error") == [] and "Choose CPU" in panel.header.statusLabel.text
    (second,) = run_job(app, panel, "get_process_id")
    launcher = psutil.Process(second).parent()
    psutil.Process(second).kill()
    app.wait_until(lambda: launcher.status() == psutil.STATUS_ZOMBIE and not psutil.pid_exists(first), 10)
    assert len({first, second, *run_job(app, panel, "get_process_id")}) == 3


def start_job(app, panel, function):
    panel.startJob(f"job_examples:{function}", {}, pytest.fail)
    app.wait_until(lambda: panel.header.progressBar.value == 25)
    return psutil.Process(int(panel.header.statusLabel.text))


@pytest.mark.parametrize("ending", ["cancel", "close scene"])
def test_progress_shows_and_cancelling_frees_the_process(app, panel, ending):
    child = start_job(app, panel, "report_forever")
    with pytest.raises(lc.LungCADError, match="cancel it"):
        panel.startJob("job_examples:report_forever", {}, pytest.fail)
    app.click_widget(panel.header.cancelButton) if ending == "cancel" else app.close_scene()
    assert panel.job is None and not panel.header.jobRow.visible
    app.wait_until(lambda: not list_job_directories(), 10)
    assert run_job(app, panel, "get_process_id") == [child.pid]


def test_cancelling_work_that_reports_nothing_ends_the_process(app, panel):
    child = start_job(app, panel, "sleep_without_reporting")
    panel.cancelJob()
    app.wait_until(lambda: not child.is_running(), 10)


def test_a_job_cancelled_before_it_starts_ends_too(app, panel):
    panel.startJob("job_examples:sleep_without_reporting", {}, pytest.fail)
    panel.cancelJob()
    app.wait_until(lambda: not list_job_directories(), 30)


def test_a_busy_process_ends_with_slicer_and_leaves_no_scan(app, panel):
    child = start_job(app, panel, "sleep_without_reporting")
    panel.job._worker.process.stdin.close()  # as the system does, however Slicer ends
    child.wait(10)
    assert not list_job_directories()
    panel.cancelJob()
