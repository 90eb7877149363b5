"""Patient-wise folds, and metrics with intervals that respect patients."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

from lungcad_core.errors import LungCADError
from lungcad_core.learning.model_file import Metric


def assign_patient_folds(patients: np.ndarray, labels: np.ndarray, count: int = 5, seed: int = 0) -> np.ndarray:
    """A fold number for each sample. A patient stays in one fold, and the folds have like shares of each class."""
    from sklearn.model_selection import StratifiedGroupKFold

    if (patient_count := len(set(patients))) < count:
        raise LungCADError(f"{count} folds need {count} patients, and there are {patient_count}. Add patients.")
    if count == 1:
        return np.zeros(len(patients), int)
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    strata = classes * (sizes.max() >= count)  # With no class large enough for every fold, balance only their sizes.
    # The splitter's own shuffle only breaks ties, so repeats would share folds. Counting some rows twice varies them.
    rows = np.append(np.arange(len(strata)), np.random.default_rng(seed).integers(len(strata), size=len(strata) // 2))
    folds = np.zeros(len(strata), int)
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        for fold, (_, test) in enumerate(splitter.split(rows, strata[rows], patients[rows])):
            folds[rows[test]] = fold
    return folds


def estimate_metric(
    name: str,
    statistic: Callable[..., float],
    patients: np.ndarray,
    *columns: np.ndarray,
    baseline: tuple[str, float] | None = None,
    resamples: int = 1000,
) -> Metric:
    """`statistic(*columns)`, with the 95% interval from resampling whole patients."""
    _, patient = np.unique(patients, return_inverse=True)
    rng = np.random.default_rng(0)
    count = patient.max() + 1
    values = []
    for _ in range(resamples if count > 1 else 0):
        rows = np.repeat(
            np.arange(len(patient)), np.bincount(rng.integers(count, size=count), minlength=count)[patient]
        )
        values.append(statistic(*(column[rows] for column in columns)))
    finite = [value for value in values if np.isfinite(value)]
    low, high = np.percentile(finite or [0], [2.5, 97.5]).tolist()
    baseline_name, baseline_value = (baseline[0], float(baseline[1])) if baseline else ("", None)
    interval = (low, high) if finite else None
    return Metric(name, float(statistic(*columns)), interval, baseline_value, baseline_name, len(patient))


def compute_auc(truth: np.ndarray, score: np.ndarray) -> float:
    """The area under the ROC curve; NaN with one class. Quick enough to resample, which scikit-learn's is not."""
    positive = truth.astype(bool)
    count = int(positive.sum())
    negative_count = int((~positive).sum())
    if not count or not negative_count:
        return float("nan")
    return float((rankdata(score)[positive].sum() - count * (count + 1) / 2) / (count * negative_count))


def compute_calibration_error(truth: np.ndarray, probability: np.ndarray) -> float:
    """The mean gap between predicted and observed frequency, over ten equal bins."""
    bins = np.minimum((probability * 10).astype(int), 9)
    return float(np.abs(np.bincount(bins, probability - truth)).sum() / len(truth))


def compute_weighted_kappa(first: np.ndarray, second: np.ndarray) -> float:
    """Cohen's kappa for ordered classes, with quadratic weights."""
    expected = first.var() + second.var() + (first.mean() - second.mean()) ** 2
    return float(1 - np.mean((first - second) ** 2) / expected) if expected else float("nan")


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """The overlap of two boolean masks."""
    return 2 * int(np.count_nonzero(first & second)) / max(int(np.count_nonzero(first) + np.count_nonzero(second)), 1)


def compute_pooled_ratio(numerators: np.ndarray, denominators: np.ndarray) -> float:
    """A share pooled over samples; NaN of nothing."""
    return float(numerators.sum() / denominators.sum()) if denominators.sum() else float("nan")
