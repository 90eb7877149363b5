"""A Gaussian-kernel SVM that is tuned on its training patients alone, and stored as plain arrays."""

from itertools import combinations
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from lungcad_core.learning.evaluation import assign_patient_folds
from lungcad_core.learning.model_file import Arrays
from lungcad_core.progress import Progress, ignore_progress

PENALTIES = (1.0, 10.0, 100.0)
WIDTHS = (0.1, 0.4, 1.6)
"""The grid: C, and the kernel's gamma times the number of features."""
INNER_FOLDS = 3
TUNING_SAMPLES = 1200


def fit_svm(
    features: np.ndarray,
    targets: np.ndarray,
    patients: np.ndarray,
    *,
    balanced: bool = False,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Arrays:
    """One SVM for each pair of the classes 0, 1, ... With `balanced`, each class weighs the same.

    C, gamma and the temperature that turns margins into probabilities come from inner patient-wise folds. If no
    such fold can be trained on every class, the middle of the grid is used.
    """
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    progress(0, "Tuning the SVM")
    mean = features.mean(0)
    deviation = np.where(features.std(0) > 1e-9, features.std(0), 1)
    scaled = (features - mean) / deviation
    counts = np.bincount(targets)
    weights = (len(targets) / len(counts) / counts)[targets] if balanced else np.ones(len(targets))
    rows = np.random.default_rng(seed).permutation(len(targets))[:TUNING_SAMPLES]
    folds = assign_patient_folds(patients[rows], targets[rows], min(INNER_FOLDS, len(set(patients[rows]))), seed)
    splits = [(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]
    splits = [(train, test) for train, test in splits if len(set(targets[train])) == len(counts)]
    gammas = np.divide(WIDTHS, features.shape[1])
    svc = SVC(C=PENALTIES[1], gamma=gammas[1])
    temperature = 2.0
    if splits:
        search = GridSearchCV(svc, {"C": PENALTIES, "gamma": gammas}, cv=splits, refit=False, error_score="raise")
        svc.set_params(**search.fit(scaled, targets, sample_weight=weights).best_params_)
        margins = [
            _compute_margins(_fit_svc(svc, scaled[fit], targets[fit], weights[fit]), scaled[test])
            for fit, test in splits
        ]
        tested = np.concatenate([test for _, test in splits])
        temperature = _fit_temperature(np.concatenate(margins), targets[tested], weights[tested])
    arrays = _fit_svc(svc, scaled, targets, weights)
    return arrays | {"mean": mean, "deviation": deviation, "temperature": np.array([temperature])}


def predict_svm_probabilities(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """[n, classes] from the arrays of `fit_svm`."""
    return softmax(
        arrays["temperature"] * _compute_margins(arrays, (features - arrays["mean"]) / arrays["deviation"]), 1
    )


def _fit_svc(svc: Any, scaled: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
    """The fitted SVC as arrays, since scikit-learn can store one only by pickling it."""
    svc.fit(scaled, targets, weights)
    count = len(svc.classes_)
    vector_classes = targets[svc.support_]
    # scikit-learn packs the pairs' coefficients into count - 1 rows, and flips the sign when there is one pair.
    sign = -1 if count == 2 else 1
    coefficients = np.zeros((len(vector_classes), count, count), np.float32)
    offsets = np.zeros((count, count))
    for (first, second), offset in zip(combinations(range(count), 2), svc.intercept_, strict=True):
        coefficients[vector_classes == first, first, second] = (
            sign * svc.dual_coef_[second - 1, vector_classes == first]
        )
        coefficients[vector_classes == second, first, second] = sign * svc.dual_coef_[first, vector_classes == second]
        offsets[first, second] = sign * offset
    return {
        "vectors": svc.support_vectors_.astype(np.float32),
        "coefficients": coefficients,
        "offsets": offsets,
        "penalty": np.array([svc.C]),
        "gamma": np.array([svc.gamma]),
    }


def _compute_margins(arrays: Arrays, scaled: np.ndarray) -> np.ndarray:
    """Each class's margin against its strongest rival: positive only for a class that wins all its pairs."""
    vectors = arrays["vectors"].astype(float)
    distances = (scaled**2).sum(1)[:, None] + (vectors**2).sum(1) - 2 * scaled @ vectors.T
    pairs = np.tensordot(np.exp(-arrays["gamma"] * distances), arrays["coefficients"], 1) + arrays["offsets"]
    return np.where(np.eye(pairs.shape[1], dtype=bool), np.inf, pairs - pairs.transpose(0, 2, 1)).min(2)


def _fit_temperature(margins: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    def compute_loss(temperature: float) -> float:
        return -weights @ np.log(softmax(temperature * margins, 1)[np.arange(len(targets)), targets] + 1e-9)

    return float(minimize_scalar(compute_loss, bounds=(0.05, 4), method="bounded").x)
