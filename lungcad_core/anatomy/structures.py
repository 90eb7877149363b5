"""The lobe model: detects fissures, vessels and airways within the lungs, and divides the lungs into lobes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lungcad_core.anatomy.lobe_network import LobeNetwork, predict_lobes
from lungcad_core.anatomy.lungs import is_chest_volume
from lungcad_core.anatomy.names import AIRWAY
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import keep_largest_component
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.filters import upsample_volume
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix, with_arrays
from lungcad_core.learning.networks import (
    Convolution,
    UNet,
    apply_lung_window,
    get_device,
    prepare_3d_for_inference,
    stack_channels,
)

SPACING_MM = 1.25
SHAPE_MULTIPLE = 8
SLAB_SIZE = 96
SLAB_OVERLAP = 8
AIRWAY_LOGIT_THRESHOLD = 1.1
"""Airway cells have three times the weight in training, which raises their logits by this."""
MAX_GAP_FRACTION = 0.1
MIN_SEEN_FRACTION = 0.4
"""A fissure counts as seen if it was detected on this fraction of its surface."""

type LobePredictor = Callable[[np.ndarray, Tensor], tuple[np.ndarray, dict[str, float]]]
"""`predict_lobes`, with its network."""


class StructureNetwork(nn.Module):
    """Maps HU [batch, slice, row, column] at SPACING_MM to three channels on a grid half as fine: the logit of a
    fissure, and two biases, which `compute_tree_logits` turns into the logits of a vessel and of an airway."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(2, 16, 4, dims=3, stride=2)
        self.unet = UNet(16, 3, (16, 32, 48), dims=3, depth=1)

    def forward(self, hu: Tensor) -> Tensor:
        # A fissure differs from lung by about 50 HU, so the second channel is a narrow window around lung.
        narrow_window = hu.add(850).div_(100).sigmoid_().mul_(6).sub_(3)
        images = stack_channels([apply_lung_window(hu), narrow_window])
        return self.unet(self.stem(images.to(self.unet.last.weight)))


def compute_tree_logits(outputs: Tensor, hu: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits of a vessel and of an airway in each cell of `hu`.

    The network's `outputs` say where a tree runs, and so how bright or dark a cell must be to belong to it.
    """
    vessel = upsample_volume(2 * outputs[:, 1] + 600 / 35).add_(hu.clamp(max=-350), alpha=1 / 35)
    airway = upsample_volume(2 * outputs[:, 2] - 750 / 70).sub_(hu.clamp(min=-900), alpha=1 / 70)
    return vessel, airway


def detect_structures(network: StructureNetwork, hu: Tensor) -> tuple[Tensor, Tensor]:
    """Return the boolean vessels and airways [2, *hu.shape], and the lobe network's evidence on a grid half as fine."""
    trees = torch.empty((2, *hu.shape), dtype=torch.bool, device=hu.device)
    fissure_slabs = []
    for start in range(0, len(hu), SLAB_SIZE):
        context_start = max(start - SLAB_OVERLAP, 0)
        stop = min(start + SLAB_SIZE, len(hu))
        outputs = network(hu[None, context_start : stop + SLAB_OVERLAP])
        outputs = outputs[:, :, (start - context_start) // 2 : (stop - context_start) // 2]
        vessel, airway = compute_tree_logits(outputs, hu[start:stop])
        torch.gt(vessel[0], 0, out=trees[0, start:stop])
        torch.gt(airway[0], AIRWAY_LOGIT_THRESHOLD, out=trees[1, start:stop])
        fissure_slabs.append(outputs[0, 0].sigmoid())
    counts = trees.view(torch.uint8)
    counts = counts[:, ::2] + counts[:, 1::2]
    counts = counts[:, :, ::2] + counts[:, :, 1::2]
    counts = counts[..., ::2] + counts[..., 1::2]
    return trees, torch.cat([torch.cat(fissure_slabs)[None], counts / 8])


class StructureModel:
    """The structure network, and the lobe network that completes the fissures which it detects."""

    def __init__(self, card: ModelCard, arrays: Arrays, lobe_predictor: LobePredictor, device: torch.device) -> None:
        self.card = card
        structure_network = with_arrays(StructureNetwork(), select_by_prefix("structures", arrays))
        self.structure_network = prepare_3d_for_inference(structure_network, device)
        self.lobe_predictor = lobe_predictor

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> StructureModel:
        lobe_network = prepare_3d_for_inference(with_arrays(LobeNetwork(), select_by_prefix("lobes", arrays)), device)
        return cls(card, arrays, partial(predict_lobes, lobe_network), device)

    @torch.inference_mode()
    def divide(self, scan: Scan, lungs: np.ndarray, with_lobes: bool) -> Anatomy:
        axial = scan.axial
        sides = scan.to_axial(lungs)
        is_traceable = is_chest_volume(axial) and axial.gaps.mean() < MAX_GAP_FRACTION
        if not (is_traceable or with_lobes):
            return Anatomy(lungs)
        grid = VolumeGrid.from_scan(axial, SPACING_MM, find_bounding_box(sides), 2, SHAPE_MULTIPLE)
        trees = None
        device = get_device(self.structure_network)
        evidence = torch.zeros([3, *(size // 2 for size in grid.shape)], device=device)
        if is_traceable:
            tree_masks, evidence = detect_structures(self.structure_network, grid.downsample(axial.hu, device))
            trees = _resample_trees(scan, sides, grid, *tree_masks.cpu().numpy())
        if not with_lobes:
            return Anatomy(lungs, None, trees)
        (right, left), detected_fractions = self.lobe_predictor(grid.sample_labels(sides, 2), evidence)
        lobes = scan.create_label_array()
        # Both sides share one byte, so that one pass resamples them.
        code_slices = grid.iter_label_slices(right + 16 * left)
        for lobe_slice, code, side in zip(scan.to_axial(lobes)[grid.box], code_slices, sides[grid.box], strict=True):
            lobe_slice[:] = (code & 15) * (side == 1).view(np.uint8) + code // 16 * (side == 2).view(np.uint8)
        fissures = {
            name: "seen" if fraction >= MIN_SEEN_FRACTION else "estimated"
            for name, fraction in detected_fractions.items()
        }
        return Anatomy(lungs, lobes, trees, fissures)


def _resample_trees(
    scan: Scan, sides: np.ndarray, grid: VolumeGrid, vessels: np.ndarray, airways: np.ndarray
) -> np.ndarray:
    # Cysts and the oesophagus are not connected to the trachea.
    airways = keep_largest_component(airways, connectivity=3)
    code_slices = grid.iter_label_slices(np.maximum(vessels.view(np.uint8), AIRWAY * airways.view(np.uint8)))
    trees = scan.create_label_array()
    for tree_slice, code, side in zip(scan.to_axial(trees)[grid.box], code_slices, sides[grid.box], strict=True):
        tree_slice[:] = code * ((side > 0) | (code == AIRWAY)).view(np.uint8)
    return trees
