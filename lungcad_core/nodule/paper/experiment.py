"""The nodule paper's Table 1, beside the ruler and the default model, on patients that each method never saw."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from lungcad_core.errors import LungCADError
from lungcad_core.learning.classifier import Examples, Run
from lungcad_core.learning.cross_validation import Compute, Fold, check_methods, run_folds
from lungcad_core.learning.evaluation import assign_patient_folds, compute_auc, estimate_metric
from lungcad_core.learning.model_file import Arrays, find_model, read_card
from lungcad_core.learning.models import load_model
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.nodule.paper.classifiers import PAPER_METHODS
from lungcad_core.nodule.paper.lidc_folds import get_shipped_fold
from lungcad_core.nodule.paper.rois import SUSPICIOUS, UNSUSPICIOUS, extract_nodule_roi
from lungcad_core.nodule.paper.trials import run_slice_trials
from lungcad_core.version import __version__

METHODS = (*PAPER_METHODS, "ruler", "lungcad")
PUBLISHED = {
    "dbn": (0.734, 0.822),
    "cnn": (0.733, 0.787),
    "sift-lbp-knn": (0.756, 0.668),
    "fractal-svm": (0.502, 0.572),
}
"""The paper's sensitivity and specificity."""
_CLICK_COLUMNS = ("n_readers", "pixel_spacing_mm")


def evaluate_nodules(
    nodules: NoduleSet,
    methods: Sequence[str] = METHODS,
    *,
    task: str = "all",
    folds: int | None = None,
    leave_one_out: bool = False,
    effort: float = 1.0,
    seed: int = 0,
    compute: Compute | None = None,
) -> dict[str, Any]:
    """Sensitivity, specificity, AUC and ROC curve of each method, as JSON values. The ruler is always the "baseline".

    Without `folds`, those of the table are used, or else five. `leave_one_out` leaves out one patient at a time.
    """
    methods = check_methods(methods, METHODS)
    nodules = nodules.select_rows(nodules.task(task)[0])
    truth = nodules.task(task)[1]
    diameters = nodules.get_numeric_column("diameter_mm")
    numbers = assign_nodule_folds(nodules, task, len(set(nodules.patients)) if leave_one_out else folds, seed)
    scores = predict_out_of_fold(nodules, [m for m in methods if m != "ruler"], task, numbers, effort, seed, compute)
    diameter_thresholds, prevalence = np.zeros((2, len(nodules)))
    for number in np.unique(numbers):
        test = numbers == number
        diameter_thresholds[test] = _find_best_threshold(truth[~test], diameters[~test])
        prevalence[test] = truth[~test].mean()
    # A calibrated probability separates best at the prevalence; the paper's methods are trained as if that were a half.
    thresholds: dict[str, Any] = {"ruler": diameter_thresholds, "lungcad": prevalence}
    rows = {
        method: build_table_row(nodules.patients, truth, score, score >= thresholds.get(method, 0.5))
        for method, score in (scores | {"ruler": diameters}).items()
    }
    for method in set(rows) & set(PUBLISHED):
        rows[method]["published"] = dict(zip(("sensitivity", "specificity"), PUBLISHED[method], strict=True))
    result: dict[str, Any] = {"format": 1, "lungcad": __version__, "task": task, "nodules": len(nodules)}
    result |= {"positive": int(truth.sum()), "patients": len(set(nodules.patients)), "folds": len(set(numbers))}
    result |= {"effort": effort, "seed": seed, "methods": {method: rows[method] for method in methods}}
    return result | {"baseline": rows["ruler"], "notes": _build_notes(nodules, methods)}


def assign_nodule_folds(nodules: NoduleSet, task: str, count: int | None, seed: int) -> np.ndarray:
    """A fold for each nodule, such that both classes of the task are left to train on without any one of them."""
    in_task, truth = nodules.task(task)
    if min(len(set(nodules.patients[in_task & (truth == side)])) for side in (False, True)) < 2:
        raise LungCADError("Nodules rated above 3, and below 3, are each needed from two patients. Add patients.")

    def is_trainable(numbers: np.ndarray) -> bool:
        return all(len(set(truth[in_task & (numbers != number)])) == 2 for number in np.unique(numbers))

    if count is None and "fold" in nodules.columns:
        numbers = nodules.get_numeric_column("fold").astype(int)
        if len(set(zip(nodules.patients, numbers, strict=True))) > len(set(nodules.patients)):
            raise LungCADError("A patient is in two folds. Correct the fold column of nodules.csv, or remove it.")
        if is_trainable(numbers):
            return numbers
    if count == len(set(nodules.patients)):
        return np.unique(nodules.patients, return_inverse=True)[1]
    numbers = assign_patient_folds(nodules.patients, truth, count or min(5, len(set(nodules.patients))), seed)
    if not is_trainable(numbers):
        raise LungCADError("Without one of the folds, a single class is left to train on. Add patients.")
    return numbers


def build_training_data(nodules: NoduleSet, task: str) -> Arrays:
    """Every slice's ROI, with its nodule's row, class and patient. A nodule's widest slice is at its own row."""
    rois, rows = extract_slice_rois(nodules)
    labels = np.where(nodules.task(task)[1], SUSPICIOUS, UNSUSPICIOUS)
    return {"rois": rois, "rows": rows, "labels": labels[rows], "patients": nodules.patients[rows]}


def select_examples(data: Arrays, rows: np.ndarray) -> Examples:
    """All slices of the nodules at these rows."""
    is_selected = np.isin(data["rows"], rows)
    return Examples(data["rois"][is_selected], data["labels"][is_selected], data["patients"][is_selected])


def predict_out_of_fold(
    nodules: NoduleSet,
    methods: Sequence[str],
    task: str,
    numbers: np.ndarray,
    effort: float,
    seed: int,
    compute: Compute | None,
) -> dict[str, np.ndarray]:
    """By method, a score for each nodule from a model that was not trained on its patient."""
    in_task = nodules.task(task)[0]
    data = build_training_data(nodules, task)
    folds = [
        Fold(method, np.flatnonzero(in_task & (numbers != number)), np.flatnonzero(numbers == number), seed, effort)
        for method in methods
        if method in PAPER_METHODS
        for number in np.unique(numbers)
    ]
    data |= {"hu": nodules.hu, "votes": nodules.votes}
    data |= {name: nodules.columns[name] for name in _CLICK_COLUMNS if name in nodules.columns}
    if "lungcad" in methods:
        members = _assign_members(nodules)
        version = read_card(find_model("nodule")).version
        for member in np.unique(members).tolist():
            settings = {"member": member, "version": version}
            folds.append(Fold("lungcad", np.zeros(0, int), np.flatnonzero(members == member), settings=settings))
    scores = {method: np.zeros(len(nodules)) for method in methods}
    results = run_folds(score_folds, data, folds, compute or Compute()) if folds else []
    for fold, values in zip(folds, results, strict=True):
        scores[fold.method][fold.test] = values
    return scores


def score_folds(data: Arrays, folds: Sequence[Fold], run: Run) -> list[np.ndarray]:
    """What a worker does."""
    if folds[0].method in PAPER_METHODS:
        kind = PAPER_METHODS[folds[0].method]
        return [
            kind.fit(select_examples(data, fold.train), run).predict_scores(data["rois"][fold.test]) for fold in folds
        ]
    model = load_model(None, "nodule", run.device)
    member = folds[0].settings["member"]
    model = model.select_member(member) if member >= 0 else model
    columns = {name: data[name] for name in _CLICK_COLUMNS if name in data}
    slices_only = NoduleSet(Path(os.devnull), columns, data["hu"], data["votes"])
    return [run_slice_trials(slices_only.select_rows(fold.test), lambda row: model)["suspicion"] for fold in folds]


def build_table_row(
    patients: np.ndarray, truth: np.ndarray, score: np.ndarray, predicted: np.ndarray
) -> dict[str, Any]:
    """The three metrics, their 95% intervals over patients, and the ROC curve."""
    metrics = (
        estimate_metric("sensitivity", np.mean, patients[truth], predicted[truth]),
        estimate_metric("specificity", np.mean, patients[~truth], ~predicted[~truth]),
        estimate_metric("auc", compute_auc, patients, truth, score),
    )
    false_rate, true_rate, _ = roc_curve(truth, score)
    return {metric.name: metric.value for metric in metrics} | {
        "intervals": {metric.name: metric.interval for metric in metrics},
        "roc": {"false_positive_rate": false_rate.round(4).tolist(), "sensitivity": true_rate.round(4).tolist()},
    }


def _find_best_threshold(truth: np.ndarray, score: np.ndarray) -> float:
    false_rate, true_rate, thresholds = roc_curve(truth, score)
    return float(thresholds[np.argmax(true_rate - false_rate)])


def _assign_members(nodules: NoduleSet) -> np.ndarray:
    """For each nodule, the default model's member that never saw its patient; without one -1, the whole model."""
    return np.array([-1 if fold is None else fold for fold in map(get_shipped_fold, nodules.patients)])


def _build_notes(nodules: NoduleSet, methods: Sequence[str]) -> list[str]:
    notes = ["Positive means that the readers rated the nodule above 3 of 5: an opinion, not pathology."]
    if set(methods) & set(PAPER_METHODS):
        notes.append("The paper's methods and the ruler are given the readers' outlines.")
    if "lungcad" in methods:
        held_out = _assign_members(nodules) >= 0
        notes.append(
            f"lungcad is the default model {read_card(find_model('nodule')).version}, not retrained, and given one "
            f"click; a nodule that it refuses scores 0. {held_out.sum():,} nodules are of its training patients, each "
            f"scored by the member that left that patient out; {(~held_out).sum():,} are of other patient IDs."
        )
    return notes


def extract_slice_rois(nodules: NoduleSet) -> tuple[np.ndarray, np.ndarray]:
    """The ROIs of all outlined slices, and the row of each. The first `len(nodules)` are the widest slices."""
    if not (outlined := nodules.votes.any((1, 2))).all():
        raise LungCADError(f"{nodules.columns['nodule_id'][~outlined][0]} has no outline. Remove it from the set.")
    slices = [
        (row, hu, agreed if agreed.any() else votes > 0)
        for row, (hu, agreed, votes) in enumerate(zip(nodules.hu, nodules.outlines, nodules.votes, strict=True))
    ]
    readers = nodules.get_numeric_column("n_readers")
    for row, (hu, votes) in nodules.volumes.items():
        agreed = votes * 2 >= readers[row]
        areas = agreed.sum((1, 2))
        slices += [(row, hu[plane], agreed[plane]) for plane in np.flatnonzero(areas) if plane != areas.argmax()]
    rois = [extract_nodule_roi(hu, mask, (nodules.pixel_mm[row],) * 2) for row, hu, mask in slices]
    return np.stack(rois), np.array([row for row, _, _ in slices])
