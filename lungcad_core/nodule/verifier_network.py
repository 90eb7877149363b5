"""The second stage of detection: a network that classifies and segments what lies at the centre of a patch."""

import torch
from torch import Tensor, nn

from lungcad_core.learning.networks import Convolution, UNet, apply_lung_window, shuffle_voxels, to_channels_last

MAX_HU = 300
MAX_STEP_MM = 6.0
"""The largest cell size that the network was trained on."""
MASK_LOGIT = -0.45
"""At this threshold its masks have the size of the readers' consensus."""


class VerifierNetwork(nn.Module):
    """Takes HU [batch, slice, row, column] of at most MAX_HU. The attribute names are keys of the model file."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(2, 24, 4, dims=3, stride=2)
        self.by_step = nn.Parameter(torch.zeros(24))
        self.by_distance = nn.Parameter(torch.zeros(24))
        self.unet = UNet(24, 16, (24, 48, 80), dims=3, depth=1)
        self.deep = nn.Sequential(Convolution(80, 80, 3, dims=3), Convolution(80, 128, 2, dims=3))
        self.judge = nn.Linear(128, 1)

    def encode(self, hu: Tensor, step_mm: Tensor) -> list[Tensor]:
        images = torch.stack([apply_lung_window(hu), 2 * torch.tanh((hu + 750) / 250)], -1).movedim(-1, 1)
        offsets = torch.linspace(-1, 1, hu.shape[-1] // 2, device=hu.device).square()
        proximity = (-3 * (offsets[:, None, None] + offsets[:, None] + offsets).sqrt()).exp()
        biases = step_mm.log().view(-1, 1, 1, 1, 1) * self.by_step + 3 * proximity[..., None] * self.by_distance
        return self.unet.encode(self.stem(to_channels_last(images)) + biases.movedim(-1, 1))

    def compute_embedding(self, levels: list[Tensor]) -> Tensor:
        return self.deep(levels[-1]).mean((2, 3, 4))

    def compute_logits(self, levels: list[Tensor]) -> Tensor:
        """Return, for each patch, the logit that it is centred on a nodule."""
        return self.judge(self.compute_embedding(levels))[:, 0]

    def compute_mask_logits(self, levels: list[Tensor], hu: Tensor) -> Tensor:
        offset, slope = shuffle_voxels(self.unet.last(self.unet.decode(levels)[-1])).float().unbind(1)
        return 2 * offset + (1 + slope) * apply_lung_window(hu)
