"""The default optimiser, chosen for fast convergence in short runs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Momentum made orthogonal before each step (Jordan et al. 2024). PyTorch's own takes no convolution kernels."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.lerp_(weight.grad, 1 - group["momentum"])
                direction = _orthogonalize(weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                # This scale gives the step the size of an AdamW step, so that both share one learning rate.
                step_size = group["lr"] * 0.2 * max(direction.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.view(weight.shape), alpha=step_size)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values pushed towards 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T.contiguous()
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


def create_default_optimizers(network: nn.Module, lr: float, weight_decay: float) -> list[torch.optim.Optimizer]:
    """Muon for the inner convolutions, AdamW for all else."""
    muon_weights: list[Tensor] = []
    adam_weights: list[Tensor] = []
    for weight in network.parameters():
        (muon_weights if weight.ndim > 2 and min(weight.shape[:2]) >= 16 else adam_weights).append(weight)
    groups = [
        {"params": [weight for weight in adam_weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in adam_weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    adam = torch.optim.AdamW(groups, lr=lr, foreach=True)
    return [Muon(muon_weights, lr, weight_decay), adam] if muon_weights else [adam]
