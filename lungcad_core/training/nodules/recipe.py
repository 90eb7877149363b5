"""The recipe of the nodule model: prepare the sources, train the networks, calibrate, and score."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.learning.model_file import (
    Arrays,
    Metric,
    ModelCard,
    find_model,
    read_model,
    select_by_prefix,
    serialize_networks,
    with_arrays,
)
from lungcad_core.learning.models import load_model
from lungcad_core.nodule.candidates import CandidateNetwork
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.nodule.patch_model import METHOD, PatchModel
from lungcad_core.nodule.patch_network import PatchNetwork
from lungcad_core.progress import Progress, ignore_progress, scale_progress
from lungcad_core.training.nodules.atlas import Atlas
from lungcad_core.training.nodules.calibration import UNCALIBRATED, calibrate_volumes
from lungcad_core.training.nodules.datasets import VolumeDataset
from lungcad_core.training.nodules.rating_heads import collect_rating_examples, fit_rating_heads
from lungcad_core.training.nodules.slice_evaluation import SLICE_FIGURE_PREFIX
from lungcad_core.training.nodules.slice_raters import train_slice_raters
from lungcad_core.training.nodules.sources import (
    Source,
    convert_crop,
    convert_scan,
    read_sources,
    write_sources,
)
from lungcad_core.training.nodules.trainer import BatchSizes, VolumeTrainer
from lungcad_core.training.nodules.volume_evaluation import VolumeTrials, compute_volume_figures, run_volume_trials

SCHEDULE = Schedule(1650, learning_rate=3e-3)
BATCH_SIZES = BatchSizes(
    real_count=8, pasted_count=3, negative_count=20, initial_round_count=150, click_count=16, tile_count=8
)
RATING_BATCH_COUNT = 200
RATING_SCHEDULE = Schedule(800, learning_rate=1e-2, weight_decay=0.3, mixed_precision=False)
FULL_BATCH_EFFORT = 0.1
"""Below this effort the batches shrink too, so that a trial run is quick."""
DISEASED_COPY_COUNT = 2
TRAINING_PROGRESS = 0.9


def train_nodule_model(
    data_directory: Path,
    whole_directory: Path | None,
    checkpoint_directory: Path,
    *,
    name: str = "nodule",
    effort: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> tuple[ModelCard, Arrays]:
    """Fine-tune the shipped patch network or, without `whole_directory`, fit the raters for single slices.

    `effort` scales the number of steps. A repeated call resumes from `checkpoint_directory`.
    """
    card = ModelCard(name, "nodule", METHOD, settings={"effort": effort, "seed": seed})
    if whole_directory is None:
        return train_slice_raters(card, NoduleSet.load(data_directory), choose_device(device), progress)
    dataset = VolumeDataset(data_directory, whole_directory)
    progress(0, "Preparing the training data")
    archive = checkpoint_directory / "sources.npz"
    if not archive.exists():
        write_sources(archive, prepare_sources(dataset))
    torch.manual_seed(seed)
    scale = min(effort / FULL_BATCH_EFFORT, 1)
    generator = torch.Generator(choose_device(device)).manual_seed(seed)
    atlas = Atlas(read_sources(archive), generator, round(scale * DISEASED_COPY_COUNT))
    _, arrays = read_model(find_model("nodule"))
    network = with_arrays(PatchNetwork(), select_by_prefix("volume", arrays)).to(atlas.device)
    candidate_network = with_arrays(CandidateNetwork(), select_by_prefix("candidates", arrays)).to(atlas.device)
    trainer = VolumeTrainer(network, candidate_network, atlas, generator, BATCH_SIZES.scale_counts(scale))
    run_training_loop(
        network,
        trainer.compute_loss,
        _scale_schedule(SCHEDULE, effort, seed),
        checkpoint=checkpoint_directory / "networks.safetensors",
        progress=scale_progress(progress, 0, TRAINING_PROGRESS),
    )
    progress(TRAINING_PROGRESS, "Fitting the ratings, and scoring on held-out patients")
    examples = collect_rating_examples(network, trainer.renderer, _scale_count(RATING_BATCH_COUNT, effort))
    fit_rating_heads(network, examples, _scale_schedule(RATING_SCHEDULE, min(effort, 1), seed))
    result = finish_volume_model(card, arrays | serialize_networks(volume=network), dataset, atlas.device)
    archive.unlink()
    progress(1, "Done")
    return result


def prepare_sources(dataset: VolumeDataset) -> Iterator[Source]:
    for block in dataset.read_blocks("training"):
        yield convert_crop(block, "block")
    for cube in dataset.read_cubes("training"):
        yield convert_crop(cube, "cube")
    for whole in dataset.read_scans("training"):
        yield from convert_scan(whole)


def finish_volume_model(
    card: ModelCard, arrays: Arrays, dataset: VolumeDataset, device: torch.device
) -> tuple[ModelCard, Arrays]:
    """Return the model calibrated and scored. Its stage for slices keeps the shipped settings and figures."""
    shipped = load_model(None, "nodule", device.type)
    card = replace(card, settings=shipped.card.settings | card.settings | {"volume": UNCALIBRATED})
    card = _update_settings(card, calibrate_volumes(PatchModel(card, arrays, device), dataset))
    trials = run_volume_trials(dataset, PatchModel(card, arrays, device))
    figures = compute_volume_figures(trials, run_volume_trials(dataset, shipped), f"model {shipped.card.version}")
    return describe_model(card, shipped.card, trials, figures), arrays


def describe_model(card: ModelCard, shipped_card: ModelCard, trials: VolumeTrials, figures: list[Metric]) -> ModelCard:
    slice_figures = (figure for figure in shipped_card.figures if figure.name.startswith(SLICE_FIGURE_PREFIX))
    return replace(
        card,
        summary="Detects, segments and rates nodules and masses in 3D; on single or gapped slices, from a click.",
        training_data="Blocks and cubes around nodules, with radiologists' segmentations and ratings, and whole scans, "
        "partly model-labelled; with simulated masses, disease and acquisitions. For slices: 2,043 nodules of 683 "
        "patients, and 126 whole slices with simulated masses.",
        checked_on=f"Radiologists' segmentations and ratings of {len(trials.rows)} held-out nodules, and false "
        f"positives on {len(trials.scan_searches)} held-out scans. Not checked against pathology, nor at another site.",
        credits=shipped_card.credits,
        figures=(*figures, *slice_figures),
    )


def _scale_count(count: int, effort: float) -> int:
    return max(round(count * effort), 1)


def _scale_schedule(schedule: Schedule, effort: float, seed: int) -> Schedule:
    return replace(schedule, steps=_scale_count(schedule.steps, effort), seed=seed)


def _update_settings(card: ModelCard, settings: dict[str, Any]) -> ModelCard:
    return replace(card, settings=card.settings | settings)
