"""Lungs, lobes, the pattern map and its quantities."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_writer import reorient_scan, write_series, write_volume
from hypothesis import given, settings
from hypothesis import strategies as st
from released_files import STORED
from scipy import ndimage

import lungcad_core as lc
from lungcad_core.anatomy.names import LOBES
from lungcad_core.ild.fine_tuning import tune_pattern_model
from lungcad_core.ild.simulated_rois import simulated_rois
from lungcad_core.imaging.volume_files.segmentations import Segment, write_segmentation
from lungcad_core.learning.evaluation import compute_dice
from lungcad_core.patterns import PATTERNS
from lungcad_core.training.patterns.evaluation import evaluate_opacities


def select_slices(scan, selection):
    return replace(scan, hu=scan.hu[selection], origins_lps=scan.origins_lps[selection])


@pytest.fixture(scope="module")
def phantom_map(phantom):
    return lc.map_patterns(phantom.scan)


@pytest.fixture(scope="module")
def gapped(phantom):
    scan = select_slices(phantom.scan, slice(None, None, 6))
    return scan, lc.map_patterns(scan)


def test_the_phantoms_lungs_and_painted_patterns_are_found(phantom, phantom_map):
    assert min(compute_dice(phantom_map.lungs == side, phantom.lungs == side) for side in (1, 2)) > 0.95
    for value, name in enumerate(PATTERNS, 1):
        assert compute_dice(phantom_map.labels == value, phantom.patterns == value) > 0.6, name


def test_regions_add_up(phantom, phantom_map):
    regions = phantom_map.regions
    assert sum(phantom_map.percent.values()) == pytest.approx(100)
    assert regions["lungs"].volume_ml == pytest.approx(np.count_nonzero(phantom_map.labels) * 0.8 * 0.8 * 2.5 / 1000)
    for region_names in (("right", "left"), LOBES, ("upper", "middle", "lower"), ("peel", "core")):
        for name in PATTERNS:
            assert sum(regions[region_name].ml[name] for region_name in region_names) == pytest.approx(
                regions["lungs"].ml[name]
            )
    core = [ndimage.distance_transform_edt(plane, 0.8) > 10 for plane in phantom_map.lungs > 0]
    assert regions["core"].volume_ml == pytest.approx(np.count_nonzero(phantom_map.labels * core) * 1.6 / 1000)
    assert regions["RML"].mean_hu == pytest.approx(
        phantom.scan.hu[(phantom_map.lobes == 2) & (phantom_map.trees == 0)].mean()
    )
    assert regions["upper"].percent["emphysema"] > regions["lower"].percent["emphysema"]


def test_densitometry_is_strict_at_its_limits():
    values = [
        -1000,
        -980,
        -951,
        -950,
        -949,
        -920,
        -900,
        -880,
        -870,
        -860,
        -850,
        -840,
        -820,
        -800,
        -700,
        -600,
        -599,
        -400,
        -250,
        -100,
    ]
    hu = np.full((1, 40, 40), -850)
    mask = np.zeros((1, 40, 40), bool)
    hu[0, 18:22, 18:23] = np.reshape(values, (4, 5))
    mask[0, 18:22, 18:23] = True
    model = STORED / "0.2.0/models/ild-starter.safetensors"  # One that labels these few pixels as lung tissue.
    lungs = lc.map_patterns(lc.Scan.from_array(hu, (0.7, 0.7, 1)), mask, model=model).regions["lungs"]
    assert (lungs.laa950_percent, lungs.haa_percent, lungs.perc15_hu, lungs.mean_hu) == pytest.approx(
        (15, 10, -950.15, -760.95)
    )
    assert lungs.volume_ml is None


def test_real_opacities_beat_thresholds(data):
    for figure in evaluate_opacities(data, "ild"):
        assert figure.value > max(figure.baseline, 0.55), figure


def test_kernel_changes_little_and_bowel_gas_is_not_lung(data):
    sharp, soft = (lc.map_patterns(lc.load_scan(path)) for path in sorted(data.glob("scans/gapped/LungDx*")))
    assert sharp.percent == pytest.approx(soft.percent, abs=2)
    scan = lc.load_scan(data / "scans/gapped/CPTAC-LSCC-C3N-00247.nii.gz")
    result = lc.map_patterns(scan)
    assert result.regions["lungs"].fibrosis_percent < 2
    assert not result.lungs[0, :200].any() and np.count_nonzero(result.lungs[-1]) < 10


def test_a_ct_with_no_lung_is_refused(series):
    with pytest.raises(lc.NoLungError, match="no lung"):
        lc.map_patterns(select_slices(series, slice(0, 5)))


def test_gapped_slices_estimate_the_volume_and_part_of_a_lung_gives_sides_only(phantom, phantom_map, gapped):
    assert gapped[1].regions["lungs"].volume_ml == pytest.approx(phantom_map.regions["lungs"].volume_ml, rel=0.04)
    assert "estimates" in gapped[1].notes[0]
    partial = lc.map_patterns(select_slices(phantom.scan, slice(40, 50)))
    assert partial.lobes is None and set(partial.regions) == {"lungs", "right", "left", "peel", "core"}


@settings(max_examples=6)
@given(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))
def test_orientation_changes_nothing(gapped, order, flips):
    scan = reorient_scan(gapped[0], order, flips)
    result = lc.map_patterns(scan)
    assert np.array_equal(scan.to_axial(result.labels), gapped[1].labels)
    assert np.array_equal(scan.to_axial(result.lobes), gapped[1].lobes)


@pytest.mark.parametrize("value", [0, -1024, -3024])
def test_a_frame_changes_nothing(gapped, value):
    scan = replace(gapped[0], hu=np.pad(gapped[0].hu, ((0, 0), (31, 90), (7, 50)), constant_values=value))
    assert np.array_equal(lc.map_patterns(scan).labels[:, 31:-90, 7:-50], gapped[1].labels)


@pytest.mark.parametrize("value", [-1024, -2000, -3024, 0])
def test_padding_that_cuts_the_lung_is_never_lung(gapped, value):
    outside = np.hypot(*np.ogrid[-150:150, -200:200]) > 140
    result = lc.map_patterns(replace(gapped[0], hu=np.where(outside, np.int16(value), gapped[0].hu)))
    assert gapped[1].lungs[:, outside].any() and not result.lungs[:, outside].any()


def test_users_lobes_are_understood_however_they_are_numbered(gapped, tmp_path):
    scan, expected = gapped
    names = [
        f"lung_{level}_lobe_{side}"
        for side, levels in (("right", "upper middle lower"), ("left", "upper lower"))
        for level in levels.split()
    ]
    all_organs = np.array([0, 12, 13, 14, 10, 11], np.uint8)[expected.lobes] + 3 * (scan.hu > 200).view(np.uint8) * (
        expected.lobes == 0
    )
    for value, name in enumerate(names, 1):
        write_volume(tmp_path / f"{name}.nii.gz", scan, (expected.lobes == value).view(np.uint8))
    reoriented_scan = reorient_scan(scan, (0, 2, 1), (True, True, False))
    lobe_inputs = {
        "lungmask": np.array([0, 3, 4, 5, 1, 2])[expected.lobes],
        "all organs, on another grid": write_volume(
            tmp_path / "all.nrrd", reoriented_scan, reoriented_scan.from_axial(all_organs)
        ),
        "directory": tmp_path,
        "named": write_segmentation(
            tmp_path / "a.seg.nrrd", scan, (6 - expected.lobes) % 6, [Segment(n, (1, 0, 0)) for n in names[::-1]], ""
        ),
    }
    for kind, lobes in lobe_inputs.items():
        result = lc.map_patterns(scan, lobes=lobes)
        assert np.array_equal(result.lobes, expected.lobes) and result.anatomy["lobes"] == "user", kind


def test_users_lungs_get_their_sides_from_the_patient(gapped):
    scan, expected = gapped
    for mask in (expected.lungs > 0, (3 - expected.lungs) % 3, 255 * (expected.lungs > 0)):
        assert np.array_equal(lc.map_patterns(scan, mask).lungs, expected.lungs)
    for mask, message in ((expected.lungs[1:], "shape"), (0 * expected.lungs, "empty")):
        with pytest.raises(lc.LungCADError, match=message):
            lc.map_patterns(scan, mask)


def test_other_segmentations_are_not_taken_for_lobes(gapped, tmp_path):
    scan, expected = gapped
    bands = (expected.lungs > 0) * (np.arange(scan.hu.shape[1])[:, None] // 20 % 5 + 1)
    assert np.array_equal(lc.map_patterns(scan, lobes=bands).lobes, expected.lobes)
    nodules = write_segmentation(
        tmp_path / "n.seg.nrrd", scan, expected.lobes // 5, [Segment("Nodule 1", (1, 0, 0))], ""
    )
    with pytest.raises(lc.LungCADError, match="only nodules"):
        lc.map_patterns(scan, lobes=nodules)


def test_progress_rises_and_raising_from_it_cancels(gapped):
    fractions = []

    def report_progress(fraction, message):
        fractions.append(fraction)
        if fraction > 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lc.map_patterns(gapped[0], progress=report_progress)
    assert fractions == sorted(fractions) and fractions[-1] < 1


def test_a_click_reads_the_painted_pattern(phantom):
    for value, name in enumerate(PATTERNS, 1):
        depth = ndimage.uniform_filter((phantom.patterns[::4] == value).astype("f4"), (1, 30, 30))
        roi = lc.classify_roi(
            phantom.scan, phantom.scan.point_at(np.multiply(np.unravel_index(depth.argmax(), depth.shape), (4, 1, 1)))
        )
        assert roi.pattern == name and sum(roi.probabilities.values()) == pytest.approx(1, abs=1e-4)
    with pytest.raises(lc.LungCADError, match="edge"):
        lc.classify_roi(phantom.scan, (4, 100, 100))


def test_fine_tuning_adapts_to_a_site_and_keeps_the_patterns_it_lacks():
    """The site's scanner reads 120 HU low, which misleads the starter. It has no fibrosis to show."""

    def simulate_site_rois(seed):
        rois = simulated_rois(120, seed)
        return replace(rois, context=rois.context - 120)

    def compute_recall(model, rois):
        predictions = np.array(PATTERNS)[model.roi_probabilities(rois.context, rois.pixel_mm).argmax(1)]
        return {name: (predictions[rois.labels == name] == name).mean() for name in PATTERNS}

    training_rois = simulate_site_rois(1)
    test_rois = simulate_site_rois(2)
    model = tune_pattern_model(
        training_rois.select_rows(~np.isin(training_rois.labels, ["reticular", "honeycombing"])), effort=0.6
    )
    before = compute_recall(lc.load_model("ild"), test_rois)
    after = compute_recall(model, test_rois)
    assert sum(after.values()) > sum(before.values()) + 0.3, (before, after)
    assert all(after[name] >= before[name] - 0.15 for name in ("reticular", "honeycombing")), (before, after)


def test_the_command_writes_files_that_overlay_uneven_slices(phantom, tmp_path, lungcad):
    scan = select_slices(phantom.scan, np.r_[1:41:2, 41:96:6])
    output_directory = tmp_path / "output_directory"
    result = lungcad("ild", write_series(tmp_path / "dicom", scan), "--out", output_directory, "--json")["patterns"]
    expected = lc.map_patterns(scan)
    assert result["percent"] == pytest.approx(expected.percent)
    for name, expected_labels in (("patterns", expected.labels), ("lobes", expected.lobes)):
        image = sitk.ReadImage(str(output_directory / f"{name}.seg.nrrd"))
        planes = [image.TransformPhysicalPointToIndex(origin.tolist())[2] for origin in scan.origins_lps]
        assert np.array_equal(sitk.GetArrayViewFromImage(image)[planes], expected_labels)
    rows = list(csv.DictReader((output_directory / "regions.csv").open()))
    assert [row["region"] for row in rows] == list(expected.regions)
    for name in ("regions.csv", "report.html", "result.json"):
        assert "no expert-labelled check" in (output_directory / name).read_text()
