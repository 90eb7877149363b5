"""The segmentation, measurements and ratings of one nodule."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.nodule.rounding import round_lengths, round_mm
from lungcad_core.nodule.uncertainty import estimate_uncertainty

TYPES = ("non-solid", "part-solid", "solid")
MASS_ABOVE_MM = 30
DOUBTFUL_BELOW = 0.1
LIKELY_FROM = 0.5
"""These two are thresholds of `Nodule.confidence`."""
SUSPICION_MEANING = (
    "Suspicion is the chance that LIDC's radiologists would on average rate the nodule above 3 of 5. "
    "It is not a probability of cancer."
)


@dataclass(frozen=True, eq=False)
class Nodule:
    """A segmentation with its measurements and ratings. Lengths are edge to edge, and rounded to 0.1 mm."""

    centre_lps: Point
    long_axis_mm: float
    short_axis_mm: float
    long_axis_lps: tuple[Point, Point]
    short_axis_lps: tuple[Point, Point]
    volume_mm3: float | None
    """None on one slice, or where the slices at the nodule are gapped."""
    mean_hu: float
    dense_part_mm: float
    """The long axis of the largest solid region, whatever the type."""
    type: str
    calcified: bool
    spiculated: bool
    suspicion: float
    suspicion_range: tuple[float, float]
    """Two standard errors either way, from the variance between models trained on different patients."""
    cut_offs: tuple[float, float]
    """The suspicions at which "intermediate" and "high" begin."""
    ratings: dict[str, float]
    """The readers' expected texture and spiculation from 1 to 5, and a score for calcium from 0 to 1."""
    model: dict[str, Any]
    box: Box = field(repr=False)
    """The part of `scan.hu` that `mask` covers."""
    mask: np.ndarray = field(repr=False)
    grid: tuple[float, ...] = field(repr=False)
    limits: tuple[str, ...] = ()
    name: str = ""
    reader_rating: int | None = None
    overridden: tuple[str, ...] = ()
    """Which of `type` and `spiculated` the reader has set."""
    confidence: float | None = None
    """The probability that it is a nodule. None for the reader's own segmentation."""
    detected: bool = False
    """Whether it was detected automatically, and not marked by the user."""
    solid_volume_mm3: float | None = None
    """Above -300 HU, without the vessels that cross the nodule, whatever the type."""
    pleura_mm: float | None = None
    fissure_mm: float | None = None
    """From its edge. These two need the anatomy, so only `analyse` gives them."""
    proposed_appearance: str | None = None
    """Either "benign-pattern" or "juxtapleural". Guidelines take it only once a reader has confirmed it."""
    slice_mm: float | None = None
    """The thickness or step of the slices at the nodule, whichever is larger. None where there is no volume."""
    accepted: bool = False
    """Whether a reader agrees that it is a nodule of this size, type and lobe."""
    series_number: int | None = None
    image_number: int | None = None
    """As DICOM numbers the slice of its long axis. These two need the files, and only `analyse` gives them."""
    measurement_plane: str = "axial"
    """The plane of both axes: "axial", "coronal" or "sagittal"."""
    side: str | None = None
    possible_lobes: tuple[str, ...] = ()
    """The lobe at its centre, then any that it extends into or that an estimated fissure does not rule out."""

    def __post_init__(self) -> None:
        round_lengths(self, "long_axis_mm", "short_axis_mm", "dense_part_mm")

    @property
    def confirmed(self) -> bool:
        """Whether a reader marked it, or accepted its detection."""
        return self.accepted or not self.detected

    @property
    def is_doubtful(self) -> bool:
        """Whether its confidence is below DOUBTFUL_BELOW, and no reader has accepted it."""
        return self.confidence is not None and self.confidence < DOUBTFUL_BELOW and not self.accepted

    @property
    def is_likely(self) -> bool:
        """Whether its confidence is at least LIKELY_FROM, or a reader has drawn or accepted it."""
        return self.confidence is None or self.confidence >= LIKELY_FROM or self.accepted

    @property
    def is_mass(self) -> bool:
        return self.long_axis_mm > MASS_ABOVE_MM

    @property
    def mean_diameter_mm(self) -> float:
        return round_mm((self.long_axis_mm + self.short_axis_mm) / 2)

    @property
    def mass_mg(self) -> float | None:
        """With a density of 0 at -1000 HU, and 1 mg/mm³ at 0 HU."""
        return self.volume_mm3 and self.volume_mm3 * max(1 + self.mean_hu / 1000, 0)

    @property
    def diameter_uncertainty_mm(self) -> float | None:
        """The measurement error of the mean diameter between two such scans."""
        return self.slice_mm and estimate_uncertainty(self.mean_diameter_mm, self.slice_mm).mean_mm

    @property
    def volume_uncertainty_percent(self) -> float | None:
        return self.slice_mm and estimate_uncertainty(self.mean_diameter_mm, self.slice_mm).volume_percent

    @property
    def solid_mm(self) -> float:
        """The solid part's long axis: all of a solid nodule, and none of a non-solid one."""
        return {"solid": self.long_axis_mm, "part-solid": self.dense_part_mm}.get(self.type, 0.0)

    @property
    def reading(self) -> str:
        """Low, intermediate or high. A mass is always high, a doubtful nodule never high, and a subsolid nodule of 6 mm
        or more never low."""
        if self.is_mass or (self.suspicion >= self.cut_offs[1] and not self.is_doubtful):
            return "high"
        return "intermediate" if self.suspicion >= self.cut_offs[0] or self._is_large_subsolid else "low"

    @property
    def notes(self) -> tuple[str, ...]:
        """What the reader should know before relying on this result."""
        notes = list(self.limits)
        if self.is_mass:
            notes.append("Over 30 mm, this is a mass, beyond the model's range: it reads as high. Check the outline.")
        elif self.is_doubtful:
            notes.append(f"It is doubtful that this is a nodule (confidence {self.confidence:.0%}). Check it in 3D.")
        if not self.is_mass and self._is_large_subsolid and self.suspicion < self.cut_offs[0]:
            notes.append("A subsolid nodule of 6 mm or more never reads as low, since readers under-rate those.")
        return tuple(notes)

    @property
    def _is_large_subsolid(self) -> bool:
        # Guidelines round to whole millimetres, so 5.5 counts as 6.
        return self.type != "solid" and self.long_axis_mm >= 5.5

    def mask_on(self, scan: Scan) -> np.ndarray:
        """The segmentation as a boolean array like `scan.hu`, for this nodule's scan or one on any other grid."""
        if np.allclose(self.grid, get_box_grid(scan, self.box), atol=0.01):
            mask = np.zeros(scan.hu.shape, bool)
            mask[self.box] = self.mask
            return mask
        from lungcad_core.imaging.volume_files.segmentations import resample_labels

        return resample_labels(self.mask.view(np.uint8), np.reshape(self.grid[:16], (4, 4)), scan).astype(bool)

    def sample_points(self, scan: Scan, max_count: int) -> np.ndarray:
        """The LPS positions of at most `max_count` evenly spaced voxels of the segmentation on its own `scan`."""
        indices = np.flatnonzero(self.mask)
        voxels = np.column_stack(np.unravel_index(indices[:: math.ceil(len(indices) / max_count)], self.mask.shape))
        return scan.point_at(voxels + [span.start for span in self.box])

    def reviewed(
        self, type: str | None = None, spiculated: bool | None = None, reader_rating: int | None = None
    ) -> Nodule:
        """A copy with the reader's own type, spiculation or rating from 1 to 5. The suspicion stays the model's."""
        if type not in (None, *TYPES):
            raise LungCADError(f"{type!r} is not a nodule type. Choose from: {', '.join(TYPES)}.")
        if reader_rating not in (None, 1, 2, 3, 4, 5):
            raise LungCADError(f"{reader_rating!r} is not a rating. Give a whole number from 1 to 5.")
        values: dict[str, Any] = {"type": type, "spiculated": spiculated}
        overrides = {name: value for name, value in values.items() if value is not None}
        overridden = tuple(sorted({*self.overridden, *overrides}))
        return replace(self, **overrides, overridden=overridden, reader_rating=reader_rating or self.reader_rating)

    def with_outline(self, other: Nodule) -> Nodule:
        """`other`, a new segmentation of this nodule, with this one's name, origin and reader's input."""
        result = replace(other, name=self.name, detected=self.detected, accepted=self.accepted)
        if self.detected:
            result = replace(result, confidence=self.confidence)
        return result.reviewed(**{name: getattr(self, name) for name in (*self.overridden, "reader_rating")})

    def contains_centre(self, other: Nodule) -> bool:
        """Whether the centre of `other`, on the same scan, lies within this nodule."""
        return math.dist(self.centre_lps, other.centre_lps) <= self.short_axis_mm / 2

    def count_shared_voxels(self, other: Nodule) -> int:
        """The size of the intersection with `other`, on the same scan."""
        starts = np.maximum(*([span.start for span in nodule.box] for nodule in (self, other)))
        stops = np.minimum(*([span.stop for span in nodule.box] for nodule in (self, other)))
        if (starts >= stops).any():
            return 0
        masks = []
        for nodule in (self, other):
            corner = [span.start for span in nodule.box]
            masks.append(nodule.mask[tuple(map(slice, starts - corner, stops - corner))])
        return int(np.count_nonzero(masks[0] & masks[1]))

    def is_same_lesion(self, other: Nodule) -> bool:
        return self.contains_centre(other) or other.contains_centre(self)

    def to_dict(self) -> dict[str, Any]:
        """All but the mask, as JSON values."""
        derived = ("confirmed", "mass_mg", "diameter_uncertainty_mm", "volume_uncertainty_percent")
        names = [entry.name for entry in fields(self) if entry.repr]
        return {
            name: getattr(self, name)
            for name in ("name", "reading", "mean_diameter_mm", "solid_mm", *names, *derived, "notes")
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], scan: Scan, mask: np.ndarray, box: Box | None = None) -> Nodule:
        """The nodule that `to_dict` stored. `mask` is an array like `scan.hu` or, with `box`, like `scan.hu[box]`."""
        if box is None:
            box = find_bounding_box(mask)
            mask = mask[box]
        values = {entry.name: _to_tuples(stored[entry.name]) for entry in fields(cls) if entry.name in stored}
        return cls(**values, box=box, mask=mask.astype(bool), grid=get_box_grid(scan, box))


def get_box_grid(scan: Scan, box: Box) -> tuple[float, ...]:
    """The 4 × 4 matrix of a box's voxels, flat, and the shape of its scan."""
    corner = np.array([span.start for span in box])
    origin, last = scan.point_at(np.array([corner, (max(box[0].stop - 1, corner[0] + 1), *corner[1:])]))
    slice_step = (last - origin) / max(box[0].stop - 1 - corner[0], 1)
    matrix = np.column_stack([scan.column_step_lps, scan.row_step_lps, slice_step, origin])
    return (*matrix.ravel().tolist(), 0, 0, 0, 1, *scan.hu.shape)


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
