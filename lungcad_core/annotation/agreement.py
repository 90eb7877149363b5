"""Inter-reader agreement, from blind labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from lungcad_core.annotation.readings import Entry
from lungcad_core.annotation.vocabulary import ANSWERS

BOOTSTRAP_SAMPLE_COUNT = 1000


@dataclass(frozen=True)
class PatternAgreement:
    percent: float
    """When one reader gave this answer, how often another did too."""
    kappa: float | None
    """Of this answer against all the others."""


@dataclass(frozen=True)
class Agreement:
    """Over the `count` ROIs that two or more readers labelled blind. A figure that is not defined is None."""

    readers: tuple[str, ...]
    count: int
    patients: int
    percent: float | None
    chance_percent: float | None
    """What readers who answered at random, as often as these did, would reach."""
    method: str
    """Cohen's kappa for two readers, and Fleiss' for more."""
    kappa: float | None
    interval: tuple[float, float] | None
    """The 95% bootstrap interval, from resampling whole patients."""
    patterns: dict[str, PatternAgreement]
    confusion: dict[str, dict[str, int]]
    """Pairs of labels on one ROI, by the answer of the reader who is earlier in `readers`, then of the later."""

    def format_summary(self) -> str:
        if not self.count:
            return "No ROI has blind labels from two readers yet."
        kappa = "not defined, as all gave one answer" if self.kappa is None else f"{self.kappa:.2f}"
        interval = " (95% interval {:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        return (
            f"Blind agreement {self.percent:.0f}%, against {self.chance_percent:.0f}% by chance. "
            f"{self.method} kappa {kappa}{interval}. ROIs: {self.count:,}; patients: {self.patients:,}; "
            f"readers: {', '.join(self.readers)}."
        )

    def describe_axes(self) -> str:
        """Return what the rows and columns of `confusion` are."""
        if len(self.readers) == 2:
            return "Rows: {}. Columns: {}.".format(*self.readers)
        return "All pairs of readers, with the first of each pair by name in the rows."


def measure_agreement(rois: Iterable[tuple[str, dict[str, Entry]]]) -> Agreement:
    """`rois` gives each ROI's patient, and its blind labels by reader."""
    rated_rois = [(patient, labels) for patient, labels in rois if len(labels) > 1]
    names = {key: entry.reader for _, labels in rated_rois for key, entry in labels.items()}
    readers = tuple(names[key] for key in sorted(names))
    method = "Fleiss" if len(readers) > 2 else "Cohen"
    if not rated_rois:
        return Agreement(readers, 0, 0, None, None, method, None, None, {}, {})

    patient_indices = {patient: index for index, patient in enumerate(sorted({patient for patient, _ in rated_rois}))}
    answer_indices = {answer: index for index, answer in enumerate(ANSWERS)}
    patients, first_answers, second_answers, reader_counts = np.array(
        [
            (patient_indices[patient], *(answer_indices[labels[key].value] for key in reader_pair), len(labels))
            for patient, labels in rated_rois
            for reader_pair in combinations(sorted(labels), 2)
        ]
    ).T
    pair_counts = np.zeros((len(ANSWERS), len(ANSWERS)), int)
    np.add.at(pair_counts, (first_answers, second_answers), 1)
    patient_tables = np.zeros((len(patient_indices), len(ANSWERS), len(ANSWERS)))
    pair_weights = 2 / (reader_counts * (reader_counts - 1))  # They sum to 1 for each ROI.
    np.add.at(patient_tables, (patients, first_answers, second_answers), pair_weights)
    if method == "Fleiss":  # Fleiss' kappa is Cohen's formula on the symmetrised table.
        patient_tables = (patient_tables + patient_tables.transpose(0, 2, 1)) / 2

    table = patient_tables.sum(0)
    observed_agreement, chance_agreement, kappa = _compute_kappa(table)
    used_indices = np.flatnonzero(pair_counts.sum(0) + pair_counts.sum(1)).tolist()
    return Agreement(
        readers=readers,
        count=len(rated_rois),
        patients=len(patient_indices),
        percent=100 * float(observed_agreement),
        chance_percent=100 * float(chance_agreement),
        method=method,
        kappa=_replace_nan(kappa),
        interval=_compute_bootstrap_interval(patient_tables),
        patterns={ANSWERS[index]: _compute_one_versus_rest(table, index) for index in used_indices},
        confusion={
            ANSWERS[row]: {ANSWERS[column]: int(pair_counts[row, column]) for column in used_indices}
            for row in used_indices
        },
    )


def _compute_kappa(tables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the observed agreement, chance agreement and kappa of each table [..., answers, answers]."""
    fractions = tables / tables.sum((-2, -1), keepdims=True)
    observed = np.trace(fractions, axis1=-2, axis2=-1)
    expected = (fractions.sum(-1) * fractions.sum(-2)).sum(-1)
    return observed, expected, (observed - expected) / np.where(expected < 1 - 1e-9, 1 - expected, np.nan)


def _replace_nan(value: np.ndarray) -> float | None:
    return float(value) if np.isfinite(value) else None


def _compute_one_versus_rest(table: np.ndarray, index: int) -> PatternAgreement:
    is_answer = np.arange(len(table)) == index
    projection = np.array([is_answer, ~is_answer], float)
    binary_table = projection @ table @ projection.T
    percent = 200 * binary_table[0, 0] / (binary_table[0].sum() + binary_table[:, 0].sum())
    return PatternAgreement(float(percent), _replace_nan(_compute_kappa(binary_table)[2]))


def _compute_bootstrap_interval(patient_tables: np.ndarray) -> tuple[float, float] | None:
    """Each sample is a weighted sum of the patients' tables, which is much faster than resampling the labels."""
    patient_count = len(patient_tables)
    if patient_count < 2:
        return None
    rng = np.random.default_rng(0)
    sample_weights = np.empty((BOOTSTRAP_SAMPLE_COUNT, patient_count), np.float32)
    for weights in sample_weights:
        weights[:] = np.bincount(rng.integers(patient_count, size=patient_count), minlength=patient_count)
    kappas = _compute_kappa(np.tensordot(sample_weights, patient_tables.astype(np.float32), 1).astype(float))[2]
    if np.isnan(kappas).all():
        return None
    low, high = np.nanpercentile(kappas, [2.5, 97.5]).tolist()
    return low, high
