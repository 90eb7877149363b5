"""`lungcad ild`."""

from typing import Any

import click

from lungcad_core.cli._exam import exam_options, mask_options, run_exam
from lungcad_core.cli._shared import add_scan_options, model_option


@click.command()
@add_scan_options
@mask_options
@model_option
@exam_options
def command(model: str | None, **options: Any) -> None:
    """Map and quantify six patterns over the lungs and, with --prior, their change by lobe."""
    run_exam(only="patterns", pattern_model=model, **options)
