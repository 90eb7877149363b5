"""Online hard-negative mining: a pool of the networks' own false candidates and of random clicks on anatomy."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.nodule.candidates import FIELD, STEP_MM, STRIDE, CandidateNetwork
from lungcad_core.nodule.patch_network import (
    CLICK_STEP_MM,
    MAX_DIAMETER_MM,
    MIN_DIAMETER_MM,
    PATCH_SHAPE,
    Location,
    PatchNetwork,
    compute_step_mm,
)
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.training.nodules.atlas import OVERVIEW_FROM_STEP_MM, Atlas, Grid
from lungcad_core.training.nodules.batches import concatenate_batches

POOL_SIZE = 65536
TILE_SIZE = 72
PEAKS_PER_TILE = 6
MIN_PRIORITY = 0.004
UNMARKED_NODULE_LOGIT = 3.0
UNMARKED_NODULE_BELOW_MM = 15
"""Readers miss some small nodules. One in a real scan that scores above UNMARKED_NODULE_LOGIT is not a negative."""
SIMULATED_NODULE_LOGIT = 1.5
"""Nor is a patch of simulated disease above this logit: some are indistinguishable from nodules."""
MAX_NEGATIVE_DIAMETERS_MM = {"block": 30, "cube": 14, "scan": MAX_DIAMETER_MM, "overview": MAX_DIAMETER_MM}
"""A larger patch would show mostly the mirror images of a crop."""
SOURCE_FRACTIONS = {"block": 0.36, "cube": 0.06, "scan": 0.34, "overview": 0.08}
SIMULATED_FRACTION = 0.2
"""How often scans with simulated disease are searched, relative to real ones."""


@dataclass(frozen=True)
class Seeds:
    """Positions in the sources `index` that may be mistaken for a lesion of `diameter_mm`."""

    index: Tensor
    position_mm: Tensor
    diameter_mm: Tensor


def compute_priority(logit: Tensor) -> Tensor:
    """Return a sampling weight. It saturates, so that a few mislabelled negatives cannot fill the batches."""
    return logit.clamp(max=0).sigmoid() ** 0.7 + MIN_PRIORITY


class NegativePool:
    """A ring buffer of seeds, with their sampling weights."""

    def __init__(self, atlas: Atlas, generator: torch.Generator) -> None:
        self.atlas = atlas
        self.generator = generator
        self.index = torch.zeros(POOL_SIZE, dtype=torch.long, device=atlas.device)
        self.position_mm = torch.zeros((POOL_SIZE, 3), device=atlas.device)
        self.diameter_mm = torch.ones(POOL_SIZE, device=atlas.device)
        self.priority = torch.zeros(POOL_SIZE, device=atlas.device)
        self.written_count = 0
        self.is_overview = atlas.select_kind("overview")
        self.is_scan = atlas.select_kind("scan")
        self.max_diameter_mm = torch.zeros_like(atlas.diameter_mm)
        self.source_weights = torch.zeros_like(atlas.diameter_mm)
        for kind, fraction in SOURCE_FRACTIONS.items():
            is_kind = atlas.select_kind(kind)
            self.max_diameter_mm += is_kind * MAX_NEGATIVE_DIAMETERS_MM[kind]
            for selected, factor in ((~atlas.is_simulated, 1), (atlas.is_simulated, SIMULATED_FRACTION)):
                self.source_weights += (
                    factor * fraction * (is_kind & selected) / (is_kind & selected).sum().clamp(min=1)
                )

    def mine_negatives(
        self, network: PatchNetwork, click_count: int, candidates: CandidateNetwork, tile_count: int
    ) -> None:
        """Add the results of `click_count` random clicks and the highest peaks of `tile_count` random tiles."""
        seeds = self._follow_clicks(network, RandomSource(self.generator, click_count))
        seeds = concatenate_batches(seeds, self._search_tiles(candidates, RandomSource(self.generator, tile_count)))
        logit = self._locate_lesion(network, seeds.index, seeds.position_mm, compute_step_mm(seeds.diameter_mm)).logit
        slots = (torch.arange(len(logit), device=logit.device) + self.written_count) % POOL_SIZE
        self.written_count += len(logit)
        self.index[slots] = seeds.index
        self.position_mm[slots] = seeds.position_mm
        self.diameter_mm[slots] = seeds.diameter_mm
        is_negative = self._is_clear(seeds) & ~self.is_possible_nodule(slots, logit)
        self.priority[slots] = is_negative * compute_priority(logit)

    def is_possible_nodule(self, slots: Tensor, logit: Tensor) -> Tensor:
        is_small = self.diameter_mm[slots] < UNMARKED_NODULE_BELOW_MM
        is_unmarked = (logit > UNMARKED_NODULE_LOGIT) & is_small
        return is_unmarked | (self.atlas.is_simulated[self.index[slots]] & (logit > SIMULATED_NODULE_LOGIT))

    def _follow_clicks(self, network: PatchNetwork, random: RandomSource) -> Seeds:
        """Return where the first pass of a click leads, from random points and from points in vessels."""
        index, position_mm = self._draw_points(random, margin_mm=0)
        if len(self.atlas.vessel_points):
            vessels = self.atlas.vessel_points[random.draw_indices(len(self.atlas.vessel_points))]
            is_vessel = random.bernoulli(0.3).flatten()
            index = torch.where(is_vessel, vessels[:, 0].long(), index)
            position_mm = torch.where(is_vessel[:, None], vessels[:, 1:], position_mm)
        is_overview = self.is_overview[index]
        min_overview_mm = OVERVIEW_FROM_STEP_MM * 16
        coarse_step_mm = compute_step_mm(random.log_uniform(min_overview_mm, 150).flatten())
        step_mm = torch.where(is_overview, coarse_step_mm, CLICK_STEP_MM)
        location = self._locate_lesion(network, index, position_mm, step_mm)
        diameter_mm = location.diameter_mm.clamp(MIN_DIAMETER_MM, MAX_DIAMETER_MM).maximum(
            is_overview * min_overview_mm
        )
        return Seeds(index, position_mm + location.offset_mm, diameter_mm)

    def _search_tiles(self, network: CandidateNetwork, random: RandomSource) -> Seeds:
        index, centre_mm = self._draw_points(random, margin_mm=(TILE_SIZE - FIELD) / 2 * STEP_MM)
        if len(self.atlas.lung_points):  # Most of a scan's box is not lung.
            points = self.atlas.lung_points[random.draw_indices(len(self.atlas.lung_points))]
            is_scan = self.is_scan[index]
            index = torch.where(is_scan, points[:, 0].long(), index)
            centre_mm = torch.where(is_scan[:, None], points[:, 1:], centre_mm)
        is_coarser = random.bernoulli(0.25).flatten()
        level = torch.where(self.is_overview[index], 2 + is_coarser, (self.is_scan[index] & is_coarser).long())
        step_mm = STEP_MM * 2.0**level
        output = network(self._sample_hu(index, centre_mm, step_mm, (TILE_SIZE,) * 3))
        logits = output[:, 0]
        side = logits.shape[-1]
        stride_mm = STRIDE * step_mm
        cells_mm = self._compute_points((side,) * 3, centre_mm, stride_mm)
        positions_mm = cells_mm + output[:, 1:4].clamp(-1, 1) * stride_mm.view(-1, 1, 1, 1, 1)
        positions_mm = positions_mm.flatten(2).mT
        is_peak = logits == functional.max_pool3d(logits[:, None], 3, 1, 1)[:, 0]
        scores = logits.flatten(1) - 50 * ~(is_peak.flatten(1) & self._is_inside(index[:, None], positions_mm))
        best = scores.topk(PEAKS_PER_TILE).indices
        diameter_mm = stride_mm[:, None] * output[:, 4].flatten(1).gather(1, best).clamp(-1, 2).exp()
        position_mm = positions_mm.gather(1, best[:, :, None].expand(-1, -1, 3))
        peak_index = index[:, None].expand_as(best).flatten()
        return Seeds(peak_index, position_mm.flatten(0, 1), diameter_mm.flatten())

    def _draw_points(self, random: RandomSource, margin_mm: float) -> tuple[Tensor, Tensor]:
        index = random.draw_weighted(self.source_weights)
        extent_mm = self.atlas.extent_mm[index]
        uniform = torch.rand(extent_mm.shape, generator=self.generator, device=extent_mm.device) - 0.5
        offset_mm = uniform * (extent_mm - 2 * margin_mm).clamp(min=0).maximum(0.1 * extent_mm)
        return index, self.atlas.origin_mm[index] + extent_mm / 2 + offset_mm

    def _compute_points(self, shape: tuple[int, ...], centre_mm: Tensor, step_mm: Tensor) -> Tensor:
        identity = torch.eye(3, device=centre_mm.device).expand(len(centre_mm), 3, 3)
        return Grid.from_centres(shape, centre_mm, step_mm).transform_cells(identity, torch.zeros_like(centre_mm))

    def _sample_hu(self, index: Tensor, centre_mm: Tensor, step_mm: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.atlas.sample_points(
            index, self._compute_points(shape, centre_mm, step_mm), step_mm, with_labels=False
        ).hu

    def _locate_lesion(self, network: PatchNetwork, index: Tensor, centre_mm: Tensor, step_mm: Tensor) -> Location:
        hu = self._sample_hu(index, centre_mm, step_mm, PATCH_SHAPE)
        return network.locate_lesion(network.encode_patches(hu, step_mm, hu.new_ones(hu.shape[:2])))

    def _is_inside(self, index: Tensor, position_mm: Tensor) -> Tensor:
        relative_mm = position_mm - self.atlas.origin_mm[index]
        return ((relative_mm >= 0) & (relative_mm <= self.atlas.extent_mm[index])).all(-1)

    def _is_clear(self, seeds: Seeds) -> Tensor:
        """Return whether each seed is within its source and well away from every marked finding."""
        marks = self.atlas.marks[seeds.index]
        distance_mm = (marks[:, :, :3] - seeds.position_mm[:, None]).norm(dim=2) - marks[:, :, 3].clamp(min=3)
        is_distant = distance_mm.amin(1) > 1.5 + seeds.diameter_mm / 4
        fits_source = seeds.diameter_mm <= self.max_diameter_mm[seeds.index]
        return is_distant & fits_source & self._is_inside(seeds.index, seeds.position_mm)
