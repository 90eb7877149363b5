"""A misleading image is corrected, refused, or flagged by its true cause. These checks need no model."""

from dataclasses import replace

import numpy as np
import pytest
from dicom_writer import write_series
from scipy import ndimage
from skimage.segmentation import clear_border

import lungcad_core as lc
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.checks.quality import check_picture
from lungcad_core.imaging.morphology import close_mask, erode_mask, fill_spans, keep_largest_component

SPACING_MM = (1.64, 1.64, 2.5)
ROWS = np.arange(256)[:, None]


@pytest.fixture(scope="module")
def chest(series):
    return create_scan(series.axial.hu[:, ::2, ::2].copy())


def create_scan(hu, spacing_mm=SPACING_MM):
    return lc.Scan.from_array(hu, spacing_mm, spacing_mm[2])


def list_codes(flags):
    return [flag.code for flag in flags]


@pytest.mark.parametrize("part", [slice(0, 50), slice(40, 90), slice(80, 140), slice(60, 62)])
def test_part_of_a_chest_is_never_reoriented(chest, part):
    assert check_picture(create_scan(chest.hu[part])) == []


@pytest.mark.parametrize(
    ("rotate_array", "code"),
    [
        (lambda hu: hu[:, ::-1, ::-1], "RAS"),
        (lambda hu: hu[::-1, :, ::-1], "RPI"),
        (lambda hu: hu.transpose(0, 2, 1)[:, ::-1], "PRS"),
    ],
)
def test_a_header_that_contradicts_the_anatomy_is_corrected(chest, rotate_array, code):
    scan = orient_by_anatomy(create_scan(rotate_array(chest.hu)))
    (flag,) = check_picture(scan)
    assert flag.code == "orientation_corrected" and code in flag.message
    assert np.array_equal(scan.axial.hu, chest.hu)


def test_the_heart_tells_a_mirrored_scan_and_a_stated_orientation_is_obeyed(phantom, chest):
    upside_down, mirrored = (replace(phantom.scan, hu=np.flip(phantom.scan.hu, axis)) for axis in (0, 2))
    assert np.array_equal(orient_by_anatomy(upside_down).axial.hu, phantom.scan.hu)
    assert list_codes(check_picture(mirrored)) == ["heart_on_right"]
    assert check_picture(mirrored.with_orientation("RPS")) == check_picture(mirrored.with_orientation("LPS")) == []
    assert list_codes(check_picture(chest.with_orientation("RAS"))) == ["orientation_doubtful"]


def with_slices(hu, indices, values):
    hu = hu.copy()
    hu[indices] = values
    return hu


def sharpen_image(hu):
    noise = np.random.default_rng(0).normal(0, 60, hu.shape)
    return (2 * hu.clip(-1024) - ndimage.uniform_filter(hu.clip(-1024), (1, 3, 3)) + noise).clip(-1024)


@pytest.mark.parametrize(
    ("change", "spacing_mm", "code"),
    [
        (lambda hu: with_slices(hu, 70, -1024), SPACING_MM, "blank_slice"),
        (lambda hu: with_slices(hu, slice(60, 63), 0), SPACING_MM, "blank_slice"),
        (lambda hu: with_slices(hu, slice(1, -4, 2), hu[4:-1:2]), SPACING_MM, "mixed_breaths"),
        (lambda hu: with_slices(hu, 70, hu[110]), SPACING_MM, "slice_jump"),
        (lambda hu: ndimage.maximum_filter1d(hu, 4, axis=0), SPACING_MM, "repeated_values"),
        (sharpen_image, SPACING_MM, "sharp_kernel"),
        (lambda hu: hu.clip(-1000, 400), SPACING_MM, "clipped"),
        (lambda hu: hu + 50, SPACING_MM, "hu_offset"),
        (lambda hu: hu, (1, 1, 1), "spacing_lost"),
        (lambda hu: hu, (3, 3, 2.5), "spacing_doubtful"),
        (lambda hu: hu, (1.64, 1.64, 0.7), "spacing_doubtful"),
        (lambda hu: hu[::2], (1.64, 1.64, 5), "thick_slices"),
        (lambda hu: hu[:, ::3], (1.64, 4.92, 2.5), "thick_slices"),
    ],
)
def test_each_fault_of_the_image_has_its_own_flag(chest, change, spacing_mm, code):
    assert set(list_codes(check_picture(create_scan(change(chest.hu), spacing_mm)))) == {code}


def test_a_blank_slice_is_named_as_it_is_stored(chest):
    scan = create_scan(with_slices(chest.hu, 70, -1024))
    assert "Slice 71 (S = 175.0 mm)" in check_picture(scan)[0].message


@pytest.mark.parametrize(
    "change",
    [
        lambda hu: hu + 100,
        lambda hu: hu + 300,
        lambda hu: hu.clip(-1024) * 0.5,
        lambda hu: (hu.clip(-1024) + 1000) * 0.9 - 1000,
        lambda hu: (hu.clip(-1024) + 1000) * 1.2 - 1000,
        lambda hu: hu.clip(-750),
        lambda hu: hu.clip(max=-50),
    ],
)
def test_values_far_from_hu_are_refused(chest, change):
    with pytest.raises(lc.LungCADError, match=r"not HU|clipped"):
        check_picture(create_scan(change(chest.hu)))


def test_a_clear_chest_has_no_flag(series, phantom):
    assert check_picture(series) == check_picture(phantom.scan) == []


def build_head(interior_hu):
    superior, posterior, left = np.ogrid[-90:90:3, -128:128:2, -128:128:2]
    radius = np.sqrt((superior / 85) ** 2 + (posterior / 95) ** 2 + (left / 75) ** 2)
    hu = np.select([radius < 0.85, radius < 0.94, radius < 1], [interior_hu, 1200, 20], -1000)
    sinuses = (superior + 20) ** 2 + (posterior + 45) ** 2 + (np.abs(left) - 22) ** 2 < 20**2
    return (np.where(sinuses, -950, hu) + np.random.default_rng(0).normal(0, 20, hu.shape)).astype(np.int16)


@pytest.mark.parametrize("interior_hu", [35, -990])
def test_a_head_is_refused_even_if_it_is_an_air_filled_phantom(interior_hu):
    with pytest.raises(lc.NoLungError, match="head"):
        check_picture(create_scan(build_head(interior_hu), (2, 2, 3)))


def test_a_chest_below_a_head_is_accepted(chest):
    head = np.pad(build_head(35), [(0, 0), (64, 64), (64, 64)], constant_values=-1000)
    scan = create_scan(np.concatenate([chest.hu, chest.hu[-1:].repeat(30, 0), head]))
    assert scan.survey.head_planes.any()
    check_picture(scan)
    lung_volumes = [survey.lungs.sum() * survey.cell_mm.prod() for survey in (scan.survey, chest.survey)]
    assert lung_volumes[0] == pytest.approx(lung_volumes[1], rel=0.05)


@pytest.fixture(scope="module")
def trachea_mask(chest):
    mask = np.zeros(chest.hu.shape, bool)
    for index in range(90, len(mask)):
        mask[index, 80:170, 105:150] = keep_largest_component(clear_border(chest.hu[index, 80:170, 105:150] < -500))
    return mask


@pytest.fixture(scope="module")
def lung_mask(chest, trachea_mask):
    is_tissue = chest.hu > -200
    return (chest.hu < -500) & fill_spans(is_tissue, 1) & fill_spans(is_tissue, 2) & ~trachea_mask


def flatten_trachea(hu, trachea_mask):
    centre_rows = (trachea_mask * ROWS).sum((1, 2), keepdims=True) / trachea_mask.sum((1, 2), keepdims=True).clip(1)
    return np.where(trachea_mask & (centre_rows < ROWS), np.int16(30), hu)


@pytest.mark.parametrize(
    ("uniform_hu", "gradient_hu", "has_flat_trachea", "is_prone", "expected"),
    [
        (60, 90, False, False, True),
        (60, 170, False, True, True),
        (10, 90, True, False, True),
        (10, 90, False, False, False),
        (0, 0, True, False, False),
        (100, 0, False, False, True),
        (50, 0, False, False, False),
    ],
)
def test_signs_of_a_shallow_breath(
    chest, lung_mask, trachea_mask, uniform_hu, gradient_hu, has_flat_trachea, is_prone, expected
):
    lung_rows = chest.survey.lungs.nonzero()[1] * chest.survey.stride
    depth = np.interp(ROWS, np.percentile(lung_rows, [1, 99]), (1, 0) if is_prone else (0, 1))
    hu = chest.hu + lung_mask * (uniform_hu + gradient_hu * depth).astype(np.int16)
    scan = create_scan(flatten_trachea(hu, trachea_mask) if has_flat_trachea else hu)
    assert ("shallow_breath" in list_codes(check_picture(scan))) == expected


def test_widespread_patchy_disease_is_not_a_shallow_breath(chest, lung_mask):
    patches = np.random.default_rng(0).uniform(30, 380, (14, 16, 16)).repeat(10, 0).repeat(16, 1).repeat(16, 2)
    scan = create_scan(chest.hu + lung_mask * patches.astype(np.int16))
    assert "shallow_breath" not in list_codes(check_picture(scan))


def test_posterior_subpleural_fibrosis_is_not_a_shallow_breath(chest, lung_mask, trachea_mask):
    is_fibrotic = lung_mask & ~erode_mask(close_mask(lung_mask, (0, 2, 2)), (0, 9, 9)) & (ROWS > 150)
    hu = flatten_trachea(np.where(is_fibrotic, np.maximum(chest.hu, -600), chest.hu), trachea_mask)
    assert "shallow_breath" not in list_codes(check_picture(create_scan(hu)))


@pytest.mark.parametrize(
    ("description", "expected"),
    [("HRCT_EXP 1.0", True), ("Thorax Exspiration", True), ("4DCT avg", True), ("Insp/Exp", False), ("Export", False)],
)
def test_a_description_names_a_shallow_breath(chest, tmp_path, description, expected):
    write_series(tmp_path, create_scan(chest.hu[60:63]), SeriesDescription=description)
    assert ("shallow_breath" in list_codes(check_picture(lc.load_scan(tmp_path)))) == expected
