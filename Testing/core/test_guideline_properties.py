"""Monotonicity: no added finding, and no larger size, solid part or growth, makes the patient's advice milder."""

import math
import random
from dataclasses import replace

import pytest

from lungcad_core.nodule.guidelines import NEW, Earlier, Facts, Patient, advise
from lungcad_core.nodule.guidelines.inputs import CATEGORIES, GUIDELINES
from lungcad_core.nodule.guidelines.screening import get_category_rank
from lungcad_core.nodule.guidelines.usual_practice import choose_usual_step
from lungcad_core.nodule.result import TYPES

CASE_COUNT = 60
SIZES_MM = (2, 3.9, 4, 4.9, 5, 5.4, 5.5, 6, 7, 7.9, 8, 8.4, 8.5, 9.9, 10, 12, 14.9, 15, 20, 29.9, 30, 30.1, 45)
"""Both sides of every threshold."""
all_guidelines = pytest.mark.parametrize("guideline", [*GUIDELINES, None])


def draw_patient(rng, guideline):
    setting = rng.choice(["first-screen", "repeat-screen"]) if "lung-rads" in str(guideline) else "incidental"
    return Patient(
        setting if guideline else None,
        rng.choice([40, 62, 80]),
        rng.choice(["female", "male"]),
        rng.choice([1, 2, 9]),
        True,
        rng.random() < 0.5,
        rng.random() < 0.5,
        "none",
        False,
        rng.random() < 0.5,
        guideline,
    )


def draw_fields(rng):
    return {
        "type": rng.choice(TYPES),
        "spiculated": rng.random() < 0.3,
        "spiculation_confirmed": rng.random() < 0.5,
        "lobe": rng.choice(["RUL", "LLL"]),
        "appearance": rng.choice(["ordinary", "ordinary", "juxtapleural"]),
        "prior_category": rng.choice(CATEGORIES),
    }


def compute_volume(diameter_mm):
    return math.pi / 6 * diameter_mm**3


def make_facts(size_mm, solid_mm, fields, earlier, has_volume):
    if fields["type"] != "part-solid":
        solid_mm = None
    volumes = {"volume_mm3": compute_volume(size_mm), "solid_volume_mm3": compute_volume(solid_mm or 0)}
    return Facts(size_mm, size_mm, solid_mm=solid_mm, earlier=earlier, **fields, **(volumes if has_volume else {}))


def draw_earlier(rng, size_mm, solid_mm):
    is_thick = rng.random() < 0.5
    return Earlier(
        size_mm,
        rng.choice([30, 92, 183, 365, 800, 1500]),
        solid_mm,
        uncertainty_mm=2.0 if is_thick else 0.8,
        solid_uncertainty_mm=3.0 if is_thick else 1.0,
        no_denser=True,
        volume_mm3=compute_volume(size_mm),
        volume_uncertainty_percent=60 if is_thick else 25,
    )


def draw_first_finding(rng, patient):
    """A prior finding that is the same for every size."""
    return NEW if patient.setting == "repeat-screen" else rng.choice([None, NEW])


def get_urgency(facts, patient):
    if patient.guideline is None:
        return choose_usual_step(facts, patient).urgency
    urgency = advise(facts, patient).advice[0].urgency
    assert urgency is not None, (facts, patient)
    return urgency


def assert_never_milder(cases):
    urgencies = [get_urgency(*case) for case in cases]
    for index in range(1, len(cases)):
        assert urgencies[index] >= urgencies[index - 1], (cases[index - 1], cases[index])


def iter_cases(guideline):
    rng = random.Random(0)
    for _ in range(CASE_COUNT):
        yield rng, draw_patient(rng, guideline), draw_fields(rng), rng.random() < 0.7


@all_guidelines
def test_a_larger_size_is_never_milder(guideline):
    for rng, patient, fields, has_volume in iter_cases(guideline):
        earlier = draw_first_finding(rng, patient)
        solid_fraction = rng.choice([0.2, 0.5, 0.9])
        assert_never_milder(
            [(make_facts(mm, solid_fraction * mm, fields, earlier, has_volume), patient) for mm in SIZES_MM]
        )


@all_guidelines
def test_a_larger_solid_part_is_never_milder(guideline):
    for rng, patient, fields, has_volume in iter_cases(guideline):
        size_mm = rng.choice(SIZES_MM[4:])
        earlier = rng.choice([draw_first_finding(rng, patient), draw_earlier(rng, size_mm, 2)])
        fields["type"] = "part-solid"
        assert_never_milder(
            [(make_facts(size_mm, mm, fields, earlier, has_volume), patient) for mm in SIZES_MM if mm <= size_mm]
        )


@all_guidelines
def test_more_growth_is_never_milder(guideline):
    for rng, patient, fields, has_volume in iter_cases(guideline):
        size_mm = rng.choice(SIZES_MM)
        solid_fraction = rng.choice([0.2, 0.5, 0.9])
        earlier = draw_earlier(rng, size_mm, round(solid_fraction * size_mm, 1))
        sizes_mm = [size_mm + growth_mm for growth_mm in (0, 0.2, 0.5, 0.8, 1.1, 1.5, 1.6, 2, 2.1, 3, 5, 8, 15)]
        cases = [(make_facts(mm, solid_fraction * mm, fields, earlier, has_volume), patient) for mm in sizes_mm]
        assert_never_milder(cases)
        if guideline == "lung-rads" and patient.setting == "repeat-screen":
            category = advise(*cases[-1]).advice[0].result
            assert get_category_rank(category) >= get_category_rank(fields["prior_category"])


@all_guidelines
def test_further_nodules_never_make_a_nodules_advice_milder(guideline):
    for rng, patient, fields, has_volume in iter_cases(guideline):
        for size_mm in rng.sample(SIZES_MM, 5):
            earlier = rng.choice([draw_first_finding(rng, patient), draw_earlier(rng, size_mm, size_mm / 2)])
            facts = make_facts(size_mm, size_mm / 2, fields, earlier, has_volume)
            assert_never_milder([(facts, replace(patient, nodule_count=count)) for count in (1, 2, 30)])
