"""A result directory holds one scan, whose analyses may be written one after the other."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lungcad_core.errors import LungCADError
from lungcad_core.exam.decisions import find_discarded_review
from lungcad_core.files import translate_write_errors
from lungcad_core.output_staging import WouldOverwriteError, create_checksum_manifest

RESULT = "result.json"
REPORT = "report.html"
SECTIONS = ".report.json"
"""By analysis, its images and its flags: with result.json, all that the report is made from."""
CASE_RECORD = "case.json"
COHORT = "cohort.csv"
"""Written last into the directory of a cohort's finished case, and into the cohort's."""
FILES = {
    "nodules": ("nodules.seg.nrrd", "nodules.csv", "nodules.seg.dcm", "nodules.sr.dcm"),
    "opacities": ("opacities.seg.nrrd", "opacities.seg.dcm", "opacities.sr.dcm"),
    "patterns": (
        "patterns.seg.nrrd",
        "lobes.seg.nrrd",
        "trees.seg.nrrd",
        "regions.csv",
        "change.csv",
        "patterns.seg.dcm",
        "patterns.sr.dcm",
    ),
}
ANALYSIS_FILES = tuple(name for names in FILES.values() for name in names)
ENTRIES = {
    "nodules": (
        "suspicion_meaning",
        "nodules",
        "refused",
        "not_searched",
        "prior",
        "ranking",
        "dominant",
        "category",
        "decisions",
    ),
    "opacities": ("opacities", "pleura_assessed"),
    "patterns": ("patterns",),
}
"""Each analysis's part of result.json."""


def select_retained_results(directory: Path, result: dict[str, Any], overwrite: bool) -> dict[str, Any]:
    """The entries and `files` that stay beside `result`: the same scan's other analyses.

    Raises if writing `result` here would discard another scan's results, a review, or files of unknown origin.
    """
    with translate_write_errors(directory):
        if any(map(Path.exists, (directory / CASE_RECORD, directory / COHORT, *directory.glob(f"*/{CASE_RECORD}")))):
            raise LungCADError("The folder holds a cohort's results. Choose another folder.", directory)
        earlier = read_record(directory / RESULT)
        is_same_scan = all(earlier.get(name) == result[name] for name in ("scan_digest", "format"))
        if "scan_digest" in earlier:
            if not (is_same_scan or overwrite):
                cause = "The folder holds results of another scan, thickness or orientation."
                raise WouldOverwriteError.from_cause(cause, directory)
            if not overwrite:
                require_review_preserved(earlier, result, directory)
            create_checksum_manifest(directory, earlier["files"], RESULT)
        analyses = [analysis for analysis in ("nodules", "patterns") if analysis not in result]
        if "nodules" in analyses and "nodules" in earlier:  # Only the nodule analysis finds every kind of opacity.
            analyses.append("opacities")
        present_names = [name for analysis in analyses for name in FILES[analysis] if (directory / name).exists()]
    if not overwrite and (unknown_names := [name for name in present_names if name not in earlier["files"]]):
        cause = f"The folder holds {', '.join(unknown_names)}, of which no {RESULT} there tells the scan."
        raise WouldOverwriteError.from_cause(cause, directory)
    if not is_same_scan:
        return {"files": []}
    entries = {name: earlier[name] for analysis in analyses for name in ENTRIES[analysis] if name in earlier}
    return entries | {"files": [name for name in present_names if name in earlier["files"]]}


def require_review_preserved(earlier: dict[str, Any], result: dict[str, Any], directory: Path) -> None:
    """Raise WouldOverwriteError if replacing the `earlier` result by `result` would discard a reader's decision."""
    if discarded := find_discarded_review(earlier, result):
        cause = (
            f"The folder holds a reviewed result, and this one lacks the reader's decisions: {', '.join(discarded)}."
        )
        raise WouldOverwriteError.from_cause(cause, directory)


def get_sources_path(cohort: Path) -> Path:
    """Where a cohort's table of paths lies."""
    cohort = cohort.resolve()
    return cohort.parent / f"{cohort.name}.sources.csv"


def read_record(path: Path) -> dict[str, Any]:
    """A LungCAD JSON file that lists `files`. One that is absent, damaged or foreign lists none."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.read_bytes())
        return record | {"files": list(record["files"])}
    return {"files": []}
