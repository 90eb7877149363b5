"""From a nodule to its radiomic features: resampling, re-segmentation and discretisation."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.radiomics.intensity import compute_histogram_features, compute_statistics
from lungcad_core.nodule.radiomics.shape import compute_shape_features
from lungcad_core.nodule.radiomics.texture import compute_texture_features
from lungcad_core.nodule.result import Nodule

MIN_HU = -1000
MIN_VOXEL_COUNT = 8


@dataclass(frozen=True)
class Radiomics:
    """One nodule's `features` by IBSI symbol, None where a formula is undefined, and a `note` on how they were made.

    A nodule without a volume, or too small, has no features, and the note says why.
    """

    features: dict[str, float | None]
    note: str


def radiomic_features(scan: Scan, nodule: Nodule, voxel_mm: float = 1.0, bin_hu: float = 25) -> Radiomics:
    """Return the features of `nodule`, on cubic voxels of `voxel_mm` and in grey levels `bin_hu` wide."""
    if not (0.25 <= voxel_mm <= 5 and 1 <= bin_hu <= 500):
        raise LungCADError(
            f"Voxels of {voxel_mm} mm or bins of {bin_hu} HU are out of range. Give 0.25 to 5, and 1 to 500."
        )
    if nodule.volume_mm3 is None:
        return Radiomics({}, "No features: the nodule is on gapped slices, or on a single one.")
    hu, mask = _resample_nodule(scan, nodule, voxel_mm)
    if np.count_nonzero(mask & (hu >= MIN_HU)) < MIN_VOXEL_COUNT:
        return Radiomics({}, f"No features: the nodule has fewer than {MIN_VOXEL_COUNT} voxels of {voxel_mm:g} mm.")
    note = f"3D; trilinear to {voxel_mm:g} mm; re-segmented from {MIN_HU} HU; fixed bin size {bin_hu:g} HU."
    return Radiomics(compute_ibsi_features(hu, mask, voxel_mm, MIN_HU, bin_hu), note)


def compute_ibsi_features(
    image: np.ndarray, mask: np.ndarray, voxel_mm: float, min_value: float, bin_width: float
) -> dict[str, float | None]:
    """Return the features of a region of cubic voxels. Values below `min_value` count only for its shape."""
    image = np.pad(image.astype(float), 1)
    mask = np.pad(mask, 1)
    intensity_mask = mask & (image >= min_value)
    levels = np.where(intensity_mask, (image - min_value) // bin_width + 1, 0).astype(np.intp)
    with np.errstate(divide="ignore", invalid="ignore"):
        families = {
            "morph": compute_shape_features(mask, image, intensity_mask, voxel_mm),
            "stat": compute_statistics(image[intensity_mask]),
            "ih": compute_histogram_features(levels[intensity_mask]),
            **compute_texture_features(levels, mask),
        }
    return {
        f"{family}_{name}": float(value) if np.isfinite(value) else None
        for family, features in families.items()
        for name, value in features.items()
    }


def _resample_nodule(scan: Scan, nodule: Nodule, voxel_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Return rounded HU and the mask on an isotropic axial grid, centred on the nodule's bounding box."""
    axial = scan.axial
    axes = np.stack([axial.normal_lps, axial.row_step_lps, axial.column_step_lps])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    corners = scan.point_at(list(product(*((span.start - 0.5, span.stop - 0.5) for span in nodule.box)))) @ axes.T
    counts = np.ceil(np.ptp(corners, axis=0) / voxel_mm - 1e-3).astype(int)
    centre = (corners.min(0) + corners.max(0)) / 2
    positions_mm = (np.moveaxis(np.indices(tuple(counts)), 0, -1) - (counts - 1) / 2) * voxel_mm + centre
    # Rounded, so that a sample half-way between two voxels is the same in every file format.
    indices = np.moveaxis(scan.index_at(positions_mm @ np.linalg.inv(axes.T)), -1, 0).round(4)
    corner = np.reshape([span.start - 1 for span in nodule.box], (3, 1, 1, 1))
    mask_fraction = ndimage.map_coordinates(np.pad(nodule.mask, 1).astype(float), indices - corner, order=1)
    return ndimage.map_coordinates(scan.hu, indices, float, 1, "nearest").round(6).round(), mask_fraction >= 0.5 - 1e-6
