"""The inputs and outputs of the two 2D networks.

The click network segments what lies at the centre of a window, and classifies it. The stack network propagates that
segmentation to the slices above and below.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.networks import apply_lung_window, apply_tissue_window
from lungcad_core.nodule.segmentation.outline import Outline

CLICK_SIZE = 48
CLICK_STEPS_MM = (0.55, 0.9, 1.5, 2.3, 3.3)
STACK_SIZE = 32
FLIPS: tuple[tuple[int, ...], ...] = ((), (2, 3), (2,), (3,))

_OFFSETS = torch.arange(CLICK_SIZE) - (CLICK_SIZE - 1) / 2
_CENTRE_CHANNEL = 2 * torch.exp(-torch.hypot(_OFFSETS[:, None], _OFFSETS) / 8)


def measure_extent_mm(scan: Scan, outline: Outline) -> float:
    """Return the longer in-plane side of the outline's box."""
    return float(np.multiply(outline.mask.shape[1:], scan.pixel_mm).max())


def measure_width_mm(scan: Scan, outline: Outline) -> float:
    """Return the diameter of a disc with the area of the widest slice."""
    return float(2 * np.sqrt(outline.mask.sum((1, 2)).max() * np.prod(scan.pixel_mm) / np.pi))


def choose_scale(scan: Scan, outline: Outline) -> int:
    """Return the index of the finest of CLICK_STEPS_MM whose window contains the outline."""
    return int((np.array(CLICK_STEPS_MM[:-1]) * CLICK_SIZE * 0.72 < measure_extent_mm(scan, outline)).sum())


def build_click_input(hu: Tensor, step_mm: float) -> Tensor:
    step_channel = torch.full_like(hu, math.log(step_mm))
    return torch.stack([apply_lung_window(hu), apply_tissue_window(hu), _CENTRE_CHANNEL, step_channel])


def get_nodule_logit(output: Tensor) -> Tensor:
    """Return the click network's logit that each window is centred on a nodule."""
    centre = slice(CLICK_SIZE // 2 - 2, CLICK_SIZE // 2 + 2)
    return output[:, 1, centre, centre].mean((1, 2))


def build_stack_input(
    hu: Tensor, inner_hu: Tensor, start_hu: Tensor, start_mask: Tensor, distance_mm: float, width_mm: float
) -> Tensor:
    """`start_hu` is the segmented slice, `distance_mm` from `hu`, and `inner_hu` is the next slice towards it."""
    return torch.stack(
        [
            *(apply_lung_window(image) for image in (hu, inner_hu, start_hu)),
            apply_tissue_window(hu),
            2 * start_mask - 1,
            torch.full_like(hu, 2 * distance_mm / width_mm - 1),
            torch.full_like(hu, math.log(width_mm / 10)),
        ]
    )


def predict_ensemble(networks: Sequence[nn.Module], images: Tensor, flip_count: int = 1) -> Tensor:
    """Return the mean output of `networks`, each of which takes the next `flip_count` of FLIPS."""
    outputs = []
    for index, network in enumerate(networks):
        flips = [FLIPS[(index * flip_count + offset) % len(FLIPS)] for offset in range(flip_count)]
        batch = torch.cat([images.flip(axes) for axes in flips]).to(next(network.parameters()).device)
        chunks = network(batch).cpu().chunk(flip_count)
        outputs += [chunk.flip(axes) for chunk, axes in zip(chunks, flips, strict=True)]
    return torch.stack(outputs).mean(0)
