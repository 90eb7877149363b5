"""Exporting a collection as tables and arrays, for statistics and for other people's models."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.annotation.listing import Roi
from lungcad_core.annotation.readings import Entry, Reading
from lungcad_core.files import PathLike
from lungcad_core.output_staging import stage_output_directory
from lungcad_core.tables import write_table

POINT_COLUMNS = ("L_mm", "P_mm", "S_mm")
"""With these, an import can detect that an ROI has been moved since the export."""
LABEL_COLUMNS = ("roi", "reader", "pattern", "time", "blind", "blind_pattern", *POINT_COLUMNS)
HISTORY_COLUMNS = ("entry", "roi", "time", "reader", "kind", "value", "void")
ROI_COLUMNS = (
    *("roi", "patient", "scan_fingerprint", "scanner", "kernel", "thickness_mm", "row_mm", "column_mm", "lobe"),
    *(*POINT_COLUMNS, "flags", "readers", "status", "consensus", "site"),
)


def get_status(reading: Reading) -> str:
    if reading.consensus:
        return "adjudicated" if reading.adjudication else "agreed"
    if reading.disputed:
        return "disputed"
    return "one reader" if reading.labels else "unlabelled"


def build_roi_row(roi: Roi, reading: Reading) -> dict[str, Any]:
    """Return an ROI's row of rois.csv. Readers may see it, so it has no single reader's label and no proposal."""
    facts = (roi.id, roi.patient, roi.scan, roi.scanner, roi.kernel, roi.thickness_mm, *roi.pixel_mm, roi.lobe)
    state = (" ".join(roi.flags), len(reading.labels), get_status(reading), reading.consensus)
    return dict(zip(ROI_COLUMNS, (*facts, *roi.point_lps, *state, roi.site), strict=True))


def export_collection(collection: RoiCollection, output_directory: PathLike, overwrite: bool = False) -> list[Path]:
    """Write rois.csv, labels.csv, history.csv and rois.npz, whose rows are those of rois.csv.

    A file that was edited, or is not LungCAD's, is replaced only with `overwrite`.
    """
    output_directory = Path(output_directory)
    readings = collection.list_readings()
    rois = [roi for roi, _ in readings]
    roi_set = collection.build_roi_set(rois, [reading.consensus or "" for _, reading in readings])
    arrays = {name: array for name, array in vars(roi_set).items() if name != "proposals"}
    arrays["ids"] = np.array([roi.id for roi in rois], str)
    arrays["lobes"] = np.array([roi.lobe for roi in rois], str)
    with stage_output_directory(output_directory, overwrite) as staging_directory:
        np.savez(staging_directory / "rois.npz", hu=roi_set.hu, **arrays)
        write_table(staging_directory / "rois.csv", (build_roi_row(*pair) for pair in readings), ROI_COLUMNS)
        write_table(staging_directory / "labels.csv", _iter_label_rows(readings), LABEL_COLUMNS)
        write_table(staging_directory / "history.csv", _iter_history_rows(collection.history(), rois), HISTORY_COLUMNS)
    return [output_directory / name for name in ("rois.csv", "labels.csv", "history.csv", "rois.npz")]


def _iter_label_rows(readings: list[tuple[Roi, Reading]]) -> Iterator[dict[str, Any]]:
    for roi, reading in readings:
        for key, entry in sorted(reading.labels.items()):
            blind_entry = reading.blind.get(key)
            blindness = ("yes" if blind_entry == entry else "no", blind_entry and blind_entry.value)
            values = (roi.id, entry.reader, entry.value, _format_time(entry), *blindness, *roi.point_lps)
            yield dict(zip(LABEL_COLUMNS, values, strict=True))


def _iter_history_rows(history: list[Entry], rois: list[Roi]) -> Iterator[dict[str, Any]]:
    current_positions = {(roi.id, roi.pixels) for roi in rois}
    for entry in history:
        is_void = "no" if (entry.roi, entry.pixels) in current_positions else "yes"
        values = (entry.id, entry.roi, _format_time(entry), entry.reader, entry.kind, entry.value, is_void)
        yield dict(zip(HISTORY_COLUMNS, values, strict=True))


def _format_time(entry: Entry) -> str:
    return datetime.fromtimestamp(entry.time_us // 10**6, UTC).isoformat()
