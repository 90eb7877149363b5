"""The anatomy stage: predicts a scan's anatomy or takes the user's, and collects the quality flags of both."""

from dataclasses import dataclass, replace

import numpy as np

from lungcad_core.anatomy.legacy.pleural_checks import check_dense_lung, find_free_air
from lungcad_core.anatomy.lobes import LobeSegmenter, has_full_lung_coverage
from lungcad_core.anatomy.lung_checks import (
    check_compartments,
    check_coverage,
    check_mask,
    contains_lung,
    create_free_air_flag,
)
from lungcad_core.anatomy.lungs import predict_chest
from lungcad_core.anatomy.names import AIRLESS_LUNG, COMPARTMENT_MASK
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.anatomy.user_masks import load_user_anatomy
from lungcad_core.files import PathLike
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.checks.quality import check_picture, estimate_scale_error
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.progress import Progress, ignore_progress, scale_progress

Mask = Anatomy | np.ndarray | PathLike


@dataclass(frozen=True, eq=False)
class Inspection:
    """`scan` has the voxels and coordinates of the one given, and is reoriented if its header was plainly wrong."""

    scan: Scan
    anatomy: Anatomy | None
    """None if the scan shows no lung."""
    flags: tuple[Flag, ...]
    whole: bool = False
    """Whether the lungs are shown from apex to base and from wall to wall."""
    free_air: np.ndarray | None = None
    """Like `scan.hu`: the flagged pleural air that was excluded from the lungs, if any."""


def inspect_chest(
    scan: Scan,
    lung_mask: Mask | None = None,
    lobes: Mask | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> Inspection:
    """`inspect_anatomy` in one step: it orients the scan, and uses the shipped models."""
    return inspect_anatomy(orient_by_anatomy(scan), ModelSet(device), lung_mask, lobes, progress)


def inspect_anatomy(
    scan: Scan,
    models: ModelSet,
    lung_mask: Mask | None = None,
    lobes: Mask | None = None,
    progress: Progress = ignore_progress,
) -> Inspection:
    """The anatomy stage, for an oriented scan. Raises if the scan is not in HU, or a mask is not of its lungs."""
    flags = check_picture(scan)
    adult = _scale_to_adult_size(scan)
    user_masks = [load_user_anatomy(scan, mask, models.lungs) for mask in (lung_mask, lobes) if mask is not None]
    predicted = predict_chest(adult, models.lungs, scale_progress(progress, 0, 0.3))
    if user_masks:
        chest = _merge_user_masks(user_masks, predicted.compartments)
        flags += dict.fromkeys(flag for mask in user_masks for flag in check_mask(scan, mask.lungs, predicted.lungs))
    elif contains_lung(adult, predicted.lungs):
        chest = predicted
    else:
        message = "No lung was found, as in a crop or another part of the body. A nodule here may not be in the lung."
        return Inspection(scan, None, (*flags, Flag("no_lung", message)))

    coverage = check_coverage(adult, chest.lungs, predicted.lungs if predicted.lungs.any() else chest.lungs)
    is_partial = any(flag.code.startswith("partial") for flag in coverage)
    is_whole = not is_partial and has_full_lung_coverage(adult, chest.lungs)
    flags += coverage
    if predicted.compartments is not None:
        flags += check_compartments(scan, predicted.compartments, bool(user_masks))
        free_air = chest.pleural_air if any(flag.code == "free_air" for flag in flags) else None
    else:
        flags += check_dense_lung(adult, chest.lungs)
        if (free_air := find_free_air(adult)) is not None:
            flags.append(create_free_air_flag(bool(user_masks)))
            chest = chest if user_masks else replace(chest, lungs=chest.lungs * ~free_air)
    progress(0.3, "Following fissures, vessels and airways")
    lobe_model: LobeSegmenter = models.lobes
    anatomy = lobe_model.divide(adult, chest.lungs, with_lobes=is_whole and chest.lobes is None)
    stamp = lobe_model.card.create_stamp()
    sources = {
        "lungs": "user" if user_masks else models.lungs.card.create_stamp(),
        "lobes": None if anatomy.lobes is None else stamp,
        "trees": None if anatomy.trees is None else stamp,
    }
    if chest.lobes is not None:
        anatomy = replace(anatomy, lobes=chest.lobes)
        sources["lobes"] = "user"
    anatomy = replace(anatomy, sources=sources, compartments=chest.compartments)
    return Inspection(scan, anatomy, tuple(flags), is_whole, None if user_masks else free_air)


def _merge_user_masks(user_masks: list[Anatomy], compartments: np.ndarray | None) -> Anatomy:
    """Return the user's lungs and lobes, with the predicted `compartments` that do not contradict them."""
    lungs = user_masks[0].lungs
    lobes = user_masks[-1].lobes
    if len(user_masks) == 2 and lobes is not None:
        lobes = lobes * (lungs > 0)
        lungs = user_masks[1].lungs * (lungs > 0)
    if compartments is None:
        return Anatomy(lungs, lobes)
    is_airless = compartments & COMPARTMENT_MASK == AIRLESS_LUNG
    return Anatomy(lungs, lobes, compartments=compartments * (is_airless == (lungs > 0)))


def segment_anatomy(scan: Scan, device: str = "auto", progress: Progress = ignore_progress) -> Anatomy:
    """The lungs, lobes, airways and vessels. All are empty if the scan shows no lung."""
    anatomy = inspect_chest(scan, device=device, progress=progress).anatomy
    return anatomy or Anatomy(np.zeros(scan.hu.shape, np.uint8))


def _scale_to_adult_size(scan: Scan) -> Scan:
    """The same voxels at the scale that the anatomy models were trained at, if the chest is far from it."""
    if (scale_error := estimate_scale_error(scan)) == 1:
        return scan
    thickness_mm = scan.details.thickness_mm and scan.details.thickness_mm / scale_error
    steps = scan.row_step_lps / scale_error, scan.column_step_lps / scale_error
    return Scan(scan.hu, scan.origins_lps / scale_error, *steps, replace(scan.details, thickness_mm=thickness_mm))
