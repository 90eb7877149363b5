"""Volumes of each pattern, and densitometry, in one region of the lung."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lungcad_core.patterns import PATTERNS

KIND_COUNT = len(PATTERNS) + 3
"""A voxel of the lung has a label value, from 0, or else is vessel or airway."""
HISTOGRAM_MIN_HU = -1500
HISTOGRAM_BIN_COUNT = 4096
BIN_HU = np.arange(HISTOGRAM_BIN_COUNT) + HISTOGRAM_MIN_HU


@dataclass(frozen=True)
class Region:
    """One region of the lung. `volume_ml`, the patterns and densitometry exclude vessels and airways."""

    volume_ml: float | None
    """None on a single slice, as is each value of `ml`."""
    ml: dict[str, float | None]
    percent: dict[str, float]
    fibrosis_percent: float
    """Reticular and honeycombing together."""
    laa950_percent: float
    perc15_hu: float
    haa_percent: float
    mean_hu: float
    vessel_ml: float | None = None
    vessel_percent: float | None = None
    """Of all that the lung mask holds here. Both are None where there is no volume to trace vessels in."""
    normalised_laa950_percent: float | None = None
    normalised_perc15_hu: float | None = None
    """As under a soft kernel. Both are None in a map stored by LungCAD 0.1, and can be in a region under 8 mm high."""

    @property
    def emphysema_index_percent(self) -> float:
        """The emphysema figure to lead with: LAA-950, normalised to a soft kernel where that is available."""
        return self.laa950_percent if self.normalised_laa950_percent is None else self.normalised_laa950_percent

    @property
    def honeycombing_share_percent(self) -> float | None:
        """Honeycombing's share of the fibrosis, or None without fibrosis."""
        return 100 * self.percent["honeycombing"] / self.fibrosis_percent if self.fibrosis_percent else None


def quantify_region(
    kind_counts: np.ndarray,
    raw_histogram: np.ndarray,
    soft_histogram: np.ndarray,
    voxel_ml: float | None,
    has_trees: bool,
) -> Region:
    """Return a region's figures from its voxel count of each kind, and its histograms before and after normalising."""
    vessel_count = float(kind_counts[-2])
    is_high_attenuation = (BIN_HU > -600) & (BIN_HU < -250)
    return Region(
        **compute_pattern_fields(kind_counts[1:-2], voxel_ml),
        laa950_percent=_compute_laa950_percent(raw_histogram),
        perc15_hu=_compute_perc15_hu(raw_histogram),
        haa_percent=float(100 * raw_histogram[is_high_attenuation].sum() / raw_histogram.sum()),
        mean_hu=float((raw_histogram * BIN_HU).sum() / raw_histogram.sum()),
        vessel_ml=vessel_count * voxel_ml if has_trees and voxel_ml else None,
        vessel_percent=100 * vessel_count / float(kind_counts.sum()) if has_trees else None,
        normalised_laa950_percent=_compute_laa950_percent(soft_histogram) if soft_histogram.any() else None,
        normalised_perc15_hu=_compute_perc15_hu(soft_histogram) if soft_histogram.any() else None,
    )


def compute_pattern_fields(pattern_counts: np.ndarray, voxel_ml: float | None) -> dict[str, Any]:
    """Return the fields of `Region` that follow from the voxel count of each of PATTERNS."""
    total_count = float(pattern_counts.sum())
    counts = dict(zip(PATTERNS, pattern_counts.tolist(), strict=True))
    percent = {name: 100 * count / total_count for name, count in counts.items()}
    return {
        "volume_ml": None if voxel_ml is None else total_count * voxel_ml,
        "ml": {name: None if voxel_ml is None else count * voxel_ml for name, count in counts.items()},
        "percent": percent,
        "fibrosis_percent": percent["reticular"] + percent["honeycombing"],
    }


def _compute_laa950_percent(histogram: np.ndarray) -> float:
    return float(100 * histogram[BIN_HU < -950].sum() / histogram.sum())


def _compute_perc15_hu(histogram: np.ndarray) -> float:
    rank = 0.15 * (histogram.sum() - 1)
    bins = np.searchsorted(histogram.cumsum(), np.floor(rank) + np.array([0.5, 1.5]))
    lower_hu, upper_hu = BIN_HU[bins.clip(0, np.flatnonzero(histogram)[-1])]
    return float(lower_hu + (upper_hu - lower_hu) * (rank % 1))
