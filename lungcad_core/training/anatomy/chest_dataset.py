"""The first stage of the chest recipe: labelled scans, labelled blocks and tumour templates, in one compact file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lungcad_core.anatomy.inspection import segment_anatomy
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid, convert_index_to_position
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.images import read_volume
from lungcad_core.imaging.volume_files.segmentations import resample_labels
from lungcad_core.simulation.tumours import TEMPLATE_REACH, TEMPLATE_SIZE
from lungcad_core.training.anatomy.chest_labels import LabelledVolume, label_block, label_whole_scan
from lungcad_core.training.anatomy.volume_archive import load_volumes, quantise_hu, save_volumes
from lungcad_core.training.whole_scans import Marks, load_whole_scans, mark_places, read_marks, read_rows

HELD_OUT_TUMOUR_CASES = ("QIN-LSC-0028", "QIN-LSC-0049", "QIN-LSC-0055")
HELD_OUT_CLEAR_CASES = ("LIDC-IDRI-0028", "LIDC-IDRI-0306", "LIDC-IDRI-0769")
HELD_OUT_CONSOLIDATION_CASE = "LIDC-IDRI-1009"
HELD_OUT_CASES = (*HELD_OUT_TUMOUR_CASES, *HELD_OUT_CLEAR_CASES, HELD_OUT_CONSOLIDATION_CASE)
MIN_TEMPLATE_VOLUME_MM3 = 1000
MIN_TEMPLATE_TEXTURE = 4
CONTOUR_TEMPLATE_REPEATS = 8
"""Real cancers' templates are repeated, since the nodules' far outnumber them."""


@dataclass(frozen=True, eq=False)
class ChestDataset:
    """Each scan and block is uint8 [2, slice, row, column]: quantised HU, and the flags of `chest_labels`."""

    scans: list[np.ndarray]
    blocks: list[np.ndarray]
    templates: list[np.ndarray]
    """Each is uint8 [2, *TEMPLATE_SIZE³]: quantised HU, and the mask's fraction from 0 to 255."""

    def save(self, path: Path) -> None:
        save_volumes(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        groups = load_volumes(path)
        return cls(groups["scans"], groups["blocks"], groups["templates"])


def build_chest_dataset(data: Path, whole: Path | None) -> ChestDataset:
    """Label the training scans and blocks in `whole` or, without it, the gapped scans in `data`."""
    dataset = ChestDataset([], [], [])
    marks = read_chest_marks(data) if whole else {}
    for case, axial in _iterate_scans(data, whole):
        if case not in HELD_OUT_CASES:
            add_scan(dataset, axial, marks.get(case, []), load_tumour_contour(data, case, axial) if whole else None)
    if whole and (whole / "blocks").is_dir():
        add_blocks(dataset, data, whole, read_rows(data / "whole/blocks.csv"))
    return dataset


def read_chest_marks(data: Path) -> Marks:
    """Return the marks by case. A LIDC patient who is not in LUNA16 gets the positions of their nodules' cubes."""
    marks = read_marks(data)
    if (data / "whole/cubes.csv").exists():
        diameters = {row["nodule_id"]: row["diameter_mm"] for row in read_rows(data / "nodules/nodules.csv")}
        marked_patients = set(marks)
        for row in read_rows(data / "whole/cubes.csv"):
            if row["patient_id"] not in marked_patients and row["nodule_id"] in diameters:
                marks[row["patient_id"]].append(row | {"kind": "nodule", "diameter_mm": diameters[row["nodule_id"]]})
    return marks


def add_scan(dataset: ChestDataset, axial: Scan, marks: list[dict[str, str]], contour: np.ndarray | None) -> None:
    lesions_mm = mark_places(axial, [mark for mark in marks if mark["kind"] == "nodule"])
    uncertain_mm = mark_places(axial, [mark for mark in marks if mark["kind"] != "nodule"])
    volume = label_whole_scan(axial, segment_anatomy(axial), lesions_mm, uncertain_mm, contour)
    dataset.scans.append(_quantise(volume))
    if contour is not None:
        dataset.templates.extend([_extract_template(axial, contour)] * CONTOUR_TEMPLATE_REPEATS)


def add_blocks(dataset: ChestDataset, data: Path, whole: Path, rows: list[dict[str, str]]) -> None:
    """Add each patient's block with the largest nodule, since blocks overlap, and a template of each large nodule."""
    largest = {row["patient_id"]: row for row in sorted(rows, key=lambda row: float(row["volume_mm3"]))}
    with np.load(data / "whole/block_masks.npz") as reader_masks:
        for row in rows:
            is_largest = row is largest[row["patient_id"]]
            is_solid = float(row["texture_mean"]) >= MIN_TEMPLATE_TEXTURE
            is_template = is_solid and float(row["volume_mm3"]) >= MIN_TEMPLATE_VOLUME_MM3
            if row["patient_id"] in HELD_OUT_CASES or not (is_largest or is_template):
                continue
            block = load_scan(whole / f"blocks/{row['block']}.nii.gz")
            bits = block.to_axial(reader_masks[row["block"]])
            votes = np.sum([bits >> reader & 1 for reader in range(4)], axis=0)
            consensus = 2 * votes >= min(int(row["n_readers"]), 4)
            if is_largest:
                dataset.blocks.append(_quantise(label_block(block.axial, consensus | (bits >= 128))))
            if is_template and consensus.any():
                dataset.templates.append(_extract_template(block.axial, consensus))


def load_tumour_contour(data: Path, case: str, axial: Scan) -> np.ndarray | None:
    """Return the case's reference contour as a boolean array like `axial.hu`, or None if it has none."""
    path = data / f"whole/tumors/{case}.nii.gz"
    if not path.exists():
        return None
    contour = read_volume(path)
    return resample_labels(contour.values.astype(np.uint8), contour.ijk_to_lps, axial) > 0


def _iterate_scans(data: Path, whole: Path | None) -> Iterator[tuple[str, Scan]]:
    if whole:
        return load_whole_scans(data, whole)
    return ((path.name, load_scan(path).axial) for path in sorted(data.glob("scans/gapped/*.nii*")))


def _quantise(volume: LabelledVolume) -> np.ndarray:
    return np.stack([quantise_hu(volume.hu), volume.labels])


def _extract_template(axial: Scan, mask: np.ndarray) -> np.ndarray:
    box = find_bounding_box(mask)
    voxels = np.argwhere(mask[box]) + [span.start for span in box]
    volume_mm3 = len(voxels) * np.prod(axial.pixel_mm) * np.median(axial.steps_mm)
    radius_mm = (3 * volume_mm3 / (4 * np.pi)) ** (1 / 3)
    spacing_mm = 2 * TEMPLATE_REACH * radius_mm / TEMPLATE_SIZE
    grid = VolumeGrid(axial, convert_index_to_position(axial, voxels.mean(0)), spacing_mm, (TEMPLATE_SIZE,) * 3)
    fraction = (255 * grid.downsample(mask).numpy()).round().astype(np.uint8)
    return np.stack([quantise_hu(grid.downsample(axial.hu).numpy()), fraction])
