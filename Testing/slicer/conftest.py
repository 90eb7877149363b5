import gc
import sys

import harness
import numpy as np
import pytest

sys.path += map(str, [*harness.list_module_directories(), harness.TESTING / "desktop"])


class SlicerTests(pytest.Module):
    """A test file here may import `slicer`, `qt` and the modules' packages at its top: Slicer is started first."""

    def collect(self):
        if command := harness.find_setup_command():
            pytest.skip(f"The Slicer harness needs: {command}", allow_module_level=True)
        harness.get_application()
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return SlicerTests.from_parent(parent, path=module_path)


@pytest.fixture(scope="session", autouse=True)
def result_caches():
    """The networks and the registration run once for each input."""
    from core.network_cache import cache_method, install_caches

    from lungcad_core.imaging.registration import compute_alignment
    from lungcad_core.nodule.assessment import assess_nodule

    cached_assessment = cache_method(lambda model, scan, point: assess_nodule(scan, point, model), 50)
    cached_alignment = cache_method(lambda _, scan, prior: compute_alignment(scan, prior), 8)
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_caches(monkeypatch)
        monkeypatch.setattr(
            "lungcad_core.exam.session_nodules.assess_nodule",
            lambda scan, point, model: cached_assessment(model, scan, point),
        )
        for module_name in ("jobs", "session_prior"):
            target = f"lungcad_core.exam.{module_name}.compute_alignment"
            monkeypatch.setattr(target, lambda scan, prior, progress: cached_alignment(None, scan, prior))
        gc.freeze()  # Or each collection would traverse all of torch, VTK and Qt.
        yield


@pytest.fixture
def app(monkeypatch):
    """Slicer, just started with every module of this checkout. See harness/user.py for what it can do."""
    monkeypatch.setattr("lungcad_slicer.quality.DELAY_MS", 10**9)  # Or every test would start a job.
    monkeypatch.setattr("lungcad_slicer.jobs.startWorker", lambda: None)  # Only a job starts the worker process.
    with harness.get_application().run_session(harness.list_module_directories()) as user:
        yield user


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Jobs run in this process when events are next processed. Returns the list of their requests."""
    from harness.in_process_job import InProcessJob

    monkeypatch.setattr("lungcad_slicer.jobs.Job", InProcessJob)
    monkeypatch.setattr(InProcessJob, "requests", [])
    return InProcessJob.requests


@pytest.fixture
def volume(app, phantom):
    """The generated chest, loaded and shown."""
    from lungcad_slicer.ct import addVolume

    volume_node = addVolume(phantom.scan, "Chest")
    app.process_events()
    return volume_node


@pytest.fixture
def nodules_ras(phantom):
    return np.multiply(phantom.nodules_lps, [-1, -1, 1])


@pytest.fixture
def reader(app, volume):
    """Someone at the Nodule Classifier, with `volume` open."""
    from nodule_reading import Reader

    return Reader(app)
