"""The part of `ExamSession` that its stages and decisions share: state, undo history, anatomy and the `Exam`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING

from lungcad_core.anatomy.inspection import Inspection, Mask, inspect_anatomy
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.errors import LungCADError
from lungcad_core.exam.exam_builder import build_exam
from lungcad_core.exam.result import Exam
from lungcad_core.exam.session_state import NoduleRecord, SessionState
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.nodule.guidelines.guidance import find_nodule_lobe
from lungcad_core.nodule.lobe_location import add_possible_lobes
from lungcad_core.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from lungcad_core.ild.change import PatternChange
    from lungcad_core.ild.mapping import PatternMap

type Target = int | str
"""A finding's index in the current `Exam`, or its key."""

MAX_UNDO_STEPS = 100


@dataclass(frozen=True)
class UndoStep:
    state: SessionState | None
    """The state before a decision on the findings. None for a map edit, which the `MapEditor` reverts."""
    pattern_change: PatternChange | None = None
    """The comparison that a map edit invalidated."""

    @property
    def scope(self) -> str:
        return "map" if self.state is None else "findings"


class SessionBase:
    def __init__(self, scan: Scan, models: ModelSet, rank: bool, interactive: bool) -> None:
        self.scan = orient_by_anatomy(scan)
        self.models = models
        self.rank = rank
        self.interactive = interactive
        self.state = SessionState()
        self.prior: Scan | None = None
        self.inspection: Inspection | None = None
        self.patterns: PatternMap | None = None
        self.pattern_change: PatternChange | None = None
        self._masks: tuple[Mask | None, Mask | None] = (None, None)
        self._history: list[UndoStep] = []
        self._group_start: SessionState | None = None
        self._exam: Exam | None = None
        self._exam_inputs: tuple[object, ...] = ()
        self._excluded_patterns: PatternMap | None = None
        self._exclusion_inputs: tuple[object, ...] = ()

    @property
    def exam(self) -> Exam:
        """The current result. It runs no stage, and is the same object until the session changes."""
        inputs = (self.state, self.patterns, self.pattern_change, self.scan, self.prior, self.rank)
        if self._exam is None or not _are_identical(inputs, self._exam_inputs):
            exam = build_exam(self.scan, self.prior, self.state, self._exclude_lesions(), self.pattern_change)
            if exam.follow_up:  # `FollowUp.corrected` measures with it.
                exam = replace(exam, follow_up=replace(exam.follow_up, model=self.models.get_choice("nodule")))
            self._exam = exam.sort_by_priority() if self.rank else exam
            self._exam_inputs = inputs
        return self._exam

    @property
    def anatomy(self) -> Anatomy | None:
        """None before `inspect_scan`, or if the scan shows no lung."""
        return self.inspection.anatomy if self.inspection else None

    @property
    def records(self) -> Mapping[str, NoduleRecord]:
        """Every nodule by key, including the rejected."""
        return self.state.records

    def inspect_scan(self, progress: Progress = ignore_progress) -> Inspection:
        """Run the quality checks and segment the anatomy, unless that has been done."""
        inspection = self.inspection
        if inspection is None:
            inspection = self._compute_inspection(progress)
            self.set_inspection(inspection)
        return inspection

    def set_inspection(self, inspection: Inspection) -> None:
        """Use the result of `inspect_scan` from another process."""
        self.inspection = inspection
        has_pleura = inspection.anatomy is not None and inspection.anatomy.compartments is not None
        self._apply_result(lambda state: replace(state, flags=inspection.flags, pleura_assessed=has_pleura))
        self._assign_lobes()

    @contextmanager
    def group_decisions(self) -> Iterator[None]:
        """The decisions on findings inside the block are one undo step. If the block raises, they are reverted."""
        if self._group_start is not None:
            yield
            return
        self._group_start = self.state
        try:
            yield
            if self.state is not self._group_start:
                self._history.append(UndoStep(self._group_start))
                del self._history[:-MAX_UNDO_STEPS]
        except BaseException:
            self.state = self._group_start
            raise
        finally:
            self._group_start = None

    def get_record(self, target: Target) -> NoduleRecord:
        """The record with this key, or of the nodule at this index of `exam.nodules`."""
        return self.records[resolve_key(target, "nodule", self.records, lambda: self.exam.nodule_keys)]

    def _exclude_lesions(self) -> PatternMap | None:
        """The map without the listed nodules and masses. It is reused while their masks and the map are unchanged."""
        nodules = [record.measured for record in self.state.listed_records]
        if self.patterns is None or not (nodules or self.state.not_searched is None):
            return self.patterns
        from lungcad_core.ild.lesion_exclusion import exclude_lesions

        inputs = (self.patterns, *(nodule.mask for nodule in nodules))
        if not _are_identical(inputs, self._exclusion_inputs):
            lesions = [(nodule.box, nodule.mask) for nodule in nodules]
            self._excluded_patterns = exclude_lesions(self.scan, self.patterns, lesions)
            self._exclusion_inputs = inputs
        return self._excluded_patterns

    def _compute_inspection(self, progress: Progress) -> Inspection:
        return inspect_anatomy(self.scan, self.models, *self._masks, progress)

    def _set_state(self, state: SessionState) -> None:
        """Record a reader's decision."""
        with self.group_decisions():
            self.state = state

    def _update_record(self, target: Target, **changes: object) -> None:
        record = self.get_record(target)
        if any(getattr(record, name) != value for name, value in changes.items()):
            self._set_state(self.state.with_records([replace(record, **changes)]))  # type: ignore[arg-type]

    def _apply_result(self, update: Callable[[SessionState], SessionState]) -> None:
        """Apply a stage's result to the current state and to the history, so that undo never discards it."""
        previous = self.state
        self.state = update(previous)
        if self._group_start is not None:
            self._group_start = self.state if self._group_start is previous else update(self._group_start)
        self._history = [replace(step, state=step.state and update(step.state)) for step in self._history]

    def _clear_history(self, scope: str) -> None:
        self._history = [step for step in self._history if step.scope != scope]

    def _get_corrected_anatomy(self) -> Anatomy | None:
        """The map's lungs and lobes take precedence, since the reader may have corrected them."""
        if self.patterns is None:
            return self.anatomy
        return Anatomy(self.patterns.lungs, self.patterns.lobes, fissures=self.patterns.anatomy.get("fissures", {}))

    def _assign_lobe(self, record: NoduleRecord) -> NoduleRecord:
        anatomy = self._get_corrected_anatomy()
        if anatomy is None:
            return record
        nodule = record.measured
        lobe = find_nodule_lobe(self.scan, anatomy.lobes, nodule)
        located = add_possible_lobes(nodule, self.scan, anatomy)
        if (lobe, located.side, located.possible_lobes) == (record.lobe, nodule.side, nodule.possible_lobes):
            return record
        return replace(record, lobe=lobe, measured=located)

    def _assign_lobes(self) -> None:
        updated_records = ((record, self._assign_lobe(record)) for record in self.records.values())
        self.state = self.state.with_records(new for old, new in updated_records if new is not old)


def _are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def resolve_key(target: Target, noun: str, keys: Mapping[str, object], get_order: Callable[[], Sequence[str]]) -> str:
    """`target` if it is one of `keys`, or else the key at that index of the exam's order."""
    if isinstance(target, str):
        if target not in keys:
            raise LungCADError(f"No {noun} has the key {target!r}. Take it from the current exam.")
        return target
    order = get_order()
    if not (isinstance(target, Integral) and 0 <= target < len(order)):
        raise LungCADError(f"No {noun} has the index {target!r}: the exam lists {len(order)}. Count them from 0.")
    return order[target]
