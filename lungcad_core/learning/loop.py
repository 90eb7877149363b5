"""The training loop of every network: seeded, resumable and reporting its progress."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from lungcad_core.errors import LungCADError
from lungcad_core.files import write_bytes
from lungcad_core.learning.devices import choose_dtype
from lungcad_core.learning.optimizers import create_default_optimizers
from lungcad_core.progress import Progress, ignore_progress

CHECKPOINT_SECONDS = 30
LOSS_REPORT_STEPS = 50
"""Reading the loss synchronises with a GPU, so it is read at this interval."""

OptimizerFactory = Callable[[nn.Module, float, float], list[torch.optim.Optimizer]]


@dataclass(frozen=True)
class Schedule:
    """Training length and learning rate. No epoch is selected: the last step is the model."""

    steps: int
    learning_rate: float = 6e-3
    weight_decay: float = 0.05
    seed: int = 0
    decay: bool = True
    mixed_precision: bool = True
    time_limit_s: float | None = None
    """Compresses the schedule so that it ends within this time. The result then depends on the hardware."""

    def compute_progress(self, step_count: float, elapsed_s: float) -> float:
        """The completed fraction of the schedule."""
        return min(max(step_count / self.steps, elapsed_s / self.time_limit_s if self.time_limit_s else 0), 1)

    def compute_learning_rate(self, fraction: float) -> float:
        """A short warm-up, a plateau, then a linear decay to zero; constant without `decay`."""
        return self.learning_rate * (min(fraction / 0.03, 1.0, (1 - fraction) / 0.7) if self.decay else 1.0)


def run_training_loop(
    network: nn.Module,
    batch_loss: Callable[[np.random.Generator], Tensor],
    schedule: Schedule,
    *,
    optimizers: OptimizerFactory = create_default_optimizers,
    checkpoint: Path | None = None,
    progress: Progress = ignore_progress,
) -> int:
    """Train `network` in place on its device, leave it in evaluation mode, and return the number of steps.

    `batch_loss` samples one batch with the given generator and returns the loss. Each step has its own seed, so a run
    resumed from `checkpoint` ends with the weights of an uninterrupted one, if `batch_loss` keeps no state.
    """
    device = next(network.parameters()).device
    optimizer_list = optimizers(network, schedule.learning_rate, schedule.weight_decay)
    step = 0
    elapsed_s = 0.0
    if checkpoint and checkpoint.exists():
        step, elapsed_s = _load_checkpoint(checkpoint, network, optimizer_list, schedule)
    use_autocast = schedule.mixed_precision and choose_dtype(device) == torch.bfloat16
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    saved_at = time.monotonic()
    started_at = saved_at - elapsed_s
    losses: list[Tensor] = []
    message = "Training"
    fraction = schedule.compute_progress(step, elapsed_s)
    network.train()
    while fraction < 1:
        rng = np.random.default_rng([schedule.seed, step])
        generator.manual_seed(int(rng.integers(2**62)))
        with torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled=use_autocast):
            loss = batch_loss(rng)
        loss.backward()
        learning_rate = schedule.compute_learning_rate(schedule.compute_progress(step + 0.5, elapsed_s))
        for optimizer in optimizer_list:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
        step += 1
        elapsed_s = time.monotonic() - started_at
        fraction = schedule.compute_progress(step, elapsed_s)
        is_checkpoint_due = fraction == 1 or time.monotonic() - saved_at > CHECKPOINT_SECONDS
        if is_checkpoint_due or len(losses) == LOSS_REPORT_STEPS:
            mean_loss = torch.stack(losses).mean().item()
            if not np.isfinite(mean_loss):
                raise LungCADError("Training diverged. Check that the images are in HU, or lower the learning rate.")
            message = f"Training, loss {mean_loss:.3f}"
            losses.clear()
        if is_checkpoint_due:
            if checkpoint:
                _save_checkpoint(checkpoint, network, optimizer_list, schedule, step, elapsed_s)
            saved_at = time.monotonic()
        progress(fraction, message)
    network.eval()
    return step


def _save_checkpoint(
    path: Path,
    network: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    schedule: Schedule,
    step: int,
    elapsed_s: float,
) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            prefix = f"{optimizer_index}/{index}"
            tensors |= {f"{prefix}/{name}": value for name, value in state.items() if value is not None}
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    metadata = {"step": str(step), "elapsed_s": repr(elapsed_s), "schedule": repr(schedule)}
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def _load_checkpoint(
    path: Path, network: nn.Module, optimizers: list[torch.optim.Optimizer], schedule: Schedule
) -> tuple[int, float]:
    """Restore the network and optimizers; return the completed steps and seconds."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    if metadata["schedule"] != repr(schedule):
        raise LungCADError("The checkpoint is from a run with other settings. Delete it, or use the same ones.", path)
    weights = {}
    states = [optimizer.state_dict() for optimizer in optimizers]
    for key, value in safetensors.torch.load_file(path).items():
        owner, name = key.split("/", 1)
        if owner == "network":
            weights[name] = value
        else:
            index, name = name.split("/")
            states[int(owner)]["state"].setdefault(int(index), {})[name] = value
    network.load_state_dict(weights)
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    return int(metadata["step"]), float(metadata["elapsed_s"])
