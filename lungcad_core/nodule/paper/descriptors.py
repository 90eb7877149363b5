"""SIFT, local binary patterns and Hurst coefficients, for many square ROIs at once."""

import math
from itertools import product

import numpy as np
from scipy import ndimage

HURST_RADII = (3, 5, 7, 9, 11)
LBP_RADII = (1, 3)
NEIGHBOURS = 8


def compute_sift_descriptors(images: np.ndarray) -> np.ndarray:
    """[n, 128]: Lowe's descriptor of each whole image, as of a keypoint at its centre, turned to its main direction."""
    count, size = images.shape[:2]
    down, across = np.gradient(ndimage.gaussian_filter(images.astype(np.float32), 1.0, axes=(1, 2)), axis=(1, 2))
    y, x = (np.indices((size, size), np.float32).reshape(2, -1) - (size - 1) / 2) / (size / 2)
    strength = np.hypot(down, across).reshape(count, -1) * np.exp(-(x * x + y * y) / 2)
    direction = np.arctan2(down, across).reshape(count, -1)
    sectors = np.rint(direction * 18 / np.pi).astype(int) % 36
    main = _compute_row_histograms(sectors, 36, strength)
    main = ndimage.gaussian_filter1d(main, 1.0, mode="wrap").argmax(1)[:, None].astype(np.float32) * (np.pi / 18)
    cos = np.cos(main)
    sin = np.sin(main)
    cells = np.arange(4, dtype=np.float32)[:, None] - 1.5
    offsets = [2 * position[:, None] - cells for position in (cos * y - sin * x, cos * x + sin * y)]
    rows, columns = ((1 - np.abs(offset)).clip(min=0) for offset in offsets)
    turns = ((direction - main) * (4 / np.pi) % 8)[:, None] - np.arange(8, dtype=np.float32)[:, None]
    from_opposite = np.abs(turns) - 4
    bins = (np.abs(from_opposite) - 3).clip(min=0) * strength[:, None]
    descriptors = (rows[:, :, None] * columns[:, None]).reshape(count, 16, -1) @ bins.transpose(0, 2, 1)
    return _normalise_rows(np.minimum(_normalise_rows(descriptors.reshape(count, -1)), 0.2))


def compute_lbp_histograms(images: np.ndarray) -> np.ndarray:
    """[n, 40]: the shares of the ten uniform patterns, at two radii, in each image and in its gradient magnitude."""
    gradient = np.hypot(*np.gradient(images, axis=(1, 2)))
    codes = [compute_uniform_patterns(values, radius) for values in (images, gradient) for radius in LBP_RADII]
    frequencies = [
        _compute_row_histograms(code.reshape(len(code), -1), NEIGHBOURS + 2) / code[0].size for code in codes
    ]
    return np.hstack(frequencies)


def compute_uniform_patterns(images: np.ndarray, radius: int) -> np.ndarray:
    """Ojala's rotation-invariant uniform pattern, from 0 to 9, of each pixel at least `radius` from the edge.

    scikit-image's `local_binary_pattern` gives the same codes in 0.19 ms an ROI, against 0.03 ms here. Every fold of
    `evaluate nodule` calls this four times for each of thousands of ROIs.
    """
    size = images.shape[1] - 2 * radius
    bits = []

    def compute_offset_difference(down: int, across: int) -> np.ndarray:
        top = radius + down
        left = radius + across
        return images[:, top : top + size, left : left + size] - images[:, radius:-radius, radius:-radius]

    for angle in np.arange(NEIGHBOURS) * 2 * np.pi / NEIGHBOURS:
        y = round(-radius * math.sin(angle), 5)
        x = round(radius * math.cos(angle), 5)
        corners = sorted(product({math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)}))
        differences = [
            (1 - abs(y - down)) * (1 - abs(x - across)) * compute_offset_difference(down, across)
            for down, across in corners
        ]
        bits.append(sum(differences) >= 0)
    ring = np.array(bits)
    changes = (ring != np.roll(ring, 1, 0)).sum(0, np.uint8)
    return np.where(changes <= 2, ring.sum(0, np.uint8), NEIGHBOURS + 1)


def compute_hurst_coefficients(images: np.ndarray) -> np.ndarray:
    """[n, 5]: the log-log slope of the mean absolute difference against distance, up to each of HURST_RADII.

    It is 1 for a ramp, and 0 for white noise or a constant image.
    """
    distances = np.arange(1, HURST_RADII[-1] + 1)

    def compute_mean_difference(lines: np.ndarray, step: int) -> np.ndarray:
        steps: np.ndarray = lines[:, step:] - lines[:, :-step]
        return np.abs(steps).mean((1, 2))

    columns = images.transpose(0, 2, 1)
    differences = [
        compute_mean_difference(images, step) + compute_mean_difference(columns, step) for step in distances.tolist()
    ]
    logs = np.log(np.array(differences).clip(min=1e-6), dtype=float)
    log_distances = np.log(distances)
    slopes = [np.polyfit(log_distances[:radius], logs[:radius], 1)[0] for radius in HURST_RADII]
    return np.column_stack(slopes)


def _compute_row_histograms(bins: np.ndarray, count: int, weights: np.ndarray | None = None) -> np.ndarray:
    """One histogram for each row."""
    indices = (bins + count * np.arange(len(bins))[:, None]).ravel()
    return np.bincount(indices, None if weights is None else weights.ravel(), count * len(bins)).reshape(-1, count)


def _normalise_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
