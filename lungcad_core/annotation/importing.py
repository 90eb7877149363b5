"""Importing a user's points and labels into a collection, without reverting corrections that were made there.

A file does not record when it was written. So a value that the collection once had, and has replaced, is outdated.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.annotation.import_files import ImportItem, add_error_location, read_items
from lungcad_core.annotation.listing import Roi, select_entries, select_rois
from lungcad_core.annotation.placement import Placement
from lungcad_core.annotation.pseudonyms import ScanDescription, record_scan
from lungcad_core.annotation.readings import ADJUDICATION, LABEL
from lungcad_core.annotation.vocabulary import normalise_reader_name, parse_reader
from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan
from lungcad_core.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from lungcad_core.anatomy.result import Anatomy

OUTDATED_NOTE = (
    "left out what has been corrected, moved or removed in the collection since. --overwrite takes it even so"
)
MOVED_NOTE = "left out, as the ROI has been moved or removed since. Export the table again, and label that"
NO_POINT_NOTE = "left out, as the ROI has been moved and the table does not say where it lay. Keep L_mm, P_mm and S_mm"
MAX_LISTED_LINES = 10


class NoReaderError(LungCADError):
    """An imported pattern has no reader."""


@dataclass(frozen=True)
class ImportResult:
    """The numbers of new ROIs and labels, and notes for the user."""

    rois: int
    labels: int
    notes: tuple[str, ...]


def import_file(
    collection: RoiCollection,
    path: PathLike,
    scan: Scan | None = None,
    reader: str = "",
    patient: str = "",
    scanner: str = "",
    site: str = "",
    as_consensus: bool = False,
    progress: Progress = ignore_progress,
    overwrite: bool = False,
    device: str = "auto",
    anatomy: Anatomy | None = None,
) -> ImportResult:
    """`scan`, `reader`, `patient`, `scanner` and `site` are the defaults for lines that lack their own.

    With a `scan`, the last three and `anatomy` apply to that scan only. With `as_consensus`, patterns are recorded as
    adjudications. One invalid line aborts the import. Importing a file again changes nothing, except with `overwrite`.
    """
    path = Path(path)
    items, notes = read_items(path)
    for item in items:
        if item.pattern and not (item.reader or reader):
            remedy = "Add a column 'reader', or --reader, or in Slicer a name under Label."
            raise NoReaderError(f"{item.location}: its pattern has no reader. {remedy}", path)
        if item.point_lps and not (item.roi or item.scan or scan):
            remedy = "Add a column 'scan' with its path, or --scan, or open it in Slicer."
            raise LungCADError(f"{item.location}: its point has no scan. {remedy}", path)
    if any(item.pattern and not item.reader for item in items):
        notes.append(f"Patterns that name no reader count as {parse_reader(reader)}'s.")
    # Scans take seconds to load, so all ROIs are cropped before the write lock is acquired.
    placements = dict(_iter_placements(collection, path, items, scan, anatomy, device, progress))
    importer = _Importer(collection, as_consensus, overwrite)
    with collection.transaction():
        initial_roi_count = len(collection.rois())
        for item in items:
            with add_error_location(path, item.location):
                if placement := placements.get(item):
                    defaults = ScanDescription() if item.scan and scan else (patient, scanner, site)
                    values = (value or default for value, default in zip(item.description, defaults, strict=True))
                    roi = importer.import_placement(item, placement, ScanDescription(*values))
                else:
                    roi = importer.find_named_roi(item) if item.pattern else None
                if roi and item.pattern:
                    importer.import_answer(item, roi, parse_reader(item.reader or reader))
        new_roi_count = len(collection.rois()) - initial_roi_count
    return ImportResult(new_roi_count, importer.label_count, (*importer.iter_notes(), *notes))


def _iter_placements(
    collection: RoiCollection,
    path: Path,
    items: list[ImportItem],
    default_scan: Scan | None,
    default_anatomy: Anatomy | None,
    device: str,
    progress: Progress,
) -> Iterator[tuple[ImportItem, Placement]]:
    items_by_source: dict[tuple[Path, str | None] | None, list[ImportItem]] = {}
    for item in items:
        if item.point_lps and not item.roi:
            items_by_source.setdefault(item.scan, []).append(item)
    for index, (source, scan_items) in enumerate(items_by_source.items()):
        progress(index / len(items_by_source), f"Reading scan {index + 1} of {len(items_by_source)}")
        with add_error_location(path, scan_items[0].location):
            scan = load_scan(*source) if source else default_scan
            assert scan
            anatomy = None if source else default_anatomy
            if anatomy is None and not all(item.lobe for item in scan_items):
                anatomy = collection.find_anatomy(scan, device)
            cropper = collection.create_cropper(scan, anatomy)
        for item in scan_items:
            assert item.point_lps
            with add_error_location(path, item.location):
                yield item, cropper.create_placement(item.point_lps, item.lobe)


@dataclass
class _Importer:
    collection: RoiCollection
    as_consensus: bool
    overwrite: bool
    label_count: int = 0
    _skipped_locations: dict[str, dict[str, None]] = field(default_factory=dict)
    """By note, an ordered set."""
    _imported_values: dict[tuple[str, ...], tuple[str, str]] = field(default_factory=dict)
    """By subject, the location and value of the first item about it."""

    def iter_notes(self) -> Iterator[str]:
        for note, locations in self._skipped_locations.items():
            unlisted_count = len(locations) - MAX_LISTED_LINES
            suffix = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
            yield f"{', '.join(list(locations)[:MAX_LISTED_LINES]).capitalize()}{suffix}: {note}."

    def import_placement(self, item: ImportItem, placement: Placement, description: ScanDescription) -> Roi | None:
        """Return the ROI with these pixels. It is added, unless one has been moved or removed from there."""
        collection = self.collection
        if not record_scan(collection.store, placement.scan, placement.details, description, self.overwrite):
            self._skip_item(item, OUTDATED_NOTE)
        if item.lobe:
            self._check_consistency(item, item.lobe, "lobe", placement.pixels)
        past_rois = collection.find_rois_ever_at(placement.pixels)
        current_rois = [roi for roi in past_rois if roi and roi.pixels == placement.pixels]
        if not current_rois:
            if self._can_write(item, is_outdated=bool(past_rois)):
                return collection.roi(collection.add_placement(placement))
            return None
        roi = next((roi for roi in current_rois if roi.lobe == item.lobe), current_rois[0])
        if item.lobe and item.lobe != roi.lobe:
            is_outdated = collection.store.is_superseded(roi.id, "lobe", item.lobe)
            if self._can_write(item, is_outdated):
                collection.set_lobe(roi.id, item.lobe)
        return roi

    def find_named_roi(self, item: ImportItem) -> Roi | None:
        """Return the ROI with the item's ID, if it is still where the table's reader saw it."""
        store = self.collection.store
        matches = select_rois(store, "subject = ?", item.roi)
        roi = matches[item.roi] if matches else self.collection.roi(item.roi)
        if roi and item.point_lps:
            if math.dist(item.point_lps, roi.point_lps) < min(roi.pixel_mm) / 4:
                return roi
        elif roi and store.query_value("SELECT count(DISTINCT pixels) FROM places WHERE subject = ?", roi.id) == 1:
            return roi
        self._skip_item(item, NO_POINT_NOTE if roi and not item.point_lps else MOVED_NOTE)
        return None

    def import_answer(self, item: ImportItem, roi: Roi, reader: str) -> None:
        collection = self.collection
        kind = ADJUDICATION if self.as_consensus else LABEL
        key = "" if self.as_consensus else normalise_reader_name(reader)
        self._check_consistency(item, item.pattern, kind, roi.id, key)
        condition = "subject = ? AND pixels = ? AND kind = ? AND value = ?"
        equal_entries = select_entries(collection.store, condition, roi.id, roi.pixels, kind, item.pattern)
        was_recorded = any(self.as_consensus or normalise_reader_name(entry.reader) == key for entry in equal_entries)
        reading = collection.get_reading(roi)
        if self.as_consensus:
            is_current = reading.consensus == item.pattern
        else:
            is_current = key in reading.labels and reading.labels[key].value == item.pattern
        if (was_recorded and is_current) or not self._can_write(item, is_outdated=was_recorded):
            return
        if self.as_consensus:  # Also where the readers agree, so that a second import of the table is recognised.
            collection.adjudicate(roi, reader, item.pattern)
        else:
            collection.label(roi, reader, item.pattern, item.blind)
        if not is_current:
            self.label_count += 1

    def _check_consistency(self, item: ImportItem, value: str, *subject: str) -> None:
        first_location, first_value = self._imported_values.setdefault(subject, (item.location, value))
        if first_value != value:
            raise LungCADError(
                f"it contradicts {first_location} about one ROI's {subject[0]}. Keep one, or name each reader."
            )

    def _can_write(self, item: ImportItem, is_outdated: bool) -> bool:
        if is_outdated and not self.overwrite:
            self._skip_item(item, OUTDATED_NOTE)
            return False
        return True

    def _skip_item(self, item: ImportItem, note: str) -> None:
        self._skipped_locations.setdefault(note, {})[item.location] = None
