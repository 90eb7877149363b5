"""The ILD paper's CNN and SVM."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from paper_references import compute_reference_features, extract_reference_network
from sklearn.svm import SVC

import lungcad_core as lc
from lungcad_core.ild.paper.classifiers import (
    NORMALISATIONS,
    Augmenter,
    PatternCnn,
    TextureSvm,
    extract_ten_crops,
    train_together,
)
from lungcad_core.ild.paper.methods import fit_each
from lungcad_core.ild.paper.network import PaperNetwork
from lungcad_core.ild.paper.texture import FEATURES, compute_texture_features
from lungcad_core.ild.rois import RoiSet
from lungcad_core.learning.classifier import Examples, Run
from lungcad_core.learning.model_file import write_model
from lungcad_core.learning.support_vectors import fit_svm, predict_svm_probabilities
from lungcad_core.patterns import CONSOLIDATION, NORMAL, RETICULAR
from lungcad_core.training.patterns.emphysema_patches import load_emphysema_patches


def make_examples(seed, count=40):
    dense = np.arange(count) % 2 == 1
    hu = np.random.default_rng(seed).normal(np.where(dense, 0, -850)[:, None, None], 40, (count, 30, 30))
    return Examples(hu.astype(np.int16), np.where(dense, "consolidation", "normal"), np.arange(count) // 4)


@pytest.fixture(scope="module", params=[PatternCnn, TextureSvm])
def model(request):
    return request.param.fit(make_examples(0), Run(effort=0.1))


def test_features_agree_with_scikit_image_on_real_patches(data):
    with np.load(data / "patterns/emphysema.npz") as arrays:
        rois = arrays["hu"][::14, :30, :30]
    actual = compute_texture_features(rois)
    assert actual.shape == (len(rois), len(FEATURES)) and len(FEATURES) == 22
    np.testing.assert_allclose(actual, list(map(compute_reference_features, rois)), rtol=1e-4, atol=1e-4)


@given(st.integers(0, 10**6), st.sampled_from([20, 30]), st.integers(-1000, 0), st.integers(60, 3000))
def test_features_agree_on_any_noise(seed, size, mean, sd):
    rois = np.random.default_rng(seed).normal(mean, sd, (2, size, size)).astype(np.int16)
    np.testing.assert_allclose(
        compute_texture_features(rois), list(map(compute_reference_features, rois)), rtol=1e-4, atol=1e-4
    )


def test_a_constant_roi_has_finite_features_and_padding_reads_as_air():
    padding, air, water = compute_texture_features(np.tile(np.int16([[[-3024]], [[-1024]], [[0]]]), (30, 30)))
    assert np.isfinite([air, water]).all() and (padding == air).all()


@pytest.mark.parametrize(("depth", "copies"), [(1, 1), (2, 1), (3, 2), (4, 1), (4, 3)])
def test_outputs_and_gradients_equal_those_of_a_plain_network(depth, copies):
    torch.manual_seed(0)
    network = PaperNetwork(6, NORMALISATIONS[depth], depth, copies).double().eval()
    with torch.no_grad():
        network.convolutions[0].weight.mul_(100)  # As after training: large enough for the normalisation to bite.
    crops = torch.randn(3, copies, 20, 20, dtype=torch.float64)
    actual = network(crops)
    actual.square().sum().backward()
    for copy in range(copies):
        plain = extract_reference_network(network, 6, depth, copy).double()
        expected = plain(crops[:, copy, None])
        expected.square().sum().backward()
        torch.testing.assert_close(actual[copy], expected.float(), rtol=1e-4, atol=1e-5)
        for candidate, other in zip(network.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(candidate.grad.chunk(copies)[copy], other.grad, rtol=1e-3, atol=1e-5)


def test_batches_are_standardised_crops_with_a_tenth_of_the_sd_as_noise():
    examples = replace(make_examples(0), images=np.tile(np.int16([[[-800]], [[0]]]), (20, 30, 30)))
    crops, targets = Augmenter([examples], torch.device("cpu")).sample_batch(np.random.default_rng(0))
    assert crops.shape == (20, 1, 20, 20)
    np.testing.assert_allclose(crops.mean((2, 3)), np.where(targets == 0, 1, -1), atol=0.025)
    np.testing.assert_allclose(crops.std((2, 3)), 0.1, rtol=0.2)


def test_ten_fixed_crops_are_corners_and_centre_with_their_mirror_images():
    crops = extract_ten_crops(np.arange(900).reshape(1, 30, 30))
    assert crops[:5, 0, 0].tolist() == [0, 10, 155, 300, 310]
    assert (crops[5:] == crops[:5, :, ::-1]).all()


def test_a_saved_model_classifies_new_rois_as_before(model, tmp_path):
    unseen = make_examples(1)
    model.save(tmp_path / "site.safetensors")
    loaded = lc.load_model(tmp_path / "site.safetensors", "ild")
    assert (loaded.classify(unseen.images) == unseen.labels).all()
    np.testing.assert_array_equal(loaded.probabilities(unseen.images), model.probabilities(unseen.images))
    np.testing.assert_allclose(loaded.probabilities(unseen.images).sum(1), 1, atol=1e-6)


def test_weights_that_do_not_fit_the_card_are_refused_on_loading(model, tmp_path):
    write_model(tmp_path / "odd.safetensors", replace(model.card, classes=("a", "b", "c")), model.arrays())
    with pytest.raises(lc.LungCADError, match="does not hold the weights"):
        lc.load_model(tmp_path / "odd.safetensors")


def test_a_sliding_window_maps_each_part_of_the_lung(model):
    hu = np.random.default_rng(0).normal(-850, 40, (1, 61, 100))
    hu[..., 50:] += 850
    lung = np.ones(hu.shape, bool)
    lung[:, :7] = False
    hu[:, :7] = 500  # The chest wall must not colour the lung beside it.
    scan = lc.Scan.from_array(hu, (0.7, 0.7, 1))
    labels = model.label_slices(scan.hu, lung, scan.pixel_mm)
    assert not labels[:, :7].any()
    assert (labels[:, 7:, :34] == NORMAL).all() and (labels[:, 7:, 66:] == CONSOLIDATION).all()
    assert lc.classify_roi(scan, scan.point_at((0, 30, 80)), model).pattern == "consolidation"
    assert 30 < lc.map_patterns(scan, lung, model=model).percent["consolidation"] < 70


def test_a_model_trained_at_a_fixed_pixel_size_resamples_its_input():
    def make_stripes(period_mm, pixel_mm, phase_mm=0, amplitude_hu=200):
        positions_mm = np.arange(96) * pixel_mm + phase_mm
        return np.tile(-600 + amplitude_hu * np.sin(2 * np.pi * positions_mm / period_mm), (96, 1)).astype(np.int16)

    rng = np.random.default_rng(0)
    periods_mm = np.tile([6, 12], 40)
    context = np.stack([make_stripes(mm, *rng.uniform((0.9, 0, 150), (1.1, 12, 250))) for mm in periods_mm])
    labels = np.where(periods_mm == 6, "reticular", "normal")
    rois = RoiSet(context, np.ones((80, 2)), labels, np.arange(80).astype(str), np.full(80, "A"))
    (model,) = fit_each("svm", [rois], Run())
    fine_pixels = make_stripes(6, 0.5)[None]  # Its period in pixels is that of the other class.
    assert model.classify(fine_pixels[:, :30, :30]) == "normal"
    assert model.card.classes[model.roi_probabilities(fine_pixels, np.full((1, 2), 0.5)).argmax()] == "reticular"
    pattern_map = model.label_slices(fine_pixels, np.ones(fine_pixels.shape, bool), (0.5, 0.5))
    assert pattern_map.all() and pattern_map[0, 48, 48] == RETICULAR


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_shallow_networks_learn_real_textures(data, depth):
    patches = load_emphysema_patches(data / "patterns/emphysema.npz")
    patches = patches.select_rows(np.isin(patches.labels, ["NT", "CL3", "PL"]))
    model = PatternCnn.fit(Examples(patches.hu, patches.labels, patches.patients), Run(effort=0.05), depth=depth)
    assert (model.classify(patches.hu) == patches.labels).mean() > (patches.labels == "NT").mean() + 0.1


def test_folds_trained_as_one_network_stay_independent():
    first = make_examples(0)
    opposite = replace(first, labels=first.labels[::-1])
    unseen = make_examples(1)
    card = PatternCnn.fit(first, Run(effort=0.001), depth=2).card
    weights = train_together([first, opposite], Run(effort=0.1), depth=2)
    models = [PatternCnn.from_arrays(card, arrays, torch.device("cpu")) for arrays in weights]
    assert [(candidate.classify(unseen.images) == unseen.labels).mean() for candidate in models] == [1, 0]
    assert models[0].features(unseen.images).shape == (40, 100)


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU")
def test_a_gpu_trains_several_folds():
    unseen = make_examples(9)
    for candidate in PatternCnn.fit_each([make_examples(seed) for seed in range(3)], Run(effort=0.2)):
        assert candidate.device.type != "cpu" and (candidate.classify(unseen.images) == unseen.labels).all()


@pytest.mark.parametrize("classes", [2, 4])
def test_the_stored_svm_decides_as_scikit_learn_does(classes):
    rng = np.random.default_rng(0)
    targets = np.arange(400) % classes
    features = rng.normal(targets[:, None], 0.8, (400, 3)) * (1, 100, 0.01)
    arrays = fit_svm(features[:200], targets[:200], np.arange(200) // 5)
    scaled = (features - features[:200].mean(0)) / features[:200].std(0)
    expected = SVC(C=arrays["penalty"][0], gamma=arrays["gamma"][0]).fit(scaled[:200], targets[:200])
    assert (predict_svm_probabilities(arrays, features[200:]).argmax(1) == expected.predict(scaled[200:])).mean() > 0.99


def test_one_class_or_another_image_size_gets_a_message():
    examples = make_examples(0)
    with pytest.raises(lc.LungCADError, match="two classes"):
        TextureSvm.fit(replace(examples, labels=np.full(40, "normal")))
    with pytest.raises(lc.LungCADError, match=r"\[n, 30, 30\]"):
        PatternCnn.fit(replace(examples, images=examples.images[:, :20]))
