"""Every way to train a pattern model, behind one call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lungcad_core.ild.model import ClassifiesPatterns
from lungcad_core.ild.paper.classifiers import PatternCnn, TextureSvm
from lungcad_core.ild.rois import RoiSet
from lungcad_core.learning.classifier import Classifier, Examples, Run
from lungcad_core.patterns import PATTERNS

PAPER_METHODS: dict[str, type[Classifier]] = {"cnn": PatternCnn, "svm": TextureSvm}
METHODS = ("lungcad", *PAPER_METHODS)


def fit_each(method: str, sets: Sequence[RoiSet], run: Run, **settings: Any) -> list[Any]:
    """A pattern model for each set. "lungcad" fine-tunes the starter or, with `from_scratch`, trains its network."""
    if method in PAPER_METHODS:
        examples = [Examples(rois.hu, rois.labels, rois.patients) for rois in sets]
        models = PAPER_METHODS[method].fit_each(examples, run, **settings)
        for model, rois in zip(models, sets, strict=True):
            if rois.fixed_pixel_mm:
                model.card = replace(model.card, settings=model.card.settings | {"pixel_mm": rois.fixed_pixel_mm})
        return models
    from lungcad_core.ild.fine_tuning import train_from_scratch, tune_pattern_model

    recipe: Any = train_from_scratch if settings.get("from_scratch") else tune_pattern_model
    return [recipe(rois, seed=run.seed, effort=run.effort, device=run.device, progress=run.progress) for rois in sets]


def predict(model: ClassifiesPatterns, rois: RoiSet) -> np.ndarray:
    """The class name that any pattern model gives each ROI."""
    return np.array(model.card.classes)[model.roi_probabilities(rois.context, rois.pixel_mm).argmax(1)]


def sort_classes(*labels: Sequence[str] | np.ndarray) -> list[str]:
    """The classes that occur: patterns in their usual order, then any others."""
    classes = {str(name) for names in labels for name in names}
    return [name for name in PATTERNS if name in classes] + sorted(classes - set(PATTERNS))


def describe_class_limits(rois: RoiSet) -> list[str]:
    """What to know of patterns that are missing, and of classes that cross-validation cannot score fairly."""
    classes = sort_classes(rois.labels)
    notes = []
    if set(classes) < set(PATTERNS):
        notes.append(f"There is no ROI of: {', '.join(name for name in PATTERNS if name not in classes)}.")
    if single_patient := [name for name in classes if len(set(rois.patients[rois.labels == name])) == 1]:
        notes.append(
            f"From one patient only, and so not among the training ROIs when scored: {', '.join(single_patient)}."
        )
    return notes
