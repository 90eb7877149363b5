"""Resampling a region of a scan to a 3D network's isotropic grid, and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.resampling.slice_grid import Band, as_tensor, resample_images
from lungcad_core.imaging.scan import Scan

SLAB_PIXELS = 2_000_000
BAND = 32
CPU = torch.device("cpu")


def get_voxel_positions_mm(axial: Scan) -> list[np.ndarray]:
    """Return the positions of an axial scan's slices, rows and columns, each relative to the first."""
    rows, columns = (
        np.arange(length) * pixel for length, pixel in zip(axial.hu.shape[1:], axial.pixel_mm, strict=True)
    )
    return [np.r_[0, axial.steps_mm.cumsum()], rows, columns]


def convert_position_to_index(axial: Scan, position_mm: ArrayLike) -> np.ndarray:
    """Return the fractional (slice, row, column) of positions [..., 3] as in `get_voxel_positions_mm`."""
    per_axis = zip(np.moveaxis(np.asarray(position_mm), -1, 0), get_voxel_positions_mm(axial), strict=True)
    return np.stack([np.interp(coordinates, voxels, np.arange(len(voxels))) for coordinates, voxels in per_axis], -1)


def convert_index_to_position(axial: Scan, index: ArrayLike) -> np.ndarray:
    """The inverse of `convert_position_to_index`."""
    per_axis = zip(np.moveaxis(np.asarray(index), -1, 0), get_voxel_positions_mm(axial), strict=True)
    return np.stack([np.interp(coordinates, np.arange(len(voxels)), voxels) for coordinates, voxels in per_axis], -1)


class VolumeGrid:
    """`shape` cells of `step_mm` around `centre_mm`, along an axial scan's axes. The scan's border is replicated."""

    def __init__(self, axial: Scan, centre_mm: ArrayLike, step_mm: float, shape: Sequence[int]) -> None:
        self.axial = axial
        self.step_mm = step_mm
        self.shape = tuple(shape)
        self.corner_mm = np.asarray(centre_mm) - (np.array(shape) - 1) / 2 * step_mm
        self.cells = [first + np.arange(count) * step_mm for first, count in zip(self.corner_mm, shape, strict=True)]
        scan_positions_mm = get_voxel_positions_mm(axial)
        planes, rows, columns = (
            slice(
                max(int(np.searchsorted(voxels, cells[0] - step_mm / 2)) - 1, 0),
                min(int(np.searchsorted(voxels, cells[-1] + step_mm / 2)) + 1, len(voxels)),
            )
            for voxels, cells in zip(scan_positions_mm, self.cells, strict=True)
        )
        self.box: Box = planes, rows, columns
        """The voxels that the grid reads."""
        self.voxels = [voxels[span] for voxels, span in zip(scan_positions_mm, self.box, strict=True)]

    @classmethod
    def from_scan(
        cls, axial: Scan, step_mm: float, box: Sequence[slice] | None = None, margin_mm: float = 0, multiple: int = 1
    ) -> VolumeGrid:
        """Return the grid over `box`, or the whole scan, with sides that divide by `multiple`."""
        spans = zip(get_voxel_positions_mm(axial), box or [slice(None)] * 3, strict=True)
        ends = np.array([voxels[span][[0, -1]] for voxels, span in spans])
        blocks = np.ceil(((np.ptp(ends, axis=1) + 2 * margin_mm) / step_mm + 1) / multiple - 1e-3)
        return cls(axial, ends.mean(1), step_mm, (blocks * multiple).astype(int).tolist())

    def part(self, cells: Box) -> VolumeGrid:
        """Return the subgrid of `cells`."""
        ends = np.array([per_axis[span][[0, -1]] for per_axis, span in zip(self.cells, cells, strict=True)])
        return VolumeGrid(self.axial, ends.mean(1), self.step_mm, [span.stop - span.start for span in cells])

    def downsample(self, values: np.ndarray, device: torch.device = CPU) -> Tensor:
        """Return HU or a mask like `axial.hu`, averaged into the cells on `device`."""
        return self.average_box(values[self.box], device)

    def average_box(self, values: np.ndarray, device: torch.device = CPU) -> Tensor:
        """As `downsample`, from the voxels of `box` alone."""
        rows, columns = (
            _build_weight_bands(self.voxels[axis], self.cells[axis], self.step_mm, device) for axis in (1, 2)
        )
        # A few planes of cells at a time, so that the voxels' floats stay in the processor's cache.
        band = min(max(SLAB_PIXELS * self.shape[0] // values.size, 1), BAND)
        bands = _build_weight_bands(self.voxels[0], self.cells[0], self.step_mm, device, band)
        cells = torch.empty(self.shape, device=device)
        for planes, (span, weights) in zip(cells.split(band), bands, strict=True):
            slab = as_tensor(values[span], device)
            if len(slab) > 1.5 * len(planes):
                planes.copy_(resample_images(torch.tensordot(weights, slab, 1), rows, columns))
            else:
                planes.copy_(torch.tensordot(weights, resample_images(slab, rows, columns), 1))
        return cells

    def up(self, values: Tensor) -> Tensor:
        """Interpolate the cells' `values` at the voxels of `box`."""
        planes, rows, columns = (
            _build_weight_bands(*positions_mm, 0, values.device)
            for positions_mm in zip(self.cells, self.voxels, strict=True)
        )
        return resample_images(_resample_planes(values, planes), rows, columns)

    def nearest(self, labels: np.ndarray) -> np.ndarray:
        """Return `labels`, on this grid or another over the same field, at the voxels of `box`."""
        for axis in (2, 1, 0):
            labels = labels.take(self._find_nearest_cells(axis, labels.shape[axis]), axis)
        return labels

    def iter_label_slices(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        """As `nearest`, a slice at a time. Slices of one plane of cells are one array."""
        planes, rows, columns = (self._find_nearest_cells(axis, count) for axis, count in enumerate(labels.shape))
        for plane, repeats in zip(*np.unique(planes, return_counts=True), strict=True):
            yield from repeat(labels[plane].take(columns, 1).take(rows, 0), int(repeats))

    def _find_nearest_cells(self, axis: int, count: int) -> np.ndarray:
        fraction = ((self.voxels[axis] - self.corner_mm[axis]) / self.step_mm + 0.5) / self.shape[axis]
        return (fraction * count + 1e-3).astype(int).clip(0, count - 1)

    def sample_labels(self, labels: np.ndarray, every: int = 1) -> np.ndarray:
        """Sample `labels`, like `axial.hu`, at the voxel nearest to one cell in `every` along each axis."""
        planes, rows, columns = (
            (np.interp(cells[::every], voxels, np.arange(len(voxels))) + 0.501).astype(int)
            for cells, voxels in zip(self.cells, self.voxels, strict=True)
        )
        # Not `take`, which first copies the whole box.
        return labels[self.box][planes[:, None], rows].take(columns, 2)


def _build_weight_bands(
    sources: np.ndarray, targets: np.ndarray, cell_mm: float, device: torch.device, band: int = BAND
) -> list[Band]:
    """Linear interpolation, averaged over what a cell has beyond the sources' own width, in blocks of the diagonal."""
    spread = max(cell_mm - np.ptp(sources) / max(len(sources) - 1, 1), 0)
    offsets = spread * (np.arange(6) - 2.5) / 6 if spread else np.zeros(1)
    indices = np.interp(targets[:, None] + offsets, sources, np.arange(len(sources)))
    bands = []
    for start in range(0, len(targets), band):
        block = indices[start : start + band]
        span = slice(int(block[0, 0]), min(int(block[-1, -1]) + 2, len(sources)))
        weights = np.maximum(1 - np.abs(block[..., None] - np.arange(span.start, span.stop)), 0).mean(1)
        bands.append((span, torch.from_numpy(weights.astype(np.float32)).to(device)))
    return bands


def _resample_planes(planes: Tensor, bands: list[Band]) -> Tensor:
    return torch.cat([weights @ planes[span].flatten(1) for span, weights in bands]).view(-1, *planes.shape[1:])
