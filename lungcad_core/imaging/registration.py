"""Registration of a chest CT to another of the same patient."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import lazy_loader
import numpy as np
from numpy.typing import ArrayLike
from scipy import fft, ndimage

from lungcad_core.imaging.morphology import close_mask, dilate_mask, erode_mask
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.progress import Progress, ignore_progress

if TYPE_CHECKING:
    import SimpleITK as sitk
else:
    sitk = lazy_loader.load("SimpleITK")  # It takes 90 MB, and an exam without a prior does not need it.

COARSE_MM = 4.0
FINE_MM = 1.5
MIN_HU = -1000
MAX_HU = 100
LUNG_BELOW_HU = -400
CONTEXT_MM = 20
SEARCH_RADIUS_MM = 9
MIN_CORRELATION = 0.5
"""A correspondence whose surrounding vessels correlate less than this is unreliable."""
MAX_SAMPLE_COUNT = 20
MIN_SAMPLE_COUNT = 8
MIN_AGREEING_FRACTION = 0.25
"""Low enough for lobes that have since collapsed, consolidated or been resected."""


@dataclass(frozen=True)
class Correspondence:
    """A point on the other scan, and the correlation, up to 1, of the vessels around it on the two scans."""

    point_lps: Point
    correlation: float
    shift_mm: float
    """The distance by which the vessels corrected the global transform."""


@dataclass(frozen=True)
class Registration:
    """`transform` maps LPS points of `scan` to `prior`."""

    scan: Scan
    prior: Scan
    transform: sitk.Transform
    agreements: tuple[bool, ...] = ()
    """For sample points in the lung that both scans show, whether their vessels agree, as only one patient's do."""

    @classmethod
    def from_alignment(cls, scan: Scan, prior: Scan, alignment: dict[str, np.ndarray]) -> Registration:
        """From the output of `compute_alignment` for these scans."""
        affine = sitk.AffineTransform(3)
        affine.SetFixedParameters(alignment["centre_lps"].tolist())
        affine.SetParameters(alignment["affine"].tolist())
        transform = sitk.CompositeTransform([affine])
        if "shifts_mm" in alignment:
            field = _to_coarse_image(alignment["shifts_mm"], alignment["origin_lps"])
            transform.AddTransform(sitk.DisplacementFieldTransform(field))
        return cls(scan, prior, transform, tuple(map(bool, alignment.get("agreements", ()))))

    @property
    def same_lungs(self) -> bool | None:
        """None if the scans have too little lung in common to tell."""
        count = len(self.agreements)
        return sum(self.agreements) >= MIN_AGREEING_FRACTION * count if count >= MIN_SAMPLE_COUNT else None

    def is_reliable_at(self, correspondence: Correspondence) -> bool:
        """One point may agree by chance, so the lungs as a whole must not disagree."""
        return correspondence.correlation >= MIN_CORRELATION and self.same_lungs is not False

    def map_to_prior(self, point_lps: ArrayLike) -> np.ndarray:
        """By the transform alone, without refinement on the vessels."""
        return np.array(self.transform.TransformPoint(np.asarray(point_lps, float).tolist()))

    def map_from_prior(self, prior_point_lps: ArrayLike) -> np.ndarray:
        """The inverse of `map_to_prior`."""
        point = self.scan.point_at(np.divide(self.scan.hu.shape, 2))
        for _ in range(30):  # Fixed-point iteration, which converges as the transform's Jacobian is near the identity.
            point = point + 0.6 * (prior_point_lps - self.map_to_prior(point))
        return point

    def locate_on_scan(self, prior_point_lps: ArrayLike, radius_mm: float = 0) -> Correspondence:
        """The inverse of `locate_on_prior`."""
        point = self.map_from_prior(prior_point_lps)
        correspondence = self.locate_on_prior(point, radius_mm)
        left, posterior, superior = (point + prior_point_lps - correspondence.point_lps).tolist()
        return replace(correspondence, point_lps=(left, posterior, superior))

    def locate_on_prior(
        self, point_lps: ArrayLike, radius_mm: float = 0, context_mm: float = CONTEXT_MM, edge_margin: int = 2
    ) -> Correspondence:
        """Map a point of the scan to the prior, refined on the vessels from `radius_mm` to `context_mm` beyond that.

        `edge_margin` samples along the lung's boundary are excluded.
        """
        point = np.asarray(point_lps, float)
        step_mm = max(FINE_MM, radius_mm / 12)
        search_radius = round(SEARCH_RADIUS_MM / step_mm)
        grid_radius = round((radius_mm + context_mm) / step_mm) + search_radius
        offsets = np.moveaxis(np.indices((2 * grid_radius + 1,) * 3) - grid_radius, 0, -1) * step_mm
        # A local affine fit keeps the respiratory stretch, but not the deformation that undoes the nodule's growth.
        probes = offsets[::5, ::5, ::5].reshape(-1, 3)
        mapped = [self.transform.TransformPoint((point + probe).tolist()) for probe in probes]
        affine = np.linalg.lstsq(np.column_stack([probes, np.ones(len(probes))]), mapped, rcond=None)[0]
        template_offsets = offsets[(slice(search_radius, -search_radius),) * 3]
        template = _sample_hu(self.scan, point + template_offsets)
        lung = erode_mask(close_mask(template < LUNG_BELOW_HU, 2), edge_margin)
        context = lung & (np.linalg.norm(template_offsets, axis=-1) > radius_mm + 2)
        correlation = np.zeros((1, 1, 1))
        shift = np.zeros(3)
        if context.sum() >= 500:
            image = _sample_hu(self.prior, offsets @ affine[:3] + affine[3])
            correlation = _compute_correlation(_filter_vessels(image), _filter_vessels(template), context)
            shift = (_find_peak(correlation) - search_radius) * step_mm
        left, posterior, superior = (shift @ affine[:3] + affine[3]).tolist()
        return Correspondence((left, posterior, superior), float(correlation.max()), float(np.linalg.norm(shift)))


def register_scans(scan: Scan, prior: Scan, progress: Progress = ignore_progress) -> Registration:
    """Align by an exhaustive search over translations, then an affine transform, then a smooth deformation."""
    return Registration.from_alignment(scan, prior, compute_alignment(scan, prior, progress))


def compute_alignment(scan: Scan, prior: Scan, progress: Progress = ignore_progress) -> dict[str, np.ndarray]:
    """The result of `register_scans` as arrays, which a worker process can return."""
    progress(0, "Aligning the scans")
    fixed = _downsample_scan(scan)
    moving = _downsample_scan(prior)
    affine = sitk.AffineTransform(3)
    affine.SetCenter(fixed.TransformContinuousIndexToPhysicalPoint([(size - 1) / 2 for size in fixed.GetSize()]))
    affine.SetTranslation(_find_translation(fixed, moving))
    alignment = {}
    if min(*fixed.GetSize(), *moving.GetSize()) >= 8:
        progress(0.3, "Aligning the scans")
        affine = _fit_affine(fixed, moving, affine)
        progress(0.6, "Following the breath")
        alignment = {"shifts_mm": _fit_deformation(fixed, moving, affine), "origin_lps": np.array(fixed.GetOrigin())}
    alignment |= {"centre_lps": np.array(affine.GetCenter()), "affine": np.array(affine.GetParameters())}
    progress(0.85, "Comparing the vessels")
    agreements = _sample_agreements(Registration.from_alignment(scan, prior, alignment), fixed)
    progress(1, "Comparing the vessels")
    return alignment | {"agreements": agreements}


def _sample_agreements(registration: Registration, fixed: sitk.Image) -> np.ndarray:
    """At up to MAX_SAMPLE_COUNT points far from the chest wall and diaphragm, which are alike in all patients."""
    lung = _threshold_lung(fixed)
    hu = sitk.GetArrayViewFromImage(fixed)
    if lung.mean() <= 0.01:  # A small field of view, in which the wall does not enclose the lung.
        lung = (hu > -970) & (hu < LUNG_BELOW_HU)
    interior = erode_mask(lung, 2, border_value=True)
    points = np.random.default_rng(0).permutation(np.argwhere(interior))[:2000, ::-1] * COARSE_MM + fixed.GetOrigin()
    mapped = np.reshape([registration.transform.TransformPoint(point) for point in points.tolist()], (-1, 3))
    indices = registration.prior.index_at(mapped)
    points = points[((indices >= 0) & (indices <= np.subtract(registration.prior.hu.shape, 1))).all(1)]
    samples = (
        registration.locate_on_prior(point, context_mm=26, edge_margin=4) for point in points[: 2 * MAX_SAMPLE_COUNT]
    )
    # A correlation of 0 means too little lung around the point.
    valid_samples = islice((sample for sample in samples if sample.correlation), MAX_SAMPLE_COUNT)
    # Gapped slices weaken the correlation, but unlike a spurious peak, theirs stays where the transform predicts it.
    return np.array(
        [sample.correlation >= (0.3 if sample.shift_mm < 3.5 else MIN_CORRELATION) for sample in valid_samples]
    )


def _sample_hu(scan: Scan, points_lps: np.ndarray) -> np.ndarray:
    """HU at a grid of points, and NaN outside the scan."""
    indices = np.moveaxis(scan.index_at(points_lps), -1, 0)
    hu = np.clip(ndimage.map_coordinates(scan.hu, indices, np.float32, 1, "nearest"), MIN_HU, MAX_HU)
    return np.where(((indices >= -0.5) & (np.subtract(scan.hu.shape, 0.5) >= indices.T).T).all(0), hu, np.nan)


def _downsample_scan(scan: Scan) -> sitk.Image:
    """The scan averaged onto a regular grid of COARSE_MM along L, P and S, whatever its own grid."""
    axial = scan.axial
    row_factor, column_factor = (
        min(max(round(COARSE_MM / pixel_mm), 1), length)
        for pixel_mm, length in zip(axial.pixel_mm, axial.hu.shape[1:], strict=True)
    )
    height = axial.hu.shape[1] // row_factor
    width = axial.hu.shape[2] // column_factor
    binned = np.empty((len(axial.hu), height, width), np.float32)
    for index, plane in enumerate(axial.hu):
        clipped = np.minimum(np.fmax(plane[: height * row_factor, : width * column_factor], np.float32(MIN_HU)), MAX_HU)
        binned[index] = clipped.reshape(height, row_factor, -1).mean(1).reshape(height, width, column_factor).mean(2)
    binned = ndimage.uniform_filter1d(binned, max(round(COARSE_MM / np.median(axial.slice_widths_mm)), 1) | 1, 0)
    corners = axial.point_at(np.indices((2, 2, 2)).reshape(3, -1).T * np.subtract(axial.hu.shape, 1))
    origin = corners.min(0)
    counts = (np.ptp(corners, axis=0) / COARSE_MM).astype(int) + 1
    indices = axial.index_at(origin + np.indices(counts[::-1]).transpose(1, 2, 3, 0)[..., ::-1] * COARSE_MM)
    indices = (indices - [0, (row_factor - 1) / 2, (column_factor - 1) / 2]) / [1, row_factor, column_factor]
    values = ndimage.map_coordinates(binned, np.moveaxis(indices, -1, 0), order=1, mode="nearest")
    return _to_coarse_image(values, origin)


def _to_coarse_image(values: np.ndarray, origin_lps: np.ndarray) -> sitk.Image:
    image = sitk.GetImageFromArray(values, isVector=values.ndim == 4)
    image.SetOrigin(origin_lps.tolist())
    image.SetSpacing([COARSE_MM] * 3)
    return image


def _threshold_lung(image: sitk.Image) -> np.ndarray:
    """The air inside the body."""
    tissue = sitk.GetArrayViewFromImage(image) > LUNG_BELOW_HU
    in_plane = ndimage.generate_binary_structure(2, 1)[None]
    return ndimage.binary_fill_holes(tissue, np.pad(in_plane, [(1, 1), (0, 0), (0, 0)])) & ~tissue


def _build_metric_mask(image: sitk.Image) -> np.ndarray:
    """The lung and the wall around it, without the table, arms and clothes, which differ between scans."""
    lung = _threshold_lung(image)
    return dilate_mask(lung, 3) if lung.mean() > 0.01 else np.ones_like(lung)


def _find_translation(fixed: sitk.Image, moving: sitk.Image) -> list[float]:
    """Exhaustive, since table positions differ by any amount and either scan may show only part of the chest."""
    if _threshold_lung(moving).sum() < 0.7 * _threshold_lung(fixed).sum():  # The partial scan must be the template.
        return np.negative(_find_translation(moving, fixed)).tolist()
    template, image = (sitk.GetArrayFromImage(volume)[::2, ::2, ::2].astype(float) for volume in (fixed, moving))
    margins = np.array(template.shape) - 1
    padded = np.pad(image, np.column_stack([margins, margins]), constant_values=np.nan)
    correlation = _compute_correlation(padded, template, _build_metric_mask(fixed)[::2, ::2, ::2])
    shift = (_find_peak(correlation) - margins)[::-1] * 2 * COARSE_MM
    return (shift + moving.GetOrigin() - fixed.GetOrigin()).tolist()


def _fit_affine(fixed: sitk.Image, moving: sitk.Image, initial: sitk.AffineTransform) -> sitk.AffineTransform:
    mask = sitk.GetImageFromArray(_build_metric_mask(fixed).astype(np.uint8))
    mask.CopyInformation(fixed)
    method = sitk.ImageRegistrationMethod()
    affine = sitk.AffineTransform(initial)
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(mask)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.1, 40, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([2])
    method.SetSmoothingSigmasPerLevel([COARSE_MM])
    method.SetInitialTransform(affine, inPlace=True)
    try:
        method.Execute(fixed, moving)
    except RuntimeError:  # The images no longer overlap. Each correspondence's correlation validates `initial`.
        return initial
    scales = np.linalg.svd(np.reshape(affine.GetMatrix(), (3, 3)), compute_uv=False)
    return affine if 0.6 < scales.min() <= scales.max() < 1.6 else initial


def _fit_deformation(fixed: sitk.Image, moving: sitk.Image, affine: sitk.Transform) -> np.ndarray:
    aligned = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, affine, sitk.sitkLinear, np.nan))
    # Outside the prior, the fixed image's own values are used, which gives no force.
    moving = sitk.GetImageFromArray(np.where(np.isnan(aligned), sitk.GetArrayViewFromImage(fixed), aligned))
    moving.CopyInformation(fixed)
    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    demons.SetStandardDeviations(1.2)
    field = None
    for shrink_factor, iteration_count in ((2, 30), (1, 5)):
        inputs = [sitk.BinShrink(image, [shrink_factor] * 3) for image in (fixed, moving)]
        if field is not None:
            inputs.append(sitk.Resample(field, inputs[0], useNearestNeighborExtrapolator=True))
        demons.SetNumberOfIterations(iteration_count)
        field = demons.Execute(*inputs)
    return sitk.GetArrayFromImage(field)


def _filter_vessels(hu: np.ndarray) -> np.ndarray:
    """A band-pass filter that removes noise and the respiratory change in lung density."""
    filled = np.nan_to_num(hu, nan=-850)
    return np.where(np.isnan(hu), np.nan, ndimage.gaussian_filter(filled, 0.7) - ndimage.gaussian_filter(filled, 2))


def _compute_correlation(image: np.ndarray, template: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Pearson's r within `mask` at each shift of `template` inside `image`, and 0 where too many values are NaN."""
    shape = [fft.next_fast_len(length, True) for length in image.shape]
    valid = tuple(slice(outer - inner + 1) for outer, inner in zip(image.shape, template.shape, strict=True))
    image_spectra, template_spectra = (
        [fft.rfftn(is_valid * np.nan_to_num(values).astype(float) ** power, shape) for power in range(3)]
        for values, is_valid in ((image, np.isfinite(image)), (template, mask & np.isfinite(template)))
    )

    def compute_sum(image_power: int, template_power: int) -> np.ndarray:
        return fft.irfftn(image_spectra[image_power] * template_spectra[template_power].conj(), shape)[valid]

    count = np.maximum(compute_sum(0, 0), 1)
    image_sum = compute_sum(1, 0)
    template_sum = compute_sum(0, 1)
    covariance = compute_sum(1, 1) - image_sum * template_sum / count
    variances = (compute_sum(2, 0) - image_sum**2 / count, compute_sum(0, 2) - template_sum**2 / count)
    return np.where(count > 0.4 * count.max(), covariance / np.sqrt(np.prod(np.maximum(variances, count), 0)), 0)


def _find_peak(values: np.ndarray) -> np.ndarray:
    """The fractional index of the maximum, by parabolic interpolation along each axis."""
    peak = np.array(np.unravel_index(values.argmax(), values.shape))
    padded = np.pad(values, 1, "reflect")
    below, above = (padded[tuple((peak + 1 + sign * np.eye(3, dtype=int)).T)] for sign in (-1, 1))
    return peak + (above - below) / np.maximum(2 * (2 * values.max() - below - above), 1e-9)
