"""The whole chest scans that the 3D networks are trained on, and their marks."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan

SCAN_CREDIT = (
    "The Cancer Imaging Archive: LIDC-IDRI, SPIE-AAPM LUNGx, QIN LUNG CT, LungCT-Diagnosis, NSCLC Radiogenomics, "
    "4D-Lung, CPTAC-LSCC and Lung-PET-CT-Dx, CC BY"
)
LESIONS = Path(__file__).with_name("lesions.csv")
"""Model-labelled tumours and doubtful findings in the scans that no reader marked."""

type Marks = dict[str, list[dict[str, str]]]


def read_rows(path: Path) -> list[dict[str, str]]:
    """A table of the training data."""
    if not path.is_file():
        raise LungCADError("The training data lack this table. See the file formats page.", path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def load_whole_scans(data: Path, whole: Path) -> Iterator[tuple[str, Scan]]:
    """Each case of `data`/whole/scans.csv whose licence allows training, and its axial scan from `whole`/case."""
    for row in read_rows(data / "whole/scans.csv"):
        if row["use"] == "train":
            yield row["case"], load_scan(whole / row["case"]).axial


def read_marks(data: Path) -> Marks:
    """LUNA16's marks by series and by patient, and our own by case."""
    marks = defaultdict(list)
    for row in read_rows(data / "whole/marks.csv"):
        marks[row["series_uid"]].append(row)
        marks[row["patient_id"]].append(row)
    for row in read_rows(LESIONS):
        marks[row["case"]].append(row)
    return marks


def mark_places(axial: Scan, rows: list[dict[str, str]]) -> np.ndarray:
    """[mark, 4]: each centre and radius, in millimetres from the first voxel."""
    values = np.array([[row[name] for name in ("L_mm", "P_mm", "S_mm", "diameter_mm")] for row in rows], float)
    values = values.reshape(-1, 4)
    voxel_mm = [axial.steps_mm.mean(), *axial.pixel_mm]
    return np.column_stack([axial.index_at(values[:, :3]) * voxel_mm, values[:, 3] / 2])
