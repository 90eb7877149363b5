"""Threshold rules for pleural air and dense lung, for the lung models that label no compartments."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from lungcad_core.anatomy.lung_checks import create_dense_lung_flag
from lungcad_core.anatomy.names import SIDES
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.morphology import dilate_mask, erode_mask, remove_small_components
from lungcad_core.imaging.scan import Scan

FREE_AIR_THRESHOLD_HU = -975
MIN_CORE_ML = 25
MIN_DENSE_GAP_MM = 20
IN_PLANE = (0, 1, 1)


def find_free_air(scan: Scan) -> np.ndarray | None:
    """Return a boolean array like `scan.hu` of pneumothorax or giant bullae, or None if there is neither.

    Even destroyed lung keeps vessels and septa. Free air has none for centimetres, and the lung beside it is denser.
    """
    survey = scan.survey
    if not (survey.shows_chest and survey.shows_walls):
        return None
    air = survey.lungs & (survey.hu < FREE_AIR_THRESHOLD_HU)
    core = remove_small_components(erode_mask(air, IN_PLANE, box=True), 1000 * MIN_CORE_ML / np.prod(survey.cell_mm))
    # In severe emphysema, much of the air is as dark but lies outside any such core.
    if not core.any() or (air & dilate_mask(core, (0, 2, 2), box=True)).sum() < 0.4 * air.sum():
        return None
    return _grow_from_core(scan, core)


def check_dense_lung(scan: Scan, lungs: np.ndarray) -> Iterator[Flag]:
    """Flag a gap between the aerated lung and the posterior ribs, which is airless lung, fluid or tumour."""
    survey = scan.survey
    sides = survey.sample(scan.to_axial(lungs))
    if not survey.shows_chest or len(sides) < 8:
        return
    rows = np.arange(sides.shape[1])[:, None]
    dense_sides = []
    for label, side in enumerate(SIDES, 1):
        lung = (sides == label) & survey.lungs
        depths = lung.sum(1)
        last_rows = np.where(lung, rows, 0).max(1)
        bone = survey.bone & (rows > last_rows[:, None])
        gaps_mm = np.where(bone.any(1), bone.argmax(1) - last_rows - 1, np.nan) * survey.cell_mm[1]
        # Only rays through the deep part of the lung count. Many miss a rib and reach the scapula.
        gaps_mm = gaps_mm[(depths > 0.5 * depths.max()) & ~np.isnan(gaps_mm)]
        if len(gaps_mm) > 30 and np.percentile(gaps_mm, 35) > MIN_DENSE_GAP_MM:
            dense_sides.append(side)
    if dense_sides:
        yield create_dense_lung_flag(dense_sides)


def _grow_from_core(scan: Scan, core: np.ndarray) -> np.ndarray:
    """Return the air that is connected to the survey's `core`, at full resolution."""
    survey = scan.survey
    _, *cells = find_bounding_box(survey.lungs)
    rows, columns = (
        slice(frame.start + span.start * survey.stride, frame.start + span.stop * survey.stride)
        for frame, span in zip(survey.picture, cells, strict=True)
    )
    hu = scan.axial.hu[:, rows, columns]
    is_dark = np.array([ndimage.uniform_filter(hu_slice, 3, np.float32) < FREE_AIR_THRESHOLD_HU for hu_slice in hu])
    # Smoothing bridges noise but removes a pixel from each edge, so unsmoothed pixels are included too.
    components, count = ndimage.label(dilate_mask(is_dark, IN_PLANE, box=True) | (hu < FREE_AIR_THRESHOLD_HU))
    slice_indices, row_indices, column_indices = np.nonzero(core[:, *cells])
    seeds = components[survey.planes[slice_indices], row_indices * survey.stride, column_indices * survey.stride]
    air = scan.create_label_array().view(bool)
    scan.to_axial(air)[:, rows, columns] = np.isin(np.arange(count + 1), seeds[seeds > 0])[components]
    return air
