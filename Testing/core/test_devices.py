"""Device placement on a simulated GPU, and bfloat16 against float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from simulated_gpu import isolate_model_cache, simulate_gpu

import lungcad_core as lc
from lungcad_core.ild.paper.methods import fit_each, predict
from lungcad_core.ild.simulated_rois import simulated_rois
from lungcad_core.learning.classifier import Examples, Run
from lungcad_core.learning.evaluation import compute_dice
from lungcad_core.nodule.paper.classifiers import BeliefNetwork, NoduleCnn


def run_exam(scan, models):
    session = lc.ExamSession(scan, models=models)
    session.search_nodules()
    session.map_patterns()
    return session.exam


@pytest.fixture(scope="module")
def slab(series, series_nodules):
    """50 mm of one side of the chest, around a real nodule."""
    index, _, column = series.voxel_at(series_nodules[0]["point_lps"])
    slices = slice(index - 10, index + 10)
    first_column = min(max(column - 100, 0), series.hu.shape[2] - 200)
    origins_lps = series.origins_lps[slices] + first_column * series.column_step_lps
    return replace(series, hu=series.hu[slices, :, first_column : first_column + 200], origins_lps=origins_lps)


@pytest.fixture(scope="module")
def float32_exam(slab):
    with pytest.MonkeyPatch.context() as patch, isolate_model_cache():
        patch.setattr(torch.cpu, "get_capabilities", dict)
        return run_exam(slab, lc.ModelSet("cpu"))


def assert_same_findings(exam, expected):
    assert expected.nodules
    for nodule, expected_nodule in zip(exam.nodules, expected.nodules, strict=True):
        assert nodule.type == expected_nodule.type
        assert nodule.volume_mm3 == pytest.approx(expected_nodule.volume_mm3, rel=0.02)
        assert nodule.suspicion == pytest.approx(expected_nodule.suspicion, abs=0.02)
    assert [opacity.kind for opacity in exam.opacities] == [opacity.kind for opacity in expected.opacities]
    assert exam.patterns.percent == pytest.approx(expected.patterns.percent, abs=0.3)
    assert compute_dice(exam.patterns.lungs > 0, expected.patterns.lungs > 0) > 0.998


@pytest.mark.parametrize(
    "misplace",
    [
        lambda tensor: tensor + torch.ones(2),
        lambda tensor: tensor[1:].numpy(),
        lambda tensor: torch.ones(2)[tensor.long() - 1],
        lambda tensor: torch.rand(2, device=tensor.device, generator=torch.Generator()),
    ],
)
def test_the_simulated_gpu_raises_where_cuda_does(misplace):
    with simulate_gpu(), pytest.raises((RuntimeError, TypeError), match=r"cuda|another device"):
        misplace(torch.ones(2).to("cuda"))


def test_an_exam_and_a_click_run_every_network_on_the_gpu(slab, series_nodules, float32_exam):
    lungs = np.zeros((60, 60, 60), np.uint8)
    lungs[5:55, 5:55, 5:28] = 1
    lungs[5:55, 5:55, 32:55] = 2
    with simulate_gpu() as convolution_devices:
        models = lc.ModelSet()
        exam = run_exam(slab, models)
        assert lc.assess_nodule(slab, series_nodules[0]["point_lps"], models.nodule).long_axis_mm > 10
        anatomy = models.lobes.divide(lc.Scan.from_array(-850 * (lungs > 0), (2, 2, 2)), lungs, with_lobes=True)
    assert convolution_devices == {"cuda"}
    assert set(np.unique(anatomy.lobes)) == set(range(6))
    assert_same_findings(exam, float32_exam)


def test_bfloat16_gives_the_findings_of_float32(slab, float32_exam, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    with isolate_model_cache():
        models = lc.ModelSet("cpu")
        assert next(models.lungs.network.parameters()).dtype == torch.bfloat16
        assert_same_findings(run_exam(slab, models), float32_exam)


@pytest.mark.parametrize("method", ["cnn", "lungcad"])
def test_a_sites_pattern_model_trains_on_the_gpu(method):
    rois = simulated_rois(12)
    with simulate_gpu() as convolution_devices:
        (model,) = fit_each(method, [rois], Run(effort=0.003))
        assert set(predict(model, rois)) <= set(rois.labels)
    assert convolution_devices == {"cuda"}


@pytest.mark.parametrize("classifier", [BeliefNetwork, NoduleCnn])
def test_the_nodule_papers_networks_train_on_the_gpu(classifier):
    images = np.random.default_rng(0).random((8, 32, 32), np.float32)
    with simulate_gpu():
        model = classifier.fit(Examples(images, np.array(["low", "high"] * 4), np.arange(8)), Run(effort=0.002))
        assert model.device.type == "cuda"
        assert model.probabilities(images).sum(1) == pytest.approx(np.ones(8))
