"""The queues of ROIs that a reader answers: one for blind labelling, and one for settling disagreements."""

from abc import ABC, abstractmethod
from collections import deque
from typing import NamedTuple

from lungcad_core.annotation.answers import AnswerLog
from lungcad_core.annotation.listing import Roi
from lungcad_core.annotation.placement import compute_digest
from lungcad_core.annotation.readings import Reading
from lungcad_core.annotation.vocabulary import normalise_reader_name, parse_reader
from lungcad_core.errors import LungCADError


class RecordedAnswer(NamedTuple):
    roi: Roi
    answer: str
    entry_id: str


class RoiQueue(ABC):
    """`pending` starts with the ROI to show. `total_count` includes those that are answered."""

    def __init__(self, collection: AnswerLog, reader: str) -> None:
        self.collection = collection
        self.reader = parse_reader(reader)
        self.pending: deque[Roi] = deque()
        self.total_count = 0
        self.undo_stack: list[RecordedAnswer] = []
        self.reload_rois()

    @property
    def current(self) -> Roi | None:
        return self.pending[0] if self.pending else None

    def reload_rois(self) -> None:
        """Load what has been added, moved or answered elsewhere. The current ROI stays current if it is pending."""
        current_roi = self.current
        readings = [(roi, reading) for roi, reading in self.collection.list_readings() if self._is_included(reading)]
        self.pending = deque(self._sort_rois([roi for roi, reading in readings if self._is_pending(reading)]))
        self.total_count = len(readings)
        if current_roi:
            self.select_roi(current_roi.id)

    def select_roi(self, roi_id: str) -> None:
        self.pending.rotate(-next((index for index, roi in enumerate(self.pending) if roi.id == roi_id), 0))

    def skip_roi(self) -> None:
        """Move the current ROI to the end of the queue."""
        self.pending.rotate(-1)

    def submit_answer(self, answer: str) -> None:
        """Record the answer for the current ROI, and advance to the next."""
        if roi := self.current:
            if entry_id := self._record_answer(roi, answer):
                self.undo_stack.append(RecordedAnswer(roi, answer, entry_id))
            self.pending.popleft()

    def undo_answer(self) -> None:
        """Revoke the last answer, and return to its ROI."""
        if not self.undo_stack:
            raise LungCADError("There is no answer to undo.")
        self.collection.undo(self.undo_stack[-1].entry_id)
        roi = self.undo_stack.pop().roi
        self.reload_rois()
        self.select_roi(roi.id)

    def _sort_rois(self, rois: list[Roi]) -> list[Roi]:
        return rois

    def _is_included(self, reading: Reading) -> bool:
        return True

    @abstractmethod
    def _is_pending(self, reading: Reading) -> bool: ...

    @abstractmethod
    def _record_answer(self, roi: Roi, answer: str) -> str | None: ...


class LabelQueue(RoiQueue):
    """The ROIs that this reader has not labelled. It exposes no other reader's answer.

    The order is pseudo-random and fixed for each reader, so that the adjacent ROIs give no hint of an answer.
    """

    def _sort_rois(self, rois: list[Roi]) -> list[Roi]:
        key = normalise_reader_name(self.reader)
        return sorted(rois, key=lambda roi: compute_digest(key, roi.id))

    def _is_pending(self, reading: Reading) -> bool:
        return normalise_reader_name(self.reader) not in reading.labels

    def _record_answer(self, roi: Roi, answer: str) -> str | None:
        return self.collection.label(roi, self.reader, answer)


class ConsensusQueue(RoiQueue):
    """The ROIs on which readers disagree."""

    _revealed: tuple[Roi, Reading] | None = None

    def reveal_labels(self) -> Reading:
        """Return the readers' labels for the current ROI. The next answer settles exactly these."""
        roi = self.pending[0]
        if self._revealed is None or self._revealed != (roi, self.collection.get_reading(roi)):
            self._revealed = (roi, self.collection.reveal(roi, self.reader))
        return self._revealed[1]

    def _is_included(self, reading: Reading) -> bool:
        return reading.disputed or reading.adjudication is not None

    def _is_pending(self, reading: Reading) -> bool:
        return reading.disputed

    def _record_answer(self, roi: Roi, answer: str) -> str:
        revealed_reading = self._revealed[1] if self._revealed and self._revealed[0] == roi else None
        return self.collection.adjudicate(roi, self.reader, answer, revealed_reading)
