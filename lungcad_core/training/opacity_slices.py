"""COVID-19 slices with radiologists' lung and opacity outlines. Their licence allows evaluation only."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lungcad_core.imaging.scan import Scan

CREDIT = "Checked, not trained, on the MedSeg COVID-19 CT set (SIRM cases)"


@dataclass(frozen=True)
class OpacitySlice:
    scan: Scan
    lung: np.ndarray
    ground_glass: np.ndarray
    consolidation: np.ndarray
    patient: int
    development: bool
    """True for every second patient, whom the simulator was tuned on; the others only score it."""


def load_opacity_slices(data: Path) -> list[OpacitySlice]:
    """Return the slices of `data`/patterns/opacities.npz; none if that file is absent."""
    if not (data / "patterns/opacities.npz").exists():
        return []
    with np.load(data / "patterns/opacities.npz") as stored:
        hu, lungs, labels, spacings, patients = (
            stored[key] for key in ("hu", "lung", "label", "spacing_mm", "patient")
        )
    development = np.unique(patients)[::2]
    return [
        OpacitySlice(
            Scan.from_array(plane, (mm, mm, 1)),
            lung[None],
            label[None] == 1,
            label[None] == 2,
            patient,
            patient in development,
        )
        for plane, lung, label, mm, patient in zip(hu, lungs, labels, spacings, patients, strict=True)
    ]
