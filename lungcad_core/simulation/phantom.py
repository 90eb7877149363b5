"""A generated chest with known contents, for the demo without a network, for self-tests and for tests."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy import ndimage

from lungcad_core import patterns
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.simulation.disease import estimate_depth_mm, paint_pattern
from lungcad_core.simulation.textures import TextureBank

SHAPE = (96, 300, 400)
SPACING_MM = (0.8, 0.8, 2.5)
PARENCHYMA_HU = -860
NODULES = (((88.0, 112.0, 150.0), 18.0), ((232.0, 140.0, 105.0), 8.0))
"""The LPS centre and the diameter of each: solid balls, in the right and the left lung."""
DISEASE = {
    patterns.EMPHYSEMA: ((215.0, 115.0, 190.0), 34.0),
    patterns.GROUND_GLASS: ((80.0, 80.0, 90.0), 30.0),
    patterns.CONSOLIDATION: ((262.0, 95.0, 70.0), 24.0),
    patterns.RETICULAR: ((225.0, 185.0, 45.0), 32.0),
    patterns.HONEYCOMBING: ((90.0, 185.0, 45.0), 34.0),
}
"""The LPS centre and the radius of each painted patch."""
TEXTURE_SEEDS = {
    patterns.EMPHYSEMA: 2,
    patterns.GROUND_GLASS: 4,
    patterns.CONSOLIDATION: 1,
    patterns.RETICULAR: 7,
    patterns.HONEYCOMBING: 6,
}
"""Chosen to give a typical example of each pattern, from the simulator's wide range."""
TEXTURE_BLOCK_SHAPE = (14, 64, 64)
SUPERIOR_MM, POSTERIOR_MM, LEFT_MM = np.ix_(
    *(np.arange(size, dtype=np.float32) * step_mm for size, step_mm in zip(SHAPE, SPACING_MM[::-1], strict=True))
)


@dataclass(frozen=True)
class Phantom:
    """The scan and its ground truth. It is shared between callers, so its arrays are read-only."""

    scan: Scan
    lungs: np.ndarray
    """0, 1 right or 2 left."""
    patterns: np.ndarray
    """Pattern label values."""
    nodules_lps: tuple[Point, ...]
    nodule_diameters_mm: tuple[float, ...]


@cache
def generate_phantom() -> Phantom:
    """Return a chest with lungs, vessels, heart, trachea, spine, ribs, two nodules and a patch of each pattern."""
    rng = np.random.default_rng(0)
    hu, lungs = _build_thorax()
    for hilum_lps, lateral_sign in (((128, 122, 125), -1), ((192, 122, 125), 1)):
        for _ in range(11):
            direction = rng.normal(0, 1, 3) + np.array([0.9 * lateral_sign, 0, 0])
            _grow_vessel(rng, hu, lungs, np.array(hilum_lps, float), direction, radius_mm=2.6)
    for centre_lps, diameter_mm in NODULES:
        hu[(_evaluate_ellipsoid(centre_lps, (diameter_mm / 2 + 5,) * 3) < 1) & (lungs > 0)] = PARENCHYMA_HU
        _paint_ball(hu, lungs, np.array(centre_lps), diameter_mm / 2)
    hu = ndimage.gaussian_filter(hu + 40 * rng.standard_normal(SHAPE, np.float32), (0, 0.65, 0.65))
    labels = np.minimum(lungs, patterns.NORMAL)
    for pattern in DISEASE:
        _paint_disease(hu, labels, pattern)

    scan = Scan.from_array(hu, SPACING_MM, thickness_mm=SPACING_MM[2])
    for array in (scan.hu, lungs, labels):
        array.flags.writeable = False
    centres_lps = tuple(centre_lps for centre_lps, _ in NODULES)
    diameters_mm = tuple(diameter_mm for _, diameter_mm in NODULES)
    return Phantom(scan, lungs, labels, centres_lps, diameters_mm)


def _evaluate_ellipsoid(centre_lps: Point, radii_mm: Point) -> np.ndarray:
    """Return the ellipsoid's quadratic form at each voxel, which is below 1 inside it."""
    left, posterior, superior = (
        (axis_mm - centre_mm) / radius_mm
        for axis_mm, centre_mm, radius_mm in zip(
            (LEFT_MM, POSTERIOR_MM, SUPERIOR_MM), centre_lps, radii_mm, strict=True
        )
    )
    return left**2 + posterior**2 + superior**2


def _build_thorax() -> tuple[np.ndarray, np.ndarray]:
    """Return the HU of the body with empty lungs, and the lung labels."""
    trunk = _evaluate_ellipsoid((160, 120, 100), (152, 106, 900))
    rib_cage = _evaluate_ellipsoid((160, 120, 50), (131, 87, 260))
    hu = np.where(trunk < 0.85, np.float32(45), np.where(trunk < 1, np.float32(-100), np.float32(-1000)))
    ribs = np.maximum(rib_cage, _evaluate_ellipsoid((160, 122, 70), (136, 100, 162)))
    hu[(ribs > 1.03) & (ribs < 1.16) & ((SUPERIOR_MM + 0.5 * POSTERIOR_MM) % 26 < 11)] = 450
    mediastinum = (np.abs(LEFT_MM - 160) < 11) | (_evaluate_ellipsoid((178, 88, 75), (52, 46, 55)) < 1)
    mediastinum |= _evaluate_ellipsoid((160, 182, 0), (25, 32, 9e3)) < 1
    mediastinum |= _evaluate_ellipsoid((160, 122, 150), (27, 45, 170)) < 1
    lungs = np.zeros(SHAPE, np.uint8)
    for side, centre_mm in ((1, 100), (2, 220)):
        dome_mm = 66 - 5 * side - 0.003 * (LEFT_MM - centre_mm) ** 2 - 0.005 * (POSTERIOR_MM - 90) ** 2
        hemithorax = (_evaluate_ellipsoid((centre_mm, 122, 70), (78, 95, 158)) < 1) & (rib_cage < 1)
        lungs[hemithorax & ~mediastinum & (np.maximum(dome_mm, 4) < SUPERIOR_MM)] = side
    hu[lungs > 0] = PARENCHYMA_HU
    hu = ndimage.gaussian_filter1d(hu, 0.6, axis=0)  # The slice thickness blurs the diaphragm.
    hu[_evaluate_ellipsoid((160, 180, 0), (18, 17, 9e3)) < 1] = 300
    hu[(_evaluate_ellipsoid((160, 112, 0), (8, 9, 9e3)) < 1) & (SUPERIOR_MM > 140)] = -1000
    return hu, lungs


def _paint_disease(hu: np.ndarray, labels: np.ndarray, pattern: int) -> None:
    """Paint the patch of `pattern` into `hu` and `labels`, in place."""
    centre_lps, radius_mm = DISEASE[pattern]
    amount = np.clip(5 * (1 - _evaluate_ellipsoid(centre_lps, (radius_mm,) * 3)), 0, 1)
    box = find_bounding_box(amount > 0)
    lung = labels[box] > 0
    amount = amount[box] * lung
    generator = torch.Generator().manual_seed(TEXTURE_SEEDS[pattern])
    bank = TextureBank.generate(1, generator, TEXTURE_BLOCK_SHAPE)
    depth_mm = estimate_depth_mm(torch.from_numpy(lung)[None], SPACING_MM[:2])
    hu_batch, amount_batch = (torch.from_numpy(values).float()[None] for values in (hu[box], amount))
    disease = paint_pattern(hu_batch, depth_mm, SPACING_MM[::-1], bank, generator, pattern, amount_batch)
    painted_labels = disease.labels[0].numpy()
    hu[box] = np.where(amount > 0, disease.hu[0].numpy(), hu[box])
    labels[box] = np.where(painted_labels > 0, painted_labels, labels[box])


def _grow_vessel(
    rng: np.random.Generator,
    hu: np.ndarray,
    lungs: np.ndarray,
    position_lps: np.ndarray,
    direction: np.ndarray,
    radius_mm: float,
) -> None:
    direction = direction / np.linalg.norm(direction)
    for _ in range(int(rng.uniform(9, 15) * radius_mm**0.5)):
        position_lps = position_lps + 1.5 * direction
        _paint_ball(hu, lungs, position_lps, radius_mm)
    if radius_mm > 0.8:
        for _ in range(2):
            _grow_vessel(rng, hu, lungs, position_lps, direction + rng.normal(0, 0.45, 3), 0.72 * radius_mm)


def _paint_ball(hu: np.ndarray, lungs: np.ndarray, centre_lps: np.ndarray, radius_mm: float) -> None:
    """Paint soft tissue within the lung, each voxel in proportion to how much of its slice's depth the ball fills."""
    box = tuple(
        slice(
            max(int((centre_mm - radius_mm) / step_mm) - 1, 0),
            min(max(int((centre_mm + radius_mm) / step_mm) + 3, 0), size),
        )
        for centre_mm, step_mm, size in zip(centre_lps[::-1], SPACING_MM[::-1], SHAPE, strict=True)
    )
    superior_mm, posterior_mm, left_mm = (
        indices * step_mm - centre_mm
        for indices, step_mm, centre_mm in zip(np.ogrid[box], SPACING_MM[::-1], centre_lps[::-1], strict=True)
    )
    half_chord_mm = np.sqrt(np.maximum(radius_mm**2 - posterior_mm**2 - left_mm**2, 0))
    top_mm = np.minimum(half_chord_mm, superior_mm + SPACING_MM[2] / 2)
    bottom_mm = np.maximum(-half_chord_mm, superior_mm - SPACING_MM[2] / 2)
    filled_fraction = (top_mm - bottom_mm) / SPACING_MM[2]
    np.maximum(hu[box], PARENCHYMA_HU + 900 * filled_fraction, out=hu[box], where=lungs[box] > 0, casting="same_kind")
