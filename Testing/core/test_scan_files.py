"""The files that users bring give the true scan, or a message that names the cause."""

import gzip
import json
import shutil
import struct
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_writer import assert_same, build_datasets, reorient_scan, write_series, write_volume
from hypothesis import given
from hypothesis import strategies as st

import lungcad_core as lc
from lungcad_core.imaging.points import parse_point, read_markups

orientations = st.tuples(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))


@pytest.fixture(scope="module")
def small_scan(phantom):
    return lc.Scan.from_array(phantom.scan.hu[54:66, 100:160, 60:140], (0.8, 0.7, 2.5), thickness_mm=2.5)


def move_to_heights(scan, heights, thickness_mm):
    origins = np.array([(0, 0, height) for height in heights], float)
    return replace(
        scan, hu=scan.hu[: len(heights)], origins_lps=origins, details=lc.ScanDetails(thickness_mm=thickness_mm)
    )


@given(orientations, st.sampled_from(["dicom", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"]))
def test_any_orientation_in_any_format_is_the_same_scan(small_scan, tmp_path_factory, orientation, ending):
    reoriented = reorient_scan(small_scan, *orientation)
    directory = tmp_path_factory.mktemp("turned")
    path = (
        write_series(directory, reoriented)
        if ending == "dicom"
        else write_volume(directory / f"scan{ending}", reoriented)
    )
    scan = lc.load_scan(path)
    assert_same(scan, small_scan)
    assert scan.fingerprint == small_scan.fingerprint
    assert np.array_equal(scan.from_axial(scan.axial.hu), scan.hu)


@given(st.lists(st.floats(0.4, 12), min_size=0, max_size=8), st.floats(-0.5, 0.5), st.tuples(*[st.floats(-3, 12)] * 3))
def test_points_and_indices_agree_under_tilt_and_uneven_steps(small_scan, steps, tilt, index):
    scan = move_to_heights(small_scan, np.cumsum([0, *steps]), None)
    scan = replace(scan, row_step_lps=0.7 * np.array([0, np.cos(tilt), np.sin(tilt)]))
    assert np.allclose(scan.index_at(scan.point_at(index)), index, atol=1e-3)


def test_the_real_series_matches_simpleitk(series_folder, series):
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series_folder)))
    assert np.array_equal(series.hu, sitk.GetArrayViewFromImage(image))
    assert np.allclose(series.point_at((100, 20, 30)), image.TransformIndexToPhysicalPoint((30, 20, 100)), atol=1e-3)


def test_every_lossless_transfer_syntax_gives_the_same_pixels(data):
    files = sorted((data / "formats").glob("*.dcm"))
    expected = sitk.GetArrayFromImage(sitk.ReadImage(str(files[0])))
    assert len(files) == 8
    assert all(np.array_equal(lc.load_scan(file).hu, expected) for file in files)


def test_copies_of_a_slice_in_other_transfer_syntaxes_are_duplicates(data):
    assert np.array_equal(lc.load_scan(data / "formats").hu, lc.load_scan(data / "formats/RLELossless.dcm").hu)


def test_copies_of_a_series_count_by_their_hu_and_not_by_their_bytes(small_scan, tmp_path):
    write_series(tmp_path / "a", small_scan, SeriesInstanceUID="1.2.3")
    write_series(tmp_path / "b", small_scan, SeriesInstanceUID="1.2.3", RescaleIntercept=-1024)
    assert_same(lc.load_scan(tmp_path), small_scan)
    write_series(tmp_path / "b", replace(small_scan, hu=small_scan.hu * 2), SeriesInstanceUID="1.2.3", RescaleSlope=2)
    with pytest.raises(lc.LungCADError, match="2 CT series"):
        lc.load_scan(tmp_path)


def test_truncation_is_refused_in_every_transfer_syntax(data, tmp_path):
    for file in (data / "formats").glob("*.dcm"):
        (tmp_path / file.name).write_bytes(file.read_bytes()[:-30_000])
        with pytest.raises(lc.LungCADError, match=file.name):
            lc.load_scan(tmp_path / file.name)


def test_each_slice_has_its_own_rescale(small_scan, tmp_path):
    tags = {
        "PixelRepresentation": 0,
        "RescaleSlope": lambda n: 0.5 if n % 2 else 1,
        "RescaleIntercept": lambda n: -2000 - n,
    }
    assert_same(lc.load_scan(write_series(tmp_path, small_scan, **tags)), small_scan)


def test_stripped_files_without_a_preamble_are_read(small_scan, tmp_path):
    for number, dataset in enumerate(build_datasets(small_scan, ImageType=["DERIVED", "SECONDARY", "ODD"])):
        for keyword in (
            "SOPClassUID",
            "SeriesInstanceUID",
            "PatientID",
            "InstanceNumber",
            "SliceThickness",
            "file_meta",
        ):
            delattr(dataset, keyword)
        dataset.save_as(tmp_path / f"I{number}", implicit_vr=True, little_endian=True)
    scan = lc.load_scan(tmp_path)
    assert_same(scan, small_scan)
    assert scan.series_uid.startswith("2.25.")


def test_enhanced_multi_frame(small_scan, tmp_path):
    def build_sequence(**values):
        item = pydicom.Dataset()
        item.update(values)
        return [item]

    frames = list(build_datasets(small_scan, RescaleIntercept=lambda n: -10 * n))[::-1]
    whole = frames[0].copy()
    whole.PerFrameFunctionalGroupsSequence = [
        build_sequence(
            PlanePositionSequence=build_sequence(ImagePositionPatient=dataset.ImagePositionPatient),
            PixelValueTransformationSequence=build_sequence(RescaleIntercept=dataset.RescaleIntercept, RescaleSlope=1),
        )[0]
        for dataset in frames
    ]
    whole.SharedFunctionalGroupsSequence = build_sequence(
        PlaneOrientationSequence=build_sequence(ImageOrientationPatient=whole.ImageOrientationPatient),
        PixelMeasuresSequence=build_sequence(PixelSpacing=whole.PixelSpacing, SliceThickness=2.5),
    )
    whole.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
    whole.NumberOfFrames = len(frames)
    whole.PixelData = b"".join(dataset.PixelData for dataset in frames)
    for keyword in (
        "ImagePositionPatient",
        "ImageOrientationPatient",
        "PixelSpacing",
        "RescaleIntercept",
        "SliceThickness",
    ):
        delattr(whole, keyword)
    whole.save_as(tmp_path / "enhanced.dcm", enforce_file_format=True)
    scan = lc.load_scan(tmp_path)
    assert_same(scan, small_scan)
    assert scan.details.thickness_mm == 2.5


def test_a_mixed_directory_gives_its_ct_series(small_scan, tmp_path):
    directory = write_series(tmp_path / "Müller 肺" / "deep", small_scan, name="IM{}")
    shutil.copytree(directory, tmp_path / "copy")
    dataset = replace(small_scan, hu=small_scan.hu[:1], origins_lps=small_scan.origins_lps[:1])
    write_series(tmp_path / "scout", small_scan, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path / "dose", dataset)
    write_series(tmp_path / "film", small_scan, Modality="DX")
    for name in (".DS_Store", "._1.dcm", "notes.xml", "Thumbs.db", "empty"):
        (tmp_path / name).write_bytes(b"" if name == "empty" else b"\x00\x05\x16\x07" * 99)
    assert_same(lc.load_scan(tmp_path), small_scan)


@pytest.mark.parametrize(
    "shared", [{}, {"SeriesInstanceUID": "1.2.3"}, {"SeriesInstanceUID": "1.2.3", "AcquisitionNumber": 1}]
)
def test_several_series_or_acquisitions_are_listed_and_can_be_chosen(small_scan, tmp_path, lungcad, shared):
    brighter = replace(small_scan, hu=small_scan.hu + 7)
    write_series(tmp_path / "a", small_scan, **{"AcquisitionNumber": 1} | shared)
    write_series(tmp_path / "b", brighter, **{"AcquisitionNumber": 2, "InstanceNumber": lambda n: 100 + n} | shared)
    message = lungcad("info", tmp_path, fails=True)
    assert "--series" in message and message.count("12 slices") == 2
    assert [lc.load_scan(tmp_path, name).fingerprint for name in "ab"] == [small_scan.fingerprint, brighter.fingerprint]
    assert lungcad("info", tmp_path, "--series", "b", "--json")["slices"] == 12


@pytest.mark.parametrize(
    ("heights", "thickness_mm", "gapped", "note"),
    [
        ([0, 10, 20, 30, 40], 1, True, "gapped"),
        ([0, 1, 10, 11, 20, 21, 30, 31], 1, True, "gapped"),
        ([0, 2.5, 5, 10, 12.5, 15], 2.5, True, "missing between S = 5.0 and 10.0"),
        ([0, 1, 2, 3, 5, 7, 8, 9, 10, 11, 12, 13], None, True, "missing between S = 3.0 and 5.0"),
        ([0, 2.501, 4.999, 7.5], 2.5, False, ""),
        ([0, 1, 2, 3, 5, 7, 9], 2, False, ""),
        ([0, 5, 10, 15], None, False, "too thick"),
    ],
)
def test_slices_keep_their_true_positions(small_scan, tmp_path, lungcad, heights, thickness_mm, gapped, note):
    write_series(tmp_path, move_to_heights(small_scan, heights, thickness_mm))
    assert np.allclose(lc.load_scan(tmp_path).positions_mm, heights)
    facts = lungcad("info", tmp_path, "--json")
    assert facts["gapped"] == gapped
    assert note in " ".join(facts["notes"]) and bool(note) == bool(facts["notes"])


def test_long_steps_in_a_volume_file_are_gaps_unless_the_thickness_is_stated(small_scan, tmp_path, lungcad):
    path = write_volume(tmp_path / "scan.nrrd", lc.Scan.from_array(small_scan.hu, (1, 1, 7)))
    assert lungcad("info", path, "--json")["gapped"]
    assert not lungcad("info", path, "--thickness", 7, "--json")["gapped"]
    assert "Fit for nodule volume" in lungcad("info", path)


def test_gantry_tilt_is_kept(small_scan, tmp_path, lungcad):
    tilted = replace(small_scan, row_step_lps=0.7 * np.array([0, np.cos(0.3), np.sin(0.3)]))
    for path in (write_series(tmp_path / "dicom", tilted), write_volume(tmp_path / "tilted.nrrd", tilted)):
        assert_same(lc.load_scan(path), tilted)
        assert lungcad("info", path, "--json")["tilt_degrees"] == pytest.approx(17.2)


def test_non_ascii_and_upper_case_names(small_scan, tmp_path):
    shutil.move(write_volume(tmp_path / "a.nii.gz", small_scan), tmp_path / "Żółć 肺.NII.GZ")
    assert_same(lc.load_scan(tmp_path / "Żółć 肺.NII.GZ"), small_scan)


@pytest.mark.parametrize(
    ("change", "expected_cause"),
    [
        (lambda hu: np.interp(hu, (-1350, 150), (0, 255)).astype(np.uint8), "8-bit"),
        (lambda hu: (hu.clip(-1000, 1000) // 8 + 125).astype(np.uint8), "8-bit"),
        (lambda hu: (hu - hu.mean()) / hu.std(), "normalised"),
        (lambda hu: (hu + 1024) / 4096, "normalised"),
        (lambda hu: np.where(hu < -1020, -2000, hu + 1024), "intercept"),
        (lambda hu: hu - 1024, "twice"),
        (lambda hu: hu - 8192, "twice"),
        (lambda hu: hu.clip(-160, 240), "clipped"),
        (lambda hu: hu.clip(-500, 1300), "clipped"),
    ],
)
def test_values_that_are_not_hu_are_refused(phantom, tmp_path, change, expected_cause):
    path = write_volume(tmp_path / "scan.nrrd", phantom.scan, change(phantom.scan.hu[40:50]))
    with pytest.raises(lc.LungCADError, match=expected_cause):
        lc.load_scan(path)


@pytest.mark.parametrize("modality", ["MR", "PT", "CR"])
def test_other_modalities_are_named(small_scan, tmp_path, lungcad, modality):
    assert modality in lungcad("info", write_series(tmp_path, small_scan, Modality=modality), fails=True)


@given(st.floats(0, 0.999))
def test_a_truncated_slice_is_refused_by_name(small_scan, tmp_path_factory, kept_fraction):
    damaged_path = write_series(tmp_path_factory.mktemp("cut"), small_scan) / "5.dcm"
    damaged_path.write_bytes(damaged_path.read_bytes()[: int(kept_fraction**3 * damaged_path.stat().st_size)])
    with pytest.raises(lc.LungCADError, match=r"5\.dcm"):
        lc.load_scan(damaged_path.parent)


def test_an_end_slice_without_a_position_is_not_silently_dropped(small_scan, tmp_path):
    write_series(tmp_path, small_scan)
    last = pydicom.dcmread(tmp_path / "11.dcm")
    del last.ImagePositionPatient
    last.save_as(tmp_path / "11.dcm")
    with pytest.raises(lc.LungCADError, match=r"11\.dcm"):
        lc.load_scan(tmp_path)


@given(st.floats(0, 0.99), st.sampled_from([".nii", ".nii.gz", ".nrrd", ".mha"]))
def test_a_truncated_volume_is_refused(small_scan, tmp_path_factory, kept_fraction, ending):
    path = write_volume(tmp_path_factory.mktemp("cut") / f"scan{ending}", small_scan)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(lc.LungCADError, match="truncated") as caught:
        lc.load_scan(path)
    assert "No such file" not in str(caught.value)


@given(st.integers(132, 900), st.binary(min_size=1, max_size=6))
def test_a_damaged_header_never_gives_a_traceback(small_scan, tmp_path_factory, offset, garbage):
    damaged_path = write_series(tmp_path_factory.mktemp("junk"), small_scan) / "5.dcm"
    content = damaged_path.read_bytes()
    damaged_path.write_bytes(content[:offset] + garbage + content[offset + len(garbage) :])
    try:
        scan = lc.load_scan(damaged_path.parent)
    except lc.LungCADError:
        return
    assert len(scan.hu) == len(small_scan.hu) or scan.holes.any()


def test_a_header_past_the_limit_is_refused_before_reading(small_scan, tmp_path):
    header = bytearray(write_volume(tmp_path / "a.nii", small_scan).read_bytes()[:400])
    struct.pack_into("<3h", header, 42, 30000, 30000, 30000)
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header))
    write_series(tmp_path / "dicom", small_scan, Rows=65000, Columns=65000)
    for name in ("huge.nii.gz", "dicom"):
        with pytest.raises(lc.LungCADError, match="limit"):
            lc.load_scan(tmp_path / name)


@pytest.mark.parametrize("text", ["-1.5,2,3", " (-1.5, 2, 3) ", "-1.5 2 3", "-1,5; 2; 3", "−1.5,2.0,+3"])
def test_typed_points(text):
    assert parse_point(text) == (-1.5, 2, 3)


@pytest.mark.parametrize("text", ["", "1,2", "1,5,2,3", "a,b,c", "nan,1,2", "1,5 2,5 3"])
def test_what_is_not_a_point(text):
    with pytest.raises(lc.LungCADError, match="three numbers"):
        parse_point(text)


def test_markups_in_ras_with_an_unplaced_point(tmp_path):
    points = [{"label": "A", "position": [1, 2, 3]}, {"position": [0, 0, 0], "positionStatus": "undefined"}]
    content = json.dumps({"markups": [{"type": "Fiducial", "coordinateSystem": "RAS", "controlPoints": points}]})
    (tmp_path / "a.mrk.json").write_text(content, encoding="utf-8-sig")
    assert read_markups(tmp_path / "a.mrk.json") == [("A", (-1, -2, 3))]


@pytest.mark.parametrize("fault", [{"positionStatus": "Placed"}, {"position": [1, 2, float("nan")]}])
def test_a_faulty_point_of_a_list_is_neither_dropped_nor_used(tmp_path, fault):
    points = [{"position": [1, 2, 3]}, {"position": [4, 5, 6]} | fault]
    (tmp_path / "a.mrk.json").write_text(json.dumps({"markups": [{"controlPoints": points}]}))
    with pytest.raises(lc.LungCADError, match="point 2"):
        read_markups(tmp_path / "a.mrk.json")
