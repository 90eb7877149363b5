"""`lungcad evaluate`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import lungcad_core as lc
from lungcad_core.cli._rois import COLLECTION, load_rois
from lungcad_core.cli._shared import (
    device_option,
    insecure_option,
    json_option,
    out_option,
    overwrite_option,
    print_json,
    print_notes,
    print_table,
    show_progress_bar,
)


@click.group()
def command() -> None:
    """Run the papers' experiments on your own data.

    With --out, the results are written as result.json, results.csv and report.html. An interrupted experiment
    resumes when the same command is given again.
    """


def add_experiment_options(methods: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def parse_methods(context: click.Context, option: click.Parameter, text: str) -> list[str]:
        return text.lower().replace(",", " ").split()

    def add_options(function: Callable[..., None]) -> Callable[..., None]:
        for option in (
            json_option,
            overwrite_option,
            out_option,
            device_option,
            insecure_option,
            click.option("--scheduler", metavar="ADDRESS", help="Run the folds on this Dask cluster."),
            click.option("--jobs", type=click.IntRange(1), help="Local processes; by default, one a core."),
            click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same result."),
            click.option(
                "--effort", type=click.FloatRange(0, min_open=True), default=1.0, help="Scales training time."
            ),
            click.option(
                "--methods", default=methods, show_default=True, callback=parse_methods, help="Separated by commas."
            ),
        ):
            function = option(function)
        return function

    return add_options


def run_experiment(
    experiment: Callable[..., dict[str, Any]],
    data: Any,
    facts: dict[str, Any],
    *,
    jobs: int | None,
    scheduler: str | None,
    device: str,
    out: Path | None,
    overwrite: bool,
    insecure: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run an experiment, add `facts` on its data to the result, then write and print that."""
    from lungcad_core.learning.cross_validation import Compute
    from lungcad_core.training.papers.report import (
        build_tables,
        check_output_directory,
        format_summary,
        write_experiment,
    )

    if out and not overwrite:
        check_output_directory(out)
    with show_progress_bar() as progress:
        compute = Compute(jobs, scheduler, device, out and out / "folds", progress, insecure)
        result = facts | experiment(data, compute=compute, **settings)
    if out:
        write_experiment(result, out, overwrite)
    if as_json:
        print_json(result)
        return
    click.echo(click.wrap_text(format_summary(result), 110))
    for table in build_tables(result):
        click.secho(f"\n{table.title}", bold=True)
        print_table(table.header, table.rows)
    click.echo()
    print_notes(result["notes"])
    if out:
        click.echo(f"Report: {out / 'report.html'}")


@command.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--task", type=click.Choice(["all", "clear"]), default="all", help="clear: three readers or more.")
@click.option("--folds", type=click.IntRange(2), help="Patient-wise folds; by default those of nodules.csv, or 5.")
@click.option("--leave-one-out", is_flag=True, help="Leave out one patient at a time.")
@add_experiment_options("dbn,cnn,sift-lbp-knn,fractal-svm,ruler,lungcad")
def nodule(data: Path, **options: Any) -> None:
    """Compare nodule classifiers: sensitivity, specificity and ROC.

    DATA is a folder that `lungcad import lidc` made. lungcad is the default model, and ruler the diameter alone.
    """
    if options["folds"] and options["leave_one_out"]:
        raise lc.LungCADError("--folds and --leave-one-out are two ways to split. Give one.")
    from lungcad_core.nodule.dataset import NoduleSet

    nodules = NoduleSet.load(data)
    from lungcad_core.nodule.paper.experiment import evaluate_nodules

    run_experiment(evaluate_nodules, nodules, {}, **options)


@command.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("--simulated", is_flag=True, help="Use 1,200 simulated ROIs from two simulated scanners.")
@click.option("--folds", type=click.IntRange(2), default=5, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=20, show_default=True, help="Each with new folds.")
@click.option("--by-roi", is_flag=True, help="Split by ROI, as the paper did, and not by patient.")
@click.option(
    "--group-by",
    type=click.Choice(["scanner", "site", "kernel"], case_sensitive=False),
    default="scanner",
    show_default=True,
    help="The groups that the designs train and test on.",
)
@click.option("--depth-study", is_flag=True, help="Add the CNN with 1 to 4 convolutions.")
@click.option("--ten-crops", is_flag=True, help="Add the CNN and SVM trained on ten fixed crops.")
@add_experiment_options("cnn,svm")
def ild(data: Path | None, simulated: bool, **options: Any) -> None:
    """Compare pattern classifiers within, across and between scanners.

    DATA is a .lungcad collection, or emphysema.npz. The methods are cnn, svm and lungcad, which is our network:
    fine-tuned on a collection, and trained anew on data that the starter model has seen.
    """
    if simulated == (data is not None):
        raise lc.LungCADError("Give either DATA, a collection of labelled ROIs, or --simulated.")
    from lungcad_core.ild.paper.experiment import evaluate_patterns
    from lungcad_core.ild.simulated_rois import simulated_rois

    rois, source = (
        load_rois(data) if data else (simulated_rois(), "SIMULATED ROIs: these figures say nothing of patients.")
    )
    facts = {"data": source, "simulated": simulated}
    run_experiment(evaluate_patterns, rois, facts, from_scratch=source != COLLECTION, **options)
