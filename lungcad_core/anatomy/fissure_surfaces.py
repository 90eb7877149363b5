"""Fissures as signed distances on the lobe model's grid, and their refinement onto the detected sheets."""

import torch
from torch import Tensor

from lungcad_core.learning.filters import blur_volume

CELL_MM = 2.5
MIN_FISSURE_PROBABILITY = 0.3
REFINEMENT_SCALES_MM = ((5, 14), (3.5, 9), (2.5, 6))
"""For each pass: the range within which a detection attracts the surface, and the smoothing of its displacement."""


def apply_gaussian(distance_mm: Tensor, sigma_mm: float) -> Tensor:
    return distance_mm.square().mul_(-0.5 / sigma_mm**2).clamp_(min=-20).exp_()


def estimate_distance_mm(logits: Tensor, mask: Tensor, sigma_mm: float) -> Tensor:
    """Return the signed distance from the zero level of `logits`. A blurred step is its error function."""
    sigma_cells = sigma_mm / CELL_MM
    step = blur_volume((2 * logits).tanh() * mask, sigma_cells) / (blur_volume(mask, sigma_cells) + 1e-4)
    return 2**0.5 * sigma_mm * torch.erfinv(step.clamp(-0.99999, 0.99999))


def refine_surface(logits: Tensor, detection: Tensor, mask: Tensor) -> tuple[Tensor, float]:
    """Return the signed distance from the zero level of `logits` after moving it onto `detection` nearby, and the
    fraction of that surface which is detected."""
    distance_mm = estimate_distance_mm(logits, mask, 7)
    attraction = detection.square() * mask
    for range_mm, smoothing_mm in REFINEMENT_SCALES_MM:
        weights = attraction * apply_gaussian(distance_mm, range_mm)
        sigma = smoothing_mm / CELL_MM
        distance_mm = distance_mm - blur_volume(weights * distance_mm, sigma) / (blur_volume(weights, sigma) + 0.003)
    surface = (distance_mm.abs() < CELL_MM / 2) & (mask > 0)
    return distance_mm, float((surface & (detection > MIN_FISSURE_PROBABILITY)).sum() / surface.sum().clamp(min=1))
