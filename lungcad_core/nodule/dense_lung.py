"""Segmenting dense lung that a nodule network rejects: consolidation, collapse or a very large mass."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage

from lungcad_core.anatomy.lungs import is_chest_volume
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import dilate_mask, erode_mask
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, convert_index_to_position
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.filters import blur_volume
from lungcad_core.nodule.model import Voxel
from lungcad_core.nodule.segmentation.outline import Outline

type LungSegmenter = Callable[[Scan], np.ndarray]

DENSE_ABOVE_HU = -200
STEP_MM = 2.5
SMOOTHING_MM = 6


def segment_dense_lung(axial: Scan, voxel: Voxel, segment_lungs: LungSegmenter) -> Outline | None:
    """Return the dense lung that contains `voxel`, if it is at least about 20 mm across."""
    click_mm = convert_index_to_position(axial, voxel)
    neighbourhood = VolumeGrid(axial, click_mm, STEP_MM, (3, 3, 3)).downsample(axial.hu)
    if not is_chest_volume(axial) or neighbourhood.min() < DENSE_ABOVE_HU:
        return None
    lungs = segment_lungs(axial)
    if not lungs[voxel]:
        return None
    grid = VolumeGrid.from_scan(axial, STEP_MM, find_bounding_box(lungs), 2 * SMOOTHING_MM)
    dense = grid.downsample(lungs) * (grid.downsample(axial.hu) > DENSE_ABOVE_HU)
    dense_fraction = blur_volume(dense, SMOOTHING_MM / STEP_MM).numpy()
    components, _ = ndimage.label(dense_fraction > 0.4)
    label = components[*np.rint((click_mm - grid.corner_mm) / STEP_MM).astype(int)]
    if not label or dense_fraction[components == label].max() < 0.7:
        return None
    mask = grid.nearest(components == label) & lungs[grid.box] & (axial.hu[grid.box] > 2 * DENSE_ABOVE_HU)
    return Outline.around(mask, [span.start for span in grid.box], 0.0)


def find_dense_lung_on_slice(scan: Scan, voxel: Voxel, segment_lungs: LungSegmenter) -> np.ndarray | None:
    """Return the dense lung around `voxel` on its slice, if it is at least 20 mm across."""
    slice_index, row, column = voxel
    hu = scan.hu[slice_index]
    pixel_mm = min(scan.pixel_mm)
    radius = round(4 / pixel_mm)
    neighbourhood = hu[max(row - radius, 0) : row + radius, max(column - radius, 0) : column + radius]
    if min(np.multiply(hu.shape, scan.pixel_mm)) < 150 or (neighbourhood > DENSE_ABOVE_HU).mean() < 0.8:
        return None
    dense = segment_slice_lungs(scan, slice_index, segment_lungs) & (hu > DENSE_ABOVE_HU)
    if not dense[row, column]:
        return None
    core = erode_mask(ndimage.binary_fill_holes(dense), 10 / pixel_mm, border_value=True)
    components, _ = ndimage.label(dilate_mask(core, 11 / pixel_mm) & dense)
    return components == components[row, column] if components[row, column] else None


def segment_slice_lungs(scan: Scan, index: int, segment_lungs: LungSegmenter) -> np.ndarray:
    return segment_lungs(replace(scan, hu=scan.hu[[index]], origins_lps=scan.origins_lps[[index]]))[0]
