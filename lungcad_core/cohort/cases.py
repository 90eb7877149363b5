"""The cases of a cohort, from the scans, directories and manifests that a user names."""

from __future__ import annotations

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.imaging.archives import ARCHIVE_ENDINGS
from lungcad_core.imaging.dicom.frames import read_frames
from lungcad_core.imaging.points import convert_ras_to_lps
from lungcad_core.imaging.reading import VOLUME_ENDINGS
from lungcad_core.imaging.scan import Point
from lungcad_core.nodule.guidelines.inputs import PATIENT_FIELDS, Patient, from_text
from lungcad_core.nodule.guidelines.spellings import NOT_KNOWN, build_spelling_map
from lungcad_core.reporting.result_directory import CASE_RECORD
from lungcad_core.tables import Row, describe_unused_columns, read_table

ALIASES = (
    dict.fromkeys(("path", "file", "folder", "scan_path", "image", "source"), "scan")
    | dict.fromkeys(("case", "id", "caseid"), "case_id")
    | {"thickness": "thickness_mm", "nodule": "name", "nodule_name": "name"}
    | dict.fromkeys(("prior_scan", "prior_path", "prior_file", "prior_folder", "previous_scan"), "prior")
    | dict.fromkeys(("days_since_prior", "interval_days"), "prior_days")
    | {f"{axis}_mm": axis for axis in "lpsraxyz"}
    | {f"coord{axis}": axis for axis in "xyz"}
)
PRIOR_COLUMNS = ("prior", "prior_series", "prior_days", "insist")
COLUMNS = {
    "scan",
    "case_id",
    "series",
    "thickness_mm",
    "orientation",
    "name",
    *"lpsra",
    *PATIENT_FIELDS,
    *PRIOR_COLUMNS,
}
NO_PRIOR = {*(word.replace("-", " ") for word in NOT_KNOWN), *NOT_KNOWN, "none"}
MANIFEST_ENDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".xls")
SCAN_ENDINGS = (*VOLUME_ENDINGS, *ARCHIVE_ENDINGS)
ID_PATTERN = re.compile(r"\w(?:[\w .+-]{0,62}\w)?")
RESERVED_NAMES = re.compile(r"(?i)(cohort|sources|nodules)\.csv|index\.html|(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


@dataclass(frozen=True)
class Prior:
    """A case's earlier scan. `days` and `insist` are those of `analyse`."""

    path: Path
    series: str | None = None
    days: int | None = None
    insist: bool = False


@dataclass(frozen=True)
class Case:
    """One scan to analyse. `path` is absolute, and often holds a patient's name; `case_id` never comes from it."""

    case_id: str
    path: Path
    series: str | None = None
    thickness_mm: float | None = None
    points: tuple[tuple[str, Point], ...] = ()
    patient: Patient | None = None
    orientation: str | None = None
    prior: Prior | None = None


def find_cases(sources: Iterable[PathLike], out: PathLike) -> list[Case]:
    """The cases in these scans, directories and manifests, in order. A case that is named twice counts once."""
    cases: dict[str, Case] = {}
    for source in (Path(source).absolute() for source in sources):
        if source.name.lower().endswith(MANIFEST_ENDINGS) and not source.is_dir():
            source_cases = read_manifest(source)
        else:
            paths = (
                _find_scans(source.resolve(), Path(out).resolve()) if source.is_dir() else [_resolve_scan_path(source)]
            )
            source_cases = [Case(create_case_id(path), path) for path in paths]
        for case in source_cases:
            if cases.setdefault(case.case_id.casefold(), case) != case:
                raise LungCADError(f"Two different cases would share the folder {case.case_id}. Give each a case_id.")
    if not cases:
        raise LungCADError("There are no cases. Name scans, folders of scans, or a manifest with a row for each.")
    return list(cases.values())


def create_case_id(path: Path, series: str | None = None) -> str:
    """The same for one path and series, whatever else is in the cohort."""
    return "case-" + hashlib.sha256(os.fsencode(path) + b"\0" + (series or "").encode()).hexdigest()[:10]


def read_manifest(path: Path) -> list[Case]:
    """A row for each scan, or for each nodule of it. Paths count from the manifest's directory."""
    cases: dict[str, Case] = {}
    rows = read_table(path, ["scan"], ALIASES)
    if unused := describe_unused_columns(rows, COLUMNS):
        logging.getLogger(__name__).warning("%s: %s", path, unused)
    for row in rows:
        case = _parse_case(row)
        earlier = cases.get(case.case_id)
        if earlier:
            values = {name: value for name, value in vars(case).items() if value is not None and name != "points"}
            if any(getattr(earlier, name) not in (None, value) for name, value in values.items()):
                raise row.error(f"it disagrees with an earlier row of {case.case_id}. Let only the nodule differ")
            case = replace(earlier, **values, points=earlier.points + case.points)
        cases[case.case_id] = case
    return list(cases.values())


def _parse_case(row: Row) -> Case:
    if not row.text("scan"):
        raise row.error("it names no scan. Give the path on every row")
    path = _parse_path(row, "scan")
    series = _normalise_series(row.text("series"))
    case_id = row.text("case_id") or create_case_id(path, series)
    if not ID_PATTERN.fullmatch(case_id) or RESERVED_NAMES.fullmatch(case_id):
        raise row.error(f"{case_id!r} cannot name a folder. Use up to 64 letters, digits, spaces, dots and dashes")
    try:
        patient = Patient(**{name: from_text(name, row.text(name)) for name in PATIENT_FIELDS})
    except LungCADError as error:
        raise row.error(error.message.rstrip(".")) from error
    thickness_mm = row.number("thickness_mm") if row.text("thickness_mm") else None
    given_patient = None if patient == Patient() else patient
    orientation = row.text("orientation") or None
    return Case(case_id, path, series, thickness_mm, _parse_points(row), given_patient, orientation, _parse_prior(row))


def _parse_prior(row: Row) -> Prior | None:
    texts = map(row.text, PRIOR_COLUMNS)
    prior, series, days, insist = ("" if text.lower() in NO_PRIOR else text for text in texts)
    insist_values = build_spelling_map("insist", (True, False)) | {"": False}
    if insist.lower() not in insist_values:
        raise row.error(f"insist is {insist!r}. Choose from: yes, no")
    if not prior:
        if series or days:
            raise row.error("it gives prior_series or prior_days, but no prior. Give the earlier scan's path in prior")
        return None
    if days and not row.number("prior_days").is_integer():
        raise row.error(f"prior_days is {days!r}. Give a whole number")
    interval = int(row.number("prior_days")) if days else None
    return Prior(_parse_path(row, "prior"), _normalise_series(series), interval, insist_values[insist.lower()])


def _normalise_series(text: str) -> str | None:
    """A column of numbers with gaps is often saved with decimals: 3.0 is series 3."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text) or None


def _parse_path(row: Row, column: str) -> Path:
    """If the manifest is a link, the path may count from the link's directory or from its target's."""
    relative_path = os.path.expanduser(row.text(column).replace("\\", "/"))  # noqa: PTH111 - Path's raises for an unknown user
    candidates = [_resolve_scan_path(manifest.parent / relative_path) for manifest in (row.path, row.path.resolve())]
    if len(existing := set(filter(os.path.exists, candidates))) > 1:
        raise row.error("the manifest is a link, and both its folder and its target's have this scan. Name the target")
    return existing.pop() if existing else candidates[0]


def _resolve_scan_path(path: Path) -> Path:
    """Where the links lead, unless only a link's name tells the format, as in stores that name files by content."""
    target = path.resolve()
    named = all(target.name.lower().endswith(ending) for ending in SCAN_ENDINGS if path.name.lower().endswith(ending))
    return target if named else path.parent.resolve() / path.name


def _parse_points(row: Row) -> tuple[tuple[str, Point], ...]:
    axes = "ras" if row.text("r") and not row.text("l") else "lps"
    if not any(map(row.text, axes)):
        if all(map(row.text, "xyz")) or any(map(row.text, ("point", "points", "at", "lps", "point_lps"))):
            raise row.error("its point is in no known frame. Give it in three columns, L, P and S or R, A and S")
        return ()
    first, second, third = map(row.number, axes)
    point = (first, second, third)
    return ((row.text("name"), point if axes == "lps" else convert_ras_to_lps(point)),)


def _find_scans(directory: Path, out: Path) -> list[Path]:
    """Each volume file or archive, and each DICOM study's directory. Without any, `directory` is a case that fails."""
    volumes = []
    studies = {}
    for parent, names in _iter_directories(directory, out):
        volumes += [parent / name for name in names if _is_scan(name)]
        if study := _read_first_image(parent / name for name in names if not name.lower().endswith(SCAN_ENDINGS)):
            studies[parent] = study
    return sorted([*volumes, *_find_study_directories(studies)]) or [directory]


def _iter_directories(directory: Path, out: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each directory and its files, through links, and without hidden ones or the output."""
    visited = {out} - {directory}
    for root, subdirectories, names in os.walk(directory, onerror=_raise_unreadable, followlinks=True):
        if Path(root).resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(Path(root).resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        if CASE_RECORD not in names:
            yield Path(root), sorted(name for name in names if not name.startswith("."))


def _raise_unreadable(error: OSError) -> None:
    raise LungCADError(
        f"Cannot look into this folder: {error.strerror}. Allow that, or name the scans.", error.filename
    )


def _is_scan(name: str) -> bool:
    return name.lower().endswith(SCAN_ENDINGS) and not name.lower().endswith((".seg.nrrd", ".seg.nhdr"))


def _read_first_image(files: Iterable[Path]) -> tuple[str, str] | None:
    """The study and the UID of a directory's first DICOM image. A directory of damaged files is a study of its own."""
    damaged = None
    for file in files:
        try:
            for frame in read_frames(file)[:1]:
                study = frame.header.get("StudyInstanceUID") or frame.header.get("SeriesInstanceUID") or file.parent
                return str(study), str(frame.header.get("SOPInstanceUID") or file)
        except LungCADError:
            damaged = str(file), str(file)
    return damaged


def _find_study_directories(studies: dict[Path, tuple[str, str]]) -> list[Path]:
    """The directories of one study stay together, so that a localizer or a dose report is no case. Copies do not."""
    if not studies:
        return []
    common_parent = Path(os.path.commonpath(list(studies)))
    one_study = len({study for study, _ in studies.values()}) == 1 and len(set(studies.values())) == len(studies)
    if one_study or common_parent in studies:
        return [common_parent]
    branches: dict[str, dict[Path, tuple[str, str]]] = {}
    for directory, study in studies.items():
        branches.setdefault(directory.relative_to(common_parent).parts[0], {})[directory] = study
    return [directory for branch in branches.values() for directory in _find_study_directories(branch)]
