"""Training batches, drawn on the device: windows of real slabs with simulated disease, acquisition and lung masks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core import patterns
from lungcad_core.ild.networks import STEP_MM, STRIDE
from lungcad_core.simulation.disease import DiseaseMix, SimulatedDisease, estimate_depth_mm, simulate_disease
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.scanner import AcquisitionDistribution, simulate_scanner
from lungcad_core.simulation.textures import TextureBank
from lungcad_core.training.patterns.dataset import ANCHOR_COUNT, HU_LEVELS, SLAB_DEPTH, Source
from lungcad_core.training.patterns.real_labels import MAX_NORMAL_HU, NOT_PARENCHYMA, OUTSIDE, UNKNOWN

WINDOW_SIDE = 128
SPACING_MM = (5.0, STEP_MM, STEP_MM)
SOURCE_PROBABILITIES = {
    Source.SCAN: 0.46,
    Source.BLOCK: 0.32,
    Source.SHALLOW_BREATH_BLOCK: 0.08,
    Source.EXPERT_PATCH: 0.14,
}
ACQUISITIONS = AcquisitionDistribution(
    max_sharpness=2.0,
    max_noise_hu=40,
    thick_slice_probability=0,
    offset_sd_hu=8,
    clipping_probability=0.25,
    motion_probability=0.2,
    streak_probability=0.15,
)


@dataclass(frozen=True)
class Batch:
    """Stacks of SLAB_DEPTH slices."""

    hu: Tensor
    """[stack, slice, row, column]."""
    outside: Tensor
    """Like `hu`: 1 outside the lung mask that the network is given."""
    is_volume: Tensor
    """[stack]: whether a slice sees its neighbours."""
    targets: Tensor
    """[stack, slice, class, row, column]: each class's weight in each cell of STRIDE pixels."""

    def split_stacks(self) -> Iterator["Batch"]:
        """Return a batch of one for each stack."""
        return map(Batch, *(tensor.split(1) for tensor in vars(self).values()))

    @staticmethod
    def concatenate(batches: list["Batch"]) -> "Batch":
        return Batch(*map(torch.cat, zip(*(vars(batch).values() for batch in batches), strict=True)))

    def mirror(self) -> "Batch":
        """Return the stacks with left and right exchanged."""
        return Batch(self.hu.flip(-1), self.outside.flip(-1), self.is_volume, self.targets.flip(-1))

    def build_neighbour_indices(self) -> Tensor:
        """Return what `StackNetwork` takes for the slices of all stacks in a row."""
        indices = torch.arange(len(self.hu) * SLAB_DEPTH, device=self.hu.device).view(-1, SLAB_DEPTH)
        below = indices - (self.is_volume[:, None] & (indices % SLAB_DEPTH > 0)).long()
        above = indices + (self.is_volume[:, None] & (indices % SLAB_DEPTH < SLAB_DEPTH - 1)).long()
        return torch.stack([below, above]).flatten(1)


class BatchSampler:
    """Holds the output of `pack_slabs` on the device of `generator`."""

    def __init__(self, packed: Mapping[str, np.ndarray], bank: TextureBank, generator: torch.Generator) -> None:
        def upload(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(generator.device)

        self.bank = bank
        self.generator = generator
        shapes = packed["shapes"]
        sizes = shapes.prod(1)
        sources = packed["sources"]
        self.hu_levels = upload(HU_LEVELS).float()
        self.hu_codes = upload(np.cumsum(packed["hu_code_differences"], dtype=np.uint8))
        self.labels = upload(packed["labels"])
        self.shapes = upload(shapes)
        self.offsets = upload(np.cumsum(sizes) - sizes)
        self.pixel_mm = upload(packed["pixel_mm"])
        self.thickness_mm = upload(packed["thickness_mm"])
        self.anchors = upload(packed["anchors"]).float()
        self.is_expert = upload(sources == Source.EXPERT_PATCH)
        # Within a source, a slab counts in proportion to the square root of its size.
        weights = np.sqrt(sizes)
        probabilities = np.array([SOURCE_PROBABILITIES[source] for source in sources])
        weights = weights * probabilities / np.bincount(sources, weights)[sources]
        self.cumulative_weights = upload(np.cumsum(weights) / weights.sum()).float()

    def draw_batch(self, stack_count: int) -> Batch:
        random = RandomSource(self.generator, stack_count)
        indices = torch.searchsorted(self.cumulative_weights, random.uniform()).clamp(max=len(self.offsets) - 1)
        is_expert = self.is_expert[indices]
        is_shallow_breath = random.bernoulli(0.25) & ~is_expert
        hu, labels = self._cut_windows(random, indices, is_shallow_breath)
        depth_mm = _compute_depth_mm(labels != OUTSIDE)

        has_emphysema = (labels == patterns.EMPHYSEMA).float().mean((1, 2, 3), keepdim=True) > 0.01
        is_painted = (random.bernoulli(0.8) & ~is_expert).float()
        mix = DiseaseMix(
            opacity=0.6 * is_painted,
            fibrosis=0.38 * is_painted,
            emphysema=0.32 * is_painted,
            haze=torch.where(is_shallow_breath, 0.85, 0.25) * ~(has_emphysema | is_expert),
        )
        # Disease may be sliced thinner than the lung behind it, as few of the real scans are thin.
        thickness_mm = self.thickness_mm[indices].minimum(random.log_uniform(0.8, 5))
        disease = simulate_disease(hu, depth_mm, SPACING_MM, self.bank, self.generator, mix, thickness_mm)
        hu = simulate_scanner(disease.hu, SPACING_MM, self.generator, ACQUISITIONS)

        has_mask = random.bernoulli(torch.where(is_expert, 0.4, 0.8))
        outside = _simulate_mask_errors(random, depth_mm) & has_mask
        # Without a mask, the chest wall would otherwise dominate the loss.
        weights = torch.where(has_mask | (depth_mm > 0), 1.0, 0.1) * ~outside
        # Whether the pleural surface itself is lung depends on the mask, so it teaches nothing.
        weights = weights * ((depth_mm > 0) | (depth_mm < -1.5))
        # An expert's patch repeats many times in its window.
        weights = weights * torch.where(is_expert, 0.45, 1.0)
        is_volume = random.bernoulli(0.6) & (self.shapes[indices, 0] > 1)
        return Batch(hu, outside.float(), is_volume.flatten(), _pool_labels(_merge_labels(labels, disease), weights))

    def _cut_windows(self, random: RandomSource, indices: Tensor, is_shallow_breath: Tensor) -> tuple[Tensor, Tensor]:
        """Return the HU and labels of a window around a random lung voxel of each slab. Slabs extend by reflection."""
        depths, row_counts, column_counts = self.shapes[indices].unbind(-1)
        anchors = self.anchors[indices, random.draw_indices(ANCHOR_COUNT).view_as(indices)]
        # Most windows keep the direction of gravity, which is what tells dependent haze from ground glass.
        angle = random.uniform(-1, 1) * torch.where(random.bernoulli(0.15), math.pi, 0.3)
        # A shallow breath crowds the vessels.
        step = STEP_MM / self.pixel_mm[indices] * (1 + is_shallow_breath * random.uniform(0, 0.35))
        offsets = torch.arange(WINDOW_SIDE, device=random.device) - (WINDOW_SIDE - 1) / 2
        posterior = offsets[:, None] * step * random.log_uniform(0.88, 1.13)
        lateral = offsets * step * random.log_uniform(0.88, 1.13) * torch.where(random.bernoulli(0.5), -1, 1)
        row_offsets = angle.cos() * posterior - angle.sin() * lateral
        column_offsets = angle.sin() * posterior + angle.cos() * lateral
        # Experts' patches are mirrored tiles. Some other windows are too, so that mirroring is no sign of emphysema.
        is_tiled = random.bernoulli(0.04)
        row_offsets = torch.where(is_tiled, _reflect(row_offsets + 15, 30) - 15, row_offsets)
        column_offsets = torch.where(is_tiled, _reflect(column_offsets + 15, 30) - 15, column_offsets)
        rows = _reflect(anchors[..., 0] + row_offsets, row_counts - 1.001)
        columns = _reflect(anchors[..., 1] + column_offsets, column_counts - 1.001)

        slices = torch.arange(SLAB_DEPTH, device=random.device)[:, None, None].minimum(depths - 1)
        slice_starts = self.offsets[indices] + slices * row_counts * column_counts
        corners = slice_starts + (rows.long() * column_counts + columns.long())

        def interpolate_row(first_voxels: Tensor) -> Tensor:
            left, right = (self.hu_levels[self.hu_codes[first_voxels + shift].int()] for shift in (0, 1))
            return left.lerp(right, columns.frac())

        hu = interpolate_row(corners).lerp(interpolate_row(corners + column_counts), rows.frac())
        return hu, self.labels[slice_starts + (rows.round().long() * column_counts + columns.round().long())]


def _reflect(positions: Tensor, limit: Tensor | float) -> Tensor:
    """Return `positions` folded into [0, `limit`]."""
    return (limit - (positions % (2 * limit) - limit).abs()).clamp(min=0)


def _compute_depth_mm(lung: Tensor) -> Tensor:
    """Return the signed distance to the pleura in each slice. Its sign is exact, and its size is at half resolution."""
    coarse_lung = functional.avg_pool2d(lung.float(), 2) > 0.5
    depth_mm = functional.interpolate(
        estimate_depth_mm(coarse_lung, (2 * STEP_MM,) * 2), scale_factor=2, mode="bilinear"
    )
    return torch.where(lung, depth_mm.clamp(min=STEP_MM / 2), depth_mm.clamp(max=-STEP_MM / 2))


def _merge_labels(real_labels: Tensor, disease: SimulatedDisease) -> Tensor:
    """Painted patterns replace real labels, but only consolidation hides a large vessel or a tumour."""
    labels = real_labels.long().masked_fill(real_labels == OUTSIDE, NOT_PARENCHYMA)
    labels = labels.masked_fill((labels == patterns.NORMAL) & (disease.parenchyma_hu > MAX_NORMAL_HU), UNKNOWN)
    is_solid = (labels == NOT_PARENCHYMA) | (labels == patterns.CONSOLIDATION)
    is_replaced = (disease.labels == patterns.CONSOLIDATION) | ((disease.labels > 0) & ~is_solid)
    return torch.where(is_replaced, disease.labels, labels)


def _simulate_mask_errors(random: RandomSource, depth_mm: Tensor) -> Tensor:
    """Return the outside of a mask that is tighter or looser than ours, and may leak into fat, hilum or aorta."""
    shape = (1, *depth_mm.shape[2:])
    edge_mm = random.uniform(-2, 1.5) + random.uniform(0, 1.2) * random.smooth_field(shape, SPACING_MM, 18)
    leak_mm = random.bernoulli(0.35) * random.uniform(4, 16) * random.smooth_field(shape, SPACING_MM, (18, 40))
    return depth_mm < edge_mm.clamp(max=2) - leak_mm.clamp(0, 25)


def _pool_labels(labels: Tensor, weights: Tensor) -> Tensor:
    """Return the mean weight of each class in each cell. UNKNOWN contributes to none."""
    classes = torch.arange(UNKNOWN, device=labels.device)[:, None, None]
    class_weights = (labels[:, :, None] == classes) * weights[:, :, None]
    return functional.avg_pool2d(class_weights.flatten(0, 1), STRIDE).unflatten(0, labels.shape[:2])
