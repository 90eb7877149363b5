"""Reading a DICOM series into a scan."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lungcad_core.files import PathLike
from lungcad_core.imaging.archives import InputFile, is_archive, read_archive
from lungcad_core.imaging.dicom.details import build_details
from lungcad_core.imaging.dicom.frames import Frame, suppress_pydicom_warnings
from lungcad_core.imaging.dicom.pixels import decode_frames
from lungcad_core.imaging.dicom.selection import choose_series
from lungcad_core.imaging.dicom.series import build_file_index, check_series, list_series
from lungcad_core.imaging.hounsfield import check_size
from lungcad_core.imaging.scan import Scan, ScanDetails

SAMPLED_HEADER_COUNT = 8


def read_dicom(paths: Iterable[Path], series: str | None = None) -> Scan:
    """Return the CT series in the files at `paths`, with each slice at its own position and on its own scale."""
    return read_series(map(InputFile, paths), series)[0]


def reread_series(details: ScanDetails) -> tuple[Scan, list[Frame]]:
    """As `read_series`, for the files or the archive that a scan with these `details` was read from."""
    if is_archive(details.files[0]):
        return read_series(read_archive(details.files[0]), details.series_name)
    return read_series(map(InputFile, details.files), None)


@suppress_pydicom_warnings()
def read_series(files: Iterable[InputFile], series: str | None) -> tuple[Scan, list[Frame]]:
    """Return the CT series in `files`, or the one named `series`, and the frame of each of its slices."""
    index = build_file_index(files)
    candidate, selection_note = choose_series(list_series(index), series)
    slices = candidate.slices
    check_series(slices, index)
    frames = [ct_slice.frame for ct_slice in slices]
    shape = len(frames), *frames[0].shape
    check_size(shape)
    hu = np.empty(shape, np.int16)
    for slice_index, plane in decode_frames(frames):
        hu[slice_index] = plane

    notes = [selection_note] if selection_note else []
    if index.empty_paths:
        # A file name can identify a patient, so it is logged and stays out of the results.
        logging.getLogger(__name__).warning(
            "Note: empty files were skipped: %s", ", ".join(map(str, index.empty_paths))
        )
        file_count = len(index.empty_paths)
        notes.append("An empty file was skipped." if file_count == 1 else f"{file_count} empty files were skipped.")
    details = replace(build_details(frames, slices), series_name=candidate.name, notes=tuple(notes))
    row_step, column_step = slices[0].steps_lps
    return Scan(hu, np.array([ct_slice.origin_lps for ct_slice in slices]), row_step, column_step, details), frames


@suppress_pydicom_warnings()
def read_details(files: Sequence[PathLike]) -> ScanDetails:
    """Return the details of a series whose pixels are already loaded, from a sample of the headers in `files`."""
    paths = tuple(dict.fromkeys(map(Path, files)))
    index = build_file_index(map(InputFile, paths[:: len(paths) // SAMPLED_HEADER_COUNT + 1]))
    frames = [ct_slice.frame for ct_slice in index.slices] or index.skipped_frames
    return replace(build_details(frames, index.slices), files=paths) if frames else ScanDetails()
