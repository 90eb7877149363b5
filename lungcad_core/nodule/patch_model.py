"""The nodule model: the candidate network, the verifier, the patch network, and a stage for slices without depth."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit

from lungcad_core.anatomy.lungs import segment_lungs
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, convert_index_to_position
from lungcad_core.imaging.scan import GAPPED_ABOVE_MM, Scan
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix, with_arrays
from lungcad_core.learning.models import load_model
from lungcad_core.learning.networks import get_device, prepare_3d_for_inference, prepare_for_inference
from lungcad_core.nodule.candidates import Candidate, CandidateNetwork, find_candidates, is_in_volume
from lungcad_core.nodule.dense_lung import segment_dense_lung
from lungcad_core.nodule.measurement.axes import SOLID_ABOVE_HU
from lungcad_core.nodule.measurement.composition import remove_vessels
from lungcad_core.nodule.measurement.solid_part import segment_dense_voxels
from lungcad_core.nodule.model import Proposal, Rating, Voxel, build_rating
from lungcad_core.nodule.patch_network import CLICK_STEP_MM, PATCH_SHAPE, PatchNetwork
from lungcad_core.nodule.patch_segmenter import Estimate, Patch, PatchSegmenter
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.slices.model import MAX_SUSPICION, SliceModel
from lungcad_core.nodule.verifier_network import MAX_STEP_MM, VerifierNetwork

METHOD = "patch"
MAX_CLICK_TOLERANCE_MM = 5.5
MAX_INITIAL_DIAMETER_MM = 55
"""The first patch at a click is too small to size a larger mass. Growing from below leaves out adjoining collapse."""
MIN_CANDIDATE_LOGIT = -2.0
MIN_REFINEMENT_LOGIT = 0.0
"""A candidate is segmented if the verifier's logit, before centring, is above this, or if it is too large for that."""
REJECTION_LOGIT = -4.0
"""Below this, a candidate or a click is not centred any further."""

type Settings = dict[str, Any]


class PatchModel:
    def __init__(self, card: ModelCard, arrays: Arrays, device: torch.device) -> None:
        self.card = card
        self.arrays = arrays
        self.device = device
        candidate_network = with_arrays(CandidateNetwork(), select_by_prefix("candidates", arrays))
        self.candidate_network = prepare_3d_for_inference(candidate_network, device)
        network = prepare_for_inference(with_arrays(PatchNetwork(), select_by_prefix("volume", arrays)))
        verifier = prepare_for_inference(with_arrays(VerifierNetwork(), select_by_prefix("verifier", arrays)))
        device_3d = get_device(self.candidate_network)
        self.segmenter = PatchSegmenter(network.to(device_3d), verifier.to(device_3d))

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> Self:
        return cls(card, arrays, device)

    @cached_property
    def slice_model(self) -> SliceModel:
        """Built on first use, since most exams have no isolated slices."""
        return SliceModel(self.card, self.arrays, self.device)

    def select_member(self, fold: int) -> Self:
        """Return the model with only the slice networks that were trained and calibrated without `fold`."""
        model = copy.copy(self)
        model.slice_model = self.slice_model.select_member(fold)
        return model

    def segment_click(self, axial: Scan, voxel: Voxel) -> Outline | None:
        if not is_in_volume(axial, voxel[0]):
            return self.slice_model.segment_click(axial, voxel)
        slices = _find_stack(axial, voxel[0])
        outline = _segment_at_click(self.segmenter, self.card.settings["volume"], axial, slices, voxel)
        return outline or segment_dense_lung(axial, voxel, self._segment_lungs)

    def rate_outline(self, axial: Scan, outline: Outline) -> Rating:
        index = _find_widest_slice(outline)
        if not is_in_volume(axial, index):
            rating = self.slice_model.rate_outline(axial, outline)
            return _add_solid_part(rating, axial, outline.mask & (axial.hu[outline.box] > SOLID_ABOVE_HU))
        rating = _rate_in_stack(self.segmenter, self.card.settings["volume"], axial, _find_stack(axial, index), outline)
        return _add_solid_part(rating, axial, segment_dense_voxels(axial, outline))

    def find_candidates(self, axial: Scan, lungs: np.ndarray) -> list[Candidate]:
        return find_candidates(self.candidate_network, axial, lungs, MIN_CANDIDATE_LOGIT)

    def verify_candidates(self, axial: Scan, candidates: Sequence[Candidate], min_confidence: float) -> list[Proposal]:
        segmenter = self.segmenter
        settings = self.card.settings["volume"]
        estimates = [Estimate(candidate.position_mm, candidate.diameter_mm) for candidate in candidates]
        grids = [segmenter.create_grid(axial, estimate) for estimate in estimates]
        proposals = []
        for estimate, grid, logit in zip(estimates, grids, segmenter.classify_grids(grids), strict=True):
            confidence = _compute_confidence(logit, settings)
            if logit > MIN_REFINEMENT_LOGIT or grid.step_mm > MAX_STEP_MM or confidence >= min_confidence > 0:
                proposals.append(_build_proposal(segmenter.refine_patch(axial, estimate, REJECTION_LOGIT), settings))
            else:
                proposals.append(Proposal(estimate.centre_mm, estimate.diameter_mm, confidence))
        return proposals

    def segment_region(self, axial: Scan, region: Outline) -> Outline | None:
        slices = _find_stack(axial, _find_widest_slice(region))
        stack = _select_slices(axial, slices)
        estimate = self.segmenter.measure_outline(stack, region.shift_slices(-slices.start))
        patch = self.segmenter.refine_patch(stack, estimate)
        outline = _create_outline(patch, self.card.settings["volume"]).shift_slices(slices.start)
        overlaps_region = (patch.mask_logits > 0).any() and (region.crop_to(outline.box) & outline.mask).any()
        return outline if overlaps_region else None

    def _segment_lungs(self, axial: Scan) -> np.ndarray:
        return segment_lungs(axial, load_model(None, "lungs", self.device.type)) > 0


def _build_proposal(patch: Patch, settings: Settings) -> Proposal:
    return Proposal(
        patch.estimate.centre_mm,
        patch.estimate.diameter_mm,
        _compute_confidence(patch.estimate.logit, settings),
        _create_outline(patch, settings),
        lambda position_mm: patch.compute_distance_mm(position_mm) <= patch.grid.step_mm / 2,
    )


def _segment_at_click(
    segmenter: PatchSegmenter, settings: Settings, axial: Scan, slices: slice, voxel: Voxel
) -> Outline | None:
    """Segment within `slices` of the scan."""
    stack = _select_slices(axial, slices)
    click_mm = convert_index_to_position(stack, (voxel[0] - slices.start, *voxel[1:]))
    min_tolerance_mm = max(1, axial.slice_widths_mm[voxel[0]] / 2)
    (located,) = segmenter.locate_lesions([VolumeGrid(stack, click_mm, CLICK_STEP_MM, PATCH_SHAPE)])
    located = replace(located, diameter_mm=min(located.diameter_mm, MAX_INITIAL_DIAMETER_MM))
    # If the first estimate leads to a neighbour, or to something large nearby, start again at the finest scale.
    for estimate in (located, Estimate(click_mm, 0)):
        patch = segmenter.refine_patch(stack, estimate, REJECTION_LOGIT)
        # A click just beside a clear nodule selects it; one beside a doubtful nodule does not.
        tolerance_mm = min(1.5 + 0.2 * patch.estimate.diameter_mm, MAX_CLICK_TOLERANCE_MM)
        tolerance_mm *= _compute_confidence(patch.estimate.logit, settings)
        is_clicked = patch.compute_distance_mm(click_mm) <= max(tolerance_mm, min_tolerance_mm)
        if is_clicked and patch.estimate.logit >= settings["min_click_logit"]:
            return _create_outline(patch, settings).shift_slices(slices.start)
        if is_clicked and patch.grid.step_mm < CLICK_STEP_MM:
            break
    return None


def _rate_in_stack(
    segmenter: PatchSegmenter, settings: Settings, axial: Scan, slices: slice, outline: Outline
) -> Rating:
    """Rate the part of `outline` within `slices`."""
    rated_slices = slice(max(slices.start, outline.box[0].start), min(slices.stop, outline.box[0].stop))
    box = (rated_slices, *outline.box[1:])
    rated = Outline(box, outline.crop_to(box)).shift_slices(-slices.start)
    outputs = segmenter.rate_outline(_select_slices(axial, slices), rated)
    _, calcification_logit, texture, spiculation = outputs.mean(0).tolist()
    slope, offset = settings["spiculation"]
    spiculation = slope * spiculation + offset
    rating = build_rating(outputs[:, 0], float(expit(calcification_logit)), texture, spiculation, settings)

    low, high = rating.suspicion_range
    suspicion = min(rating.suspicion, MAX_SUSPICION)
    return replace(rating, suspicion=suspicion, suspicion_range=(min(low, suspicion), high))


def _add_solid_part(rating: Rating, axial: Scan, dense: np.ndarray) -> Rating:
    """Return `rating` with the mask `dense`, less vessels, as its solid part, and a type that agrees with that."""
    solid_mask = remove_vessels(dense, axial.pixel_mm)
    if rating.type == "part-solid" and not solid_mask.any():
        # By definition it has a solid part. That is as thin as a vessel or, with no dense voxel, absent.
        return replace(rating, solid_mask=dense, type="part-solid" if dense.any() else "non-solid")
    return replace(rating, solid_mask=solid_mask)


def _find_stack(axial: Scan, slice_index: int) -> slice:
    """Return the slices that no wide gap separates from `slice_index`."""
    gap_indices = np.flatnonzero(axial.gaps & (axial.steps_mm > GAPPED_ABOVE_MM))
    start = gap_indices[gap_indices < slice_index].max(initial=-1) + 1
    stop = gap_indices[gap_indices >= slice_index].min(initial=len(axial.hu) - 1) + 1
    return slice(int(start), int(stop))


def _select_slices(axial: Scan, slices: slice) -> Scan:
    if slices.stop - slices.start == len(axial.hu):
        return axial
    return replace(axial, hu=axial.hu[slices], origins_lps=axial.origins_lps[slices])


def _find_widest_slice(outline: Outline) -> int:
    return outline.box[0].start + int(outline.mask.sum((1, 2)).argmax())


def _compute_confidence(logit: float, settings: Settings) -> float:
    slope, offset = settings["confidence"]
    return float(expit(slope * logit + offset))


def _create_outline(patch: Patch, settings: Settings) -> Outline:
    return patch.resample_outline(settings["mask_logit"], _compute_confidence(patch.estimate.logit, settings))
