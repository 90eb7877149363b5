"""Many scans at once: a directory for each, tables of all, and a page to check them on."""

import base64
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lungcad_core.cohort.case_analysis import THUMBNAIL, Outcome, Settings, analyse_case, create_failed_outcome
from lungcad_core.cohort.cases import Case, find_cases
from lungcad_core.cohort.sources import find_sources_path, read_sources, write_sources
from lungcad_core.errors import LungCADError
from lungcad_core.exam.report_text import PROGRESSION_VALUES
from lungcad_core.files import PathLike
from lungcad_core.learning.model_file import find_model, read_card
from lungcad_core.nodule.result import SUSPICION_MEANING
from lungcad_core.output_staging import (
    create_checksum_manifest,
    lock_directory,
    require_unmodified_files,
    stage_output_directory,
)
from lungcad_core.parallel import LOST, check_scheduler, run_tasks
from lungcad_core.patterns import COLOURS
from lungcad_core.progress import Progress, ignore_progress
from lungcad_core.reporting.nodule_rows import write_nodule_table
from lungcad_core.reporting.pages import write_page
from lungcad_core.reporting.result_directory import CASE_RECORD, COHORT, RESULT, get_sources_path
from lungcad_core.tables import write_table

NODULES = "nodules.csv"
OVERVIEW = "index.html"
TABLES = (COHORT, OVERVIEW, NODULES)
LEGACY_SOURCES = "sources.csv"
"""0.1.0 kept the table of paths inside the directory."""
MAX_DEFAULT_JOBS = 4
"""Each job holds a scan and the models, and uses its fraction of the cores."""


def run_cohort(
    sources: Iterable[PathLike],
    out: PathLike,
    model: PathLike | None = None,
    nodule_model: PathLike | None = None,
    dicom: bool = False,
    device: str = "auto",
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
    overwrite: bool = False,
    insecure: bool = False,
    search: bool = True,
    features: bool = False,
) -> list[Outcome]:
    """Analyse every case in these scans, folders and manifests, but for those that `out` already holds.

    A case that fails has a `cause`, and does not stop the others. Only with `overwrite` are another scan's results,
    edited files and others' files replaced. `jobs`, `scheduler` and `insecure` are those of `run_tasks`.
    `features` adds each nodule's IBSI features to nodules.csv.
    """
    check_scheduler(scheduler, insecure)
    output_directory = Path(out).resolve()
    models = _resolve_model(model, "ild"), _resolve_model(nodule_model, "nodule")
    settings = Settings(output_directory, *models, dicom, device, overwrite, search, features)
    sources = list(sources)
    output_paths = {get_sources_path(output_directory), *(output_directory / name for name in TABLES)}
    if conflicts := output_paths & {Path(source).resolve() for source in sources}:
        raise LungCADError("The results would overwrite this manifest. Choose another output folder.", min(conflicts))
    cases = find_cases(sources, output_directory)
    with lock_directory(output_directory, timeout_seconds=0):
        earlier_sources = _prepare_directory(output_directory, cases, overwrite)
        outcomes = _run_cases(cases, settings, jobs, scheduler, insecure, progress)
        outcomes_by_id = {outcome.case_id: outcome for outcome in outcomes}
        write_sources(output_directory, cases, outcomes_by_id, earlier_sources, overwrite)
        _write_tables(output_directory, outcomes, overwrite)
    return outcomes


def _prepare_directory(directory: Path, cases: Sequence[Case], overwrite: bool) -> list[dict[str, str]]:
    """Check that the tables may be replaced, and remove them. Returns the rows of the earlier table of sources."""
    if os.path.exists(directory / RESULT):  # noqa: PTH110 - Path.exists raises where the directory cannot be entered
        raise LungCADError("The folder holds other results. Choose another output folder.", directory)
    legacy_rows = read_sources(directory / LEGACY_SOURCES)
    legacy_names = [LEGACY_SOURCES] if legacy_rows else []
    if legacy_rows or any(directory.glob(f"*/{CASE_RECORD}")):
        last_name = COHORT if (directory / COHORT).exists() else LEGACY_SOURCES
        create_checksum_manifest(directory, [*TABLES, *legacy_names], last_name)
    if not overwrite:
        nodule_names = [NODULES] if any(case.points for case in cases) else []
        require_unmodified_files(directory, [COHORT, OVERVIEW, *legacy_names, *nodule_names])
    earlier_rows = [*read_sources(find_sources_path(directory)), *legacy_rows]
    write_sources(directory, cases, {}, earlier_rows, overwrite)
    with stage_output_directory(directory, overwrite, [*TABLES, *legacy_names]):
        pass  # If this run is interrupted, the earlier tables would be stale.
    return earlier_rows


def _run_cases(
    cases: Sequence[Case],
    settings: Settings,
    jobs: int | None,
    scheduler: str | None,
    insecure: bool,
    progress: Progress,
) -> list[Outcome]:
    """The outcomes, in the order of `cases`."""
    from joblib import cpu_count

    tasks = [(case, settings) for case in cases]
    jobs = jobs or min(cpu_count(only_physical_cores=True), MAX_DEFAULT_JOBS)
    outcomes = {}
    progress(0, f"0 of {len(cases)} cases")
    for outcome in run_tasks(
        analyse_case, tasks, jobs, scheduler, partial(create_failed_outcome, cause=LOST), insecure
    ):
        outcomes[outcome.case_id] = outcome
        progress(len(outcomes) / len(cases), f"{len(outcomes)} of {len(cases)} cases")
    return [outcomes[case.case_id] for case in cases]


def _write_tables(directory: Path, outcomes: Sequence[Outcome], overwrite: bool) -> None:
    rows = build_cohort_rows(outcomes)
    nodule_rows = [{"case_id": outcome.case_id} | row for outcome in outcomes for row in outcome.nodules]
    with stage_output_directory(directory, overwrite, last=[COHORT]) as staging_directory:
        if nodule_rows:
            write_nodule_table(staging_directory / NODULES, nodule_rows)
        write_page(
            staging_directory / OVERVIEW,
            "cohort.html",
            rows=sorted(rows, key=_compute_priority, reverse=True),
            thumbnail=partial(_encode_thumbnail, directory),
            colours=COLOURS,
            suspicion_meaning=SUSPICION_MEANING,
        )
        write_table(staging_directory / COHORT, rows)


def build_cohort_rows(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """The rows of cohort.csv."""
    return [
        {"case_id": outcome.case_id, "status": "failed" if outcome.cause else "ok", "cause": outcome.cause}
        | outcome.row
        for outcome in outcomes
    ]


def _compute_priority(row: dict[str, Any]) -> tuple[bool, int, bool, float]:
    """The order of the page: quality flags, then the dominant nodule's reading, other findings, and abnormal lung."""
    reading = {"intermediate": 1, "high": 2}.get(row.get("dominant_reading", ""), 0)
    return (
        bool(row.get("quality")),
        2 if row.get("dominant_growth") in PROGRESSION_VALUES else reading,
        bool(row.get("opacities")),
        -row.get("normal_percent", 0),
    )


def _resolve_model(model: PathLike | None, task: str) -> str:
    """How workers name the model: a shipped one by its name, and a file by its absolute path."""
    path = find_model(model or task)
    read_card(path).require_task(task)
    return str(path.resolve()) if model and path == Path(model) else str(model or task)


def _encode_thumbnail(out: Path, row: dict[str, Any]) -> str:
    try:
        return "data:image/jpeg;base64," + base64.b64encode((out / row["case_id"] / THUMBNAIL).read_bytes()).decode()
    except OSError as error:
        raise LungCADError(
            f"The results of {row['case_id']} are not in this folder. Put it on storage that all workers share.", out
        ) from error
