"""Building blocks of our own networks."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lungcad_core.learning.devices import choose_dtype


class Convolution(nn.Sequential):
    """Convolution, batch normalisation and ReLU. An even `size` shrinks the grid, keeping centres aligned."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 3, dims: int = 2, stride: int = 0, padded: bool = True
    ) -> None:
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
        stride = stride or (1 if size % 2 else size)
        padding = (size - stride) // 2 * padded
        super().__init__(conv(inputs, outputs, size, stride, padding, bias=False), norm(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    """A small U-Net that halves the grid at each of `widths` after the first. Sides must divide accordingly."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], dims: int = 2, depth: int = 2) -> None:
        super().__init__()

        def build_stack(width: int, count: int) -> list[nn.Module]:
            return [Convolution(width, width, 3, dims) for _ in range(count)]

        self.first = nn.Sequential(Convolution(inputs, widths[0], 3, dims), *build_stack(widths[0], depth - 1))
        self.down = nn.ModuleList(
            nn.Sequential(Convolution(fine, coarse, 2, dims), *build_stack(coarse, depth))
            for fine, coarse in pairwise(widths)
        )
        self.narrow = nn.ModuleList(Convolution(coarse, fine, 1, dims) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(Convolution(fine, fine, 3, dims) for fine in widths[:-1])
        self.last = (nn.Conv2d if dims == 2 else nn.Conv3d)(widths[0], outputs, 1)

    def encode(self, images: Tensor) -> list[Tensor]:
        """The encoder's features, from the finest grid to the coarsest."""
        skips = [self.first(to_channels_last(images))]
        for down in self.down:
            skips.append(down(skips[-1]))
        return skips

    def decode(self, skips: list[Tensor], finest: int = 0) -> list[Tensor]:
        """The decoder's features, from the coarsest grid to the level `finest`."""
        levels = [skips[-1]]
        for level in reversed(range(finest, len(skips) - 1)):
            upsampled = functional.interpolate(self.narrow[level](levels[-1]), scale_factor=2.0)
            levels.append(self.up[level](upsampled.add_(skips[level])))
        return levels

    def forward(self, images: Tensor) -> Tensor:
        return self.last(self.decode(self.encode(images))[-1]).float()


def to_channels_last(images: Tensor) -> Tensor:
    """`images` in the memory order that convolutions run fastest on."""
    return images.contiguous(memory_format=torch.channels_last if images.ndim == 4 else torch.channels_last_3d)


def stack_channels(channels: Sequence[Tensor]) -> Tensor:
    """Return images [n, ...] as [n, channel, ...], in the memory order of `to_channels_last`."""
    stacked = channels[0].new_empty([*channels[0].shape, len(channels)])
    for index, channel in enumerate(channels):  # `torch.stack` along the last axis takes twice as long.
        stacked[..., index] = channel
    return stacked.movedim(-1, 1)


def get_device(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


def shuffle_voxels(features: Tensor) -> Tensor:
    """[n, 8 × channels, ...] as [n, channels, ...] on a 3D grid twice as fine."""
    count, channels, *shape = features.shape
    octants = features.reshape(count, channels // 8, 2, 2, 2, *shape).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return octants.reshape(count, channels // 8, *(2 * side for side in shape))


class _DirectConv3d(nn.Conv3d):
    """Calls oneDNN directly: for one small 3D image, torch selects a kernel that is several times slower."""

    def __init__(self, source: Any) -> None:
        geometry = (source.kernel_size, source.stride, source.padding, source.dilation, source.groups)
        super().__init__(source.in_channels, source.out_channels, *geometry, device="meta")
        self.weight = source.weight
        self.bias = source.bias

    def reset_parameters(self) -> None:
        """The weights come from the source. Initialising any on the meta device would import sympy, which is slow."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            padding: Any = self.padding
            return torch.mkldnn_convolution(
                input, self.weight, self.bias, padding, self.stride, self.dilation, self.groups
            )
        return super().forward(input)


def prepare_for_inference[Network: nn.Module](network: Network) -> Network:
    """A copy of `network` for inference only, with batch normalisation folded into the convolutions."""
    network = copy.deepcopy(network).eval().requires_grad_(False)
    for block in list(network.modules()):
        if isinstance(block, Convolution):
            block[0] = fuse_conv_bn_eval(block[0], block[1])  # type: ignore[type-var, arg-type]
            del block[1]
        for name, child in list(block.named_children()):
            if type(child) is nn.Conv3d:
                block.register_module(name, _DirectConv3d(child))
    for weight in network.parameters():
        if weight.ndim > 3:
            weight.data = to_channels_last(weight.data)
    return network


def prepare_3d_for_inference[Network: nn.Module](network: Network, device: torch.device) -> Network:
    """`prepare_for_inference`, where and as a 3D network runs fastest. Apple's GPUs lack some 3D operations."""
    device = device if device.type == "cuda" else torch.device("cpu")
    return prepare_for_inference(network).to(device, choose_dtype(device))


def compute_soft_dice_loss(probability: Tensor, truth: Tensor) -> Tensor:
    """One minus the Dice overlap, for each image of the batch."""
    overlap = (probability * truth).flatten(1).sum(1)
    return 1 - (2 * overlap + 1) / ((probability.square() + truth.square()).flatten(1).sum(1) + 1)


def apply_lung_window(hu: Tensor) -> Tensor:
    return hu.clamp(-1100, 300).add_(500).div_(400)


def apply_tissue_window(hu: Tensor) -> Tensor:
    """Tells fat, soft tissue and calcium apart, which the lung window crowds together."""
    return torch.tanh(hu.clamp(min=-300) / 300) + 0.5
