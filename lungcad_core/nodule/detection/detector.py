"""Nodule detection: a dense network proposes candidates, and a patch network classifies and segments each."""

import math
from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from lungcad_core.anatomy.lungs import predict_lungs
from lungcad_core.anatomy.user_masks import load_user_anatomy
from lungcad_core.errors import LungCADError, NoLungError
from lungcad_core.files import PathLike
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.description import get_thickness_mm
from lungcad_core.imaging.resampling.volume_grid import convert_position_to_index
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.learning.models import ModelChoice, load_model
from lungcad_core.nodule.candidates import MAX_SLICE_MM, is_in_volume
from lungcad_core.nodule.model import DetectsNodules, Proposal, Voxel
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.progress import Progress, ignore_progress

BATCH_SIZE = 8
MAX_CANDIDATE_COUNT = 400
MIN_SEPARATION_MM = 3
LIKELY_CONFIDENCE = 0.5
MIN_REGION_FRACTION = 0.3
PROGRESS_MESSAGE = "Searching for nodules"


class NotSearchableError(LungCADError):
    """The slices are too thick or too far apart for a nodule to be told from a vessel."""


@dataclass(frozen=True, eq=False)
class Detection:
    """A possible nodule. `confidence` is the probability that it is one, not that it is a cancer."""

    centre_lps: Point
    diameter_mm: float
    """A 3D size. `assess_nodule` at the centre gives the axes that guidelines take."""
    confidence: float
    outline: Outline | None = field(default=None, repr=False)
    """On `scan.axial`. None for a candidate that was rejected before segmentation."""


def check_searchable(scan: Scan) -> None:
    axial = scan.axial
    if (thickness := get_thickness_mm(scan) or 0) > MAX_SLICE_MM:
        cause = f"its slices are {thickness:g} mm thick"
    elif (axial.gaps & ~axial.holes).any():
        cause = "its slices are gapped"
    elif not any(is_in_volume(axial, index) for index in range(0, len(axial.hu), 4)):
        cause = "it has too few slices, or they lie too far apart"
    else:
        return
    raise NotSearchableError(
        f"The scan cannot be searched for nodules: {cause}. Use contiguous slices of 5 mm or less, or mark the nodules."
    )


def detect_nodules(
    scan: Scan,
    lung_mask: np.ndarray | PathLike | None = None,
    min_confidence: float | None = None,
    model: ModelChoice[DetectsNodules] = None,
    progress: Progress = ignore_progress,
) -> list[Detection]:
    """The nodules and masses in or at the lungs, the most confident first.

    `min_confidence` is by default the model's cut-off; 0 gives every candidate. `lung_mask` replaces our lungs.
    """
    scan = orient_by_anatomy(scan)
    loaded = load_model(model, "nodule")
    if not can_detect(loaded):
        raise LungCADError(f"The model {loaded.card.name} cannot search a scan. Use the model called nodule.")
    check_searchable(scan)
    return run_detector(scan, _resolve_lung_mask(scan, lung_mask), loaded, min_confidence, progress)


def can_detect(model: object) -> bool:
    """Whether a loaded nodule model has a detection network."""
    return isinstance(model, DetectsNodules)


def run_detector(
    scan: Scan,
    lungs: np.ndarray | None,
    model: DetectsNodules,
    min_confidence: float | None = None,
    progress: Progress = ignore_progress,
) -> list[Detection]:
    """The detection stage, for an oriented scan, its lung mask (None without lung) and a loaded model."""
    threshold = model.card.settings["min_confidence"] if min_confidence is None else min_confidence
    if not 0 <= threshold <= 1:
        raise LungCADError(f"{min_confidence} is not a confidence. Give a number from 0 to 1.")
    check_searchable(scan)
    if lungs is None or not lungs.any():
        raise NoLungError("This CT shows no lung that LungCAD can find. Give a chest CT, or your own lung mask.")
    axial = scan.axial
    progress(0, PROGRESS_MESSAGE)
    candidates = model.find_candidates(axial, scan.to_axial(lungs))[:MAX_CANDIDATE_COUNT]
    proposals: list[Proposal] = []
    for batch in batched(candidates, BATCH_SIZE):
        progress(0.5 + 0.5 * len(proposals) / len(candidates), PROGRESS_MESSAGE)
        proposals += model.verify_candidates(axial, batch, threshold)
    detections = []
    for proposal in _suppress_overlaps([proposal for proposal in proposals if proposal.confidence >= threshold]):
        left, posterior, superior = axial.point_at(convert_position_to_index(axial, proposal.position_mm)).tolist()
        diameter_mm = round(proposal.diameter_mm, 1)
        detections.append(Detection((left, posterior, superior), diameter_mm, proposal.confidence, proposal.outline))
    progress(1, PROGRESS_MESSAGE)
    return sorted(detections, key=lambda detection: -detection.confidence)


def segment_mass(axial: Scan, voxel: Voxel, model: DetectsNodules, region: Outline | None = None) -> Outline | None:
    """Return the lesion at `voxel`, as a click there gives it.

    If that explains little of the airless `region`, return the model's segmentation of the region as a whole, whose
    confidence may be low.
    """
    clicked = model.segment_click(axial, voxel)
    if region is None or (clicked and clicked.mask.sum() >= MIN_REGION_FRACTION * region.mask.sum()):
        return clicked
    outlines = [outline for outline in (model.segment_region(axial, region), clicked) if outline]
    return max(outlines, key=lambda outline: min(outline.confidence or 0, LIKELY_CONFIDENCE), default=None)


def _suppress_overlaps(proposals: list[Proposal]) -> list[Proposal]:
    """Drop each proposal whose centre lies in a better one. A likely mass precedes any spot within it."""

    def get_priority(proposal: Proposal) -> tuple[float, float]:
        return min(proposal.confidence, LIKELY_CONFIDENCE), proposal.diameter_mm

    accepted: list[Proposal] = []
    for proposal in sorted(proposals, key=get_priority, reverse=True):
        if not any(
            math.dist(other.position_mm, proposal.position_mm) < MIN_SEPARATION_MM
            or (other.contains_position and other.contains_position(proposal.position_mm))
            for other in accepted
        ):
            accepted.append(proposal)
    return accepted


def _resolve_lung_mask(scan: Scan, mask: np.ndarray | PathLike | None) -> np.ndarray:
    if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == scan.hu.shape and mask.any():
        return mask  # Its sides need not be told apart.
    return predict_lungs(scan, load_model(None, "lungs")) if mask is None else load_user_anatomy(scan, mask).lungs
