"""`lungcad evaluate ild`, `lungcad train ild`, and the running of folds."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from dask_cluster import start_cluster, wait_until
from scipy import stats

import lungcad_core as lc
from lungcad_core.ild.paper import experiment
from lungcad_core.ild.paper.experiment import evaluate_patterns
from lungcad_core.ild.paper.training import train_pattern_model
from lungcad_core.ild.rois import RoiSet
from lungcad_core.ild.simulated_rois import simulated_rois
from lungcad_core.imaging.scan import ScanDetails
from lungcad_core.learning.cross_validation import Compute, compare_folds
from lungcad_core.output_staging import stage_output_directory

LOCAL = Compute(jobs=1)
ODD_NAME = "=1+1 <b>$x^$"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LUNGCAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def rois():
    return simulated_rois(120)


@pytest.fixture(scope="module")
def collection(rois, tmp_path_factory):
    path = tmp_path_factory.mktemp("collection") / "site.lungcad"
    with lc.RoiCollection.open(path, create=True) as site, site.transaction():
        for context, label, patient, scanner in zip(
            rois.context, rois.labels, rois.patients, rois.scanners, strict=True
        ):
            details = ScanDetails(patient_id=patient, scanner=ODD_NAME if scanner.endswith("A") else "B")
            scan = replace(lc.Scan.from_array(context, (0.7, 0.7, 1)), details=details)
            roi_id = site.add(scan, scan.point_at((0, 48, 48)), "RUL")
            for reader in "AB":
                site.label(roi_id, reader, str(label))
    return path


def test_a_collection_gives_all_five_designs_and_every_table(lungcad, collection, tmp_path):
    options = ("--folds", 2, "--repeats", 1, "--effort", 0.001, "--depth-study", "--ten-crops", "--jobs", 1)
    result = lungcad("evaluate", "ild", collection, "--methods", "cnn, SVM", *options, "--out", tmp_path, "--json")
    assert [design["kind"] for design in result["designs"].values()] == ["intra"] * 2 + ["integrated"] + ["inter"] * 2
    whole = result["designs"]["integrated"]
    svm = whole["methods"]["svm"]
    assert svm["mean"] > 3 * whole["commonest_class"] and len(svm["accuracies"]) == 2
    assert np.sum(svm["confusion"]) == 120 and np.trace(svm["confusion"]) / 120 == pytest.approx(svm["pooled"])
    assert whole["comparisons"]["cnn - svm"]["p_corrected"] > whole["comparisons"]["cnn - svm"]["p_unpaired"]
    assert result["ten_crops"]["integrated"]["methods"]["svm"]["accuracies"] != svm["accuracies"]
    assert result["depths"]["4"]["accuracies"] == whole["methods"]["cnn"]["accuracies"]
    assert len(result["depths"]) == len(result["depths"]["1"]["error_rates"]) == 4
    loss = result["degradation"]["integrated to inter"]["methods"]["svm"]
    assert loss["rate"]["mean"] == pytest.approx(1 - loss["to"]["mean"] / svm["mean"], abs=0.02)
    assert json.loads((tmp_path / "result.json").read_bytes()) == result
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<b>$" not in page and "&lt;b&gt;$" in page and page.count("data:image/png") == 6
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        assert {row["study"] for row in csv.DictReader(file)} == {"designs", "ten_crops", "depths", "degradation"}
    assert not list(tmp_path.rglob("*.npz"))


def test_a_patient_is_never_on_both_sides_unless_asked():
    # Each patient, seen on both scanners, has a texture of their own and a label that has nothing to do with it.
    rng = np.random.default_rng(0)
    patients = np.arange(160) // 20
    context = rng.normal(-900, 20 * 1.6 ** patients[:, None, None], (160, 96, 96)).astype(np.int16)
    labels = np.where(patients % 2, "odd", "even")
    scanners = np.tile(["A", "B"], 80)
    rois = RoiSet(context, np.full((160, 2), 0.7), labels, patients.astype(str), scanners)
    by_patient, by_roi = (
        evaluate_patterns(rois, ["svm"], folds=4, repeats=1, by_roi=by_roi, compute=LOCAL) for by_roi in (False, True)
    )
    for name in ("integrated", "inter: A to B"):
        honest, leaky = (result["designs"][name]["methods"]["svm"]["mean"] for result in (by_patient, by_roi))
        assert honest < 0.62 and leaky > honest + 0.2
    assert any("flatters" in note for note in by_roi["notes"])


def test_designs_follow_the_chosen_groups_and_count_the_proposals(rois):
    patient_indices = np.unique(rois.patients, return_inverse=True)[1]
    proposals = np.where(np.arange(120) < 30, "pattern", "")
    rois = replace(rois, kernels=np.where(patient_indices % 2, "sharp", "soft"), proposals=proposals)
    result = evaluate_patterns(rois, ["svm"], folds=2, repeats=1, group_by="kernel", compute=LOCAL)
    assert {"intra: sharp", "inter: sharp to soft"} < result["designs"].keys()
    assert np.sum(result["designs"]["intra: sharp"]["methods"]["svm"]["confusion"]) == (rois.kernels == "sharp").sum()
    assert result["selection"].startswith("30 of 120 ROIs were proposed")


def test_real_patches_have_one_scanner_and_their_own_classes(lungcad, data, cache):
    result = lungcad("evaluate", "ild", data, "--methods", "svm", "--folds", 2, "--repeats", 1, "--jobs", 1, "--json")
    ((name, design),) = result["designs"].items()
    assert name.startswith("intra") and result["classes"] == ["CL1", "CL2", "CL3", "NT", "PL", "PS"]
    assert design["methods"]["svm"]["interval"][0] > design["commonest_class"] + 0.15
    assert not result["simulated"] and "one scanner" in result["notes"][0]
    assert not list(cache.rglob("*.*"))


def test_too_little_data_gets_a_message_or_the_possible_designs(rois, lungcad):
    with pytest.raises(lc.LungCADError, match="5 folds need 5 patients, and there are 3"):
        evaluate_patterns(rois.select_rows(np.arange(15)))
    with pytest.raises(lc.LungCADError, match="only: normal"):
        evaluate_patterns(rois.select_rows(rois.labels == "normal"))
    uneven = rois.select_rows((np.arange(120) < 65) & (rois.labels != "reticular"))
    result = evaluate_patterns(uneven, ["svm"], folds=2, repeats=2, compute=LOCAL)
    svm = result["designs"]["integrated"]["methods"]["svm"]
    assert len(svm["accuracies"]) == 4 and np.sum(svm["confusion"]) == 2 * len(uneven)
    assert list(result["designs"]) == ["intra: simulated A", "integrated"]
    assert "reticular" in result["notes"][0] and "simulated B" in result["notes"][1]
    assert "--simulated" in lungcad("evaluate", "ild", fails=True)
    with pytest.raises(lc.LungCADError, match="Choose from: lungcad, cnn, svm"):
        evaluate_patterns(rois, ["dbn"])


def test_an_interrupted_experiment_resumes_but_not_on_other_data(rois, monkeypatch):
    def run(rois, progress=lambda *_: None):
        return evaluate_patterns(rois, ["svm"], folds=2, repeats=1, compute=replace(LOCAL, progress=progress))

    def raise_interrupt(fraction, message):
        if fraction > 0.6:
            raise KeyboardInterrupt

    expected = run(rois)
    trained = []
    fit_each = experiment.fit_each
    with pytest.raises(KeyboardInterrupt):
        run(rois, raise_interrupt)
    monkeypatch.setattr(experiment, "fit_each", lambda *arguments: trained.append(1) or fit_each(*arguments))
    run(replace(rois, context=rois.context + 1))
    assert len(trained) == 6
    assert run(rois) == expected and len(trained) == 8


def test_a_cluster_that_loses_a_worker_gives_the_local_result(rois, tmp_path):
    rois = rois.select_rows(rois.scanners == rois.scanners[0])
    settings = {"folds": 2, "repeats": 2, "effort": 0.003}
    with start_cluster(tmp_path) as (address, workers):

        def kill_first_worker(fraction, message):
            if fraction > 0.2:
                workers[0].kill()

        remote = evaluate_patterns(rois, **settings, compute=Compute(scheduler=address, progress=kill_first_worker))
        wait_until(lambda: workers[0].poll() is not None)
    assert remote == evaluate_patterns(rois, **settings, compute=LOCAL)


def test_the_corrected_test_widens_the_paired_one_by_the_overlap():
    first, second = np.random.default_rng(0).normal([[0.9], [0.89]], 0.02, (2, 100))
    result = compare_folds(first, second, folds=5)
    t = stats.ttest_rel(first, second).statistic / np.sqrt(1 + 100 / 4)
    assert result["p_corrected"] == pytest.approx(2 * stats.t.sf(abs(t), 99))
    assert result["p_unpaired"] < 0.01 < 0.05 < result["p_corrected"]
    assert compare_folds(np.ones(5), np.ones(5), 5) == {"difference": 0, "p_unpaired": None, "p_corrected": None}


@pytest.mark.parametrize("method", ["lungcad", "cnn", "svm"])
def test_training_reports_cross_validation_beside_the_starter(lungcad, collection, rois, tmp_path, method):
    out = tmp_path / "ours.safetensors"
    printed = lungcad(
        "train", "ild", collection, "--method", method, "--folds", 2, "--effort", 0.02, "--out", out, "--json"
    )
    report = printed["cross_validation"]
    model = lc.load_model(out, "ild")
    assert model.card.settings["cross_validation"] == report and model.card.name == "ours"
    assert model.card.method == (lc.load_model("ild").card.method if method == "lungcad" else method)
    for scored in (report["model"], report["starter"]):
        assert np.sum(scored["confusion"], 1).tolist() == [20] * 6
        assert np.trace(scored["confusion"]) / 120 == pytest.approx(scored["accuracy"])
    assert report["starter"]["accuracy"] > 2 * report["commonest_class"]
    assert model.roi_probabilities(rois.context[:2], rois.pixel_mm[:2]).shape == (2, 6)


def test_one_patient_trains_a_model_that_says_it_is_unchecked(rois, tmp_path):
    fractions = []
    card = train_pattern_model(
        rois.select_rows(np.arange(5)), tmp_path / "one", "svm", progress=lambda f, _: fractions.append(f)
    )
    assert card.settings["cross_validation"]["model"] is None and card.checked_on.startswith("Not checked")
    assert card.class_evidence and not set(card.class_evidence) & set(card.classes)
    assert fractions == sorted(fractions) and fractions[-1] == 1


def test_training_never_overwrites_the_collection(lungcad, collection):
    assert "would replace" in lungcad("train", "ild", collection, "--out", collection, fails=True)


def test_training_replaces_a_model_but_another_file_only_when_told(lungcad, collection, tmp_path):
    out = tmp_path / "labels.csv"
    out.write_text("mine")
    for command in (("lobes", tmp_path), ("ild", collection)):
        assert "--overwrite" in lungcad("train", *command, "--out", out, fails=True) and out.read_text() == "mine"
    command = ("train", "ild", collection, "--method", "svm", "--folds", 2, "--out", out, "--json")
    assert lungcad(*command, "--overwrite")["version"] != lungcad(*command, "--seed", 1)["version"]


def test_an_experiment_replaces_only_an_unedited_experiment(lungcad, collection, tmp_path):
    options = ("--methods", "svm", "--folds", 2, "--repeats", 1, "--jobs", 1, "--out", tmp_path)
    command = ("evaluate", "ild", collection, *options)
    table = tmp_path / "results.csv"
    with stage_output_directory(tmp_path) as stage:
        (stage / "result.json").write_text('{"nodules": []}')
    assert "not an experiment's" in lungcad(*command, fails=True) and not (tmp_path / "folds").exists()
    lungcad(*command, "--overwrite")
    lungcad(*command)
    table.write_text("edited")
    assert "results.csv" in lungcad(*command, fails=True) and table.read_text() == "edited"
