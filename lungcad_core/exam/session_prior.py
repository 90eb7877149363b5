"""The part of `ExamSession` that compares nodules with a prior scan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.anatomy.inspection import Inspection, inspect_anatomy
from lungcad_core.errors import LungCADError, NoLungError
from lungcad_core.exam.exam_builder import build_change
from lungcad_core.exam.headers import add_image_number
from lungcad_core.exam.quality import check_prior_image
from lungcad_core.exam.session_base import Target
from lungcad_core.exam.session_opacities import OpacitySession
from lungcad_core.exam.session_state import NoduleRecord, PriorState, SessionState, create_key
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.checks.priors import Interval, check_headers, check_prior
from lungcad_core.imaging.registration import Registration, compute_alignment
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.follow_up.change import Change, match_nodules
from lungcad_core.nodule.follow_up.pairing import Match, Trace, trace_prior_nodule
from lungcad_core.progress import Progress, ignore_progress, scale_progress

if TYPE_CHECKING:
    from lungcad_core.ild.mapping import PatternMap


class PriorSession(OpacitySession):
    registration: Registration | None = None
    alignment: dict[str, np.ndarray] | None = None
    """The arrays that `registration` is built from."""
    _prior_inspection: Inspection | None = None
    _prior_patterns: PatternMap | None = None

    @property
    def interval(self) -> Interval | None:
        return self.state.prior.interval if self.state.prior else None

    @property
    def traces(self) -> Mapping[str, Trace] | None:
        """The nodules detected on the prior, by key. None unless it was searched."""
        return self.state.prior.traces if self.state.prior else None

    @property
    def rejected_trace_keys(self) -> frozenset[str]:
        return self.state.prior.rejected_trace_keys if self.state.prior else frozenset()

    def get_change(self, target: Target) -> Change | None:
        """None until the nodule has a match."""
        record = self.get_record(target)
        return build_change(record, self.state) if record.match else None

    def set_prior(self, prior: Scan | None, days: int | None = None, insist: bool = False) -> None:
        """Compare with this scan, or with none. This discards the matches and the undo history of the findings.

        Raises DoubtfulPriorError, unless `insist`, if the headers show another patient or a later date.
        """
        prior_state = None
        if prior is not None:
            prior = orient_by_anatomy(prior)
            interval = check_headers(self.scan, prior, insist, days)
            flags = check_prior_image(self.scan, prior)
            prior_state = PriorState(interval.days, interval.notes, insisted=insist, flags=flags)
        self.prior = prior
        self._discard_registration()
        self._prior_inspection = None
        self._prior_patterns = None
        state = self.state.with_records(replace(record, match=None) for record in self.records.values())
        self.state = replace(state, prior=prior_state)
        self._clear_history("findings")

    def set_days(self, days: int | None) -> None:
        """State the interval. None restores that between the study dates."""
        prior, prior_state = self._require_prior()
        interval = check_headers(self.scan, prior, prior_state.insisted, days)
        if (interval.days, interval.notes) != (prior_state.days, prior_state.notes):
            self._set_state(self.state.with_prior(days=interval.days, notes=interval.notes))

    def register_prior(self, progress: Progress = ignore_progress) -> Registration:
        """Align the prior, unless that has been done. Raises DoubtfulPriorError if its anatomy is another patient's."""
        return self.registration or self.set_alignment(compute_alignment(self.scan, self._require_prior()[0], progress))

    def set_alignment(self, alignment: dict[str, np.ndarray], insist: bool = False) -> Registration:
        """Use the result of `compute_alignment`, and check that it shows the same patient."""
        prior, prior_state = self._require_prior()
        insist = insist or prior_state.insisted
        registration = Registration.from_alignment(self.scan, prior, alignment)
        header_notes = check_headers(self.scan, prior, insist, prior_state.days).notes
        notes = check_prior(self.scan, prior, insist, prior_state.days, registration=registration).notes
        anatomy_notes = tuple(note for note in notes if note not in header_notes)
        self.alignment = alignment
        self.registration = registration
        self._apply_result(lambda state: state.with_prior(insisted=insist, anatomy_notes=anatomy_notes))
        return registration

    def compare_nodules(self, min_confidence: float | None = None, progress: Progress = ignore_progress) -> None:
        """Align the prior, search it if this scan was searched, and propose a match for each nodule."""
        registration = self.register_prior(scale_progress(progress, 0, 0.3))
        if self._needs_prior_search:
            self.set_traces(self._detect_on_prior(registration, min_confidence, scale_progress(progress, 0.3, 0.85)))
        self.match_nodules(scale_progress(progress, 0.85, 1))
        self._locate_nodules()

    def set_traces(self, traces: Sequence[Trace] | None) -> None:
        """Use the detections on the prior. They add nodules that were missed now, and reset unconfirmed matches."""
        keyed_traces = None if traces is None else {create_key("Trace"): item for item in traces}

        def update_state(state: SessionState) -> SessionState:
            proposed = [record for record in state.records.values() if record.match and not record.match.confirmed]
            state = state.with_records(replace(record, match=None) for record in proposed)
            return state.with_prior(searched=True, traces=keyed_traces)

        self._apply_result(update_state)
        self.add_detections([add_image_number(item.now, self.scan) for item in traces or () if item.now])

    def match_nodules(self, progress: Progress = ignore_progress) -> None:
        """Propose a match for each nodule that has none."""
        records = self.state.listed_records
        if self.state.prior is None or all(record.match for record in records):
            return
        matches = match_nodules(
            self.register_prior(),
            [record.nodule for record in records],
            [record.match for record in records],
            self.models.nodule,
            self.state.prior.active_traces,
            progress,
        )
        self.set_matches([replace(record, match=match) for record, match in zip(records, matches, strict=True)])

    def set_matches(self, matched_records: Sequence[NoduleRecord]) -> None:
        """Copy each record's match to the unmatched nodule that has the same segmentation."""

        def update_state(state: SessionState) -> SessionState:
            return state.with_records(
                replace(record, match=matched.match)
                for record in state.listed_records
                for matched in matched_records
                if record.match is None and matched.match and record.has_mask_of(matched.measured)
            )

        self._apply_result(update_state)

    def confirm_match(self, target: Target) -> None:
        """Agree with the proposed match, or with the proposal that the nodule is new."""
        self._update_record(target, match=self._require_match(target).accepted())

    def mark_as_new(self, target: Target) -> None:
        self._update_record(target, match=self._require_match(target).as_new())

    def match_at(self, target: Target, prior_point_lps: ArrayLike) -> None:
        """Match the nodule with the one at this point of the prior."""
        prior = self._require_prior()[0]
        match = Match.at(prior, prior_point_lps, self.models.nodule)
        nodule = self.get_record(target).nodule
        self._update_record(target, match=match.with_comparison(self.scan, nodule, prior, self.models.nodule))

    def review_trace(self, key: str, gone: bool) -> None:
        """Decide on a nodule that only the prior shows: it has `gone`, or else it was no nodule."""
        traces = self.traces or {}
        if key not in traces:
            raise LungCADError(f"No nodule of the prior has the key {key!r}. Take it from `traces`.")
        rejected_keys = self.rejected_trace_keys - {key} if gone else self.rejected_trace_keys | {key}
        traces = {**traces, key: replace(traces[key], confirmed=gone)}
        self._set_state(self.state.with_prior(traces=traces, rejected_trace_keys=rejected_keys))

    @property
    def _needs_prior_search(self) -> bool:
        return bool(self.is_searched and self.state.prior and not self.state.prior.searched)

    def _detect_on_prior(
        self, registration: Registration, min_confidence: float | None, progress: Progress
    ) -> list[Trace] | None:
        """Each nodule of the prior, followed to this scan. None if the prior cannot be searched."""
        from lungcad_core.nodule.detection.detector import NotSearchableError, check_searchable

        def report_progress(fraction: float, message: str) -> None:
            progress(fraction, "Searching the prior")

        prior = registration.prior
        try:
            check_searchable(prior)
            anatomy = self._inspect_prior(scale_progress(report_progress, 0, 0.4)).anatomy
            nodules, _ = self._detect_findings(
                prior, anatomy, min_confidence, scale_progress(report_progress, 0.4, 0.9)
            )
        except (NotSearchableError, NoLungError):
            return None
        return [
            trace_prior_nodule(registration, add_image_number(nodule, prior), self.models.nodule) for nodule in nodules
        ]

    def _inspect_prior(self, progress: Progress) -> Inspection:
        if self._prior_inspection is None:
            self._prior_inspection = inspect_anatomy(self._require_prior()[0], self.models, progress=progress)
        return self._prior_inspection

    def _discard_registration(self) -> None:
        self.registration = None
        self.alignment = None
        self.pattern_change = None
        self._history = [replace(step, pattern_change=None) for step in self._history]

    def _require_prior(self) -> tuple[Scan, PriorState]:
        if self.prior is None or self.state.prior is None:
            raise LungCADError("There is no prior to compare with. Choose the prior CT first.")
        return self.prior, self.state.prior

    def _require_match(self, target: Target) -> Match:
        self._require_prior()
        return build_change(self.get_record(target), self.state).match
