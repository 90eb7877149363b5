"""Simulated variation outside the lungs that resembles lung or disease, and must be labelled as neither."""

import torch
from torch import Tensor

from lungcad_core.simulation.thorax import AERATED_HU, Thorax, compute_length


def add_fat_pad(thorax: Thorax, enabled: Tensor) -> Tensor:
    """Let mediastinal or pleural fat bulge into a cavity. Return the fraction of the contents that it replaces."""
    random = thorax.random
    superior_mm, posterior_mm, left_mm = thorax.positions_mm
    # Most fat pads lie in the cardiophrenic angles: anterior, inferior and medial.
    score = 25 * thorax.draw_field(40) - random.uniform(0, 1) * (superior_mm + posterior_mm + 0.7 * left_mm.abs())
    is_on_pleura = (thorax.depth_mm.abs() < thorax.spacing_mm) & (thorax.airless < 0.1)
    centre_mm = thorax.find_maximum_mm(score.masked_fill(~is_on_pleura, -1e4))
    radius_mm = random.uniform(15, 55) * (1 + 0.15 * thorax.draw_field((20, 40)))
    inside_mm = (
        radius_mm
        - compute_length(thorax.get_offsets_mm(centre_mm))
        - random.uniform(0, 2) * thorax.depth_mm.clamp(min=0)
    )
    amount = thorax.to_fraction(inside_mm) * enabled
    thorax.displace_lung(amount, random.uniform(-125, -65) + 1.5 * thorax.tissue_noise_hu)
    thorax.pleural_air = thorax.pleural_air * (1 - amount)
    return amount


def vary_soft_tissue(thorax: Thorax) -> None:
    """Make some bodies lean, without fat planes, and remove some bodies' contrast medium."""
    random = thorax.random
    fat_scale = torch.where(random.bernoulli(0.2), random.uniform(0.15, 0.8), 1)
    enhancement_scale = torch.where(random.bernoulli(0.3), random.uniform(0.1, 1.4), 1)
    # Bone is as dense as an opacified vessel, but its surroundings are less uniform.
    is_vessel = (thorax.wall_hu - thorax.blur(thorax.wall_hu, 3)).abs() < 90
    change_hu = (thorax.wall_hu.clamp(-130, 35) - 35) * (fat_scale - 1) * (thorax.wall_hu > -200)
    change_hu = change_hu + (thorax.wall_hu.clamp(50, 350) - 50) * (enhancement_scale - 1) * thorax.blur(
        is_vessel.float(), 2
    )
    thorax.wall_hu = thorax.wall_hu + change_hu
    thorax.hu = thorax.hu + change_hu * (1 - thorax.cavity)


def remove_parenchyma(thorax: Thorax) -> None:
    """Leave only air between the vessels, as in severe emphysema. The vessels tell it from a pneumothorax."""
    random = thorax.random
    amount = (random.uniform(0.3, 2.5) + thorax.draw_field((50, 120))).clamp(0, 1)
    hu = thorax.contents_hu
    parenchyma_hu = hu[thorax.depth_mm > thorax.spacing_mm].median().nan_to_num(AERATED_HU)  # NaN without lung.
    vessel_hu = (hu - parenchyma_hu - random.uniform(10, 50)).clamp(min=0) * random.uniform(0.7, 1.1)
    thorax.contents_hu = hu.lerp(hu.minimum(random.uniform(-1005, -965) + vessel_hu + thorax.tissue_noise_hu), amount)


def add_extrapulmonary_air(thorax: Thorax, hu: Tensor, other_air: Tensor) -> tuple[Tensor, Tensor]:
    """Add subcutaneous emphysema, bowel gas and bedding to the rendered `hu`, and to its air fraction `other_air`."""
    random = thorax.random
    depth_mm = thorax.depth_mm
    is_wall = (depth_mm < -4) & (hu > -250) & (hu < 150) & (thorax.cavity < 0.01)
    fine_field = thorax.draw_field((4, 9))
    coarse_field = thorax.draw_field((20, 55))

    is_subcutaneous = (depth_mm < random.uniform(-25, -8)) & (hu < random.uniform(-40, 60)) & random.bernoulli(0.08)
    subcutaneous = is_subcutaneous * (fine_field + 1.2 * thorax.draw_field(60) - random.uniform(0.3, 1.5)).clamp(0, 1)
    is_under_lung = (depth_mm > 0).flip(1).cumsum(1).flip(1) > 10
    superior_mm = thorax.positions_mm[0]
    lung_level_mm = (superior_mm * thorax.cavity).sum((1, 2, 3)) / (thorax.cavity.sum((1, 2, 3)) + 1)
    is_under_lung &= superior_mm < lung_level_mm.view(-1, 1, 1, 1) - 55
    bowel = ((coarse_field - random.uniform(0.5, 1.5)) * 6).clamp(0, 1) * (is_under_lung & random.bernoulli(0.45))
    bowel = bowel * (-depth_mm / 3 - 1).clamp(0, 1)
    stool_hu = random.bernoulli(0.35) * (450 + 250 * fine_field).clamp(0, 900)
    amount = is_wall * subcutaneous.maximum(bowel)
    hu = hu.lerp(stool_hu - 985, amount)

    is_outside = (depth_mm < -25) & (other_air > 0.9) & (thorax.blur(other_air, 9) > 0.6) & random.bernoulli(0.3)
    block = 8 * (coarse_field - random.uniform(0, 0.8))
    foam_hu = random.uniform(30, 300) * (1 + random.uniform(0, 0.4) * fine_field)
    hu = hu + is_outside * (block.clamp(0, 1) * foam_hu + random.uniform(0, 500) * (1 - block.abs()).clamp(min=0))
    return hu, other_air + amount * (1 - other_air)
