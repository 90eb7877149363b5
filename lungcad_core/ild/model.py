"""Running a pattern network on ROIs and on slices."""

from __future__ import annotations

from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.ild.networks import ROI_WINDOW_SIDE, SIDE_MULTIPLE, STEP_MM, STRIDE, PatternNetwork
from lungcad_core.ild.rois import ROI_SIZE
from lungcad_core.imaging.resampling.slice_grid import Grid, as_tensor
from lungcad_core.imaging.resampling.windows import PixelSize
from lungcad_core.learning.devices import choose_dtype
from lungcad_core.learning.model_file import Arrays, ModelCard, serialize_network, with_arrays
from lungcad_core.learning.networks import prepare_for_inference, to_channels_last
from lungcad_core.patterns import PATTERNS

ROI_BATCH_SIZE = 64


class ClassifiesPatterns(Protocol):
    """What the map and an ROI's reading need of a model."""

    card: ModelCard

    def roi_probabilities(self, context: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray: ...

    def label_slices(self, hu: np.ndarray, lung: np.ndarray, pixel_mm: PixelSize) -> np.ndarray: ...


def compute_roi_weights(pixel_mm: np.ndarray) -> Tensor:
    """Return the weight of each cell of a centred window, for ROIs with these pixel pixel_sizes_mm [n, 2].

    The centre weighs most, so that the lung around a focus smaller than the ROI does not dominate the result.
    """
    cell_mm = STEP_MM * STRIDE
    distance_mm = np.abs(np.arange(ROI_WINDOW_SIDE // STRIDE) + 0.5 - ROI_WINDOW_SIDE / STRIDE / 2) * cell_mm
    half_side_mm = ROI_SIZE / 2 * pixel_mm.T[..., None]
    rows, columns = np.clip((half_side_mm - distance_mm) / cell_mm + 0.5, 0, 1) * np.exp(
        -2 * (distance_mm / half_side_mm) ** 2
    )
    return torch.from_numpy(rows[:, :, None] * columns[:, None]).float()


def pool_roi_scores(scores: Tensor, weights: Tensor) -> Tensor:
    """Return each class's log probability for whole ROIs: a mean over cells, weighted by their chance of being lung."""
    lung_probability = 1.02 - scores.softmax(1)[:, :1]
    pooled = (scores[:, 1:].softmax(1) * lung_probability * weights[:, None]).sum((2, 3))
    return (pooled / pooled.sum(1, keepdim=True)).clamp(min=1e-6).log()


def _resample_roi(context: np.ndarray, pixel_mm: PixelSize, device: torch.device) -> Tensor:
    """Return an ROI's context at the network's scale."""
    return Grid(context.shape, pixel_mm, STEP_MM, side=ROI_WINDOW_SIDE).downsample(as_tensor(context, device))


class PatternModel:
    """Runs the method "lungcad", which labels each slice alone: LungCAD 0.1's format and `train_from_scratch`'s."""

    architecture = PatternNetwork

    def __init__(self, card: ModelCard, network: PatternNetwork, device: torch.device) -> None:
        self.card = card
        self.network = network
        self.device = device
        self._float32_network = prepare_for_inference(network).to(device)
        self._fast_network = prepare_for_inference(network).to(device, choose_dtype(device))

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> Self:
        return cls(card, with_arrays(cls.architecture(len(card.classes)), arrays), device)

    def arrays(self) -> Arrays:
        return serialize_network(self.network)

    @torch.inference_mode()
    def roi_probabilities(self, context: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
        """[n, classes] for ROIs in their surroundings [n, 96, 96] with pixel pixel_sizes_mm [n, 2]."""
        probabilities = []
        for start in range(0, len(context), ROI_BATCH_SIZE):
            contexts = context[start : start + ROI_BATCH_SIZE]
            pixel_sizes_mm = np.asarray(pixel_mm[start : start + ROI_BATCH_SIZE], float)
            hu = torch.stack([_resample_roi(*roi, self.device) for roi in zip(contexts, pixel_sizes_mm, strict=True)])
            logits = self._float32_network(hu, torch.zeros_like(hu)).cpu()
            probabilities.append(pool_roi_scores(logits, compute_roi_weights(pixel_sizes_mm)).softmax(1))
        return torch.cat(probabilities).numpy().astype(float)

    @torch.inference_mode()
    def label_slices(self, hu: np.ndarray, lung: np.ndarray, pixel_mm: PixelSize) -> np.ndarray:
        """Pattern label values for axial slices; 0 outside `lung`, and in large vessels and airways."""
        grid = Grid(hu.shape, pixel_mm, STEP_MM, SIDE_MULTIPLE)
        return self.select_labels(self._fast_network(*self.prepare_inputs(grid, hu, lung)), grid) * lung

    def prepare_inputs(self, grid: Grid, hu: np.ndarray, lung: np.ndarray) -> tuple[Tensor, Tensor]:
        rows, columns = grid.find_nearest_pixels()
        outside = torch.from_numpy(~lung.take(rows, 1).take(columns, 2)).to(self.device).float()
        return grid.downsample(as_tensor(hu, self.device)), outside

    def select_labels(self, scores: Tensor, grid: Grid) -> np.ndarray:
        """Return the most probable label value at each pixel under `grid`."""
        class_indices = (
            functional.interpolate(to_channels_last(scores), scale_factor=2.0, mode="bilinear").max(1).indices
        )
        label_values = np.array([0, *(PATTERNS.index(name) + 1 for name in self.card.classes)], np.uint8)
        rows, columns = grid.nearest(class_indices.shape[1:])
        return label_values[class_indices.cpu().numpy()].take(columns, 2).take(rows, 1)
