"""Named masks from a DICOM segmentation (SEG) or radiotherapy structure set (RTSTRUCT), on a scan's grid."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
from skimage.draw import polygon2mask

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.archives import InputFile
from lungcad_core.imaging.dicom.frames import Frame, suppress_pydicom_warnings, translate_decoding_errors
from lungcad_core.imaging.dicom.pixels import decode_stored_values
from lungcad_core.imaging.hounsfield import check_size
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.segmentations import resample_labels

type Rasterizer = Callable[[], np.ndarray]


@suppress_pydicom_warnings()
def read_dicom_masks(path: Path, scan: Scan, choose: Callable[[list[str]], list[str]]) -> dict[str, np.ndarray]:
    """Return boolean arrays like `scan.hu` by name, for those of the file's names that `choose` returns."""
    with translate_decoding_errors(path):
        dataset = pydicom.dcmread(path, force=True)
        readers = {"SEG": _iter_segments, "RTSTRUCT": _iter_structures}
        if dataset.get("Modality") not in readers:
            raise LungCADError("The mask is no segmentation. Give a label volume, a DICOM SEG or an RTSTRUCT.", path)
        rasterizers = dict(readers[dataset.Modality](dataset, scan, path))
        return {name: rasterizers[name]() for name in choose(list(rasterizers))}


def _iter_segments(dataset: pydicom.Dataset, scan: Scan, path: Path) -> Iterator[tuple[str, Rasterizer]]:
    """Each frame is resampled separately, since a SEG's slices need not be evenly spaced."""
    first_frame = Frame(InputFile(path), dataset)
    check_size((first_frame.frame_count, *first_frame.shape))
    pixels = decode_stored_values(first_frame)
    is_labelmap = dataset.SegmentationType == "LABELMAP"
    threshold = dataset.get("MaximumFractionalValue", 1) / 2
    frames = [Frame(first_frame.file, dataset, index) for index in range(len(pixels))]
    directions = np.reshape(first_frame.require_value("ImageOrientationPatient"), (2, 3))
    steps = directions * np.array(first_frame.require_value("PixelSpacing"))[::-1, None]
    origins = np.array([frame.require_value("ImagePositionPatient") for frame in frames], float)
    numbers = np.array([frame.get_value("ReferencedSegmentNumber", 0) for frame in frames])
    is_nearest = _match_planes(scan, origins, np.cross(*directions), path)

    def rasterize_segment(number: int) -> np.ndarray:
        mask = np.zeros(scan.hu.shape, bool)
        for index, frame in np.argwhere(is_nearest & (is_labelmap | (numbers == number))):
            inside = pixels[frame] == number if is_labelmap else pixels[frame] > threshold
            plane = Scan(scan.hu[index, None], scan.origins_lps[index, None], scan.row_step_lps, scan.column_step_lps)
            origin = origins[frame] + scan.normal_lps * (scan.positions_mm[index] - origins[frame] @ scan.normal_lps)
            matrix = np.vstack([np.column_stack([*steps, plane.ijk_to_lps[:3, 2], origin]), [0, 0, 0, 1]])
            mask[index] |= resample_labels(inside[None], matrix, plane)[0]
        return mask

    for segment in dataset.SegmentSequence:
        if number := segment.SegmentNumber:
            yield f"{segment.get('SegmentLabel', '')} {number}", partial(rasterize_segment, number)


def _iter_structures(dataset: pydicom.Dataset, scan: Scan, path: Path) -> Iterator[tuple[str, Rasterizer]]:
    names = {roi.ROINumber: roi.get("ROIName", "") for roi in dataset.StructureSetROISequence}

    def rasterize_contours(contours: list[pydicom.Dataset]) -> np.ndarray:
        polygons = [np.array(contour.ContourData, float).reshape(-1, 3) for contour in contours]
        longest = max(polygons, key=len)
        normal = np.linalg.svd(longest - longest.mean(0), full_matrices=False)[2][-1]
        mask = np.zeros(scan.hu.shape, bool)
        first_points = np.array([polygon[0] for polygon in polygons])
        for index, polygon_index in np.argwhere(_match_planes(scan, first_points, normal, path)):
            corners = scan.index_at(polygons[polygon_index])[:, 1:]
            mask[index] ^= polygon2mask(mask.shape[1:], corners)  # A contour within another is a hole.
        return mask

    for roi in dataset.ROIContourSequence:
        if contours := [item for item in roi.get("ContourSequence") or () if "CLOSED" in item.ContourGeometricType]:
            yield f"{names[roi.ReferencedROINumber]} {roi.ReferencedROINumber}", partial(rasterize_contours, contours)


def _match_planes(scan: Scan, points_lps: np.ndarray, normal: np.ndarray, path: Path) -> np.ndarray:
    """Return [slice, plane]: whether each slice takes its mask from each of the planes through `points_lps`."""
    if abs(normal @ scan.normal_lps) < 0.999:
        raise LungCADError("The segmentation was drawn on slices of another direction. Save it as NIfTI or NRRD.", path)
    heights = points_lps @ scan.normal_lps
    levels = np.unique(heights.round(1))
    step = np.median(np.diff(levels)) if len(levels) > 1 else 0
    distances_mm = np.abs(scan.positions_mm[:, None] - 0.03 - heights)  # The offset breaks ties.
    return (distances_mm < distances_mm.min(1, keepdims=True) + 0.02) & (
        distances_mm <= np.maximum(step, scan.slice_widths_mm[:, None]) / 2
    )
