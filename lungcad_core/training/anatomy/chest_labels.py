"""Model-labelled compartments of whole scans and of LIDC's blocks, on the grid that the chest dataset stores."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import (
    close_mask,
    dilate_image,
    dilate_mask,
    erode_mask,
    keep_largest_component,
    remove_small_components,
)
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, get_voxel_positions_mm
from lungcad_core.imaging.scan import Scan

STORED_SPACING_MM = 2.0
BLOCK_SHAPE = (48, 48, 48)
AIR_THRESHOLD_HU = -400
LUNG, LEFT, AIRLESS, IGNORED, LOWER_LOBE, MIDDLE_LOBE = (np.uint8(1 << bit) for bit in range(6))
"""The bit flags of a stored label. IGNORED voxels are excluded from the loss."""
LABEL_BIT_COUNT = 6
MIN_LESION_RADIUS_MM = 3.5
BODY_MARGIN_VOXELS = 6
CLOSING_RADIUS_VOXELS = 2.5


@dataclass(frozen=True, eq=False)
class LabelledVolume:
    """HU and label flags at STORED_SPACING_MM."""

    hu: np.ndarray
    labels: np.ndarray


def label_whole_scan(
    axial: Scan, anatomy: Anatomy, lesions_mm: np.ndarray, uncertain_mm: np.ndarray, contour: np.ndarray | None
) -> LabelledVolume:
    """Label a mostly aerated chest by threshold. `anatomy` supplies only the sides, lobes and approximate extent.

    Dense tissue outside the closed aerated lung is background, except within the spheres `lesions_mm` and
    `uncertain_mm` ([sphere, 4]: centre and radius) and within the tumour's reference `contour`.
    """
    grid = VolumeGrid.from_scan(axial, STORED_SPACING_MM)
    hu = grid.downsample(axial.hu).numpy()
    prior_sides = grid.sample_labels(anatomy.lungs)
    air = hu < AIR_THRESHOLD_HU
    central_airways = dilate_mask(grid.sample_labels(anatomy.airways) & (prior_sides == 0), 1)
    right, left = (_label_side(air & ~central_airways, prior_sides, side) & ~central_airways for side in (1, 2))
    lung = right | left

    lesion = _draw_spheres(grid, lesions_mm, margin_mm=2) & ~air
    airless = lesion & (lung | (prior_sides > 0))
    ignored = _draw_spheres(grid, np.vstack([lesions_mm, uncertain_mm]), margin_mm=4) & ~air & ~airless
    if contour is not None:
        tumour = grid.downsample(contour).numpy() > 0.5
        near_tumour = dilate_mask(tumour, 7)
        ignored = np.where(near_tumour, (prior_sides > 0) & ~air & ~tumour, ignored)
        airless = np.where(near_tumour, tumour & ~air, airless)
        lung |= tumour
    lung |= airless

    is_left = ndimage.gaussian_filter(left[::4, ::4, ::4] * 1.0 - right[::4, ::4, ::4], 3) > 0
    is_left = is_left.repeat(4, 0).repeat(4, 1).repeat(4, 2)[*map(slice, hu.shape)]
    is_left = left | ~right & is_left
    labels = LUNG * lung + LEFT * (lung & is_left) + AIRLESS * airless + IGNORED * ignored
    if anatomy.lobes is not None:
        lobes = dilate_image(grid.sample_labels(anatomy.lobes), 1)
        labels += lung * (LOWER_LOBE * ((lobes == 3) | (lobes == 5)) + MIDDLE_LOBE * (lobes == 2))
    box = _find_body_box(hu, lung)
    return LabelledVolume(hu[box], labels[box])


def label_block(axial: Scan, nodules: np.ndarray) -> LabelledVolume:
    """Label a block around its central nodule. Air that is not connected to that nodule's lung is ignored."""
    grid = VolumeGrid(
        axial, [positions.mean() for positions in get_voxel_positions_mm(axial)], STORED_SPACING_MM, BLOCK_SHAPE
    )
    hu = grid.downsample(axial.hu).numpy()
    nodule = grid.downsample(nodules).numpy() > 0.4
    padding = grid.downsample(axial.hu == -1024).numpy() > 0.9
    extent_mm = get_voxel_positions_mm(axial)[0][-1]
    padding[(grid.cells[0] < 0) | (grid.cells[0] > extent_mm)] = True
    air = hu < AIR_THRESHOLD_HU
    centre = np.zeros(BLOCK_SHAPE, bool)
    centre[19:29, 19:29, 19:29] = True
    lung_core = keep_largest_component(erode_mask(air & (hu < -600), 1, border_value=True), weights=centre)
    lung = _close_over_vessels(dilate_mask(lung_core, 3) & air | nodule)
    ignored = dilate_mask(air & ~lung, 2) & ~lung | padding
    ignored |= ~erode_mask(np.ones(BLOCK_SHAPE, bool), 2)  # Blocks are tiled, so their borders have a false context.
    labels = LUNG * lung + AIRLESS * (nodule & ~air) + IGNORED * ignored
    return LabelledVolume(hu, labels)


def _label_side(air: np.ndarray, prior_sides: np.ndarray, side: int) -> np.ndarray:
    """One lung. Small components are bowel gas that `prior_sides` includes."""
    aerated = air & dilate_mask(prior_sides == side, 1) & (prior_sides != 3 - side)
    return _close_over_vessels(remove_small_components(aerated, min_fraction=0.1))


def _close_over_vessels(aerated: np.ndarray) -> np.ndarray:
    """`aerated` closed by CLOSING_RADIUS_VOXELS, and with its enclosed holes filled."""
    closed = np.zeros_like(aerated)
    if aerated.any():
        box = find_bounding_box(aerated)
        background = ~close_mask(np.pad(aerated[box], 4), CLOSING_RADIUS_VOXELS)
        closed[box] = ~keep_largest_component(background)[4:-4, 4:-4, 4:-4]
    return closed


def _draw_spheres(grid: VolumeGrid, spheres_mm: np.ndarray, margin_mm: float) -> np.ndarray:
    mask = np.zeros(grid.shape, bool)
    for *centre_mm, radius_mm in spheres_mm[spheres_mm[:, 3] >= MIN_LESION_RADIUS_MM]:
        reach_mm = radius_mm + margin_mm
        offsets_mm = [cells - centre for cells, centre in zip(grid.cells, centre_mm, strict=True)]
        box = tuple(slice(*np.searchsorted(offsets, (-reach_mm, reach_mm))) for offsets in offsets_mm)
        planes, rows, columns = np.ix_(*(offsets[span] ** 2 for offsets, span in zip(offsets_mm, box, strict=True)))
        mask[box] |= planes + rows + columns < reach_mm**2
    return mask


def _find_body_box(hu: np.ndarray, lung: np.ndarray) -> tuple[slice, ...]:
    """The body and table in plane, from 120 mm below the lungs to 60 mm above them."""
    planes = find_bounding_box(lung)[0]
    planes = slice(max(planes.start - 60, 0), planes.stop + 30)
    _, *in_plane = find_bounding_box(hu[planes] > -300)
    return planes, *(
        slice(max(span.start - BODY_MARGIN_VOXELS, 0), span.stop + BODY_MARGIN_VOXELS) for span in in_plane
    )
