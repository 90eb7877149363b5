"""Replaying the history of one ROI into each reader's label, the blind labels and the consensus."""

from collections.abc import Iterable
from typing import NamedTuple

from lungcad_core.annotation.vocabulary import normalise_reader_name

LABEL = "label"
ADJUDICATION = "adjudication"
UNDO = "undo"
SEEN = "seen"


class Entry(NamedTuple):
    """One row of the history."""

    id: str
    roi: str
    time_us: int
    """Microseconds since 1970, UTC."""
    pixels: str
    """The ID of the pixels that the reader saw. An entry is void while its ROI has other pixels."""
    kind: str
    reader: str
    value: str
    """The answer; for an undo, the ID of the entry that it revokes."""
    basis: str
    """For an adjudication, the labels that it settled."""
    blind: bool


ENTRY_COLUMNS = "id, subject, time, pixels, kind, reader, value, basis, blind"


class Reading(NamedTuple):
    """Both dictionaries are keyed by `normalise_reader_name`."""

    labels: dict[str, Entry]
    blind: dict[str, Entry]
    """Each reader's label as it was before they could have seen another's."""
    adjudication: Entry | None
    """The adjudication that settled exactly these labels."""
    consensus: str | None

    @property
    def disputed(self) -> bool:
        return self.consensus is None and len(self.labels) > 1


EMPTY_READING = Reading({}, {}, None, None)


def compute_basis(labels: dict[str, Entry]) -> str:
    return " ".join(sorted(entry.id for entry in labels.values()))


def replay_history(history: Iterable[Entry]) -> Reading:
    """`history` holds the entries about one ROI at one position, in order."""
    label_entries: list[Entry] = []
    blind_entries: list[Entry] = []
    adjudications: list[Entry] = []
    unblinded_readers: set[str] = set()
    for entry in history:
        is_blind = not unblinded_readers or normalise_reader_name(entry.reader) not in unblinded_readers
        if entry.kind == LABEL:
            label_entries.append(entry)
            if entry.blind and is_blind:
                blind_entries.append(entry)
        elif entry.kind == UNDO:
            label_entries = _remove_entry(label_entries, entry.value)
            adjudications = _remove_entry(adjudications, entry.value)
            if is_blind:
                blind_entries = _remove_entry(blind_entries, entry.value)
        else:  # Readers settle their differences together, so all who have answered count as unblinded.
            unblinded_readers.update(normalise_reader_name(other.reader) for other in (*label_entries, entry))
            if entry.kind == ADJUDICATION:
                adjudications.append(entry)
    labels = _select_latest(label_entries)
    blind_labels = labels if blind_entries == label_entries else _select_latest(blind_entries)
    for adjudication in reversed(adjudications):
        if adjudication.basis == compute_basis(labels):
            return Reading(labels, blind_labels, adjudication, adjudication.value)
    answers = {entry.value for entry in labels.values()}
    is_unanimous = len(labels) > 1 and len(answers) == 1
    return Reading(labels, blind_labels, None, answers.pop() if is_unanimous else None)


def _remove_entry(entries: list[Entry], entry_id: str) -> list[Entry]:
    return [entry for entry in entries if entry.id != entry_id]


def _select_latest(entries: list[Entry]) -> dict[str, Entry]:
    return {normalise_reader_name(entry.reader): entry for entry in entries}
