"""Time the ILD paper's CNN and features against plain versions. Run: python -m Testing.benchmarks.papers"""

import time
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from lungcad_core.ild.paper import classifiers
from lungcad_core.ild.paper.texture import clip_to_twelve_bit, compute_texture_features
from lungcad_core.ild.simulated_rois import simulated_rois
from lungcad_core.learning.classifier import Examples, Run
from lungcad_core.learning.devices import choose_dtype
from Testing.core.paper_references import build_reference_network, compute_reference_features, extract_reference_network

STEPS = 60
ROUNDS = 3


class PlainCrops(Dataset):
    def __init__(self, examples):
        hu = torch.tensor(examples.images).float()
        self.hu = (hu - hu.mean()) / hu.std()
        self.noise = classifiers.NOISE_SD
        self.targets = examples.targets

    def __len__(self):
        return STEPS * classifiers.BATCH

    def __getitem__(self, index):
        row = index % len(self.hu)
        (top, left) = torch.randint(11, (2,)).tolist()
        crop = self.hu[row, None, top : top + 20, left : left + 20]
        crop = crop.flip(2) if torch.rand(()) < 0.5 else crop
        return crop + self.noise * torch.randn_like(crop), self.targets[row]


def train_plainly(examples):
    network = build_reference_network(len(examples.classes), classifiers.NORMALISATIONS[4])
    for number, parameter in enumerate(network.parameters()):
        torch.nn.init.normal_(parameter, std=0.001 if number < 2 else 0.01)
    rate = classifiers.LEARNING_RATES[4]
    momentum = classifiers.MOMENTUM
    decay = classifiers.WEIGHT_DECAY
    descent = torch.optim.SGD(network.parameters(), rate, momentum, weight_decay=decay)
    for crops, targets in DataLoader(PlainCrops(examples), classifiers.BATCH, shuffle=True):
        descent.zero_grad()
        functional.cross_entropy(network(crops), targets).backward()
        descent.step()


def compare_timings(title, count, plain, optimized):
    """Print the best CPU time of each, over alternating rounds, and return their results."""
    best = [np.inf, np.inf]
    results = [None, None]
    for _ in range(ROUNDS):
        for side, work in enumerate((plain, optimized)):
            start = time.process_time()
            results[side] = work()
            best[side] = min(best[side], (time.process_time() - start) / count * 1000)
    print(f"{title}: plain {best[0]:.2f} ms, ours {best[1]:.2f} ms, {best[0] / best[1]:.1f} times as fast")
    return results


def main():
    torch.set_num_threads(1)
    rois = simulated_rois(240)
    examples = Examples(rois.hu, rois.labels, rois.patients)
    run = Run(
        effort=STEPS / np.interp(len(rois), list(classifiers.STEPS), list(classifiers.STEPS.values())), device="cpu"
    )
    for dtype in {choose_dtype(torch.device("cpu")), torch.float32}:
        with mock.patch("lungcad_core.learning.loop.choose_dtype", return_value=dtype):
            optimized = partial(classifiers.PatternCnn.fit, examples, run)
            _, model = compare_timings(
                f"CNN training step, LungCAD in {dtype}", STEPS, partial(train_plainly, examples), optimized
            )
    crops = torch.tensor((clip_to_twelve_bit(rois.hu[:, None, 5:25, 5:25]) - model.mean) / model.sd)
    gap = extract_reference_network(model.network, 6)(crops).softmax(1).detach().numpy() - model.probabilities(rois.hu)
    print(f"  probabilities from the same weights differ by at most {np.abs(gap).max():.1e}")
    plain, optimized = compare_timings(
        "22 features of an ROI",
        len(rois),
        lambda: list(map(compute_reference_features, rois.hu)),
        lambda: compute_texture_features(rois.hu),
    )
    print(f"  they differ by at most {(np.abs(plain - optimized) / optimized.std(0)).max():.1e} of a feature's SD")


if __name__ == "__main__":
    main()
