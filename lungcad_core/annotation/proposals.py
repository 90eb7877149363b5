"""Choosing the ROIs to propose on one scan: at random, by uncertainty, by pattern, or where the map was repainted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lungcad_core.annotation.candidates import CandidateSearch
from lungcad_core.annotation.listing import Proposal
from lungcad_core.annotation.placement import Corner, RoiCropper
from lungcad_core.annotation.quotas import assign_patterns
from lungcad_core.patterns import PATTERNS

if TYPE_CHECKING:
    from lungcad_core.ild.mapping import PatternMap
    from lungcad_core.ild.model import ClassifiesPatterns


class ProposedRoi(NamedTuple):
    lobe: str
    corner: Corner
    proposal: Proposal


def propose_at_random(search: CandidateSearch, lobes: Iterable[str]) -> Iterator[ProposedRoi]:
    """Yield a random ROI for each lobe that has room, so that no model influences what readers are shown."""
    for lobe in lobes:
        if corner := next(search.iter_random_corners(lobe), None):
            yield ProposedRoi(lobe, corner, Proposal("random"))


def propose_least_sure(
    search: CandidateSearch, lobes: Iterable[str], cropper: RoiCropper, model: ClassifiesPatterns
) -> Iterator[ProposedRoi]:
    """Yield for each lobe the random ROI on which the two highest probabilities of `model` are closest."""
    for lobe in lobes:
        if corners := list(search.iter_random_corners(lobe)):
            contexts = np.stack([cropper.crop_context(corner) for corner in corners])
            probabilities = np.sort(model.roi_probabilities(contexts, np.tile(cropper.pixel_mm, (len(corners), 1))))
            margins = probabilities[:, -1] - probabilities[:, -2]
            yield ProposedRoi(lobe, corners[margins.argmin()], Proposal("least_sure"))


def propose_by_pattern(
    search: CandidateSearch, lobes: Iterable[str], labels: np.ndarray, pattern: str
) -> Iterator[ProposedRoi]:
    """Yield an ROI for each lobe in which the map `labels` shows enough of `pattern`."""
    for lobe in lobes:
        for candidate in search.find_pattern_candidates(lobe, labels, [pattern]).values():
            yield ProposedRoi(lobe, candidate.corner, Proposal("pattern", pattern))


def propose_balanced(
    search: CandidateSearch, lobes: Iterable[str], labels: np.ndarray, counts: Counter[str], quota: int
) -> Iterator[ProposedRoi]:
    """Yield at most one ROI for each lobe, of the patterns whose `counts` are lowest and below `quota`."""
    patterns = [pattern for pattern in PATTERNS if counts[pattern] < quota]
    candidates = {lobe: search.find_pattern_candidates(lobe, labels, patterns) for lobe in lobes}
    for lobe, pattern in assign_patterns(candidates, counts, quota).items():
        yield ProposedRoi(lobe, candidates[lobe][pattern].corner, Proposal("pattern", pattern))


def propose_repainted(
    search: CandidateSearch, lobes: Sequence[str], patterns: PatternMap, one_per_lobe: bool
) -> Iterator[ProposedRoi]:
    """Yield an ROI for each pattern that a reader has painted into each lobe or, with `one_per_lobe`, for the first."""
    if patterns.repainted is None:
        return
    labels = patterns.labels * (patterns.repainted > 0)
    masks = {PATTERNS[value - 1]: labels == value for value in np.unique(labels[labels > 0])}
    for lobe in lobes:
        for pattern, mask in masks.items():
            if candidate := search.find_region_candidate(lobe, mask):
                search.used_corners.append(candidate.corner)
                yield ProposedRoi(lobe, candidate.corner, Proposal("repainted", pattern))
                if one_per_lobe and lobe:
                    break
