"""The lobe model files of LungCAD 0.1, which use only the shape of the lungs."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lungcad_core.anatomy.names import LOBES
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import Arrays, ModelCard, with_arrays
from lungcad_core.learning.networks import Convolution, UNet, prepare_for_inference, to_channels_last

BOX_SHAPE = (48, 32, 48)
"""The lungs' bounding box is resized to this."""


class LobeNetwork(nn.Module):
    """Maps each lung's fraction of each cell [batch, 2, *BOX_SHAPE] to the lobes' logits, on a grid half as fine."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(5, 16, 2, dims=3)
        self.unet = UNet(16, len(LOBES), (16, 32, 48, 64), dims=3, depth=1)

    def forward(self, sides: Tensor) -> Tensor:
        axes = torch.meshgrid(*(torch.linspace(-1, 1, size, device=sides.device) for size in BOX_SHAPE), indexing="ij")
        coordinates = torch.stack(axes).expand(len(sides), -1, -1, -1, -1)
        return self.unet(self.stem(to_channels_last(torch.cat([sides, coordinates], 1))))


class ShapeModel:
    """The lobe network. It is small, and runs on the CPU: not every GPU backend has 3D convolutions."""

    def __init__(self, card: ModelCard, network: LobeNetwork) -> None:
        self.card = card
        self.network = prepare_for_inference(network)

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> ShapeModel:
        return cls(card, with_arrays(LobeNetwork(), arrays))

    def divide(self, scan: Scan, lungs: np.ndarray, with_lobes: bool) -> Anatomy:
        if not with_lobes:
            return Anatomy(lungs)
        box = find_bounding_box(scan.to_axial(lungs))
        lobes = np.zeros(lungs.shape, np.uint8)
        positions = scan.axial.positions_mm[box[0]]
        widths = scan.axial.slice_widths_mm[box[0]]
        heights = (positions - positions[0] + widths[0] / 2) / (np.ptp(positions) + (widths[0] + widths[-1]) / 2)
        scan.to_axial(lobes)[box] = self._predict_lobes(scan.to_axial(lungs)[box], heights.round(5))
        return Anatomy(lungs, lobes)

    @torch.inference_mode()
    def _predict_lobes(self, lungs: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Lobe labels for axial `lungs` cut to their box, whose slices lie at `heights` from 0 to 1."""
        slice_indices = np.abs(heights - (np.arange(2 * BOX_SHAPE[0])[:, None] + 0.5) / (2 * BOX_SHAPE[0])).argmin(1)
        rows, columns = (_spread_indices(2 * BOX_SHAPE[axis], lungs.shape[axis]) for axis in (1, 2))
        sampled = torch.from_numpy(lungs[np.ix_(slice_indices, rows, columns)])
        sides = functional.avg_pool3d(torch.stack([sampled == 1, sampled == 2]).float()[None], 2)
        scores = functional.interpolate(self.network(sides), scale_factor=4, mode="trilinear")[0]
        right = (1 + scores[:3].max(0).indices).byte().numpy()
        left = (4 + (scores[4] > scores[3])).byte().numpy()
        rows, columns = (_spread_indices(lungs.shape[axis], 2 * BOX_SHAPE[axis]) for axis in (1, 2))
        # Both sides share one byte, with the left in the high four bits, so that one pass resamples them.
        codes = (right | left << 4).take(columns, 2).take(rows, 1)
        lobes = np.empty(lungs.shape, np.uint8)
        for index, cell_index in enumerate(np.minimum(heights * len(codes), len(codes) - 1).astype(int)):
            lobes[index] = (codes[cell_index] & 15) * (lungs[index] == 1) + (codes[cell_index] >> 4) * (
                lungs[index] == 2
            )
        return lobes


def _spread_indices(count: int, length: int) -> np.ndarray:
    """`count` indices spread evenly over `length`."""
    return ((np.arange(count) + 0.5) * length / count).astype(int)
