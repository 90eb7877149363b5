"""The pattern at one click."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.errors import NoLungError
from lungcad_core.ild.model import ClassifiesPatterns
from lungcad_core.ild.rois import ROI_SPAN, cut_roi
from lungcad_core.imaging.hounsfield import PADDING_BELOW_HU
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.models import ModelChoice, load_model


@dataclass(frozen=True)
class RoiReading:
    """The likeliest pattern, each pattern's probability, and the stamp of the model that gave them."""

    pattern: str
    probabilities: dict[str, float]
    model: dict[str, Any]


def classify_roi(scan: Scan, point_lps: ArrayLike, model: ModelChoice[ClassifiesPatterns] = None) -> RoiReading:
    """Classify the 30 × 30 axial pixels around a point, which is taken to be in the lung."""
    context = cut_roi(scan, point_lps)
    loaded_model = load_model(model, "ild")
    if (context[ROI_SPAN, ROI_SPAN] < PADDING_BELOW_HU).mean() > 0.25:
        raise NoLungError("This ROI lies in the padding outside the scanned field. Click in the lung.")
    class_probabilities = loaded_model.roi_probabilities(context[None], np.array([scan.axial.pixel_mm]))[0]
    probabilities = dict(zip(loaded_model.card.classes, class_probabilities.tolist(), strict=True))
    return RoiReading(
        loaded_model.card.classes[int(class_probabilities.argmax())], probabilities, loaded_model.card.create_stamp()
    )
