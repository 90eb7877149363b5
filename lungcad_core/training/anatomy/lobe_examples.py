"""Training examples for the lobe network, in its box coordinates.

Hundreds of patients have lobe masks without a CT, and a few dozen have a CT. So the detections of real, degraded
scans are warped until their lobes match a mask's. Other examples are the masks themselves, with simulated detections.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.anatomy.lobe_network import BOX_SHAPE, MIDDLE, resize_lung_box
from lungcad_core.anatomy.structures import SPACING_MM, StructureNetwork, detect_structures
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.learning.filters import blur_volume
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.scanner import AcquisitionDistribution, simulate_scanner
from lungcad_core.training.anatomy.volume_archive import HU_OFFSET, HU_STEP

LOBE_LABELS_BY_SIDE = ((1, 2, 3), (4, -1, 5))
CONTROL_SHAPE = (6, 6, 5)
REGISTRATION_STEP_COUNT = 60
CELL_SPACING = (1.0, 1.0, 1.0)
"""Random fields are drawn in cells, since a box has no fixed size in millimetres."""
ACQUISITIONS = AcquisitionDistribution(
    max_noise_hu=110, thick_slice_probability=0.4, thickness_range_mm=(1.5, 6), motion_probability=0.1
)


class LobeExamples:
    """Each stored lung is [channel, *BOX_SHAPE]: the fractions of the three lobes, then any detections."""

    def __init__(
        self,
        shapes: list[np.ndarray],
        volumes: list[np.ndarray],
        structure_network: StructureNetwork,
        degradation_count: int,
        generator: torch.Generator,
    ) -> None:
        self.generator = generator
        device = generator.device
        lungs = [
            lung for shape in shapes for lung in _extract_lungs(shape, torch.zeros(0, *shape.shape, device=device))
        ]
        self.shapes, self.shape_sides = _stack_lungs(lungs)
        self.scans = None
        if volumes:
            degraded = (volume for volume in volumes for _ in range(degradation_count))
            lungs = [lung for volume in degraded for lung in self._detect(volume, structure_network)]
            self.scans, self.scan_sides = _stack_lungs(lungs)
            self.scan_indices, self.displacements = self._register_scans_to_shapes(pair_count=4 * len(self.scans))

    def draw(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network's channels, its `is_left`, and the lobes' fractions."""
        scan_count = 0 if self.scans is None else round(0.5 * batch_size)
        parts = [self._draw_shapes(RandomSource(self.generator, batch_size - scan_count))]
        if scan_count:
            parts.append(self._draw_scans(RandomSource(self.generator, scan_count)))
        lungs, is_left = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        random = RandomSource(self.generator, batch_size)
        lobes = lungs[:, :3]
        lobes[:, MIDDLE] *= ~random.bernoulli(0.03)
        fissure, vessel, airway = lungs[:, 3:].unbind(1)

        # Disease and incomplete fissures hide parts of a fissure, or all of one.
        is_horizontal = blur_volume(lobes[:, 2], 1.5) < 0.1
        is_hidden = torch.where(is_horizontal, random.bernoulli(0.25), random.bernoulli(0.15))
        visibility = _draw_patches(random, random.uniform(-3, 1.5))
        visibility = visibility * (1 - is_hidden * random.uniform(0.7, 1.3).clamp(max=1))
        is_on_fissure = (4 * _compute_fissure_band(lobes, 1)).clamp(max=1)
        # False detections away from the fissures persist where the true ones fade.
        visibility = (random.uniform(0.3, 1.6) * torch.ones_like(visibility)).lerp(visibility, is_on_fissure)
        fissure = (fissure * visibility * random.uniform(0.6, 1.15)).maximum(self._draw_false_sheets(random))
        has_trees = ~random.bernoulli(0.15)
        vessel = vessel * random.log_uniform(0.5, 1.6) * _draw_patches(random, random.uniform(-6, -0.5)) * has_trees
        airway = airway * _draw_patches(random, random.uniform(-5, 0.5)) * has_trees
        evidence = torch.stack([fissure.clamp(max=1), vessel, airway], 1) * ~random.bernoulli(0.12)[:, None]
        lung = lobes.sum(1, keepdim=True)
        evidence[:, :2] *= lung
        return torch.cat([lung, evidence], 1), is_left, lobes

    def _draw_shapes(self, random: RandomSource) -> tuple[Tensor, Tensor]:
        indices = random.draw_weighted(2 - self.shape_sides)  # The right lung has two fissures.
        lobes = _warp(self.shapes[indices].float(), self._draw_displacements(random, 0.025))
        # A clearly detected fissure must be believed even where the lung's outline does not predict it.
        extended = blur_volume(lobes, 0.6) + 0.01 * blur_volume(lobes, 4)
        moved = _warp(extended, self._draw_displacements(random, 0.07) * random.bernoulli(0.3)[:, None]) + 1e-9
        lobes = lobes.sum(1, keepdim=True) * (moved / moved.sum(1, keepdim=True)).mul(10).softmax(1)
        fissure = (
            _compute_fissure_band(lobes, 0.5) * random.uniform(0.4, 0.9) * _draw_patches(random, random.uniform(-2, 0))
        )
        if self.scans is not None:  # Another lung's false detections, which are real.
            other_lungs = self.scans[random.draw_indices(len(self.scans))].float()
            is_off_fissure = (1 - 8 * _compute_fissure_band(other_lungs[:, :3], 1.2)).clamp(min=0)
            fissure = fissure.maximum(other_lungs[:, 3] * is_off_fissure)
        no_tree = torch.zeros_like(fissure)
        return torch.cat([lobes, torch.stack([fissure, no_tree, no_tree], 1)], 1), self.shape_sides[indices]

    def _draw_scans(self, random: RandomSource) -> tuple[Tensor, Tensor]:
        assert self.scans is not None
        pairs = random.draw_weighted(2 - self.scan_sides[self.scan_indices])
        displacements = self.displacements[pairs] * random.uniform(0.4, 1.2)[:, None]
        indices = self.scan_indices[pairs]
        lungs = _warp(self.scans[indices].float(), displacements + self._draw_displacements(random, 0.025))
        return lungs, self.scan_sides[indices]

    def _draw_false_sheets(self, random: RandomSource) -> Tensor:
        """Return parts of other patients' displaced fissures, which stand for accessory fissures, scars and septa."""
        lobes = self.shapes[random.draw_indices(len(self.shapes))].float()
        sheets = _compute_fissure_band(_warp(lobes, self._draw_displacements(random, 0.2)), 0.5)
        return sheets * random.uniform(0.2, 0.9) * _draw_patches(random, random.uniform(0.5, 3.5))

    def _draw_displacements(self, random: RandomSource, amplitude: float) -> Tensor:
        coarse = torch.randn((random.batch_size, 3, 3, 3, 3), generator=self.generator, device=random.device)
        fine = torch.randn((random.batch_size, 3, *CONTROL_SHAPE), generator=self.generator, device=random.device)
        return amplitude * (
            functional.interpolate(coarse, CONTROL_SHAPE, mode="trilinear", align_corners=True) + fine / 2
        )

    @torch.no_grad()
    def _detect(self, volume: np.ndarray, network: StructureNetwork) -> list[tuple[Tensor, bool]]:
        values, labels = torch.from_numpy(volume).to(self.generator.device)
        hu = _degrade_lungs(values[None].float() * HU_STEP + HU_OFFSET, labels > 0, self.generator)[0]
        return _extract_lungs(volume[1, ::2, ::2, ::2], detect_structures(network, hu)[1])

    def _register_scans_to_shapes(self, pair_count: int) -> tuple[Tensor, Tensor]:
        """Return indices of scans' lungs, and displacements that warp each onto a random shape of the same side."""
        assert self.scans is not None
        random = RandomSource(self.generator, pair_count)
        scan_indices = random.draw_indices(len(self.scans))
        is_same_side = self.scan_sides[scan_indices, None] == self.shape_sides
        shape_indices = torch.multinomial(is_same_side.float(), 1, generator=self.generator)[:, 0]
        moving, fixed = (
            blur_volume(functional.avg_pool3d(lungs[:, :3].float(), 4), 0.7)[indices]
            for lungs, indices in ((self.scans, scan_indices), (self.shapes, shape_indices))
        )
        displacements = torch.zeros((pair_count, 3, *CONTROL_SHAPE), device=random.device, requires_grad=True)
        optimizer = torch.optim.Adam([displacements], lr=0.015)
        for _ in range(REGISTRATION_STEP_COUNT):
            roughness = torch.stack([displacements.diff(dim=axis).square().mean() for axis in (2, 3, 4)]).sum()
            loss = (_warp(moving, displacements) - fixed).square().mean() + 0.06 * roughness
            optimizer.zero_grad()
            (pair_count * loss).backward()
            optimizer.step()
        return scan_indices, displacements.detach()


def _degrade_lungs(hu: Tensor, parenchyma: Tensor, generator: torch.Generator) -> Tensor:
    """Return `hu` at another inflation and under another acquisition."""
    random = RandomSource(generator, len(hu))
    expelled_air_fraction = random.bernoulli(0.5) * (0.3 * random.uniform() ** 2 - 0.05)
    return simulate_scanner(
        hu - parenchyma * hu.clamp(max=0) * expelled_air_fraction, SPACING_MM, generator, ACQUISITIONS
    )


def _compute_fissure_band(lobes: Tensor, sigma_cells: float) -> Tensor:
    """Return 1 on the boundaries between the lobes [batch, lobe, ...] of one lung, falling to 0 beside them."""
    blurred = blur_volume(lobes, sigma_cells)
    return (2 * (blurred.sum(1).square() - blurred.square().sum(1))).clamp(0, 1)


def _extract_lungs(lobes: np.ndarray, evidence: Tensor) -> list[tuple[Tensor, bool]]:
    lungs = []
    for is_left, labels in zip((False, True), LOBE_LABELS_BY_SIDE, strict=True):
        masks = lobes == np.reshape(labels, (3, 1, 1, 1))
        if masks.any():
            box = find_bounding_box(masks.any(0))
            channels = torch.cat([torch.from_numpy(masks[:, *box]).to(evidence), evidence[:, *box]])
            lungs.append((resize_lung_box(channels, is_left).half(), is_left))
    return lungs


def _stack_lungs(lungs: list[tuple[Tensor, bool]]) -> tuple[Tensor, Tensor]:
    channels = torch.stack([lung for lung, _ in lungs])
    return channels, torch.tensor([float(is_left) for _, is_left in lungs], device=channels.device)


def _warp(channels: Tensor, displacements: Tensor) -> Tensor:
    """Resample `channels` at displaced positions. A displacement of 2 is the size of the box."""
    shape = channels.shape[2:]
    axes = [(2 * torch.arange(size, device=channels.device) + 1) / size - 1 for size in shape]
    identity = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)
    grid = identity + functional.interpolate(displacements, shape, mode="trilinear", align_corners=True).movedim(1, -1)
    return functional.grid_sample(channels, grid, align_corners=False)


def _draw_patches(random: RandomSource, threshold: Tensor) -> Tensor:
    """Return a soft mask of where a random field of unit variance exceeds `threshold`."""
    return torch.sigmoid(3 * (random.smooth_field(BOX_SHAPE, CELL_SPACING, (3, 14)) - threshold))
