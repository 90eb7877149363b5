"""The quality flags that need the lungs, and the lung masks that users give."""

from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest
from dicom_writer import build_datasets, write_series
from pydicom.sr.codedict import codes
from scipy import ndimage
from skimage.measure import find_contours

import lungcad_core as lc
from lungcad_core.anatomy.inspection import inspect_chest
from lungcad_core.anatomy.lung_checks import contains_lung
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.anatomy.structures import StructureModel
from lungcad_core.anatomy.user_masks import load_user_anatomy

SPACING_MM = (1.64, 1.64, 2.5)


@pytest.fixture(scope="module")
def chest(series):
    return create_scan(series.axial.hu[:, ::2, ::2].copy())


@pytest.fixture(scope="module")
def reference_anatomy(chest):
    return inspect_chest(chest).anatomy


@pytest.fixture
def untraced(monkeypatch):
    """Saves the time of tracing vessels and fissures, as for gapped slices. Lobes are then estimated."""
    monkeypatch.setattr("lungcad_core.anatomy.structures.is_chest_volume", lambda axial: False)


@pytest.fixture
def lungs_alone(monkeypatch):
    """Saves the time of all that follows the lungs and their flags."""
    monkeypatch.setattr(StructureModel, "divide", lambda self, scan, lungs, with_lobes: Anatomy(lungs))


def create_scan(hu, spacing_mm=SPACING_MM):
    return lc.Scan.from_array(hu, spacing_mm, spacing_mm[2])


def list_codes(flags):
    return [flag.code for flag in flags]


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_good_scans_get_no_flag(series, chest, phantom, lungs_alone):
    assert [inspect_chest(scan).flags for scan in (series, chest, phantom.scan)] == [(), (), ()]


def test_a_corrected_scan_has_the_true_lobes_on_its_own_array(chest, reference_anatomy):
    def rotate_array(array):
        return array.transpose(0, 2, 1)[:, ::-1]

    inspection = inspect_chest(create_scan(rotate_array(chest.hu)))
    assert list_codes(inspection.flags) == ["orientation_corrected"]
    assert np.array_equal(inspection.anatomy.lobes, rotate_array(reference_anatomy.lobes))


def test_a_turned_scans_exports_overlay_the_original(chest, tmp_path, lungcad, untraced):
    true_scan = create_scan(chest.hu[::4], (1.64, 1.64, 10))
    directory = write_series(tmp_path / "dicom", replace(true_scan, hu=true_scan.hu[:, ::-1, ::-1]))
    result = lungcad("ild", directory, "--out", tmp_path / "out", "--dicom", "--json")
    assert result["quality"][0]["code"] == "orientation_corrected"
    assert (tmp_path / "out/report.html").read_text().count("<b>Quality:</b> The anatomy contradicts") == 1
    expected = lc.segment_lungs(true_scan)[:, ::-1, ::-1]
    as_stored = lc.load_scan(directory)
    assert np.array_equal(lc.segment_lungs(as_stored), expected)
    assert np.array_equal(load_user_anatomy(as_stored, tmp_path / "out/lobes.seg.nrrd").lungs, expected)
    seg = next(file for file in (tmp_path / "out").glob("*.dcm") if pydicom.dcmread(file).Modality == "SEG")
    assert compute_dice(load_user_anatomy(as_stored, seg).lungs > 0, expected > 0) > 0.9
    stated = lungcad("ild", directory, "--orientation", "RAS", "--json")
    assert stated["quality"] == result["quality"][1:] and stated["patterns"]["regions"] == result["patterns"]["regions"]
    with pytest.raises(lc.LungCADError, match="cannot be aligned"):
        lc.ExamSession(as_stored, prior=true_scan).map_patterns()


def replace_voxels(hu, indices, values):
    hu = hu.copy()
    hu[indices] = values
    return hu


def test_an_infants_lungs_are_found_at_their_own_size(chest, reference_anatomy, untraced):
    inspection = inspect_chest(create_scan(chest.hu, 0.35 * np.array(SPACING_MM)))
    assert list_codes(inspection.flags) == ["small_chest"]
    assert np.count_nonzero(inspection.anatomy.lobes) == pytest.approx(
        np.count_nonzero(reference_anatomy.lungs), rel=0.03
    )


@pytest.mark.parametrize(
    ("change", "code", "word"),
    [
        (lambda hu: hu[:70], "partial_lungs", "apices"),
        (lambda hu: hu[70:], "partial_lungs", "bases"),
        (lambda hu: hu[:, 70:180, 75:185], "partial_field", "sides"),
        (lambda hu: np.where(np.hypot(*np.ogrid[-128:128, -128:128]) > 55, -3024, hu), "partial_field", "sides"),
    ],
)
def test_part_of_the_lungs_is_flagged_by_what_is_cut(chest, change, code, word, untraced):
    result = lc.map_patterns(create_scan(change(chest.hu)))
    assert list_codes(result.quality) == [code] and word in result.notes[0]
    assert result.lobes is None and "upper" not in result.regions


def test_pleural_air_is_flagged_and_is_not_lung(chest, reference_anatomy, lungs_alone):
    right = reference_anatomy.lungs == 1
    air = ndimage.binary_opening(right & ~np.roll(right, (13, 9), (1, 2)), np.ones((1, 3, 3)))
    noise = np.random.default_rng(0).normal(-1000, 10, air.shape)
    inspection = inspect_chest(create_scan(np.where(air, noise, chest.hu)))
    assert list_codes(inspection.flags) == ["free_air"] and (inspection.anatomy.lungs[air] > 0).mean() < 0.05
    assert compute_dice(inspection.anatomy.lungs > 0, (reference_anatomy.lungs > 0) & ~air) > 0.96


def test_air_in_the_soft_tissues_is_not_lung(chest, reference_anatomy, lungs_alone):
    fat = np.abs(ndimage.uniform_filter(chest.hu, (1, 3, 3)) + 100) < 40
    air = fat & ~ndimage.maximum_filter(reference_anatomy.lungs > 0, (12, 18, 18))
    scan = create_scan(np.where(air, -900, chest.hu))
    assert compute_dice(inspect_chest(scan).anatomy.lungs > 0, reference_anatomy.lungs > 0) > 0.98


def test_airless_bases_are_flagged(chest, reference_anatomy, lungs_alone):
    is_posterior = np.arange(256)[:, None] > np.percentile(reference_anatomy.lungs.nonzero()[1], 60)
    dense = ndimage.binary_dilation(reference_anatomy.lungs, iterations=2) & is_posterior & (chest.hu < -100)
    noise = np.random.default_rng(0).normal(30, 15, dense.shape)
    assert "dense_lung" in list_codes(inspect_chest(create_scan(np.where(dense, noise, chest.hu))).flags)


def test_the_sinuses_of_a_head_are_not_lung(chest):
    superior, posterior, left = np.ogrid[-90:90:3, -128:128, -128:128]
    radius = np.sqrt((superior / 85) ** 2 + (posterior / 95) ** 2 + (left / 75) ** 2)
    hu = np.select([radius < 0.85, radius < 0.94, radius < 1], [35, 1200, 20], -1000)
    sinuses = (superior + 20) ** 2 + (posterior + 45) ** 2 + (np.abs(left) - 22) ** 2 < 17**2
    head = create_scan(np.where(sinuses, -900, hu) + np.random.default_rng(0).normal(0, 20, hu.shape), (0.9, 0.9, 3))
    assert not contains_lung(head, sinuses.view(np.uint8))
    with pytest.raises(lc.NoLungError):
        lc.map_patterns(head)


def test_masks_that_are_not_of_these_lungs(chest, reference_anatomy, lungs_alone):
    liver = np.zeros(chest.hu.shape, bool)
    liver[5:25, 90:150, 60:110] = chest.hu[5:25, 90:150, 60:110] > -50
    with pytest.raises(lc.LungCADError, match="not of the lungs"):
        inspect_chest(chest, liver)
    for wrong_mask in (reference_anatomy.lungs[:, ::-1], np.roll(reference_anatomy.lungs, 8, 0)):
        assert "mask_misfit" in list_codes(inspect_chest(chest, wrong_mask).flags)
    assert list_codes(inspect_chest(chest, reference_anatomy.lungs == 1).flags) == ["mask_partial", "one_lung"]
    assert inspect_chest(chest, reference_anatomy.lungs).flags == ()


def test_masks_in_other_numberings(chest, reference_anatomy):
    lungs = reference_anatomy.lungs
    trachea = np.zeros(chest.hu.shape, bool)
    trachea[110:, 100:150, 120:136] = (chest.hu < -900)[110:, 100:150, 120:136] & (lungs == 0)[110:, 100:150, 120:136]
    third = np.digitize(np.arange(140), np.percentile(lungs.nonzero()[0], [66, 33]))[:, None, None]
    stray = replace_voxels(lungs, tuple(axis[::2000] for axis in lungs.nonzero()), 3)
    for mask in ((np.array([0, 12, 9])[lungs] + third) * (lungs > 0), lungs + 3 * trachea, stray):
        inspection = load_user_anatomy(chest, mask)
        assert inspection.lobes is None and (inspection.lungs == lungs).mean() > 0.9999

    organs = (
        np.array([0, 12, 12, 14, 10, 11])[reference_anatomy.lobes] + 16 * trachea + 30 * (chest.hu > 300) * (lungs == 0)
    )
    assert np.array_equal(load_user_anatomy(chest, organs).lobes, np.array([0, 1, 1, 3, 4, 5])[reference_anatomy.lobes])


def test_interpolated_masks(chest, reference_anatomy):
    blurred = ndimage.uniform_filter(np.minimum(reference_anatomy.lungs, 1).astype("f4"), (1, 3, 3))
    assert compute_dice(load_user_anatomy(chest, blurred).lungs > 0, reference_anatomy.lungs > 0) > 0.99
    with pytest.raises(lc.LungCADError, match="fractions"):
        load_user_anatomy(chest, blurred * reference_anatomy.lungs)


@pytest.fixture(scope="module")
def sparse_scan(chest, reference_anatomy):
    """Unevenly spaced slices, and their lungs."""
    slice_indices = [0, 60, 64, 68, 76, 80]
    return replace(
        chest, hu=chest.hu[slice_indices], origins_lps=chest.origins_lps[slice_indices]
    ), reference_anatomy.lungs[slice_indices]


@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP"])
def test_a_dicom_seg_as_the_mask(sparse_scan, tmp_path, kind):
    blank = dict.fromkeys(["PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"], "")
    segments = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Lung, "MANUAL")
        for number, name in ((1, "Right lung"), (2, "Left lung"))
    ]
    sources = list(build_datasets(sparse_scan[0], **blank))
    hd.seg.Segmentation(sources, sparse_scan[1], kind, segments, hd.UID(), 1, hd.UID(), 1, *"abcd").save_as(
        tmp_path / "seg"
    )
    assert np.array_equal(load_user_anatomy(sparse_scan[0], tmp_path / "seg").lungs, sparse_scan[1])


def test_an_rtstruct_as_the_mask(sparse_scan, tmp_path):
    def build_dataset(**tags):
        dataset = pydicom.Dataset()
        dataset.update(tags)
        return dataset

    def build_contours(mask):
        return [
            build_dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(3).ravel().tolist())
            for index, plane in enumerate(mask)
            for points in (scan.point_at(np.insert(line, 0, index, 1)) for line in find_contours(plane, 0.5))
        ]

    scan, lungs = sparse_scan
    masks = {"Lung_R": lungs == 1, "Lung_L": lungs == 2, "Heart": scan.hu > 900}
    build_dataset(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID="1.2",
        Modality="RTSTRUCT",
        StructureSetROISequence=[build_dataset(ROINumber=number, ROIName=name) for number, name in enumerate(masks, 1)],
        ROIContourSequence=[
            build_dataset(ReferencedROINumber=number, ContourSequence=build_contours(mask))
            for number, mask in enumerate(masks.values(), 1)
        ],
    ).save_as(tmp_path / "rs.dcm", implicit_vr=True, enforce_file_format=True)
    assert np.array_equal(load_user_anatomy(scan, tmp_path / "rs.dcm").lungs, lungs)


def test_a_segmentation_with_a_layer_for_each_lung_and_no_layer_fields(chest, reference_anatomy, tmp_path):
    lines = ["NRRD0004", "type: uint8", "dimension: 4", "sizes: 2 256 256 140", "encoding: raw", "space: LPS"]
    lines += ["space directions: none (1.64,0,0) (0,1.64,0) (0,0,2.5)", "kinds: list domain domain domain"]
    lines += ["Segment0_Name:=left lung", "Segment1_Name:=right lung", "", ""]
    layers = np.stack([reference_anatomy.lungs == 2, reference_anatomy.lungs == 1], -1)
    (tmp_path / "a.seg.nrrd").write_bytes("\n".join(lines).encode() + layers.tobytes())
    assert np.array_equal(load_user_anatomy(chest, tmp_path / "a.seg.nrrd").lungs, reference_anatomy.lungs)
