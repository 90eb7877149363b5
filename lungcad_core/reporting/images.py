"""Images for reports. They are drawn from voxels alone, so no burnt-in header can reach them."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.measure import find_contours

from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.nodule.result import Nodule

if TYPE_CHECKING:
    from lungcad_core.nodule.follow_up.change import Change
    from lungcad_core.nodule.follow_up.pairing import Trace

SIZE = 220
LUNG_WINDOW = (-1350, 150)
OPACITY_COLOURS = {
    "multifocal": (0.95, 0.85, 0.3),
    "consolidation": (0.9, 0.45, 0.2),
    "effusion": (0.3, 0.5, 0.95),
    "pneumothorax": (0.7, 0.45, 0.9),
}
PLANES = {
    "Axial": ((0, 1, 0), (1, 0, 0), "ARL"),
    "Coronal": ((0, 0, -1), (1, 0, 0), "SRL"),
    "Sagittal": ((0, 0, -1), (0, 1, 0), "SAP"),
}
"""The LPS directions down and across each plane as radiologists view it, and the letters at its top, left and right."""


@dataclass(frozen=True)
class Picture:
    """Grey or RGB `pixels` from 0 to 255, with what is drawn over them, in their units."""

    title: str
    pixels: np.ndarray
    pixel_mm: float
    sides: str
    contours: tuple[str, ...] = ()
    lines: tuple[tuple[float, ...], ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """JSON values, with the pixels in `source`: grey ones without loss, and overlays as JPEG."""
        values = {name: value for name, value in vars(self).items() if name != "pixels"}
        return values | {"size": self.pixels.shape[:2], "source": encode_data_uri(self.pixels, self.pixels.ndim == 3)}


def to_greyscale(hu: np.ndarray) -> np.ndarray:
    """HU in the lung window, from 0 to 255."""
    low, high = LUNG_WINDOW
    return ((hu - np.float32(low)) * np.float32(255 / (high - low))).clip(0, 255)


def convert_to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.round().astype(np.uint8))


def encode_data_uri(pixels: np.ndarray, lossy: bool = False) -> str:
    """A grey or RGB array from 0 to 255, as a PNG or a JPEG to embed in a page."""
    buffer = io.BytesIO()
    image_format = "jpeg" if lossy else "png"
    convert_to_image(pixels).save(buffer, image_format, compress_level=1, quality=90, subsampling=0)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def get_plane_directions(scan: Scan, plane: str) -> np.ndarray:
    """Down and across the patient's plane, in the header's coordinates, whose orientation may be wrong."""
    return np.array(PLANES[plane][:2]) @ scan.lps_to_anatomy


def compute_plane_indices(
    scan: Scan, plane: str, centre_lps: np.ndarray, shape: tuple[int, int], pixel_mm: float
) -> np.ndarray:
    """Fractional (slice, row, column) [3, height, width] of a picture's pixels."""
    vertical, horizontal = get_plane_directions(scan, plane) * pixel_mm
    rows, columns = (np.arange(length) - (length - 1) / 2 for length in shape)
    if abs(horizontal @ scan.normal_lps) > 1e-6:
        return np.moveaxis(
            scan.index_at(centre_lps + rows[:, None, None] * vertical + columns[:, None] * horizontal), -1, 0
        )
    # Each row lies in one slice, where indices run evenly.
    step = scan.index_at(centre_lps + horizontal) - scan.index_at(centre_lps)
    return scan.index_at(centre_lps + rows[:, None] * vertical).T[..., None] + step[:, None, None] * columns


def sample_plane(values: np.ndarray, indices: np.ndarray, order: int, outside: float) -> np.ndarray:
    """`values` at fractional `indices`; a voxel reaches half a step past its centre."""
    inside = ((indices > -0.5) & (indices < np.reshape(values.shape, (3, 1, 1)) - 0.5)).all(0)
    picture = np.full(inside.shape, outside, np.float32)
    picture[inside] = ndimage.map_coordinates(
        values, [axis_indices[inside] for axis_indices in indices], np.float32, order, "nearest"
    )
    return picture


def trace_contours(box: Box, mask: np.ndarray, indices: np.ndarray) -> tuple[str, ...]:
    """The contours of a `mask` of `scan.hu[box]` in the plane of `indices`, as SVG point lists."""
    offsets = indices - np.reshape([span.start for span in box], (3, 1, 1))
    is_near = ((offsets > -1) & (offsets < np.reshape(mask.shape, (3, 1, 1)))).all(0)
    values = np.zeros(is_near.shape, np.float32)
    values[is_near] = ndimage.map_coordinates(mask.view(np.uint8), offsets[:, is_near], np.float32, 1, "grid-constant")
    contours = find_contours(values, 0.5)
    return tuple(" ".join(f"{column + 0.5:.1f},{row + 0.5:.1f}" for row, column in contour) for contour in contours)


def render_nodule_images(scan: Scan, nodule: Nodule) -> list[Picture]:
    """The segmented nodule in three planes, with its axes in the plane of measurement. One slice gives one plane."""
    planes = list(PLANES)[: 1 if len(scan.hu) == 1 else 3]
    return [_render_nodule(scan, nodule, plane, _choose_pixel_mm(nodule), plane) for plane in planes]


def render_change_images(scan: Scan, prior: Scan, change: Change) -> list[Picture]:
    """The prior beside the present scan, at one scale. Without a match, the location on the prior, if that is known."""
    match = change.match
    pixel_mm = _choose_pixel_mm(change.nodule, match.prior or change.nodule)
    if match.prior:
        prior_picture = _render_nodule(prior, match.prior, "Axial", pixel_mm, "Prior")
    elif match.point_lps:
        prior_picture = _render_location(prior, match.point_lps, pixel_mm, "Prior")
    else:
        return []
    return [prior_picture, _render_nodule(scan, change.nodule, "Axial", pixel_mm, "Now")]


def render_resolved_images(scan: Scan, prior: Scan, trace: Trace) -> list[Picture]:
    """A nodule of the prior beside its location on the present scan, if that is known."""
    pixel_mm = _choose_pixel_mm(trace.prior)
    pictures = [_render_nodule(prior, trace.prior, "Axial", pixel_mm, "Prior")]
    if trace.point_lps:
        pictures.append(_render_location(scan, trace.point_lps, pixel_mm, "Now"))
    return pictures


def _choose_pixel_mm(*nodules: Nodule) -> float:
    return max(48, *(2 * nodule.long_axis_mm for nodule in nodules)) / SIZE


def _render_location(scan: Scan, point_lps: Point, pixel_mm: float, title: str) -> Picture:
    indices = compute_plane_indices(scan, "Axial", np.array(point_lps), (SIZE, SIZE), pixel_mm)
    pixels = to_greyscale(sample_plane(scan.hu, indices, 1, LUNG_WINDOW[0]))
    return Picture(f"{title}, centred on the place", pixels, pixel_mm, PLANES["Axial"][2])


def _render_nodule(scan: Scan, nodule: Nodule, plane: str, pixel_mm: float, title: str) -> Picture:
    shows_axes = plane.lower() == nodule.measurement_plane
    centre_lps = np.mean(nodule.long_axis_lps, 0) if shows_axes else np.array(nodule.centre_lps)
    indices = compute_plane_indices(scan, plane, centre_lps, (SIZE, SIZE), pixel_mm)
    lines = []
    if shows_axes:
        vertical, horizontal = get_plane_directions(scan, plane)
        offsets_lps = np.array([nodule.long_axis_lps, nodule.short_axis_lps]) - centre_lps
        endpoints = offsets_lps @ np.transpose([horizontal, vertical]) / pixel_mm + SIZE / 2
        lines = endpoints.reshape(2, 4).round(1).tolist()
    pixels = to_greyscale(sample_plane(scan.hu, indices, 1, LUNG_WINDOW[0]))
    contours = trace_contours(nodule.box, nodule.mask, indices)
    return Picture(title, pixels, pixel_mm, PLANES[plane][2], contours, tuple(map(tuple, lines)))
