"""The ILD paper's network. Several independent copies can run as one, which is how a GPU trains many folds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.learning.networks import to_channels_last

CROP = 20
FILTERS = 64
HIDDEN = 100
DEPTHS = (1, 2, 3, 4)
LRN_SIZE = 5


class Normalisation(NamedTuple):
    """The constants of local response normalisation, as `torch.nn.LocalResponseNorm` takes them."""

    alpha: float
    beta: float
    k: float


class ResponseNorm(torch.autograd.Function):
    """Local response normalisation of [..., FILTERS], with the sum over neighbouring filters as one matrix product."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, band: Tensor, normalisation: Normalisation) -> Tensor:
        # In-place operations keep the dtype of `band`; CUDA's autocast would run `pow` in float32.
        denominator = ((values * values) @ band).add_(normalisation.k)
        scale = denominator.clone().pow_(-normalisation.beta)
        output = values * scale
        ctx.beta = normalisation.beta
        ctx.save_for_backward(values, band, scale, output / denominator)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        values, band, scale, damped = ctx.saved_tensors
        return (gradient * scale).addcmul_(values, (gradient * damped) @ band, value=-2 * ctx.beta), None, None


class PaperNetwork(nn.Module):
    """`depth` convolutions and two dense layers. Every parameter's first axis runs over the `copies` in blocks."""

    band: Tensor

    def __init__(self, classes: int, normalisation: Normalisation, depth: int = 4, copies: int = 1) -> None:
        super().__init__()
        self.copies = copies
        self.normalisation = normalisation
        self.convolutions = nn.ModuleList(
            nn.Conv2d(copies * (FILTERS if layer else 1), copies * FILTERS, 3 if layer else 4, padding=1, groups=copies)
            for layer in range(depth)
        )
        self.hidden = nn.Linear(FILTERS * (9 if depth == 1 else 4) ** 2, copies * HIDDEN)
        self.output = nn.Linear(HIDDEN, copies * classes)
        distances = (torch.arange(FILTERS)[:, None] - torch.arange(FILTERS)).abs()
        self.register_buffer("band", (distances <= LRN_SIZE // 2) * normalisation.alpha / LRN_SIZE, persistent=False)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.001 if name.startswith("convolutions.0") else 0.01)
            if parameter.ndim == 4:
                parameter.data = to_channels_last(parameter.data)

    def compute_features(self, crops: Tensor) -> Tensor:
        """The hidden layer [copies, n, HIDDEN] for standardised crops [n, copies, CROP, CROP]."""
        # For one channel `contiguous` would change nothing, and the first maps would come in the slow order.
        maps = crops.contiguous().to(memory_format=torch.channels_last)
        for layer, convolution in enumerate(self.convolutions):
            maps = to_channels_last(convolution(maps)).relu_()
            if layer < 2:
                pixels = maps.permute(0, 2, 3, 1)
                normalised = ResponseNorm.apply(
                    pixels.reshape(-1, FILTERS), self.band.to(maps.dtype), self.normalisation
                )
                maps = functional.max_pool2d(normalised.view(pixels.shape).permute(0, 3, 1, 2), 3, 2)
        return self._apply_dense(self.hidden, maps.reshape(len(maps), self.copies, -1).transpose(0, 1)).relu()

    def forward(self, crops: Tensor) -> Tensor:
        """Logits [copies, n, classes]."""
        return self._apply_dense(
            self.output, functional.dropout(self.compute_features(crops), 0.5, self.training)
        ).float()

    def _apply_dense(self, layer: nn.Linear, values: Tensor) -> Tensor:
        weights = layer.weight.view(self.copies, -1, layer.in_features)
        return torch.baddbmm(layer.bias.view(self.copies, 1, -1), values, weights.transpose(1, 2))
