"""The training loop, model files and evaluation that all models share."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import lungcad_core as lc
from lungcad_core.learning import evaluation, loop
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.model_file import WEIGHTS, find_model, list_shipped_models, read_model, write_model
from lungcad_core.learning.networks import UNet, prepare_for_inference


class TrainingInterruptedError(Exception):
    pass


def train_small_network(seed=0, stop_at=2.0, checkpoint=None):
    """A small network trained to copy its input, and its loss at each step."""
    torch.manual_seed(0)
    network = UNet(1, 1, (16, 16))
    losses = []

    def compute_batch_loss(rng):
        images = torch.randn(2, 1, 8, 8) * rng.uniform(0.9, 1.1)
        losses.append((network(images) - images).square().mean())
        return losses[-1]

    def progress(fraction, message):
        if fraction >= stop_at:
            raise TrainingInterruptedError

    loop.run_training_loop(
        network, compute_batch_loss, loop.Schedule(40, 0.02, seed=seed), checkpoint=checkpoint, progress=progress
    )
    return network, [loss.item() for loss in losses]


def has_same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_training_learns_and_a_resumed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    uninterrupted, losses = train_small_network()
    assert np.mean(losses[-8:]) < 0.5 * np.mean(losses[:8])
    with pytest.raises(TrainingInterruptedError):
        train_small_network(stop_at=0.5, checkpoint=tmp_path / "state")
    resumed, resumed_losses = train_small_network(checkpoint=tmp_path / "state")
    assert len(resumed_losses) == 20 and has_same_weights(uninterrupted, resumed)
    assert not has_same_weights(uninterrupted, train_small_network(seed=1)[0])
    with pytest.raises(lc.LungCADError, match="other settings"):
        train_small_network(seed=1, checkpoint=tmp_path / "state")


def test_a_time_limit_compresses_the_schedule(monkeypatch):
    network = torch.nn.Linear(1, 1)
    fractions = []
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: len(fractions)))  # One second for each step.
    step_count = loop.run_training_loop(
        network,
        lambda rng: network(torch.ones(1)).square().sum(),
        loop.Schedule(10**6, time_limit_s=10),
        progress=lambda fraction, message: fractions.append(fraction),
    )
    assert step_count == 11 and fractions[5] == 0.5 and fractions[-1] == 1


def test_a_3d_network_prepared_for_inference_keeps_its_outputs():
    network = UNet(1, 2, (8, 16), dims=3).eval()
    images = torch.randn(1, 1, 8, 8, 8)
    assert torch.allclose(prepare_for_inference(network)(images), network(images), atol=1e-4)


def test_folding_batch_normalisation_keeps_the_outputs():
    network = train_small_network()[0]
    images = torch.randn(1, 1, 8, 8)
    assert torch.allclose(prepare_for_inference(network)(images), network(images), atol=1e-4)


def test_a_missing_device_is_named():
    absent = "mps" if torch.cuda.is_available() else "cuda"
    with pytest.raises(lc.LungCADError, match=absent):
        choose_device(absent)


def test_a_failing_gpu_is_not_blamed_on_the_weights(monkeypatch, tmp_path):
    absent, backend = ("mps", torch.backends.mps) if torch.cuda.is_available() else ("cuda", torch.cuda)
    monkeypatch.setattr(backend, "is_available", lambda: True)
    with pytest.raises(lc.LungCADError, match=f"{absent} device failed") as caught:
        lc.load_model("nodule", device=absent)
    assert caught.value.detail and caught.value.detail not in caught.value.message
    write_model(tmp_path / "Doe.safetensors", read_model(find_model("ild"))[0], {"x": np.zeros(3)})
    with pytest.raises(lc.LungCADError, match="does not hold the weights") as caught:
        lc.load_model(tmp_path / "Doe.safetensors", device=absent)
    assert "Doe" in str(caught.value) and "Doe" not in caught.value.message


def test_each_seed_gives_other_folds_though_no_two_patients_are_alike():
    patients = np.arange(12).repeat(np.arange(10, 22))
    folds = [evaluation.assign_patient_folds(patients, patients % 2, 3, seed) for seed in range(5)]
    assert len({tuple(assignment == assignment[0]) for assignment in folds}) > 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", ["abcde", "aaaab", "aaaaa"])
def test_five_patients_fill_five_folds_whatever_their_classes(labels):
    assert sorted(evaluation.assign_patient_folds(np.arange(5), np.array(list(labels)))) == [0, 1, 2, 3, 4]


@given(st.integers(0, 1000), st.integers(2, 5))
def test_folds_never_split_a_patient_and_are_all_used(seed, count):
    rng = np.random.default_rng(seed)
    patients = rng.integers(25, size=120)
    labels = rng.integers(3, size=120)
    folds = evaluation.assign_patient_folds(patients, labels, count, seed)
    assert len(set(zip(patients, folds, strict=True))) == len(set(patients))
    assert np.bincount(folds).min() > 60 / count and folds.max() == count - 1


@given(st.integers(0, 1000))
def test_statistics_agree_with_scikit_learn(seed):
    first, second = np.random.default_rng(seed).integers(3, size=(2, 80))
    assert evaluation.compute_auc(first > 0, second) == pytest.approx(roc_auc_score(first > 0, second))
    assert evaluation.compute_weighted_kappa(first, second) == pytest.approx(
        cohen_kappa_score(first, second, weights="quadratic")
    )


def test_repeating_a_patients_samples_does_not_narrow_the_interval():
    values = np.random.default_rng(0).random(30)
    patients = np.arange(30)
    once = evaluation.estimate_metric("mean", np.mean, patients, values)
    repeated = evaluation.estimate_metric("mean", np.mean, patients.repeat(10), values.repeat(10))
    assert once.interval[0] < once.value < once.interval[1]
    assert repeated.interval == pytest.approx(once.interval)


def test_shipped_models_are_small_and_carry_their_evidence(lungcad):
    assert sum(path.stat().st_size for path in WEIGHTS.iterdir()) <= 25e6
    for card in list_shipped_models():
        assert card.training_data and card.credits and card.figures, card.name
        assert lc.load_model(card.name).card == card
    assert "AUC, clear" in lungcad("models", "nodule")
    assert {"nodule", "ild", "lungs", "lobes"} <= {card["name"] for card in lungcad("models", "--json")["models"]}


@given(st.floats(0, 0.999), st.booleans())
def test_a_damaged_model_file_is_refused(tmp_path_factory, position, cut):
    content = bytearray(find_model("ild").read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    if cut:
        del content[int(position * len(content)) :]
    else:
        content[header + int(position * (len(content) - header))] ^= 0x40
    path = tmp_path_factory.mktemp("model") / "damaged.safetensors"
    path.write_bytes(content)
    with pytest.raises(lc.LungCADError, match=r"damaged\.safetensors"):
        lc.load_model(path)


def test_a_changed_card_is_refused(tmp_path):
    path = tmp_path / "changed.safetensors"
    path.write_bytes(find_model("ild").read_bytes().replace(b"reticular", b"reticulas", 1))
    with pytest.raises(lc.LungCADError, match="damaged"):
        lc.load_model(path)


def test_newer_foreign_and_mismatched_files_are_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    arrays = {"x": np.zeros(3)}
    for metadata, message in ((None, "not a LungCAD model"), ({"lungcad_model": "2", "card": json.dumps({})}, "newer")):
        safetensors.numpy.save_file(arrays, path, metadata)
        with pytest.raises(lc.LungCADError, match=message):
            lc.load_model(path)
    write_model(path, read_model(find_model("ild"))[0], arrays)
    with pytest.raises(lc.LungCADError, match="does not hold the weights"):
        lc.load_model(path)
    with pytest.raises(lc.LungCADError, match="Choose one for nodule"):
        lc.load_model("ild", "nodule")
