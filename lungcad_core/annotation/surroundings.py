"""The neighbouring slices and the locator image that are stored with an ROI, and the removal of burned-in text."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import ndimage

from lungcad_core.imaging.morphology import close_mask, dilate_image, dilate_mask, erode_image, keep_largest_component
from lungcad_core.imaging.scan import Scan

NEIGHBOURS_PER_SIDE = 3
NEIGHBOUR_STEP_MM = 2.0
"""Thinner slices are subsampled to about this step, so that the neighbours cover a useful distance."""
LOCATOR_SIZE = 128
AIR_HU = -1000
MIN_BODY_HU = -400
MAX_STROKE_WIDTH_MM = 6.0
MIN_STROKE_CONTRAST_HU = 200
MIN_OVERLAY_HU = 300
MIN_OVERLAY_PIXEL_COUNT = 6


@dataclass(frozen=True, eq=False)
class Surroundings:
    """What a reader can see of an ROI's scan without opening it."""

    slice_offsets: np.ndarray
    """Each neighbour's distance from the ROI's slice in slices, ascending towards the head."""
    offsets_mm: np.ndarray
    contexts: np.ndarray = field(repr=False)
    """The ROI's context on each neighbouring slice, in HU [n, 96, 96]."""
    locator: np.ndarray = field(repr=False)
    """A coarse square image of the ROI's whole slice, in HU."""
    locator_box: np.ndarray
    """The ROI's left, top, right and bottom edges, as fractions of the locator's side."""

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **vars(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(**arrays)


def select_neighbour_offsets(axial: Scan, plane: int) -> np.ndarray:
    """Return the offsets from slice `plane` of the neighbours to store. The scan's ends limit them."""
    stride = max(1, round(NEIGHBOUR_STEP_MM / axial.slice_widths_mm[plane]))
    offsets = stride * np.arange(-NEIGHBOURS_PER_SIDE, NEIGHBOURS_PER_SIDE + 1)
    return offsets[(offsets != 0) & (plane + offsets >= 0) & (plane + offsets < len(axial.hu))]


def remove_strokes(hu: np.ndarray, pixel_mm: tuple[float, float]) -> np.ndarray:
    """Return the 2D image without bright structures narrower than MAX_STROKE_WIDTH_MM."""
    radius = _get_stroke_radius(pixel_mm)
    return dilate_image(erode_image(np.maximum(hu, AIR_HU), radius, box=True), radius, box=True)


def find_exterior(stroke_free_hu: np.ndarray, roi_centre: tuple[int, int]) -> np.ndarray:
    """Return the mask of the air around the body. It is empty if no body encloses the ROI, as in a cropped scan."""
    exterior = ~ndimage.binary_fill_holes(keep_largest_component(stroke_free_hu[::2, ::2] > MIN_BODY_HU))
    exterior = exterior.repeat(2, 0).repeat(2, 1)[: stroke_free_hu.shape[0], : stroke_free_hu.shape[1]]
    return np.zeros_like(exterior) if exterior[roi_centre] else exterior


def erase_text(hu: np.ndarray, exterior: np.ndarray, pixel_mm: tuple[float, float]) -> np.ndarray:
    """Return the 2D patch with burned-in text replaced by its background. All other pixels keep their values.

    Text is any bright stroke in the `exterior` and, anywhere, a bright stroke of constant value: tissue has noise.
    """
    from skimage.measure import label  # slow to import

    background = remove_strokes(hu, pixel_mm)
    strokes = hu > background.astype(np.int32) + MIN_STROKE_CONTRAST_HU
    text = strokes & exterior
    if (bright_strokes := strokes & (hu > MIN_OVERLAY_HU)).any():
        constant_regions = label(np.where(bright_strokes, hu, 0))
        text |= bright_strokes & (np.bincount(constant_regions.ravel()) >= MIN_OVERLAY_PIXEL_COUNT)[constant_regions]
    if not text.any():
        return hu
    # The replaced area has no noise. Closing merges its letters, which would otherwise be legible by that.
    replaced = dilate_mask(close_mask(text, 7, box=True), 2, box=True)
    return np.where(replaced, background, hu)


def create_locator(
    stroke_free_hu: np.ndarray, exterior: np.ndarray, pixel_mm: tuple[float, float], roi_box: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a square image of the body with no detail as fine as text, and `Surroundings.locator_box`.

    `roi_box` is [[top, left], [bottom, right]], in pixel edges of the slice.
    """
    radius = _get_stroke_radius(pixel_mm)
    hu = erode_image(dilate_image(stroke_free_hu, radius, box=True), radius, box=True)  # removes dark text
    hu[exterior] = AIR_HU
    rows, columns = (np.flatnonzero(~exterior.all(axis)) for axis in (1, 0))
    first_edges = np.array([rows[0], columns[0]])
    last_edges = np.array([rows[-1], columns[-1]]) + 1
    side_mm = ((last_edges - first_edges) * pixel_mm).max()
    side_pixels = side_mm / np.array(pixel_mm)
    origin = (first_edges + last_edges - side_pixels) / 2
    scale = side_pixels / LOCATOR_SIZE
    locator = ndimage.affine_transform(
        hu, scale, origin + scale / 2 - 0.5, (LOCATOR_SIZE, LOCATOR_SIZE), np.int16, order=1, cval=AIR_HU
    )
    return locator, ((roi_box - origin) / side_pixels)[:, ::-1].ravel()


def _get_stroke_radius(pixel_mm: tuple[float, float]) -> np.ndarray:
    return np.rint(MAX_STROKE_WIDTH_MM / 2 / np.array(pixel_mm))
