"""An output directory holds the complete results of one scan."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from dicom_writer import write_volume
from released_files import STORED

import lungcad_core as lc
from lungcad_core.imaging.description import compute_scan_digest
from lungcad_core.reporting import outputs

NODULE_FILES = {"nodules.seg.nrrd", "nodules.csv", "report.html"}
PATTERN_FILES = {"patterns.seg.nrrd", "lobes.seg.nrrd", "regions.csv", "report.html"}


@pytest.fixture(scope="module")
def scan(phantom):
    middle = phantom.scan.voxel_at(phantom.nodules_lps[0])[0]
    part = slice(middle - 6, middle + 7)
    details = lc.ScanDetails(series_uid="1.2.3")
    return replace(phantom.scan, hu=phantom.scan.hu[part], origins_lps=phantom.scan.origins_lps[part], details=details)


@pytest.fixture(scope="module")
def other_scan(scan):
    """Another patient, whom a careless de-identification gave the same series UID."""
    return replace(scan, hu=scan.hu + 1)


@pytest.fixture(scope="module")
def analyses(scan, phantom):
    nodule = replace(lc.assess_nodule(scan, phantom.nodules_lps[0]), name="<!--/nodules-->")
    return {"nodules": [nodule], "patterns": lc.map_patterns(scan)}


def read_contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def read_result(directory):
    result = json.loads((directory / "result.json").read_bytes())
    assert {file.name for file in directory.iterdir()} == {*result["files"], "result.json"}
    return result | {"files": {name for name in result["files"] if name[0] != "."}}


@pytest.mark.parametrize("order", [("nodules", "patterns"), ("patterns", "nodules", "nodules")])
def test_one_analysis_after_the_other_equals_both_at_once(scan, analyses, tmp_path, caplog, order):
    lc.write_outputs(scan, tmp_path / "both", **analyses)
    for name in order:
        lc.write_outputs(scan, tmp_path / "in turn", **{name: analyses[name]})
    assert read_result(tmp_path / "in turn") == read_result(tmp_path / "both") and not caplog.text
    assert (tmp_path / "in turn/report.html").read_bytes() == (tmp_path / "both/report.html").read_bytes()


def test_the_commands_share_a_directory_even_if_its_report_was_deleted(lungcad, scan, phantom, tmp_path):
    path = write_volume(tmp_path / "scan.nrrd", scan)
    output_directory = tmp_path / "out"
    lungcad("nodule", path, "--at", ",".join(map(str, phantom.nodules_lps[0])), "--out", output_directory)
    (output_directory / "report.html").unlink()
    lungcad("ild", path, "--out", output_directory)
    result = read_result(output_directory)
    assert len(result["nodules"]) == 1 and result["files"] == NODULE_FILES | PATTERN_FILES
    assert (output_directory / "report.html").read_text("utf-8").count('aria-label="Sagittal"') == 1


def test_another_scans_results_are_replaced_only_with_overwrite_and_then_whole(scan, other_scan, analyses, tmp_path):
    lc.write_outputs(scan, tmp_path, nodules=analyses["nodules"])
    before = read_contents(tmp_path)
    with pytest.raises(lc.LungCADError, match=r"another scan.*--overwrite"):
        lc.write_outputs(other_scan, tmp_path, patterns=analyses["patterns"])
    assert read_contents(tmp_path) == before
    lc.write_outputs(other_scan, tmp_path, patterns=analyses["patterns"], overwrite=True)
    result = read_result(tmp_path)
    assert "nodules" not in result and result["files"] == PATTERN_FILES


@pytest.mark.parametrize("name", ["nodules.csv", "nodules.seg.nrrd", "report.html", "result.json"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_foreign_or_edited_file_is_replaced_only_with_overwrite(scan, analyses, tmp_path, name, edited):
    if edited:
        lc.write_outputs(scan, tmp_path, nodules=analyses["nodules"])
    with (tmp_path / name).open("ab") as file:
        file.write(b" ")
    before = read_contents(tmp_path)
    with pytest.raises(lc.LungCADError, match=name):
        lc.write_outputs(scan, tmp_path, nodules=analyses["nodules"])
    assert read_contents(tmp_path) == before
    lc.write_outputs(scan, tmp_path, nodules=analyses["nodules"], overwrite=True)
    assert read_contents(tmp_path)[name] != before[name]


def test_an_edited_file_of_the_other_analysis_stays_and_is_still_guarded(scan, analyses, tmp_path):
    lc.write_outputs(scan, tmp_path, nodules=analyses["nodules"])
    (tmp_path / "nodules.csv").write_text("my comments")
    lc.write_outputs(scan, tmp_path, patterns=analyses["patterns"])
    with pytest.raises(lc.LungCADError, match="edited"):
        lc.write_outputs(scan, tmp_path, nodules=[])
    assert (tmp_path / "nodules.csv").read_text() == "my comments"


@pytest.mark.parametrize(
    ("command", "edited"), [(["ild"], "regions.csv"), (["nodule", "--at=88,112,150"], "nodules.csv")]
)
def test_a_released_directory_keeps_its_pictures_and_its_edits(lungcad, tmp_path, command, edited):
    output_directory = shutil.copytree(STORED / "results", tmp_path / "out")
    os.utime(output_directory / "result.json")
    later = (output_directory / "result.json").stat().st_mtime + 60
    (output_directory / edited).write_text("my comments")
    os.utime(output_directory / edited, (later, later))
    arguments = command[0], STORED / "scan.nrrd", *command[1:], "--out", output_directory
    before = read_contents(output_directory)
    assert edited in lungcad(*arguments, fails=True) and before.items() <= read_contents(output_directory).items()
    lungcad(*arguments, "--overwrite")
    nodules = read_result(output_directory)["nodules"]
    report = (output_directory / "report.html").read_text("utf-8")
    assert report.count('label="Sagittal"') == len(nodules) > 0 and report.count('label="Axial, S') == 3


def test_no_earlier_report_stays_when_every_point_is_refused(lungcad, scan, analyses, tmp_path):
    path = write_volume(tmp_path / "scan.nrrd", scan)
    output_directory = tmp_path / "out"
    lungcad("nodule", path, "--at", "88,112,150", "--out", output_directory)
    lungcad("nodule", path, "--at", "5,5,150", "--out", output_directory, fails=True)
    result = read_result(output_directory)
    assert (result["nodules"], len(result["refused"]), result["files"]) == ([], 1, {"report.html"})
    assert "<image" not in (output_directory / "report.html").read_text("utf-8")


def test_files_of_unknown_origin_are_neither_removed_nor_mixed_in(scan, other_scan, analyses, tmp_path):
    lc.write_outputs(scan, tmp_path, nodules=analyses["nodules"])
    (tmp_path / "result.json").unlink()
    with pytest.raises(lc.LungCADError, match=r"nodules\.csv"):
        lc.write_outputs(other_scan, tmp_path, patterns=analyses["patterns"])
    assert {file.name for file in tmp_path.glob("[!.]*")} == NODULE_FILES


def test_a_run_that_fails_changes_nothing_and_can_be_repeated(scan, analyses, tmp_path, monkeypatch):
    lc.write_outputs(scan, tmp_path, **analyses)
    before = read_contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(outputs, "write_table", lambda *_: 1 / 0)
        lc.write_outputs(scan, tmp_path, patterns=analyses["patterns"])
    assert read_contents(tmp_path) == before
    lc.write_outputs(scan, tmp_path, patterns=analyses["patterns"])
    assert read_result(tmp_path)["files"] == NODULE_FILES | PATTERN_FILES


def test_a_cohort_and_a_single_scan_never_share_a_directory(scan, other_scan, analyses, tmp_path):
    path = write_volume(tmp_path / "scan.nrrd", scan)
    (case,) = lc.run_cohort([path], tmp_path / "cohort", search=False)
    for directory in (tmp_path / "cohort", tmp_path / "cohort" / case.case_id):
        with pytest.raises(lc.LungCADError, match="cohort's results"):
            lc.write_outputs(other_scan, directory, nodules=analyses["nodules"])
    lc.write_outputs(other_scan, tmp_path / "single", nodules=analyses["nodules"])
    with pytest.raises(lc.LungCADError, match="other results"):
        lc.run_cohort([path], tmp_path / "single")


def test_of_two_concurrent_runs_for_different_scans_exactly_one_succeeds(scan, other_scan, analyses, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        futures = {
            item: pool.submit(lc.write_outputs, item, tmp_path, nodules=analyses["nodules"])
            for item in (scan, other_scan)
        }
    (written_scan,) = (item for item, future in futures.items() if not future.exception())
    assert any("another scan" in str(future.exception()) for future in futures.values())
    assert read_result(tmp_path)["scan_digest"] == compute_scan_digest(written_scan)
