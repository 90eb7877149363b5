"""The nodule recipe's first stage: cropping and quantising the training data into one compact archive."""

import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.stats import entropy

from lungcad_core.files import write_bytes
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.imaging.scan import Scan
from lungcad_core.training.nodules.datasets import NoduleCrop, Row, WholeScan, get_point_lps

MIN_HU = -1024
HU_PER_LEVEL = 24
"""Quantisation adds noise of 7 HU, well below that of any scan, and halves the archive."""
MAX_LABEL = 127
LUNG_BIT = 128
BLOCK_RADIUS_MM = 28
CUBE_RADIUS_MM = 14
SCAN_MARGIN_MM = 8
MIN_SCAN_STEP_MM = 1.2
"""Whole scans with closer slices are averaged in groups."""
OVERVIEW_STEP_MM = 2.4
DIFFERENCE_AXES = (2, 1, 0)
RATING_COLUMNS = ("malignancy_mean", "calcification_mean", "texture_mean", "spiculation_mean")

type SourceKind = Literal["block", "cube", "scan", "overview"]


@dataclass(frozen=True)
class Lesion:
    """The nodule or tumour of a source. Positions are (slice, row, column) millimetres in the frame of its scan."""

    centre_mm: list[float]
    diameter_mm: float
    reader_count: int
    has_mask: bool
    ratings: list[float] | None
    """The readers' means of RATING_COLUMNS."""


@dataclass(frozen=True, eq=False)
class Source:
    """A volume that training patches are sampled from.

    Each "scan" holds the lungs in native pixels, and is followed by its "overview": the whole field of view at
    OVERVIEW_STEP_MM, for coarse patches.
    """

    levels: np.ndarray
    """uint8: (HU - MIN_HU) / HU_PER_LEVEL."""
    labels: np.ndarray
    """uint8: the lesion's segmentation target from 0 to MAX_LABEL, plus LUNG_BIT in the lungs of a whole scan."""
    kind: SourceKind
    patient_id: str
    fold: int
    spacing_mm: list[float]
    origin_mm: list[float]
    marks: list[list[float]]
    """The position and radius of each finding. None of them is a negative."""
    lesion: Lesion | None


def convert_crop(crop: NoduleCrop, kind: SourceKind) -> Source:
    """Return the part of a block or cube that patches around its nodule read."""
    spacing_mm = _get_spacing_mm(crop.scan)
    reader_count = int(crop.row["n_readers"])
    lesion = _describe_lesion(crop.consensus, spacing_mm, reader_count, [float(crop.row[c]) for c in RATING_COLUMNS])
    radius_mm = max(BLOCK_RADIUS_MM if kind == "block" else CUBE_RADIUS_MM, 1.7 * lesion.diameter_mm)
    centre = np.array(lesion.centre_mm) / spacing_mm
    box = _clip_box(centre - radius_mm / spacing_mm, centre + radius_mm / spacing_mm + 1)
    return Source(
        _quantise_hu(crop.scan.hu[box]),
        _quantise_target(crop.consensus[box], np.mean([mask[box] for mask in crop.reader_masks], 0)),
        kind,
        crop.row["patient_id"],
        int(crop.row["fold"]),
        spacing_mm.tolist(),
        (spacing_mm * [span.start for span in box]).tolist(),
        _locate_marks(crop.scan, crop.marks, lesion),
        lesion,
    )


def convert_scan(whole: WholeScan) -> tuple[Source, Source]:
    """Return the scan's "scan" and "overview" sources."""
    axial = whole.scan
    lungs = whole.lungs
    spacing_mm = _get_spacing_mm(axial)
    tumour = np.zeros_like(lungs) if whole.tumour is None else whole.tumour
    lesion = _find_scan_lesion(whole, spacing_mm)
    marks = _locate_marks(axial, whole.marks, lesion)

    lung_box = find_bounding_box(lungs | tumour)
    margin = SCAN_MARGIN_MM / spacing_mm
    box = _clip_box([span.start for span in lung_box] - margin, [span.stop for span in lung_box] + margin)
    group_size = int(np.ceil(MIN_SCAN_STEP_MM / spacing_mm[0]))

    def average_slices(values: np.ndarray) -> np.ndarray:
        cropped = values[box][: len(values[box]) // group_size * group_size]
        return cropped.reshape(-1, group_size, *cropped.shape[1:]).mean(1, np.float32)

    def create_source(kind: SourceKind, arrays: list[np.ndarray], spacing: np.ndarray, origin: np.ndarray) -> Source:
        hu, tumour_fraction, lung_fraction = arrays
        labels = _quantise_target(tumour_fraction, tumour_fraction) + np.uint8(LUNG_BIT) * (lung_fraction >= 0.5)
        geometry = spacing.tolist(), origin.tolist()
        return Source(_quantise_hu(hu), labels, kind, whole.case, whole.fold, *geometry, marks, lesion)

    volumes = (axial.hu, tumour, lungs)
    origin_mm = np.add([span.start for span in box], [(group_size - 1) / 2, 0, 0]) * spacing_mm
    native = create_source("scan", list(map(average_slices, volumes)), spacing_mm * (group_size, 1, 1), origin_mm)
    grid = VolumeGrid.from_scan(axial, OVERVIEW_STEP_MM)
    coarse_volumes = [grid.downsample(values).numpy() for values in volumes]
    return native, create_source("overview", coarse_volumes, np.full(3, OVERVIEW_STEP_MM), grid.corner_mm)


def write_sources(path: Path, sources: Iterable[Source]) -> None:
    """Write the archive that `read_sources` reads."""
    arrays = {}
    records = []
    for index, source in enumerate(sources):
        residuals, difference_count = _compute_residuals(source.levels)
        compressor = zlib.compressobj(strategy=zlib.Z_RLE)
        stream = compressor.compress(np.stack([residuals, source.labels]).tobytes()) + compressor.flush()
        arrays[str(index)] = np.frombuffer(stream, np.uint8)
        record = {field.name: getattr(source, field.name) for field in fields(source)[2:]}
        record["lesion"] = source.lesion and asdict(source.lesion)
        records.append(record | {"shape": source.levels.shape, "difference_count": difference_count})
    buffer = io.BytesIO()
    np.savez(buffer, records=np.frombuffer(json.dumps(records).encode(), np.uint8), **arrays)
    write_bytes(path, buffer.getvalue())


def read_sources(path: Path) -> Iterator[Source]:
    with np.load(path) as archive:
        for index, record in enumerate(json.loads(archive["records"].tobytes())):
            stream = np.frombuffer(zlib.decompress(archive[str(index)]), np.uint8)
            levels, labels = stream.reshape(2, *record.pop("shape"))
            for axis in DIFFERENCE_AXES[: record.pop("difference_count")]:
                levels = levels.cumsum(axis, np.uint8)
            yield Source(levels, labels, **record | {"lesion": record["lesion"] and Lesion(**record["lesion"])})


def _compute_residuals(levels: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the differences modulo 256 along as many DIFFERENCE_AXES as compress best, and that number."""
    alternatives = [levels]
    for axis in DIFFERENCE_AXES:
        alternatives.append(np.diff(alternatives[-1], axis=axis, prepend=np.uint8(0)))
    costs = [entropy(np.bincount(residuals[:, ::5].ravel())) for residuals in alternatives]
    return alternatives[np.argmin(costs)], int(np.argmin(costs))


def _find_scan_lesion(whole: WholeScan, spacing_mm: np.ndarray) -> Lesion | None:
    """Return the contoured tumour or else, without a mask, the largest marked nodule."""
    if whole.tumour is not None:
        return _describe_lesion(whole.tumour, spacing_mm, 4, None)
    nodules = _locate_marks(whole.scan, [row for row in whole.marks if row["kind"] == "nodule"], None)
    if not nodules:
        return None
    *centre_mm, radius_mm = max(nodules, key=lambda mark: mark[3])
    return Lesion(centre_mm, 2 * radius_mm, 4, False, None)


def _describe_lesion(
    mask: np.ndarray, spacing_mm: np.ndarray, reader_count: int, ratings: list[float] | None
) -> Lesion:
    box = find_bounding_box(mask)
    centre = np.argwhere(mask[box]).mean(0) + [span.start for span in box]
    diameter_mm = float((mask[box].shape * spacing_mm)[1:].max())
    return Lesion((centre * spacing_mm).tolist(), diameter_mm, reader_count, True, ratings)


def _locate_marks(axial: Scan, rows: list[Row], lesion: Lesion | None) -> list[list[float]]:
    spacing_mm = _get_spacing_mm(axial)
    marks = [[*(axial.index_at(get_point_lps(row)) * spacing_mm), float(row["diameter_mm"]) / 2] for row in rows]
    if lesion:
        marks.append([*lesion.centre_mm, 0.6 * lesion.diameter_mm])
    return np.round(marks, 2).tolist()


def _get_spacing_mm(axial: Scan) -> np.ndarray:
    return np.array([axial.steps_mm.mean(), *axial.pixel_mm])


def _clip_box(start: np.ndarray, stop: np.ndarray) -> Box:
    slices, rows, columns = (slice(max(round(low), 0), round(high)) for low, high in zip(start, stop, strict=True))
    return slices, rows, columns


def _quantise_hu(hu: np.ndarray) -> np.ndarray:
    return np.rint((hu.astype(np.float32) - MIN_HU) / HU_PER_LEVEL).clip(0, 255).astype(np.uint8)


def _quantise_target(consensus: np.ndarray, reader_fraction: np.ndarray) -> np.ndarray:
    """Each reader's own mask is half of the target; the consensus, as the other half, keeps its boundary at 0.5."""
    return np.rint((consensus + np.minimum(reader_fraction, 1.0)) * (MAX_LABEL / 2)).astype(np.uint8)
