"""Assigns each abnormal region of the lungs to exactly one finding: a nodule or mass, or an opacity.

Where the image leaves both possible, the region is listed as a mass, since a missed cancer is the worse error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from lungcad_core.anatomy.result import Anatomy
from lungcad_core.exam.lung_grid import CELL_ML, STEP_MM, LungGrid, Region, split_regions
from lungcad_core.exam.opacity import Opacity, erase_mask, measure_opacity
from lungcad_core.exam.session_state import OpacityRecord, create_key
from lungcad_core.imaging.morphology import dilate_mask, keep_largest_component, open_mask
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.nodule.assessment import measure_and_rate
from lungcad_core.nodule.detection.detector import segment_mass
from lungcad_core.nodule.result import Nodule

MIN_LENGTH_MM = 15
MIN_THICKNESS_MM = 10
MIN_DENSE_ML = 1.0
MAX_MASS_COUNT = 20
MIN_CORE_COVERAGE = 0.6
"""A segmentation accounts for a dense region if it covers this fraction of the region's rounded core."""
MASS_THICKNESS_MM = 25
"""A solid core of this diameter may be a mass, whatever surrounds it."""
ROUNDNESS = 1 / 3
"""A lesion is rounded if its thickness is this fraction of its length. Bands and wedges have less."""
MULTIFOCAL_ROUNDNESS = 0.45
"""The same among multifocal opacities, where rounded patches are common."""
MIN_MEASURABLE_MM = 10
"""Smaller nodules span too few cells to measure their shape."""
MIN_PATCH_ML = 0.5
MIN_PATCH_COUNT = 3
MIN_SATELLITE_ML = 10
"""Multifocal opacities have this volume outside their largest patch."""
MIN_LOBAR_ML = 20
"""Consolidation of this volume is taken to be segmental or lobar."""
MIN_LOBAR_GROUND_GLASS_ML = 40


@dataclass(frozen=True, eq=False)
class Lesion:
    """A detection, or a mass segmented from a dense region, with its cells."""

    nodule: Nodule
    region: Region | None


def reconcile_findings(
    scan: Scan, anatomy: Anatomy, detections: Sequence[Nodule], models: ModelSet
) -> tuple[list[Nodule], list[OpacityRecord]]:
    """The nodules and masses to list, and the lungs' other opacities with the detections that belong to them."""
    lungs = LungGrid(scan, anatomy)
    lesions = [Lesion(nodule, lungs.sample_nodule(nodule)) for nodule in detections]
    lesions = _add_masses(lungs, lesions, models)
    rounded_cells = _merge_regions(lungs, [lesion for lesion in lesions if _is_rounded(lungs, lesion, ROUNDNESS)])
    unexplained_regions = _find_dense_regions(open_mask(lungs.dense & ~dilate_mask(rounded_cells, 2), 1, box=True))
    large_masses = [lesion for lesion in lesions if _has_solid_core(lungs, lesion.region)]
    # Ground glass and collapse around a mass are its consequence, and no evidence of a second process.
    patches = _select_distant(lungs, split_regions(lungs.ground_glass, MIN_PATCH_ML), large_masses)
    if _is_multifocal(lungs, [*patches, *_select_distant(lungs, unexplained_regions, large_masses)]):
        groups = [("multifocal", _collect_abnormal_cells(lungs, patches))]
    else:
        groups = [
            ("consolidation", cells) for cells in _find_consolidation(lungs, lesions, unexplained_regions, patches)
        ]

    assignments = [_find_group(lungs, lesion, groups) for lesion in lesions]
    listed = [lesion.nodule for lesion, index in zip(lesions, assignments, strict=True) if index is None]
    stamp = models.lungs.card.create_stamp()
    records = []
    for group_index, (kind, cells) in enumerate(groups):
        members = [lesion for lesion, index in zip(lesions, assignments, strict=True) if index == group_index]
        if opacity := _create_opacity(lungs, anatomy, kind, cells, members, listed, stamp):
            records.append(OpacityRecord(create_key("Opacity"), opacity, tuple(item.nodule for item in members)))
    return listed, records


def _add_masses(lungs: LungGrid, lesions: list[Lesion], models: ModelSet) -> list[Lesion]:
    """Add each dense region that may be a mass, unless a detection covers it. It replaces the detections inside it."""
    for region in _find_dense_regions(lungs.dense)[:MAX_MASS_COUNT]:
        if not (region.thickness_mm >= ROUNDNESS * region.length_mm or _has_solid_core(lungs, region)):
            continue
        core = _extract_core(lungs, region)
        if any(core.compute_fraction_in(_merge_regions(lungs, [lesion])) >= MIN_CORE_COVERAGE for lesion in lesions):
            continue
        if mass := _segment_mass(lungs, core, models):
            mass_cells = dilate_mask(_merge_regions(lungs, [mass]), 1)
            lesions = [mass, *(lesion for lesion in lesions if _compute_overlap(lungs, lesion, mass_cells) <= 0.5)]
    return lesions


def _find_dense_regions(cells: np.ndarray) -> list[Region]:
    regions = split_regions(cells, MIN_DENSE_ML)
    return [item for item in regions if item.length_mm >= MIN_LENGTH_MM and item.thickness_mm >= MIN_THICKNESS_MM]


def _has_solid_core(lungs: LungGrid, region: Region | None) -> bool:
    if region is None or min(region.mask.shape) * STEP_MM < MASS_THICKNESS_MM:
        return False
    return lungs.measure_solid_thickness_mm(region) >= MASS_THICKNESS_MM


def _extract_core(lungs: LungGrid, region: Region) -> Region:
    """The rounded part of a region around its thickest point, without the wedges and bands of collapse beside it."""
    radius_mm = 0.55 * region.depths_mm.max()
    centres = keep_largest_component(region.depths_mm >= radius_mm)
    cells = lungs.create_mask()
    cells[region.box] = region.mask & (ndimage.distance_transform_edt(~centres) * STEP_MM <= radius_mm + STEP_MM)
    return Region.from_mask(cells)


def _segment_mass(lungs: LungGrid, core: Region, models: ModelSet) -> Lesion | None:
    """The nodule model's segmentation if it covers most of the `core`, and otherwise the core itself.

    A large core also replaces a segmentation that extends far beyond it, into the collapse.
    """
    core_outline = lungs.create_outline(core)
    if core_outline is None:
        return None
    deepest_cell = np.unravel_index(core.depths_mm.argmax(), core.mask.shape)
    voxel = lungs.get_voxel(np.add(deepest_cell, [span.start for span in core.box]))
    outline = segment_mass(lungs.scan.axial, voxel, models.detector, core_outline)
    is_large = _has_solid_core(lungs, core)
    shared_count = np.count_nonzero(outline.crop_to(core_outline.box) & core_outline.mask) if outline else 0
    is_partial = shared_count < MIN_CORE_COVERAGE * core_outline.mask.sum()
    if outline is None or is_partial or (is_large and shared_count < MIN_CORE_COVERAGE * outline.mask.sum()):
        outline = core_outline
    # The model's confidence is that of its own segmentation as a nodule, which says little about a large solid core.
    nodule = measure_and_rate(lungs.scan, replace(outline, confidence=None) if is_large else outline, models.nodule)
    return Lesion(replace(nodule, detected=True), lungs.sample_nodule(nodule))


def _merge_regions(lungs: LungGrid, lesions: Sequence[Lesion]) -> np.ndarray:
    cells = lungs.create_mask()
    for lesion in lesions:
        if lesion.region:
            lesion.region.add_to(cells)
    return cells


def _compute_overlap(lungs: LungGrid, lesion: Lesion, cells: np.ndarray) -> float:
    """The fraction of the lesion that lies in `cells`. One that is smaller than a cell counts by its centre."""
    if lesion.region:
        return lesion.region.compute_fraction_in(cells)
    return float(cells[lungs.get_cell(lesion.nodule.centre_lps)])


def _select_distant(lungs: LungGrid, patches: list[Region], masses: Sequence[Lesion]) -> list[Region]:
    """The patches that are not connected to one of the `masses` through opaque lung."""
    if not (patches and masses):
        return patches
    surroundings = _select_connected(open_mask(lungs.opaque, 1, box=True), _merge_regions(lungs, masses))
    return [patch for patch in patches if patch.compute_fraction_in(surroundings) < 0.5]


def _select_connected(cells: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The connected components of `cells` that contain a seed."""
    labels, count = ndimage.label(cells)
    is_selected = np.zeros(count + 1, bool)
    is_selected[labels[seeds]] = True
    is_selected[0] = False
    return is_selected[labels]


def _is_multifocal(lungs: LungGrid, patches: Sequence[Region]) -> bool:
    """Whether there are several patches in several lobes. A confluent patch counts once for each lobe."""
    volumes_ml = []
    involved_zones = set()
    for patch in patches:
        zone_volumes_ml = np.bincount(lungs.zones[patch.box][patch.mask]) * CELL_ML
        for zone in np.flatnonzero(zone_volumes_ml >= MIN_PATCH_ML):
            volumes_ml.append(zone_volumes_ml[zone])
            involved_zones.add(zone)
    if len(volumes_ml) < MIN_PATCH_COUNT or len(involved_zones) < 2:
        return False
    return sum(volumes_ml) - max(volumes_ml) >= MIN_SATELLITE_ML


def _collect_abnormal_cells(lungs: LungGrid, patches: Sequence[Region]) -> np.ndarray:
    """The patches and all dense regions, extended to the pleura and over the vessels that cross them."""
    seeds = lungs.create_mask()
    for region in (*patches, *_find_dense_regions(lungs.dense)):
        region.add_to(seeds)
    return _extend_to_opaque_lung(lungs, seeds)


def _extend_to_opaque_lung(lungs: LungGrid, seeds: np.ndarray) -> np.ndarray:
    opaque = lungs.opaque & ~lungs.trees
    return seeds | (opaque & dilate_mask(seeds, 3))


def _find_consolidation(
    lungs: LungGrid, lesions: Sequence[Lesion], dense_regions: Sequence[Region], patches: Sequence[Region]
) -> list[np.ndarray]:
    """For each side, the cells of the dense regions and large patches that the `lesions` do not account for."""
    lesion_cells = dilate_mask(_merge_regions(lungs, lesions), 1)
    regions = [
        region
        for region in dense_regions
        if region.volume_ml >= MIN_LOBAR_ML or region.compute_fraction_in(lesion_cells) < 0.3
    ]
    regions += [
        patch
        for patch in patches
        if patch.volume_ml >= MIN_LOBAR_GROUND_GLASS_ML and patch.compute_fraction_in(lesion_cells) < 0.3
    ]
    seeds = lungs.create_mask()
    for region in regions:
        region.add_to(seeds)
    side_seeds = (seeds & (lungs.sides == side) for side in (1, 2))
    return [cells for cells in side_seeds if cells.any()]


def _is_rounded(lungs: LungGrid, lesion: Lesion, min_roundness: float) -> bool:
    """Whether it is a solid, rounded lesion, which stays listed even among other opacities."""
    nodule = lesion.nodule
    if lesion.region is None or nodule.long_axis_mm < MIN_MEASURABLE_MM:
        return nodule.type == "solid" and nodule.short_axis_mm >= 0.6 * nodule.long_axis_mm
    thickness_mm = lungs.measure_solid_thickness_mm(lesion.region)
    return thickness_mm >= min(MASS_THICKNESS_MM, min_roundness * lesion.region.length_mm)


def _find_group(lungs: LungGrid, lesion: Lesion, groups: Sequence[tuple[str, np.ndarray]]) -> int | None:
    """The index of the group that the lesion is a patch of. None if it stays listed."""
    for index, (kind, cells) in enumerate(groups):
        overlap = _compute_overlap(lungs, lesion, cells)
        if kind == "multifocal":
            is_patch = overlap > 0.2 or lesion.nodule.type != "solid"
            if is_patch and not _is_rounded(lungs, lesion, MULTIFOCAL_ROUNDNESS):
                return index
        elif _is_lobar(cells) and overlap > 0.2 and not _is_rounded(lungs, lesion, ROUNDNESS):
            return index
    return None


def _is_lobar(cells: np.ndarray) -> bool:
    return bool(np.count_nonzero(cells) * CELL_ML >= MIN_LOBAR_ML)


def _create_opacity(
    lungs: LungGrid,
    anatomy: Anatomy,
    kind: str,
    cells: np.ndarray,
    members: Sequence[Lesion],
    listed: Sequence[Nodule],
    stamp: dict[str, Any],
) -> Opacity | None:
    """The group's cells and members on the scan's voxels, without the `listed` nodules."""
    scan = lungs.scan
    extent = cells if kind == "multifocal" else _extend_to_opaque_lung(lungs, cells)
    outline = lungs.create_outline(Region.from_mask(extent | _merge_regions(lungs, members)), smooth=False)
    if outline is None:
        return None
    box = scan.convert_axial_box(outline.box)
    mask = scan.from_axial(outline.mask) & (anatomy.lungs[box] > 0)
    for nodule in listed:
        erase_mask(mask, box, nodule.box, nodule.mask)
    if not mask.any():
        return None
    lobe_labels = None if anatomy.lobes is None else anatomy.lobes[box]
    opacity = measure_opacity(scan, kind, stamp, box, mask, anatomy.lungs[box], lobe_labels)
    return replace(opacity, suggests_infection=kind == "multifocal" or _is_lobar(cells))
