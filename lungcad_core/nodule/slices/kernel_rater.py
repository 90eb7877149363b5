"""The kernel ridge regression that rates nodules on one slice, and in 3D in the format of 0.2.0."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from lungcad_core.learning.model_file import Arrays
from lungcad_core.nodule.model import Rating, build_rating

SUSPICION, CALCIFICATION, TEXTURE, SPICULATION = range(4)
GAUSSIAN_GAMMA = 0.01
LINEAR_WEIGHT = 3e-4


@dataclass(frozen=True)
class KernelRater:
    """Takes measured features, and a network's embedding projected onto its principal components."""

    embedding_mean: np.ndarray
    embedding_axes: np.ndarray
    examples: np.ndarray
    coefficients: np.ndarray
    """[example, output], or [example, member, output]."""
    offsets: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Arrays, embedding_key: str) -> "KernelRater":
        keys = (f"{embedding_key}_mean", f"{embedding_key}_axes", "examples", "coefficients", "offsets")
        return cls(*(arrays[key] for key in keys))

    def predict_outputs(self, measurements: np.ndarray, embedding: np.ndarray) -> np.ndarray:
        # Not `@`: numpy's matrix products start threads that then spin, and slow the next network.
        components = np.einsum("i,ij", embedding - self.embedding_mean, self.embedding_axes)
        features = np.concatenate([measurements, components])
        kernel = compute_kernel(features[None], self.examples)[0]
        return np.einsum("i,i...", kernel, self.coefficients) + self.offsets


def compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Gaussian plus the linear kernel of each row of `first` with each row of `second`."""
    first = first.astype(float)
    second = second.astype(float)
    linear = np.einsum("ik,jk->ij", first, second)
    return np.exp(-GAUSSIAN_GAMMA * cdist(first, second, "sqeuclidean")) + LINEAR_WEIGHT * linear


def convert_outputs(outputs: np.ndarray, settings: dict[str, Any]) -> Rating:
    """Return the rating from the members' `outputs` [member, output]."""
    mean = outputs.mean(0)
    calcification = float(expit(8 * (mean[CALCIFICATION] - 0.5)))
    return build_rating(outputs[:, SUSPICION], calcification, mean[TEXTURE], mean[SPICULATION], settings)
