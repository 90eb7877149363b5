"""Rules for telling a lesion from the normal anatomy that resembles one on an axial slice."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from scipy.special import logit
from torch import nn

from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.dense_lung import LungSegmenter, segment_slice_lungs
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.slices.networks import (
    CLICK_SIZE,
    CLICK_STEPS_MM,
    build_click_input,
    choose_scale,
    get_nodule_logit,
    measure_extent_mm,
    measure_width_mm,
    predict_ensemble,
)

MIN_COMBINED_LOGIT = 3.5
"""For the axial logit plus the lowest of the vertical planes' logits."""
ORGAN_FROM_MM = 55
BOWEL_FROM_MM = 20
BOWEL_BELOW_LOGIT = -1.5


def is_lesion(scan: Scan, outline: Outline, networks: Sequence[nn.Module], segment_lungs: LungSegmenter) -> bool:
    """Return False for a vessel in cross-section, the heart, the dome of the diaphragm or bowel."""

    def is_in_lung() -> bool:
        widest = int(outline.mask.sum((1, 2)).argmax())
        lungs = segment_slice_lungs(scan, outline.box[0].start + widest, segment_lungs)
        return bool(lungs[outline.box[1:]][outline.mask[widest]].mean() > 0.4)

    slices = outline.box[0]
    has_neighbours = slices.start > 0 and slices.stop < len(scan.hu)
    is_enclosed = has_neighbours and not scan.gaps[slices.start - 1 : slices.stop].any()
    vertical_logit = _compute_vertical_logit(scan, outline, networks) if is_enclosed else None
    extent_mm = measure_extent_mm(scan, outline)
    if extent_mm >= ORGAN_FROM_MM:
        return is_in_lung() or (vertical_logit is not None and vertical_logit > 2)
    if vertical_logit is None:
        return True
    if vertical_logit < BOWEL_BELOW_LOGIT and extent_mm >= BOWEL_FROM_MM and not is_in_lung():
        return False
    is_round = logit(outline.confidence or 1) + vertical_logit > MIN_COMBINED_LOGIT
    return is_round and not _is_straight_vessel(scan, outline)


def _is_straight_vessel(scan: Scan, outline: Outline) -> bool:
    """Return whether the outline continues at full thickness in two opposite directions, and in few others."""
    rng = np.random.default_rng(0)
    width_mm = measure_width_mm(scan, outline)
    directions, sphere = (
        points / np.linalg.norm(points, axis=1)[:, None] for points in map(rng.standard_normal, [(300, 3), (24, 3)])
    )
    sphere = scan.point_at(outline.voxels.mean(0)) + 0.28 * width_mm * sphere
    shifts = np.multiply.outer([1, -1], directions * (1.2 * width_mm + 1))
    hu = _sample_hu(scan, shifts[:, :, None] + sphere, order=0)
    filled_fraction = (hu > (np.median(_sample_hu(scan, sphere, order=0)) + np.percentile(hu, 20)) / 2).mean(2)
    return bool(filled_fraction.min(0).max() > 0.85 and filled_fraction.mean() < 0.15)


def _sample_hu(scan: Scan, points_lps: np.ndarray, order: int) -> np.ndarray:
    indices = np.moveaxis(scan.index_at(points_lps), -1, 0)
    return np.fmax(ndimage.map_coordinates(scan.hu, indices, np.float32, order, "nearest"), -1024)


def _compute_vertical_logit(scan: Scan, outline: Outline, networks: Sequence[nn.Module]) -> float:
    """Return the click network's lowest logit on four vertical planes, one of which shows a vessel's length."""
    voxels = outline.voxels
    step_mm = CLICK_STEPS_MM[choose_scale(scan, outline)]
    centre_lps = scan.point_at(voxels[np.linalg.norm(voxels - voxels.mean(0), axis=1).argmin()])
    offsets_mm = (np.arange(CLICK_SIZE) - (CLICK_SIZE - 1) / 2) * step_mm
    angles = np.arange(4) * np.pi / 4
    horizontal_mm = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])[:, None, None] * offsets_mm[:, None]
    hu = _sample_hu(scan, centre_lps + horizontal_mm + offsets_mm[:, None, None] * (0, 0, 1), order=1)
    images = torch.stack([build_click_input(plane, step_mm) for plane in torch.from_numpy(hu)])
    return get_nodule_logit(predict_ensemble(networks, images)).min().item()
