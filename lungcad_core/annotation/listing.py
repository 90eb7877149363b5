"""The current ROIs and readings of a collection, derived from its log tables."""

from collections import defaultdict
from typing import Any, NamedTuple

from lungcad_core.annotation.readings import EMPTY_READING, ENTRY_COLUMNS, Entry, Reading, replay_history
from lungcad_core.annotation.store import Store
from lungcad_core.ild.rois import UNKNOWN_PROPOSAL
from lungcad_core.imaging.equipment import is_resaving_software

PROPOSAL_FACT = "proposal"
"""Its subject is a pixel ID, so that it no longer applies once a reader has moved the ROI."""


class Roi(NamedTuple):
    id: str
    scan: str
    """The fingerprint of the scan's pixels."""
    patient: str
    """A pseudonym."""
    scanner: str
    site: str
    kernel: str
    thickness_mm: float | None
    lobe: str
    """Empty if it is not known."""
    pixels: str
    """The ID of the ROI's pixels. It changes when the ROI is moved."""
    corner: tuple[int, int, int]
    """The first (slice, row, column) of the 30 × 30 native pixels with the same centre, in the header's axial frame."""
    point_lps: tuple[float, float, float]
    """The centre of native pixel [15, 15]."""
    pixel_mm: tuple[float, float]
    flags: tuple[str, ...]
    added_us: int


class Proposal(NamedTuple):
    """Why an ROI was chosen. It is not part of `Roi`, which readers see."""

    method: str = ""
    """As in `RoiSet.proposals`."""
    pattern: str = ""
    """The pattern that the map showed there."""

    def to_fact(self) -> str:
        return f"{self.method} {self.pattern}".strip()


UNRECORDED_PROPOSAL = Proposal(UNKNOWN_PROPOSAL)


def select_proposals(store: Store) -> dict[str, Proposal]:
    """Return the recorded proposals by pixel ID."""
    return {pixels: Proposal(*value.split()) for pixels, value in store.get_facts(PROPOSAL_FACT).items()}


def normalise_scanner(name: str) -> str:
    """Return "" for software that only re-saved the images, which older versions stored as the scanner."""
    return "" if is_resaving_software(name) else name


def get_fixed_pixel_mm(store: Store) -> float | None:
    return store.get_fact("collection", "fixed_pixel_mm")


def select_rois(store: Store, condition: str = "1", *parameters: Any) -> dict[str, Roi | None]:
    """Return by ID the ROIs with a row in `places` that meets an SQL condition, with None for removed ones."""
    roi_filter = ""
    fact_filter = ""
    if parameters:
        roi_filter = f"WHERE subject IN (SELECT subject FROM places WHERE {condition})"
        fact_filter = f"{roi_filter} OR subject IN (SELECT scan FROM places WHERE {condition})"
    with store.begin_transaction(write=False):
        position_rows = store.execute_sql(f"SELECT * FROM places {roi_filter} ORDER BY turn, id", *parameters)
        fact_rows = store.execute_sql(
            f"SELECT subject, name, value FROM facts {fact_filter} ORDER BY subject, turn, id", *parameters * 2
        )
    facts: dict[str, dict[str, Any]] = defaultdict(dict)
    for subject, name, value in fact_rows:
        facts[name][subject] = value
    scanner_names = {name: normalise_scanner(name) for name in set(facts["scanner"].values())}
    added_times_us: dict[str, int] = {}
    rois: dict[str, Roi | None] = {}
    for row in position_rows:
        _row_id, roi_id, time_us, _turn, scan, pixels = row[:6]
        if facts["removed"].get(roi_id):
            rois[roi_id] = None
            continue
        rois[roi_id] = Roi(
            id=roi_id,
            scan=scan,
            patient=facts["patient"].get(scan, ""),
            scanner=scanner_names.get(facts["scanner"].get(scan), ""),
            site=facts["site"].get(scan, ""),
            kernel=facts["kernel"].get(scan, ""),
            thickness_mm=facts["thickness_mm"].get(scan),
            lobe=facts["lobe"].get(roi_id, ""),
            pixels=pixels,
            corner=row[6:9],
            point_lps=row[9:12],
            pixel_mm=row[12:14],
            flags=tuple(row[14].split()),
            added_us=added_times_us.setdefault(roi_id, time_us),
        )
    return rois


def sort_rois(rois: dict[str, Roi | None]) -> list[Roi]:
    """Return the ROIs that were not removed, oldest first."""
    return sorted(filter(None, rois.values()), key=lambda roi: (roi.added_us, roi.id))


def select_entries(store: Store, condition: str = "1", *parameters: Any) -> list[Entry]:
    """Return the history entries that meet an SQL condition, in order."""
    rows = store.execute_sql(f"SELECT {ENTRY_COLUMNS} FROM answers WHERE {condition} ORDER BY turn, id", *parameters)
    return list(map(Entry._make, rows))


class ListingCache:
    """Holds all ROIs and readings in memory, and reloads only those to which any process has appended rows."""

    _last_loaded_rows: dict[str, int]
    _rois: dict[str, Roi | None]
    _sorted_rois: list[Roi]
    _readings: dict[tuple[str, str], Reading]

    def __init__(self, store: Store) -> None:
        self._store = store
        self._clear_cache()

    def list_rois(self) -> list[Roi]:
        with self._store.begin_transaction(write=False):
            loaded_position, last_position = self._get_row_range("places")
            loaded_fact, last_fact = self._get_row_range("facts")
            if loaded_position == 0:
                self._rois = select_rois(self._store)
            elif loaded_position != last_position or loaded_fact != last_fact:
                changed_subjects = "SELECT subject FROM facts WHERE rowid > ?"
                condition = f"rowid > ? OR subject IN ({changed_subjects}) OR scan IN ({changed_subjects})"
                self._rois |= select_rois(self._store, condition, loaded_position, loaded_fact, loaded_fact)
            else:
                return self._sorted_rois
        self._last_loaded_rows |= {"places": last_position, "facts": last_fact}
        self._sorted_rois = sort_rois(self._rois)
        return self._sorted_rois

    def list_readings(self) -> list[tuple[Roi, Reading]]:
        with self._store.begin_transaction(write=False):
            rois = self.list_rois()
            loaded_answer, last_answer = self._get_row_range("answers")
            if loaded_answer:
                condition = "subject IN (SELECT subject FROM answers WHERE rowid > ?)"
                entries = select_entries(self._store, condition, loaded_answer)
            else:
                entries = select_entries(self._store)
        histories = defaultdict(list)
        for entry in entries:
            histories[entry.roi, entry.pixels].append(entry)
        self._readings |= {key: replay_history(history) for key, history in histories.items()}
        self._last_loaded_rows["answers"] = last_answer
        return [(roi, self._readings.get((roi.id, roi.pixels), EMPTY_READING)) for roi in rois]

    def _get_row_range(self, table: str) -> tuple[int, int]:
        """Return the table's last rowid that has been loaded, and its last rowid."""
        if self._rollback_count != self._store.rollback_count:  # Loaded rows may have been rolled back.
            self._clear_cache()
        return self._last_loaded_rows.get(table, 0), self._store.query_value(f"SELECT max(rowid) FROM {table}") or 0

    def _clear_cache(self) -> None:
        self._rollback_count = self._store.rollback_count
        self._last_loaded_rows = {}
        self._rois = {}
        self._sorted_rois = []
        self._readings = {}
