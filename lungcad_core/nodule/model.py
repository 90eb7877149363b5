"""What the rest of LungCAD needs of a nodule model, whatever its file format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy.special import expit

from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import ModelCard
from lungcad_core.nodule.candidates import Candidate
from lungcad_core.nodule.result import TYPES
from lungcad_core.nodule.segmentation.outline import Outline

type Voxel = tuple[int, int, int]

# Expected ratings shrink towards the most common rating, so these lie just inside the readers' 2.5, 3.5 and 3.
TYPE_THRESHOLDS = (2.7, 3.6)
SPICULATED_FROM = 2.5


@dataclass(frozen=True)
class Rating:
    """A model's ratings of a segmented nodule. `Nodule` describes the fields."""

    suspicion: float
    suspicion_range: tuple[float, float]
    cut_offs: tuple[float, float]
    type: str
    calcified: bool
    spiculated: bool
    ratings: dict[str, float]
    solid_mask: np.ndarray | None = field(default=None, repr=False)
    """The solid part, like the outline's mask. None from a model that leaves it to a threshold."""


@dataclass(frozen=True, eq=False)
class Proposal:
    """A candidate after the second stage. One that was rejected without being segmented has no outline."""

    position_mm: np.ndarray
    diameter_mm: float
    confidence: float
    outline: Outline | None = None
    contains_position: Callable[[np.ndarray], bool] | None = None


class RatesNodules(Protocol):
    """A model for `assess_nodule`. All scans are axial."""

    card: ModelCard

    def segment_click(self, axial: Scan, voxel: Voxel) -> Outline | None:
        """Return the nodule or mass that contains `voxel`, or None."""

    def rate_outline(self, axial: Scan, outline: Outline) -> Rating: ...


@runtime_checkable
class DetectsNodules(RatesNodules, Protocol):
    """A model for `detect_nodules`. Its card's settings have a `min_confidence`."""

    def find_candidates(self, axial: Scan, lungs: np.ndarray) -> list[Candidate]:
        """Return the candidates that are worth verifying, by descending logit."""

    def verify_candidates(self, axial: Scan, candidates: Sequence[Candidate], min_confidence: float) -> list[Proposal]:
        """Return a proposal for each candidate. Those that reach a positive `min_confidence` have an outline."""

    def segment_region(self, axial: Scan, region: Outline) -> Outline | None:
        """Return the lesion that best explains `region`, however low its confidence, or None."""


def build_rating(
    scores: np.ndarray, calcification: float, texture: float, spiculation: float, settings: dict[str, Any]
) -> Rating:
    """`scores` are uncalibrated suspicions from a jackknife; `settings` has their `calibration` and `cut_offs`."""
    slope, offset = settings["calibration"]
    logits = slope * scores + offset
    standard_error = logits.std() * np.sqrt(len(logits) - 1)
    low, suspicion, high = expit(logits.mean() + np.array([-2, 0, 2]) * standard_error).tolist()
    texture, spiculation = np.clip([texture, spiculation], 1, 5).tolist()
    return Rating(
        suspicion=suspicion,
        suspicion_range=(low, high),
        cut_offs=(settings["cut_offs"][0], settings["cut_offs"][1]),
        type=TYPES[int(np.digitize(texture, TYPE_THRESHOLDS))],
        calcified=calcification > 0.5,
        spiculated=spiculation >= SPICULATED_FROM,
        ratings={"texture": texture, "spiculation": spiculation, "calcification": calcification},
    )
