"""The Brock and Mayo models against worked values."""

from dataclasses import replace

import pytest
from guideline_examples import FIRST, INCIDENTAL, create_facts

from lungcad_core.nodule.guidelines import (
    Patient,
    brock,
    mayo,
)


@pytest.mark.parametrize(
    ("age", "sex", "family", "emphysema", "mm", "type", "lobe", "count", "spiculated", "risk"),
    [
        (62, "male", False, False, 4, "solid", "RML", 4, False, 0.001125),
        (62, "female", False, False, 10, "solid", "LLL", 4, False, 0.044855),
        (60, "male", False, False, 8, "solid", "RLL", 1, False, 0.016216),
        (65, "female", False, True, 12, "part-solid", "RUL", 2, False, 0.267389),
        (55, "female", True, False, 20, "non-solid", "LUL", 3, False, 0.315833),
        (70, "female", True, True, 15, "solid", "RUL", 1, True, 0.605636),
        (75, "male", False, True, 30, "solid", "LUL", 1, True, 0.723763),
    ],
)
def test_brock(age, sex, family, emphysema, mm, type, lobe, count, spiculated, risk):
    patient = Patient("first-screen", age, sex, count, True, family, emphysema)
    advice = brock(create_facts(mm, mm / 2, type, lobe=lobe, spiculated=spiculated), patient)
    assert advice.risk == pytest.approx(risk, abs=1e-6)
    assert not advice.notes


@pytest.mark.parametrize(
    ("age", "smoker", "cancer", "mm", "spiculated", "lobe", "risk"),
    [
        (40, False, "none", 4, False, "RML", 0.008547),
        (60, False, "none", 10, False, "LLL", 0.038896),
        (55, True, "none", 8, False, "RUL", 0.110859),
        (65, True, "none", 15, True, "LUL", 0.560083),
        (75, True, "remote", 30, True, "RUL", 0.979813),
    ],
)
def test_mayo(age, smoker, cancer, mm, spiculated, lobe, risk):
    patient = Patient(age=age, smoker=smoker, cancer=cancer)
    assert mayo(create_facts(mm + 1, mm - 1, lobe=lobe, spiculated=spiculated), patient).risk == pytest.approx(
        risk, abs=1e-6
    )


def test_a_risk_beyond_its_cohort_says_so():
    assert "ages 50 to 75" in brock(create_facts(9), replace(FIRST, age=40)).notes[0]
    assert "solitary" in mayo(create_facts(9), replace(INCIDENTAL, nodule_count=2)).notes[0]
