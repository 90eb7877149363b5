"""Checks of a claimed change against the CT values themselves, independent of any model's segmentation.

Both scans are smoothed to one sharpness and slice thickness, and sampled at the same anatomical points.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from lungcad_core.imaging.resampling.resolution import Resolution
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.result import Nodule

SMOOTHING_SIGMA_MM = 1.0
SHARPNESS_STEP_MM = 0.5
MAX_SHARPNESS_STEP_COUNT = 8
"""The sharper scan gets further Gaussian blurs of SHARPNESS_STEP_MM until its surroundings match the other's."""
MAX_SHARPNESS_RATIO = 1.05
BACKGROUND_MARGINS_MM = (3, 6, 9)
LUNG_BELOW_HU = -400
MIN_LUNG_FRACTION = 0.2
MAX_POINT_COUNT = 2000
MIN_SIZE_IN_SLICES = 1.5
MIN_CONTRAST_HU = 50
MIN_DETECTABILITY_MM = 20
"""For contrast times diameter over pixel noise (the Rose criterion): 4 mm of solid tissue at 60 HU of noise."""
MAX_RESIDUAL_FRACTION = 0.5
"""A nodule is absent only if the other scan has less than this fraction of its contrast at that position."""
REGISTRATION_ERROR_MM = 1.5
_DIRECTIONS = np.random.default_rng(0).standard_normal((400, 3))
_DIRECTIONS /= np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True)
_LAPLACIAN_STEPS_MM = np.array([(2, 0, 0), (-2, 0, 0), (0, 2, 0), (0, -2, 0)])


class AttenuationChange(NamedTuple):
    tissue_gain: float
    """The fraction of the tissue within the current segmentation that the prior lacks there."""
    solid_gain: float
    """The increase in tissue fraction within the current solid part: 1 is from aerated lung to soft tissue."""


class Neighbourhood:
    """The CT values around `centre_lps`, smoothed to SMOOTHING_SIGMA_MM and to slices of `thickness_mm`."""

    def __init__(self, scan: Scan, centre_lps: ArrayLike, radius_mm: float, thickness_mm: float) -> None:
        self._axial = scan.axial
        self._centre_lps = np.asarray(centre_lps, float)
        resolution = Resolution.from_scan(scan)
        voxel_mm = np.array([resolution.step_mm, *self._axial.pixel_mm])
        self._in_plane_voxels_per_mm = (0, 1, 1) / voxel_mm
        shape = np.array(self._axial.hu.shape)
        centre = np.rint(self._axial.index_at(self._centre_lps)).astype(int).clip(0, shape - 1)
        extent = np.ceil((radius_mm + BACKGROUND_MARGINS_MM[-1] + thickness_mm) / voxel_mm).astype(int)
        self._corner = np.maximum(centre - extent, 0)
        box = tuple(map(slice, self._corner, centre + extent + 1))
        self._hu = np.fmax(self._axial.hu[box].astype(np.float32), -1200)
        # A slice of thickness t blurs with a variance of t² / 12.
        added_variance = max(thickness_mm**2 - resolution.thickness_mm**2, 0) / 12
        sigmas_mm = (math.sqrt(SMOOTHING_SIGMA_MM**2 + added_variance), SMOOTHING_SIGMA_MM, SMOOTHING_SIGMA_MM)
        self._smoothed = ndimage.gaussian_filter(self._hu, sigmas_mm / voxel_mm, mode="nearest", truncate=3)
        self._shell_offsets_mm = np.concatenate([_DIRECTIONS * (radius_mm + mm) for mm in BACKGROUND_MARGINS_MM])
        shell = self.sample_hu(self._shell_offsets_mm)
        is_lung = shell < LUNG_BELOW_HU
        self.background_hu = float(np.median(shell[is_lung] if is_lung.mean() >= MIN_LUNG_FRACTION else shell))

    def sample_hu(self, offsets_mm: np.ndarray) -> np.ndarray:
        """Clipped at 0 HU, so that neither calcium nor contrast medium counts as more tissue."""
        voxels = self._axial.index_at(self._centre_lps + offsets_mm) - self._corner
        return np.minimum(ndimage.map_coordinates(self._smoothed, voxels.T, order=1, mode="nearest"), 0)

    def measure_sharpness(self) -> float:
        """The mean in-plane Laplacian, in HU/mm², of the vessels and other structures around the nodule."""
        centre_hu = self.sample_hu(self._shell_offsets_mm)
        neighbours_hu = [self.sample_hu(self._shell_offsets_mm + step) for step in _LAPLACIAN_STEPS_MM]
        return float(np.abs(np.mean(neighbours_hu, axis=0) - centre_hu).mean())

    def blur_slices(self, sigma_mm: float) -> None:
        self._smoothed = ndimage.gaussian_filter(
            self._smoothed, sigma_mm * self._in_plane_voxels_per_mm, mode="nearest"
        )

    def measure_tissue_fraction(self, offsets_mm: np.ndarray) -> float:
        """0 for the surrounding lung, whatever the depth of the breath, and 1 for soft tissue."""
        background_hu = min(self.background_hu, LUNG_BELOW_HU)
        return 1 - float(self.sample_hu(offsets_mm).mean()) / background_hu

    def estimate_noise_hu(self) -> float:
        """The standard deviation in the lung, from pixels two apart, between which a kernel leaves no correlation."""
        differences = (self._hu[..., 2:] - self._hu[..., :-2])[self._smoothed[..., 1:-1] < LUNG_BELOW_HU]
        return float(np.median(np.abs(differences))) / 0.954 if len(differences) else 0.0


def find_absence_limitation(scan: Scan, nodule: Nodule, other_scan: Scan, other_point_lps: ArrayLike) -> str | None:
    """Why `other_scan` cannot prove that `nodule` is absent at `other_point_lps`, or None if it can.

    "resolution": its slices are too thick. "contrast": its noise or lung density would hide the nodule. "opacity": it
    has tissue there.
    """
    if nodule.mean_diameter_mm < MIN_SIZE_IN_SLICES * max(Resolution.from_scan(other_scan)):
        return "resolution"
    source, target, offsets_mm = _build_neighbourhoods(scan, nodule, other_scan, other_point_lps)
    contrast_hu = float(source.sample_hu(offsets_mm).mean()) - max(source.background_hu, target.background_hu)
    noise_limit_hu = MIN_DETECTABILITY_MM * target.estimate_noise_hu() / nodule.mean_diameter_mm
    if contrast_hu < max(MIN_CONTRAST_HU, noise_limit_hu):
        return "contrast"
    shifts_mm = REGISTRATION_ERROR_MM * np.concatenate([np.zeros((1, 3)), np.eye(3), -np.eye(3)])
    residual = max(target.measure_tissue_fraction(offsets_mm + shift) for shift in shifts_mm)
    return "opacity" if residual >= MAX_RESIDUAL_FRACTION * source.measure_tissue_fraction(offsets_mm) else None


def measure_attenuation_change(
    scan: Scan, nodule: Nodule, prior: Scan, prior_point_lps: ArrayLike
) -> AttenuationChange:
    """`prior_point_lps` is the position on `prior` that corresponds to the centre of `nodule`."""
    current, previous, offsets_mm = _build_neighbourhoods(scan, nodule, prior, prior_point_lps)
    tissue_fraction = max(current.measure_tissue_fraction(offsets_mm), 0.01)
    # The densest points, as many as a solid part of the measured diameter takes up.
    solid_fraction = min(nodule.dense_part_mm / nodule.long_axis_mm, 1) ** 3
    solid_count = max(round(solid_fraction * len(offsets_mm)), 3)
    solid_offsets_mm = offsets_mm[np.argsort(current.sample_hu(offsets_mm))[-solid_count:]]
    return AttenuationChange(
        round(1 - previous.measure_tissue_fraction(offsets_mm) / tissue_fraction, 3),
        round(
            current.measure_tissue_fraction(solid_offsets_mm) - previous.measure_tissue_fraction(solid_offsets_mm), 3
        ),
    )


def _build_neighbourhoods(
    scan: Scan, nodule: Nodule, other_scan: Scan, other_point_lps: ArrayLike
) -> tuple[Neighbourhood, Neighbourhood, np.ndarray]:
    """The neighbourhoods on both scans at equal sharpness, and the offsets of the nodule's voxels from its centre."""
    offsets_mm = nodule.sample_points(scan, MAX_POINT_COUNT) - nodule.centre_lps
    radius_mm = float(np.linalg.norm(offsets_mm, axis=1).max())
    thickness_mm = max(Resolution.from_scan(scan).thickness_mm, Resolution.from_scan(other_scan).thickness_mm)
    source = Neighbourhood(scan, nodule.centre_lps, radius_mm, thickness_mm)
    target = Neighbourhood(other_scan, other_point_lps, radius_mm, thickness_mm)
    softer, sharper = sorted((source, target), key=Neighbourhood.measure_sharpness)
    max_sharpness = MAX_SHARPNESS_RATIO * softer.measure_sharpness()
    for _ in range(MAX_SHARPNESS_STEP_COUNT):
        if sharper.measure_sharpness() <= max_sharpness:
            break
        sharper.blur_slices(SHARPNESS_STEP_MM)
    return source, target, offsets_mm
