"""Sampling square patches of a slice at a chosen pixel size, as network inputs."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

PixelSize = tuple[float, float]
"""Millimetres from one row to the next, and from one column to the next."""


@dataclass(frozen=True)
class Window:
    """`size` × `size` samples, `step_mm` apart, around the (row, column) `centre` of a slice."""

    centre: tuple[float, float]
    pixel_mm: PixelSize
    step_mm: float
    size: int
    angle: float = 0.0
    mirrored: bool = False

    def box(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Return the rows and columns of a slice of this `shape` that the window reads."""
        reach_mm = self.step_mm * self.size / 2 * (abs(np.cos(self.angle)) + abs(np.sin(self.angle)))
        rows, columns = (
            slice(
                min(max(int(centre - reach_mm / pixel) - 2, 0), length - 1),
                max(min(int(centre + reach_mm / pixel) + 4, length), 1),
            )
            for centre, pixel, length in zip(self.centre, self.pixel_mm, shape[-2:], strict=True)
        )
        return rows, columns

    def sample(self, images: np.ndarray, mode: str = "bicubic", floor: float = -1024) -> Tensor:
        """Sample the window from each of `images` [n, row, column]. The border is replicated."""
        rows, columns = self.box(images.shape)
        crop = torch.from_numpy(np.fmax(images[:, rows, columns], np.float32(floor), dtype=np.float32))
        offsets = (np.arange(self.size, dtype=np.float32) - (self.size - 1) / 2) * self.step_mm
        down = offsets[:, None]
        across = -offsets if self.mirrored else offsets
        cos = float(np.cos(self.angle))
        sin = float(np.sin(self.angle))
        row = self.centre[0] - rows.start + (cos * down + sin * across) / self.pixel_mm[0]
        column = self.centre[1] - columns.start + (cos * across - sin * down) / self.pixel_mm[1]
        grid = np.stack([(2 * column + 1) / crop.shape[2] - 1, (2 * row + 1) / crop.shape[1] - 1], -1, dtype=np.float32)
        return functional.grid_sample(crop[None], torch.from_numpy(grid)[None], mode, "border", False)[0]

    def spread(self, values: np.ndarray, box: tuple[slice, slice], outside: float) -> np.ndarray:
        """Interpolate `values` [n, size, size] of an unrotated window back onto the pixels of `box`."""
        rows, columns = (
            (np.arange(span.start, span.stop) - centre) * pixel / self.step_mm + (self.size - 1) / 2
            for span, centre, pixel in zip(box, self.centre, self.pixel_mm, strict=True)
        )
        down, across = (
            np.maximum(1 - np.abs(coordinates[:, None] - np.arange(self.size)), 0, dtype="f4")
            for coordinates in (rows, columns)
        )
        return (
            torch.from_numpy(down) @ torch.from_numpy(values - outside) @ torch.from_numpy(across).T
        ).numpy() + outside
