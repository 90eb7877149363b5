"""The measurement error between two scans of an unchanged nodule."""

import math
from typing import NamedTuple

from lungcad_core.nodule.rounding import round_mm

VOLUME_NOISE_PERCENT = 25
"""The minimum error in volume, however thin the slices."""


class Uncertainty(NamedTuple):
    mean_mm: float
    dense_part_mm: float
    volume_percent: float


def estimate_uncertainty(size_mm: float, slice_mm: float, scale: float = 1) -> Uncertainty:
    """The 95% limits of agreement. Testing/benchmarks/growth_uncertainty.py checks them."""
    mean_mm = scale * math.hypot(0.6, 0.06 * size_mm, 0.3 * slice_mm)
    dense_part_mm = math.hypot(mean_mm, scale * 0.5 * slice_mm)
    volume_percent = scale * max(VOLUME_NOISE_PERCENT, 100 * slice_mm / size_mm)
    return Uncertainty(round_mm(mean_mm), round_mm(dense_part_mm), round(volume_percent))
