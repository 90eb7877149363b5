"""The nodule paper's four methods, and `lungcad evaluate nodule`."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.feature import local_binary_pattern

import lungcad_core as lc
from lungcad_core.learning.classifier import Run
from lungcad_core.learning.cross_validation import Compute
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.nodule.paper import experiment
from lungcad_core.nodule.paper.classifiers import PAPER_METHODS
from lungcad_core.nodule.paper.descriptors import (
    compute_hurst_coefficients,
    compute_sift_descriptors,
    compute_uniform_patterns,
)
from lungcad_core.nodule.paper.lidc_folds import get_shipped_fold
from lungcad_core.nodule.paper.networks import BoltzmannMachine
from lungcad_core.nodule.paper.rois import extract_nodule_roi, normalise_intensity
from lungcad_core.tables import write_table

HERE = Compute(jobs=1)
NOISE = np.random.default_rng(0).normal(size=(8, 32, 32))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LUNGCAD_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def nodules(data):
    return NoduleSet.load(data)


def save_nodule_set(nodules, directory):
    """The nodules as a data folder of their own, without volumes."""
    write_table(
        directory / "nodules.csv", [{k: str(v[row]) for k, v in nodules.columns.items()} for row in range(len(nodules))]
    )
    np.savez(directory / "slices.npz", hu=nodules.hu, votes=nodules.votes, nodule_id=nodules.columns["nodule_id"])
    return directory


def test_hurst_is_one_on_a_ramp_and_zero_on_noise_or_a_constant():
    ramp = np.indices((32, 32)).sum(0)[None].astype(float)
    np.testing.assert_allclose(compute_hurst_coefficients(ramp), np.ones((1, 5)), atol=1e-6)
    np.testing.assert_allclose(compute_hurst_coefficients(NOISE).mean(0), 0, atol=0.03)
    np.testing.assert_allclose(compute_hurst_coefficients(ramp * 0), 0, atol=1e-9)


@pytest.mark.parametrize("radius", [1, 3])
def test_local_binary_patterns_agree_with_scikit_image(radius):
    images = (NOISE * 1e6).astype(int)
    expected = np.array([local_binary_pattern(image, 8, radius, "uniform") for image in images])
    assert (compute_uniform_patterns(images.astype(float), radius) == expected[:, radius:-radius, radius:-radius]).all()


def test_sift_knows_a_picture_after_a_turn_and_a_change_of_contrast():
    # The slope gives each picture one main direction.
    images = ndimage.gaussian_filter(NOISE, (0, 2, 2)) + 0.05 * np.arange(32)
    turned = 3 * ndimage.rotate(images, 50, (1, 2), reshape=False, mode="reflect") + 1
    correlation = compute_sift_descriptors(images) @ compute_sift_descriptors(turned).T
    assert compute_sift_descriptors(images).shape == (8, 128) and (correlation.argmax(1) == np.arange(8)).sum() >= 7
    assert np.isfinite(compute_sift_descriptors(images * 0)).all()


def test_an_roi_is_centred_on_the_outline_and_square_in_millimetres():
    rows, columns = np.indices((60, 120))
    disc = np.hypot(rows - 20, (columns - 70) / 2) < 7
    roi = extract_nodule_roi(np.where(disc, 0, -900), disc, (1.0, 0.5)) > -450
    assert roi.shape == (32, 32) and np.allclose(np.argwhere(roi).mean(0), 15.5, atol=0.2)
    assert abs(roi.any(0).sum() - roi.any(1).sum()) <= 2 and roi.any(0).sum() == pytest.approx(32 * 14 / 30, abs=2)


def test_contrastive_divergence_learns_to_reconstruct_real_slices(nodules):
    rois, rows = experiment.extract_slice_rois(nodules.select_rows(np.arange(60)))
    assert rows[:60].tolist() == list(range(60)) and len(rows) > 100
    visible = torch.from_numpy(normalise_intensity(rois)).flatten(1)
    torch.manual_seed(0)
    machine = BoltzmannMachine(torch.nn.Linear(1024, 128), visible)
    machine.train_weights(visible, Run(effort=0.4))
    assert (machine.reconstruct_visible(visible) - visible).square().mean() < 0.75 * visible.var(0).mean()


def test_each_method_beats_chance_on_held_out_patients(lungcad, nodules, tmp_path):
    directory = save_nodule_set(nodules.select_rows(np.arange(0, len(nodules), 4)), tmp_path)
    options = ("--folds", 2, "--effort", 0.15, "--jobs", 1, "--out", tmp_path / "out", "--json")
    result = lungcad("evaluate", "nodule", directory, "--methods", ",".join(PAPER_METHODS), *options)
    assert list(result["methods"]) == list(PAPER_METHODS) and result["baseline"]["auc"] > 0.85
    for row in result["methods"].values():
        assert 0.55 < row["intervals"]["auc"][0] < row["auc"] < row["intervals"]["auc"][1] < 0.97
        assert row["sensitivity"] + row["specificity"] > 1.15
    assert "data:image/png" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert len((tmp_path / "out/results.csv").read_text(encoding="utf-8").splitlines()) == 6


def test_leaving_one_out_leaves_out_every_slice_of_a_patient(nodules, monkeypatch):
    few = nodules.select_rows(np.arange(40))
    seen = []
    examples_of = experiment.select_examples
    monkeypatch.setattr(
        experiment, "select_examples", lambda *arguments: seen.append(examples_of(*arguments)) or seen[-1]
    )
    result = experiment.evaluate_nodules(few, ["fractal-svm"], leave_one_out=True, compute=HERE)
    patients = set(few.patients[few.task("all")[0]])
    assert result["folds"] == len(patients)
    assert [patients - set(examples.patients) for examples in seen] == [{patient} for patient in sorted(patients)]


def test_the_default_model_is_scored_by_members_that_never_saw_the_patient(nodules, monkeypatch):
    assert [get_shipped_fold(patient) for patient in nodules.patients] == nodules.get_numeric_column("fold").tolist()
    assert get_shipped_fold("LIDC-IDRI-0003") is get_shipped_fold("LIDC-IDRI-9999") is get_shipped_fold("0011") is None
    few = nodules.select_rows(np.flatnonzero(nodules.get_numeric_column("fold") == 1)[:40:2])
    asked = []
    model_class = type(lc.load_model("nodule"))
    select_member = model_class.select_member
    few.columns["fold"] = np.full(len(few), "4")  # The table's own folds must not choose the member.
    monkeypatch.setattr(
        model_class, "select_member", lambda model, fold: asked.append(fold) or select_member(model, fold)
    )
    result = experiment.evaluate_nodules(few, ["lungcad"], compute=HERE)
    assert asked == [1] and result["methods"]["lungcad"]["auc"] > 0.6


def test_too_few_patients_or_a_patient_in_two_folds_gets_a_message(nodules):
    with pytest.raises(lc.LungCADError, match="two patients"):
        experiment.evaluate_nodules(nodules.select_rows(~nodules.task("all")[1]))
    mixed = nodules.select_rows(np.arange(100))
    mixed.columns["fold"] = (np.arange(100) % 2).astype(str)
    with pytest.raises(lc.LungCADError, match="in two folds"):
        experiment.evaluate_nodules(mixed)


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_a_shipped_model_changes_only_the_suspicion(method, series, series_nodules):
    point = series_nodules[0]["point_lps"]
    default = lc.assess_nodule(series, point)
    expected = lc.assess_nodule(series, point, method)
    assert (expected.long_axis_mm, expected.type, expected.spiculated) == (
        default.long_axis_mm,
        default.type,
        default.spiculated,
    )
    assert expected.suspicion != default.suspicion and expected.model["name"] == method
    assert 0 < expected.suspicion_range[0] <= expected.suspicion <= expected.suspicion_range[1] < 1


def test_a_trained_model_is_calibrated_and_serves_a_click(lungcad, nodules, series, series_nodules, tmp_path):
    directory = save_nodule_set(nodules.select_rows(np.arange(0, len(nodules), 5)), tmp_path)
    out = tmp_path / "mine.safetensors"
    card = lungcad("train", "nodule", directory, "--method", "sift-lbp-knn", "--out", out, "--json")
    assert card["settings"]["calibration"][0] > 0 and "default model" in card["summary"]
    assert lc.assess_nodule(series, series_nodules[0]["point_lps"], out).suspicion > 0.5
