"""The nodule model's figures on single slices, each nodule scored by the member that left its patient out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lungcad_core.learning.evaluation import (
    compute_auc,
    compute_calibration_error,
    compute_weighted_kappa,
    estimate_metric,
)
from lungcad_core.learning.model_file import Metric
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.nodule.model import RatesNodules
from lungcad_core.nodule.paper.trials import Trials, run_slice_trials

SLICE_FIGURE_PREFIX = "On one slice, "


def score_slices(nodules: NoduleSet, folds: np.ndarray, select_member: Callable[[int], RatesNodules]) -> list[Metric]:
    """Return the figures of an ensemble's members, each on the fold that it left out."""
    members = {fold: select_member(fold) for fold in np.unique(folds).tolist()}
    return compute_slice_figures(nodules, run_slice_trials(nodules, lambda row: members[folds[row]]))


def compute_slice_figures(nodules: NoduleSet, trials: Trials) -> list[Metric]:
    """Return each figure with its interval and baseline. One that these nodules cannot give is left out."""
    figures = []

    def add_figure(name: str, statistic: Callable[..., Any], rows: np.ndarray, *columns: Any, **baseline: Any) -> None:
        """The last of `columns` is the model's. The keyword names the baseline, and gives its column."""
        ((baseline_name, baseline_column),) = baseline.items()
        *references, predictions = (column[rows] for column in columns)
        if rows.any() and np.isfinite(statistic(*references, predictions)):
            reference = baseline_name.replace("_", " "), statistic(*references, baseline_column[rows])
            samples = nodules.patients[rows], *references, predictions
            figures.append(estimate_metric(SLICE_FIGURE_PREFIX + name, statistic, *samples, baseline=reference))

    every_row = np.ones(len(nodules), bool)
    diameter_mm = nodules.get_numeric_column("diameter_mm")
    has_three_readers = nodules.get_numeric_column("n_readers") >= 3
    suspicion = trials["suspicion"]
    in_all, is_above_3 = nodules.task("all")
    in_clear, is_clearly_above_3 = nodules.task("clear")
    is_mid_sized = in_all & (diameter_mm >= 6) & (diameter_mm <= 15)
    add_figure("AUC, clear", compute_auc, in_clear, is_clearly_above_3, suspicion, diameter=diameter_mm)
    add_figure("AUC, all", compute_auc, in_all, is_above_3, suspicion, diameter=diameter_mm)
    add_figure("AUC, all, 6 to 15 mm", compute_auc, is_mid_sized, is_above_3, suspicion, diameter=diameter_mm)
    for vendor in np.unique(nodules.columns["manufacturer"]):
        rows = in_all & (nodules.columns["manufacturer"] == vendor)
        add_figure(f"AUC, all, {vendor}", compute_auc, rows, is_above_3, suspicion, diameter=diameter_mm)

    diagnosis = nodules.columns.get("patient_diagnosis", np.full(len(nodules), ""))
    is_first = np.isin(np.arange(len(nodules)), np.unique(nodules.patients, return_index=True)[1])
    max_suspicion, max_diameter_mm = (
        np.array([values[nodules.patients == patient].max() for patient in nodules.patients])
        for values in (suspicion, diameter_mm)
    )
    rows = is_first & (diagnosis != "")
    add_figure(
        "AUC, patient's diagnosis", compute_auc, rows, diagnosis != "benign", max_suspicion, diameter=max_diameter_mm
    )
    add_figure("calibration error", compute_calibration_error, every_row, is_above_3, suspicion, one_half=every_row / 2)
    add_figure("rated above 3 and read above low", np.mean, is_above_3, trials["above_low"], from_6_mm=diameter_mm >= 6)
    is_below_3 = in_all & ~is_above_3
    add_figure("rated below 3 and read low", np.mean, is_below_3, 1 - trials["above_low"], under_6_mm=diameter_mm < 6)

    add_figure(
        "type, kappa", compute_weighted_kappa, every_row, nodules.types, trials["type"], all_solid=2.0 * every_row
    )
    is_spiculated = nodules.get_numeric_column("spiculation_mean") >= 3
    add_figure(
        "spiculation AUC", compute_auc, has_three_readers, is_spiculated, trials["spiculation"], diameter=diameter_mm
    )
    code = nodules.get_numeric_column("calcification_mean")
    rows = (code == 6) | (code <= 4)
    add_figure("calcification AUC", compute_auc, rows, code <= 4, trials["calcification"], maximum_HU=trials["max_hu"])
    for name, key, statistic, rows in (
        ("Dice, clear", "dice", np.mean, in_clear),
        ("long axis, median error in mm", "axis_error", np.median, every_row),
        ("nodules found, three or more readers", "found", np.mean, has_three_readers),
        ("nodules found, all", "found", np.mean, every_row),
        ("other clicks taken for a nodule", "false_click", np.mean, every_row),
    ):
        add_figure(name, statistic, rows, trials[key], region_growing=trials[f"grown_{key}"])
    return figures
