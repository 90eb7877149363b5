"""22 texture features after Chang et al. 2013, for many ROIs at once. The paper names the families, not the list."""

import numpy as np
from scipy import ndimage
from scipy.special import entr

from lungcad_core.imaging.morphology import dilate_image, erode_image

FEATURES = (
    *("mean", "sd", "skewness", "kurtosis"),
    *("gradient_mean", "gradient_sd"),
    *("short_run_emphasis", "long_run_emphasis"),
    *("angular_second_moment", "contrast", "correlation", "inverse_difference_moment", "entropy"),
    *("white_top_hat_mean", "white_top_hat_sd", "black_top_hat_mean", "black_top_hat_sd"),
    *("cluster_count", "cluster_area_mean", "cluster_area_sd", "cluster_circularity", "cluster_aspect_ratio"),
)
HU_RANGE = (-1024, 3071)
LEVELS = 32
LEVEL_HU = 40
TOP_HAT_SIZE = 5
CLUSTER_BELOW_HU = -950
CHUNK = 64


def clip_to_twelve_bit(hu: np.ndarray) -> np.ndarray:
    """Whole HU within the range of a 12-bit scanner, so that padding reads as air."""
    return np.clip(hu if hu.dtype.kind == "i" else np.rint(hu), *HU_RANGE).astype(np.int16)


def compute_texture_features(rois: np.ndarray) -> np.ndarray:
    """[n, 22], in the order of FEATURES, for ROIs [n, rows, columns] in HU."""
    features = np.zeros((len(rois), len(FEATURES)))
    for start in range(0, len(rois), CHUNK):
        hu = clip_to_twelve_bit(rois[start : start + CHUNK])
        levels = np.minimum((hu - HU_RANGE[0]) // LEVEL_HU, LEVELS - 1)
        families = (
            _compute_histogram_features(hu),
            _compute_gradient_features(hu),
            _compute_run_length_features(levels),
            _compute_co_occurrence_features(levels),
            _compute_top_hat_features(hu),
            _compute_cluster_features(hu),
        )
        features[start : start + CHUNK] = np.transpose([column for family in families for column in family])
    return features


def _compute_mean_and_sd(images: np.ndarray) -> list[np.ndarray]:
    values = images.reshape(len(images), -1).astype(np.float32)
    return [values.mean(1), values.std(1)]


def _compute_histogram_features(hu: np.ndarray) -> list[np.ndarray]:
    mean, sd = _compute_mean_and_sd(hu)
    scores = (hu.reshape(len(hu), -1) - mean[:, None]) / np.maximum(sd, 1e-6)[:, None]
    squares = scores * scores
    return [mean, sd, (squares * scores).mean(1), (squares * squares).mean(1)]


def _compute_gradient_features(hu: np.ndarray) -> list[np.ndarray]:
    """Of the Sobel magnitude, in HU a pixel."""
    padded = np.pad(hu, ((0, 0), (1, 1), (1, 1)), "edge")
    down = padded[:, 2:] - padded[:, :-2]
    across = padded[:, :, 2:] - padded[:, :, :-2]
    down = (down[:, :, :-2] + 2 * down[:, :, 1:-1] + down[:, :, 2:]).astype(np.float32)
    across = (across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:]).astype(np.float32)
    return _compute_mean_and_sd(np.sqrt(down * down + across * across) / 8)


def _compute_run_length_features(levels: np.ndarray) -> list[np.ndarray]:
    """Over the runs along rows and along columns together."""
    totals = np.zeros((3, len(levels)))
    for lines in (levels, levels.transpose(0, 2, 1)):
        begins = np.ones(lines.shape, bool)
        begins[..., 1:] = lines[..., 1:] != lines[..., :-1]
        starts = np.flatnonzero(begins)
        squares = np.diff(starts, append=begins.size).astype(float) ** 2
        firsts = np.searchsorted(starts, np.arange(len(lines)) * begins[0].size)
        totals += np.add.reduceat(1 / squares, firsts), np.add.reduceat(squares, firsts), begins.sum((1, 2))
    return list(totals[:2] / totals[2])


def _compute_co_occurrence_features(levels: np.ndarray) -> list[np.ndarray]:
    """Of one symmetric matrix that counts neighbours in all four directions."""
    count = len(levels)
    rows = (levels + LEVELS * np.arange(count)[:, None, None]) * LEVELS
    pairs = (
        rows[:, :, 1:] + levels[:, :, :-1],
        rows[:, 1:] + levels[:, :-1],
        rows[:, 1:, 1:] + levels[:, :-1, :-1],
        rows[:, 1:, :-1] + levels[:, :-1, 1:],
    )
    matrix = np.sum([np.bincount(pair.ravel(), minlength=count * LEVELS**2) for pair in pairs], 0)
    matrix = matrix.reshape(count, LEVELS, LEVELS)
    probabilities = (matrix + matrix.transpose(0, 2, 1)).reshape(count, -1) / (2 * matrix[0].sum())
    first, second = np.indices((LEVELS, LEVELS), float).reshape(2, -1)
    squared_distances = (first - second) ** 2
    contrast = probabilities @ squared_distances
    variance = probabilities @ first**2 - (probabilities @ first) ** 2
    correlation = 1 - contrast / (2 * np.maximum(variance, 1e-12))
    return [
        (probabilities * probabilities).sum(1),
        contrast,
        correlation,
        probabilities @ (1 / (1 + squared_distances)),
        entr(probabilities).sum(1),
    ]


def _compute_top_hat_features(hu: np.ndarray) -> list[np.ndarray]:
    radius = (0, TOP_HAT_SIZE // 2, TOP_HAT_SIZE // 2)
    white = hu - dilate_image(erode_image(hu, radius, box=True), radius, box=True)
    black = erode_image(dilate_image(hu, radius, box=True), radius, box=True) - hu
    return _compute_mean_and_sd(white) + _compute_mean_and_sd(black)


def _compute_cluster_features(hu: np.ndarray) -> list[np.ndarray]:
    """Of the 8-connected patches of low attenuation; all zero for an ROI without one."""
    low = np.pad(hu < CLUSTER_BELOW_HU, ((0, 0), (0, 1), (0, 1)))
    # The blank row and column keep the ROIs apart, so that they can be labelled as one tall image.
    labels, count = ndimage.label(low.reshape(-1, low.shape[2]), np.ones((3, 3)))
    flat = low.ravel()
    pixels = np.flatnonzero(low)
    cluster = labels.ravel()[pixels] - 1
    (roi, row, column) = np.unravel_index(pixels, low.shape)
    area = np.bincount(cluster, minlength=count)

    def average_by_cluster(values: np.ndarray) -> np.ndarray:
        return np.bincount(cluster, values, count) / area

    # Crofton's perimeter is pi / 2 for each place where a row or column leaves the cluster.
    exits = average_by_cluster(2 - flat[pixels + 1].astype(int) - flat[pixels + low.shape[2]]) * area
    circularity = 4 * np.pi * area / (np.pi / 2 * exits) ** 2
    down = row - average_by_cluster(row)[cluster]
    across = column - average_by_cluster(column)[cluster]
    tall = average_by_cluster(down * down)
    wide = average_by_cluster(across * across)
    slanted = average_by_cluster(down * across)
    # A pixel is a unit square, with a variance of 1/12: a line one pixel wide then has a finite ratio.
    middle = (tall + wide) / 2 + 1 / 12
    half_gap = np.hypot((tall - wide) / 2, slanted)
    owner = np.rint(average_by_cluster(roi)).astype(int)
    clusters = np.bincount(owner, minlength=len(hu))

    def average_by_roi(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner, values, len(hu)) / np.maximum(clusters, 1)

    mean_area = average_by_roi(area)
    aspect = np.sqrt((middle + half_gap) / (middle - half_gap))
    return [
        clusters,
        mean_area,
        np.sqrt(average_by_roi((area - mean_area[owner]) ** 2)),
        *map(average_by_roi, (circularity, aspect)),
    ]
