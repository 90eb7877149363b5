"""Cohorts: finding the cases, carrying on past bad ones, reruns, and a cluster that loses a worker."""

import csv
import errno
import gc
import json
import os
import shutil
import threading
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import pydicom
import pytest
from dask_cluster import start_cluster, wait_until
from dicom_writer import write_series, write_volume
from released_files import STORED
from simulated_priors import crop_slices
from threadpoolctl import threadpool_limits

import lungcad_core as lc
from lungcad_core.anatomy.structures import StructureModel
from lungcad_core.cohort import run as cohort
from lungcad_core.cohort.cases import find_cases
from lungcad_core.ild.stacks import SparseStackModel
from lungcad_core.learning.model_file import find_model, read_model, write_model
from lungcad_core.parallel import run_tasks

NAMES = ("Smith John", "Müller Zoë")


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def write_manifest(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def run_in_this_process(monkeypatch):
    """Starting workers takes seconds. test_parallel.py and test_released_files.py start local ones."""

    def run_locally(function, tasks, jobs, scheduler, *arguments):
        return run_tasks(function, tasks, jobs, scheduler, *arguments) if scheduler else map(function, tasks)

    monkeypatch.setattr(cohort, "run_tasks", run_locally)


@pytest.fixture(autouse=True)
def freeze_garbage_collector():
    """Each case collects garbage, which would otherwise walk all that the test session holds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def single_thread(monkeypatch):
    """Here and in workers, so that sums are made in one order."""
    import torch

    before = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(before)


@pytest.fixture
def scans(phantom, tmp_path):
    """A folder of two thin scans, each through one of the phantom's nodules."""
    for name, point in zip(NAMES, phantom.nodules_lps, strict=True):
        plane = phantom.scan.voxel_at(point)[0]
        (tmp_path / "scans" / name).mkdir(parents=True)
        write_volume(tmp_path / "scans" / name / f"{name}.nrrd", crop_slices(phantom.scan, slice(plane - 3, plane + 4)))
    return tmp_path / "scans"


def test_bad_cases_are_recorded_and_no_name_leaks(lungcad, scans, tmp_path):
    (scans / "Jones Ann.nii.gz").write_bytes(b"not an image")
    (scans / "Brown Bob/Brown CT").mkdir(parents=True)
    (scans / "Brown Bob/Brown CT/Brown 1.dcm").write_bytes(b"cut short")
    (scans / "Green.nhdr").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9 9 9\nencoding: raw\ndata file: Gus Green Jr.raw\n"
    )
    output_directory = tmp_path / "out"
    assert "4 of 6 cases failed" in lungcad("batch", scans, tmp_path / "White", "--out", output_directory, fails=True)
    rows = read_table(output_directory / "cohort.csv")
    sources = read_table(tmp_path / "out.sources.csv")
    assert [row["status"] for row in rows] == ["failed"] * 3 + ["ok"] * 2 + ["failed"]
    assert "truncated" in rows[0]["cause"] and "does not exist" in rows[-1]["cause"]
    assert [row["case_id"] for row in sources] == [row["case_id"] for row in rows]
    assert "Brown 1.dcm" in sources[0]["problem"]
    alone = lc.map_patterns(lc.load_scan(sources[3]["path"]))
    assert float(rows[3]["normal_percent"]) == pytest.approx(alone.percent["normal"], abs=1e-4)
    assert (output_directory / "index.html").read_text(encoding="utf-8").count("data:image/jpeg") == 2
    for file in (file for file in output_directory.rglob("*") if file.is_file()):
        content = str(file.relative_to(output_directory)).encode() + file.read_bytes()
        for name in ("Smith", "Müller", "Jones", "Brown", "Green", "Jr.raw", "White", str(tmp_path)):
            assert name.encode() not in content, file


def test_a_rerun_does_only_what_has_changed(lungcad, scans, tmp_path):
    def get_skipped(*options):
        cases = lungcad("batch", scans, "--out", scans / "out", "--json", "--no-search", *options)["cases"]
        return [case["skipped"] for case in cases]

    assert get_skipped() == [False, False]
    first = (scans / "out/cohort.csv").read_bytes()
    assert get_skipped() == [True, True]
    assert (scans / "out/cohort.csv").read_bytes() == first
    file = scans / NAMES[0] / f"{NAMES[0]}.nrrd"
    scan = lc.load_scan(file)
    write_volume(file, replace(scan, hu=scan.hu + 1))
    assert get_skipped("--overwrite") == [True, False]
    (scans / "out" / read_table(scans / "out/cohort.csv")[0]["case_id"] / "regions.csv").unlink()
    assert get_skipped() == [False, True]
    card, arrays = read_model(find_model("ild"))
    write_model(tmp_path / "ours.safetensors", replace(card, name="ours"), arrays)
    assert get_skipped("--model", tmp_path / "ours.safetensors") == [False, False]


def test_a_users_table_is_never_deleted_and_is_replaced_only_when_told(lungcad, scans, tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    user_table = write_manifest(output_directory / "nodules.csv", "mine")
    for _ in range(2):
        lungcad("batch", scans / NAMES[0], "--out", output_directory, "--no-search")
    points = write_manifest(scans / "list.csv", f"scan,L,P,S\n{NAMES[0]}/{NAMES[0]}.nrrd,88,112,150")
    assert (
        "nodules.csv" in lungcad("batch", points, "--out", output_directory, fails=True)
        and user_table.read_text() == "mine"
    )
    lungcad("batch", points, "--out", output_directory, "--overwrite", "--no-search")
    assert len(read_table(user_table)) == 1
    write_manifest(output_directory / "cohort.csv", "edited")
    assert "cohort.csv" in lungcad("batch", points, "--out", output_directory, fails=True)


@pytest.mark.parametrize(("second", "cause"), [("damaged.nrrd", ""), (f"{NAMES[1]}/{NAMES[1]}.nrrd", "Another scan")])
def test_a_finished_case_outlives_a_failed_rerun_and_a_namesake(scans, tmp_path, second, cause):
    output_directory = tmp_path / "out"
    first = f"{NAMES[0]}/{NAMES[0]}.nrrd"
    (scans / "damaged.nrrd").write_bytes(b"cut short")
    lc.run_cohort([write_manifest(scans / "list.csv", f"case_id,scan\nP-01,{first}")], output_directory, search=False)
    before = read_files(output_directory / "P-01")
    lc.run_cohort([write_manifest(scans / "list.csv", f"case_id,scan\nP-01,{second}")], output_directory)
    assert read_files(output_directory / "P-01") == before
    (row,) = read_table(output_directory / "cohort.csv")
    assert row["status"] == "failed" and cause in row["cause"] and "earlier run" in row["cause"]
    assert not row.get("normal_percent") and "data:image" not in (output_directory / "index.html").read_text("utf-8")
    assert [row["path"] for row in read_table(tmp_path / "out.sources.csv")] == [
        str(scans / second),
        str(scans / first),
    ]


def test_a_read_only_parent_sends_the_sources_to_the_cache(lungcad, scans, tmp_path, monkeypatch):
    """The tests may run as root, whom permissions do not stop, so a read-only mount is simulated."""
    output_directory = tmp_path / "mount/out"
    output_directory.mkdir(parents=True)
    open_file = os.open

    def open_outside_mount(path, flags, *arguments, **options):
        if flags & os.O_CREAT and Path(path).parent == output_directory.parent:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open_file(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_outside_mount)
    monkeypatch.setenv("LUNGCAD_CACHE", str(tmp_path / "cache"))
    output = lungcad("batch", scans / NAMES[0], "--out", output_directory, "--no-search")
    (sources_path,) = tmp_path.rglob("*.sources.csv")
    assert sources_path.is_relative_to(tmp_path / "cache") and str(sources_path) in output
    assert [row["status"] for row in read_table(output_directory / "cohort.csv")] == ["ok"]
    assert NAMES[0] in read_table(sources_path)[0]["path"]


def test_a_released_cohort_has_its_paths_moved_out(tmp_path):
    output_directory = shutil.copytree(STORED / "cohort", tmp_path / "out")
    (output_directory / "cohort.csv").touch()
    first = read_table(output_directory / "sources.csv")[0]
    lc.run_cohort([write_manifest(tmp_path / "list.csv", "case_id,scan\nP-03,absent.nii")], output_directory)
    assert not (output_directory / "sources.csv").exists() and first in read_table(tmp_path / "out.sources.csv")


def test_exports_follow_a_scan_that_is_deidentified(phantom, tmp_path):
    directory = write_series(tmp_path / "dicom", crop_slices(phantom.scan, slice(58, 62)))
    (case,) = lc.run_cohort([directory], tmp_path / "out", dicom=True, search=False)
    assert lc.run_cohort([directory], tmp_path / "out", dicom=True, search=False)[0].skipped
    for changes in ({"PatientName": "Subject^One"}, {"PatientName": "Subject^Two", "SeriesInstanceUID": "1.2.99"}):
        for file in directory.iterdir():
            header = pydicom.dcmread(file)
            header.update(changes)
            header.save_as(file)
        lc.run_cohort([directory], tmp_path / "out", dicom=True, search=False)
        exports = (tmp_path / "out" / case.case_id).glob("*.dcm")
        assert [pydicom.dcmread(file).PatientName for file in exports] == [changes["PatientName"]] * 2


def test_links_are_followed_even_into_a_store_of_nameless_files(scans, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    (scans / NAMES[0] / f"{NAMES[0]}.nrrd").rename(store / "3fa9")
    (scans / NAMES[0] / "ct.nrrd").symlink_to(store / "3fa9")
    (scans / "list.csv").symlink_to(write_manifest(store / "77b1", f"scan\n.\\{NAMES[0]}\\ct.nrrd"))
    (case,) = lc.run_cohort(
        [scans / "list.csv", scans / NAMES[0] / "ct.nrrd", scans / NAMES[0]], tmp_path / "out", search=False
    )
    assert not case.cause


def test_each_zip_file_in_a_folder_is_a_case(phantom, tmp_path):
    directory = write_series(tmp_path / "dicom", crop_slices(phantom.scan, slice(58, 62)))
    (tmp_path / "scans").mkdir()
    for name in ("a.zip", "b.ZIP"):
        with zipfile.ZipFile(tmp_path / "scans" / name, "w") as archive:
            for file in directory.iterdir():
                archive.write(file, file.name)
    assert [case.cause for case in lc.run_cohort([tmp_path / "scans"], tmp_path / "out", search=False)] == ["", ""]


def test_a_manifest_states_the_true_orientation(phantom, tmp_path):
    scan = crop_slices(phantom.scan, slice(28, 32))
    write_volume(tmp_path / "true.nrrd", scan)
    write_volume(tmp_path / "turned.nrrd", replace(scan, hu=scan.hu[:, ::-1, ::-1]))
    text = "scan,orientation\ntrue.nrrd,\nturned.nrrd,RAS"
    true, turned = lc.run_cohort([write_manifest(tmp_path / "list.csv", text)], tmp_path / "out", search=False)
    regions = [read_table(tmp_path / "out" / case.case_id / "regions.csv") for case in (true, turned)]
    assert regions[0] == regions[1]


def test_a_manifest_carries_ids_points_and_history(lungcad, scans, phantom, tmp_path):
    first, second = (f"{name}\\{name}.nrrd" for name in NAMES)
    (scans / "list.csv").write_text(
        "Our cohort\n\nCase ID;Path;L;P;S;Setting;Age\n"
        f"P-01;{first};88,0;112;150;First screen;61\n;;;;;;\nP-02;{second};;;;;\n",
        encoding="utf-8-sig",
    )
    cases = lungcad("batch", scans / "list.csv", "--out", tmp_path / "out", "--no-search", "--json")["cases"]
    assert [(case["case_id"], case["nodules"]) for case in cases] == [("P-01", 1), ("P-02", None)]
    (nodule,) = read_table(tmp_path / "out/nodules.csv")
    assert float(nodule["long_axis_mm"]) == pytest.approx(phantom.nodule_diameters_mm[0], abs=2)
    assert (nodule["case_id"], nodule["advice"][0], nodule["guideline_confirmed"]) == ("P-01", "4", "False")

    (scans / "list.csv").write_text(f"case_id,scan,L,P,S\nP-01,{first},160,30,150\n", encoding="utf-8")
    assert "No nodule was found" in lungcad("batch", scans / "list.csv", "--out", tmp_path / "out", fails=True)
    assert [row["case_id"] for row in read_table(tmp_path / "out.sources.csv")] == ["P-01", "P-02"]


def test_a_case_is_compared_with_its_prior_and_follows_it(phantom, tmp_path):
    plane = phantom.scan.voxel_at(phantom.nodules_lps[0])[0]
    scan = crop_slices(phantom.scan, slice(plane - 5, plane + 6))
    write_series(tmp_path / "now", scan, StudyDate="20210301")
    write_series(tmp_path / "Smith", scan, StudyDate="20200301", PatientID="ANOTHER")

    def run_case(prior, insist):
        text = f"case_id,scan,L,P,S,prior,insist\nA,now,88,112,150,{prior},{insist}"
        return lc.run_cohort([write_manifest(tmp_path / "list.csv", text)], tmp_path / "out", search=False)[0]

    assert "another patient ID" in (cause := run_case("Smith", "").cause) and "insist column" in cause
    assert (cause := run_case("Jones", "").cause).startswith("The prior:") and "Jones" not in cause
    assert not run_case("Smith", "yes").cause
    (row,) = read_table(tmp_path / "out/cohort.csv")
    (nodule,) = read_table(tmp_path / "out/nodules.csv")
    assert (row["prior_days"], nodule["days"], row["dominant_growth"]) == ("365", "365", nodule["growth"])
    assert float(row["normal_change_points"]) == float(row["dominant_diameter_change_mm"]) == 0
    assert not any(b"Smith" in content or b"20200301" in content for content in read_files(tmp_path / "out").values())
    assert run_case("Smith", "yes").skipped and not run_case("", "").skipped


def test_the_table_and_the_page_lead_with_what_matters(lungcad, phantom, tmp_path):
    write_volume(tmp_path / "whole.nrrd", phantom.scan)
    write_volume(tmp_path / "flat.nrrd", crop_slices(phantom.scan, slice(50, 51)))
    points = "".join("A,whole.nrrd,{},{},{},first-screen\n".format(*point) for point in phantom.nodules_lps[::-1])
    manifest_path = write_manifest(tmp_path / "list.csv", f"case_id,scan,L,P,S,setting\n{points}B,flat.nrrd,,,,")
    lungcad("batch", manifest_path, "--out", tmp_path / "out", "--no-search", "--features")
    (row, flat) = read_table(tmp_path / "out/cohort.csv")
    (small, large) = read_table(tmp_path / "out/nodules.csv")
    assert (row["dominant_name"], row["dominant_lobe"]) == (large["name"], large["lobe"])
    assert row["category"] == large["category"] != small["category"] and row["category_confirmed"] == "False"
    regions = {region["region"]: region for region in read_table(tmp_path / "out/A/regions.csv")}
    assert (row["LLL_volume_ml"], row["normalised_perc15_hu"], row["fibrosis_peripheral_percent"]) == (
        regions["LLL"]["volume_ml"],
        regions["lungs"]["normalised_perc15_hu"],
        regions["peel"]["fibrosis_percent"],
    )
    assert (row["quality"], flat["category"], flat["LLL_volume_ml"]) == ("", "", "")
    assert "single_slice" in flat["quality"]
    page = (tmp_path / "out/index.html").read_text("utf-8")
    assert page.index("B/report.html") < page.index("A/report.html")

    assert float(large["ibsi_morph_vol"]) == pytest.approx(float(large["volume_mm3"]), rel=0.1)
    exact = json.loads((tmp_path / "out/A/result.json").read_bytes())["nodules"][1]["radiomics"]["features"]
    assert {name: float(large[f"ibsi_{name}"]) for name in exact} == pytest.approx(exact, rel=1e-6)


def test_each_dicom_study_is_one_case_and_keeps_its_id(series, tmp_path):
    def write_image(directory, index, study):
        header = pydicom.dcmread(series.details.files[index])
        header.StudyInstanceUID = study
        (tmp_path / directory).mkdir(parents=True)
        header.save_as(tmp_path / directory / "IM1")

    write_image("A/study/localizer", 0, "1.1")
    write_image("A/study/ct", 1, "1.1")
    (alone,) = find_cases([tmp_path], tmp_path / "out")
    write_image("B/2019", 2, "1.2")
    write_image("B/2020", 3, "1.3")
    shutil.copytree(tmp_path / "B/2020", tmp_path / "B/copy")
    cases = find_cases([tmp_path, tmp_path / "B/2019"], tmp_path / "out")
    assert [case.path.relative_to(tmp_path).as_posix() for case in cases] == ["A/study", "B/2019", "B/2020", "B/copy"]
    assert cases[0] == alone


def test_no_scan_is_kept_from_one_case_to_the_next(phantom, tmp_path, monkeypatch):
    for owner, name in ((SparseStackModel, "label_stack"), (StructureModel, "divide")):  # Without the tests' cache.
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    files = [
        write_volume(tmp_path / f"{plane}.nrrd", crop_slices(phantom.scan, slice(plane, plane + 2)))
        for plane in range(40, 46)
    ]
    traced_sizes = []

    def record_memory(fraction, message):
        traced_sizes.append(tracemalloc.get_traced_memory()[0])

    cohort.run_cohort(files[:1], tmp_path / "warm", search=False)
    tracemalloc.start()
    try:
        cohort.run_cohort(files, tmp_path / "out", progress=record_memory, search=False)
    finally:
        tracemalloc.stop()
    assert traced_sizes[-1] - traced_sizes[2] < phantom.scan.hu[:2].nbytes


def test_a_cluster_that_loses_a_worker_gives_the_local_results(lungcad, phantom, tmp_path, single_thread):
    files = [
        write_volume(tmp_path / f"{plane}.nrrd", crop_slices(phantom.scan, slice(plane, plane + 2)))
        for plane in range(30, 60, 6)
    ]
    local = tmp_path / "local"
    shared = tmp_path / "shared"
    finished_at_death = []
    lungcad("batch", *files, "--out", local, "--no-search")
    with start_cluster(tmp_path) as (address, workers):

        def kill_worker():
            wait_until(lambda: list(shared.glob("*/case.json")))
            workers[0].kill()
            finished_at_death.extend(shared.glob("*/case.json"))

        killer = threading.Thread(target=kill_worker)
        killer.start()
        lungcad("batch", *files, "--out", shared, "--scheduler", address, "--no-search")
        killer.join()
    assert 0 < len(finished_at_death) < len(files)
    names = [
        sorted(file.relative_to(output_directory) for file in output_directory.rglob("*") if file.is_file())
        for output_directory in (local, shared)
    ]
    assert names[0] == names[1]
    for name in names[0]:
        assert (local / name).read_bytes() == (shared / name).read_bytes(), name
