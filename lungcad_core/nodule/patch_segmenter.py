"""Running the patch network and the verifier on a scan: centring on a lesion, segmenting it and rating it.

Scans are axial, and positions are those of `volume_grid`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import keep_largest_component
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, convert_index_to_position
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.patch_network import (
    PATCH_SHAPE,
    PATCH_SIDE,
    Encoding,
    PatchNetwork,
    compute_moments,
    compute_step_mm,
)
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.verifier_network import MASK_LOGIT, MAX_HU, MAX_STEP_MM, VerifierNetwork

MAX_PASS_COUNT = 7
CONVERGENCE_TOLERANCE_CELLS = 0.1
"""A patch is final once its mask's centre and radius agree with its own to within this."""
COMPONENT_LOGIT = -1.5
"""Cells above this logit that do not join the lesion at the centre are left out."""
MAX_LOGIT = 4.0
TUBE_LOGIT = -2.0
MIRRORED_AXES = (-3, -2)
"""The verifier sees a patch as it is, and mirrored along these axes."""

type Prediction = tuple[Tensor, Tensor]
"""For a batch of one patch: the logits of its mask, and the logit that it is centred on a lesion."""


@dataclass(frozen=True)
class Estimate:
    """Where a lesion is, how large it is, and the network's logit that it is one."""

    centre_mm: np.ndarray
    diameter_mm: float
    logit: float = 0.0


@dataclass(frozen=True, eq=False)
class Patch:
    """A segmented patch. `estimate` is measured on its mask."""

    grid: VolumeGrid
    mask_logits: np.ndarray
    estimate: Estimate

    def compute_distance_mm(self, position_mm: np.ndarray) -> float:
        """Return the distance from `position_mm` to the mask; infinite if that is empty."""
        cells_mm = np.argwhere(self.mask_logits > 0) * self.grid.step_mm + self.grid.corner_mm
        return float(np.linalg.norm(cells_mm - position_mm, axis=1).min(initial=np.inf)) - self.grid.step_mm / 2

    def resample_outline(self, threshold: float, confidence: float) -> Outline:
        """Return the voxels whose logit reaches `threshold`: at least one."""
        box = find_bounding_box(self.mask_logits >= min(COMPONENT_LOGIT, self.mask_logits.max()))
        slices, rows, columns = (
            slice(max(span.start - 1, 0), min(span.stop + 1, size))
            for span, size in zip(box, self.grid.shape, strict=True)
        )
        grid = self.grid.part((slices, rows, columns))
        logits = grid.up(torch.from_numpy(self.mask_logits[slices, rows, columns])).numpy()
        corner = [span.start for span in grid.box]
        return Outline.around(logits >= min(threshold, logits.max()), corner, confidence)


class PatchSegmenter:
    def __init__(self, network: PatchNetwork, verifier: VerifierNetwork) -> None:
        self.network = network
        self.verifier = verifier
        self.device = network.step_bias.device
        offsets = np.indices(PATCH_SHAPE) - (PATCH_SIDE - 1) / 2
        self.proximity = np.exp(-np.linalg.norm(offsets, axis=0) * 20 / PATCH_SIDE)

    def create_grid(self, scan: Scan, estimate: Estimate) -> VolumeGrid:
        step_mm = compute_step_mm(torch.tensor(estimate.diameter_mm)).item()
        return VolumeGrid(scan, estimate.centre_mm, step_mm, PATCH_SHAPE)

    @torch.inference_mode()
    def locate_lesions(self, grids: Sequence[VolumeGrid]) -> list[Estimate]:
        """Return the lesion at the centre of each grid, from the encoder alone."""
        location = self.network.locate_lesion(self._encode_grids(grids))
        logits, offsets_mm, diameters_mm = (tensor.cpu() for tensor in vars(location).values())
        return [
            Estimate(_get_centre_mm(grid) + offset_mm.numpy(), float(diameter_mm), float(logit))
            for grid, offset_mm, diameter_mm, logit in zip(grids, offsets_mm, diameters_mm, logits, strict=True)
        ]

    @torch.inference_mode()
    def classify_grids(self, grids: Sequence[VolumeGrid]) -> list[float]:
        """Return the verifier's logit that each grid is centred on a lesion."""
        hu, step_mm = self._resample_grids(grids)
        return self.verifier.compute_logits(self.verifier.encode(hu.clamp_(max=MAX_HU), step_mm)).tolist()

    @torch.inference_mode()
    def refine_patch(self, scan: Scan, estimate: Estimate, min_logit: float = -np.inf) -> Patch:
        """Return the patch that is centred on its own mask, so that `estimate` makes no difference to the result.

        A patch whose logit falls below `min_logit` is returned as it is.
        """
        for _ in range(MAX_PASS_COUNT):
            grid = self.create_grid(scan, estimate)
            encoding = self._encode_grids([grid])
            predictions = [(self.network.segment_lesion(encoding), self.network.locate_lesion(encoding).logit)]
            if is_verifiable := grid.step_mm <= MAX_STEP_MM:
                predictions.append(self._run_verifier(encoding, ()))
            patch = self._create_patch(grid, predictions)
            if patch.estimate.logit < min_logit:
                return patch
            next_step_mm = compute_step_mm(torch.tensor(patch.estimate.diameter_mm)).item()
            movement_mm = np.abs(patch.estimate.centre_mm - estimate.centre_mm).max()
            growth_mm = abs(next_step_mm - grid.step_mm) * PATCH_SIDE / 4
            if max(movement_mm, growth_mm) < CONVERGENCE_TOLERANCE_CELLS * grid.step_mm:
                break
            estimate = patch.estimate
        if not is_verifiable:
            return patch
        return self._create_patch(grid, [*predictions, self._run_verifier(encoding, MIRRORED_AXES)])

    def measure_outline(self, scan: Scan, outline: Outline) -> Estimate:
        """Return the centre and diameter of any outline, as `refine_patch` defines them."""
        ends = [[span.start for span in outline.box], [span.stop - 1 for span in outline.box]]
        ends_mm = convert_index_to_position(scan, ends)
        grid = self.create_grid(scan, Estimate(ends_mm.mean(0), 0.7 * np.ptp(ends_mm, axis=0).max()))
        return _measure_mask(
            grid, grid.average_box(outline.crop_to(grid.box)) * _find_imaged_planes(grid)[:, None, None]
        )

    @torch.inference_mode()
    def rate_outline(self, scan: Scan, outline: Outline) -> np.ndarray:
        """Return each head's outputs [head, RATING_NAMES]."""
        grid = self.create_grid(scan, self.measure_outline(scan, outline))
        mask = grid.average_box(outline.crop_to(grid.box)) * _find_imaged_planes(grid)[:, None, None]
        return self.network.rate_lesion(self._encode_grids([grid]), mask[None].to(self.device))[0].cpu().numpy()

    def _run_verifier(self, encoding: Encoding, mirrored_axes: tuple[int, ...]) -> Prediction:
        hu = encoding.hu.flip(mirrored_axes).clamp_(max=MAX_HU)
        levels = self.verifier.encode(hu, encoding.step_mm)
        mask_logits = self.verifier.compute_mask_logits(levels, hu).flip(mirrored_axes) - MASK_LOGIT
        return mask_logits, self.verifier.compute_logits(levels)

    def _create_patch(self, grid: VolumeGrid, predictions: Sequence[Prediction]) -> Patch:
        """Return the mean of `predictions`, with only the mask's central component."""
        mask_logits, lesion_logit = (torch.cat(tensors).mean(0) for tensors in zip(*predictions, strict=True))
        logit = lesion_logit.item()
        logits = mask_logits.cpu().numpy().clip(-MAX_LOGIT, MAX_LOGIT)
        is_imaged = _find_imaged_planes(grid).numpy()[:, None, None]
        central = keep_largest_component(logits > COMPONENT_LOGIT, weights=self.proximity * expit(logits) * is_imaged)
        logits = np.where(central, logits, np.minimum(logits, COMPONENT_LOGIT - 0.01))
        soft_mask = np.clip(0.5 - logits / (2 * COMPONENT_LOGIT), 0, 1) * is_imaged
        if is_tube(soft_mask):
            logit = min(logit, TUBE_LOGIT)
        return Patch(grid, logits, _measure_mask(grid, torch.from_numpy(soft_mask), logit))

    def _resample_grids(self, grids: Sequence[VolumeGrid]) -> tuple[Tensor, Tensor]:
        """Return the HU and the cell size of each grid."""
        hu = torch.stack([grid.downsample(grid.axial.hu, self.device) for grid in grids])
        return hu, torch.tensor([grid.step_mm for grid in grids], device=self.device)

    def _encode_grids(self, grids: Sequence[VolumeGrid]) -> Encoding:
        is_imaged = torch.stack([_find_imaged_planes(grid) for grid in grids]).to(self.device)
        return self.network.encode_patches(*self._resample_grids(grids), is_imaged)


def is_tube(soft_mask: np.ndarray) -> bool:
    """Return whether the mask is five times as long as it is wide, as a straight vessel is."""
    cell_indices = np.flatnonzero(soft_mask > 1e-6)
    if len(cell_indices) < 2:
        return False
    cells = np.unravel_index(cell_indices, soft_mask.shape)
    covariance = np.cov(cells, aweights=soft_mask.flat[cell_indices], bias=True)
    _, median_variance, max_variance = np.linalg.eigvalsh(covariance)
    return bool(max_variance > 5**2 * median_variance)


def _get_centre_mm(grid: VolumeGrid) -> np.ndarray:
    return grid.corner_mm + (np.array(grid.shape) - 1) / 2 * grid.step_mm


def _find_imaged_planes(grid: VolumeGrid) -> Tensor:
    """Return which planes of `grid` lie within the scan, whose end slices each extend by half their width."""
    margins_mm = np.maximum(grid.axial.slice_widths_mm[[0, -1]], grid.step_mm) / 2
    last_mm = grid.axial.steps_mm.sum()
    return torch.from_numpy((grid.cells[0] >= -margins_mm[0]) & (grid.cells[0] <= last_mm + margins_mm[1]))


def _measure_mask(grid: VolumeGrid, mask: Tensor, logit: float = 0.0) -> Estimate:
    moments = compute_moments(mask[None], torch.tensor([grid.step_mm]))
    return Estimate(_get_centre_mm(grid) + moments.offset_mm[0].numpy(), moments.diameter_mm.item(), logit)
