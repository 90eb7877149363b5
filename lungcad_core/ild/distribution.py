"""Where in the lungs each pattern lies. It describes, and does not diagnose."""

from collections.abc import Mapping
from dataclasses import dataclass

from lungcad_core.ild.quantification import Region
from lungcad_core.patterns import PATTERNS, format_title

MIN_REPORTED_PERCENT = 1.0
"""A pattern with a smaller share of both lungs is not reported, and has no distribution."""
PREDOMINANT_RATIO = 1.5
EVEN = "even"
DISTRIBUTION_PHRASES = {
    "peripheral": "mostly peripheral",
    "central": "mostly central",
    "upper": "upper-zone predominant",
    "middle": "mid-zone predominant",
    "lower": "lower-zone predominant",
}


@dataclass(frozen=True)
class Distribution:
    """One pattern's share of both lungs, and of each part of them. A part that the scan does not show has None."""

    percent: float
    peripheral_percent: float | None
    central_percent: float | None
    upper_percent: float | None
    middle_percent: float | None
    lower_percent: float | None
    axial: str | None
    """One of peripheral, central and even. None below MIN_REPORTED_PERCENT, or if a part is not shown."""
    craniocaudal: str | None
    """One of upper, middle, lower and even, or None likewise."""
    text: str
    """A sentence for a report."""


def describe_distribution(regions: Mapping[str, Region]) -> dict[str, Distribution]:
    """Return the distribution of each pattern, and then of "fibrosis"."""
    shares = {name: region.percent | {"fibrosis": region.fibrosis_percent} for name, region in regions.items()}
    return {
        pattern: _build_distribution(pattern, {name: percent[pattern] for name, percent in shares.items()})
        for pattern in (*PATTERNS, "fibrosis")
    }


def _build_distribution(pattern: str, percent_by_region: dict[str, float]) -> Distribution:
    percent = percent_by_region["lungs"]
    peel, core, upper, middle, lower = map(percent_by_region.get, ("peel", "core", "upper", "middle", "lower"))
    is_reported = percent >= MIN_REPORTED_PERCENT
    axial = None
    craniocaudal = None
    clauses = []
    if is_reported and peel is not None and core is not None:
        axial = _find_predominant({"peripheral": peel, "central": core})
        phrase = DISTRIBUTION_PHRASES.get(axial, "without peripheral or central predominance")
        clauses.append(f"{phrase} ({peel:.0f}% of the periphery, {core:.0f}% of the centre)")
    if is_reported and upper is not None and middle is not None and lower is not None:
        craniocaudal = _find_predominant({"upper": upper, "lower": lower})
        if middle > PREDOMINANT_RATIO * max(upper, lower):
            craniocaudal = "middle"
        phrase = DISTRIBUTION_PHRASES.get(craniocaudal, "without zonal predominance")
        clauses.append(f"{phrase} (upper {upper:.0f}%, middle {middle:.0f}%, lower {lower:.0f}%)")
    amount = f"{percent:.0f}%" if is_reported else f"under {MIN_REPORTED_PERCENT:.0f}%"
    text = ", ".join([f"{format_title(pattern)}: {amount} of the lungs", *clauses]) + "."
    return Distribution(percent, peel, core, upper, middle, lower, axial, craniocaudal, text)


def _find_predominant(percent_by_part: dict[str, float]) -> str:
    largest = max(percent_by_part, key=percent_by_part.__getitem__)
    return largest if percent_by_part[largest] > PREDOMINANT_RATIO * min(percent_by_part.values()) else EVEN
