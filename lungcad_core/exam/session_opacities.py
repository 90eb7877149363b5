"""The part of `ExamSession` that holds the findings other than nodules, and moves findings between the two lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lungcad_core.anatomy.inspection import Inspection
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.errors import LungCADError
from lungcad_core.exam.headers import add_image_number
from lungcad_core.exam.opacity import PLEURAL_KINDS, Opacity, measure_opacity
from lungcad_core.exam.pleural_findings import find_pleural_opacities
from lungcad_core.exam.session_base import Target, resolve_key
from lungcad_core.exam.session_nodules import NoduleSession
from lungcad_core.exam.session_state import NoduleRecord, OpacityRecord, SessionState, create_key
from lungcad_core.imaging.morphology import keep_largest_component
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.detection import search
from lungcad_core.nodule.result import Nodule
from lungcad_core.progress import Progress, ignore_progress, scale_progress


class OpacitySession(NoduleSession):
    @property
    def opacity_records(self) -> Mapping[str, OpacityRecord]:
        """Every opacity by key, including the rejected."""
        return self.state.opacity_records

    def get_opacity_record(self, target: Target) -> OpacityRecord:
        """The record with this key, or of the opacity at this index of `exam.opacities`."""
        key = resolve_key(target, "opacity", self.opacity_records, lambda: self.exam.opacity_keys)
        return self.opacity_records[key]

    def inspect_scan(self, progress: Progress = ignore_progress) -> Inspection:
        """Run the quality checks, segment the anatomy and list the pleural findings, unless that has been done."""
        if self.inspection:
            return self.inspection
        inspection = super().inspect_scan(progress)
        opacities = find_pleural_opacities(inspection, self.models.lungs.card.create_stamp())
        self.add_opacities([OpacityRecord(create_key("Opacity"), opacity) for opacity in opacities])
        return inspection

    def add_opacities(self, records: Sequence[OpacityRecord]) -> None:
        """List a stage's opacities, except those that are listed or rejected already."""

        def update_state(state: SessionState) -> SessionState:
            known = [
                record.measured for record in state.opacity_records.values() if record.rejected or not record.moved
            ]
            new_records = [item for item in records if not any(_is_same_finding(item.measured, old) for old in known)]
            if not new_records:
                return state
            state = state.with_opacity_records(new_records)
            for record in state.listed_records:
                state = self._subtract_nodule(state, record.measured)
            return state

        if records:
            self._apply_result(update_state)

    def accept_opacity(self, target: Target, accepted: bool = True) -> None:
        """Agree with an opacity. A rejected one returns."""
        record = self.get_opacity_record(target)
        if record.rejected or record.accepted != accepted:
            updated = replace(record, accepted=accepted, rejected=False, moved=record.moved and not record.rejected)
            self._set_state(self.state.with_opacity_records([updated]))

    def reject_opacity(self, target: Target) -> None:
        """Record that it is no such finding. The detections that were grouped into it join the nodule list."""
        record = self.get_opacity_record(target)
        if not record.rejected:
            self._dissolve_opacity(record, record.members, moved=False)

    def move_to_nodules(self, target: Target) -> list[str]:
        """List an opacity's detections or, if it has none, its largest region, as nodules. Returns their keys.

        To list one lesion and keep the rest of the opacity, use `add_nodule`.
        """
        record = self.get_opacity_record(target)
        if record.measured.kind in PLEURAL_KINDS:
            raise LungCADError(
                f"{record.measured.name} is outside the lung. Reject it, and add the lesion as a nodule."
            )
        return self._dissolve_opacity(record, record.members or [self._segment_largest_region(record)], moved=True)

    def move_to_opacities(self, target: Target) -> str:
        """Record that a nodule is a patch of infection or inflammation, and return the new opacity's key."""
        record = self.get_record(target)
        nodule = record.measured
        is_multifocal = any(item.measured.kind == "multifocal" for item in self.state.listed_opacity_records)
        anatomy = self._get_corrected_anatomy()
        opacity = measure_opacity(
            self.scan,
            "multifocal" if is_multifocal else "consolidation",
            nodule.model,
            nodule.box,
            nodule.mask,
            anatomy.lungs[nodule.box] if anatomy else None,
            anatomy.lobes[nodule.box] if anatomy and anatomy.lobes is not None else None,
        )
        opacity = replace(opacity, name=f"Opacity (was {record.name})", suggests_infection=True)
        opacity_record = OpacityRecord(create_key("Opacity"), opacity, (nodule,), accepted=True, moved=True)
        self._set_state(self.state.without_records([record.key]).with_opacity_records([opacity_record]))
        return opacity_record.key

    def _dissolve_opacity(self, record: OpacityRecord, nodules: Sequence[Nodule], moved: bool) -> list[str]:
        keys = []
        with self.group_decisions():
            self.state = self.state.with_opacity_records([replace(record, rejected=True, accepted=False, moved=moved)])
            for nodule in search.select_unlisted(nodules, [item.measured for item in self.records.values()]):
                nodule = add_image_number(nodule, self.scan)
                keys.append(self._put_record(NoduleRecord(create_key(), nodule, self.state.create_name())))
        return keys

    def _segment_largest_region(self, record: OpacityRecord) -> Nodule:
        mask = np.zeros(self.scan.hu.shape, bool)
        mask[record.measured.box] = keep_largest_component(record.measured.mask)
        return self._assess_mask(mask)

    def _detect_findings(
        self, scan: Scan, anatomy: Anatomy | None, min_confidence: float | None, progress: Progress
    ) -> tuple[list[Nodule], list[OpacityRecord]]:
        """Detection and reconciliation, for the session's scan or its prior."""
        from lungcad_core.exam.reconciliation import reconcile_findings

        detections = self._compute_detections(scan, anatomy, min_confidence, scale_progress(progress, 0, 0.9))
        assert anatomy  # Detection raises NoLungError without it.
        progress(0.9, "Looking for masses and other opacities")
        return reconcile_findings(scan, anatomy, detections, self.models)

    def _compute_detections(
        self, scan: Scan, anatomy: Anatomy | None, min_confidence: float | None, progress: Progress
    ) -> list[Nodule]:
        return search.find_nodules(scan, anatomy, self.models, min_confidence, progress)


def _is_same_finding(first: Opacity, second: Opacity) -> bool:
    """A stage gives at most one opacity of each kind on each side."""
    return (first.kind, first.side) == (second.kind, second.side)
