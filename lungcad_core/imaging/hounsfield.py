"""Distinguishing CT values from other numbers, and the limit on a scan's size."""

import math
from collections.abc import Sequence

import numpy as np

from lungcad_core.errors import LungCADError

MAX_VOXELS = 2_000_000_000
PADDING_HU = -3024
PADDING_BELOW_HU = -1500
"""Noise never takes air this low, so such values are padding outside the reconstruction circle."""


def check_size(shape: Sequence[int]) -> None:
    """Refuse a scan past the limit. Call it on the header, before allocating memory."""
    if math.prod(shape) > MAX_VOXELS:
        raise LungCADError(
            f"The scan claims {' × '.join(map(str, shape))} voxels; the limit is {MAX_VOXELS:,}. "
            "Crop it to the chest or, if it is not that large, export it again: its header is damaged."
        )


def as_hu(values: np.ndarray) -> np.ndarray:
    """Return `values` as int16, copied only if they have another type. NaN becomes padding."""
    if values.dtype == np.int16:
        return values
    if values.dtype.kind not in "iuf":
        raise LungCADError(f"The image holds {values.dtype} values. Give CT numbers in HU.")
    if values.ndim == 3:
        check_hu(values)  # Rounding would hide what a normalised image held.
        hu = np.empty(values.shape, np.int16)
        for index, plane in enumerate(values):
            hu[index] = as_hu(plane)
        return hu
    rounded = np.fmax(values, np.float32(PADDING_HU), dtype=np.float32)
    return np.rint(np.minimum(rounded, 32767, out=rounded), out=rounded).astype(np.int16)


def check_hu(values: np.ndarray) -> None:
    """Refuse an image that cannot be CT in HU, saying what it holds. A crop of one tissue passes."""
    if values.ndim != 3 or not values.size:
        raise LungCADError(f"The image has the shape {values.shape}. Give one CT as [slice, row, column].")
    sample = values[tuple(slice(length // 48, None, length // 24 + 1) for length in values.shape)].astype(np.float32)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        raise LungCADError("The image holds no numbers. Export the scan again.")
    low, high = np.percentile(sample, [0.5, 99.5])

    def get_fraction_between(start: float, stop: float) -> float:
        return float(((sample > start) & (sample < stop)).mean())

    min_value = sample.min()
    if -700 < min_value < -20 and (sample == min_value).mean() > 0.15 and len(np.unique(sample)) > 50:
        raise LungCADError(
            f"The values are clipped to a window of {min_value:g} to {sample.max():g} HU, which wipes out the lungs: "
            "air is -1000. Use the original CT."
        )
    if 0 < high - low < 30 and abs(low) < 10:
        diagnosis = "looks normalised, or is a mask, a PET image or a parametric map"
    elif (
        get_fraction_between(-1500, -100) < 0.001
        and high - max(low, 0) > (100 if sample.min() >= 0 else 200)
        and min(values.shape[1:]) > 40
    ):
        diagnosis = (
            "is an 8-bit picture or a parametric map"
            if high <= 255
            else "has lost its rescale intercept, or is a parametric map or another modality"
        )
    elif (low < high < -1200) or (
        get_fraction_between(-1990, -1500) > 0.05
        and get_fraction_between(-1200, -900) > 20 * get_fraction_between(-100, 100)
    ):
        diagnosis = "has had its rescale intercept applied twice"
    else:
        return
    raise LungCADError(
        f"The values run from {low:g} to {high:g}, so they are not HU, where air is -1000 and water 0: "
        f"the image {diagnosis}. Use the original CT."
    )
