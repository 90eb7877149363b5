"""0.2.0's 3D segmentation from a click. Scans are axial, and positions are those of `volume_grid`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from lungcad_core.imaging.morphology import keep_largest_component
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, convert_index_to_position
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.networks import get_device
from lungcad_core.nodule.model import Voxel
from lungcad_core.nodule.patch_segmenter import is_tube
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.verifier_network import MASK_LOGIT, MAX_HU, MAX_STEP_MM, VerifierNetwork

SIZE = 32
MIN_STEP_MM = 0.75
CLICK_STEPS_MM = (MIN_STEP_MM, 1.6, 3.6)
FLIPS = ((), (1, 2), (1, 3), (2, 3))
CONVERGENCE_TOLERANCE_CELLS = 0.12
MAX_ITERATION_COUNT = 6
MIN_CLICK_LOGIT = -1.0
COMPONENT_LOGIT = -1.5
CELLS = np.indices((SIZE,) * 3, np.float32).reshape(3, -1)

type Placement = tuple[np.ndarray, float]
"""A patch's centre and cell size, in millimetres."""


def compute_step_mm(diameter_mm: float) -> float:
    return min(max(diameter_mm / 15, MIN_STEP_MM), MAX_STEP_MM)


def extract_patch(
    axial: Scan, centre_mm: np.ndarray, step_mm: float, device: torch.device
) -> tuple[VolumeGrid, Tensor]:
    grid = VolumeGrid(axial, centre_mm, step_mm, (SIZE,) * 3)
    return grid, grid.downsample(axial.hu, device).clamp_(max=MAX_HU)


@dataclass(frozen=True, eq=False)
class Patch:
    """The network's outputs for one grid."""

    grid: VolumeGrid
    mask_logits: np.ndarray
    logit: float

    @property
    def weights(self) -> np.ndarray:
        """The soft mask, flattened."""
        return np.clip(self.mask_logits / 3 + 0.5, 0, 1).ravel() + 1e-9

    @property
    def is_tube(self) -> bool:
        return is_tube(self.weights.reshape(self.mask_logits.shape))

    def measure_mask(self) -> tuple[np.ndarray, float]:
        """Return the mask's centre and diameter in millimetres."""
        weights = self.weights
        centre = np.einsum("ij,j", CELLS, weights) / weights.sum()
        variances = np.einsum("ij,j->i", (CELLS - centre[:, None]) ** 2, weights) / weights.sum()
        diameter = (np.sqrt(20 * variances.max()) + np.cbrt(6 / np.pi * weights.sum())) / 2
        return self.grid.corner_mm + centre * self.grid.step_mm, float(diameter * self.grid.step_mm)

    def contains_position(self, position_mm: np.ndarray, tolerance_mm: float = 0) -> bool:
        offsets_mm = np.argwhere(self.mask_logits > 0) * self.grid.step_mm + self.grid.corner_mm - position_mm
        return bool((np.linalg.norm(offsets_mm, axis=1) <= tolerance_mm + self.grid.step_mm).any())


@dataclass(frozen=True)
class VolumeSegmenter:
    """Moves and scales a patch until it is centred on its own mask."""

    network: VerifierNetwork
    calibration: Sequence[float]

    def segment_click(self, scan: Scan, voxel: Voxel) -> Outline | None:
        click_mm = convert_index_to_position(scan, voxel)
        finest, *coarser = self.predict_patches(scan, [(click_mm, step_mm) for step_mm in CLICK_STEPS_MM])
        # A coarse patch counts only for what is too large for a finer one, and then takes precedence.
        initial_patches = [finest, *(patch for patch in coarser if patch.measure_mask()[1] > 8 * patch.grid.step_mm)]
        initial_patches.sort(key=lambda patch: (min(patch.logit, 1.5), patch.grid.step_mm), reverse=True)
        for initial in initial_patches:
            if initial.logit < MIN_CLICK_LOGIT - 2.5:
                return None
            patch = self.refine_patch(scan, *initial.measure_mask())
            tolerance_mm = self.compute_confidence(patch.logit) * min(1.5 + 0.2 * patch.measure_mask()[1], 5.5)
            tolerance_mm = max(tolerance_mm, scan.slice_widths_mm[voxel[0]] / 2)
            if patch.contains_position(click_mm, tolerance_mm):
                break
        else:  # Every patch has moved to a neighbour, or along a vessel.
            patch = patch if patch.is_tube else finest
        is_accepted = patch.logit > MIN_CLICK_LOGIT and patch.contains_position(click_mm, tolerance_mm)
        return self.resample_outline(patch) if is_accepted else None

    def refine_patch(self, scan: Scan, centre_mm: np.ndarray, diameter_mm: float) -> Patch:
        for _ in range(MAX_ITERATION_COUNT):
            step_mm = compute_step_mm(diameter_mm)
            previous_centre_mm = centre_mm
            centre_mm, diameter_mm = self.predict_patches(scan, [(centre_mm, step_mm)])[0].measure_mask()
            growth_mm = SIZE / 8 * abs(compute_step_mm(diameter_mm) - step_mm)
            if max(np.abs(centre_mm - previous_centre_mm).max(), growth_mm) < CONVERGENCE_TOLERANCE_CELLS * step_mm:
                break
        (patch,) = self.predict_patches(scan, [(centre_mm, compute_step_mm(diameter_mm))], FLIPS)
        return replace(patch, logit=min(patch.logit, 2 * MIN_CLICK_LOGIT)) if patch.is_tube else patch

    @torch.inference_mode()
    def predict_patches(
        self, scan: Scan, placements: Sequence[Placement], flips: Sequence[tuple[int, ...]] = ((),)
    ) -> list[Patch]:
        """Return the patch at each placement, averaged over `flips`."""
        grids, images = zip(
            *(extract_patch(scan, *placement, get_device(self.network)) for placement in placements), strict=True
        )
        hu = torch.cat([torch.stack(images).flip(axes) for axes in flips])
        levels = self.network.encode(hu, hu.new_tensor([step_mm for _, step_mm in placements] * len(flips)))
        embedding = self.network.compute_embedding(levels).unflatten(0, (len(flips), -1)).mean(0)
        chunks = self.network.compute_mask_logits(levels, hu).chunk(len(flips))
        mask_logits = torch.stack([chunk.flip(axes) for chunk, axes in zip(chunks, flips, strict=True)]).mean(0)
        logits = self.network.judge(embedding)[:, 0].tolist()
        return [
            Patch(grid, _keep_central_component(cells), logit)
            for grid, cells, logit in zip(grids, mask_logits.cpu().numpy(), logits, strict=True)
        ]

    @torch.inference_mode()
    def predict_logits(self, scan: Scan, placements: Sequence[Placement]) -> list[float]:
        hu = torch.stack([extract_patch(scan, *placement, get_device(self.network))[1] for placement in placements])
        levels = self.network.encode(hu, hu.new_tensor([step_mm for _, step_mm in placements]))
        return self.network.compute_logits(levels).tolist()

    def compute_confidence(self, logit: float) -> float:
        return float(expit(self.calibration[0] * logit + self.calibration[1]))

    def resample_outline(self, patch: Patch) -> Outline:
        logits = patch.grid.up(torch.from_numpy(patch.mask_logits).clamp(-4, 4)).numpy()
        corner = [span.start for span in patch.grid.box]
        return Outline.around(logits >= min(logits.max(), MASK_LOGIT), corner, self.compute_confidence(patch.logit))


def _keep_central_component(logits: np.ndarray) -> np.ndarray:
    proximity = np.exp(-np.linalg.norm(CELLS - (SIZE - 1) / 2, axis=0) / 1.5).reshape(logits.shape)
    central = keep_largest_component(logits > COMPONENT_LOGIT, weights=proximity * expit(logits))
    return np.where(central, logits, np.minimum(logits, COMPONENT_LOGIT))
