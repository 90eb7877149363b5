"""Searching a lobe for positions of ROIs: at random, or where a label array shows a pattern."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.flags import MIN_DENSE_HU, MIN_TISSUE_HU, ROI_BOX
from lungcad_core.annotation.placement import Corner, RoiCropper
from lungcad_core.ild.rois import ROI_SIZE
from lungcad_core.imaging.morphology import dilate_mask, find_bounding_box
from lungcad_core.patterns import PATTERNS

GRID_STEP = 3
"""Candidates lie on a grid with this step, in native pixels."""
LESION_MARGIN_STEPS = 2
MAX_SLICE_COUNT = 160
MAX_CANDIDATE_COUNT = 120
MIN_AERATED_FRACTION = 0.25
"""An ROI with less aerated lung may be liver, effusion or tumour that the lung mask includes."""
MIN_LOBE_FRACTION = 0.9
"""Honeycombing lies directly under the pleura, so a pattern's ROI may extend slightly beyond its lobe."""
MIN_PATTERN_FRACTION = 0.5
TYPICAL_PATTERN_FRACTION = 0.9
"""Above this, a higher fraction is no advantage, so that proposals are spread over a large region."""
MIN_REPAINTED_FRACTION = 0.2
CYSTIC_PATTERNS = ("emphysema", "honeycombing")
"""A tumour resembles any pattern but these, for which the flag "dense" is enough to avoid it."""


class Candidate(NamedTuple):
    corner: Corner
    score: float


class _LobeGrid:
    """The candidate positions within the bounding box of a lobe or, for the lobe "", of both lungs."""

    def __init__(self, cropper: RoiCropper, lobe: str, slice_stride: int) -> None:
        assert cropper.anatomy
        self._scan = cropper.recorded_scan
        self._steps = (slice_stride, GRID_STEP, GRID_STEP)
        self.value = LOBES.index(lobe) + 1 if lobe else 0
        self.zones = cropper.anatomy.lungs if cropper.anatomy.lobes is None else cropper.anatomy.lobes
        self.window = (1, *(2 * np.rint(cropper.native_size / GRID_STEP / 2).astype(int) + 1))
        """The grid points that an ROI covers."""
        self._box: tuple[slice, ...] = (slice(0, None),) * 3
        grid_zones = self.sample_array(self.zones)
        mask = grid_zones == self.value if lobe else grid_zones > 0
        self._box = find_bounding_box(mask) or self._box
        self.lobe_fraction = self.average_mask(mask[self._box])
        self.hu = self.sample_array(self._scan.hu)

    def sample_array(self, array: np.ndarray) -> np.ndarray:
        """Return the values of an array like `scan.hu` at the grid points."""
        return self._scan.to_axial(array)[tuple(slice(None, None, step) for step in self._steps)][self._box]

    def average_mask(self, mask: np.ndarray) -> np.ndarray:
        """Return the fraction of each position's ROI that a sampled mask covers."""
        return ndimage.uniform_filter(mask.astype(np.float32), self.window, mode="constant")

    def convert_to_corners(self, indices: np.ndarray) -> np.ndarray:
        centres = (indices + np.array([span.start for span in self._box])) * self._steps
        return centres - (0, ROI_SIZE // 2, ROI_SIZE // 2)


class CandidateSearch:
    """Finds ROI positions in one scan. The result depends only on the scan, the arguments and `used_corners`.

    No candidate overlaps an ROI at one of `used_corners`, and only those of CYSTIC_PATTERNS may touch
    `lesion_mask`, an array like `scan.hu`.
    """

    def __init__(
        self, cropper: RoiCropper, used_corners: Sequence[Corner] = (), lesion_mask: np.ndarray | None = None
    ) -> None:
        self._cropper = cropper
        self._lesion_mask = lesion_mask
        self.used_corners = list(used_corners)
        self._slice_stride = 1 + len(cropper.axial.hu) // MAX_SLICE_COUNT

    def iter_random_corners(self, lobe: str) -> Iterator[Corner]:
        """Yield, in random order, ROIs that lie wholly inside the lobe, are partly aerated and have no flag."""
        grid = _LobeGrid(self._cropper, lobe, self._slice_stride)
        is_eligible = (grid.lobe_fraction > 0.999) & ~self._find_lesion_overlaps(grid)
        is_eligible &= grid.average_mask(grid.hu < MIN_TISSUE_HU) >= MIN_AERATED_FRACTION
        for candidate in self._iter_candidates(grid, is_eligible, np.zeros(is_eligible.shape)):
            lobe_values = self._cropper.crop_labels(grid.zones, candidate.corner)[ROI_BOX]
            if (lobe_values == grid.value).all() and not self._cropper.find_flags(candidate.corner):
                yield candidate.corner

    def find_pattern_candidates(self, lobe: str, labels: np.ndarray, patterns: Iterable[str]) -> dict[str, Candidate]:
        """Return for each of `patterns` a typical ROI in the lobe, if the map `labels` shows one."""
        grid = _LobeGrid(self._cropper, lobe, self._slice_stride)
        grid_labels = grid.sample_array(labels)
        overlaps_lesion = self._find_lesion_overlaps(grid)
        candidates = {}
        for pattern in patterns:
            mask = grid_labels == PATTERNS.index(pattern) + 1
            if not mask.any():
                continue
            fraction = grid.average_mask(mask)
            is_eligible = (fraction >= MIN_PATTERN_FRACTION) & (grid.lobe_fraction >= MIN_LOBE_FRACTION)
            if pattern not in CYSTIC_PATTERNS:
                is_eligible &= ~overlaps_lesion
            scores = np.minimum(fraction, TYPICAL_PATTERN_FRACTION) + 2 * (grid.lobe_fraction - 1)
            allowed_flags = {"dense"}  # The pleura cannot be told from consolidation, so it must be clear of it.
            if pattern != "consolidation":
                allowed_flags = {"pleura"}
                scores -= grid.average_mask(grid.hu > MIN_DENSE_HU)
            for candidate in self._iter_candidates(grid, is_eligible, scores):
                if allowed_flags.issuperset(self._cropper.find_flags(candidate.corner)):
                    candidates[pattern] = candidate
                    break
        return candidates

    def find_region_candidate(self, lobe: str, mask: np.ndarray) -> Candidate | None:
        """Return the ROI in the lobe, or for "" in the lungs, that `mask` covers best, whatever its flags."""
        grid = _LobeGrid(self._cropper, lobe, slice_stride=1)
        fraction = grid.average_mask(grid.sample_array(mask) > 0)
        is_eligible = (fraction >= MIN_REPAINTED_FRACTION) & (grid.lobe_fraction > 0.5)
        return next(self._iter_candidates(grid, is_eligible, fraction + grid.lobe_fraction, jitter=0), None)

    def _find_lesion_overlaps(self, grid: _LobeGrid) -> np.ndarray:
        """Return the positions whose ROI touches a lesion or its margin."""
        if self._lesion_mask is None:
            return np.zeros(grid.hu.shape, bool)
        radius = np.array(grid.window) // 2 + (0, LESION_MARGIN_STEPS, LESION_MARGIN_STEPS)
        return dilate_mask(grid.sample_array(self._lesion_mask) > 0, radius, box=True)

    def _iter_candidates(
        self, grid: _LobeGrid, is_eligible: np.ndarray, scores: np.ndarray, jitter: float = 0.05
    ) -> Iterator[Candidate]:
        """Yield eligible positions in descending order of their score plus a random value below `jitter`."""
        rng = np.random.default_rng([len(self.used_corners), grid.value, int(self._cropper.scan.fingerprint, 16)])
        corners = grid.convert_to_corners(np.argwhere(is_eligible))
        scores = scores[is_eligible]
        is_free = np.ones(len(corners), bool)
        for used_corner in self.used_corners:
            is_free &= (np.abs(corners - used_corner) >= (1, *self._cropper.native_size)).any(1)
        order = np.argsort(-scores - jitter * rng.random(len(scores)))
        candidates = (
            Candidate(tuple(corners[index].tolist()), float(scores[index])) for index in order[is_free[order]]
        )
        return islice(self._skip_duplicates(candidates), MAX_CANDIDATE_COUNT)

    def _skip_duplicates(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """Skip near-duplicates of earlier candidates, which would fail the same checks."""
        seen_cells = set()
        for candidate in candidates:
            plane, top, left = candidate.corner
            cell = (plane, top // (2 * GRID_STEP), left // (2 * GRID_STEP))
            if cell not in seen_cells and self._cropper.is_inside_scan(candidate.corner):
                seen_cells.add(cell)
                yield candidate
