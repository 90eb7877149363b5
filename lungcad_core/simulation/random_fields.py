"""Per-example random parameters and smooth random fields for a batch, on the device of a generator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

type Grain = float | tuple[float, float] | Tensor
"""A correlation length in mm: one value, a range to draw from log-uniformly, or one value for each example."""


@dataclass(frozen=True)
class RandomSource:
    """Draws one value for each of `batch_size` examples, shaped [batch, 1, 1, 1] to broadcast over volumes."""

    generator: torch.Generator
    batch_size: int

    @property
    def device(self) -> torch.device:
        return self.generator.device

    def uniform(self, low: float | Tensor = 0.0, high: float | Tensor = 1.0) -> Tensor:
        unit = torch.rand((self.batch_size, 1, 1, 1), generator=self.generator, device=self.device)
        return low + (high - low) * unit

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def bernoulli(self, probability: float | Tensor) -> Tensor:
        return self.uniform() < probability

    def draw_indices(self, count: int) -> Tensor:
        """Return integers in [0, `count`), with shape [batch]."""
        return torch.randint(count, (self.batch_size,), generator=self.generator, device=self.device)

    def draw_weighted(self, weights: Tensor) -> Tensor:
        """Return indices [batch] in proportion to `weights`. Unlike `torch.multinomial`, it never synchronises."""
        cumulative = weights.double().cumsum(0)
        thresholds = self.uniform().flatten() * cumulative[-1]
        return torch.searchsorted(cumulative, thresholds, right=True).clamp(max=len(weights) - 1)

    def smooth_field(self, shape: Sequence[int], spacing_mm: Sequence[float], grain_mm: Grain) -> Tensor:
        """Return Gaussian noise [batch, *shape] with unit variance and a correlation length of about `grain_mm`.

        A tensor `grain_mm` costs one synchronisation with the host; the other forms cost none.
        """
        if isinstance(grain_mm, Tensor):
            min_grain_mm = float(grain_mm.min())
        else:
            min_grain_mm, max_grain_mm = grain_mm if isinstance(grain_mm, tuple) else (grain_mm, grain_mm)
            grain_mm = self.log_uniform(min_grain_mm, max_grain_mm)
        # Each voxel of a coarser grid is independent of its neighbours, so the lattice need not be finer than that.
        lattice_shape = [
            int(size * min(step_mm / min_grain_mm, 2)) + 4 for size, step_mm in zip(shape, spacing_mm, strict=True)
        ]
        field = torch.randn((self.batch_size, *lattice_shape), generator=self.generator, device=self.device)
        for size, step_mm, lattice_size in zip(shape, spacing_mm, lattice_shape, strict=True):
            lattice_step = (step_mm / grain_mm[:, 0]).clamp(max=2)
            positions = torch.arange(size, device=self.device) * lattice_step + self.uniform(1, 2)[:, 0]
            distances = positions - torch.arange(lattice_size, device=self.device)[:, None]
            # The lower limit avoids subnormal floats, which are slow on a CPU.
            weights = (-1.4 * distances.square()).clamp(min=-30).exp()
            weights = weights / weights.norm(dim=1, keepdim=True)
            field = (field.flatten(2).mT @ weights).unflatten(1, field.shape[2:])
        return field
