"""The part of `ExamSession` that holds the nodule list and the reader's decisions on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.errors import LungCADError
from lungcad_core.exam.conclusion import propose_patient_fields
from lungcad_core.exam.exam_builder import build_facts, compute_guidance, list_confirmable_facts
from lungcad_core.exam.headers import add_image_number
from lungcad_core.exam.opacity import subtract_nodule
from lungcad_core.exam.report_text import NOT_SEARCHED
from lungcad_core.exam.session_base import SessionBase, Target
from lungcad_core.exam.session_state import NoduleRecord, SessionState, create_key
from lungcad_core.imaging.scan import Point
from lungcad_core.nodule.assessment import assess_nodule, assess_outline, assess_points
from lungcad_core.nodule.detection.search import select_unlisted
from lungcad_core.nodule.guidelines import Facts, Guidance, Patient
from lungcad_core.nodule.measurement.location import add_distances
from lungcad_core.nodule.result import Nodule

SAME_NODULE_OVERLAP = 0.5
"""Two segmentations that share more than this fraction of the smaller are the same nodule."""
REVIEW_FIELDS = ("type", "spiculated")
"""The facts that are also attributes of the `Nodule`."""
UNCONFIRMED_MATCH_NOTE = "This rests on a match on the prior that you have not confirmed."


class NoduleSession(SessionBase):
    @property
    def is_searched(self) -> bool:
        return self.state.not_searched is None

    @property
    def patient(self) -> Patient | None:
        """As the user gave it."""
        return self.state.patient

    @property
    def proposed_patient_fields(self) -> dict[str, Any]:
        """The fields that `patient` lacks, and that the DICOM header or the nodule list supplies."""
        nodule_count = len(self.state.listed_records) if self.is_searched else None
        return propose_patient_fields(self.scan, self.patient or Patient(), nodule_count)

    def get_facts(self, target: Target) -> Facts:
        return build_facts(self.get_record(target), self.state)

    def get_lobe(self, target: Target) -> str | None:
        """The reader's lobe, or else the anatomy's."""
        record = self.get_record(target)
        return record.corrections.get("lobe", record.lobe)

    def get_guidance(self, target: Target) -> Guidance:
        """The guidelines' results for a listed nodule, even if no patient has been given."""
        record = self.get_record(target)
        if record.rejected:
            raise LungCADError(f"{record.name} was rejected, so no guideline applies. Accept it to list it again.")
        guidance = compute_guidance(self.exam, self.state)[self.state.listed_records.index(record)]
        if guidance.facts.earlier and not record.has_confirmed_match:
            return replace(guidance, notes=(UNCONFIRMED_MATCH_NOTE, *guidance.notes))
        return guidance

    def is_confirmed(self, target: Target) -> bool:
        """Whether `confirm_facts` was called, and no fact has changed since."""
        return self.get_record(target).confirmed_facts == list_confirmable_facts(self.get_facts(target))

    def assess_point(self, point_lps: ArrayLike) -> Nodule:
        """The nodule at a point, without listing it. Raises NoNoduleError if there is none."""
        return add_image_number(assess_nodule(self.scan, point_lps, self.models.nodule), self.scan)

    def find_record(self, nodule: Nodule, exclude: str | None = None) -> str | None:
        """The key of the record, other than `exclude`, that is the same nodule. Listed records take precedence."""
        for record in sorted(self.records.values(), key=lambda record: record.rejected):
            if record.key != exclude and record.compute_overlap(nodule) > SAME_NODULE_OVERLAP:
                return record.key
        return None

    def add_nodule(self, point_lps: ArrayLike, name: str = "") -> str:
        """List the nodule at a point, and return its key. A listed one is not added again; a rejected one returns."""
        voxel = self.scan.voxel_at(point_lps)
        for record in self.state.listed_records:
            if record.contains_voxels(voxel).any():
                return record.key
        nodule = self.assess_point(point_lps)
        key = self.find_record(nodule)
        if key is None:
            return self._put_record(NoduleRecord(create_key(), nodule, name or self.state.create_name(), added=True))
        if self.records[key].rejected:
            self._put_record(replace(self.records[key], measured=nodule, rejected=False))
        return key

    def add_points(self, named_points: Sequence[tuple[str, Point]]) -> dict[int, str]:
        """List a nodule for each (name, point), and return its key by the point's index.

        A point that holds none goes into `exam.refused`. Unnamed points are numbered from 1.
        """
        nodules, refused = assess_points(self.scan, named_points, self.models.nodule)
        refused_points = [entry["point_lps"] for entry in refused]
        indices = [index for index, (_, point) in enumerate(named_points) if point not in refused_points]
        records = [NoduleRecord(create_key(), add_image_number(nodule, self.scan), nodule.name) for nodule in nodules]
        state = self.state.with_records(map(self._assign_lobe, records))
        self._set_state(replace(state, refused=(*state.refused, *refused)))
        return {index: record.key for index, record in zip(indices, records, strict=True)}

    def add_outline(self, mask: np.ndarray, name: str = "", key: str | None = None) -> str:
        """List the reader's own segmentation, an array like `scan.hu`, and return its key."""
        nodule = self._assess_mask(mask)
        return self._put_record(
            NoduleRecord(key or create_key(), nodule, name or self.state.create_name(), edited=True)
        )

    def add_detections(self, nodules: Sequence[Nodule]) -> None:
        """List a stage's nodules, except those that are listed or rejected already."""
        records = {nodule: self._assign_lobe(NoduleRecord(create_key(), nodule, "")) for nodule in nodules}

        def update_state(state: SessionState) -> SessionState:
            known = [record.measured for record in state.records.values()]
            known += [member for record in state.listed_opacity_records for member in record.members]
            for nodule in select_unlisted(nodules, known):
                state = state.with_records([replace(records[nodule], name=state.create_name())])
            return state

        self._apply_result(update_state)

    def set_outline(self, target: Target, mask: np.ndarray) -> None:
        """Measure and rate a nodule from an edited segmentation, an array like `scan.hu`."""
        self._put_record(self._resegment(self.get_record(target), self._assess_mask(mask), edited=True))

    def correct_outline(self, target: Target, correction: str) -> list[str]:
        """Apply "grow", "shrink", "cut-vessel" or "split". Returns the nodule's key and, after a split, the new one."""
        from lungcad_core.nodule.corrections import correct_outline

        record = self.get_record(target)
        results = correct_outline(self.scan, record.measured, correction, self.models.nodule)
        corrected, *split_parts = (add_image_number(nodule, self.scan) for nodule in results)
        with self.group_decisions():
            keys = [self._put_record(self._resegment(record, corrected, edited=True))]
            for nodule in split_parts:
                keys.append(self._put_record(NoduleRecord(create_key(), nodule, self.state.create_name(), edited=True)))
        return keys

    def replace_nodule(self, target: Target, nodule: Nodule) -> None:
        """Use a result of `assess_point`. The reader's input stays only if it is the same nodule."""
        record = self.get_record(target)
        if record.compute_overlap(nodule) > SAME_NODULE_OVERLAP:
            self._put_record(self._resegment(record, nodule, edited=False))
        else:
            self._put_record(NoduleRecord(record.key, nodule, record.name, added=True))

    def accept_nodule(self, target: Target, accepted: bool = True, confirm_match: bool = True) -> None:
        """Agree with a nodule's size, type and lobe, and with its match on the prior. A rejected one returns."""
        record = self.get_record(target)
        match = record.match.accepted() if record.match and accepted and confirm_match else record.match
        with self.group_decisions():
            self._update_record(record.key, accepted=accepted, rejected=False, match=match)
            if record.rejected:
                self._complete_decision()

    def reject_nodule(self, target: Target) -> None:
        """Record that it is no nodule. It stays out of the exam, whatever another search finds."""
        self._update_record(target, rejected=True, accepted=False, confirmed_facts=None, match=None)

    def remove_nodule(self, target: Target) -> None:
        """Delete a nodule that the reader added. A detected one is rejected, as another search would restore it."""
        record = self.get_record(target)
        if record.measured.detected:
            self.reject_nodule(record.key)
        else:
            self._set_state(self.state.without_records([record.key]))

    def clear_nodules(self) -> None:
        """Delete the listed nodules without rejecting them. The scan then counts as not searched."""
        state = self.state.without_records(record.key for record in self.state.listed_records)
        self._set_state(replace(state, not_searched=NOT_SEARCHED))

    def rename_nodule(self, target: Target, name: str) -> None:
        if name != self.get_record(target).name:
            self._update_record(target, name=name, renamed=True)

    def review_nodule(self, target: Target, **changes: Any) -> None:
        """Record the reader's `type`, `spiculated` or `reader_rating`. None withdraws one."""
        record = self.get_record(target)
        review = {name: value for name, value in (record.review | changes).items() if value is not None}
        record.measured.reviewed(**review)  # Validates the values.
        self._update_record(record.key, review=review)

    def correct_facts(self, target: Target, **corrections: Any) -> None:
        """Override fields of the guidelines' `Facts`."""
        key = self.get_record(target).key
        review = {name: corrections.pop(name) for name in REVIEW_FIELDS if name in corrections}
        with self.group_decisions():
            self.review_nodule(key, **review)
            self._update_record(key, corrections=self.records[key].corrections | corrections)
            self.get_facts(key)  # Validates the values.

    def confirm_facts(self, target: Target, confirmed: bool = True) -> None:
        """Accept a nodule together with its spiculation. That part lapses when one of its facts changes."""
        record = self.get_record(target)
        if not confirmed:
            self._update_record(record.key, confirmed_facts=None, accepted=False)
            return
        facts = self.get_facts(record.key)
        corrections = record.corrections | {"lobe": facts.lobe}
        confirmed_facts = list_confirmable_facts(facts)
        self._update_record(record.key, corrections=corrections, confirmed_facts=confirmed_facts, accepted=True)

    def set_patient(self, patient: Patient | None) -> None:
        if patient != self.patient:
            self._set_state(replace(self.state, patient=patient))

    def remeasure_nodules(self) -> None:
        """Measure and rate every segmentation again, as after a change of model. This clears their undo history.

        A nodule whose type or size changes is no longer accepted.
        """
        records = []
        for record in self.records.values():
            measured = record.measured.with_outline(self._assess_mask(record.measured.mask_on(self.scan)))
            updated = replace(record, measured=measured)
            is_unchanged = updated.nodule.type == record.nodule.type
            is_unchanged &= updated.nodule.long_axis_mm == record.nodule.long_axis_mm
            records.append(replace(updated, accepted=record.accepted and is_unchanged))
        self.state = self.state.with_records(records)
        self._clear_history("findings")
        self._complete_decision()

    def _assess_mask(self, mask: np.ndarray) -> Nodule:
        return add_image_number(assess_outline(self.scan, mask, self.models.nodule), self.scan)

    def _resegment(self, record: NoduleRecord, nodule: Nodule, edited: bool) -> NoduleRecord:
        """A new segmentation of the same nodule. It replaces typed sizes, and a match that is only proposed."""
        measured = record.measured.with_outline(nodule)
        corrections = {name: value for name, value in record.corrections.items() if not name.endswith("_mm")}
        match = None
        if self.prior and record.match and record.match.confirmed:
            match = record.match.with_comparison(self.scan, measured, self.prior, self.models.nodule)
        return replace(record, measured=measured, edited=edited, corrections=corrections, match=match)

    def _put_record(self, record: NoduleRecord) -> str:
        with self.group_decisions():
            self.state = self._subtract_nodule(self.state.with_records([self._assign_lobe(record)]), record.measured)
            self._complete_decision()
        return record.key

    def _subtract_nodule(self, state: SessionState, nodule: Nodule) -> SessionState:
        """Take a listed nodule out of the lung opacities that it overlaps, so that no region is in two findings."""
        updated_records = []
        for record in state.listed_opacity_records:
            remainder = subtract_nodule(self.scan, record.measured, nodule)
            if remainder is None:
                updated_records.append(replace(record, rejected=True, accepted=False, moved=True))
            elif remainder is not record.measured:
                members = tuple(member for member in record.members if not member.is_same_lesion(nodule))
                updated_records.append(replace(record, measured=remainder, members=members))
        return state.with_opacity_records(updated_records)

    def _complete_decision(self) -> None:
        if not self.interactive:
            self._complete_nodules()

    def _complete_nodules(self) -> None:
        """Run the stages that the listed nodules still lack."""
        raise NotImplementedError

    def _locate_nodules(self) -> None:
        """Measure the distances to the pleura and a fissure, where they are missing and the anatomy is known."""
        anatomy = self.anatomy
        if anatomy is None:
            return
        located_nodules = {
            record.measured: add_distances(record.measured, self.scan, anatomy)
            for record in self.state.listed_records
            if record.measured.volume_mm3 and record.measured.pleura_mm is None
        }

        def update_state(state: SessionState) -> SessionState:
            records = (record for record in state.records.values() if record.measured in located_nodules)
            return state.with_records(replace(record, measured=located_nodules[record.measured]) for record in records)

        self._apply_result(update_state)
        self._assign_lobes()
