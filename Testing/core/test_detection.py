"""The search and the 3D outline, on a real scan whose nodules no network has learnt from, and on painted ones."""

import csv
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import lungcad_core as lc
from lungcad_core import samples
from lungcad_core.simulation.scanner import Acquisition, apply_acquisition


@pytest.fixture(scope="module")
def exam(series):
    return lc.analyse(series, lc.Patient(setting="first-screen"), only="nodules")


def crop_scan(scan, point_lps, size_mm=40):
    axial = scan.axial
    radius = np.rint(size_mm / 2 / np.array([axial.steps_mm[0], *axial.pixel_mm])).astype(int)
    low = axial.voxel_at(point_lps) - radius
    high = axial.voxel_at(point_lps) + radius
    corners = np.column_stack([np.arange(low[0], high[0]), np.full((high[0] - low[0], 2), low[1:])])
    return replace(axial, hu=axial.hu[*map(slice, low, high)], origins_lps=axial.point_at(corners))


def paint_balls(*balls, size_mm=64, step_mm=0.8):
    """Plain lung with balls (offset from the centre in mm, diameter, HU), and the point of its centre."""
    count = round(size_mm / step_mm)
    positions_mm = (np.moveaxis(np.indices((count,) * 3), 0, -1)[..., ::-1] - count // 2) * step_mm
    hu = np.full((count,) * 3, -850.0)
    for offset, diameter_mm, density in balls:
        hu[np.linalg.norm(positions_mm - offset, axis=-1) < diameter_mm / 2] = density
    hu = ndimage.gaussian_filter(hu + np.random.default_rng(0).normal(0, 60, hu.shape), 0.7)
    return lc.Scan.from_array(hu, (step_mm,) * 3, step_mm), np.full(3, count // 2 * step_mm)


def test_the_readers_nodules_are_found_unprompted(exam, series_nodules):
    for row in series_nodules:
        nodule = min(exam.nodules, key=lambda item: math.dist(item.centre_lps, row["point_lps"]))
        assert math.dist(nodule.centre_lps, row["point_lps"]) < 5 and nodule.detected and nodule.confidence > 0.5
        assert nodule.volume_mm3 == pytest.approx(float(row["volume_consensus_mm3"]), rel=0.4)
        assert nodule.mass_mg < nodule.volume_mm3 and nodule.pleura_mm < 40 and nodule.fissure_mm < 90
    assert len(exam.nodules) <= 8 and exam.not_searched is None and "Found automatically" in exam.text


def test_a_click_measures_a_nodule_as_the_search_does(exam, series):
    rng = np.random.default_rng(0)
    for nodule in exam.nodules[:3]:
        voxels = np.argwhere(nodule.mask) + [span.start for span in nodule.box]
        for voxel in rng.choice(voxels, 3):
            assert lc.assess_nodule(series, series.point_at(voxel)).volume_mm3 == pytest.approx(
                nodule.volume_mm3, rel=0.05
            )


def test_a_crop_can_be_searched_and_zero_gives_every_candidate(series, series_nodules):
    point = series_nodules[2]["point_lps"]
    scan = crop_scan(series, point)
    listed, candidates = (lc.detect_nodules(scan, np.ones(scan.hu.shape, bool), threshold) for threshold in (None, 0))
    assert math.dist(listed[0].centre_lps, point) < 3 and 10 < listed[0].diameter_mm < 18
    assert len(candidates) >= len(listed) and [item.confidence for item in candidates] == sorted(
        (item.confidence for item in candidates), reverse=True
    )
    with pytest.raises(lc.LungCADError, match="from 0 to 1"):
        lc.detect_nodules(scan, min_confidence=50)


@pytest.mark.parametrize(("thickness_mm", "cause"), [(1, "gapped"), (7.5, "7.5 mm thick")])
def test_gapped_and_thick_slices_are_not_searched(series, thickness_mm, cause):
    details = replace(series.details, thickness_mm=thickness_mm)
    scan = replace(series, hu=series.hu[::3], origins_lps=series.origins_lps[::3], details=details)
    with pytest.raises(lc.LungCADError, match=f"cannot be searched.*{cause}"):
        lc.detect_nodules(scan)
    result = lc.analyse(scan)
    assert "cannot be searched" in result.text and "No nodule was found" not in result.text and result.patterns


def test_the_command_searches_when_it_has_no_point(demo_scan, tmp_path, lungcad):
    result = lungcad("nodule", samples.demo_scan_path(), "--out", tmp_path, "--json")
    assert math.dist(result["nodules"][0]["centre_lps"], samples.DEMO_NODULE_LPS) < 3 and len(result["nodules"]) <= 3
    with (tmp_path / "nodules.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["confidence"]) > 0.9
    assert "The automatic search found" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_touching_nodules_stay_apart():
    scan, centre = paint_balls(((0, 0, 0), 12, 20), ((10.5, 0, 0), 10, 20))
    for offset, diameter_mm in (((0, 0, 0), 12), ((10.5, 0, 0), 10)):
        assert lc.assess_nodule(scan, centre + offset).volume_mm3 == pytest.approx(np.pi / 6 * diameter_mm**3, rel=0.35)


def test_a_large_ground_glass_nodule_is_outlined_whole():
    scan, centre = paint_balls(((0, 0, 0), 30, -600))
    nodule = lc.assess_nodule(scan, centre + 5)
    assert nodule.volume_mm3 == pytest.approx(np.pi / 6 * 30**3, rel=0.25) and nodule.type == "non-solid"


def test_suspicion_does_not_fall_as_a_lesion_grows():
    scans = (paint_balls(((0, 0, 0), size, 30), size_mm=100, step_mm=1) for size in (6, 10, 16, 24, 32, 45, 60))
    suspicions = [lc.assess_nodule(*scan).suspicion for scan in scans]
    assert suspicions == sorted(suspicions) and suspicions[-1] > 0.95


@pytest.mark.parametrize("core_mm", [0, 8])
def test_a_sharp_kernel_changes_neither_type_nor_solid_part(core_mm):
    soft, centre = paint_balls(((0, 0, 0), 18, -560), ((0, 0, 0), core_mm, 30))
    acquisition = Acquisition(sharpness=2.5, noise_hu=90)
    hu = apply_acquisition(torch.tensor(soft.hu)[None], 0.8, acquisition, torch.Generator().manual_seed(0))
    sharp = replace(soft, hu=hu[0].short().numpy())
    mask = np.linalg.norm(np.indices(soft.hu.shape) * 0.8 - centre[0], axis=0) < 9
    expected, actual = (lc.assess_outline(scan, mask) for scan in (soft, sharp))
    assert actual.type == expected.type and (actual.type == "non-solid") == (core_mm == 0)
    assert (actual.dense_part_mm, expected.dense_part_mm) == pytest.approx((core_mm, core_mm), abs=0.5)


def test_the_solid_part_leaves_out_a_vessel():
    vessel = (((along, 5.5, 0), 1.8, 150) for along in np.arange(-14, 14, 0.7))
    (plain, centre), (crossed, _) = (
        paint_balls(((0, 0, 0), 20, -620), *more, ((0, -2, 0), 7, 30)) for more in ((), vessel)
    )
    without, beside = (lc.assess_nodule(scan, centre) for scan in (plain, crossed))
    assert without.solid_volume_mm3 == pytest.approx(np.pi / 6 * 7**3, rel=0.35)
    assert beside.solid_volume_mm3 == pytest.approx(without.solid_volume_mm3, rel=0.05)


@pytest.mark.parametrize(
    ("inside", "proposed"),
    [([((0, 0, 0), 10, 700)], True), ([((0, 0, 0), 12, -80)], True), ([((5.5, 0, 0), 4, 700)], False), ([], False)],
    ids=["central calcium", "fat", "eccentric calcium", "plain"],
)
def test_a_benign_pattern_is_proposed_and_changes_no_advice_by_itself(inside, proposed):
    scan, centre = paint_balls(((0, 0, 0), 17, 30), *inside)
    nodule = lc.assess_nodule(scan, centre)
    assert (nodule.proposed_appearance == "benign-pattern") == proposed
    (guidance,) = lc.advise_nodules(scan, [nodule], lc.Patient(setting="first-screen"), corrections=[{"lobe": "RUL"}])
    assert guidance.advice[0].result == "4B" and any("would then say: 1" in note for note in guidance.notes) == proposed


def test_most_vessels_on_one_slice_are_refused_and_the_nodules_are_not(series, series_nodules):
    def is_accepted(plane, point):
        try:
            return bool(
                lc.assess_nodule(replace(series, hu=series.hu[[plane]], origins_lps=series.origins_lps[[plane]]), point)
            )
        except lc.NoNoduleError:
            return False

    assert all(is_accepted(series.voxel_at(row["point_lps"])[0], row["point_lps"]) for row in series_nodules)
    vessels = lc.segment_anatomy(series).vessels[30:110:8]
    thick = np.argwhere(ndimage.binary_erosion(vessels, np.ones((1, 4, 4)))) * (8, 1, 1) + (30, 0, 0)
    clicks = np.random.default_rng(0).choice(thick, 40)
    assert np.mean([is_accepted(voxel[0], series.point_at(voxel)) for voxel in clicks]) < 0.35
