"""Printing an analysis, and writing its files."""

from pathlib import Path
from typing import Any

import click

import lungcad_core as lc
from lungcad_core.cli._shared import print_json, print_notes, print_table
from lungcad_core.errors import NoNoduleError
from lungcad_core.exam.nodule_text import is_doubtful, is_mass
from lungcad_core.exam.report_text import format_not_assessed
from lungcad_core.exam.result import Exam
from lungcad_core.patterns import PATTERNS, format_title
from lungcad_core.reporting.nodule_rows import format_clinical_lines
from lungcad_core.reporting.outputs import build_result, write_exam
from lungcad_core.reporting.stamps import format_stamp


def write_and_print_exam(
    exam: Exam, out: Path | None, as_json: bool, dicom: bool = False, overwrite: bool = False, features: bool = False
) -> None:
    """Write the files if there is a directory for them and print the result. Then raise if a point held no nodule."""
    radiomics = [lc.radiomic_features(exam.scan, nodule) for nodule in exam.nodules if features]
    if out:
        write_exam(exam, out, dicom, overwrite, radiomics)
    result = build_result(exam, radiomics) if radiomics else exam.to_dict()
    if as_json:
        print_json(result)
    else:
        for flag in exam.quality:
            click.secho(f"Quality: {flag.message}", bold=True)
        if exam.nodules:
            _print_nodules(result)
        if exam.patterns:
            _print_patterns(result["patterns"], has_leading_gap=bool(exam.nodules))
        flagged = {flag.message for flag in exam.quality}
        notes = dict.fromkeys([*result["scan"]["notes"], *result.get("patterns", {}).get("notes", ())])
        print_notes(note for note in notes if note not in flagged)
        if exam.nodules_assessed and exam.not_searched and exam.nodules and not exam.patterns:
            click.echo(
                f"\nIMPRESSION\n{result['impression']}\n{format_not_assessed(result)}\n"
            )  # The table above holds the findings.
        else:
            click.echo(f"\n{result['text']}\n")
        if out:
            click.echo(f"Report: {out / 'report.html'}")
    if exam.refused:
        raise NoNoduleError("\n".join(f"{point['name']}: {point['message']}" for point in exam.refused))


def _print_nodules(result: dict[str, Any]) -> None:
    rows = [
        (
            nodule["name"],
            _format_lobe(nodule),
            "{long_axis_mm:.1f} x {short_axis_mm:.1f}".format(**nodule),
            nodule["volume_mm3"] and round(nodule["volume_mm3"]),
            round(nodule["mean_hu"]),
            ", ".join([nodule["type"], *(sign for sign in ("spiculated", "calcified") if nodule[sign])]),
            *_format_rating(nodule),
        )
        for nodule in result["nodules"]
    ]
    print_table(("Name", "Lobe", "Axes, mm", "Volume, mm3", "HU", "Type", "Suspicion", "Reading"), rows)
    for nodule in result["nodules"]:
        if lines := format_clinical_lines(nodule):
            click.echo("\n  ".join([f"\n{nodule['name']}", *lines]))
    click.echo(f"\n{result['suspicion_meaning']}\n{format_stamp(result['nodules'][0]['model'])}")
    print_notes(f"{nodule['name']}: {note}" for nodule in result["nodules"] for note in nodule["notes"])
    print_notes(result["prior"]["notes"] if "prior" in result else ())


def _format_lobe(nodule: dict[str, Any]) -> str | None:
    if nodule["lobe"] in nodule["possible_lobes"]:
        return " or ".join(nodule["possible_lobes"])
    return nodule["lobe"] or nodule["side"]


def _format_rating(nodule: dict[str, Any]) -> tuple[str | None, str]:
    """The suspicion and the reading. The suspicion presumes a nodule, so a doubtful one has none."""
    if is_doubtful(nodule):
        return None, "possible mass" if is_mass(nodule) else "doubtful"
    return "{:.2f} ({:.2f} to {:.2f})".format(nodule["suspicion"], *nodule["suspicion_range"]), nodule["reading"]


def _print_patterns(patterns: dict[str, Any], has_leading_gap: bool) -> None:
    rows = [
        (
            name,
            region["volume_ml"] and round(region["volume_ml"]),
            *region["percent"].values(),
            region["normalised_laa950_percent"],
            region["laa950_percent"],
        )
        for name, region in patterns["regions"].items()
    ]
    if has_leading_gap:
        click.echo()
    click.echo("Patterns, in percent of each region:")
    print_table(("Region", "ml", *map(format_title, PATTERNS), "LAA-950 normalised", "LAA-950"), rows)
    if change := patterns.get("change"):
        click.echo(f"\nChange in {change['days'] or 'an unknown number of'} days, in percentage points:")
        change_rows = [
            (name, *(f"{round(values['change'], 1) + 0:+.1f}" for values in region.values()))
            for name, region in change["regions"].items()
        ]
        print_table(("Region", *map(format_title, PATTERNS)), change_rows)
        print_notes(change["notes"])
    click.echo("\n" + format_stamp(patterns["model"]))
