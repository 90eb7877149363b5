"""Pastes real tumours and enlarged nodules into lung, onto the pleura, into airless lung and at the hilum."""

import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.simulation.thorax import Thorax

TEMPLATE_SIZE = 32
TEMPLATE_REACH = 1.8
"""A template spans this many of its tumour's equivalent radii on each side of the centroid."""
MAX_HALO_HU = -480
HILAR_PROBABILITY = 0.3


def add_tumour(thorax: Thorax, enabled: Tensor, side_mask: Tensor, templates: Tensor, diameter_mm: Tensor) -> None:
    """Paste one of `templates` [template, 2, *TEMPLATE_SIZE³] (mask fraction, HU) into each `enabled` example."""
    random = thorax.random
    radius_mm = diameter_mm / 2
    is_hilar = random.bernoulli(HILAR_PROBABILITY)
    mask, template_hu = _sample_template(
        thorax, templates, _draw_centre_mm(thorax, side_mask, radius_mm, is_hilar), radius_mm
    )

    # Enlarging a template blurs its margin, so the margin is sharpened by the same factor and roughened again.
    margin = mask - 0.5 + random.uniform(0, 0.2) * thorax.draw_field((4, 10)) * (4 * mask * (1 - mask))
    amount = (margin * (radius_mm / random.uniform(10, 25)).clamp(min=1) + 0.5).clamp(0, 1) * enabled
    halo_hu = torch.where(enabled & side_mask & random.bernoulli(0.5), template_hu.clamp(max=MAX_HALO_HU), -1000)
    thorax.contents_hu = thorax.contents_hu + (halo_hu - thorax.contents_hu).clamp(min=0) * (6 * mask).clamp(max=1)

    heterogeneity = thorax.draw_field((8, 25))
    tumour_hu = random.uniform(15, 80) + random.uniform(0, 14) * heterogeneity + thorax.tissue_noise_hu
    core = ((mask - 0.9) * 10).clamp(0, 1) * (heterogeneity - random.uniform(-0.3, 1)).clamp(0, 0.5) * 2
    tumour_hu = tumour_hu.lerp(15 + thorax.tissue_noise_hu, core * random.bernoulli(0.3))
    _invade_wall(
        thorax, amount * side_mask, tumour_hu, torch.where(is_hilar, random.uniform(-5, 28), random.uniform(-30, 14))
    )
    tumour_hu = tumour_hu - 950 * core * random.bernoulli(0.1)
    thorax.fill_with_tissue(amount * side_mask, tumour_hu)


def _draw_centre_mm(thorax: Thorax, side_mask: Tensor, radius_mm: Tensor, is_hilar: Tensor) -> list[Tensor]:
    random = thorax.random
    max_depth_mm = torch.where(random.bernoulli(0.5), 0.7 * radius_mm, 100)
    candidates = side_mask & (thorax.depth_mm > (0.25 * radius_mm).clamp(max=10)) & (thorax.depth_mm < max_depth_mm)
    # With no airless lung, the second factor is constant, and so has no effect.
    weights = candidates * (1 + random.bernoulli(0.25) * (thorax.airless > 0.5)) * (1 - thorax.fluid)
    peripheral_mm = thorax.draw_point_mm(weights)
    hilum_mm = thorax.find_hilum_mm(side_mask)
    return [
        torch.where(is_hilar, hilum + random.uniform(-16, 16), peripheral)
        for hilum, peripheral in zip(hilum_mm, peripheral_mm, strict=True)
    ]


def _sample_template(
    thorax: Thorax, templates: Tensor, centre_mm: list[Tensor], radius_mm: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mask fraction and HU of a random template, randomly rotated and stretched."""
    random = thorax.random
    first, second, stretch = torch.randn((3, random.batch_size, 3), generator=random.generator, device=random.device)
    first = functional.normalize(first)
    second = functional.normalize(torch.linalg.cross(first, second))
    matrix = torch.stack([first, second, torch.linalg.cross(first, second)], 1) * (0.12 * stretch).exp()[..., None]
    matrix = matrix[..., None, None, None] / (TEMPLATE_REACH * radius_mm[:, None, None])
    superior, posterior, left = thorax.get_offsets_mm(centre_mm)
    grid = torch.stack(
        [row[:, 0] * superior + row[:, 1] * posterior + row[:, 2] * left for row in matrix.unbind(1)], -1
    )
    chosen = templates[random.draw_indices(len(templates))]
    mask, hu = functional.grid_sample(chosen, grid, align_corners=False).unbind(1)
    return mask, hu


def _invade_wall(thorax: Thorax, amount: Tensor, tumour_hu: Tensor, invasion_depth_mm: Tensor) -> None:
    """Extend the tumour through fat and soft tissue. It spares bone, opacified vessels and airways."""
    is_soft = (thorax.wall_hu > -300) & (thorax.wall_hu < 140)
    amount = amount * thorax.to_fraction(thorax.depth_mm + invasion_depth_mm) * (is_soft & (invasion_depth_mm > 0))
    thorax.hu = thorax.hu.lerp(tumour_hu, amount)
    thorax.wall_hu = thorax.wall_hu.lerp(tumour_hu, amount)
    thorax.cavity = thorax.cavity.maximum((amount > 0.9).float())
