"""Resampling whole slices to a network's fixed pixel size, and back."""

import math

import numpy as np
import torch
from torch import Tensor

from lungcad_core.imaging.resampling.windows import PixelSize

Band = tuple[slice, Tensor]


class Grid:
    """A grid of `step_mm`, centred on an image of `shape` pixels, that covers it with sides that divide by `multiple`,
    or is `side` cells square.

    Resampling is by matrix products, which keep the geometry exact, average when downsampling, and run on any device.
    """

    def __init__(
        self, shape: tuple[int, ...], pixel_mm: PixelSize, step_mm: float, multiple: int = 1, side: int = 0
    ) -> None:
        self.step_mm = step_mm
        self.pixel_mm = pixel_mm
        self.pixels = [_compute_centres_mm(length, pixel) for length, pixel in zip(shape[-2:], pixel_mm, strict=True)]
        needed = (length * pixel / step_mm for length, pixel in zip(shape[-2:], pixel_mm, strict=True))
        self.shape = tuple(side or multiple * math.ceil(cells / multiple - 1e-6) for cells in needed)

    def downsample(self, images: Tensor) -> Tensor:
        """Resample `images` [..., row, column] to the grid. Outside the image, its border is replicated."""
        rows, columns = (
            _build_weight_bands(pixels, _compute_centres_mm(side, self.step_mm), max(pixel, self.step_mm))
            for pixels, side, pixel in zip(self.pixels, self.shape, self.pixel_mm, strict=True)
        )
        return resample_images(images, rows, columns)

    def up(self, values: Tensor) -> Tensor:
        """Interpolate `values`, on this grid or a coarser one over the same field, at the image's pixels."""
        steps = [self.step_mm * side / cells for side, cells in zip(self.shape, values.shape[-2:], strict=True)]
        rows, columns = (
            _build_weight_bands(_compute_centres_mm(cells, step), pixels, step)
            for cells, step, pixels in zip(values.shape[-2:], steps, self.pixels, strict=True)
        )
        return resample_images(values, rows, columns)

    def nearest(self, cells: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row and column of the image, the nearest of `cells` rows and columns over the field."""
        rows, columns = (
            ((pixels / (self.step_mm * side) + 0.5) * count).astype(int).clip(0, count - 1)
            for pixels, side, count in zip(self.pixels, self.shape, cells, strict=True)
        )
        return rows, columns

    def find_nearest_pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row and column of the grid, the image's nearest."""
        rows, columns = (
            (_compute_centres_mm(side, self.step_mm) / pixel + len(pixels) / 2).astype(int).clip(0, len(pixels) - 1)
            for pixels, side, pixel in zip(self.pixels, self.shape, self.pixel_mm, strict=True)
        )
        return rows, columns


def _compute_centres_mm(count: int, step_mm: float) -> np.ndarray:
    return (np.arange(count) - (count - 1) / 2) * step_mm


def _build_weight_bands(sources: np.ndarray, targets: np.ndarray, reach_mm: float) -> list[Band]:
    """Return the banded interpolation matrix from `sources` to `targets`, as blocks along its diagonal."""
    bands = []
    for block in np.array_split(np.clip(targets, sources[0], sources[-1]), len(targets) // 32 + 1):
        span = slice(*np.searchsorted(sources, [block[0] - reach_mm, block[-1] + reach_mm]))
        weights = np.maximum(1 - np.abs(block[:, None] - sources[span]) / reach_mm, 0)
        bands.append((span, torch.from_numpy((weights / weights.sum(1, keepdims=True)).astype(np.float32))))
    return bands


def resample_images(images: Tensor, rows: list[Band], columns: list[Band]) -> Tensor:
    images = torch.cat([weights.to(images.device) @ images[..., span, :] for span, weights in rows], -2)
    return torch.cat([images[..., span] @ weights.to(images.device).T for span, weights in columns], -1)


def as_tensor(hu: np.ndarray, device: torch.device) -> Tensor:
    """Return HU as float32 on `device`, with padding raised to air."""
    if hu.dtype.kind == "f":  # Only these can be NaN.
        return torch.from_numpy(np.fmax(hu, np.float32(-1024), dtype=np.float32, order="C")).to(device)
    return torch.from_numpy(hu.astype(np.float32, order="C")).to(device).clamp_(min=-1024)
