"""`lungcad info`."""

from pathlib import Path

import click

import lungcad_core as lc
from lungcad_core.cli._shared import add_scan_options, json_option, print_json, print_notes, print_table


@click.command()
@add_scan_options
@json_option
def command(path: Path, series: str | None, thickness: float | None, orientation: str | None, as_json: bool) -> None:
    """Describe a scan and what it is fit for."""
    from lungcad_core.imaging.description import describe_scan

    facts = describe_scan(lc.load_scan(path, series, thickness, orientation))
    if as_json:
        print_json(facts)
        return
    steps = " to ".join(dict.fromkeys(f"{step:.2f}" for step in facts["step_mm"] or ()))
    rows = [
        ("Series", facts["series_uid"]),
        ("Scanner", facts["scanner"]),
        ("Kernel", facts["kernel"]),
        ("Size", "{columns} x {rows} x {slices}".format(**facts)),
        ("Pixel, mm", "{:.3f} x {:.3f}".format(*facts["pixel_mm"])),
        ("Thickness, mm", facts["thickness_mm"] and f"{facts['thickness_mm']:g}"),
        ("Step, mm", steps or None),
        ("Gantry tilt, degrees", facts["tilt_degrees"]),
    ]
    answers = {True: "yes", False: "no", None: "unknown"}
    print_table(
        (), rows + [(f"Fit for {use.replace('_', ' ')}", answers[fit]) for use, fit in facts["fit_for"].items()]
    )
    print_notes(facts["notes"])
