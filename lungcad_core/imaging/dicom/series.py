"""Grouping DICOM files into CT series, by geometry and modality."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.archives import InputFile
from lungcad_core.imaging.dicom.frames import (
    CT_CLASSES,
    MAX_FILE_COUNT,
    Frame,
    ValueCache,
    create_damaged_file_error,
    create_missing_attribute_error,
    read_file_frames,
)
from lungcad_core.imaging.dicom.pixels import decode_frames
from lungcad_core.imaging.dicom.slices import Slice, describe_non_ct_frame, list_missing_geometry, locate_frame

POSITION_TOLERANCE_MM = 0.02
STEP_TOLERANCE_MM = 2e-3
RESCALE_DEFAULTS = {"RescaleIntercept": 0, "RescaleSlope": 1}

type Stack = list[Slice]


@dataclass
class FileIndex:
    """The contents of a set of files."""

    slices: list[Slice] = field(default_factory=list)
    skipped_frames: list[Frame] = field(default_factory=list)
    skipped_kinds: set[str] = field(default_factory=set)
    empty_paths: list[Path] = field(default_factory=list)


def build_file_index(files: Iterable[InputFile]) -> FileIndex:
    """Read the header of each DICOM file in `files`."""
    index = FileIndex()
    value_cache: ValueCache = {}
    for file_count, file in enumerate(files):
        if file_count == MAX_FILE_COUNT:
            raise LungCADError(f"The directory holds over {MAX_FILE_COUNT:,} files. Choose the directory of one study.")
        frames = read_file_frames(file, value_cache)
        if not (frames or file.size_bytes or file.path.name.startswith(".")):
            index.empty_paths.append(file.path)
        for frame in frames:
            slice_or_kind = locate_frame(frame)
            if isinstance(slice_or_kind, Slice):
                index.slices.append(slice_or_kind)
            else:
                index.skipped_frames.append(frame)
                index.skipped_kinds.add(slice_or_kind)
    return index


def list_series(index: FileIndex) -> list[Stack]:
    """Return the CT series in `index`, each sorted along its normal. Raises if there are none."""
    all_series = [series for stack in _group_by_grid(index.slices) for series in _split_passes(stack)]
    if not all_series:
        contents = "no DICOM images"
        if index.skipped_kinds:
            contents = f"only {'; '.join(sorted(index.skipped_kinds))}"
        elif index.empty_paths:
            contents = "empty files, and no DICOM images"
        raise LungCADError(f"No CT series was found: there are {contents}. Give the original slices of a chest CT.")
    # Unmarked localizers and dose screens have one or two images.
    return [series for series in all_series if len(series) > 2] or all_series


def check_series(series: Stack, index: FileIndex) -> None:
    """Raise if a slice of `series` lacks an attribute, lies far from the others, or was one of the empty files."""
    for frame in index.skipped_frames:
        is_member = frame.sop_class_uid in CT_CLASSES and frame.get_text("SeriesInstanceUID") == series[0].series_uid
        if is_member and not describe_non_ct_frame(frame) and (keywords := list_missing_geometry(frame)):
            raise create_missing_attribute_error(frame.path, keywords[0])
    for keyword, default in RESCALE_DEFAULTS.items():
        values = [ct_slice.frame.get_value(keyword) for ct_slice in series]
        if None in values and any(value not in (None, default) for value in values):
            raise create_missing_attribute_error(series[values.index(None)].frame.path, keyword)
    _check_outlying_positions(series)
    _check_empty_files(series, index.empty_paths)


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _group_by_grid(slices: list[Slice]) -> Iterator[Stack]:
    """Yield the slices of each series that share their shape, orientation and pixel spacing."""
    for remaining in _group_by_series(slices):
        while remaining:
            differences_mm = np.abs(np.array([ct_slice.steps_lps for ct_slice in remaining]) - remaining[0].steps_lps)
            is_same_grid = differences_mm.max((1, 2)) < STEP_TOLERANCE_MM
            yield [remaining[index] for index in np.flatnonzero(is_same_grid)]
            remaining = [remaining[index] for index in np.flatnonzero(~is_same_grid)]


def _group_by_series(slices: list[Slice]) -> list[Stack]:
    """Some de-identifiers remove the series UID or give each slice a new one. Other attributes then decide."""

    def get_fallback_key(ct_slice: Slice) -> Hashable:
        texts = map(ct_slice.frame.get_text, ("PatientID", "StudyDate", "ConvolutionKernel"))
        return ct_slice.series_number, ct_slice.frame.shape, *texts

    slice_counts = Counter(ct_slice.series_uid for ct_slice in slices if ct_slice.series_uid)
    with_uid = [ct_slice for ct_slice in slices if slice_counts[ct_slice.series_uid] > 1]
    without_uid = [ct_slice for ct_slice in slices if slice_counts[ct_slice.series_uid] <= 1]
    groups = group_by(with_uid, lambda ct_slice: (ct_slice.series_uid, ct_slice.frame.shape))
    for orphans in group_by(without_uid, get_fallback_key):
        parents = [group for group in groups if get_fallback_key(group[0]) == get_fallback_key(orphans[0])]
        if len(parents) == 1 and not orphans[0].series_uid and 4 * len(orphans) < len(parents[0]):
            parents[0].extend(orphans)
        else:
            groups.append(orphans)
    return groups


def _split_passes(stack: Stack) -> list[Stack]:
    """Return one sorted series for each time that `stack` passes through the patient.

    An acquisition that lies mostly beyond another continues it. One that lies among its slices is another breath-hold.
    """
    normal = stack[0].normal_lps
    heights_mm = {ct_slice: float(ct_slice.origin_lps @ normal) for ct_slice in stack}
    ordered = sorted(stack, key=heights_mm.__getitem__)
    is_new_level = np.diff([heights_mm[ct_slice] for ct_slice in ordered], prepend=-np.inf) > POSITION_TOLERANCE_MM
    levels = dict(zip(ordered, is_new_level.cumsum().tolist(), strict=True))
    distinct = _remove_duplicates(group_by(ordered, levels.__getitem__))
    acquisition_numbers = _fill_acquisition_numbers(distinct)
    runs = [
        run
        for acquisition in group_by(distinct, acquisition_numbers.__getitem__)
        for run in _split_runs(group_by(acquisition, levels.__getitem__))
    ]
    passes: list[Stack] = []
    for run in sorted(runs, key=lambda run: (levels[run[0]], acquisition_numbers[run[0]])):
        for earlier_pass in passes:
            extension = [ct_slice for ct_slice in run if levels[ct_slice] > levels[earlier_pass[-1]]]
            overlap_count = len(run) - len(extension)
            if extension and 2 * overlap_count < min(len(run), len(earlier_pass)):
                earlier_pass += extension
                break
        else:
            passes.append(run)
    return passes


def _fill_acquisition_numbers(stack: Stack) -> dict[Slice, int]:
    """Return each slice's acquisition number. If only a few slices lack it, they take their predecessor's."""
    recorded = [ct_slice.acquisition_number for ct_slice in stack if ct_slice.acquisition_number is not None]
    if len(recorded) <= 0.75 * len(stack):
        return {ct_slice: ct_slice.acquisition_number or 0 for ct_slice in stack}
    numbers = {}
    number = recorded[0]
    for ct_slice in stack:
        if ct_slice.acquisition_number is not None:
            number = ct_slice.acquisition_number
        numbers[ct_slice] = number
    return numbers


def _remove_duplicates(levels: list[Stack]) -> Stack:
    """Of the slices at one level that have the same HU, however they are stored, keep the first."""
    frames = [ct_slice.frame for level in levels if len(level) > 1 for ct_slice in level]
    digests = {frames[index]: hashlib.sha256(hu.tobytes()).digest() for index, hu in decode_frames(frames)}
    distinct = []
    for level in levels:
        ordered = sorted(level, key=lambda ct_slice: (ct_slice.instance_number, ct_slice.acquisition_number or 0))
        distinct += [copies[0] for copies in group_by(ordered, lambda ct_slice: digests.get(ct_slice.frame))]
    return distinct


def _split_runs(levels: list[Stack]) -> list[Stack]:
    """Return one acquisition's first slice at each level, then its second, and so on, without short rescans."""
    runs = [[level[rank] for level in levels if len(level) > rank] for rank in range(max(map(len, levels)))]
    if len(runs) > 1 and len(runs[1]) < len(runs[0]):
        for first, second, *_ in (level for level in levels if len(level) > 1):
            if first.instance_number == second.instance_number:
                message = "Two slices differ but have the same InstanceNumber and position. Remove one."
                raise LungCADError(message, first.frame.path, f"The other is {second.frame.path}.")
    return [run for run in runs if 2 * len(run) > len(levels)]


def _check_outlying_positions(series: Stack) -> None:
    if len(series) < 6:
        return
    steps_mm = np.linalg.norm(np.diff([ct_slice.origin_lps for ct_slice in series], axis=0), axis=1)
    blocks = np.split(np.arange(len(series)), np.flatnonzero(steps_mm > max(30, 8 * np.median(steps_mm))) + 1)
    outliers = [series[index] for block in blocks if len(block) <= 2 for index in block]
    if 0 < len(outliers) < len(series) / 4:
        position = "L = {:g}, P = {:g}, S = {:g} mm".format(*outliers[0].origin_lps)
        raise LungCADError(
            f"The slice with InstanceNumber {outliers[0].instance_number} is placed at {position}, far from the "
            "others. Remove that file, or export the series again.",
            outliers[0].frame.path,
        )


def _check_empty_files(series: Stack, empty_paths: list[Path]) -> None:
    """An empty file among the series' own is a truncated slice if the series skips an instance number."""
    first_path = series[0].frame.path
    siblings = [path for path in empty_paths if (path.parent, path.suffix) == (first_path.parent, first_path.suffix)]
    if not siblings or len(series) < 3:
        return
    steps_mm = np.diff([ct_slice.origin_lps @ series[0].normal_lps for ct_slice in series])
    for step_mm, (below, above) in zip(steps_mm, pairwise(series), strict=True):
        if step_mm > 1.75 * np.median(steps_mm) and abs(above.instance_number - below.instance_number) != 1:
            raise create_damaged_file_error(siblings[0], "It is empty, and the series lacks a slice.")
