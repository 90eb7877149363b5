"""A reader's quick corrections of an outline. Each takes a padded mask and the voxel size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.morphology import keep_largest_component
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.models import ModelChoice, load_model
from lungcad_core.nodule.assessment import measure_and_rate
from lungcad_core.nodule.result import Nodule
from lungcad_core.nodule.segmentation.outline import Outline

if TYPE_CHECKING:
    from lungcad_core.nodule.model import RatesNodules

CONNECTIVITY = 3
NEIGHBOURHOOD = ndimage.generate_binary_structure(3, CONNECTIVITY)
MARGIN_MM = 6
MIN_PROTRUSION_MM = 1.5
"""A protrusion shorter than this, or than two pixels, is part of the nodule."""
MAX_NECK_FRACTION = 0.9
"""An outline splits where it narrows to this fraction of the smaller part's width."""


def grow_mask(mask: np.ndarray, voxel_mm: Sequence[float]) -> list[np.ndarray]:
    """Dilate by one pixel, and into the next slice only if that is no farther."""
    return [_compute_depth_mm(~mask, voxel_mm) <= _get_step_mm(voxel_mm)]


def shrink_mask(mask: np.ndarray, voxel_mm: Sequence[float]) -> list[np.ndarray]:
    """Erode by as much as `grow_mask` adds, and keep the largest component."""
    if not (inner := _compute_depth_mm(mask, voxel_mm) > _get_step_mm(voxel_mm)).any():
        raise LungCADError("The outline is too small to shrink.")
    return [keep_largest_component(inner, CONNECTIVITY)]


def cut_vessel(mask: np.ndarray, voxel_mm: Sequence[float]) -> list[np.ndarray]:
    """Remove the longest of the protrusions that are much thinner than the nodule's body."""
    depth_mm = _compute_depth_mm(mask, voxel_mm)
    step_mm = _get_step_mm(voxel_mm)
    for fraction in (0.7, 0.85):
        radius_mm = fraction * depth_mm.max()
        core = keep_largest_component(depth_mm >= radius_mm, CONNECTIVITY)
        protrusion_mm = (_compute_depth_mm(~core, voxel_mm) - radius_mm) * mask
        if protrusion_mm.max() > max(MIN_PROTRUSION_MM, 2 * step_mm):
            protrusions, _ = ndimage.label(protrusion_mm > step_mm / 2, NEIGHBOURHOOD)
            return [
                keep_largest_component(mask & (protrusions != protrusions.flat[protrusion_mm.argmax()]), CONNECTIVITY)
            ]
    raise LungCADError("Nothing like a vessel stands out from this outline. Shrink it, or edit it yourself.")


def split_mask(mask: np.ndarray, voxel_mm: Sequence[float]) -> list[np.ndarray]:
    """Split in two at the narrowest point, keeping every voxel. The larger part comes first."""
    depth_mm = _compute_depth_mm(mask, voxel_mm)
    for level_mm in np.linspace(0, depth_mm.max(), 24, endpoint=False):
        cores = [
            core
            for core in _list_components(depth_mm > level_mm)
            if MAX_NECK_FRACTION * depth_mm[core].max() > level_mm
        ]
        cores = [core for core in cores if depth_mm[core].max() > max(0.3 * depth_mm.max(), _get_step_mm(voxel_mm))]
        if len(cores) > 1:
            is_first = _compute_depth_mm(~cores[0], voxel_mm) <= _compute_depth_mm(~cores[1], voxel_mm)
            return sorted((mask & is_first, mask & ~is_first), key=np.count_nonzero, reverse=True)
    raise LungCADError("This outline has no waist at which to split it. Edit it yourself.")


CORRECTIONS: dict[str, Callable[[np.ndarray, Sequence[float]], list[np.ndarray]]] = {
    "grow": grow_mask,
    "shrink": shrink_mask,
    "cut-vessel": cut_vessel,
    "split": split_mask,
}


def correct_outline(
    scan: Scan, nodule: Nodule, correction: str, model: ModelChoice[RatesNodules] = None
) -> list[Nodule]:
    """The nodule of this scan after "grow", "shrink" or "cut-vessel", or its two parts after "split", measured anew."""
    if correction not in CORRECTIONS:
        raise LungCADError(f"{correction!r} is not a correction. Choose from: {', '.join(CORRECTIONS)}.")
    axial = scan.axial
    loaded = load_model(model, "nodule")
    ends = [[span.start for span in nodule.box], [span.stop - 1 for span in nodule.box]]
    first, last = np.sort(np.rint(axial.index_at(scan.point_at(ends))).astype(int), axis=0)
    voxel_mm = float(axial.slice_widths_mm[first[0] : last[0] + 1].mean()), *axial.pixel_mm
    margins = np.ceil(MARGIN_MM / np.array(voxel_mm)).astype(int)
    before = np.minimum(margins, first)
    after = np.minimum(margins, np.subtract(axial.hu.shape, 1) - last)
    mask = np.pad(scan.to_axial(nodule.mask), np.column_stack([before, after]))
    outlines = (Outline.around(part, (first - before).tolist()) for part in CORRECTIONS[correction](mask, voxel_mm))
    corrected, *others = (measure_and_rate(scan, outline, loaded) for outline in outlines)
    parts = (replace(other, name=nodule.name and f"{nodule.name}b", detected=nodule.detected) for other in others)
    return [nodule.with_outline(corrected), *parts]


def _get_step_mm(voxel_mm: Sequence[float]) -> float:
    return 1.01 * max(voxel_mm[1:])


def _compute_depth_mm(mask: np.ndarray, voxel_mm: Sequence[float]) -> np.ndarray:
    """Return the distance from each voxel of the mask to the nearest one outside it."""
    return ndimage.distance_transform_edt(mask, voxel_mm)


def _list_components(mask: np.ndarray) -> list[np.ndarray]:
    """Return each connected component, by descending size."""
    labels, count = ndimage.label(mask, NEIGHBOURHOOD)
    return sorted((labels == label for label in range(1, count + 1)), key=np.count_nonzero, reverse=True)
