"""Finding what was never scanned: a frame added by a viewer, and the padding outside the reconstruction circle."""

import numpy as np
from scipy import ndimage


def find_unpadded_region(hu: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns of the slices `hu` that lie within any constant frames."""
    sample = _sample_slices(hu)
    top = 0
    left = 0
    while True:  # An outer frame can enclose padding of another value, which is removed in turn.
        rows, columns = (np.flatnonzero(np.ptp(sample, axis=(0, axis))) for axis in (2, 1))
        inner = sample[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if rows.size * columns.size else sample
        if inner.shape == sample.shape:
            return slice(top, top + inner.shape[1]), slice(left, left + inner.shape[2])
        sample = inner
        top += int(rows[0])
        left += int(columns[0])


def find_padding_mask(hu: np.ndarray) -> np.ndarray:
    """Return [row, column]: the regions at the border where all slices have the corner's value, air or 0."""
    sample = _sample_slices(hu)
    value = sample[0, 0, 0]
    is_constant = (sample == value).all(0) & (value <= -1000 or value == 0)
    labels, _ = ndimage.label(is_constant)
    border_labels = np.concatenate([labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()])
    # A constant image is a test pattern, not padding.
    return np.isin(labels, border_labels) & is_constant & (not is_constant.all())


def _sample_slices(hu: np.ndarray) -> np.ndarray:
    return np.nan_to_num(hu[:: len(hu) // 3 + 1])
