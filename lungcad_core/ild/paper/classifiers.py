"""The ILD paper's CNN and SVM. Each classifies 30 × 30 ROIs, and maps a lung by sliding that window."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from skimage.transform import resize
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.errors import LungCADError
from lungcad_core.ild.paper.network import CROP, DEPTHS, Normalisation, PaperNetwork
from lungcad_core.ild.paper.texture import clip_to_twelve_bit, compute_texture_features
from lungcad_core.ild.rois import ROI_SIZE, ROI_SPAN, resample_contexts
from lungcad_core.imaging.morphology import erode_mask
from lungcad_core.imaging.resampling.windows import PixelSize
from lungcad_core.learning.classifier import Classifier, Examples, Run
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.learning.model_file import Arrays, ModelCard, with_arrays
from lungcad_core.learning.support_vectors import fit_svm, predict_svm_probabilities
from lungcad_core.patterns import PATTERNS

BATCH = 20
MOMENTUM = 0.9
WEIGHT_DECAY = 0.001
NOISE_SD = 0.1
AVERAGED_FRACTION = 0.3
"""The model is the mean of this last part of the steps. At the paper's constant rate, any one step's is noisy."""
LEARNING_RATES = {1: 1.5e-3, 2: 8e-4, 3: 6e-4, 4: 4e-4}
"""By depth."""
NORMALISATIONS = {
    depth: Normalisation(gain**-2, 0.5, k)
    for depth, (gain, k) in {1: (1.5, 3e-3), 2: (4, 3e-4), 3: (12, 1e-4), 4: (40, 2e-5)}.items()
}
"""By depth. With beta 0.5, the responses' RMS tends to `gain` whatever the scale of the weights before them. The gain
offsets the attenuation by each later layer, which the paper's small initial weights cause."""
DEFAULT_ARRAYS: Arrays = {
    "sd": np.float32([1]),
    "normalisation": np.array([5e-5, 0.75, 0.1]),
    "averages_crops": np.array([False]),
}
"""What a model file means that lacks these arrays, as those of 0.1.0 and 0.2.0 do."""
STEPS = {50: 600, 200: 1200, 1000: 1200, 8000: 10_000}
"""By the number of training ROIs, interpolated linearly."""
MAX_CROP_OFFSET = ROI_SIZE - CROP
FIXED_CORNERS = np.array(
    [
        (0, 0),
        (0, MAX_CROP_OFFSET),
        (MAX_CROP_OFFSET // 2, MAX_CROP_OFFSET // 2),
        (MAX_CROP_OFFSET, 0),
        (MAX_CROP_OFFSET, MAX_CROP_OFFSET),
    ]
)
STRIDE = 6
"""Pixels between the windows of a map. Each window labels the STRIDE × STRIDE pixels at its middle."""


def extract_ten_crops(rois: np.ndarray) -> np.ndarray:
    """The four corners and the centre of each ROI, then their mirror images: [n * 10, CROP, CROP], ROI by ROI."""
    crops = sliding_window_view(rois, (CROP, CROP), (1, 2))[:, FIXED_CORNERS[:, 0], FIXED_CORNERS[:, 1]]
    return np.concatenate([crops, crops[..., ::-1]], 1).reshape(-1, CROP, CROP)


def _mirror_lung_over_wall(hu: np.ndarray, lung: np.ndarray) -> np.ndarray:
    """A slice with the lung mirrored outward across its edge. ROIs hold no pleura, so it would read as disease."""
    inner = erode_mask(lung, 2, border_value=True)
    if not inner.any():
        return hu
    nearest = ndimage.distance_transform_edt(~inner, return_distances=False, return_indices=True)
    mirrored = np.clip(2 * nearest - np.indices(hu.shape), 0, np.reshape(hu.shape, (2, 1, 1)) - 1)
    return hu[tuple(np.where(inner[tuple(mirrored)], mirrored, nearest))]


class PatternClassifier(Classifier):
    """With the setting `ten_crops`, it learns from ten fixed crops of each ROI, and averages over them.

    With the setting `pixel_mm`, it resamples its input to that pixel size; otherwise it classifies native pixels.
    """

    task = "ild"
    size = ROI_SIZE

    @property
    def averages_crops(self) -> bool:
        return bool(self.card.settings.get("ten_crops"))

    def roi_probabilities(self, context: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
        """[n, classes] for ROIs with their context."""
        if (target_mm := self.card.settings.get("pixel_mm")) and not np.allclose(pixel_mm, target_mm):
            context = resample_contexts(context, pixel_mm, target_mm)
        return self.probabilities(context[:, ROI_SPAN, ROI_SPAN])

    def label_slices(self, hu: np.ndarray, lung: np.ndarray, pixel_mm: PixelSize) -> np.ndarray:
        """Pattern label values like `hu` [n, rows, columns], and 0 outside `lung`."""
        target_mm = self.card.settings.get("pixel_mm")
        if not target_mm or np.allclose(pixel_mm, target_mm):
            return self._label_windows(hu, lung)
        shape = np.rint(np.multiply(hu.shape[1:], pixel_mm) / target_mm).clip(min=1).astype(int)
        # For each axis, the resampled pixel that holds each native pixel's centre.
        rows, columns = (
            ((np.arange(old) + 0.5) * new / old).astype(int) for old, new in zip(hu.shape[1:], shape, strict=True)
        )
        labels = np.zeros(hu.shape, np.uint8)
        for index in np.flatnonzero(lung.any((1, 2))):
            resampled = resize(clip_to_twelve_bit(hu[index]), shape, order=3, preserve_range=True)
            inside = resize(lung[index], shape, order=0)
            lung_rows, lung_columns = np.nonzero(lung[index])
            pixels = rows[lung_rows], columns[lung_columns]
            inside[pixels] = True
            labels[index][lung[index]] = self._label_windows(resampled[None], inside[None])[0][pixels]
        return labels

    def _label_windows(self, hu: np.ndarray, lung: np.ndarray) -> np.ndarray:
        if unknown_classes := sorted(set(self.card.classes) - set(PATTERNS)):
            raise LungCADError(
                f"{unknown_classes[0]!r} is not one of the six patterns, so this model cannot map a lung."
            )
        values = np.array([PATTERNS.index(name) + 1 for name in self.card.classes], np.uint8)
        labels = np.zeros(hu.shape, np.uint8)
        margin = (ROI_SIZE - STRIDE) // 2
        extra = [-length % STRIDE for length in hu.shape[1:]]
        for plane, inside, labelled in zip(hu, lung, labels, strict=True):
            padded = np.pad(
                _mirror_lung_over_wall(plane, inside), [(margin, margin + padding) for padding in extra], "reflect"
            )
            windows = sliding_window_view(padded, (ROI_SIZE, ROI_SIZE))[::STRIDE, ::STRIDE]
            cells = tuple(index // STRIDE for index in np.nonzero(inside))
            is_lung_cell = np.zeros(windows.shape[:2], bool)
            cell_labels = np.zeros(windows.shape[:2], np.uint8)
            is_lung_cell[cells] = True
            cell_labels[is_lung_cell] = values[self._predict_windows(windows[is_lung_cell]).argmax(1)]
            labelled[np.nonzero(inside)] = cell_labels[cells]
        return labels

    def _predict_windows(self, windows: np.ndarray) -> np.ndarray:
        return self.probabilities(windows)

    def _predict_probabilities(self, images: np.ndarray) -> np.ndarray:
        if self.averages_crops:
            return self._predict_patches(extract_ten_crops(images)).reshape(len(images), 10, -1).mean(1)
        return self._predict_patches(images)

    def _predict_patches(self, patches: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class TextureSvm(PatternClassifier):
    method = "svm"
    summary = "The ILD paper's SVM, on 22 texture features after Chang et al. 2013."

    @classmethod
    def _fit_arrays(cls, examples: Examples, run: Run, ten_crops: bool = False) -> Arrays:
        features = compute_texture_features(extract_ten_crops(examples.images) if ten_crops else examples.images)
        targets, patients = (column.repeat(10 if ten_crops else 1) for column in (examples.targets, examples.patients))
        return fit_svm(features, targets, patients, seed=run.seed, progress=run.progress)

    def _predict_patches(self, patches: np.ndarray) -> np.ndarray:
        return predict_svm_probabilities(self._arrays, compute_texture_features(patches))


class Augmenter:
    """Samples the paper's training batches for several sets at once: cropped, mirrored, standardised and noisy."""

    def __init__(self, sets: Sequence[Examples], device: torch.device, ten_crops: bool = False) -> None:
        images = [clip_to_twelve_bit(examples.images).astype(np.float32) for examples in sets]
        self.means = np.float32([hu.mean() for hu in images])
        self.sds = np.float32([max(hu.std(), 1) for hu in images])
        standardised = np.concatenate(
            [(hu - mean) / sd for hu, mean, sd in zip(images, self.means, self.sds, strict=True)]
        )
        self.crops = torch.from_numpy(standardised).to(device).unfold(1, CROP, 1).unfold(2, CROP, 1)
        self.targets = torch.from_numpy(np.concatenate([examples.targets for examples in sets])).to(device)
        self.bounds = np.cumsum([0, *map(len, images)])
        self.ten_crops = ten_crops

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Crops [BATCH, sets, CROP, CROP] and their classes [BATCH, sets]. The noise uses torch's generator."""
        shape = (BATCH, len(self.means))
        corners = (
            rng.choice(FIXED_CORNERS, shape) if self.ten_crops else rng.integers(MAX_CROP_OFFSET + 1, size=(*shape, 2))
        )
        choices = np.dstack(
            [rng.integers(self.bounds[:-1], self.bounds[1:], shape), corners, rng.integers(2, size=shape)]
        )
        rows, tops, lefts, is_mirrored = torch.from_numpy(choices).to(self.crops.device, non_blocking=True).unbind(2)
        crops = self.crops[rows, tops, lefts]
        crops = torch.where(is_mirrored[..., None, None] > 0, crops.flip(3), crops)
        return crops if self.ten_crops else crops + NOISE_SD * torch.randn_like(crops), self.targets[rows]


class PatternCnn(PatternClassifier):
    """Its setting `depth` is the number of convolutions, from 1 to 4."""

    method = "cnn"
    summary = "The ILD paper's convolutional network, on crops of 20 × 20 pixels of an ROI."

    def __init__(self, card: ModelCard, arrays: Arrays, device: torch.device) -> None:
        super().__init__(card, arrays, device)
        weights = DEFAULT_ARRAYS | arrays
        self.mean = weights.pop("mean")
        self.sd = weights.pop("sd")
        self._averages_crops = bool(weights.pop("averages_crops")[0])
        normalisation = Normalisation(*weights.pop("normalisation").tolist())
        network = PaperNetwork(len(card.classes), normalisation, card.settings.get("depth", 4))
        self.network = with_arrays(network, weights).to(device)

    @property
    def averages_crops(self) -> bool:
        return self._averages_crops or super().averages_crops

    def _predict_windows(self, windows: np.ndarray) -> np.ndarray:
        """A map's windows overlap, so each one's central crop is enough."""
        return self.probabilities(windows) if super().averages_crops else self._predict_patches(windows)

    @torch.inference_mode()
    def features(self, images: np.ndarray) -> np.ndarray:
        """The 100 values of the hidden layer for each ROI [n, 30, 30]."""
        self._check_shape(images)
        return (
            torch.cat([self.network.compute_features(crops)[0] for crops in self._crop_centres(images).split(128)])
            .cpu()
            .numpy()
        )

    @torch.inference_mode()
    def _predict_patches(self, patches: np.ndarray) -> np.ndarray:
        return (
            torch.cat([self.network(crops)[0] for crops in self._crop_centres(patches).split(32)])
            .softmax(1)
            .cpu()
            .numpy()
        )

    def _crop_centres(self, patches: np.ndarray) -> Tensor:
        span = slice((patches.shape[1] - CROP) // 2, (patches.shape[1] + CROP) // 2)
        crops = (clip_to_twelve_bit(patches[:, None, span, span]) - self.mean) / self.sd
        return torch.from_numpy(crops).to(self.device)

    @classmethod
    def _fit_arrays(cls, examples: Examples, run: Run, **settings: Any) -> Arrays:
        return train_together([examples], run, **settings)[0]

    @classmethod
    def _fit_many(cls, sets: Sequence[Examples], run: Run, **settings: Any) -> list[Arrays]:
        # A batch of 20 fills a CPU core, but leaves a GPU nearly idle.
        if choose_device(run.device).type != "cpu" and len({examples.classes for examples in sets}) == 1:
            return train_together(sets, run, **settings)
        return super()._fit_many(sets, run, **settings)


def train_together(sets: Sequence[Examples], run: Run, depth: int = 4, ten_crops: bool = False) -> list[Arrays]:
    """The weights of one CNN for each set, trained as a single grouped network. The sets must have the same classes."""
    if depth not in DEPTHS:
        raise LungCADError(f"The network cannot have {depth} convolutions. Choose 1, 2, 3 or 4.")
    device = choose_device(run.device)
    augmenter = Augmenter(sets, device, ten_crops)
    torch.manual_seed(run.seed)
    network = PaperNetwork(len(sets[0].classes), NORMALISATIONS[depth], depth, len(sets)).to(device)

    def compute_batch_loss(rng: np.random.Generator) -> Tensor:
        crops, targets = augmenter.sample_batch(rng)
        return functional.cross_entropy(network(crops).flatten(0, 1), targets.T.flatten()) * len(sets)

    steps = float(np.interp(np.mean([len(examples.labels) for examples in sets]), list(STEPS), list(STEPS.values())))
    schedule = Schedule(run.scale_steps(steps), LEARNING_RATES[depth], WEIGHT_DECAY, run.seed, decay=False)
    mean_parameters = [parameter.detach().clone() for parameter in network.parameters()]
    update_counts = count(1)

    @torch.no_grad()
    def average_parameters(fraction: float, message: str) -> None:
        if fraction > 1 - AVERAGED_FRACTION:
            weight = 1 / next(update_counts)
            for mean, parameter in zip(mean_parameters, network.parameters(), strict=True):
                mean.lerp_(parameter, weight)
        run.progress(fraction, message)

    run_training_loop(network, compute_batch_loss, schedule, optimizers=_create_sgd, progress=average_parameters)
    parameters = zip(network.state_dict(), mean_parameters, strict=True)
    blocks = {name: values.cpu().contiguous().chunk(len(sets)) for name, values in parameters}
    return [
        {name: block[copy].numpy() for name, block in blocks.items()}
        | {
            "mean": augmenter.means[[copy]],
            "sd": augmenter.sds[[copy]],
            "normalisation": np.array(network.normalisation),
            "averages_crops": np.array([True]),
        }
        for copy in range(len(sets))
    ]


def _create_sgd(network: nn.Module, lr: float, weight_decay: float) -> list[torch.optim.Optimizer]:
    return [torch.optim.SGD(network.parameters(), lr, MOMENTUM, weight_decay=weight_decay, foreach=True)]
