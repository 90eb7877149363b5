"""The scanner simulator: re-images CT under another kernel, dose, slice thickness and calibration.

Every function takes a batch, uses separate parameters for each example, runs on the device of its input and never
synchronises with the host. Images are float HU, `[batch, slice, row, column]` or `[batch, row, column]`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

type Spacing = float | Sequence[float] | Tensor
"""Voxel size in mm: one value, (slice, row, column), or a tensor of shape [batch, 1] or [batch, 3]."""
type Parameter = float | Tensor
"""One value for the whole batch, or a tensor of shape [batch]."""

MIN_HU = -1024.0
NOISE_REFERENCE_PIXEL_MM = 0.9
"""`noise_hu` applies to pixels up to this size. Larger pixels average the noise down in proportion."""
NOISE_HIGH_PASS_SIGMA_MM = 1.5
"""Filtered back-projection leaves little noise power at scales above this."""


@dataclass(frozen=True)
class Acquisition:
    """Changes relative to the input's own acquisition. The defaults leave an image as it is."""

    sharpness: Parameter = 0.0
    """Unsharp-mask gain: -1 is a soft kernel, 0 is unchanged, 2 to 3 is a very sharp kernel."""
    kernel_sigma_mm: Parameter = 0.75
    noise_hu: Parameter = 0.0
    """Standard deviation of the added noise, before slices are averaged to `thickness_mm`."""
    noise_sigma_mm: Parameter = 0.35
    """In-plane correlation length of the noise; 0 gives nearly white noise."""
    thickness_mm: Parameter = 0.0
    slice_step_mm: Parameter = 0.0
    """This and `thickness_mm` have no effect up to the input's slice spacing."""
    slice_phase: Parameter = 0.0
    """Offset of the first simulated slice, as a fraction of `slice_step_mm`."""
    offset_hu: Parameter = 0.0
    max_hu: Parameter = math.inf
    motion_mm: Parameter | None = None
    """Displacement of the double edges that motion causes. None skips the computation."""
    streak_hu: Parameter | None = None
    """Amplitude of photon-starvation streaks. None skips the computation."""


@dataclass(frozen=True)
class AcquisitionDistribution:
    """The distribution that `sample_acquisition` draws from."""

    kernel_probability: float = 0.75
    max_sharpness: float = 2.2
    noise_probability: float = 0.65
    max_noise_hu: float = 45.0
    """The limit for an unchanged or softer kernel. It doubles at `sharpness` 2."""
    thick_slice_probability: float = 0.25
    thickness_range_mm: tuple[float, float] = (1.5, 5.0)
    offset_sd_hu: float = 10.0
    clipping_probability: float = 0.0
    """Of saturation between 0 and 300 HU, as in images that were exported through a lung window."""
    motion_probability: float = 0.0
    streak_probability: float = 0.0


DEFAULT_DISTRIBUTION = AcquisitionDistribution()


def simulate_scanner(
    hu: Tensor,
    spacing_mm: Spacing,
    generator: torch.Generator,
    distribution: AcquisitionDistribution = DEFAULT_DISTRIBUTION,
) -> Tensor:
    """Return each example of `hu` under its own random acquisition. `generator` must be on `hu`'s device."""
    return apply_acquisition(hu, spacing_mm, sample_acquisition(len(hu), generator, distribution), generator)


def sample_acquisition(
    batch_size: int, generator: torch.Generator, distribution: AcquisitionDistribution = DEFAULT_DISTRIBUTION
) -> Acquisition:
    """Return `batch_size` random acquisitions as tensors on the device of `generator`."""

    def sample_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(batch_size, generator=generator, device=generator.device)

    def sample_flag(probability: float) -> Tensor:
        return sample_uniform(0, 1) < probability

    sharpness = torch.where(sample_flag(0.45), sample_uniform(-1, 0), sample_uniform(0, distribution.max_sharpness))
    sharpness = sharpness * sample_flag(distribution.kernel_probability)
    noise_hu = sample_uniform(0, distribution.max_noise_hu) * (1 + sharpness.clamp(min=0) / 2)
    thickness_mm = sample_uniform(*distribution.thickness_range_mm) * sample_flag(distribution.thick_slice_probability)
    overlap_factor = torch.where(sample_flag(0.3), sample_uniform(0.5, 1), 1.0)
    motion_mm = sample_uniform(1, 4) * sample_flag(distribution.motion_probability)
    streak_hu = sample_uniform(10, 55) * sample_flag(distribution.streak_probability)
    return Acquisition(
        sharpness=sharpness,
        kernel_sigma_mm=sample_uniform(0.6, 1.1),
        noise_hu=noise_hu * sample_flag(distribution.noise_probability),
        noise_sigma_mm=(sample_uniform(0.1, 0.65) - 0.07 * sharpness).clamp(min=0),
        thickness_mm=thickness_mm,
        slice_step_mm=thickness_mm * overlap_factor,
        slice_phase=sample_uniform(0, 1),
        offset_hu=distribution.offset_sd_hu * torch.randn(batch_size, generator=generator, device=generator.device),
        max_hu=torch.where(sample_flag(distribution.clipping_probability), sample_uniform(0, 300), math.inf),
        motion_mm=motion_mm if distribution.motion_probability else None,
        streak_hu=streak_hu if distribution.streak_probability else None,
    )


def apply_acquisition(hu: Tensor, spacing_mm: Spacing, acquisition: Acquisition, generator: torch.Generator) -> Tensor:
    """Return `hu` under `acquisition`, as float32 on the same grid. Single slices keep their thickness."""
    if hu.ndim == 3:
        return apply_acquisition(hu[:, None], spacing_mm, acquisition, generator)[:, 0]
    with torch.autocast(hu.device.type, enabled=False):
        hu = hu.float().clamp(min=MIN_HU)
        spacing = _expand_spacing(spacing_mm, hu)
        if acquisition.motion_mm is not None:
            hu = _add_motion(hu, spacing, acquisition.motion_mm, generator)
        if acquisition.streak_hu is not None:
            hu = hu + _expand_parameter(acquisition.streak_hu, hu) * _generate_streaks(hu, spacing, generator)
        detail = hu - blur_in_plane(hu, spacing, acquisition.kernel_sigma_mm)
        hu = hu + _expand_parameter(acquisition.sharpness, hu) * detail
        noise = _generate_noise(hu, spacing, acquisition.noise_sigma_mm, generator)
        hu = apply_slice_profile(hu + _expand_parameter(acquisition.noise_hu, hu) * noise, spacing, acquisition)
        hu = hu + _expand_parameter(acquisition.offset_hu, hu)
        return hu.clamp(min=MIN_HU).minimum(_expand_parameter(acquisition.max_hu, hu))


def apply_slice_profile(values: Tensor, spacing_mm: Spacing, acquisition: Acquisition) -> Tensor:
    """Average `values` [batch, slice, row, column] into the acquisition's slices, and interpolate back to their grid.

    Also for soft labels that must follow the image.
    """
    slice_count = values.shape[1]
    slice_spacing = _expand_spacing(spacing_mm, values)[:, 0, None, None]
    thickness = (_expand_parameter(acquisition.thickness_mm, values)[..., 0] / slice_spacing).clamp(min=1)
    step = (_expand_parameter(acquisition.slice_step_mm, values)[..., 0] / slice_spacing).clamp(min=1)
    phase = _expand_parameter(acquisition.slice_phase, values)[..., 0] * (step > 1)
    indices = torch.arange(slice_count, device=values.device, dtype=torch.float32)
    positions = indices[:, None] / step + phase

    def compute_profile(slice_index: Tensor) -> Tensor:
        centre = ((slice_index - phase) * step).clamp(0, slice_count - 1)
        weights = ((thickness + 1) / 2 - (centre - indices).abs()).clamp(0, 1)
        return weights / weights.sum(-1, keepdim=True)

    matrix = torch.lerp(compute_profile(positions.floor()), compute_profile(positions.floor() + 1), positions.frac())
    return (matrix @ values.flatten(2)).view(values.shape)


def blur_in_plane(values: Tensor, spacing_mm: Spacing, sigma_mm: Parameter) -> Tensor:
    """Return `values` [batch, slice, row, column] after a Gaussian filter within each slice."""
    spacing = _expand_spacing(spacing_mm, values)
    sigma = _expand_parameter(sigma_mm, values).flatten()
    row_matrix = _build_gaussian_matrix(values.shape[2], sigma / spacing[:, 1])
    column_matrix = _build_gaussian_matrix(values.shape[3], sigma / spacing[:, 2])
    filtered = (values.flatten(1, 2) @ column_matrix.mT).view(values.shape).transpose(1, 2)
    return (row_matrix @ filtered.flatten(2)).view(filtered.shape).transpose(1, 2)


def _build_gaussian_matrix(size: int, sigma_voxels: Tensor) -> Tensor:
    indices = torch.arange(size, device=sigma_voxels.device)
    distances = (indices[:, None] - indices) / sigma_voxels.clamp(min=0.01)[:, None, None]
    # The lower limit avoids subnormal floats, which are slow on a CPU.
    weights = (-distances.square() / 2).clamp(min=-30).exp()
    return weights / weights.sum(-1, keepdim=True)


def _expand_parameter(parameter: Parameter, batch: Tensor) -> Tensor:
    """Return `parameter` with shape [batch, 1, 1, 1]."""
    if isinstance(parameter, Tensor):
        return parameter.float().reshape(-1, 1, 1, 1).expand(len(batch), 1, 1, 1)
    return batch.new_full((len(batch), 1, 1, 1), parameter)


def _expand_spacing(spacing_mm: Spacing, batch: Tensor) -> Tensor:
    """Return `spacing_mm` with shape [batch, 3]."""
    if isinstance(spacing_mm, Tensor):
        return spacing_mm.float().expand(len(batch), 3)
    sizes = np.broadcast_to(spacing_mm, 3)
    return torch.stack([batch.new_full((len(batch),), float(size)) for size in sizes], 1)


def _generate_noise(hu: Tensor, spacing: Tensor, sigma_mm: Parameter, generator: torch.Generator) -> Tensor:
    """Return band-pass noise like `hu`, with unit variance up to NOISE_REFERENCE_PIXEL_MM."""
    pixel_mm = spacing[:, 1:].mean(1)
    noise = blur_in_plane(torch.randn(hu.shape, generator=generator, device=hu.device), spacing, sigma_mm)
    noise = noise - 0.8 * blur_in_plane(noise, spacing, NOISE_HIGH_PASS_SIGMA_MM)
    amplitude = _expand_parameter((NOISE_REFERENCE_PIXEL_MM / pixel_mm).clamp(max=1), hu)
    return amplitude * noise / noise.square().mean((1, 2, 3), keepdim=True).sqrt()


def _generate_envelope(hu: Tensor, generator: torch.Generator) -> Tensor:
    """Return a smooth weight in [0, 1] that limits an artefact to a part of each example."""
    coarse = torch.randn((len(hu), 1, 4, 4), generator=generator, device=hu.device)
    return functional.interpolate(coarse, hu.shape[2:], mode="bicubic").add(0.3).clamp(0, 1)


def _add_motion(hu: Tensor, spacing: Tensor, motion_mm: Parameter, generator: torch.Generator) -> Tensor:
    """Double each edge in a random direction, with a dark band on its other side."""
    angle = math.tau * torch.rand(len(hu), generator=generator, device=hu.device)
    half_extent_mm = torch.stack([spacing[:, 2] * hu.shape[3], spacing[:, 1] * hu.shape[2]], 1) / 2
    shift = torch.stack([angle.cos(), angle.sin()], 1) / half_extent_mm
    shift = shift[:, None, None] * _expand_parameter(motion_mm, hu)
    identity = torch.eye(2, 3, device=hu.device).expand(len(hu), 2, 3)
    grid = functional.affine_grid(identity, list(hu.shape), align_corners=False)
    forward = functional.grid_sample(hu, grid + shift, padding_mode="border", align_corners=False)
    backward = functional.grid_sample(hu, grid - shift, padding_mode="border", align_corners=False)
    return hu + _generate_envelope(hu, generator) * (0.4 * (forward - hu) - 0.1 * (backward - hu))


def _generate_streaks(hu: Tensor, spacing: Tensor, generator: torch.Generator) -> Tensor:
    """Return slightly diverging stripes of about unit variance, with shape [batch, 1, row, column]."""
    wave_count = 4
    angle = math.tau * torch.rand((len(hu), 1, 1, 1), generator=generator, device=hu.device)
    uniform = torch.rand((2, len(hu), wave_count, 1, 1), generator=generator, device=hu.device)
    rows_mm = (torch.arange(hu.shape[2], device=hu.device)[:, None] - hu.shape[2] / 2) * spacing[:, 1, None, None, None]
    columns_mm = (torch.arange(hu.shape[3], device=hu.device) - hu.shape[3] / 2) * spacing[:, 2, None, None, None]
    across_mm = angle.cos() * rows_mm + angle.sin() * columns_mm
    along_mm = angle.cos() * columns_mm - angle.sin() * rows_mm
    waves = (across_mm * (1 + along_mm / 400) / (0.5 * 8 ** uniform[0]) + math.tau * uniform[1]).sin()
    return waves.sum(1, keepdim=True) * math.sqrt(2 / wave_count) * _generate_envelope(hu, generator)
