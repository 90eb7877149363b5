"""The nodule paper's two networks, which take brightness [n, 32, 32] to log odds [n, 1], and the DBN's pretraining."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.learning.classifier import Run
from lungcad_core.learning.loop import Schedule, run_training_loop
from lungcad_core.nodule.paper.rois import SIZE

BATCH = 64
INTENSITY_CENTRE = 0.375
PRETRAINING_STEPS = 600
PRETRAINING_RATE = 0.05


class Centred(nn.Module):
    """Brightness as one channel around zero, without which sigmoid units learn slowly."""

    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, images: Tensor) -> Tensor:
        return (self.gain * (images[:, None] - INTENSITY_CENTRE)).to(memory_format=torch.channels_last)


def build_convolutional_network() -> nn.Sequential:
    # Pooling before the sigmoid gives the same maps as pooling after it, for a quarter of the work.
    return nn.Sequential(
        Centred(4),
        *(nn.Conv2d(1, 4, 5), nn.MaxPool2d(2), nn.Sigmoid()),
        *(nn.Conv2d(4, 6, 5), nn.MaxPool2d(2), nn.Sigmoid()),
        *(nn.Flatten(), nn.Linear(6 * 5 * 5, 32), nn.Tanh(), nn.Linear(32, 1)),
    )


def build_belief_network() -> nn.Sequential:
    return nn.Sequential(
        *(Centred(1), nn.Flatten()),
        *(nn.Linear(SIZE * SIZE, 128), nn.Sigmoid()),
        *(nn.Linear(128, 64), nn.Sigmoid()),
        nn.Linear(64, 1),
    )


class BoltzmannMachine(nn.Module):
    """A restricted Boltzmann machine whose weights and hidden biases are those of `layer`."""

    def __init__(self, layer: nn.Linear, visible: Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.visible_bias = nn.Parameter(visible.mean(0).logit(1e-3))
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(layer.bias)

    def compute_free_energy(self, visible: Tensor) -> Tensor:
        return -visible @ self.visible_bias - functional.softplus(self.layer(visible)).sum(1)

    @torch.no_grad()
    def reconstruct_visible(self, visible: Tensor) -> Tensor:
        """One Gibbs step: sample the hidden units, and give the visible units' expected values."""
        return torch.addmm(self.visible_bias, self.layer(visible).sigmoid().bernoulli(), self.layer.weight).sigmoid()

    def train_weights(self, data: Tensor, run: Run) -> None:
        """Contrastive divergence, whose update is the gradient of this gap in free energy."""

        def compute_batch_loss(rng: np.random.Generator) -> Tensor:
            visible = data[rng.integers(len(data), size=BATCH).tolist()]
            return (
                self.compute_free_energy(visible) - self.compute_free_energy(self.reconstruct_visible(visible))
            ).mean()

        def create_sgd(network: nn.Module, lr: float, decay: float) -> list[torch.optim.Optimizer]:
            return [torch.optim.SGD(network.parameters(), lr, 0.5, weight_decay=decay, foreach=True)]

        schedule = Schedule(run.scale_steps(PRETRAINING_STEPS), PRETRAINING_RATE, 2e-4, run.seed, mixed_precision=False)
        run_training_loop(self, compute_batch_loss, schedule, optimizers=create_sgd, progress=run.progress)


def train_rbm_layers(network: nn.Sequential, images: Tensor, run: Run) -> None:
    """Train each hidden layer of a belief network as an RBM on the activity of the layer below, without labels."""
    layers = [layer for layer in network if isinstance(layer, nn.Linear)][:-1]
    visible = images.flatten(1)
    for number, layer in enumerate(layers):
        BoltzmannMachine(layer, visible).train_weights(
            visible, run.create_stage(number / len(layers), (number + 1) / len(layers))
        )
        visible = layer(visible).sigmoid().detach()
    # The first RBM saw plain brightness. This gives the same activity from centred brightness.
    layers[0].bias.data += INTENSITY_CENTRE * layers[0].weight.data.sum(1)
