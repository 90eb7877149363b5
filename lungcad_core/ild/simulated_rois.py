"""ROI sets from two simulated scanners. They need no data, and prove nothing about patients."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lungcad_core.ild.rois import CONTEXT_SIZE, RoiSet
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.patterns import NORMAL, PATTERNS
from lungcad_core.simulation.disease import MAX_DEPTH_MM, paint_pattern
from lungcad_core.simulation.painter import TISSUE_HU
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.scanner import Acquisition, apply_acquisition, blur_in_plane
from lungcad_core.simulation.textures import TextureBank

SCANNERS = {
    "simulated A": Acquisition(sharpness=0.2, noise_hu=22, noise_sigma_mm=0.41),
    "simulated B": Acquisition(sharpness=1.6, noise_hu=50, noise_sigma_mm=0.33, offset_hu=12),
}
ROIS_PER_PATIENT = 5
ROIS_PER_TEXTURE_BLOCK = 4
TEXTURE_BLOCK_SHAPE = (2, 72, 72)
THICKNESS_MM = 1.0
CONTEXT_SHAPE = (1, CONTEXT_SIZE, CONTEXT_SIZE)
BACKGROUND_SPACING_MM = (THICKNESS_MM, 0.68, 0.68)


def simulated_rois(count: int = 1200, seed: int = 0) -> RoiSet:
    """`count` ROIs, shared evenly between scanners and patterns. A patient's five share pixel size and dose."""
    rng = np.random.default_rng(seed)
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    bank = create_roi_texture_bank(count, generator)
    columns = []
    for scanner_index, (scanner, acquisition) in enumerate(SCANNERS.items()):
        indices = np.arange((count + 1 - scanner_index) // 2)
        if not len(indices):
            continue
        label_values = rng.permutation(indices % len(PATTERNS)) + 1
        patient_indices = indices // ROIS_PER_PATIENT
        patient_parameters = rng.uniform((0.55, -900, 0.7), (0.8, -800, 1.3), (patient_indices[-1] + 1, 3))
        pixel_mm, parenchyma_hu, noise_factor = torch.from_numpy(patient_parameters[patient_indices].T).float()
        hu = paint_rois(_generate_normal_lung(parenchyma_hu, generator), pixel_mm, label_values, bank)
        patient_acquisition = replace(acquisition, noise_hu=acquisition.noise_hu * noise_factor)
        hu = apply_acquisition(hu, pixel_mm[:, None], patient_acquisition, generator)
        columns.append(
            (
                as_hu(hu.numpy()),
                patient_parameters[patient_indices][:, [0, 0]],
                np.array(PATTERNS)[label_values - 1],
                np.array([f"{scanner} {index}" for index in patient_indices]),
                np.full(len(indices), scanner),
            )
        )
    return RoiSet(*(np.concatenate(column) for column in zip(*columns, strict=True)))


def create_roi_texture_bank(roi_count: int, generator: torch.Generator) -> TextureBank:
    """Return a bank of thin blocks, with enough variety for `roi_count` ROIs of all patterns."""
    return TextureBank.generate(
        roi_count // (len(PATTERNS) * ROIS_PER_TEXTURE_BLOCK) + 4, generator, TEXTURE_BLOCK_SHAPE
    )


def paint_rois(contexts: Tensor, pixel_mm: Tensor, label_values: np.ndarray, bank: TextureBank) -> Tensor:
    """Return normal `contexts` [n, row, column], each with a patch of its pattern that covers the ROI."""
    painted = contexts.float().clone()
    offsets = torch.arange(CONTEXT_SIZE) - (CONTEXT_SIZE - 1) / 2
    radii = torch.hypot(offsets[:, None], offsets)
    # The simulator takes one spacing for a batch, so ROIs are grouped by pixel size, to 0.1 mm.
    groups = np.column_stack([label_values, pixel_mm.numpy().round(1)])
    for label_value, group_pixel_mm in np.unique(groups[label_values != NORMAL], axis=0).tolist():
        rows = torch.from_numpy((groups == (label_value, group_pixel_mm)).all(1))
        hu = painted[rows, None]
        spacing_mm = (THICKNESS_MM, group_pixel_mm, group_pixel_mm)
        random = RandomSource(bank.generator, len(hu))
        patch_radii = random.uniform(24, 60) + 4 * random.smooth_field(CONTEXT_SHAPE, spacing_mm, 12)
        amount = ((patch_radii - radii) / 6).clamp(0, 1)
        depth_mm = torch.full_like(hu, MAX_DEPTH_MM)
        painted[rows] = paint_pattern(hu, depth_mm, spacing_mm, bank, bank.generator, int(label_value), amount).hu[:, 0]
    return painted


def _generate_normal_lung(parenchyma_hu: Tensor, generator: torch.Generator) -> Tensor:
    """Return [n, row, column] of lung with small vessels, cut across and lengthwise."""
    random = RandomSource(generator, len(parenchyma_hu))

    def draw_field(grain_mm: float) -> Tensor:
        return random.smooth_field(CONTEXT_SHAPE, BACKGROUND_SPACING_MM, grain_mm)

    cross_sections = (draw_field(2) - 2.1).clamp(0, 0.8) + (2 * (draw_field(3.5) - 2.5)).clamp(0, 1)
    segments = (1.3 - 12 * draw_field(16).abs()).clamp(0, 1) * (draw_field(10) - 0.6).clamp(0, 0.7)
    vessels = blur_in_plane((cross_sections + segments).clamp(max=1), BACKGROUND_SPACING_MM, 0.45)
    background_hu = parenchyma_hu.view(-1, 1, 1, 1) + 7 * draw_field(2) + 8 * draw_field(15)
    return (background_hu + vessels * (TISSUE_HU - background_hu))[:, 0]
