"""`lungcad batch`."""

from pathlib import Path

import click

import lungcad_core as lc
from lungcad_core.cli._exam import dicom_option, nodule_model_option
from lungcad_core.cli._shared import (
    device_option,
    insecure_option,
    json_option,
    model_option,
    overwrite_option,
    print_json,
    print_table,
    show_progress_bar,
)


@click.command()
@click.argument("sources", metavar="CASE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="Write the results here.")
@model_option
@nodule_model_option
@click.option("--search/--no-search", default=True, help="For nodules beside those at the manifest's points.")
@click.option("--features", is_flag=True, help="Add IBSI shape, intensity and texture features to nodules.csv.")
@dicom_option
@device_option
@click.option("--jobs", type=click.IntRange(1), help="Local processes; by default one a core, up to 4.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the cases on this Dask cluster.")
@insecure_option
@overwrite_option
@json_option
def command(
    sources: tuple[Path, ...],
    out: Path,
    model: str | None,
    nodule_model: str | None,
    search: bool,
    features: bool,
    dicom: bool,
    device: str,
    jobs: int | None,
    scheduler: str | None,
    insecure: bool,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Find and assess nodules, and map patterns, on many scans.

    A CASE is a scan, a folder of scans, or a manifest with the column scan and, if you wish, case_id, series,
    prior, L, P and S. A rerun skips what is finished. If a case fails, the others go on and the exit status is 1.
    """
    from lungcad_core.cohort.run import build_cohort_rows, run_cohort
    from lungcad_core.cohort.sources import find_sources_path

    with show_progress_bar() as progress:
        outcomes = run_cohort(
            sources,
            out,
            model,
            nodule_model,
            dicom,
            device,
            jobs,
            scheduler,
            progress,
            overwrite,
            insecure,
            search,
            features,
        )
    rows = build_cohort_rows(outcomes)
    failed = [outcome for outcome in outcomes if outcome.cause]
    skipped_count = sum(outcome.skipped for outcome in outcomes)
    sources_path = find_sources_path(out)
    if as_json:
        cases = [row | {"skipped": outcome.skipped} for row, outcome in zip(rows, outcomes, strict=True)]
        print_json({"lungcad": lc.__version__, "failed": len(failed), "skipped": skipped_count, "cases": cases})
    else:
        columns = ("case_id", "status", "normal_percent", "fibrosis_percent", "emphysema_percent", "nodules", "quality")
        header = ("Case", "Status", "Normal, %", "Fibrosis, %", "Emphysema, %", "Nodules", "Quality")
        print_table(header, ([row.get(name) for name in columns] for row in rows))
        click.echo("".join(f"\n{line}" for line in {row["made_by"] for row in rows if "made_by" in row}))
        if skipped_count:
            click.echo(f"{skipped_count} of {len(rows)} were finished already, and were skipped.")
        click.echo(f"Overview: {out / 'index.html'}")
        if sources_path:
            click.echo(f"Only {sources_path} says which scan each case is.")
    if failed:
        causes = "".join(f"\n  {outcome.case_id}: {outcome.cause}" for outcome in failed)
        reference = f" {sources_path} has the details." if sources_path else ""
        raise lc.LungCADError(f"{len(failed)} of {len(rows)} cases failed.{reference}{causes}")
