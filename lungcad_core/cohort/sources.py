"""The table of which scan each case is. Paths often name patients, so it lies outside the cohort's directory."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lungcad_core.cache import get_cache_directory
from lungcad_core.cohort.case_analysis import Outcome
from lungcad_core.cohort.cases import Case
from lungcad_core.errors import LungCADError
from lungcad_core.output_staging import WouldOverwriteError, stage_output_directory
from lungcad_core.reporting.result_directory import get_sources_path
from lungcad_core.tables import read_table, write_table

COLUMNS = ("case_id", "path", "series", "problem")


def list_sources_paths(output_directory: Path) -> list[Path]:
    """Where the table may lie: beside the directory or, if that parent is read-only, in the user's cache."""
    preferred_path = get_sources_path(output_directory)
    digest = hashlib.sha256(os.fsencode(preferred_path)).hexdigest()[:10]
    return [preferred_path, get_cache_directory() / "cohorts" / digest / preferred_path.name]


def find_sources_path(output_directory: Path) -> Path | None:
    """The table that was written last. None if there is none."""
    paths = filter(os.path.isfile, list_sources_paths(output_directory))
    return max(paths, key=os.path.getmtime, default=None)


def read_sources(path: Path | None) -> list[dict[str, str]]:
    """No rows, if the file is absent or is another table."""
    if path is not None:
        with suppress(LungCADError):
            return [{name: row.text(name) for name in COLUMNS} for row in read_table(path, COLUMNS)]
    return []


def write_sources(
    output_directory: Path,
    cases: Sequence[Case],
    outcomes: Mapping[str, Outcome],
    earlier_rows: Sequence[dict[str, str]],
    overwrite: bool,
) -> None:
    """An earlier row stays while its case's directory holds that scan's results, which are otherwise untraceable."""
    rows = {}
    for case in cases:
        problem = outcomes[case.case_id].detail if outcomes else ""
        values = map(_escape_surrogates, (case.case_id, case.path, case.series or "", problem))
        row = dict(zip(COLUMNS, values, strict=True))
        rows[case.case_id, row["path"], row["series"]] = row
    for row in earlier_rows:
        was_replaced = row["case_id"] in outcomes and outcomes[row["case_id"]].row
        if (output_directory / row["case_id"]).is_dir() and not was_replaced:
            rows.setdefault((row["case_id"], row["path"], row["series"]), row)
    for path in list_sources_paths(output_directory):
        try:
            with stage_output_directory(path.parent, overwrite) as staging_directory:
                write_table(staging_directory / path.name, rows.values())
            return
        except WouldOverwriteError:
            raise
        except LungCADError:  # The directory is not writable.
            continue
    if outcomes:
        logging.getLogger(__name__).warning(
            "The table of which scan each case is was not written: neither the parent of the output directory nor "
            "LUNGCAD_CACHE is writable. Give each case a case_id in a manifest."
        )


def _escape_surrogates(text: object) -> str:
    """A path that is not UTF-8 contains surrogate escapes, which cannot be encoded."""
    return str(text).encode(errors="backslashreplace").decode()
