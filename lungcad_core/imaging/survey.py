"""A downsampled copy of a scan, classified by thresholds into body, air and bone.

It is sampled by pixel counts and not by millimetres, and treats the three axes alike, so that it can validate the
header's spacing and orientation.
"""

from functools import cached_property

import numpy as np

from lungcad_core.imaging.hounsfield import PADDING_BELOW_HU, PADDING_HU
from lungcad_core.imaging.morphology import dilate_mask, erode_mask, fill_spans, remove_small_components
from lungcad_core.imaging.padding import find_padding_mask, find_unpadded_region

MIN_CELL_COUNT = 100
"""Along the shorter side of a slice."""
MIN_PLANE_COUNT = 40
MAX_PLANE_STEP_MM = 10
AIR_BELOW_HU = -450
BONE_ABOVE_HU = 150
SKULL_ABOVE_HU = 450
MIN_SKULL_FRACTION = 0.55
"""Of a plane's body area, the part that has dense bone on all four sides. It is under 0.3 in a chest."""
IN_PLANE = (0, 1, 1)
"""A morphology radius of one cell within each plane."""
ALONG_ROWS = (0, 1, 0)


class Survey:
    """`hu` holds the slices `planes` of an axial scan, within any constant frame, in cells `stride` pixels wide."""

    def __init__(self, hu: np.ndarray, slice_widths_mm: np.ndarray, pixel_mm: tuple[float, float]) -> None:
        self.picture = find_unpadded_region(hu)
        """The rows and columns inside the frame."""
        plane_step = max(min(len(hu) / MIN_PLANE_COUNT, MAX_PLANE_STEP_MM / np.median(slice_widths_mm)), 1)
        self.planes = np.linspace(0, len(hu) - 1, round(len(hu) / plane_step)).round().astype(int)
        self.stride = max(min(hu[0][self.picture].shape) // MIN_CELL_COUNT, 1)
        self.cell_mm = np.array([slice_widths_mm.sum() / len(self.planes), *np.multiply(pixel_mm, self.stride)])
        self.pixels = self.sample(hu)
        """One pixel of each cell, with its noise."""
        offset = self.stride // 2
        shifted_pixels = (self.sample(hu, *shift) for shift in ((offset, 0), (0, offset), (offset, offset)))
        self.hu = np.nan_to_num(sum(shifted_pixels, self.pixels.astype(np.float32)) / 4, nan=PADDING_HU)
        self.scanned = (self.hu > PADDING_BELOW_HU) & ~find_padding_mask(self.pixels)
        """The cells that are not padding outside the reconstruction circle."""

    def sample(self, axial: np.ndarray, row_offset: int = 0, column_offset: int = 0) -> np.ndarray:
        """Return one pixel of each cell from an array like `scan.axial.hu`."""
        image = axial[:, *self.picture]
        row_count, column_count = (length - length % self.stride for length in image.shape[1:])
        return image[self.planes, row_offset : row_count : self.stride, column_offset : column_count : self.stride]

    @cached_property
    def air(self) -> np.ndarray:
        return (self.hu < AIR_BELOW_HU) & self.scanned

    @cached_property
    def bone(self) -> np.ndarray:
        """Includes blood with contrast medium."""
        return (self.hu > BONE_ABOVE_HU) & self.scanned

    @cached_property
    def tissue(self) -> np.ndarray:
        """The patient without air. Erosion removes the table, which is thin."""
        return remove_small_components(erode_mask(self.scanned & ~self.air, ALONG_ROWS), min_fraction=0.25)

    @cached_property
    def body(self) -> np.ndarray:
        """The cells that have tissue on both sides along at least two of the three axes."""
        along_planes, along_rows, along_columns = (fill_spans(self.tissue, axis) for axis in range(3))
        return along_planes & (along_rows | along_columns) | along_rows & along_columns

    @cached_property
    def head_planes(self) -> np.ndarray:
        """For each plane, whether it is near enough to a cranial vault to hold only the head or the upper neck."""
        dense_bone = self.hu > SKULL_ABOVE_HU
        enclosed_areas = (fill_spans(dense_bone, 1) & fill_spans(dense_bone, 2)).sum((1, 2))
        body_areas = np.maximum(self.body.sum((1, 2)), enclosed_areas)
        # Unlike bright tissue in a scan that is not in HU, a vault is mostly filled with something other than bone.
        is_hollow = dense_bone.sum((1, 2)) < 0.35 * enclosed_areas
        is_vault = (enclosed_areas > MIN_SKULL_FRACTION * body_areas) & is_hollow & (enclosed_areas > 200)
        if not is_vault.any():
            return is_vault
        vault_diameter_mm = np.sqrt(enclosed_areas[is_vault].max() * self.cell_mm[1:].prod())
        return dilate_mask(is_vault, min(0.8 * vault_diameter_mm / self.cell_mm[0], len(is_vault)))

    @cached_property
    def lungs(self) -> np.ndarray:
        """The large air spaces in the body, outside the head."""
        cores = erode_mask(self.body & self.air, IN_PLANE, box=True)
        cores[self.head_planes] = False
        return dilate_mask(remove_small_components(cores, min_fraction=0.15), IN_PLANE, box=True)

    @cached_property
    def shows_chest(self) -> bool:
        """Whether this is a trunk that contains lungs, and not a crop, a test pattern or another body part."""
        lung_areas = self.lungs.sum((1, 2))
        body_areas = self.body.sum((1, 2))
        widest = lung_areas.argmax()
        has_bone = self.bone.sum() > 0.005 * body_areas.sum()
        return bool(has_bone and lung_areas[widest] > max(0.1 * body_areas[widest], 200))

    @cached_property
    def encloses_lungs(self) -> bool:
        """Whether the lungs end within the scan, so that their shape and size can be measured."""
        areas = self.lungs.sum((1, 2))
        return bool(self.shows_walls and max(areas[0], areas[-1]) < 0.35 * areas.max())

    @cached_property
    def shows_walls(self) -> bool:
        """Whether the chest wall separates the lungs from each slice's border and from the air outside `body`."""
        contact = dilate_mask(self.lungs, IN_PLANE, box=True) & ((self.air & ~self.body) | self.beyond)
        return bool(contact.sum() < 0.01 * self.lungs.sum())

    @cached_property
    def beyond(self) -> np.ndarray:
        """The padding, and the outermost cells of each slice."""
        interior = np.zeros_like(self.scanned)
        interior[:, 1:-1, 1:-1] = self.scanned[:, 1:-1, 1:-1]
        return ~interior
