"""Reads the nodule model format of 0.2.0: two 3D networks and a kernel ridge rater, and the stage for slices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from lungcad_core.imaging.resampling.volume_grid import CPU, convert_index_to_position
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix, with_arrays
from lungcad_core.learning.networks import prepare_3d_for_inference, prepare_for_inference
from lungcad_core.nodule.candidates import Candidate, CandidateNetwork, find_candidates, is_in_volume
from lungcad_core.nodule.dense_lung import segment_dense_lung
from lungcad_core.nodule.legacy.volume_features import compute_volume_features
from lungcad_core.nodule.legacy.volume_segmenter import VolumeSegmenter, compute_step_mm, extract_patch
from lungcad_core.nodule.model import Proposal, Rating, Voxel
from lungcad_core.nodule.rating.slice_features import compute_slice_features
from lungcad_core.nodule.rating.widest_slice import WidestSlice, extract_widest_slice
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.slices.ensemble import SliceEnsembleModel
from lungcad_core.nodule.slices.kernel_rater import CALCIFICATION, KernelRater
from lungcad_core.nodule.slices.model import SliceModel, build_limited_rating
from lungcad_core.nodule.verifier_network import MAX_HU, VerifierNetwork

LEVEL_COUNT = 3
MIN_CANDIDATE_LOGIT = -2.0
MIN_REFINEMENT_LOGIT = -1.0


class VolumeModel:
    """Searches, segments and rates in 3D. Scans without depth go to its slice model."""

    def __init__(self, card: ModelCard, arrays: Arrays, device: torch.device) -> None:
        self.card = card
        self.slice_model = SliceModel(card, arrays, device)
        candidate_network = with_arrays(CandidateNetwork(), select_by_prefix("candidates", arrays))
        self.candidate_network = prepare_3d_for_inference(candidate_network, device)
        network = prepare_for_inference(with_arrays(VerifierNetwork(), select_by_prefix("network", arrays)))
        self.segmenter = VolumeSegmenter(
            network.to(device if device.type == "cuda" else "cpu"), card.settings["confidence"]
        )
        self.rater = KernelRater.from_arrays(select_by_prefix("rater", arrays), "embedding")

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> Self:
        return cls(card, arrays, device)

    def select_member(self, fold: int) -> SliceEnsembleModel:
        return self.slice_model.ensemble.select_member(fold)

    def segment_click(self, axial: Scan, voxel: Voxel) -> Outline | None:
        if not is_in_volume(axial, voxel[0]):
            return self.slice_model.segment_click(axial, voxel)
        nodule = self.segmenter.segment_click(axial, voxel)
        return nodule or segment_dense_lung(axial, voxel, self.slice_model.ensemble.segment_lungs)

    def rate_outline(self, axial: Scan, outline: Outline) -> Rating:
        if not is_in_volume(axial, outline.box[0].start + len(outline.mask) // 2):
            return self.slice_model.rate_outline(axial, outline)
        section = extract_widest_slice(axial, outline)
        slice_outputs = self.slice_model.ensemble.predict_outputs(section)
        outputs = (slice_outputs + self._predict_volume_outputs(axial, outline, section)) / 2
        outputs[:, CALCIFICATION] = slice_outputs[:, CALCIFICATION]
        return build_limited_rating(outputs, section, self.card.settings)

    def find_candidates(self, axial: Scan, lungs: np.ndarray) -> list[Candidate]:
        return find_candidates(self.candidate_network, axial, lungs, MIN_CANDIDATE_LOGIT, LEVEL_COUNT)

    def verify_candidates(self, axial: Scan, candidates: Sequence[Candidate], min_confidence: float) -> list[Proposal]:
        segmenter = self.segmenter
        placements = [(candidate.position_mm, compute_step_mm(candidate.diameter_mm)) for candidate in candidates]
        proposals = []
        for candidate, initial_logit in zip(candidates, segmenter.predict_logits(axial, placements), strict=True):
            confidence = segmenter.compute_confidence(initial_logit)
            if initial_logit > MIN_REFINEMENT_LOGIT or confidence >= min_confidence > 0:
                patch = segmenter.refine_patch(axial, candidate.position_mm, candidate.diameter_mm)
                confidence = segmenter.compute_confidence(patch.logit)
                outline = segmenter.resample_outline(patch)
                proposals.append(Proposal(*patch.measure_mask(), confidence, outline, patch.contains_position))
            else:
                proposals.append(Proposal(candidate.position_mm, candidate.diameter_mm, confidence))
        return proposals

    def segment_region(self, axial: Scan, region: Outline) -> Outline | None:
        voxels = region.voxels
        slice_index, row, column = voxels[np.linalg.norm(voxels - voxels.mean(0), axis=1).argmin()].tolist()
        return self.segmenter.segment_click(axial, (slice_index, row, column))

    @torch.inference_mode()
    def _predict_volume_outputs(self, axial: Scan, outline: Outline, section: WidestSlice) -> np.ndarray:
        network = self.segmenter.network
        positions_mm = convert_index_to_position(axial, outline.voxels)
        diameter_mm = float(np.ptp(positions_mm, axis=0).mean()) + 1
        grid, hu = extract_patch(axial, positions_mm.mean(0), compute_step_mm(diameter_mm), CPU)
        volume_features = compute_volume_features(hu, grid.average_box(outline.crop_to(grid.box)), grid.step_mm)
        images = torch.stack([hu, hu.flip(1, 2)]).to(network.by_step.device)
        levels = network.encode(images, images.new_tensor([grid.step_mm] * 2))
        centres = levels[1][..., 2:6, 2:6, 2:6].mean((2, 3, 4)), levels[2][..., 1:3, 1:3, 1:3].mean((2, 3, 4))
        embedding = torch.cat([*centres, network.compute_embedding(levels)], 1).mean(0).cpu().numpy()
        if section.hu[section.mask].max() > MAX_HU:
            section = replace(section, hu=np.minimum(section.hu, MAX_HU))
        return self.rater.predict_outputs(np.r_[compute_slice_features(section), volume_features], embedding)
