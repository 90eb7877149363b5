"""A batch of chests in which the pleural cavities' contents can be replaced, with the matching labels.

The contents and the chest wall are separate images until `render_hu` mixes them. Painting the mixed image would leave
a dark seam at the pleura, which a network would learn in place of the anatomy.
"""

import torch
from torch import Tensor

from lungcad_core.learning.filters import blur_volume
from lungcad_core.simulation.disease import estimate_depth_mm
from lungcad_core.simulation.random_fields import Grain, RandomSource

AERATED_HU = -820
CAVITY_BLUR_MM = 15


class Thorax:
    """All tensors are [batch, slice, row, column], along the superior, posterior and left axes.

    `cavity` is the fraction of each voxel inside a pleural cavity, and `left_cavity` the fraction in the left one.
    The attributes `airless`, `fluid` and `pleural_air` are fractions of the cavity's contents.
    """

    def __init__(
        self, hu: Tensor, cavity: Tensor, left_cavity: Tensor, airless: Tensor, spacing_mm: float, random: RandomSource
    ) -> None:
        self.random = random
        self.spacing_mm = spacing_mm
        self.hu = hu
        self.cavity = cavity
        self.airless = (airless / cavity.clamp(min=0.01)).clamp(max=1)
        self.fluid = torch.zeros_like(hu)
        self.pleural_air = torch.zeros_like(hu)
        self.depth_mm = estimate_depth_mm(cavity > 0.5, (spacing_mm,) * 3)
        self.positions_mm = torch.meshgrid(
            *((torch.arange(size, device=hu.device) - size / 2) * spacing_mm for size in hu.shape[1:]), indexing="ij"
        )

        right_density = self.blur(cavity - left_cavity, CAVITY_BLUR_MM)
        left_density = self.blur(left_cavity, CAVITY_BLUR_MM)
        self.is_left = torch.where(cavity > 0.01, 2 * left_cavity > cavity, left_density > right_density)
        self.centrality = torch.where(self.is_left, left_density, right_density)
        """About 0.5 on a flat pleural surface, lower in a recess, and 1 deep in the lung."""

        is_pure = (self.depth_mm > spacing_mm) | (self.airless > 0.3)
        self.contents_hu = torch.where(is_pure, hu, hu.clamp(max=AERATED_HU))
        self._original_contents_hu = self.contents_hu
        self.wall_hu = self._extend_wall()
        self.tissue_noise_hu = random.log_uniform(2, 16) * self.draw_field((1.5, 3.5)) + 3 * self.draw_field((15, 40))

    def render_hu(self) -> Tensor:
        """Return the image. Where the contents have not become dense, the scan's own pleural surface is kept."""
        change_hu = self.contents_hu - self._original_contents_hu
        seamless_hu = self.wall_hu.lerp(self._original_contents_hu, self.cavity)
        return self.hu.lerp(seamless_hu, ((change_hu - 150) / 300).clamp(0, 1)) + self.cavity * change_hu

    def fill_with_tissue(self, amount: Tensor, tissue_hu: Tensor) -> None:
        """Make the fraction `amount` of the contents airless lung or tumour."""
        self.contents_hu = self.contents_hu.lerp(tissue_hu, amount)
        self.airless = self.airless + amount * (1 - self.airless)
        self.fluid = self.fluid * (1 - amount)
        self.pleural_air = self.pleural_air * (1 - amount)

    def displace_lung(self, amount: Tensor, hu: Tensor) -> None:
        """Replace the fraction `amount` of the contents. The caller adds it to `fluid` or `pleural_air`."""
        self.contents_hu = self.contents_hu.lerp(hu, amount)
        self.airless = self.airless * (1 - amount)
        self.fluid = self.fluid * (1 - amount)

    def find_hilum_mm(self, side_mask: Tensor) -> list[Tensor]:
        """Return the deepest concavity of the cavity in `side_mask`."""
        return self.find_maximum_mm(self.centrality * side_mask * (self.depth_mm < -self.spacing_mm))

    def find_maximum_mm(self, score: Tensor) -> list[Tensor]:
        """Return the three coordinates of each example's highest `score`, each with shape [batch, 1, 1, 1]."""
        indices = score.flatten(1).argmax(1)
        _, row_count, column_count = shape = score.shape[1:]
        voxel = indices // (row_count * column_count), indices // column_count % row_count, indices % column_count
        return [
            (index - size / 2).view(-1, 1, 1, 1) * self.spacing_mm for index, size in zip(voxel, shape, strict=True)
        ]

    def draw_point_mm(self, mask: Tensor) -> list[Tensor]:
        """Return a uniformly random voxel of `mask`, as `find_maximum_mm` does."""
        return self.find_maximum_mm(mask * torch.rand(mask.shape, generator=self.random.generator, device=mask.device))

    def get_offsets_mm(self, point_mm: list[Tensor]) -> list[Tensor]:
        return [positions - coordinate for positions, coordinate in zip(self.positions_mm, point_mm, strict=True)]

    def draw_side_mask(self) -> Tensor:
        return self.is_left == self.random.bernoulli(0.5)

    def draw_field(self, grain_mm: Grain) -> Tensor:
        return self.random.smooth_field(self.hu.shape[1:], (self.spacing_mm,) * 3, grain_mm)

    def blur(self, values: Tensor, sigma_mm: float) -> Tensor:
        return blur_volume(values, sigma_mm / self.spacing_mm)

    def to_fraction(self, distance_mm: Tensor) -> Tensor:
        """Return the fraction of each voxel on the positive side of a surface, from the signed distance to it."""
        return (distance_mm / self.spacing_mm + 0.5).clamp(0, 1)

    def _extend_wall(self) -> Tensor:
        """Return `hu` with the voxels that contain any lung replaced by the tissue just outside them."""
        # A wide margin also removes the partial volume of thick slices; a narrow one keeps the extrapleural fat.
        is_beyond_margin = self.depth_mm < -self.random.uniform(0.55, 1.8) * self.spacing_mm
        is_tissue = (is_beyond_margin & (self.hu > -140)).float()
        nearby_hu = self.blur(is_tissue * self.hu.clamp(max=130), 2.2) / (self.blur(is_tissue, 2.2) + 1e-8)
        is_near = ~is_beyond_margin | (self.depth_mm > -2 * self.spacing_mm) & (self.hu < -130)
        is_mixed = (self.cavity > 0.01) | is_near & (self.hu > -600)
        return torch.where(is_mixed, self.hu.maximum(nearby_hu), self.hu)


def compute_length(offsets_mm: list[Tensor]) -> Tensor:
    superior, posterior, left = offsets_mm
    return torch.hypot(torch.hypot(superior, posterior), left)


def project_onto_random_direction(offsets_mm: list[Tensor], random: RandomSource) -> Tensor:
    """Return the component of `offsets_mm` along one random unit vector for each example."""
    direction = torch.randn((3, random.batch_size, 1, 1, 1), generator=random.generator, device=random.device)
    superior, posterior, left = direction / direction.norm(dim=0)
    return offsets_mm[0] * superior + offsets_mm[1] * posterior + offsets_mm[2] * left
