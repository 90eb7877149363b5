"""Segmenting and rating a nodule on slices without depth: the 2D ensemble, a vessel classifier and limits by size."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit, logit

from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix
from lungcad_core.nodule.model import Rating, Voxel
from lungcad_core.nodule.rating.slice_features import compute_slice_features
from lungcad_core.nodule.rating.widest_slice import WidestSlice, extract_widest_slice
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.slices.ensemble import SliceEnsembleModel
from lungcad_core.nodule.slices.kernel_rater import TEXTURE, convert_outputs

DENSITY_RULE_FROM_MM = 10
MASS_RAMP_MM = (22, 38)
"""Over this range of the long axis, size takes over the suspicion and density takes over the texture."""
MAX_SUSPICION = 0.98
"""Readers rated too few masses to support a higher value."""


class SliceModel:
    def __init__(self, card: ModelCard, arrays: Arrays, device: torch.device) -> None:
        ensemble_card = replace(card, settings=card.settings["slices"])
        self.ensemble = SliceEnsembleModel.from_arrays(ensemble_card, select_by_prefix("slices", arrays), device)
        self.vessel_classifier = select_by_prefix("vessels", arrays)
        self.min_confidence = card.settings["least_on_a_slice"]

    def select_member(self, fold: int) -> Self:
        """Return the stage with only the ensemble's member that was trained without `fold`."""
        model = copy.copy(self)
        model.ensemble = self.ensemble.select_member(fold)
        return model

    def segment_click(self, axial: Scan, voxel: Voxel) -> Outline | None:
        outline = self.ensemble.segment_click(axial, voxel)
        if outline is None:
            return None
        confidence = self._classify_section(axial, outline)
        return replace(outline, confidence=confidence) if confidence >= self.min_confidence else None

    def rate_outline(self, axial: Scan, outline: Outline) -> Rating:
        section = extract_widest_slice(axial, outline)
        return build_limited_rating(self.ensemble.predict_outputs(section), section, self.ensemble.card.settings)

    def _classify_section(self, axial: Scan, outline: Outline) -> float:
        """Return the perceptron's probability that an outline on one slice is a nodule and not a vessel."""
        arrays = self.vessel_classifier
        network_logit = np.clip(logit(outline.confidence or 1), -9, 9)
        features = np.r_[compute_slice_features(extract_widest_slice(axial, outline)), network_logit / 2]
        hidden = np.maximum(np.einsum("i,ij", features, arrays["hidden"]) + arrays["hidden_bias"], 0)
        return float(expit(np.einsum("i,i", hidden, arrays["output"]) + arrays["output_bias"][0]))


def build_limited_rating(outputs: np.ndarray, section: WidestSlice, settings: dict[str, Any]) -> Rating:
    """Return the rating from kernel raters' `outputs`, which size and density replace where readers rated few."""
    mass_weight = float(np.interp(section.long_axis_mm, MASS_RAMP_MM, (0, 1)))
    hu = section.hu[section.mask]
    outputs[:, TEXTURE] += mass_weight * (np.interp(np.median(hu), (-600, -100), (1.5, 5)) - outputs[:, TEXTURE])
    if section.long_axis_mm >= DENSITY_RULE_FROM_MM:
        outputs[:, TEXTURE] = outputs[:, TEXTURE].clip(max=np.interp(np.percentile(hu, 95), (-550, -350), (2, 5)))
    rating = convert_outputs(outputs, settings)
    suspicions = np.minimum([rating.suspicion, *rating.suspicion_range], MAX_SUSPICION)
    suspicion, low, high = (suspicions + mass_weight * (MAX_SUSPICION - suspicions)).tolist()
    return replace(rating, suspicion=suspicion, suspicion_range=(low, high))
