"""Counting a finished pattern map by region."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from lungcad_core.anatomy.names import LOBES
from lungcad_core.ild.quantification import HISTOGRAM_BIN_COUNT, HISTOGRAM_MIN_HU, KIND_COUNT, Region, quantify_region
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.hounsfield import PADDING_BELOW_HU, as_hu
from lungcad_core.imaging.morphology import erode_mask
from lungcad_core.imaging.resampling.soft_kernel import SoftKernel, expand_slice
from lungcad_core.imaging.scan import Scan
from lungcad_core.patterns import PATTERNS

if TYPE_CHECKING:
    from lungcad_core.imaging.resampling.windows import PixelSize

PEEL_MM = 10
THIRDS = ("lower", "middle", "upper")
PARTITION_COUNT = 12
"""Each voxel is counted in one partition: its lobe (or, without lobes, its side) and whether it is in the core."""
SLAB_DEPTH = 8
MARGIN_MM = 8
NORMALISED_STEP_MM = 8
"""Of thin slices, one in this many millimetres is normalised to a soft kernel."""
MIN_NORMALISED_SLICE_COUNT = 32

type RegionIndex = tuple[slice, slice | np.ndarray]
"""Selects a region's entries from an array of counts [third, partition, ...]."""


class RegionCounter:
    """Counts voxels slab by slab, so that the whole scan is never copied.

    The arrays are like `scan.hu`. `zones` labels the lung by lobe or by side, and `trees` is as in `Anatomy`.
    """

    def __init__(self, scan: Scan, labels: np.ndarray, zones: np.ndarray, trees: np.ndarray | None) -> None:
        self._axial = scan.axial
        self._labels = scan.to_axial(labels)
        self._zones = scan.to_axial(zones)
        self._trees = None if trees is None else scan.to_axial(trees)
        # Integer weights, so that subtracting a slab leaves no rounding error.
        self._widths_um = np.rint(1000 * self._axial.slice_widths_mm).astype(np.int64)
        self._kernel = SoftKernel.measure(self._axial, find_bounding_box(self._zones))
        self._has_lung = self._zones.any((1, 2))
        self._count_all_slabs()

    @contextmanager
    def track_changes(self, slices: slice) -> Iterator[None]:
        """Update the counts for what the block changes in the arrays within these slices of `scan.axial`."""
        slab_starts = range(slices.start // SLAB_DEPTH * SLAB_DEPTH, slices.stop, SLAB_DEPTH)
        previous_range = _find_lung_range(self._has_lung)
        for start in slab_starts:
            self._count_slab(start, -1)
        yield
        self._has_lung[slices] = self._zones[slices].any((1, 2))
        if _find_lung_range(self._has_lung) != previous_range:  # The thirds have moved.
            self._count_all_slabs()
            return
        for start in slab_starts:
            self._count_slab(start, 1)

    @property
    def has_parenchyma(self) -> bool:
        """Whether any voxel of the lung has a pattern."""
        return bool(self._kind_counts[..., 1:-2].any())

    def compute_regions(self, has_lobes: bool, has_thirds: bool) -> dict[str, Region]:
        """Return every region that holds lung, by name."""
        unit_um = float(np.median(self._widths_um))
        voxel_ml = float(np.prod(self._axial.pixel_mm)) * unit_um / 1e6 if len(self._widths_um) > 1 else None
        regions = {}
        for name, index in build_region_indices(has_lobes, has_thirds).items():
            kind_counts, raw_histogram, soft_histogram = (
                counts[index].sum((0, 1)) / unit_um
                for counts in (self._kind_counts, self._raw_histograms, self._soft_histograms)
            )
            if kind_counts[1:-2].any():
                has_trees = self._trees is not None
                regions[name] = quantify_region(kind_counts, raw_histogram, soft_histogram, voxel_ml, has_trees)
        return regions

    def _count_all_slabs(self) -> None:
        first, last = _find_lung_range(self._has_lung)
        slice_count = len(self._has_lung)
        self._thirds = assign_thirds(self._axial, self._has_lung)
        stride = round(1000 * NORMALISED_STEP_MM / np.median(self._widths_um))
        stride = max(min(stride, (last - first) // MIN_NORMALISED_SLICE_COUNT), 1)
        self._is_normalised = (np.arange(slice_count) - first) % stride == 0
        self._kind_counts = np.zeros((len(THIRDS), PARTITION_COUNT, KIND_COUNT), np.int64)
        self._raw_histograms = np.zeros((len(THIRDS), PARTITION_COUNT, HISTOGRAM_BIN_COUNT), np.int64)
        self._soft_histograms = np.zeros_like(self._raw_histograms)
        for start in range(0, slice_count, SLAB_DEPTH):
            self._count_slab(start, 1)

    def _count_slab(self, start: int, sign: int) -> None:
        slab = slice(start, start + SLAB_DEPTH)
        if not self._has_lung[slab].any():
            return
        pixel_mm = self._axial.pixel_mm
        spans = find_bounding_box(self._zones[slab].max(0, keepdims=True))[1:]
        box = (slab, *(expand_slice(span, round(MARGIN_MM / mm)) for span, mm in zip(spans, pixel_mm, strict=True)))
        hu = np.ascontiguousarray(self._axial.hu[box])
        zones = np.ascontiguousarray(self._zones[box], np.uint8)
        lung = (zones > 0) & (hu > PADDING_BELOW_HU)
        partitions = assign_partitions(zones, lung, pixel_mm)
        kinds = self._labels[box]
        parenchyma = lung
        if self._trees is not None:
            trees = np.ascontiguousarray(self._trees[box])
            in_tree = trees > 0
            kinds = np.maximum(kinds, in_tree.view(np.uint8) * (trees + np.uint8(len(PATTERNS))))
            parenchyma = lung & ~in_tree
        keys = partitions * np.uint8(KIND_COUNT) + kinds
        soft_slices = self._kernel.apply(hu[self._is_normalised[slab]])
        for offset, slice_index in enumerate(range(start, start + len(hu))):
            third = self._thirds[slice_index]
            weight = sign * self._widths_um[slice_index]
            key_counts = np.bincount(keys[offset][lung[offset]], minlength=PARTITION_COUNT * KIND_COUNT)
            self._kind_counts[third] += weight * key_counts.reshape(PARTITION_COUNT, KIND_COUNT)
            selected = parenchyma[offset]
            selected_partitions = partitions[offset][selected]
            _add_to_histograms(self._raw_histograms[third], selected_partitions, hu[offset][selected], weight)
            if self._is_normalised[slice_index]:
                soft_hu = next(soft_slices)[selected]
                _add_to_histograms(self._soft_histograms[third], selected_partitions, soft_hu, weight)


def build_region_indices(has_lobes: bool, has_thirds: bool) -> dict[str, RegionIndex]:
    """Return each region's index into an array of counts [third, partition, ...], by name."""
    zones = np.arange(PARTITION_COUNT) // 2
    is_core = np.arange(PARTITION_COUNT) % 2 == 1
    is_right = zones <= (3 if has_lobes else 1)
    whole = slice(None)
    indices: dict[str, RegionIndex] = {"lungs": (whole, whole), "right": (whole, is_right), "left": (whole, ~is_right)}
    if has_lobes:
        indices |= {lobe: (whole, zones == value) for value, lobe in enumerate(LOBES, 1)}
    if has_thirds:
        indices |= {THIRDS[third]: (slice(third, third + 1), whole) for third in (2, 1, 0)}
    return indices | {"peel": (whole, ~is_core), "core": (whole, is_core)}


def assign_thirds(axial: Scan, has_lung: np.ndarray) -> np.ndarray:
    """Return each slice's index in THIRDS, given whether each slice holds lung."""
    first, last = _find_lung_range(has_lung)
    heights_mm = axial.positions_mm - axial.positions_mm[first]
    return np.clip(3 * heights_mm / (heights_mm[last] + 1e-3), 0, 2).astype(int)


def assign_partitions(zones: np.ndarray, lung: np.ndarray, pixel_mm: PixelSize) -> np.ndarray:
    """Return twice each voxel's zone, plus 1 in the core: the lung over PEEL_MM from its edge within the slice."""
    core = erode_mask(lung, (0, PEEL_MM / pixel_mm[0], PEEL_MM / pixel_mm[1]), border_value=True)
    return 2 * zones + core


def _find_lung_range(has_lung: np.ndarray) -> tuple[int, int]:
    """Return the first and the last slice that hold lung."""
    return int(has_lung.argmax()), len(has_lung) - 1 - int(has_lung[::-1].argmax())


def _add_to_histograms(histograms: np.ndarray, partitions: np.ndarray, hu: np.ndarray, weight: np.int64) -> None:
    clipped_hu = as_hu(hu).clip(HISTOGRAM_MIN_HU, HISTOGRAM_MIN_HU + HISTOGRAM_BIN_COUNT - 1)
    bins = (clipped_hu - np.int16(HISTOGRAM_MIN_HU)).view(np.uint16)
    flat_indices = partitions.astype(np.uint16) * np.uint16(HISTOGRAM_BIN_COUNT) + bins
    np.add.at(histograms.reshape(-1), flat_indices.astype(np.intp), weight)
