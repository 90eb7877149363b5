"""Model-labelled patterns in real lung: rules that label only what is certain, and leave the rest unknown."""

import numpy as np
from scipy import ndimage

from lungcad_core import patterns
from lungcad_core.imaging.morphology import close_mask, dilate_mask, erode_mask, keep_largest_component, open_mask

NOT_PARENCHYMA = 0
"""A large vessel or airway within the lung."""
UNKNOWN = 7
"""Lung that contributes no loss, unless disease is painted over it."""
OUTSIDE = 8

DESTROYED_BELOW_HU = -958
"""After smoothing by about 1 mm."""
MIN_DESTROYED_FRACTION = 0.015
"""In a lung with less than this below DESTROYED_BELOW_HU, a dark patch is a streak or motion, not emphysema."""
EMPHYSEMA_FROM_FRACTION = 0.15
"""Of the surrounding parenchyma. The experts' patches of mild emphysema have about this much below -950 HU."""
NORMAL_BELOW_FRACTION = 0.03
PERIPHERY_MM = 9
"""Partial volume and beam hardening raise the density this near the pleura, so the lung inside it also decides."""
MAX_NORMAL_HU = -650
"""Evenly dense lung counts as a shallow breath up to this density, and is unknown beyond it."""
MAX_NORMAL_EXCESS_HU = 125
"""Lung that exceeds the median at its height by more than this may be diseased."""


def label_parenchyma(hu: np.ndarray, lung: np.ndarray, pixel_mm: float, is_reviewed: bool) -> np.ndarray:
    """Return labels for a slab [slice, row, column] whose rows run from anterior to posterior.

    In a scan that `is_reviewed`, whose focal findings are marked, all other lung that is not emphysema is normal:
    dependent haze too, however dense. Elsewhere, uneven lung is unknown.
    """

    def apply_gaussian(values: np.ndarray, sigma_mm: float) -> np.ndarray:
        return ndimage.gaussian_filter(values.astype(np.float32), (0, sigma_mm / pixel_mm, sigma_mm / pixel_mm))

    def to_radius(radius_mm: float) -> tuple[float, float, float]:
        return 0, radius_mm / pixel_mm, radius_mm / pixel_mm

    smooth_hu = apply_gaussian(hu, 1.1)
    solid = smooth_hu > -250
    vessels = dilate_mask(open_mask(solid, to_radius(1.9)), to_radius(1)) & (smooth_hu > -500)
    parenchyma = erode_mask(lung & ~vessels, to_radius(2.2), border_value=True)
    if not parenchyma.any():
        return np.where(lung, UNKNOWN, OUTSIDE).astype(np.uint8)

    def compute_local_fraction(selected: np.ndarray, sigma_mm: float, region: np.ndarray = parenchyma) -> np.ndarray:
        """Normalised, so that the pleural surface takes the value of the parenchyma beside it. At half resolution."""
        count, total = (apply_gaussian(mask[:, ::2, ::2], sigma_mm / 2) for mask in (selected & region, region))
        return (count / (total + 1e-3)).repeat(2, 1).repeat(2, 2)[:, : hu.shape[1], : hu.shape[2]]

    destroyed = smooth_hu < DESTROYED_BELOW_HU
    destroyed &= destroyed[parenchyma].mean() > MIN_DESTROYED_FRACTION
    interior = parenchyma & erode_mask(lung, to_radius(PERIPHERY_MM), border_value=True)
    destroyed_fraction = np.maximum(
        compute_local_fraction(destroyed, 5), compute_local_fraction(destroyed, 6, interior)
    )
    uncertain = np.maximum(destroyed_fraction, compute_local_fraction(destroyed, 14, interior)) > NORMAL_BELOW_FRACTION
    baseline_hu = _compute_baseline_by_row(smooth_hu, parenchyma, pixel_mm)
    # The texture of normal lung grows with its density.
    excess_limit_hu = np.maximum(MAX_NORMAL_EXCESS_HU, 0.55 * (baseline_hu + 1000))
    dense_fraction = compute_local_fraction(smooth_hu > baseline_hu + excess_limit_hu, 5)
    if is_reviewed:
        # A slice that grazes the diaphragm or the apex is dense by partial volume alone.
        grazing = dilate_mask(~lung, (1, 0, 0))
        uncertain |= (dense_fraction > 0.55) & ~grazing
    else:
        uncertain |= (dense_fraction > 0.33) | (baseline_hu > MAX_NORMAL_HU)
    # Soft tissue that the mask includes at the mediastinum or the hilum is not lung, and no disease is painted there.
    outside = ~lung | dilate_mask(open_mask(solid, to_radius(6)), to_radius(1)) & solid
    conditions = [outside, vessels, destroyed_fraction > EMPHYSEMA_FROM_FRACTION, uncertain]
    values = [OUTSIDE, NOT_PARENCHYMA, patterns.EMPHYSEMA, UNKNOWN]
    return np.select(conditions, values, patterns.NORMAL).astype(np.uint8)


def segment_block_lung(hu: np.ndarray, nodule: np.ndarray, pixel_mm: float) -> np.ndarray:
    """Return the lung in a slab that is too small for the chest model: its largest aerated region, with its vessels."""
    aerated = ndimage.gaussian_filter(hu.astype(np.float32), (0, 0.7 / pixel_mm, 0.7 / pixel_mm)) < -450
    aerated = keep_largest_component(open_mask(aerated, (0, 1 / pixel_mm, 1 / pixel_mm)))
    return close_mask(aerated | nodule, (0, 5 / pixel_mm, 5 / pixel_mm))


def _compute_baseline_by_row(hu: np.ndarray, parenchyma: np.ndarray, pixel_mm: float) -> np.ndarray:
    """Return the median HU of `parenchyma` at each height above the table, with shape [row, 1]."""
    rows = np.flatnonzero(parenchyma.any((0, 2)))
    medians = [np.median(hu[:, row][parenchyma[:, row]]) for row in rows]
    return ndimage.gaussian_filter1d(np.interp(np.arange(hu.shape[1]), rows, medians), 6 / pixel_mm)[:, None]
