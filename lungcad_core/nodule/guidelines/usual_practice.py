"""The recommendation where no guideline gives one. It follows the size limits that the guidelines share."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

from lungcad_core.nodule.guidelines.advice import MAX_URGENCY, Advice, Step
from lungcad_core.nodule.guidelines.inputs import NEW, Facts, Patient
from lungcad_core.nodule.rounding import round_half_up

RULE = "Usual practice"
WORK_UP = Step(MAX_URGENCY, "Work-up", "PET/CT, tissue sampling or referral")
CT_OR_WORK_UP = Step(5, "CT at 3 months or PET", "CT at 3 months, PET/CT or tissue sampling")
IMMUNOSUPPRESSED = Step(4, "CT in 1 to 3 months", "Assessment for infection, and CT in 1 to 3 months")
KNOWN_CANCER = Step(3, "CT at 3 months", "CT at about 3 months, or as the cancer's own protocol requires")
YOUNG_PATIENT = Step(
    2, "Case by case", "A case-by-case decision with few repeat CTs, as infection is the likelier cause"
)
SURVEILLANCE = Step(2, "CT at 3 to 12 months", "CT at 3 to 12 months, according to the patient's risk")
OPTIONAL_CT = Step(1, "Optional CT", "CT at 12 months if the patient is at high risk or in screening")
NO_FOLLOW_UP = Step(0, "No follow-up", "No follow-up")
MASS_ADVICE = WORK_UP.to_advice(RULE, "A mass, over 30 mm, needs this under any guideline")

type Rule = Callable[[Facts, Patient], Advice]


def choose_usual_step(facts: Facts, patient: Patient) -> Step:
    """Needs no input but the nodule's size. An unknown type counts as solid."""
    if facts.is_mass:
        return WORK_UP
    if facts.appearance == "benign-pattern":
        return NO_FOLLOW_UP
    significant = facts.discard_insignificant_change()
    if facts.solid_is_new or significant.has_grown or significant.solid_part_has_grown:
        return WORK_UP
    mean_mm = round_half_up((facts.long_axis_mm + facts.short_axis_mm) / 2)
    if facts.type == "part-solid" and round_half_up(facts.solid_mm or 0) > 8:
        return WORK_UP
    if facts.type in (None, "solid") and mean_mm > 8:
        return WORK_UP if facts.mean_mm >= 15 or facts.spiculated or facts.earlier == NEW else CT_OR_WORK_UP
    if patient.immunosuppressed:
        return IMMUNOSUPPRESSED
    if patient.cancer not in (None, "none"):
        return KNOWN_CANCER
    if patient.age is not None and patient.age < 35:
        return YOUNG_PATIENT
    return SURVEILLANCE if mean_mm >= 6 or facts.earlier == NEW else OPTIONAL_CT


def add_usual_practice(advice: Advice, facts: Facts, patient: Patient) -> Advice:
    """Complete `advice` if it has no result. A work-up that no further input could change becomes the result."""
    if advice.result:
        return advice
    step = choose_usual_step(facts, patient)
    if step == WORK_UP and not advice.missing:
        return step.to_advice(RULE, advice.row.replace("Not for", f"{advice.rule} does not cover"))
    return MASS_ADVICE if facts.is_mass else replace(advice, usual_practice=step.text)


def with_usual_practice(rule: Rule) -> Rule:
    """Decorate a guideline's rule with `add_usual_practice`."""

    @wraps(rule)
    def apply_rule(facts: Facts, patient: Patient) -> Advice:
        return add_usual_practice(rule(facts, patient), facts, patient)

    return apply_rule
