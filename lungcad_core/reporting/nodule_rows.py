"""The nodules of result.json as the rows of a table, and as lines of text."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from lungcad_core.reporting.stamps import format_stamp
from lungcad_core.tables import write_table

MEASUREMENT_FIELDS = ("long_axis_mm", "short_axis_mm", "mean_diameter_mm", "volume_mm3", "mean_hu", "type", "solid_mm")
RATING_FIELDS = ("calcified", "spiculated", "reading", "suspicion")
OTHER_FIELDS = (
    *("detected", "confidence", "mass_mg", "solid_volume_mm3", "pleura_mm", "fissure_mm"),
    *("diameter_uncertainty_mm", "volume_uncertainty_percent", "proposed_appearance"),
    *("lobe", "series_number", "image_number", "confirmed"),
)
CHANGE_FIELDS = ("days", "growth", "diameter_change_mm", "volume_change_percent", "doubling_days")
FEATURE_PREFIX = "ibsi_"
"""Begins the name of each radiomic feature's column."""


def build_nodule_rows(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each nodule of result.json."""
    return [
        {"name": nodule["name"]}
        | dict(zip(("L_mm", "P_mm", "S_mm"), nodule["centre_lps"], strict=True))
        | {name: nodule[name] for name in (*MEASUREMENT_FIELDS, *RATING_FIELDS)}
        | dict(zip(("suspicion_from", "suspicion_to"), nodule["suspicion_range"], strict=True))
        | {"reader_rating": nodule["reader_rating"], "overridden": " ".join(nodule["overridden"])}
        | {name: nodule[name] for name in OTHER_FIELDS}
        | (_build_change_columns(nodule["follow_up"]) if "follow_up" in nodule else {})
        | (_build_guideline_columns(nodule["guidelines"]) if "guidelines" in nodule else {})
        | {"measurement_plane": nodule["measurement_plane"], "side": nodule["side"]}
        | {"notes": " ".join(nodule["notes"]), "made_by": format_stamp(nodule["model"])}
        | (_build_radiomics_columns(nodule["radiomics"]) if "radiomics" in nodule else {})
        for nodule in entries
    ]


def write_nodule_table(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Features keep seven significant digits: some are too small for a table's usual four decimals."""

    def format_cell(name: str, value: Any) -> Any:
        return Decimal(f"{value:.7g}") if name.startswith(FEATURE_PREFIX) and value is not None else value

    write_table(path, ({name: format_cell(name, value) for name, value in row.items()} for row in rows))


def format_clinical_lines(nodule: dict[str, Any]) -> list[str]:
    """Its change and what each guideline says. Every line that a reader has not confirmed is marked."""
    lines = []
    if change := nodule.get("follow_up"):
        unconfirmed = change["prior"] and not change["confirmed"]
        lines.append(f"Since the prior{', match unconfirmed' if unconfirmed else ''}: {change['summary']}")
    if guidance := nodule.get("guidelines"):
        for advice in guidance["advice"]:
            rule = f"{advice['rule']}{', unconfirmed' if advice['result'] and not guidance['confirmed'] else ''}"
            row = [f"[{advice['row']}]"] if advice["row"] else []
            lines.append(" ".join([f"{rule}: {advice['summary']}.", *row, *advice["notes"]]))
        lines += guidance["notes"]
    return lines


def _build_radiomics_columns(radiomics: dict[str, Any]) -> dict[str, Any]:
    return {"radiomics": radiomics["note"]} | {
        FEATURE_PREFIX + name: value for name, value in radiomics["features"].items()
    }


def _build_change_columns(change: dict[str, Any]) -> dict[str, Any]:
    prior = change["prior"] or {}
    return (
        {"match": change["status"], "match_confirmed": change["confirmed"]}
        | {f"prior_{name}": prior.get(name) for name in ("mean_diameter_mm", "volume_mm3")}
        | {name: change[name] for name in CHANGE_FIELDS}
    )


def _build_guideline_columns(guidance: dict[str, Any]) -> dict[str, Any]:
    management, *risks = guidance["advice"]
    remarks = [f"{advice['rule']}: {advice['row'] or advice['summary']}." for advice in risks if advice["risk"] is None]
    remarks += [note for advice in (*guidance["advice"], guidance) for note in advice["notes"]]
    return (
        {"lobe": guidance["facts"]["lobe"], "guideline": management["rule"], "advice": management["summary"]}
        | {"guideline_row": management["row"], "category": management["label"]}
        | {f"{advice['rule'].lower()}_risk": advice["risk"] for advice in risks}
        | {"guideline_confirmed": guidance["confirmed"], "guideline_notes": " ".join(remarks)}
    )
