"""Axis-aligned boxes of voxels."""

from typing import cast

import numpy as np

from lungcad_core.errors import LungCADError

Box = tuple[slice, slice, slice]


def find_bounding_box(mask: np.ndarray) -> Box:
    """Return the smallest box that contains all of `mask`, with one slice for each axis. Raises if it is empty."""
    box = [slice(None)] * mask.ndim
    for axis in range(mask.ndim):
        other_axes = tuple(other_axis for other_axis in range(mask.ndim) if other_axis != axis)
        indices = np.flatnonzero(mask[tuple(box)].max(other_axes, initial=0))  # Faster than `any` on labels.
        if not len(indices):
            raise LungCADError("The outline or mask is empty. Draw it on this scan first.")
        box[axis] = slice(int(indices[0]), int(indices[-1]) + 1)
    return cast(Box, tuple(box))
