"""IBSI's morphological features."""

import numpy as np
from scipy.spatial import ConvexHull, distance
from skimage.measure import marching_cubes, mesh_surface_area


def compute_shape_features(
    mask: np.ndarray, image: np.ndarray, intensity_mask: np.ndarray, voxel_mm: float
) -> dict[str, float]:
    """`mask` must not touch the border of its array. `intensity_mask` is its re-segmented part."""
    vertices, faces, *_ = marching_cubes(mask, 0.5)
    vertices = vertices.astype(float) * voxel_mm
    volume = abs(np.linalg.det(vertices[faces]).sum()) / 6
    area = mesh_surface_area(vertices, faces)
    sphericity = np.cbrt(36 * np.pi * volume**2) / area
    points = np.argwhere(mask) * voxel_mm
    hull = ConvexHull(vertices)
    box = np.ptp(vertices, axis=0)
    least, minor, major = 4 * np.sqrt(np.linalg.eigvalsh(np.cov(points.T)).round(9).clip(0))
    weighted_centre = image[intensity_mask] @ np.argwhere(intensity_mask) * voxel_mm / image[intensity_mask].sum()
    return {
        "vol": volume,
        "approx_vol": len(points) * voxel_mm**3,
        "area": area,
        "av": area / volume,
        "comp_1": volume / np.sqrt(np.pi * area**3),
        "comp_2": sphericity**3,
        "sph_dispr": 1 / sphericity,
        "sphericity": sphericity,
        "asphericity": 1 / sphericity - 1,
        "com": float(np.linalg.norm(points.mean(0) - weighted_centre)),
        "diam": distance.pdist(vertices[hull.vertices]).max(),
        "pca_major": major,
        "pca_minor": minor,
        "pca_least": least,
        "pca_elongation": minor / major,
        "pca_flatness": least / major,
        "v_dens_aabb": volume / box.prod(),
        "a_dens_aabb": area / (2 * box @ np.roll(box, 1)),
        "v_dens_aee": 6 * volume / (np.pi * major * minor * least),
        "v_dens_conv_hull": volume / hull.volume,
        "a_dens_conv_hull": area / hull.area,
        "integ_int": volume * image[intensity_mask].mean(),
    }
