"""Fitting the rating heads to convergence on the features of the trained network, at little cost for each step."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.nodule.patch_network import PatchNetwork
from lungcad_core.training.nodules.batches import BatchRenderer, concatenate_batches
from lungcad_core.training.nodules.losses import compute_rating_inputs, compute_rating_losses
from lungcad_core.training.nodules.scenes import Targets

REAL_COUNT = 12
PASTED_COUNT = 4
SCENES_PER_STEP = 256
CONSISTENCY_WEIGHT = 1.0


@dataclass(frozen=True)
class RatingExamples:
    inputs: Tensor
    """[2, scene, feature]."""
    targets: Targets


@torch.no_grad()
def collect_rating_examples(network: PatchNetwork, renderer: BatchRenderer, batch_count: int) -> RatingExamples:
    input_batches = []
    target_batches = []
    for _ in range(batch_count):
        views = renderer.render_lesions(REAL_COUNT, PASTED_COUNT)
        centred_count = 2 * len(views.targets.weight)
        encoding = network.encode_patches(*(tensor[:centred_count] for tensor in vars(views.patches).values()))
        input_batches.append(compute_rating_inputs(network, encoding, network.segment_lesion(encoding), views))
        target_batches.append(views.targets)
    return RatingExamples(torch.cat(input_batches, 1), reduce(concatenate_batches, target_batches))


def fit_rating_heads(network: PatchNetwork, examples: RatingExamples, schedule: Schedule) -> None:
    run_training_loop(network.rater, partial(_compute_loss, network, examples), schedule)


def _compute_loss(network: PatchNetwork, examples: RatingExamples, rng: np.random.Generator) -> Tensor:
    inputs = examples.inputs
    scenes = torch.from_numpy(rng.integers(inputs.shape[1], size=SCENES_PER_STEP)).to(inputs.device)
    targets = Targets(*(tensor[scenes] for tensor in vars(examples.targets).values()))
    losses = compute_rating_losses(network.rater(inputs[:, scenes]), targets, targets.weight * targets.has_mask)
    return losses["rating"] + CONSISTENCY_WEIGHT * losses["rating_consistency"]
