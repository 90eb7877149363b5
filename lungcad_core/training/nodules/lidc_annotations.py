"""LIDC-IDRI's annotation XML: each reader's outlines and ratings, and which of them are of one nodule."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist, pdist
from skimage.draw import polygon

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.scan import Scan

RATINGS = ("malignancy", "subtlety", "calcification", "sphericity", "margin", "lobulation", "spiculation", "texture")
MAX_BYTES = 50_000_000


@dataclass(frozen=True)
class Contour:
    """A closed chain of (row, column) on the slice at `z_mm`, around a nodule or, if not `included`, a hole in it."""

    z_mm: float
    points: np.ndarray
    included: bool


@dataclass(frozen=True)
class Mark:
    """One reader's nodule of 3 mm or more. Smaller ones, and non-nodules, have neither outline nor ratings."""

    ratings: dict[str, int]
    contours: tuple[Contour, ...]

    def measure_diameter_mm(self, scan: Scan) -> float:
        """The longest axial distance between two of its outline points."""
        return max(float(pdist(contour.points * scan.pixel_mm).max(initial=0)) for contour in self.contours)

    def compute_voxels(self, scan: Scan) -> np.ndarray:
        """(slice, row, column) [n, 3] of the nodule. Readers drew just outside it, so the chain itself is left out."""
        planes: dict[int, np.ndarray] = {}
        for contour in sorted(self.contours, key=lambda contour: not contour.included):
            mask = planes.setdefault(_find_slice(scan, contour), np.zeros(scan.hu.shape[1:], bool))
            mask[polygon(contour.points[:, 0], contour.points[:, 1], mask.shape)] = contour.included
            mask[tuple(contour.points.T)] = False
        return np.vstack([np.insert(np.argwhere(mask), 0, plane, 1) for plane, mask in planes.items()])

    def compute_points(self, scan: Scan) -> np.ndarray:
        """Its outline points as (slice, row, column)."""
        return np.vstack([np.insert(contour.points, 0, _find_slice(scan, contour), 1) for contour in self.contours])


def _find_slice(scan: Scan, contour: Contour) -> int:
    distances_mm = np.abs(scan.origins_lps[:, 2] - contour.z_mm)
    plane = int(distances_mm.argmin())
    if distances_mm[plane] > 0.3 or (contour.points < 0).any() or (contour.points >= scan.hu.shape[1:]).any():
        raise LungCADError(f"An outline at {contour.z_mm:g} mm lies on no slice of its series. Download it again.")
    return plane


def read_marks(path: Path) -> tuple[str, list[Mark]] | None:
    """The series UID and all readers' marks. None for XML of another kind, such as that of LIDC's radiographs."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 10**6} MB")
        root = ElementTree.parse(path).getroot()
        if not root.tag.endswith("LidcReadMessage"):
            return None
        marks = []
        for nodule in root.iterfind("{*}readingSession/{*}unblindedReadNodule"):
            ratings = {name: int(nodule.findtext("{*}characteristics/{*}" + name) or 0) for name in RATINGS}
            contours = tuple(
                _parse_contour(roi) for roi in nodule.iterfind("{*}roi") if roi.find("{*}edgeMap") is not None
            )
            if all(ratings.values()) and contours:
                marks.append(Mark(ratings, contours))
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise LungCADError(f"{path} cannot be read ({error}). Download it again.") from error
    return root.findtext("{*}ResponseHeader/{*}SeriesInstanceUid", "").strip(), marks


def _parse_contour(roi: ElementTree.Element) -> Contour:
    points = [[int(edge.findtext(f"{{*}}{axis}Coord", "")) for axis in "yx"] for edge in roi.iterfind("{*}edgeMap")]
    included = roi.findtext("{*}inclusion", "").strip().upper() != "FALSE"
    return Contour(float(roi.findtext("{*}imageZposition", "")), np.array(points), included)


def group_marks(marks: list[Mark], scan: Scan) -> list[list[Mark]]:
    """The marks of each nodule, from inferior to superior. The XML does not say which readers saw the same one.

    Marks that share a voxel, or whose outlines come within a pixel on one slice, are joined.
    """
    shape = scan.hu.shape
    voxels = [set(np.ravel_multi_index(tuple(mark.compute_voxels(scan).T), shape).tolist()) for mark in marks]
    non_empty = [number for number, indices in enumerate(voxels) if indices]
    # Stretching the slice axis keeps points on different slices apart.
    points = [mark.compute_points(scan) * (10, 1, 1) for mark in marks]
    joined = [
        [bool(voxels[a] & voxels[b]) or cdist(points[a], points[b]).min() <= 1 for a in non_empty] for b in non_empty
    ]
    count, groups = connected_components(np.reshape(joined, (len(non_empty), len(non_empty))))
    members = [[non_empty[index] for index in np.flatnonzero(groups == group)] for group in range(count)]
    members.sort(key=lambda numbers: min(min(voxels[number]) for number in numbers))
    return [[marks[number] for number in numbers] for numbers in members]
