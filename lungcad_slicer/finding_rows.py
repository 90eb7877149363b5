"""A session's findings as the rows that a reader reviews."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.exam.opacity import Opacity
from lungcad_core.exam.session import ExamSession
from lungcad_core.exam.session_state import NoduleRecord
from lungcad_core.nodule.follow_up.change import Change
from lungcad_core.nodule.follow_up.pairing import Trace, select_unmatched_traces
from lungcad_core.nodule.guidelines import Advice


@dataclass(frozen=True)
class FindingRow:
    """Has exactly one of `record` (a nodule), `opacity`, and `trace` (a nodule that only the prior shows)."""

    key: str
    record: NoduleRecord | None = None
    opacity: Opacity | None = None
    trace: Trace | None = None
    accepted: bool = False
    rejected: bool = False
    lobe: str | None = None
    change: Change | None = None
    advice: Advice | None = None
    error: str = ""
    """Why the nodule's segment cannot be measured. Its measurements are then out of date, and are not shown."""

    @property
    def positionLps(self) -> ArrayLike | None:
        """On the current CT. None for a trace that could not be located."""
        if self.record:
            return getMarkerLps(self.record)
        if self.opacity:
            return self.opacity.centre_lps
        return self.trace.point_lps if self.trace else None

    @property
    def isMeasuredNodule(self) -> bool:
        return bool(self.record and not self.rejected and not self.error)

    @property
    def hasUnconfirmedMatch(self) -> bool:
        """Whether a match, or the status "new", is proposed but not confirmed."""
        return bool(self.change and self.change.growth and not self.change.match.confirmed)

    @property
    def needsReview(self) -> bool:
        return not self.rejected and (not self.accepted or self.hasUnconfirmedMatch)


def getMarkerLps(record: NoduleRecord) -> np.ndarray:
    """The midpoint of the nodule's long axis."""
    return np.mean(record.measured.long_axis_lps, axis=0)


def buildRows(session: ExamSession, segmentErrors: Mapping[str, str]) -> dict[str, FindingRow]:
    """Rows by key: the exam's nodules in their order, its opacities, the prior's unmatched nodules, the rejected."""
    exam = session.exam
    rows = []
    for index, key in enumerate(exam.nodule_keys):
        record = session.records[key]
        guidance = exam.guidance[index] if exam.guidance else None
        row = FindingRow(
            key,
            record=record,
            accepted=guidance.confirmed if guidance else record.accepted,
            lobe=session.get_lobe(key),
            change=session.get_change(key),
            advice=guidance.advice[0] if guidance else None,
            error=segmentErrors.get(key, ""),
        )
        rows.append(row)
    matchedPriorNodules = [row.change.match.prior for row in rows if row.change and row.change.match.prior]
    for key, opacityRecord in session.opacity_records.items():
        if opacityRecord.rejected and opacityRecord.moved:  # Its nodules have replaced it.
            continue
        rows.append(
            FindingRow(
                key, opacity=opacityRecord.opacity, accepted=opacityRecord.accepted, rejected=opacityRecord.rejected
            )
        )
    for key, trace in (session.traces or {}).items():
        if select_unmatched_traces([trace], matchedPriorNodules):
            isRejected = key in session.rejected_trace_keys
            rows.append(FindingRow(key, trace=trace, accepted=trace.confirmed, rejected=isRejected))
    rows += [
        FindingRow(key, record=record, rejected=True) for key, record in session.records.items() if record.rejected
    ]
    return {row.key: row for row in sorted(rows, key=lambda row: row.rejected)}
