"""`lungcad demo`."""

from pathlib import Path

import click

import lungcad_core as lc
from lungcad_core.cli._shared import device_option, json_option, out_option, overwrite_option, show_progress_bar


@click.command()
@click.option("--phantom", is_flag=True, help="Use a generated chest, which needs no network.")
@device_option
@out_option
@overwrite_option
@json_option
def command(phantom: bool, device: str, out: Path | None, overwrite: bool, as_json: bool) -> None:
    """Analyse a sample scan and write a report.

    The first run downloads one public CT (35 MB). Files go to lungcad-demo unless --out is given.
    """
    from lungcad_core import samples
    from lungcad_core.cli._results import write_and_print_exam

    click.echo(f"Sample: {'a generated chest; all in it is simulated' if phantom else samples.DEMO_CREDIT}", err=True)
    scan = samples.phantom().scan if phantom else lc.load_scan(samples.demo_scan_path())
    points = samples.phantom().nodules_lps if phantom else ()  # Its round patches of disease would be found as masses.
    with show_progress_bar() as progress:
        exam = lc.analyse(scan, points=points, search=not phantom, device=device, progress=progress)
    write_and_print_exam(exam, out or Path("lungcad-demo"), as_json, overwrite=overwrite)
