"""Nodules with stated values, for testing rules and text without a network."""

import math

import numpy as np

from lungcad_core.nodule.result import Nodule


def create_nodule(diameter_mm, type="solid", suspicion=0.02, **fields):
    """A detected sphere. `fields` overrule any other field of `Nodule`."""
    ends_lps = ((0.0, 0.0, 0.0), (float(diameter_mm), 0.0, 0.0))
    solid_mm = {"solid": diameter_mm, "part-solid": diameter_mm / 2, "non-solid": 0}[type]
    defaults = {
        "centre_lps": (0.0, 0.0, 0.0),
        "long_axis_mm": diameter_mm,
        "short_axis_mm": diameter_mm,
        "long_axis_lps": ends_lps,
        "short_axis_lps": ends_lps,
        "volume_mm3": math.pi / 6 * diameter_mm**3,
        "solid_volume_mm3": math.pi / 6 * solid_mm**3,
        "mean_hu": -100.0,
        "dense_part_mm": solid_mm,
        "calcified": False,
        "spiculated": False,
        "suspicion_range": (suspicion, suspicion),
        "cut_offs": (0.05, 0.5),
        "ratings": {},
        "model": {},
        "box": np.s_[0:1, 0:1, 0:1],
        "mask": np.ones((1, 1, 1), bool),
        "grid": (*np.eye(4).ravel().tolist(), 1, 1, 1),
        "name": f"N{diameter_mm}",
        "confidence": 0.9,
        "detected": True,
    }
    return Nodule(type=type, suspicion=suspicion, **defaults | fields)
