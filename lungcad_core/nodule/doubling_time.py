"""The volume doubling time."""

import math

from lungcad_core.nodule.uncertainty import VOLUME_NOISE_PERCENT


def compute_doubling_days(prior_mm3: float, current_mm3: float, days: float) -> float | None:
    """None unless the volume rose by VOLUME_NOISE_PERCENT or more, so never negative or infinite."""
    has_grown = round(100 * (current_mm3 / prior_mm3 - 1), 6) >= VOLUME_NOISE_PERCENT
    return days * math.log(2) / math.log(current_mm3 / prior_mm3) if has_grown else None
