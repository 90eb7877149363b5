"""The lung model files of LungCAD 0.1, which segment slice by slice. Later files contain one, for single slices."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.imaging.morphology import remove_small_components
from lungcad_core.imaging.resampling.slice_grid import Grid, as_tensor
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.devices import choose_dtype
from lungcad_core.learning.model_file import Arrays, ModelCard, with_arrays
from lungcad_core.learning.networks import (
    Convolution,
    UNet,
    apply_lung_window,
    apply_tissue_window,
    prepare_for_inference,
    to_channels_last,
)
from lungcad_core.progress import Progress

SPACING_MM = 2.0
SHAPE_MULTIPLE = 32
SLICE_STEP_MM = 4.0
"""Thin slices are segmented at about this step, and the logits are interpolated between."""
BATCH_SIZE = 8
MIN_COMPONENT_MM2 = 100


class SliceNetwork(nn.Module):
    """Maps HU [batch, row, column] at SPACING_MM to the logits of lung and of the left side."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(2, 16, 2)
        self.unet = UNet(16, 8, (16, 32, 48, 64, 80), depth=1)

    def forward(self, hu: Tensor) -> Tensor:
        images = torch.stack([apply_lung_window(hu), apply_tissue_window(hu)], 1).to(self.unet.last.weight.dtype)
        return functional.pixel_shuffle(self.unet(self.stem(to_channels_last(images))), 2)


class SliceModel:
    """Labels only the lungs."""

    def __init__(self, card: ModelCard, network: SliceNetwork, device: torch.device) -> None:
        self.card = card
        self.device = device
        self.network = prepare_for_inference(network).to(device, choose_dtype(device))

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> SliceModel:
        return cls(card, with_arrays(SliceNetwork(), arrays), device)

    def has_compartments(self, axial: Scan) -> bool:
        return False

    @torch.inference_mode()
    def segment(
        self, axial: Scan, given: np.ndarray | None, lungs: np.ndarray, compartments: np.ndarray, progress: Progress
    ) -> None:
        sampled_indices = _select_slices(axial)
        grid = Grid(axial.hu.shape, axial.pixel_mm, SPACING_MM, SHAPE_MULTIPLE)
        logits = torch.empty((len(sampled_indices), 2, *grid.shape))
        for start in range(0, len(sampled_indices), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            logits[batch] = self.network(grid.downsample(as_tensor(axial.hu[sampled_indices[batch]], self.device)))
            progress(0.8 * start / len(sampled_indices), "Finding the lungs")
        lung_logits = logits.clamp_(-6, 6).numpy()[:, 0]
        min_fraction = 0.03 if len(logits) > 2 else 0
        is_kept = remove_small_components(lung_logits > 0, MIN_COMPONENT_MM2 / SPACING_MM**2, min_fraction)
        lung_logits[(lung_logits > 0) & ~is_kept] = -1

        positions = np.interp(axial.positions_mm, axial.positions_mm[sampled_indices], np.arange(len(logits)))
        below = np.floor(positions).astype(int)
        above = np.ceil(positions).astype(int)
        has_lung = np.asarray(is_kept.any((1, 2))) | (given is not None)
        slice_indices = np.flatnonzero(has_lung[below] | has_lung[above])
        for start in range(0, len(slice_indices), BATCH_SIZE):
            indices = slice_indices[start : start + BATCH_SIZE]
            weights = torch.from_numpy(positions[indices] % 1).float()[:, None, None, None]
            is_positive = (grid.up(torch.lerp(logits[below[indices]], logits[above[indices]], weights)) > 0).numpy()
            is_lung = is_positive[:, 0] if given is None else given[indices]
            lungs[indices] = is_lung.view(np.uint8) << is_positive[:, 1].view(np.uint8)


def _select_slices(axial: Scan) -> np.ndarray:
    """Return the first slice in each interval of SLICE_STEP_MM, the last slice, and those beside a gap."""
    intervals = np.floor((axial.positions_mm - axial.positions_mm[0] + 0.01) / SLICE_STEP_MM)
    before_gap = np.flatnonzero(axial.gaps)
    return np.unique(np.r_[np.unique(intervals, return_index=True)[1], len(axial.hu) - 1, before_gap, before_gap + 1])
