"""Scores a chest model on data that it was not trained on, beside a threshold mask."""

from pathlib import Path

import numpy as np

from lungcad_core.anatomy.lungs import LungSegmenter, predict_chest, segment_lungs
from lungcad_core.imaging.reading import load_scan
from lungcad_core.learning.evaluation import compute_dice, compute_pooled_ratio, estimate_metric
from lungcad_core.learning.model_file import Metric
from lungcad_core.training.anatomy import demo_reference
from lungcad_core.training.anatomy.chest_dataset import HELD_OUT_CLEAR_CASES, load_tumour_contour
from lungcad_core.training.opacity_slices import load_opacity_slices
from lungcad_core.training.threshold import AIR_THRESHOLD_HU, segment_lungs_by_threshold

CONTOURED_CASES = ("QIN-LSC-0028", "QIN-LSC-0049", "LUNG1-002", "POPI-exhale")
"""Two are held out, and the licences of the other two allow no training."""


def evaluate_chest_model(model: LungSegmenter, data: Path, whole: Path | None) -> tuple[Metric, ...]:
    figures = [_score_demo_scan(model), *_score_opacity_slices(model, data)]
    if whole and all((whole / case).exists() for case in CONTOURED_CASES + HELD_OUT_CLEAR_CASES):
        figures += [_score_tumours(model, data, whole), _score_clear_scans(model, whole)]
    return tuple(figures)


def _score_demo_scan(model: LungSegmenter) -> Metric:
    scan, lobes = demo_reference.load_demo_lobes()
    dice = compute_dice(segment_lungs(scan, model) > 0, lobes > 0)
    baseline = compute_dice(segment_lungs_by_threshold(scan.axial), scan.to_axial(lobes) > 0)
    return Metric("Lung Dice, demo scan", dice, None, baseline, "threshold", 1)


def _score_opacity_slices(model: LungSegmenter, data: Path) -> list[Metric]:
    examples = [example for example in load_opacity_slices(data) if not example.development]
    if not examples:
        return []
    consolidation_counts = []
    dice_counts = []
    for example in examples:
        masks = segment_lungs(example.scan, model) > 0, segment_lungs_by_threshold(example.scan)
        consolidation = example.consolidation
        consolidation_counts.append([((mask & consolidation).sum(), consolidation.sum()) for mask in masks])
        dice_counts.append([(2 * (mask & example.lung).sum(), mask.sum() + example.lung.sum()) for mask in masks])
    patients = np.array([example.patient for example in examples])
    return [
        _estimate_ratio("Consolidation inside the lung mask", patients, consolidation_counts),
        _estimate_ratio("Lung Dice, COVID-19 slices", patients, dice_counts),
    ]


def _score_tumours(model: LungSegmenter, data: Path, whole: Path) -> Metric:
    fractions = []
    for case in CONTOURED_CASES:
        axial = load_scan(whole / case).axial
        solid_tumour = load_tumour_contour(data, case, axial) & (axial.hu >= AIR_THRESHOLD_HU)
        masks = predict_chest(axial, model).airless_lung, segment_lungs_by_threshold(axial)
        fractions.append([(mask[solid_tumour].mean(), 1.0) for mask in masks])
    return _estimate_ratio("Solid tumour labelled airless lung", np.array(CONTOURED_CASES), fractions)


def _score_clear_scans(model: LungSegmenter, whole: Path) -> Metric:
    volumes_ml = []
    for case in HELD_OUT_CLEAR_CASES:
        axial = load_scan(whole / case).axial
        voxel_ml = np.prod(axial.pixel_mm) * np.median(axial.steps_mm) / 1000
        baseline = segment_lungs_by_threshold(axial) & (axial.hu >= AIR_THRESHOLD_HU)
        masks = predict_chest(axial, model).compartments, baseline
        volumes_ml.append([(voxel_ml * np.count_nonzero(mask), 1.0) for mask in masks])
    return _estimate_ratio("False findings on a clear scan, ml", np.array(HELD_OUT_CLEAR_CASES), volumes_ml)


def _estimate_ratio(name: str, patients: np.ndarray, terms: list[list[tuple[float, float]]]) -> Metric:
    """`terms` are [sample, (model, baseline), (numerator, denominator)]."""
    model_terms, baseline_terms = np.transpose(terms, (1, 2, 0))
    baseline = "threshold", compute_pooled_ratio(*baseline_terms)
    return estimate_metric(name, compute_pooled_ratio, patients, *model_terms, baseline=baseline)
