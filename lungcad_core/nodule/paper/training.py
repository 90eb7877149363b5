"""A model file for one of the nodule paper's methods: cross-validated, calibrated, then trained on all nodules."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lungcad_core.learning.classifier import Run
from lungcad_core.learning.cross_validation import Compute, check_methods
from lungcad_core.learning.evaluation import compute_auc
from lungcad_core.learning.model_file import Arrays, Metric, ModelCard
from lungcad_core.nodule.dataset import LIDC_CREDITS, NoduleSet
from lungcad_core.nodule.paper.classifiers import PAPER_METHODS
from lungcad_core.nodule.paper.experiment import (
    assign_nodule_folds,
    build_table_row,
    build_training_data,
    predict_out_of_fold,
    select_examples,
)
from lungcad_core.nodule.rating.calibration import fit_calibration
from lungcad_core.progress import Progress, ignore_progress, scale_progress


def train_paper_model(
    method: str,
    nodules: NoduleSet,
    checkpoints: Path | None = None,
    *,
    name: str = "",
    effort: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> tuple[ModelCard, Arrays]:
    """The card and weights. The suspicion is calibrated on held-out scores of all nodules, those rated 3 included."""
    check_methods([method], list(PAPER_METHODS))
    (in_task, above_3) = nodules.task("all")
    folds = assign_nodule_folds(nodules, "all", None, seed)
    compute = Compute(jobs=1, device=device, directory=checkpoints, progress=scale_progress(progress, 0, 0.8))
    scores = predict_out_of_fold(nodules, [method], "all", folds, effort, seed, compute)[method]
    examples = select_examples(build_training_data(nodules, "all"), np.flatnonzero(in_task))
    model = PAPER_METHODS[method].fit(examples, Run(seed, effort, device, scale_progress(progress, 0.8, 1)))
    truth = above_3[in_task]
    count = int(in_task.sum())
    patients = nodules.patients[in_task]
    row = build_table_row(patients, truth, scores[in_task], scores[in_task] >= 0.5)
    diameters = nodules.get_numeric_column("diameter_mm")[in_task]
    metrics = (
        Metric("AUC, all", row["auc"], row["intervals"]["auc"], compute_auc(truth, diameters), "ruler", count),
        *(
            Metric(f"{key.capitalize()}, all, balanced cut", row[key], row["intervals"][key], 0.5, "a coin", int(n))
            for key, n in (("sensitivity", truth.sum()), ("specificity", (~truth).sum()))
        ),
    )
    card = replace(
        model.card,
        name=name or method,
        summary=f"{model.summary} It gives the suspicion only: outline, measurements, type, calcification and "
        "spiculation come from the default model.",
        settings=model.card.settings | fit_calibration(scores, above_3),
        training_data=f"{len(examples.images):,} slices of {count:,} nodules of {len(set(patients))} patients, with "
        "radiologists' outlines and a mean rating other than 3.",
        checked_on=f"Radiologists' ratings of {count:,} nodules, given their outlines, by {len(set(folds))} "
        "patient-wise folds. Not checked against pathology, nor at another site. Only the suspicion is this model's.",
        credits=LIDC_CREDITS if np.char.startswith(nodules.patients, "LIDC").any() else (),
        figures=metrics,
    )
    return card, model.arrays()
