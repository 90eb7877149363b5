"""Checks of a scan's header against its image that need no model. docs/quality.md lists the flags."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lungcad_core.errors import NoLungError
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.checks.breath import check_breath
from lungcad_core.imaging.checks.calibration import check_calibration
from lungcad_core.imaging.checks.orientation import estimate_orientation
from lungcad_core.imaging.description import Flag, check_slice_geometry
from lungcad_core.imaging.morphology import erode_mask, fill_spans
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.survey import AIR_BELOW_HU, ALONG_ROWS, IN_PLANE, Survey

ADULT_WIDTHS_MM = (180, 390)
USUAL_WIDTH_MM = 270
"""Across both lungs."""
NOISY_FROM_HU = 60
MAX_NECK_AIR_FRACTION = 0.06
"""Of a plane's body area. The larynx and the trachea take less."""


def check_picture(scan: Scan) -> list[Flag]:
    """Return the scan's flags, the most serious first. Raises for a head, and for values that are far from HU."""
    _reject_head(scan.survey)
    flags = [*_check_orientation(scan), *check_calibration(scan.survey), *check_breath(scan)]
    if scan.survey.shows_chest:
        flags += [*_check_chest_size(scan), *_check_slice_continuity(scan), *_check_noise(scan.survey)]
    return [*flags, *check_slice_geometry(scan)]


def estimate_scale_error(scan: Scan) -> float:
    """Return the chest's width relative to a typical adult's, or 1 if it is in the adult range or unknown."""
    survey = scan.survey
    if not (survey.shows_chest and survey.encloses_lungs):
        return 1.0
    # The trunk's width counts too, since one lung may be absent.
    planes, _, columns = find_bounding_box(survey.lungs)
    body = survey.body[planes].any(1).sum(1)
    width_mm = max(columns.stop - columns.start, 0.6 * np.median(body)) * survey.cell_mm[2]
    return 1.0 if ADULT_WIDTHS_MM[0] <= width_mm <= ADULT_WIDTHS_MM[1] else float(width_mm / USUAL_WIDTH_MM)


def _check_orientation(scan: Scan) -> Iterator[Flag]:
    estimate = estimate_orientation(scan.survey)
    details = scan.details
    if details.orientation and not details.orientation_stated:
        yield Flag(
            "orientation_corrected",
            f"The anatomy contradicts the header's orientation, so the scan was read as {details.orientation} in place "
            "of LPS. Check left and right; --orientation overrules this. Coordinates are still the header's.",
        )
    elif estimate.orientation != "LPS" or estimate.has_unknown_lateral_axis:
        yield Flag(
            "orientation_doubtful",
            "The anatomy contradicts the orientation given, so sides, lobes and the lungs' outline may be wrong.",
        )
    elif estimate.heart_on_right and not details.orientation_stated:
        yield Flag(
            "heart_on_right",
            "The heart lies to the right: situs inversus, a shifted mediastinum, or a mirrored scan, whose sides "
            "would be swapped. If it is mirrored, state the orientation RPS.",
        )


def _reject_head(survey: Survey) -> None:
    """A scan of the head and neck that reaches into the apices is accepted."""
    air_fractions = survey.lungs.sum((1, 2)) / np.maximum(survey.body.sum((1, 2)), 200)
    if survey.head_planes.any() and air_fractions.max() < MAX_NECK_AIR_FRACTION:
        raise NoLungError("The scan shows a head, and no lung. Give a chest CT.")


def _check_chest_size(scan: Scan) -> Iterator[Flag]:
    survey = scan.survey
    axial = scan.axial
    scale_error = estimate_scale_error(scan)
    height_mm, depth_mm, width_mm = (
        (span.stop - span.start) * mm for span, mm in zip(find_bounding_box(survey.lungs), survey.cell_mm, strict=True)
    )
    has_unit_spacing = np.allclose(scan.pixel_mm, 1) and np.allclose(scan.steps_mm, 1)
    is_misshapen = survey.encloses_lungs and not (0.5 < height_mm / max(width_mm, depth_mm) < 2)
    lungs = f"The lungs measure {width_mm:.0f} mm across and {height_mm:.0f} mm in height"
    if has_unit_spacing and (scale_error != 1 or is_misshapen or np.abs(scan.origins_lps[0]).max() <= 1):
        yield Flag(
            "spacing_lost",
            "The scan seems to have lost its spacing: its voxels are exactly 1 mm, as when a bare array is saved. "
            f"{lungs}. Unless it was resampled to 1 mm, every size and volume is wrong: convert it again from DICOM.",
        )
    elif scale_error < 1:
        yield Flag(
            "small_chest",
            f"{lungs}: too small for models of adults. This is a child, or the spacing is wrong. "
            "Patterns, suspicion and guidelines do not apply to children.",
        )
    elif scale_error > 1 or (is_misshapen and len(axial.hu) > 8):
        yield Flag("spacing_doubtful", f"{lungs}, as no adult's do. Check the spacing: sizes and volumes rest on it.")


def _check_slice_continuity(scan: Scan) -> Iterator[Flag]:
    """Within one breath-hold, the air mask changes little from slice to slice, and more over two slices."""
    axial = scan.axial
    survey = scan.survey
    hu = np.ascontiguousarray(axial.hu[:, *survey.picture][:, :: survey.stride, :: survey.stride])
    planes = find_bounding_box(survey.lungs)[0]
    first = survey.planes[planes.start]
    last = survey.planes[planes.stop - 1]

    def format_slices(indices: np.ndarray) -> str:
        stored = scan.index_at(axial.point_at([(index, 0, 0) for index in indices[:5]]))[:, 0].round().astype(int)
        names = (
            f"{index + 1} (S = {height_mm:.1f} mm)"
            for index, height_mm in zip(stored, axial.origins_lps[indices, 2], strict=False)
        )
        return ", ".join(names) + (", …" if len(indices) > 5 else "")

    sampled_hu = hu[:, *(indices[::7] for indices in survey.scanned.any(0).nonzero())]
    is_blank = np.ptp(sampled_hu.astype(np.float32), axis=1) == 0
    if len(blank := np.flatnonzero(is_blank & fill_spans(~is_blank, 0))):
        yield Flag(
            "blank_slice",
            f"Slice {format_slices(blank)} is blank. Lung and nodules there are not measured truly: "
            "export the series again.",
        )
    if len(blank) or last - first < 10 or axial.gaps.mean() > 0.2:
        return

    rows, columns = np.nonzero(survey.lungs.sum(0) > 0.3 * survey.lungs.sum(0).max())
    lung = hu[first : last + 1, rows, columns]
    if (lung[1:] == lung[:-1])[lung[1:] > -1000].mean() > 0.25:
        yield Flag(
            "repeated_values",
            "Neighbouring slices repeat each other's values, as in a sliding intensity projection (MIP) or copied "
            "slices. Patterns and nodule sizes are unreliable: use the original slices.",
        )
        return
    air = hu[first : last + 1] < AIR_BELOW_HU
    adjacent_changes, alternate_changes = (
        erode_mask(air[step:] ^ air[:-step], ALONG_ROWS).sum((1, 2)) for step in (1, 2)
    )
    typical_changes = np.median(sliding_window_view(np.pad(adjacent_changes, 4, "reflect"), 9), axis=1)
    jumps = (adjacent_changes > 6 * typical_changes + 0.06 * survey.lungs.sum((1, 2)).max()) & ~axial.gaps[first:last]
    if np.median(alternate_changes) < 1.8 * np.median(adjacent_changes) and np.median(adjacent_changes) > 10:
        yield Flag(
            "mixed_breaths",
            "Neighbouring slices do not follow on from each other: they seem to be from different breaths, or out of "
            "order. Nodule sizes and volumes are unreliable.",
        )
    elif jumps.any():
        yield Flag(
            "slice_jump",
            f"The anatomy jumps after slice {format_slices(first + np.flatnonzero(jumps))}, as between two breaths "
            "or at a misplaced slice. A nodule there may be missed or measured wrongly.",
        )


def _check_noise(survey: Survey) -> Iterator[Flag]:
    lung = erode_mask(survey.lungs, IN_PLANE, box=True) & survey.scanned
    if lung.sum() < 200:
        return
    # For Gaussian noise, a pixel's median distance from the mean of itself and three others is 0.584 sigma.
    noise = np.median(np.abs(survey.pixels[lung] - survey.hu[lung])) / 0.584
    if noise > NOISY_FROM_HU:
        yield Flag(
            "sharp_kernel",
            f"Noise in the lung is about {noise:.0f} HU, as from a sharp kernel or a low dose. The raw LAA-950 and "
            "Perc15 overstate emphysema here: read the normalised ones.",
        )
