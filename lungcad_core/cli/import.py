"""`lungcad import`."""

from pathlib import Path

import click

from lungcad_core.cli._shared import json_option, print_json, print_notes, print_table, show_progress_bar


@click.group()
def command() -> None:
    """Turn a public data set into training data."""


@command.command()
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder to fill.")
@click.option("--jobs", type=click.IntRange(1), help="Local processes; by default, one a core.")
@json_option
def lidc(source: Path, out: Path, jobs: int | None, as_json: bool) -> None:
    """LIDC-IDRI as TCIA serves it: DICOM series and annotation XML, anywhere under SOURCE.

    The result is what `lungcad train nodule` and `lungcad evaluate nodule` read. A series that cannot be used is
    named and left out.
    """
    from lungcad_core.training.nodules.lidc_import import import_lidc

    with show_progress_bar() as progress:
        result = import_lidc(source, out, jobs, progress)
    if as_json:
        print_json(result)
        return
    print_table((), [(name.capitalize(), result[name]) for name in ("nodules", "patients", "series")])
    print_notes(f"Left out: {problem}" for problem in result["skipped"])
