"""A nodule's size on two scans, measured at one resolution."""

from __future__ import annotations

import math
from statistics import median
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.resampling.resolution import Resolution, downsample_region
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.nodule.assessment import assess_nodule
from lungcad_core.nodule.follow_up.attenuation import measure_attenuation_change
from lungcad_core.nodule.result import Nodule
from lungcad_core.nodule.rounding import round_mm
from lungcad_core.nodule.uncertainty import Uncertainty, estimate_uncertainty

if TYPE_CHECKING:
    from lungcad_core.learning.models import ModelChoice
    from lungcad_core.nodule.model import RatesNodules


class Size(TypedDict):
    mean_mm: float
    dense_part_mm: float
    volume_mm3: float | None


class Comparison(TypedDict):
    """JSON values, so that a scene can store them."""

    before: Size
    now: Size
    slice_mm: float
    """The coarser scan's slice thickness or step, whichever is larger."""
    pixel_mm: float
    method: str
    """Both scans have "one resolution", the finer was "coarsened", or they were measured at "two resolutions"."""
    outlined: Size
    """The current nodule on its own scan. The comparison is stale once that differs."""
    tissue_gain: NotRequired[float]
    solid_gain: NotRequired[float]
    """Those of `AttenuationChange`. Absent if the CT values were not compared."""


def estimate_comparison_uncertainty(comparison: Comparison) -> Uncertainty:
    scale = 2 if comparison["method"] == "two resolutions" else 1
    return estimate_uncertainty(comparison["before"]["mean_mm"], comparison["slice_mm"], scale)


def compare_sizes(
    scan: Scan,
    nodule: Nodule,
    prior: Scan,
    prior_nodule: Nodule,
    model: ModelChoice[RatesNodules] = None,
    registered_point_lps: Point | None = None,
) -> Comparison:
    """Measure both at the coarser scan's resolution, since thick slices alone make a nodule smaller and fainter.

    `registered_point_lps` is the centre of `nodule` mapped to `prior`; by default the centre of `prior_nodule`.
    """
    resolutions = (Resolution.from_scan(scan), Resolution.from_scan(prior))
    common_resolution = Resolution.select_coarser(*resolutions)
    comparison = compare_as_segmented(nodule, prior_nodule, resolutions)
    if comparison["method"] == "two resolutions":
        current_size = _measure_at_resolution(common_resolution, scan, nodule, model)
        prior_size = _measure_at_resolution(common_resolution, prior, prior_nodule, model)
        if current_size and prior_size:
            comparison.update({"now": current_size, "before": prior_size, "method": "coarsened"})
    change = measure_attenuation_change(scan, nodule, prior, registered_point_lps or prior_nodule.centre_lps)
    comparison.update({"tissue_gain": change.tissue_gain, "solid_gain": change.solid_gain})
    return comparison


def compare_as_segmented(
    nodule: Nodule, prior_nodule: Nodule, resolutions: tuple[Resolution, Resolution] | None = None
) -> Comparison:
    """Each size as measured on its own scan. `resolutions` default to the nodules' voxel sizes."""
    resolutions = resolutions or (_get_voxel_resolution(nodule), _get_voxel_resolution(prior_nodule))
    common_resolution = Resolution.select_coarser(*resolutions)
    differs = any(resolution.is_finer_than(common_resolution) for resolution in resolutions)
    return Comparison(
        before=get_size(prior_nodule),
        now=get_size(nodule),
        slice_mm=round(max(common_resolution.thickness_mm, common_resolution.step_mm), 2),
        pixel_mm=round(common_resolution.pixel_mm, 2),
        method="two resolutions" if differs else "one resolution",
        outlined=get_size(nodule),
    )


def get_size(nodule: Nodule) -> Size:
    return Size(mean_mm=nodule.mean_diameter_mm, dense_part_mm=nodule.dense_part_mm, volume_mm3=nodule.volume_mm3)


def _measure_at_resolution(
    resolution: Resolution, scan: Scan, nodule: Nodule, model: ModelChoice[RatesNodules]
) -> Size | None:
    """The median over three offsets of the thicker slices. None if the nodule is found at none of them."""
    if not Resolution.from_scan(scan).is_finer_than(resolution):
        return get_size(nodule)
    samples = []
    radius_mm = 1.5 * nodule.long_axis_mm + 30
    for fraction in (-1 / 3, 0, 1 / 3):
        try:
            region = downsample_region(scan, resolution, nodule.centre_lps, radius_mm, fraction * resolution.step_mm)
            sample = assess_nodule(region, nodule.centre_lps, model)
        except LungCADError:
            continue
        if math.dist(sample.centre_lps, nodule.centre_lps) <= max(nodule.short_axis_mm / 2, resolution.step_mm):
            samples.append(sample)
    if not samples:
        return None
    volumes_mm3 = [sample.volume_mm3 for sample in samples if sample.volume_mm3]
    return Size(
        mean_mm=round_mm(median(sample.mean_diameter_mm for sample in samples)),
        dense_part_mm=round_mm(median(sample.dense_part_mm for sample in samples)),
        volume_mm3=median(volumes_mm3) if volumes_mm3 and nodule.volume_mm3 else None,
    )


def _get_voxel_resolution(nodule: Nodule) -> Resolution:
    steps = np.reshape(nodule.grid[:16], (4, 4))[:3, :3].T
    *pixels_mm, step_mm = np.linalg.norm(steps[np.abs(steps[:, 2]).argsort()], axis=1).tolist()
    return Resolution(max(pixels_mm), step_mm, step_mm)
