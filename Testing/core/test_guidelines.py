"""The rules against worked values, at both sides of each threshold."""

from dataclasses import replace

import pytest
from guideline_examples import FIRST, INCIDENTAL, REPEAT, create_facts
from hypothesis import given, settings
from hypothesis import strategies as st

import lungcad_core as lc
from lungcad_core.nodule.guidelines import (
    NEW,
    Earlier,
    Facts,
    Patient,
    advise,
    brock,
    fleischner,
    lung_rads,
    mayo,
    propose,
)
from lungcad_core.nodule.guidelines.inputs import GUIDELINES, SETTINGS


@pytest.mark.parametrize(
    ("facts", "changes", "result"),
    [
        (create_facts(6.0, 4.8), {}, "No routine follow-up"),
        (create_facts(6.0, 4.8), {"high_risk": True}, "Optional CT at 12 months"),
        (create_facts(6.0, 5.0), {}, "CT at 6–12 months, then consider"),
        (create_facts(9.0, 7.8), {"high_risk": True}, "CT at 6–12 months, then at 18–24"),
        (create_facts(9.0, 8.0), {"high_risk": None}, "Consider CT at 3 months"),
        (create_facts(8), {"nodule_count": 3}, "CT at 3–6 months, then consider"),
        (
            create_facts(16),
            {"nodule_count": 3, "high_risk": None},
            "Consider CT at 3 months, PET/CT or tissue sampling",
        ),
        (create_facts(5, type="non-solid"), {}, "No routine follow-up"),
        (create_facts(5, type="non-solid"), {"nodule_count": 2}, "CT at 3–6 months; if stable"),
        (create_facts(6, type="non-solid"), {}, "CT at 6–12 months; if it persists, every 2 years"),
        (create_facts(9, type="part-solid", solid_mm=5.4), {}, "CT at 3–6 months; if it persists, yearly"),
        (create_facts(9, type="part-solid", solid_mm=5.5), {}, "CT at 3–6 months; if it persists, work-up"),
        (create_facts(12, appearance="benign-pattern"), {}, "No routine follow-up"),
    ],
)
def test_fleischner(facts, changes, result):
    assert fleischner(facts, replace(INCIDENTAL, **changes)).result.startswith(result)


@pytest.mark.parametrize(
    ("rule", "facts", "changes", "reason"),
    [
        (fleischner, create_facts(7), {"age": 34}, "under 35"),
        (fleischner, create_facts(7), {"cancer": "recent"}, "known cancer"),
        (fleischner, create_facts(7), {"immunosuppressed": True}, "immunosuppressed"),
        (fleischner, create_facts(7), {"setting": "first-screen"}, "screening"),
        (lung_rads, create_facts(7), {}, "outside screening"),
        (mayo, create_facts(3.9), {}, "under 4"),
        (mayo, create_facts(9), {"cancer": "lung"}, "lung cancer"),
        (brock, create_facts(9, appearance="juxtapleural"), {}, "juxtapleural"),
    ],
)
def test_a_rule_outside_its_population_gives_no_result(rule, facts, changes, reason):
    advice = rule(facts, replace(INCIDENTAL, **changes))
    assert (advice.result, advice.summary) == (None, "Does not apply")
    assert reason in advice.row


def create_part_solid(total_mm, solid_mm, **fields):
    return create_facts(total_mm, type="part-solid", solid_mm=solid_mm, **fields)


@pytest.mark.parametrize(
    ("facts", "category"),
    [
        *zip(map(create_facts, (5.9, 6.0, 7.9, 8.0, 14.9, 15.0)), ("2", "3", "3", "4A", "4A", "4B"), strict=True),
        (create_facts(7.4, 5.9), "3"),
        (create_facts(15.0, 14.9), "4B"),
        *zip((create_part_solid(12, solid) for solid in (5.9, 6.0, 8.0)), ("3", "4A", "4B"), strict=True),
        (create_part_solid(5.9, 2), "2"),
        (create_facts(29.9, type="non-solid"), "2"),
        (create_facts(30.0, type="non-solid"), "3"),
        (create_facts(9.9, appearance="juxtapleural"), "2"),
        (create_facts(10, appearance="juxtapleural"), "4A"),
        (create_facts(20, appearance="benign-pattern"), "1"),
        (create_facts(7, spiculated=True), "4X"),
        (create_facts(5, spiculated=True), "2"),
    ],
)
def test_lung_rads_at_baseline(facts, category):
    assert lung_rads(facts, FIRST).result == category


@pytest.mark.parametrize(
    ("facts", "category", "row"),
    [
        *(
            (create_facts(mm, earlier=NEW), category, "new")
            for mm, category in ((3.9, "2"), (4, "3"), (6, "4A"), (8, "4B"))
        ),
        (create_facts(6.6, earlier=Earlier(5.0, 365)), "4A", "Solid, growing, under 8 mm (6.6 mm)"),
        (create_facts(8.4, earlier=Earlier(6.8, 365)), "4B", "growing"),
        (create_facts(8.3, earlier=Earlier(6.8, 365)), "4A", "threshold"),
        (create_facts(6.6, earlier=Earlier(5.0, 730)), "3", "slowly growing"),
        (create_facts(7, earlier=Earlier(7, 180), prior_category="3"), "2", "6 months or more"),
        (create_facts(7, earlier=Earlier(7, 90), prior_category="3"), "3", "under 6 months"),
        (create_facts(9, earlier=Earlier(9, 90), prior_category="4A"), "3", "3 months or more"),
        (create_facts(16, earlier=Earlier(16, 400), prior_category="4B"), "4B", "proven benign"),
        (create_part_solid(5, 2, earlier=NEW), "3", "new"),
        (create_part_solid(12, 3.9, earlier=Earlier(12, 365, 0)), "4A", "new solid part"),
        (create_part_solid(12, 4, earlier=Earlier(12, 365, 2.4)), "4B", "growing solid part"),
        (create_facts(32, type="non-solid", earlier=Earlier(31, 365)), "2", "stable"),
        (create_facts(34, type="non-solid", earlier=Earlier(31, 365)), "3", "growing"),
        (create_facts(11, earlier=Earlier(9, 800), prior_category="4B"), "4B", "slowly growing"),
        (create_part_solid(12, 3.9, earlier=Earlier(12, 365, 2), prior_category="4B"), "4B", "growing solid part"),
        (create_facts(9, earlier=Earlier(9, 365, 4), prior_category="3"), "4B", "Subsolid before"),
        (create_facts(9, earlier=Earlier(11, 365, 0), prior_category="2"), "4B", "Subsolid before"),
        (create_facts(9, earlier=Earlier(9, 365, 9), prior_category="3"), "2", "no growth"),
        (create_facts(12, type="non-solid", earlier=Earlier(12, 365), prior_category="4B"), "4B", "proven benign"),
    ],
)
def test_lung_rads_against_a_prior(facts, category, row):
    advice = lung_rads(facts, REPEAT)
    assert advice.result == category
    assert row in advice.row


@pytest.mark.parametrize(
    ("rule", "facts", "patient", "missing"),
    [
        (brock, create_facts(9, spiculated=None), FIRST, "spiculation"),
        (brock, create_facts(9), replace(FIRST, nodule_count=None), "nodule count"),
        (mayo, create_facts(9, lobe=None), INCIDENTAL, "lobe"),
        (fleischner, create_facts(7), replace(INCIDENTAL, high_risk=None), "risk group"),
        (lung_rads, create_facts(7), REPEAT, "comparison with the prior scan"),
        (lung_rads, create_facts(9, earlier=Earlier(6)), REPEAT, "days since the prior scan"),
        (lung_rads, create_facts(9, earlier=Earlier(9, 365)), REPEAT, "previous category"),
        (lung_rads, create_part_solid(9, None), FIRST, "solid part"),
    ],
)
def test_a_missing_input_is_named_and_not_assumed(rule, facts, patient, missing):
    advice = rule(facts, patient)
    assert (advice.result, advice.missing) == (None, (missing,))


@pytest.mark.parametrize(
    ("earlier", "previous_category", "expected"),
    [
        (Earlier(9, 365, category="4A"), None, "3"),
        (Earlier(9, 365, category="4A"), "0", "3"),
        (Earlier(9, 365, category="4A"), "2", "2"),
        (Earlier(9, 365, category="4A"), 1, "2"),
        (Earlier(9, 365), "3", "2"),
        (Earlier(9, 365, category="4A"), "4B", "4B"),
        (Earlier(9, 365, category="4A", was_dominant=False), "4B", "3"),
        (Earlier(9, None, category="4A"), None, "4A"),
    ],
)
def test_a_stable_nodule_steps_down_from_the_stated_or_proposed_category(earlier, previous_category, expected):
    advice = lung_rads(create_facts(9, earlier=earlier), replace(REPEAT, previous_category=previous_category))
    assert advice.result == expected
    assert ("is proposed" in " ".join(advice.notes)) == (previous_category in (None, "0"))


def test_an_inconclusive_comparison_is_graded_by_size_and_not_as_new():
    advice = lung_rads(create_facts(7, comparison_inconclusive=True), REPEAT)
    assert advice.result == "3" and "new, it is 4A" in advice.notes[0]


@pytest.mark.parametrize("guideline", [None, *GUIDELINES])
@pytest.mark.parametrize("setting", [None, *SETTINGS])
def test_a_mass_gets_a_work_up_under_every_guideline_and_setting(guideline, setting):
    masses = [
        create_facts(64, 50),
        create_facts(30.1, 9, volume_mm3=1200),
        create_facts(40, spiculated=None),
        create_facts(40, earlier=Earlier(40, 730), prior_category="2"),
        create_facts(40, earlier=Earlier(40, 730)),
        create_facts(35, type="non-solid", volume_mm3=12000),
        create_part_solid(35, 5),
        create_part_solid(35, None),
    ]
    for history in (Patient(), INCIDENTAL, replace(INCIDENTAL, age=17, cancer="lung", immunosuppressed=True)):
        for facts in masses:
            advice = advise(facts, replace(history, guideline=guideline, setting=setting)).advice[0]
            assert "PET/CT, tissue sampling or referral" in advice.summary


@pytest.mark.parametrize(
    ("facts", "changes", "expected"),
    [
        (create_facts(7), {"cancer": "recent"}, "CT at about 3 months"),
        (create_facts(7), {"immunosuppressed": True}, "infection"),
        (create_facts(7), {"age": 30}, "case-by-case"),
        (create_facts(11), {"age": 30}, "CT at 3 months, PET/CT"),
        (create_facts(16), {"cancer": None}, "PET/CT, tissue sampling"),
        (create_facts(16), {"setting": "repeat-screen"}, "PET/CT, tissue sampling"),
        (create_facts(11, spiculated=True), {"setting": None}, "PET/CT, tissue sampling"),
    ],
)
def test_a_guideline_without_a_result_says_what_is_usually_done(facts, changes, expected):
    advice = advise(facts, replace(INCIDENTAL, **changes)).advice[0]
    assert advice.result is None and expected in advice.usual_practice


@pytest.mark.parametrize(
    ("facts", "changes", "reason"),
    [
        (create_facts(5.2, earlier=Earlier(3.2, 200)), {}, "grown"),
        (create_facts(20), {"cancer": "recent"}, "known cancer"),
    ],
)
def test_a_suspicious_nodule_outside_a_guideline_gets_a_work_up_with_the_reason(facts, changes, reason):
    advice = fleischner(facts, replace(INCIDENTAL, **changes))
    assert (advice.rule, advice.label) == ("Usual practice", "Work-up") and reason in advice.row


@pytest.mark.parametrize(
    ("facts", "category"),
    [
        (create_facts(9, earlier=Earlier(7, 200, uncertainty_mm=2.5), prior_category="3"), "3"),
        (create_facts(15, earlier=Earlier(14.8, 200, uncertainty_mm=1), prior_category="4A"), "4A"),
        (create_part_solid(12, 7, earlier=Earlier(12, 200, 5, solid_uncertainty_mm=2.5), prior_category="3"), "3"),
    ],
)
def test_a_rise_within_the_uncertainty_neither_raises_nor_lowers_a_category(facts, category):
    advice = lung_rads(facts, REPEAT)
    assert advice.result == category
    assert "it would be 4B" in advice.notes[0]


def test_fleischner_takes_no_rise_within_the_uncertainty_for_growth():
    advice = fleischner(create_facts(8, earlier=Earlier(5.8, 200, uncertainty_mm=2.5)), INCIDENTAL)
    assert advice.result.startswith("CT at 6–12") and "uncertainty" in " ".join(advice.notes)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("facts", "work_up"),
    [
        (create_part_solid(15, 8.5), True),
        (create_part_solid(15, 8.4), False),
        (create_facts(7, earlier=Earlier(7, 365, 0)), True),
        (create_facts(5, earlier=Earlier(9, 365, 2)), True),
        (create_facts(7, earlier=Earlier(7, 365, 7)), False),
        (create_part_solid(10, 3, earlier=Earlier(10, 365, 0)), True),
        (create_part_solid(14, 5, earlier=Earlier(10, 365, 3)), True),
        (create_part_solid(10, 4, earlier=Earlier(10, 365, 3)), False),
    ],
)
def test_fleischner_asks_for_work_up_of_a_large_new_or_growing_solid_part(facts, work_up, count):
    assert (
        fleischner(facts, replace(INCIDENTAL, nodule_count=count)).result == "PET/CT, biopsy or resection"
    ) == work_up


@pytest.fixture(scope="module")
def solid_nodule(phantom):
    return lc.assess_nodule(phantom.scan, phantom.nodules_lps[1])


def test_spiculation_raises_a_category_only_on_a_readers_confirmation(solid_nodule):
    predicted = replace(solid_nodule, long_axis_mm=7, short_axis_mm=7, type="solid", spiculated=True)
    category, *risks = advise(propose(predicted, "RUL"), FIRST).advice
    assert category.result == lung_rads(propose(predicted), FIRST).result == "3"
    assert "4X" in category.notes[0]
    for risk, smooth in zip(risks, advise(propose(predicted, "RUL", spiculated=False), FIRST).advice[1:], strict=True):
        assert smooth.result in risk.notes[-1]
    for guidance in (
        advise(propose(predicted), FIRST, confirmed=True),
        advise(propose(predicted, spiculated=True), FIRST),
        advise(propose(predicted.reviewed(spiculated=True)), FIRST),
    ):
        assert guidance.advice[0].result == "4X"


@settings(max_examples=200)
@given(st.integers(400, 2900), st.integers(0, 50))
def test_a_size_reads_the_same_wherever_it_is_shown(solid_nodule, hundredths, more):
    measured = replace(
        solid_nodule, long_axis_mm=(hundredths + more) / 100, short_axis_mm=hundredths / 100, type="solid"
    )
    guidance = advise(propose(measured, "RUL"), FIRST)
    category, brock_risk, mayo_risk = guidance.advice
    assert f"({measured.mean_diameter_mm:.1f} mm)" in category.row
    assert f"mean {measured.mean_diameter_mm:.1f} mm" in mayo_risk.row
    assert f"long axis {measured.long_axis_mm:.1f} mm" in brock_risk.row
    stored = measured.to_dict()
    assert (stored["long_axis_mm"], stored["mean_diameter_mm"]) == (guidance.facts.long_axis_mm, guidance.facts.mean_mm)


def test_the_setting_chooses_the_rule():
    rules = [advise(create_facts(7), patient).advice[0] for patient in (INCIDENTAL, FIRST, Patient())]
    assert [advice.rule for advice in rules[:2]] == ["Fleischner 2017", "Lung-RADS v2022"]
    assert rules[2].missing == ("setting",)


@pytest.mark.parametrize(
    ("volume_mm3", "earlier", "category"),
    [
        *((112, None, "2"), (113, None, "3"), (267, None, "3"), (268, None, "4A"), (1766, None, "4A")),
        *((1767, None, "4B"), (33, NEW, "2"), (34, NEW, "3"), (200, Earlier(7, 300, volume_mm3=70), "4A")),
    ],
)
def test_lung_rads_by_volume_keeps_to_the_tables_volumes_whatever_the_axes(volume_mm3, earlier, category):
    facts = Facts(7, 7, "solid", spiculated=False, earlier=earlier, volume_mm3=volume_mm3)
    patient = Patient(setting="repeat-screen" if earlier else "first-screen", guideline="lung-rads-volume")
    advice = advise(facts, patient).advice[0]
    assert (advice.rule, advice.result) == ("Lung-RADS v2022 by volume", category)


def test_lung_rads_by_volume_takes_the_solid_parts_volume_and_else_the_diameters():
    facts = Facts(14, 14, "part-solid", 9, spiculated=False, volume_mm3=1400, solid_volume_mm3=112)
    patient = Patient(setting="first-screen", guideline="lung-rads-volume")
    assert advise(facts, patient).advice[0].result == "3"
    without = advise(replace(facts, solid_volume_mm3=None), patient).advice[0]
    assert (without.rule, without.result) == ("Lung-RADS v2022", "4B") and "by diameter" in without.notes[0]
