"""The dense first stage of detection: every position in the lungs that may be a nodule or a mass."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.morphology import dilate_mask
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.networks import Convolution, apply_lung_window, get_device, to_channels_last

STEP_MM = 1.25
STRIDE = 4
FIELD = 24
"""The network has one output for every STRIDE cells, with a receptive field of FIELD cells."""
LEVEL_COUNT = 4
"""Each level of the image pyramid doubles the cell size. The last detects masses from 80 mm."""
LUNG_MARGIN_MM = 5
SLAB_STRIDES = 16
MIN_SEPARATION_MM = 4
UNSEARCHED_LOGIT = -99.0
MAX_SLICE_MM = 5.01
MIN_DEPTH_MM = 20


class CandidateNetwork(nn.Sequential):
    """Maps HU to a nodule's logit, and to the offset of its centre and the log of its diameter, both in strides.

    No convolution is padded, so a training patch and a whole lung give the same outputs.
    """

    def __init__(self) -> None:
        layers = ((1, 16, 4, 2), (16, 16, 3, 1), (16, 24, 3, 1), (24, 48, 3, 2), (48, 64, 3, 1), (64, 64, 1, 1))
        convolutions = (
            Convolution(inputs, outputs, size, 3, stride, False) for inputs, outputs, size, stride in layers
        )
        super().__init__(*convolutions, nn.Conv3d(64, 5, 1))

    def forward(self, hu: Tensor) -> Tensor:
        images = apply_lung_window(hu.clamp(min=-1024))[:, None].to(next(self.parameters()))
        return super().forward(to_channels_last(images)).float()


@dataclass(frozen=True)
class Candidate:
    position_mm: np.ndarray
    """As `volume_grid` defines positions."""
    diameter_mm: float
    logit: float


def is_in_volume(axial: Scan, slice_index: int) -> bool:
    """Return whether the slice lies in at least MIN_DEPTH_MM of contiguous slices, at most MAX_SLICE_MM apart."""
    breaks = np.flatnonzero(axial.gaps | (axial.steps_mm > MAX_SLICE_MM))
    first = breaks[breaks < slice_index].max(initial=-1) + 1
    last = breaks[breaks >= slice_index].min(initial=len(axial.hu) - 1)
    return bool(axial.positions_mm[last] - axial.positions_mm[first] >= MIN_DEPTH_MM)


@torch.inference_mode()
def find_candidates(
    network: CandidateNetwork, axial: Scan, lungs: np.ndarray, min_logit: float, level_count: int = LEVEL_COUNT
) -> list[Candidate]:
    """Return the candidates in or at `lungs`, an array like `axial.hu`, by descending logit."""
    grid = VolumeGrid.from_scan(axial, STEP_MM, find_bounding_box(lungs), LUNG_MARGIN_MM, STRIDE)
    hu = grid.downsample(axial.hu, get_device(network))
    corner_mm = grid.corner_mm
    lung = grid.sample_labels(lungs) > 0
    candidates: list[Candidate] = []
    for level in range(level_count):
        step_mm = STEP_MM * 2**level
        outputs = _run_near_lungs(network, hu, lung, with_margin=level == 0)
        candidates += _extract_peaks(outputs, corner_mm, step_mm, min_logit)
        if min(hu.shape) < 2 * STRIDE:
            break
        hu = functional.avg_pool3d(hu[None], 2)[0]
        lung = _halve_mask(lung)
        corner_mm = corner_mm + step_mm / 2
    return _suppress_duplicates(sorted(candidates, key=lambda candidate: -candidate.logit))


def _suppress_duplicates(candidates: list[Candidate]) -> list[Candidate]:
    """Drop each candidate that has the position and size of an earlier one."""
    positions_mm = np.array([candidate.position_mm for candidate in candidates])
    diameters_mm = np.array([candidate.diameter_mm for candidate in candidates])
    retained: list[int] = []
    for index in range(len(candidates)):
        separation_mm = np.maximum(np.minimum(diameters_mm[retained], diameters_mm[index]) / 2, MIN_SEPARATION_MM)
        is_near = np.linalg.norm(positions_mm[retained] - positions_mm[index], axis=1) < separation_mm
        is_similar = np.abs(np.log(diameters_mm[retained] / diameters_mm[index])) < np.log(2)
        if not (is_near & is_similar).any():
            retained.append(index)
    return [candidates[index] for index in retained]


def _halve_mask(mask: np.ndarray) -> np.ndarray:
    """Return whether each block of 2 × 2 × 2 cells holds any of `mask`."""
    mask = mask[:-1:2] | mask[1::2]
    mask = mask[:, :-1:2] | mask[:, 1::2]
    return mask[:, :, :-1:2] | mask[:, :, 1::2]


def _run_near_lungs(network: nn.Module, hu: Tensor, lung: np.ndarray, with_margin: bool) -> Tensor:
    """Return the network's outputs [5, ...], with UNSEARCHED_LOGIT away from the lungs."""
    near_lung = _halve_mask(_halve_mask(lung))
    if with_margin:
        # The centre of a nodule on the pleura or at the hilum may lie just outside the mask.
        near_lung = dilate_mask(near_lung, 1, box=True)
    is_searched = torch.from_numpy(near_lung)
    padding = (FIELD - STRIDE) // 2
    padded = functional.pad(hu[None], (padding,) * 6, "replicate")
    outputs = torch.full((5, *is_searched.shape), UNSEARCHED_LOGIT)
    for box in _cover_with_boxes(near_lung):
        input_box = [slice(STRIDE * span.start, STRIDE * span.stop + 2 * padding) for span in box]
        outputs[:, *box] = network(padded[:, *input_box])[0].cpu()
    outputs[0].masked_fill_(~is_searched, UNSEARCHED_LOGIT)
    return outputs


def _cover_with_boxes(mask: np.ndarray) -> Iterator[Box]:
    """Yield disjoint boxes that cover `mask`: in each slab, one for each run of columns, so one for each lung."""
    for start in range(0, len(mask), SLAB_STRIDES):
        slab = mask[start : start + SLAB_STRIDES]
        for (columns,) in ndimage.find_objects(ndimage.label(slab.any((0, 1)))[0]):
            planes, rows, _ = find_bounding_box(slab[..., columns])
            yield slice(start + planes.start, start + planes.stop), rows, columns


def _extract_peaks(outputs: Tensor, corner_mm: np.ndarray, step_mm: float, min_logit: float) -> list[Candidate]:
    logits = outputs[0]
    is_peak = (logits > min_logit) & (logits == functional.max_pool3d(logits[None], 3, 1, 1)[0])
    return [
        Candidate(
            corner_mm + step_mm * (STRIDE * (cell + output[1:4].clip(-1, 1)) + (STRIDE - 1) / 2),
            float(step_mm * STRIDE * np.exp(output[4].clip(-1, 2))),
            float(output[0]),
        )
        for cell, output in zip(is_peak.nonzero().numpy(), outputs[:, is_peak].T.numpy(), strict=True)
    ]
