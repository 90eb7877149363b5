"""Blocks of diseased parenchyma in 3D, finer than a scanner resolves. No radiologist has judged them.

A texture is [block, 2, slice, row, column]: the fraction of each cell that turns to air, then the fraction that fills
with tissue.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from lungcad_core.simulation.random_fields import Grain, RandomSource

CELL_MM = 0.55
DEFAULT_BLOCK_SHAPE = (40, 112, 112)
SEED_TABLE_SIDE = 24
"""The foam's lattice of seeds repeats after this many cells along each axis."""
GENERATION_BATCH_SIZE = 16


class TextureGenerator:
    """Generates a batch of blocks, each with its own random parameters."""

    def __init__(self, random: RandomSource, shape: tuple[int, int, int]) -> None:
        self.random = random
        self.shape = shape

    def generate_honeycombing(self) -> Tensor:
        """Stacked cysts, mostly of 3 to 10 mm, that share their walls."""
        random = self.random
        size_mm = random.log_uniform(3.7, 9)
        outside_mm, wall_distance_mm = self._generate_foam(size_mm)
        width_mm = 0.3 * (0.75 * size_mm) ** random.uniform()
        width_mm = width_mm * (0.45 * self._draw_field(2.2) + 0.3 * self._draw_field(9)).exp()
        interstitium = 1 - _compute_coverage(outside_mm, random.uniform(0, 0.35) * size_mm)
        interstitium = interstitium * (random.uniform(0.15, 0.85) + 0.2 * self._draw_field(3))
        walls = torch.maximum(_compute_sheet_coverage(wall_distance_mm, width_mm), interstitium)
        air = random.uniform(0.15, 1.1) + 0.3 * self._draw_field(size_mm) - 0.15 * outside_mm
        return torch.stack([air, walls * random.uniform(0.75, 1)], 1).clamp(0, 1)

    def generate_reticulation(self) -> Tensor:
        """Fine irregular lines that enclose no air spaces, in a faint haze, with traction bronchiectasis."""
        random = self.random
        septa = self._generate_septa(random.log_uniform(4.5, 12), random.uniform(0.4, 1), random.uniform(0.25, 0.5))
        grain_mm = random.uniform(2, 4.5)
        strands = _compute_sheet_coverage(self._draw_field(grain_mm).abs() * grain_mm, random.uniform(0.45, 1.1))
        strands = strands * (random.uniform(0.3, 0.7) + 0.5 * self._draw_field((1.5, 4))).clamp(0, 1)
        haze = 1 + 0.5 * self._draw_field(7) + random.uniform(0.2, 0.8) * self._draw_field(1.5)
        lines = torch.maximum(septa * random.uniform(0.6, 1), strands * random.uniform(0.6, 1))
        lines = lines * random.uniform(0.5, 0.95)
        tissue = (random.log_uniform(0.015, 0.15) * haze + lines).clamp(0, 1)
        return self._add_bronchi(tissue, 0.6, random.uniform(0.8, 2), random.uniform(0.1, 0.6))

    def generate_opacity(self) -> Tensor:
        """The mottle of ground glass or consolidation about a tissue fraction of 0.5, at times with crazy paving."""
        random = self.random
        mottle = torch.stack([random.uniform(0, 0.16) * self._draw_field(mm) for mm in (1.3, 2.8, 6, 14)]).sum(0)
        tissue = 0.5 + random.uniform(0.2, 1.4) * mottle
        septa = self._generate_septa(random.log_uniform(4, 18), random.uniform(0.5, 1.3), random.uniform(0.4, 0.9))
        septa = septa - septa.mean((1, 2, 3), keepdim=True)
        tissue = tissue + random.bernoulli(0.5) * random.uniform(0.3, 1.3) * septa
        dilated_vessels = _compute_coverage(self._generate_tube_distance(random.uniform(6, 14)), random.uniform(0.4, 1))
        tissue = tissue + random.bernoulli(0.5) * 0.5 * dilated_vessels
        spared_lobules = (3 * (self._draw_field((2, 7)) - random.uniform(1.1, 1.9))).clamp(0, 1)
        tissue = tissue * (1 - random.bernoulli(0.3) * spared_lobules)
        return self._add_bronchi(tissue.clamp(0, 1), 0.65, random.uniform(0.5, 1.5), 0.0)

    def generate_centrilobular_emphysema(self) -> Tensor:
        """Air spaces without walls, which merge as the disease advances."""
        random = self.random
        grain_mm = random.uniform(2.5, 8)
        holes = self._draw_field(grain_mm) + 0.35 * self._draw_field(grain_mm / 2) - random.uniform(-1.6, 0.6)
        air = (holes * random.uniform(1.5, 4) + 0.5).clamp(0, 1) * random.uniform(0.75, 1)
        septa = self._generate_septa(random.uniform(10, 22), random.uniform(0.05, 0.3), random.uniform(0.1, 0.6))
        return torch.stack([air, septa], 1)

    def generate_paraseptal_emphysema(self) -> Tensor:
        """Air spaces of 7 to 22 mm between intact septa that are thinner than the walls of honeycombing."""
        random = self.random
        septa = self._generate_septa(random.log_uniform(7, 22), random.log_uniform(0.12, 0.6), random.uniform(0.6, 1.3))
        return torch.stack([random.uniform(0.8, 1).expand_as(septa), septa], 1)

    def _draw_field(self, grain_mm: Grain) -> Tensor:
        return self.random.smooth_field(self.shape, (CELL_MM,) * 3, grain_mm)

    def _generate_foam(self, size_mm: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's distance in mm outside the nearest bubble, and to the wall between the nearest two.

        Bubbles of random radii lie on a jittered, warped lattice with a pitch of `size_mm`.
        """
        random = self.random
        axes = torch.meshgrid(*(torch.arange(size, device=random.device) for size in self.shape), indexing="ij")
        warp = random.uniform(0.04, 0.11)
        positions = torch.stack(
            [
                axis * CELL_MM / size_mm + warp * (self._draw_field(0.7 * size_mm) + 3 * self._draw_field(3 * size_mm))
                for axis in axes
            ]
        )
        positions = positions + random.uniform()
        side = SEED_TABLE_SIDE
        seeds = torch.rand((4, random.batch_size, side, side, side), generator=random.generator, device=random.device)
        seeds[3] = 0.3 + random.uniform(0.2, 0.65) * seeds[3] ** 3  # Radii: a few large bubbles among small ones.
        lattice = positions.floor().long() % side
        seed_indices = ((lattice[0] * side + lattice[1]) * side + lattice[2]).flatten(1).expand(4, -1, -1)
        fractions = (positions - positions.floor()).flatten(2)
        nearest = torch.full_like(fractions[0], 2)
        second_nearest = nearest.clone()
        for offset in itertools.product((-1, 0, 1), repeat=3):
            neighbours = seeds.roll([-step for step in offset], (2, 3, 4))
            for axis, step in enumerate(offset):
                neighbours[axis] += step
            neighbours = neighbours.flatten(2).gather(2, seed_indices)
            distance = (neighbours[:3] - fractions).square_().sum(0).sqrt_() - neighbours[3]
            second_nearest = torch.minimum(second_nearest, torch.maximum(nearest, distance))
            nearest = torch.minimum(nearest, distance)
        wall_distance = (second_nearest - nearest) / 2
        return nearest.unflatten(1, self.shape) * size_mm, wall_distance.unflatten(1, self.shape) * size_mm

    def _generate_septa(self, size_mm: Tensor, width_mm: Tensor, visible_fraction: Tensor) -> Tensor:
        """Return the coverage by the walls of lobules of `size_mm`, of which about `visible_fraction` is drawn."""
        visibility = (2 * visible_fraction - 0.5 + 0.9 * self._draw_field(0.5 * size_mm)).clamp(0, 1)
        _, wall_distance_mm = self._generate_foam(size_mm)
        return _compute_sheet_coverage(wall_distance_mm, width_mm * (0.3 * self._draw_field(4)).exp()) * visibility

    def _generate_tube_distance(self, separation_mm: Tensor) -> Tensor:
        """Return the distance in mm to winding lines that lie about `separation_mm` apart."""
        return torch.hypot(self._draw_field(separation_mm), self._draw_field(separation_mm)) * separation_mm / 1.2

    def _add_bronchi(self, tissue: Tensor, probability: float, radius_mm: Tensor, wall_mm: Tensor | float) -> Tensor:
        """Return the texture of `tissue` with open, beaded bronchi through it, in `probability` of the blocks."""
        distance_mm = self._generate_tube_distance(self.random.uniform(14, 28))
        distance_mm = distance_mm.masked_fill(~self.random.bernoulli(probability), torch.inf)
        radius_mm = radius_mm * (0.3 * self._draw_field(4) + 0.3 * self._draw_field(15)).exp()
        lumen = _compute_coverage(distance_mm, radius_mm)
        tissue = torch.maximum(tissue, _compute_coverage(distance_mm, radius_mm + wall_mm))
        return torch.stack([lumen, tissue * (1 - lumen)], 1)


type Texture = Callable[[TextureGenerator], Tensor]
"""One of the public methods of `TextureGenerator`."""


@dataclass(frozen=True)
class TextureBank:
    """`block_count` blocks of each texture. A texture's blocks are generated when they are first used."""

    block_count: int
    generator: torch.Generator
    block_shape: tuple[int, int, int]
    _blocks: dict[Texture, Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def generate(
        cls, block_count: int, generator: torch.Generator, block_shape: tuple[int, int, int] = DEFAULT_BLOCK_SHAPE
    ) -> Self:
        """Return a bank on the device of `generator`. `block_shape` is in cells of CELL_MM."""
        return cls(block_count, generator, block_shape)

    def get_blocks(self, texture: Texture) -> Tensor:
        """Return [block, 2, slice, row, column]."""
        if texture not in self._blocks:
            batches = []
            for start in range(0, self.block_count, GENERATION_BATCH_SIZE):
                random = RandomSource(self.generator, min(GENERATION_BATCH_SIZE, self.block_count - start))
                batches.append(texture(TextureGenerator(random, self.block_shape)))
            self._blocks[texture] = torch.cat(batches)
        return self._blocks[texture]


def _compute_coverage(distance_mm: Tensor, radius_mm: Tensor | float) -> Tensor:
    """Return the fraction of each cell that lies within `radius_mm`."""
    return ((radius_mm - distance_mm) / CELL_MM + 0.5).clamp(0, 1)


def _compute_sheet_coverage(distance_mm: Tensor, width_mm: Tensor) -> Tensor:
    """Return the fraction of each cell that a sheet of `width_mm` fills, also where it is thinner than a cell."""
    return _compute_coverage(distance_mm, width_mm / 2) - _compute_coverage(distance_mm, -width_mm / 2)
