"""Checks of a lung mask against the image, for plausibility, coverage and fit. Masks are like `scan.hu`."""

from collections.abc import Iterator

import numpy as np

from lungcad_core.anatomy.lobes import compute_slice_areas_mm2, has_full_lung_coverage
from lungcad_core.anatomy.names import AIRLESS_LUNG, PLEURAL_AIR, PLEURAL_FLUID, SIDE_SHIFT, SIDES
from lungcad_core.errors import LungCADError
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.morphology import dilate_mask
from lungcad_core.imaging.scan import Scan

MIN_LUNG_AREA_MM2 = 400
"""On the largest slice. A smaller area is a pocket of gas, or too little lung to analyse."""
MIN_FLAGGED_DENSE_ML = 300
MIN_FLAGGED_AIR_ML = 25
PARTIAL_COVERAGE_NOTE = "Figures are of the part shown, with no thirds and no estimated lobes."


def _sample_on_survey(scan: Scan, mask: np.ndarray) -> np.ndarray:
    return scan.survey.sample(scan.to_axial(mask))


def contains_lung(scan: Scan, lungs: np.ndarray) -> bool:
    """Return False if `lungs` is small for the body around it, and lies in a skull or wholly within the scan.

    Those are sinuses or bowel. In a scan that only reaches into the lungs, they touch the first or last slice.
    """
    if compute_slice_areas_mm2(scan, lungs).max() < MIN_LUNG_AREA_MM2:
        return False
    survey = scan.survey
    predicted_mask = _sample_on_survey(scan, lungs) > 0
    predicted_mask &= survey.body | (survey.hu > -975)  # Excludes room air, as above the top of a head.
    largest_slice = predicted_mask.sum((1, 2)).argmax()
    body = survey.body[largest_slice] | predicted_mask[largest_slice]
    is_in_skull = (survey.hu[largest_slice][body] > 500).sum() > 0.06 * body.sum()
    body_fraction = predicted_mask[largest_slice].sum() / max(body.sum(), 1)
    return bool(body_fraction > 0.15 if is_in_skull else body_fraction > 0.08 or predicted_mask[[0, -1]].any())


def check_coverage(scan: Scan, lungs: np.ndarray, predicted_lungs: np.ndarray) -> list[Flag]:
    """Flag the parts of `predicted_lungs` that the scan cuts off, and `lungs` that have only one side."""
    survey = scan.survey
    flags = list[Flag]()
    if len(scan.axial.hu) == 1:
        return flags
    predicted_mask = _sample_on_survey(scan, predicted_lungs) > 0
    areas = predicted_mask.sum((1, 2))
    is_cut_by_end = {"bases": areas[0] > 0.25 * areas.max(), "apices": areas[-1] > 0.15 * areas.max()}
    if cut_ends := " and ".join(name for name, is_cut in is_cut_by_end.items() if is_cut):
        flags.append(
            Flag(
                "partial_lungs",
                f"The scan shows only part of the lungs: it cuts off the {cut_ends}. {PARTIAL_COVERAGE_NOTE}",
            )
        )
    # Air that reaches the edge, since a network may stop short of it.
    edge = _dilate_in_plane(survey.beyond) & ~survey.beyond
    connected_air = _dilate_in_plane(predicted_mask, 2) & survey.air & (survey.hu > -950) | predicted_mask
    outline = _dilate_in_plane(predicted_mask) & ~predicted_mask
    if (connected_air & edge).sum() > 0.05 * outline.sum():
        flags.append(
            Flag(
                "partial_field",
                f"The field of view shows only part of the lungs: it cuts off their sides. {PARTIAL_COVERAGE_NOTE}",
            )
        )
    sizes = np.bincount(_sample_on_survey(scan, lungs).ravel(), minlength=3)[1:]
    if not flags and sizes.min() < 0.15 * sizes.max():
        side = SIDES[sizes.argmin()]
        flags.append(
            Flag("one_lung", f"Little or no {side} lung is outlined: it is resected, airless, or not in the mask.")
        )
    if not (flags or has_full_lung_coverage(scan, predicted_lungs) or (survey.encloses_lungs and len(areas) > 20)):
        flags.append(
            Flag("partial_lungs", f"Only a short stretch of lung was found, on few slices. {PARTIAL_COVERAGE_NOTE}")
        )
    return flags


def check_compartments(scan: Scan, compartments: np.ndarray, has_user_mask: bool) -> Iterator[Flag]:
    """Flag pleural air, and enough fluid or airless lung to make the lungs' outline uncertain."""
    survey = scan.survey
    counts = np.bincount(_sample_on_survey(scan, compartments).ravel(), minlength=len(SIDES) + 1 << SIDE_SHIFT)
    volumes_ml = counts.reshape(-1, 1 << SIDE_SHIFT)[1:] * np.prod(survey.cell_mm) / 1000
    dense_ml = volumes_ml[:, AIRLESS_LUNG] + volumes_ml[:, PLEURAL_FLUID]
    if dense_sides := [side for side, ml in zip(SIDES, dense_ml, strict=True) if ml > MIN_FLAGGED_DENSE_ML]:
        yield create_dense_lung_flag(dense_sides)
    if volumes_ml[:, PLEURAL_AIR].sum() > MIN_FLAGGED_AIR_ML:
        yield create_free_air_flag(has_user_mask)


def create_dense_lung_flag(sides: list[str]) -> Flag:
    return Flag(
        "dense_lung",
        f"Something dense displaces or fills the {' and '.join(sides)} lung: collapse, consolidation, tumour or "
        "effusion. Dense lung may be left out of the figures: check the lungs' outline.",
    )


def create_free_air_flag(has_user_mask: bool) -> Flag:
    effect = "Where the mask holds it, it counts as emphysema." if has_user_mask else "It is left out of the lungs."
    return Flag("free_air", f"Some air in the chest has no lung in it: a pneumothorax or a giant bulla. {effect}")


def check_mask(scan: Scan, user_lungs: np.ndarray, predicted_lungs: np.ndarray) -> Iterator[Flag]:
    """Raises if a user's mask is mostly not lung. It may rightly hold dense lung that `predicted_lungs` lacks."""
    survey = scan.survey
    mask = _sample_on_survey(scan, user_lungs) > 0
    predicted_mask = _sample_on_survey(scan, predicted_lungs) > 0
    if not (survey.shows_chest and mask.any()):
        return
    lung = predicted_mask | survey.lungs
    outside_fraction = (mask & ~_dilate_in_plane(lung) & survey.scanned).sum() / mask.sum()
    missed_fraction = (predicted_mask & ~_dilate_in_plane(mask)).sum() / max(predicted_mask.sum(), 1)
    if outside_fraction > 0.6:
        raise LungCADError(
            f"The mask is not of the lungs: {outside_fraction:.0%} of it lies outside them. "
            "Give this scan's lung segmentation."
        )
    if outside_fraction > 0.03:
        yield Flag(
            "mask_misfit",
            f"The mask does not fit the lungs: {outside_fraction:.0%} of it lies outside the lung that LungCAD "
            "sees. Unless that is airless lung, the mask is flipped, shifted or another scan's, and the figures are "
            "wrong.",
        )
    elif missed_fraction > 0.08:
        yield Flag(
            "mask_partial",
            f"The mask leaves out {missed_fraction:.0%} of the lungs. Figures are of the part that it holds.",
        )


def _dilate_in_plane(mask: np.ndarray, radius_cells: int = 1) -> np.ndarray:
    return dilate_mask(mask, (0, radius_cells, radius_cells), box=True)
