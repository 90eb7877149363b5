"""Whether a site's model beats the starter on held-out patients, and which classes the site's labels have checked."""

from dataclasses import dataclass

import numpy as np

from lungcad_core.ild.rois import RoiSet
from lungcad_core.ild.simulated_rois import SCANNERS
from lungcad_core.learning.evaluation import estimate_metric
from lungcad_core.learning.model_file import ModelCard
from lungcad_core.patterns import format_title

MIN_COMPARISON_PATIENT_COUNT = 3
MIN_CHECKED_ROI_COUNT = 30
MIN_CHECKED_PATIENT_COUNT = 5
MIN_CHECKED_RECALL = 0.7
"""A class counts as checked with this recall, on at least those numbers of real ROIs and patients."""


@dataclass(frozen=True)
class Verdict:
    recommended: bool
    message: str


def compare_with_starter(rois: RoiSet, predictions: np.ndarray | None, starter_predictions: np.ndarray) -> Verdict:
    """Compare predictions for held-out ROIs. The new model wins if the whole interval of its gain is above zero."""
    if predictions is None or len(set(rois.patients)) < MIN_COMPARISON_PATIENT_COUNT:
        reason = f"a comparison takes ROIs of {MIN_COMPARISON_PATIENT_COUNT} patients"
        return Verdict(False, f"Keep the starter model: {reason}.")
    gains = 100.0 * (predictions == rois.labels) - 100.0 * (starter_predictions == rois.labels)
    gain = estimate_metric("", np.mean, rois.patients, gains)
    low, high = gain.interval or (0, 0)
    comparison = (
        f"on held-out patients its accuracy differs from the starter's by {gain.value:+.0f} points "
        f"(95% interval {low:+.0f} to {high:+.0f})."
    )
    if low > 0:
        return Verdict(True, f"Use the new model: {comparison}")
    return Verdict(False, f"Keep the starter model. The new one has not won: {comparison}")


def get_verdict(card: ModelCard) -> Verdict | None:
    """Return the verdict on a site's model, if it was compared with the starter."""
    stored = card.settings.get("cross_validation", {}).get("verdict")
    return Verdict(**stored) if stored else None


def build_class_evidence(
    rois: RoiSet, predictions: np.ndarray | None, base_evidence: dict[str, str]
) -> tuple[dict[str, str], str]:
    """Return each class's evidence, with its caveat until the site's labels check it, and a sentence on the rest."""
    is_real = ~np.isin(rois.scanners, list(SCANNERS))
    evidence = {}
    unchecked_names = []
    for name, caveat in base_evidence.items():
        in_class = is_real & (rois.labels == name)
        roi_count = int(in_class.sum())
        patient_count = len(set(rois.patients[in_class]))
        correct_count = 0 if predictions is None else int((predictions[in_class] == name).sum())
        result = f"{correct_count} of {roi_count} held-out site ROIs, of {patient_count} patients, were read right"
        has_enough_data = roi_count >= MIN_CHECKED_ROI_COUNT and patient_count >= MIN_CHECKED_PATIENT_COUNT
        if has_enough_data and correct_count >= MIN_CHECKED_RECALL * roi_count:
            evidence[name] = f"Checked on the site's labels: {result}."
        else:
            detail = f": {result}" if roi_count and predictions is not None else ""
            evidence[name] = f"{caveat} Not confirmed by the site's labels{detail}."
            unchecked_names.append(format_title(name).lower())
    if not unchecked_names:
        return evidence, ""
    return evidence, f" The site's labels have not confirmed: {', '.join(unchecked_names)}."
