"""A scan's sampling resolution, and downsampling a region to a coarser one."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.imaging.description import get_thickness_mm
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.scan import Scan


class Resolution(NamedTuple):
    """Of axial slices."""

    pixel_mm: float
    thickness_mm: float
    step_mm: float

    @classmethod
    def from_scan(cls, scan: Scan) -> Resolution:
        step_mm = float(np.median(scan.axial.slice_widths_mm))
        return cls(max(scan.axial.pixel_mm), get_thickness_mm(scan) or 1.0, step_mm)

    def select_coarser(self, other: Resolution) -> Resolution:
        """The maximum of each field."""
        return Resolution(*map(max, self, other))

    def is_finer_than(self, other: Resolution) -> bool:
        """In any field, and by more than the 20% by which one protocol varies with the patient's size."""
        return any(other_mm > 1.2 * size_mm for size_mm, other_mm in zip(self, other, strict=True))


def downsample_region(
    scan: Scan, resolution: Resolution, centre_lps: ArrayLike, radius_mm: float, offset_mm: float = 0
) -> Scan:
    """The part of `scan` within `radius_mm` of `centre_lps`, averaged to `resolution`. One output slice lies
    `offset_mm` from the centre."""
    axial = scan.axial
    native = Resolution.from_scan(scan)
    centre = axial.index_at(centre_lps)
    centre_mm = float(np.interp(centre[0], np.arange(len(axial.hu)), axial.positions_mm))
    # Overlapping input slices already contribute part of the blur.
    width_mm = math.sqrt(max(resolution.thickness_mm**2 - native.thickness_mm**2, 0) + native.step_mm**2)
    axes = [(axial.positions_mm, centre_mm + offset_mm, resolution.step_mm, width_mm)]
    if axial.gaps.all():  # There are no data between the slices, so they keep their positions.
        axes = [(axial.positions_mm, axial.positions_mm[round(centre[0])], native.step_mm, 0.01)]
    for index, length, pixel_mm in zip(centre[1:], axial.hu.shape[1:], axial.pixel_mm, strict=True):
        axes.append((np.arange(length) * pixel_mm, round(index) * pixel_mm, resolution.pixel_mm, resolution.pixel_mm))
    spans, weights, indices = zip(*(_compute_box_weights(*axis, radius_mm) for axis in axes), strict=True)
    hu = as_hu(axial.hu[spans]).astype(np.float32)
    for axis_weights in weights:
        hu = np.tensordot(hu, axis_weights, (0, 1))
    origins = axial.point_at([(plane, indices[1][0], indices[2][0]) for plane in indices[0]])
    row_scale, column_scale = np.divide(resolution.pixel_mm, axial.pixel_mm)
    details = replace(scan.details, thickness_mm=resolution.thickness_mm, files=())
    return Scan(as_hu(hu), origins, row_scale * axial.row_step_lps, column_scale * axial.column_step_lps, details)


def _compute_box_weights(
    positions_mm: np.ndarray, centre_mm: float, step_mm: float, width_mm: float, radius_mm: float
) -> tuple[slice, np.ndarray, np.ndarray]:
    """For one axis: the span of input samples, their weights in each output sample, and each output's input index."""
    count = math.ceil(radius_mm / step_mm)
    targets = np.clip(centre_mm, positions_mm[0], positions_mm[-1]) + step_mm * np.arange(-count, count + 1)
    targets = targets[(targets >= positions_mm[0] - 1e-6) & (targets <= positions_mm[-1] + 1e-6)]
    edges = np.concatenate([[-np.inf], (positions_mm[1:] + positions_mm[:-1]) / 2, [np.inf]])
    weights = np.diff(np.clip((edges - targets[:, None]) / width_mm, -0.5, 0.5)).astype(np.float32)
    input_indices = np.flatnonzero(weights.any(0))
    span = slice(input_indices[0], input_indices[-1] + 1)
    return span, weights[:, span], np.interp(targets, positions_mm, np.arange(len(positions_mm)))
