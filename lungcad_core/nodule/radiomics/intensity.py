"""IBSI's intensity-based statistics and intensity histogram features."""

import numpy as np


def compute_statistics(values: np.ndarray) -> dict[str, float]:
    return _describe_distribution(values) | {"energy": (values**2).sum(), "rms": np.sqrt((values**2).mean())}


def compute_histogram_features(levels: np.ndarray) -> dict[str, float]:
    """`levels` are discretised grey levels, starting at 1."""
    counts = np.bincount(levels)[1:]
    probabilities = counts / len(levels)
    modes = np.flatnonzero(counts == counts.max()) + 1
    gradient = np.gradient(counts) if len(counts) > 1 else np.zeros(1)
    return _describe_distribution(levels) | {
        "mode": modes[np.abs(modes - levels.mean()).argmin()],
        "entropy": compute_entropy(probabilities),
        "uniformity": (probabilities**2).sum(),
        "max_grad": gradient.max(),
        "max_grad_gl": float(gradient.argmax() + 1),
        "min_grad": gradient.min(),
        "min_grad_gl": float(gradient.argmin() + 1),
    }


def compute_entropy(probabilities: np.ndarray) -> float:
    """Return the Shannon entropy in bits."""
    positive = probabilities[probabilities > 0]
    return float(positive @ np.log2(1 / positive))


def _describe_distribution(values: np.ndarray) -> dict[str, float]:
    mean = values.mean()
    variance = values.var()
    p10, p25, median, p75, p90 = np.percentile(values, (10, 25, 50, 75, 90))
    robust_values = values[(values >= p10) & (values <= p90)]
    return {
        "mean": mean,
        "var": variance,
        "skew": variance and ((values - mean) ** 3).mean() / variance**1.5,
        "kurt": variance and ((values - mean) ** 4).mean() / variance**2 - 3,
        "median": median,
        "min": values.min(),
        "p10": p10,
        "p90": p90,
        "max": values.max(),
        "iqr": p75 - p25,
        "range": np.ptp(values),
        "mad": np.abs(values - mean).mean(),
        "rmad": np.abs(robust_values - robust_values.mean()).mean(),
        "medad": np.abs(values - median).mean(),
        "cov": np.sqrt(variance) / mean,
        "qcod": (p75 - p25) / (p75 + p25),
    }
