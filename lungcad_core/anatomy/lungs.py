"""Segments the right and the left lung, dense disease included, and the pleural spaces."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.hounsfield import PADDING_BELOW_HU
from lungcad_core.imaging.padding import find_padding_mask, find_unpadded_region
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import ModelCard
from lungcad_core.learning.models import ModelChoice, load_model
from lungcad_core.progress import Progress, ignore_progress

MIN_VOLUME_SLICE_COUNT = 4
MIN_VOLUME_EXTENT_MM = (40, 120, 120)


class LungSegmenter(Protocol):
    """What `segment_lungs` needs of a model."""

    card: ModelCard

    def has_compartments(self, axial: Scan) -> bool:
        """Whether `segment` labels the compartments of such a scan."""

    def segment(
        self, axial: Scan, given: np.ndarray | None, lungs: np.ndarray, compartments: np.ndarray, progress: Progress
    ) -> None:
        """Write labels into the zero arrays `lungs` and `compartments`. With a `given` mask, write only its sides."""


def segment_lungs(
    scan: Scan,
    model: ModelChoice[LungSegmenter] = None,
    progress: Progress = ignore_progress,
    within: np.ndarray | None = None,
) -> np.ndarray:
    """An array like `scan.hu`: 0, 1 in the right lung and 2 in the left. All zero if the scan shows no lung.

    Given a boolean mask `within`, that is the lung, and only its sides are predicted.
    """
    return predict_lungs(orient_by_anatomy(scan), load_model(model, "lungs"), progress, within)


def predict_lungs(
    scan: Scan, model: LungSegmenter, progress: Progress = ignore_progress, within: np.ndarray | None = None
) -> np.ndarray:
    """`segment_lungs` for an oriented scan and a loaded model."""
    return predict_chest(scan, model, progress, within).lungs


def predict_chest(
    scan: Scan, model: LungSegmenter, progress: Progress = ignore_progress, within: np.ndarray | None = None
) -> Anatomy:
    """Return the lungs and compartments of an oriented scan. Padding is neither."""
    all_lungs = scan.create_label_array()
    all_compartments = scan.create_label_array()
    region = (slice(None), *(find_unpadded_region(scan.axial.hu) if within is None else ()))
    axial = replace(scan.axial, hu=scan.axial.hu[region])
    lungs = scan.to_axial(all_lungs)[region]
    compartments = scan.to_axial(all_compartments)[region]
    model.segment(axial, None if within is None else scan.to_axial(within), lungs, compartments, progress)
    is_scanned = ~find_padding_mask(axial.hu) | (within is not None)
    for labels in (lungs, compartments):
        for label_slice, hu in zip(labels, axial.hu, strict=True):
            if len(labelled_rows := np.flatnonzero(label_slice.max(1))):
                rows = slice(labelled_rows[0], labelled_rows[-1] + 1)
                label_slice[rows] *= is_scanned[rows] & (hu[rows] > PADDING_BELOW_HU)
    progress(1, "Finding the lungs")
    return Anatomy(all_lungs, compartments=all_compartments if model.has_compartments(axial) else None)


def is_chest_volume(axial: Scan) -> bool:
    """Whether the scan is more than a few slices, and more than a small crop."""
    if len(axial.hu) < MIN_VOLUME_SLICE_COUNT:
        return False
    extent_mm = axial.steps_mm.sum(), *np.multiply(np.subtract(axial.hu.shape[1:], 1), axial.pixel_mm)
    return bool(np.greater_equal(extent_mm, MIN_VOLUME_EXTENT_MM).all())
