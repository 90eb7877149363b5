"""Fine-tunes the chest network on simulated chests."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.anatomy.chest_model import DARK_CHANNELS, DENSE_CHANNELS, LEFT_CHANNEL, SPACING_MM, ChestNetwork
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.progress import Progress
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.scanner import (
    AcquisitionDistribution,
    apply_acquisition,
    apply_slice_profile,
    sample_acquisition,
)
from lungcad_core.training.anatomy.chest_dataset import ChestDataset
from lungcad_core.training.anatomy.chest_examples import ChestSimulator
from lungcad_core.training.example_pool import ExamplePool

SHAPE = (48, 64, 80)
SLAB_SIZES = (32, 32, 48)
BATCH_SIZE = 2
POOL_SIZE = 300
SIMULATION_INTERVAL = 3
GAPPED_PROBABILITY = 0.18
VOLUME_ACQUISITIONS = AcquisitionDistribution(
    max_sharpness=3, max_noise_hu=60, thickness_range_mm=(3, 8), offset_sd_hu=7, clipping_probability=0.03
)
DICE_WEIGHTS = {2: 0.1, 5: 0.14, 6: 0.12}
"""By channel: pleural air, airless lung and pleural fluid. Cross-entropy alone neglects small findings."""
DICE_SMOOTHING_CELLS = 30


def train_chest_network(
    network: ChestNetwork, dataset: ChestDataset, schedule: Schedule, checkpoint: Path | None, progress: Progress
) -> int:
    """Fine-tune `network` in place, and return the number of steps."""
    device = next(network.parameters()).device
    generator = torch.Generator(device)
    simulator = ChestSimulator(dataset, SHAPE, generator)

    def simulate_chest(rng: np.random.Generator) -> list[tuple[Tensor, Tensor]]:
        hu, targets = simulator.draw_example(rng)
        return [(hu, targets.half())]

    pool = ExamplePool(simulate_chest, POOL_SIZE, SIMULATION_INTERVAL)

    def compute_batch_loss(rng: np.random.Generator) -> Tensor:
        generator.manual_seed(int(rng.integers(2**62)))
        with torch.autocast(device.type, enabled=False):
            slabs = _cut_slabs(pool.draw_examples(rng, BATCH_SIZE), rng)
            hu, targets = _acquire_volumes(*slabs, RandomSource(generator, BATCH_SIZE))
        # Batches are too small for batch statistics, so normalisation keeps those of the initial weights.
        return compute_chest_loss(network.eval()(hu), targets)

    return run_training_loop(network, compute_batch_loss, schedule, checkpoint=checkpoint, progress=progress)


def compute_chest_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Weighted cross-entropy of both densities' classes and of the side, plus a Dice loss for each finding."""
    log_probabilities = torch.cat(
        [logits[:, DARK_CHANNELS].log_softmax(1), logits[:, DENSE_CHANNELS].log_softmax(1)], 1
    )
    class_targets = targets[:, :LEFT_CHANNEL]
    left, right = targets[:, LEFT_CHANNEL:].unbind(1)
    left_logit = logits[:, LEFT_CHANNEL]
    side_loss = ((left + right) * functional.softplus(left_logit) - left * left_logit).mean()
    loss = 10 * (-(class_targets * log_probabilities).sum(1).mean() + 0.2 * side_loss)

    axes = (1, 2, 3)
    for channel, weight in DICE_WEIGHTS.items():
        density_channels = DARK_CHANNELS if channel < DARK_CHANNELS.stop else DENSE_CHANNELS
        predicted = log_probabilities[:, channel].exp() * class_targets[:, density_channels].sum(1)
        expected = class_targets[:, channel]
        error = (predicted - expected).square().sum(axes)
        loss = (
            loss + weight * (error / ((predicted.square() + expected.square()).sum(axes) + DICE_SMOOTHING_CELLS)).mean()
        )
    return loss


def _cut_slabs(chests: list[tuple[Tensor, Tensor]], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the batched HU and targets of a random slab of each chest."""
    slice_count = rng.choice(SLAB_SIZES)
    slabs = []
    for hu, targets in chests:
        start = rng.integers(len(hu) - slice_count + 1)
        slabs.append((hu[start : start + slice_count], targets[:, start : start + slice_count]))
    return torch.stack([hu for hu, _ in slabs]), torch.stack([targets for _, targets in slabs]).float()


def _acquire_volumes(hu: Tensor, targets: Tensor, random: RandomSource) -> tuple[Tensor, Tensor]:
    hu, targets = _limit_field_of_view(hu, targets, random)
    acquisition = sample_acquisition(len(hu), random.generator, VOLUME_ACQUISITIONS)
    is_gapped = random.bernoulli(GAPPED_PROBABILITY).flatten()
    acquisition = replace(
        acquisition,
        thickness_mm=acquisition.thickness_mm * ~is_gapped,
        slice_step_mm=torch.where(is_gapped, random.uniform(7, 21).flatten(), acquisition.slice_step_mm),
    )
    hu = apply_acquisition(hu, SPACING_MM, acquisition, random.generator)
    # With the classes along the rows, one call resamples them all.
    stacked = apply_slice_profile(targets.transpose(1, 2).flatten(2, 3), SPACING_MM, acquisition)
    targets = stacked.unflatten(2, (targets.shape[1], -1)).transpose(1, 2)
    return _crop_slices(hu, targets, random)


def _limit_field_of_view(hu: Tensor, targets: Tensor, random: RandomSource) -> tuple[Tensor, Tensor]:
    """Pad some examples outside a tight reconstruction circle."""
    rows_mm, columns_mm = ((torch.arange(size, device=hu.device) - size / 2) * SPACING_MM for size in hu.shape[2:])
    radius_mm = torch.hypot(rows_mm[:, None] + random.uniform(-25, 25), columns_mm + random.uniform(-25, 25))
    is_outside = (radius_mm > random.uniform(100, 190)) & random.bernoulli(0.18)
    return _fill_with_background(hu, targets, is_outside, -1024.0 * random.bernoulli(0.7))


def _fill_with_background(hu: Tensor, targets: Tensor, mask: Tensor, fill_hu: Tensor) -> tuple[Tensor, Tensor]:
    channels = torch.arange(targets.shape[1], device=hu.device).view(-1, 1, 1, 1)
    background = 0.5 * ((channels == DARK_CHANNELS.start) | (channels == DENSE_CHANNELS.start))
    return torch.where(mask, fill_hu, hu), torch.where(mask[:, None], background, targets)


def _crop_slices(hu: Tensor, targets: Tensor, random: RandomSource) -> tuple[Tensor, Tensor]:
    """Keep a random span of some examples' slices and repeat its ends, as the model's grid does for a short scan."""
    size = hu.shape[1]
    length = torch.where(random.bernoulli(0.15), random.uniform(10, size), size).long()
    start = (random.uniform() * (size - length)).long()
    indices = torch.arange(size, device=hu.device).view(1, -1, 1, 1)
    clamped = indices.maximum(start).minimum(start + length - 1)
    return hu.gather(1, clamped.expand(hu.shape)), targets * (clamped == indices)[:, None]
