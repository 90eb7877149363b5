"""Clicking readers' nodules on single slices through `assess_nodule`, to score a model."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from lungcad_core.errors import NoNoduleError
from lungcad_core.imaging.morphology import dilate_mask
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.evaluation import compute_dice
from lungcad_core.nodule.assessment import assess_nodule
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.nodule.measurement.axes import measure_long_axis
from lungcad_core.nodule.model import RatesNodules
from lungcad_core.nodule.result import TYPES, Nodule

type Trials = dict[str, np.ndarray]

REGION_GROWING_ABOVE_HU = -500
FALSE_CLICK_MARGIN_PIXELS = 4


def run_slice_trials(nodules: NoduleSet, get_model: Callable[[int], RatesNodules]) -> Trials:
    """Click a random pixel of each nodule, and one away from it, with the model for its row.

    Returns one array for each outcome; those of region growing begin with "grown_". A refused nodule scores 0.
    """
    rng = np.random.default_rng(0)
    trials = []
    for row, (hu, votes, pixel_mm) in enumerate(zip(nodules.hu, nodules.votes, nodules.pixel_mm, strict=True)):
        model = get_model(row)
        scan = Scan.from_array(hu, (pixel_mm, pixel_mm, 1))
        consensus = (nodules.outlines[row] if nodules.outlines[row].any() else votes > 0)[None]
        nodule, mask, grown = _click_randomly(rng, scan, consensus, model)
        background = ~dilate_mask(votes > 0, FALSE_CLICK_MARGIN_PIXELS)[None]
        false_nodule, _, false_grown = _click_randomly(rng, scan, background, model)
        expected_mm, actual_mm, grown_mm = (
            measure_long_axis(section[0], scan.pixel_mm).length_mm for section in (consensus, mask, grown)
        )
        trials.append(
            {
                "found": nodule is not None,
                "suspicion": nodule.suspicion if nodule else 0,
                "above_low": bool(nodule and nodule.reading != "low"),
                "type": TYPES.index(nodule.type if nodule else "solid"),
                "spiculation": nodule.ratings["spiculation"] if nodule else 1,
                "calcification": nodule.ratings["calcification"] if nodule else 0,
                "max_hu": hu[consensus[0]].max(),
                "dice": compute_dice(mask, consensus),
                "axis_error": abs(actual_mm - expected_mm),
                "false_click": false_nodule is not None,
                "grown_found": grown.any(),
                "grown_dice": compute_dice(grown, consensus),
                "grown_axis_error": abs(grown_mm - expected_mm),
                "grown_false_click": false_grown.any(),
            }
        )
    return {name: np.array([trial[name] for trial in trials], float) for name in trials[0]}


def try_click(scan: Scan, point_lps: ArrayLike, model: RatesNodules) -> Nodule | None:
    """Return the nodule at `point_lps`, or None if the model refuses the click."""
    try:
        return assess_nodule(scan, point_lps, model)
    except NoNoduleError:
        return None


def _click_randomly(
    rng: np.random.Generator, scan: Scan, region: np.ndarray, model: RatesNodules
) -> tuple[Nodule | None, np.ndarray, np.ndarray]:
    """Return the model's nodule and mask for a click in `region`, and the mask that region growing gives."""
    voxel = tuple(rng.choice(np.argwhere(region))) if region.any() else (0, 0, 0)
    components, _ = ndimage.label(scan.hu > REGION_GROWING_ABOVE_HU)
    grown = (components == components[voxel]) & (components > 0)
    nodule = try_click(scan, scan.point_at(voxel), model)
    return nodule, nodule.mask_on(scan) if nodule else np.zeros_like(grown), grown
