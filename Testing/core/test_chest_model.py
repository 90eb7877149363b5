"""How the chest model and the lobe network turn logits into labels, with rules in place of trained networks."""

import copy

import numpy as np
import torch

import lungcad_core as lc
from lungcad_core.anatomy.lobe_network import BOX_SHAPE, predict_lobes
from lungcad_core.anatomy.lungs import predict_chest
from lungcad_core.anatomy.names import SIDE_SHIFT
from lungcad_core.learning.evaluation import compute_dice

WALL_HU = 200
LUNG_HU = -800
AIRLESS_HU = 90
FLUID_HU = 0
PLEURAL_AIR_HU = -1000


def predict_by_density(hu):
    """Return the chest network's logits for an image in which each class has its own HU."""
    is_left = torch.arange(hu.shape[-1]).expand_as(hu) >= hu.shape[-1] / 2
    zero = torch.zeros_like(hu)
    dark = [zero, zero + 1, (-900 - hu) / 10]
    dense = [-(hu - WALL_HU).abs(), -(hu - LUNG_HU).abs(), -(hu - AIRLESS_HU).abs(), -(hu - FLUID_HU).abs()]
    return torch.stack([*dark, *dense, is_left.float() - 0.5], 1)


def create_chest_hu():
    hu = np.full((40, 140, 160), WALL_HU, np.int16) + np.arange(160, dtype=np.int16) % 2 + np.arange(140)[:, None] % 2
    hu[4:36, 10:130, 10:70] = LUNG_HU
    hu[4:36, 10:130, 90:150] = LUNG_HU
    return hu


def create_model(forward):
    model = copy.copy(lc.load_model("lungs", device="cpu"))
    model.network = copy.deepcopy(model.network)
    model.network.forward = forward
    return model


def test_each_class_and_side_reaches_the_scans_own_grid():
    hu = create_chest_hu()
    hu[4:36, 10:45, 10:70] = PLEURAL_AIR_HU
    hu[4:36, 60:90, 90:150] = AIRLESS_HU
    hu[4:36, 90:130, 90:150] = FLUID_HU
    scan = lc.Scan.from_array(hu, (1.5, 1.5, 3))
    model = create_model(predict_by_density)
    anatomy = predict_chest(scan, model)
    for mask, class_hu, side in (
        (anatomy.pleural_air, PLEURAL_AIR_HU, 1),
        (anatomy.airless_lung, AIRLESS_HU, 2),
        (anatomy.pleural_fluid, FLUID_HU, 2),
    ):
        assert compute_dice(mask, scan.hu == class_hu) > 0.7
        assert (anatomy.compartments[mask & (scan.hu == class_hu)] >> SIDE_SHIFT == side).all()
    assert anatomy.lungs[anatomy.airless_lung].all()
    assert not anatomy.lungs[anatomy.pleural_fluid | anatomy.pleural_air].any()
    assert (anatomy.lungs[..., :80][scan.hu[..., :80] == LUNG_HU] == 1).mean() > 0.97
    within = scan.hu == LUNG_HU
    assert np.array_equal(predict_chest(scan, model, within=within).lungs, within * (1 + (np.arange(160) >= 80)))


def test_an_effusion_extends_through_water_but_not_into_collapse_or_a_separate_cyst():
    def predict_fluid_only_posteriorly(hu):
        is_anterior = torch.arange(hu.shape[-2])[:, None] < 0.7 * hu.shape[-2]
        return predict_by_density(torch.where(is_anterior & (hu > -400) & (hu < 50), AIRLESS_HU, hu))

    hu = create_chest_hu()
    hu[4:36, 60:90, 90:150] = AIRLESS_HU
    hu[4:36, 90:130, 90:150] = FLUID_HU
    hu[10:30, 20:50, 20:60] = FLUID_HU
    anatomy = predict_chest(lc.Scan.from_array(hu, (1.5, 1.5, 3)), create_model(predict_fluid_only_posteriorly))
    assert anatomy.pleural_fluid[8:32, 96:124, 96:144].all()
    assert anatomy.airless_lung[8:32, 66:84, 96:144].all() and anatomy.airless_lung[14:26, 26:44, 26:54].all()


def test_an_island_of_middle_lobe_in_the_lower_lobe_is_removed():
    def predict_with_island(channels, is_left):
        heights = torch.arange(24.0).view(-1, 1, 1).expand(24, 24, 16)
        logits = torch.stack([13.5 - heights, 19.5 - heights])
        logits[0, 2:8, 8:16, 5:11] = -5
        return logits[None]

    evidence = torch.zeros(3, *BOX_SHAPE)
    evidence[0, 27:29] = 1
    (right, _), detected_fractions = predict_lobes(predict_with_island, np.ones(BOX_SHAPE, np.uint8), evidence)
    assert (right[:55] == 3).all() and (right[57:79] == 2).all() and (right[81:] == 1).all()
    assert detected_fractions["right oblique"] > 0.8 and detected_fractions["horizontal"] == 0
