"""Training examples for the chest networks, drawn and simulated on the training device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core import patterns
from lungcad_core.anatomy.chest_model import AIR_THRESHOLD_HU, SPACING_MM
from lungcad_core.learning.filters import blur_volume
from lungcad_core.simulation import body, pleura
from lungcad_core.simulation.disease import DiseaseMix, paint_pattern, simulate_disease
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.textures import TextureBank
from lungcad_core.simulation.thorax import Thorax
from lungcad_core.simulation.tumours import add_tumour
from lungcad_core.training.anatomy import chest_labels
from lungcad_core.training.anatomy.chest_dataset import ChestDataset
from lungcad_core.training.anatomy.volume_archive import HU_OFFSET, HU_STEP

SPACING = (SPACING_MM,) * 3
MOSAIC_PROBABILITY = 0.15
MOSAIC_SHAPE = (3, 3, 4)
"""Blocks are tiled into a volume of about a chest's size, so that they share batches with whole scans."""
UNCHANGED_PROBABILITY = 0.18
PARENCHYMAL_DISEASE_PROBABILITY = 0.42
BULLOUS_PROBABILITY = 0.2
RAISED_DOME_PROBABILITY = 0.5
DISEASE_MIX = DiseaseMix(opacity=0.6, fibrosis=0.35, emphysema=0.3, haze=0.45, dense_fraction=0.65)
TEXTURE_BLOCK_COUNT = 4
TARGET_BLUR_CELLS = 0.5
CROSS_DENSITY_WEIGHT = 0.05
"""Each cell also trains the logits of the density that it lacks, which noise and small structures need."""


class ChestSimulator:
    """Draws deformed chests from a dataset, and adds disease to them."""

    def __init__(self, dataset: ChestDataset, shape: tuple[int, int, int], generator: torch.Generator) -> None:
        device = generator.device
        self.shape = shape
        self.generator = generator
        self.scans = [torch.from_numpy(scan).to(device) for scan in dataset.scans]
        self.lung_centres = [
            np.argwhere(scan[1, ::4, ::4, ::4] & chest_labels.LUNG).mean(0) * 4 for scan in dataset.scans
        ]
        self.blocks = torch.from_numpy(np.stack(dataset.blocks)).to(device) if dataset.blocks else None
        self.templates = None
        if dataset.templates:
            hu, mask = torch.from_numpy(np.stack(dataset.templates)).to(device).float().unbind(1)
            self.templates = torch.stack([mask / 255, hu * HU_STEP + HU_OFFSET], 1)
        self.bank = TextureBank.generate(TEXTURE_BLOCK_COUNT, generator, block_shape=(16, 64, 64))

    def draw_example(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return HU, and the weight of each of the network's classes [9, *shape].

        The last two are the weights of the left and of the right side.
        """
        random = RandomSource(self.generator, 1)
        is_mosaic = self.blocks is not None and rng.random() < MOSAIC_PROBABILITY
        channels = self._draw_chest(rng, is_mosaic)[:, None]
        hu, cavity, left_cavity, airless, ignored, lower_lobe, middle_lobe, other_air = channels
        thorax = Thorax(hu, cavity, left_cavity, airless, SPACING_MM, random)
        body.vary_soft_tissue(thorax)
        fat = torch.zeros_like(hu)
        if rng.random() > UNCHANGED_PROBABILITY:
            if rng.random() < PARENCHYMAL_DISEASE_PROBABILITY:
                self._add_parenchymal_disease(thorax)
            elif rng.random() < BULLOUS_PROBABILITY:
                body.remove_parenchyma(thorax)
            lobes = lower_lobe, middle_lobe, cavity - lower_lobe - middle_lobe
            lobe = lobes[rng.choice(3, p=(0.5, 0.15, 0.35))] / cavity.clamp(min=0.01)
            self._add_dense_disease(rng, thorax, not is_mosaic, lobe.clamp(0, 1))
            if rng.random() < 0.2:
                fat = body.add_fat_pad(thorax, random.bernoulli(1))
        hu, other_air = body.add_extrapulmonary_air(thorax, thorax.render_hu(), other_air)
        targets = _compute_targets(thorax, hu, fat, other_air, has_sides=not is_mosaic)
        return hu[0], targets[0] * (1 - ignored)

    def _draw_chest(self, rng: np.random.Generator, is_mosaic: bool) -> Tensor:
        """Return HU and the fractions of each label flag and of air outside the lungs, randomly deformed."""
        if is_mosaic:
            volume = self._tile_blocks()
            centre = np.array(volume.shape[1:]) / 2
        else:
            index = rng.integers(len(self.scans))
            volume = self.scans[index]
            centre = self.lung_centres[index] + rng.normal((-12, 0, 0), (28, 8, 8))
        hu = volume[0].float() * HU_STEP + HU_OFFSET
        flags = [(volume[1] >> bit & 1).float() for bit in range(chest_labels.LABEL_BIT_COUNT)]
        channels = torch.stack([hu, *flags, (hu < AIR_THRESHOLD_HU) * (1 - flags[0])])

        is_mirrored = rng.random() < 0.2
        axes = np.diag(np.exp(rng.normal(0.02, 0.06) + rng.normal((0.04, 0, 0), 0.07))) + rng.normal(0, 0.04, (3, 3))
        axes *= (
            np.array(self.shape) / 2 * SPACING_MM / chest_labels.STORED_SPACING_MM * (1, 1, -1 if is_mirrored else 1)
        )
        # The control points of a smooth deformation, which shifts the mediastinum and raises a hemidiaphragm.
        lattice = np.stack(np.meshgrid(*[np.linspace(-1, 1, 6)] * 3, indexing="ij"), -1)
        points = centre + lattice @ axes.T + rng.normal(0, rng.uniform(0, 1) * np.array((8, 5, 5)), lattice.shape)
        points = (2 * points / np.array(volume.shape[1:]) - 1)[..., ::-1].astype(np.float32)
        control = torch.from_numpy(points).to(hu.device, non_blocking=True).movedim(-1, 0)[None]
        grid = functional.interpolate(control, self.shape, mode="trilinear", align_corners=True).movedim(1, -1)
        if not is_mosaic and rng.random() < RAISED_DOME_PROBABILITY:
            _raise_diaphragm(grid, 2 * self.lung_centres[index] / volume.shape[1:] - 1, volume.shape[1:], rng)
        channels = functional.grid_sample(channels[None], grid, padding_mode="border", align_corners=False)[0]
        if is_mirrored:
            channels[2] = channels[1] - channels[2]
        return channels

    def _tile_blocks(self) -> Tensor:
        assert self.blocks is not None
        indices = torch.randint(len(self.blocks), MOSAIC_SHAPE, generator=self.generator, device=self.blocks.device)
        tiles = self.blocks[indices].permute(3, 0, 4, 1, 5, 2, 6)
        return tiles.reshape(2, *np.multiply(MOSAIC_SHAPE, chest_labels.BLOCK_SHAPE).tolist())

    def _add_parenchymal_disease(self, thorax: Thorax) -> None:
        disease = simulate_disease(
            thorax.contents_hu, thorax.depth_mm + 2, SPACING, self.bank, self.generator, DISEASE_MIX
        )
        thorax.contents_hu = disease.hu
        thorax.airless = thorax.airless.maximum((disease.labels == patterns.CONSOLIDATION).float())

    def _add_dense_disease(self, rng: np.random.Generator, thorax: Thorax, is_whole: bool, lobe: Tensor) -> None:
        """Add collapse, effusion, pneumothorax and tumours. They often share a side, as they do in patients."""
        random = thorax.random
        enabled = random.bernoulli(1)
        side_mask = thorax.draw_side_mask() | (not is_whole)
        has_collapse, has_effusion, has_pneumothorax = (rng.random(3) < (0.3, 0.5, 0.4)) & is_whole
        if has_collapse or has_effusion:
            airless_hu = self._draw_airless_hu(thorax, has_bronchograms=rng.random() < 0.4)
            if has_collapse:
                pleura.add_collapse(thorax, enabled, side_mask, lobe, airless_hu)
            if has_effusion:
                pleura.add_effusion(thorax, enabled, side_mask, airless_hu)
            if has_effusion and rng.random() < 0.4:
                pleura.add_effusion(thorax, enabled, ~side_mask, airless_hu)
        if has_pneumothorax:
            pleura.add_pneumothorax(thorax, enabled, side_mask)
        for probability, diameters_mm in ((0.6, (20, 110)), (0.35, (12, 45))):
            if self.templates is not None and rng.random() < probability:
                add_tumour(thorax, enabled, side_mask, self.templates, random.log_uniform(*diameters_mm))
            side_mask = thorax.draw_side_mask() | (not is_whole)

    def _draw_airless_hu(self, thorax: Thorax, has_bronchograms: bool) -> Tensor:
        """Return airless lung everywhere: uniform, as behind an obstruction, or with air bronchograms."""
        random = thorax.random
        hu = random.uniform(28, 100) + thorax.tissue_noise_hu + random.uniform(0, 12) * thorax.draw_field((6, 20))
        vessel_fraction = ((thorax.contents_hu + 650) / 700).clamp(0, 1)
        hu = hu + random.uniform(-40, 120).clamp(min=0) * vessel_fraction
        if not has_bronchograms:
            return hu
        arguments = thorax.contents_hu, thorax.depth_mm + 2, SPACING, self.bank, self.generator
        consolidation_hu = paint_pattern(*arguments, patterns.CONSOLIDATION, torch.ones_like(hu)).hu
        return hu + random.uniform(0.2, 1) * (consolidation_hu + 30).clamp(max=0)


def _raise_diaphragm(grid: Tensor, lung_centre: np.ndarray, shape: torch.Size, rng: np.random.Generator) -> None:
    """Add a hump to one hemidiaphragm in the sampling `grid`. In axial slices, a high dome resembles a mass."""
    scales_mm = np.multiply(shape, chest_labels.STORED_SPACING_MM / 2)
    superior_mm, posterior_mm, left_mm = (
        (grid[..., 2 - axis] - lung_centre[axis]) * scales_mm[axis] for axis in range(3)
    )
    side_mm = rng.choice((-1, -1, 1)) * rng.uniform(50, 90)
    distance_mm = torch.hypot(posterior_mm - rng.uniform(-50, 30), left_mm - side_mm)
    radius_mm = rng.uniform(25, 55)
    height_mm = radius_mm * rng.uniform(0.3, 1) * (-(distance_mm / radius_mm).square() / 2).clamp(min=-20).exp()
    grid[..., 2] -= height_mm * (1 - superior_mm / 80).clamp(0, 1) / scales_mm[0]


def _compute_targets(thorax: Thorax, hu: Tensor, fat: Tensor, other_air: Tensor, has_sides: bool) -> Tensor:
    cavity = thorax.cavity * (1 - fat)
    airless, fluid, pleural_air = (thorax.cavity * part for part in (thorax.airless, thorax.fluid, thorax.pleural_air))
    lung = (cavity - fluid - pleural_air).clamp(min=0)
    aerated = (lung - airless).clamp(min=0)
    other_air = other_air.minimum(1 - cavity)
    other_tissue = 1 - cavity - other_air
    dense_fraction = ((hu + 750) / 700).clamp(0, 1)
    dense_lung = (dense_fraction - other_tissue - fluid).clamp(min=0).minimum(lung)
    dense_airless = airless.minimum(dense_lung)
    by_density = [
        other_air,
        lung - dense_lung,
        pleural_air,
        other_tissue,
        dense_lung - dense_airless,
        dense_airless,
        fluid,
    ]
    # The blur extends each class a little past its boundary, where the voxels of that density are still its own.
    targets = blur_volume(torch.stack(by_density, 1), TARGET_BLUR_CELLS)
    regardless = [other_tissue + fluid, lung, pleural_air, other_air + pleural_air, aerated, airless, fluid]
    targets += CROSS_DENSITY_WEIGHT * torch.stack(regardless, 1)
    side_weight = (thorax.depth_mm > -2 * SPACING_MM) * has_sides * (0.2 + cavity)
    return torch.cat([targets, torch.stack([side_weight * thorax.is_left, side_weight * ~thorax.is_left], 1)], 1)
