"""A whole exam's result.json as one row of a cohort's table."""

from typing import Any

from lungcad_core.anatomy.names import LOBES, SIDES
from lungcad_core.exam.nodule_text import is_mass
from lungcad_core.exam.opacity import PARENCHYMAL_KINDS, PLEURAL_KINDS
from lungcad_core.exam.report_text import format_opacity
from lungcad_core.patterns import PATTERNS
from lungcad_core.reporting.stamps import format_stamp

DOMINANT_FIELDS = (
    *("name", "lobe", "series_number", "image_number", "type", "mean_diameter_mm", "long_axis_mm", "solid_mm"),
    *("volume_mm3", "reading", "suspicion", "confidence", "confirmed"),
)
DOMINANT_CHANGE_FIELDS = ("growth", "diameter_change_mm", "doubling_days")
DENSITOMETRY_FIELDS = ("normalised_laa950_percent", "normalised_perc15_hu")
DISTRIBUTION_ZONES = ("peripheral", "central", "upper", "middle", "lower")
SCAN_FIELDS = ("slices", "thickness_mm", "gapped", "kernel", "scanner")


def build_case_row(result: dict[str, Any]) -> dict[str, Any]:
    """Every case has the same columns, except for those of a prior. An unknown value is None."""
    patterns = result["patterns"]
    category = result["category"] or {}
    notes = dict.fromkeys([*patterns["notes"], *result["scan"]["notes"]])
    row = {
        "quality": " ".join(flag["code"] for flag in result["quality"]),
        "quality_messages": " ".join(flag["message"] for flag in result["quality"]),
        "guideline": category.get("guideline"),
        "advice": category.get("advice"),
        "category": category.get("label"),
        "category_confirmed": category.get("confirmed"),
    }
    row |= _build_nodule_columns(result)
    row |= _build_lung_columns(patterns["regions"]["lungs"])
    row |= {name: result["scan"][name] for name in SCAN_FIELDS}
    for lobe in LOBES:
        row |= _build_lobe_columns(lobe, patterns["regions"].get(lobe, {}))
    row |= _build_distribution_columns(patterns["distribution"])
    row |= {"airway_ml": patterns["anatomy"]["airway_ml"], "category_modifier": category.get("modifier")}
    row |= _build_opacity_columns(result)
    row |= {"impression": result["impression"], "notes": " ".join(notes)}
    row["made_by"] = format_stamp(patterns["model"])
    if "change" in patterns:
        row |= _build_change_columns(patterns["change"])
    if result.get("prior", {}).get("searched"):
        row["new_nodules"] = sum(nodule["follow_up"]["status"] == "new" for nodule in result["nodules"])
        row["gone_nodules"] = sum(trace["status"] == "gone" for trace in result["prior"]["gone"])
    return row


def _is_searched(result: dict[str, Any]) -> bool:
    return result.get("not_searched", "") is None


def _build_nodule_columns(result: dict[str, Any]) -> dict[str, Any]:
    nodules = result.get("nodules", ())
    dominant = {} if result["dominant"] is None else nodules[result["dominant"]]
    is_assessed = nodules or _is_searched(result) or result.get("refused")
    return (
        {"nodules": len(nodules) if is_assessed else None, "searched": _is_searched(result)}
        | {"highest_suspicion": max((nodule["suspicion"] for nodule in nodules), default=None)}
        | {f"dominant_{name}": dominant.get(name) for name in DOMINANT_FIELDS}
        | {f"dominant_{name}": dominant.get("follow_up", {}).get(name) for name in DOMINANT_CHANGE_FIELDS}
        | {"dominant_made_by": format_stamp(dominant["model"]) if dominant else None}
        | {"masses": sum(map(is_mass, nodules)) if is_assessed else None}
    )


def _build_opacity_columns(result: dict[str, Any]) -> dict[str, Any]:
    """The lungs' opacities come from the search, so without one they are unknown."""
    opacities = result.get("opacities", ())
    is_searched = _is_searched(result)
    columns: dict[str, Any] = {
        "opacities": "; ".join(map(format_opacity, opacities)),
        "possible_infection": any(opacity["suggests_infection"] for opacity in opacities) if is_searched else None,
    }
    for kind in PARENCHYMAL_KINDS:
        volume_ml = _sum_volumes_ml([opacity for opacity in opacities if opacity["kind"] == kind])
        columns[f"{kind}_opacity_ml"] = volume_ml if is_searched else None
    for kind in PLEURAL_KINDS:
        for side in SIDES:
            selected = [opacity for opacity in opacities if (opacity["kind"], opacity["side"]) == (kind, side)]
            columns[f"{side}_{kind}_ml"] = _sum_volumes_ml(selected) if result.get("pleura_assessed") else None
    return columns


def _sum_volumes_ml(opacities: list[dict[str, Any]]) -> float | None:
    volumes_ml = [opacity["volume_ml"] for opacity in opacities]
    return None if None in volumes_ml else float(sum(volumes_ml))


def _build_lung_columns(lungs: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in ("fibrosis_percent", *DENSITOMETRY_FIELDS, *lungs) if name not in ("percent", "ml")]
    return (
        {"volume_ml": lungs["volume_ml"]}
        | {f"{pattern}_percent": percent for pattern, percent in lungs["percent"].items()}
        | {name: lungs[name] for name in names}
    )


def _build_lobe_columns(lobe: str, region: dict[str, Any]) -> dict[str, Any]:
    columns = {f"{lobe}_{pattern}_percent": region.get("percent", {}).get(pattern) for pattern in PATTERNS}
    names = ("volume_ml", "vessel_percent", *DENSITOMETRY_FIELDS)
    return columns | {f"{lobe}_{name}": region.get(name) for name in names}


def _build_distribution_columns(distributions: dict[str, dict[str, Any]]) -> dict[str, Any]:
    names = ("axial", "craniocaudal", *(f"{zone}_percent" for zone in DISTRIBUTION_ZONES))
    return {
        f"{pattern}_{name}": distribution[name]
        for pattern, distribution in distributions.items()
        if pattern != "normal"
        for name in names
    }


def _build_change_columns(change: dict[str, Any]) -> dict[str, Any]:
    return (
        {"prior_days": change["days"], "prior_volume_ml": change["volumes_ml"]["lungs"]["before"]}
        | {f"{pattern}_change_points": values["change"] for pattern, values in change["regions"]["lungs"].items()}
        | {"prior_notes": " ".join(change["notes"])}
    )
