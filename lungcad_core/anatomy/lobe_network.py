"""Divides a lung into lobes. One network weighs its shape, the detected fissures and the vessel and airway trees."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.anatomy.fissure_surfaces import refine_surface
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import dilate_mask, keep_largest_component
from lungcad_core.learning.filters import upsample_volume
from lungcad_core.learning.networks import Convolution, UNet, to_channels_last

BOX_SHAPE = (48, 48, 32)
"""A lung's bounding box is resized to this. The left lung is mirrored."""
UPPER, MIDDLE, LOWER = range(3)
ISLAND_PENALTY_MM = 100.0


class LobeNetwork(nn.Module):
    """Maps [batch, channel, *BOX_SHAPE] to the logits of lying below the oblique fissure and below the horizontal
    one, on a grid half as fine.

    The channels are the lung's fraction of each cell, the probability of a fissure, and `tree_count` fractions: of
    vessel and of airway. They are 0 where unknown. `is_left` is 1 for a left lung.
    """

    def __init__(self, tree_count: int = 2) -> None:
        super().__init__()
        self.stem = Convolution(6 + tree_count, 16, 2, dims=3)
        self.unet = UNet(16, 2, (16, 40, 64, 80), dims=3, depth=1)

    def forward(self, channels: Tensor, is_left: Tensor) -> Tensor:
        lung = channels[:, :1]
        axes = torch.meshgrid(*(torch.linspace(-1, 1, size, device=lung.device) for size in BOX_SHAPE), indexing="ij")
        positions = torch.stack(axes).expand(len(lung), -1, -1, -1, -1)
        side = (2 * is_left - 1).view(-1, 1, 1, 1, 1).expand_as(lung)
        images = torch.cat([lung, 3 * channels[:, 1:2], positions, side, 2 * channels[:, 2:].sqrt()], 1)
        return self.unet(self.stem(to_channels_last(images.to(self.unet.last.weight))))


def resize_lung_box(channels: Tensor, is_left: bool) -> Tensor:
    """Return [channel, *BOX_SHAPE] from the channels of a lung's bounding box."""
    resized = functional.avg_pool3d(functional.interpolate(channels[None], [2 * size for size in BOX_SHAPE]), 2)[0]
    return resized.flip(3) if is_left else resized


def predict_fissure_logits(network: LobeNetwork, channels: Tensor, is_left: bool) -> Tensor:
    """Return the network's two logits at each cell of a lung's bounding box, from its `channels`."""
    logits = network(resize_lung_box(channels, is_left)[None], channels.new_tensor([is_left])).to(channels.device)
    return functional.interpolate(logits.flip(4) if is_left else logits, channels.shape[1:], mode="trilinear")[0]


@torch.inference_mode()
def predict_lobes(network: LobeNetwork, lungs: np.ndarray, evidence: Tensor) -> tuple[np.ndarray, dict[str, float]]:
    """Divide `lungs`, given `evidence` [3, *lungs.shape]: the network's fissure, vessel and airway channels.

    Return each side's lobe labels [side, ...] on a grid twice as fine, which extend past that lung, and the fraction
    of each fissure's surface on which it was detected.
    """
    lobes = np.zeros((2, *(2 * size for size in lungs.shape)), np.uint8)
    detected_fractions = {}
    for side_index, side_name in enumerate(("right", "left")):
        if not (mask := lungs == side_index + 1).any():
            continue
        is_left = side_name == "left"
        box = find_bounding_box(mask)
        lung = torch.from_numpy(mask[box]).to(evidence)
        detection, vessel, airway = evidence[:, *box]
        logits = predict_fissure_logits(network, torch.stack([lung, detection * lung, vessel * lung, airway]), is_left)
        oblique_mm, detected_fractions[f"{side_name} oblique"] = refine_surface(logits[0], detection, lung)
        horizontal_mm = torch.full_like(lung, -ISLAND_PENALTY_MM / 2)
        if not is_left:
            above_oblique = lung * (oblique_mm < -2)
            horizontal_mm, detected_fractions["horizontal"] = refine_surface(logits[1], detection, above_oblique)
        depths_mm = torch.stack([-oblique_mm.maximum(horizontal_mm), horizontal_mm.minimum(-oblique_mm), oblique_mm])
        if is_left:
            depths_mm[MIDDLE] = -3 * ISLAND_PENALTY_MM
        labels = _upsample_labels(_remove_islands(depths_mm.cpu().numpy(), mask[box]), is_left)
        margins = [(2 * span.start, 2 * (size - span.stop)) for span, size in zip(box, lungs.shape, strict=True)]
        lobes[side_index] = np.pad(labels, margins, "edge")
    return lobes, detected_fractions


def _remove_islands(depths_mm: np.ndarray, lung: np.ndarray) -> Tensor:
    """Give each lobe's cells outside its largest component to the nearest other lobe.

    `depths_mm` [lobe, ...] is each cell's signed distance inside each lobe.
    """
    for _ in range(2):
        maximum_mm = depths_mm.max(0)
        has_islands = False
        for lobe_depths_mm in depths_mm:
            mask = lung & (lobe_depths_mm == maximum_mm)
            largest = keep_largest_component(mask)
            if (islands := mask & ~largest).any():
                lobe_depths_mm[dilate_mask(islands, 1.5) & ~largest] -= ISLAND_PENALTY_MM
                has_islands = True
        if not has_islands:
            break
    return torch.from_numpy(depths_mm)


def upsample_sign(values: Tensor) -> np.ndarray:
    """Return 1 where `values` are positive, on a grid twice as fine."""
    return (upsample_volume(values).numpy() > 0).view(np.uint8)


def _upsample_labels(depths_mm: Tensor, is_left: bool) -> np.ndarray:
    is_lower = upsample_sign(depths_mm[LOWER] - depths_mm[UPPER].maximum(depths_mm[MIDDLE]))
    if is_left:
        return 4 + is_lower
    return np.maximum(1 + upsample_sign(depths_mm[MIDDLE] - depths_mm[UPPER]), 3 * is_lower)
