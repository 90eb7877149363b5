"""The recipe of the chest model."""

from dataclasses import replace
from pathlib import Path

from lungcad_core.anatomy.chest_model import ChestModel, ChestNetwork
from lungcad_core.anatomy.names import SIDES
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
from lungcad_core.progress import Progress, ignore_progress
from lungcad_core.training.anatomy.chest_dataset import ChestDataset, build_chest_dataset
from lungcad_core.training.anatomy.chest_evaluation import evaluate_chest_model
from lungcad_core.training.anatomy.chest_training import train_chest_network
from lungcad_core.training.whole_scans import SCAN_CREDIT

STEP_COUNT = 3000
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.02
SLICE_CREDIT = "The Cancer Imaging Archive: LIDC-IDRI, Lung-PET-CT-Dx, CPTAC-LSCC, TCGA-LUAD and TCGA-LUSC, CC BY"
BLOCK_CREDIT = "LUNA22-ISMI's blocks of LIDC-IDRI, CC BY 4.0; the QIN segmentation challenge's tumour contours"


def train_chest_model(
    data: Path,
    whole: Path | None,
    checkpoints: Path,
    *,
    name: str = "lungs",
    effort: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> tuple[ModelCard, Arrays]:
    """Fine-tune the shipped chest network on the scans and blocks in `whole`, and score it on held-out scans.

    Without `whole`, it is trained on the scans in `data`/scans/gapped. The slice network stays the shipped one.
    """
    dataset_path = checkpoints / "chest-dataset.npz"
    if dataset_path.exists():
        dataset = ChestDataset.load(dataset_path)
    else:
        dataset = build_chest_dataset(data, whole)
        if not dataset.scans:
            raise LungCADError("The training data hold no chest scan. Put some, as NIfTI, in scans/gapped.", data)
        dataset.save(dataset_path)

    chosen_device = choose_device(device)
    _, arrays = read_model(find_model("lungs"))
    network = with_arrays(ChestNetwork(), select_by_prefix("chest", arrays)).to(chosen_device)
    schedule = Schedule(max(round(STEP_COUNT * effort), 1), LEARNING_RATE, WEIGHT_DECAY, seed)
    step_count = train_chest_network(network, dataset, schedule, checkpoints / "chest.safetensors", progress)
    arrays |= serialize_networks(chest=network)
    card = create_chest_card(name, dataset, {"effort": effort, "seed": seed, "steps": step_count})
    figures = evaluate_chest_model(ChestModel.from_arrays(card, arrays, chosen_device), data, whole)
    dataset_path.unlink()
    return replace(card, figures=figures), arrays


def create_chest_card(name: str, dataset: ChestDataset, settings: dict[str, float]) -> ModelCard:
    return ModelCard(
        name,
        "lungs",
        "chest",
        summary="Labels each side's aerated lung, airless lung or tumour, pleural fluid and pleural air.",
        classes=SIDES,
        settings=settings,
        training_data=f"{len(dataset.scans)} scans and {len(dataset.blocks)} blocks with model-labelled lungs, and "
        "with simulated tumours, parenchymal disease, collapse, effusion and pneumothorax. Fine-tuned from an earlier "
        "lung model, which was trained on the held-out scans too. The slice network learnt from single slices.",
        checked_on="Held-out scans' tumour contours, one scan's automatic lung mask, and radiologists' outlines on "
        "COVID-19 slices. Effusion and pneumothorax were learnt from simulation, and have no expert-labelled check "
        "on whole scans.",
        credits=(SCAN_CREDIT, BLOCK_CREDIT, SLICE_CREDIT),
    )
