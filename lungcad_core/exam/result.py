"""All that is known of one scan. Every interface renders this, and computes nothing of its own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lungcad_core.errors import LungCADError
from lungcad_core.exam.conclusion import (
    Category,
    determine_exam_category,
    propose_patient_fields,
    rank_by_priority,
    with_proposals,
)
from lungcad_core.exam.decisions import Decision, pack_decisions
from lungcad_core.exam.opacity import Opacity
from lungcad_core.exam.report_text import NOT_SEARCHED, format_impression, format_report_text
from lungcad_core.imaging.description import Flag, describe_scan
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.guidelines import Guidance, Patient, advise
from lungcad_core.nodule.result import SUSPICION_MEANING, Nodule
from lungcad_core.version import __version__

if TYPE_CHECKING:
    from lungcad_core.ild.change import PatternChange
    from lungcad_core.ild.mapping import PatternMap
    from lungcad_core.nodule.follow_up.change import Change, FollowUp

RESULT_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Exam:
    """A session's result. `nodule_lobes`, `guidance` and `follow_up.changes` are in the order of `nodules`."""

    scan: Scan = field(repr=False)
    nodules: tuple[Nodule, ...] = ()
    refused: tuple[dict[str, Any], ...] = ()
    """The `name`, `point_lps` and `message` of each point that holds no nodule."""
    patterns: PatternMap | None = None
    guidance: tuple[Guidance | None, ...] = ()
    follow_up: FollowUp | None = field(default=None, repr=False)
    change: PatternChange | None = None
    quality: tuple[Flag, ...] = ()
    nodule_lobes: tuple[str | None, ...] = ()
    nodules_assessed: bool = True
    """If not, an empty `nodules` says nothing of the scan."""
    not_searched: str | None = NOT_SEARCHED
    """Why the scan was not searched for nodules. None if it was."""
    patient: Patient | None = None
    """As the user gave it. Each `Guidance` holds it with what was proposed."""
    opacities: tuple[Opacity, ...] = ()
    """The findings other than nodules and masses."""
    nodule_keys: tuple[str, ...] = ()
    opacity_keys: tuple[str, ...] = ()
    """The session's keys of `nodules` and of `opacities`."""
    decisions: tuple[Decision, ...] = ()
    """The reader's decisions that the findings themselves do not show, such as rejections."""
    pleura_assessed: bool = False
    """If not, `opacities` says nothing of effusion and pneumothorax."""

    @property
    def dominant(self) -> int | None:
        """The index of the nodule with the highest priority."""
        return next(iter(self._rank_nodules()), None)

    @property
    def category(self) -> Category | None:
        """The category or advice that covers all findings. None while it is not known."""
        return determine_exam_category(self)

    @property
    def findings(self) -> str:
        return self.to_dict()["findings"]

    @property
    def impression(self) -> str:
        return format_impression(self.sort_by_priority()._build_content())

    @property
    def text(self) -> str:
        """Findings and impression, to paste into a report."""
        return self.to_dict()["text"]

    def propose_patient(self) -> Patient:
        """`patient`, completed with age and sex from DICOM and, after a search, with the nodule count."""
        return with_proposals(self.scan, self.patient or Patient(), self._nodule_count)

    def sort_by_priority(self) -> Exam:
        """A copy with the nodules in order of decreasing priority."""
        return self._select_nodules(self._rank_nodules())

    def reviewed(self, accept: Collection[int] = (), reject: Collection[int] = ()) -> Exam:
        """A copy in which the nodules at these indices are accepted or rejected, with the guidelines applied again.

        Accepting a nodule also confirms its match on the prior.
        """
        if invalid_indices := {*accept, *reject} - set(range(len(self.nodules))):
            raise LungCADError(f"No nodule has the index {invalid_indices.pop()!r}. Count them from 0.")
        nodules = list(self.nodules)
        changes = list(self._changes)
        for index in accept:
            nodules[index] = replace(nodules[index], accepted=True)
            if changes:
                changes[index] = replace(changes[index], match=changes[index].match.accepted())
        rejections = (Decision.for_finding("rejected", vars(self.nodules[index])) for index in sorted(reject))
        exam = replace(
            self,
            nodules=tuple(nodules),
            follow_up=self.follow_up and replace(self.follow_up, changes=tuple(changes)),
            decisions=(*self.decisions, *rejections),
        )
        exam = exam._select_nodules([index for index in range(len(nodules)) if index not in reject])
        return replace(exam, guidance=tuple(map(exam._update_guidance, exam.guidance, exam.nodules)))

    def to_dict(self) -> dict[str, Any]:
        """All but the arrays, as JSON values: the content of result.json."""
        result: dict[str, Any] = {"format": RESULT_FORMAT, "lungcad": __version__, "scan": describe_scan(self.scan)}
        result |= self._build_content()
        if self.follow_up:
            result["prior"] = {"scan": describe_scan(self.follow_up.prior)} | result["prior"]
        return result | format_ranked_text(result)

    def _build_content(self) -> dict[str, Any]:
        """Without the scans' descriptions, which can take a pass over all their voxels."""
        result: dict[str, Any] = {"quality": [{"code": flag.code, "message": flag.message} for flag in self.quality]}
        if self.nodules_assessed:
            proposed = list(propose_patient_fields(self.scan, self.patient, self._nodule_count)) if self.patient else []
            result["suspicion_meaning"] = SUSPICION_MEANING
            result["nodules"] = [self._describe_nodule(index, proposed) for index in range(len(self.nodules))]
            result["refused"] = list(self.refused)
            result["not_searched"] = self.not_searched
            result["ranking"] = self._rank_nodules()
        if self.follow_up:
            result["prior"] = self.follow_up.to_dict()
        if self.opacities or self.pleura_assessed:
            result["opacities"] = [opacity.to_dict() for opacity in self.opacities]
            result["pleura_assessed"] = self.pleura_assessed
        if self.nodules_assessed or self.decisions:
            result["decisions"] = pack_decisions(result | {"decisions": map(asdict, self.decisions)})
        if self.patterns:
            result["patterns"] = self.patterns.to_dict() | ({"change": self.change.to_dict()} if self.change else {})
        category = self.category
        return result | {"dominant": self.dominant, "category": asdict(category) if category else None}

    def _update_guidance(self, guidance: Guidance | None, nodule: Nodule) -> Guidance | None:
        if guidance is None:
            return None
        patient = self.propose_patient() if self.patient else guidance.patient
        is_confirmed = guidance.confirmed and not nodule.accepted
        return advise(guidance.facts, patient, is_confirmed, self.scan, nodule, len(self.nodules))

    @property
    def _changes(self) -> tuple[Change, ...]:
        return self.follow_up.changes if self.follow_up else ()

    @property
    def _nodule_count(self) -> int | None:
        """None without a search, since points alone are no count of the scan's nodules."""
        return None if self.not_searched else len(self.nodules)

    def _rank_nodules(self) -> list[int]:
        return rank_by_priority(self.nodules, self.guidance, self._changes)

    def _select_nodules(self, indices: Sequence[int]) -> Exam:
        def select_entries[Entry](entries: Sequence[Entry]) -> tuple[Entry, ...]:
            return tuple(entries[index] for index in indices) if entries else ()

        return replace(
            self,
            nodules=select_entries(self.nodules),
            nodule_lobes=select_entries(self.nodule_lobes),
            nodule_keys=select_entries(self.nodule_keys),
            guidance=select_entries(self.guidance),
            follow_up=self.follow_up and replace(self.follow_up, changes=select_entries(self.follow_up.changes)),
        )

    def _describe_nodule(self, index: int, proposed_fields: list[str]) -> dict[str, Any]:
        nodule = self.nodules[index]
        entry = nodule.to_dict()
        entry["name"] = nodule.name or f"Nodule {index + 1}"
        entry["lobe"] = self.nodule_lobes[index] if self.nodule_lobes else None
        if self.guidance and (guidance := self.guidance[index]):
            entry["lobe"] = guidance.facts.lobe
            entry["guidelines"] = guidance.to_dict() | {"proposed": proposed_fields}
        if self.follow_up:
            entry["follow_up"] = self.follow_up.changes[index].to_dict()
        return entry


def format_ranked_text(result: dict[str, Any]) -> dict[str, str]:
    """The `findings`, `impression` and `text` of result.json. They do not depend on the order of its `nodules`."""
    if result.get("ranking"):
        result = result | {"nodules": [result["nodules"][index] for index in result["ranking"]], "dominant": 0}
    return format_report_text(result)
