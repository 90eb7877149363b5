"""A site's model is recommended only if it wins, and a class keeps its caveat until it has been checked."""

from dataclasses import replace

import numpy as np

import lungcad_core as lc
from lungcad_core.ild import site_check
from lungcad_core.ild.paper.training import train_pattern_model
from lungcad_core.ild.simulated_rois import simulated_rois


def test_only_a_clear_win_is_recommended():
    rois = simulated_rois(60)
    wrong_labels = np.roll(rois.labels, 1)
    one_patient_wrong = np.where(rois.patients == rois.patients[0], "x", rois.labels)
    assert site_check.compare_with_starter(rois, rois.labels, wrong_labels).recommended
    assert not site_check.compare_with_starter(rois, wrong_labels, rois.labels).recommended
    assert not site_check.compare_with_starter(rois, rois.labels, one_patient_wrong).recommended
    assert not site_check.compare_with_starter(
        rois.select_rows(np.arange(10)), rois.labels[:10], wrong_labels[:10]
    ).recommended


def test_only_enough_real_labels_that_are_read_right_lift_a_caveat():
    simulated = replace(simulated_rois(40), labels=np.full(40, "reticular"))
    real = replace(simulated, scanners=np.full(40, "ours"))
    before = {"reticular": "Unchecked.", "normal": "Unchecked."}

    def find_unchecked_classes(rois, predictions):
        return {
            name
            for name, text in site_check.build_class_evidence(rois, predictions, before)[0].items()
            if "Unchecked" in text
        }

    assert find_unchecked_classes(real, real.labels) == {"normal"}
    for rois, predictions in (
        (simulated, real.labels),
        (real, np.full(40, "normal")),
        (real.select_rows(np.arange(18)), real.labels[:18]),
    ):
        assert find_unchecked_classes(rois, predictions) == set(before)


def test_a_few_rois_change_neither_the_map_nor_the_caveat(phantom, tmp_path):
    rois = simulated_rois(54, 3)
    rois = replace(rois, patients=np.full(54, "one")).select_rows(np.isin(rois.labels, ["reticular", "ground_glass"]))
    card = train_pattern_model(rois, tmp_path / "site.safetensors", effort=0.5)
    scan = replace(phantom.scan, hu=phantom.scan.hu[::8], origins_lps=phantom.scan.origins_lps[::8])
    before, after = (lc.map_patterns(scan, model=model) for model in ("ild", tmp_path / "site.safetensors"))
    assert max(abs(after.percent[name] - percent) for name, percent in before.percent.items()) < 2
    assert not site_check.get_verdict(card).recommended
    assert "no expert-labelled check" in after.model["class_evidence"]["reticular"]
    assert "no expert-labelled check" in after.model["checked_on"]
