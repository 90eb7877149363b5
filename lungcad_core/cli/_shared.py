"""Options and printing that several commands share."""

import json
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from lungcad_core.learning.devices import DEVICES
from lungcad_core.progress import Progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
out_option = click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write the result files here.")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace even another scan's results, edited files and others' files."
)
device_option = click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where networks run.")
insecure_option = click.option("--insecure", is_flag=True, help="Accept a remote --scheduler without TLS.")
model_option = click.option("--model", metavar="NAME|FILE", help="A shipped model (see `lungcad models`) or a file.")


def add_scan_options(function: Callable[..., None]) -> Callable[..., None]:
    """The arguments of `load_scan`, as `path`, `series`, `thickness` and `orientation`."""
    for option in (
        click.option(
            "--orientation", metavar="XYZ", help="Where the header's L, P and S truly point; RAS if turned by 180°."
        ),
        click.option("--thickness", type=float, metavar="MM", help="The slice thickness, if the file lacks it."),
        click.option("--series", metavar="NUMBER|UID", help="Which DICOM series, by SeriesNumber or UID."),
        click.argument("path", metavar="SCAN", type=click.Path(path_type=Path)),
    ):
        function = option(function)
    return function


@contextmanager
def show_progress_bar() -> Iterator[Progress]:
    """A progress callback that draws on standard error, if the work takes over a second."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its own is for processes, and starts a second Python to watch over it.
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=1.0, bar_format=layout, delay=1, leave=False, mininterval=interval, miniters=0) as bar:

        def report_progress(fraction: float, message: str) -> None:
            bar.set_description_str(message, refresh=False)
            bar.update(min(fraction, 1) - bar.n)

        yield report_progress


def print_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Aligned columns. Floats get one decimal, and None a dash."""
    cells = [
        [f"{value:.1f}" if isinstance(value, float) else "-" if value is None else str(value) for value in row]
        for row in rows
    ]
    lines = [list(header), *cells] if header else cells
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(f"Note: {note}")
