"""Fleischner Society 2017 (MacMahon et al., Radiology), for incidental nodules. The wording is LungCAD's."""

from lungcad_core.nodule.guidelines.advice import MAX_URGENCY, Advice, Step, create_missing_input_advice
from lungcad_core.nodule.guidelines.inputs import NEW, Facts, Patient, list_unknown_fields
from lungcad_core.nodule.guidelines.usual_practice import with_usual_practice
from lungcad_core.nodule.rounding import round_half_up

RULE = "Fleischner 2017"
NO_FOLLOW_UP = Step(0, "No follow-up", "No routine follow-up")
OPTIONAL_CT = Step(1, "Optional CT", "Optional CT at 12 months")
CT_OR_WORK_UP = Step(5, "CT at 3 months or PET", "Consider CT at 3 months, PET/CT or tissue sampling")
WORK_UP = Step(MAX_URGENCY, "Work-up", "PET/CT, biopsy or resection")


@with_usual_practice
def fleischner(facts: Facts, patient: Patient) -> Advice:
    """The follow-up for this nodule."""
    size_mm = round_half_up((facts.long_axis_mm + facts.short_axis_mm) / 2)  # `mean_mm` would round 5.45 up twice.
    exclusions = {
        "a screening CT": patient.setting not in (None, "incidental"),
        "a patient under 35": patient.age is not None and patient.age < 35,
        "a patient with a known cancer": patient.cancer not in (None, "none"),
        "an immunosuppressed patient": patient.immunosuppressed,
        "a mass, over 30 mm": facts.is_mass,
    }
    if reasons := [reason for reason, applies in exclusions.items() if applies]:
        return Advice(RULE, row=f"Not for {' or '.join(reasons)}")
    is_multiple = (patient.nodule_count or 1) > 1
    missing = list_unknown_fields(patient, "setting", "age", "cancer", "immunosuppressed", "nodule_count")
    missing += list_unknown_fields(facts, "type")
    if facts.type == "solid" and size_mm <= 8 and not facts.solid_is_new:
        missing += list_unknown_fields(patient, "high_risk")
    if facts.type == "part-solid" and size_mm >= 6:
        missing += list_unknown_fields(facts, "solid_mm")
    if missing:
        return create_missing_input_advice(RULE, missing)

    if facts.appearance == "benign-pattern":
        return NO_FOLLOW_UP.to_advice(RULE, "Fat, or a benign pattern of calcium")
    significant = facts.discard_insignificant_change()
    if facts.solid_is_new:
        row = "Subsolid before, and solid now" if facts.type == "solid" else "A new solid part"
        return WORK_UP.to_advice(RULE, row)
    if significant.solid_part_has_grown:
        return WORK_UP.to_advice(RULE, "Part-solid, and its solid part has grown by 2 mm or more")
    if facts.type == "part-solid" and round_half_up(facts.solid_mm or 0) > 8:
        return WORK_UP.to_advice(RULE, f"Part-solid, solid part over 8 mm ({facts.solid_mm} mm)")
    if significant.has_grown:
        return Advice(RULE, row="Not for a nodule that has grown by 2 mm or more")
    if facts.type == "solid":
        size_range, step = _look_up_solid(size_mm, is_multiple, bool(patient.high_risk))
    else:
        size_range, step = _look_up_subsolid(size_mm, is_multiple, facts)
    size_text = f"mean {size_mm} mm, from {facts.long_axis_mm} × {facts.short_axis_mm}"
    row = f"{'Several nodules' if is_multiple else 'One nodule'}, {facts.type}, {size_range} ({size_text})"
    return step.to_advice(RULE, row).with_notes(*_list_notes(facts, is_multiple))


def _list_notes(facts: Facts, is_multiple: bool) -> list[str]:
    notes = []
    if is_multiple:
        notes.append("With several nodules, the most suspicious one sets the follow-up.")
    if facts.earlier not in (None, NEW):
        notes.append("The times count from when the nodule was first seen.")
    if facts.has_grown or facts.solid_part_has_grown:
        notes.append(
            "It measures 2 mm or more larger, but within the measurement's uncertainty. Compare the scans yourself."
        )
    if facts.appearance == "juxtapleural":
        notes.append("A typical lymph node at a fissure may need no follow-up.")
    return notes


def _look_up_solid(size_mm: int, is_multiple: bool, high_risk: bool) -> tuple[str, Step]:
    if size_mm > 8:  # Among several nodules too: the guideline manages them by the most suspicious one.
        return "over 8 mm", CT_OR_WORK_UP
    risk_group = "high risk" if high_risk else "low risk"
    if size_mm < 6:
        return f"under 6 mm, {risk_group}", OPTIONAL_CT if high_risk else NO_FOLLOW_UP
    continuation = ", then at 18–24 months" if high_risk else ", then consider CT at 18–24 months"
    step = _create_ct_step(3, "3–6", continuation) if is_multiple else _create_ct_step(2, "6–12", continuation)
    return f"6–8 mm, {risk_group}", step


def _look_up_subsolid(size_mm: int, is_multiple: bool, facts: Facts) -> tuple[str, Step]:
    if size_mm < 6:
        step = _create_ct_step(3, "3–6", "; if stable, consider CT at 2 and 4 years")
        return "under 6 mm", step if is_multiple else NO_FOLLOW_UP
    if facts.type == "part-solid" and round_half_up(facts.solid_mm or 0) >= 6:
        return "6 mm or more, solid part 6 mm or more", _create_ct_step(4, "3–6", "; if it persists, work-up")
    if facts.type == "part-solid":
        return "6 mm or more, solid part under 6 mm", _create_ct_step(3, "3–6", "; if it persists, yearly to 5 years")
    continuation = "; if it persists, every 2 years to 5 years"
    step = _create_ct_step(3, "3–6", continuation) if is_multiple else _create_ct_step(2, "6–12", continuation)
    return "6 mm or more", step


def _create_ct_step(urgency: int, months: str, continuation: str) -> Step:
    return Step(urgency, f"CT at {months} months", f"CT at {months} months{continuation}")
