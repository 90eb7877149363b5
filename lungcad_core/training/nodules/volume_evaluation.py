"""The nodule model's figures in 3D, on the test split, beside those of a baseline model on the same data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lungcad_core.learning.evaluation import compute_auc, compute_weighted_kappa, estimate_metric
from lungcad_core.learning.model_file import Metric
from lungcad_core.nodule.dataset import classify_texture
from lungcad_core.nodule.model import DetectsNodules
from lungcad_core.training.nodules.datasets import Row, VolumeDataset
from lungcad_core.training.nodules.splits import TEST_FOLD
from lungcad_core.training.nodules.volume_trials import (
    SearchTrial,
    click_vessel_sections,
    measure_volume_ratio,
    run_click_trial,
    run_search_trial,
    search_block,
)

FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)
LARGE_SUBSOLID_FROM_MM3 = 250

type Estimator = Callable[..., Metric]


@dataclass
class VolumeTrials:
    """One model's outcomes. `rows`, `clicks` and `block_searches` have one entry for each block."""

    min_confidence: float
    rows: list[Row] = field(default_factory=list)
    clicks: list[dict[str, float]] = field(default_factory=list)
    block_searches: list[SearchTrial] = field(default_factory=list)
    scan_searches: list[SearchTrial] = field(default_factory=list)
    vessel_clicks: list[list[bool]] = field(default_factory=list)
    scan_volume_ratios: list[list[float]] = field(default_factory=list)
    """This and `vessel_clicks` have one list for each of `scan_searches`."""


def run_volume_trials(dataset: VolumeDataset, model: DetectsNodules) -> VolumeTrials:
    """Use the blocks of TEST_FOLD, and the test scans whose nodules are all marked."""
    trials = VolumeTrials(model.card.settings["min_confidence"])
    for seed, block in enumerate(dataset.read_blocks("test")):
        if int(block.row["fold"]) == TEST_FOLD:
            trials.rows.append(block.row)
            trials.clicks.append(run_click_trial(block, model, seed))
            trials.block_searches.append(search_block(block, model))
    for whole in dataset.read_scans("test", fully_marked=True):
        targets = [mark for mark in whole.marks if mark["kind"] == "nodule"]
        trials.scan_searches.append(run_search_trial(whole.case, whole.scan, whole.lungs, whole.marks, targets, model))
        trials.vessel_clicks.append(click_vessel_sections(whole.scan, whole.lungs, whole.marks, model))
        trials.scan_volume_ratios.append([measure_volume_ratio(whole.scan, mark, model) for mark in targets])
    return trials


def compute_volume_figures(trials: VolumeTrials, baseline: VolumeTrials, baseline_name: str) -> list[Metric]:
    """A figure that these data cannot give is left out."""
    figures = [*_compute_search_figures(trials, estimate_metric), *_compute_click_figures(trials, estimate_metric)]
    estimate_value = partial(estimate_metric, resamples=0)
    baseline_figures = [
        *_compute_search_figures(baseline, estimate_value),
        *_compute_click_figures(baseline, estimate_value),
    ]
    compared_figures = [
        replace(figure, baseline=baseline_figure.value, baseline_name=baseline_name)
        for figure, baseline_figure in zip(figures, baseline_figures, strict=True)
        if np.isfinite([figure.value, baseline_figure.value]).all()
    ]
    return [*compared_figures, _compute_reader_agreement(trials)]


def compute_sensitivity(hit_confidences: np.ndarray, scans: list[SearchTrial], rate: float) -> float:
    """Return the sensitivity at the threshold that gives `rate` false positives a scan."""
    allowed_count = int(rate * len(scans))
    ranked = np.sort(np.concatenate([*(scan.false_confidences for scan in scans), np.zeros(allowed_count + 1)]))
    return float(np.mean(hit_confidences > ranked[-allowed_count - 1]))


def _compute_reader_agreement(trials: VolumeTrials) -> Metric:
    patients = np.array([row["patient_id"] for row in trials.rows])
    dice = np.array([click["reader_dice"] for click in trials.clicks])
    baseline = "another reader", float(np.mean([click["inter_reader_dice"] for click in trials.clicks]))
    return estimate_metric("Dice in 3D against one reader", np.mean, patients, dice, baseline=baseline)


def _compute_search_figures(trials: VolumeTrials, estimate: Estimator) -> Iterator[Metric]:
    scans = trials.scan_searches
    rng = np.random.default_rng(0)

    def collect_hits(searches: list[SearchTrial]) -> tuple[np.ndarray, np.ndarray]:
        patients = np.array([search.patient_id for search in searches for _ in search.hit_confidences])
        return patients, np.concatenate([search.hit_confidences for search in searches])

    def estimate_sensitivity(name: str, searches: list[SearchTrial], rates: tuple[float, ...]) -> Metric:
        def compute_mean(hits: np.ndarray, chosen: list[SearchTrial]) -> float:
            return float(np.mean([compute_sensitivity(hits, chosen, rate) for rate in rates]))

        def compute_resampled(hits: np.ndarray) -> float:
            return compute_mean(hits, [scans[index] for index in rng.integers(len(scans), size=len(scans))])

        patients, hits = collect_hits(searches)
        return replace(estimate(name, compute_resampled, patients, hits), value=compute_mean(hits, scans))

    blocks = trials.block_searches
    for rate in FALSE_POSITIVE_RATES:
        yield estimate_sensitivity(f"Search, sensitivity at {rate:g} false positives a scan", blocks, (rate,))
    yield estimate_sensitivity("Search, mean sensitivity at 0.5 to 8", blocks, FALSE_POSITIVE_RATES[2:])
    yield estimate_sensitivity("Search, mean sensitivity at 0.125 to 8", blocks, FALSE_POSITIVE_RATES)
    yield estimate_sensitivity("Search, mean sensitivity at 0.5 to 8, whole scans", scans, FALSE_POSITIVE_RATES[2:])
    patients, hits = collect_hits(blocks)
    yield estimate("Search, sensitivity at the default threshold", np.mean, patients, hits >= trials.min_confidence)
    cases = np.array([scan.patient_id for scan in scans])
    false_counts = np.array([np.sum(scan.false_confidences >= trials.min_confidence) for scan in scans])
    yield estimate("Search, false positives a scan at the default threshold", np.mean, cases, false_counts)
    ratio_cases = cases.repeat([len(ratios) for ratios in trials.scan_volume_ratios])
    volume_errors = np.abs(np.concatenate(trials.scan_volume_ratios) - 1)
    yield estimate("Volume, median relative error, whole scans", np.median, ratio_cases, volume_errors)
    vessel_cases = cases.repeat([len(clicks) for clicks in trials.vessel_clicks])
    if len(vessel_cases):
        accepted = np.concatenate(trials.vessel_clicks)
        yield estimate("Vessels taken for a nodule on one slice", np.mean, vessel_cases, accepted)


def _compute_click_figures(trials: VolumeTrials, estimate: Estimator) -> Iterator[Metric]:
    patients = np.array([row["patient_id"] for row in trials.rows])
    clicks = {name: np.array([click[name] for click in trials.clicks]) for name in trials.clicks[0]}

    def get_column(name: str) -> np.ndarray:
        return np.array([float(row[name]) for row in trials.rows])

    def estimate_figure(
        name: str, statistic: Callable[..., Any], *columns: np.ndarray, rows: Any = slice(None)
    ) -> Metric:
        if not len(patients[rows]):
            return Metric(name, np.nan)
        return estimate(name, statistic, patients[rows], *(column[rows] for column in columns))

    types = classify_texture(get_column("texture_mean"))
    is_large_subsolid = (types < 2) & (get_column("volume_mm3") >= LARGE_SUBSOLID_FROM_MM3)
    malignancy = get_column("malignancy_median")
    yield estimate_figure("Clicked nodules that are segmented", np.mean, clicks["found"])
    yield estimate_figure("Dice in 3D", np.mean, clicks["dice"])
    yield estimate_figure("Volume, median relative error", np.median, np.abs(clicks["volume_ratio"] - 1))
    yield estimate_figure("Volume ratio, large subsolid", np.median, clicks["volume_ratio"], rows=is_large_subsolid)
    yield estimate_figure("Three clicks differ by over 5% in volume", np.mean, clicks["click_spread"] > 0.05)
    for key, name in (("noise", "40 HU of noise"), ("sharp", "a sharp kernel"), ("thick", "5 mm slices")):
        yield estimate_figure(f"Type changed by {name}", np.mean, clicks[f"{key}_changes_type"])
        yield estimate_figure(
            f"Diameter moved over 1.5 mm by {name}", np.mean, clicks[f"{key}_diameter_shift_mm"] > 1.5
        )
    yield estimate_figure(
        "Suspicion AUC in 3D, clear", compute_auc, malignancy > 3, clicks["suspicion"], rows=malignancy != 3
    )
    yield estimate_figure(
        "Spiculation AUC in 3D", compute_auc, get_column("spiculation_mean") >= 3, clicks["spiculation"]
    )
    yield estimate_figure("Type in 3D, weighted kappa", compute_weighted_kappa, types, clicks["type"])
