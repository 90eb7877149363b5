"""The lungs on a coarse cubic grid, where reconciliation finds and measures abnormal regions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from lungcad_core.anatomy.names import AIRLESS_LUNG, COMPARTMENT_MASK
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.morphology import (
    close_mask,
    dilate_image,
    dilate_mask,
    erode_image,
    erode_mask,
    open_mask,
)
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, convert_position_to_index
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.nodule.result import Nodule
from lungcad_core.nodule.segmentation.outline import Outline

STEP_MM = 2.5
CELL_ML = STEP_MM**3 / 1000
MARGIN_MM = 8
DENSE_HU = -300
SOLID_HU = -100
"""Air bronchograms and aerated patches bring a cell below this value; tumour and collapse stay above it."""
CAVITY_HU = -700
CAVITY_RADIUS_CELLS = 2
MAX_WALL_CONTACT = 0.25
"""A region with less of its surface against tissue outside the lung mask is inside the lung."""
MAX_SPURIOUS_CORE_MM = 20
MAX_SPURIOUS_THICKNESS_MM = 15
MAX_SPURIOUS_ML = 30
FAT_HU = -40
BASELINE_PERCENTILE = 30
MIN_BASELINE_CELL_COUNT = 100
OPACITY_CONTRAST_HU = 130
OPACITY_THRESHOLD_RANGE_HU = (-780, -550)
MAX_TREE_FRACTION = 0.12


@dataclass(frozen=True, eq=False)
class Region:
    """A boolean `mask` of the cells in `box`."""

    box: Box
    mask: np.ndarray

    @classmethod
    def from_mask(cls, cells: np.ndarray) -> Region:
        box = find_bounding_box(cells)
        return cls(box, cells[box])

    @cached_property
    def volume_ml(self) -> float:
        return np.count_nonzero(self.mask) * CELL_ML

    @property
    def length_mm(self) -> float:
        """The longest side of the bounding box."""
        return max(self.mask.shape) * STEP_MM

    @cached_property
    def depths_mm(self) -> np.ndarray:
        """Each cell's distance from the region's surface."""
        return compute_depths_mm(self.mask)

    @property
    def thickness_mm(self) -> float:
        """The diameter of the largest inscribed ball."""
        return float(2 * self.depths_mm.max())

    def compute_fraction_in(self, cells: np.ndarray) -> float:
        """The fraction of the region that lies in a mask of the whole grid."""
        return float(cells[self.box][self.mask].mean())

    def add_to(self, cells: np.ndarray) -> None:
        cells[self.box] |= self.mask


def compute_depths_mm(mask: np.ndarray) -> np.ndarray:
    distances = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1, 1:-1]
    return np.maximum(distances - 0.5, 0) * STEP_MM


def find_cavities(wall: np.ndarray, hu: np.ndarray) -> np.ndarray:
    """The holes in the slices of `wall` that contain more air than a bronchus can."""
    holes = np.zeros_like(wall)
    for plane in np.flatnonzero(wall.any((1, 2))):
        holes[plane] = ndimage.binary_fill_holes(wall[plane]) & ~wall[plane]
    air = open_mask(holes & (hu < CAVITY_HU), CAVITY_RADIUS_CELLS)
    return holes & dilate_mask(air, 2, box=True)


def split_regions(cells: np.ndarray, min_volume_ml: float) -> list[Region]:
    """The connected components of at least `min_volume_ml`, the largest first."""
    if not cells.any():
        return []
    labels, _ = ndimage.label(cells)
    regions = (Region(box, labels[box] == label) for label, box in enumerate(ndimage.find_objects(labels), 1))
    large_regions = (region for region in regions if region.volume_ml >= min_volume_ml)
    return sorted(large_regions, key=lambda region: -region.volume_ml)


class LungGrid:
    """`hu` and the anatomy's labels in cells of `STEP_MM`, along the axes of `scan.axial`."""

    def __init__(self, scan: Scan, anatomy: Anatomy) -> None:
        self.scan = scan
        axial_lungs = scan.to_axial(anatomy.lungs)
        self.grid = VolumeGrid.from_scan(scan.axial, STEP_MM, find_bounding_box(axial_lungs), MARGIN_MM)
        self.hu = self.grid.downsample(scan.axial.hu).numpy()
        self.sides = self._sample_labels(anatomy.lungs)
        self.zones = self.sides if anatomy.lobes is None else self._sample_labels(anatomy.lobes)
        """The lobes or, without them, the sides."""
        self.trees = self._sample_labels(anatomy.trees) > 0
        if anatomy.compartments is None:
            self.airless = self._estimate_airless_lung()
        else:
            self.airless = self._sample_labels(anatomy.compartments) & COMPARTMENT_MASK == AIRLESS_LUNG

    def create_mask(self) -> np.ndarray:
        return np.zeros(self.hu.shape, bool)

    @cached_property
    def dense(self) -> np.ndarray:
        """Airless lung, without structures thinner than three cells, and with its vessels and cavities."""
        dense = open_mask(self.airless & (self.hu > DENSE_HU), 1, box=True)
        dense |= close_mask(dense, 2) & (self.sides > 0) & (self.hu > DENSE_HU)
        return dense | find_cavities(dense, self.hu)

    @cached_property
    def parenchyma_hu(self) -> np.ndarray:
        """`hu` after a greyscale opening, which removes the small vessels."""
        return dilate_image(erode_image(self.hu, 1, box=True), 1, box=True)

    @cached_property
    def interior(self) -> np.ndarray:
        """The lungs without the cells that may include pleura."""
        return erode_mask(self.sides > 0, 1, box=True)

    @cached_property
    def opaque(self) -> np.ndarray:
        """Lung that is clearly denser than the lung at the same height above the table.

        The relative threshold discounts gravity and a shallow breath, which raise both lungs' density evenly.
        """
        rows = []
        baselines_hu = []
        for row in range(self.hu.shape[1]):
            values = self.parenchyma_hu[::2, row][self.interior[::2, row]]
            if len(values) >= MIN_BASELINE_CELL_COUNT:
                rows.append(row)
                baselines_hu.append(np.percentile(values, BASELINE_PERCENTILE))
        if not rows:
            return self.create_mask()
        thresholds_hu = np.interp(np.arange(self.hu.shape[1]), rows, baselines_hu) + OPACITY_CONTRAST_HU
        return (self.sides > 0) & (self.parenchyma_hu > thresholds_hu.clip(*OPACITY_THRESHOLD_RANGE_HU)[:, None])

    @cached_property
    def ground_glass(self) -> np.ndarray:
        """The `opaque` cells that partial volume with the pleura, dense tissue or a vessel cannot explain."""
        near_trees = ndimage.uniform_filter(self.trees.astype(np.float32), 3) > MAX_TREE_FRACTION
        near_dense = dilate_mask(self.parenchyma_hu > -250, 1, box=True)
        return open_mask(self.opaque & self.interior & ~near_trees & ~near_dense, 1)

    def measure_solid_thickness_mm(self, region: Region) -> float:
        """The diameter of the largest ball in the region that holds only solid tissue or a cavity."""
        hu = self.hu[region.box]
        solid = region.mask & (hu > SOLID_HU)
        return float(2 * compute_depths_mm(solid | find_cavities(solid, hu)).max())

    def sample_nodule(self, nodule: Nodule) -> Region | None:
        """None if the nodule contains no cell's centre."""
        corners = [[span.start for span in nodule.box], [span.stop - 1 for span in nodule.box]]
        first_voxel = np.rint(self.scan.axial.index_at(self.scan.point_at(corners))).min(0).astype(int)
        mask = self.scan.to_axial(nodule.mask)
        offsets = [voxels - first for voxels, first in zip(self._nearest_voxels, first_voxel, strict=True)]
        inside = [(offset >= 0) & (offset < length) for offset, length in zip(offsets, mask.shape, strict=True)]
        cells = self.create_mask()
        cells[np.ix_(*inside)] = mask[np.ix_(*(offset[keep] for offset, keep in zip(offsets, inside, strict=True)))]
        return Region.from_mask(cells) if cells.any() else None

    def create_outline(self, region: Region, smooth: bool = True) -> Outline | None:
        """The region on the voxels of `scan.axial`. Without `smooth` it is quicker, and has the cells' steps."""
        centre_mm = [
            (cells[span][0] + cells[span][-1]) / 2 for cells, span in zip(self.grid.cells, region.box, strict=True)
        ]
        mask = np.pad(region.mask, 1)
        grid = VolumeGrid(self.scan.axial, centre_mm, STEP_MM, mask.shape)
        voxels = grid.up(torch.from_numpy(mask.astype(np.float32))).numpy() >= 0.5 if smooth else grid.nearest(mask)
        return Outline.around(voxels, [span.start for span in grid.box]) if voxels.any() else None

    def get_voxel(self, cell: np.ndarray) -> tuple[int, int, int]:
        """The voxel of `scan.axial` at the centre of a cell."""
        plane, row, column = (int(voxels[index]) for voxels, index in zip(self._nearest_voxels, cell, strict=True))
        return plane, row, column

    def get_cell(self, point_lps: Point) -> tuple[int, ...]:
        """The index of the cell that is nearest to a point."""
        indices = zip(self._nearest_voxels, self.scan.axial.index_at(point_lps), strict=True)
        return tuple(int(np.abs(voxels - index).argmin()) for voxels, index in indices)

    @cached_property
    def _nearest_voxels(self) -> list[np.ndarray]:
        """For each axis, the voxel index at each cell."""
        voxel_indices = []
        for axis, positions_mm in enumerate(self.grid.cells):
            points_mm = np.repeat(positions_mm[:, None], 3, axis=1)
            voxel_indices.append(np.rint(convert_position_to_index(self.scan.axial, points_mm)[:, axis]).astype(int))
        return voxel_indices

    def _estimate_airless_lung(self) -> np.ndarray:
        """For a lung model without compartments, whose mask includes slabs of aorta, hilum, diaphragm and fat.

        Such a slab is thin, and much of its surface is continuous with the tissue outside the mask.
        """
        airless = self.create_mask()
        wall = (self.sides == 0) & (self.hu > DENSE_HU + 100)
        dense = open_mask((self.sides > 0) & ~self.trees & (self.hu > DENSE_HU), 1, box=True)
        for region in split_regions(dense, 1):
            cells = self.create_mask()
            region.add_to(cells)
            wall_contact = wall[dilate_mask(cells, 2) & ~dilate_mask(cells, 1)].mean()
            is_bulky = region.volume_ml >= MAX_SPURIOUS_ML and region.thickness_mm >= MAX_SPURIOUS_THICKNESS_MM
            has_core = self.measure_solid_thickness_mm(region) >= MAX_SPURIOUS_CORE_MM
            is_fat = np.median(self.hu[cells]) < FAT_HU
            if wall_contact < MAX_WALL_CONTACT or ((is_bulky or has_core) and not is_fat):
                airless |= cells
        return airless

    def _sample_labels(self, labels: np.ndarray | None) -> np.ndarray:
        if labels is None:
            return np.zeros(self.grid.shape, np.uint8)
        return self.grid.sample_labels(self.scan.to_axial(labels))
