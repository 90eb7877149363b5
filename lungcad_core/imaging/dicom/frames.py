"""The frames in DICOM files, and their attributes."""

from __future__ import annotations

import io
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.archives import InputFile
from lungcad_core.imaging.hounsfield import check_size

MAX_FILE_COUNT = 100_000
DEFER_BYTES = 4096
PREAMBLE_BYTES = 128
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
FUNCTIONAL_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "RescaleType": "PixelValueTransformationSequence",
    "FrameType": "CTImageFrameTypeSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "ConvolutionKernel": "CTReconstructionSequence",
    "KVP": "CTXRayDetailsSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
}
"""The functional group in which an enhanced multi-frame file stores each attribute."""

type ValueCache = dict[Hashable, Any]
"""pydicom's conversion of each raw value. Most values repeat in all files of a series, and converting one is slow."""


@dataclass(frozen=True, eq=False)
class Frame:
    """A single-frame file, or the frame at `index` of a multi-frame file."""

    file: InputFile
    header: pydicom.Dataset
    index: int = 0
    value_cache: ValueCache = field(default_factory=dict, repr=False)

    @property
    def path(self) -> Path:
        return self.file.path

    def get_value(self, keyword: str, default: Any = None) -> Any:
        """Return an attribute from this frame's functional groups or the header; `default` if absent or empty."""
        if keyword in FUNCTIONAL_GROUPS:
            for groups in self._functional_groups:
                for item in groups.get(FUNCTIONAL_GROUPS[keyword]) or ():
                    if not _is_empty(value := item.get(keyword)):
                        return value
        value = self._get_header_value(keyword)
        return default if _is_empty(value) else value

    def get_text(self, keyword: str) -> str:
        """Return an attribute as text, with spaces between multiple values."""
        value = self.get_value(keyword, "")
        return " ".join(map(str, value)) if isinstance(value, pydicom.multival.MultiValue) else str(value).strip()

    def require_value(self, keyword: str) -> Any:
        if (value := self.get_value(keyword)) is None:
            raise create_missing_attribute_error(self.path, keyword)
        return value

    @cached_property
    def sop_class_uid(self) -> str | None:
        return self.get_value("SOPClassUID") or self.header.file_meta.get("MediaStorageSOPClassUID")

    @cached_property
    def frame_count(self) -> int:
        return int(self.get_value("NumberOfFrames") or 1)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.require_value("Rows"), self.require_value("Columns")

    def _get_header_value(self, keyword: str) -> Any:
        element = self.header.get_item(keyword_dict[keyword], keep_deferred=True)
        if element is None:
            return None
        if not isinstance(element, RawDataElement) or element.value is None or element.VR == "SQ":
            return self.header[element.tag].value
        key = keyword, element.VR, element.value, element.is_little_endian, self._character_set
        if key not in self.value_cache:
            self.value_cache[key] = self.header[element.tag].value
        return self.value_cache[key]

    @cached_property
    def _character_set(self) -> str:
        return str(self.header.original_character_set)

    @cached_property
    def _functional_groups(self) -> list[pydicom.Dataset]:
        indices = {"PerFrameFunctionalGroupsSequence": self.index, "SharedFunctionalGroupsSequence": 0}
        return [items[index] for keyword, index in indices.items() if (items := self._get_header_value(keyword))]


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


@contextmanager
def suppress_pydicom_warnings() -> Iterator[None]:
    """pydicom warns about every nonstandard value in every file. The values that LungCAD uses are validated here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def create_damaged_file_error(path: Path, cause: object) -> LungCADError:
    return LungCADError("A DICOM file is truncated or cannot be decoded. Copy or export the series again.", path, cause)


def create_missing_attribute_error(path: Path, keyword: str) -> LungCADError:
    group, element = divmod(keyword_dict[keyword], 0x10000)
    return LungCADError(
        f"A slice lacks the DICOM attribute {keyword} ({group:04X},{element:04X}). "
        "Export the series again, with that attribute kept.",
        path,
    )


@contextmanager
def translate_decoding_errors(path: Path) -> Iterator[None]:
    """Report a parser's or decoder's exception, which may be of any type, as damage to the file at `path`."""
    try:
        yield
    except (LungCADError, MemoryError):
        raise
    except PermissionError as error:
        raise LungCADError(f"A file cannot be read: {error.strerror}. Check its permissions.", path) from error
    except Exception as error:
        raise create_damaged_file_error(path, str(error).strip().rpartition("\n")[2]) from error


def is_dicom(file: InputFile) -> bool:
    """A file without the preamble starts with a tag of group 2 or 8."""
    with file.open_stream() as stream:
        start = stream.read(PREAMBLE_BYTES + 4)
    return start[PREAMBLE_BYTES:] == b"DICM" or (start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\x00")


@suppress_pydicom_warnings()
def read_frames(path: Path) -> list[Frame]:
    """Return the frames of a DICOM image file without reading its pixels, and no frames for any other file."""
    return read_file_frames(InputFile(path), {})


def read_file_frames(file: InputFile, value_cache: ValueCache) -> list[Frame]:
    """As `read_frames`, for one of many files that share `value_cache`. The caller suppresses pydicom's warnings."""
    with translate_decoding_errors(file.path):
        if not is_dicom(file):
            if file.path.suffix.lower() == ".dcm" and not file.path.name.startswith(".") and file.size_bytes:
                raise ValueError("It has no DICOM header.")
            return []
        source = file.path if file.content is None else io.BytesIO(file.content)
        header = pydicom.dcmread(source, defer_size=DEFER_BYTES, force=True)
        first_frame = Frame(file, header, 0, value_cache)
        if not any(keyword in header for keyword in PIXEL_KEYWORDS):
            if header.file_meta.get("MediaStorageSOPClassUID") in CT_CLASSES or not len(header):
                raise ValueError("It ends before its pixels.")
            if first_frame.sop_class_uid in CT_CLASSES:
                raise create_missing_attribute_error(file.path, "PixelData")
            return []
        frame_count = first_frame.frame_count
        check_size((frame_count, *first_frame.shape))
        if frame_count > MAX_FILE_COUNT:
            raise ValueError(f"It claims {frame_count:,} frames.")
        return [first_frame, *(Frame(file, header, index, value_cache) for index in range(1, frame_count))]
