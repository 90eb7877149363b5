"""Training the pattern network on a site's own ROIs."""

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.errors import LungCADError
from lungcad_core.ild.model import ClassifiesPatterns, PatternModel, compute_roi_weights, pool_roi_scores
from lungcad_core.ild.networks import ROI_WINDOW_SIDE, STEP_MM, PatternNetwork
from lungcad_core.ild.rois import CONTEXT_SIZE, RoiSet
from lungcad_core.ild.simulated_rois import create_roi_texture_bank, paint_rois, simulated_rois
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.learning.model_file import ModelCard
from lungcad_core.learning.models import ModelChoice, load_model
from lungcad_core.patterns import PATTERNS
from lungcad_core.progress import Progress, ignore_progress
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.scanner import AcquisitionDistribution, simulate_scanner

BATCH_SIZE = 16
REHEARSAL_BATCH_SIZE = 8
SUFFICIENT_ROI_COUNT = 30
"""A pattern with fewer of the site's ROIs than this is rehearsed more, in proportion."""
HALFWAY_ROI_COUNT = 15
"""With this many ROIs, the final weights are halfway between the base model's and the trained ones."""
CONFIDENT_PROBABILITY = 0.7
"""An ROI that is classified correctly with this probability adds no gradient, so that its class does not spread."""
SUMMARY = "A site's own pattern model."
SITE_ACQUISITIONS = AcquisitionDistribution(max_sharpness=0.7, max_noise_hu=12, offset_sd_hu=5)
"""Mild, since the site's own scanners are what is to be learnt."""


def tune_pattern_model(
    rois: RoiSet,
    base: ModelChoice[ClassifiesPatterns] = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
    effort: float = 1.0,
) -> PatternModel:
    """Return the starter model, or `base`, adapted to these ROIs.

    Only misclassified or uncertain ROIs change it. On the unlabelled lung around them, and on simulated ROIs, it is
    distilled from `base` cell by cell. So it forgets neither the site's rare patterns nor what is vessel or pleura.
    """
    base_model = load_model(base, "ild", device)
    torch_device = choose_device(device)
    if not isinstance(base_model, PatternModel):
        raise LungCADError(f"{base_model.card.name} is not LungCAD's own network. Fine-tune the model called ild.")
    classes = base_model.card.classes
    unknown_labels = set(rois.labels.tolist()) - set(classes)
    if unknown_labels or not len(rois):
        found_labels = unknown_labels or "none"
        raise LungCADError(f"Fine-tuning needs ROIs labelled {', '.join(classes)}; there are {found_labels}.")
    step_count = max(round(effort * min(60 + len(rois) / 2, 400)), 1)
    network = copy.deepcopy(base_model.network).to(torch_device)
    teacher = copy.deepcopy(base_model.network).to(torch_device).eval()
    rehearsal = _create_rehearsal_rois(rois, min(180, max(REHEARSAL_BATCH_SIZE * step_count // 4, 12)), seed)
    site_counts = (rehearsal.labels[:, None] == rois.labels).sum(1)
    rehearsal_weights = 0.15 + np.clip(1 - site_counts / SUFFICIENT_ROI_COUNT, 0, 1)
    sampler = _SiteSampler(rois, classes, torch_device)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        network.eval()  # A few ROIs would corrupt the batch statistics that whole lungs set.
        rows = rng.choice(len(rehearsal), REHEARSAL_BATCH_SIZE, p=rehearsal_weights / rehearsal_weights.sum())
        hu = _augment_rois(rehearsal.select_rows(rows), rng).to(torch_device)
        outside = torch.zeros_like(hu)
        with torch.no_grad():
            targets = teacher(hu, outside).softmax(1)
        return sampler.compute_loss(rng, network, teacher) + functional.cross_entropy(network(hu, outside), targets)

    run_training_loop(network, compute_loss, Schedule(step_count, 4e-4, 0.0, seed), progress=progress)
    with torch.no_grad():
        for weight, base_weight in zip(network.parameters(), teacher.parameters(), strict=True):
            weight.lerp_(base_weight, HALFWAY_ROI_COUNT / (HALFWAY_ROI_COUNT + len(rois)))
    card = replace(
        base_model.card,
        name="site",
        summary=SUMMARY,
        settings={},
        training_data=f"{base_model.card.name} {base_model.card.version}, fine-tuned on {_describe_rois(rois)}.",
        figures=(),
        version="",
    )
    return type(base_model)(card, network, torch_device)


def train_from_scratch(
    rois: RoiSet, seed: int = 0, device: str = "auto", progress: Progress = ignore_progress, effort: float = 1.0
) -> PatternModel:
    """Return the single-slice network trained from random weights, for whatever classes the ROIs have."""
    classes = tuple(np.unique(rois.labels).tolist())
    torch_device = choose_device(device)
    torch.manual_seed(seed)
    network = PatternNetwork(len(classes)).to(torch_device)
    with torch.no_grad():
        network.unet.last.bias[0] = -10  # type: ignore[index]  # No ROI is labelled as not lung.
    sampler = _SiteSampler(rois, classes, torch_device)
    schedule = Schedule(max(round(400 * effort), 1), seed=seed)
    run_training_loop(network, lambda rng: sampler.compute_loss(rng, network), schedule, progress=progress)
    card = ModelCard("site", "ild", "lungcad", SUMMARY, classes, training_data=f"Only {_describe_rois(rois)}.")
    return PatternModel(card, network, torch_device)


class _SiteSampler:
    """Draws batches of the site's ROIs, with rare classes oversampled."""

    def __init__(self, rois: RoiSet, classes: tuple[str, ...], device: torch.device) -> None:
        self.rois = rois
        self.device = device
        self.class_indices = np.array([classes.index(label) for label in rois.labels])
        weights = np.bincount(self.class_indices)[self.class_indices] ** -0.5
        self.probabilities = weights / weights.sum()

    def compute_loss(
        self, rng: np.random.Generator, network: PatternNetwork, teacher: PatternNetwork | None = None
    ) -> Tensor:
        rows = rng.choice(len(self.rois), BATCH_SIZE, p=self.probabilities)
        hu = _augment_rois(self.rois.select_rows(rows), rng).to(self.device)
        outside = torch.zeros_like(hu)
        targets = torch.from_numpy(self.class_indices[rows]).to(self.device)
        weights = compute_roi_weights(self.rois.pixel_mm[rows]).to(self.device)
        logits = network(hu, outside)
        losses = functional.nll_loss(pool_roi_scores(logits, weights), targets, reduction="none")
        if teacher is None:
            return losses.mean()
        with torch.no_grad():
            teacher_logits = teacher(hu, outside)
        # Cells where the teacher makes the same error as on the ROI are exempt from distillation.
        predictions = pool_roi_scores(teacher_logits, weights).argmax(1)[:, None, None]
        same_error = (teacher_logits.argmax(1) - 1 == predictions) & (predictions != targets[:, None, None])
        distillation = functional.cross_entropy(logits, teacher_logits.softmax(1), reduction="none")
        distillation = distillation * (~same_error & (weights == 0))
        return losses.clamp(min=-math.log(CONFIDENT_PROBABILITY)).mean() + 2 * distillation.mean()


def _create_rehearsal_rois(site_rois: RoiSet, count: int, seed: int) -> RoiSet:
    """Return simulated ROIs. Half of the abnormal ones are painted into the site's normal lung, if it has any."""
    rehearsal = simulated_rois(count, seed + 1_000_003)
    normal_rows = np.flatnonzero(site_rois.labels == "normal")
    if len(normal_rows):
        rows = np.flatnonzero(rehearsal.labels != "normal")[::2]
        backgrounds = site_rois.select_rows(np.random.default_rng(seed).choice(normal_rows, len(rows)))
        label_values = np.array([PATTERNS.index(label) + 1 for label in rehearsal.labels[rows]])
        bank = create_roi_texture_bank(len(rows), torch.Generator().manual_seed(seed))
        contexts = torch.from_numpy(np.maximum(backgrounds.context, -1024))
        painted = paint_rois(contexts, torch.from_numpy(backgrounds.pixel_mm.mean(1)), label_values, bank)
        rehearsal.context[rows] = as_hu(painted.numpy())
        rehearsal.pixel_mm[rows] = backgrounds.pixel_mm
    return rehearsal


def _describe_rois(rois: RoiSet) -> str:
    return f"{len(rois)} ROIs of {len(set(rois.patients))} patients"


def _augment_rois(rois: RoiSet, rng: np.random.Generator) -> Tensor:
    """Return the ROIs' contexts at the network's scale: rotated, mirrored, stretched, shifted and re-imaged."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    random = RandomSource(generator, len(rois))
    with torch.autocast("cpu", enabled=False):
        offsets_mm = (torch.arange(ROI_WINDOW_SIDE) - (ROI_WINDOW_SIDE - 1) / 2) * STEP_MM
        down_mm = offsets_mm[:, None] * random.log_uniform(0.88, 1.13)
        across_mm = offsets_mm * random.log_uniform(0.88, 1.13) * torch.where(random.bernoulli(0.5), -1, 1)
        angle = random.uniform(0, math.tau)
        rows_mm = angle.cos() * down_mm - angle.sin() * across_mm + random.uniform(-1.5, 1.5)
        columns_mm = angle.sin() * down_mm + angle.cos() * across_mm + random.uniform(-1.5, 1.5)
        half_extent_mm = torch.from_numpy(rois.pixel_mm[:, [1, 0]] * CONTEXT_SIZE / 2).float()
        grid = torch.stack([columns_mm, rows_mm], -1)[:, 0] / half_extent_mm[:, None, None]
        contexts = torch.from_numpy(rois.context[:, None]).float().clamp(min=-1024)
        hu = functional.grid_sample(contexts, grid, padding_mode="border", align_corners=False)[:, 0]
    return simulate_scanner(hu, STEP_MM, generator, SITE_ACQUISITIONS)
