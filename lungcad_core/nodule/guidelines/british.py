"""British Thoracic Society 2015 (Callister et al., Thorax), for nodules in any setting. The wording is LungCAD's."""

from dataclasses import replace

from lungcad_core.nodule.doubling_time import compute_doubling_days
from lungcad_core.nodule.guidelines.advice import (
    MAX_URGENCY,
    Advice,
    Step,
    create_missing_input_advice,
    select_most_urgent,
)
from lungcad_core.nodule.guidelines.inputs import NEW, Earlier, Facts, Patient
from lungcad_core.nodule.guidelines.risk import brock
from lungcad_core.nodule.guidelines.usual_practice import with_usual_practice
from lungcad_core.nodule.rounding import round_half_up, round_to_months, to_tenths
from lungcad_core.nodule.uncertainty import VOLUME_NOISE_PERCENT

RULE = "BTS 2015"
DISCHARGE = Step(0, "Discharge", "Discharge")
CONSIDER_DISCHARGE = Step(1, "Consider discharge", "Consider discharge, or further CT surveillance")
CT_AT_2_YEARS = Step(1, "CT at 2 years", "CT 2 years after the baseline")
CT_AT_1_YEAR = Step(2, "CT at 12 months", "CT 12 months after the baseline")
CT_TO_4_YEARS = Step(2, "CT to 4 years", "CT at 1, 2 and 4 years after the baseline")
CT_AT_3_MONTHS = Step(3, "CT at 3 months", "CT at 3 months, then at 12 months")
THIN_SECTION_CT = Step(3, "CT at 3 months", "Thin-section CT at 3 months, to measure growth")
SUBSOLID_CT = Step(3, "CT at 3 months", "Thin-section CT at 3 months; if it persists, assess the risk")
CONSIDER_BIOPSY = Step(4, "Biopsy or CT", "Consider biopsy, or further CT surveillance")
DISCUSS_OPTIONS = Step(4, "Discuss options", "Discuss CT surveillance, biopsy and resection")
PET = Step(5, "PET/CT", "PET/CT, then the Herder model")
WORK_UP = Step(MAX_URGENCY, "Work-up", "Work-up, and consider resection or other treatment")
SOLID_THRESHOLDS = {"mm³": (80, 80, 300), "mm": (5, 6, 8)}
"""By unit, the baseline sizes at which follow-up, CT at 3 months and the Brock model begin."""
MIN_HIGH_RISK = 0.1
MIN_STABLE_MONTHS = 3
"""A shorter interval is no evidence of stability."""


@with_usual_practice
def bts(facts: Facts, patient: Patient) -> Advice:
    """The next step for this nodule. A solid one is graded by volume if that is known, and else by its long axis."""
    if facts.is_mass:
        return Advice(RULE, row="Not for a mass, over 30 mm")
    if patient.age is not None and patient.age < 18:
        return Advice(RULE, row="Not for a patient under 18")
    if facts.type is None:
        return create_missing_input_advice(RULE, ["type"])
    if facts.appearance == "benign-pattern":
        return DISCHARGE.to_advice(RULE, "Fat, or a benign pattern of calcium")
    if facts.solid_is_new:
        return WORK_UP.to_advice(RULE, "A new solid part")
    earlier = None if facts.earlier == NEW else facts.earlier
    if facts.type == "solid":
        advice = _advise_solid(facts, patient, earlier)
    else:
        advice = _advise_subsolid(facts, patient, earlier)
    if facts.earlier == NEW:
        return select_most_urgent(advice, _advise_new(facts))
    if earlier and facts.type == "solid" and (growth_advice := _advise_solid_growth(facts, earlier)):
        return select_most_urgent(growth_advice, advice)
    return advice


def _advise_new(facts: Facts) -> Advice:
    """The minimum for a new nodule, to which the baseline's limits for discharge do not apply."""
    if facts.type != "solid":
        return SUBSOLID_CT.to_advice(RULE, f"Subsolid, new ({facts.long_axis_mm} mm)")
    if facts.volume_mm3:
        volume_mm3 = round_half_up(facts.volume_mm3)
        step = CT_AT_3_MONTHS if volume_mm3 >= 30 else CT_AT_1_YEAR
        return step.to_advice(RULE, f"Solid, new ({volume_mm3:,} mm³)")
    step = CT_AT_3_MONTHS if facts.long_axis_mm >= 4 else CT_AT_1_YEAR
    return step.to_advice(RULE, f"Solid, new ({facts.long_axis_mm} mm)")


def _advise_solid(facts: Facts, patient: Patient, earlier: Earlier | None) -> Advice:
    """The step for a solid nodule that has not grown."""
    if facts.appearance == "juxtapleural" and to_tenths(facts.long_axis_mm) < 100:
        return DISCHARGE.to_advice(RULE, "Juxtapleural, solid, smooth and under 10 mm")
    size = round_half_up(facts.volume_mm3) if facts.volume_mm3 else facts.long_axis_mm
    unit = "mm³" if facts.volume_mm3 else "mm"
    discharge_below, three_month_ct_from, risk_from = SOLID_THRESHOLDS[unit]
    size_text = f"{unit} ({size:,} {unit})"
    if size < discharge_below:
        return DISCHARGE.to_advice(RULE, f"Solid, under {discharge_below} {size_text}")
    if earlier and earlier.days and (months := round_to_months(earlier.days)) >= MIN_STABLE_MONTHS:
        return _advise_stable(months, bool(facts.volume_mm3 and earlier.volume_mm3))
    if earlier and not earlier.days:
        return create_missing_input_advice(RULE, ["days"])
    if size < three_month_ct_from:
        return CT_AT_1_YEAR.to_advice(RULE, f"Solid, {discharge_below} to under {three_month_ct_from} {size_text}")
    if size < risk_from:
        return CT_AT_3_MONTHS.to_advice(RULE, f"Solid, {three_month_ct_from} to under {risk_from} {size_text}")
    row = f"Solid, {risk_from} {unit} or more ({size:,} {unit})"
    return _advise_by_risk(facts, patient, row, CT_AT_3_MONTHS, PET)


def _advise_solid_growth(facts: Facts, earlier: Earlier) -> Advice | None:
    """None unless the volume rose by 25% or, without both volumes, the diameter by a significant 2 mm."""
    if not (facts.volume_mm3 and earlier.volume_mm3):
        has_grown = facts.discard_insignificant_change().has_grown
        return WORK_UP.to_advice(RULE, "Solid, grown by 2 mm or more") if has_grown else None
    doubling_days = compute_doubling_days(earlier.volume_mm3, facts.volume_mm3, earlier.days or 1)
    if doubling_days is None:
        return None
    change_percent = round(100 * (facts.volume_mm3 / earlier.volume_mm3 - 1), 6)
    is_significant = change_percent >= earlier.volume_uncertainty_percent
    if not earlier.days:
        return create_missing_input_advice(RULE, ["days"]) if is_significant else None
    is_first_year = round_to_months(earlier.days) < 12
    if not is_significant:
        row = f"Solid, {change_percent:.0f}% more volume, which these slices cannot confirm"
        return None if is_first_year else THIN_SECTION_CT.to_advice(RULE, row)
    doubling_days = round_half_up(doubling_days)
    if doubling_days <= 400:
        step = WORK_UP
    elif is_first_year:
        step = CT_AT_1_YEAR
    elif doubling_days <= 600:
        step = CONSIDER_BIOPSY
    else:  # Slices that cannot confirm a 25% rise cannot give a doubling time precise enough for discharge.
        step = THIN_SECTION_CT if earlier.volume_uncertainty_percent > VOLUME_NOISE_PERCENT else CONSIDER_DISCHARGE
    return step.to_advice(RULE, f"Solid, volume doubling time {doubling_days:,} days")


def _advise_stable(months: int, has_volumes: bool) -> Advice:
    discharge_months = 12 if has_volumes else 24
    next_ct = CT_AT_1_YEAR if months < 12 else CT_AT_2_YEARS
    step = DISCHARGE if months >= discharge_months else next_ct
    return step.to_advice(RULE, f"Solid, no growth in {'volume' if has_volumes else 'diameter'} over {months} months")


def _advise_subsolid(facts: Facts, patient: Patient, earlier: Earlier | None) -> Advice:
    significant = facts.discard_insignificant_change()
    if significant.has_grown or significant.solid_part_has_grown:
        return WORK_UP.to_advice(RULE, "Subsolid, grown by 2 mm or more")
    if facts.long_axis_mm < 5:
        return DISCHARGE.to_advice(RULE, f"Subsolid, under 5 mm ({facts.long_axis_mm} mm)")
    if earlier and not earlier.days:
        return create_missing_input_advice(RULE, ["days"])
    months = round_to_months(earlier.days or 0) if earlier else 0
    if months < MIN_STABLE_MONTHS:
        return SUBSOLID_CT.to_advice(RULE, f"Subsolid, 5 mm or more ({facts.long_axis_mm} mm)")
    row = f"Subsolid, no growth over {months} months"
    if months >= 48:
        return DISCHARGE.to_advice(RULE, row)
    return _advise_by_risk(facts, patient, row, CT_TO_4_YEARS, DISCUSS_OPTIONS)


def _advise_by_risk(facts: Facts, patient: Patient, row: str, low_risk_step: Step, high_risk_step: Step) -> Advice:
    """Unconfirmed spiculation raises no step. Further nodules, which lower the Brock risk, lower none."""
    is_multiple = (patient.nodule_count or 1) > 1
    patient = replace(patient, nodule_count=1)
    facts = replace(facts, appearance="ordinary")
    confirmed_facts = replace(facts, spiculated=False) if facts.spiculation_confirmed is False else facts
    estimate = brock(confirmed_facts, patient)
    if estimate.risk is None:
        return Advice(RULE, missing=estimate.missing)
    row = f"{row}, Brock risk {str(estimate.result).lower()}"
    if is_multiple:
        row += " as a solitary nodule"
    if estimate.risk >= MIN_HIGH_RISK:
        return high_risk_step.to_advice(RULE, row)
    advice = low_risk_step.to_advice(RULE, row)
    if (brock(facts, patient).risk or 0) >= MIN_HIGH_RISK:
        return advice.with_notes(f"It may be spiculated. If a reader confirms that: {high_risk_step.text}.")
    return advice
