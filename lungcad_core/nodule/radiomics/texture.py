"""IBSI's six families of texture features, in 3D, among each voxel's 26 neighbours."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from scipy import ndimage
from skimage.measure import label

from lungcad_core.nodule.radiomics.intensity import compute_entropy

DIRECTIONS = [step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)]
SIZE_FEATURES = {
    "rlm": "sre lre lgre hgre srlge srhge lrlge lrhge glnu glnu_norm rlnu rlnu_norm r_perc gl_var rl_var rl_entr",
    "szm": "sze lze lgze hgze szlge szhge lzlge lzhge glnu glnu_norm zsnu zsnu_norm z_perc gl_var zs_var zs_entr",
    "dzm": "sde lde lgze hgze sdlge sdhge ldlge ldhge glnu glnu_norm zdnu zdnu_norm z_perc gl_var zd_var zd_entr",
    "ngl": "lde hde lgce hgce ldlge ldhge hdlge hdhge glnu glnu_norm dcnu dcnu_norm dc_perc gl_var dc_var dc_entr "
    "dc_energy",
}
"""Four families apply the same formulas to runs, zone sizes, zone distances and dependence counts."""

type Features = dict[str, float]


def compute_texture_features(levels: np.ndarray, mask: np.ndarray) -> dict[str, Features]:
    """Return the features by family. `levels` start at 1, and are 0 outside the intensity mask.

    `mask` must not touch the border of its array. Co-occurrence and run length features are means of 13 directions.
    """
    flat = levels.ravel()
    voxels = np.flatnonzero(flat)
    voxel_levels = flat[voxels]
    count = len(voxels)
    steps = np.array(DIRECTIONS) @ (levels[0].size, levels.shape[2], 1)
    neighbours = np.stack([flat[voxels + step].astype(np.int16) for step in (*steps, *-steps)])

    zones = label(levels, connectivity=3).ravel()[voxels] - 1
    sizes = np.bincount(zones)
    zone_levels = np.zeros_like(sizes)
    depths = np.full_like(sizes, mask.size)
    zone_levels[zones] = voxel_levels
    np.minimum.at(depths, zones, ndimage.distance_transform_cdt(mask, "taxicab").ravel()[voxels])
    return {
        "cm": _compute_direction_means(
            _compute_co_occurrence_features(voxel_levels, neighbour_levels)
            for neighbour_levels in neighbours[: len(steps)]
            if neighbour_levels.any()
        ),
        "rlm": _compute_direction_means(
            _compute_size_features("rlm", *_find_runs(flat, voxels, step), count) for step in steps
        ),
        "szm": _compute_size_features("szm", zone_levels, sizes, count),
        "dzm": _compute_size_features("dzm", zone_levels, depths, count),
        "ngt": _compute_tone_differences(voxel_levels, neighbours),
        "ngl": _compute_size_features("ngl", voxel_levels, 1 + (neighbours == voxel_levels).sum(0), count),
    }


def _compute_direction_means(directions: Iterable[Features]) -> Features:
    per_direction = list(directions)
    return {
        name: float(np.mean([features[name] for features in per_direction]))
        for name in (per_direction[0] if per_direction else ())
    }


def _compute_co_occurrence_features(voxel_levels: np.ndarray, neighbour_levels: np.ndarray) -> Features:
    max_level = voxel_levels.max()
    counts = np.bincount(voxel_levels * (max_level + 1) + neighbour_levels, minlength=(max_level + 1) ** 2).reshape(
        max_level + 1, max_level + 1
    )[:, 1:][1:]
    counts = counts + counts.T
    marginal = counts.sum(1) / counts.sum()
    p = counts[counts > 0] / counts.sum()
    (i, j) = np.add(np.nonzero(counts), 1)
    mean = p @ i
    distances = np.abs(i - j)
    variance = p @ (i - mean) ** 2
    centred = i + j - 2 * mean
    # The matrix is symmetric, so the manual's HXY1 and HXY2 are both twice the marginal entropy.
    information = max(2 * compute_entropy(marginal) - compute_entropy(p), 0)
    return {
        "joint_max": p.max(),
        "joint_avg": mean,
        "joint_var": variance,
        "joint_entr": compute_entropy(p),
        "diff_avg": p @ distances,
        "diff_var": p @ (distances - p @ distances) ** 2,
        "diff_entr": compute_entropy(np.bincount(distances, p)),
        "sum_avg": 2 * mean,
        "sum_var": p @ centred**2,
        "sum_entr": compute_entropy(np.bincount(i + j, p)),
        "energy": p @ p,
        "contrast": p @ distances**2,
        "dissimilarity": p @ distances,
        "inv_diff": p @ (1 / (1 + distances)),
        "inv_diff_norm": p @ (1 / (1 + distances / max_level)),
        "inv_diff_mom": p @ (1 / (1 + distances**2)),
        "inv_diff_mom_norm": p @ (1 / (1 + (distances / max_level) ** 2)),
        "inv_var": (p / distances**2)[distances > 0].sum(),
        "corr": p @ ((i - mean) * (j - mean)) / variance,
        "auto_corr": p @ (i * j),
        "clust_tend": p @ centred**2,
        "clust_shade": p @ centred**3,
        "clust_prom": p @ centred**4,
        "info_corr_1": np.divide(-information, compute_entropy(marginal)),
        "info_corr_2": np.sqrt(1 - np.exp(-2 * information)),
    }


def _find_runs(flat: np.ndarray, voxels: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the level and the length of each run along one direction."""
    starts = voxels[flat[voxels - step] != flat[voxels]]
    lengths = np.zeros(len(starts), int)
    active = np.arange(len(starts))
    while len(active):
        lengths[active] += 1
        active = active[flat[starts[active] + lengths[active] * step] == flat[starts[active]]]
    return flat[starts], lengths


def _compute_size_features(family: str, levels: np.ndarray, sizes: np.ndarray, voxels: int) -> Features:
    """Return the features of `family`, from the level and the size of each run, zone or neighbourhood."""
    i2 = levels.astype(float) ** 2
    j2 = sizes.astype(float) ** 2
    total = len(levels)
    p = np.unique(sizes * (levels.max() + 1) + levels, return_counts=True)[1] / total
    values = [weights.mean() for weights in (1 / j2, j2, 1 / i2, i2, 1 / (i2 * j2), i2 / j2, j2 / i2, i2 * j2)]
    for squares in ((np.bincount(variable) ** 2).sum() for variable in (levels, sizes)):
        values += [squares / total, squares / total**2]
    values += [total / voxels, levels.var(), sizes.var(), compute_entropy(p), p @ p]
    return dict(zip(SIZE_FEATURES[family].split(), values, strict=False))


def _compute_tone_differences(voxel_levels: np.ndarray, neighbours: np.ndarray) -> Features:
    neighbour_counts = np.count_nonzero(neighbours, 0)
    differences = np.abs(voxel_levels - neighbours.sum(0) / neighbour_counts)[neighbour_counts > 0]
    voxel_levels = voxel_levels[neighbour_counts > 0]
    i, counts = np.unique(voxel_levels, return_counts=True)
    p = counts / len(voxel_levels)
    s = np.bincount(voxel_levels, differences)[i]
    distances = np.abs(i[:, None] - i)
    pair = p[:, None] + p
    weighted = p * s
    has_several_levels = len(i) > 1
    return {
        "coarseness": min(1 / weighted.sum(), 1e6),
        "contrast": has_several_levels and p @ distances**2 @ p / (len(i) * (len(i) - 1)) * s.sum() / len(voxel_levels),
        "busyness": has_several_levels and weighted.sum() / np.abs((i * p)[:, None] - i * p).sum(),
        "complexity": (distances * (weighted[:, None] + weighted) / pair).sum() / len(voxel_levels),
        "strength": s.sum() and (pair * distances**2).sum() / s.sum(),
    }
