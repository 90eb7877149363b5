"""A nodule's composition: its solid part, and calcium or fat in a pattern that guidelines call benign."""

import numpy as np
from scipy import ndimage

from lungcad_core.imaging.morphology import erode_mask, open_mask

VESSEL_RADIUS_MM = 1.0
RIM_MM = 2.0
CALCIUM_FROM_HU = 200
FAT_HU = (-120, -40)

type VoxelSize = tuple[float, float, float]


def remove_vessels(dense: np.ndarray, pixel_mm: tuple[float, float]) -> np.ndarray:
    """Return the mask `dense` without strands as thin as the vessels that cross a nodule."""
    # In-plane only, since a thick slice blurs a vessel between slices but not within one.
    return open_mask(dense, [0, *(round(VESSEL_RADIUS_MM / size_mm + 0.3) + 0.3 for size_mm in pixel_mm)])


def find_benign_pattern(hu: np.ndarray, mask: np.ndarray, voxel_mm: VoxelSize, calcified: bool) -> str | None:
    """Return the pattern's description, or None. Noise mimics faint calcium, so that also needs `calcified`."""
    smooth_hu = ndimage.gaussian_filter(hu.astype(np.float32), (0, 0.5 / voxel_mm[1], 0.5 / voxel_mm[2]))
    nodule_hu = smooth_hu[mask]
    is_calcium = nodule_hu > CALCIUM_FROM_HU
    if is_calcium.mean() > 0.1 and (calcified or nodule_hu.max() > 2 * CALCIUM_FROM_HU):
        positions_mm = np.argwhere(mask) * voxel_mm
        eccentricity_mm = np.linalg.norm(positions_mm[is_calcium].mean(0) - positions_mm.mean(0))
        return "central or diffuse calcium" if eccentricity_mm < 0.2 * np.cbrt(mask.sum() * np.prod(voxel_mm)) else None
    # Tissue that is averaged with air has the density of fat, so only voxels surrounded by tissue count.
    radii = [max(round(RIM_MM / size_mm), 1) for size_mm in voxel_mm]
    interior_hu = smooth_hu[erode_mask(mask & (smooth_hu > -200), radii, box=True)]
    is_fat = (interior_hu > FAT_HU[0]) & (interior_hu < FAT_HU[1])
    return "fat" if is_fat.sum() * np.prod(voxel_mm) > 30 and is_fat.mean() > 0.3 and nodule_hu.max() > -10 else None
