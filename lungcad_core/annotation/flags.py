"""Warnings about an ROI's content. The paper's readers avoided pleura, large vessels, airways and tumours."""

import numpy as np
from scipy import ndimage

from lungcad_core.anatomy.names import AIRWAY, VESSEL
from lungcad_core.ild.rois import ROI_SPAN
from lungcad_core.imaging.morphology import open_mask

FLAG_DESCRIPTIONS = {
    "pleura": "pleura",
    "vessel": "a large vessel",
    "airway": "an airway",
    "dense": "dense tissue",
    "outside": "no lung",
}
"""What an ROI with each flag appears to include."""
MIN_TISSUE_HU = -300
MIN_DENSE_HU = -200
MIN_WALL_WIDTH_MM = 11.0
MIN_VESSEL_WIDTH_MM = 3.5
MIN_DENSE_WIDTH_MM = 4.5
MIN_PIXEL_COUNT = 5
ROI_BOX = (ROI_SPAN, ROI_SPAN)


def find_flags(
    context: np.ndarray, pixel_mm: tuple[float, float], lung: np.ndarray | None = None, trees: np.ndarray | None = None
) -> tuple[str, ...]:
    """Return the flags of the ROI in `context`. `lung` and `trees` are the anatomy, cropped like `context`.

    Without `lung`, consolidation is flagged as pleura and narrower soft tissue as a vessel. With it, soft tissue that
    is not a traced vessel is "dense": on one slice a hilar vessel, a tumour and consolidation look alike.
    """
    if lung is not None and not lung[ROI_BOX].any():
        return ("outside",)
    hu = ndimage.gaussian_filter(np.maximum(context, -1024).astype(np.float32), 0.4 / np.array(pixel_mm))
    tissue = hu > MIN_TISSUE_HU
    if lung is None:
        wall = _select_wide_regions(tissue, MIN_WALL_WIDTH_MM, pixel_mm)
        masks = {"pleura": wall, "vessel": _select_wide_regions(tissue & ~wall, MIN_VESSEL_WIDTH_MM, pixel_mm)}
    else:
        trees = np.zeros(lung.shape, np.uint8) if trees is None else trees
        vessels = _select_wide_regions(tissue & (trees == VESSEL), MIN_VESSEL_WIDTH_MM, pixel_mm)
        masks = {
            "pleura": ~lung & (trees != AIRWAY),
            "vessel": vessels,
            "airway": trees == AIRWAY,
            "dense": _select_wide_regions((hu > MIN_DENSE_HU) & lung & ~vessels, MIN_DENSE_WIDTH_MM, pixel_mm),
        }
    return tuple(flag for flag, mask in masks.items() if mask[ROI_BOX].sum() >= MIN_PIXEL_COUNT)


def _select_wide_regions(mask: np.ndarray, width_mm: float, pixel_mm: tuple[float, float]) -> np.ndarray:
    """Return the morphological opening of `mask` with a disc of diameter `width_mm`."""
    return open_mask(mask, width_mm / 2 / np.array(pixel_mm), border_value=True)
