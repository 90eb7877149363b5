"""From a click to an outlined, measured and rated nodule."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_writer import reorient_scan, write_series, write_volume
from hypothesis import given, settings
from hypothesis import strategies as st
from released_files import STORED
from scipy import ndimage
from scipy.spatial.distance import pdist

import lungcad_core as lc
from lungcad_core.learning.evaluation import compute_auc
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.nodule.paper.trials import run_slice_trials
from lungcad_core.samples import DEMO_NODULE_LPS


@pytest.fixture(scope="module")
def ball(phantom):
    return lc.assess_nodule(phantom.scan, phantom.nodules_lps[0])


def add_ball(scan, centre_lps, diameter_mm, hu):
    """`scan` with a noisy ball in it."""
    axes = np.ogrid[tuple(map(slice, scan.hu.shape))]
    steps = (scan.steps_mm[0], *scan.pixel_mm)
    squared_mm = sum(
        ((axis - index) * mm) ** 2 for axis, index, mm in zip(axes, scan.index_at(centre_lps), steps, strict=True)
    )
    values = scan.hu.copy()
    inside = squared_mm < (diameter_mm / 2) ** 2
    values[inside] = np.random.default_rng(0).normal(hu, 15, inside.sum())
    return replace(scan, hu=values)


def test_balls_of_known_size(phantom):
    for point, diameter_mm in zip(phantom.nodules_lps, phantom.nodule_diameters_mm, strict=True):
        nodule = lc.assess_nodule(phantom.scan, point)
        assert (nodule.long_axis_mm, nodule.short_axis_mm) == pytest.approx((diameter_mm,) * 2, abs=1.2)
        assert nodule.volume_mm3 == pytest.approx(np.pi / 6 * diameter_mm**3, rel=0.25)
        assert nodule.centre_lps == pytest.approx(point, abs=1)
        assert (nodule.type, nodule.calcified, nodule.spiculated) == ("solid", False, False)
        assert nodule.suspicion_range[0] < nodule.suspicion < nodule.suspicion_range[1]


def test_the_demo_nodule_is_outlined_and_high(demo_scan):
    nodule = lc.assess_nodule(demo_scan, DEMO_NODULE_LPS)
    assert nodule.reading == "high" and 26 < nodule.long_axis_mm < 36
    assert nodule.volume_mm3 == pytest.approx(6709, rel=0.15)


def test_the_series_nodules_match_the_readers_wherever_the_click_falls(series, series_nodules):
    rng = np.random.default_rng(0)
    for row in series_nodules:
        nodule = lc.assess_nodule(series, row["point_lps"])
        assert nodule.volume_mm3 == pytest.approx(float(row["volume_consensus_mm3"]), rel=0.22)
        assert nodule.long_axis_mm == pytest.approx(float(row["diameter_mm"]), rel=0.2)
        for voxel in rng.choice(np.argwhere(nodule.mask_on(series)), 5):
            again = lc.assess_nodule(series, series.point_at(voxel))
            assert again.suspicion == pytest.approx(nodule.suspicion, abs=0.02)
            assert again.volume_mm3 == pytest.approx(nodule.volume_mm3, rel=0.03)


@pytest.mark.parametrize("tissue", ["air", "lung", "vessel", "wall and mediastinum"])
def test_other_clicks_are_seldom_nodules(demo_scan, tissue):
    scan = replace(demo_scan, hu=demo_scan.hu[30:80], origins_lps=demo_scan.origins_lps[30:80])
    lung = lc.segment_lungs(scan) > 0
    region = {
        "air": ~lung & (scan.hu < -950),
        "lung": lung & (scan.hu < -750),
        "vessel": ndimage.minimum_filter(lung, (1, 7, 7)) & (scan.hu > -250),
        "wall and mediastinum": ~lung & (scan.hu > -150),
    }[tissue]
    voxels = np.unravel_index(np.random.default_rng(0).choice(np.flatnonzero(region), 20), region.shape)
    nodules, refused = lc.assess_points(scan, [("", point) for point in scan.point_at(np.transpose(voxels))])
    assert len(nodules) <= (2 if tissue == "vessel" else 1)
    assert "No nodule" in refused[0]["message"]


def test_clicks_in_bowel_gas_are_no_nodules(demo_scan):
    axial = demo_scan.axial
    body = np.array([ndimage.binary_fill_holes(plane > -400) for plane in axial.hu[20:45:3]])
    # A released model's mask, so that the sampled clicks do not change with the shipped one.
    lungs = lc.segment_lungs(axial, STORED / "0.2.0/models/lungs.safetensors")
    gas = body & (axial.hu[20:45:3] < -800) & ~ndimage.maximum_filter(lungs[20:45:3] > 0, (1, 3, 3))
    voxels = np.random.default_rng(0).choice(np.argwhere(gas), 20) * (3, 1, 1) + (20, 0, 0)
    nodules, _ = lc.assess_points(axial, [("", point) for point in axial.point_at(voxels)])
    assert len(nodules) <= 1 and all(item.is_doubtful for item in nodules)


@pytest.mark.parametrize("diameter_mm", [40, 60])
def test_a_mass_is_measured_and_high(series, diameter_mm):
    nodule = lc.assess_nodule(add_ball(series, (-75, 35, -190), diameter_mm, 35), (-70, 30, -190))
    assert nodule.long_axis_mm == pytest.approx(diameter_mm, rel=0.12)
    assert nodule.reading == "high" and nodule.suspicion > 0.5 and "mass" in " ".join(nodule.notes)


@pytest.mark.parametrize("off_centre_mm", [0, 11])
def test_a_cavitating_nodule_is_outlined_whole_and_solid(series, off_centre_mm):
    cavitating = add_ball(add_ball(series, (-70, -30, -160), 26, 35), (-70, -30, -160), 18, -950)
    nodule = lc.assess_nodule(cavitating, (-70 + off_centre_mm, -30, -160))
    assert nodule.long_axis_mm == pytest.approx(26, abs=2.5)
    assert nodule.volume_mm3 == pytest.approx(np.pi / 6 * 26**3, rel=0.2)
    assert (nodule.type, nodule.reading) == ("solid", "high") and "cavity" in " ".join(nodule.notes)


def test_a_mass_too_shapeless_for_the_outline_network_is_still_measured(series):
    lungs = lc.segment_lungs(series)
    hu = series.hu.copy()
    filled = (lungs == 1) & (np.arange(512)[:, None] < 270) & (np.abs(series.origins_lps[:, 2, None, None] + 170) < 40)
    hu[filled] = np.random.default_rng(0).normal(-60, 60, filled.sum())
    nodule = lc.assess_nodule(replace(series, hu=hu), (-75, -30, -170))
    assert nodule.reading == "high" and nodule.long_axis_mm > 60


@pytest.mark.parametrize("direction", [(1, 0, 0), (0, 0, 1), (2, 2, 1)])
def test_a_straight_vessel_is_no_nodule(direction):
    positions_mm = np.moveaxis(np.indices((64, 96, 96)), 0, -1) * (1, 0.7, 0.7) - (32, 33.6, 33.6)
    distance_mm = np.linalg.norm(np.cross(positions_mm, direction / np.linalg.norm(direction)), axis=-1)
    hu = ndimage.gaussian_filter(np.where(distance_mm < 3.5, 40.0, -850), 0.6) + np.random.default_rng(0).normal(
        0, 20, distance_mm.shape
    )
    with pytest.raises(lc.NoNoduleError):
        lc.assess_nodule(lc.Scan.from_array(hu, (0.7, 0.7, 1)), (33.6, 33.6, 32))


def test_density_sets_the_type_and_calcium_lowers_suspicion(phantom):
    point = phantom.nodules_lps[1]
    ground_glass, solid, calcified_nodule = (
        lc.assess_nodule(add_ball(phantom.scan, point, 11, hu), point) for hu in (-620, 30, 900)
    )
    assert (ground_glass.type, ground_glass.solid_mm, solid.type) == ("non-solid", 0, "solid")
    assert calcified_nodule.calcified and not solid.calcified and calcified_nodule.suspicion < solid.suspicion


def test_a_subsolid_nodule_of_6_mm_is_never_low(ball):
    faint = replace(ball, suspicion=0.001, long_axis_mm=6.0)
    assert faint.reading == "low"
    assert faint.reviewed(type="non-solid").reading == "intermediate"
    assert replace(faint, long_axis_mm=5.0).reviewed(type="part-solid").reading == "low"


@settings(max_examples=8)
@given(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))
def test_orientation_changes_nothing(phantom, ball, order, flips):
    scan = reorient_scan(phantom.scan, order, flips)
    nodule = lc.assess_nodule(scan, phantom.nodules_lps[0])
    assert (nodule.suspicion, nodule.volume_mm3) == pytest.approx((ball.suspicion, ball.volume_mm3))
    assert np.array_equal(scan.to_axial(nodule.mask_on(scan)), ball.mask_on(phantom.scan))


@given(st.integers(0, 1000), st.floats(0.4, 1))
def test_the_long_axis_is_the_farthest_centres_plus_a_pixel(seed, pixel_mm):
    mask = np.pad(np.random.default_rng(seed).random((1, 9, 14)) < 0.3, ((0, 0), (20, 20), (20, 20)))
    nodule = lc.assess_outline(lc.Scan.from_array(np.where(mask, 0, -850), (pixel_mm, pixel_mm, 1)), mask)
    assert nodule.long_axis_mm == pytest.approx((pdist(np.argwhere(mask[0])).max() + 1) * pixel_mm, abs=0.051)
    long, short = (np.subtract(*ends) for ends in (nodule.long_axis_lps, nodule.short_axis_lps))
    assert long @ short == pytest.approx(0, abs=1e-6) and 0 < nodule.short_axis_mm <= nodule.long_axis_mm


def test_one_slice_or_a_gap_gives_a_diameter_but_no_volume(phantom):
    scan = phantom.scan
    for slices in ([60], np.arange(0, 96, 4), np.delete(np.arange(96), 61)):
        nodule = lc.assess_nodule(
            replace(scan, hu=scan.hu[slices], origins_lps=scan.origins_lps[slices]), phantom.nodules_lps[0]
        )
        assert nodule.volume_mm3 is None and nodule.long_axis_mm == pytest.approx(18, abs=1.2)


def test_an_outline_and_a_stored_nodule_give_the_same_result(phantom, ball):
    mask = ball.mask_on(phantom.scan)
    assert lc.assess_outline(phantom.scan, mask).to_dict() == ball.to_dict() | {"confidence": None}
    assert lc.Nodule.from_dict(json.loads(json.dumps(ball.to_dict())), phantom.scan, mask).to_dict() == ball.to_dict()
    with pytest.raises(lc.LungCADError, match="empty"):
        lc.assess_outline(phantom.scan, mask & False)
    with pytest.raises(lc.LungCADError, match="outside the scan"):
        lc.assess_nodule(phantom.scan, (-88, -112, 150))


def test_an_outline_of_several_nodules_is_refused(phantom):
    first, second = (lc.assess_nodule(phantom.scan, point).mask_on(phantom.scan) for point in phantom.nodules_lps)
    with pytest.raises(lc.LungCADError, match="2 different labels"):
        lc.assess_outline(phantom.scan, first + 2 * second)
    with pytest.raises(lc.LungCADError, match="2 pieces"):
        lc.assess_outline(phantom.scan, first | second)
    first[np.argwhere(first)[first.sum() // 2, 0]] = False
    assert (
        lc.assess_outline(phantom.scan, 3 * first).volume_mm3
        < lc.assess_nodule(phantom.scan, phantom.nodules_lps[0]).volume_mm3
    )


def test_held_out_nodules_are_found_outlined_and_ranked(data):
    everything = NoduleSet.load(data)
    nodules = everything.select_rows(np.flatnonzero(everything.task("clear")[0])[::14])
    folds = nodules.get_numeric_column("fold")
    model = lc.load_model("nodule")
    trials = run_slice_trials(nodules, lambda row: model.select_member(folds[row]))
    assert trials["found"].mean() > 0.95 and trials["dice"].mean() > 0.87
    assert compute_auc(nodules.task("clear")[1], trials["suspicion"]) > 0.9


def test_the_command_takes_every_kind_of_point_and_names_no_patient(phantom, ball, tmp_path, lungcad):
    directory = write_series(tmp_path / "Secret Name", phantom.scan, ConvolutionKernel="<b>B30")
    out = tmp_path / "out"
    point = {"label": "=1+1 <i>", "position": phantom.nodules_lps[1]}
    (tmp_path / "p.mrk.json").write_text(json.dumps({"markups": [{"controlPoints": [point]}]}))
    points = (
        "--at",
        "88,112,150",
        "--ras",
        "-88,-112,150",
        "--voxel",
        "110,140,60",
        "--markups",
        tmp_path / "p.mrk.json",
    )
    result = lungcad("nodule", directory, *points, "--out", out, "--json")
    assert [item["suspicion"] for item in result["nodules"][:3]] == pytest.approx([ball.suspicion] * 3)
    assert result["nodules"] == json.loads((out / "result.json").read_text())["nodules"]
    labels = sitk.ReadImage(str(out / "nodules.seg.nrrd"))
    assert np.array_equal(sitk.GetArrayViewFromImage(labels) == 1, ball.mask_on(phantom.scan))
    assert labels[labels.TransformPhysicalPointToIndex(point["position"])] == 4
    assert list(csv.DictReader((out / "nodules.csv").open()))[3]["name"] == "'=1+1 <i>"
    report = (out / "report.html").read_text()
    assert report.count("<image") == 12 and "<i>" not in report and "<b>B30" not in report
    for file in out.iterdir():
        assert b"secret" not in file.read_bytes().lower() and b"19500607" not in file.read_bytes()


def test_a_miss_or_an_unwritable_directory_is_one_message(phantom, tmp_path, lungcad):
    path = write_volume(tmp_path / "scan.nii", phantom.scan)
    assert "No nodule" in lungcad(
        "nodule", path, "--at", "5,5,5", "--at", "88,112,150", "--out", tmp_path / "a", fails=True
    )
    result = json.loads((tmp_path / "a/result.json").read_text())
    assert (len(result["nodules"]), len(result["refused"])) == (1, 1)
    assert "Cannot write" in lungcad("nodule", path, "--at", "88,112,150", "--out", path / "under a file", fails=True)
