"""What users stored with each release opens whole, and gives the answers that it gave then."""

import json
import shutil

import numpy as np
import pytest
from released_files import (
    NODULES_LPS,
    PATTERN_POINTS_LPS,
    RELEASE_DIRECTORIES,
    assert_contains,
    load_answers,
    query_collection,
    query_nodule_model,
    query_pattern_model,
    read_rows,
    read_voxels,
)

import lungcad_core as lc

MODELS = {release: load_answers("models", release) for release in RELEASE_DIRECTORIES}


def parametrize_models(prefix):
    pairs = [(release, name) for release, models in MODELS.items() for name in models if name.startswith(prefix)]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.fixture(params=RELEASE_DIRECTORIES)
def release(request):
    return request.param


@pytest.fixture
def site(release, tmp_path):
    ignore = shutil.ignore_patterns(*RELEASE_DIRECTORIES)
    return shutil.copytree(RELEASE_DIRECTORIES[release], tmp_path / "site", ignore=ignore)


@pytest.fixture
def scan(site):
    return lc.load_scan(site / "scan.nrrd")


@pytest.fixture
def lobes(site):
    return read_voxels(site / "results/lobes.seg.nrrd")


@pytest.fixture
def lungs(lobes):
    return np.uint8([0, 1, 1, 1, 2, 2])[lobes]


def get_model_path(site, name):
    return site / "models" / f"{name}.safetensors"


def compute_overlap(first, second):
    """The fraction of voxels labelled in either array that have the same label in both."""
    return (first == second)[(first > 0) | (second > 0)].mean()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_collection_keeps_its_rois_pixels_labels_and_history(release, site, lungcad, tmp_path):
    actual = query_collection(site / "site.lungcad", lungcad, tmp_path / "export")
    assert_contains(actual, load_answers("collection", release)["site"])
    assert actual["consensus"] == load_answers("collection", release)["site"]["consensus"]


def test_a_readers_copy_merges_back(release, site):
    with lc.RoiCollection.open(site / "site.lungcad") as rois:
        rois.merge(site / "copy.lungcad")
        expected = load_answers("collection", release)["merged"]
        assert (rois.consensus(), rois.labels("Reader D")) == (expected["consensus"], expected["labels"])
        assert rois.agreement().kappa == pytest.approx(expected["kappa"])


def test_a_collection_still_knows_its_scan_and_its_patients(site, scan):
    with lc.RoiCollection.open(site / "site.lungcad") as rois:
        scan_rois = rois.rois(scan)
        assert len(scan_rois) == 7 and rois.add(scan, PATTERN_POINTS_LPS[1], lobe="RML") == scan_rois[1].id
        later = lc.Scan.from_array(scan.hu + 1, (1.6, 1.6, 5))
        added = rois.add(later, PATTERN_POINTS_LPS[0], lobe="RUL", patient="phantom-1")
        for reader in ("Reader A", "Reader B"):
            rois.label(added, reader, "normal")
    with lc.RoiCollection.open(site / "site.lungcad") as rois:
        assert rois.roi(added).patient == scan_rois[0].patient and rois.consensus()[added] == "normal"


@parametrize_models("")
def test_a_model_keeps_its_card(release, site, lungcad, name):
    (card,) = lungcad("models", get_model_path(site, name), "--json")["models"]
    assert_contains(card, MODELS[release][name]["card"])


@parametrize_models("ild-")
def test_a_pattern_model_gives_the_same_answers(release, site, scan, lungs, name):
    assert_contains(
        query_pattern_model(get_model_path(site, name), scan, lungs), MODELS[release][name]["answers"], tolerance=0.02
    )


@parametrize_models("nodule-")
def test_a_nodule_model_gives_the_same_ratings(release, site, scan, name):
    actual = query_nodule_model(get_model_path(site, name), scan, has_all_ratings=name == "nodule-lungcad")
    assert_contains(actual, MODELS[release][name]["answers"], tolerance=0.01)


def test_a_nodule_model_still_outlines_from_a_click(release, site, scan):
    nodules = [lc.assess_nodule(scan, point, model=get_model_path(site, "nodule-lungcad")) for point in NODULES_LPS]
    pixel_mm = 1.6
    assert_contains(
        [nodule.long_axis_mm for nodule in nodules], MODELS[release]["nodule-lungcad"]["long_axes_mm"], pixel_mm
    )


def test_a_lung_model_finds_the_same_lungs(site, scan, lungs):
    assert compute_overlap(lc.segment_lungs(scan, model=get_model_path(site, "lungs")), lungs) > 0.98


def test_a_lobe_model_finds_the_same_lobes(site, scan, lungs, lobes):
    assert compute_overlap(lc.estimate_lobes(scan, lungs, model=get_model_path(site, "lobes")), lobes) > 0.98


def test_a_result_directory_takes_a_new_analysis_of_its_scan(site, lungcad):
    directory = site / "results"
    before = read_files(directory)
    lungcad("nodule", site / "scan.nrrd", "--at", "88,112,150", "--out", directory)
    after = read_files(directory)
    old, new = (json.loads(files["result.json"]) for files in (before, after))
    assert new["scan_digest"] == old["scan_digest"] and len(new["nodules"]) == 1
    assert after.keys() - {"result.json"} == set(new["files"]) - {"result.json"}
    assert_contains(new["patterns"], old["patterns"])
    assert all(after[name] == before[name] for name in ("patterns.seg.nrrd", "lobes.seg.nrrd", "regions.csv"))
    assert old["patterns"]["model"]["version"].encode() in after["report.html"]


def test_a_result_directory_supplies_user_lobes(site, scan, lobes):
    stored = json.loads((site / "results/result.json").read_bytes())["patterns"]["regions"]
    actual = lc.map_patterns(scan, lobes=site / "results/lobes.seg.nrrd")
    assert np.array_equal(actual.lobes, lobes)
    for name in ("lungs", "RUL", "RML", "RLL", "LUL", "LLL"):
        region = actual.regions[name]
        expected_ml = stored[name]["volume_ml"] + stored[name].get("vessel_ml", 0)  # 0.1.0 counted vessels as lung.
        assert region.volume_ml + region.vessel_ml == pytest.approx(expected_ml, rel=0.01)


def test_a_cohort_grows_and_keeps_its_earlier_cases(site, lungcad):
    directory = site / "cohort"
    manifest = site / "more.csv"
    before = read_files(directory / "P-01")
    manifest.write_text("case_id,scan\nP-02,scan.nrrd\n")
    lungcad("batch", manifest, "--out", directory, "--no-search")
    assert read_files(directory / "P-01") == before
    assert {row["case_id"] for row in read_rows(site / "cohort.sources.csv")} == {"P-01", "P-02"}


def test_a_cohort_is_run_again_from_its_manifest(site, lungcad):
    directory = site / "cohort"
    before = read_rows(directory / "cohort.csv")
    manifest = site / "manifest.csv"
    assert "P-02" in lungcad("batch", manifest, "--out", directory, "--jobs", 1, "--no-search", fails=True)
    after = read_rows(directory / "cohort.csv")
    assert [(row["case_id"], row["status"]) for row in after] == [("P-01", "ok"), ("P-02", "failed")]
    assert before[0].keys() <= after[0].keys()
    assert "Right upper" in [row["name"] for row in read_rows(directory / "nodules.csv")]


def test_a_reviewed_result_directory_keeps_its_review_beside_a_new_map(lungcad, tmp_path):
    directory = shutil.copytree(RELEASE_DIRECTORIES["0.2.0"] / "reviewed", tmp_path / "reviewed")
    before = json.loads((directory / "result.json").read_bytes())
    lungcad("ild", RELEASE_DIRECTORIES["0.2.0"] / "scan.nrrd", "--out", directory)
    after = json.loads((directory / "result.json").read_bytes())
    assert any(nodule["accepted"] for nodule in before["nodules"])
    assert_contains(after["nodules"], before["nodules"])
