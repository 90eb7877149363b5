"""Recognising a shallow breath, whose dense dependent lung can be mistaken for ground glass."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.morphology import erode_mask
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.survey import IN_PLANE

MIN_DEPENDENT_HU = -800
MIN_GRADIENT_HU = 55
MIN_MIDDLE_FRACTION = 0.25
MIN_LOWER_QUARTILE_HU = -800
MAX_RELATIVE_SPREAD = 0.45
"""The interquartile range of the lungs' density, as a fraction of the median density above air."""
MAX_TRACHEA_PIXEL_MM = 2
MAX_TRACHEA_SKEWNESS = -0.1
"""Of the trachea's pixels from anterior to posterior: 0 for a circle, and -0.3 for a half-disc."""
TRACHEA_AREAS_MM2 = (50, 700)
TRACHEA_SEARCH_MM = 40
"""On each side of the midline."""
CONSEQUENCE = (
    "Underinflated lung is denser, so the extent of ground glass is uncertain, emphysema and lung volume are "
    "understated, and small nodules can be hidden."
)


def check_breath(scan: Scan) -> Iterator[Flag]:
    if scan.details.described_as_shallow:
        yield Flag("shallow_breath", f"The series is described as expiratory or free-breathing. {CONSEQUENCE}")
    elif scan.survey.shows_chest and _is_underinflated(scan):
        finding = "The lungs are dense as at expiration or a shallow breath, though diffuse disease can look the same."
        yield Flag("shallow_breath", f"{finding} {CONSEQUENCE}")


def _is_underinflated(scan: Scan) -> bool:
    """Return whether the lungs are evenly dense, or else have a steep gravitational gradient and a flat trachea.

    Fibrosis and pneumonia are uneven, and medians of the lungs' interior ignore focal disease.
    """
    survey = scan.survey
    interior = erode_mask(survey.lungs, IN_PLANE, box=True)
    planes, rows, columns = interior.nonzero()
    if len(planes) < 200:
        return False
    hu = survey.hu[interior]
    lower_quartile_hu, median_hu, upper_quartile_hu = np.percentile(hu, [25, 50, 75])
    is_even = upper_quartile_hu - lower_quartile_hu < MAX_RELATIVE_SPREAD * (median_hu + 1000)
    has_no_aerated_lung = bool(lower_quartile_hu > MIN_LOWER_QUARTILE_HU)
    if has_no_aerated_lung and is_even:
        return True
    thirds = np.digitize(rows, np.percentile(rows, [33, 67]) + 0.5)
    if len(np.unique(thirds)) < 3:
        return False
    anterior_hu, middle_hu, posterior_hu = (np.median(hu[thirds == third]) for third in range(3))
    nondependent_hu, dependent_hu = sorted([anterior_hu, posterior_hu])  # The patient may be prone.
    gradient_hu = dependent_hu - nondependent_hu
    # Gravity acts at every depth, whereas posterior fibrosis or pneumonia spares the middle third.
    is_gravitational = middle_hu - nondependent_hu > MIN_MIDDLE_FRACTION * gradient_hu
    if is_gravitational and gradient_hu > MIN_GRADIENT_HU and dependent_hu > MIN_DEPENDENT_HU:
        return has_no_aerated_lung or _measure_trachea_skewness(scan, planes, rows, columns) < MAX_TRACHEA_SKEWNESS
    return False


def _measure_trachea_skewness(scan: Scan, planes: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> float:
    """Return the median over slices of the upper chest, given the survey indices of the lungs; 0 with no trachea."""
    axial = scan.axial
    survey = scan.survey
    if max(axial.pixel_mm) > MAX_TRACHEA_PIXEL_MM:
        return 0.0
    first_row, last_row = (np.percentile(rows, [5, 90]) * survey.stride).astype(int)
    midline = int((columns.min() + columns.max()) / 2 * survey.stride)
    half_width = int(TRACHEA_SEARCH_MM / axial.pixel_mm[1])
    region = np.s_[first_row : last_row + 1, max(midline - half_width, 0) : midline + half_width]
    slice_indices = np.unique(np.linspace(*np.percentile(survey.planes[planes], [78, 98]), 9).round().astype(int))
    skewnesses = []
    for index in slice_indices:
        lumen = _find_trachea(axial.hu[index][survey.picture][region], axial.pixel_mm[0] * axial.pixel_mm[1])
        if lumen is not None:
            offsets = lumen.nonzero()[0] - lumen.nonzero()[0].mean()
            skewnesses.append(np.mean(offsets**3) / max(offsets.std() ** 3, 1e-6))
    return float(np.median(skewnesses)) if skewnesses else 0.0


def _find_trachea(hu: np.ndarray, pixel_area_mm2: float) -> np.ndarray | None:
    """Return the cropped mask of the largest air lumen of a plausible size that does not touch the border of `hu`."""
    labels, _ = ndimage.label(hu < -500)
    border_labels = set(np.concatenate([labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()]).tolist())
    lumens = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        lumen = labels[box] == label
        has_tracheal_size = TRACHEA_AREAS_MM2[0] < lumen.sum() * pixel_area_mm2 < TRACHEA_AREAS_MM2[1]
        if has_tracheal_size and label not in border_labels and np.median(hu[box][lumen]) < -850:
            lumens.append(lumen)
    return max(lumens, key=np.count_nonzero, default=None)
