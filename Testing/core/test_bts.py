"""The BTS guideline, at both sides of each threshold."""

from dataclasses import replace

import pytest

from lungcad_core.nodule.guidelines import (
    NEW,
    Earlier,
    Facts,
    Patient,
    advise,
)


@pytest.mark.parametrize(
    ("size_mm", "type", "volume_mm3", "earlier", "label"),
    [
        (4.9, "solid", None, None, "Discharge"),
        (5.0, "solid", None, None, "CT at 12 months"),
        (6.0, "solid", None, None, "CT at 3 months"),
        (6.0, "solid", 79, None, "Discharge"),
        (5.5, "solid", 80, None, "CT at 3 months"),
        (16, "solid", 299, None, "CT at 3 months"),
        (8.5, "solid", 300, None, "CT at 3 months"),
        (16, "solid", 300, None, "PET/CT"),
        (6.2, "solid", 125, Earlier(5.8, 90, volume_mm3=100), "Work-up"),
        (6.2, "solid", 125, Earlier(5.8, 90, volume_mm3=100, volume_uncertainty_percent=40), "CT at 12 months"),
        (6.1, "solid", 120, Earlier(5.8, 365, volume_mm3=100), "Discharge"),
        (7.8, "solid", 250, Earlier(6.6, 365, volume_mm3=150), "Biopsy or CT"),
        (7.9, "solid", 260, Earlier(7.3, 365, volume_mm3=200), "Consider discharge"),
        (7.0, "solid", None, Earlier(7.0, 365), "CT at 2 years"),
        (9.0, "solid", None, Earlier(7.0, 365), "Work-up"),
        (5.1, "solid", 70, NEW, "CT at 3 months"),
        (3.5, "solid", 22, NEW, "CT at 12 months"),
        (4.5, "solid", None, NEW, "CT at 3 months"),
        (4.5, "non-solid", 48, NEW, "CT at 3 months"),
        (4.9, "non-solid", 60, None, "Discharge"),
        (5.0, "non-solid", 60, None, "CT at 3 months"),
        (7.0, "non-solid", 170, Earlier(7.0, 92), "CT to 4 years"),
        (22, "non-solid", 5000, Earlier(22, 92), "Discuss options"),
        (7.0, "non-solid", 170, Earlier(7.0, 1461), "Discharge"),
        (9.0, "non-solid", 380, Earlier(7.0, 365), "Work-up"),
    ],
)
def test_bts(size_mm, type, volume_mm3, earlier, label):
    facts = Facts(size_mm, size_mm, type, spiculated=False, lobe="RUL", earlier=earlier, volume_mm3=volume_mm3)
    patient = Patient(age=62, sex="male", nodule_count=1, family_history=False, emphysema=False, guideline="bts")
    advice = advise(facts, patient).advice[0]
    assert (advice.rule, advice.label) == ("BTS 2015", label)


def test_bts_asks_for_brocks_inputs_and_leaves_out_spiculation_that_no_reader_has_seen():
    facts = Facts(11, 11, "solid", spiculated=True, lobe="RUL", volume_mm3=700, spiculation_confirmed=False)
    patient = Patient(age=62, sex="male", nodule_count=1, family_history=False, emphysema=False, guideline="bts")
    assert advise(facts, replace(patient, emphysema=None)).advice[0].missing == ("emphysema",)
    unconfirmed, confirmed = (advise(facts, patient, value).advice[0] for value in (False, True))
    assert (unconfirmed.label, confirmed.label) == ("CT at 3 months", "PET/CT") and "PET/CT" in unconfirmed.notes[0]


def test_bts_takes_neither_a_recent_prior_nor_an_uncertain_rise_for_stability():
    patient = Patient(age=62, sex="male", nodule_count=1, family_history=False, emphysema=False, guideline="bts")

    def get_label(size_mm, volume_mm3, earlier):
        facts = Facts(size_mm, size_mm, "solid", spiculated=True, lobe="RUL", earlier=earlier, volume_mm3=volume_mm3)
        return advise(facts, patient).advice[0].label

    assert get_label(25, 8000, Earlier(25, 7, volume_mm3=8000)) == "PET/CT"
    assert get_label(6, 140, Earlier(6, 370, volume_mm3=100, volume_uncertainty_percent=48)) == "CT at 3 months"
    assert get_label(6, 110, Earlier(6, 370, volume_mm3=100, volume_uncertainty_percent=48)) == "Discharge"
