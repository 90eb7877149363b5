"""The ILD paper's methods written the plain way, to check and to time ours against."""

import itertools

import numpy as np
import torch
from scipy import stats
from skimage import feature, filters, measure, morphology
from torch import nn

from lungcad_core.ild.paper.network import LRN_SIZE


def build_reference_network(classes, normalisation, depth=4):
    """Its parameters come in the order of PaperNetwork's."""
    layers = []
    for layer in range(depth):
        layers += [nn.Conv2d(64 if layer else 1, 64, 3 if layer else 4, padding=1), nn.ReLU()]
        if layer < 2:
            layers += [nn.LocalResponseNorm(LRN_SIZE, *normalisation), nn.MaxPool2d(3, 2)]
    hidden = nn.Linear(64 * (81 if depth == 1 else 16), 100)
    return nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(), nn.Dropout(0.5), nn.Linear(100, classes))


def extract_reference_network(network, classes, depth=4, copy=0):
    """One of a PaperNetwork's copies, as a plain network in evaluation mode."""
    plain = build_reference_network(classes, network.normalisation, depth).eval()
    with torch.no_grad():
        for reference_parameter, parameter in zip(plain.parameters(), network.parameters(), strict=True):
            reference_parameter.copy_(parameter.chunk(network.copies)[copy])
    return plain


def compute_reference_features(roi):
    """The 22 features of one ROI, with scikit-image and SciPy."""
    hu = np.clip(roi, -1024, 3071).astype(float)
    levels = np.minimum((hu + 1024) // 40, 31).astype(np.uint8)
    values = [hu.mean(), hu.std(), stats.skew(hu, None), stats.kurtosis(hu, None, fisher=False)]
    gradient = np.hypot(filters.sobel_h(hu), filters.sobel_v(hu)) / 2
    lines = levels.tolist() + levels.T.tolist()
    runs = np.array([len(list(run)) for line in lines for _, run in itertools.groupby(line)])
    values += [gradient.mean(), gradient.std(), np.mean(1 / runs**2), np.mean(runs**2)]
    matrix = feature.graycomatrix(levels, [1], np.arange(4) * np.pi / 4, 32, symmetric=True).sum(3, keepdims=True)
    values += [feature.graycoprops(matrix, name).item() for name in ("ASM", "contrast", "correlation", "homogeneity")]
    values.append(stats.entropy(matrix.ravel()))
    for top_hat in (morphology.white_tophat, morphology.black_tophat):
        image = top_hat(hu, np.ones((5, 5)))
        values += [image.mean(), image.std()]
    clusters = measure.regionprops(measure.label(hu < -950, connectivity=2))
    if not clusters:
        return np.array([*values, 0, 0, 0, 0, 0])
    areas = np.array([cluster.area for cluster in clusters])
    perimeters = np.array([measure.perimeter_crofton(cluster.image, 2) for cluster in clusters])
    long, short = np.transpose([cluster.inertia_tensor_eigvals for cluster in clusters]) + 1 / 12
    shapes = np.mean(4 * np.pi * areas / perimeters**2), np.mean(np.sqrt(long / short))
    return np.array([*values, len(areas), areas.mean(), areas.std(), *shapes])
