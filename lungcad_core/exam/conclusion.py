"""The patient-level conclusion: the dominant nodule, and the category that covers all findings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from lungcad_core.exam.headers import read_age_and_sex
from lungcad_core.exam.opacity import PARENCHYMAL_KINDS, PLEURAL_KINDS, Opacity
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.guidelines import Advice, Guidance, Patient, screening, usual_practice
from lungcad_core.nodule.guidelines.advice import MAX_URGENCY
from lungcad_core.nodule.guidelines.guidance import advise_without_nodules, choose_guideline
from lungcad_core.nodule.result import Nodule

if TYPE_CHECKING:
    from lungcad_core.nodule.follow_up.change import Change, FollowUp

READINGS = ("low", "intermediate", "high")
GROWTH_VALUES = ("growing", "slowly growing", "larger", "denser")
"""The values of `Change.growth` for an existing nodule that has progressed."""
INCOMPLETE_COVERAGE_CODES = frozenset(
    ("partial_lungs", "partial_field", "single_slice", "missing_slices", "blank_slice", "mask_partial", "no_lung")
)
"""The quality flags which mean that part of the lungs was not assessed."""
MAX_NEW_NODULE_COUNT = 6
"""Lung-RADS reads more new nodules than this as possible infection."""
PNEUMOTHORAX_ACTION = "immediate clinical review of the pneumothorax"
INFECTION_ACTION = "CT in 1 to 3 months, after any treatment, to confirm that the opacities resolve"
NEW_NODULES_ACTION = "CT in 1 to 3 months, since so many new nodules may be infectious or inflammatory"
EFFUSION_ACTION = "clinical assessment of the cause of the effusion"
FOCAL_OPACITY_ACTION = "review of the focal opacity on the images"
COVERAGE_ACTION = "additional CT of the part of the lungs that was not assessed"


@dataclass(frozen=True)
class Category:
    """The recommendation for the patient under one guideline."""

    guideline: str
    label: str
    """A Lung-RADS category, or the next step in a few words."""
    advice: str
    confirmed: bool = False
    """Whether a reader has confirmed every finding that it rests on, and each match on the prior."""
    modifier: str = ""
    """Lung-RADS's "S", for a significant finding other than lung cancer."""
    reason: str = ""
    """Why the Lung-RADS category is 0, or why usual practice replaces a guideline."""

    @property
    def code(self) -> str:
        """The label with its modifier, such as "4BS"."""
        return self.label + self.modifier


def propose_patient_fields(scan: Scan, patient: Patient, nodule_count: int | None) -> dict[str, Any]:
    """The fields that `patient` lacks and that the scan's DICOM header or `nodule_count` supplies."""
    proposals = read_age_and_sex(scan.details) | ({"nodule_count": nodule_count} if nodule_count else {})
    return {name: value for name, value in proposals.items() if getattr(patient, name) is None}


def with_proposals(scan: Scan, patient: Patient, nodule_count: int | None) -> Patient:
    return replace(patient, **propose_patient_fields(scan, patient, nodule_count))


def rank_by_priority(
    nodules: Sequence[Nodule], guidance: Sequence[Guidance | None] = (), changes: Sequence[Change | None] = ()
) -> list[int]:
    """The indices of `nodules`, ordered by the guideline's urgency, masses first, the reading (growth counts as high),
    low-confidence detections last, and size. An urgency below work-up counts only if every nodule has one."""
    urgencies = [entry.advice[0].urgency if entry else None for entry in guidance] or [None] * len(nodules)
    is_fully_graded = None not in urgencies

    def get_priority(index: int) -> tuple[float, ...]:
        nodule = nodules[index]
        urgency = urgencies[index]
        if not is_fully_graded:
            urgency = MAX_URGENCY if urgency == MAX_URGENCY else 0
        change = changes[index] if changes else None
        reading = "high" if change and change.growth in GROWTH_VALUES else nodule.reading
        return (
            urgency or 0,
            nodule.is_mass and not nodule.is_doubtful,
            READINGS.index(reading),
            nodule.is_likely,
            nodule.mean_diameter_mm,
            nodule.suspicion,
        )

    return sorted(range(len(nodules)), key=get_priority, reverse=True)


class ExamFindings(Protocol):
    """The attributes of an `Exam` that determine its category."""

    @property
    def nodules(self) -> Sequence[Nodule]: ...
    @property
    def opacities(self) -> Sequence[Opacity]: ...
    @property
    def guidance(self) -> Sequence[Guidance | None]: ...
    @property
    def follow_up(self) -> FollowUp | None: ...
    @property
    def quality(self) -> Sequence[Flag]: ...
    @property
    def refused(self) -> Sequence[dict[str, Any]]: ...
    @property
    def not_searched(self) -> str | None: ...
    @property
    def dominant(self) -> int | None: ...
    def propose_patient(self) -> Patient: ...


def determine_exam_category(exam: ExamFindings) -> Category | None:
    """The category of all findings together. None while a missing input or an unmeasured point could raise it."""
    patient = next((entry.patient for entry in exam.guidance if entry), None) or exam.propose_patient()
    guideline = choose_guideline(patient) or ""
    is_lung_rads = guideline.startswith("lung-rads") and patient.setting != "incidental"
    is_incomplete = any(flag.code in INCOMPLETE_COVERAGE_CODES for flag in exam.quality)
    advice = _select_nodule_advice(exam) if exam.nodules else advise_without_nodules(patient)
    if advice is None or (exam.refused and advice.urgency != MAX_URGENCY):
        return None
    changes = exam.follow_up.changes if exam.follow_up else ()
    is_confirmed = (
        len(exam.guidance) == len(exam.nodules)
        and all(entry and entry.confirmed for entry in exam.guidance)
        and all(change.match.confirmed for change in changes)
        and all(opacity.confirmed for opacity in exam.opacities)
        and bool(exam.nodules or exam.opacities)
    )
    category = Category(advice.rule, advice.label, advice.action or str(advice.result), is_confirmed)
    if advice.rule == usual_practice.RULE:
        category = replace(category, reason=advice.row)
    actions = list_opacity_actions([opacity.to_dict() for opacity in exam.opacities])
    if not (exam.nodules or actions) and (exam.not_searched or (is_incomplete and not is_lung_rads)):
        return None
    if is_lung_rads:
        return _add_lung_rads_findings(category, advice.urgency or 0, actions, exam, is_incomplete)
    return _add_other_findings(category, advice.urgency or 0, actions)


def _select_nodule_advice(exam: ExamFindings) -> Advice | None:
    """The most urgent advice, which is the dominant nodule's. None if a nodule without a result could outrank it."""
    graded = [entry.advice[0] for entry in exam.guidance if entry and entry.advice[0].result]
    dominant = exam.guidance[exam.dominant or 0] if exam.guidance else None
    leading = dominant.advice[0] if dominant else None
    if leading and leading.urgency == MAX_URGENCY:
        return leading
    if leading is None or len(graded) < len(exam.nodules):
        return usual_practice.MASS_ADVICE if any(nodule.is_mass for nodule in exam.nodules) else None
    # A subsolid mass keeps its Lung-RADS category, so a smaller nodule can outrank it.
    if screening.MASS_ACTION not in leading.action and any(screening.MASS_ACTION in other.action for other in graded):
        return replace(leading, action=f"{screening.MASS_ACTION}; otherwise {leading.action}")
    return leading


def _add_lung_rads_findings(
    category: Category, urgency: int, actions: list[str], exam: ExamFindings, is_incomplete: bool
) -> Category | None:
    changes = exam.follow_up.changes if exam.follow_up else ()
    reasons = ["possible infection or inflammation"] if INFECTION_ACTION in actions else []
    if not reasons and sum(change.growth == "new" for change in changes) > MAX_NEW_NODULE_COUNT:
        reasons.append("more than six new nodules")
        actions.append(NEW_NODULES_ACTION)
    if is_incomplete:
        actions.append(COVERAGE_ACTION)
    is_negative = urgency <= screening.URGENCIES["2"]
    if is_negative and is_incomplete:
        reasons.append("part of the lungs is not shown")
    if is_negative and not reasons and not all(opacity.confirmed for opacity in exam.opacities):
        reasons.append("a finding that could hide a nodule awaits a reader's review")
    if any(opacity.kind in PLEURAL_KINDS for opacity in exam.opacities) and category.guideline != usual_practice.RULE:
        category = replace(category, modifier="S")
    if not reasons or urgency == MAX_URGENCY:
        if exam.not_searched and not exam.nodules:
            return None
        return replace(category, advice=join_actions([category.advice, *actions]))
    if screening.MASS_ACTION in category.advice:
        actions.insert(0, screening.MASS_ACTION)
    if not is_negative:
        actions.append(f"the nodules alone would be {category.label}: {screening.ACTIONS[category.label]}")
    return replace(category, label="0", advice=join_actions(actions), reason="; ".join(reasons))


def _add_other_findings(category: Category, urgency: int, actions: list[str]) -> Category:
    """Fleischner and BTS cover nodules only. The opacities' `actions` lead unless a nodule needs PET/CT or sampling,
    or they ask only for a review of the images."""
    is_review_only = actions == [FOCAL_OPACITY_ACTION]
    if not actions or urgency >= usual_practice.CT_OR_WORK_UP.urgency or (is_review_only and urgency):
        return replace(category, advice=join_actions([category.advice, *actions]))
    label = "CT in 1 to 3 months" if INFECTION_ACTION in actions else "Review"
    if urgency:
        actions = [*actions, f"for the nodules, by {category.guideline}: {category.advice}"]
    return replace(category, guideline=usual_practice.RULE, label=label, advice=join_actions(actions))


def list_opacity_actions(opacities: Sequence[Mapping[str, Any]]) -> list[str]:
    """The recommendations for `opacities`, given as by `Opacity.to_dict`, under any guideline or none."""
    applies = {
        PNEUMOTHORAX_ACTION: any(opacity["kind"] == "pneumothorax" for opacity in opacities),
        INFECTION_ACTION: any(opacity["suggests_infection"] for opacity in opacities),
        EFFUSION_ACTION: any(opacity["kind"] == "effusion" for opacity in opacities),
        FOCAL_OPACITY_ACTION: any(is_focal_opacity(opacity) and not opacity["confirmed"] for opacity in opacities),
    }
    return [action for action in applies if applies[action]]


def is_focal_opacity(opacity: Mapping[str, Any]) -> bool:
    """Whether it is dense lung that is neither a possible mass nor extensive enough to suggest infection."""
    return opacity["kind"] in PARENCHYMAL_KINDS and not opacity["suggests_infection"]


def join_actions(actions: Sequence[str]) -> str:
    """As sentences without the final full stop. A pneumothorax comes first."""
    first, *others = sorted(actions, key=lambda action: action != PNEUMOTHORAX_ACTION)
    return ". ".join([first, *(action[0].upper() + action[1:] for action in others)])
