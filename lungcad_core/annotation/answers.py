"""The part of a collection that readers use: listing ROIs, recording answers, and the consensus."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import AbstractContextManager

from lungcad_core.annotation.agreement import Agreement, measure_agreement
from lungcad_core.annotation.listing import ListingCache, Roi, select_entries, select_rois, sort_rois
from lungcad_core.annotation.readings import (
    ADJUDICATION,
    LABEL,
    SEEN,
    UNDO,
    Entry,
    Reading,
    compute_basis,
    replay_history,
)
from lungcad_core.annotation.store import Store
from lungcad_core.annotation.vocabulary import normalise_reader_name, parse_answer, parse_reader
from lungcad_core.errors import LungCADError
from lungcad_core.ild.rois import UNKNOWN_GROUPS
from lungcad_core.imaging.scan import Scan


class AnswerLog:
    """A method that takes an ROI's ID also takes a `Roi`. It then refers to the pixels that the `Roi` had, even if
    someone has moved it since.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._listing = ListingCache(store)

    def transaction(self) -> AbstractContextManager[None]:
        """Commit the changes of a block together or not at all. Other writers wait meanwhile."""
        return self.store.begin_transaction()

    def rois(self, scan: Scan | None = None) -> list[Roi]:
        """Return all ROIs, or those of one scan in whatever format it was loaded, oldest first."""
        return list(self._listing.list_rois()) if scan is None else self._list_scan_rois(scan.fingerprint)

    def roi(self, roi_id: str | Roi) -> Roi:
        roi = roi_id if isinstance(roi_id, Roi) else select_rois(self.store, "subject = ?", roi_id).get(roi_id)
        if roi is None:
            raise LungCADError(f"The collection has no ROI {roi_id!r}. It may have been removed.")
        return roi

    def label(self, roi_id: str | Roi, reader: str, pattern: str, blind: bool = True) -> str | None:
        """Record a reader's answer. Returns the entry's ID for `undo`, or None if that was their answer already.

        A changed answer counts as blind only while the file has no other reader's answer for the ROI.
        """
        reader = parse_reader(reader)
        pattern = parse_answer(pattern)
        with self.transaction():
            roi = self.roi(roi_id)
            labels = self.get_reading(roi).labels
            previous_label = labels.get(normalise_reader_name(reader))
            if previous_label and previous_label.value == pattern:
                return None
            is_blind = blind and not (previous_label and len(labels) > 1)
            return self._append_answer(roi, LABEL, reader, pattern, is_blind=is_blind)

    def adjudicate(self, roi_id: str | Roi, reader: str, pattern: str, shown: Reading | None = None) -> str:
        """Settle the labels that were `shown`, or else the current ones. Any change to them reopens the ROI."""
        with self.transaction():
            roi = self.roi(roi_id)
            basis = compute_basis((shown or self.get_reading(roi)).labels)
            return self._append_answer(roi, ADJUDICATION, parse_reader(reader), parse_answer(pattern), basis)

    def undo(self, entry_id: str) -> None:
        """Revoke a label or an adjudication, which restores the one before it."""
        with self.transaction():
            entries = select_entries(self.store, "id = ? AND kind IN (?, ?)", entry_id, LABEL, ADJUDICATION)
            if not entries:
                raise LungCADError(f"The collection has no label or adjudication {entry_id!r} to undo.")
            entry = entries[0]
            self.store.append_log_row("answers", entry.roi, entry.pixels, UNDO, entry.reader, entry.id, "", False)

    def reveal(self, roi_id: str | Roi, reader: str) -> Reading:
        """Return every reader's label, to show to `reader`. Later labels of any of these readers are not blind."""
        with self.transaction():
            roi = self.roi(roi_id)
            self._append_answer(roi, SEEN, parse_reader(reader), "")
            return self.get_reading(roi)

    def get_reading(self, roi_id: str | Roi) -> Reading:
        roi = self.roi(roi_id)
        return replay_history(select_entries(self.store, "subject = ? AND pixels = ?", roi.id, roi.pixels))

    def list_readings(self) -> list[tuple[Roi, Reading]]:
        return self._listing.list_readings()

    def history(self) -> list[Entry]:
        """Return every entry ever made, in order, including those that were undone or are void."""
        return select_entries(self.store)

    def labels(self, reader: str) -> dict[str, str]:
        """Return one reader's current answers, by ROI."""
        key = normalise_reader_name(parse_reader(reader))
        return {roi.id: reading.labels[key].value for roi, reading in self.list_readings() if key in reading.labels}

    def consensus(self) -> dict[str, str]:
        """Return the answer of each ROI on which two or more readers all agree, or that has been adjudicated."""
        return {roi.id: reading.consensus for roi, reading in self.list_readings() if reading.consensus}

    def agreement(self) -> Agreement:
        return measure_agreement((roi.patient, reading.blind) for roi, reading in self.list_readings())

    def counts(self, reader: str = "") -> dict[str, Counter[str | None]]:
        """Count by scanner the ROIs with each consensus or, failing that, each answer of `reader`, or None."""
        counts: dict[str, Counter[str | None]] = defaultdict(Counter)
        key = normalise_reader_name(reader)
        for roi, reading in self.list_readings():
            reader_answer = reading.labels[key].value if key in reading.labels else None
            counts[roi.scanner or UNKNOWN_GROUPS["scanner"]][reading.consensus or reader_answer] += 1
        return dict(sorted(counts.items()))

    def _list_scan_rois(self, fingerprint: str) -> list[Roi]:
        return sort_rois(select_rois(self.store, "scan = ?", fingerprint))

    def _append_answer(
        self, roi: Roi, kind: str, reader: str, value: str, basis: str = "", is_blind: bool = False
    ) -> str:
        return self.store.append_log_row("answers", roi.id, roi.pixels, kind, reader, value, basis, is_blind)
