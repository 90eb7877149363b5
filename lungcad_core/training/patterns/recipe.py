"""The recipe of the starter pattern model: prepare real slabs, train on simulated disease in them, and evaluate."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lungcad_core import patterns
from lungcad_core.ild.networks import StackNetwork
from lungcad_core.ild.stacks import SparseStackModel
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.learning.model_file import Arrays, ModelCard, find_model, read_model, serialize_network, with_arrays
from lungcad_core.nodule.dataset import LIDC_CREDITS
from lungcad_core.progress import Progress, ignore_progress
from lungcad_core.simulation.textures import TextureBank
from lungcad_core.training import opacity_slices
from lungcad_core.training.example_pool import ExamplePool
from lungcad_core.training.patterns import emphysema_patches
from lungcad_core.training.patterns.batches import Batch, BatchSampler
from lungcad_core.training.patterns.dataset import Source, pack_slabs, prepare_slabs
from lungcad_core.training.patterns.evaluation import evaluate_starter
from lungcad_core.training.whole_scans import SCAN_CREDIT

STEP_COUNT = 2400
LEARNING_RATE = 2.5e-3
STACKS_PER_STEP = 8
STACKS_PER_SIMULATION = 12
SIMULATION_INTERVAL = 6
POOL_SIZE = 1500
TEXTURE_BLOCK_COUNT = 32
TEXTURE_BLOCK_SHAPE = (12, 112, 112)
FULL_BATCH_EFFORT = 0.05
"""Below this effort, batches and textures shrink too, so that a trial run is quick."""
UNCHECKED = "Trained on simulation only; no expert-labelled check."
CLASS_EVIDENCE = {
    "normal": "Trained on real lung; checked on experts' patches and on scans that look clear.",
    "ground_glass": "Trained on simulation and real non-solid nodules; checked on radiologists' COVID-19 outlines.",
    "consolidation": "Trained on simulation, solid nodules and tumours; checked on radiologists' COVID-19 outlines.",
    "reticular": UNCHECKED,
    "emphysema": "Trained on simulation, real emphysema and experts' patches; checked on held-out patches.",
    "honeycombing": UNCHECKED,
}


def train_starter_model(
    data: Path,
    whole: Path | None,
    checkpoints: Path,
    *,
    name: str = "ild",
    effort: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> tuple[ModelCard, Arrays]:
    """Fine-tune the shipped network on `whole` and the experts' patches in `data`, and score on held-out data."""
    packed = pack_slabs(prepare_slabs(data, whole))
    schedule = Schedule(max(round(STEP_COUNT * effort), 1), LEARNING_RATE, seed=seed)
    scale = min(effort / FULL_BATCH_EFFORT, 1)
    network = train_network(packed, schedule, checkpoints / "ild.safetensors", choose_device(device), progress, scale)
    card = ModelCard(name, "ild", "stacks", settings={"effort": effort, "seed": seed})
    return assemble_model(data, whole, packed["sources"], network, card)


def train_network(
    packed: Mapping[str, np.ndarray],
    schedule: Schedule,
    checkpoint: Path | None,
    device: torch.device,
    progress: Progress = ignore_progress,
    scale: float = 1.0,
) -> StackNetwork:
    """Return the shipped network, fine-tuned on the output of `pack_slabs`. `scale` shrinks the batches."""

    def scale_count(count: int) -> int:
        return max(round(count * scale), 1)

    generator = torch.Generator(device).manual_seed(schedule.seed)
    bank = TextureBank.generate(scale_count(TEXTURE_BLOCK_COUNT), generator, TEXTURE_BLOCK_SHAPE)
    sampler = BatchSampler(packed, bank, generator)
    network = with_arrays(StackNetwork(), read_model(find_model("ild"))[1])
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def simulate_stacks(rng: np.random.Generator) -> Iterator[Batch]:
        generator.manual_seed(int(rng.integers(2**62)))
        with torch.autocast(device.type, enabled=False):
            return sampler.draw_batch(scale_count(STACKS_PER_SIMULATION)).split_stacks()

    pool = ExamplePool(simulate_stacks, scale_count(POOL_SIZE), SIMULATION_INTERVAL)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        batch = Batch.concatenate(pool.draw_examples(rng, scale_count(STACKS_PER_STEP)))
        batch = batch.mirror() if rng.random() < 0.5 else batch
        # Batches are too small for batch statistics, so normalisation keeps those of the initial weights.
        network.eval()
        logits = network(batch.hu.flatten(0, 1), batch.outside.flatten(0, 1), batch.build_neighbour_indices())
        targets = batch.targets.flatten(0, 1)
        return -(logits.log_softmax(1) * targets).sum() / targets.sum().clamp(min=1)

    run_training_loop(network, compute_loss, schedule, checkpoint=checkpoint, progress=progress)
    return network


def assemble_model(
    data: Path, whole: Path | None, sources: np.ndarray, network: StackNetwork, card: ModelCard
) -> tuple[ModelCard, Arrays]:
    """Return the card, with its held-out figures, and the weights. `sources` holds each training slab's `Source`."""
    arrays = serialize_network(network)
    counts = np.bincount(sources, minlength=len(Source))
    block_count = counts[Source.BLOCK] + counts[Source.SHALLOW_BREATH_BLOCK]
    card = replace(
        card,
        summary="The starter model: six patterns for an ROI or a whole lung. Fine-tune it on your own ROIs.",
        classes=patterns.PATTERNS,
        training_data=f"Disease simulated into {counts[Source.SCAN]} slabs of whole scans and {block_count} "
        f"blocks around nodules, all model-labelled, and {counts[Source.EXPERT_PATCH]} expert-labelled patches of "
        "emphysema and normal lung.",
        checked_on="Experts' labels for ground glass and consolidation (COVID-19) and for emphysema. "
        "Honeycombing and reticulation have had no expert-labelled check.",
        class_evidence=CLASS_EVIDENCE,
        credits=(SCAN_CREDIT, LIDC_CREDITS[0], emphysema_patches.CREDIT, opacity_slices.CREDIT),
    )
    model = SparseStackModel.from_arrays(card, arrays, torch.device("cpu"))
    return replace(card, figures=evaluate_starter(data, whole, model)), arrays
