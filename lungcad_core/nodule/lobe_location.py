"""The side of a nodule, and the lobes in which it may lie."""

from dataclasses import replace
from itertools import product

import numpy as np

from lungcad_core.anatomy.names import LOBES, SIDE_OF_LOBE, SIDES
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.guidelines.guidance import find_nodule_lobe
from lungcad_core.nodule.result import Nodule

ESTIMATED_FISSURE_ERROR_MM = 15
MIN_LOBE_FRACTION = 0.2
"""A nodule with this fraction of its voxels beyond a seen fissure is reported in both lobes."""
FISSURE_BETWEEN = {
    frozenset(("RUL", "RML")): "horizontal",
    frozenset(("RUL", "RLL")): "right oblique",
    frozenset(("RML", "RLL")): "right oblique",
    frozenset(("LUL", "LLL")): "left oblique",
}
_NEIGHBOURS = np.array([offset for offset in product((-1, 0, 1), repeat=3) if any(offset)])
_MARGIN_OFFSETS_MM = ESTIMATED_FISSURE_ERROR_MM * _NEIGHBOURS / np.linalg.norm(_NEIGHBOURS, axis=1, keepdims=True)


def add_possible_lobes(nodule: Nodule, scan: Scan, anatomy: Anatomy) -> Nodule:
    """A copy with `side` and `possible_lobes`. It takes a few milliseconds."""
    points_lps = nodule.sample_points(scan, 100)
    margin_lps = np.concatenate([points_lps, *(points_lps + offset for offset in _MARGIN_OFFSETS_MM)])
    lobe = find_nodule_lobe(scan, anatomy.lobes, nodule)
    if lobe is None or anatomy.lobes is None:
        counts = _count_labels(scan, anatomy.lungs, margin_lps, len(SIDES))
        return replace(nodule, side=SIDES[counts.argmax()] if counts.any() else None, possible_lobes=())
    inner_counts = _count_labels(scan, anatomy.lobes, points_lps, len(LOBES))
    margin_counts = _count_labels(scan, anatomy.lobes, margin_lps, len(LOBES))
    possible_lobes = [lobe]
    for other_lobe, inner_count, margin_count in zip(LOBES, inner_counts, margin_counts, strict=True):
        if fissure := FISSURE_BETWEEN.get(frozenset((lobe, other_lobe))):
            is_estimated = anatomy.fissures.get(fissure) == "estimated"
            if inner_count >= MIN_LOBE_FRACTION * len(points_lps) or (is_estimated and margin_count):
                possible_lobes.append(other_lobe)
    side = SIDES[SIDE_OF_LOBE[LOBES.index(lobe) + 1] - 1]
    return replace(nodule, side=side, possible_lobes=tuple(possible_lobes))


def _count_labels(scan: Scan, labels: np.ndarray, points_lps: np.ndarray, label_count: int) -> np.ndarray:
    """How many of the points have each label from 1 to `label_count`."""
    voxels = np.rint(scan.index_at(points_lps)).astype(int).clip(0, np.subtract(labels.shape, 1))
    return np.bincount(labels[tuple(voxels.T)], minlength=label_count + 1)[1 : label_count + 1]
