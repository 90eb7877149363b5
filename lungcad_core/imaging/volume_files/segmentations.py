"""Label volumes on disk: writing them for Slicer, and resampling a user's onto a scan's grid."""

import gzip
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from lungcad_core.files import PathLike, write_bytes
from lungcad_core.imaging.scan import Scan


@dataclass(frozen=True)
class Segment:
    """The name and the (red, green, blue) colour, from 0 to 1, of one label value."""

    name: str
    colour: tuple[float, float, float]


def write_segmentation(
    path: PathLike, scan: Scan, labels: np.ndarray, segments: Sequence[Segment], made_by: str
) -> Path:
    """Write `labels`, an array like `scan.hu` whose values count through `segments` from 1, as a .seg.nrrd."""
    labels, matrix = _resample_to_even_grid(scan, labels)
    vectors = ["({!r},{!r},{!r})".format(*column) for column in matrix[:3].T.tolist()]
    lines = [
        "NRRD0004",
        f"type: {'uint8' if len(segments) < 256 else 'uint16'}",
        "dimension: 3",
        "space: left-posterior-superior",
        "sizes: {2} {1} {0}".format(*labels.shape),
        f"space directions: {' '.join(vectors[:3])}",
        "kinds: domain domain domain",
        "endian: little",
        "encoding: gzip",
        f"space origin: {vectors[3]}",
        "Segmentation_MasterRepresentation:=Binary labelmap",
        "Segmentation_ContainedRepresentationNames:=Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset:=0 0 0",
        f"LungCAD_MadeBy:={_escape_field(made_by)}",
    ]
    extent = " ".join(f"0 {length - 1}" for length in labels.shape[::-1])
    for index, segment in enumerate(segments):
        fields = {
            "ID": f"Segment_{index + 1}",
            "Name": _escape_field(segment.name),
            "Color": " ".join(f"{value:g}" for value in segment.colour),
            "LabelValue": index + 1,
            "Layer": 0,
            "Extent": extent,
        }
        lines += [f"Segment{index}_{key}:={value}" for key, value in fields.items()]
    voxels = np.ascontiguousarray(labels, "u1" if len(segments) < 256 else "<u2")
    return write_bytes(path, "\n".join([*lines, "", ""]).encode() + gzip.compress(voxels.data, 1, mtime=0))


def _escape_field(text: str) -> str:
    return re.sub(r"\s+", " ", text).replace("\\", "\\\\")


def _resample_to_even_grid(scan: Scan, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """NRRD has one step between slices, so uneven slices are repeated onto a grid at their finest step."""
    matrix = scan.ijk_to_lps.copy()
    if scan.evenly_spaced:
        return labels, matrix
    count = round(float(np.ptp(scan.positions_mm)) / max(float(scan.steps_mm.min()), 0.25))
    matrix[:3, 2] *= (len(labels) - 1) / count
    planes = scan.index_at(matrix[:3, 3] + np.arange(count + 1)[:, None] * matrix[:3, 2])[:, 0]
    return labels[np.rint(planes).astype(int)], matrix


def resample_labels(labels: np.ndarray, ijk_to_lps: np.ndarray, scan: Scan) -> np.ndarray:
    """Resample `labels` [slice, row, column] to the grid of `scan.hu`: the nearest label, and 0 outside."""
    if labels.shape == scan.hu.shape and scan.evenly_spaced and np.allclose(ijk_to_lps, scan.ijk_to_lps, atol=1e-3):
        return labels
    to_index = np.linalg.inv(ijk_to_lps)[2::-1]
    steps = to_index[:, :3] @ np.column_stack([np.zeros(3), scan.row_step_lps, scan.column_step_lps])
    result = np.zeros(scan.hu.shape, labels.dtype)
    for index, origin in enumerate(scan.origins_lps):
        plane = result[index : index + 1]
        ndimage.affine_transform(labels, steps, to_index @ [*origin, 1], plane.shape, plane, 0, "grid-constant")
    return result
