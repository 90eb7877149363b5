"""Scoring a pattern model on real data that it was not trained on, beside plain HU thresholds."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from lungcad_core import patterns
from lungcad_core.ild.mapping import map_patterns
from lungcad_core.ild.model import ClassifiesPatterns
from lungcad_core.ild.slabs import label_slabs
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.evaluation import compute_pooled_ratio, estimate_metric
from lungcad_core.learning.model_file import Metric
from lungcad_core.samples import DEMO_NODULE_LPS, demo_scan_path
from lungcad_core.training.opacity_slices import load_opacity_slices
from lungcad_core.training.patterns.dataset import Slab, Source, extract_block_slabs
from lungcad_core.training.patterns.emphysema_patches import HELD_OUT_BLOCKS, load_emphysema_patches
from lungcad_core.training.patterns.real_labels import OUTSIDE

BASELINE_NAME = "HU thresholds"
BLOCK_SLAB_STEP_MM = 5
"""Nominal: the slices of a slab are 4 to 6 mm apart."""
OPACITY_CLASSES = {
    "any opacity": [patterns.GROUND_GLASS, patterns.CONSOLIDATION],
    "ground glass": [patterns.GROUND_GLASS],
    "consolidation": [patterns.CONSOLIDATION],
}


def label_by_threshold(scan: Scan, lung: np.ndarray) -> np.ndarray:
    """After 1 mm of smoothing: emphysema below -950 HU, ground glass from -700, consolidation from -300."""
    smooth_hu = ndimage.gaussian_filter(scan.hu.astype(np.float32), (0, *(1 / mm for mm in scan.pixel_mm)))
    bands = np.array([patterns.EMPHYSEMA, patterns.NORMAL, patterns.GROUND_GLASS, patterns.CONSOLIDATION], np.uint8)
    return bands[np.digitize(smooth_hu, [-950, -700, -300])] * lung


def evaluate_starter(
    data_directory: Path, whole_directory: Path | None, model: ClassifiesPatterns
) -> tuple[Metric, ...]:
    """Return every metric that the two directories can give."""
    slabs = list(extract_block_slabs(data_directory, whole_directory, held_out=True)) if whole_directory else []
    return (
        *evaluate_opacities(data_directory, model),
        evaluate_emphysema(data_directory, model),
        *evaluate_blocks(slabs, model),
        *_evaluate_scans(data_directory, model),
    )


def evaluate_opacities(data_directory: Path, model: ClassifiesPatterns, development: bool = False) -> list[Metric]:
    """Return pooled Dice against radiologists' outlines, within their lung masks, on one half of the patients."""
    slices = [entry for entry in load_opacity_slices(data_directory) if entry.development == development]
    if not slices:
        return []
    references = [
        (patterns.GROUND_GLASS * entry.ground_glass + patterns.CONSOLIDATION * entry.consolidation) * entry.lung
        for entry in slices
    ]
    model_labels = [map_patterns(entry.scan, entry.lung, model=model).labels for entry in slices]
    baseline_labels = [label_by_threshold(entry.scan, entry.lung) for entry in slices]
    patients = np.array([entry.patient for entry in slices])
    metrics = []
    for name, label_values in OPACITY_CLASSES.items():
        baseline = compute_pooled_ratio(*_count_dice_terms(baseline_labels, references, label_values))
        terms = _count_dice_terms(model_labels, references, label_values)
        metrics.append(
            estimate_metric(f"Dice, {name}", compute_pooled_ratio, patients, *terms, baseline=(BASELINE_NAME, baseline))
        )
    return metrics


def evaluate_emphysema(data_directory: Path, model: ClassifiesPatterns) -> Metric:
    """Two held-out blocks are too few to resample, so the interval treats patches as independent."""
    patches = load_emphysema_patches(data_directory / "patterns/emphysema.npz")
    is_held_out = np.isin(patches.patients, HELD_OUT_BLOCKS)
    has_emphysema = patches.labels != "NT"
    low_attenuation_fractions = (patches.hu < -950).mean((1, 2))

    def score_threshold(threshold: float, rows: np.ndarray) -> float:
        is_correct = (low_attenuation_fractions > threshold) == has_emphysema
        return _compute_balanced_accuracy(has_emphysema[rows], is_correct[rows])

    best_threshold = max(np.unique(low_attenuation_fractions), key=lambda value: score_threshold(value, ~is_held_out))
    probabilities = model.roi_probabilities(patches.context[is_held_out], patches.pixel_mm[is_held_out])
    predictions = np.array(model.card.classes)[probabilities.argmax(1)]
    is_correct = predictions == np.where(has_emphysema[is_held_out], "emphysema", "normal")
    return estimate_metric(
        "Normal against emphysema, balanced accuracy",
        _compute_balanced_accuracy,
        np.arange(len(is_correct)),
        has_emphysema[is_held_out],
        is_correct,
        baseline=("share below -950 HU", score_threshold(best_threshold, is_held_out)),
    )


def evaluate_blocks(slabs: list[Slab], model: ClassifiesPatterns) -> list[Metric]:
    """Return the false-positive rate in model-labelled normal lung, and the recall of readers' non-solid nodules."""
    if not slabs:
        return []
    label_maps = []
    for slab in slabs:
        lung = slab.labels != OUTSIDE
        scan = Scan.from_array(slab.hu, (slab.pixel_mm, slab.pixel_mm, BLOCK_SLAB_STEP_MM))
        labels = np.zeros_like(slab.labels)
        for box, box_labels in label_slabs(model, scan.hu, lung, scan.pixel_mm, scan.positions_mm):
            labels[box] = box_labels
        label_maps.append((labels, label_by_threshold(scan, lung)))

    def compute_rate(name: str, sources: list[Source], reference: int, label_values: list[int]) -> Metric:
        rows = [row for row, slab in enumerate(slabs) if slab.source in sources and (slab.labels == reference).any()]
        regions = {row: slabs[row].labels == reference for row in rows}
        totals = np.array([region.sum() for region in regions.values()])
        hits, baseline_hits = np.array(
            [[np.isin(labels[regions[row]], label_values).sum() for labels in label_maps[row]] for row in rows]
        ).T
        patients = np.array([slabs[row].patient for row in rows])
        baseline = (BASELINE_NAME, compute_pooled_ratio(baseline_hits, totals))
        return estimate_metric(name, compute_pooled_ratio, patients, hits, totals, baseline=baseline)

    abnormal = list(range(patterns.GROUND_GLASS, patterns.HONEYCOMBING + 1))
    opacities = OPACITY_CLASSES["any opacity"]
    sources = [Source.BLOCK, Source.SHALLOW_BREATH_BLOCK]
    return [
        compute_rate("Normal lung called abnormal, full breath", sources[:1], patterns.NORMAL, abnormal),
        compute_rate("Normal lung called abnormal, shallow breath", sources[1:], patterns.NORMAL, abnormal),
        compute_rate("Non-solid nodules called opacity", sources, patterns.GROUND_GLASS, opacities),
    ]


def _count_dice_terms(labels: list[np.ndarray], references: list[np.ndarray], label_values: list[int]) -> np.ndarray:
    """Return [2, slice]: the numerator and the denominator of each slice's Dice."""
    terms = []
    for slice_labels, reference in zip(labels, references, strict=True):
        predicted = np.isin(slice_labels, label_values)
        expected = np.isin(reference, label_values)
        terms.append((2 * (predicted & expected).sum(), predicted.sum() + expected.sum()))
    return np.array(terms).T


def _compute_balanced_accuracy(is_positive: np.ndarray, is_correct: np.ndarray) -> float:
    sensitivity = compute_pooled_ratio(is_correct & is_positive, is_positive)
    specificity = compute_pooled_ratio(is_correct & ~is_positive, ~is_positive)
    return (sensitivity + specificity) / 2


def _evaluate_scans(data_directory: Path, model: ClassifiesPatterns) -> list[Metric]:
    """Return proxies from one patient each, without intervals. They were monitored during development."""

    def compute_fractions(scan: Scan, slices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return [2, label value]: each pattern's fraction of the lung, by the model and by the baseline."""
        pattern_map = map_patterns(scan, model=model)
        label_maps = (pattern_map.labels, label_by_threshold(scan, pattern_map.lungs > 0))
        counts = np.array([np.bincount(labels[slices].ravel(), minlength=7) for labels in label_maps])
        return counts / counts[:, 1:].sum(1, keepdims=True)

    demo_scan = load_scan(demo_scan_path())
    is_clear = np.abs(demo_scan.origins_lps[:, 2] - DEMO_NODULE_LPS[2]) > 25
    values = {"Clear lung called normal, demo scan": compute_fractions(demo_scan, is_clear)[:, patterns.NORMAL]}
    for path in sorted(data_directory.glob("scans/gapped/CPTAC*"))[:1]:
        fractions = compute_fractions(load_scan(path))
        values["False fibrosis, sharp kernel"] = fractions[:, [patterns.RETICULAR, patterns.HONEYCOMBING]].sum(1)
    if len(kernel_paths := sorted(data_directory.glob("scans/gapped/LungDx*"))) == 2:
        sharp, soft = (compute_fractions(load_scan(path))[:, 1:] for path in kernel_paths)
        values["Largest gap between sharp and soft kernel"] = np.abs(sharp - soft).max(1)
    return [
        Metric(f"{name} (development)", float(value), None, float(baseline), BASELINE_NAME, 1)
        for name, (value, baseline) in values.items()
    ]
