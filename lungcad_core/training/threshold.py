"""Lungs by threshold: the baseline for the chest model."""

import numpy as np
from scipy import ndimage
from skimage.segmentation import clear_border

from lungcad_core.imaging.morphology import close_mask, remove_small_components
from lungcad_core.imaging.scan import Scan

AIR_THRESHOLD_HU = -400
MIN_AREA_MM2 = 400
CLOSING_RADIUS_MM = 4.5


def segment_lungs_by_threshold(axial: Scan) -> np.ndarray:
    """Return the large regions of enclosed air on each slice, closed over their vessels."""
    pixel_mm = np.array(axial.pixel_mm)
    lungs = np.zeros(axial.hu.shape, bool)
    for lung, hu in zip(lungs, axial.hu, strict=True):
        enclosed_air = clear_border(ndimage.uniform_filter(hu, 3) < AIR_THRESHOLD_HU)
        large_regions = remove_small_components(enclosed_air, MIN_AREA_MM2 / pixel_mm.prod())
        lung[:] = close_mask(large_regions, CLOSING_RADIUS_MM / pixel_mm)
    return lungs
