"""DICOM exports, read back with pydicom and dcmqi and checked by dciodvfy; and the report, printed by Chromium."""

import shutil
import subprocess
from copy import deepcopy
from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest
from dcmqi_reader import import_segments, import_table
from dicom_writer import build_datasets, write_series, write_volume
from pydicom.sr.codedict import codes
from report_screenshot import run_chromium

import lungcad_core as lc
from lungcad_core.exam.opacity import measure_opacity
from lungcad_core.nodule.guidelines import Patient, advise_nodules
from lungcad_core.patterns import PATTERNS, format_title
from lungcad_core.reporting.outputs import build_nodule_labels, write_outputs

FILES = ("nodules.seg.dcm", "nodules.sr.dcm", "patterns.seg.dcm", "patterns.sr.dcm")


def require_program(name):
    if not shutil.which(name):
        pytest.skip(f"install {name}")
    return name


def list_validation_errors(path):
    checked = subprocess.run([require_program("dciodvfy"), path], capture_output=True, text=True, errors="replace")
    assert "Segmentation" in checked.stderr or "Comprehensive3DSR" in checked.stderr
    return [line for line in checked.stderr.splitlines() if line.startswith("Error")]


def read_labels(path, scan):
    """Each frame, put where its own position says."""
    seg = pydicom.dcmread(path)
    labels = np.zeros(scan.hu.shape, np.uint8)
    for pixels, frame in zip(
        seg.pixel_array.reshape(-1, seg.Rows, seg.Columns), seg.PerFrameFunctionalGroupsSequence, strict=True
    ):
        plane, row, column = scan.voxel_at(frame.PlanePositionSequence[0].ImagePositionPatient)
        assert (row, column) == (0, 0)
        labels[plane][pixels > 0] = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber
    return labels


def get_measurement(group, name):
    return group.get_measurements(name)[0].value


@pytest.fixture(scope="module")
def exported(series, series_nodules, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dicom")
    patterns = lc.map_patterns(series)
    nodules = [lc.assess_nodule(series, row["point_lps"]) for row in series_nodules]
    nodules[0] = replace(nodules[0], name="Ödem\\结节 " * 8)
    patient = Patient("first-screen", 60, "male", 3, True, False, False, "none")
    guidance = advise_nodules(series, nodules, patient, lobes=patterns.lobes)
    write_outputs(series, directory, nodules, patterns=patterns, guidance=guidance, dicom=True)
    return directory, nodules, patterns


@pytest.fixture
def few_slices(series, series_nodules, tmp_path):
    """Copy the eleven slices around a nodule, each changed by `edit`. Returns the command that assesses it."""

    def copy_slices(edit=lambda header: None):
        point = series_nodules[2]["point_lps"]
        plane = series.voxel_at(point)[0]
        (tmp_path / "scan").mkdir()
        for file in series.details.files[plane - 5 : plane + 6]:
            header = pydicom.dcmread(file)
            edit(header)
            header.save_as(tmp_path / "scan" / file.name)
        return "nodule", tmp_path / "scan", "--at", "{},{},{}".format(*point), "--out", tmp_path / "out"

    return copy_slices


@pytest.mark.parametrize("name", FILES)
def test_exports_are_valid_and_belong_to_the_study(exported, series, name):
    assert list_validation_errors(exported[0] / name) == []
    export = pydicom.dcmread(exported[0] / name)
    source = pydicom.dcmread(series.details.files[0])
    assert (export.PatientID, export.StudyInstanceUID) == (source.PatientID, source.StudyInstanceUID)
    assert source.SeriesInstanceUID in {item.value for item in export.iterall() if item.keyword == "SeriesInstanceUID"}


def test_segmentations_read_back_voxel_for_voxel(exported, series):
    directory, nodules, patterns = exported
    assert np.array_equal(read_labels(directory / "nodules.seg.dcm", series), build_nodule_labels(series, nodules))
    present = np.union1d(0, patterns.labels)
    assert np.array_equal(present[read_labels(directory / "patterns.seg.dcm", series)], patterns.labels)


def test_the_reports_read_back(exported):
    directory, nodules, patterns = exported
    report = hd.sr.srread(directory / "nodules.sr.dcm")
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    groups = report.content.get_volumetric_roi_measurement_groups(finding_type=codes.SCT.Nodule)
    for number, (group, nodule) in enumerate(zip(groups, nodules, strict=True), 1):
        assert get_measurement(group, codes.SCT.LongAxis) == pytest.approx(nodule.long_axis_mm, abs=0.01)
        assert get_measurement(group, codes.SCT.Volume) == pytest.approx(nodule.volume_mm3, abs=0.01)
        assert group.referenced_segment.referenced_segment_numbers == [number]
    assert groups[0].tracking_identifier.strip() == nodules[0].name.strip()
    texts = " ".join(item.value for item in report.iterall() if item.keyword == "TextValue")
    assert "Lung-RADS v2022, unconfirmed" in texts and nodules[0].model["checked_on"] in texts

    content = hd.sr.srread(directory / "patterns.sr.dcm").content
    (group,) = content.get_volumetric_roi_measurement_groups(finding_type=codes.DCM.GroundGlassOpacity)
    volumes = [item.value for item in group.get_measurements(codes.SCT.Volume)]
    expected = [patterns.regions[name].ml["ground_glass"] for name in ("lungs", "RUL", "RML", "RLL", "LUL", "LLL")]
    assert volumes == pytest.approx(expected, abs=0.001)


@pytest.fixture(scope="module")
def small(phantom, tmp_path_factory):
    """The phantom as a DICOM series, at half its resolution."""
    scan = lc.Scan.from_array(phantom.scan.hu[::2, ::2, ::2], (1.6, 1.6, 5), 5)
    return lc.load_scan(write_series(tmp_path_factory.mktemp("small"), scan))


def test_slicer_gives_each_pattern_its_name_and_lobes_when_some_are_absent(small, tmp_path):
    patterns = lc.map_patterns(small)
    patterns = replace(patterns, labels=np.where(np.isin(patterns.labels, (2, 4)), 1, patterns.labels).astype(np.uint8))
    write_outputs(small, tmp_path / "out", patterns=patterns, dicom=True)
    counts = dict(zip(PATTERNS, np.bincount(patterns.labels.ravel(), minlength=7)[1:].tolist(), strict=True))
    present = [name for name in PATTERNS if counts[name]]
    assert present[:2] == ["normal", "consolidation"]
    segments = import_segments(tmp_path / "out/patterns.seg.dcm", tmp_path / "seg")
    assert segments == [(format_title(name), counts[name]) for name in present]

    table = import_table(tmp_path / "out/patterns.sr.dcm", tmp_path)
    assert [name for name, _ in table] == [name for name, _ in segments]
    for name, (_, row) in zip(present, table, strict=True):
        assert len(row) == 12
        assert row["Volume [ml]"] == pytest.approx(patterns.regions["lungs"].ml[name], abs=0.001)
        assert row["Total in the left lower lobe [ml]"] == pytest.approx(patterns.regions["LLL"].ml[name], abs=0.001)
        percent = patterns.regions["RUL"].percent[name]
        assert row["Share of the right upper lobe [%]"] == pytest.approx(percent, abs=0.001)
    assert list_validation_errors(tmp_path / "out/patterns.sr.dcm") == []


@pytest.mark.parametrize("without_volume", ["", "A", "B"])
def test_slicer_shows_each_nodules_values_in_their_columns(small, phantom, tmp_path, without_volume):
    first, second = (lc.assess_nodule(small, point) for point in phantom.nodules_lps)
    named = {"A": first.reviewed("solid"), "A again": first, "B": second.reviewed("part-solid")}
    nodules = [
        replace(item, name=name, volume_mm3=None if name == without_volume else item.volume_mm3)
        for name, item in named.items()
    ]
    write_outputs(small, tmp_path / "out", nodules, dicom=True)
    segments = import_segments(tmp_path / "out/nodules.seg.dcm", tmp_path / "seg")
    assert segments == [("A", first.mask.sum()), ("B", second.mask.sum())]
    table = import_table(tmp_path / "out/nodules.sr.dcm", tmp_path)
    assert [name for name, _ in table] == ["A", "B"]
    report = pydicom.dcmread(tmp_path / "out/nodules.sr.dcm")
    comments = " ".join(item.value for item in report.iterall() if item.keyword == "TextValue")
    assert "A again" in comments
    for nodule, (_, row) in zip(nodules[::2], table, strict=True):
        assert (row["Long axis [mm]"], row["Long axis of the solid part [mm]"]) == (
            nodule.long_axis_mm,
            nodule.solid_mm,
        )
        suspicion = row["Chance of a mean LIDC reader rating above 3 of 5 [%]"]
        assert suspicion == pytest.approx(100 * nodule.suspicion, abs=0.01)
        if not without_volume:
            assert row["Volume [mm3]"] == pytest.approx(nodule.volume_mm3, abs=0.01)
        elif nodule.volume_mm3:
            assert f"{nodule.volume_mm3:,.0f} mm³" in comments


def test_opacities_are_exported_with_their_volumes(small, tmp_path):
    box = (slice(10, 20), slice(90, 110), slice(20, 60))
    stamp = lc.load_model("lungs").card.create_stamp()
    effusion = measure_opacity(small, "effusion", stamp, box, np.ones((10, 20, 40), bool), None)
    lc.write_exam(lc.Exam(small, opacities=(effusion,)), tmp_path / "out", dicom=True)
    assert import_segments(tmp_path / "out/opacities.seg.dcm", tmp_path / "seg") == [("Right effusion", 8000)]
    ((_, row),) = import_table(tmp_path / "out/opacities.sr.dcm", tmp_path)
    assert row["Volume [ml]"] == pytest.approx(8000 * 1.6 * 1.6 * 5 / 1000, abs=0.1)
    for name in ("opacities.seg.dcm", "opacities.sr.dcm"):
        assert list_validation_errors(tmp_path / "out" / name) == []


def build_multi_frame(slices, order):
    """One multi-frame image of these slices, in this order."""

    def build_sequence(**values):
        item = pydicom.Dataset()
        item.update(values)
        return [item]

    frames = [slices[index] for index in order]
    whole = deepcopy(slices[0])
    whole.PerFrameFunctionalGroupsSequence = [
        build_sequence(PlanePositionSequence=build_sequence(ImagePositionPatient=item.ImagePositionPatient))[0]
        for item in frames
    ]
    whole.SharedFunctionalGroupsSequence = build_sequence(
        PlaneOrientationSequence=build_sequence(ImageOrientationPatient=whole.ImageOrientationPatient),
        PixelMeasuresSequence=build_sequence(PixelSpacing=whole.PixelSpacing, SliceThickness=whole.SliceThickness),
    )
    whole.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
    whole.NumberOfFrames = len(frames)
    whole.PixelData = b"".join(item.PixelData for item in frames)
    del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing, whole.SliceThickness
    return whole


@pytest.mark.parametrize("multi_frame", [False, True])
def test_labels_follow_frames_that_are_stored_in_any_order(tmp_path, multi_frame):
    hu = np.full((5, 40, 40), -850, np.int16)
    hu[1, 10:20, 10:20] = hu[2, 12:18, 10:16] = 30
    stored = list(build_datasets(lc.Scan.from_array(hu, (1, 1, 2), 2)))
    (tmp_path / "scan").mkdir()
    if multi_frame:
        build_multi_frame(stored, (3, 0, 4, 2, 1)).save_as(tmp_path / "scan/all.dcm", enforce_file_format=True)
    else:
        for name, item in zip("daecb", stored, strict=True):
            item.save_as(tmp_path / "scan" / name, enforce_file_format=True)
    scan = lc.load_scan(tmp_path / "scan")
    write_outputs(scan, tmp_path / "out", [lc.assess_outline(scan, scan.hu > 0)], dicom=True)
    assert np.array_equal(read_labels(tmp_path / "out/nodules.seg.dcm", scan), hu > 0)
    assert (
        list_validation_errors(tmp_path / "out/nodules.seg.dcm")
        == list_validation_errors(tmp_path / "out/nodules.sr.dcm")
        == []
    )


def remove_optional_tags(header):
    for name in ("PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "AccessionNumber", "SliceThickness"):
        delattr(header, name)


def set_accented_name(header):
    header.SpecificCharacterSet = "ISO_IR 100"
    header.PatientName = "Müller^Zoë"


def flip_to_prone(header):
    far_corner = 511 * np.array([*map(float, header.PixelSpacing), 0])
    header.ImagePositionPatient = (np.array(header.ImagePositionPatient, float) + far_corner).round(4).tolist()
    header.PixelData = header.pixel_array[::-1, ::-1].tobytes()
    header.ImageOrientationPatient = [-1, 0, 0, 0, -1, 0]


def make_uneven(header):
    header.ImagePositionPatient[2] += 0.4 * (header.InstanceNumber % 3)


@pytest.mark.parametrize("edit", [remove_optional_tags, set_accented_name, flip_to_prone, make_uneven])
def test_odd_sources_give_valid_exports_in_the_right_place(lungcad, few_slices, tmp_path, edit):
    result = lungcad(*few_slices(edit), "--dicom", "--json")
    scan = lc.load_scan(tmp_path / "scan")
    centre = scan.point_at(np.argwhere(read_labels(tmp_path / "out/nodules.seg.dcm", scan)).mean(0))
    assert centre == pytest.approx(result["nodules"][0]["centre_lps"], abs=0.01)
    for name in FILES[:2]:
        assert list_validation_errors(tmp_path / "out" / name) == []
        assert (
            pydicom.dcmread(tmp_path / "out" / name).PatientName == pydicom.dcmread(scan.details.files[0]).PatientName
        )


def test_a_later_run_without_dicom_leaves_no_stale_export(lungcad, few_slices, tmp_path):
    command = few_slices()
    lungcad(*command, "--dicom")
    lungcad(*command)
    assert not list((tmp_path / "out").glob("*.dcm"))


def test_what_cannot_be_referred_to_is_refused(lungcad, few_slices, series, tmp_path):
    command = few_slices(lambda header: delattr(header, "FrameOfReferenceUID"))
    assert "lack FrameOfReferenceUID" in lungcad(*command, "--dicom", fails=True)
    scan = lc.load_scan(tmp_path / "scan")
    assert "Load it from DICOM" in lungcad(
        "ild", write_volume(tmp_path / "a.nrrd", scan), "--dicom", "--out", tmp_path, fails=True
    )
    with pytest.raises(lc.LungCADError, match="no longer has the voxels"):
        write_outputs(replace(scan, hu=scan.hu + 1), tmp_path / "out", [], dicom=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("paper", "width_pt"), [("A4", 595), ("letter", 612)])
def test_the_report_prints_within_the_margins(exported, tmp_path, paper, width_pt):
    from PIL import Image

    page = (exported[0] / "report.html").read_text(encoding="utf-8").replace("@page {", f"@page {{ size: {paper};")
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    require_program("chromium")
    run_chromium(tmp_path, "--no-pdf-header-footer", "--print-to-pdf=report.pdf")
    subprocess.run([require_program("pdftoppm"), "-r", "72", "-gray", "report.pdf", "page"], cwd=tmp_path, check=True)
    pages = [np.asarray(Image.open(file)) < 250 for file in sorted(tmp_path.glob("page*.pgm"))]
    assert 3 <= len(pages) <= 6
    for ink_mask in pages:
        columns = np.flatnonzero(ink_mask.any(0))
        assert abs(ink_mask.shape[1] - width_pt) <= 1
        assert 36 <= columns[0] <= 44 and columns[-1] <= width_pt - 36
    assert np.flatnonzero(pages[0].any(0))[-1] >= width_pt - 60
