"""Parsing a table or a Slicer point list: points, labels for known ROIs, or points with their labels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lungcad_core.annotation.pseudonyms import ScanDescription
from lungcad_core.annotation.roi_log import ID_PREFIX
from lungcad_core.annotation.vocabulary import find_answer, find_lobe, parse_answer, parse_lobe
from lungcad_core.errors import LungCADError
from lungcad_core.imaging.points import convert_ras_to_lps, read_markups
from lungcad_core.imaging.scan import Point
from lungcad_core.tables import Row, describe_unused_columns, read_table

COLUMN_ALIASES = {f"{axis}_mm": axis for axis in "lpsra"} | {
    "roi_id": "roi",
    "class": "pattern",
    "rater": "reader",
    "patient_id": "patient",
    "path": "scan",
    "file": "scan",
}
REQUIRED_COLUMN_SETS = (("l", "p", "s"), ("r", "a", "s"), ("roi", "pattern"), ("roi", "label"))
COLUMNS = {*"lpsra", "roi", "scan", "series", "lobe", "pattern", "label", "reader", "blind", *ScanDescription._fields}
SLICER_COLUMNS = {"defined", "selected", "visible", "locked", "description"}
TRUE_VALUES = ("", "yes", "y", "true", "1")
FALSE_VALUES = ("no", "n", "false", "0")
PLAIN_NAME_PATTERN = re.compile(r"([^\W\d_]{2,}(?:[ _,:/()-]+[^\W\d_]{2,})*)\)?[ _-]*\d*")
"""Whole words, and at most a serial number after them. Other characters may change the meaning: "emphysema?"."""


@dataclass(frozen=True)
class ImportItem:
    """One line of the user's file."""

    location: str
    """Its line or point number, for messages."""
    point_lps: Point | None
    """The position of a new ROI or, with `roi`, that ROI's position when the table was exported."""
    lobe: str | None = None
    pattern: str = ""
    reader: str = ""
    roi: str = ""
    scan: tuple[Path, str | None] | None = None
    """The path, and the DICOM series there."""
    description: ScanDescription = field(default_factory=ScanDescription)
    blind: bool = True


@contextmanager
def add_error_location(path: Path, location: str) -> Iterator[None]:
    """Prefix the message of any LungCADError in the block with `location`."""
    try:
        yield
    except LungCADError as error:
        detail = ": ".join(str(part) for part in (error.path, error.detail) if part)
        raise LungCADError(f"{location}: {error.message} Nothing was imported.", path, detail) from error


def read_items(path: Path) -> tuple[list[ImportItem], list[str]]:
    """Return the file's items, and notes for the user."""
    if path.suffix.lower() == ".fcsv":
        raise LungCADError("This is Slicer's old format. Open it in Slicer, and save it as .mrk.json.", path)
    if path.suffix.lower() == ".json":
        points = enumerate(read_markups(path), 1)
        return [ImportItem(f"point {number}", point, *_parse_point_name(name)) for number, (name, point) in points], []
    rows = read_table(path, REQUIRED_COLUMN_SETS[0], COLUMN_ALIASES, alternatives=REQUIRED_COLUMN_SETS[1:])
    if not rows:
        raise LungCADError("The table has nothing under its header. Add a line for each point or label.", path)
    unused = describe_unused_columns(rows, COLUMNS | SLICER_COLUMNS)
    return [_parse_row(row) for row in rows if row.text("defined") != "0"], [unused] if unused else []


def _parse_row(row: Row) -> ImportItem:
    axes = "ras" if {"r", "a"} <= row.cells.keys() and "l" not in row.cells else "lps"
    roi = row.text("roi").lower()
    if roi.startswith(ID_PREFIX) or "s" not in row.cells:
        point = _parse_point(row, axes) if all(map(row.text, axes)) else None
    else:  # The column is absent, or holds the user's own name for a new ROI.
        roi = ""
        point = _parse_point(row, axes)
    # In a table saved from Slicer, "label" is the point's name. Elsewhere it is the pattern.
    is_point_name = "defined" in row.cells or "pattern" in row.cells
    lobe, pattern = _parse_point_name(row.text("label")) if is_point_name else (None, row.text("label"))
    with add_error_location(row.path, f"line {row.line}"):
        pattern = row.text("pattern") if "pattern" in row.cells else pattern
        if row.text("blind").lower() not in TRUE_VALUES + FALSE_VALUES:
            raise LungCADError(f"blind is {row.text('blind')!r}. Give yes or no.")
        scan = row.path.parent / row.text("scan").replace("\\", "/")
        return ImportItem(
            f"line {row.line}",
            point,
            (parse_lobe(row.text("lobe")) or None) if "lobe" in row.cells else lobe,
            pattern and parse_answer(pattern),
            row.text("reader"),
            roi,
            (scan, row.text("series") or None) if row.text("scan") else None,
            ScanDescription(*map(row.text, ScanDescription._fields)),
            row.text("blind").lower() in TRUE_VALUES,
        )


def _parse_point(row: Row, axes: str) -> Point:
    first, second, third = map(row.number, axes)
    return (first, second, third) if axes == "lps" else convert_ras_to_lps((first, second, third))


def _parse_point_name(name: str) -> tuple[str | None, str]:
    """Return the lobe and the pattern in a point's name, such as "RUL ground glass-2"."""
    match = PLAIN_NAME_PATTERN.fullmatch(name.strip())
    words = re.findall(r"[^\W_]+", match[1]) if match else []
    # Every word must belong to the lobe or to the pattern: "not emphysema" is no label.
    for split_index in range(len(words) + 1):
        parts = ("".join(words[:split_index]), "".join(words[split_index:]))
        for lobe_text, pattern_text in (parts, parts[::-1]):
            lobe = find_lobe(lobe_text)
            pattern = find_answer(pattern_text)
            if (lobe or not lobe_text) and (pattern or not pattern_text):
                return lobe, pattern or ""
    return None, ""
