"""Filters of 3D tensors."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def blur_volume(volume: Tensor, sigmas: ArrayLike) -> Tensor:
    """Gaussian blur along the last three axes of `volume`, with `sigmas` in voxels."""
    for sigma in np.broadcast_to(sigmas, 3):
        indices = torch.arange(volume.shape[-3], device=volume.device)
        distances = (indices[:, None] - indices) / max(float(sigma), 0.01)
        weights = (-distances.square() / 2).clamp(min=-30).exp()
        volume = _transform_first_axis(volume, (weights / weights.sum(1, keepdim=True)).T)
    return volume


def upsample_volume(volume: Tensor) -> Tensor:
    """Double the last three axes of `volume` as trilinear `interpolate` does, several times faster on a CPU."""
    for size in volume.shape[-3:]:
        positions = (torch.arange(2 * size, device=volume.device) / 2 - 0.25).clamp(0, size - 1)
        weights = (1 - (positions - torch.arange(size, device=volume.device)[:, None]).abs()).clamp(min=0)
        volume = _transform_first_axis(volume, weights)
    return volume


def _transform_first_axis(volume: Tensor, weights: Tensor) -> Tensor:
    """Apply `weights` [old, new] to the third last axis, and move it to the end. Three calls restore the order."""
    return (volume.flatten(-2).mT @ weights).unflatten(-2, volume.shape[-2:])
