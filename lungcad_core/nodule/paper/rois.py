"""The nodule paper's samples: a square around the outline on one slice, resized to 32 × 32."""

import numpy as np
from scipy import ndimage

from lungcad_core.imaging.resampling.windows import Window

SIZE = 32
MARGIN_MM = 8.0
HU_RANGE = (-1000, 400)
SUSPICIOUS = "rated above 3"
UNSUSPICIOUS = "rated below 3"


def extract_nodule_roi(hu: np.ndarray, mask: np.ndarray, pixel_mm: tuple[float, float]) -> np.ndarray:
    """HU [SIZE, SIZE] of the smallest square that holds the outline with MARGIN_MM on each side."""
    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    row, column = ((span.start + span.stop - 1) / 2 for span in box)
    side_mm = max((span.stop - span.start) * pixel for span, pixel in zip(box, pixel_mm, strict=True)) + 2 * MARGIN_MM
    return Window((row, column), pixel_mm, side_mm / SIZE, SIZE).sample(hu[None], "bilinear")[0].numpy()


def normalise_intensity(rois: np.ndarray) -> np.ndarray:
    """HU_RANGE as 0 to 1."""
    return ((rois.astype(np.float32) - HU_RANGE[0]) / (HU_RANGE[1] - HU_RANGE[0])).clip(0, 1)
