"""Leaving nodules and masses out of a pattern map's figures: a lesion is not consolidation or ground glass."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungcad_core.ild.mapping import PatternMap
from lungcad_core.ild.quantification import Region, compute_pattern_fields
from lungcad_core.ild.region_statistics import (
    PARTITION_COUNT,
    PEEL_MM,
    THIRDS,
    RegionCounter,
    assign_partitions,
    assign_thirds,
    build_region_indices,
)
from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.hounsfield import PADDING_BELOW_HU
from lungcad_core.imaging.morphology import dilate_mask
from lungcad_core.imaging.scan import Scan
from lungcad_core.patterns import CONSOLIDATION, GROUND_GLASS, PATTERNS

RIM_MM = 4
"""The map has 3 mm cells and blends slices, so it marks a lesion's opacity up to this far outside its mask."""


def exclude_lesions(scan: Scan, pattern_map: PatternMap, lesions: Sequence[tuple[Box, np.ndarray]]) -> PatternMap:
    """Return the map with `lesions` left out of each pattern's volume and share. Densitometry is unchanged.

    Each lesion is a box of `scan.hu` and a boolean mask of that box; they may overlap. `pattern_map` must not
    have had lesions excluded. The result shares its arrays; `render_labels` gives the labels without the lesions.
    """
    labels = scan.to_axial(pattern_map.labels)
    footprints = [_find_footprint(scan, labels, box, mask) for box, mask in lesions]
    excluded = tuple((scan.convert_axial_box(box), scan.from_axial(mask)) for box, mask in footprints)
    result = replace(pattern_map, excluded_lesions=excluded)
    if not footprints:
        return result
    if len(labels) == 1:  # A single slice has no volumes to subtract from, and is quick to count again.
        counter = RegionCounter(scan, result.render_labels(), pattern_map.zones, pattern_map.trees)
        regions = counter.compute_regions(pattern_map.lobes is not None, has_thirds=False)
    else:
        regions = _subtract_volumes(pattern_map, _measure_footprints(scan, pattern_map, footprints))
    # A region that holds nothing but lesion has no shares without it, and keeps those that it had.
    return replace(result, regions=pattern_map.regions | regions)


def _find_footprint(scan: Scan, labels: np.ndarray, scan_box: Box, mask: np.ndarray) -> tuple[Box, np.ndarray]:
    """Return the lesion with the opacity on its rim, in a box of the axial `labels` wide enough to find the core."""
    axial = scan.axial
    corners_lps = scan.point_at(np.array([(span.start, span.stop - 1) for span in scan_box]).T)
    corners = np.rint(axial.index_at(corners_lps)).astype(int)
    box = [slice(min(ends), max(ends) + 1) for ends in corners.T.tolist()]
    rim_voxels = RIM_MM / np.array([axial.slice_widths_mm[box[0]].min(), *axial.pixel_mm])
    margins = [int(rim_voxels[0]), *(math.ceil((RIM_MM + PEEL_MM) / mm) + 1 for mm in axial.pixel_mm)]
    slices, rows, columns = (
        slice(max(span.start - margin, 0), min(span.stop + margin, size))
        for span, margin, size in zip(box, margins, labels.shape, strict=True)
    )
    wide_box = slices, rows, columns
    padding = [(span.start - wide.start, wide.stop - span.stop) for span, wide in zip(box, wide_box, strict=True)]
    lesion = np.pad(scan.to_axial(mask), padding)
    is_opacity = (labels[wide_box] == GROUND_GLASS) | (labels[wide_box] == CONSOLIDATION)
    return wide_box, lesion | (dilate_mask(lesion, rim_voxels) & is_opacity)


def _measure_footprints(scan: Scan, pattern_map: PatternMap, footprints: list[tuple[Box, np.ndarray]]) -> np.ndarray:
    """Return the ml that the union of `footprints` covers, as [third, partition, pattern]."""
    axial = scan.axial
    labels = scan.to_axial(pattern_map.labels)
    zones = scan.to_axial(pattern_map.zones)
    thirds = assign_thirds(axial, zones.max((1, 2)) > 0)
    voxel_ml = axial.slice_widths_mm * axial.pixel_mm[0] * axial.pixel_mm[1] / 1000
    volumes_ml = np.zeros((len(THIRDS), PARTITION_COUNT, len(PATTERNS) + 1))
    for index, (box, mask) in enumerate(footprints):
        uncounted = mask.copy()
        for earlier_box, earlier_mask in footprints[:index]:
            uncounted[_find_overlap(box, earlier_box)] &= ~earlier_mask[_find_overlap(earlier_box, box)]
        lung = (zones[box] > 0) & (axial.hu[box] > PADDING_BELOW_HU)
        keys = assign_partitions(zones[box], lung, axial.pixel_mm) * np.uint8(len(PATTERNS) + 1) + labels[box]
        for offset, slice_index in enumerate(range(box[0].start, box[0].stop)):
            counts = np.bincount(keys[offset][uncounted[offset]], minlength=volumes_ml[0].size)
            volumes_ml[thirds[slice_index]] += voxel_ml[slice_index] * counts.reshape(PARTITION_COUNT, -1)
    return volumes_ml[..., 1:]


def _find_overlap(box: Box, other_box: Box) -> tuple[slice, ...]:
    """Return the part of `box` that lies in `other_box`, relative to the corner of `box`. It may be empty."""
    return tuple(
        slice(max(other.start - span.start, 0), max(other.stop - span.start, 0))
        for span, other in zip(box, other_box, strict=True)
    )


def _subtract_volumes(pattern_map: PatternMap, lesion_ml: np.ndarray) -> dict[str, Region]:
    """Return the regions that hold a lesion and some other parenchyma, without the lesion."""
    indices = build_region_indices(pattern_map.lobes is not None, has_thirds=True)
    regions = {}
    for name, region in pattern_map.regions.items():
        removed_ml = lesion_ml[indices[name]].sum((0, 1))
        remaining_ml = (np.array([region.ml[pattern] for pattern in PATTERNS], float) - removed_ml).clip(0)
        if removed_ml.any() and remaining_ml.sum() > 1e-3 * removed_ml.sum():
            regions[name] = replace(region, **compute_pattern_fields(remaining_ml, voxel_ml=1.0))
    return regions
