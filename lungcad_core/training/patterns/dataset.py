"""The first stage of the pattern recipe: slabs of real lung, labelled and packed into one compact file."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from lungcad_core import patterns
from lungcad_core.anatomy.inspection import segment_anatomy
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.ild.stacks import SparseStackModel
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import dilate_mask
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.images import read_volume
from lungcad_core.training.patterns.emphysema_patches import HELD_OUT_BLOCKS, PIXEL_MM, load_emphysema_patches
from lungcad_core.training.patterns.real_labels import (
    NOT_PARENCHYMA,
    OUTSIDE,
    UNKNOWN,
    label_parenchyma,
    segment_block_lung,
)
from lungcad_core.training.whole_scans import load_whole_scans, mark_places, read_marks, read_rows

HELD_OUT_SCANS = ("CPTAC", "LungDx", "LIDC-IDRI-0063", "LIDC-IDRI-0350", "LIDC-IDRI-1011")
"""Prefixes of the cases, and patients, that are not trained on."""
HELD_OUT_FOLD = "0"
"""The blocks of this fold's patients are not trained on."""
SHALLOW_BREATH_ABOVE_HU = -760
"""A block whose lung has a denser median than this shows a shallow breath, and is sampled more often."""
SLAB_DEPTH = 4
SLABS_PER_SCAN = 10
MARGIN_MM = 14
ANCHOR_COUNT = 256
HU_LEVELS = np.concatenate([np.arange(-1024, -600, 5), np.arange(-600, 200, 12), np.arange(200, 1300, 60)])
"""The HU that each 8-bit code stands for. The steps are well below the noise of a scan."""


class Source(IntEnum):
    SCAN = 0
    BLOCK = 1
    EXPERT_PATCH = 2
    SHALLOW_BREATH_BLOCK = 3


@dataclass(frozen=True)
class Slab:
    """SLAB_DEPTH axial slices as far apart as the network reads them, or one slice, with labels for each voxel."""

    hu: np.ndarray
    labels: np.ndarray
    pixel_mm: float
    thickness_mm: float
    source: Source
    patient: str = ""
    """Set for blocks, which are scored by patient."""


def prepare_slabs(data_directory: Path, whole_directory: Path | None) -> list[Slab]:
    """Return all training slabs. Without `whole_directory`, the backgrounds come from the gapped series alone."""
    slabs = list(extract_expert_slabs(data_directory))
    if whole_directory is None:
        for path in sorted(data_directory.glob("scans/gapped/*.nii*")):
            if not path.name.startswith(HELD_OUT_SCANS):
                axial = load_scan(path).axial
                slabs += extract_scan_slabs(axial, segment_anatomy(axial), [])
        return slabs
    marks = read_marks(data_directory)
    for case, axial in load_whole_scans(data_directory, whole_directory):
        if not case.startswith(HELD_OUT_SCANS):
            slabs += extract_scan_slabs(axial, segment_anatomy(axial), marks.get(case, []))
    return [*slabs, *extract_block_slabs(data_directory, whole_directory)]


def extract_scan_slabs(axial: Scan, anatomy: Anatomy, marks: list[dict[str, str]]) -> Iterator[Slab]:
    """Yield slabs from base to apex. Marked nodules over 12 mm are consolidation; all else near a mark is unknown."""
    step_mm = float(axial.steps_mm.mean())
    pixel_mm = axial.pixel_mm[0]
    stride = SparseStackModel.compute_slice_stride(step_mm)
    offsets = stride * np.arange(SLAB_DEPTH if step_mm <= SparseStackModel.max_neighbour_step_mm else 1)
    lung_slices = np.flatnonzero(anatomy.lungs.any((1, 2)))
    first_slices = np.linspace(lung_slices[0], lung_slices[-1] - offsets[-1], 2 * SLABS_PER_SCAN + 1)[1::2].astype(int)
    airways = anatomy.airways
    for slab_index, slices in enumerate(np.unique(first_slices)[:, None] + offsets):
        if not anatomy.lungs[slices].any():
            continue
        margin = MARGIN_MM / pixel_mm
        _, rows, columns = find_bounding_box(dilate_mask(anatomy.lungs[slices] > 0, (0, margin, margin), box=True))
        # Few scans have thick slices, so some slabs are averaged to the thickness of their step.
        merged_count = stride if slab_index % 4 == 1 else 1
        merged_slices = (slices + np.arange(merged_count)[:, None] - merged_count // 2).clip(0, len(axial.hu) - 1)
        hu = np.rint(np.maximum(axial.hu[merged_slices, rows, columns], -1024).mean(0, np.float32)).astype(np.int16)
        lung = anatomy.lungs[slices, rows, columns] > 0
        labels = label_parenchyma(hu, lung, pixel_mm, is_reviewed=True)
        labels[lung & dilate_mask(airways[slices, rows, columns], (0, 1, 1))] = NOT_PARENCHYMA
        positions_mm = np.ix_(slices * step_mm, np.r_[rows] * pixel_mm, np.r_[columns] * pixel_mm)
        for mark, (*centre_mm, radius_mm) in zip(marks, mark_places(axial, marks), strict=True):
            if np.abs(positions_mm[0] - centre_mm[0]).min() < 1.5 * radius_mm + 3:
                squared_mm2 = sum((axis - centre) ** 2 for axis, centre in zip(positions_mm, centre_mm, strict=True))
                labels[lung & (squared_mm2 < (1.5 * radius_mm + 3) ** 2)] = UNKNOWN
                if radius_mm > 6 and mark["kind"] == "nodule":
                    labels[lung & (squared_mm2 < radius_mm**2) & (hu > -200)] = patterns.CONSOLIDATION
        yield Slab(hu, labels, pixel_mm, merged_count * step_mm, Source.SCAN)


def extract_block_slabs(data_directory: Path, whole_directory: Path, held_out: bool = False) -> Iterator[Slab]:
    """Yield a slab of each patient, and of every further block with a large nodule or a shallow breath.

    They give the widest sample of patients and scanners, and real ground glass with its readers' outlines.
    """
    seen_patients = set()
    with np.load(data_directory / "whole/block_masks.npz") as reader_masks:
        for row in read_rows(data_directory / "whole/blocks.csv"):
            if (row["fold"] == HELD_OUT_FOLD or row["patient_id"] in HELD_OUT_SCANS) != held_out:
                continue
            slab = _read_block_slab(
                whole_directory / "blocks" / f"{row['block']}.nii.gz", row, reader_masks[row["block"]]
            )
            if slab is None:
                continue
            is_rare = slab.source == Source.SHALLOW_BREATH_BLOCK or _get_nodule_pattern(row) != UNKNOWN
            if is_rare or row["patient_id"] not in seen_patients:
                seen_patients.add(row["patient_id"])
                yield slab


def _read_block_slab(path: Path, row: dict[str, str], reader_mask: np.ndarray) -> Slab | None:
    """Return the slab through a block's nodule, or None if it has hardly any lung, or padding that resembles lung."""
    volume = read_volume(path)
    scan = Scan.from_affine(volume.values, volume.ijk_to_lps)
    axial = scan.axial
    pixel_mm = axial.pixel_mm[0]
    stride = SparseStackModel.compute_slice_stride(float(axial.steps_mm.mean()))
    slices = len(axial.hu) // 2 + stride * (np.arange(SLAB_DEPTH) - 2)
    hu = np.maximum(axial.hu[slices], -1024)
    reader_bits = scan.to_axial(reader_mask)[slices]
    lung = segment_block_lung(hu, reader_bits > 0, pixel_mm)
    if lung.mean() < 0.2 or (hu == -1024).all(1).any() or (hu == -1024).all(2).any():
        return None
    labels = label_parenchyma(hu, lung, pixel_mm, is_reviewed=False)
    labels[lung & dilate_mask(reader_bits > 0, (1, 3 / pixel_mm, 3 / pixel_mm))] = UNKNOWN
    votes = sum((reader_bits >> reader) & 1 for reader in range(4))
    labels[2 * votes >= int(row["n_readers"])] = _get_nodule_pattern(row)
    source = Source.SHALLOW_BREATH_BLOCK if np.median(hu[lung]) > SHALLOW_BREATH_ABOVE_HU else Source.BLOCK
    return Slab(hu, labels, pixel_mm, float(row["slice_thickness_mm"]), source, row["patient_id"])


def extract_expert_slabs(data_directory: Path) -> Iterator[Slab]:
    """Yield the experts' patches that are not held out. A patch's label applies to all of its aerated lung."""
    patches = load_emphysema_patches(data_directory / "patterns/emphysema.npz")
    patches = patches.select_rows(~np.isin(patches.patients, HELD_OUT_BLOCKS))
    for hu, subtype in zip(patches.hu[:, None], patches.labels, strict=True):
        lung = segment_block_lung(hu, np.zeros(hu.shape, bool), PIXEL_MM)
        labels = np.where(lung, patterns.NORMAL if subtype == "NT" else patterns.EMPHYSEMA, OUTSIDE)
        yield Slab(hu, labels.astype(np.uint8), PIXEL_MM, 1.0, Source.EXPERT_PATCH)


def pack_slabs(slabs: list[Slab]) -> dict[str, np.ndarray]:
    """Return the slabs as flat arrays that compress to about 5 bits for each voxel."""
    rng = np.random.default_rng(0)
    slabs = [slab for slab in slabs if (slab.labels != OUTSIDE).any()]
    thresholds = (HU_LEVELS[1:] + HU_LEVELS[:-1]) / 2
    code_table = np.searchsorted(thresholds, np.arange(-1024, HU_LEVELS[-1] + 1)).astype(np.uint8)
    codes = np.concatenate([code_table.take(slab.hu.ravel().astype(int) + 1024, mode="clip") for slab in slabs])
    return {
        "hu_code_differences": np.diff(codes, prepend=np.uint8(0)),
        "labels": np.concatenate([slab.labels.ravel() for slab in slabs]),
        "shapes": np.array([slab.hu.shape for slab in slabs]),
        "pixel_mm": np.array([slab.pixel_mm for slab in slabs], np.float32),
        "thickness_mm": np.array([slab.thickness_mm for slab in slabs], np.float32),
        "sources": np.array([slab.source for slab in slabs]),
        # Window centres: random rows and columns within the lung.
        "anchors": np.array(
            [rng.choice(np.argwhere((slab.labels != OUTSIDE).any(0)), ANCHOR_COUNT) for slab in slabs], np.int16
        ),
    }


def _get_nodule_pattern(row: dict[str, str]) -> int:
    """Return the pattern of a block's nodule, if it is large enough for a 3 mm cell to show it, or else UNKNOWN."""
    texture = float(row["texture_mean"])
    volume_mm3 = float(row["volume_mm3"])
    if texture <= 2.5 and volume_mm3 > 150:
        return patterns.GROUND_GLASS
    if texture >= 4.5 and volume_mm3 > 1500:
        return patterns.CONSOLIDATION
    return UNKNOWN
