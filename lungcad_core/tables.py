"""Reading and writing tables in the forms that spreadsheets use."""

import csv
import io
import locale
import math
import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike, write_bytes

WORKBOOK_ENDINGS = (".xlsx", ".xlsm")
TABLE_ENDINGS = (".csv", ".tsv", ".txt", *WORKBOOK_ENDINGS)
MAX_BYTES = 50_000_000
CODE_PAGE = locale.getencoding() if sys.platform == "win32" else "cp1252"
"""Excel's encoding for plain CSV. A short table does not identify its code page: "Núñez" can read as "Núńez"."""
FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
"""Text that a spreadsheet would evaluate. It is written with a leading apostrophe, which reading removes."""

type Lines = Iterator[tuple[int, list[str]]]
"""The number and the cells of each line."""


def write_table(path: PathLike, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> Path:
    """Write rows as CSV that Excel opens as UTF-8: one line each, with text kept as text and None left empty."""
    rows = list(rows)
    text = io.StringIO()
    columns = columns or list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text)
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)
    content = text.getvalue()
    return write_bytes(path, content.encode("ascii" if content.isascii() else "utf-8-sig"))


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4)
    if not isinstance(value, str):
        return value
    text = re.sub(r"[\r\n]+", " ", value)
    return f"'{text}" if FORMULA.match(text) else text


@dataclass(frozen=True)
class Row:
    """One line of a user's table. Column names are lower case, with underscores for all but letters and digits."""

    path: Path
    line: int
    cells: dict[str, str]
    delimiter: str

    def text(self, column: str) -> str:
        """Return the cell without surrounding spaces; empty if the column is absent."""
        value = self.cells.get(column, "")
        return value[1:] if value.startswith("'") and FORMULA.match(value) else value

    def number(self, column: str) -> float:
        """Return the cell as a number, with a decimal point or comma."""
        value = self.text(column).replace("−", "-")
        if self.delimiter == "," and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value):
            raise self.error(f"{column} is {value!r}, where the comma may mark decimals or thousands. Use a point")
        try:
            number = float(value.replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or "_" in value:
            raise self.error(f"{column} is {value!r}. Give a plain number")
        return number

    def error(self, problem: str) -> LungCADError:
        return LungCADError(f"line {self.line}: {problem}.", self.path)


def read_table(
    path: PathLike,
    required: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    alternatives: Sequence[Sequence[str]] = (),
) -> list[Row]:
    """Return the rows under the first line that names all columns in `required`, or in one of the `alternatives`.

    The file is an Excel workbook, or text in which commas, semicolons or tabs separate. `aliases` gives other names
    for columns. Title rows and blank rows are skipped.
    """
    path = Path(path)
    layouts = (required, *alternatives)

    def find_header(lines: Lines) -> list[str]:
        for _, cells in lines:
            names = [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in cells]
            names = [(aliases or {}).get(name, name) for name in names]
            if any(set(layout) <= set(names) for layout in layouts) and not re.search("[;\t]", "".join(cells)):
                return names
        return []

    try:
        _check_size(path, path.stat().st_size)
        rows = (_read_workbook if path.suffix.lower() in WORKBOOK_ENDINGS else _read_text)(path, find_header)
    except OSError as error:
        raise LungCADError("The table cannot be read. Check its path.", path, error.strerror) from error
    if rows is None:
        expected_columns = "; or ".join(map(", ".join, layouts))
        raise LungCADError(f"No line of the table names the columns {expected_columns}. Add a header line.", path)
    return rows


def describe_unused_columns(rows: Sequence[Row], known: set[str]) -> str:
    """Return a sentence that names the columns not in `known`, which may be misspelt; empty if there are none."""
    unused = sorted({name for row in rows for name in row.cells} - known - {""})
    return f"These columns were not used: {', '.join(unused)}." if unused else ""


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise LungCADError(f"The table is over the limit of {MAX_BYTES // 10**6} MB. Split it.", path)


def _read_workbook(path: Path, find_header: Callable[[Lines], list[str]]) -> list[Row] | None:
    sheets = [(names, lines) for lines in _read_sheets(path) if (names := find_header(lines))]
    if len(sheets) > 1:
        raise LungCADError("The workbook has more than one sheet with these columns. Hide all but one.", path)
    return _build_rows(path, *sheets[0], ",") if sheets else None


def _read_sheets(path: Path) -> list[Lines]:
    """Return the visible sheets, with the cached value of each formula."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # These concern styles and validation.
        try:
            _check_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            book: Any = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets: list[Lines] = []
            for sheet in (worksheet for worksheet in book.worksheets if worksheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs record too few rows.
                sheets.append(
                    enumerate([["" if value is None else str(value) for value in row] for row in sheet.values], 1)
                )
            return sheets
        except LungCADError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
            problem = "This is not a workbook that can be read. Save it again as .xlsx, with no password."
            raise LungCADError(problem, path, error) from error


def _decode_text(path: Path) -> str:
    import chardet

    content = path.read_bytes()
    encodings = ["utf-8", "utf-8-sig", "utf-16", CODE_PAGE]
    encoding = chardet.detect(content, max_bytes=MAX_BYTES, include_encodings=encodings)["encoding"]
    try:
        return content.decode(str(encoding))
    except (LookupError, UnicodeError) as error:  # chardet names no encoding for binary data.
        message = "The table holds NUL or unknown characters. Save it as .xlsx or 'CSV UTF-8'."
        raise LungCADError(message, path) from error


def _read_text(path: Path, find_header: Callable[[Lines], list[str]]) -> list[Row] | None:
    text = _decode_text(path)
    for delimiter in ",;\t":
        if names := find_header(lines := _parse_lines(path, text, delimiter)):
            return _build_rows(path, names, _reject_stray_quotes(path, lines, delimiter), delimiter)
    return None


def _parse_lines(path: Path, text: str, delimiter: str) -> Lines:
    # An unclosed quote on the last line consumes this blank row, and is then detected like any other.
    blank_row = "\n" + delimiter * 1000
    reader = csv.reader(io.StringIO(text + blank_row, newline=None), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:  # A cell exceeds 128 kB.
        raise _create_stray_quote_error(path, number) from error


def _reject_stray_quotes(path: Path, lines: Lines, delimiter: str) -> Lines:
    """Raise if a line within a cell has enough delimiters to reach that cell's column: it is then a row."""
    for number, cells in lines:
        for column, cell in enumerate(cells):
            if any(part.count(delimiter) >= column for part in cell.rstrip("\n").split("\n")[1:]):
                raise _create_stray_quote_error(path, number)
        yield number, cells


def _create_stray_quote_error(path: Path, line: int) -> LungCADError:
    problem = 'a quote (") opens a cell that runs past the end of the line. Remove the quote, or the line break'
    return LungCADError(f"line {line}: {problem}.", path)


def _build_rows(path: Path, names: list[str], lines: Lines, delimiter: str) -> list[Row]:
    if repeated := {name for name, count in Counter(names).items() if name and count > 1}:
        raise LungCADError(f"The table has more than one column {min(repeated)!r}. Keep one.", path)
    rows = []
    for number, line in lines:
        cells = [cell.strip() for cell in line]
        if not any(cells):
            continue
        rows.append(Row(path, number, dict(zip(names, cells + [""] * len(names), strict=False)), delimiter))
        if any(cells[len(names) :]):
            problem = f"it has more cells than the header. Name each column, and quote a cell that holds {delimiter!r}"
            raise rows[-1].error(problem)
    return rows
