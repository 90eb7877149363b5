"""The nodule paper's four methods. Each is trained with its two classes weighing the same."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import expit, logit
from torch import nn
from torch.nn import functional

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.classifier import CHUNK, Classifier, Examples, Run
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.learning.model_file import Arrays, ModelCard, serialize_network, with_arrays
from lungcad_core.learning.models import load_model
from lungcad_core.learning.support_vectors import fit_svm, predict_svm_probabilities
from lungcad_core.nodule.model import RatesNodules, Rating
from lungcad_core.nodule.paper.descriptors import (
    compute_hurst_coefficients,
    compute_lbp_histograms,
    compute_sift_descriptors,
)
from lungcad_core.nodule.paper.networks import (
    BATCH,
    build_belief_network,
    build_convolutional_network,
    train_rbm_layers,
)
from lungcad_core.nodule.paper.rois import SIZE, SUSPICIOUS, extract_nodule_roi, normalise_intensity
from lungcad_core.nodule.rating.widest_slice import extract_widest_slice
from lungcad_core.nodule.segmentation.outline import Outline

COMPONENTS = 20
NEIGHBOURS = 25


class NoduleClassifier(Classifier):
    """Gives a suspicion only. To serve `assess_nodule`, it takes all else from the default model."""

    task = "nodule"
    size = SIZE

    @cached_property
    def _default(self) -> RatesNodules:
        return load_model(None, "nodule", self.device.type)

    def segment_click(self, axial: Scan, voxel: tuple[int, int, int]) -> Outline | None:
        return self._default.segment_click(axial, voxel)

    def predict_scores(self, rois: np.ndarray) -> np.ndarray:
        """The probability of a rating above 3, were both classes equally common."""
        return self.probabilities(rois)[:, self.card.classes.index(SUSPICIOUS)].clip(1e-4, 1 - 1e-4)

    def rate_outline(self, axial: Scan, outline: Outline) -> Rating:
        """The range is that of the suspicion over the ROI's eight rotations and mirror images."""
        if "calibration" not in self.card.settings:
            raise LungCADError(f"{self.card.name} is not calibrated. Train it with `lungcad train nodule --method`.")
        section = extract_widest_slice(axial, outline)
        roi = extract_nodule_roi(section.hu, section.mask, section.pixel_mm)
        slope, offset = self.card.settings["calibration"]
        views = np.stack([np.rot90(side, turns) for side in (roi, roi.T) for turns in range(4)])
        logits = slope * logit(self.predict_scores(views)) + offset
        low, suspicion, high = expit(logits[0] + np.array([-2, 0, 2]) * logits.std(ddof=1)).tolist()
        cut_offs = tuple(self.card.settings["cut_offs"])
        return replace(
            self._default.rate_outline(axial, outline),
            suspicion=suspicion,
            suspicion_range=(low, high),
            cut_offs=cut_offs,
        )

    @classmethod
    def _fit_many(cls, sets: Sequence[Examples], run: Run, **settings: Any) -> list[Arrays]:
        if any(len(examples.classes) > 2 for examples in sets):
            raise LungCADError(f"{cls.method} tells two classes apart, and there are more. Merge or drop some.")
        return super()._fit_many(sets, run, **settings)


class NetworkClassifier(NoduleClassifier):
    """A network with one output unit, the log odds of the second class."""

    steps: ClassVar[int]
    learning_rate: ClassVar[float]

    def __init__(self, card: ModelCard, arrays: Arrays, device: torch.device) -> None:
        super().__init__(card, arrays, device)
        self.network = with_arrays(self._build_network(), arrays).to(device)

    @staticmethod
    @abstractmethod
    def _build_network() -> nn.Sequential: ...

    @classmethod
    def _run_pretraining(cls, network: nn.Sequential, images: torch.Tensor, run: Run) -> Run:
        """Do what comes before learning the labels, and return the rest of the run."""
        return run

    @classmethod
    def _fit_arrays(cls, examples: Examples, run: Run) -> Arrays:
        device = choose_device(run.device)
        targets = examples.targets
        torch.manual_seed(run.seed)
        network = cls._build_network().to(device)
        images = torch.from_numpy(normalise_intensity(examples.images)).to(device)
        run = cls._run_pretraining(network, images, run)
        rows = [np.flatnonzero(targets == target) for target in (0, 1)]
        truth = torch.arange(2.0, device=device).repeat_interleave(BATCH // 2)

        def compute_batch_loss(rng: np.random.Generator) -> torch.Tensor:
            batch = images[np.concatenate([rng.choice(class_rows, BATCH // 2) for class_rows in rows]).tolist()]
            batch = (batch.mT if rng.random() < 0.5 else batch).rot90(int(rng.integers(4)), (1, 2))
            return functional.binary_cross_entropy_with_logits(network(batch)[:, 0], truth)

        schedule = Schedule(run.scale_steps(cls.steps), cls.learning_rate, 0.01, run.seed, mixed_precision=False)
        run_training_loop(network, compute_batch_loss, schedule, progress=run.progress)
        return serialize_network(network)

    @torch.inference_mode()
    def _predict_probabilities(self, images: np.ndarray) -> np.ndarray:
        second = self.network(torch.from_numpy(normalise_intensity(images)).to(self.device)).sigmoid().cpu().numpy()
        return np.hstack([1 - second, second])


class BeliefNetwork(NetworkClassifier):
    method = "dbn"
    steps = 2000
    learning_rate = 3e-3
    summary = "The nodule paper's deep belief network: stacked RBMs, fine-tuned with one output unit."
    _build_network = staticmethod(build_belief_network)

    @classmethod
    def _run_pretraining(cls, network: nn.Sequential, images: torch.Tensor, run: Run) -> Run:
        train_rbm_layers(network, images, run.create_stage(0, 0.5))
        return run.create_stage(0.5, 1)


class NoduleCnn(NetworkClassifier):
    method = "cnn"
    steps = 1500
    learning_rate = 1e-2
    summary = "The nodule paper's convolutional network, of four and six sigmoid feature maps."
    _build_network = staticmethod(build_convolutional_network)


class DescriptorNeighbours(NoduleClassifier):
    method = "sift-lbp-knn"
    summary = "The nodule paper's first baseline: SIFT and LBP descriptors, PCA and k nearest neighbours."

    @staticmethod
    def features(images: np.ndarray) -> np.ndarray:
        """[n, 168]: the SIFT descriptor, then the LBP histograms."""
        chunks = (normalise_intensity(images[start : start + CHUNK]) for start in range(0, len(images), CHUNK))
        return np.vstack(
            [np.hstack([compute_sift_descriptors(chunk), compute_lbp_histograms(chunk)]) for chunk in chunks]
        )

    @classmethod
    def _fit_arrays(cls, examples: Examples, run: Run) -> Arrays:
        from sklearn.decomposition import PCA

        features = cls.features(examples.images)
        mean = features.mean(0)
        deviation = features.std(0) + 1e-3
        # The two descriptors weigh the same, though one is three times as long.
        deviation *= np.sqrt(np.repeat([128, 40], [128, 40]))
        pca = PCA(min(COMPONENTS, len(features)), svd_solver="covariance_eigh").fit((features - mean) / deviation)
        axes = (pca.components_ / deviation).T
        points = ((features - mean) @ axes).astype(np.float16)
        return {"mean": mean, "axes": axes, "points": points, "targets": examples.targets.astype(np.uint8)}

    def _predict_probabilities(self, images: np.ndarray) -> np.ndarray:
        points = self._arrays["points"].astype(float)
        targets = self._arrays["targets"]
        projected = (self.features(images) - self._arrays["mean"]) @ self._arrays["axes"]
        count = max(min(NEIGHBOURS, len(points) // 4), 1)
        nearest = np.argpartition((points**2).sum(1) - 2 * projected @ points.T, count - 1)[:, :count]
        # Half a vote more for each class keeps a unanimous neighbourhood short of certainty.
        votes = (np.eye(2)[targets[nearest]].sum(1) + 0.5) / np.bincount(targets)
        return votes / votes.sum(1, keepdims=True)


class FractalSvm(NoduleClassifier):
    method = "fractal-svm"
    summary = "The nodule paper's second baseline: five Hurst coefficients and an SVM."

    @classmethod
    def _fit_arrays(cls, examples: Examples, run: Run) -> Arrays:
        features = compute_hurst_coefficients(normalise_intensity(examples.images))
        return fit_svm(
            features, examples.targets, examples.patients, balanced=True, seed=run.seed, progress=run.progress
        )

    def _predict_probabilities(self, images: np.ndarray) -> np.ndarray:
        return predict_svm_probabilities(self._arrays, compute_hurst_coefficients(normalise_intensity(images)))


PAPER_METHODS: dict[str, type[NoduleClassifier]] = {
    kind.method: kind for kind in (BeliefNetwork, NoduleCnn, DescriptorNeighbours, FractalSvm)
}
