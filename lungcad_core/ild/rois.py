"""Regions of interest (ROIs): 30 × 30 axial pixels, stored with a margin of context."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.scan import Scan

ROI_SIZE = 30
CONTEXT_SIZE = 96
ROI_SPAN = slice((CONTEXT_SIZE - ROI_SIZE) // 2, (CONTEXT_SIZE + ROI_SIZE) // 2)
"""The rows, and the columns, of the ROI within its context."""

UNKNOWN_GROUPS = {"scanner": "Unknown scanner", "site": "Unknown site", "kernel": "Unknown kernel"}
"""For each way to group ROIs, the group of those that lack the value."""
UNKNOWN_PROPOSAL = "unknown"
PROPOSAL_METHODS = {
    "random": "at random",
    "least_sure": "where a model was least sure",
    "pattern": "where a model's map showed a pattern",
    "repainted": "where a reader had repainted the map",
}


def get_roi_corner(scan: Scan, point_lps: ArrayLike) -> tuple[int, int, int]:
    """Return the first (slice, row, column), in `scan.axial`, of the ROI whose pixel [15, 15] contains the point."""
    plane, row, column = scan.axial.voxel_at(point_lps)
    corner = np.array([row, column]) - ROI_SIZE // 2
    max_corner = np.array(scan.axial.hu.shape[1:]) - ROI_SIZE
    # The centre of an even-sized square is a pixel corner, so either adjacent pixel is accepted.
    if (corner < -1).any() or (corner > max_corner + 1).any() or (max_corner < 0).any():
        raise LungCADError("An ROI of 30 × 30 pixels at this point would run over the scan's edge. Move it inward.")
    top, left = np.clip(corner, 0, max_corner).tolist()
    return plane, top, left


def cut_roi(scan: Scan, point_lps: ArrayLike) -> np.ndarray:
    """Return the CONTEXT_SIZE square of axial pixels around the ROI at a point, reflected at the scan's edges."""
    plane, top, left = get_roi_corner(scan, point_lps)
    return with_context(scan.axial.hu[plane], top, left)


def with_context(hu: np.ndarray, top: int, left: int, size: int = CONTEXT_SIZE) -> np.ndarray:
    """Return the square of even `size` centred on the ROI at (top, left) of a 2D array, reflected at its edges."""
    start = np.array([top, left]) - (size - ROI_SIZE) // 2
    pad_before = np.maximum(-start, 0)
    pad_after = np.maximum(start + size - hu.shape, 0)
    rows, columns = (slice(max(first, 0), first + size) for first in start)
    return np.pad(as_hu(hu[rows, columns]), np.column_stack([pad_before, pad_after]), "reflect")


def resample_context(patch: np.ndarray, pixel_mm: ArrayLike, target_mm: float, is_mask: bool = False) -> np.ndarray:
    """Return a CONTEXT_SIZE square with pixels of `target_mm` and the same centre as the 2D `patch`.

    Images are interpolated with cubic splines, after anti-aliasing if their pixels grow. Masks use the nearest pixel.
    """
    from scipy import ndimage  # slow to import

    scale = target_mm / np.asarray(pixel_mm, float)
    offset = (np.subtract(patch.shape, 1) - scale * (CONTEXT_SIZE - 1)) / 2
    shape = (CONTEXT_SIZE, CONTEXT_SIZE)
    if is_mask:
        return ndimage.affine_transform(patch, scale, offset, shape, order=0, mode="mirror")
    smoothed = ndimage.gaussian_filter(np.maximum(patch, -1024).astype(np.float32), np.maximum(scale - 1, 0) / 2)
    return as_hu(ndimage.affine_transform(smoothed, scale, offset, shape, order=3, mode="mirror"))


def resample_contexts(contexts: np.ndarray, pixel_mm: np.ndarray, target_mm: float) -> np.ndarray:
    """Apply `resample_context` to contexts [n, 96, 96] with pixel sizes [n, 2]."""
    return np.stack([resample_context(*pair, target_mm) for pair in zip(contexts, pixel_mm, strict=True)])


def describe_size_range(pixel_mm: ArrayLike) -> str:
    """Return a sentence on the side length of ROIs with these pixel sizes, or "" if there are none."""
    sides_mm = ROI_SIZE * np.asarray(pixel_mm, float)
    if not sides_mm.size:
        return ""
    if round(sides_mm.min()) == round(sides_mm.max()):
        return f"ROIs are {sides_mm.max():.0f} mm wide."
    return f"ROIs are {sides_mm.min():.0f} to {sides_mm.max():.0f} mm wide."


def _create_empty_column() -> np.ndarray:
    return np.array([], str)


@dataclass(frozen=True)
class RoiSet:
    """Labelled ROIs for training or evaluation. Every field has one entry per ROI; omitted fields are unknown."""

    context: np.ndarray
    """HU [n, CONTEXT_SIZE, CONTEXT_SIZE]."""
    pixel_mm: np.ndarray
    """[n, 2]: between rows, and between columns."""
    labels: np.ndarray
    """Class names."""
    patients: np.ndarray
    scanners: np.ndarray
    sites: np.ndarray = field(default_factory=_create_empty_column)
    kernels: np.ndarray = field(default_factory=_create_empty_column)
    proposals: np.ndarray = field(default_factory=_create_empty_column)
    """A key of PROPOSAL_METHODS, "" for an ROI that a reader placed, or UNKNOWN_PROPOSAL."""

    def __post_init__(self) -> None:
        defaults = {"sites": UNKNOWN_GROUPS["site"], "kernels": UNKNOWN_GROUPS["kernel"], "proposals": UNKNOWN_PROPOSAL}
        for name, default in defaults.items():
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.full(len(self), default))

    def __len__(self) -> int:
        return len(self.context)

    @property
    def hu(self) -> np.ndarray:
        """The ROIs without their context, [n, 30, 30]."""
        return self.context[:, ROI_SPAN, ROI_SPAN]

    @property
    def fixed_pixel_mm(self) -> float | None:
        """The pixel size if all ROIs share it, and otherwise None."""
        sizes_mm = np.unique(self.pixel_mm)
        return float(sizes_mm[0]) if len(sizes_mm) == 1 else None

    def select_rows(self, rows: np.ndarray) -> RoiSet:
        """Return the ROIs at these indices, or where this boolean array is true."""
        return RoiSet(*(getattr(self, column.name)[rows] for column in fields(self)))

    def get_groups(self, group_by: str) -> np.ndarray:
        """Return each ROI's "scanner", "site" or "kernel"."""
        if group_by not in UNKNOWN_GROUPS:
            raise LungCADError(f"ROIs cannot be grouped by {group_by!r}. Choose one of: {', '.join(UNKNOWN_GROUPS)}.")
        return getattr(self, f"{group_by}s")

    def describe_selection(self) -> str:
        """Return sentences on how many ROIs were proposed and by which method, and on the range of their sizes."""
        counts = Counter(self.proposals.tolist())
        methods = [f"{counts[method]:,} {phrase}" for method, phrase in PROPOSAL_METHODS.items() if counts[method]]
        proposed_count = sum(counts[method] for method in PROPOSAL_METHODS)
        sentences = []
        if counts[UNKNOWN_PROPOSAL] < len(self):
            breakdown = f": {', '.join(methods)}" if methods else ""
            sentences.append(f"{proposed_count:,} of {len(self):,} ROIs were proposed by LungCAD{breakdown}.")
        if counts[UNKNOWN_PROPOSAL]:
            sentences.append(f"For {counts[UNKNOWN_PROPOSAL]:,} ROIs it is not recorded whether they were proposed.")
        return " ".join([*sentences, describe_size_range(self.pixel_mm)])
