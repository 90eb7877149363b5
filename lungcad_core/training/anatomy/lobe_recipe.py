"""The recipe of the lobe model."""

from dataclasses import replace
from pathlib import Path

import torch

from lungcad_core.anatomy.lobe_network import LobeNetwork
from lungcad_core.anatomy.names import LOBES
from lungcad_core.anatomy.structures import StructureModel, StructureNetwork
from lungcad_core.errors import LungCADError
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.loop import Schedule
from lungcad_core.learning.model_file import (
    Arrays,
    ModelCard,
    find_model,
    read_model,
    select_by_prefix,
    serialize_networks,
    with_arrays,
)
from lungcad_core.learning.networks import prepare_3d_for_inference
from lungcad_core.progress import Progress, ignore_progress
from lungcad_core.training.anatomy.lobe_dataset import build_lung_volumes, load_lobe_shapes
from lungcad_core.training.anatomy.lobe_evaluation import evaluate_lobe_model
from lungcad_core.training.anatomy.lobe_examples import LobeExamples
from lungcad_core.training.anatomy.lobe_training import train_lobe_network
from lungcad_core.training.whole_scans import SCAN_CREDIT

STEP_COUNT = 1300
LEARNING_RATE = 3e-3
DEGRADATION_COUNT = 2
HOLD_OUT_INTERVAL = 6


def train_lobe_model(
    data: Path,
    whole: Path | None,
    checkpoints: Path,
    *,
    name: str = "lobes",
    effort: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> tuple[ModelCard, Arrays]:
    """Fine-tune on five in six of the masks in `data`/lobes/shapes.npz and on the scans in `whole`; score on the rest.

    The lobe network starts from the shipped one. The network for fissures, vessels and airways stays as it is.
    """
    if not (data / "lobes/shapes.npz").exists():
        raise LungCADError("There is no lobes/shapes.npz. Give the folder that holds the training data.", data)
    shapes = load_lobe_shapes(data)
    train_shapes = [shape for index, shape in enumerate(shapes) if index % HOLD_OUT_INTERVAL]
    test_shapes = shapes[::HOLD_OUT_INTERVAL]
    volumes = build_lung_volumes(data, whole) if whole else []

    def scale_count(count: int) -> int:
        return max(round(count * effort), 1)

    chosen_device = choose_device(device)
    _, arrays = read_model(find_model("lobes"))
    structure_network = with_arrays(StructureNetwork(), select_by_prefix("structures", arrays))
    lobe_network = with_arrays(LobeNetwork(), select_by_prefix("lobes", arrays)).to(chosen_device)
    detector = prepare_3d_for_inference(structure_network, chosen_device)
    generator = torch.Generator(chosen_device).manual_seed(seed)
    examples = LobeExamples(train_shapes, volumes, detector, scale_count(DEGRADATION_COUNT), generator)
    schedule = Schedule(scale_count(STEP_COUNT), LEARNING_RATE, seed=seed)
    train_lobe_network(lobe_network, examples, schedule, checkpoints / "lobes.safetensors", progress)

    arrays |= serialize_networks(lobes=lobe_network)
    card = create_lobe_card(name, len(train_shapes), len(test_shapes), len(volumes), {"effort": effort, "seed": seed})
    figures = evaluate_lobe_model(StructureModel.from_arrays(card, arrays, chosen_device), test_shapes, train_shapes)
    return replace(card, figures=figures), arrays


def create_lobe_card(
    name: str, train_shape_count: int, test_shape_count: int, scan_count: int, settings: dict[str, float]
) -> ModelCard:
    return ModelCard(
        name,
        "lobes",
        "joint",
        summary="Finds fissures, vessels and airways, and divides each lung into lobes from all three and its shape.",
        classes=LOBES,
        settings=settings,
        training_data=f"Lobe masks of {train_shape_count} patients, without their CT; {scan_count} whole scans with "
        "model-labelled lobes, vessels and airways, under simulated acquisitions.",
        checked_on=f"Lobe masks of {test_shape_count} other patients, and one scan's automatic lobes. "
        "Fissures, vessels and airways have had no expert-labelled check.",
        credits=("TotalSegmentator data set (Wasserthal et al. 2023), CC BY 4.0", SCAN_CREDIT),
    )
