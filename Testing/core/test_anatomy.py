"""Lungs, pleural spaces, lobes, airways and vessels, on a real scan that no anatomy network was trained on."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import lungcad_core as lc
from lungcad_core.anatomy.lungs import predict_chest
from lungcad_core.anatomy.names import SIDE_SHIFT
from lungcad_core.imaging.morphology import dilate_mask, keep_largest_component
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, get_voxel_positions_mm
from lungcad_core.learning.evaluation import compute_dice
from lungcad_core.training.anatomy.demo_reference import load_demo_lobes
from lungcad_core.training.anatomy.lobe_evaluation import compute_lobe_dice


@pytest.fixture(scope="module")
def chest(series):
    """The series with pixels of 1.64 mm, which saves time."""
    axial = series.axial
    steps = {"row_step_lps": 2 * axial.row_step_lps, "column_step_lps": 2 * axial.column_step_lps}
    return replace(axial, hu=axial.hu[:, ::2, ::2].copy(), **steps)


@pytest.fixture(scope="module")
def anatomy(chest):
    return lc.segment_anatomy(chest)


@pytest.fixture(scope="module")
def chest_model():
    return lc.load_model("lungs")


def measure_ml(scan, mask):
    return mask.sum((1, 2)) @ scan.slice_widths_mm * np.prod(scan.pixel_mm) / 1000


def fill_region(scan, mask, hu, noise_hu=12):
    changed = scan.hu.copy()
    changed[mask] = hu + noise_hu * np.random.default_rng(0).standard_normal(np.count_nonzero(mask))
    return replace(scan, hu=changed)


def select_layer(scan, lung, depth_mm, is_posterior):
    """Return the part of `lung` within `depth_mm` of its most posterior or most anterior row."""
    rows_mm = np.arange(lung.shape[1])[:, None] * scan.pixel_mm[0]
    lung_rows_mm = rows_mm[lung.any((0, 2))]
    return lung & (rows_mm > lung_rows_mm.max() - depth_mm if is_posterior else rows_mm < lung_rows_mm.min() + depth_mm)


def test_the_trees_are_connected_and_of_a_plausible_volume(chest, anatomy):
    assert 25 < measure_ml(chest, anatomy.airways) < 120 and 60 < measure_ml(chest, anatomy.vessels) < 300
    assert np.median(chest.hu[anatomy.airways]) < -900 < -600 < np.median(chest.hu[anatomy.vessels])
    tree = keep_largest_component(anatomy.airways, connectivity=3)
    assert tree.sum() > 0.95 * anatomy.airways.sum() and {1, 2} <= set(anatomy.lungs[tree])
    assert tree[np.flatnonzero(anatomy.lungs.any((1, 2)))[-3]].any(), "the trachea reaches the apex"
    assert anatomy.lungs[anatomy.vessels].all()


def test_the_one_step_functions_give_the_same_lungs_and_lobes(chest, anatomy):
    assert np.array_equal(lc.segment_lungs(chest), anatomy.lungs)
    assert np.array_equal(lc.estimate_lobes(chest, anatomy.lungs), anatomy.lobes)
    assert np.array_equal(np.uint8([0, 1, 1, 1, 2, 2])[anatomy.lobes], anatomy.lungs)
    assert anatomy.fissures["right oblique"] == anatomy.fissures["left oblique"] == "seen"


def test_the_map_and_densitometry_exclude_the_trees(chest, anatomy):
    patterns = lc.map_patterns(chest)
    trees = anatomy.vessels | anatomy.airways
    lungs = patterns.regions["lungs"]
    assert not patterns.labels[trees].any()
    assert lungs.mean_hu == pytest.approx(chest.hu[(anatomy.lungs > 0) & ~trees].mean(), abs=0.01)
    assert patterns.anatomy["airway_ml"] == pytest.approx(measure_ml(chest, anatomy.airways))
    assert patterns.regions["RLL"].vessel_percent == pytest.approx(100 * anatomy.vessels[anatomy.lobes == 3].mean())
    assert lungs.vessel_ml == pytest.approx(measure_ml(chest, anatomy.vessels))


def test_the_demo_scans_lobes_agree_with_another_tools(data):
    scan, reference = load_demo_lobes()
    patterns = lc.map_patterns(scan)
    assert patterns.percent["normal"] > 94
    assert patterns.regions["lungs"].ml["consolidation"] < 12, "its nodule has 7 ml"
    assert compute_dice(patterns.lungs > 0, reference > 0) > 0.975
    assert compute_lobe_dice(patterns.lobes, reference).mean() > 0.92


def test_a_chest_without_pleural_disease_has_only_its_nodules_as_airless_lung(chest, anatomy):
    assert measure_ml(chest, anatomy.pleural_fluid | anatomy.pleural_air) < 1
    assert 2 < measure_ml(chest, anatomy.airless_lung) < 20
    assert anatomy.lungs[anatomy.airless_lung].all()


@pytest.mark.parametrize(("hu", "name"), [(10, "pleural_fluid"), (-1000, "pleural_air")])
def test_simulated_pleural_fluid_and_air_are_labelled_with_their_side(chest, anatomy, chest_model, hu, name):
    pleural = select_layer(chest, anatomy.lungs == 1, 40, is_posterior=name == "pleural_fluid")
    predicted = predict_chest(fill_region(chest, pleural, hu), chest_model)
    mask = getattr(predicted, name)
    assert compute_dice(mask, pleural) > 0.85
    assert (predicted.compartments[mask] >> SIDE_SHIFT == 1).mean() > 0.99
    assert not predicted.lungs[mask].any()
    assert (predicted.lungs[(anatomy.lungs > 0) & ~pleural] > 0).mean() > 0.95


def test_a_simulated_consolidated_lobe_is_airless_lung(chest, anatomy, chest_model):
    lobe = (anatomy.lobes == 2) & ~anatomy.airways
    bronchi = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(chest.hu.shape, "f4"), (1, 1.25, 1.25))
    dense = lobe & (bronchi < 1.5 * bronchi.std())
    predicted = predict_chest(fill_region(chest, dense, 20), chest_model)
    assert (predicted.lungs[lobe] == 1).mean() > 0.85
    assert predicted.airless_lung[dense].mean() > 0.85


def test_a_simulated_mass_against_the_mediastinum_is_airless_lung(chest, anatomy, chest_model):
    lung = anatomy.lungs == 1
    slice_index, row, _ = np.argwhere(lung).mean(0).astype(int)
    centre = slice_index + 10, row, np.flatnonzero(lung[slice_index + 10, row]).max()
    superior, posterior, left = np.ix_(
        *(mm - mm[at] for mm, at in zip(get_voxel_positions_mm(chest), centre, strict=True))
    )
    mass = (superior**2 + posterior**2 + left**2 < 30**2) & dilate_mask(lung, 1) & ~anatomy.airways
    assert predict_chest(fill_region(chest, mass, 40), chest_model).airless_lung[mass & lung].mean() > 0.85


@pytest.fixture(scope="module")
def without_left_lung(chest, anatomy):
    return lc.segment_anatomy(fill_region(chest, anatomy.lungs == 2, 20))


def test_a_missing_lung_leaves_the_other_lobes(anatomy, without_left_lung):
    assert compute_lobe_dice(without_left_lung.lobes, anatomy.lobes)[:3].min() > 0.9


def test_a_missing_lung_is_not_segmented(chest, without_left_lung):
    lungs = without_left_lung.lungs
    assert measure_ml(chest, lungs == 2) < 0.05 * measure_ml(chest, lungs == 1)


def test_a_missing_lobe_is_not_taken_from_the_others(chest, anatomy):
    lungs = anatomy.lungs * (anatomy.lobes != 2)
    lobes = lc.estimate_lobes(fill_region(chest, anatomy.lobes == 2, 20), lungs)
    assert compute_lobe_dice(lobes, anatomy.lobes)[[0, 2]].min() > 0.88


def test_lobes_under_heavy_noise_stay_connected_and_near_the_clean_ones(chest, anatomy):
    noise_hu = np.random.default_rng(0).normal(0, 150, chest.hu.shape).astype(np.int16)
    lobes = lc.estimate_lobes(replace(chest, hu=chest.hu + noise_hu), anatomy.lungs)
    assert compute_lobe_dice(lobes, anatomy.lobes).min() > 0.85
    near_airways = dilate_mask(anatomy.airways, 2)
    for label in range(1, 6):
        component = keep_largest_component(lobes == label, connectivity=3)
        assert component.sum() > 0.998 * (lobes == label).sum()
        assert (component & near_airways).any(), "the lobe reaches its bronchus"


def test_gapped_slices_and_single_ones_have_lungs_but_no_trees(chest, anatomy):
    details = replace(chest.details, thickness_mm=1.0)
    for slices in (slice(2, None, 4), slice(70, 71)):
        scan = replace(chest, hu=chest.hu[slices], origins_lps=chest.origins_lps[slices], details=details)
        actual = lc.segment_anatomy(scan)
        assert compute_dice(actual.lungs == 1, anatomy.lungs[slices] == 1) > 0.96
        assert actual.vessels.shape == actual.lungs.shape and not (actual.vessels | actual.airways).any()
        assert "seen" not in actual.fissures.values()


def test_a_large_scans_labels_are_an_ordinary_array(chest, monkeypatch):
    scan = replace(chest, hu=chest.hu[70:71], origins_lps=chest.origins_lps[70:71])
    expected = lc.segment_lungs(scan)
    monkeypatch.setattr("lungcad_core.imaging.label_arrays.LARGE_VOXELS", 0)
    assert expected.any() and np.array_equal(copy.deepcopy(lc.segment_lungs(scan)), expected)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.floats(0.6, 5), min_size=12, max_size=20), st.floats(0.5, 1.2), st.floats(0.7, 3))
def test_a_volume_grid_preserves_a_linear_ramp(steps, pixel_mm, step_mm):
    origins = np.outer(np.cumsum(steps), (0, 0, 1))
    scan = lc.Scan(
        np.full((len(steps), 30, 34), -800, np.int16), origins, np.array([0, pixel_mm, 0]), np.array([pixel_mm, 0, 0])
    )
    superior, posterior, left = np.ix_(*get_voxel_positions_mm(scan))
    grid = VolumeGrid(scan, [positions.mean() for positions in (superior, posterior, left)], step_mm, (2, 3, 4))
    slices, rows, columns = np.ix_(*grid.cells)
    actual = grid.downsample(2 * superior + 3 * posterior - left)
    np.testing.assert_allclose(actual, 2 * slices + 3 * rows - columns, atol=0.3)
