"""The ROI collection: one file with a study's ROIs, their pixels and all answers of its readers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lungcad_core.anatomy.names import LOBES
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.annotation import proposals
from lungcad_core.annotation.candidates import CYSTIC_PATTERNS, CandidateSearch
from lungcad_core.annotation.copies import merge_file, write_reader_copy
from lungcad_core.annotation.exam_sessions import (
    build_lesion_mask,
    build_target_labels,
    run_pattern_stages,
)
from lungcad_core.annotation.listing import (
    UNRECORDED_PROPOSAL,
    Roi,
    normalise_scanner,
    select_proposals,
)
from lungcad_core.annotation.placement import RoiCropper
from lungcad_core.annotation.pseudonyms import set_key_permissions
from lungcad_core.annotation.quotas import DEFAULT_QUOTA, count_expected_patterns
from lungcad_core.annotation.roi_log import RoiLog
from lungcad_core.annotation.store import Store
from lungcad_core.annotation.vocabulary import parse_answer
from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.ild.rois import CONTEXT_SIZE, UNKNOWN_GROUPS, RoiSet
from lungcad_core.imaging.scan import Scan
from lungcad_core.patterns import PATTERNS

if TYPE_CHECKING:
    from lungcad_core.exam.session import ExamSession
    from lungcad_core.ild.model import ClassifiesPatterns
    from lungcad_core.learning.models import ModelChoice


class NoLobesError(LungCADError):
    """The scan has no lobes to propose ROIs in."""


class RoiCollection(RoiLog):
    """Every change is on the disk when its call returns. Several processes on one machine may have the file open."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.path = store.path

    @classmethod
    def open(cls, path: PathLike, create: bool = False) -> RoiCollection:
        """With `create`, a missing file is created. A foreign or newer file is refused and left unchanged."""
        store = Store(path, create)
        set_key_permissions(store.path.parent)
        return cls(store)

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> RoiCollection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Proposing

    def propose(
        self,
        scan: Scan,
        model: ModelChoice[ClassifiesPatterns] = None,
        least_sure: bool = False,
        device: str = "auto",
        *,
        pattern: str | None = None,
        balance: bool = False,
        quota: int = DEFAULT_QUOTA,
        session: ExamSession | None = None,
    ) -> list[str]:
        """Add at most one ROI to each lobe that has none, and return the new IDs.

        They lie at random, where `model` is `least_sure`, where its map shows `pattern` or, with `balance`, where it
        shows the patterns of which this scanner has the fewest ROIs, up to `quota`. Without the rule of one ROI per
        lobe, lobes that have an ROI can get another. A `session` of `scan` supplies its models and finished stages.
        """
        pattern = None if pattern is None else parse_answer(pattern, PATTERNS)
        uses_map = bool(pattern or balance)
        if least_sure + bool(pattern) + balance > 1:
            raise LungCADError("Choose one way to propose ROIs: least sure, by pattern, or balanced.")
        lobes = self._list_open_lobes(scan, include_occupied=uses_map)
        if not lobes:
            return []
        session = session or self._sessions.get_session(scan, device, model)
        anatomy = session.inspect_scan().anatomy
        if anatomy is None or anatomy.lobes is None:
            raise NoLobesError("Lobes can be told only on a scan of both whole lungs. Place its ROIs yourself.")
        if uses_map:
            run_pattern_stages(session, needs_search=pattern not in CYSTIC_PATTERNS)
        cropper = self.create_cropper(scan, session.anatomy)
        search = self._create_search(cropper, build_lesion_mask(session))
        if pattern:
            proposed_rois = proposals.propose_by_pattern(search, lobes, build_target_labels(session), pattern)
        elif balance:
            scanner = normalise_scanner(self.store.get_fact(scan.fingerprint, "scanner") or scan.details.scanner)
            counts = self.count_expected_patterns().get(scanner or UNKNOWN_GROUPS["scanner"], Counter())
            proposed_rois = proposals.propose_balanced(search, lobes, build_target_labels(session), counts, quota)
        elif least_sure:
            proposed_rois = proposals.propose_least_sure(search, lobes, cropper, session.models.pattern)
        else:
            proposed_rois = proposals.propose_at_random(search, lobes)
        return self._add_proposed_rois(cropper, proposed_rois)

    def propose_repainted(self, session: ExamSession) -> list[str]:
        """Add ROIs on the regions of the session's map that a reader has repainted, and return the new IDs."""
        patterns = session.patterns
        if patterns is None:
            return []
        # The map's own lungs and lobes include the reader's corrections.
        cropper = self.create_cropper(session.scan, Anatomy(patterns.lungs, patterns.lobes, patterns.trees))
        lobes = [""] if patterns.lobes is None else self._list_open_lobes(session.scan, include_occupied=True)
        search = self._create_search(cropper)
        return self._add_proposed_rois(cropper, proposals.propose_repainted(search, lobes, patterns, self.one_per_lobe))

    def count_expected_patterns(self) -> dict[str, Counter[str]]:
        """Return the counts by scanner and pattern that quotas apply to. They include unlabelled proposals."""
        return count_expected_patterns(self.list_readings(), select_proposals(self.store))

    def _list_open_lobes(self, scan: Scan, include_occupied: bool) -> Sequence[str]:
        """Return the lobes without an ROI. If the rule allows, return all if none is left or if `include_occupied`."""
        occupied_lobes = {roi.lobe for roi in self.rois(scan)}
        empty_lobes = [lobe for lobe in LOBES if lobe not in occupied_lobes]
        return LOBES if not self.one_per_lobe and (include_occupied or not empty_lobes) else empty_lobes

    def _create_search(self, cropper: RoiCropper, lesion_mask: np.ndarray | None = None) -> CandidateSearch:
        # Removed ROIs and former positions count too, so that a rejected proposal does not recur.
        sql = "SELECT first_slice, first_row, first_column FROM places WHERE scan = ?"
        return CandidateSearch(cropper, self.store.execute_sql(sql, cropper.scan.fingerprint), lesion_mask)

    def _add_proposed_rois(self, cropper: RoiCropper, proposed_rois: Iterable[proposals.ProposedRoi]) -> list[str]:
        placements = [
            (cropper.create_placement(cropper.get_point(corner), lobe), proposal)
            for lobe, corner, proposal in proposed_rois
        ]
        with self.transaction():
            return [self.add_placement(placement, proposal=proposal) for placement, proposal in placements]

    # Training sets and copies

    def training_set(self) -> RoiSet:
        """Return the ROIs whose consensus is one of the six patterns."""
        readings = [(roi, reading) for roi, reading in self.list_readings() if reading.consensus in PATTERNS]
        if not readings:
            raise LungCADError(
                "No ROI has a consensus on a pattern yet. Have two readers label the ROIs, and settle disagreements."
            )
        return self.build_roi_set([roi for roi, _ in readings], [str(reading.consensus) for _, reading in readings])

    def build_roi_set(self, rois: Sequence[Roi], labels: Sequence[str]) -> RoiSet:
        contexts = np.empty((len(rois), CONTEXT_SIZE, CONTEXT_SIZE), np.int16)
        for index, roi in enumerate(rois):
            contexts[index] = self.context(roi)
        recorded_proposals = select_proposals(self.store)
        return RoiSet(
            context=contexts,
            pixel_mm=np.reshape([roi.pixel_mm for roi in rois], (-1, 2)),
            labels=np.array(labels, str),
            patients=np.array([roi.patient for roi in rois], str),
            scanners=np.array([roi.scanner or UNKNOWN_GROUPS["scanner"] for roi in rois], str),
            sites=np.array([roi.site or UNKNOWN_GROUPS["site"] for roi in rois], str),
            kernels=np.array([roi.kernel or UNKNOWN_GROUPS["kernel"] for roi in rois], str),
            proposals=np.array([recorded_proposals.get(roi.pixels, UNRECORDED_PROPOSAL).method for roi in rois], str),
        )

    def copy_for(self, reader: str, path: PathLike) -> Path:
        """Write a copy for another workstation, with every ROI, no key, and no answers but this reader's."""
        return write_reader_copy(self.store, reader, path)

    def merge(self, path: PathLike, other_patients: bool = False) -> tuple[int, int]:
        """Add all that another file contains, and return how many ROIs and history entries were new.

        Order and repetition make no difference. A collection with another key needs `other_patients`, which asserts
        that no patient is in both: they would get two pseudonyms, and could be both trained and tested on.
        """
        return merge_file(self.store, path, other_patients)
