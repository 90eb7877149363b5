"""The first stage of the lobe recipe: lungs whose fissures are seen, with the shipped model's lobes."""

from pathlib import Path

import numpy as np

from lungcad_core.anatomy.inspection import segment_anatomy
from lungcad_core.anatomy.names import SIDE_OF_LOBE
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.anatomy.structures import SHAPE_MULTIPLE, SPACING_MM
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import close_mask, dilate_image, dilate_mask
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.imaging.scan import Scan
from lungcad_core.training.anatomy.chest_dataset import HELD_OUT_CASES
from lungcad_core.training.anatomy.volume_archive import quantise_hu
from lungcad_core.training.whole_scans import load_whole_scans

FISSURES_BY_SIDE = (("right oblique", "horizontal"), ("left oblique",))
MAX_SLICE_STEP_MM = 3.1
CONTEXT_RADIUS_VOXELS = 4
BACKGROUND_HU = 0


def build_lung_volumes(data: Path, whole: Path) -> list[np.ndarray]:
    scans = (axial for case, axial in load_whole_scans(data, whole) if case not in HELD_OUT_CASES)
    volumes = (label_lungs(axial, segment_anatomy(axial)) for axial in scans)
    return [volume for volume in volumes if volume is not None]


def label_lungs(axial: Scan, anatomy: Anatomy) -> np.ndarray | None:
    """Return uint8 [2, slice, row, column] at SPACING_MM: quantised HU and lobes. None if no lung is usable.

    A lung with an estimated fissure is blanked, and so is all that lies beyond CONTEXT_RADIUS_VOXELS of the rest.
    """
    is_seen = [False, *(all(anatomy.fissures.get(name) == "seen" for name in names) for names in FISSURES_BY_SIDE)]
    if anatomy.lobes is None or anatomy.trees is None or not any(is_seen):
        return None
    if np.median(axial.steps_mm) > MAX_SLICE_STEP_MM:
        return None
    grid = VolumeGrid.from_scan(axial, SPACING_MM, find_bounding_box(anatomy.lungs), 2, SHAPE_MULTIPLE)
    all_lobes = grid.sample_labels(anatomy.lobes)
    is_usable = np.take(is_seen, SIDE_OF_LOBE)[all_lobes]
    trees = grid.sample_labels(anatomy.trees) * (is_usable | (all_lobes == 0))
    is_kept = dilate_mask(is_usable | (trees > 0), CONTEXT_RADIUS_VOXELS) & (is_usable | (all_lobes == 0))
    hu = np.where(is_kept, grid.downsample(axial.hu).numpy().clip(max=300), np.float32(BACKGROUND_HU))
    return np.stack([quantise_hu(hu) & 254, all_lobes * is_usable])


def load_lobe_shapes(data: Path) -> list[np.ndarray]:
    """Return the lobe masks of `data`/lobes/shapes.npz, without the seams that our lung masks do not have."""
    with np.load(data / "lobes/shapes.npz") as stored:
        shapes = [np.pad(stored[key], 2) for key in sorted(stored.files)]
    for shape in shapes:
        for side in ((shape > 0) & (shape < 4), shape >= 4):
            seams = close_mask(side, 1.8) & (shape == 0)
            shape[seams] = dilate_image(shape * side, 1, box=True)[seams]
    return shapes
