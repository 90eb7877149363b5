"""Deciding whether a DICOM frame is a CT slice in HU, and where it lies in the patient."""

import re
from dataclasses import dataclass

import numpy as np
from pydicom import uid

from lungcad_core.imaging.dicom.frames import Frame, translate_decoding_errors

GEOMETRY_NAMES = {
    "ImagePositionPatient": "position",
    "ImageOrientationPatient": "orientation",
    "PixelSpacing": "pixel spacing",
}
MAX_PIXELS_PER_BYTE = 25
"""No codec compresses a CT fifty times."""
_PROJECTION = re.compile(r"(?<![A-Z])(MIP|M(AX|IN)[ _]?IP|VRT|VOLUME_RENDER)(?![A-Z])")
_MATERIAL = re.compile(r"MAT_(SPECIFIC|FRACTIONAL|VALUE_BASED)|EFF_ATOMIC|ELECTRON_DENS|IODINE|PBV|Z_?EFF|MG/?ML|G/CM")
_PARAMETRIC_TYPE = re.compile(r"(?<![A-Z])(PARAMETRIC|QUANTITY|R?CB[FV]|R?MTT|R?TTP|TMAX|KTRANS|JACOBIAN)(?![A-Z])")
_OTHER_UNIT = re.compile(r"\w/\w\w|ML/|%|^(PCT|OD|EDW?|S|SEC|MS|GY)$")


@dataclass(frozen=True, eq=False)
class Slice:
    """A frame whose position in the patient is known."""

    frame: Frame
    origin_lps: np.ndarray
    steps_lps: np.ndarray
    """From one row to the next, and from one column to the next."""
    series_uid: str
    series_number: str
    acquisition_number: int | None
    instance_number: int
    """0 if the header has none."""

    @property
    def normal_lps(self) -> np.ndarray:
        normal = np.cross(*self.steps_lps[::-1])
        return normal / (np.linalg.norm(normal) or 1)


def describe_non_ct_frame(frame: Frame) -> str | None:
    """Return what kind of image the frame is, if its header says that it is not a CT slice in HU."""
    image_type = f"{frame.get_text('FrameType')} {frame.get_text('ImageType')}".upper()
    rescale_type = frame.get_text("RescaleType").upper()
    modality = frame.get_text("Modality") or "CT"
    if modality != "CT":
        return f"{modality if re.fullmatch('[A-Z]{2,8}', modality) else 'non-CT'} images"
    if "LOCALIZER" in image_type or frame.get_value("SamplesPerPixel", 1) != 1:
        return "localizers or screen captures"
    # An original series may be described by its purpose, such as "thin for MIP".
    description = "" if "ORIGINAL" in image_type else frame.get_text("SeriesDescription").upper()
    if _PROJECTION.search(f"{image_type} {description}"):
        return "intensity projections (MIP or MinIP), whose values are not those of the tissue"
    if _MATERIAL.search(f"{image_type} {rescale_type}"):
        return "material maps, such as dual-energy iodine maps, whose values are not HU"
    if (
        frame.sop_class_uid == uid.ParametricMapStorage
        or "PixelData" not in frame.header
        or _PARAMETRIC_TYPE.search(image_type)
        or _OTHER_UNIT.search(rescale_type)
    ):
        return "parametric maps, whose values are not HU"
    return None


def list_missing_geometry(frame: Frame) -> list[str]:
    """Return the keywords of the attributes that a slice needs and `frame` lacks."""
    return [keyword for keyword in GEOMETRY_NAMES if frame.get_value(keyword) is None]


def locate_frame(frame: Frame) -> Slice | str:
    """Return the frame in patient space or, if it is not a CT slice, what kind of image it is."""
    with translate_decoding_errors(frame.path):  # pydicom converts values on first use.
        if image_kind := describe_non_ct_frame(frame):
            return image_kind
        # Decoders allocate the size that a header claims before they read.
        pixel_count = frame.frame_count * frame.shape[0] * frame.shape[1]
        if pixel_count > 2**24 and pixel_count > MAX_PIXELS_PER_BYTE * frame.file.size_bytes:
            raise ValueError("Its header claims more pixels than it holds.")
        if frame.frame_count > 1 and not frame.get_value("PerFrameFunctionalGroupsSequence"):
            return "multi-frame images whose frames have no positions"
        geometry = [frame.get_value(keyword) for keyword in GEOMETRY_NAMES]
        if any(value is None for value in geometry):
            names = (f"{GEOMETRY_NAMES[keyword]} ({keyword})" for keyword in list_missing_geometry(frame))
            return "images with no " + " and no ".join(names)
        origin, directions, spacing = (np.asarray_chkfinite(list(value), float) for value in geometry)
        frame.get_value("SliceThickness")  # Converted now, so that an error names this file.
        series_number = frame.get_value("SeriesNumber")
        acquisition_number = frame.get_value("FrameAcquisitionNumber", frame.get_value("AcquisitionNumber"))
        return Slice(
            frame,
            origin.reshape(3),
            directions.reshape(2, 3)[::-1] * spacing.reshape(2, 1),
            frame.get_text("SeriesInstanceUID"),
            str(int(series_number)) if isinstance(series_number, int) else "",
            None if acquisition_number is None else int(acquisition_number),
            int(frame.get_value("InstanceNumber", 0)),
        )
