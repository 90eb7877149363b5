"""Pattern models that label several slices together, a few millimetres apart, and interpolate between them."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lungcad_core.ild.model import PatternModel
from lungcad_core.ild.networks import SIDE_MULTIPLE, STEP_MM, StackNetwork
from lungcad_core.imaging.resampling.slice_grid import Grid
from lungcad_core.imaging.resampling.windows import PixelSize

BLEND_SIGMA_MM = 3.0
SLAB_DEPTH = 4


def build_neighbour_indices(is_linked: np.ndarray) -> Tensor:
    """Return the `neighbours` of `StackNetwork`, from whether each slice but the last is a neighbour of the next."""
    indices = np.arange(len(is_linked) + 1)
    return torch.from_numpy(np.stack([indices - np.r_[False, is_linked], indices + np.r_[is_linked, False]]))


class SparseStackModel(PatternModel):
    """Runs the method "stacks", which is the starter model's."""

    architecture = StackNetwork
    min_read_step_mm = 3.9
    """The slices that the network reads lie at least this far apart."""
    max_neighbour_step_mm = 7.01
    """Slices that are farther apart are not neighbours."""
    _fast_network: StackNetwork

    @classmethod
    def compute_slice_stride(cls, step_mm: float) -> int:
        """Return the stride at which the network reads slices that are `step_mm` apart."""
        return math.ceil(cls.min_read_step_mm / step_mm)

    @torch.inference_mode()
    def label_stack(
        self, hu: np.ndarray, lung: np.ndarray, pixel_mm: PixelSize, heights_mm: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """As `label_slices`, slab by slab, for slices at these ascending heights."""
        read_slices = [0]
        grid = Grid(hu.shape, pixel_mm, STEP_MM, SIDE_MULTIPLE)
        for slice_index, height_mm in enumerate(heights_mm):
            if height_mm - heights_mm[read_slices[-1]] >= self.min_read_step_mm:
                read_slices.append(slice_index)
        slabs = (read_slices[start : start + SLAB_DEPTH] for start in range(0, len(read_slices), SLAB_DEPTH))
        features = torch.cat(
            [self._fast_network.extract_features(*self.prepare_inputs(grid, hu[slab], lung[slab])) for slab in slabs]
        )
        neighbours = build_neighbour_indices(np.diff(heights_mm[read_slices]) <= self.max_neighbour_step_mm).to(
            self.device
        )
        probabilities = self._fast_network.compute_logits(features, neighbours, SLAB_DEPTH).contiguous().softmax(1)
        distances = torch.from_numpy((heights_mm[:, None] - heights_mm[read_slices]) / BLEND_SIGMA_MM).to(probabilities)
        weights = (-distances.square() / 2).masked_fill(distances.abs() > 3, -torch.inf).softmax(1)
        for start in range(0, len(hu), 4 * SLAB_DEPTH):
            slab = slice(start, start + 4 * SLAB_DEPTH)
            in_range = weights[slab].any(0)
            blended = torch.tensordot(weights[slab][:, in_range], probabilities[in_range], 1)
            yield slab, self.select_labels(blended, grid) * lung[slab]


class StackModel(SparseStackModel):
    """Runs the method "3d", which is LungCAD 0.2's format: the same network, trained on slices half as far apart."""

    min_read_step_mm = 2.2
    max_neighbour_step_mm = 5.01
