"""Findings other than nodules and masses, and their measurement."""

import base64
import zlib
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from scipy import ndimage

from lungcad_core.anatomy.names import LOBES, SIDES
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.nodule.result import Nodule, get_box_grid

PARENCHYMAL_KINDS = ("multifocal", "consolidation")
PLEURAL_KINDS = ("effusion", "pneumothorax")
KINDS = (*PARENCHYMAL_KINDS, *PLEURAL_KINDS)
SAMPLE_STEP_MM = 2.5
MIN_INVOLVED_FRACTION = 0.03
"""A side or a lobe is involved if it holds this fraction of the finding's volume."""
MIN_REGION_FRACTION = 0.01
"""Smaller fragments, relative to the largest region, are not counted."""


@dataclass(frozen=True, eq=False)
class Opacity:
    """An abnormal region of the lungs or the pleural space, or a group of such regions."""

    kind: str
    """One of `KINDS`."""
    side: str
    """Either "right" or "left"; for multifocal opacities also "both"."""
    volume_ml: float | None
    """None on one slice, or on gapped slices."""
    lobes: tuple[str, ...]
    """The involved lobes, by decreasing volume. Empty for pleural findings, or if the lobes are unknown."""
    centre_lps: Point
    """A point inside the largest region."""
    long_axis_mm: float
    """The longer side of the largest region's axial bounding box."""
    region_count: int
    mean_hu: float
    model: dict[str, Any]
    """The stamp of the model whose segmentation it rests on."""
    box: Box = field(repr=False)
    """The part of `scan.hu` that `mask` covers."""
    mask: np.ndarray = field(repr=False)
    grid: tuple[float, ...] = field(repr=False)
    name: str = ""
    confirmed: bool = False
    """Whether a reader has accepted it."""
    suggests_infection: bool = False
    """True for multifocal opacities and for segmental or lobar consolidation; false for a small band or scar."""

    mask_on = Nodule.mask_on

    def to_dict(self) -> dict[str, Any]:
        """All fields but the segmentation, as JSON values."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}


def measure_opacity(
    scan: Scan,
    kind: str,
    model: dict[str, Any],
    box: Box,
    mask: np.ndarray,
    side_labels: np.ndarray | None,
    lobe_labels: np.ndarray | None = None,
) -> Opacity:
    """Measure a non-empty `mask` of `scan.hu[box]`. The label arrays are like `scan.hu[box]`."""
    inner_box = find_bounding_box(mask)
    box = offset_box(inner_box, [span.start for span in box])
    mask = mask[inner_box]
    voxels = _sample_voxels(scan, mask)
    side = _find_side(scan, box, None if side_labels is None else side_labels[inner_box][*voxels.T], kind)
    lobes = () if lobe_labels is None else _list_involved(lobe_labels[inner_box][*voxels.T], LOBES)
    region_count, largest_region = _find_largest_region(scan, voxels)
    points_lps = scan.point_at(largest_region + [span.start for span in box])
    centre_lps = points_lps[np.linalg.norm(points_lps - points_lps.mean(0), axis=1).argmin()]
    axial_extent = np.ptp(scan.axial.index_at(points_lps), axis=0)[1:] + 1
    return Opacity(
        kind=kind,
        side=side,
        volume_ml=_measure_volume_ml(scan, box, mask),
        lobes=lobes,
        centre_lps=tuple(centre_lps.tolist()),
        long_axis_mm=round(float((axial_extent * scan.axial.pixel_mm).max()), 1),
        region_count=region_count,
        mean_hu=round(float(as_hu(scan.hu[box][*voxels.T]).mean()), 1),
        model=model,
        box=box,
        mask=mask,
        grid=get_box_grid(scan, box),
        name="Multifocal opacities" if kind == "multifocal" else f"{side.capitalize()} {kind}",
    )


def subtract_nodule(scan: Scan, opacity: Opacity, nodule: Nodule) -> Opacity | None:
    """The opacity without the nodule's voxels: itself if they share none, and None if under a tenth remains."""
    shared_count = nodule.count_shared_voxels(opacity)  # type: ignore[arg-type]
    if not shared_count:
        return opacity
    if shared_count > 0.9 * np.count_nonzero(opacity.mask):
        return None
    mask = opacity.mask.copy()
    erase_mask(mask, opacity.box, nodule.box, nodule.mask)
    return replace(opacity, mask=mask, volume_ml=_measure_volume_ml(scan, opacity.box, mask))


def offset_box(box: Box, offsets: list[int]) -> Box:
    planes, rows, columns = (
        slice(span.start + offset, span.stop + offset) for span, offset in zip(box, offsets, strict=True)
    )
    return planes, rows, columns


def erase_mask(mask: np.ndarray, box: Box, erased_box: Box, erased_mask: np.ndarray) -> None:
    """Clear the voxels of `erased_mask` in `mask`. Each covers its box of the same scan."""
    planes, rows, columns = (
        slice(max(first.start, second.start), min(first.stop, second.stop))
        for first, second in zip(box, erased_box, strict=True)
    )
    shared_box = (planes, rows, columns)
    if all(span.start < span.stop for span in shared_box):
        erased = erased_mask[offset_box(shared_box, [-span.start for span in erased_box])]
        mask[offset_box(shared_box, [-span.start for span in box])] &= ~erased


def pack_opacity(opacity: Opacity) -> dict[str, Any]:
    """JSON values. The mask is compressed, since it may span both lungs."""
    mask = base64.b64encode(zlib.compress(np.packbits(opacity.mask).tobytes(), 1)).decode()
    box = [[int(span.start), int(span.stop)] for span in opacity.box]
    return {"analysis": opacity.to_dict(), "box": box, "mask": mask}


def unpack_opacity(packed: dict[str, Any], scan: Scan) -> Opacity:
    planes, rows, columns = (slice(*span) for span in packed["box"])
    box = (planes, rows, columns)
    shape = [stop - start for start, stop in packed["box"]]
    bits = np.frombuffer(zlib.decompress(base64.b64decode(packed["mask"])), np.uint8)
    mask = np.unpackbits(bits, count=int(np.prod(shape))).reshape(shape).view(bool)
    values = packed["analysis"] | {name: tuple(packed["analysis"][name]) for name in ("lobes", "centre_lps")}
    return Opacity(**values, box=box, mask=mask, grid=get_box_grid(scan, box))


def _get_strides(scan: Scan) -> np.ndarray:
    voxel_mm = np.array([np.median(scan.slice_widths_mm), *scan.pixel_mm])
    return np.maximum(SAMPLE_STEP_MM // voxel_mm, 1).astype(int)


def _sample_voxels(scan: Scan, mask: np.ndarray) -> np.ndarray:
    """The indices of the mask's voxels on a lattice of about `SAMPLE_STEP_MM`, and at least one."""
    strides = _get_strides(scan)
    voxels = np.argwhere(mask[:: strides[0], :: strides[1], :: strides[2]]) * strides
    return voxels if len(voxels) else np.argwhere(mask)[:1]


def _find_largest_region(scan: Scan, voxels: np.ndarray) -> tuple[int, np.ndarray]:
    """The number of regions among the sampled `voxels`, and the voxels of the largest."""
    cells = voxels // _get_strides(scan)
    lattice = np.zeros(cells.max(0) + 1, bool)
    lattice[*cells.T] = True
    labels = ndimage.label(lattice, np.ones((3, 3, 3)))[0][*cells.T]
    sizes = np.bincount(labels)
    return int((sizes > MIN_REGION_FRACTION * sizes.max()).sum()), voxels[labels == sizes.argmax()]


def _list_involved(labels: np.ndarray, names: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the label values from 1 that are frequent enough, the most frequent first."""
    counts = np.bincount(labels, minlength=len(names) + 1)[1:]
    order = np.argsort(-counts, kind="stable")
    return tuple(names[index] for index in order if counts[index] > MIN_INVOLVED_FRACTION * counts.sum())


def _find_side(scan: Scan, box: Box, side_labels: np.ndarray | None, kind: str) -> str:
    """Without labels, the side is that of the image's midline."""
    sides = () if side_labels is None else _list_involved(side_labels, SIDES)
    if sides:
        return "both" if len(sides) > 1 and kind == "multifocal" else sides[0]
    centre_lps = scan.point_at([(span.start + span.stop - 1) / 2 for span in box])
    return SIDES[int(scan.axial.index_at(centre_lps)[2] > scan.axial.hu.shape[2] / 2)]


def _measure_volume_ml(scan: Scan, box: Box, mask: np.ndarray) -> float | None:
    if len(scan.hu) == 1 or (scan.gaps & ~scan.holes).any():
        return None
    voxel_counts = [np.count_nonzero(plane) for plane in mask]
    return round(float(voxel_counts @ scan.slice_widths_mm[box[0]] * np.prod(scan.pixel_mm) / 1000), 1)
