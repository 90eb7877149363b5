"""Images of the whole chest, with the pattern map, an opacity's contour or a ring around a nodule."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from PIL import ImageDraw, ImageFont

from lungcad_core.exam.opacity import Opacity
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.result import Nodule
from lungcad_core.patterns import COLOURS, PATTERNS
from lungcad_core.reporting.images import (
    LUNG_WINDOW,
    PLANES,
    Picture,
    compute_plane_indices,
    convert_to_image,
    get_plane_directions,
    sample_plane,
    to_greyscale,
    trace_contours,
)

LABEL_COLOURS = 255 * np.array([(0, 0, 0), *COLOURS.values()], np.float32)
LABEL_ALPHAS = np.array([0, 0.13, 0.5, 0.55, 0.5, 0.45, 0.5], np.float32)
LABEL_WEIGHTS = np.array([0, 0.03, 1, 10, 2, 0.5, 3], np.float32)
"""Each label's weight in the choice of slices. Consolidation has the most, since an undetected tumour reads as that."""
IMAGE_SHAPE = (340, 420)
MARGIN_MM = 12
MAX_FIELD_MM = np.array([400, 320, 320])
RING_COLOUR = "#ff5a1f"


@dataclass(frozen=True)
class Chest:
    """The field of view of the images, and the pattern `labels` to overlay, as an array like `scan.hu`."""

    scan: Scan
    centre_lps: np.ndarray
    size_mm: np.ndarray
    """Along L, P and S."""
    labels: np.ndarray | None = None

    @classmethod
    def from_lungs(cls, scan: Scan, labels: np.ndarray) -> "Chest":
        axial = scan.axial
        labels = scan.to_axial(labels)
        box = find_bounding_box(labels)
        corners = axial.point_at([[span.start for span in box], [span.stop - 1 for span in box]])
        return cls(axial, corners.mean(0), np.ptp(corners, axis=0) + 2 * MARGIN_MM, labels)

    @classmethod
    def from_finding(cls, scan: Scan, finding: Nodule | Opacity) -> "Chest":
        """The whole scan or, if that exceeds `MAX_FIELD_MM`, a field of that size that contains the finding."""
        corners = scan.axial.point_at([[0, 0, 0], [length - 1 for length in scan.axial.hu.shape]])
        size_mm = np.minimum(np.ptp(corners, axis=0), MAX_FIELD_MM)
        max_shift_mm = (np.ptp(corners, axis=0) - size_mm) / 2
        offset_mm = np.array(finding.centre_lps) - corners.mean(0)
        needs_shift = np.abs(offset_mm) + 2 * finding.long_axis_mm > size_mm / 2
        needs_shift[2] = True
        return cls(scan, corners.mean(0) + np.clip(offset_mm, -max_shift_mm, max_shift_mm) * needs_shift, size_mm)

    @property
    def planes(self) -> tuple[str, ...]:
        return ("Axial", "Coronal") if len(self.scan.axial.hu) > 5 else ("Axial",)

    def find_worst_points(self, pattern: str | None = None) -> list[np.ndarray]:
        """In the most abnormal slice of each third of the lungs, its most abnormal row. The worst comes first.

        With a `pattern`, only that pattern counts.
        """
        if self.labels is None:
            return [self.centre_lps]
        weights = np.array([0, *(name == pattern for name in PATTERNS)]) if pattern else LABEL_WEIGHTS
        row_scores = np.array([weights.take(plane[::2, ::4]).sum(1) for plane in self.labels])
        slice_scores = row_scores.sum(1)
        thirds = [third for third in np.array_split(np.flatnonzero(slice_scores), 3) if len(third)]
        planes = [third[slice_scores[third].argmax()] for third in thirds]
        planes.sort(key=lambda plane: -slice_scores[plane])
        column = self.scan.index_at(self.centre_lps)[2]
        points = [self.scan.point_at([plane, 2 * row_scores[plane].argmax(), column]) for plane in planes]
        return points or [self.centre_lps]

    def render_plane(self, plane: str, point_lps: ArrayLike, shape: tuple[int, int] = IMAGE_SHAPE) -> Picture:
        """The plane through a point."""
        indices, pixel_mm, _ = self.locate_plane(plane, point_lps, shape)
        pixels = to_greyscale(sample_plane(self.scan.hu, indices, 1, LUNG_WINDOW[0]))
        if self.labels is not None:
            labels = sample_plane(self.labels, indices, 0, 0).astype(np.intp)
            pixels = (pixels * (1 - LABEL_ALPHAS)[labels])[..., None] + (LABEL_COLOURS * LABEL_ALPHAS[:, None])[labels]
        normal_axis = int(np.abs(np.cross(*get_plane_directions(self.scan, plane))).argmax())
        title = f"{plane}, {'LPS'[normal_axis]} = {np.asarray(point_lps)[normal_axis]:.0f} mm"
        return Picture(title, pixels, pixel_mm, PLANES[plane][2])

    def render_key_image(
        self, plane: str, target: ArrayLike | Nodule, title: str, shape: tuple[int, int] = IMAGE_SHAPE
    ) -> Picture:
        """The side letters and a nodule's ring are drawn into the pixels, so they stay when the image is copied."""
        point_lps = np.mean(target.long_axis_lps, 0) if isinstance(target, Nodule) else target
        picture = self.render_plane(plane, point_lps, shape)
        image = convert_to_image(picture.pixels).convert("RGB")
        draw = ImageDraw.Draw(image)
        font = ImageFont.load_default(max(shape[1] / 26, 11))
        for letter, column, anchor in zip(picture.sides[1:], (4, shape[1] - 4), ("lm", "rm"), strict=True):
            draw.text((column, shape[0] / 2), letter, "white", font, anchor, stroke_width=1, stroke_fill="black")
        if isinstance(target, Nodule):
            ring_row, ring_column = self.locate_plane(plane, point_lps, shape)[2]
            radius = (0.6 * target.long_axis_mm + 9) / picture.pixel_mm
            draw.circle((ring_column, ring_row), radius, outline=RING_COLOUR, width=2)
        return Picture(title, np.asarray(image), picture.pixel_mm, picture.sides)

    def locate_plane(
        self, plane: str, point_lps: ArrayLike, shape: tuple[int, int]
    ) -> tuple[np.ndarray, float, np.ndarray]:
        """The voxel indices of the image's pixels, the pixel size in mm, and the point's row and column."""
        axes = get_plane_directions(self.scan, plane)
        pixel_mm = float((np.abs(axes) @ self.size_mm / shape).max())
        point = np.asarray(point_lps, float)
        offset_mm = axes @ (point - self.centre_lps)
        indices = compute_plane_indices(self.scan, plane, point - offset_mm @ axes, shape, pixel_mm)
        return indices, pixel_mm, offset_mm / pixel_mm + np.subtract(shape, 1) / 2


def render_pattern_rows(chest: Chest) -> list[list[Picture]]:
    """By plane: the worst slice of each third of the lungs, and three coronal planes."""
    posterior = get_plane_directions(chest.scan, "Axial")[0]
    inferior = get_plane_directions(chest.scan, "Coronal")[0]
    points_by_plane = {
        "Axial": sorted(chest.find_worst_points(), key=inferior.dot),
        "Coronal": [chest.centre_lps + fraction * posterior * chest.size_mm for fraction in (-0.15, 0.05, 0.25)],
    }
    return [[chest.render_plane(plane, point) for point in points_by_plane[plane]] for plane in chest.planes]


def render_opacity_images(scan: Scan, opacity: Opacity) -> list[Picture]:
    """The planes through the opacity's largest region, with its contour."""
    chest = Chest.from_finding(scan, opacity)
    pictures = []
    for plane in chest.planes:
        indices = chest.locate_plane(plane, opacity.centre_lps, IMAGE_SHAPE)[0]
        contours = trace_contours(opacity.box, opacity.mask, indices)
        pictures.append(replace(chest.render_plane(plane, opacity.centre_lps), contours=contours))
    return pictures
