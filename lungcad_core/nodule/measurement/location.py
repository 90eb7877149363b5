"""A nodule's distances to the pleura and to a fissure."""

from dataclasses import replace

import numpy as np

from lungcad_core.anatomy.names import SIDE_OF_LOBE
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.lobe_location import add_possible_lobes
from lungcad_core.nodule.result import Nodule

GRID_SIZE = 48
SEARCH_RADII_MM = (16, 48, 144)
JUXTAPLEURAL_BELOW_MM = 10
MAX_CONTACT_MM = 1.0


def add_distances(nodule: Nodule, scan: Scan, anatomy: Anatomy) -> Nodule:
    """A copy with the distances from its edge, its side and possible lobes, and any proposed appearance."""
    from scipy.spatial import KDTree

    from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, convert_index_to_position  # Imports torch.

    axial = scan.axial
    positions_mm = convert_index_to_position(axial, axial.index_at(nodule.sample_points(scan, 3000)))
    tree = KDTree(positions_mm)
    distances_mm = dict[str, float]()
    for radius_mm in SEARCH_RADII_MM:
        step_mm = (2 * radius_mm + np.ptp(positions_mm, axis=0).max()) / GRID_SIZE
        grid = VolumeGrid(axial, positions_mm.mean(0), step_mm, (GRID_SIZE,) * 3)
        targets = {"pleura_mm": grid.sample_labels(scan.to_axial(anatomy.lungs)) == 0}
        if anatomy.lobes is not None:
            lobes = grid.sample_labels(scan.to_axial(anatomy.lobes))
            inner_labels = lobes[
                *np.rint((positions_mm - grid.corner_mm) / step_mm).astype(int).clip(0, GRID_SIZE - 1).T
            ]
            nodule_label = np.bincount(inner_labels[inner_labels > 0], minlength=1).argmax()
            targets["fissure_mm"] = (np.array(SIDE_OF_LOBE)[lobes] == SIDE_OF_LOBE[nodule_label]) & (
                lobes != nodule_label
            )
        for name, target in targets.items():
            if name not in distances_mm and target.any():
                cells_mm = np.argwhere(target) * step_mm + grid.corner_mm
                nearest = np.argsort(np.linalg.norm(cells_mm - positions_mm.mean(0), axis=1))[:3000]
                distances_mm[name] = round(max(float(tree.query(cells_mm[nearest])[0].min() - step_mm), 0.0), 1)
        if len(distances_mm) == len(targets):
            break
    nodule = replace(nodule, pleura_mm=distances_mm.get("pleura_mm"), fissure_mm=distances_mm.get("fissure_mm"))
    return propose_appearance(add_possible_lobes(nodule, scan, anatomy))


def propose_appearance(nodule: Nodule) -> Nodule:
    """A copy with `juxtapleural` proposed, or withdrawn, according to the present distances, type and size."""
    distances_mm = [distance for distance in (nodule.pleura_mm, nodule.fissure_mm) if distance is not None]
    if not distances_mm or nodule.proposed_appearance not in (None, "juxtapleural"):
        return nodule
    is_smooth_solid = nodule.type == "solid" and not nodule.spiculated
    qualifies = (
        is_smooth_solid and nodule.mean_diameter_mm < JUXTAPLEURAL_BELOW_MM and min(distances_mm) <= MAX_CONTACT_MM
    )
    return replace(nodule, proposed_appearance="juxtapleural" if qualifies else None)
