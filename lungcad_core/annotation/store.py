"""The collection's SQLite file. Tables are append-only and every row has a unique ID, so a merge is a set union."""

from __future__ import annotations

import secrets
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"LCAD", "big")
LOCK_TIMEOUT_SECONDS = 30
MAX_WRITE_BURST_SECONDS = 0.05
POLL_INTERVAL_SECONDS = 0.001
LOG_TABLES = ("places", "facts", "answers")


def _build_append_only_triggers(*tables: str) -> Iterator[str]:
    for table in tables:
        for operation in ("update", "delete"):
            yield (
                f"CREATE TRIGGER no_{operation}_{table} BEFORE {operation} ON {table} "
                "BEGIN SELECT RAISE(ABORT, 'a collection is append-only'); END"
            )


_LOG_COLUMNS = "id TEXT PRIMARY KEY, subject TEXT NOT NULL, time INTEGER NOT NULL, turn INTEGER NOT NULL"
_MIGRATIONS = (
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        "CREATE TABLE pixels (id TEXT PRIMARY KEY, hu BLOB NOT NULL, crc INTEGER)",
        f"CREATE TABLE places ({_LOG_COLUMNS}, scan TEXT NOT NULL, pixels TEXT NOT NULL, first_slice INTEGER, "
        "first_row INTEGER, first_column INTEGER, l REAL, p REAL, s REAL, row_mm REAL, column_mm REAL, flags TEXT, "
        "crc INTEGER)",
        f"CREATE TABLE facts ({_LOG_COLUMNS}, name TEXT NOT NULL, value, crc INTEGER)",
        f"CREATE TABLE answers ({_LOG_COLUMNS}, pixels TEXT NOT NULL, kind TEXT NOT NULL, reader TEXT NOT NULL, "
        "value TEXT NOT NULL, basis TEXT NOT NULL, blind INTEGER NOT NULL, crc INTEGER)",
        "CREATE TABLE owner (reader TEXT NOT NULL, crc INTEGER)",
        "CREATE INDEX places_of_roi ON places (subject, turn, id)",
        "CREATE INDEX places_of_scan ON places (scan)",
        "CREATE INDEX facts_of_subject ON facts (subject, turn, id, name, value)",
        "CREATE INDEX answers_of_roi ON answers (subject, turn, id)",
        *_build_append_only_triggers("pixels", *LOG_TABLES),
    ),
    (
        "CREATE TABLE surroundings (id TEXT PRIMARY KEY, arrays BLOB NOT NULL, crc INTEGER)",
        *_build_append_only_triggers("surroundings"),
    ),
)
"""Entry n takes a file from format version n to n + 1. An empty file has version 0."""

_DAMAGED_REMEDY = "It is damaged: use another copy."
_REMEDIES_BY_ERROR_TEXT = {
    "locked": "Another program is writing to it. Try again.",
    "readonly": "Move it to a folder that you can write to.",
    "full": "Free some space.",
    "unable to open": "Check that its folder exists, and that you can write there.",
    "not a database": "It is not a LungCAD ROI collection.",
    "closed": "Open it again.",
    "I/O": "Check that its drive is connected and has space.",
}


class Store:
    """Uses SQLite's rollback journal: with a write-ahead log, a copy of the main file alone could lack labels.

    Opening a file never changes it. An older format is migrated by the first write that needs the newer one.
    """

    def __init__(self, path: PathLike, create: bool = False) -> None:
        self.path = Path(path).absolute()
        self.rollback_count = 0
        self._last_pause_time = time.monotonic()
        if not create and not self.path.is_file():
            raise LungCADError("There is no ROI collection here. Check the path, or make a new collection.", path)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self.path, timeout=0, isolation_level=None)
        except (sqlite3.Error, OSError) as error:
            raise self._create_error("Choose a file in a folder that you can use.", error) from error
        try:
            if create and self.query_value("PRAGMA page_count") == 0:
                self.migrate_format()
            self._validate_file()
            # A commit is the journal's deletion, which is durable only with EXTRA.
            self.execute_sql("PRAGMA synchronous = EXTRA")
        except BaseException:
            self._connection.close()
            raise

    @property
    def format_version(self) -> int:
        return self.query_value("PRAGMA user_version")

    @property
    def mergeable_tables(self) -> tuple[str, ...]:
        if self.format_version < 2:
            return ("pixels", *LOG_TABLES)
        return ("pixels", "surroundings", *LOG_TABLES)

    def migrate_format(self) -> None:
        """Bring the file to FORMAT_VERSION, within the current transaction if there is one."""
        with self.begin_transaction():
            for version in range(self.format_version, FORMAT_VERSION):
                for statement in (*_MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                    self.execute_sql(statement)

    def _validate_file(self) -> None:
        if self.query_value("PRAGMA application_id") != APPLICATION_ID:
            raise LungCADError("This is not a LungCAD ROI collection. Choose another file.", self.path)
        if self.format_version > FORMAT_VERSION:
            raise LungCADError("This was saved by a newer LungCAD. Update LungCAD to open it.", self.path)
        with self.begin_transaction(write=False):
            for table in (*LOG_TABLES, "owner"):  # Image rows are large, so each is verified when it is read.
                self.read_rows(table)
                if self.query_value(f"PRAGMA integrity_check({table})") != "ok":
                    raise self._create_error(_DAMAGED_REMEDY, f"The table {table} fails SQLite's integrity check.")

    def _create_error(self, remedy: str, detail: object) -> LungCADError:
        return LungCADError(f"Cannot use the ROI collection. {remedy}", self.path, detail)

    def create_pixel_index(self) -> None:
        """Create the index that only adding ROIs needs, so that opening a file does not have to."""
        self.execute_sql("CREATE INDEX IF NOT EXISTS places_of_pixels ON places (pixels)")

    def close(self) -> None:
        self._connection.close()

    def execute_sql(self, sql: str, *parameters: Any) -> list[Any]:
        """Return all result rows. Polls a locked file, as SQLite's own back-off lets a busy writer starve others."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            try:
                return self._connection.execute(sql, parameters).fetchall()
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    remedies = (remedy for text, remedy in _REMEDIES_BY_ERROR_TEXT.items() if text in str(error))
                    raise self._create_error(next(remedies, _DAMAGED_REMEDY), error) from error
            time.sleep(POLL_INTERVAL_SECONDS)

    def query_value(self, sql: str, *parameters: Any) -> Any:
        """Return the first value of the first result row, or None."""
        rows = self.execute_sql(sql, *parameters)
        return rows[0][0] if rows else None

    def read_rows(self, table: str, condition: str = "1", *parameters: Any) -> list[Any]:
        """Return the rows that meet an SQL condition, after verifying their checksums: SQLite has none."""
        rows = self.execute_sql(f"SELECT * FROM {table} WHERE {condition}", *parameters)
        if any(_compute_crc(row[:-1]) != row[-1] for row in rows):
            raise self._create_error(_DAMAGED_REMEDY, f"A row of the table {table} has a wrong checksum.")
        return [row[:-1] for row in rows]

    def read_row(self, table: str, row_id: str) -> Any:
        """Return the row of an ID that the file refers to."""
        for row in self.read_rows(table, "id = ?", row_id):
            if row[0] == row_id:
                return row
        raise self._create_error(_DAMAGED_REMEDY, f"A row of the table {table} is missing.")

    @contextmanager
    def begin_transaction(self, write: bool = True) -> Iterator[None]:
        """Give the block a consistent view of the file. Changes are committed when the outermost block ends."""
        if self._connection.in_transaction:
            yield
            return
        self.execute_sql("BEGIN IMMEDIATE" if write else "BEGIN")
        try:
            yield
            self.execute_sql("COMMIT")
        except BaseException:
            if write:
                self.rollback_count += 1
            self._connection.rollback()
            raise
        if write and time.monotonic() > self._last_pause_time + MAX_WRITE_BURST_SECONDS:
            time.sleep(3 * POLL_INTERVAL_SECONDS)  # lets another writer acquire the lock
            self._last_pause_time = time.monotonic()

    def append_log_row(self, table: str, subject: str, *values: Any, is_initial: bool = False) -> str:
        """Append a row about `subject` to one of LOG_TABLES, and return its ID.

        Rows are ordered by `turn`: the time, or one more than the subject's last turn if the clock is behind that.
        An initial row has turn 0, so that adding the same ROI to a stale copy overrides no correction.
        """
        now_us = time.time_ns() // 1000
        row_id = secrets.token_hex(8)
        last_turn = self.query_value(f"SELECT max(turn) FROM {table} WHERE subject = ?", subject) or 0
        self.insert_row(table, (row_id, subject, now_us, 0 if is_initial else max(now_us, last_turn + 1), *values))
        return row_id

    def insert_row(self, table: str, row: Sequence[Any]) -> None:
        """Insert a row with its checksum, unless its ID is present."""
        values = tuple(map(_normalise_value, row))
        self.execute_sql(f"INSERT OR IGNORE INTO {table} VALUES ({'?,' * len(row)}?)", *values, _compute_crc(values))

    def get_fact(self, subject: str, name: str) -> Any:
        """Return the latest value of this name for a scan, an ROI or the collection, or None."""
        sql = "SELECT value FROM facts WHERE subject = ? AND name = ? ORDER BY turn DESC, id DESC LIMIT 1"
        return self.query_value(sql, subject, name)

    def get_facts(self, name: str) -> dict[str, Any]:
        """Return the latest value of this name for each subject that has one."""
        return dict(self.execute_sql("SELECT subject, value FROM facts WHERE name = ? ORDER BY turn, id", name))

    def is_superseded(self, subject: str, name: str, value: Any) -> bool:
        """Return whether a fact once had this value and now has another."""
        sql = "SELECT 1 FROM facts WHERE subject = ? AND name = ? AND value = ?"
        return bool(self.execute_sql(sql, subject, name, value)) and self.get_fact(subject, name) != value

    def set_fact(self, subject: str, name: str, value: Any) -> None:
        with self.begin_transaction():
            if self.get_fact(subject, name) != value:
                self.append_log_row("facts", subject, name, value)

    def list_row_ids(self) -> dict[str, set[str]]:
        """Return the IDs of all rows, by mergeable table."""
        with self.begin_transaction(write=False):
            return {
                table: {row_id for (row_id,) in self.execute_sql(f"SELECT id FROM {table}")}
                for table in self.mergeable_tables
            }

    def copy_rows(self, source: Store, row_ids: dict[str, set[str]]) -> None:
        """Insert those of the rows of `source` with these IDs, by table, that are missing here."""
        with self.begin_transaction():
            if source.format_version > self.format_version:
                self.migrate_format()
            present_ids = self.list_row_ids()
            for table, offered_ids in row_ids.items():
                for row_id in sorted(offered_ids - present_ids[table], key=str):
                    self.insert_row(table, source.read_row(table, row_id))


def _normalise_value(value: Any) -> Any:
    """Return the value as SQLite would: of a built-in type, with a boolean as an integer and no negative zero."""
    if isinstance(value, float):
        return float(value) + 0.0
    if isinstance(value, bool):
        return int(value)
    return str(value) if isinstance(value, str) else value


def _compute_crc(row: tuple[Any, ...]) -> int:
    if isinstance(row[-1], bytes):
        return zlib.crc32(row[-1], zlib.crc32(ascii(row[:-1]).encode()))
    return zlib.crc32(ascii(row).encode())
