"""The nodule training format: nodules.csv, slices.npz and, optionally, volumes.npz in one directory."""

from __future__ import annotations

import csv
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike

TASKS = ("all", "clear")
LIDC_CREDITS = (
    "LIDC-IDRI (Armato et al. 2011, The Cancer Imaging Archive), CC BY 3.0",
    "LUNA16 (Setio et al. 2017), CC BY 4.0",
)


def classify_texture(mean_texture: np.ndarray) -> np.ndarray:
    """Return 0 non-solid, 1 part-solid or 2 solid for each of the readers' mean texture ratings."""
    return np.digitize(mean_texture, [2.5, 3.51])


@dataclass(frozen=True)
class NoduleSet:
    """A table of nodules, and the largest axial slice of each with the number of readers who included each pixel."""

    directory: Path
    columns: dict[str, np.ndarray]
    hu: np.ndarray
    votes: np.ndarray

    @classmethod
    def load(cls, directory: PathLike) -> NoduleSet:
        """Read `directory`, or its subdirectory `nodules` if it has one."""
        directory = Path(directory)
        if (directory / "nodules").is_dir():
            directory /= "nodules"
        try:
            with (directory / "nodules.csv").open(encoding="utf-8-sig", newline="") as file:
                rows = list(csv.DictReader(file))
            with np.load(directory / "slices.npz") as arrays:
                columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
                if not np.array_equal(columns["nodule_id"], arrays["nodule_id"]):
                    raise ValueError("nodules.csv and slices.npz list different nodules")
                return cls(directory, columns, arrays["hu"], arrays["votes"])
        except (OSError, LookupError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise LungCADError(
                f"{directory} is not a nodule set ({error}). `lungcad import lidc` makes one."
            ) from error

    def __len__(self) -> int:
        return len(self.hu)

    def get_numeric_column(self, column: str) -> np.ndarray:
        """A numeric column of the table."""
        try:
            return self.columns[column].astype(float)
        except (KeyError, ValueError) as error:
            raise LungCADError(f"nodules.csv needs a number in each row of a column {column!r}.") from error

    def select_rows(self, rows: np.ndarray) -> NoduleSet:
        """The nodules at these indices, or where this boolean array is true."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        return NoduleSet(self.directory, columns, self.hu[rows], self.votes[rows])

    @property
    def patients(self) -> np.ndarray:
        return self.columns["patient_id"]

    @cached_property
    def pixel_mm(self) -> np.ndarray:
        return self.get_numeric_column("pixel_spacing_mm")

    @cached_property
    def outlines(self) -> np.ndarray:
        """The pixels that at least half of the readers included. Empty for the few where they did not overlap."""
        return self.votes * 2 >= self.get_numeric_column("n_readers")[:, None, None]

    @property
    def types(self) -> np.ndarray:
        return classify_texture(self.get_numeric_column("texture_mean"))

    def task(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Which nodules belong to the task, and which of all nodules are positive under it."""
        rating = self.get_numeric_column("malignancy_median" if name == "clear" else "malignancy_mean")
        has_readers = self.get_numeric_column("n_readers") >= (3 if name == "clear" else 1)
        return has_readers & (rating != 3), rating > 3

    @cached_property
    def volumes(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """HU and votes in 3D, by row, for the nodules that have them."""
        if not (self.directory / "volumes.npz").exists():
            return {}
        with np.load(self.directory / "volumes.npz") as arrays:
            stored = set(arrays.files)
            return {
                row: (arrays[f"{name}_hu"], arrays[f"{name}_votes"])
                for row, name in enumerate(self.columns["nodule_id"])
                if f"{name}_hu" in stored
            }
