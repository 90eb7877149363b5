"""An ensemble of 2D networks, each with a kernel ridge rater. Alone, it is the nodule model format of 0.1.0."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from lungcad_core.anatomy.lungs import segment_lungs
from lungcad_core.imaging.resampling.windows import Window
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix, with_arrays
from lungcad_core.learning.models import load_model
from lungcad_core.learning.networks import UNet, prepare_for_inference
from lungcad_core.nodule.model import Rating, Voxel
from lungcad_core.nodule.rating.slice_features import compute_slice_features
from lungcad_core.nodule.rating.widest_slice import WidestSlice, extract_widest_slice
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.slices.kernel_rater import KernelRater, convert_outputs
from lungcad_core.nodule.slices.networks import CLICK_SIZE, CLICK_STEPS_MM, build_click_input
from lungcad_core.nodule.slices.segmenter import SliceSegmenter

MASS_RAMP_MM = (30, 40)
MIN_MASS_SUSPICION = 0.79


@dataclass(frozen=True)
class Member:
    """The networks and the rater that were trained without one fold of patients."""

    click_network: UNet
    stack_network: UNet
    rater: KernelRater

    @classmethod
    def from_arrays(cls, arrays: Arrays, device: torch.device) -> Self:
        click_network = with_arrays(UNet(4, 2, (16, 32, 64, 96)), select_by_prefix("click", arrays))
        stack_network = with_arrays(UNet(7, 1, (16, 32, 48)), select_by_prefix("stack", arrays))
        return cls(
            prepare_for_inference(click_network).to(device),
            prepare_for_inference(stack_network).to(device),
            KernelRater.from_arrays(select_by_prefix("rater", arrays), "look"),
        )

    @torch.inference_mode()
    def compute_embedding(self, section: WidestSlice) -> np.ndarray:
        """Return the click network's decoder features at the centre of the mask."""
        row, column = np.argwhere(section.mask).mean(0)
        window = Window((row, column), section.pixel_mm, CLICK_STEPS_MM[0], CLICK_SIZE)
        image = build_click_input(window.sample(section.hu[None])[0], window.step_mm)
        images = torch.stack([image, image.flip(1, 2)]).to(next(self.click_network.parameters()).device)
        coarse, _, fine = self.click_network.decode(self.click_network.encode(images), finest=1)
        centres = coarse[..., 2:4, 2:4], fine[..., 8:16, 8:16]
        return torch.cat([centre.mean((0, 2, 3)) for centre in centres]).cpu().numpy()


class SliceEnsembleModel:
    """Segments and rates from a click. It cannot search."""

    def __init__(self, card: ModelCard, members: list[Member], device: torch.device) -> None:
        self.card = card
        self.members = members
        self.device = device
        self.segmenter = SliceSegmenter(
            [member.click_network for member in members],
            [member.stack_network for member in members],
            self.segment_lungs,
        )

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> Self:
        folds = [str(settings["fold"]) for settings in card.settings["members"]]
        return cls(card, [Member.from_arrays(select_by_prefix(fold, arrays), device) for fold in folds], device)

    def select_member(self, fold: int) -> Self:
        """Return the member that was trained without `fold`, with a calibration from the other folds."""
        index = [settings["fold"] for settings in self.card.settings["members"]].index(fold)
        settings = self.card.settings["members"][index]
        card = replace(self.card, settings=settings | {"members": [settings]})
        return type(self)(card, [self.members[index]], self.device)

    def segment_click(self, axial: Scan, voxel: Voxel) -> Outline | None:
        return self.segmenter.segment_click(axial, voxel)

    def rate_outline(self, axial: Scan, outline: Outline) -> Rating:
        section = extract_widest_slice(axial, outline)
        rating = convert_outputs(self.predict_outputs(section), self.card.settings)
        min_suspicion = float(np.interp(section.long_axis_mm, MASS_RAMP_MM, (0, MIN_MASS_SUSPICION)))
        low, high = rating.suspicion_range
        suspicion = max(rating.suspicion, min_suspicion)
        return replace(rating, suspicion=suspicion, suspicion_range=(low, max(high, min_suspicion)))

    def predict_outputs(self, section: WidestSlice) -> np.ndarray:
        """Return [member, output]."""
        features = compute_slice_features(section)
        return np.array(
            [member.rater.predict_outputs(features, member.compute_embedding(section)) for member in self.members]
        )

    def segment_lungs(self, axial: Scan) -> np.ndarray:
        """Return the boolean lung mask that these formats consult for masses, computed on the model's device."""
        return segment_lungs(axial, self._lung_model) > 0

    @cached_property
    def _lung_model(self) -> Any:
        return load_model(None, "lungs", self.device.type)
