"""A worklist of scans: which is next, and which of its lobes still lack an ROI."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.annotation.pseudonyms import compute_pseudonym, ensure_key, find_key
from lungcad_core.errors import LungCADError
from lungcad_core.imaging.dicom.frames import read_frames, suppress_pydicom_warnings
from lungcad_core.imaging.dicom.loading import read_dicom
from lungcad_core.imaging.dicom.slices import Slice, locate_frame
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan

if TYPE_CHECKING:
    from lungcad_core.files import PathLike

NEW = "new"
OPEN = "open"
DONE = "done"
SET_ASIDE = "set aside"
UNREADABLE = "unreadable"


@dataclass(frozen=True)
class ScanSource:
    """The location of one scan: at a `path` as for `load_scan`, or in the DICOM `files` of one series.

    The `name` is for display. It may name the patient, so it is never stored.
    """

    name: str
    path: str = ""
    series: str | None = None
    thickness_mm: float | None = None
    orientation: str | None = None
    files: tuple[str, ...] = ()

    @classmethod
    def from_cases(cls, cases: Sequence[Any]) -> list[ScanSource]:
        """Convert the result of `cohort.cases.find_cases`. Each name is the path without the common prefix."""
        directory_levels = zip(*(case.path.parent.parts for case in cases), strict=False)
        prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, directory_levels)))
        names = [str(Path(*case.path.parts[prefix_length:])) for case in cases]
        return [
            cls(name, str(case.path), case.series, case.thickness_mm, case.orientation)
            for name, case in zip(names, cases, strict=True)
        ]

    def load_scan(self) -> Scan:
        """If a study has several series and none is chosen, load the one with the most slices."""
        if self.files:
            return read_dicom(map(Path, self.files))
        try:
            return load_scan(self.path, self.series, self.thickness_mm, self.orientation)
        except LungCADError:
            if self.series or not (longest_series := _find_longest_series(Path(self.path))):
                raise
        return replace(self, series=longest_series).load_scan()

    def compute_identity(self) -> str:
        """Return a text that changes when the files are replaced."""
        path = Path(min(self.files, default=self.path)).absolute()
        file_state = None
        with suppress(OSError):
            file_state = (path.stat().st_mtime_ns, path.stat().st_size)
        return ascii((str(path), self.series, len(self.files), file_state))


@dataclass(frozen=True)
class WorkItem:
    """One scan of a worklist. `scan`, its fingerprint, and the lobes that it is `lacking` are known once it is read."""

    source: ScanSource
    state: str
    """One of new, open, done, set aside and unreadable."""
    scan: str | None = None
    lacking: tuple[str, ...] | None = None
    problem: str = ""


class Worklist:
    """The collection records each source's fingerprint under a pseudonym, so that listing reads no scan twice."""

    def __init__(self, collection: RoiCollection, sources: Iterable[ScanSource | PathLike]) -> None:
        self.collection = collection
        self.sources = [
            source if isinstance(source, ScanSource) else ScanSource(str(source), str(source)) for source in sources
        ]
        self._identities = [source.compute_identity() for source in self.sources]
        self._load_errors: dict[int, str] = {}

    def items(self) -> list[WorkItem]:
        """Return the state of each source, in order."""
        store = self.collection.store
        occupied_lobes = defaultdict(set)
        for roi in self.collection.rois():
            occupied_lobes[roi.scan].add(roi.lobe)
        key = find_key(store)
        fingerprints = store.get_facts("source_scan")
        is_set_aside = store.get_facts("source_aside")
        items = []
        for index, (source, identity) in enumerate(zip(self.sources, self._identities, strict=True)):
            subject = compute_pseudonym(key, identity) if key else ""
            scan = fingerprints.get(subject)
            error = self._load_errors.get(index, "")
            lacking = None if scan is None else tuple(lobe for lobe in LOBES if lobe not in occupied_lobes[scan])
            if is_set_aside.get(subject):
                state = SET_ASIDE
            elif error:
                state = UNREADABLE
            elif scan is None:
                state = NEW
            else:
                state = OPEN if lacking else DONE
            items.append(WorkItem(source, state, scan, lacking, error))
        return items

    def find_next_index(self, after: int | None = None) -> int | None:
        """Return the first index after `after` whose scan is new or open, wrapping around at the end."""
        indices = [index for index, item in enumerate(self.items()) if item.state in (NEW, OPEN) and index != after]
        return min(indices, key=lambda index: (after is not None and index < after, index), default=None)

    def open_scan(self, index: int) -> Scan:
        """Load a scan, and record it in the collection. An unreadable one raises, and is skipped from then on."""
        try:
            scan = self.sources[index].load_scan()
        except LungCADError as error:
            self._load_errors[index] = error.message
            raise
        self._load_errors.pop(index, None)
        with self.collection.transaction():
            self.collection.describe(scan)
            self._set_fact(index, "source_scan", scan.fingerprint)
        return scan

    def open_next(self, after: int | None = None) -> tuple[int, Scan] | None:
        """Return the next new or open scan that can be read, with its index."""
        while (index := self.find_next_index(after)) is not None:
            if scan := self._try_open(index):
                return index, scan
        return None

    def iter_scans(self, states: Collection[str] = (NEW, OPEN)) -> Iterator[tuple[int, Scan]]:
        """Yield each readable scan that is in one of these states, with its index."""
        for index, item in enumerate(self.items()):
            if item.state in states and (scan := self._try_open(index)):
                yield index, scan

    def set_aside(self, index: int, aside: bool = True) -> None:
        """Make `open_next` skip a scan that is unsuitable, or has no room for more ROIs."""
        with self.collection.transaction():
            self._set_fact(index, "source_aside", aside)

    def _try_open(self, index: int) -> Scan | None:
        try:
            return self.open_scan(index)
        except LungCADError:
            if index not in self._load_errors:  # The collection failed, not the scan.
                raise
            return None

    def _set_fact(self, index: int, name: str, value: object) -> None:
        store = self.collection.store
        store.set_fact(compute_pseudonym(ensure_key(store), self._identities[index]), name, value)


@suppress_pydicom_warnings()
def _find_longest_series(directory: Path) -> str | None:
    """Return the UID of the CT series with the most slices, if the directory contains several."""
    frames = (locate_frame(frame) for file in directory.rglob("*") if file.is_file() for frame in read_frames(file))
    slice_counts = Counter(frame.series_uid for frame in frames if isinstance(frame, Slice))
    return max(sorted(slice_counts), key=slice_counts.__getitem__) if len(slice_counts) > 1 else None
