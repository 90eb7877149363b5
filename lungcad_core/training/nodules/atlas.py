"""All training sources in one tensor on the training device, and batched trilinear sampling from it."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lungcad_core.nodule.patch_network import RATING_HEAD_COUNT
from lungcad_core.simulation.disease import DiseaseMix, estimate_depth_mm, simulate_disease
from lungcad_core.simulation.textures import TextureBank
from lungcad_core.training.nodules.sources import HU_PER_LEVEL, LUNG_BIT, MAX_LABEL, MIN_HU, Lesion, Source

OVERVIEW_FROM_STEP_MM = 3.2
POINTS_PER_SCAN = 4000
VESSEL_FROM_HU = -350
DISEASE_MIX = DiseaseMix(opacity=0.9, fibrosis=0.25, emphysema=0.15, haze=0.3, dense_fraction=0.5)
DISEASED_CROP_MM = (80, 130, 120)
NO_LESION = Lesion([0, 0, 0], 1, 0, False, None)


@dataclass(frozen=True)
class Grid:
    """The cell centres of a batch of patches, in millimetres along each patch's own axes."""

    coordinates: tuple[Tensor, Tensor, Tensor]
    """For slices, rows and columns: [batch, size]."""
    step_mm: Tensor
    """[batch, 1, 1, 1]."""

    @classmethod
    def from_centres(cls, shape: Sequence[int], centre_mm: Tensor, step_mm: Tensor) -> "Grid":
        slices, rows, columns = (
            centre[:, None] + step_mm.view(-1, 1) * (torch.arange(size, device=centre.device) - (size - 1) / 2)
            for size, centre in zip(shape, centre_mm.unbind(1), strict=True)
        )
        return cls((slices, rows, columns), step_mm.view(-1, 1, 1, 1))

    def transform_cells(self, matrix: Tensor, offset: Tensor) -> Tensor:
        """Return `matrix` [batch, n, 3] times each cell's position, plus `offset` [batch, n], as [batch, n, *shape]."""
        slices, rows, columns = (matrix[:, :, axis, None] * self.coordinates[axis][:, None] for axis in range(3))
        slices = slices + offset[:, :, None]
        return slices[:, :, :, None, None] + rows[:, :, None, :, None] + columns[:, :, None, None, :]


@dataclass(frozen=True)
class Sample:
    """Interpolated values, each [batch, slice, row, column]."""

    hu: Tensor
    mask: Tensor
    lung: Tensor


class Atlas:
    """Each tensor attribute but `voxels` has one row for each source."""

    def __init__(self, sources: Iterable[Source], generator: torch.Generator, diseased_copy_count: int = 0) -> None:
        """Also adds `diseased_copy_count` crops of each whole scan, with simulated disease and without a lesion."""
        self.device = generator.device
        self.sources = list(sources)
        volumes = self._upload_sources()
        real_count = len(volumes)
        scan_indices = [index for index, source in enumerate(self.sources) if source.kind == "scan"]
        bank = TextureBank.generate(4 * diseased_copy_count, generator) if diseased_copy_count else None
        rng = np.random.default_rng(generator.initial_seed())
        for index in scan_indices * diseased_copy_count:
            assert bank is not None
            source, volume = _crop_randomly(self.sources[index], volumes[index], rng)
            volumes.append(_paint_disease(volume, source.spacing_mm, bank, generator))
            self.sources.append(source)

        self.voxels = torch.cat([volume.flatten() for volume in volumes]).view(torch.int16)
        self.shape = self._create_table([volume.shape[:3] for volume in volumes], torch.long)
        self.start = self.shape.prod(1).cumsum(0) - self.shape.prod(1)
        self.spacing_mm = self._create_table([source.spacing_mm for source in self.sources])
        self.origin_mm = self._create_table([source.origin_mm for source in self.sources])
        self.extent_mm = (self.shape - 1) * self.spacing_mm
        self.is_simulated = torch.arange(len(volumes), device=self.device) >= real_count
        has_overview = self.select_kind("scan") & ~self.is_simulated
        self.coarse_index = torch.arange(len(volumes), device=self.device) + has_overview
        groups = [zlib.crc32(source.patient_id.encode()) % RATING_HEAD_COUNT for source in self.sources]
        self.patient_group = self._create_table(groups, torch.long)
        mark_count = max(len(source.marks) for source in self.sources)
        self.marks = self._create_table([np.resize(source.marks, (mark_count, 4)) for source in self.sources])

        lesions = [source.lesion or NO_LESION for source in self.sources]
        self.centre_mm = self._create_table([lesion.centre_mm for lesion in lesions])
        self.diameter_mm = self._create_table([lesion.diameter_mm for lesion in lesions])
        self.reader_count = self._create_table([lesion.reader_count for lesion in lesions])
        self.has_mask = self._create_table([lesion.has_mask for lesion in lesions], torch.bool)
        self.has_ratings = self._create_table([lesion.ratings is not None for lesion in lesions], torch.bool)
        self.ratings = self._create_table([lesion.ratings or [5, 6, 5, 1] for lesion in lesions])
        """The readers' mean malignancy, calcification, texture and spiculation."""
        self.is_cube = self.select_kind("cube")
        self.lung_points, self.vessel_points = self._find_points(volumes, generator)

    def select_kind(self, kind: str) -> Tensor:
        return self._create_table([source.kind == kind for source in self.sources], torch.bool)

    def sample_points(self, index: Tensor, points_mm: Tensor, step_mm: Tensor, with_labels: bool = True) -> Sample:
        """Interpolate source `index` [batch] at `points_mm` [batch, 3, slice, row, column].

        Beyond its edges a source is mirrored, without its lesion's mask.
        """
        index = torch.where(step_mm.flatten() >= OVERVIEW_FROM_STEP_MM, self.coarse_index[index], index)
        shape = self.shape[index]
        last = (shape - 1).view(-1, 3, 1, 1, 1)
        position = (points_mm - self.origin_mm[index].view(last.shape)) / self.spacing_mm[index].view(last.shape)
        mirrored = (last - (position.remainder(2 * last.clamp(min=1)) - last).abs()).clamp(min=0)
        is_inside = ((mirrored - position).abs() < 1).all(1)
        low = mirrored.long()
        fraction = mirrored - low
        strides = torch.stack([shape[:, 1] * shape[:, 2], shape[:, 2], torch.ones_like(index)], 1).view(last.shape)
        first = (low * strides).sum(1) + self.start[index].view(-1, 1, 1, 1)
        increments = ((low < last) * strides).unbind(1)

        def interpolate_axis(address: Tensor, axis: int) -> Tensor:
            if axis < 3:
                lower = interpolate_axis(address, axis + 1)
                return lower.lerp_(interpolate_axis(address + increments[axis], axis + 1), fraction[:, axis])
            levels, labels = self.voxels[address][..., None].view(torch.uint8).unbind(-1)
            channels = [levels, labels & MAX_LABEL, labels // LUNG_BIT] if with_labels else [levels]
            return torch.stack(channels).float()

        values = interpolate_axis(first, 0)
        hu = values[0] * HU_PER_LEVEL + MIN_HU
        if not with_labels:
            return Sample(hu, hu.new_zeros(()), hu.new_zeros(()))
        return Sample(hu, values[1] * is_inside / MAX_LABEL, values[2])

    def _upload_sources(self) -> list[Tensor]:
        """Return each source as uint8 [slice, row, column, 2]: the level and the label of each voxel."""
        levels = torch.from_numpy(np.concatenate([source.levels.ravel() for source in self.sources]))
        labels = torch.from_numpy(np.concatenate([source.labels.ravel() for source in self.sources]))
        voxels = torch.stack([levels.to(self.device), labels.to(self.device)], -1)
        parts = voxels.split([source.levels.size for source in self.sources])
        return [part.view(*source.levels.shape, 2) for part, source in zip(parts, self.sources, strict=True)]

    def _create_table(self, rows: list, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(np.array(rows)).to(self.device, dtype)

    def _find_points(self, volumes: list[Tensor], generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return random points in the lungs of whole scans, and in their vessels, as rows of source and position."""
        lung_points = [torch.zeros((0, 4), device=self.device)]
        vessel_points = lung_points.copy()
        for index in self.select_kind("scan").nonzero().flatten().tolist():
            levels, labels = volumes[index].unbind(-1)
            lung = labels == LUNG_BIT
            vessels = lung & (levels > (VESSEL_FROM_HU - MIN_HU) // HU_PER_LEVEL)
            is_real = not self.is_simulated[index]
            for points, mask in ((lung_points, lung), (vessel_points, vessels)):
                voxels = mask.nonzero()
                count = min(POINTS_PER_SCAN if is_real else POINTS_PER_SCAN // 8, len(voxels))
                chosen = voxels[torch.randint(max(len(voxels), 1), (count,), generator=generator, device=self.device)]
                positions_mm = self.origin_mm[index] + chosen * self.spacing_mm[index]
                points.append(torch.nn.functional.pad(positions_mm, (1, 0), value=index))
        return torch.cat(lung_points), torch.cat(vessel_points)


def _crop_randomly(source: Source, volume: Tensor, rng: np.random.Generator) -> tuple[Source, Tensor]:
    """Return a box of DISEASED_CROP_MM. Only the tensor is cropped; the source has the box's origin."""
    shape = np.array(volume.shape[:3])
    size = np.minimum(np.divide(DISEASED_CROP_MM, source.spacing_mm).astype(int), shape)
    start = (rng.beta([3, 2, 0.5], [3, 2, 0.5]) * (shape - size)).astype(int)
    origin_mm = (source.origin_mm + start * source.spacing_mm).tolist()
    return replace(source, origin_mm=origin_mm, lesion=None), volume[*map(slice, start, start + size)]


def _paint_disease(volume: Tensor, spacing_mm: list[float], bank: TextureBank, generator: torch.Generator) -> Tensor:
    levels, labels = volume[None].unbind(-1)
    depth_mm = estimate_depth_mm(labels >= LUNG_BIT, spacing_mm)
    hu = simulate_disease(levels.float() * HU_PER_LEVEL + MIN_HU, depth_mm, spacing_mm, bank, generator, DISEASE_MIX).hu
    painted = ((hu - MIN_HU) / HU_PER_LEVEL).round().clamp(0, 255).to(torch.uint8)
    return torch.stack([painted, labels], -1)[0]
