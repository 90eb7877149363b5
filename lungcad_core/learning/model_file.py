"""The model file: one safetensors file whose metadata is the model's card. Nothing in it is ever unpickled."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike, write_bytes
from lungcad_core.version import __version__

if TYPE_CHECKING:
    from torch import nn

FORMAT_VERSION = 1
MAX_BYTES = 500_000_000
WEIGHTS = Path(__file__).parent.parent / "weights"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Metric:
    """One measured value, with its 95% interval and what a trivial method scores on the same data."""

    name: str
    value: float
    interval: tuple[float, float] | None = None
    baseline: float | None = None
    baseline_name: str = ""
    count: int | None = None


@dataclass(frozen=True)
class ModelCard:
    """What a model is, what it learnt from and what it has been checked on."""

    name: str
    task: str
    """One of nodule, ild, lungs and lobes."""
    method: str
    """Which class reads the weights."""
    summary: str = ""
    classes: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    training_data: str = ""
    checked_on: str = "Not checked."
    class_evidence: dict[str, str] = field(default_factory=dict)
    """By class, what it was trained and checked on, where classes differ in that."""
    credits: tuple[str, ...] = ()
    figures: tuple[Metric, ...] = ()
    version: str = ""
    """A digest of the weights and the rest of the card, set on saving."""

    def require_task(self, task: str) -> None:
        if self.task != task:
            raise LungCADError(f"The model {self.name} is for the task {self.task}. Choose one for {task}.")

    def create_stamp(self) -> dict[str, Any]:
        """How a result names the model and product that made it."""
        facts = {"name": self.name, "version": self.version, "lungcad": __version__, "checked_on": self.checked_on}
        return facts | ({"class_evidence": self.class_evidence} if self.class_evidence else {})


def write_model(path: PathLike, card: ModelCard, arrays: Mapping[str, np.ndarray]) -> ModelCard:
    """Write a model file, and return its card with the version filled in."""
    contiguous = {name: np.array(values, order="C") for name, values in arrays.items()}
    card = replace(card, version=_compute_digest(json.dumps(asdict(card)), contiguous))
    metadata = {"lungcad_model": str(FORMAT_VERSION), "card": json.dumps(asdict(card), allow_nan=False)}
    write_bytes(path, safetensors.numpy.save(contiguous, metadata))
    return card


def read_card(path: PathLike) -> ModelCard:
    """A model file's card, without its weights."""
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise LungCADError(f"The file is not a LungCAD model: it is over {MAX_BYTES // 10**6} MB.", path)
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        if "lungcad_model" not in metadata:
            raise ValueError("It has no model card.")
        if int(metadata["lungcad_model"]) > FORMAT_VERSION:
            raise LungCADError("The model was saved by a newer LungCAD. Update LungCAD to use it.", path)
        card = ModelCard(**json.loads(metadata["card"]))
        metrics = tuple(Metric(**metric) for metric in card.figures)  # type: ignore[arg-type]
        return replace(card, classes=tuple(card.classes), credits=tuple(card.credits), figures=metrics)
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise LungCADError("The file is not a LungCAD model. `lungcad models` lists ours.", path, error) from error


def read_model(path: PathLike) -> tuple[ModelCard, Arrays]:
    """A model file's card and weights, both checked against its digest."""
    card = read_card(path)
    try:
        with safetensors.safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # It is no mapping.
            intact = _compute_digest(file.metadata()["card"], arrays) == card.version
    except (TypeError, ValueError, safetensors.SafetensorError):
        intact = False
    if not intact:
        raise LungCADError("The model file is damaged: it has changed since it was saved. Copy it again.", path)
    return card, arrays


def list_shipped_models(task: str | None = None) -> list[ModelCard]:
    """The cards of the models that come with LungCAD, each task's default first."""
    cards = (read_card(path) for path in sorted(WEIGHTS.glob("*.safetensors")))
    return sorted((card for card in cards if task in (None, card.task)), key=lambda card: card.name != card.task)


def find_model(name_or_path: PathLike) -> Path:
    """The file of the shipped model of this name, or else this path."""
    shipped = {path.stem: path for path in WEIGHTS.glob("*.safetensors")}
    path = shipped.get(str(name_or_path), Path(name_or_path))
    if not path.is_file():
        raise LungCADError(f"There is no model of this name. Give a file, or one of: {', '.join(shipped)}.", path)
    return path


def serialize_network(network: nn.Module) -> Arrays:
    """A network's weights for a model file. Kernels and matrices are halved in size, at no cost in accuracy."""
    state = {name: value.detach().cpu().numpy() for name, value in network.state_dict().items()}
    return {name: value.astype(np.float16) if value.ndim > 1 else value for name, value in state.items()}


def select_by_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """The arrays of one part of a model."""
    return {key.removeprefix(f"{prefix}."): value for key, value in arrays.items() if key.startswith(f"{prefix}.")}


def serialize_networks(**networks: nn.Module) -> Arrays:
    """The reverse of `select_by_prefix`, for networks."""
    return {
        f"{name}.{key}": value
        for name, network in networks.items()
        for key, value in serialize_network(network).items()
    }


def with_arrays[Network: nn.Module](network: Network, arrays: Mapping[str, np.ndarray]) -> Network:
    """`network` with these weights, in evaluation mode."""
    import torch

    network.load_state_dict({name: torch.tensor(value) for name, value in arrays.items()})
    return network.eval()


def _compute_digest(card_json: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(json.loads(card_json) | {"version": ""}).encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode() + arrays[name].tobytes())
    return digest.hexdigest()[:12]
