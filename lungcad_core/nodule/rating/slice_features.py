"""The size, shape and density features of a nodule's widest slice. Stored raters depend on each of them."""

import numpy as np
from scipy import ndimage

from lungcad_core.nodule.measurement.axes import measure_long_axis, measure_short_axis
from lungcad_core.nodule.rating.widest_slice import WidestSlice

FEATURE_COUNT = 42


def compute_slice_features(section: WidestSlice) -> np.ndarray:
    """Return FEATURE_COUNT features of about unit scale, in the order that stored raters take."""
    mask = section.mask
    pixel_mm = section.pixel_mm
    hu = np.clip(np.nan_to_num(section.hu, nan=-1024), -1024, 1500).astype(np.float32)
    mean_pixel_mm = float(np.sqrt(np.prod(pixel_mm)))
    long = measure_long_axis(mask, pixel_mm)
    short_mm = measure_short_axis(mask, pixel_mm, long).length_mm
    width_mm = 2 * mean_pixel_mm * np.sqrt(mask.sum() / np.pi)
    depth_mm = ndimage.distance_transform_edt(np.pad(mask, 1), pixel_mm)[1:-1, 1:-1]
    distance_mm = ndimage.distance_transform_edt(~mask, pixel_mm)
    smooth = ndimage.gaussian_filter(hu, 0.6 / mean_pixel_mm)
    gradient = ndimage.gaussian_gradient_magnitude(hu, 0.6 / mean_pixel_mm) / mean_pixel_mm
    inside = hu[mask]
    core = depth_mm >= 0.5 * depth_mm.max()
    rim = mask & (depth_mm <= 1.01 * max(pixel_mm))
    radii = np.linalg.norm((np.argwhere(rim) - np.argwhere(mask).mean(0)) * pixel_mm, axis=1)
    lengths = {"long_axis": long.length_mm, "short_axis": short_mm, "equivalent_diameter": width_mm}
    hu_values = [*np.percentile(inside, [10, 50, 90, 100]), hu[core].mean(), smooth[mask].max()]
    levels = dict(zip(("hu_p10", "hu_p50", "hu_p90", "hu_max", "hu_core", "hu_smoothed_max"), hu_values, strict=True))
    features = {
        **{name: 3.2 * np.log(min(length, 35) / 10) for name, length in lengths.items()},
        "axis_ratio": 4 * (short_mm / long.length_mm - 0.75),
        "inscribed_circle": 6 * (2 * depth_mm.max() / (width_mm + mean_pixel_mm) - 0.8),
        "radius_variation": 8 * (radii.std() / (radii.mean() + mean_pixel_mm) - 0.15),
        "perimeter_ratio": 4 * (rim.sum() * mean_pixel_mm / (np.pi * width_mm) - 0.8),
        "pixel_size": 6 * (mean_pixel_mm - 0.7),
        **{name: (float(level) + 200) / 350 for name, level in levels.items()},
        **{f"calcium_by_{name}": np.tanh((float(levels[name]) - 150) / 120) for name in list(levels)[2:]},
        "hu_sd": inside.std() / 100 - 2,
        "hu_core_sd": hu[core].std() / 80,
        **{f"fraction_above_{level}_hu": 3 * (inside > level).mean() - 1 for level in (-500, -200, 200)},
        "edge_gradient": gradient[rim].mean() / 100 - 2,
        "edge_gradient_variation": 4 * gradient[rim].std() / (gradient[rim].mean() + 10) - 1.5,
    }
    for inner_mm, outer_mm in ((0, 2), (2, 5), (5, 9)):
        ring = smooth[(distance_mm > inner_mm) & (distance_mm <= outer_mm)]
        ring = ring if ring.size else inside
        features[f"ring_{outer_mm}_mm_hu_p30"] = (np.percentile(ring, 30) + 800) / 120
        features[f"ring_{outer_mm}_mm_solid"] = 4 * (ring > -250).mean() - 0.5
        features[f"ring_{outer_mm}_mm_opaque"] = 3 * (ring > -650).mean() - 1
    features["noise"] = 2 * (np.log(np.median(np.abs(hu - smooth)[distance_mm <= 9]) + 3) - 3)
    features["contrast"] = (hu[core].mean() + 200) / 300 - 0.4 * features["ring_5_mm_hu_p30"]
    features |= _measure_spicules(hu, distance_mm, mean_pixel_mm)
    return np.array([*features.values()], np.float32).clip(-4, 4)


def _measure_spicules(hu: np.ndarray, distance_mm: np.ndarray, pixel_mm: float) -> dict[str, float]:
    """Return, for three rings of lung, the strength of radial lines and its ratio to that of tangential ones."""
    hu = np.minimum(hu, 200)
    sigma = 0.8 / pixel_mm
    row_normal, column_normal = (
        ndimage.gaussian_filter(distance_mm, 1.5 / pixel_mm, order) for order in ((1, 0), (0, 1))
    )
    rows, mixed, columns = (sigma**2 * ndimage.gaussian_filter(hu, sigma, order) for order in ((2, 0), (1, 1), (0, 2)))
    radial_curvature = (rows * row_normal**2 + 2 * mixed * row_normal * column_normal + columns * column_normal**2) / (
        row_normal**2 + column_normal**2 + 1e-9
    )
    lung = ndimage.gaussian_filter(hu, 2 / pixel_mm) < -300
    values = {}
    for inner_mm, outer_mm in ((0, 1.5), (1.5, 3.5), (3.5, 7)):
        ring = lung & (distance_mm > inner_mm) & (distance_mm <= outer_mm)
        # A radial line has its strongest curvature at right angles to the radius.
        rays, arcs = (
            np.abs(curve[ring]).sum() / (ring.sum() + 3)
            for curve in (rows + columns - radial_curvature, radial_curvature)
        )
        values[f"spicules_{outer_mm}_mm"] = 2 * np.log(rays + 3) - 6.5
        values[f"spicules_{outer_mm}_mm_radial"] = 2 * np.log((rays + 1) / (arcs + 1)) + 0.7
    return values
