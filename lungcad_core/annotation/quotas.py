"""Balancing a collection: giving each lobe to the pattern of which its scanner has the fewest ROIs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from lungcad_core.annotation.candidates import Candidate
from lungcad_core.annotation.listing import UNRECORDED_PROPOSAL, Proposal, Roi
from lungcad_core.annotation.readings import Reading
from lungcad_core.ild.rois import UNKNOWN_GROUPS
from lungcad_core.patterns import PATTERNS

DEFAULT_QUOTA = 100
"""The paper's number of ROIs for each pattern and scanner."""
SCORE_WEIGHT = 0.1
"""Small enough that the candidates' scores only break ties between counts."""
UNAVAILABLE_COST = 1e9


def count_expected_patterns(
    readings: Iterable[tuple[Roi, Reading]], proposals: Mapping[str, Proposal]
) -> dict[str, Counter[str]]:
    """Count by scanner each ROI's consensus, or else its readers' unanimous label, or else its proposed pattern.

    Disputed ROIs count for no pattern, and neither do those that are ambiguous or unusable.
    """
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for roi, reading in readings:
        if reading.consensus or reading.disputed:
            pattern = reading.consensus
        elif reading.labels:
            pattern = next(iter(reading.labels.values())).value
        else:
            pattern = proposals.get(roi.pixels, UNRECORDED_PROPOSAL).pattern
        if pattern in PATTERNS:
            counts[roi.scanner or UNKNOWN_GROUPS["scanner"]][pattern] += 1
    return dict(sorted(counts.items()))


def assign_patterns(
    candidates: Mapping[str, Mapping[str, Candidate]], counts: Counter[str], quota: int
) -> dict[str, str]:
    """Return a pattern for each lobe that can supply one below its `quota`. `candidates` are by lobe and pattern.

    A pattern's next ROI costs the number that it has so far, and the total cost is minimised. So the rarest pattern
    is filled first, and a common one never takes the only lobe that shows a rarer one.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    lobes = list(candidates)
    slots = [
        (pattern, count)
        for pattern in PATTERNS
        for count in range(counts[pattern], min(counts[pattern] + len(lobes), quota))
    ]
    costs = np.full((len(lobes), len(slots)), UNAVAILABLE_COST)
    for row, lobe in enumerate(lobes):
        for column, (pattern, count) in enumerate(slots):
            if candidate := candidates[lobe].get(pattern):
                # Of patterns with equal counts, normal lung comes last: any later scan can supply it.
                costs[row, column] = count + 0.5 * (pattern == "normal") - SCORE_WEIGHT * candidate.score
    return {
        lobes[row]: slots[column][0]
        for row, column in zip(*linear_sum_assignment(costs), strict=True)
        if costs[row, column] < UNAVAILABLE_COST
    }
