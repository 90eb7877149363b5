"""Clicking and searching blocks and whole scans through the public API. Each trial is a row of outcomes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import torch
from scipy import ndimage

from lungcad_core.imaging.morphology import dilate_image
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.evaluation import compute_dice
from lungcad_core.nodule.detection.detector import detect_nodules
from lungcad_core.nodule.model import DetectsNodules, RatesNodules
from lungcad_core.nodule.paper.trials import try_click
from lungcad_core.nodule.result import TYPES, Nodule
from lungcad_core.simulation.scanner import Acquisition, apply_acquisition
from lungcad_core.training.nodules.datasets import NoduleCrop, Row, get_point_lps

CLICK_COUNT = 3
ACQUISITIONS = {"noise": Acquisition(noise_hu=40), "sharp": Acquisition(sharpness=2, noise_hu=40)}
THICK_SLICE_MM = 5
MIN_HIT_RADIUS_MM = 4
"""LUNA16 counts a detection within a mark's radius, and the reference data set this lower limit."""
VESSEL_FROM_HU = -400
MIN_VESSEL_RADIUS_MM = 1.4
VESSEL_SLICE_COUNT = 8
VESSEL_CLICKS_PER_SLICE = 4


@dataclass(frozen=True)
class SearchTrial:
    """A search scored by LUNA16's rules."""

    patient_id: str
    hit_confidences: np.ndarray
    """For each reference nodule, the confidence of its detection, or 0."""
    false_confidences: np.ndarray
    lung_litres: float


def run_search_trial(
    patient_id: str, scan: Scan, lungs: np.ndarray, marks: list[Row], targets: list[Row], model: DetectsNodules
) -> SearchTrial:
    """A detection that is near none of `marks` is a false positive. `targets` are the nodules to be found."""
    detections = detect_nodules(scan, lungs, 0, model)
    confidences = np.array([detection.confidence for detection in detections])
    centres_lps = np.reshape([detection.centre_lps for detection in detections], (-1, 3))
    voxel_litres = scan.slice_widths_mm.mean() * np.prod(scan.pixel_mm) / 1e6
    return SearchTrial(
        patient_id,
        (_match_marks(targets, centres_lps) * confidences).max(1, initial=0),
        confidences[~_match_marks(marks, centres_lps).any(0)],
        float(np.count_nonzero(lungs) * voxel_litres),
    )


def search_block(block: NoduleCrop, model: DetectsNodules) -> SearchTrial:
    """Search the whole block for its central nodule. Its aerated voxels stand in for its lung volume."""
    centre_lps = get_point_lps(block.row)
    target = min(block.marks, key=lambda mark: float(np.linalg.norm(get_point_lps(mark) - centre_lps)))
    everywhere = np.ones(block.scan.hu.shape, bool)
    trial = run_search_trial(block.row["patient_id"], block.scan, everywhere, block.marks, [target], model)
    return replace(trial, lung_litres=trial.lung_litres * float((block.scan.hu < VESSEL_FROM_HU).mean()))


def run_click_trial(block: NoduleCrop, model: RatesNodules, seed: int) -> dict[str, float]:
    """Click random voxels of the readers' consensus, and then its centre under other acquisitions."""
    rng = np.random.default_rng(seed)
    scan = block.scan
    points_lps = scan.point_at(rng.choice(np.argwhere(block.consensus), CLICK_COUNT))
    nodules = [try_click(scan, point_lps, model) for point_lps in points_lps]
    volumes = np.array([nodule.mask.sum() if nodule else 0 for nodule in nodules]) / block.consensus.sum()
    nodule = nodules[0]
    mask = nodule.mask_on(scan) if nodule else np.zeros_like(block.consensus)
    outcomes = {
        "found": nodule is not None,
        "dice": compute_dice(mask, block.consensus),
        "reader_dice": np.mean([compute_dice(mask, reader_mask) for reader_mask in block.reader_masks]),
        "inter_reader_dice": np.mean([compute_dice(*pair) for pair in combinations(block.reader_masks, 2)]),
        "volume_ratio": volumes[0],
        "click_spread": np.ptp(volumes) / max(volumes.mean(), 1e-9),
        "suspicion": nodule.suspicion if nodule else 0,
        "spiculation": nodule.ratings["spiculation"] if nodule else 1,
        "type": _get_type_index(nodule),
    }
    for name, reimaged in _simulate_acquisitions(scan, seed):
        repeated = try_click(reimaged, nodule.centre_lps, model) if nodule else None
        outcomes[f"{name}_changes_type"] = repeated is None or _get_type_index(repeated) != outcomes["type"]
        shift_mm = abs(repeated.mean_diameter_mm - nodule.mean_diameter_mm) if nodule and repeated else np.inf
        outcomes[f"{name}_diameter_shift_mm"] = shift_mm
    return {name: float(value) for name, value in outcomes.items()}


def measure_volume_ratio(scan: Scan, mark: Row, model: RatesNodules) -> float:
    """Return the volume from a click at `mark`, relative to that of a ball of the mark's diameter; 0 if refused."""
    nodule = try_click(scan, get_point_lps(mark), model)
    return ((nodule and nodule.volume_mm3) or 0) / (np.pi / 6 * float(mark["diameter_mm"]) ** 3)


def click_vessel_sections(scan: Scan, lungs: np.ndarray, marks: list[Row], model: RatesNodules) -> list[bool]:
    """Return whether each of some vessels is accepted as a nodule when its slice is given alone."""
    rng = np.random.default_rng(0)
    lung_areas = lungs[:, ::4, ::4].sum((1, 2))
    accepted = []
    for index in rng.choice(len(lungs), VESSEL_SLICE_COUNT, p=lung_areas / lung_areas.sum()):
        section = replace(scan, hu=scan.hu[[index]], origins_lps=scan.origins_lps[[index]])
        radius_mm = ndimage.distance_transform_edt(lungs[index] & (scan.hu[index] > VESSEL_FROM_HU), scan.pixel_mm)
        is_centre = (radius_mm >= MIN_VESSEL_RADIUS_MM) & (radius_mm == dilate_image(radius_mm, 2, box=True))
        points_lps = section.point_at(np.argwhere(is_centre[None]))
        points_lps = rng.permutation(points_lps[~_match_marks(marks, points_lps, margin_mm=3).any(0)])
        accepted += [try_click(section, point, model) is not None for point in points_lps[:VESSEL_CLICKS_PER_SLICE]]
    return accepted


def _simulate_acquisitions(scan: Scan, seed: int) -> Iterator[tuple[str, Scan]]:
    generator = torch.Generator().manual_seed(seed)
    hu = torch.from_numpy(scan.hu.astype(np.float32))[None]
    spacing_mm = (float(scan.steps_mm.mean()), *scan.pixel_mm)
    for name, acquisition in ACQUISITIONS.items():
        yield name, replace(scan, hu=apply_acquisition(hu, spacing_mm, acquisition, generator)[0].short().numpy())
    group_size = round(THICK_SLICE_MM / spacing_mm[0])

    def average_slices(values: np.ndarray) -> np.ndarray:
        shifted = values[seed % group_size :]
        return shifted[: len(shifted) // group_size * group_size].reshape(-1, group_size, *values.shape[1:]).mean(1)

    yield (
        "thick",
        replace(scan, hu=average_slices(scan.hu).astype(np.int16), origins_lps=average_slices(scan.origins_lps)),
    )


def _get_type_index(nodule: Nodule | None) -> int:
    return TYPES.index(nodule.type if nodule else "solid")


def _match_marks(marks: list[Row], points_lps: np.ndarray, margin_mm: float = 0) -> np.ndarray:
    """Return [mark, point]: whether the point lies within the mark's radius."""
    centres_lps = np.reshape([get_point_lps(mark) for mark in marks], (-1, 1, 3))
    radii_mm = np.maximum([float(mark["diameter_mm"]) / 2 for mark in marks], MIN_HIT_RADIUS_MM)
    return np.linalg.norm(centres_lps - points_lps, axis=2) <= radii_mm[:, None] + margin_mm
