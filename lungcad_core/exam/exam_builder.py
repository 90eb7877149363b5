"""Derives the `Exam` from a session's state. Runs no stage and no network."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lungcad_core.exam.decisions import Decision
from lungcad_core.exam.report_text import NOT_SEARCHED
from lungcad_core.exam.result import Exam
from lungcad_core.exam.session_state import NoduleRecord, SessionState
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.follow_up.change import Change, FollowUp
from lungcad_core.nodule.follow_up.pairing import Match
from lungcad_core.nodule.guidelines import Facts, Guidance, Patient, advise, propose
from lungcad_core.nodule.guidelines.guidance import mark_prior_dominant

if TYPE_CHECKING:
    from lungcad_core.ild.change import PatternChange
    from lungcad_core.ild.mapping import PatternMap


def build_exam(
    scan: Scan, prior: Scan | None, state: SessionState, patterns: PatternMap | None, change: PatternChange | None
) -> Exam:
    """The exam, with its nodules in order of creation."""
    records = state.listed_records
    patient = state.patient
    if patient is None and any(record.corrections or record.confirmed_facts for record in records):
        patient = Patient()
    follow_up = None
    if prior and state.prior and (records or state.not_searched is None):
        changes = tuple(build_change(record, state) for record in records)
        follow_up = FollowUp(prior, state.prior.interval, changes, scan, traces=state.prior.active_traces)
    has_moved_nodule = any(record.members for record in state.opacity_records.values())
    flags: Iterable[Flag] = (*state.flags, *(patterns.quality if patterns else ()))
    exam = Exam(
        scan,
        nodules=tuple(record.nodule for record in records),
        refused=state.refused,
        patterns=patterns,
        follow_up=follow_up,
        change=change,
        quality=tuple(dict.fromkeys([*flags, *(state.prior.flags if state.prior else ())])),
        nodule_lobes=tuple(record.lobe for record in records),
        nodules_assessed=bool(state.records or state.refused or has_moved_nodule) or state.not_searched != NOT_SEARCHED,
        not_searched=state.not_searched,
        patient=patient,
        opacities=tuple(record.opacity for record in state.listed_opacity_records),
        opacity_keys=tuple(record.key for record in state.listed_opacity_records),
        nodule_keys=tuple(record.key for record in records),
        pleura_assessed=state.pleura_assessed,
        decisions=tuple(_collect_decisions(state)),
    )
    if patient is None:
        return exam
    return replace(exam, guidance=compute_guidance(exam, state))


def compute_guidance(exam: Exam, state: SessionState) -> tuple[Guidance, ...]:
    """The guidelines' results for `state.listed_records`, in their order."""
    records = state.listed_records
    patient = exam.propose_patient()
    guidance = []
    all_facts = mark_prior_dominant([build_facts(record, state) for record in records])
    for record, facts in zip(records, all_facts, strict=True):
        is_confirmed = record.confirmed_facts == list_confirmable_facts(facts)
        guidance.append(advise(facts, patient, is_confirmed, exam.scan, record.nodule, len(records)))
    return tuple(guidance)


def build_change(record: NoduleRecord, state: SessionState) -> Change:
    """Until a match is proposed, the nodule counts as not located on the prior."""
    return Change(record.nodule, record.match or Match("not located"), state.prior.days if state.prior else None)


def build_facts(record: NoduleRecord, state: SessionState) -> Facts:
    """The guidelines' inputs: the measurements, overridden by the reader's corrections."""
    earlier = build_change(record, state).earlier
    return propose(record.nodule, earlier=earlier, **{"lobe": record.lobe} | record.corrections)


def list_confirmable_facts(facts: Facts) -> list[Any]:
    """A reader's confirmation lapses when one of these values changes."""
    return [facts.long_axis_mm, facts.short_axis_mm, facts.solid_mm, facts.type, facts.spiculated, facts.lobe]


def _collect_decisions(state: SessionState) -> Iterator[Decision]:
    for record in state.records.values():
        evidence = {
            "added": record.added,
            "renamed": record.renamed,
            "segmented": record.edited,
            "corrected": bool(record.corrections),
        }
        kinds = ["rejected"] if record.rejected else [kind for kind, is_present in evidence.items() if is_present]
        yield from (Decision.for_finding(kind, vars(record.nodule)) for kind in kinds)
    for opacity_record in state.opacity_records.values():
        if opacity_record.moved or opacity_record.rejected:
            yield Decision.for_finding("moved" if opacity_record.moved else "rejected", vars(opacity_record.opacity))
    if state.prior and state.prior.traces:
        for key, trace in state.prior.traces.items():
            if trace.confirmed or key in state.prior.rejected_trace_keys:
                yield Decision.for_finding("matched", vars(trace.prior))
