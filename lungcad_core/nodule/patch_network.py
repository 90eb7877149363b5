"""The network that detects, centres, segments and rates the lesion at the centre of a patch.

Patches are HU [batch, slice, row, column] on a grid of cubic cells.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.learning.networks import (
    Convolution,
    UNet,
    apply_lung_window,
    apply_tissue_window,
    shuffle_voxels,
    stack_channels,
    to_channels_last,
)
from lungcad_core.nodule.rating.slice_features import FEATURE_COUNT, compute_slice_features
from lungcad_core.nodule.rating.widest_slice import WidestSlice

PATCH_SIDE = 32
PATCH_SHAPE = (PATCH_SIDE,) * 3
MIN_STEP_MM = 0.7
CLICK_STEP_MM = 1.2
"""The cell size of the first patch at a click, when the lesion's size is not yet known."""
WIDTHS = (24, 48, 80)
MIN_DIAMETER_MM = 2.0
MAX_DIAMETER_MM = 180.0
RATING_NAMES = ("suspicion", "calcification", "texture", "spiculation")
"""Two logits, and two of the readers' expected ratings from 1 to 5."""
RATING_HEAD_COUNT = 5
"""Each head is trained without a fifth of the patients, so their spread gives a jackknife standard error."""
WINDOW_COUNT = 3
EMBEDDING_WIDTH = 128
RATING_HIDDEN_WIDTH = 24
RATING_GRADIENT_SCALE = 0.3
"""Ratings are few and noisy. Damping their gradient keeps the shared layers from memorising them."""
SUSPICION_PER_LOG_DIAMETER = 3.0


def compute_step_mm(diameter_mm: Tensor) -> Tensor:
    """Return the cell size at which a lesion spans half of the patch."""
    return (diameter_mm.clamp(max=MAX_DIAMETER_MM) * 2 / PATCH_SIDE).clamp(min=MIN_STEP_MM)


@dataclass(frozen=True)
class Encoding:
    """A batch of patches after the encoder."""

    hu: Tensor
    windows: Tensor
    """[batch, WINDOW_COUNT, slice, row, column]."""
    step_mm: Tensor
    levels: list[Tensor]
    context: Tensor
    """[batch, EMBEDDING_WIDTH, cell]: the deepest features, on a grid 16 times as coarse as the patch."""

    def take_first(self, count: int) -> "Encoding":
        levels = [level[:count] for level in self.levels]
        return Encoding(self.hu[:count], self.windows[:count], self.step_mm[:count], levels, self.context[:count])


@dataclass(frozen=True)
class Location:
    """For each patch, the logit that it is centred on a lesion, and that lesion's position and size."""

    logit: Tensor
    offset_mm: Tensor
    diameter_mm: Tensor


@dataclass(frozen=True)
class Moments:
    """Of a soft mask. `diameter_mm` is the mean of the major axis and the equivalent diameter."""

    offset_mm: Tensor
    diameter_mm: Tensor
    equivalent_diameter_mm: Tensor


def compute_moments(mask: Tensor, step_mm: Tensor) -> Moments:
    """Return the moments of each soft `mask` [batch, slice, row, column], relative to the centre of its patch."""
    means = []
    variances = []
    for other_axes in ((2, 3), (1, 3), (1, 2)):
        profile = mask.sum(other_axes) + 1e-4
        profile = profile / profile.sum(1, keepdim=True)
        cells = torch.arange(profile.shape[1], device=mask.device) - (profile.shape[1] - 1) / 2
        means.append((profile * cells).sum(1))
        variances.append((profile * (cells - means[-1][:, None]).square()).sum(1))
    cell_count = mask.sum((1, 2, 3)) + 0.1
    equivalent = (6 / math.pi * cell_count) ** (1 / 3)
    major = (20 * torch.stack(variances).amax(0)).sqrt()  # The diameter of a ball is √20 standard deviations.
    diameter_mm = ((major + equivalent) / 2 * step_mm).clamp(MIN_DIAMETER_MM, MAX_DIAMETER_MM)
    return Moments(torch.stack(means, 1) * step_mm[:, None], diameter_mm, equivalent * step_mm)


class PatchNetwork(nn.Module):
    """A U-Net with heads for location, mask and ratings."""

    proximity: Tensor

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = WIDTHS
        self.stem = Convolution(WINDOW_COUNT + 1, fine, 4, dims=3, stride=2)
        self.step_bias = nn.Parameter(0.3 * torch.randn(fine))
        self.proximity_bias = nn.Parameter(1.5 * torch.randn(fine))
        self.register_buffer("proximity", _compute_proximity(), persistent=False)
        self.unet = UNet(fine, 2 * 8, WIDTHS, dims=3, depth=1)
        self.embedder = nn.Sequential(
            Convolution(coarse, coarse, 3, dims=3), Convolution(coarse, EMBEDDING_WIDTH, 2, dims=3)
        )
        self.classifier = nn.Linear(EMBEDDING_WIDTH, 1)
        self.locator = nn.Linear(EMBEDDING_WIDTH * (PATCH_SIDE // 16) ** 3, 4)
        self.rater = _RatingHeads(EMBEDDING_WIDTH + fine + middle, 2 + 2 * WINDOW_COUNT + FEATURE_COUNT)

    def encode_patches(self, hu: Tensor, step_mm: Tensor, is_imaged: Tensor) -> Encoding:
        """`is_imaged` [batch, slice] is False for the planes of a patch that lie beyond the scan or in a gap."""
        ground_glass_window = 2 * torch.tanh((hu + 750) / 250)
        channels = [apply_lung_window(hu), ground_glass_window, apply_tissue_window(hu), torch.ones_like(hu)]
        inputs = stack_channels(channels).mul_(is_imaged[:, None, :, None, None])
        features = self.stem(to_channels_last(inputs))
        log_step = step_mm.log().view(-1, *[1] * self.proximity.ndim)
        bias = log_step.to(features.dtype) * self.step_bias.to(features.dtype)
        bias = bias + (self.proximity * self.proximity_bias).to(features.dtype)
        levels = self.unet.encode(features + bias.movedim(-1, 1))
        return Encoding(hu, inputs[:, :WINDOW_COUNT], step_mm, levels, self.embedder(levels[-1]).flatten(2).float())

    def locate_lesion(self, encoding: Encoding) -> Location:
        """Also for a patch that is off-centre, or too small for its lesion."""
        with torch.autocast(encoding.context.device.type, enabled=False):
            logit = self.classifier(encoding.context.mean(2))[:, 0]
            output = self.locator(encoding.context.flatten(1) / encoding.context.shape[2])
        diameter_mm = encoding.step_mm * PATCH_SIDE / 2 * output[:, 0].clamp(-4, 4).exp()
        offset_mm = output[:, 1:] * diameter_mm.detach()[:, None]
        return Location(logit, offset_mm, diameter_mm)

    def segment_lesion(self, encoding: Encoding) -> Tensor:
        """Return the logit that each cell is of the lesion.

        It is a linear function of the cell's own HU, which keeps edges sharper than the decoder's grid.
        """
        output = self.unet.last(self.unet.decode(encoding.levels)[-1])
        offset, slope = shuffle_voxels(output).float().unbind(1)
        return 3 * offset - 2 + (1 + slope) * encoding.windows[:, 0]

    def rate_lesion(self, encoding: Encoding, mask: Tensor) -> Tensor:
        """Return [batch, RATING_HEAD_COUNT, RATING_NAMES] for the lesion in the soft `mask`."""
        return self.rater(self.compute_rating_inputs(encoding, mask)[None])[0]

    def compute_rating_inputs(self, encoding: Encoding, mask: Tensor, with_sections: bool = True) -> Tensor:
        """Return [batch, feature]: learned features, measurements within `mask`, and the prior by size.

        The features of the widest section are computed on the host, one at a time. Without them, their inputs are 0.
        """
        with torch.autocast(mask.device.type, enabled=False):
            weights = mask[:, None]
            features = [encoding.context.mean(2)]
            for level in encoding.levels[:2]:
                weights = functional.avg_pool3d(weights, 2)
                features.append(_compute_weighted_mean(level, weights))
            learned = torch.cat(features, 1)
            learned = torch.lerp(learned.detach(), learned, RATING_GRADIENT_SCALE)

            moments = compute_moments(mask, encoding.step_mm)
            log_diameters = (torch.stack([moments.diameter_mm, moments.equivalent_diameter_mm], 1) / 9).log()
            mean = _compute_weighted_mean(encoding.windows, mask[:, None])
            mean_square = _compute_weighted_mean(encoding.windows.square(), mask[:, None])
            deviation = (mean_square - mean.square() + 1e-3).sqrt()
            measured = torch.cat([2 * log_diameters.clamp(max=1.5), mean, 2 * deviation], 1)
            sections = _measure_sections(encoding, mask) if with_sections else mask.new_zeros(len(mask), FEATURE_COUNT)
            return torch.cat(
                [learned, measured, sections, SUSPICION_PER_LOG_DIAMETER * log_diameters.mean(1, keepdim=True)], 1
            )


class _RatingHeads(nn.Module):
    """RATING_HEAD_COUNT independent perceptrons."""

    def __init__(self, learned_count: int, measured_count: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.3)
        self.from_learned = nn.Linear(learned_count, RATING_HEAD_COUNT * RATING_HIDDEN_WIDTH)
        self.from_measured = nn.Linear(measured_count, RATING_HEAD_COUNT * RATING_HIDDEN_WIDTH)
        self.output = nn.Parameter(0.1 * torch.randn(RATING_HEAD_COUNT, RATING_HIDDEN_WIDTH, len(RATING_NAMES)))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [view, batch, feature] to [view, batch, head, rating]. The views of an example share a dropout mask."""
        learned, measured, size_prior = inputs.tensor_split([self.from_learned.in_features, -1], 2)
        with torch.autocast(inputs.device.type, enabled=False):
            learned = learned * self.dropout(torch.ones_like(learned[0]))
            hidden = functional.silu(self.from_learned(learned) + self.from_measured(measured))
        outputs = (hidden.unflatten(2, (RATING_HEAD_COUNT, -1, 1)) * self.output).sum(3)
        suspicion, calcification, texture, spiculation = outputs.unbind(3)
        return torch.stack([suspicion + size_prior, calcification - 2, texture + 4, spiculation + 1.5], 3)


def _measure_sections(encoding: Encoding, mask: Tensor) -> Tensor:
    """Return `compute_slice_features` of the plane in which each soft `mask` is widest."""
    planes = torch.arange(len(mask), device=mask.device), mask.sum((2, 3)).argmax(1)
    sections = zip(
        encoding.hu[planes].cpu().numpy(), mask[planes].cpu().numpy(), encoding.step_mm.tolist(), strict=True
    )
    features = [
        compute_slice_features(WidestSlice(hu, weights >= min(0.5, weights.max()), (step_mm, step_mm)))
        for hu, weights, step_mm in sections
    ]
    return torch.from_numpy(np.stack(features)).to(mask.device)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    axes = tuple(range(2, values.ndim))
    return (values * weights).sum(axes) / (weights.sum(axes) + 1e-3)


def _compute_proximity() -> Tensor:
    """Return how near each cell of the stem's grid is to the centre, with shape [*grid, 1]."""
    axes = [torch.linspace(-1, 1, PATCH_SIDE // 2)] * 3
    return (-3 * torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).norm(dim=-1, keepdim=True)).exp()
