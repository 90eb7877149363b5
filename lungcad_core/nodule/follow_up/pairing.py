"""Finding the nodule that corresponds to one on the other scan, in either direction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.registration import Registration
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.learning.models import ModelChoice, load_model
from lungcad_core.nodule.assessment import assess_nodule
from lungcad_core.nodule.follow_up.attenuation import find_absence_limitation
from lungcad_core.nodule.follow_up.comparison import Comparison, compare_sizes
from lungcad_core.nodule.result import Nodule

if TYPE_CHECKING:
    from lungcad_core.nodule.model import RatesNodules

MIN_SEARCH_RADIUS_MM = 3.0


@dataclass(frozen=True)
class Match:
    """What the prior shows at the position of a current nodule.

    `status` is "matched", "not found" (the position has no nodule), "not located" (the position is unknown) or "new".
    """

    status: str
    point_lps: Point | None = None
    """On the prior."""
    prior: Nodule | None = None
    confirmed: bool = False
    correlation: float | None = None
    """Of the surrounding vessels."""
    comparison: Comparison | None = None
    """Both sizes at one resolution. Without it, the uncertainty of the change is larger."""
    limitation: str | None = None
    """Why an unmatched nodule is not proposed as new: "location", "confidence", or as in `find_absence_limitation`."""

    @classmethod
    def at(cls, prior: Scan, point_lps: ArrayLike, model: ModelChoice[RatesNodules] = None) -> Match:
        """The reader's own match: the nodule at this point of the prior."""
        nodule = assess_nodule(prior, point_lps, model)
        return cls("matched", nodule.centre_lps, nodule, confirmed=True)

    def with_comparison(
        self, scan: Scan, nodule: Nodule, prior: Scan, model: ModelChoice[RatesNodules] = None
    ) -> Match:
        """A copy with the `comparison` between this match on `prior` and `nodule` on `scan`."""
        return replace(self, comparison=compare_sizes(scan, nodule, prior, self.prior, model) if self.prior else None)

    def accepted(self) -> Match:
        """A copy for a nodule that a reader has accepted, which also overrules a low detection confidence."""
        if self.limitation == "confidence":
            return self.as_new()
        return replace(self, confirmed=self.status in ("matched", "new"))

    def as_new(self) -> Match:
        """A copy with the reader's decision that the nodule was absent from the prior."""
        return replace(self, status="new", prior=None, confirmed=True, comparison=None, limitation=None)


@dataclass(frozen=True)
class Trace:
    """A nodule that was detected on the prior, followed to the current scan."""

    prior: Nodule
    point_lps: Point | None
    """On the current scan. None if the position could not be located there."""
    now: Nodule | None = None
    confirmed: bool = False
    """Whether a reader agrees that it was a nodule, and that it is not seen now."""
    limitation: str | None = None
    """Why it is not proposed as gone: "confidence", or as in `find_absence_limitation`."""

    @property
    def status(self) -> str:
        """One of "present", "gone", "not found" (the current scan does not prove it gone) and "not located"."""
        if self.now:
            return "present"
        if not self.point_lps:
            return "not located"
        return "not found" if self.limitation and not self.confirmed else "gone"

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("status", "point_lps", "confirmed", "limitation")}
        return values | {"prior": self.prior.to_dict()}


def find_match(
    registration: Registration,
    nodule: Nodule,
    model: ModelChoice[RatesNodules] = None,
    traces: Sequence[Trace] | None = None,
    others: Sequence[tuple[Nodule, Match]] = (),
) -> Match:
    """The nodule at the registered position on the prior, unless it is already the match of one of `others`.

    Only with the `traces` of a search of the prior is a nodule proposed as new.
    """
    scan = registration.scan
    prior = registration.prior
    position = registration.locate_on_prior(nodule.centre_lps, nodule.long_axis_mm / 2)
    if not registration.is_reliable_at(position):
        return Match("not located", correlation=position.correlation, limitation="location")
    detections = [trace.prior for trace in traces or ()]
    candidate = find_corresponding_nodule(prior, position.point_lps, nodule, model, detections)
    assigned = [match.prior for other, match in others if match.prior and not other.is_same_lesion(nodule)]
    if candidate and not any(map(candidate.is_same_lesion, assigned)):
        comparison = compare_sizes(scan, nodule, prior, candidate, model, position.point_lps)
        return Match("matched", candidate.centre_lps, candidate, False, position.correlation, comparison)
    limitation = "opacity" if candidate else find_absence_limitation(scan, nodule, prior, position.point_lps)
    if limitation is None and traces is not None and not (nodule.confirmed or nodule.is_likely):
        limitation = "confidence"
    status = "new" if traces is not None and limitation is None else "not found"
    return Match(status, position.point_lps, correlation=position.correlation, limitation=limitation)


def trace_prior_nodule(
    registration: Registration, prior_nodule: Nodule, model: ModelChoice[RatesNodules] = None
) -> Trace:
    """Segment the current scan, as a click would, at the registered position of `prior_nodule`."""
    position = registration.locate_on_scan(prior_nodule.centre_lps, prior_nodule.long_axis_mm / 2)
    if not registration.is_reliable_at(position):
        return Trace(prior_nodule, None)
    if nodule := find_corresponding_nodule(registration.scan, position.point_lps, prior_nodule, model):
        return Trace(prior_nodule, position.point_lps, replace(nodule, detected=True))
    limitation = find_absence_limitation(registration.prior, prior_nodule, registration.scan, position.point_lps)
    if limitation is None and not prior_nodule.is_likely:
        limitation = "confidence"
    return Trace(prior_nodule, position.point_lps, limitation=limitation)


def select_unmatched_traces(traces: Sequence[Trace], matched: Sequence[Nodule]) -> tuple[Trace, ...]:
    """The `traces` that have no current nodule, and are none of the prior's `matched` nodules."""
    return tuple(trace for trace in traces if not (trace.now or any(map(trace.prior.is_same_lesion, matched))))


def find_corresponding_nodule(
    scan: Scan,
    point_lps: Point,
    source: Nodule,
    model: ModelChoice[RatesNodules] = None,
    detections: Sequence[Nodule] = (),
) -> Nodule | None:
    """The nodule of `scan` at `point_lps`, to which the other scan's `source` maps: the nearest of `detections`, or
    else the result of a click."""
    # Growth is often one-sided, so either centre may lie anywhere within the other nodule.
    radius_mm = max(MIN_SEARCH_RADIUS_MM, source.short_axis_mm / 2)

    def is_near(nodule: Nodule) -> bool:
        return math.dist(nodule.centre_lps, point_lps) <= max(radius_mm, nodule.short_axis_mm / 2)

    if candidates := list(filter(is_near, detections)):
        return min(candidates, key=lambda nodule: math.dist(nodule.centre_lps, point_lps))
    model = load_model(model, "nodule")
    for offset_mm in (np.zeros(3), *np.eye(3) * 0.6 * radius_mm, *np.eye(3) * -0.6 * radius_mm):
        try:
            candidate = assess_nodule(scan, point_lps + offset_mm, model)
        except LungCADError:  # The point has no nodule, or is outside the scan.
            continue
        # A doubtful result may be the nodule when it was faint and small. A larger one is a vessel or normal lung.
        if is_near(candidate) and not (candidate.is_doubtful and candidate.long_axis_mm > source.long_axis_mm):
            return candidate
    return None
