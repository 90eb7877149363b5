"""The manual's Python examples run, and so do those of each release. Slicer's are in test_released_scenes.py."""

import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from dicom_writer import write_series
from distributed import LocalCluster
from released_files import NODULES_LPS, STORED, list_examples, read_rows

import lungcad_core as lc
from lungcad_core.ild.paper.classifiers import PatternCnn
from lungcad_core.learning.classifier import Run


@pytest.fixture(scope="module")
def example_globals(tmp_path_factory):
    """The names that the manual uses without defining them."""
    stored = lc.load_scan(STORED / "scan.nrrd", thickness_mm=5)
    scan, prior = (
        lc.load_scan(write_series(tmp_path_factory.mktemp("series"), replace(stored, hu=hu), StudyDate=date))
        for hu, date in ((stored.hu, "20210101"), (stored.hu + 1, "20200101"))
    )
    nodule = lc.assess_nodule(scan, NODULES_LPS[0])
    return {"lc": lc, "scan": scan, "prior": prior, "nodule": nodule, "point_on_prior_lps": NODULES_LPS[0]}


@contextmanager
def start_loopback_cluster(**slurm_options):
    """Stands in for dask_jobqueue's SLURMCluster, so its options go unchecked."""
    with LocalCluster(
        n_workers=0, processes=False, host="127.0.0.1", protocol="tcp://", dashboard_address=None
    ) as cluster:
        yield SimpleNamespace(scheduler_address=cluster.scheduler_address, scale=lambda jobs: cluster.scale(1))


@pytest.mark.parametrize("code", list_examples(console=False))
def test_an_example_runs(code, example_globals, request, tmp_path, monkeypatch):
    if "demo_scan_path" in code:
        request.getfixturevalue("demo_scan")
    (tmp_path / "scans").mkdir()
    shutil.copy(STORED / "scan.nrrd", tmp_path / "scans")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=start_loopback_cluster))
    monkeypatch.setattr(PatternCnn, "fit", partial(PatternCnn.fit, run=Run(effort=0.005)))  # Or it takes minutes.

    exec(code.replace('"/shared/', '"'), dict(example_globals))

    if "run_cohort" in code:  # It records a failure and does not raise it.
        (table,) = tmp_path.glob("*/cohort.csv")
        assert [row["status"] for row in read_rows(table)] == ["ok"]
