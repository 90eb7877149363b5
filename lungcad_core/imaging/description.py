"""The description of a scan that results carry. Nothing in it identifies the patient."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lungcad_core.imaging.scan import Scan

THIN_UP_TO_MM = 2.5
"""Thicker slices blur fine patterns, and the edges of small nodules."""
FLAGGED_OVER_MM = 3.5
"""Routine chest CT has slices of about 3 mm, which get a note and no flag."""


@dataclass(frozen=True)
class Flag:
    """A reason to trust a result less. The `code` is stable; the `message` names the cause and what it affects."""

    code: str
    message: str


def get_thickness_mm(scan: Scan) -> float | None:
    """Return the recorded slice thickness, or else the step between contiguous slices.

    A coronal or sagittal reformat is as thick as its slabs.
    """
    axial = scan.axial
    finer, coarser = sorted(axial.pixel_mm)
    if coarser > max(2 * finer, THIN_UP_TO_MM):
        return round(coarser, 1)
    if axial.details.thickness_mm or axial.gaps.all():
        return axial.details.thickness_mm
    return float(np.median(axial.steps_mm[~axial.gaps]))


def check_slice_geometry(scan: Scan, thick_over_mm: float = FLAGGED_OVER_MM) -> Iterator[Flag]:
    """Yield flags for missing, gapped and thick slices."""
    axial = scan.axial
    for index in np.flatnonzero(axial.holes):
        below, above = axial.origins_lps[index : index + 2, 2]
        yield Flag("missing_slices", f"Slices are missing between S = {below:.1f} and {above:.1f} mm.")
    if len(axial.hu) == 1:
        yield Flag("single_slice", "This is a single slice, so there are no volumes.")
    elif (axial.gaps & ~axial.holes).any():
        yield Flag("gapped", "The slices are gapped: lung volumes are estimates, and nodules there get no volume.")
    if (thickness := get_thickness_mm(scan) or 0) > thick_over_mm + 0.01:
        yield Flag(
            "thick_slices", f"Slices of {thickness:g} mm are too thick for fine patterns, and blur small nodules."
        )


def describe_scan_limits(scan: Scan) -> list[str]:
    """Return a sentence for each limit that the slice geometry puts on the results."""
    notes = [flag.message for flag in check_slice_geometry(scan, THIN_UP_TO_MM)]
    if get_thickness_mm(scan) is None:
        notes.append("The slice thickness is not recorded. Fine patterns need 2.5 mm or less.")
    return notes


def describe_scan(scan: Scan) -> dict[str, Any]:
    """Return the geometry, acquisition and fitness for each analysis, as JSON values."""
    axial = scan.axial
    thickness = get_thickness_mm(scan)
    steps = axial.steps_mm
    slice_step_lps = axial.ijk_to_lps[:3, 2]
    tilt = np.degrees(np.arccos(min(1.0, slice_step_lps @ axial.normal_lps / np.linalg.norm(slice_step_lps))))
    return {
        "series_uid": scan.series_uid,
        "scanner": scan.details.scanner or None,
        "kernel": scan.details.kernel or None,
        "slices": len(axial.hu),
        "rows": axial.hu.shape[1],
        "columns": axial.hu.shape[2],
        "pixel_mm": list(axial.pixel_mm[::-1]),
        "thickness_mm": thickness,
        "step_mm": [float(steps.min()), float(steps.max())] if len(steps) else None,
        "tilt_degrees": round(float(tilt), 1),
        "gapped": bool(axial.gaps.any()),
        "fit_for": {
            "nodule_diameter": True,
            "nodule_volume": bool((~axial.gaps[1:] & ~axial.gaps[:-1]).any()),
            "pattern_map": True,
            "fine_patterns": None if thickness is None else thickness <= THIN_UP_TO_MM + 0.01,
        },
        "notes": [*describe_scan_limits(scan), *scan.details.notes],
    }


def compute_scan_digest(scan: Scan) -> str:
    """Return a digest of the voxels, geometry and description. A series UID is no key: de-identifiers reuse them.

    Result directories store it, so its inputs, including the text of the limits, must not change between versions.
    """
    axial = scan.axial
    geometry = [
        (vectors_mm.round(3) + 0.0).tolist()
        for vectors_mm in (axial.origins_lps, axial.row_step_lps, axial.column_step_lps)
    ]
    description = describe_scan(scan) | {
        "scanner": scan.details.resaved_by or scan.details.scanner or None,
        "notes": describe_scan_limits(scan),
    }
    return hashlib.sha256(json.dumps([scan.fingerprint, description, geometry]).encode()).hexdigest()[:32]
