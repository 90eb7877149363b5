"""The interface of the papers' six methods, so that training, saving and cross-validation are written once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.model_file import Arrays, ModelCard, write_model
from lungcad_core.progress import Progress, ignore_progress, scale_progress

CHUNK = 128
"""Images classified at a time: few enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Examples:
    """Images in HU [n, size, size], each with its class name and its patient."""

    images: np.ndarray
    labels: np.ndarray
    patients: np.ndarray

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(str(name) for name in np.unique(self.labels))

    @property
    def targets(self) -> np.ndarray:
        """Each image's place in `classes`."""
        return np.unique(self.labels, return_inverse=True)[1]


@dataclass(frozen=True)
class Run:
    """How to train, whatever the method. `effort` scales a network's steps."""

    seed: int = 0
    effort: float = 1.0
    device: str = "auto"
    progress: Progress = ignore_progress

    def scale_steps(self, default_steps: float) -> int:
        return max(round(default_steps * self.effort), 1)

    def create_stage(self, start: float, stop: float) -> Run:
        """The same run, reporting on this part of its progress."""
        return Run(self.seed, self.effort, self.device, scale_progress(self.progress, start, stop))


class Classifier(ABC):
    """A trained method: a card and named arrays, which are all that its model file holds."""

    task: ClassVar[str]
    method: ClassVar[str]
    summary: ClassVar[str]
    size: ClassVar[int]
    """The side of its images, in pixels."""

    def __init__(self, card: ModelCard, arrays: Arrays, device: torch.device) -> None:
        self.card = card
        self._arrays = arrays
        self.device = device

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> Self:
        model = cls(card, arrays, device)
        # Weights that do not fit the card must fail on loading, and not in the middle of an analysis.
        model.probabilities(np.zeros((1, cls.size, cls.size), np.int16)).reshape(len(card.classes))
        return model

    @classmethod
    def fit(cls, examples: Examples, run: Run | None = None, **settings: Any) -> Self:
        """Train on `examples`, whose labels give the classes. `settings` are the method's own."""
        return cls.fit_each([examples], run, **settings)[0]

    @classmethod
    def fit_each(cls, sets: Sequence[Examples], run: Run | None = None, **settings: Any) -> list[Self]:
        """One model for each training set."""
        run = run or Run()
        for examples in sets:
            cls._check_shape(examples.images)
            if len(examples.classes) < 2:
                class_names = ", ".join(examples.classes) or "none"
                raise LungCADError(f"Training needs two classes or more, and there is only: {class_names}. Label more.")
        models = []
        device = choose_device(run.device)
        for examples, arrays in zip(sets, cls._fit_many(sets, run, **settings), strict=True):
            recorded = settings | {"seed": run.seed, "effort": run.effort}
            card = ModelCard(cls.method, cls.task, cls.method, cls.summary, examples.classes, recorded)
            models.append(cls(card, arrays, device))
        return models

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        """[n, classes], in the order of `card.classes`, for images in HU."""
        self._check_shape(images)
        chunks = [self._predict_probabilities(images[start : start + CHUNK]) for start in range(0, len(images), CHUNK)]
        return np.concatenate(chunks, dtype=float) if chunks else np.zeros((0, len(self.card.classes)))

    def classify(self, images: np.ndarray) -> np.ndarray:
        """The name of each image's likeliest class."""
        return np.array(self.card.classes)[self.probabilities(images).argmax(1)]

    def arrays(self) -> Arrays:
        return self._arrays

    def save(self, path: PathLike) -> ModelCard:
        """Write the model file, which `load_model` reads."""
        self.card = write_model(path, self.card, self._arrays)
        return self.card

    @classmethod
    def _check_shape(cls, images: np.ndarray) -> None:
        if images.shape[1:] != (cls.size, cls.size):
            raise LungCADError(f"The images have the shape {images.shape}. Give [n, {cls.size}, {cls.size}] in HU.")

    @classmethod
    def _fit_many(cls, sets: Sequence[Examples], run: Run, **settings: Any) -> list[Arrays]:
        """In turn, unless a method can train several models at once."""
        stages = (run.create_stage(index / len(sets), (index + 1) / len(sets)) for index in range(len(sets)))
        return [cls._fit_arrays(examples, stage, **settings) for examples, stage in zip(sets, stages, strict=True)]

    @classmethod
    @abstractmethod
    def _fit_arrays(cls, examples: Examples, run: Run) -> Arrays: ...

    @abstractmethod
    def _predict_probabilities(self, images: np.ndarray) -> np.ndarray: ...
