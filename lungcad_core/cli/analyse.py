"""`lungcad analyse`."""

from typing import Any

import click

from lungcad_core.cli._exam import exam_options, mask_options, nodule_model_option, nodule_options, run_exam
from lungcad_core.cli._shared import add_scan_options, model_option


@click.command()
@add_scan_options
@nodule_options
@mask_options
@model_option
@nodule_model_option
@exam_options
def command(model: str | None, **options: Any) -> None:
    """The whole exam: nodules, the most worrying first, patterns, and findings to paste into a report.

    It takes the options of the commands nodule and ild.
    """
    run_exam(pattern_model=model, **options)
