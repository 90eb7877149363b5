"""Reading and checking a patient's history and a nodule's facts."""

import pytest
from guideline_examples import create_facts

import lungcad_core as lc
from lungcad_core.nodule.guidelines import (
    Patient,
)
from lungcad_core.nodule.guidelines.inputs import from_text


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("smoker", ["former", "Current", "ex-smoker", "Former smoker", "ever", "quit", "TRUE", "1.0"], True),
        ("smoker", ["never", "Never smoker", "non-smoker", "nonsmoker", "never smoked", "N", "0"], False),
        ("smoker", ["NA", "N/A", "#N/A", "n.a.", "NaN", "NULL", "?", "-", "not known", "Not recorded", " "], None),
        ("age", ["64", "64.0", "064Y", "64 years"], 64),
        ("age", ["NA", "nan", "-"], None),
        ("sex", ["F", "woman"], "female"),
        ("cancer", ["None", "no", "never", "FALSE"], "none"),
        ("family_history", ["negative", "none"], False),
        ("emphysema", ["present", "mild"], True),
        ("high_risk", ["High", "high risk"], True),
        ("high_risk", ["low"], False),
        ("setting", ["baseline", "First screen"], "first-screen"),
        ("type", ["ground glass", "nonsolid"], "non-solid"),
        ("previous_category", ["4A", "4a", "Lung-RADS 4A", "LR-4A", "category 4 A", "4AS"], "4A"),
        ("previous_category", ["3", "3.0", "3S"], "3"),
        ("previous_category", ["0", "0.0"], "0"),
    ],
)
def test_history_is_read_as_users_write_it(name, texts, value):
    assert [from_text(name, text) for text in texts] == [value] * len(texts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("previous_category", "4"),
        ("smoker", "passive"),
        ("smoker", "not current"),
        ("cancer", "yes"),
        ("sex", "1"),
        ("setting", "screening"),
    ],
)
def test_history_that_could_mean_two_things_is_refused(name, text):
    with pytest.raises(lc.LungCADError, match="Choose from"):
        from_text(name, text)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Patient(nodule_count=0),
        lambda: Patient(nodule_count=1.5),
        lambda: Patient(age=float("nan")),
        lambda: Patient(smoker="no"),
        lambda: create_facts(0),
        lambda: create_facts(5, 6),
    ],
)
def test_impossible_inputs_are_refused(make):
    with pytest.raises(lc.LungCADError):
        make()
