"""A CT scan with its true geometry."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.equipment import is_resaving_software
from lungcad_core.imaging.hounsfield import as_hu, check_hu
from lungcad_core.imaging.label_arrays import create_label_array

if TYPE_CHECKING:
    from lungcad_core.imaging.survey import Survey

Point = tuple[float, float, float]
ImageNumber = tuple[float, float, float, int]
"""A slice's origin in LPS, and its InstanceNumber or its number in a multi-frame file."""

GAPPED_ABOVE_MM = 5.0
"""Where the slice thickness is unknown, a longer step between slices counts as a gap."""
MAX_PIXEL_MM = (5.0, 10.0)
"""For the shorter and the longer side of an axial pixel. The longer is the slab of a coronal or sagittal reformat."""
ORIGIN_TOLERANCE_MM = 0.2
DIRECTIONS = dict(zip("LPSRAI", np.vstack([np.eye(3), -np.eye(3)]), strict=True))


@dataclass(frozen=True)
class ScanDetails:
    """A scan's metadata. The fields that can identify a patient are not in its repr, and never reach a result."""

    series_uid: str = ""
    scanner: str = ""
    """The manufacturer and model of the CT scanner. Empty if unknown."""
    kernel: str = ""
    thickness_mm: float | None = None
    patient_id: str = field(default="", repr=False)
    study_date: str = field(default="", repr=False)
    files: tuple[Path, ...] = field(default=(), repr=False)
    """The DICOM files, or their archive, for exports that refer to them."""
    orientation: str = ""
    """Where the header's L, P and S truly point, if that was stated or detected: see `Scan.with_orientation`."""
    orientation_stated: bool = False
    resaved_by: str = ""
    """The manufacturer and model in the header, if they are not the scanner's."""
    site: str = field(default="", repr=False)
    age_years: int | None = field(default=None, repr=False)
    sex: str = field(default="", repr=False)
    """Either "female", "male" or empty."""
    described_as_shallow: bool = False
    """Whether the series description names expiration or free breathing."""
    series_number: int | None = None
    series_name: str = ""
    """The value of `--series` that selects this series."""
    image_numbers: tuple[ImageNumber, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    """What the reader chose or skipped."""

    def __post_init__(self) -> None:
        """Normalise values that come from JSON, from numpy, or from a scene that stored software as the scanner."""
        set_field = partial(object.__setattr__, self)
        set_field("notes", tuple(self.notes))
        if not isinstance(self.image_numbers, tuple):
            set_field("image_numbers", tuple(map(tuple, self.image_numbers)))
        if self.thickness_mm is not None:
            try:
                set_field("thickness_mm", float(str(self.thickness_mm)))  # str keeps float32(0.7) at 0.7.
            except ValueError as error:
                raise LungCADError(f"thickness_mm is {self.thickness_mm!r}. Give one number.") from error
        if self.scanner and is_resaving_software(self.scanner):
            set_field("resaved_by", self.scanner)
            set_field("scanner", "")

    def find_image_number(self, origin_lps: ArrayLike) -> int | None:
        """Return the number that viewers show for the slice at `origin_lps`: 0 if it has none, None if not listed."""
        if not self.image_numbers:
            return None
        distances_mm = np.linalg.norm(np.array(self.image_numbers)[:, :3] - origin_lps, axis=1)
        nearest = int(distances_mm.argmin())
        return self.image_numbers[nearest][3] if distances_mm[nearest] < ORIGIN_TOLERANCE_MM else None


@dataclass(frozen=True, eq=False)
class Scan:
    """CT values `hu` [slice, row, column], in the order of their source, and where each lies in the patient.

    Every slice has its own origin, so uneven steps and gantry tilt are kept as they are. Analyses work on `axial`.
    """

    hu: np.ndarray = field(repr=False)
    origins_lps: np.ndarray = field(repr=False)
    row_step_lps: np.ndarray
    column_step_lps: np.ndarray
    details: ScanDetails = ScanDetails()

    def __post_init__(self) -> None:
        thickness_mm = self.details.thickness_mm
        if thickness_mm is not None and not 0 < thickness_mm <= 100:
            raise LungCADError(f"A slice thickness of {thickness_mm} mm is not possible. Give it in millimetres.")
        area = np.linalg.norm(np.cross(self.column_step_lps, self.row_step_lps))
        if not (0.05 <= min(self.pixel_mm) <= max(self.pixel_mm) <= 50 and area > 1e-4):
            raise LungCADError(
                f"The scan's pixels measure {self.pixel_mm[1]:g} × {self.pixel_mm[0]:g} mm, or have no direction. "
                "Correct its spacing, which must be in millimetres."
            )
        if not (np.abs(self.origins_lps) < 1e6).all() or (self.steps_mm < 0.01).any():
            raise LungCADError("The scan's slices have no distinct positions. Correct its spacing or export it again.")
        check_hu(self.hu)

    @classmethod
    def from_array(cls, hu: ArrayLike, spacing_mm: Sequence[float], thickness_mm: float | None = None) -> Scan:
        """A scan at the origin whose columns, rows and slices run to the left, back and head, `spacing_mm` apart."""
        spacing = np.asarray(spacing_mm, float)
        if spacing.shape != (3,) or not (spacing > 0).all():
            raise LungCADError(f"spacing_mm is {spacing_mm}. Give three positive numbers: columns, rows, slices.")
        array = np.asarray(hu)
        array = as_hu(array[None] if array.ndim == 2 else array)
        return cls.from_affine(array, np.diag([*spacing, 1.0]), ScanDetails(thickness_mm=thickness_mm))

    @classmethod
    def from_affine(cls, hu: np.ndarray, ijk_to_lps: ArrayLike, details: ScanDetails | None = None) -> Scan:
        """Wrap `hu`, without a copy. The 4 × 4 matrix takes (column, row, slice) to patient millimetres."""
        column_step, row_step, slice_step, origin = np.array(ijk_to_lps, float)[:3].T
        origins = origin + np.arange(len(hu))[:, None] * slice_step
        return cls(hu, origins, row_step, column_step, details or ScanDetails())

    @cached_property
    def pixel_mm(self) -> tuple[float, float]:
        """From one row to the next, and from one column to the next. Rounded, as file formats differ in precision."""
        rows, columns = (round(float(np.linalg.norm(step)), 5) for step in (self.row_step_lps, self.column_step_lps))
        return rows, columns

    @cached_property
    def normal_lps(self) -> np.ndarray:
        """The unit vector across the slices, from the first towards the last."""
        normal = np.cross(self.column_step_lps, self.row_step_lps)
        normal /= np.linalg.norm(normal)
        extent_lps = self.origins_lps[-1] - self.origins_lps[0] if len(self.hu) > 1 else (0, 0, 1)
        return -normal if normal @ extent_lps < 0 else normal

    @cached_property
    def positions_mm(self) -> np.ndarray:
        """Each slice's position along the normal, ascending."""
        return self.origins_lps @ self.normal_lps

    @cached_property
    def steps_mm(self) -> np.ndarray:
        return np.diff(self.positions_mm).round(4)

    @cached_property
    def gaps(self) -> np.ndarray:
        """For each step between slices, whether it skips tissue."""
        thickness_mm = self.details.thickness_mm
        if thickness_mm:
            return self.steps_mm > 1.5 * thickness_mm
        return (self.steps_mm > GAPPED_ABOVE_MM + 0.01) | self.holes

    @cached_property
    def holes(self) -> np.ndarray:
        """For each step, whether slices are missing there: it is far longer than the neighbouring steps."""
        if len(self.steps_mm) < 3:
            return np.zeros(len(self.steps_mm), bool)
        neighbour_steps_mm = sliding_window_view(np.pad(self.steps_mm, 3, "reflect"), 7)
        holes = self.steps_mm > 1.75 * np.median(neighbour_steps_mm, axis=1)
        # A recurring long step is part of the protocol, such as HRCT in pairs.
        return holes & (holes.sum() <= max(1, 0.2 * len(holes)))

    @cached_property
    def slice_widths_mm(self) -> np.ndarray:
        """The extent along the normal that each slice represents: half-way to each neighbour."""
        if len(self.hu) == 1:
            return np.array([self.details.thickness_mm or 1.0])
        steps = np.pad(self.steps_mm, 1, "edge")
        return (steps[:-1] + steps[1:]) / 2

    @cached_property
    def ijk_to_lps(self) -> np.ndarray:
        """The 4 × 4 matrix of the even grid from the first slice to the last. Exact only if `evenly_spaced`."""
        extent_lps = self.origins_lps[-1] - self.origins_lps[0]
        count = len(self.hu) - 1
        slice_step = extent_lps / count if count else self.normal_lps * self.slice_widths_mm[0]
        columns = np.column_stack([self.column_step_lps, self.row_step_lps, slice_step, self.origins_lps[0]])
        return np.vstack([columns, [0, 0, 0, 1]])

    @cached_property
    def evenly_spaced(self) -> bool:
        even = np.linspace(self.origins_lps[0], self.origins_lps[-1], len(self.hu))
        return bool(np.abs(even - self.origins_lps).max() < 0.1)

    def point_at(self, index: ArrayLike) -> np.ndarray:
        """LPS millimetres of (slice, row, column) indices [..., 3], which may be fractional or outside the scan."""
        plane, row, column = np.moveaxis(np.asarray(index, float), -1, 0)
        in_plane = row[..., None] * self.row_step_lps + column[..., None] * self.column_step_lps
        return self._interpolate_origin(plane) + in_plane

    def index_at(self, point_lps: ArrayLike) -> np.ndarray:
        """Fractional (slice, row, column) of LPS points [..., 3], which may be outside the scan."""
        points = np.asarray(point_lps, float)
        # Not `@`: numpy's matrix products wake threads that then spin, and halve the speed of the next network.
        position = np.einsum("...i,i", points, self.normal_lps)
        overshoot = position - np.clip(position, self.positions_mm[0], self.positions_mm[-1])
        overshoot /= np.where(overshoot < 0, self.slice_widths_mm[0], self.slice_widths_mm[-1])
        plane = np.interp(position, self.positions_mm, np.arange(len(self.hu))) + overshoot
        to_pixels = np.linalg.pinv(np.stack([self.row_step_lps, self.column_step_lps]))
        return np.concatenate(
            [plane[..., None], np.einsum("...i,ij", points - self._interpolate_origin(plane), to_pixels)], -1
        )

    def _interpolate_origin(self, plane: np.ndarray) -> np.ndarray:
        if len(self.hu) == 1:
            return self.origins_lps[0] + plane[..., None] * self.ijk_to_lps[:3, 2]
        below = np.clip(np.floor(plane), 0, len(self.hu) - 2).astype(int)
        first = self.origins_lps[below]
        second = self.origins_lps[below + 1]
        return first + (plane - below)[..., None] * (second - first)

    def voxel_at(self, point_lps: ArrayLike) -> tuple[int, int, int]:
        """The (slice, row, column) nearest to one point. Raises if the point is outside the scan."""
        try:
            point = np.asarray_chkfinite(point_lps, float).reshape(3)
        except (TypeError, ValueError) as error:
            raise LungCADError("This is not a point. Give three numbers: L, P, S in mm.", None, point_lps) from error
        # The offset of 0.001 breaks ties between two pixels the same way in every file format.
        index = np.floor(self.index_at(point) + 0.501)
        if (index < 0).any() or (index >= self.hu.shape).any():
            corners = self.point_at(np.outer([0, 1], np.subtract(self.hu.shape, 1)))
            spans = ", ".join(
                f"{axis_name} {min(ends):.0f} to {max(ends):.0f}"
                for axis_name, ends in zip("LPS", corners.T, strict=True)
            )
            raise LungCADError(
                f"The point ({point[0]:g}, {point[1]:g}, {point[2]:g}) is outside the scan, which spans {spans} mm. "
                "Check that it is in LPS: Slicer shows RAS, with the first two signs reversed."
            )
        return int(index[0]), int(index[1]), int(index[2])

    def with_orientation(self, orientation: str, stated: bool = True) -> Scan:
        """The same scan, given where its header's L, P and S truly point: "LPS" if the header is right, "RAS"
        for images rotated 180° in plane, "RPS" for mirrored ones, "LPI" for slices in reverse order.

        Only `axial` changes, and with it sides and lobes. Coordinates stay the header's, so that points, masks and
        exports still overlay the original.
        """
        code = orientation.strip().upper()
        if len(code) != 3 or not all(set(code) & set(pair) for pair in ("LR", "PA", "SI")):
            raise LungCADError("An orientation is three letters, one each of L or R, P or A, and S or I, such as RAS.")
        return replace(self, details=replace(self.details, orientation=code, orientation_stated=stated))

    @cached_property
    def lps_to_anatomy(self) -> np.ndarray:
        """The 3 × 3 matrix from the header's directions to the patient's true left, posterior and superior."""
        return np.column_stack([DIRECTIONS[letter] for letter in self.details.orientation or "LPS"])

    @cached_property
    def _axial_transform(self) -> tuple[tuple[int, ...], tuple[slice, ...]]:
        """The transposition, then the flips, that make the array's axes run to the head, back and left."""
        steps = (np.stack([self.normal_lps, self.row_step_lps, self.column_step_lps]) @ self.lps_to_anatomy.T)[:, ::-1]
        steps = steps / np.linalg.norm(steps, axis=1, keepdims=True)
        order = max(permutations(range(3)), key=lambda order: np.abs(steps[order, range(3)]).sum())
        return order, tuple(slice(None, None, 1 if along > 0 else -1) for along in steps[order, range(3)])

    def create_label_array(self) -> np.ndarray:
        """Zeros like `hu`, of one byte each. For a large scan, they take memory only where they are written."""
        return create_label_array(self.hu.shape)

    def to_axial(self, array: np.ndarray) -> np.ndarray:
        """A view of an array like `hu`, arranged like `axial.hu`."""
        order, flips = self._axial_transform
        return array.transpose(order)[flips]

    def from_axial(self, array: np.ndarray) -> np.ndarray:
        """A view of an array like `axial.hu`, arranged like `hu`."""
        order, flips = self._axial_transform
        return array[flips].transpose(np.argsort(order).tolist())

    def convert_axial_box(self, box: Box) -> Box:
        """The part of `hu` that `box` takes of `axial.hu`."""
        order, flips = self._axial_transform
        spans = [
            span if flip.step > 0 else slice(length - span.stop, length - span.start)
            for span, flip, length in zip(box, flips, self.axial.hu.shape, strict=True)
        ]
        return spans[order.index(0)], spans[order.index(1)], spans[order.index(2)]

    @cached_property
    def axial(self) -> Scan:
        """The same voxels, not copied, with slices running to the head, rows to the back and columns to the left."""
        order, _ = self._axial_transform
        if order[0] != 0 and not (self.evenly_spaced and len(self.hu) > 1):
            raise LungCADError("These slices are not axial, and too few or uneven to be turned. Use the axial series.")
        index_grids = np.broadcast_arrays(*np.indices(self.hu.shape, sparse=True))
        indices = np.stack([self.to_axial(grid)[:, 0, 0] for grid in index_grids], -1)
        signs = [flip.step for flip in self._axial_transform[1]]
        steps = self.ijk_to_lps[:3, 2::-1].T
        row_step = signs[1] * steps[order[1]]
        column_step = signs[2] * steps[order[2]]
        details = self.details if order[0] == 0 else replace(self.details, thickness_mm=None)
        axial = Scan(self.to_axial(self.hu), self.point_at(indices), row_step, column_step, details)
        if (np.sort(axial.pixel_mm) > np.add(MAX_PIXEL_MM, 0.1)).any():
            raise LungCADError(
                f"The axial pixels measure {axial.pixel_mm[1]:g} × {axial.pixel_mm[0]:g} mm, too coarse to show lung; "
                f"the limit is {MAX_PIXEL_MM[0]:g} mm. Correct the scan's spacing, or use the original axial series."
            )
        return axial

    @cached_property
    def survey(self) -> Survey:
        """A coarse copy of `axial`, for checking the header against the image."""
        from lungcad_core.imaging.survey import Survey  # scipy is slow to import

        return Survey(self.axial.hu, self.axial.slice_widths_mm, self.axial.pixel_mm)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the CT values: the same for one scan in any format or orientation."""
        if self.details.orientation not in ("", "LPS"):
            return self.with_orientation("LPS").fingerprint
        digest = hashlib.sha256(repr(self.axial.hu.shape).encode())
        for plane in self.axial.hu:
            digest.update(np.ascontiguousarray(as_hu(plane)).data)
        return digest.hexdigest()[:32]

    @property
    def series_uid(self) -> str:
        """The DICOM series UID or, without one, a UID made from the fingerprint."""
        return self.details.series_uid or f"2.25.{int(self.fingerprint, 16)}"
