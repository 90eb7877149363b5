"""The pattern networks: fully convolutional and at a fixed scale, so that one serves an ROI and a whole lung."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.learning.networks import Convolution, UNet, apply_lung_window, stack_channels, to_channels_last
from lungcad_core.patterns import PATTERNS

STEP_MM = 0.75
STRIDE = 4
SIDE_MULTIPLE = 16
ROI_WINDOW_SIDE = 96
PLEURAL_RANGE_CELLS = 6


class PatternNetwork(nn.Module):
    """From HU [n, row, column] at STEP_MM, and 1 where that is outside the lung, to logits for each 3 mm cell.

    Class 0 is for what is not lung tissue, such as a large vessel. Without a lung mask, nothing is outside.
    """

    def __init__(self, class_count: int = len(PATTERNS)) -> None:
        super().__init__()
        # The first kernels overlap, so that no fine line falls between them.
        self.stem = nn.Sequential(Convolution(3, 16, 4, stride=2), Convolution(16, 16), Convolution(16, 32, 2))
        self.unet = UNet(32, class_count + 1, (32, 48, 64), depth=2)

    def forward(self, hu: Tensor, outside: Tensor) -> Tensor:
        return self.unet(self.extract_features(hu, outside))

    def extract_features(self, hu: Tensor, outside: Tensor) -> Tensor:
        """Return the features of each 3 mm cell."""
        # Emphysema differs from normal lung by about 50 HU, a range that the second channel magnifies.
        images = stack_channels([apply_lung_window(hu), (hu + 880).div_(150).tanh_().mul_(2), outside])
        return self.stem(images.to(self.unet.last.weight.dtype))


class StackNetwork(PatternNetwork):
    """A `PatternNetwork` that also sees the distance from the pleura and, at three scales, the adjacent slices.

    `neighbours` [2, n] holds their indices. Where there is none, a slice is its own neighbour.
    """

    def __init__(self, class_count: int = len(PATTERNS)) -> None:
        super().__init__(class_count)
        self.by_depth = nn.Parameter(0.5 * torch.randn(32, 1, 1))
        self.across = nn.ModuleList(Convolution(2 * width, width, 1) for width in (32, 48, 64))

    def forward(self, hu: Tensor, outside: Tensor, neighbours: Tensor | None = None) -> Tensor:
        return self.compute_logits(self.extract_features(hu, outside), neighbours)

    def extract_features(self, hu: Tensor, outside: Tensor) -> Tensor:
        features = super().extract_features(hu, outside)
        return to_channels_last(features + self.by_depth * _compute_pleural_proximity(outside).to(features.dtype))

    def compute_logits(self, features: Tensor, neighbours: Tensor | None, slab_depth: int | None = None) -> Tensor:
        """With `slab_depth`, each layer takes that many slices at a time, which bounds its temporary tensors."""
        depth = slab_depth or len(features)
        slabs = [slice(start, start + depth) for start in range(0, len(features), depth)]
        slab_skips: list[list[Tensor]] = [[] for _ in slabs]
        inputs = [features[slab] for slab in slabs]
        for block, mix_slices in zip((self.unet.first, *self.unet.down), self.across, strict=True):
            features = torch.cat([block(tensor).movedim(1, -1) for tensor in inputs])
            for slab, skips in zip(slabs, slab_skips, strict=True):
                own = mean = features[slab]
                if neighbours is not None:
                    below, above = (features.index_select(0, indices[slab]) for indices in neighbours)
                    mean = below.lerp_(above, 0.5)
                skips.append(own.movedim(-1, 1) + mix_slices(torch.cat([own, mean], -1).movedim(-1, 1)))
            inputs = [skips[-1] for skips in slab_skips]
        return torch.cat([self.unet.last(self.unet.decode(skips)[-1]).float() for skips in slab_skips])


def _compute_pleural_proximity(outside: Tensor) -> Tensor:
    """Return 1 at the lung's edge, falling to 0 at PLEURAL_RANGE_CELLS from it within the slice."""
    proximity = functional.avg_pool2d(outside[:, None], STRIDE)
    for _ in range(PLEURAL_RANGE_CELLS - 1):
        proximity = torch.maximum(proximity, functional.max_pool2d(proximity, 3, 1, 1) - 1 / PLEURAL_RANGE_CELLS)
    return proximity
