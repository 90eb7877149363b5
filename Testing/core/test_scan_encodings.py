"""Valid scans in unusual encodings load correctly. An invalid header is refused with its cause."""

import shutil
import warnings
from dataclasses import replace

import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_writer import assert_same, build_datasets, reorient_scan, write_nifti, write_series, write_volume
from hypothesis import given
from hypothesis import strategies as st

import lungcad_core as lc


@pytest.fixture(scope="module")
def small_scan(phantom):
    return lc.Scan.from_array(phantom.scan.hu[54:66, 100:160, 60:140], (0.8, 0.7, 2.5), thickness_mm=2.5)


def select_slices(scan, slices, add_hu=0):
    return replace(scan, hu=scan.hu[slices] + np.int16(add_hu), origins_lps=scan.origins_lps[slices])


def get_load_error(*arguments, **options):
    """The error of `load_scan`, whose message is fit to be shared."""
    with pytest.raises(lc.LungCADError) as caught:
        lc.load_scan(*arguments, **options)
    assert "pytest" not in caught.value.message
    return caught.value


def test_series_are_chosen_by_their_own_number(small_scan, tmp_path):
    write_series(tmp_path / "a", small_scan, SeriesNumber=7, SeriesInstanceUID="1.2.7", SeriesDescription="Mr Secret")
    write_series(tmp_path / "b", select_slices(small_scan, slice(5), 1), SeriesNumber=1)
    for acquisition in (1, 2):
        tags = {"SeriesNumber": 2, "SeriesInstanceUID": "1.2.2", "AcquisitionNumber": acquisition}
        write_series(tmp_path / f"c{acquisition}", select_slices(small_scan, slice(None), 10 * acquisition), **tags)
    added = {
        name: lc.load_scan(tmp_path, name).hu[0, 0, 0] - small_scan.hu[0, 0, 0] for name in (7, "1.2.7", 1, "2a", "2B")
    }
    assert added == {7: 0, "1.2.7": 0, 1: 1, "2a": 10, "2B": 20}
    for name in (None, 2, 3):
        error = get_load_error(tmp_path, name)
        assert "1, 2a, 2b, 7" in error.message and "Secret" not in error.message and "Secret" in error.detail


def test_interleaved_breaths_are_listed_and_not_mixed(small_scan, tmp_path):
    write_series(tmp_path, small_scan, SeriesNumber=3, AcquisitionNumber=lambda n: 1 + n % 2)
    assert "3a, 3b" in get_load_error(tmp_path).message
    assert_same(lc.load_scan(tmp_path, "3b"), select_slices(small_scan, slice(1, None, 2)))


@pytest.mark.parametrize("overlap", [0, 1, 2])
@pytest.mark.parametrize("second", [1, 2])
def test_blocks_that_continue_each_other_are_one_series(small_scan, tmp_path, overlap, second):
    upper = select_slices(small_scan, slice(6 - overlap, None))
    upper.hu[:overlap] += 5
    write_series(tmp_path / "a", select_slices(small_scan, slice(6)), SeriesInstanceUID="1.2", AcquisitionNumber=1)
    write_series(
        tmp_path / "b", upper, SeriesInstanceUID="1.2", AcquisitionNumber=second, InstanceNumber=lambda n: 7 + n
    )
    assert_same(lc.load_scan(tmp_path), small_scan)


@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesInstanceUID": lambda n: f"1.2.{n}"},
        {"AcquisitionNumber": lambda n: n + 1},
        {"ImageOrientationPatient": lambda n: [1, 0, 0, 0, 1, 1e-5 * (n % 3)]},
        {"ImageType": ["ORIGINAL", "PRIMARY"], "SeriesDescription": "Thin for MIP", "RescaleType": "US"},
    ],
)
def test_harmless_irregularities_change_nothing(small_scan, tmp_path, tags):
    assert_same(lc.load_scan(write_series(tmp_path, small_scan, **tags)), small_scan)


def test_compressed_monochrome1_without_a_preamble(small_scan, tmp_path):
    for number, dataset in enumerate(build_datasets(small_scan, PhotometricInterpretation="MONOCHROME1")):
        dataset.compress(pydicom.uid.RLELossless)
        dataset.save_as(file := tmp_path / f"{number}.dcm", enforce_file_format=True)
        file.write_bytes(file.read_bytes()[132:])
    assert_same(lc.load_scan(tmp_path), small_scan)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, "projections"),
        ({"ImageType": ["DERIVED", "PRIMARY"], "SeriesDescription": "Lung MinIP 8/4"}, "projections"),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MAT_SPECIFIC"]}, "material maps"),
        ({"RescaleType": "MGML"}, "material maps"),
        ({"PixelSpacing": None}, "no pixel spacing"),
        ({"NumberOfFrames": 2}, "frames have no positions"),
    ],
)
def test_what_is_no_ct_slice_is_named_and_is_skipped_beside_one(small_scan, tmp_path, tags, cause):
    assert cause in get_load_error(write_series(tmp_path / "other", small_scan, **tags)).message
    write_series(tmp_path / "ct", small_scan)
    assert_same(lc.load_scan(tmp_path), small_scan)


@pytest.mark.parametrize("position", [(0, 0, 9999), (0, 0, -500), (300, 0, 12.5)])
def test_a_slice_far_from_the_others_is_named(small_scan, tmp_path, position):
    origins = small_scan.origins_lps.copy()
    origins[5] = position
    error = get_load_error(write_series(tmp_path, small_scan, ImagePositionPatient=lambda n: origins[n].tolist()))
    assert "InstanceNumber 6" in error.message and error.path.name == "5.dcm"


def test_a_compressed_slice_that_claims_gigabytes_is_not_decoded(small_scan, tmp_path):
    dataset = next(build_datasets(small_scan))
    dataset.compress(pydicom.uid.RLELossless)
    dataset.Rows = dataset.Columns = 30_000
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert "claims more pixels" in get_load_error(tmp_path).detail


def test_nonstandard_values_raise_no_warnings(small_scan, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        write_series(
            tmp_path, small_scan, SeriesInstanceUID="1.02.x", ConvolutionKernel="B" * 40, Manufacturer="M" * 99
        )
    with warnings.catch_warnings(record=True, action="always") as raised:
        assert_same(lc.load_scan(tmp_path), small_scan)
    assert not raised


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archives(small_scan, tmp_path, kind):
    directory = write_series(tmp_path / "study/deep", small_scan)
    assert_same(lc.load_scan(shutil.make_archive(tmp_path / "a", kind, tmp_path / "study")), small_scan)
    (directory / "5.dcm").write_bytes(b"cut")
    archive = shutil.make_archive(tmp_path / "a", kind, tmp_path / "study")
    assert get_load_error(archive).path == tmp_path / archive / "deep/5.dcm"
    (tmp_path / archive).write_bytes((tmp_path / archive).read_bytes()[:3000])
    assert "cannot be unpacked" in get_load_error(archive).message
    (tmp_path / "one").mkdir()
    write_volume(tmp_path / "one/scan.nrrd", small_scan)
    assert_same(lc.load_scan(shutil.make_archive(tmp_path / "b", kind, tmp_path / "one")), small_scan)


def test_kinds_of_nifti(small_scan, tmp_path):
    tilted = replace(small_scan, row_step_lps=0.7 * np.array([0, np.cos(0.3), np.sin(0.3)]))
    assert_same(lc.load_scan(write_nifti(tmp_path / "a.nii", tilted)), tilted)
    assert_same(lc.load_scan(write_nifti(tmp_path / "b.nii", small_scan, kind=nib.Nifti2Image)), small_scan)
    assert_same(lc.load_scan(write_nifti(tmp_path / "c.img", small_scan, kind=nib.Nifti1Pair)), small_scan)
    assert_same(lc.load_scan(write_nifti(tmp_path / "d.nii", small_scan, mm_per_unit=1000, unit="meter")), small_scan)
    assert_same(
        lc.load_scan(write_nifti(tmp_path / "e.nii", small_scan, small_scan.hu[None].astype(">f4"))), small_scan
    )
    assert (
        "2 volumes"
        in get_load_error(write_nifti(tmp_path / "f.nii", small_scan, np.stack([small_scan.hu] * 2))).message
    )


def test_a_nifti_whose_sform_and_qform_disagree(small_scan, tmp_path):
    true_affine = np.diag([-1, -1, 1, 1]) @ small_scan.ijk_to_lps

    def write_forms(sform, qform):
        image = nib.Nifti1Image(small_scan.hu.T, None)
        image.set_qform(qform, "scanner")
        image.set_sform(sform, "scanner")
        nib.save(image, tmp_path / "a.nii")
        return tmp_path / "a.nii"

    assert_same(lc.load_scan(write_forms(true_affine, np.eye(4))), small_scan)
    assert_same(lc.load_scan(write_forms(np.eye(4), true_affine)), small_scan)
    assert "mirror" in get_load_error(write_forms(true_affine, true_affine @ np.diag([-1, 1, 1, 1]))).message


def write_nrrd(path, scan, *fields):
    lines = ["NRRD0004", "type: short", "dimension: 3", "sizes: 80 60 12", "endian: little", "encoding: raw", *fields]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + scan.hu.tobytes())
    return path


def test_nrrd_units_and_missing_geometry(small_scan, tmp_path):
    space = "space: LPS", "space directions: (0.08,0,0) (0,0.07,0) (0,0,0.25)"
    assert_same(
        lc.load_scan(write_nrrd(tmp_path / "a.nrrd", small_scan, *space, 'space units: "cm" "cm" "cm"')), small_scan
    )
    assert (
        "unit"
        in get_load_error(write_nrrd(tmp_path / "a.nrrd", small_scan, *space, 'space units: "in" "in" "in"')).message
    )
    assert "no geometry" in get_load_error(write_nrrd(tmp_path / "a.nrrd", small_scan)).message


def test_a_file_without_an_orientation_needs_one_stated(small_scan, tmp_path):
    analyze = write_nifti(tmp_path / "a.hdr", small_scan, kind=nib.AnalyzeImage)
    for path in (analyze, write_nrrd(tmp_path / "a.nrrd", small_scan, "spacings: 0.8 0.7 2.5")):
        assert "--orientation" in get_load_error(path).message
        assert_same(lc.load_scan(path, orientation="lps"), small_scan)
    assert "three letters" in get_load_error(analyze, orientation="LRS").message


@given(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))
def test_a_stated_orientation_turns_the_axial_view_and_moves_no_point(small_scan, order, flips):
    stored = reorient_scan(small_scan, order, flips)
    wrong = lc.Scan.from_array(stored.hu, np.linalg.norm(stored.ijk_to_lps[:3, :3], axis=0))
    code = "".join(("SI", "PA", "LR")[axis][flip] for axis, flip in zip(order, flips, strict=True))[::-1]
    scan = wrong.with_orientation(code)
    assert np.array_equal(scan.axial.hu, small_scan.hu) and np.array_equal(scan.axial.axial.hu, small_scan.hu)
    assert scan.axial.hu[scan.axial.voxel_at(wrong.point_at((3, 4, 5)))] == wrong.hu[3, 4, 5]
    assert scan.series_uid == wrong.series_uid


def test_equal_bytes_in_two_character_sets_are_different_values(small_scan, tmp_path):
    for number, character_set in enumerate(("ISO_IR 100", "ISO_IR 144"), 1):
        tags = {"SpecificCharacterSet": character_set, "SeriesNumber": number}
        write_series(tmp_path / str(number), small_scan, SeriesDescription=b"\xe4\xf6", **tags)
    detail = get_load_error(tmp_path).detail
    assert "äö" in detail and "фі" in detail


@pytest.mark.parametrize("signed", [0, 1])
def test_bits_above_those_stored_are_ignored(small_scan, tmp_path, signed):
    scan = replace(small_scan, hu=small_scan.hu.clip(-1024, 2000))
    layout = {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": signed, "RescaleIntercept": 1024 * (signed - 1)}
    for number, dataset in enumerate(build_datasets(scan, **layout)):
        dataset.PixelData = (np.frombuffer(dataset.PixelData, "<u2") ^ 0x5000).tobytes()
        dataset.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    assert_same(lc.load_scan(tmp_path), scan)


def test_a_compressed_series_keeps_its_order_on_threads_and_names_a_damaged_slice(small_scan, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    slices = list(build_datasets(small_scan, RescaleIntercept=lambda n: -n))
    for number, dataset in enumerate(slices):
        if number != 4:
            dataset.compress(pydicom.uid.RLELossless)
        dataset.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    assert_same(lc.load_scan(tmp_path), small_scan)
    slices[7].PixelData = pydicom.encaps.encapsulate([slices[7].PixelData[20:200]])
    slices[7].save_as(tmp_path / "7.dcm", enforce_file_format=True)
    assert get_load_error(tmp_path).path.name == "7.dcm"
