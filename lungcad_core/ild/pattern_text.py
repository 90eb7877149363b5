"""The report's sentences on parenchymal patterns. They describe, and do not diagnose.

`patterns` is that entry of a result dictionary, as written by any release.
"""

from typing import Any

from lungcad_core.ild.distribution import DISTRIBUTION_PHRASES, MIN_REPORTED_PERCENT

type StoredPatterns = dict[str, Any]

LOBE_NAMES = {
    "RUL": "right upper lobe",
    "RML": "right middle lobe",
    "RLL": "right lower lobe",
    "LUL": "left upper lobe",
    "LLL": "left lower lobe",
}
COMPONENTS = {
    "fibrosis": ("reticular", "honeycombing"),
    "ground_glass": ("ground_glass",),
    "consolidation": ("consolidation",),
    "emphysema": ("emphysema",),
}
"""The patterns that make up each reported finding."""
FINDING_NAMES = {
    "fibrosis": "fibrotic pattern",
    "ground_glass": "ground-glass opacity",
    "consolidation": "consolidation",
    "emphysema": "emphysema",
}


def format_pattern_findings(patterns: StoredPatterns) -> list[str]:
    """Return the lines for the report's findings: the parenchyma, each finding, and the change since a prior."""
    lungs = patterns["regions"]["lungs"]
    extent = f"{lungs['volume_ml']:,.0f} ml" if lungs["volume_ml"] else "one slice"
    if "upper" not in patterns["regions"]:
        extent += ", of the part shown"
    if patterns.get("excluded_lesion_count"):
        extent += ", without nodules and masses"
    low_attenuation = f"{lungs['laa950_percent']:.1f}%"
    if (normalised := lungs.get("normalised_laa950_percent")) is not None:
        low_attenuation = f"{normalised:.1f}% normalised to a soft kernel, and {low_attenuation} as reconstructed"
    lines = [
        f"Lung parenchyma ({extent}): {lungs['percent']['normal']:.1f}% reads as normal. "
        f"Below -950 HU (LAA-950): {low_attenuation}."
    ]
    for finding in _list_findings(patterns):
        line = f"{_describe_finding(patterns, finding)}{_describe_worst_lobe(patterns, finding)}."
        if finding == "emphysema":
            mapped_percent = lungs["percent"]["emphysema"]
            reason = "it leaves out scattered dark voxels"
            if mapped_percent > _get_laa950_percent(lungs):
                reason = "it also takes in the preserved lung between the air spaces"
            line += f" The pattern map marks {mapped_percent:.0f}% of the lungs, since {reason}."
        elif finding == "fibrosis":
            line += f" {_capitalize(_describe_honeycombing(patterns))}."
        lines.append(line)
    if patterns.get("change"):
        changes = [change for finding in COMPONENTS if (change := _describe_change(patterns, finding))]
        unchanged = f"no pattern's extent has changed by over {MIN_REPORTED_PERCENT:g} percentage point"
        lines.append(f"Since the prior: {'; '.join(changes) or unchanged}.")
    return lines


def format_pattern_impression(patterns: StoredPatterns) -> list[str]:
    """Return one line for each finding, the most extensive first, or one line that says there is none."""
    lines = []
    for finding in _list_findings(patterns):
        line = _describe_finding(patterns, finding)
        if finding == "fibrosis":
            line += f"; {_describe_honeycombing(patterns)}{_describe_fibrosis_trend(patterns)}"
        elif finding == "consolidation" and patterns.get("excluded_lesion_count") is None:
            line += ". A mass can read as consolidation"
        lines.append(f"{line}.")
    return lines or [f"No abnormal pattern in {MIN_REPORTED_PERCENT:g}% or more of the lungs."]


def _compute_extent_percent(percent: dict[str, float], finding: str) -> float:
    return sum(percent[pattern] for pattern in COMPONENTS[finding])


def _get_laa950_percent(region: dict[str, Any]) -> float:
    normalised = region.get("normalised_laa950_percent")
    return region["laa950_percent"] if normalised is None else normalised


def _list_findings(patterns: StoredPatterns) -> list[str]:
    extents = {finding: _compute_extent_percent(patterns["percent"], finding) for finding in COMPONENTS}
    ranked = sorted(extents, key=extents.__getitem__, reverse=True)
    return [finding for finding in ranked if extents[finding] >= MIN_REPORTED_PERCENT]


def _describe_finding(patterns: StoredPatterns, finding: str) -> str:
    """As in "Fibrotic pattern in 13.8% of the lungs, mostly peripheral". Emphysema is quantified by LAA-950."""
    if finding == "emphysema":
        laa950_percent = _get_laa950_percent(patterns["regions"]["lungs"])
        description = f"Emphysema, with {laa950_percent:.1f}% of the lungs below -950 HU (LAA-950)"
    else:
        percent = _compute_extent_percent(patterns["percent"], finding)
        description = f"{_capitalize(FINDING_NAMES[finding])} in {percent:.1f}% of the lungs"
    distribution = patterns.get("distribution", {}).get(finding, {})  # Results of LungCAD 0.1 have none.
    words = [distribution.get(axis) for axis in ("axial", "craniocaudal")]
    if finding == "emphysema":  # CT values understate it near the pleura, so most would be "central".
        words = [word for word in words if word != "central"]
    phrases = [DISTRIBUTION_PHRASES[word] for word in words if word in DISTRIBUTION_PHRASES]
    return f"{description}, {' and '.join(phrases)}" if phrases else description


def _describe_worst_lobe(patterns: StoredPatterns, finding: str) -> str:
    regions = patterns["regions"]
    extents = {
        lobe: _compute_extent_percent(regions[lobe]["percent"], finding) for lobe in LOBE_NAMES if lobe in regions
    }
    if not extents:
        return ""
    lobe = max(extents, key=extents.__getitem__)
    description = f", most marked in the {LOBE_NAMES[lobe]}"
    return description if finding == "emphysema" else f"{description} ({extents[lobe]:.1f}% of it)"


def _describe_honeycombing(patterns: StoredPatterns) -> str:
    percent = patterns["percent"]
    share_percent = round(100 * percent["honeycombing"] / _compute_extent_percent(percent, "fibrosis"))
    if share_percent == 0:
        return "it is reticulation, without honeycombing"
    if share_percent == 100:
        return "all of it is honeycombing"
    return f"{share_percent}% of it is honeycombing and the rest reticulation"


def _get_extents_over_time(patterns: StoredPatterns, finding: str) -> tuple[float, float]:
    """Return the finding's percent of both lungs on the prior and now."""
    changes = patterns["change"]["regions"]["lungs"]
    before, now = (sum(changes[pattern][time] for pattern in COMPONENTS[finding]) for time in ("before", "now"))
    return before, now


def _describe_change(patterns: StoredPatterns, finding: str) -> str | None:
    before, now = _get_extents_over_time(patterns, finding)
    if abs(now - before) <= MIN_REPORTED_PERCENT:
        return None
    name = "lung marked as emphysema" if finding == "emphysema" else FINDING_NAMES[finding]
    return f"{name} from {before:.1f}% to {now:.1f}%"


def _describe_fibrosis_trend(patterns: StoredPatterns) -> str:
    if not patterns.get("change"):
        return ""
    before, now = _get_extents_over_time(patterns, "fibrosis")
    if abs(now - before) <= MIN_REPORTED_PERCENT:
        return f". Its extent is within {MIN_REPORTED_PERCENT:g} percentage point of the prior's"
    return f". Its extent has {'increased' if now > before else 'decreased'} from {before:.1f}% on the prior"


def _capitalize(text: str) -> str:
    return text[0].upper() + text[1:]
