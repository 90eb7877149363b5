"""Reading the nodule recipe's 3D data: blocks and cubes around readers' nodules, and whole scans."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lungcad_core.anatomy.lungs import segment_lungs
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.images import read_volume
from lungcad_core.imaging.volume_files.segmentations import resample_labels
from lungcad_core.training.nodules.splits import NO_FOLD, Split, get_split
from lungcad_core.training.whole_scans import Marks, read_marks, read_rows

type Row = dict[str, str]

BLOCK_PADDING_HU = -1024
SAME_NODULE_DISTANCE_MM = 5


@dataclass(frozen=True, eq=False)
class NoduleCrop:
    """An axial crop around one nodule, with its table row and the reference marks of its series."""

    scan: Scan
    consensus: np.ndarray
    reader_masks: list[np.ndarray]
    """Of a cube, only the consensus."""
    row: Row
    marks: list[Row]


@dataclass(frozen=True, eq=False)
class WholeScan:
    """An axial scan with its model-labelled lungs, its marks and any reference contour of its tumour."""

    case: str
    fold: int
    scan: Scan
    lungs: np.ndarray
    marks: list[Row]
    tumour: np.ndarray | None


def get_point_lps(row: Row) -> np.ndarray:
    return np.array([float(row[f"{axis}_mm"]) for axis in "LPS"])


@dataclass(frozen=True)
class VolumeDataset:
    """The tables in `data_directory`, and the images in `whole_directory` that they list."""

    data_directory: Path
    whole_directory: Path

    @cached_property
    def marks(self) -> Marks:
        return read_marks(self.data_directory)

    @cached_property
    def nodule_rows(self) -> dict[str, Row]:
        return {row["nodule_id"]: row for row in read_rows(self.data_directory / "nodules/nodules.csv")}

    @cached_property
    def block_rows(self) -> list[Row]:
        return read_rows(self.data_directory / "whole/blocks.csv")

    def read_blocks(self, split: Split) -> Iterator[NoduleCrop]:
        """Yield the blocks of `split`, without the slices that pad them beyond their scan."""
        with np.load(self.data_directory / "whole/block_masks.npz") as masks:
            for row in self.block_rows:
                if get_split(row["patient_id"], int(row["fold"])) != split:
                    continue
                image = read_volume(self.whole_directory / "blocks" / f"{row['block']}.nii.gz")
                imaged = np.flatnonzero((image.values != BLOCK_PADDING_HU).any((1, 2)))
                slices = slice(imaged[0], imaged[-1] + 1)
                ijk_to_lps = image.ijk_to_lps.copy()
                ijk_to_lps[:3, 3] += slices.start * ijk_to_lps[:3, 2]
                scan = Scan.from_affine(image.values[slices], ijk_to_lps)
                reader_bits = scan.to_axial(masks[row["block"]][slices])
                reader_masks = [mask for reader in range(4) if (mask := reader_bits & (1 << reader) > 0).any()]
                consensus = 2 * np.sum(reader_masks, 0, np.uint8) >= int(row["n_readers"])
                yield NoduleCrop(scan.axial, consensus, reader_masks, row, self.marks[row["series_uid"]])

    def read_cubes(self, split: Split) -> Iterator[NoduleCrop]:
        """Yield the cubes of `split` whose nodule has no block. Their 8-bit values span -1024 to 300 HU."""
        rows = read_rows(self.data_directory / "whole/cubes.csv")
        for cube_row in rows:
            row = self.nodule_rows[cube_row["nodule_id"]] | cube_row
            if get_split(row["patient_id"], int(row["fold"])) != split or self._has_block(row):
                continue
            image = read_volume(self.whole_directory / "cubes/img" / f"{row['cube']}.nii.gz")
            labels = read_volume(self.whole_directory / "cubes/seg" / f"{row['cube']}.nii.gz")
            hu = np.rint(image.values * np.float32(1324 / 255) - 1024).astype(np.int16)
            scan = Scan.from_affine(hu, image.ijk_to_lps)
            mask = scan.to_axial(labels.values > 0)
            neighbours = [
                self.nodule_rows[other["nodule_id"]] | other | {"kind": "ignore"}
                for other in rows
                if other["series_uid"] == row["series_uid"]
            ]
            if mask.any():
                yield NoduleCrop(scan.axial, mask, [mask], row, self.marks[row["series_uid"]] + neighbours)

    def read_scans(self, split: Split, fully_marked: bool = False) -> Iterator[WholeScan]:
        """Yield the whole scans of `split` that weights may learn from, and whose findings are marked.

        With `fully_marked`, only those whose marks are LUNA16's reference, not model-labelled.
        """
        folds = {row["patient_id"]: int(row["fold"]) for row in self.nodule_rows.values()}
        for row in read_rows(self.data_directory / "whole/scans.csv"):
            case = row["case"]
            fold = folds.get(case, NO_FOLD)
            has_marks = any("series_uid" in mark or not fully_marked for mark in self.marks[case])
            if row["use"] == "train" and has_marks and get_split(case, fold) == split:
                scan = load_scan(self.whole_directory / case).axial
                lungs = segment_lungs(scan) > 0
                yield WholeScan(case, fold, scan, lungs, self.marks[case], self._read_tumour(case, scan))

    def _read_tumour(self, case: str, axial: Scan) -> np.ndarray | None:
        path = self.data_directory / "whole/tumors" / f"{case}.nii.gz"
        if not path.exists():
            return None
        contour = read_volume(path)
        return resample_labels((contour.values > 0).view(np.uint8), contour.ijk_to_lps, axial) > 0

    def _has_block(self, row: Row) -> bool:
        return any(
            np.linalg.norm(get_point_lps(block) - get_point_lps(row)) < SAME_NODULE_DISTANCE_MM
            for block in self.block_rows
            if block["series_uid"] == row["series_uid"]
        )
