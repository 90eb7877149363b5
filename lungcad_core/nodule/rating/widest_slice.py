"""A nodule's widest slice, as the raters that work in 2D take it."""

from dataclasses import dataclass

import numpy as np

from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.morphology import dilate_mask
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.measurement.axes import measure_long_axis, segment_cavity
from lungcad_core.nodule.segmentation.outline import Outline

MARGIN_MM = 20


@dataclass(frozen=True)
class WidestSlice:
    """The HU and mask [row, column] within MARGIN_MM of the outline's box."""

    hu: np.ndarray
    mask: np.ndarray
    pixel_mm: tuple[float, float]

    @property
    def long_axis_mm(self) -> float:
        return measure_long_axis(self.mask, self.pixel_mm).length_mm


def extract_widest_slice(axial: Scan, outline: Outline) -> WidestSlice:
    """A cavity is filled with the wall's density, or its gas would be rated as ground glass."""
    index = outline.box[0].start + int(outline.mask.sum((1, 2)).argmax())
    rows, columns = (
        slice(max(span.start - round(MARGIN_MM / pixel_mm), 0), min(span.stop + round(MARGIN_MM / pixel_mm), size))
        for span, pixel_mm, size in zip(outline.box[1:], axial.pixel_mm, axial.hu.shape[1:], strict=True)
    )
    hu = as_hu(axial.hu[index, rows, columns])
    mask = outline.crop_to((slice(index, index + 1), rows, columns))[0]
    cavity = segment_cavity(hu, mask, axial.pixel_mm)
    if cavity.any():
        wall_hu = np.percentile(hu[mask & ~cavity], 75).astype(hu.dtype)
        hu = np.where(dilate_mask(cavity, 1) & mask, wall_hu, hu)
    return WidestSlice(hu, mask, axial.pixel_mm)
