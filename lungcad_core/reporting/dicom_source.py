"""The images that a DICOM export refers to, and the segmentation on them."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom.charset import convert_encodings, default_encoding
from pydicom.filewriter import correct_ambiguous_vr_element
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from lungcad_core.errors import LungCADError
from lungcad_core.files import write_atomically
from lungcad_core.imaging.description import get_thickness_mm
from lungcad_core.imaging.dicom.frames import suppress_pydicom_warnings
from lungcad_core.imaging.dicom.loading import reread_series
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.segmentations import Segment
from lungcad_core.version import __version__

IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")
TYPE_2_ATTRIBUTES = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "PositionReferenceIndicator"),
)
NO_SOURCE = "A DICOM export refers to the source images, and this scan has none. Load it from DICOM."
EQUIPMENT = {"manufacturer": "LungCAD", "manufacturer_model_name": "LungCAD", "software_versions": __version__}


@dataclass(frozen=True)
class Source:
    """The files behind `scan`: their `headers`, and `stored`, the scan as they arrange and place it."""

    scan: Scan
    stored: Scan
    headers: Sequence[pydicom.Dataset]
    frames: list[int] | slice
    """For each frame of `headers`, its slice of `stored`."""

    def reorder_labels(self, labels: np.ndarray) -> np.ndarray:
        """An array like `scan.hu`, in the order of the frames."""
        return self.stored.from_axial(self.scan.to_axial(labels))[self.frames]


@suppress_pydicom_warnings()
def read_source(scan: Scan) -> Source:
    """Raises unless the scan's DICOM files are still there, hold the same voxels and can be referred to."""
    if not scan.details.files:
        raise LungCADError(NO_SOURCE)
    stored, frames = reread_series(scan.details)
    stored = stored.with_orientation(scan.details.orientation or "LPS")
    if not _has_same_voxels(stored.axial, scan.axial):
        raise LungCADError(
            "The scan no longer has the voxels of its DICOM files. Load it again, and do not resample it."
        )
    headers = list({frame.file: frame.header for frame in frames}.values())
    frame_count = sum(int(header.get("NumberOfFrames") or 1) for header in headers)
    if frame_count != len(stored.hu) or 1 < len(headers) < frame_count:
        raise LungCADError("A DICOM export needs single-frame files, or one multi-frame file of just this series.")
    for header in headers:
        del header.PixelData
        if missing_names := [name for name in IDENTIFIERS if not header.get(name)]:
            raise LungCADError(
                f"The DICOM files lack {missing_names[0]}, so nothing can refer to them. Export them again."
            )
        for name in TYPE_2_ATTRIBUTES:
            header.setdefault(name, "")
        for name, separators in (("PatientBirthDate", "[-.]"), ("StudyDate", "[-.]"), ("StudyTime", ":")):
            setattr(header, name, re.sub(separators, "", header.get(name) or ""))  # a retired way to write them
        header.SOPClassUID = header.get("SOPClassUID") or pydicom.uid.CTImageStorage
        header.Modality = "CT"
        if header.PatientSex not in ("M", "F", "O"):
            header.PatientSex = ""
        if "NumberOfFrames" not in header and not header.get("SliceThickness"):
            header.SliceThickness = round(get_thickness_mm(stored) or 1.0, 4)
    if frame_count == len(headers):
        return Source(scan, stored, headers, slice(None))
    return Source(scan, stored, headers, np.argsort([frame.index for frame in frames]).tolist())


def _has_same_voxels(first: Scan, second: Scan) -> bool:
    return first.hu.shape == second.hu.shape and all(map(np.array_equal, first.hu, map(as_hu, second.hu)))


def build_segmentation(
    source: Source,
    labels: np.ndarray,
    segments: Sequence[tuple[Segment, Code]],
    models: Sequence[dict[str, Any]],
    title: str,
    clicked: bool,
) -> hd.seg.Segmentation:
    """A binary segmentation, the kind that viewers read best. `labels` counts through `segments` from 1."""
    descriptions = [
        hd.seg.SegmentDescription(
            number,
            truncate_text(segment.name),
            codes.SCT.Tissue if code == codes.SCT.Lung else codes.SCT.MorphologicallyAbnormalStructure,
            code,
            "SEMIAUTOMATIC" if clicked else "AUTOMATIC",
            hd.AlgorithmIdentificationSequence(
                truncate_text(f"LungCAD {model['name']}"),
                codes.DCM.ArtificialIntelligence,
                model["version"] or "unsaved",
                parameters={"checked_on": model["checked_on"]},
            ),
            tracking_uid=hd.UID(),
            tracking_id=segment.name,
            anatomic_regions=[codes.SCT.Lung],
            display_color=hd.color.CIELabColor.from_rgb(*(round(255 * value) for value in segment.colour)),
        )
        for number, ((segment, code), model) in enumerate(zip(segments, models, strict=True), 1)
    ]
    seg = hd.seg.Segmentation(
        source.headers,
        source.reorder_labels(labels),
        "BINARY",
        descriptions,
        device_serial_number="none",
        content_label="LUNGCAD",
        content_description="For research; not a medical device",
        **build_series_arguments(f"{title}, segmentation", 301),
    )
    # highdicom may name a lone segment once for all frames. Many readers, its own among them, look in each frame.
    if "SegmentIdentificationSequence" in (shared := seg.SharedFunctionalGroupsSequence[0]):
        for frame in seg.PerFrameFunctionalGroupsSequence:
            frame.SegmentIdentificationSequence = shared.SegmentIdentificationSequence
        del shared.SegmentIdentificationSequence
    return seg


def build_series_arguments(title: str, number: int) -> dict[str, Any]:
    """The arguments that every export takes."""
    uids = {"series_instance_uid": hd.UID(), "sop_instance_uid": hd.UID()}
    numbers = {"series_number": number, "instance_number": 1}
    return EQUIPMENT | uids | numbers | {"series_description": f"LungCAD {title} (research)"}


def truncate_text(text: str) -> str:
    """As a DICOM long string allows: one line of 64 bytes, without a backslash."""
    return " ".join(text.replace("\\", "/").split()).encode()[:64].decode(errors="ignore")


def write_dataset(path: Path, dataset: pydicom.Dataset) -> Path:
    """Write in UTF-8, which holds both the patient's name and the reader's names for nodules."""
    dataset.SpecificCharacterSet = "ISO_IR 192"
    _resolve_encoding(dataset, set())
    with write_atomically(path) as partial_path:
        dataset.save_as(partial_path, enforce_file_format=True)
    return path


def _resolve_encoding(dataset: pydicom.Dataset, visited_ids: set[int]) -> None:
    """Parse each item and fix its ambiguous VRs, once, and declare it to be in our encoding already.

    Otherwise pydicom does both again at every level of nesting, and for every frame that shares the item.
    """
    visited_ids.add(id(dataset))
    for element in dataset:
        correct_ambiguous_vr_element(element, dataset, True)
        for item in element.value if element.VR == "SQ" else ():
            if id(item) not in visited_ids:
                _resolve_encoding(item, visited_ids)
    character_set = dataset.get("SpecificCharacterSet")
    dataset.set_original_encoding(False, True, convert_encodings(character_set) if character_set else default_encoding)


@contextmanager
def translate_source_errors() -> Iterator[None]:
    """highdicom copies many attributes from the source images, and refuses those that break the standard.

    Of lesser faults it warns, quoting the patient's name to the console.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            yield
    except (AttributeError, ValueError) as error:
        raise LungCADError("The source images do not allow a DICOM export. Export them again.", detail=error) from error
