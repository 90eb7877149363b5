"""Fitting the nodule model's thresholds and calibrations."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LinearRegression, LogisticRegression

from lungcad_core.nodule.patch_model import PatchModel
from lungcad_core.nodule.patch_segmenter import Patch, PatchSegmenter
from lungcad_core.nodule.rating.calibration import HIGH_FROM, fit_calibration
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.training.nodules.datasets import NoduleCrop, VolumeDataset
from lungcad_core.training.nodules.volume_trials import SearchTrial, run_search_trial, search_block

UNCALIBRATED: dict[str, Any] = {
    "confidence": [1, 0],
    "calibration": [1, 0],
    "cut_offs": [0, HIGH_FROM],
    "spiculation": [1, 0],
    "min_click_logit": -1.0,
    "mask_logit": 0.0,
}
MASK_LOGITS = np.linspace(-1, 1, 5)
ACCEPTED_FRACTION = 0.985
"""Of the nodules with three or more readers, a click accepts at least this fraction."""
NODULES_PER_LITRE = 1186 / 888 / 5
"""In LUNA16's scans, taking their lungs as 5 litres. The confidence is calibrated to this prevalence."""


@dataclass(frozen=True)
class Observation:
    """The uncalibrated model's outputs for one of the readers' nodules."""

    logit: float
    suspicion_score: float
    spiculation_score: float
    is_above_3: bool
    reader_spiculation: float
    reader_count: float


def calibrate_volumes(model: PatchModel, dataset: VolumeDataset) -> dict[str, Any]:
    """Return the settings of the 3D networks."""
    segmenter = model.segmenter
    blocks = list(dataset.read_blocks("validation"))
    observations = [_observe_nodule(segmenter, crop) for crop in chain(blocks, dataset.read_cubes("validation"))]
    searches = [search_block(block, model) for block in blocks]
    for whole in dataset.read_scans("validation", fully_marked=True):
        searches.append(run_search_trial(whole.case, whole.scan, whole.lungs, whole.marks, [], model))
    scores = np.array([observation.suspicion_score for observation in observations])
    settings = fit_calibration(scores, np.array([observation.is_above_3 for observation in observations]))
    agreed_logits = [observation.logit for observation in observations if observation.reader_count >= 3]
    # Refusing a nodule is the worse error, and in 3D few vessels reach the default threshold.
    min_click_logit = min(np.quantile(agreed_logits, 1 - ACCEPTED_FRACTION), UNCALIBRATED["min_click_logit"])
    settings |= {
        "confidence": _fit_confidence(searches),
        "spiculation": _fit_spiculation(observations),
        "min_click_logit": float(min_click_logit),
        # Cubes are interpolated, which enlarges masks, and the validation blocks alone leave 3% of sampling error.
        "mask_logit": _fit_mask_logit(segmenter, chain(blocks, dataset.read_blocks("training"))),
    }
    return {"volume": settings}


def _segment_nodule(segmenter: PatchSegmenter, crop: NoduleCrop) -> Patch:
    return segmenter.refine_patch(crop.scan, segmenter.measure_outline(crop.scan, Outline.around(crop.consensus)))


def _observe_nodule(segmenter: PatchSegmenter, crop: NoduleCrop) -> Observation:
    patch = _segment_nodule(segmenter, crop)
    suspicion, _, _, spiculation = segmenter.rate_outline(crop.scan, patch.resample_outline(0, 0)).mean(0).tolist()
    return Observation(
        logit=patch.estimate.logit,
        suspicion_score=float(expit(suspicion)),
        spiculation_score=spiculation,
        is_above_3=float(crop.row["malignancy_mean"]) > 3,
        reader_spiculation=float(crop.row["spiculation_mean"]),
        reader_count=int(crop.row["n_readers"]),
    )


def _fit_spiculation(observations: list[Observation]) -> list[float]:
    """Return the slope and offset to the readers' rating. Spiculation is rare, so the heads underestimate it."""
    scores = [[observation.spiculation_score] for observation in observations]
    ratings = [observation.reader_spiculation for observation in observations]
    fit = LinearRegression().fit(scores, ratings, [min(observation.reader_count, 4) for observation in observations])
    return [float(fit.coef_[0]), float(fit.intercept_)]


def _fit_mask_logit(segmenter: PatchSegmenter, blocks: Iterable[NoduleCrop]) -> float:
    """Return the threshold at which the masks' median size is that of the readers' consensus."""
    ratios = []
    for block in blocks:
        patch = _segment_nodule(segmenter, block)
        voxel_counts = [patch.resample_outline(threshold, 0).mask.sum() for threshold in MASK_LOGITS]
        ratios.append(np.divide(voxel_counts, block.consensus.sum()))
    return float(np.interp(-1, -np.median(ratios, axis=0), MASK_LOGITS))


def _fit_confidence(searches: list[SearchTrial]) -> list[float]:
    """Return the slope and offset from the network's logit to that of a detection on a scan like LUNA16's."""
    hits = np.concatenate([search.hit_confidences for search in searches])
    false_positives = np.concatenate([search.false_confidences for search in searches])
    hit_weight = NODULES_PER_LITRE * sum(search.lung_litres for search in searches) / len(hits)
    hits = hits[hits > 0]
    if not (len(hits) and len(false_positives)):
        return [1, 0]
    logits = logit(np.r_[hits, false_positives].clip(1e-7, 1 - 1e-7))
    is_hit = np.arange(len(logits)) < len(hits)
    # Stretching the logits weakens the default penalty, whose keyword differs between versions of scikit-learn.
    fit = LogisticRegression().fit(10 * logits[:, None], is_hit, np.where(is_hit, hit_weight, 1))
    return [10 * float(fit.coef_[0, 0]), float(fit.intercept_[0])]
