"""The 3D lung model files of LungCAD 0.2. They contain a 0.1 model for scans too small for a 3D network."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.anatomy.legacy.lungs_0_1 import SliceModel
from lungcad_core.anatomy.lungs import is_chest_volume
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import dilate_mask, remove_small_components
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.filters import blur_volume
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix, with_arrays
from lungcad_core.learning.networks import (
    Convolution,
    UNet,
    apply_lung_window,
    apply_tissue_window,
    prepare_3d_for_inference,
    shuffle_voxels,
    to_channels_last,
)
from lungcad_core.progress import Progress

SPACING_MM = 4.0
SHAPE_MULTIPLE = 16
AIR_THRESHOLD_HU = -400
AIR_BIAS = 1.5


class VolumeNetwork(nn.Module):
    """Maps HU at SPACING_MM to three logits: that a cell's air is lung, that its tissue is, and of the left side."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(2, 24, 2, dims=3)
        self.unet = UNet(24, 24, (24, 32, 48, 64), dims=3, depth=1)

    def forward(self, hu: Tensor) -> Tensor:
        images = torch.stack([apply_lung_window(hu), apply_tissue_window(hu)], 1)
        return shuffle_voxels(self.unet(self.stem(to_channels_last(images.to(self.unet.last.weight)))))


class VolumeModel:
    """Labels only the lungs."""

    def __init__(self, card: ModelCard, network: VolumeNetwork, slice_model: SliceModel) -> None:
        self.card = card
        self.network = prepare_3d_for_inference(network, slice_model.device)
        self.slice_model = slice_model

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> VolumeModel:
        slice_model = SliceModel.from_arrays(card, select_by_prefix("slices", arrays), device)
        return cls(card, with_arrays(VolumeNetwork(), select_by_prefix("chest", arrays)), slice_model)

    def has_compartments(self, axial: Scan) -> bool:
        return False

    @torch.inference_mode()
    def segment(
        self, axial: Scan, given: np.ndarray | None, lungs: np.ndarray, compartments: np.ndarray, progress: Progress
    ) -> None:
        if not is_chest_volume(axial):
            self.slice_model.segment(axial, given, lungs, compartments, progress)
            return
        progress(0, "Finding the lungs")
        grid = VolumeGrid.from_scan(axial, SPACING_MM, multiple=SHAPE_MULTIPLE)
        hu = grid.downsample(axial.hu)
        logits = self.network(hu[None])[0].cpu()
        is_lung_cell = torch.where(hu < -150, logits[0], logits[1]).numpy() > 0
        lung = torch.from_numpy(remove_small_components(is_lung_cell, min_size=50, min_fraction=0.05)).float()
        lung_density = blur_volume(lung, 1)
        is_near_lung = (lung_density > 0.004).numpy() | (given is not None)
        if not is_near_lung.any():
            return
        progress(0.7, "Finding the lungs")
        box = find_bounding_box(is_near_lung)
        is_solid = torch.from_numpy(~dilate_mask(hu.numpy() <= -200, 1, box=True)[box])
        logits = _adjust_logits(logits[:, *box].contiguous(), lung[box], lung_density[box], is_solid)
        logits[:2].clamp_(-8, 8).masked_fill_(torch.from_numpy(~is_near_lung[box]), -8)
        upsampled = functional.interpolate(logits[None], scale_factor=2.0, mode="trilinear")[0]
        air, dense, left = (upsampled.numpy() > 0).view(np.uint8)
        grid = grid.part(box)
        for index, code in enumerate(grid.iter_label_slices(air + 2 * dense + 4 * left)):
            if given is None:
                is_air = axial.hu[grid.box][index] < AIR_THRESHOLD_HU
                is_lung = code & (2 - is_air.view(np.uint8)) > 0
            else:
                is_lung = given[grid.box][index]
            lungs[grid.box][index] = is_lung.astype(np.uint8) * (1 + (code > 3).view(np.uint8))


def _adjust_logits(logits: Tensor, lung: Tensor, lung_density: Tensor, is_solid: Tensor) -> Tensor:
    """Favour lung for air beside lung and for vessels within it, and the side of the neighbours."""
    logits[0] += AIR_BIAS
    logits[1] += 30 * (lung_density - 0.87).clamp(min=0)
    logits[2] += 2 * blur_volume(logits[2] * lung, 4) / (blur_volume(lung, 4) + 1e-3)
    logits[0] = torch.where(is_solid, logits[1], logits[0])  # In solid tissue, a dark voxel is noise.
    return logits
