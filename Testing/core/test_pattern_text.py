"""The report's sentences on patterns, from stored results."""

import json
from pathlib import Path

import pytest

from lungcad_core.ild.pattern_text import format_pattern_findings, format_pattern_impression
from lungcad_core.patterns import PATTERNS


def build_patterns(percent, prior_percent=None, **entries):
    percent = dict.fromkeys(PATTERNS, 0.0) | percent | {"normal": 100 - sum(percent.values())}
    lungs = {"volume_ml": 5000, "percent": percent, "laa950_percent": 13.0, "normalised_laa950_percent": 5.0}
    if prior_percent is not None:
        changes = {name: {"before": prior_percent.get(name, 0.0), "now": now} for name, now in percent.items()}
        entries["change"] = {"regions": {"lungs": changes}}
    return {"percent": percent, "regions": {"lungs": lungs}} | entries


def test_a_mapped_share_below_laa950_is_explained_too():
    (_, line) = format_pattern_findings(build_patterns({"emphysema": 3.0}))
    assert "marks 3% of the lungs, since it leaves out" in line


def test_emphysema_has_one_figure_in_the_impression_and_the_map_is_explained():
    patterns = build_patterns(
        {"emphysema": 37.0}, distribution={"emphysema": {"axial": "central", "craniocaudal": "upper"}}
    )
    assert format_pattern_impression(patterns) == [
        "Emphysema, with 5.0% of the lungs below -950 HU (LAA-950), upper-zone predominant."
    ]
    parenchyma, emphysema = format_pattern_findings(patterns)
    assert "5.0% normalised to a soft kernel, and 13.0% as reconstructed." in parenchyma
    assert "marks 37% of the lungs, since" in emphysema


def test_fibrosis_is_one_extent_with_its_distribution_honeycombing_and_change():
    distribution = {"fibrosis": {"axial": "peripheral", "craniocaudal": "lower"}}
    patterns = build_patterns({"reticular": 9.0, "honeycombing": 3.0}, {"reticular": 8.5}, distribution=distribution)
    assert format_pattern_impression(patterns) == [
        "Fibrotic pattern in 12.0% of the lungs, mostly peripheral and lower-zone predominant; 25% of it is "
        "honeycombing and the rest reticulation. Its extent has increased from 8.5% on the prior."
    ]
    assert format_pattern_findings(patterns)[-1] == "Since the prior: fibrotic pattern from 8.5% to 12.0%."


@pytest.mark.parametrize(
    ("percent", "expected"),
    [
        ({"reticular": 0.6, "honeycombing": 0.6}, "Fibrotic pattern in 1.2% of the lungs; 50% of it is honeycombing"),
        ({"reticular": 2.0}, "it is reticulation, without honeycombing."),
        ({"reticular": 0.9, "ground_glass": 0.9}, "No abnormal pattern in 1% or more of the lungs."),
    ],
)
def test_the_reporting_threshold_applies_to_fibrosis_as_a_whole(percent, expected):
    (line,) = format_pattern_impression(build_patterns(percent))
    assert expected in line


def test_the_caveat_on_masses_stays_until_lesions_have_been_looked_for():
    caveat = "A mass can read as consolidation"
    assert caveat in format_pattern_impression(build_patterns({"consolidation": 4.0}))[0]
    assert caveat not in format_pattern_impression(build_patterns({"consolidation": 4.0}, excluded_lesion_count=0))[0]


def test_a_result_of_the_first_release_is_described_with_its_raw_densitometry():
    patterns = json.loads((Path(__file__).parents[1] / "released/results/result.json").read_text())["patterns"]
    assert f"(LAA-950): {patterns['regions']['lungs']['laa950_percent']:.1f}%." in format_pattern_findings(patterns)[0]
    assert any(line.startswith("Fibrotic pattern") for line in format_pattern_impression(patterns))
