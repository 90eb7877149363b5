"""A site's own pattern model, scored by patient-wise cross-validation beside the starter model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.ild import site_check
from lungcad_core.ild.paper.methods import METHODS, describe_class_limits, fit_each, predict, sort_classes
from lungcad_core.ild.rois import RoiSet
from lungcad_core.learning.classifier import Run
from lungcad_core.learning.cross_validation import check_methods, compute_confusion_matrix
from lungcad_core.learning.evaluation import assign_patient_folds, estimate_metric
from lungcad_core.learning.model_file import Metric, ModelCard, write_model
from lungcad_core.learning.models import load_model
from lungcad_core.patterns import PATTERNS
from lungcad_core.progress import Progress, ignore_progress

ABSENT_CLASS_EVIDENCE = "Not among its training ROIs: it never reports this pattern, even where it is present."


def train_pattern_model(
    rois: RoiSet,
    out: PathLike,
    method: str = "lungcad",
    *,
    folds: int = 5,
    effort: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
    credits: tuple[str, ...] = (),
    **settings: Any,
) -> ModelCard:
    """Cross-validate `method`, train it on all of `rois`, and write the model file `out`.

    The card's `settings["cross_validation"]` holds accuracy and confusion matrix (rows true, columns predicted) for
    the "model" and the "starter". With fewer patients than `folds`, each is a fold; with one, "model" is None.
    Its "verdict" says whether the new model is `recommended`, with a `message`.
    """
    check_methods([method], METHODS)
    if not len(rois):
        raise LungCADError("There are no ROIs with a consensus pattern. Have two readers label some, or adjudicate.")
    run = Run(seed, effort, device, progress)
    patterns = set(rois.labels) <= set(PATTERNS)
    if method == "lungcad" and not patterns:
        settings["from_scratch"] = True
    patients = len(set(rois.patients))
    count = min(folds, patients) if patients > 1 else 0
    (model,) = fit_each(method, [rois], run.create_stage(0, 1 / (count + 1)), **settings)
    predictions = (
        _predict_out_of_fold(method, rois, count, run.create_stage(1 / (count + 1), 1), settings) if count else None
    )
    starter = predict(load_model(None, "ild", device), rois) if patterns else None
    classes = sort_classes(*(names for names in (rois.labels, predictions, starter) if names is not None))
    report: dict[str, Any] = {"folds": count, "rois": len(rois), "patients": patients, "classes": classes}
    report |= {
        "model": _score_predictions(rois, predictions, classes),
        "starter": _score_predictions(rois, starter, classes),
    }
    report["commonest_class"] = float(np.unique(rois.labels, return_counts=True)[1].max() / len(rois))
    report["notes"] = describe_class_limits(rois) + (
        [] if count else ["One patient cannot be cross-validated. Add patients."]
    )
    checked = f"Its own {len(rois):,} labelled ROIs, by {count} patient-wise folds. Not on whole lungs, nor elsewhere."
    checked = checked if count else "Not checked: all its ROIs are of one patient."
    evidence, unconfirmed = site_check.build_class_evidence(rois, predictions, model.card.class_evidence)
    if unconfirmed:
        checked += f"{unconfirmed} The starter model: {model.card.checked_on}"
    if starter is not None:
        report["verdict"] = asdict(site_check.compare_with_starter(rois, predictions, starter))
    absent_classes = [name for name in PATTERNS if patterns and name not in model.card.classes]
    card = replace(
        model.card,
        name=Path(out).stem,
        settings=model.card.settings | {"cross_validation": report},
        training_data=_describe_training_data(rois, patients, method == "lungcad" and not settings.get("from_scratch")),
        checked_on=checked,
        class_evidence=evidence | dict.fromkeys(absent_classes, ABSENT_CLASS_EVIDENCE),
        credits=model.card.credits + credits,
        figures=_build_metrics(report),
    )
    progress(1, "Saving the model")
    return write_model(out, card, model.arrays())


def _predict_out_of_fold(method: str, rois: RoiSet, count: int, run: Run, settings: dict[str, Any]) -> np.ndarray:
    folds = assign_patient_folds(rois.patients, rois.labels, count, run.seed)
    predicted = rois.labels.astype(object)
    needs_two = method != "lungcad" or settings.get("from_scratch")
    for fold in np.unique(folds):
        training = rois.select_rows(folds != fold)
        held_out = rois.select_rows(folds == fold)
        if needs_two and len(set(training.labels)) == 1:
            predicted[folds == fold] = training.labels[0]
        else:
            (model,) = fit_each(method, [training], run.create_stage(fold / count, (fold + 1) / count), **settings)
            predicted[folds == fold] = predict(model, held_out)
    return predicted.astype(str)


def _score_predictions(rois: RoiSet, predicted: np.ndarray | None, classes: list[str]) -> dict[str, Any] | None:
    if predicted is None:
        return None
    figure = estimate_metric("", np.mean, rois.patients, predicted == rois.labels)
    interval = figure.interval and list(figure.interval)
    return {
        "accuracy": figure.value,
        "interval": interval,
        "confusion": compute_confusion_matrix(rois.labels, predicted, classes),
    }


def _build_metrics(report: dict[str, Any]) -> tuple[Metric, ...]:
    names = {"model": "Accuracy, cross-validated", "starter": "Accuracy of the starter model"}
    return tuple(
        Metric(
            name, scores["accuracy"], scores["interval"], report["commonest_class"], "commonest class", report["rois"]
        )
        for key, name in names.items()
        if (scores := report[key])
    )


def _describe_training_data(rois: RoiSet, patients: int, fine_tuned: bool) -> str:
    counts = ", ".join(f"{name} {(rois.labels == name).sum()}" for name in sort_classes(rois.labels))
    start = "The starter model, fine-tuned on " if fine_tuned else ""
    return f"{start}{len(rois):,} labelled ROIs ({counts}); patients: {patients}; scanners: {len(set(rois.scanners))}."
