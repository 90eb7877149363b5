"""The scanner simulator changes what each parameter names, and nothing else."""

import pytest
import torch

from lungcad_core.simulation.scanner import Acquisition, AcquisitionDistribution, apply_acquisition, simulate_scanner

SPACING_MM = (1.0, 0.7, 0.7)


def create_generator():
    return torch.Generator().manual_seed(0)


def create_sheet(axis):
    """Two examples of lung with a one-voxel sheet of tissue across `axis`."""
    hu = torch.full((2, 21, 32, 40), -850.0)
    hu.select(axis, 10).fill_(50)
    return hu


def test_default_acquisition_is_the_identity():
    hu = 100 * torch.randn((2, 5, 12, 16), generator=create_generator())
    assert torch.allclose(apply_acquisition(hu, SPACING_MM, Acquisition(), create_generator()), hu, atol=1e-3)


def test_each_example_gets_its_own_kernel():
    acquisition = Acquisition(sharpness=torch.tensor([-1.0, 2.0]))
    soft, sharp = apply_acquisition(create_sheet(2), SPACING_MM, acquisition, create_generator())
    assert soft.max() < -400
    assert soft.mean().item() == pytest.approx(create_sheet(2).mean().item(), abs=0.1)
    assert sharp.max() > 800


def test_noise_has_the_requested_deviation_and_correlation():
    acquisition = Acquisition(noise_hu=40, noise_sigma_mm=torch.tensor([0.0, 0.6]))
    noise = apply_acquisition(torch.zeros(2, 64, 64), 0.7, acquisition, create_generator())
    correlation = (noise[:, 1:] * noise[:, :-1]).mean((1, 2)) / 40**2
    assert noise.std((1, 2)).tolist() == pytest.approx([40, 40], abs=1)
    assert abs(correlation[0]) < 0.15 < 0.4 < correlation[1]


def test_thick_slices_dilute_a_thin_sheet():
    acquisition = Acquisition(thickness_mm=5, slice_step_mm=5)
    profile = apply_acquisition(create_sheet(1), SPACING_MM, acquisition, create_generator())[0, :, 0, 0] + 850
    assert profile.max().item() == pytest.approx(900 / 5, abs=0.1)
    assert profile.sum().item() == pytest.approx(900, abs=0.1)


@pytest.mark.parametrize("shape", [(6, 4, 20, 24), (6, 20, 24)])
def test_random_acquisitions_are_seeded_and_differ_between_examples(shape):
    distribution = AcquisitionDistribution(motion_probability=1, streak_probability=1, clipping_probability=0.5)
    hu = torch.full(shape, -500.0)
    first = simulate_scanner(hu, SPACING_MM, create_generator(), distribution)
    assert first.shape == shape
    assert first.isfinite().all()
    assert torch.equal(first, simulate_scanner(hu, SPACING_MM, create_generator(), distribution))
    assert not torch.equal(first[0], first[1])
