"""A user's own lung or lobe segmentation: from TotalSegmentator, lungmask or Segment Editor."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lungcad_core.anatomy.lungs import LungSegmenter, predict_lungs
from lungcad_core.anatomy.names import LOBES, SIDE_OF_LOBE
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.imaging.reading import is_volume_file
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.images import read_volume
from lungcad_core.imaging.volume_files.segmentations import resample_labels
from lungcad_core.learning.models import ModelChoice, load_model

TOTAL_SEGMENTATOR_LOBES = (10, 13)
"""In its versions 2 and 1, the value of LUL among all organs. LLL, RUL, RML and RLL follow."""
MAX_LABEL_COUNT = 255
MAX_SEGMENT_COUNT = 10
NON_LUNG_WORDS = {
    "vessel",
    "vessels",
    "airway",
    "airways",
    "trachea",
    "nodule",
    "nodules",
    "liver",
    "thyroid",
    "tumor",
    "gtv",
    "ptv",
}


def load_user_anatomy(
    scan: Scan, source: Anatomy | np.ndarray | PathLike, lung_model: ModelChoice[LungSegmenter] = None
) -> Anatomy:
    """Lungs and lobes from a mask like `scan.hu`, a file on any grid, or TotalSegmentator's folder.

    Tools number sides and lobes differently, so unnamed labels are identified by their positions. `scan` is
    oriented. `lung_model` separates the sides of a mask that has one label for both.
    """
    if isinstance(source, Anatomy):
        return source
    if not isinstance(source, np.ndarray):
        return _load_mask_file(scan, Path(source), lung_model)
    labels = source[None] if source.ndim == 2 else source
    if labels.shape != scan.hu.shape:
        raise LungCADError(
            f"The mask has the shape {labels.shape} and the scan {scan.hu.shape}. "
            "Give it as a file, whose geometry lets it be resampled."
        )
    labels = _convert_to_integer_labels(labels)
    stride = (slice(None), *(slice(None, None, length // 64 + 1) for length in labels.shape[1:]))
    sample = scan.to_axial(labels[stride])
    values = _select_lung_values(sample, scan.to_axial(scan.hu[stride]))
    if not labels.any():
        raise LungCADError("The mask is empty, or does not overlap the scan. Use one that was drawn on this scan.")
    centroids = {value: np.argwhere(sample == value).mean(0) for value in values}
    values_from_right = sorted(values, key=lambda value: centroids[value][2])
    splits = ((values_from_right[:count], values_from_right[count:]) for count in range(1, len(values)))
    split_overlaps = ((_compute_column_overlap(*(np.isin(sample, side) for side in split)), *split) for split in splits)
    overlap, right, left = min(split_overlaps, default=(1.0, [], []))
    if overlap > 0.15:
        mask = np.isin(labels, values) if values else labels != 0
        return Anatomy(predict_lungs(scan, load_model(lung_model, "lungs"), within=mask))

    for first_label in TOTAL_SEGMENTATOR_LOBES:
        if (
            len(values) > 2
            and set(left) <= {first_label, first_label + 1}
            and set(right) <= set(range(first_label + 2, first_label + 5))
        ):
            return _build_anatomy_from_lobes([labels == first_label + offset for offset in (2, 3, 4, 0, 1)])
    if (len(right), len(left)) == (3, 2):
        lower = max(
            right, key=lambda value: centroids[value][1] / sample.shape[1] - 0.3 * centroids[value][0] / len(sample)
        )
        upper_and_middle, left = (
            sorted(set(side) - {lower}, key=lambda value: -centroids[value][0]) for side in (right, left)
        )
        return _build_anatomy_from_lobes([labels == value for value in (*upper_and_middle, lower, *left)])
    return Anatomy(np.isin(labels, right) + 2 * np.isin(labels, left).view(np.uint8))


def _convert_to_integer_labels(labels: np.ndarray) -> np.ndarray:
    """Threshold a probability map, or a binary mask with an interpolated border, at half its maximum."""
    if labels.dtype.kind == "b":
        return labels.view(np.uint8)
    values, counts = np.unique(labels[:, ::3, ::3], return_counts=True)
    counts = counts[values > 0]
    values = values[values > 0]
    has_fractions = labels.dtype.kind == "f" and (np.abs(values - values.round()) > 1e-3).any()
    if len(values) > 5 and (values[-1] <= 1.3 or (counts.argmax() == len(values) - 1 and values[-1] == 255)):
        return (labels > min(values[-1], 255 if values[-1] == 255 else 1) / 2).view(np.uint8)
    if has_fractions:
        raise LungCADError(
            "The mask holds fractions between its labels, as after linear interpolation, or is no mask. "
            "Give the original, or resample it by nearest neighbour."
        )
    return np.nan_to_num(labels).round().astype(np.int32) if labels.dtype.kind == "f" else labels


def _select_lung_values(sample: np.ndarray, hu: np.ndarray) -> list[int]:
    """Return the label values of lung, without stray voxels, airways and other organs."""
    values, inverse, counts = np.unique(sample[sample != 0], return_inverse=True, return_counts=True)
    if len(values) > MAX_LABEL_COUNT:
        raise LungCADError(
            f"The mask has over {MAX_LABEL_COUNT} values, so it is an image. Give a label map of the lungs."
        )
    air_counts = np.bincount(inverse, hu[sample != 0] < -400, len(values))
    aerated_values = {
        int(value)
        for value, count, air_count in zip(values, counts, air_counts, strict=True)
        if air_count > max(0.3 * count, 0.02 * air_counts.sum())
    }
    large_values = {int(value) for value, count in zip(values, counts, strict=True) if count > 0.003 * air_counts.sum()}
    # A lobe may be airless, and the stomach full of air, so a known numbering takes precedence over aeration.
    for first_label in TOTAL_SEGMENTATOR_LOBES:
        lobes = set(range(first_label, first_label + 5))
        if len(aerated_values & lobes) >= 4 and not aerated_values & {first_label - 1}:
            return sorted(large_values & lobes)
    if large_values == {1, 2, 3, 4, 5} or len(large_values) <= 2 or not aerated_values:
        return sorted(large_values)
    return sorted(aerated_values)


def build_anatomy_from_segments(
    scan: Scan, segments: Mapping[str, np.ndarray], lung_model: ModelChoice[LungSegmenter] = None
) -> Anatomy:
    """Lungs and lobes from named masks like `scan.hu`. Names such as "RUL" or "left lower lobe" take precedence."""
    segments = {name: segments[name] for name in _select_lung_names(list(segments))}
    lobes = {_parse_lobe_name(name): mask for name, mask in segments.items() if mask.any()}
    if lobes and (set(lobes) >= set(LOBES) or None not in lobes):
        return _build_anatomy_from_lobes([lobes.get(lobe, np.zeros(scan.hu.shape, bool)) != 0 for lobe in LOBES])
    labels = np.zeros(scan.hu.shape, np.uint8)
    # The largest first, so that "both lungs" does not cover "right lung" and "left lung".
    for value, mask in enumerate(sorted(segments.values(), key=np.count_nonzero, reverse=True), 1):
        labels[mask != 0] = value
    return load_user_anatomy(scan, labels, lung_model)


def _select_lung_names(names: list[str]) -> list[str]:
    """Return the names of lungs or lobes or, if there are none, all `names`."""
    names = [name for name in names if _is_lung_name(name)] or names
    if names and all(name.lower().startswith("nodule") for name in names):
        raise LungCADError("The segmentation holds only nodules. Give one of the lungs or lobes.")
    if len(names) > MAX_SEGMENT_COUNT:
        raise LungCADError(
            f'The segmentation has over {MAX_SEGMENT_COUNT} segments. Name the lungs, or lobes as "RUL".'
        )
    return names


def _load_mask_file(scan: Scan, path: Path, lung_model: ModelChoice[LungSegmenter]) -> Anatomy:
    if not path.exists():
        raise LungCADError("The mask does not exist. Give a segmentation file, or TotalSegmentator's folder.", path)
    if path.is_dir():
        files = sorted(path.glob("lung_*_lobe_*"))
        return build_anatomy_from_segments(
            scan, {file.name: _read_layers(scan, file)[0][0] for file in files}, lung_model
        )
    if not is_volume_file(path):
        from lungcad_core.imaging.dicom.masks import read_dicom_masks  # pydicom is slow to import

        return build_anatomy_from_segments(scan, read_dicom_masks(path, scan, _select_lung_names), lung_model)
    layers, header = _read_layers(scan, path)
    segments = {}
    for key, name in header.items():
        if match := re.fullmatch(r"Segment(\d+)_Name", key):
            # Before Slicer 4.11, each segment had its own layer, and the header had no layer fields.
            layer = header.get(f"Segment{match[1]}_Layer", match[1] if len(layers) > 1 else 0)
            segments[f"{name} {match[1]}"] = int(layer), int(header.get(f"Segment{match[1]}_LabelValue", 1))
    if not segments:
        return load_user_anatomy(scan, layers[0] if len(layers) == 1 else np.any(layers, 0), lung_model)
    lung_segments = {name: segments[name] for name in _select_lung_names(list(segments))}
    if any(not 0 <= layer < len(layers) for layer, _ in lung_segments.values()):
        raise LungCADError("The segmentation names a layer that it does not have. Save it again from Slicer.", path)
    return build_anatomy_from_segments(
        scan, {name: layers[layer] == value for name, (layer, value) in lung_segments.items()}, lung_model
    )


def _read_layers(scan: Scan, path: Path) -> tuple[list[np.ndarray], dict[str, str]]:
    """A volume file's layers on the scan's grid, and its header."""
    volume = read_volume(path)
    if not volume.has_orientation:
        raise LungCADError("The mask records no orientation. Save it with its scan's geometry.", path)
    layers = np.moveaxis(volume.values.reshape(*volume.values.shape[:3], -1), -1, 0)
    return [resample_labels(layer, volume.ijk_to_lps, scan) for layer in layers], volume.header


def _build_anatomy_from_lobes(masks: list[np.ndarray]) -> Anatomy:
    lobes = np.zeros(masks[0].shape, np.uint8)
    for value, mask in enumerate(masks, 1):
        lobes[mask] = value
    return Anatomy(np.asarray(np.array(SIDE_OF_LOBE, np.uint8)[lobes]), lobes)


def _compute_column_overlap(first: np.ndarray, second: np.ndarray) -> float:
    """Two lungs share few columns; two lobes of one lung share most."""
    columns = [mask.sum((0, 1)) / mask.sum() for mask in (first, second)]
    return float(np.minimum(*columns).sum())


def _split_words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _is_lung_name(name: str) -> bool:
    return (
        bool(_parse_lobe_name(name) or _split_words(name) & {"lung", "lungs"})
        and not _split_words(name) & NON_LUNG_WORDS
    )


def _parse_lobe_name(name: str) -> str | None:
    words = _split_words(name)
    levels = {"U": {"upper", "superior"}, "M": {"middle"}, "L": {"lower", "inferior"}}
    abbreviation = "".join(side[0].upper() for side in ("right", "left") if side in words)
    abbreviation += "".join(letter for letter, synonyms in levels.items() if synonyms & words) + "L" * ("lobe" in words)
    return next((lobe for lobe in LOBES if lobe == abbreviation or lobe.lower() in words), None)
