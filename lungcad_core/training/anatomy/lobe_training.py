"""Trains the lobe network."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.anatomy.lobe_network import LobeNetwork
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.progress import Progress
from lungcad_core.training.anatomy.lobe_examples import LobeExamples

BATCH_SIZE = 6
MIDDLE_LOBE_WEIGHT = 1.3
"""Mean Dice counts the small middle lobe as much as any other."""


def train_lobe_network(
    network: LobeNetwork, examples: LobeExamples, schedule: Schedule, checkpoint: Path | None, progress: Progress
) -> int:
    device = next(network.parameters()).device

    def compute_batch_loss(rng: np.random.Generator) -> Tensor:
        examples.generator.manual_seed(int(rng.integers(2**62)))
        with torch.autocast(device.type, enabled=False):
            channels, is_left, lobes = examples.draw(BATCH_SIZE)
        upper, middle, lower = functional.avg_pool3d(lobes, 2).unbind(1)
        oblique, horizontal = network(channels, is_left).unbind(1)
        middle = MIDDLE_LOBE_WEIGHT * middle
        oblique_loss = (upper + middle + lower) * functional.softplus(oblique) - lower * oblique
        horizontal_loss = (upper + middle) * functional.softplus(horizontal) - middle * horizontal
        return (oblique_loss + horizontal_loss).sum() / (upper + middle + lower).sum()

    return run_training_loop(network, compute_batch_loss, schedule, checkpoint=checkpoint, progress=progress)
