"""Measuring and rating a nodule from a click, or from a segmentation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from lungcad_core.errors import LungCADError, NoNoduleError
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.morphology import dilate_mask
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.learning.models import ModelChoice, load_model
from lungcad_core.nodule.measurement import axes, composition
from lungcad_core.nodule.result import Nodule, get_box_grid
from lungcad_core.nodule.segmentation.outline import Outline

if TYPE_CHECKING:  # Restoring and reviewing an exam must not import torch.
    from lungcad_core.nodule.model import RatesNodules

MAX_PIECE_DISTANCE_MM = 10


def assess_nodule(scan: Scan, point_lps: ArrayLike, model: ModelChoice[RatesNodules] = None) -> Nodule:
    """Outline, measure and rate the nodule at a point. Raises NoNoduleError if there is none.

    `model` is a shipped model's name, a model file or a loaded model.
    """
    voxel = scan.axial.voxel_at(point_lps)
    loaded: RatesNodules = load_model(model, "nodule")
    outline = loaded.segment_click(scan.axial, voxel)
    if outline is None:
        coordinates = ", ".join(f"{value:.1f}" for value in np.ravel(point_lps).astype(float))
        raise NoNoduleError(
            f"No nodule was found at ({coordinates}), where the scan reads {scan.axial.hu[voxel]:.0f} HU. "
            "Click the middle of the nodule on its widest slice, or outline it yourself."
        )
    return measure_and_rate(scan, outline, loaded)


def assess_points(
    scan: Scan, points: Sequence[tuple[str, Point]], model: ModelChoice[RatesNodules] = None
) -> tuple[list[Nodule], list[dict[str, Any]]]:
    """The nodules at these named points, and for each point without one its `name`, `point_lps` and `message`."""
    nodules: list[Nodule] = []
    refused = []
    loaded: RatesNodules = load_model(model, "nodule")
    for number, (name, point) in enumerate(points, 1):
        name = name or f"Nodule {number}"
        try:
            nodule = assess_nodule(scan, point, loaded)
        except LungCADError as error:  # No nodule there, or off the scan.
            refused.append({"name": name, "point_lps": point, "message": error.message})
            continue
        notes = [f"This is {earlier.name} again." for earlier in nodules if nodule.contains_centre(earlier)]
        nodules.append(replace(nodule, name=name, limits=(*notes[:1], *nodule.limits)))
    return nodules, refused


def assess_outline(scan: Scan, mask: np.ndarray, model: ModelChoice[RatesNodules] = None) -> Nodule:
    """Measure and rate the user's own segmentation of one nodule, given as an array like `scan.hu`."""
    if mask.shape != scan.hu.shape:
        raise LungCADError(
            f"The outline has the shape {mask.shape} and the scan {scan.hu.shape}. Draw it on this scan."
        )
    labels = scan.to_axial(mask)
    outline = Outline.around(labels)
    _check_single_nodule(scan.axial, outline, labels)
    return measure_and_rate(scan, outline, load_model(model, "nodule"))


def measure_and_rate(scan: Scan, outline: Outline, model: RatesNodules) -> Nodule:
    """Measure and rate an outline on `scan.axial`."""
    axial = scan.axial
    mask = outline.mask
    slices = outline.box[0]
    hu = axial.hu[outline.box]
    widths_mm = axial.slice_widths_mm[slices]
    voxel_mm = (float(widths_mm.mean()), *axial.pixel_mm)
    rating = vars(model.rate_outline(axial, outline)).copy()
    solid_mask = dense_mask = rating.pop("solid_mask")
    if solid_mask is None:
        dense_mask = mask & (hu > axes.SOLID_ABOVE_HU)
        solid_mask = composition.remove_vessels(dense_mask, axial.pixel_mm)

    def compute_volume_mm3(voxels: np.ndarray) -> float:
        return float(voxels.sum((1, 2)) @ widths_mm * np.prod(axial.pixel_mm))

    limits = []
    if len(axial.hu) == 1:
        limits.append("One slice gives no volume, and may not be the nodule's widest.")
    elif axial.gaps[max(slices.start - 1, 0) : slices.stop].any():
        limits.append("The slices here are gapped: there is no volume, and the widest part may lie in a gap.")
    has_volume = not limits
    at_edge = [span.start == 0 or span.stop == size for span, size in zip(outline.box, axial.hu.shape, strict=True)]
    if any(at_edge[1:] if len(axial.hu) == 1 else at_edge):
        limits.append("The outline reaches the edge of the scan, so the nodule may be larger than measured.")
    widest = mask.sum((1, 2)).argmax()
    if axes.segment_cavity(hu[widest], mask[widest], axial.pixel_mm).any():
        limits.append("The outline holds a cavity. Volume and mean HU include it; type and suspicion are of the wall.")
    if pattern := composition.find_benign_pattern(hu, mask, voxel_mm, rating["calcified"]):
        limits.append(f"It seems to hold {pattern}.")
    box = scan.convert_axial_box(outline.box)
    left, posterior, superior = axial.point_at(outline.compute_centroid()).tolist()
    return Nodule(
        centre_lps=(left, posterior, superior),
        volume_mm3=compute_volume_mm3(mask) if has_volume else None,
        mean_hu=float(as_hu(hu[mask]).mean()),
        dense_part_mm=axes.measure_solid_diameter(axial, outline.box, dense_mask),
        model=model.card.create_stamp(),
        box=box,
        mask=scan.from_axial(mask),
        grid=get_box_grid(scan, box),
        limits=tuple(limits),
        confidence=outline.confidence,
        solid_volume_mm3=compute_volume_mm3(solid_mask) if has_volume else None,
        proposed_appearance="benign-pattern" if pattern else None,
        slice_mm=max(float(widths_mm.max()), axial.details.thickness_mm or 0) if has_volume else None,
        **vars(axes.measure_diameters(axial, outline.box, mask)),
        **rating,
    )


def _check_single_nodule(axial: Scan, outline: Outline, labels: np.ndarray) -> None:
    """Refuse several nodules, which would be measured as one mass."""
    label_count = len(np.unique(labels[outline.box][outline.mask]))
    if label_count > 1:
        raise LungCADError(f"The outline has {label_count} different labels. Give one nodule, such as `labels == 1`.")
    radius_voxels = (
        MAX_PIECE_DISTANCE_MM / 2 / np.array([axial.slice_widths_mm[outline.box[0]].mean(), *axial.pixel_mm])
    )
    _, piece_count = ndimage.label(dilate_mask(outline.mask, radius_voxels, box=True), np.ones((3, 3, 3)))
    if piece_count > 1:
        raise LungCADError(
            f"The outline has {piece_count} pieces that are over {MAX_PIECE_DISTANCE_MM} mm apart. "
            "Outline one nodule at a time, and erase any stray voxels."
        )
