"""One training step of the patch network, with every batch drawn on the training device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lungcad_core.nodule.candidates import CandidateNetwork
from lungcad_core.nodule.patch_network import PatchNetwork, compute_step_mm
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.training.nodules.atlas import Atlas
from lungcad_core.training.nodules.batches import BatchRenderer, LesionViews, Patches
from lungcad_core.training.nodules.losses import (
    LOSS_WEIGHTS,
    PATCH_VIEW_COUNT,
    Losses,
    compute_detection_loss,
    compute_patch_losses,
)
from lungcad_core.training.nodules.negatives import NegativePool, compute_priority
from lungcad_core.training.nodules.scenes import draw_normal

MINING_INTERVAL_STEPS = 10


@dataclass(frozen=True)
class BatchSizes:
    """Scenes and negatives in each step, and clicks and tiles in each round of mining."""

    real_count: int
    pasted_count: int
    negative_count: int
    initial_round_count: int
    """Rounds of mining before the first step."""
    click_count: int
    tile_count: int

    def scale_counts(self, factor: float) -> "BatchSizes":
        return BatchSizes(*(max(round(factor * count), 1) for count in vars(self).values()))


class VolumeTrainer:
    """Computes each step's loss for the patch network. The candidate network only proposes negatives."""

    def __init__(
        self,
        network: PatchNetwork,
        candidate_network: CandidateNetwork,
        atlas: Atlas,
        generator: torch.Generator,
        sizes: BatchSizes,
    ) -> None:
        self.network = network
        self.candidate_network = candidate_network
        self.atlas = atlas
        self.generator = generator
        self.sizes = sizes
        self.renderer = BatchRenderer(atlas, generator)
        self.pool = NegativePool(atlas, generator)
        self.step_count = 0

    def compute_loss(self, rng: np.random.Generator) -> Tensor:
        """Return the loss of one step. `rng` seeds its batches."""
        self.generator.manual_seed(int(rng.integers(2**62)))
        network = self.network
        if self.step_count % MINING_INTERVAL_STEPS == 0:
            network.eval()
            with self._use_float32():
                for _ in range(1 if self.step_count else self.sizes.initial_round_count):
                    self.pool.mine_negatives(
                        network, self.sizes.click_count, self.candidate_network, self.sizes.tile_count
                    )
            network.train()
        self.step_count += 1
        with self._use_float32():
            views = self.renderer.render_lesions(self.sizes.real_count, self.sizes.pasted_count)
            slots, negatives = self._draw_negatives()
        losses = self._compute_patch_losses(network, views, slots, negatives)
        return torch.stack([LOSS_WEIGHTS[name] * loss for name, loss in losses.items()]).sum()

    def _draw_negatives(self) -> tuple[Tensor, Patches]:
        pool = self.pool
        random = RandomSource(self.generator, self.sizes.negative_count)
        slots = random.draw_weighted(pool.priority)
        step_mm = compute_step_mm(pool.diameter_mm[slots] * (0.17 * draw_normal(random)).exp())
        jitter_cells = random.uniform(0.2, 1.3).view(-1, 1)
        offset_cells = jitter_cells * draw_normal(random, 3)
        return slots, self.renderer.render_negatives(pool.index[slots], pool.position_mm[slots], step_mm, offset_cells)

    def _compute_patch_losses(
        self, network: PatchNetwork, views: LesionViews, slots: Tensor, negatives: Patches
    ) -> Losses:
        pool = self.pool
        weight = views.targets.weight
        count = PATCH_VIEW_COUNT * len(weight)
        pairs = zip(vars(views.patches).values(), vars(negatives).values(), strict=True)
        encoding = network.encode_patches(*(torch.cat([lesions, others]) for lesions, others in pairs))
        location = network.locate_lesion(encoding)
        negative_logits = location.logit[count:]
        is_negative = (pool.priority[slots] > 0) & ~pool.is_possible_nodule(slots, negative_logits.detach())
        updated_priority = (pool.priority[slots] + compute_priority(negative_logits.detach())) / 2
        pool.priority[slots] = updated_priority * (pool.priority[slots] > 0)
        logits = location.logit[:count].view(PATCH_VIEW_COUNT, -1)[:2]
        detection = compute_detection_loss(logits, views.targets.is_lesion, weight, negative_logits, is_negative)
        return compute_patch_losses(network, encoding, location, views, weight) | {"detection": detection}

    @contextmanager
    def _use_float32(self) -> Iterator[None]:
        """Geometry needs float32, and no gradient."""
        with torch.no_grad(), torch.autocast(self.atlas.device.type, enabled=False):
            yield
