"""A TCIA download of LIDC-IDRI, as DICOM and XML, into the nodule training format."""

import re
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike, write_atomically
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.dicom.frames import read_frames
from lungcad_core.imaging.dicom.loading import read_dicom
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.paper.lidc_folds import get_shipped_fold
from lungcad_core.parallel import run_tasks
from lungcad_core.progress import Progress, ignore_progress, scale_progress
from lungcad_core.tables import write_table
from lungcad_core.training.nodules.lidc_annotations import RATINGS, Mark, group_marks, read_marks

SLICE_RADIUS_PIXELS = 35
VOLUME_MARGIN_PIXELS = 16
"""Pixels kept on each side: of the centre in a slice, and of the outlines in a volume."""
FOLD_COUNT = 5
FILES = ("nodules.csv", "slices.npz", "volumes.npz")


@dataclass(frozen=True)
class ImportedNodule:
    """One nodule: its row of the table, and HU with readers' votes, on its widest slice and in 3D."""

    row: dict[str, Any]
    widest: tuple[np.ndarray, np.ndarray]
    volume: tuple[np.ndarray, np.ndarray] | None


def import_lidc(
    source: PathLike, out: PathLike, jobs: int | None = None, progress: Progress = ignore_progress
) -> dict[str, Any]:
    """Write nodules.csv, slices.npz and volumes.npz to `out`, and return counts and the `skipped` inputs.

    XML files are matched to series by UID, so they may lie anywhere under `source`.
    """
    source = Path(source)
    out = Path(out)
    if existing := [name for name in FILES if (out / name).exists()]:
        raise LungCADError(f"{out} already holds {existing[0]}. Choose another directory, or delete that file.")
    marks, files, skipped = _index_download(source, scale_progress(progress, 0, 0.3))
    tasks = [(uid, files[uid], marks[uid]) for uid in sorted(files) if marks.get(uid)]
    skipped += [f"Series {uid} has no annotation XML." for uid in sorted(set(files) - set(marks))]
    nodules: list[ImportedNodule] = []
    for number, (imported, problems) in enumerate(run_tasks(_import_series, tasks, jobs), 1):
        nodules = nodules + imported
        skipped = skipped + problems
        progress(0.3 + 0.7 * number / len(tasks), "Extracting nodules")
    if not nodules:
        cause = skipped[0] if skipped else f"It holds {len(files)} CT series and annotations of {len(marks)}."
        raise LungCADError(
            f"No outlined nodule was found in {source}. {cause} Give the folder with both DICOM and XML."
        )
    nodules.sort(key=lambda nodule: nodule.row["nodule_id"])
    _write_dataset(nodules, out)
    patients, series = (len({nodule.row[key] for nodule in nodules}) for key in ("patient_id", "series_uid"))
    return {"nodules": len(nodules), "patients": patients, "series": series, "skipped": sorted(skipped)}


def _index_download(source: Path, progress: Progress) -> tuple[dict[str, list[Mark]], dict[str, list[Path]], list[str]]:
    """Marks and CT files by series UID, and what could not be read."""
    paths = sorted(path for path in source.rglob("*") if path.is_file() and not path.name.startswith("."))
    marks: dict[str, list[Mark]] = {}
    files = defaultdict(list)
    damaged = set()
    skipped = []
    for number, path in enumerate(paths):
        progress(number / len(paths), "Reading headers")
        try:
            if path.suffix.lower() != ".xml":
                for frame in read_frames(path)[:1]:
                    if frame.header.get("Modality", "CT") == "CT":
                        files[str(frame.header.get("SeriesInstanceUID", ""))].append(path.resolve())
            elif (read := read_marks(path)) and len(read[1]) >= len(marks.get(read[0], [])):
                # TCIA serves each XML both beside its series and in an archive. Readers must not count twice.
                marks[read[0]] = read[1]
        except LungCADError as error:
            skipped.append(str(error))
            damaged.add(path.resolve().parent)
    return marks, {uid: series for uid, series in files.items() if series[0].parent not in damaged}, skipped


def _import_series(task: tuple[str, list[Path], list[Mark]]) -> tuple[list[ImportedNodule], list[str]]:
    uid, files, marks = task
    try:
        # An empty file belongs to no series, but the reader names it if this one lacks a slice.
        empty_files = [path for path in files[0].parent.iterdir() if path.is_file() and not path.stat().st_size]
        scan = read_dicom([*files, *empty_files])
        header = read_frames(files[0])[0].header
        patient = scan.details.patient_id
        if not re.fullmatch(r"LIDC-IDRI-\d{4}", patient):
            # Any other ID may be a real one.
            raise LungCADError("Its patient ID is not one of LIDC-IDRI's. Use the files as TCIA serves them.")
        fold = get_shipped_fold(patient)
        record = {"patient_id": patient, "fold": zlib.crc32(patient.encode()) % FOLD_COUNT if fold is None else fold}
        record |= {"pixel_spacing_mm": f"{scan.pixel_mm[0]:g}", "slice_thickness_mm": scan.details.thickness_mm}
        record |= {"slice_spacing_mm": float(np.median(scan.slice_widths_mm)), "series_uid": uid}
        record |= {"manufacturer": str(header.get("Manufacturer") or "unknown")}
        name = f"{patient}_s{zlib.crc32(uid.encode()):08x}"
        groups = enumerate(group_marks(marks, scan))
        return [
            _extract_nodule(scan, group, {"nodule_id": f"{name}_n{number:02}"} | record) for number, group in groups
        ], []
    except LungCADError as error:
        return [], [f"Series {uid}: {error}"]


def _extract_nodule(scan: Scan, marks: list[Mark], record: dict[str, Any]) -> ImportedNodule:
    votes = np.zeros(scan.hu.shape, np.uint8)
    for mark in marks:
        votes[tuple(mark.compute_voxels(scan).T)] += 1
    planes, *spans = find_bounding_box(votes)
    box = (
        planes,
        *(slice(max(span.start - VOLUME_MARGIN_PIXELS, 0), span.stop + VOLUME_MARGIN_PIXELS) for span in spans),
    )
    consensus = votes[box] * 2 >= len(marks)
    voxels = np.argwhere(consensus if consensus.any() else votes[box]) + np.array([span.start for span in box])
    plane = int(np.bincount(voxels[:, 0]).argmax())
    row, column = np.rint(voxels[voxels[:, 0] == plane, 1:].mean(0)).astype(int).tolist()
    window = np.s_[row : row + 2 * SLICE_RADIUS_PIXELS + 1, column : column + 2 * SLICE_RADIUS_PIXELS + 1]
    widest = (
        np.pad(scan.hu[plane], SLICE_RADIUS_PIXELS, "edge")[window].copy(),
        np.pad(votes[plane], SLICE_RADIUS_PIXELS)[window].copy(),
    )
    ratings = {name: [mark.ratings[name] for mark in marks] for name in RATINGS}
    record = record | {"n_readers": len(marks), "malignancy_ratings": "|".join(map(str, ratings["malignancy"]))}
    record |= {f"{name}_mean": float(np.mean(values)) for name, values in ratings.items()}
    record |= {"malignancy_median": float(np.median(ratings["malignancy"]))}
    record |= {"diameter_mm": float(np.mean([mark.measure_diameter_mm(scan) for mark in marks]))}
    record |= dict(zip(("L_mm", "P_mm", "S_mm"), scan.point_at(voxels.mean(0)).tolist(), strict=True))
    record |= {"volume_mm3": float(scan.slice_widths_mm[voxels[:, 0]].sum() * np.prod(scan.pixel_mm))}
    is_contiguous = not scan.gaps[planes.start : planes.stop - 1].any()
    centre = [
        index - span.start if is_contiguous else None for index, span in zip((plane, row, column), box, strict=True)
    ]
    record |= {"has_3d": int(is_contiguous)} | dict(
        zip(("centre_slice_3d", "centre_row_3d", "centre_col_3d"), centre, strict=True)
    )
    return ImportedNodule(record, widest, (scan.hu[box].copy(), votes[box].copy()) if is_contiguous else None)


def _write_dataset(nodules: list[ImportedNodule], out: Path) -> None:
    names = np.array([nodule.row["nodule_id"] for nodule in nodules])
    hu, votes = (np.stack(images) for images in zip(*(nodule.widest for nodule in nodules), strict=True))
    volumes: dict[str, Any] = {
        f"{name}_{kind}": values
        for name, nodule in zip(names, nodules, strict=True)
        for kind, values in zip(("hu", "votes"), nodule.volume or (), strict=False)
    }
    with write_atomically(out / "slices.npz") as slices, write_atomically(out / "volumes.npz") as stacks:
        np.savez_compressed(slices, nodule_id=names, hu=hu, votes=votes)
        np.savez_compressed(stacks, **volumes)
    write_table(out / "nodules.csv", (nodule.row for nodule in nodules))
