"""The ILD paper's experiments, on any labelled ROIs: its scanner designs, depth study and ten fixed crops."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, permutations
from typing import Any

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.ild.paper.methods import (
    METHODS,
    PAPER_METHODS,
    describe_class_limits,
    fit_each,
    predict,
    sort_classes,
)
from lungcad_core.ild.paper.network import DEPTHS
from lungcad_core.ild.rois import RoiSet
from lungcad_core.learning.classifier import Run
from lungcad_core.learning.cross_validation import (
    Compute,
    Fold,
    check_methods,
    compare_folds,
    compute_confusion_matrix,
    run_folds,
)
from lungcad_core.learning.evaluation import assign_patient_folds, estimate_metric
from lungcad_core.learning.model_file import Arrays, find_model, read_card
from lungcad_core.patterns import PATTERNS
from lungcad_core.version import __version__

CONFUSIONS = (
    ("normal", "emphysema"),
    ("emphysema", "normal"),
    ("honeycombing", "reticular"),
    ("reticular", "honeycombing"),
)
"""The true and predicted patterns whose error rates the depth study follows."""
KINDS = ("intra", "integrated", "inter")


@dataclass(frozen=True)
class Design:
    """Train on one group and test on one. None stands for all groups."""

    kind: str
    train: str | None = None
    test: str | None = None

    @property
    def name(self) -> str:
        return {"intra": f"intra: {self.train}", "inter": f"inter: {self.train} to {self.test}"}.get(
            self.kind, self.kind
        )


@dataclass(frozen=True)
class Arm:
    """A method under one of the paper's conditions."""

    method: str
    depth: int = DEPTHS[-1]
    ten_crops: bool = False


def evaluate_patterns(
    rois: RoiSet,
    methods: Sequence[str] = ("cnn", "svm"),
    *,
    folds: int = 5,
    repeats: int = 20,
    by_roi: bool = False,
    group_by: str = "scanner",
    depth_study: bool = False,
    ten_crops: bool = False,
    from_scratch: bool = False,
    effort: float = 1.0,
    seed: int = 0,
    compute: Compute | None = None,
) -> dict[str, Any]:
    """Accuracy in each design that the ROIs allow, with the same folds for every method, as JSON values.

    "lungcad" is the fine-tuned starter model or, if `from_scratch` or the classes are not patterns, its network
    trained anew. `by_roi` splits as the paper did, which lets a patient be in both training and test.
    `group_by` names the groups that the designs train and test on: "scanner", "site" or "kernel".
    """
    methods = check_methods(methods, METHODS)
    study = Study(rois, folds, repeats, by_roi, seed, group_by)
    crops = [Arm(method, ten_crops=True) for method in methods if ten_crops and method in PAPER_METHODS]
    depths = [Arm("cnn", depth) for depth in DEPTHS if depth_study]
    pooled_design = next(design for design in study.designs if design.kind == "integrated" or len(study.designs) == 1)
    lungcad_settings: dict[str, Any] = {"from_scratch": True}
    if "lungcad" in methods and not from_scratch and set(rois.labels) <= set(PATTERNS):
        lungcad_settings = {"starter": read_card(find_model("ild")).version}
    pairs = [(arm, design) for arm in [*map(Arm, methods), *crops] for design in study.designs]
    study.run(pairs + [(arm, pooled_design) for arm in depths], lungcad_settings, effort, compute or Compute())
    result: dict[str, Any] = {"format": 1, "lungcad": __version__, "rois": len(rois)}
    result |= {"patients": len(set(rois.patients)), "classes": study.classes, "folds": folds, "repeats": repeats}
    result |= {"split": "roi" if by_roi else "patient", "group_by": group_by, "effort": effort, "seed": seed}
    result |= {"selection": rois.describe_selection(), "notes": study.notes}
    if "lungcad" in methods:
        description = (
            f"the starter model {lungcad_settings['starter']}, fine-tuned"
            if "starter" in lungcad_settings
            else "our network, trained anew"
        )
        study.notes.append(f"lungcad is {description} in each fold.")
    result["designs"] = study.build_table([Arm(method) for method in methods])
    if any(design.kind == "inter" for design in study.designs):
        result["degradation"] = study.compute_degradation(methods)
    if crops:
        result["ten_crops"] = study.build_table(crops)
    if depths:
        result["depths"] = {str(arm.depth): study.compute_error_rates(arm, pooled_design) for arm in depths}
    return result


def predict_folds(data: Arrays, folds: Sequence[Fold], run: Run) -> list[np.ndarray]:
    """What a worker does."""
    rois = RoiSet(**data)
    models = fit_each(folds[0].method, [rois.select_rows(fold.train) for fold in folds], run, **folds[0].settings)
    return [predict(model, rois.select_rows(fold.test)) for model, fold in zip(models, folds, strict=True)]


class Study:
    """One split of all ROIs for each repeat, so that a patient seen in two groups is never on both sides."""

    def __init__(self, rois: RoiSet, folds: int, repeats: int, by_roi: bool, seed: int, group_by: str) -> None:
        self.rois = rois
        self.groups = rois.get_groups(group_by)
        self.count = folds
        self.seed = seed
        self.notes = describe_class_limits(rois)
        self.classes = sort_classes(rois.labels)
        units = np.arange(len(rois)) if by_roi else rois.patients
        unit = "ROIs" if by_roi else "patients"
        if len(self.classes) < 2:
            class_names = ", ".join(self.classes) or "none"
            raise LungCADError(
                f"An experiment needs ROIs of two classes or more, and there is only: {class_names}. Label more."
            )
        if len(set(units)) < folds:
            raise LungCADError(
                f"{folds} folds need {folds} {unit}, and there are {len(set(units))}. Add {unit}, or use fewer folds."
            )
        strata = np.char.add(self.groups.astype(str), rois.labels.astype(str))
        self.folds = np.array([assign_patient_folds(units, strata, folds, seed + repeat) for repeat in range(repeats)])
        if not self._is_trainable(None):
            raise LungCADError(
                "Without one of the folds, a single class is left to train on. Add patients to each class."
            )
        groups = [str(name) for name in np.unique(self.groups)]
        eligible = [
            name for name in groups if len(set(units[self._select_group(name)])) >= folds and self._is_trainable(name)
        ]
        self.designs = [Design("intra", name, name) for name in eligible]
        if len(groups) == 1:
            self.notes.append(f"There is one {group_by}, so only the intra-{group_by} design is possible.")
        else:
            self.designs += [Design("integrated"), *(Design("inter", *pair) for pair in permutations(eligible, 2))]
        if excluded := [name for name in groups if name not in eligible]:
            self.notes.append(f"In the integrated design only, for too few {unit} or classes: {', '.join(excluded)}.")
        for name in eligible:
            if absent := [label for label in self.classes if label not in rois.labels[self._select_group(name)]]:
                self.notes.append(f"Training on {name} alone cannot teach {', '.join(absent)}: it has no such ROI.")
        if by_roi:
            self.notes.append("Split by ROI, as in the paper: a patient can be on both sides, which flatters accuracy.")
        self.predicted: dict[tuple[Arm, str | None], np.ndarray] = {}
        """[repeat, ROI], by what was trained and on which group."""

    def _select_group(self, group: str | None) -> np.ndarray:
        return np.ones(len(self.rois), bool) if group is None else self.groups == group

    def _list_splits(self) -> list[tuple[int, np.ndarray]]:
        return [(repeat, folds == fold) for repeat, folds in enumerate(self.folds) for fold in range(self.count)]

    def _is_trainable(self, group: str | None) -> bool:
        return all(len(set(self.rois.labels[self._select_group(group) & ~test])) > 1 for _, test in self._list_splits())

    def run(
        self, pairs: list[tuple[Arm, Design]], lungcad_settings: dict[str, Any], effort: float, compute: Compute
    ) -> None:
        """Train each arm once per fold and group: the intra and inter designs share their models."""
        folds = []
        outputs = []
        for arm, group in dict.fromkeys((arm, design.train) for arm, design in pairs):
            settings = {"lungcad": lungcad_settings, "cnn": {"depth": arm.depth}, "svm": {}}[arm.method]
            settings = settings | ({"ten_crops": True} if arm.ten_crops else {})
            self.predicted[arm, group] = np.full(self.folds.shape, "", object)
            for number, (repeat, test) in enumerate(self._list_splits()):
                if test.any():
                    rows = np.flatnonzero(self._select_group(group) & ~test), np.flatnonzero(test)
                    folds.append(Fold(arm.method, *rows, self.seed + number, effort, settings, group or ""))
                    outputs.append(self.predicted[arm, group][repeat])
        data = {
            name: values.astype(str) if values.dtype == object else values for name, values in vars(self.rois).items()
        }
        for output, fold, names in zip(outputs, folds, run_folds(predict_folds, data, folds, compute), strict=True):
            output[fold.test] = names

    def compute_accuracies(self, arm: Arm, design: Design) -> np.ndarray:
        """For each repeat and fold; NaN where the fold has no ROI of the test group."""
        is_correct = self.predicted[arm, design.train] == self.rois.labels
        rows = self._select_group(design.test)
        return np.array(
            [is_correct[r, test & rows].mean() if (test & rows).any() else np.nan for r, test in self._list_splits()]
        )

    def score_design(self, arm: Arm, design: Design) -> dict[str, Any]:
        rows = self._select_group(design.test)
        accuracies = self.compute_accuracies(arm, design)
        predicted = self.predicted[arm, design.train][:, rows]
        truth = self.rois.labels[rows]
        pooled = estimate_metric("", np.mean, self.rois.patients[rows], (predicted == truth).mean(0))
        # A fine-tuned model keeps all six patterns, whichever of them the ROIs show.
        classes = sort_classes(self.classes, predicted.ravel())
        return _summarise_values(accuracies) | {
            "pooled": pooled.value,
            "interval": pooled.interval,
            "accuracies": [None if np.isnan(value) else value for value in accuracies.tolist()],
            "classes": classes,
            "confusion": compute_confusion_matrix(truth, predicted, classes),
        }

    def build_table(self, arms: list[Arm]) -> dict[str, Any]:
        """The paper's Table 2, or with ten crops its Table 4."""
        table = {}
        for design in self.designs:
            counts = np.unique(self.rois.labels[self._select_group(design.test)], return_counts=True)[1]
            table[design.name] = {
                "kind": design.kind,
                "commonest_class": float(counts.max() / counts.sum()),
                "methods": {arm.method: self.score_design(arm, design) for arm in arms},
                "comparisons": self._compare_methods(
                    {arm.method: self.compute_accuracies(arm, design) for arm in arms}
                ),
            }
        return table

    def compute_degradation(self, methods: list[str]) -> dict[str, Any]:
        """The paper's Table 5: the share of its accuracy that a method loses from one kind of design to the next."""
        by_kind = {
            (method, kind): np.ma.masked_invalid(
                [self.compute_accuracies(Arm(method), design) for design in self.designs if design.kind == kind]
            ).mean(0).filled(np.nan)
            for method in methods
            for kind in KINDS
        }  # fmt: skip
        steps = {}
        for before, after in pairwise(KINDS):
            rates: dict[str, np.ndarray] = {}
            described: dict[str, dict[str, Any]] = {}
            for method in methods:
                first = by_kind[method, before]
                second = by_kind[method, after]
                rates[method] = 1 - second / np.where(first > 0, first, np.nan)
                described[method] = {
                    "from": _summarise_values(first),
                    "to": _summarise_values(second),
                    "rate": _summarise_values(rates[method]),
                }
                described[method] |= compare_folds(first, second, self.count)
            steps[f"{before} to {after}"] = {"methods": described, "comparisons": self._compare_methods(rates)}
        return steps

    def compute_error_rates(self, arm: Arm, design: Design) -> dict[str, Any]:
        """A row of the paper's Table 3."""
        predicted = self.predicted[arm, design.train]
        labels = self.rois.labels
        rates = {
            f"{true} as {other}": float((predicted[:, labels == true] == other).mean())
            for true, other in CONFUSIONS
            if {true, other} <= set(self.classes)
        }
        return self.score_design(arm, design) | {"error_rates": rates}

    def _compare_methods(self, by_method: dict[str, np.ndarray]) -> dict[str, Any]:
        return {
            f"{a} - {b}": compare_folds(by_method[a], by_method[b], self.count) for a, b in combinations(by_method, 2)
        }


def _summarise_values(values: np.ndarray) -> dict[str, Any]:
    values = values[np.isfinite(values)]
    return {
        "mean": float(values.mean()) if len(values) else None,
        "sd": float(values.std(ddof=1)) if len(values) > 1 else None,
    }
