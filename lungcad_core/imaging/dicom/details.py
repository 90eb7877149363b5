"""The `ScanDetails` that DICOM headers give."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime

import pydicom

from lungcad_core.imaging.dicom.frames import Frame, translate_decoding_errors
from lungcad_core.imaging.dicom.slices import Slice
from lungcad_core.imaging.equipment import is_scanner_name
from lungcad_core.imaging.scan import ImageNumber, ScanDetails

IDENTIFYING_AGE = 90
"""An age from this one up could identify a patient. A placeholder birth date, such as 1900, also gives one."""
ACQUISITION_KEYWORDS = ("KVP", "ConvolutionKernel", "XRayTubeCurrent", "Exposure", "DataCollectionDiameter")
ACQUISITION_EQUIPMENT_CODE = "109101"
"""The purpose of a ContributingEquipmentSequence item that names the scanner: DICOM PS3.16, CID 7005."""
_SHALLOW_BREATHING = re.compile(
    r"(?<![a-z])(e[xk]s?pir|exp(?![a-z])|exhal|espira|free.?breath|tidal|4d(?![a-z])|4d.?ct|respirat\w+.gat)"
)


def build_details(frames: Sequence[Frame], slices: Sequence[Slice]) -> ScanDetails:
    """Return the details of the series that `frames` belong to. `slices` are those of them that have a position."""
    frame = frames[0]
    with translate_decoding_errors(frame.path):  # pydicom converts values on first use.
        thicknesses_mm = [item.get_value("SliceThickness") for item in frames]
        series_uids = {item.get_text("SeriesInstanceUID") for item in frames} - {""}
        study_date = frame.get_text("StudyDate") or frame.get_text("SeriesDate")
        scanner = next(_iter_scanner_names(frame), "")
        recorded_equipment = _format_equipment(frame.header)
        description = frame.get_text("SeriesDescription").lower()
        return ScanDetails(
            series_uid=series_uids.pop() if len(series_uids) == 1 else "",
            scanner=scanner,
            resaved_by=recorded_equipment if recorded_equipment != scanner else "",
            kernel=frame.get_text("ConvolutionKernel"),
            thickness_mm=max((float(value) for value in thicknesses_mm if isinstance(value, float)), default=0) or None,
            patient_id=frame.get_text("PatientID"),
            study_date=study_date,
            site=frame.get_text("InstitutionName"),
            age_years=_compute_age_years(frame, study_date),
            sex={"F": "female", "M": "male"}.get(frame.get_text("PatientSex").upper(), ""),
            described_as_shallow=_is_described_as_shallow(description),
            series_number=int(slices[0].series_number) if slices and slices[0].series_number else None,
            image_numbers=tuple(map(_get_image_number, slices)),
            files=tuple(dict.fromkeys(item.path for item in frames)),
        )


def _is_described_as_shallow(description: str) -> bool:
    """A description that names both phases, as a protocol's name does, says nothing about this series."""
    if re.search(r"(?<![a-z])insp", description):
        return False
    return bool(_SHALLOW_BREATHING.search(description))


def _get_image_number(ct_slice: Slice) -> ImageNumber:
    """Viewers number the frames of a multi-frame file from 1."""
    frame = ct_slice.frame
    left_mm, posterior_mm, superior_mm = ct_slice.origin_lps.tolist()
    return left_mm, posterior_mm, superior_mm, frame.index + 1 if frame.frame_count > 1 else ct_slice.instance_number


def _format_equipment(dataset: pydicom.Dataset) -> str:
    return f"{dataset.get('Manufacturer') or ''} {dataset.get('ManufacturerModelName') or ''}".strip()


def _iter_scanner_names(frame: Frame) -> Iterator[str]:
    """Yield the names that the header gives for the scanner, from the most to the least reliable."""
    for item in frame.get_value("ContributingEquipmentSequence", ()):
        codes = [code.get("CodeValue") for code in item.get("PurposeOfReferenceCodeSequence") or ()]
        if ACQUISITION_EQUIPMENT_CODE in codes and is_scanner_name(_format_equipment(item)):
            yield _format_equipment(item)
    has_acquisition_attributes = any(map(frame.get_text, ACQUISITION_KEYWORDS))
    is_secondary = "SECONDARY" in frame.get_text("ImageType")
    if is_scanner_name(_format_equipment(frame.header), has_acquisition_attributes or not is_secondary):
        yield _format_equipment(frame.header)


def _compute_age_years(frame: Frame, study_date: str) -> int | None:
    birth = _parse_date(frame.get_text("PatientBirthDate"))
    study = _parse_date(study_date)
    age_years = 0
    if recorded_age := re.fullmatch(r"(\d{1,3})Y?", frame.get_text("PatientAge")):
        age_years = int(recorded_age[1])
    elif birth and study:
        age_years = study.year - birth.year
        if (study.month, study.day) < (birth.month, birth.day):
            age_years -= 1
    return age_years if 0 < age_years < IDENTIFYING_AGE else None


def _parse_date(text: str) -> date | None:
    with suppress(ValueError):
        return datetime.strptime("".join(filter(str.isdigit, text)), "%Y%m%d").date()
    return None
