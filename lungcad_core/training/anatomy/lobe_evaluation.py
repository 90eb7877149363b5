"""Scores a lobe model on data that it was not trained on, beside an atlas of the mean training shape."""

import numpy as np
import torch
from torch.nn import functional

from lungcad_core.anatomy.lobes import estimate_lobes
from lungcad_core.anatomy.lungs import segment_lungs
from lungcad_core.anatomy.names import LOBES, SIDE_OF_LOBE
from lungcad_core.anatomy.structures import StructureModel
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.learning.evaluation import compute_dice, estimate_metric
from lungcad_core.learning.model_file import Metric
from lungcad_core.learning.networks import get_device
from lungcad_core.training.anatomy import demo_reference

ATLAS_SHAPE = (48, 48, 48)


def evaluate_lobe_model(
    model: StructureModel, test_shapes: list[np.ndarray], train_shapes: list[np.ndarray]
) -> tuple[Metric, ...]:
    """Return Dice on `test_shapes`, which have no CT and so no fissures or trees, and on the demo scan."""
    atlas = _build_atlas(train_shapes)
    device = get_device(model.structure_network)
    model_dice = np.empty((len(test_shapes), len(LOBES)))
    atlas_dice = np.empty_like(model_dice)
    for index, shape in enumerate(test_shapes):
        lungs = np.array(SIDE_OF_LOBE, np.uint8)[shape]
        right, left = model.lobe_predictor(lungs, torch.zeros(3, *lungs.shape, device=device))[0][:, ::2, ::2, ::2]
        model_dice[index] = compute_lobe_dice(np.choose(lungs, [0, right, left]), shape)
        atlas_dice[index] = compute_lobe_dice(_apply_atlas(atlas, lungs), shape)
    columns = {"mean": slice(None)} | {lobe: slice(index, index + 1) for index, lobe in enumerate(LOBES)}
    figures = [
        estimate_metric(
            f"Lobe Dice by shape alone, {name}",
            np.mean,
            np.arange(len(test_shapes)),
            model_dice[:, column].mean(1),
            baseline=("atlas", atlas_dice[:, column].mean()),
        )
        for name, column in columns.items()
    ]

    scan, reference = demo_reference.load_demo_lobes()
    lungs = segment_lungs(scan)
    lobes = estimate_lobes(scan, lungs, model)
    dice = 0 if lobes is None else compute_lobe_dice(lobes, reference).mean()
    baseline = compute_lobe_dice(_apply_atlas(atlas, scan.to_axial(lungs)), scan.to_axial(reference)).mean()
    return (*figures, Metric("Lobe Dice, mean, demo scan", float(dice), None, float(baseline), "atlas", 1))


def compute_lobe_dice(lobes: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return np.array([compute_dice(lobes == label, reference == label) for label in range(1, len(LOBES) + 1)])


def _build_atlas(shapes: list[np.ndarray]) -> np.ndarray:
    """Return each side's most frequent lobe [side, *ATLAS_SHAPE] in the bounding box of both lungs."""
    boxes = (torch.from_numpy(shape[find_bounding_box(shape)])[None, None] for shape in shapes)
    resized = np.stack([functional.interpolate(box, ATLAS_SHAPE, mode="nearest-exact")[0, 0] for box in boxes])
    counts = np.stack([(resized == label).sum(0) for label in range(1, len(LOBES) + 1)])
    return np.stack([1 + counts[:3].argmax(0), 4 + counts[3:].argmax(0)]).astype(np.uint8)


def _apply_atlas(atlas: np.ndarray, lungs: np.ndarray) -> np.ndarray:
    box = find_bounding_box(lungs)
    sizes = zip(lungs[box].shape, ATLAS_SHAPE, strict=True)
    cells = np.ix_(*(np.arange(size) * atlas_size // size for size, atlas_size in sizes))
    lobes = np.zeros_like(lungs)
    lobes[box] = atlas[0][cells] * (lungs[box] == 1) + atlas[1][cells] * (lungs[box] == 2)
    return lobes
