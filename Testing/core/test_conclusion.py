"""The category and the impression for combinations of findings. No network runs."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from nodule_examples import create_nodule

import lungcad_core as lc
from lungcad_core.exam.nodule_text import format_suspicion
from lungcad_core.exam.opacity import KINDS, Opacity
from lungcad_core.exam.report_text import format_report_text
from lungcad_core.imaging.description import Flag
from lungcad_core.nodule.guidelines import Earlier
from lungcad_core.nodule.result import TYPES

SCAN = lc.Scan.from_array(np.tile([-1000, 0], (3, 8, 4)), (1, 1, 1))
HISTORY = lc.Patient(None, 62, "male", None, True, False, False, "none", False, False)
SCREENING = replace(HISTORY, setting="first-screen")
INCIDENTAL = replace(HISTORY, setting="incidental")
PATIENTS = {
    "lung-rads": SCREENING,
    "lung-rads-volume": replace(SCREENING, guideline="lung-rads-volume"),
    "fleischner": INCIDENTAL,
    "bts": replace(INCIDENTAL, guideline="bts"),
}
PARTIAL = (Flag("partial_lungs", "The bases are cut off."),)
WORK_UP = "PET/CT, tissue sampling or referral"


def create_opacity(kind, side="right", accepted=False):
    return Opacity(
        kind="consolidation" if kind == "focal" else kind,
        suggests_infection=kind in ("multifocal", "consolidation"),
        side=side,
        volume_ml=347.2,
        lobes=("RLL",),
        centre_lps=(0.0, 0.0, 0.0),
        long_axis_mm=90.0,
        region_count=1,
        mean_hu=0.0,
        model={},
        confirmed=accepted,
        box=np.s_[0:1, 0:1, 0:1],
        mask=np.ones((1, 1, 1), bool),
        grid=create_nodule(5).grid,
    )


def create_exam(patient, nodules=(), opacities=(), earlier=None, **fields):
    """A searched exam with every nodule in the left upper lobe."""
    exam = lc.Exam(
        SCAN,
        tuple(nodules),
        patient=patient,
        opacities=tuple(opacities),
        nodule_lobes=("LUL",) * len(nodules),
        **{"not_searched": None} | fields,
    )
    if patient is None:
        return exam
    corrections = [{"lobe": "LUL"}] * len(nodules)
    return replace(exam, guidance=tuple(lc.advise_nodules(SCAN, nodules, exam.propose_patient(), earlier, corrections)))


@pytest.mark.parametrize(
    "patient", [None, lc.Patient(), lc.Patient("incidental"), lc.Patient("repeat-screen"), *PATIENTS.values()]
)
@pytest.mark.parametrize("type", TYPES)
def test_a_mass_is_named_and_gets_a_work_up(patient, type):
    exam = create_exam(patient, [create_nodule(14, suspicion=0.99), create_nodule(63.9, type, 0.6), create_nodule(4)])
    assert WORK_UP in exam.category.advice and WORK_UP in exam.impression
    assert "63.9 mm" in exam.impression and "mass in the left upper lobe" in exam.impression
    assert "14.0 mm solid nodule in the left upper lobe" in exam.impression
    assert "One other nodule, of 4.0 mm" in exam.impression


def test_size_breaks_a_tie():
    assert create_exam(SCREENING, [create_nodule(16, suspicion=0.99), create_nodule(28, suspicion=0.9)]).dominant == 1


@pytest.mark.parametrize("patient", [None, lc.Patient("incidental"), INCIDENTAL, lc.Patient(guideline="bts")])
def test_small_nodules_do_not_hide_a_suspicious_ones_work_up(patient):
    nodules = [create_nodule(4), create_nodule(16, suspicion=0.9, spiculated=True), create_nodule(4.1)]
    assert "PET/CT" in create_exam(patient, nodules).impression


def list_steps(exam):
    """The patient's advice as the months until the next action, and whether a work-up is offered."""
    advice = exam.category.advice
    months_by_phrase = {"1 to 3 months": 2, "3 months": 3, "3–6": 4, "6 months": 6, "6–12": 9, "12 months": 12}
    months = min((months for phrase, months in months_by_phrase.items() if phrase in advice), default=99)
    is_immediate = any(phrase in advice for phrase in (WORK_UP, "biopsy", "Herder"))
    return 0 if is_immediate else months, "PET/CT" in advice


@pytest.mark.parametrize("guideline", PATIENTS)
def test_no_added_finding_makes_the_advice_milder(guideline):
    rng = random.Random(0)
    for _ in range(25):
        nodules = []
        opacities = []
        previous_months, had_work_up = list_steps(create_exam(PATIENTS[guideline]))
        for _ in range(5):
            if rng.random() < 0.25:
                opacities.append(create_opacity(rng.choice([*KINDS, "focal"])))
            else:
                diameter_mm = rng.choice([3, 4, 5.5, 7, 8, 9, 12, 14, 18, 33])
                nodules.append(create_nodule(diameter_mm, rng.choice(TYPES), rng.random()))
            exam = create_exam(PATIENTS[guideline], nodules, opacities)
            months, has_work_up = list_steps(exam)
            if exam.category.label not in ("0", "Review"):  # These two replace a routine screen.
                assert months <= previous_months, exam.impression
                previous_months = months
            assert has_work_up >= had_work_up, exam.impression
            had_work_up = has_work_up


@pytest.mark.parametrize(
    ("diameter_mm", "kind", "accepted", "quality", "expected_code", "expected_advice"),
    [
        (None, None, False, PARTIAL, "0", "additional CT"),
        (4, None, False, PARTIAL, "0", "additional CT"),
        (7, None, False, PARTIAL, "3", "Additional CT"),
        (20, None, False, PARTIAL, "4B", "Additional CT"),
        (None, "multifocal", False, (), "0", "CT in 1 to 3 months"),
        (4, "consolidation", True, (), "0", "CT in 1 to 3 months"),
        (10, "multifocal", False, (), "0", "alone would be 4A"),
        (20, "multifocal", False, (), "4B", "CT in 1 to 3 months"),
        (4, "focal", False, (), "0", "review of the focal opacity"),
        (4, "focal", True, (), "2", "screen again"),
        (10, "focal", False, (), "4A", "Review of the focal opacity"),
        (None, "effusion", False, (), "0S", "effusion"),
        (4, "effusion", True, (), "2S", "effusion"),
        (20, "pneumothorax", False, (), "4BS", "immediate clinical review"),
    ],
)
def test_lung_rads_covers_opacities_and_coverage(diameter_mm, kind, accepted, quality, expected_code, expected_advice):
    nodules = [create_nodule(diameter_mm)] if diameter_mm else []
    exam = create_exam(SCREENING, nodules, [create_opacity(kind, accepted=accepted)] if kind else [], quality=quality)
    assert exam.category.code == expected_code and expected_advice in exam.category.advice
    assert expected_code in exam.impression and "No pulmonary nodule" not in exam.text
    assert ("infect" in exam.text) == (kind in ("multifocal", "consolidation"))


@pytest.mark.parametrize("patient", [None, lc.Patient("incidental"), *PATIENTS.values()])
def test_opacities_are_described_and_followed_under_any_guideline(patient):
    opacities = [
        create_opacity("effusion"),
        create_opacity("multifocal", "both"),
        create_opacity("pneumothorax", "left"),
    ]
    exam = create_exam(patient, opacities=opacities)
    assert exam.impression.startswith("1. Left pneumothorax, about 350 ml.")
    for phrase in (
        "Right pleural effusion, about 350 ml",
        "possibly infectious or inflammatory",
        "CT in 1 to 3 months",
    ):
        assert phrase in exam.impression
    assert "nodule identified" not in exam.text and "No routine follow-up" not in exam.text


def test_the_previous_category_belongs_to_the_priors_dominant_nodule():
    patient = replace(HISTORY, setting="repeat-screen", previous_category="4A")
    earlier = [Earlier(4, 95, category="2"), Earlier(7, 95, category="3")]
    exam = create_exam(patient, [create_nodule(4), create_nodule(7)], earlier=earlier)
    assert [guidance.advice[0].result for guidance in exam.guidance] == ["2", "3"]


def test_a_missing_input_does_not_hide_the_result_so_far():
    patient = replace(HISTORY, setting="repeat-screen")
    exam = create_exam(patient, [create_nodule(3), create_nodule(7)], earlier=[None, Earlier(5, 300, category="2")])
    assert exam.category is None
    assert "for N7 alone: 4A: CT in 3 months" in exam.impression and "N3. Needs: comparison" in exam.impression


def test_the_text_does_not_contradict_itself():
    doubtful = create_nodule(9, suspicion=0.98, confidence=0.001)
    assert doubtful.reading != "high" and "98%" not in format_suspicion(doubtful.to_dict())
    assert format_suspicion(replace(doubtful, accepted=True).to_dict()) == "High suspicion: 98%"
    mass = create_nodule(50, suspicion=0.98, confidence=0.001)
    assert "0%" not in format_suspicion(mass.to_dict()) + create_exam(SCREENING, [mass]).text + " ".join(mass.notes)
    retyped = create_exam(SCREENING, [create_nodule(9, "non-solid").reviewed("part-solid")])
    assert "solid component not measurable" in retyped.findings and "Needs: solid part" in retyped.impression


def test_every_report_says_what_was_not_assessed():
    unsearched = create_exam(None, not_searched="Not searched.", quality=(Flag("shallow_breath", "Shallow."),))
    assert "not searched for nodules" in unsearched.impression and "ground glass looks alike" in unsearched.impression
    for exam in (unsearched, create_exam(SCREENING)):
        assert "Not assessed: mediastinum" in exam.findings and "bones" in exam.findings


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "released").rglob("result.json")), ids=str)
def test_stored_results_of_every_release_render(path):
    result = {"quality": []} | json.loads(path.read_text(encoding="utf-8"))
    text = format_report_text(result)
    assert all(f"{nodule['name']}: " in text["findings"] for nodule in result.get("nodules", ()))
    assert text["impression"].startswith("1. ") and "Not assessed" in text["findings"]


def test_the_most_important_finding_leads_and_a_replaced_guideline_is_explained():
    opacities = [create_opacity("multifocal", "both")]
    assert create_exam(INCIDENTAL, [create_nodule(4)], opacities).impression.startswith("1. Multifocal opacities")
    impression = create_exam(INCIDENTAL, [create_nodule(40)], opacities).impression
    assert impression.startswith("1. 40.0 mm solid mass") and "Fleischner 2017 does not cover a mass" in impression
