"""Effusion and pneumothorax, by side, from the anatomy's compartments."""

from typing import Any

import numpy as np

from lungcad_core.anatomy.inspection import Inspection
from lungcad_core.anatomy.names import COMPARTMENT_MASK, PLEURAL_AIR, PLEURAL_FLUID, SIDE_SHIFT, SIDES
from lungcad_core.exam.opacity import Opacity, measure_opacity
from lungcad_core.imaging.boxes import find_bounding_box

COMPARTMENTS = {"pneumothorax": PLEURAL_AIR, "effusion": PLEURAL_FLUID}
MIN_VOLUME_ML = 20
"""A pleural space normally holds up to about this much fluid, and smaller volumes are mostly segmentation errors."""
COUNTING_STRIDE = 4
MIN_BILATERAL_FRACTION = 0.3
"""Less of the free air than this beyond the midline is taken for a mediastinal shift."""


def find_pleural_opacities(inspection: Inspection, model: dict[str, Any]) -> list[Opacity]:
    """At most one finding of each kind on each side. `model` is the stamp of the chest model."""
    scan = inspection.scan
    compartments = inspection.anatomy.compartments if inspection.anatomy else None
    if compartments is None:
        compartments = _label_free_air(inspection)
    if compartments is None:
        return []
    label_count = (len(SIDES) << SIDE_SHIFT) + COMPARTMENT_MASK + 1
    sample = compartments[:, ::COUNTING_STRIDE, ::COUNTING_STRIDE]
    counts = np.array([np.bincount(plane[plane > 0], minlength=label_count) for plane in sample])
    volumes_ml = scan.slice_widths_mm @ counts * np.prod(scan.pixel_mm) * COUNTING_STRIDE**2 / 1000
    opacities = []
    for kind, compartment in COMPARTMENTS.items():
        for side_label in range(1, len(SIDES) + 1):
            label = side_label << SIDE_SHIFT | compartment
            if volumes_ml[label] >= MIN_VOLUME_ML:
                mask = compartments == label
                box = find_bounding_box(mask)
                mask = mask[box].copy()
                opacities.append(measure_opacity(scan, kind, model, box, mask, np.broadcast_to(side_label, mask.shape)))
    return opacities


def _label_free_air(inspection: Inspection) -> np.ndarray | None:
    """For a lung model without compartments: the air that the quality check found, with its side."""
    if inspection.free_air is None or inspection.anatomy is None:
        return None
    scan = inspection.scan
    air = scan.to_axial(inspection.free_air)
    columns = find_bounding_box(air | (scan.to_axial(inspection.anatomy.lungs) > 0))[2]
    is_left = np.arange(air.shape[2]) >= (columns.start + columns.stop) / 2
    left_fraction = np.count_nonzero(air[..., is_left]) / np.count_nonzero(air)
    if min(left_fraction, 1 - left_fraction) < MIN_BILATERAL_FRACTION:
        is_left[:] = left_fraction > 0.5
    return scan.from_axial(air * ((1 + is_left) << SIDE_SHIFT | PLEURAL_AIR).astype(np.uint8))
