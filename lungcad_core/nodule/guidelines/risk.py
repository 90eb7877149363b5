"""Two published cancer risk models: Brock (McWilliams et al., NEJM 2013) and Mayo (Swensen et al., 1997)."""

import math

from lungcad_core.nodule.guidelines.advice import Advice, create_missing_input_advice
from lungcad_core.nodule.guidelines.inputs import Facts, Patient, list_unknown_fields

BROCK = "Brock"
MAYO = "Mayo"
UPPER_LOBES = ("RUL", "LUL")


def brock(facts: Facts, patient: Patient) -> Advice:
    """The full model with spiculation, on the long axis."""
    if facts.appearance != "ordinary":
        return Advice(BROCK, row="Not for a calcified or juxtapleural nodule")
    missing = list_unknown_fields(patient, "age", "sex", "family_history", "emphysema", "nodule_count")
    missing += list_unknown_fields(facts, "type", "lobe", "spiculated")
    if missing:
        return create_missing_input_advice(BROCK, missing)
    assert patient.age is not None and patient.nodule_count is not None
    size_mm = facts.long_axis_mm
    terms = {
        f"age {patient.age:g}": 0.0287 * (patient.age - 62),
        str(patient.sex): 0.6011 * (patient.sex == "female"),
        **_build_binary_term(patient.family_history, "family history", 0.2961),
        **_build_binary_term(patient.emphysema, "emphysema", 0.2953),
        f"long axis {size_mm:.1f} mm": -5.3854 * ((size_mm / 10) ** -0.5 - 1.58113883),
        str(facts.type): {"solid": 0, "part-solid": 0.377, "non-solid": -0.1276}[str(facts.type)],
        str(facts.lobe): 0.6581 * (facts.lobe in UPPER_LOBES),
        f"count {patient.nodule_count}": -0.0824 * (patient.nodule_count - 4),
        **_build_binary_term(facts.spiculated, "spiculation", 0.7729),
    }
    violations = {
        "first screening CTs": patient.setting not in (None, "first-screen"),
        "ages 50 to 75": not 50 <= patient.age <= 75,
        "current and former smokers": patient.smoker is not None and not patient.smoker,
        "nodules of 3 to 30 mm": not 3 <= size_mm <= 30,
    }
    return _evaluate_model(BROCK, -6.7892, terms, violations, facts)


def mayo(facts: Facts, patient: Patient) -> Advice:
    """The model without PET, on the mean diameter."""
    if patient.cancer in ("recent", "lung"):
        return Advice(MAYO, row="Not after lung cancer, or any cancer in the last 5 years")
    if not 4 <= facts.mean_mm <= 30:
        return Advice(MAYO, row="Not for a nodule under 4 or over 30 mm")
    if facts.appearance == "benign-pattern":
        return Advice(MAYO, row="Not for a nodule with fat, or a benign pattern of calcium")
    missing = list_unknown_fields(patient, "age", "smoker", "cancer") + list_unknown_fields(facts, "lobe", "spiculated")
    if missing:
        return create_missing_input_advice(MAYO, missing)
    assert patient.age is not None
    terms = {
        f"age {patient.age:g}": 0.0391 * patient.age,
        **_build_binary_term(patient.smoker, "smoking", 0.7917),
        **_build_binary_term(patient.cancer == "remote", "earlier cancer", 1.3388),
        f"mean {facts.mean_mm:.1f} mm": 0.1274 * facts.mean_mm,
        **_build_binary_term(facts.spiculated, "spiculation", 1.0407),
        str(facts.lobe): 0.7838 * (facts.lobe in UPPER_LOBES),
    }
    violations = {
        "nodules found by chance": patient.setting not in (None, "incidental"),
        "solitary nodules": (patient.nodule_count or 1) > 1,
    }
    return _evaluate_model(MAYO, -6.8272, terms, violations, facts)


def _build_binary_term(is_present: bool | None, name: str, coefficient: float) -> dict[str, float]:
    return {name: coefficient} if is_present else {f"no {name}": 0.0}


def _evaluate_model(
    rule: str, intercept: float, terms: dict[str, float], violations: dict[str, bool], facts: Facts
) -> Advice:
    """`violations` maps each inclusion criterion of the model's cohort to whether this case violates it."""
    logit = intercept + sum(terms.values())
    row = ", ".join(terms)
    notes = []
    if criteria := "; ".join(criterion for criterion, is_violated in violations.items() if is_violated):
        notes.append(f"Outside its population: {rule} was built on {criteria}.")
    if facts.spiculation_confirmed is False and "spiculation" in terms:
        risk_text = _format_risk(logit - terms["spiculation"])
        notes.append(f"No reader has confirmed the spiculation. Without it: {risk_text}.")
    return Advice(rule, _format_risk(logit), row[0].upper() + row[1:], risk=_to_probability(logit), notes=tuple(notes))


def _to_probability(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))


def _format_risk(logit: float) -> str:
    risk = _to_probability(logit)
    return "Under 0.1%" if risk < 0.0005 else f"{risk:.1%}"
