"""Copying a collection for one reader, and merging collections."""

from contextlib import closing
from pathlib import Path

from lungcad_core.annotation.listing import PROPOSAL_FACT, get_fixed_pixel_mm
from lungcad_core.annotation.pseudonyms import get_key_ids
from lungcad_core.annotation.store import Store
from lungcad_core.annotation.vocabulary import normalise_reader_name, parse_reader
from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike, write_atomically


class OtherKeyError(LungCADError):
    """Two collections derive their patients' pseudonyms from different keys."""


def write_reader_copy(store: Store, reader: str, path: PathLike) -> Path:
    """Write all ROIs to a new file, without other readers' answers and without the reasons for proposals."""
    reader = parse_reader(reader)
    if Path(path).exists():
        raise LungCADError("This file exists, and may hold labels. Give the copy a new name.", path)
    with store.begin_transaction(write=False):
        row_ids = store.list_row_ids()
        row_ids["answers"] = {
            row_id
            for row_id, name in store.execute_sql("SELECT id, reader FROM answers")
            if normalise_reader_name(name) == normalise_reader_name(reader)
        }
        proposal_rows = store.execute_sql("SELECT id FROM facts WHERE name = ?", PROPOSAL_FACT)
        row_ids["facts"] -= {row_id for (row_id,) in proposal_rows}
    with write_atomically(path) as temporary_path, closing(Store(temporary_path, create=True)) as copy:
        copy.copy_rows(store, row_ids)
        copy.insert_row("owner", (reader,))
    return Path(path)


def merge_file(store: Store, path: PathLike, other_patients: bool) -> tuple[int, int]:
    """Insert all rows of another collection, and return the numbers of new ROIs and of new history entries."""
    with closing(Store(path)) as source:
        if source.path.samefile(store.path):
            return 0, 0
        target_keys = get_key_ids(store)
        source_keys = get_key_ids(source)
        if source_keys - target_keys and target_keys - source_keys and not other_patients:
            raise OtherKeyError(
                "The two collections were begun apart, so a patient who is in both would count as two. "
                "If they have no patient in common, merge them with --other-patients.",
                path,
            )
        roi_count, entry_count = _count_contents(store)
        target_mm = get_fixed_pixel_mm(store)
        source_mm = get_fixed_pixel_mm(source)
        if target_mm != source_mm and (roi_count or target_mm):
            raise LungCADError(
                f"This collection has {_describe_pixel_size(target_mm)} and the other has "
                f"{_describe_pixel_size(source_mm)}. Only collections with the same pixel size can be merged.",
                path,
            )
        source_ids = source.list_row_ids()
        with store.begin_transaction():
            store.copy_rows(source, source_ids)
            # A setting that was withdrawn in one file may be newer than the one under which the ROIs were cropped.
            store.set_fact("collection", "fixed_pixel_mm", source_mm)
        new_roi_count, new_entry_count = _count_contents(store)
    return new_roi_count - roi_count, new_entry_count - entry_count


def _count_contents(store: Store) -> tuple[int, int]:
    return store.execute_sql("SELECT (SELECT count(DISTINCT subject) FROM places), (SELECT count(*) FROM answers)")[0]


def _describe_pixel_size(fixed_pixel_mm: float | None) -> str:
    return f"pixels of {fixed_pixel_mm:g} mm" if fixed_pixel_mm else "native pixels"
