"""Arrays of one byte for each voxel of a scan. Most of one is zero, so it takes memory only where it is written."""

import math
import mmap
import sys
from collections.abc import Callable

import numpy as np

LARGE_VOXELS = 100_000_000


def create_label_array(shape: tuple[int, ...]) -> np.ndarray:
    voxel_count = math.prod(shape)
    if sys.platform != "linux" or voxel_count < LARGE_VOXELS:
        return np.zeros(shape, np.uint8)
    # On Linux numpy requests 2 MB pages, which are faster, but writing one voxel then commits eight slices.
    return np.frombuffer(mmap.mmap(-1, voxel_count, mmap.MAP_PRIVATE), np.uint8).reshape(shape)


def copy_labels(labels: np.ndarray, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
    """Return `convert(labels)` as a new label array. `convert` is elementwise, and maps 0 to 0."""
    result = create_label_array(labels.shape)
    for source, target in zip(labels, result, strict=True):
        if len(labelled_rows := np.flatnonzero(source.max(1))):
            rows = slice(labelled_rows[0], labelled_rows[-1] + 1)
            target[rows] = convert(source[rows])
    return result
