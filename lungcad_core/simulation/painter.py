"""Compositing disease textures into a batch of lung volumes.

Disease changes the tissue fraction of each voxel: opacities and walls fill air, and emphysema and cysts remove tissue.
So the scan's own vessels show through ground glass and vanish in consolidation, and its own noise is preserved.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core import patterns
from lungcad_core.simulation.random_fields import Grain, RandomSource
from lungcad_core.simulation.scanner import blur_in_plane
from lungcad_core.simulation.textures import CELL_MM, Texture, TextureBank, TextureGenerator

AIR_HU = -1000
TISSUE_HU = 40
DEFAULT_PARENCHYMA_HU = -850
MIN_CONSOLIDATION_HU = -390
"""An opacity whose local mean is denser than this is labelled consolidation, and otherwise ground glass."""
MIN_OPACITY_RISE_HU = 35
"""A smaller rise above the surrounding parenchyma is not labelled."""


class LungPainter:
    """Holds volumes [batch, slice, row, column] while patterns are painted into them.

    Every `amount` is a tensor of that shape, from 0 (unchanged) to 1 (the full pattern). `labels` holds the pattern
    painted at each lung voxel, or 0.
    """

    def __init__(
        self,
        hu: Tensor,
        depth_mm: Tensor,
        spacing_mm: Sequence[float],
        bank: TextureBank,
        generator: torch.Generator,
        thickness_mm: Tensor | float | None = None,
    ) -> None:
        self.random = RandomSource(generator, len(hu))
        self.bank = bank
        self.spacing_mm = tuple(float(step_mm) for step_mm in spacing_mm)
        self.thickness_mm = self.spacing_mm[0] if thickness_mm is None else thickness_mm
        self.depth_mm = depth_mm.float()
        self.lung = depth_mm > 0
        # Painting extends just past the mask, which may be tighter than the pleura.
        self.extent = (self.depth_mm / 1.5 + 2).clamp(0, 1)
        hu = hu.float()
        detail = hu - self.blur(hu, 0.8)
        noise_limit_hu = 2.5 * _subsample(detail).abs().median(1).values.view(-1, 1, 1, 1)
        self._noise_hu = detail.clamp(-noise_limit_hu, noise_limit_hu)
        self.hu = hu - self._noise_hu
        aerated_hu = _subsample(self.hu.masked_fill(~self.lung | (self.hu > -600), torch.nan))
        self.parenchyma_hu = aerated_hu.nanmedian(1).values.nan_to_num(DEFAULT_PARENCHYMA_HU).view(-1, 1, 1, 1)
        self.labels = torch.zeros_like(hu, dtype=torch.uint8)
        # 1 in the chest wall and in large vessels, which no disease turns to air.
        self._solid = ((self.blur(self.hu, 1.3) + 600) / 250).clamp(0, 1).maximum(1 - (self.depth_mm / 2).clamp(0, 1))
        self._destroyed = torch.zeros_like(hu)
        self._resolution_mm = self.random.uniform(0.1, 0.6)

    def render_hu(self) -> Tensor:
        """Return the painted volumes with their original noise."""
        return self.hu + self._noise_hu

    def blur(self, values: Tensor, sigma_mm: Tensor | float) -> Tensor:
        return blur_in_plane(values, self.spacing_mm, sigma_mm)

    def draw_field(self, grain_mm: Grain) -> Tensor:
        return self.random.smooth_field(self.hu.shape[1:], self.spacing_mm, grain_mm)

    def project_onto(self, angle: Tensor) -> Tensor:
        """Return each pixel's offset in mm from the centre, along `angle` radians from the row axis."""
        row_count, column_count = self.hu.shape[2:]
        rows_mm = (torch.arange(row_count, device=angle.device) - row_count / 2) * self.spacing_mm[1]
        columns_mm = (torch.arange(column_count, device=angle.device) - column_count / 2) * self.spacing_mm[2]
        return angle.cos() * rows_mm[:, None] + angle.sin() * columns_mm

    def select_fraction(self, score: Tensor, fraction: Tensor, softness: Tensor | float) -> Tensor:
        """Return an amount that covers the `fraction` of each lung with the highest `score`."""
        ranked = _subsample(score.masked_fill(~self.lung, -1e3)).sort(1, descending=True).values
        ranks = (_subsample(self.lung).sum(1, keepdim=True) * fraction.view(-1, 1)).long()
        threshold = ranked.gather(1, ranks.clamp(max=ranked.shape[1] - 1)).view(-1, 1, 1, 1)
        return ((score - threshold) / softness + 0.5).clamp(0, 1) * self.extent * (fraction > 0)

    def scale_parenchyma(self, target_hu: Tensor) -> None:
        """Move aerated lung from `parenchyma_hu` to `target_hu`, which may vary by voxel, as inflation does."""
        air_fraction = (self.hu / self.parenchyma_hu).clamp(min=0)
        self.hu = self.hu + self.extent * air_fraction * (target_hu - self.parenchyma_hu)
        self.parenchyma_hu = target_hu

    def paint_opacity(self, amount: Tensor, mean_hu: Tensor) -> None:
        """Paint ground glass, consolidation or one fading into the other. The local density decides the label."""
        contrast_hu = TISSUE_HU - self.parenchyma_hu
        variation = 1 + self.random.uniform(0, 0.35) * self.draw_field((12, 40))
        mean = ((mean_hu - self.parenchyma_hu) / contrast_hu * variation).clamp(0.05, 1)
        lumen, mottle = self._sample_texture(TextureGenerator.generate_opacity)
        tissue_hu = self.random.uniform(0, 65)
        amplitude = self.random.log_uniform(1.6, 3) * torch.minimum(mean, 1.08 - mean)
        tissue = (mean + (mottle - 0.5) * amplitude).clamp(0, 1) * (1 - lumen)
        self._composite(amount, lumen * mean, tissue, tissue_hu)
        rise_hu = self.blur(amount * tissue, 1.5) * contrast_hu
        lung = self.lung.float()
        local_hu = self.blur(self.hu.clamp(max=TISSUE_HU) * lung, 2.5) / (self.blur(lung, 2.5) + 1e-3)
        painted = (rise_hu > MIN_OPACITY_RISE_HU) & ((amount > 0.5) | (amount * mean * contrast_hu > 70))
        self._assign_label(painted & (self.labels != patterns.CONSOLIDATION), patterns.GROUND_GLASS)
        # The second condition keeps a vessel within faint ground glass from counting as consolidation.
        dense = (local_hu > MIN_CONSOLIDATION_HU) & (self.parenchyma_hu + rise_hu > MIN_CONSOLIDATION_HU - 180)
        self._assign_label(painted & dense, patterns.CONSOLIDATION)

    def paint_reticulation(self, amount: Tensor) -> None:
        self._composite(amount, *self._sample_texture(TextureGenerator.generate_reticulation))
        self._assign_label(amount > 0.5, patterns.RETICULAR)

    def paint_honeycombing(self, amount: Tensor) -> None:
        vessel_removal = amount * (1 - self._solid) * self.random.uniform(0.3, 1)
        self.hu = self.hu.lerp(self.hu.minimum(self.parenchyma_hu), vessel_removal)
        self._composite(amount, *self._sample_texture(TextureGenerator.generate_honeycombing))
        self._assign_label(amount > 0.5, patterns.HONEYCOMBING)

    def paint_centrilobular_emphysema(self, amount: Tensor) -> None:
        air, tissue = self._sample_texture(TextureGenerator.generate_centrilobular_emphysema)
        self._composite(amount, air, tissue, vessel_retention=self.random.uniform(0.4, 1))
        self._assign_label(amount > 0.5, patterns.EMPHYSEMA)
        self._destroyed = torch.maximum(self._destroyed, amount * air)

    def paint_paraseptal_emphysema(self, amount: Tensor) -> None:
        """The border of `amount` becomes the thin wall that closes the air spaces towards the lung."""
        air, septa = self._sample_texture(TextureGenerator.generate_paraseptal_emphysema)
        self._composite(amount, air, septa)
        border = self.blur(4 * amount * (1 - amount), self._resolution_mm) * self.random.uniform(0, 0.35)
        self.hu = self.hu + border * (TISSUE_HU - self.hu).clamp(min=0)
        self._assign_label(amount > 0.5, patterns.EMPHYSEMA)
        self._destroyed = torch.maximum(self._destroyed, amount * air * (1 - septa))

    def _composite(
        self,
        amount: Tensor,
        air: Tensor,
        tissue: Tensor,
        tissue_hu: Tensor | float = TISSUE_HU,
        vessel_retention: Tensor | float = 0.0,
    ) -> None:
        """Turn the fraction `air` of each voxel to air, then fill the fraction `tissue` of what emphysema has left."""
        baseline_hu = self.parenchyma_hu + 30
        vessel_fraction = ((self.hu - baseline_hu) / (TISSUE_HU - baseline_hu)).clamp(min=0)
        retention = self._solid + (1 - self._solid) * vessel_retention
        emptied_hu = AIR_HU + retention * vessel_fraction * (TISSUE_HU - AIR_HU)
        self.hu = self.hu.lerp(emptied_hu, amount * air)
        self.hu = self.hu + amount * tissue * (1 - self._destroyed) * (tissue_hu - self.hu).clamp(min=0)

    def _assign_label(self, region: Tensor, pattern: int) -> None:
        """Lung that is largely destroyed stays emphysema, however dense its remaining walls become."""
        self.labels = self.labels.masked_fill(region & self.lung & (self.blur(self._destroyed, 3) < 0.4), pattern)

    def _sample_texture(self, texture: Texture) -> tuple[Tensor, Tensor]:
        """Return the air and tissue fractions of a random block: rotated, scaled, warped and sliced like `hu`."""
        random = self.random
        blocks = self.bank.get_blocks(texture)[random.draw_indices(self.bank.block_count)]
        block_depth, block_rows, block_columns = blocks.shape[2:]
        slice_count = self.hu.shape[1]
        cell_mm = CELL_MM * random.log_uniform(0.82, 1.25)

        # Blocks are tiled by reflection along all three axes.
        heights = torch.arange(slice_count, device=random.device)[:, None] * self.spacing_mm[0] / cell_mm
        period = 2 * max(block_depth - 1, 1)
        heights = ((heights + random.uniform(0, period)) % period - period / 2).abs()
        distances = (heights - torch.arange(block_depth, device=random.device)).abs()
        weights = ((self.thickness_mm / cell_mm).clamp(min=1) / 2 + 0.5 - distances).clamp(0, 1)
        slices = weights / weights.sum(-1, keepdim=True) @ blocks.flatten(3)
        slices = slices.view(len(blocks), -1, block_rows, block_columns)
        pixel_mm = max(self.spacing_mm[1:])
        anti_aliasing_mm = 0.4 * math.sqrt(max(pixel_mm**2 - 1, 0))
        slices = blur_in_plane(slices, CELL_MM, self._resolution_mm + anti_aliasing_mm)

        angle = random.uniform(0, math.tau)
        coordinates = []
        for axis_angle, size in ((angle, block_columns), (angle + math.pi / 2, block_rows)):
            warp_mm = 1.3 * random.smooth_field((1, *self.hu.shape[2:]), self.spacing_mm, 20)
            offsets_mm = self.project_onto(axis_angle) * random.log_uniform(0.88, 1.14) + warp_mm
            coordinates.append((offsets_mm / (size * cell_mm / 2) + random.uniform(-1, 1))[:, 0])
        sampled = functional.grid_sample(slices, torch.stack(coordinates, -1), "bicubic", "reflection", False)
        sampled = sampled.clamp(0, 1)
        return sampled[:, :slice_count], sampled[:, slice_count:]


def _subsample(volumes: Tensor) -> Tensor:
    """Return every third row and column as [batch, voxel], which is enough for order statistics."""
    return volumes[:, :, ::3, ::3].flatten(1)
