"""One scan's stage results and the reader's decisions, from which every interface gets its `Exam`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lungcad_core.anatomy.inspection import Mask
from lungcad_core.errors import LungCADError, NoLungError
from lungcad_core.exam.headers import add_image_number
from lungcad_core.exam.opacity import PARENCHYMAL_KINDS
from lungcad_core.exam.quality import check_prior_image
from lungcad_core.exam.report_text import NOT_SEARCHED
from lungcad_core.exam.serialization import pack_state, unpack_state
from lungcad_core.exam.session_patterns import PatternSession
from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.nodule.guidelines import Patient
from lungcad_core.nodule.result import get_box_grid
from lungcad_core.progress import Progress, ignore_progress, scale_progress


class ExamSession(PatternSession):
    """Runs each stage once, in any order, and keeps the reader's decisions with their undo history.

    A decision names a finding by its index in the current `exam`, or by its key, which never changes. `models` replaces
    the shipped models and `device`. Without `rank`, nodules stay in order of creation. In an `interactive` session a
    call runs no stage but its own: `pending_stages` lists those that are left.
    """

    def __init__(
        self,
        scan: Scan,
        patient: Patient | None = None,
        prior: Scan | None = None,
        device: str = "auto",
        *,
        models: ModelSet | None = None,
        lung_mask: Mask | None = None,
        lobes: Mask | None = None,
        days: int | None = None,
        insist: bool = False,
        rank: bool = True,
        interactive: bool = False,
    ) -> None:
        super().__init__(scan, models or ModelSet(device), rank, interactive)
        self.state = replace(self.state, patient=patient)
        self.set_masks(lung_mask, lobes)
        self.set_prior(prior, days, insist)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], scan: Scan, prior: Scan | None = None, **options: Any) -> ExamSession:
        """Restore what `to_dict` gave, without measuring again. Without the `prior`, the comparison is dropped."""
        session = cls(scan, **options)
        prior = orient_by_anatomy(prior) if prior and stored.get("prior") else None
        session.state = unpack_state(stored, session.scan, prior)
        session.prior = prior
        if prior and "flags" not in stored["prior"]:  # Scenes of 0.1.0 and 0.2.0 do not store them.
            session.state = session.state.with_prior(flags=check_prior_image(session.scan, prior))
        return session

    def to_dict(self) -> dict[str, Any]:
        """The findings and decisions as JSON values. The anatomy, the map and the undo history are left out."""
        return pack_state(self.state)

    @property
    def pending_stages(self) -> tuple[str, ...]:
        """What `complete` would run. "anatomy" and "prior" take seconds; "matches" is quick."""
        stages = [] if self.inspection else ["anatomy"]
        has_unmatched = self.prior is not None and not all(record.match for record in self.state.listed_records)
        if self._needs_prior_search or (has_unmatched and self.registration is None):
            stages.append("prior")
        elif has_unmatched:
            stages.append("matches")
        return tuple(stages)

    def complete(self, progress: Progress = ignore_progress) -> None:
        """Run the `pending_stages`, and measure the distances to the pleura that are missing."""
        self.inspect_scan(scale_progress(progress, 0, 0.4))
        if self.pending_stages:
            self.compare_nodules(progress=scale_progress(progress, 0.4, 1))
        self._locate_nodules()

    def search_nodules(self, min_confidence: float | None = None, progress: Progress = ignore_progress) -> None:
        """Detect nodules and masses. Those that are listed or rejected already are not added again.

        If the scan cannot be searched, this raises, and the message also becomes `exam.not_searched`.
        """
        from lungcad_core.nodule.detection.detector import NotSearchableError

        compares = self.prior is not None and not self.interactive
        scan_progress = scale_progress(progress, 0, 0.4 if compares else 1)
        anatomy_fraction = 0.0 if self.inspection else 0.4
        anatomy = self.inspect_scan(scale_progress(scan_progress, 0, anatomy_fraction)).anatomy
        try:
            detection_progress = scale_progress(scan_progress, anatomy_fraction, 1)
            nodules, opacity_records = self._detect_findings(self.scan, anatomy, min_confidence, detection_progress)
        except (NotSearchableError, NoLungError) as error:
            self.set_search_status(error.message)
            raise
        self.add_detections([add_image_number(nodule, self.scan) for nodule in nodules])
        self.add_opacities(opacity_records)
        self.set_search_status(None)
        self._locate_nodules()
        if compares:
            self.compare_nodules(min_confidence, scale_progress(progress, 0.4, 1))
            if self.pattern_change:  # The lesions are now excluded from both maps.
                self.compare_patterns()

    def set_search_status(self, not_searched: str | None) -> None:
        """Record that detection has run (None), or the reason why it could not."""
        self._apply_result(lambda state: replace(state, not_searched=not_searched))

    def map_patterns(self, progress: Progress = ignore_progress) -> None:
        """Label every lung voxel with a pattern. Mapping again preserves corrected lungs, lobes and patterns."""
        compares = self.prior is not None and not self.interactive
        self._compute_patterns(scale_progress(progress, 0, 0.4 if compares else 1))
        if compares:
            self.compare_patterns(progress=scale_progress(progress, 0.4, 1))

    def can_undo(self, scope: str | None = None) -> bool:
        return any(scope in (None, step.scope) for step in self._history)

    def undo(self, scope: str | None = None) -> Box | None:
        """Revert the last decision or, with `scope`, the last on the "findings" or on the "map".

        For a map edit it returns the changed box of `scan.hu`.
        """
        indices = [index for index, step in enumerate(self._history) if scope in (None, step.scope)]
        if not indices:
            raise LungCADError("There is nothing to undo.")
        step = self._history.pop(indices[-1])
        if step.state is None:
            return self._undo_map_edit(step)
        self.state = step.state
        self._assign_lobes()
        return None

    def set_models(self, models: ModelSet) -> None:
        """Use these models from now on. `remeasure_nodules` and `map_patterns` update the existing results."""
        self.models = models

    def set_scan(self, scan: Scan) -> None:
        """Use the same voxels at another geometry or orientation. The nodules keep their masks, and are measured again.

        Results that depend on the geometry are discarded: the anatomy, the opacities, the map and the
        detections on the prior.
        """
        scan = orient_by_anatomy(scan)
        if scan.hu.shape != self.scan.hu.shape:
            raise LungCADError(
                f"The scan has the shape {scan.hu.shape}, not {self.scan.hu.shape}. Start a new session."
            )
        is_reoriented = scan.details.orientation != self.scan.details.orientation
        records = []
        for record in self.records.values():
            measured = replace(record.measured, grid=get_box_grid(scan, record.measured.box))
            record = replace(record, measured=measured, lobe=None)
            if is_reoriented:  # The reader's lobe may now be on the other side.
                corrections = {name: value for name, value in record.corrections.items() if name != "lobe"}
                record = replace(record, corrections=corrections, accepted=False)
            records.append(record)
        self.scan = scan
        self.inspection = None
        self.set_patterns(None)
        self._discard_registration()
        state = self.state.with_records(records).with_prior(searched=False, traces=None)
        self.state = replace(state, flags=(), opacity_records={}, pleura_assessed=False)
        if any(record.measured.kind in PARENCHYMAL_KINDS for record in state.listed_opacity_records):
            self.set_search_status(NOT_SEARCHED)
        self.remeasure_nodules()

    def _complete_nodules(self) -> None:
        self.complete()
