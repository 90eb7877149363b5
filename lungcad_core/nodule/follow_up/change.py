"""The change in each nodule since a prior scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lungcad_core.imaging.checks.priors import Interval, check_headers, check_prior
from lungcad_core.imaging.registration import Registration, register_scans
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.doubling_time import compute_doubling_days
from lungcad_core.nodule.follow_up.comparison import (
    Comparison,
    compare_as_segmented,
    estimate_comparison_uncertainty,
    get_size,
)
from lungcad_core.nodule.follow_up.pairing import Match, Trace, find_match, select_unmatched_traces
from lungcad_core.nodule.guidelines.inputs import INCONCLUSIVE, NEW, Earlier, PriorFinding
from lungcad_core.nodule.guidelines.screening import classify_baseline, classify_growth
from lungcad_core.nodule.result import TYPES, Nodule
from lungcad_core.nodule.rounding import round_mm
from lungcad_core.nodule.uncertainty import VOLUME_NOISE_PERCENT
from lungcad_core.progress import Progress, ignore_progress, scale_progress

if TYPE_CHECKING:
    from lungcad_core.learning.models import ModelChoice
    from lungcad_core.nodule.model import RatesNodules

MAX_STABLE_MM = 1.5
MIN_CORROBORATED_FRACTION = 1 / 3
"""An increase in size counts only if the CT values show at least this fraction of the tissue that it implies."""
MIN_SOLID_GAIN = 0.1
"""A larger solid part counts only if the tissue fraction within it rose by this much: about 85 HU."""
LIMITATION_CLAUSES = {
    "resolution": "its slices are too thick to show one of this size",
    "contrast": "its noise or lung density could hide one this faint",
    "opacity": "it shows some tissue there",
    "confidence": "this detection is of low confidence",
}


@dataclass(frozen=True)
class Change:
    """The difference between a nodule and its match. Without a match, every figure is None."""

    nodule: Nodule
    match: Match
    days: int | None

    @property
    def comparison(self) -> Comparison | None:
        """The two sizes from which every figure is computed."""
        if self.match.prior is None:
            return None
        stored = self.match.comparison
        if stored and stored["outlined"] == get_size(self.nodule):
            return stored
        return compare_as_segmented(self.nodule, self.match.prior)

    @property
    def diameter_change_mm(self) -> float | None:
        """Of the mean diameter."""
        sizes = self.comparison
        return round_mm(sizes["now"]["mean_mm"] - sizes["before"]["mean_mm"]) if sizes else None

    @property
    def uncertainty_mm(self) -> float | None:
        """The largest change in diameter that measurement error explains."""
        return estimate_comparison_uncertainty(sizes).mean_mm if (sizes := self.comparison) else None

    @property
    def volume_change_percent(self) -> float | None:
        sizes = self.comparison
        if not (sizes and sizes["before"]["volume_mm3"] and sizes["now"]["volume_mm3"]):
            return None
        return 100 * (sizes["now"]["volume_mm3"] / sizes["before"]["volume_mm3"] - 1)

    @property
    def doubling_days(self) -> float | None:
        """From the volumes or, without both, the diameters. None unless the increase is significant."""
        sizes = self.comparison
        percent = self.volume_change_percent
        if not (sizes and self.days):
            return None
        if percent is None:
            if self._size_growth not in ("growing", "slowly growing"):
                return None
            return compute_doubling_days(sizes["before"]["mean_mm"] ** 3, sizes["now"]["mean_mm"] ** 3, self.days)
        # Downsampling can inflate a nodule, so its volume on its own scan must have increased too.
        native_percent = 100 * ((self.nodule.volume_mm3 or 0) / (sizes["before"]["volume_mm3"] or 1) - 1)
        if (
            round(percent, 6) < estimate_comparison_uncertainty(sizes).volume_percent
            or round(native_percent, 6) < VOLUME_NOISE_PERCENT
            or _is_contradicted(sizes, 1 + percent / 100)
        ):
            return None
        return compute_doubling_days(100, 100 + percent, self.days)

    @property
    def growth(self) -> str | None:
        """New, growing, slowly growing, larger (over an unknown interval), denser (a new or larger solid part without
        overall growth), stable or smaller."""
        if self.comparison is None:
            return "new" if self.match.status == "new" else None
        size_growth = self._size_growth
        has_solid_growth = self._has_denser_type or (self.nodule.type == "part-solid" and self._has_larger_solid_part)
        return "denser" if has_solid_growth and size_growth in ("stable", "smaller") else size_growth

    @property
    def earlier(self) -> PriorFinding:
        """The guidelines' input: the current sizes less their change, as if the prior had this scan's slices."""
        prior = self.match.prior
        sizes = self.comparison
        if prior is None or sizes is None:
            if self.match.status == "new":
                return NEW
            return INCONCLUSIVE if self.match.limitation else None
        nodule = self.nodule
        uncertainty = estimate_comparison_uncertainty(sizes)
        volume_mm3 = None
        if nodule.volume_mm3 and (percent := self.volume_change_percent) is not None:
            volume_ratio = 1 + percent / 100
            volume_mm3 = (
                nodule.volume_mm3 if _is_contradicted(sizes, volume_ratio) else nodule.volume_mm3 / volume_ratio
            )
        has_denser_type = self._has_denser_type
        return Earlier(
            max(round_mm(nodule.mean_diameter_mm - _get_corroborated_change_mm(sizes)), 0.1),
            self.days,
            0.0 if has_denser_type else max(round_mm(nodule.dense_part_mm - _get_solid_change_mm(sizes)), 0.1),
            uncertainty.mean_mm,
            uncertainty.dense_part_mm,
            no_denser=not has_denser_type,
            volume_mm3=volume_mm3,
            volume_uncertainty_percent=uncertainty.volume_percent,
            category=classify_baseline(prior.type, prior.mean_diameter_mm, prior.solid_mm),
        )

    @property
    def summary(self) -> str:
        prior = self.match.prior
        sizes = self.comparison
        if prior is None or sizes is None:
            return _describe_unmatched(self.match)
        before = sizes["before"]
        now = sizes["now"]
        percent = self.volume_change_percent
        change_text = f"{self.diameter_change_mm:+.1f}, uncertain by {self.uncertainty_mm}"
        clauses = [f"mean diameter {before['mean_mm']} to {now['mean_mm']} mm ({change_text})"]
        if percent is not None:
            clauses.append(f"volume {before['volume_mm3']:,.0f} to {now['volume_mm3']:,.0f} mm³ ({round(percent):+}%)")
        if doubling_days := self.doubling_days:
            clauses.append(f"doubling time {doubling_days:,.0f} days{' by diameter' if percent is None else ''}")
        if self.growth == "denser":
            clauses.append(f"solid part {before['dense_part_mm']} to {now['dense_part_mm']} mm")
        if prior.type != self.nodule.type:
            clauses.append(f"typed {prior.type} on the prior")
        sentences = [f"{self._verdict}: {', '.join(clauses)}."]
        if (self.diameter_change_mm or 0) > MAX_STABLE_MM and not _get_corroborated_change_mm(sizes):
            sentences.append("Too little tissue was added to explain the larger diameter: compare the scans.")
        if sizes["method"] == "coarsened":
            sentences.append(
                "For this comparison only, both were measured at the coarser scan's resolution: "
                f"slices of {sizes['slice_mm']:g} mm and pixels of {sizes['pixel_mm']:g} mm."
            )
        elif sizes["method"] == "two resolutions":
            sentences.append("They were measured at different resolutions, which doubles the uncertainty.")
        return " ".join([*sentences, *(f"On the prior: {limit}" for limit in prior.limits)])

    @property
    def _size_growth(self) -> str:
        sizes = self.comparison
        assert sizes is not None
        if abs(_get_corroborated_change_mm(sizes)) <= estimate_comparison_uncertainty(sizes).mean_mm:
            return "stable"
        return classify_growth(sizes["before"]["mean_mm"], sizes["now"]["mean_mm"], self.days)

    @property
    def _has_larger_solid_part(self) -> bool:
        sizes = self.comparison
        assert sizes is not None
        return _get_solid_change_mm(sizes) > max(MAX_STABLE_MM, estimate_comparison_uncertainty(sizes).dense_part_mm)

    @property
    def _has_denser_type(self) -> bool:
        """A nodule at the boundary of two types may get either, so the type alone is no evidence."""
        assert self.match.prior is not None
        return TYPES.index(self.nodule.type) > TYPES.index(self.match.prior.type) and self._has_larger_solid_part

    @property
    def _verdict(self) -> str:
        if self.growth != "stable":
            return str(self.growth).capitalize()
        if abs(self.diameter_change_mm or 0) > MAX_STABLE_MM:
            return "No certain change"
        return "Stable by diameter" if self.doubling_days else "Stable"

    def to_dict(self) -> dict[str, Any]:
        figures = ("days", "growth", "diameter_change_mm", "volume_change_percent", "doubling_days", "summary")
        match = vars(self.match) | {"prior": self.match.prior and self.match.prior.to_dict()}
        return match | {name: getattr(self, name) for name in (*figures, "uncertainty_mm", "comparison")}


def _is_contradicted(sizes: Comparison, volume_ratio: float) -> bool:
    """Whether the CT values lack the tissue that an increase by `volume_ratio` implies."""
    return volume_ratio > 1 and sizes.get("tissue_gain", 1) < MIN_CORROBORATED_FRACTION * (1 - 1 / volume_ratio)


def _get_corroborated_change_mm(sizes: Comparison) -> float:
    """The change in mean diameter, or 0 for an increase that the CT values or the volumes contradict."""
    implied_ratio = (sizes["now"]["mean_mm"] / sizes["before"]["mean_mm"]) ** 3
    if _is_contradicted(sizes, implied_ratio) or _is_shape_change(sizes, implied_ratio):
        return 0.0
    return round_mm(sizes["now"]["mean_mm"] - sizes["before"]["mean_mm"])


def _is_shape_change(sizes: Comparison, implied_ratio: float) -> bool:
    """Whether the volume is stable, and gained under half of what `implied_ratio` needs: breathing and motion stretch a
    nodule in one plane. Only a comparison that was measured on both scans counts."""
    if not ("tissue_gain" in sizes and sizes["before"]["volume_mm3"] and sizes["now"]["volume_mm3"]):
        return False
    ratio = sizes["now"]["volume_mm3"] / sizes["before"]["volume_mm3"]
    is_stable = ratio < 1 + VOLUME_NOISE_PERCENT / 100
    return implied_ratio > 1 and is_stable and 1 - 1 / ratio < (1 - 1 / implied_ratio) / 2


def _get_solid_change_mm(sizes: Comparison) -> float:
    """The change in the solid part, or 0 for an increase that the CT values contradict."""
    change_mm = round_mm(sizes["now"]["dense_part_mm"] - sizes["before"]["dense_part_mm"])
    return change_mm if sizes.get("solid_gain", 1) >= MIN_SOLID_GAIN else min(change_mm, 0.0)


def _describe_unmatched(match: Match) -> str:
    if match.status == "not located":
        return "This place could not be located on the prior, so nothing is known of change."
    if match.status == "new" and match.confirmed:
        return "New: the reader found no nodule there on the prior."
    if match.status == "new":
        return "Probably new: the search of the prior found no nodule at this place."
    if match.limitation:
        return (
            f"No nodule was found at this place on the prior, but {LIMITATION_CLAUSES[match.limitation]}: look there."
        )
    return "No nodule was found at this place on the prior. That does not make it new: look there."


@dataclass(frozen=True)
class FollowUp:
    """The change in each nodule since `prior`."""

    prior: Scan
    interval: Interval
    changes: tuple[Change, ...]
    scan: Scan | None = field(default=None, repr=False)
    """The current scan. With `model`, it is used to measure a corrected match at the coarser resolution."""
    model: ModelChoice[RatesNodules] = field(default=None, repr=False)
    traces: tuple[Trace, ...] | None = None
    """The nodules detected on the prior. None if it was not searched."""

    @property
    def gone(self) -> tuple[Trace, ...]:
        """The prior's nodules that are "gone" or "not located"."""
        return tuple(trace for trace in self._unmatched_traces if trace.status != "not found")

    @property
    def inconclusive(self) -> tuple[Trace, ...]:
        """The prior's nodules that are "not found": this scan neither shows them nor proves them gone."""
        return tuple(trace for trace in self._unmatched_traces if trace.status == "not found")

    @property
    def _unmatched_traces(self) -> tuple[Trace, ...]:
        matched = [change.match.prior for change in self.changes if change.match.prior]
        return select_unmatched_traces(self.traces or (), matched)

    def corrected(self, index: int, match: Match) -> FollowUp:
        """A copy with the reader's own match for the nodule at `index`."""
        changes = list(self.changes)
        if self.scan:
            match = match.with_comparison(self.scan, changes[index].nodule, self.prior, self.model)
        changes[index] = replace(changes[index], match=match)
        return replace(self, changes=tuple(changes))

    def to_dict(self) -> dict[str, Any]:
        """The interval and the prior's unmatched nodules, as JSON values. Each change is stored with its nodule."""
        return vars(self.interval) | {
            "searched": self.traces is not None,
            "gone": [trace.to_dict() for trace in self.gone],
            "inconclusive": [trace.to_dict() for trace in self.inconclusive],
        }


def follow_nodules(
    scan: Scan,
    nodules: Sequence[Nodule],
    prior: Scan,
    model: ModelChoice[RatesNodules] = None,
    insist: bool = False,
    days: int | None = None,
    progress: Progress = ignore_progress,
    traces: Sequence[Trace] | None = None,
) -> FollowUp:
    """Propose a match for each nodule on `prior`. `insist` and `days` are those of `check_prior`.

    With the `traces` of a search of the prior, nodules are also proposed as new or as gone.
    """
    check_headers(scan, prior, insist, days)  # Fails before the slow registration.
    registration = register_scans(scan, prior, scale_progress(progress, 0, 0.8))
    interval = check_prior(scan, prior, insist, days, registration=registration)
    matches = match_nodules(
        registration, nodules, [None] * len(nodules), model, traces, scale_progress(progress, 0.8, 1)
    )
    changes = tuple(Change(nodule, match, interval.days) for nodule, match in zip(nodules, matches, strict=True))
    return FollowUp(prior, interval, changes, scan, model, None if traces is None else tuple(traces))


def match_nodules(
    registration: Registration,
    nodules: Sequence[Nodule],
    existing_matches: Sequence[Match | None],
    model: ModelChoice[RatesNodules] = None,
    traces: Sequence[Trace] | None = None,
    progress: Progress = ignore_progress,
) -> list[Match]:
    """For each nodule its entry in `existing_matches`, or else a proposal. No nodule of the prior is proposed twice."""
    pairs = {index: (nodules[index], match) for index, match in enumerate(existing_matches) if match}
    for index, nodule in enumerate(nodules):
        if index not in pairs:
            progress(index / len(nodules), "Finding each nodule on the prior")
            pairs[index] = (nodule, find_match(registration, nodule, model, traces, list(pairs.values())))
    return [pairs[index][1] for index in range(len(nodules))]
