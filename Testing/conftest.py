"""Fixtures for all tests. Real data comes from the folder in LUNGCAD_DATA."""

import csv
import json
import os
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

import lungcad_core as lc
from lungcad_core import samples
from lungcad_core.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

LONGEST_FIRST = (
    "test_package",
    "test_follow_up",
    "test_nodules",
    "test_paper_pattern_experiments",
    "test_quality",
    "test_documented_examples",
    "test_patterns",
    "test_detection",
    "test_paper_nodule_methods",
    "test_released_files",
    "test_site_check",
    "test_nodule_scenes",
)
"""A worker takes a whole file. These start first, so that none is left to run alone at the end."""


def pytest_collection_modifyitems(items):
    rank = {name: index for index, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail if any test is skipped, but for want of a GPU.")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", ()) if reporter and session.config.option.no_skips else ()
    if any("gpu" not in getattr(report, "keywords", ()) for report in skipped):
        reporter.write_line("\nTests were skipped, and --no-skips allows that only for want of a GPU.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("LUNGCAD_DATA"):
        pytest.skip("set LUNGCAD_DATA to the folder of real CT data")
    return Path(os.environ["LUNGCAD_DATA"]).resolve()


@pytest.fixture(scope="session")
def series_folder(data, tmp_path_factory):
    """LIDC-IDRI-0003 as DICOM files, with its annotation XML. Do not change it."""
    directory = tmp_path_factory.mktemp("series")
    with tarfile.open(data / "scans/LIDC-IDRI-0003.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "LIDC-IDRI-0003"


@pytest.fixture(scope="session")
def series(series_folder):
    return lc.load_scan(series_folder)


@pytest.fixture(scope="session")
def series_nodules(data):
    """The series' three four-reader nodules: rows of the readers' table, each with `point_lps`."""
    with (data / "scans/nodules.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["scan"] == "LIDC-IDRI-0003" and row["readers"] == "4"]
    return [row | {"point_lps": tuple(float(row[f"{axis}_mm"]) for axis in "LPS")} for row in rows]


@pytest.fixture(scope="session")
def demo_scan(data):
    """Downloaded on first use, and so only for those who have asked for the tests on real data."""
    return lc.load_scan(samples.demo_scan_path())


@pytest.fixture(scope="session")
def phantom():
    return samples.phantom()


@pytest.fixture(scope="session")
def lungcad():
    """Run the command in this process. With --json the parsed output comes back; with `fails`, the message."""

    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        if fails:
            return result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run
