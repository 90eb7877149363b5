"""Simulated pleural effusion, pneumothorax and collapse. Each `enabled` is boolean, with shape [batch, 1, 1, 1]."""

import torch
from torch import Tensor

from lungcad_core.simulation.thorax import Thorax, compute_length, project_onto_random_direction

HILUM_RADIUS_MM = 35


def add_effusion(thorax: Thorax, enabled: Tensor, side_mask: Tensor, airless_hu: Tensor) -> None:
    """Add a dependent crescent of fluid, or sometimes a loculated one, and compress the lung beside it."""
    random = thorax.random
    superior_mm, posterior_mm, left_mm = thorax.positions_mm
    height_mm = posterior_mm - random.uniform(-0.1, 0.55) * superior_mm + random.uniform(-0.15, 0.15) * left_mm
    is_loculated = random.bernoulli(0.1)
    height_mm = height_mm + is_loculated * 25 * thorax.draw_field(60)
    meniscus_mm = random.uniform(-15, 120).clamp(min=0) + 80 * is_loculated
    thickness_mm = torch.where(random.bernoulli(0.07), random.uniform(100, 260), 12 + 90 * random.uniform() ** 1.4)
    level_mm = _compute_level_mm(thorax, side_mask, height_mm, meniscus_mm, thickness_mm)
    region = side_mask * enabled

    band_mm = random.bernoulli(0.75) * random.uniform(0.05, 0.6) * thickness_mm.clamp(max=90)
    band_mm = band_mm * (1 + 0.7 * thorax.draw_field((18, 45)) - superior_mm / 150).clamp(0, 2.2)
    _compress_lung(thorax, region * (level_mm / 15).clamp(-10, 0).exp() * random.uniform(0, 0.25))
    thorax.fill_with_tissue(region * thorax.to_fraction(level_mm + band_mm), airless_hu)
    amount = region * thorax.to_fraction(level_mm)
    thorax.displace_lung(amount, random.uniform(-8, 34) + thorax.tissue_noise_hu)
    thorax.fluid = thorax.fluid + amount


def add_pneumothorax(thorax: Thorax, enabled: Tensor, side_mask: Tensor) -> None:
    """Add air in front of, above and around a lung, which becomes denser and gets a visceral pleural line."""
    random = thorax.random
    superior_mm, posterior_mm, _ = thorax.positions_mm
    height_mm = random.uniform(-0.15, 0.4) * superior_mm - random.uniform(0.25, 1) * posterior_mm
    thickness_mm = 15 + 110 * random.uniform() ** 1.3
    level_mm = _compute_level_mm(thorax, side_mask, height_mm, random.uniform(-20, 170).clamp(min=0), thickness_mm)
    # A lung also retracts towards its hilum, and then has a rim of air on any side.
    offsets_mm = thorax.get_offsets_mm(thorax.find_hilum_mm(side_mask))
    rim_mm = random.uniform(0, 20) + random.uniform(0.03, 0.25) * project_onto_random_direction(offsets_mm, random)
    rim_mm = (rim_mm + 4 * thorax.draw_field(60)).minimum(compute_length(offsets_mm) - HILUM_RADIUS_MM).clamp(max=28)
    level_mm = torch.where(random.bernoulli(0.6), rim_mm - thorax.depth_mm.clamp(min=2), level_mm)
    region = side_mask * enabled
    pleural_line = random.uniform(-0.06, 0.12).clamp(min=0) * (-((level_mm + 2) / 3).square()).clamp(min=-20).exp()
    _compress_lung(thorax, region * (pleural_line + random.uniform(-0.002, 0.003).clamp(min=0) * thickness_mm))
    amount = region * thorax.to_fraction(level_mm)
    thorax.displace_lung(amount, random.uniform(-1008, -978) + 0.6 * thorax.tissue_noise_hu)
    thorax.pleural_air = thorax.pleural_air + amount


def add_collapse(thorax: Thorax, enabled: Tensor, side_mask: Tensor, lobe: Tensor, airless_hu: Tensor) -> None:
    """Make airless a wedge from the hilum, a plate, part or all of the fraction image `lobe`, or a whole lung."""
    random = thorax.random
    hilum_mm = thorax.find_hilum_mm(side_mask)
    offsets_mm = thorax.get_offsets_mm(hilum_mm)
    target_mm = thorax.draw_point_mm(side_mask & (thorax.depth_mm > 0))
    axis_mm = [target - hilum for target, hilum in zip(target_mm, hilum_mm, strict=True)]
    along_mm = offsets_mm[0] * axis_mm[0] + offsets_mm[1] * axis_mm[1] + offsets_mm[2] * axis_mm[2]
    along_mm = along_mm / (compute_length(axis_mm) + 1)
    across_mm = (compute_length(offsets_mm).square() - along_mm.square()).clamp(min=0).sqrt()
    roughness_mm = random.uniform(1, 6) * thorax.draw_field((12, 40))
    wedge_mm = random.uniform(0.2, 1.1) * along_mm + random.uniform(-5, 10) - across_mm + roughness_mm

    plane_mm = project_onto_random_direction(thorax.get_offsets_mm(target_mm), random) + roughness_mm
    plate_mm = wedge_mm.minimum(random.uniform(4, 14) - plane_mm.abs())
    wedge = thorax.to_fraction(torch.where(random.bernoulli(0.25), plate_mm, wedge_mm))
    lobar = lobe * thorax.to_fraction(plane_mm + random.uniform(-30, 60) + 300 * random.bernoulli(0.3))
    amount = torch.where(random.bernoulli(0.45), lobar, wedge).maximum(random.bernoulli(0.03).float())
    thorax.fill_with_tissue(amount * (side_mask & enabled), airless_hu)


def _compute_level_mm(
    thorax: Thorax, side_mask: Tensor, height_mm: Tensor, meniscus_mm: Tensor, thickness_mm: Tensor
) -> Tensor:
    """Return a signed level that is positive in the `thickness_mm` of the cavity with the greatest `height_mm`.

    `meniscus_mm` draws that region along the chest wall. The hilum holds the lung in place.
    """
    hilum_distance_mm = compute_length(thorax.get_offsets_mm(thorax.find_hilum_mm(side_mask)))
    tether_mm = 60 * (-(hilum_distance_mm / HILUM_RADIUS_MM).square() / 2).clamp(min=-20).exp()
    level_mm = height_mm - meniscus_mm * thorax.centrality - tether_mm + 1.5 * thorax.draw_field((25, 50))
    highest_mm = level_mm.masked_fill(~side_mask | (thorax.depth_mm < 0), -1e3).amax((1, 2, 3), keepdim=True)
    return level_mm - highest_mm + thickness_mm


def _compress_lung(thorax: Thorax, expelled_air_fraction: Tensor) -> None:
    air_hu = thorax.contents_hu.clamp(max=0)
    thorax.contents_hu = thorax.contents_hu - air_hu * expelled_air_fraction
