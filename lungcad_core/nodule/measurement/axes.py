"""The diameters of a segmented nodule."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.morphology import erode_mask, keep_largest_component
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.nodule.result import MASS_ABOVE_MM

SOLID_ABOVE_HU = -300
WALL_ABOVE_HU = -500
GAS_BELOW_HU = -800
MIN_CAVITY_MM2 = 10
PLANES = ("axial", "coronal", "sagittal")
"""Indexed by the axis of `scan.axial.hu` that is normal to the plane."""
MAX_MULTIPLANAR_SLICE_MM = 2.5
MAX_EDGE_MM = 1.25
"""A slice adds at most this to a craniocaudal length, since a nodule only partly fills its first and last slice."""
MIN_PLANE_GAIN_MM = 0.5
MIN_PLANE_GAIN_SLICES = 0.4
"""A reformatted plane is used only if its size exceeds the axial one by both of these. Voxel rounding and partial
volume, which gives a sphere corners, explain that much."""
MIN_MASS_GAIN_FRACTION = 0.1
"""For a mass, the gain must also be this fraction of the mean diameter, since it is segmented on a coarse grid."""

type PixelSize = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """A diameter on a 2D mask, and its two ends as fractional (row, column)."""

    length_mm: float
    ends: np.ndarray


@dataclass(frozen=True)
class Diameters:
    """The long and short axes on one section. The field names are those of `Nodule`."""

    long_axis_mm: float
    short_axis_mm: float
    long_axis_lps: tuple[Point, Point]
    short_axis_lps: tuple[Point, Point]
    measurement_plane: str


def measure_diameters(axial: Scan, box: Box, mask: np.ndarray) -> Diameters:
    """The axes of `mask`, an array like `axial.hu[box]`, in the plane with the largest mean diameter.

    Coronal and sagittal planes need contiguous slices of at most MAX_MULTIPLANAR_SLICE_MM.
    """

    candidates = [_measure_in_plane(axial, box, mask, *plane) for plane in _list_planes(axial, box)]
    is_mass = candidates[0].long_axis_mm > MASS_ABOVE_MM
    if is_mass:  # No choice of plane turns a mass into a nodule.
        candidates = [diameters for diameters in candidates if diameters.long_axis_mm > MASS_ABOVE_MM]

    def get_size_mm(diameters: Diameters) -> float:
        mean_mm = (diameters.long_axis_mm + diameters.short_axis_mm) / 2
        min_gain_mm = max(_get_min_gain_mm(axial, box), MIN_MASS_GAIN_FRACTION * mean_mm if is_mass else 0)
        return mean_mm if diameters.measurement_plane == "axial" else mean_mm - min_gain_mm

    return max(candidates, key=get_size_mm)


def measure_solid_diameter(axial: Scan, box: Box, solid_mask: np.ndarray) -> float:
    """The long axis of the largest connected region on any section of `solid_mask`, an array like `axial.hu[box]`."""
    if not solid_mask.any():
        return 0.0
    lengths_mm = []
    for normal_axis, pixel_mm, edge_mm in _list_planes(axial, box):
        sections = np.moveaxis(solid_mask, normal_axis, 0)
        lengths_mm.append(_find_longest_section(sections, pixel_mm, edge_mm, largest_component=True)[1].length_mm)
    axial_mm = lengths_mm[0]
    return max(lengths_mm) if max(lengths_mm) > axial_mm + _get_min_gain_mm(axial, box) else axial_mm


def _get_min_gain_mm(axial: Scan, box: Box) -> float:
    return max(MIN_PLANE_GAIN_MM, MIN_PLANE_GAIN_SLICES * float(axial.slice_widths_mm[box[0]].mean()))


def _list_planes(axial: Scan, box: Box) -> list[tuple[int, PixelSize, PixelSize]]:
    """For each plane that the slices support: its normal axis, its pixel size, and the width of an edge pixel."""
    planes = [(0, axial.pixel_mm, axial.pixel_mm)]
    steps = slice(max(box[0].start - 1, 0), box[0].stop)
    widths_mm = axial.slice_widths_mm[box[0]]
    slice_mm = max(float(widths_mm.max()), axial.details.thickness_mm or 0)
    if len(widths_mm) > 1 and slice_mm <= MAX_MULTIPLANAR_SLICE_MM + 0.01 and not axial.gaps[steps].any():
        step_mm = float(widths_mm.mean())
        for normal_axis, width_mm in ((1, axial.pixel_mm[1]), (2, axial.pixel_mm[0])):
            planes.append((normal_axis, (step_mm, width_mm), (min(step_mm, max(MAX_EDGE_MM, width_mm)), width_mm)))
    return planes


def _measure_in_plane(
    axial: Scan, box: Box, mask: np.ndarray, normal_axis: int, pixel_mm: PixelSize, edge_mm: PixelSize
) -> Diameters:
    sections = np.moveaxis(mask, normal_axis, 0)
    index, long_axis = _find_longest_section(sections, pixel_mm, edge_mm)
    short_axis = measure_short_axis(sections[index], pixel_mm, long_axis, edge_mm)

    def to_lps(axis: Axis) -> tuple[Point, Point]:
        voxels = np.insert(axis.ends, normal_axis, index, axis=1) + [span.start for span in box]
        first, second = (tuple(point) for point in axial.point_at(voxels).tolist())
        return first, second

    short_axis_mm = min(short_axis.length_mm, long_axis.length_mm)
    return Diameters(long_axis.length_mm, short_axis_mm, to_lps(long_axis), to_lps(short_axis), PLANES[normal_axis])


def _find_longest_section(
    sections: np.ndarray, pixel_mm: PixelSize, edge_mm: PixelSize, largest_component: bool = False
) -> tuple[int, Axis]:
    """The index of the section with the longest axis, and that axis. Ties go to the first section."""
    extents = []
    for occupied in (sections.any(2), sections.any(1)):
        extents.append(occupied.shape[1] - 1 - occupied[:, ::-1].argmax(1) - occupied.argmax(1))
    # The diagonal of a section's bounding box is an upper bound, with which most sections are skipped.
    bounds_mm = np.hypot(extents[0] * pixel_mm[0], extents[1] * pixel_mm[1]) + max(edge_mm)
    bounds_mm[~sections.any((1, 2))] = -1
    axes: dict[int, Axis] = {}
    longest_mm = 0.0
    for index in np.argsort(-bounds_mm).tolist():
        if bounds_mm[index] < longest_mm - 1e-6:
            break
        section = keep_largest_component(sections[index]) if largest_component else sections[index]
        axes[index] = measure_long_axis(section, pixel_mm, edge_mm)
        longest_mm = max(longest_mm, axes[index].length_mm)
    index = max(sorted(axes), key=lambda index: round(axes[index].length_mm, 6))
    return index, axes[index]


def measure_long_axis(mask: np.ndarray, pixel_mm: PixelSize, edge_mm: PixelSize | None = None) -> Axis:
    """The distance between the two farthest pixel centres of a 2D mask, plus `edge_mm`: by default one pixel."""
    rows = np.flatnonzero(mask.any(1))
    if not len(rows):
        return Axis(0.0, np.zeros((2, 2)))
    # The farthest pair is among the first and last pixels of the rows.
    columns = np.concatenate([mask[rows].argmax(1), mask.shape[1] - 1 - mask[rows, ::-1].argmax(1)])
    points = np.column_stack([np.tile(rows, 2), columns]) * pixel_mm
    row_offsets, column_offsets = (np.subtract.outer(values, values) for values in points.T)
    squared_distances = row_offsets**2 + column_offsets**2
    first, second = points[list(np.unravel_index(squared_distances.round(6).argmax(), squared_distances.shape))]
    return _extend_to_edges(first, second, np.array([0.0, 1.0]), pixel_mm, edge_mm or pixel_mm)


def measure_short_axis(
    mask: np.ndarray, pixel_mm: PixelSize, long_axis: Axis, edge_mm: PixelSize | None = None
) -> Axis:
    """The longest chord perpendicular to `long_axis`, edge to edge."""
    long_direction = (long_axis.ends[1] - long_axis.ends[0]) * pixel_mm / long_axis.length_mm
    short_direction = np.array([long_direction[1], -long_direction[0]])
    points = np.argwhere(mask) * pixel_mm
    positions = points @ long_direction
    offsets = points @ short_direction
    strip_indices = np.rint((positions - positions.min()) / max(pixel_mm)).astype(int)
    minima = np.full(strip_indices.max() + 1, np.inf)
    maxima = np.full(strip_indices.max() + 1, -np.inf)
    np.minimum.at(minima, strip_indices, offsets)
    np.maximum.at(maxima, strip_indices, offsets)
    widest = (maxima - minima).round(6).argmax()
    origin = (positions.min() + widest * max(pixel_mm)) * long_direction
    first, second = (origin + offset * short_direction for offset in (minima[widest], maxima[widest]))
    return _extend_to_edges(first, second, short_direction, pixel_mm, edge_mm or pixel_mm)


def segment_cavity(hu: np.ndarray, mask: np.ndarray, pixel_mm: PixelSize) -> np.ndarray:
    """The gas that the nodule's tissue encloses on one slice. Empty if it is no larger than a bronchus."""
    enclosed = ndimage.binary_fill_holes(mask & (hu > WALL_ABOVE_HU)) & mask & (hu <= WALL_ABOVE_HU)
    gas_mm2 = erode_mask(enclosed & (hu < GAS_BELOW_HU), 1).sum() * np.prod(pixel_mm)
    return enclosed & (gas_mm2 >= MIN_CAVITY_MM2)


def _extend_to_edges(
    first: np.ndarray, second: np.ndarray, default_direction: np.ndarray, pixel_mm: PixelSize, edge_mm: PixelSize
) -> Axis:
    distance_mm = float(np.linalg.norm(second - first))
    direction = (second - first) / distance_mm if distance_mm > 1e-6 else default_direction
    margin_mm = float(np.linalg.norm(direction * edge_mm))
    ends_mm = np.stack([first - direction * margin_mm / 2, second + direction * margin_mm / 2])
    return Axis(distance_mm + margin_mm, ends_mm / pixel_mm)
