"""Cropping an ROI from a scan, with its lobe, flags and surroundings."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.flags import ROI_BOX, find_flags
from lungcad_core.annotation.surroundings import (
    Surroundings,
    create_locator,
    erase_text,
    find_exterior,
    remove_strokes,
    select_neighbour_offsets,
)
from lungcad_core.annotation.vocabulary import parse_lobe
from lungcad_core.errors import LungCADError
from lungcad_core.ild.rois import CONTEXT_SIZE, ROI_SIZE, get_roi_corner, resample_context, with_context
from lungcad_core.imaging.scan import Point, Scan, ScanDetails

if TYPE_CHECKING:
    from lungcad_core.anatomy.result import Anatomy

Corner = tuple[int, int, int]
"""As `Roi.corner`."""


@dataclass(frozen=True)
class Placement:
    """All that a collection stores of a scan for one ROI."""

    scan: str
    """The scan's fingerprint."""
    details: ScanDetails
    corner: Corner
    point_lps: Point
    pixel_mm: tuple[float, float]
    fixed_pixel_mm: float | None
    lobe: str
    flags: tuple[str, ...]
    context: np.ndarray = field(repr=False)
    surroundings: Surroundings = field(repr=False)

    @property
    def pixels(self) -> str:
        """The ID of these pixels, which is the same in every collection."""
        if self.fixed_pixel_mm:
            return compute_digest(self.scan, *self.corner, self.fixed_pixel_mm)
        return compute_digest(self.scan, *self.corner)


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


class RoiCropper:
    """Crops ROIs from one scan, with native pixels or resampled to `fixed_pixel_mm`.

    `recorded_scan` has the header's orientation, so that no ROI changes when the true one is detected or stated.
    """

    def __init__(self, scan: Scan, anatomy: Anatomy | None = None, fixed_pixel_mm: float | None = None) -> None:
        self.scan = scan
        self.anatomy = anatomy
        self.fixed_pixel_mm = fixed_pixel_mm
        self.recorded_scan = scan.with_orientation("LPS") if scan.details.orientation else scan
        self.axial = self.recorded_scan.axial
        self.pixel_mm = (fixed_pixel_mm, fixed_pixel_mm) if fixed_pixel_mm else self.axial.pixel_mm
        self.native_size = ROI_SIZE * np.divide(self.pixel_mm, self.axial.pixel_mm)
        """An ROI's height and width in native pixels."""

    def find_corner(self, point_lps: ArrayLike) -> Corner:
        """Return the corner of the ROI around a point. Raises if the ROI would extend beyond the scan."""
        corner = get_roi_corner(self.recorded_scan, point_lps)
        if not self.is_inside_scan(corner):
            side_mm = ROI_SIZE * self.pixel_mm[0]
            raise LungCADError(f"An ROI of {side_mm:.0f} mm here would run over the scan's edge. Move it inward.")
        return corner

    def is_inside_scan(self, corner: Corner) -> bool:
        first_edges, last_edges = self.get_box(corner)
        return bool((first_edges > -0.5).all() and (last_edges < np.add(self.axial.hu.shape[1:], 0.5)).all())

    def get_box(self, corner: Corner) -> np.ndarray:
        """Return the ROI's [[top, left], [bottom, right]], in edges of native pixels."""
        return np.add(corner[1:], ROI_SIZE / 2) + np.outer([-0.5, 0.5], self.native_size)

    def get_point(self, corner: Corner) -> Point:
        """Return the centre of native pixel [15, 15], from which `find_corner` gives this corner again."""
        left, posterior, superior = self.axial.point_at(np.add(corner, (0, ROI_SIZE // 2, ROI_SIZE // 2))).tolist()
        return left, posterior, superior

    def crop_context(self, corner: Corner) -> np.ndarray:
        return self._resample_patch(self._crop_patch(self.axial.hu[corner[0]], corner))

    def crop_labels(self, labels: np.ndarray, corner: Corner) -> np.ndarray:
        """Return the part of an array like `scan.hu` that corresponds to `crop_context`."""
        patch = self._crop_patch(self.recorded_scan.to_axial(labels)[corner[0]], corner)
        return self._resample_patch(patch, is_mask=True)

    def find_flags(self, corner: Corner) -> tuple[str, ...]:
        if self.anatomy is None:
            return find_flags(self.crop_context(corner), self.pixel_mm)
        lung = self.crop_labels(self.anatomy.lungs, corner) > 0
        trees = None if self.anatomy.trees is None else self.crop_labels(self.anatomy.trees, corner)
        return find_flags(self.crop_context(corner), self.pixel_mm, lung, trees)

    def find_lobe(self, corner: Corner) -> str:
        """Return the lobe that contains most of the ROI, or "" if the anatomy has none there."""
        if self.anatomy is None or self.anatomy.lobes is None:
            return ""
        values = self.crop_labels(self.anatomy.lobes, corner)[ROI_BOX]
        return LOBES[np.bincount(values[values > 0]).argmax() - 1] if values.any() else ""

    def create_placement(self, point_lps: ArrayLike, lobe: str | None = None) -> Placement:
        """Crop the ROI around a point. A `lobe` of None is looked up in the anatomy, and "" is left unknown."""
        corner = self.find_corner(point_lps)
        context, surroundings = self.crop_images(corner)
        return Placement(
            scan=self.scan.fingerprint,
            details=self.scan.details,
            corner=corner,
            point_lps=self.get_point(corner),
            pixel_mm=self.pixel_mm,
            fixed_pixel_mm=self.fixed_pixel_mm,
            lobe=self.find_lobe(corner) if lobe is None else parse_lobe(lobe),
            flags=self.find_flags(corner),
            context=context,
            surroundings=surroundings,
        )

    def crop_images(self, corner: Corner) -> tuple[np.ndarray, Surroundings]:
        """Return the ROI's context and its surroundings, without burned-in text."""
        plane, top, left = corner
        native_mm = self.axial.pixel_mm
        stroke_free_hu = remove_strokes(self.axial.hu[plane], native_mm)
        exterior = find_exterior(stroke_free_hu, (top + ROI_SIZE // 2, left + ROI_SIZE // 2))
        exterior_patch = self._crop_patch(exterior.view(np.uint8), corner) > 0
        slice_offsets = select_neighbour_offsets(self.axial, plane)
        patches = (self._crop_patch(self.axial.hu[plane + offset], corner) for offset in (0, *slice_offsets))
        contexts = np.stack([self._resample_patch(erase_text(hu, exterior_patch, native_mm)) for hu in patches])
        offsets_mm = self.axial.positions_mm[plane + slice_offsets] - self.axial.positions_mm[plane]
        locator, locator_box = create_locator(stroke_free_hu, exterior, native_mm, self.get_box(corner))
        return contexts[0], Surroundings(slice_offsets, offsets_mm, contexts[1:], locator, locator_box)

    def _crop_patch(self, image: np.ndarray, corner: Corner) -> np.ndarray:
        """Return the native pixels of a slice that the ROI's context covers."""
        size = 2 * math.ceil(CONTEXT_SIZE / 2 * self.native_size.max() / ROI_SIZE)
        return with_context(image, corner[1], corner[2], size)

    def _resample_patch(self, patch: np.ndarray, is_mask: bool = False) -> np.ndarray:
        if self.fixed_pixel_mm is None:
            return patch
        return resample_context(patch, self.axial.pixel_mm, self.fixed_pixel_mm, is_mask)
