"""The five lobes."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.anatomy.names import LOBES
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import ModelCard
from lungcad_core.learning.models import ModelChoice, load_model

MIN_LUNG_HEIGHT_MM = 110
MIN_LUNG_SLICE_COUNT = 6


class LobeSegmenter(Protocol):
    """What `estimate_lobes` and `segment_anatomy` need of a model."""

    card: ModelCard

    def divide(self, scan: Scan, lungs: np.ndarray, with_lobes: bool) -> Anatomy:
        """Return the trees and, if `with_lobes`, the lobes within `lungs`, an array like `scan.hu`."""


def compute_slice_areas_mm2(scan: Scan, lungs: np.ndarray) -> np.ndarray:
    """Return the approximate lung area of each axial slice."""
    counts = [np.count_nonzero(lung_slice) for lung_slice in scan.to_axial(lungs)[:, ::4]]
    return np.multiply(counts, 4 * np.prod(scan.axial.pixel_mm))


def has_full_lung_coverage(scan: Scan, lungs: np.ndarray) -> bool:
    """Whether the scan shows the lungs, or a single remaining lung, from apex to base."""
    areas_mm2 = compute_slice_areas_mm2(scan, lungs)
    lung_slice_widths_mm = scan.axial.slice_widths_mm[areas_mm2 > 0]
    is_uncut = areas_mm2[0] <= 0.25 * areas_mm2.max() and areas_mm2[-1] <= 0.15 * areas_mm2.max()
    return bool(
        is_uncut
        and len(lung_slice_widths_mm) >= MIN_LUNG_SLICE_COUNT
        and lung_slice_widths_mm.sum() >= MIN_LUNG_HEIGHT_MM
    )


def estimate_lobes(scan: Scan, lungs: np.ndarray, model: ModelChoice[LobeSegmenter] = None) -> np.ndarray | None:
    """An array like `scan.hu` of the lobes 1 to 5 within `lungs`, or None unless the lungs are shown whole."""
    scan = orient_by_anatomy(scan)
    return load_model(model, "lobes").divide(scan, lungs, True).lobes if has_full_lung_coverage(scan, lungs) else None


def find_lobe_at(scan: Scan, lobes: np.ndarray | None, point_lps: ArrayLike, reach_mm: float = 20) -> str | None:
    """The name of the lobe at a point, or of the nearest one on its slice within `reach_mm`."""
    if lobes is None:
        return None
    slice_index, *pixel = scan.axial.voxel_at(point_lps)
    labels = scan.to_axial(lobes)[slice_index]
    if not labels[tuple(pixel)]:
        lobe_pixels = np.argwhere(labels)
        distances_mm = np.linalg.norm((lobe_pixels - pixel) * scan.axial.pixel_mm, axis=1)
        if not (distances_mm <= reach_mm).any():
            return None
        pixel = lobe_pixels[distances_mm.argmin()]
    return LOBES[labels[tuple(pixel)] - 1]
