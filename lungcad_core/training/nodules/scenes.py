"""Random lesions to train on: real ones in their own surroundings, and synthetic ones pasted into whole scans.

A scene is a function of position, with its lesion near the origin, so it can be rendered on any number of grids.
Scalar parameters have the shape [batch, 1, 1, 1].
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.simulation.random_fields import RandomSource
from lungcad_core.training.nodules.atlas import Atlas, Grid

LUNG_HU = -850.0
TISSUE_HU = 40.0
MALIGNANCY_PER_LOG_DIAMETER = 1.3
"""How the readers' mean rating rises with size; a lesion's rating follows its zoom at this rate."""
INDETERMINATE_DIAMETER_MM = 9.5
SUBSOLID_BELOW_TEXTURE = 3.5
TUMOUR_SAMPLING_WEIGHT = 5.0


def repeat_examples(batch: Any, count: int) -> Any:
    """Return a dataclass of tensors with the whole batch repeated `count` times."""
    if isinstance(batch, Tensor):
        return torch.cat([batch] * count)
    return replace(batch, **{name: repeat_examples(value, count) for name, value in vars(batch).items()})


def draw_normal(random: RandomSource, *shape: int) -> Tensor:
    return torch.randn((random.batch_size, *shape), generator=random.generator, device=random.device)


def draw_axes(random: RandomSource) -> Tensor:
    """Return [batch, 3, 3]: any rotation about the body's axis, mirrored, stretched and tilted."""
    angle = random.uniform(0, math.tau).flatten()
    tilt = draw_normal(random) * torch.where(random.bernoulli(0.1), 1.5, 0.1).flatten()
    zero = torch.zeros_like(angle)
    ones = torch.ones_like(angle)
    about_slices = torch.stack([ones, zero, zero, zero, angle.cos(), -angle.sin(), zero, angle.sin(), angle.cos()], 1)
    about_columns = torch.stack([tilt.cos(), -tilt.sin(), zero, tilt.sin(), tilt.cos(), zero, zero, zero, ones], 1)
    scale = torch.where(draw_normal(random, 1, 3) > 0, 1, -1) * (0.06 * draw_normal(random, 1, 3)).exp()
    return about_slices.view(-1, 3, 3) @ about_columns.view(-1, 3, 3) * scale


@dataclass(frozen=True)
class Placement:
    """Maps a scene to source `index`: the origin to `centre_mm`, and its axes to the columns of `axes`."""

    index: Tensor
    centre_mm: Tensor
    axes: Tensor

    def locate_cells(self, grid: Grid) -> Tensor:
        return grid.transform_cells(self.axes, self.centre_mm)


@dataclass(frozen=True)
class Targets:
    """What is known of each scene's lesion before it is rendered."""

    is_lesion: Tensor
    has_mask: Tensor
    diameter_mm: Tensor
    weight: Tensor
    """Lower where few readers accepted the nodule."""
    ratings: Tensor
    """[batch, 4], as in `Atlas.ratings`."""
    rating_weights: Tensor
    patient_group: Tensor


@dataclass(frozen=True)
class PastedScenes:
    """A shape, from a donor nodule or an ellipsoid, drawn into a background."""

    background: Placement
    donor: Placement
    zoom: Tensor
    radius_mm: Tensor
    has_donor_shape: Tensor
    has_donor_texture: Tensor
    ellipsoid_axes: Tensor
    wave_vectors: Tensor
    """[batch, 4, 3]: three waves deform the shape, and the fourth varies its density."""
    wave_phases: Tensor
    wave_amplitude_mm: Tensor
    roughness: Tensor
    edge_softness: Tensor
    density: Tensor
    """1 for a solid lesion, less for ground glass."""
    tissue_hu: Tensor
    tissue_noise_hu: Tensor
    core_centre_mm: Tensor
    core_radius_mm: Tensor
    core_hu: Tensor
    """The core is a solid part, a cavity, calcium, fat or necrosis."""
    neighbour_direction: Tensor
    neighbour_radius_mm: Tensor
    collapse_slope: Tensor
    """Of a cone of airless lung that extends from the lesion along `neighbour_direction`; 0 for none."""
    collapse_hu: Tensor
    crosses_pleura: Tensor
    has_plain_background: Tensor

    def render_patches(self, atlas: Atlas, grid: Grid, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the HU and the lesion's soft mask."""
        background = atlas.sample_points(self.background.index, self.background.locate_cells(grid), grid.step_mm)
        hu = torch.where(self.has_plain_background, LUNG_HU, background.hu)
        lung = torch.where(self.has_plain_background, 1, (2 * background.lung).clamp(max=1))
        # The lung mask stops short of the pleura. Left unfilled, that dark line would reveal a pasted mass.
        pleural_rim = (functional.max_pool2d(lung, 5, 1, 2) > 0) * (hu < -130).float()
        waves = grid.transform_cells(self.wave_vectors, self.wave_phases).sin()
        ripples = self.roughness[:, None] * (7 * waves[:, 1:] + 5 * waves[:, :3]).sin()
        deformation_mm = self.wave_amplitude_mm[:, None] * (waves[:, :3] + ripples)
        donor_points = self.donor.locate_cells(grid) + deformation_mm / self.zoom[:, None]
        donor = atlas.sample_points(self.donor.index, donor_points, torch.zeros_like(grid.step_mm))
        edge_mm = self.edge_softness * grid.step_mm.clamp(min=1.1)

        def draw_ball(offsets_mm: Tensor, radius_mm: Tensor) -> Tensor:
            distance_mm = offsets_mm.square().sum(1).sqrt()
            return ((radius_mm - distance_mm) / edge_mm + 0.5).clamp(0, 1) * (radius_mm > 0)

        points = grid.transform_cells(self.ellipsoid_axes, torch.zeros_like(self.core_centre_mm)) + deformation_mm
        donor_shape = ((donor.mask - 0.5) * (1.3 * self.zoom / edge_mm).clamp(min=1) + 0.5).clamp(0, 1)
        shape = torch.where(self.has_donor_shape, donor_shape, draw_ball(points, self.radius_mm))
        allowed = torch.where(self.crosses_pleura, (hu < 250).float(), lung)
        noise = torch.randn(hu.shape, generator=generator, device=hu.device) * (1 / grid.step_mm).clamp(max=1)
        tissue_hu = self.tissue_hu + self.tissue_noise_hu * (noise + 0.7 * waves[:, 3])

        direction = self.neighbour_direction[:, :, None, None, None]
        along_mm = (points * direction).sum(1)
        across_mm = (points.square().sum(1) - along_mm.square()).clamp(min=0).sqrt()
        cone = ((0.5 * self.radius_mm + self.collapse_slope * along_mm - across_mm) / edge_mm).clamp(0, 1)
        cone = (
            cone
            * lung.maximum(pleural_rim)
            * ((self.collapse_slope > 0) & (along_mm > 0) & (along_mm < self.radius_mm + 70))
        )
        hu = hu.lerp(tissue_hu + self.collapse_hu, cone * (0.55 + 0.45 * (hu + 1000) / 100).clamp(0, 1))
        neighbour_centre = direction * 0.95 * (self.radius_mm + self.neighbour_radius_mm)[:, None]
        hu = hu.lerp(tissue_hu, lung * draw_ball(points - neighbour_centre, self.neighbour_radius_mm))

        halo = (3 * functional.avg_pool2d(donor.mask, 3, 1, 1)).clamp(max=1)
        texture = ((donor.hu - LUNG_HU) / (TISSUE_HU - LUNG_HU)).clamp(0, 1) * halo
        mottling = 0.25 * waves[:, 3] * waves[:, 0] * (self.density < 1)
        fill = torch.where(self.has_donor_texture, texture, shape * self.density * (1 + mottling))
        hu = hu.lerp(tissue_hu, fill * allowed.maximum(pleural_rim))
        core = draw_ball(points - self.core_centre_mm[:, :, None, None, None], self.core_radius_mm)
        hu = hu.lerp(self.core_hu + self.tissue_noise_hu * noise, core * shape * allowed)
        return hu, torch.where(self.has_donor_texture, donor.mask, shape) * allowed


class SceneSampler:
    def __init__(self, atlas: Atlas) -> None:
        self.atlas = atlas
        is_nodule = atlas.select_kind("block") | atlas.is_cube
        is_subsolid = atlas.ratings[:, 2] < SUBSOLID_BELOW_TEXTURE
        # Large nodules are scarce, and large ground-glass nodules most of all.
        size_weights = torch.where(is_subsolid, 2 * (atlas.diameter_mm / 8) ** 0.8, (atlas.diameter_mm / 8) ** 0.3)
        reader_weights = torch.where(atlas.reader_count >= 3, 1, 0.17 * atlas.reader_count)
        nodule_weights = is_nodule * size_weights * reader_weights
        is_tumour = atlas.select_kind("scan") & (atlas.reader_count > 0) & (atlas.diameter_mm > 10)
        self.lesion_weights = nodule_weights + TUMOUR_SAMPLING_WEIGHT * is_tumour
        self.texture_donor_weights = nodule_weights
        self.shape_donor_weights = nodule_weights * atlas.diameter_mm.clamp(max=18) ** 3

    def draw_real(self, random: RandomSource) -> tuple[Placement, Targets]:
        index = random.draw_weighted(self.lesion_weights)
        is_subsolid = self.atlas.ratings[index, 2] < SUBSOLID_BELOW_TEXTURE
        log_zoom = 0.12 * draw_normal(random) + is_subsolid * random.uniform(-0.4, 0.6).flatten().clamp(min=0)
        return self._create_placement(random, index, log_zoom.exp())

    def draw_pasted(self, random: RandomSource) -> tuple[PastedScenes, Targets]:
        """Copied nodules, solid lesions up to a whole lobe, ground glass and, as negatives, straight vessels."""
        kind = random.uniform()
        is_copy = kind < 0.22
        is_ground_glass = (kind >= 0.22) & (kind < 0.45)
        is_tube = kind >= 0.88
        is_solid = ~(is_copy | is_ground_glass | is_tube)
        has_donor_shape = (is_copy | random.bernoulli(0.65)) & ~is_tube

        copy_index = random.draw_weighted(self.texture_donor_weights)
        index = torch.where(is_copy.flatten(), copy_index, random.draw_weighted(self.shape_donor_weights))
        donor_diameter_mm = self.atlas.diameter_mm[index].view_as(kind)
        diameter_mm = torch.where(random.bernoulli(0.72), random.log_uniform(20, 150), random.log_uniform(5, 25))
        diameter_mm = torch.where(is_ground_glass, random.log_uniform(9, 55), diameter_mm)
        diameter_mm = torch.where(is_copy, donor_diameter_mm * random.log_uniform(0.8, 2.2), diameter_mm)
        diameter_mm = torch.where(is_tube, random.log_uniform(3, 14), diameter_mm)
        radius_mm = diameter_mm / 2
        zoom = diameter_mm / donor_diameter_mm
        donor, targets = self._create_placement(random, index, zoom.flatten())

        core_kind = random.uniform()
        has_solid_part = is_ground_glass & (core_kind < 0.45)
        has_cavity = is_solid & (core_kind < 0.13) & (diameter_mm > 12)
        has_calcium = is_solid & (core_kind > 0.75) & (diameter_mm < 20)
        has_soft_core = is_solid & (core_kind > 0.13) & (core_kind < 0.22) & (diameter_mm > 12)
        core_fraction = torch.where(has_calcium, random.uniform(0.45, 1.5), random.uniform(0.25, 0.75))
        core_fraction = core_fraction * torch.where(has_donor_shape & ~has_calcium, 0.8, 1)
        core_hu = torch.where(has_solid_part, random.uniform(-120, 60), random.uniform(-100, 10))
        core_hu = torch.where(has_cavity, random.uniform(-1000, -880), core_hu)
        core_hu = torch.where(has_calcium, random.uniform(350, 1200), core_hu)
        density = torch.where(is_ground_glass, random.uniform(0.1, 0.45), 1)

        ellipsoid_axes = draw_axes(random)
        tube_direction = functional.normalize(draw_normal(random, 3, 1), dim=1)
        projection = tube_direction * (tube_direction * ellipsoid_axes).sum(1, keepdim=True)
        points = self.atlas.lung_points[random.draw_indices(len(self.atlas.lung_points))]
        background = Placement(points[:, 0].long(), points[:, 1:], draw_axes(random))
        is_mass = is_solid & (diameter_mm > 25)
        scenes = PastedScenes(
            background=background,
            donor=donor,
            zoom=zoom,
            radius_mm=radius_mm,
            has_donor_shape=has_donor_shape,
            has_donor_texture=is_copy,
            ellipsoid_axes=ellipsoid_axes - is_tube[:, 0] * projection,
            wave_vectors=draw_normal(random, 4, 3) * (random.uniform(1, 3.5) / radius_mm)[:, 0],
            wave_phases=math.tau * draw_normal(random, 4),
            wave_amplitude_mm=radius_mm * random.uniform(-0.06, 0.14).clamp(min=0) * ~is_copy,
            roughness=random.uniform(0, 0.8),
            edge_softness=random.log_uniform(1, 2.5),
            density=density,
            tissue_hu=random.uniform(-10, 80) - random.bernoulli(0.15) * random.uniform(0, 130),
            tissue_noise_hu=random.uniform(3, 25),
            core_centre_mm=draw_normal(random, 3) * (0.25 * radius_mm * (0.8 - core_fraction)).view(-1, 1),
            core_radius_mm=core_fraction * radius_mm * (has_solid_part | has_cavity | has_calcium | has_soft_core),
            core_hu=core_hu,
            neighbour_direction=functional.normalize(draw_normal(random, 3), dim=1),
            neighbour_radius_mm=radius_mm * random.uniform(0.5, 1.2) * (random.bernoulli(0.2) & is_solid & ~is_mass),
            collapse_slope=random.uniform(0.1, 0.6) * (random.bernoulli(0.2) & is_mass),
            collapse_hu=random.uniform(-120, 60),
            crosses_pleura=random.bernoulli(0.25) & is_mass,
            has_plain_background=random.bernoulli(torch.where(is_tube, 0.4, 0.07)),
        )

        malignancy = 3 + MALIGNANCY_PER_LOG_DIAMETER * (diameter_mm / INDETERMINATE_DIAMETER_MM).log()
        texture = torch.where(has_solid_part, 2.7 + core_fraction, torch.where(is_ground_glass, 0.8 + 2 * density, 5))
        ratings = [torch.where(has_calcium, 1.3, malignancy), torch.where(has_calcium, 3, 6), texture, kind * 0 + 1]
        rating_weights = [
            0.3 * is_solid + 0.1 * is_ground_glass,
            0.5 * ~is_tube,
            0.5 * ~is_tube,
            0.3 * ~has_donor_shape,
        ]
        is_copy = is_copy.view(-1, 1)
        return scenes, replace(
            targets,
            is_lesion=~is_tube.flatten(),
            has_mask=~is_tube.flatten(),
            weight=torch.where(is_copy[:, 0], targets.weight, 1),
            ratings=torch.where(is_copy, targets.ratings, torch.stack(ratings, 1).flatten(1)),
            rating_weights=torch.where(is_copy, targets.rating_weights / 2, torch.stack(rating_weights, 1).flatten(1)),
        )

    def _create_placement(self, random: RandomSource, index: Tensor, zoom: Tensor) -> tuple[Placement, Targets]:
        atlas = self.atlas
        ratings = atlas.ratings[index]
        ratings[:, 0] += MALIGNANCY_PER_LOG_DIAMETER * zoom.log()
        reader_count = atlas.reader_count[index]
        rating_weights = (atlas.has_ratings[index] * reader_count.clamp(max=4) / 4)[:, None].repeat(1, 4)
        # Cubes saturate at 300 HU, which hides calcium.
        rating_weights[:, 1] *= ~atlas.is_cube[index]
        rating_weights[:, 0] *= ~atlas.is_cube[index] | (ratings[:, 1] > 5)
        targets = Targets(
            is_lesion=torch.ones_like(index, dtype=torch.bool),
            has_mask=atlas.has_mask[index],
            diameter_mm=atlas.diameter_mm[index] * zoom,
            weight=(reader_count + 1).clamp(max=4) / 4,
            ratings=ratings,
            rating_weights=rating_weights,
            patient_group=atlas.patient_group[index],
        )
        return Placement(index, atlas.centre_mm[index], draw_axes(random) / zoom[:, None, None]), targets
