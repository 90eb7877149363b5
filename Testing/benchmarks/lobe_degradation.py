"""Lobes of degraded scans against those of the same scans as acquired.

python -m Testing.benchmarks.lobe_degradation [--model FILE] SCAN...

Only lungs whose fissures are all seen count. Each model is compared with its own result on the clean scan.
"""

import argparse
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

import lungcad_core as lc
from lungcad_core.anatomy.structures import SPACING_MM
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.learning.evaluation import estimate_metric
from lungcad_core.simulation.scanner import Acquisition, apply_acquisition
from lungcad_core.training.anatomy.lobe_dataset import FISSURES_BY_SIDE
from lungcad_core.training.anatomy.lobe_evaluation import compute_lobe_dice

DEGRADATIONS = {
    "noise": (Acquisition(noise_hu=220), 0),
    "thick slices": (Acquisition(thickness_mm=8, slice_step_mm=8), 0),
    "shallow breath": (Acquisition(noise_hu=60, motion_mm=4), 0.25),
    "all three": (Acquisition(noise_hu=220, thickness_mm=6, slice_step_mm=6, motion_mm=4), 0.25),
}
"""Each is an acquisition, and the fraction of air that is exhaled."""
LOBE_INDICES_BY_SIDE = ((0, 1, 2), (3, 4))


def resample_lungs(scan):
    """Return the lungs' box at the structure network's spacing, and its lung labels."""
    axial = scan.axial
    lungs = lc.segment_lungs(axial)
    grid = VolumeGrid.from_scan(axial, SPACING_MM, find_bounding_box(lungs), 4)
    return grid.downsample(axial.hu), grid.sample_labels(lungs)


def degrade_scan(hu, lungs, acquisition, exhaled_fraction):
    """A shallow breath makes the lungs denser, and shorter by the same fraction."""
    hu = hu - exhaled_fraction * torch.from_numpy(lungs > 0) * hu.clamp(max=0) * 0.8
    hu = apply_acquisition(hu[None], SPACING_MM, acquisition, torch.Generator().manual_seed(0))[0]
    return lc.Scan.from_array(hu.numpy(), (SPACING_MM, SPACING_MM, SPACING_MM * (1 - exhaled_fraction)))


def score_scan(scan, model):
    """Return the Dice of each lobe whose fissures are seen, by degradation."""
    hu, lungs = resample_lungs(scan)
    clean_scan = degrade_scan(hu, lungs, Acquisition(), 0)
    clean = model.divide(clean_scan, lungs, with_lobes=True)
    sides = zip(FISSURES_BY_SIDE, LOBE_INDICES_BY_SIDE, strict=True)
    scored = [
        index for names, lobes in sides if all(clean.fissures[name] == "seen" for name in names) for index in lobes
    ]
    scans = {name: degrade_scan(hu, lungs, *degradation) for name, degradation in DEGRADATIONS.items()}
    scans["shape alone"] = replace(clean_scan, details=replace(clean_scan.details, thickness_mm=0.5))
    return {
        name: compute_lobe_dice(model.divide(degraded, lungs, with_lobes=True).lobes, clean.lobes)[scored]
        for name, degraded in scans.items()
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    parser.add_argument("scans", nargs="+")
    arguments = parser.parse_args()
    model = lc.load_model(arguments.model, "lobes")
    dice_by_degradation = defaultdict(list)
    patients = []
    for path in arguments.scans:
        for name, dice in score_scan(lc.load_scan(path), model).items():
            dice_by_degradation[name].extend(dice)
        patients += [path] * len(dice)
    for name, dice in dice_by_degradation.items():
        metric = estimate_metric(name, np.mean, np.array(patients), np.array(dice))
        print(f"{name}: mean {metric.value:.3f} {np.round(metric.interval, 3)}, worst {min(dice):.3f} of {len(dice)}")


if __name__ == "__main__":
    main()
