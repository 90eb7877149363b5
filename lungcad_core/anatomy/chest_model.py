"""The chest model: assigns each voxel to aerated lung, airless lung, pleural fluid, pleural air or background."""

from __future__ import annotations

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from lungcad_core.anatomy.legacy.lungs_0_1 import SliceModel
from lungcad_core.anatomy.lungs import is_chest_volume
from lungcad_core.anatomy.names import AIRLESS_LUNG, PLEURAL_AIR, PLEURAL_FLUID, SIDE_SHIFT
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.morphology import (
    dilate_mask,
    fill_spans,
    keep_largest_component,
    open_mask,
    remove_small_components,
)
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.filters import upsample_volume
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix, with_arrays
from lungcad_core.learning.networks import (
    Convolution,
    UNet,
    apply_lung_window,
    apply_tissue_window,
    get_device,
    prepare_3d_for_inference,
    shuffle_voxels,
    stack_channels,
)
from lungcad_core.progress import Progress

SPACING_MM = 4.0
SHAPE_MULTIPLE = 16
AIR_THRESHOLD_HU = -400
DARK_CHANNELS = slice(0, 3)
"""Logits for voxels below AIR_THRESHOLD_HU: background, aerated lung, pleural air."""
DENSE_CHANNELS = slice(3, 7)
"""Logits for the other voxels: background, a vessel or septum in aerated lung, airless lung, pleural fluid."""
LEFT_CHANNEL = 7
CHANNEL_COUNT = 8
MIN_COMPONENT_FRACTION = 0.03
MIN_COMPONENT_CELLS = 50
MIN_LUNG_HU = -940
AIRLESS_CHANNEL = 5
FLUID_CHANNEL = 6
MIN_FLUID_CELLS = 150
"""About 10 ml."""
WATER_RANGE_HU = (-15, 20)
"""Tumour and collapsed lung are denser than this."""


class ChestNetwork(nn.Module):
    """Maps HU [batch, slice, row, column] at SPACING_MM to CHANNEL_COUNT logits for each cell.

    The logits are conditional on a voxel's density, so the scan's own voxels draw every air-tissue boundary.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stem = Convolution(4, 24, 2, dims=3)
        self.unet = UNet(24, 8 * CHANNEL_COUNT, (24, 32, 48, 64), dims=3, depth=1)

    def forward(self, hu: Tensor) -> Tensor:
        fluid_window = ((hu - 20) / 40).clamp_(-2, 2)
        air_window = ((hu + 900) / 50).clamp_(-2, 0)
        images = stack_channels([apply_lung_window(hu), apply_tissue_window(hu), fluid_window, air_window])
        return shuffle_voxels(self.unet(self.stem(images.to(self.unet.last.weight))))


class ChestModel:
    """The chest network. Single slices and small crops go to a slice model, which labels only the lungs."""

    def __init__(self, card: ModelCard, network: ChestNetwork, slice_model: SliceModel) -> None:
        self.card = card
        self.network = prepare_3d_for_inference(network, slice_model.device)
        self.slice_model = slice_model

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> ChestModel:
        slice_model = SliceModel.from_arrays(card, select_by_prefix("slices", arrays), device)
        return cls(card, with_arrays(ChestNetwork(), select_by_prefix("chest", arrays)), slice_model)

    def has_compartments(self, axial: Scan) -> bool:
        return is_chest_volume(axial)

    @torch.inference_mode()
    def predict_codes(self, axial: Scan, all_lung: bool) -> tuple[Box, np.ndarray, np.ndarray] | None:
        """Return the box of cells around the thorax and `_encode_classes` of it, or None if there is no thorax."""
        hu = _create_grid(axial).downsample(axial.hu, get_device(self.network))
        logits = self.network(hu[None])[0]
        host_hu = hu.cpu().numpy()
        region = np.ones(hu.shape, bool) if all_lung else _find_thorax(logits, host_hu)
        if not region.any():
            return None
        box = find_bounding_box(region)
        logits = _extend_fluid(logits[:, *box], host_hu[box], region[box])
        return box, *_encode_classes(logits, region[box], all_lung)

    def segment(
        self, axial: Scan, given: np.ndarray | None, lungs: np.ndarray, compartments: np.ndarray, progress: Progress
    ) -> None:
        if not is_chest_volume(axial):
            self.slice_model.segment(axial, given, lungs, compartments, progress)
            return
        progress(0, "Finding the lungs")
        if (prediction := self.predict_codes(axial, given is not None)) is None:
            return
        progress(0.7, "Finding the lungs")
        box, dark_codes, dense_codes = prediction
        grid = _create_grid(axial).part(box)
        code_slices = zip(grid.iter_label_slices(dark_codes), grid.iter_label_slices(dense_codes), strict=True)
        for index, (dark_code, dense_code) in enumerate(code_slices):
            is_dark = (axial.hu[grid.box][index] < AIR_THRESHOLD_HU).view(np.uint8)
            # Selects by arithmetic, which wraps around in uint8 and is several times faster than np.where.
            code = dense_code + is_dark * (dark_code - dense_code)
            if given is not None:
                code *= given[grid.box][index]
            lungs[grid.box][index] = code // 16
            compartments[grid.box][index] = code & 15


def _create_grid(axial: Scan) -> VolumeGrid:
    return VolumeGrid.from_scan(axial, SPACING_MM, multiple=SHAPE_MULTIPLE)


def _find_thorax(logits: Tensor, hu: np.ndarray) -> np.ndarray:
    """Return the cells in or beside the lungs and pleural spaces, without components that have little tissue."""
    is_dark = hu < AIR_THRESHOLD_HU
    dark_classes, dense_classes = (_find_argmax(logits[channels]) for channels in (DARK_CHANNELS, DENSE_CHANNELS))
    thorax = is_dark & (dark_classes > 0) | ~is_dark & (dense_classes > 0)
    # Air around the patient and in the table lies outside the body. The opening detaches the table from it.
    body = fill_spans(keep_largest_component(open_mask(~is_dark, 1)), axis=2)
    is_seed = thorax & body & (hu > MIN_LUNG_HU)
    tissue = remove_small_components(is_seed, MIN_COMPONENT_CELLS, MIN_COMPONENT_FRACTION)
    components, count = ndimage.label(thorax)
    is_kept = np.bincount(components[tissue], minlength=count + 1) > 0
    return dilate_mask(is_kept[components], 2)


def _extend_fluid(logits: Tensor, hu: np.ndarray, region: np.ndarray) -> Tensor:
    """Return `logits` in which airless lung is fluid wherever it joins an effusion and has the density of water.

    The network finds an effusion by its shape. Its border with airless lung shows only as a difference in density.
    """
    channels = _find_argmax(logits[DENSE_CHANNELS]) + DENSE_CHANNELS.start
    fluid = remove_small_components(region & (channels == FLUID_CHANNEL) & (hu > AIR_THRESHOLD_HU), MIN_FLUID_CELLS)
    if not fluid.any():
        return logits
    is_water = (hu > WATER_RANGE_HU[0]) & (hu < WATER_RANGE_HU[1])
    extension = ndimage.binary_propagation(fluid, mask=is_water & (channels == AIRLESS_CHANNEL)) & ~fluid
    exchanged = logits.clone()
    exchanged[[AIRLESS_CHANNEL, FLUID_CHANNEL]] = logits[[FLUID_CHANNEL, AIRLESS_CHANNEL]]
    return torch.where(torch.from_numpy(extension).to(logits.device), exchanged, logits)


def _encode_classes(logits: Tensor, region: np.ndarray, all_lung: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of dark and of dense voxels on a finer grid: 16 × the `lungs` label + the compartment label."""
    logits = upsample_volume(logits)
    side = 1 + (logits[LEFT_CHANNEL] > 0).cpu().numpy().view(np.uint8)
    if all_lung:
        return 16 * side, 16 * side
    side *= region.repeat(2, 2).repeat(2, 1).repeat(2, 0)
    dark_classes, dense_classes = (_find_argmax(logits[channels]) for channels in (DARK_CHANNELS, DENSE_CHANNELS))

    def encode_compartment(mask: np.ndarray, label: int) -> np.ndarray:
        return (mask & (side > 0)) * (label + side * (1 << SIDE_SHIFT))

    dark_codes = 16 * side * (dark_classes == 1) + encode_compartment(dark_classes == 2, PLEURAL_AIR)
    dense_codes = 16 * side * ((dense_classes == 1) | (dense_classes == 2))
    dense_codes += encode_compartment(dense_classes == 2, AIRLESS_LUNG)
    dense_codes += encode_compartment(dense_classes == 3, PLEURAL_FLUID)
    return dark_codes, dense_codes


def _find_argmax(logits: Tensor) -> np.ndarray:
    """`argmax` over the first axis, as uint8. For so few classes, torch's and numpy's are several times slower."""
    maximum, *others = logits.cpu().numpy()
    classes = np.zeros(maximum.shape, np.uint8)
    for index, values in enumerate(others, 1):
        classes = np.maximum(classes, (values > maximum).view(np.uint8) * np.uint8(index))
        maximum = np.maximum(maximum, values)
    return classes
