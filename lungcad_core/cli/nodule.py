"""`lungcad nodule`."""

from typing import Any

import click

from lungcad_core.cli._exam import exam_options, nodule_options, run_exam
from lungcad_core.cli._shared import add_scan_options, model_option


@click.command()
@add_scan_options
@nodule_options
@model_option
@exam_options
def command(model: str | None, **options: Any) -> None:
    """Find nodules, or take the one at each point; outline, measure and rate them.

    Each point option can be repeated. Points are numbered from 1: first all --at, then --ras, --voxel and --markups.
    If a point holds no nodule, the others are still reported and the exit status is 1. With facts about the patient,
    guidelines are applied; with --prior, each nodule's change is measured.
    """
    run_exam(only="nodules", rank=False, nodule_model=model, **options)
