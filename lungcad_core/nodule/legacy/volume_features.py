"""The shape, density and context features of the 3D rater of 0.2.0."""

import numpy as np
import torch
from torch import Tensor

from lungcad_core.learning.filters import blur_volume


def compute_volume_features(hu: Tensor, mask: Tensor, step_mm: float) -> np.ndarray:
    """Return features of about unit scale, in the order that stored raters take. `mask` is a fraction of each cell."""
    mask = mask + 1e-6
    volume = float(mask.sum())
    radius = float(np.cbrt(3 * volume / (4 * np.pi)))
    positions = torch.stack(torch.meshgrid(*(torch.arange(float(side)) for side in hu.shape), indexing="ij"))
    positions -= (positions * mask).sum((1, 2, 3), keepdim=True) / volume
    moments = (
        torch.linalg.eigvalsh((positions * mask).flatten(1) @ positions.flatten(1).T / volume).clamp(min=0.05).sqrt()
    )
    edge = torch.stack(torch.gradient(blur_volume(mask, 0.7))).square().sum(0).sqrt()
    smoothed = (4 * blur_volume(mask, radius / 2.5) - 1.3).clamp(0, 1)
    gradients = torch.stack(torch.gradient(blur_volume(hu, 0.5))) / step_mm
    squared_gradient = gradients.square().sum(0)

    def compute_mean(values: Tensor, weights: Tensor) -> float:
        return float((values * weights).sum() / (weights.sum() + 0.1))

    mean_hu = compute_mean(hu, mask)
    features = {
        "volume": 3.2 * np.log(min(2 * radius * step_mm, 30) / 8),
        "major_axis": 3.2 * np.log(min(4.5 * float(moments[2]) * step_mm, 40) / 10),
        "minor_axis": 3.2 * np.log(min(4.5 * float(moments[0]) * step_mm, 25) / 6),
        "elongation": 5 * (float(moments[1] / moments[2]) - 0.8),
        "flatness": 5 * (float(moments[0] / moments[2]) - 0.65),
        "sphericity": 10 * (4 * np.pi * radius**2 / float(edge.sum() + 1e-3) - 0.95),
        "lobulation": 6 * (float((mask - smoothed).abs().sum()) / volume - 0.35),
        "hu_mean": (mean_hu + 300) / 250,
        "hu_sd": compute_mean((hu - mean_hu).square(), mask) ** 0.5 / 80 - 2,
        "solid_fraction": 3 * compute_mean(hu > -300, mask) - 1.5,
        "edge_sharpness": compute_mean(squared_gradient.sqrt(), edge) / 60 - 2.5,
        "wall_contact": 5 * compute_mean(blur_volume(hu + (-850 - hu) * mask, 1.2) > -400, edge) - 0.5,
    }
    lung = blur_volume(torch.where(mask > 0.2, -800, hu), 2) < -450
    for name, sigma in (("near", 1.5), ("far", 3.5)):
        halo = blur_volume(mask, sigma)
        normal = torch.stack(torch.gradient(halo))
        strength = normal.square().sum(0).sqrt()
        shell = strength * (halo < 0.25 * halo.max()) * (mask < 0.1) * lung
        shell = shell / shell.max().clamp(min=1e-6)
        # A spicule is radial, so the image gradient across it is tangential.
        radial = ((gradients * normal).sum(0) / strength.clamp(min=1e-9)).square()
        tangential = compute_mean(squared_gradient - radial, shell)
        features[f"shell_{name}_hu"] = (compute_mean(hu + 780, shell)) / 90
        features[f"spicules_{name}"] = np.log(max(tangential, 0) + 100) * 1.3 - 10
        features[f"spicules_{name}_radial"] = 2 * np.log(
            (max(tangential, 0) + 100) / (compute_mean(radial, shell) + 100)
        )
    return np.clip([*features.values()], -4, 4)
