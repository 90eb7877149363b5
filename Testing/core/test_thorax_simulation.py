"""Simulated pleural disease and tumours in a chest of two boxes of lung."""

import pytest
import torch

from lungcad_core.simulation import pleura
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.thorax import Thorax
from lungcad_core.simulation.tumours import TEMPLATE_REACH, TEMPLATE_SIZE, add_tumour

SPACING_MM = 6.0
BATCH_SIZE = 6
WALL_HU = 40
ENABLED = (torch.arange(BATCH_SIZE) > 0).view(-1, 1, 1, 1)
"""The first example is left unchanged."""


@pytest.fixture
def thorax():
    left_cavity = torch.zeros(BATCH_SIZE, 32, 36, 48)
    left_cavity[:, 2:-2, 3:-3, 27:45] = 1
    left_cavity[:, 2:-2, 3:-3, 45] = 0.5
    cavity = left_cavity + left_cavity.flip(3)
    random = RandomSource(torch.Generator().manual_seed(0), BATCH_SIZE)
    return Thorax(WALL_HU - 890 * cavity, cavity, left_cavity, torch.zeros_like(cavity), SPACING_MM, random)


def compute_mean_posterior_mm(thorax, fraction):
    weights = (fraction * thorax.cavity)[1:]
    return (weights * thorax.positions_mm[1]).sum((1, 2, 3)) / weights.sum((1, 2, 3))


def test_an_effusion_is_dependent_and_leaves_no_seam_at_the_pleura(thorax):
    pleura.add_effusion(thorax, ENABLED, thorax.is_left, torch.full_like(thorax.hu, 60))
    hu = thorax.render_hu()
    assert torch.equal(hu[0], thorax.hu[0])
    assert not thorax.fluid[..., :24].any()
    assert compute_mean_posterior_mm(thorax, thorax.fluid).median() > 20
    assert hu[thorax.fluid == 1].min() > -100


def test_a_pneumothorax_is_anterior_or_a_rim_and_as_dark_as_air(thorax):
    pleura.add_pneumothorax(thorax, ENABLED, ~thorax.is_left)
    air = thorax.pleural_air * thorax.cavity
    is_anterior = compute_mean_posterior_mm(thorax, thorax.pleural_air) < 0
    is_rim = (thorax.depth_mm * (air > 0.5)).amax((1, 2, 3))[1:] <= 28
    assert is_anterior.any() and (is_anterior | is_rim).all()
    assert thorax.render_hu()[thorax.pleural_air * thorax.cavity == 1].mean() < -975


def test_a_pasted_tumour_is_airless_and_no_larger_than_its_diameter_allows(thorax):
    positions = torch.linspace(-TEMPLATE_REACH, TEMPLATE_REACH, TEMPLATE_SIZE)
    radii = torch.stack(torch.meshgrid(positions, positions, positions, indexing="ij")).norm(dim=0)
    template = torch.stack([(radii < 1).float(), torch.full_like(radii, -850)])
    add_tumour(thorax, ENABLED, thorax.is_left, template[None], torch.full((BATCH_SIZE, 1, 1, 1), 60.0))
    tumour = thorax.airless * thorax.cavity
    volumes_ml = tumour.sum((1, 2, 3)) * SPACING_MM**3 / 1000
    assert volumes_ml[0] == 0 and 50 < volumes_ml[1:].median() < 150, "a sphere of 60 mm has 113 ml"
    assert 0 < thorax.render_hu()[tumour == 1].median() < 100
