"""Rendering scenes into training patches: several views of each lesion, each under its own simulated acquisition."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from lungcad_core.nodule.patch_network import CLICK_STEP_MM, PATCH_SHAPE, compute_moments, compute_step_mm
from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.simulation.scanner import (
    AcquisitionDistribution,
    apply_acquisition,
    sample_acquisition,
)
from lungcad_core.training.nodules.atlas import Atlas, Grid
from lungcad_core.training.nodules.scenes import (
    PastedScenes,
    Placement,
    SceneSampler,
    Targets,
    draw_axes,
    draw_normal,
    repeat_examples,
)

ACQUISITIONS = AcquisitionDistribution(
    kernel_probability=0.6,
    max_sharpness=2.5,
    noise_probability=0.55,
    max_noise_hu=55,
    thick_slice_probability=0.22,
    thickness_range_mm=(2, 5.5),
    clipping_probability=0.03,
)
VERY_THICK_PROBABILITY = 0.08
"""Of the simulated thick slices, this fraction is twice as thick again."""
TRUNCATION_PROBABILITY = 0.12
"""That a scan ends, or has a gap, at or near the lesion."""


@dataclass(frozen=True)
class Patches:
    hu: Tensor
    step_mm: Tensor
    is_imaged: Tensor


@dataclass(frozen=True)
class LesionViews:
    """Views of each scene, with the view as the outer index of each tensor.

    View 0 is centred, view 1 is nearly so, and view 2 is at a click.
    """

    patches: Patches
    mask: Tensor
    offset_mm: Tensor
    diameter_mm: Tensor
    targets: Targets
    """One row for each scene."""


def concatenate_batches[Batch](first: Batch, second: Batch) -> Batch:
    """Join two dataclasses of tensors along the batch."""
    names = [field.name for field in fields(first)]  # type: ignore[arg-type]
    return type(first)(*(torch.cat([getattr(first, name), getattr(second, name)]) for name in names))


class BatchRenderer:
    def __init__(self, atlas: Atlas, generator: torch.Generator) -> None:
        self.atlas = atlas
        self.generator = generator
        self.scenes = SceneSampler(atlas)

    def render_lesions(self, real_count: int, pasted_count: int) -> LesionViews:
        real, targets = self.scenes.draw_real(RandomSource(self.generator, real_count))
        pasted = None
        if len(self.atlas.lung_points):
            pasted, pasted_targets = self.scenes.draw_pasted(RandomSource(self.generator, pasted_count))
            targets = concatenate_batches(targets, pasted_targets)
        random = RandomSource(self.generator, len(targets.weight))
        limits_mm = self._draw_limits(random, targets.diameter_mm)

        # Pasting and truncation change a lesion's centre and size, so both are measured on a first rendering.
        step_mm = compute_step_mm(1.2 * targets.diameter_mm)
        origin_mm = torch.zeros((random.batch_size, 3), device=random.device)
        _, mask, is_imaged = self._render_views(real, pasted, origin_mm[None], step_mm[None], limits_mm)
        mask = mask * is_imaged[:, :, None, None]
        moments = compute_moments(mask, step_mm)
        has_mask = targets.has_mask & (mask.amax((1, 2, 3)) > 0.5)
        centre_mm = moments.offset_mm * has_mask[:, None]
        diameter_mm = torch.where(has_mask, moments.diameter_mm, targets.diameter_mm)
        click_mm = self._draw_click(random, mask, step_mm) * has_mask[:, None]

        centres_mm, steps_mm = self._draw_views(random, centre_mm, diameter_mm, click_mm)
        hu, mask, is_imaged = self._render_views(real, pasted, centres_mm, steps_mm, limits_mm)
        step_mm = steps_mm.flatten()
        return LesionViews(
            self._simulate_acquisition(hu, step_mm, is_imaged),
            mask,
            (centre_mm - centres_mm).flatten(0, 1),
            diameter_mm.repeat(len(steps_mm)),
            replace(targets, has_mask=has_mask),
        )

    def render_negatives(self, index: Tensor, position_mm: Tensor, step_mm: Tensor, offset_cells: Tensor) -> Patches:
        """Return augmented patches in which each position lies `offset_cells` from the centre."""
        random = RandomSource(self.generator, len(index))
        placement = Placement(index, position_mm, draw_axes(random))
        limits_mm = self._draw_limits(random, step_mm * random.uniform(5, 16).flatten())
        centre_mm = -offset_cells * step_mm[:, None]
        grid, is_imaged = self._create_grid(centre_mm, step_mm, limits_mm)
        hu = self.atlas.sample_points(index, placement.locate_cells(grid), step_mm, with_labels=False).hu
        return self._simulate_acquisition(hu, step_mm, is_imaged)

    def _draw_views(
        self, random: RandomSource, centre_mm: Tensor, diameter_mm: Tensor, click_mm: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the centres [view, batch, 3] and cell sizes [view, batch]."""
        steps_mm = [
            compute_step_mm(diameter_mm * (deviation * draw_normal(random)).exp()) for deviation in (0.06, 0.17, 0.45)
        ]
        cell_mm = steps_mm[0][:, None]
        centres_mm = [
            centre_mm + 0.3 * cell_mm * draw_normal(random, 3),
            centre_mm + random.uniform(0.3, 1.3).view(-1, 1) * cell_mm * draw_normal(random, 3),
        ]
        is_first_pass = random.bernoulli(0.65).flatten()
        steps_mm[2] = torch.where(is_first_pass, CLICK_STEP_MM, steps_mm[2])
        remaining = torch.where(is_first_pass[:, None], 1, random.uniform(0.2, 1).view(-1, 1))
        centres_mm.append(centre_mm.lerp(click_mm, remaining) + 0.7 * draw_normal(random, 3))
        return torch.stack(centres_mm), torch.stack(steps_mm)

    def _draw_click(self, random: RandomSource, mask: Tensor, step_mm: Tensor) -> Tensor:
        scores = torch.rand(mask.shape, generator=random.generator, device=random.device) * (mask > 0.4)
        flat_index = scores.flatten(1).argmax(1)
        _, row_count, column_count = PATCH_SHAPE
        cell = (
            flat_index // (row_count * column_count),
            flat_index // column_count % row_count,
            flat_index % column_count,
        )
        offsets = [index - (size - 1) / 2 for index, size in zip(cell, PATCH_SHAPE, strict=True)]
        return torch.stack(offsets, 1) * step_mm[:, None]

    def _draw_limits(self, random: RandomSource, diameter_mm: Tensor) -> Tensor:
        """Return [batch, 2]: how far the scan extends below and above each scene's origin."""
        is_truncated = random.bernoulli(TRUNCATION_PROBABILITY).flatten()
        limits_mm = [
            torch.where(
                is_truncated & random.bernoulli(0.75).flatten(),
                diameter_mm * random.uniform(0.1, 0.8).flatten() + random.uniform(0, 2).flatten(),
                1e4,
            )
            for _ in range(2)
        ]
        return torch.stack(limits_mm, 1)

    def _create_grid(self, centre_mm: Tensor, step_mm: Tensor, limits_mm: Tensor) -> tuple[Grid, Tensor]:
        """Return a grid that repeats the scan's end slices beyond `limits_mm`, and which planes are imaged."""
        grid = Grid.from_centres(PATCH_SHAPE, centre_mm, step_mm)
        slices, rows, columns = grid.coordinates
        clamped = slices.clamp(-limits_mm[:, :1], limits_mm[:, 1:])
        return Grid((clamped, rows, columns), grid.step_mm), (clamped - slices).abs() < 1

    def _render_views(
        self, real: Placement, pasted: PastedScenes | None, centres_mm: Tensor, steps_mm: Tensor, limits_mm: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the HU, mask and imaged planes of each view of the real scenes and then of the pasted ones."""
        view_count = len(steps_mm)

        def create_grid(scenes: slice) -> tuple[Grid, Tensor]:
            limits = limits_mm[scenes].repeat(view_count, 1)
            return self._create_grid(centres_mm[:, scenes].flatten(0, 1), steps_mm[:, scenes].flatten(), limits)

        real_count = len(real.index)
        grid, is_imaged = create_grid(slice(real_count))
        real = repeat_examples(real, view_count)
        sample = self.atlas.sample_points(real.index, real.locate_cells(grid), grid.step_mm)
        parts = [(sample.hu, sample.mask, is_imaged)]
        if pasted is not None:
            grid, is_imaged = create_grid(slice(real_count, None))
            pasted_hu, pasted_mask = repeat_examples(pasted, view_count).render_patches(
                self.atlas, grid, self.generator
            )
            parts.append((pasted_hu, pasted_mask, is_imaged))
        hu, mask, is_imaged = (
            torch.cat([part.unflatten(0, (view_count, -1)) for part in tensors], 1).flatten(0, 1)
            for tensors in zip(*parts, strict=True)
        )
        return hu, mask, is_imaged

    def _simulate_acquisition(self, hu: Tensor, step_mm: Tensor, is_imaged: Tensor) -> Patches:
        acquisition = sample_acquisition(len(hu), self.generator, ACQUISITIONS)
        factor = 1 + RandomSource(self.generator, len(hu)).bernoulli(VERY_THICK_PROBABILITY).flatten()
        acquisition = replace(
            acquisition,
            thickness_mm=acquisition.thickness_mm * factor,
            slice_step_mm=acquisition.slice_step_mm * factor,
        )
        return Patches(apply_acquisition(hu, step_mm[:, None], acquisition, self.generator), step_mm, is_imaged)
