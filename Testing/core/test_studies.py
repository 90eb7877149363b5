"""Studies as a PACS exports them: several series, archives, stray files and re-saved images."""

import json
import shutil
import sys
import tempfile
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_writer import assert_same, build_datasets, reorient_scan, write_series, write_volume
from pydicom.encaps import encapsulate, generate_frames

import lungcad_core as lc
from lungcad_core.imaging.description import compute_scan_digest, describe_scan
from lungcad_core.imaging.dicom.loading import read_details
from lungcad_core.reporting.dicom_source import read_source

STUDY = {"StudyInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4", "StudyDate": "20240305"}


@pytest.fixture(scope="module")
def chest(phantom):
    return lc.Scan.from_array(phantom.scan.hu[::5, ::3, ::3], np.multiply(phantom.scan.pixel_mm[0], (3, 3, 9)), 5)


@pytest.fixture(scope="module")
def crop(phantom):
    return lc.Scan.from_array(phantom.scan.hu[54:66, 100:160, 60:140], (0.8, 0.7, 2.5), thickness_mm=2.5)


def select_slices(scan, indices, thickness_mm):
    details = lc.ScanDetails(thickness_mm=thickness_mm)
    return replace(scan, hu=scan.hu[indices], origins_lps=scan.origins_lps[indices], details=details)


def get_load_error(path):
    with pytest.raises(lc.LungCADError) as caught:
        lc.load_scan(path)
    return caught.value


def delete_attribute(path, keyword):
    dataset = pydicom.dcmread(path)
    delattr(dataset, keyword)
    dataset.save_as(path)


def test_the_thinnest_smooth_axial_reconstruction_of_the_whole_lungs_is_chosen(chest, tmp_path):
    noise = np.random.default_rng(0).normal(0, 60, chest.hu.shape).astype(np.int16)
    thin_base = lc.Scan.from_array(chest.hu[:8].repeat(2, 0), (*chest.pixel_mm, chest.steps_mm[0] / 2), 1)
    reconstructions = {
        1: (select_slices(chest, slice(None, None, 2), 30), "B30f"),
        2: (replace(chest, hu=chest.hu + noise), "B70f"),
        3: (chest, "B30f"),
        4: (thin_base, "B30f"),
        5: (reorient_scan(chest, (1, 0, 2), (False, True, False)), "B30f"),
    }
    derived_tags = {"ImageType": ["DERIVED", "SECONDARY"], "AcquisitionNumber": 99, "SeriesNumber": 6}
    write_series(tmp_path / "6", select_slices(chest, slice(None, None, 3), 45), **derived_tags, **STUDY)
    for number, (scan, kernel) in reconstructions.items():
        tags = {"SeriesNumber": number, "ConvolutionKernel": kernel, "AcquisitionNumber": 1}
        write_series(tmp_path / str(number), scan, **tags, **STUDY)
    chosen = lc.load_scan(tmp_path)
    assert_same(chosen, chest)
    assert any("Series 3" in note and "1, 2, 3, 4, 5" in note for note in describe_scan(chosen)["notes"])
    assert compute_scan_digest(chosen) == compute_scan_digest(lc.load_scan(tmp_path, 3))
    assert len(lc.load_scan(tmp_path, 1).hu) == len(chest.hu[::2])


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("StudyDate", ("20230614", "20210614")),
        ("PatientID", ("A-1", "B-2")),
        ("AcquisitionTime", ("101500", "101530")),
        ("AcquisitionNumber", (7, 8)),
        ("ContrastBolusAgent", ("None", "Iohexol")),
        ("PatientPosition", ("HFS", "HFP")),
        ("SeriesDescription", ("Chest", "Chest expiration")),
        ("SeriesDescription", ("Arterial", "Venous")),
    ],
)
def test_different_acquisitions_are_listed_with_what_distinguishes_them(crop, tmp_path, keyword, values):
    for number, scan in enumerate((crop, select_slices(crop, slice(None, None, 2), 5))):
        write_series(tmp_path / str(number), scan, **STUDY | {"SeriesNumber": 2, keyword: values[number]})
    error = get_load_error(tmp_path)
    assert "2a, 2b" in error.message and str(values[1]) not in error.message
    assert all(f"{keyword} {value}" in error.detail for value in values) and "5 mm apart" in error.detail


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_an_archive_equals_its_directory_and_is_not_written_to_disk(crop, tmp_path, monkeypatch, archive_format):
    tags = {"PatientSex": "F", "SeriesNumber": 4, "InstanceNumber": lambda index: 50 - index}
    write_series(tmp_path / "study/thick", select_slices(crop, slice(None, None, 2), 5), SeriesNumber=5, **STUDY)
    write_series(tmp_path / "study/thin", crop, **tags, **STUDY)
    archive = shutil.make_archive(tmp_path / "study", archive_format, tmp_path / "study")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    archived = lc.load_scan(archive, 4)
    assert_same(archived, crop)
    assert replace(archived.details, files=()) == replace(lc.load_scan(tmp_path / "study", 4).details, files=())
    assert (archived.details.age_years, archived.details.sex, archived.details.series_number) == (73, "female", 4)
    assert archived.details.find_image_number(crop.origins_lps[3]) == 47
    assert len(read_source(archived).headers) == len(crop.hu)


@pytest.mark.parametrize("name", ["scan.nii.gz", "scan.mha", "scan.mhd", "scan.nhdr"])
def test_an_archived_volume_is_read(crop, tmp_path, name):
    (tmp_path / "volume").mkdir()
    write_volume(tmp_path / "volume" / name, crop)
    assert_same(lc.load_scan(shutil.make_archive(tmp_path / "volume", "zip", tmp_path / "volume")), crop)


@pytest.mark.parametrize(
    "keyword",
    ["ImagePositionPatient", "PixelSpacing", "RescaleIntercept", "Rows", "PixelRepresentation", "BitsAllocated"],
)
def test_a_required_attribute_that_one_slice_lacks_is_named(crop, tmp_path, keyword):
    delete_attribute(write_series(tmp_path, crop, RescaleIntercept=-1024) / "5.dcm", keyword)
    error = get_load_error(tmp_path)
    assert keyword in error.message and "truncated" not in error.message and error.path.name == "5.dcm"


@pytest.mark.parametrize(
    "keyword", ["SeriesInstanceUID", "AcquisitionNumber", "RescaleSlope", "PhotometricInterpretation", "Modality"]
)
def test_a_redundant_attribute_that_one_slice_lacks_changes_nothing(crop, tmp_path, keyword):
    delete_attribute(write_series(tmp_path, crop, AcquisitionNumber=2) / "5.dcm", keyword)
    assert_same(lc.load_scan(tmp_path), crop)


@pytest.mark.parametrize("syntax", ["1.2.840.10008.1.2.1.98", "1.2.840.10008.1.2.4.100", "1.2.3.4"])
def test_a_rare_transfer_syntax_is_read_or_named(crop, tmp_path, syntax):
    for index, dataset in enumerate(build_datasets(crop)):
        dataset.add(pydicom.DataElement("PixelData", "OB", encapsulate([dataset.PixelData]), is_undefined_length=True))
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(tmp_path / f"{index}.dcm", implicit_vr=False, little_endian=True, enforce_file_format=True)
    if syntax.endswith(".98"):
        assert_same(lc.load_scan(tmp_path), crop)
    else:
        message = get_load_error(tmp_path).message
        assert syntax in message and "not supported" in message


@pytest.mark.parametrize("has_imagecodecs", [True, False])
def test_lossless_jpeg_with_and_without_the_accelerator(data, tmp_path, monkeypatch, has_imagecodecs):
    if not has_imagecodecs:
        monkeypatch.setitem(sys.modules, "imagecodecs", None)
    path = data / "formats/JPEGProcess14SV1.dcm"
    assert_same(lc.load_scan(path), lc.load_scan(data / "formats/LittleEndianExplicit.dcm"))
    dataset = pydicom.dcmread(path)
    encoded = next(generate_frames(dataset.PixelData, number_of_frames=1))
    for truncated in (encoded[:50_000], encoded[:50_000] + encoded[60_000:]):
        dataset.PixelData = encapsulate([truncated])
        dataset.save_as(tmp_path / "truncated.dcm")
        assert "truncated" in get_load_error(tmp_path).message


@pytest.mark.parametrize(
    "tags",
    [
        {"SOPClassUID": pydicom.uid.ParametricMapStorage},
        {"RescaleType": "ML/100ML/MIN"},
        {"ImageType": ["DERIVED", "PRIMARY", "PERFUSION", "QUANTITY"]},
    ],
)
def test_a_parametric_map_is_named(crop, tmp_path, tags):
    assert "parametric maps" in get_load_error(write_series(tmp_path, crop, **tags)).message


def test_an_empty_file_is_skipped_with_a_note_unless_it_was_a_slice(crop, tmp_path, caplog):
    digest = compute_scan_digest(lc.load_scan(write_series(tmp_path, crop)))
    (tmp_path / "Secret.dcm").touch()
    scan = lc.load_scan(tmp_path)
    assert describe_scan(scan)["notes"] == ["An empty file was skipped."] and "Secret.dcm" in caplog.text
    assert compute_scan_digest(scan) == digest
    (tmp_path / "Secret.dcm").replace(tmp_path / "5.dcm")
    assert get_load_error(tmp_path).path.name == "5.dcm"


@pytest.mark.parametrize(
    ("manufacturer", "model", "tags", "expected"),
    [
        ("SIEMENS", "Sensation 16", {}, "SIEMENS Sensation 16"),
        ("New Vendor", "CT 64", {"KVP": 120, "ImageType": ["ORIGINAL", "SECONDARY"]}, "New Vendor CT 64"),
        ("SIEMENS", "OsiriX", {"KVP": 140}, ""),
        ("ADAC", "Pinnacle3", {}, ""),
        ("Siemens", "syngo.via.VB30A", {"KVP": 120}, ""),
        ("Unlisted Planning", "Plan 2", {"ImageType": ["ORIGINAL", "SECONDARY"]}, ""),
        ("Anonymized", "", {}, ""),
    ],
)
def test_the_scanner_is_the_real_one_or_unknown(crop, tmp_path, manufacturer, model, tags, expected):
    write_series(tmp_path, crop, Manufacturer=manufacturer, ManufacturerModelName=model, **tags)
    assert lc.load_scan(tmp_path).details.scanner == read_details(list(tmp_path.iterdir())).scanner == expected


def test_resaved_images_name_the_scanner_as_contributing_equipment(crop, tmp_path):
    equipment = pydicom.Dataset()
    equipment.update({"Manufacturer": "TOSHIBA", "ManufacturerModelName": "Aquilion"})
    equipment.PurposeOfReferenceCodeSequence = [pydicom.Dataset()]
    equipment.PurposeOfReferenceCodeSequence[0].CodeValue = "109101"
    write_series(tmp_path, crop, Manufacturer="Horos", ContributingEquipmentSequence=[equipment])
    details = lc.load_scan(tmp_path).details
    assert (details.scanner, details.resaved_by) == ("TOSHIBA Aquilion", "Horos")
    assert lc.ScanDetails(scanner="CMS, Inc. XiO").scanner == ""


@pytest.mark.parametrize("thickness_mm", [np.float32(0.7), np.float64(0.7), np.array(0.7)])
def test_a_numpy_thickness_gives_json_values(crop, thickness_mm):
    description = describe_scan(lc.Scan.from_array(crop.hu, np.float32([0.7, 0.7, 0.7]), thickness_mm))
    assert json.loads(json.dumps(description))["thickness_mm"] == 0.7
