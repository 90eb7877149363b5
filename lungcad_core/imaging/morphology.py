"""Morphology and connected-component filters for arrays of any dimension.

A `radius` is in voxels, may be fractional, and is one number or one for each axis: `(0, 2, 2)` works within each slice.
The footprint is the Euclidean ball (or ellipsoid) of that radius, or with `box=True` its bounding box.
A `connectivity` is scipy's: 1 connects faces, and `mask.ndim` also connects edges and corners.
"""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from lungcad_core.imaging.boxes import find_bounding_box

BITS_PER_BYTE = 8


def dilate_mask(mask: np.ndarray, radius: ArrayLike, box: bool = False) -> np.ndarray:
    """Return the voxels within `radius` of the boolean `mask`."""
    return _reduce_neighborhoods(np.asarray(mask, bool), radius, box, np.bitwise_or, False)


def erode_mask(mask: np.ndarray, radius: ArrayLike, box: bool = False, border_value: bool = False) -> np.ndarray:
    """Return the voxels whose whole footprint lies in `mask`. Voxels outside the array have `border_value`."""
    return _reduce_neighborhoods(np.asarray(mask, bool), radius, box, np.bitwise_and, border_value)


def open_mask(mask: np.ndarray, radius: ArrayLike, box: bool = False, border_value: bool = False) -> np.ndarray:
    """Return `mask` without the parts that the footprint does not fit into."""
    return dilate_mask(erode_mask(mask, radius, box, border_value), radius, box)


def close_mask(mask: np.ndarray, radius: ArrayLike, box: bool = False) -> np.ndarray:
    """Return `mask` and the gaps that the footprint does not fit into. The array's border erodes nothing."""
    return erode_mask(dilate_mask(mask, radius, box), radius, box, border_value=True)


def dilate_image(image: np.ndarray, radius: ArrayLike, box: bool = False) -> np.ndarray:
    """Return the maximum of a numeric `image` over each voxel's footprint, within the array."""
    return _reduce_neighborhoods(image, radius, box, np.maximum, image.min())


def erode_image(image: np.ndarray, radius: ArrayLike, box: bool = False) -> np.ndarray:
    """Return the minimum of a numeric `image` over each voxel's footprint, within the array."""
    return _reduce_neighborhoods(image, radius, box, np.minimum, image.max())


def fill_spans(mask: np.ndarray, axis: int) -> np.ndarray:
    """Return all voxels from the first to the last voxel of `mask` on each line along `axis`."""
    lines = np.moveaxis(mask, axis, 0)
    after_first = lines.copy()
    before_last = lines[::-1].copy()
    for index in range(1, len(lines)):  # ufunc.accumulate is not vectorised, and takes ten times as long.
        after_first[index] |= after_first[index - 1]
        before_last[index] |= before_last[index - 1]
    return np.moveaxis(after_first & before_last[::-1], 0, axis)


def keep_largest_component(mask: np.ndarray, connectivity: int = 1, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the connected component of `mask` with the most voxels, or with the largest sum of `weights`.

    `weights` is an array like `mask`, such as a mask of seed voxels. The result is empty if no sum is positive.
    """
    return _filter_components(mask, connectivity, weights, min_size=0, min_fraction=None)


def remove_small_components(
    mask: np.ndarray, min_size: float = 0, min_fraction: float = 0, connectivity: int = 1
) -> np.ndarray:
    """Return the components of `mask` with at least `min_size` voxels and `min_fraction` of the largest one's."""
    return _filter_components(mask, connectivity, None, min_size, min_fraction)


def _filter_components(
    mask: np.ndarray, connectivity: int, weights: np.ndarray | None, min_size: float, min_fraction: float | None
) -> np.ndarray:
    """With `min_fraction` None, keep exactly one component, even where several are equally large."""
    mask = np.asarray(mask, bool)
    result = np.zeros(mask.shape, bool)
    if not mask.any():
        return result
    box = find_bounding_box(mask)
    cropped_mask = mask[box]
    labels, _ = ndimage.label(cropped_mask, ndimage.generate_binary_structure(mask.ndim, connectivity))
    voxel_labels = labels[cropped_mask]
    sizes = np.bincount(voxel_labels, None if weights is None else weights[box][cropped_mask])
    if min_fraction is not None:
        is_kept = sizes >= max(min_size, min_fraction * sizes.max())
        result[box][cropped_mask] = is_kept[voxel_labels]
    elif sizes.max() > 0:
        result[box] = labels == int(sizes.argmax())
    return result


def _reduce_neighborhoods(
    values: np.ndarray, radius: ArrayLike, box: bool, reducer: np.ufunc, border_value: ArrayLike
) -> np.ndarray:
    """Apply `reducer` over each voxel's footprint.

    The array is padded and flattened, so that each neighbour is at a constant offset and each step is one contiguous
    vector operation. A boolean array is cut into eight overlapping chunks, which share the bits of one byte array.
    """
    radii = np.broadcast_to(np.asarray(radius, float), values.ndim)
    if not (radii >= 0).all():
        raise ValueError(f"radius must be at least 0, and is {radius}.")
    reaches = [int(axis_radius + 1e-6) for axis_radius in radii]
    padded_shape = [length + reach for length, reach in zip(values.shape, reaches, strict=True)]
    strides = [math.prod(padded_shape[axis + 1 :]) for axis in range(values.ndim)]
    margin = sum(reach * stride for reach, stride in zip(reaches, strides, strict=True))
    chords = _list_chords(radii, reaches, strides, box)
    interior = tuple(slice(length) for length in values.shape)

    padded_size = math.prod(padded_shape)
    chunk_count = BITS_PER_BYTE if values.dtype == bool else 1
    chunk_size = math.ceil(padded_size / chunk_count)
    flat = np.full(chunk_count * chunk_size + 2 * margin, border_value, values.dtype)
    flat[margin : margin + padded_size].reshape(padded_shape)[interior] = values
    if values.dtype == bool:
        packed = _reduce_chords(_pack_chunks(flat, chunk_size, margin), chords, margin, reducer)
        for bit, chunk in enumerate(flat[: chunk_count * chunk_size].reshape(chunk_count, chunk_size)):
            np.not_equal(packed & np.uint8(1 << bit), 0, out=chunk)
    else:
        flat = _reduce_chords(flat, chords, margin, reducer)
    return np.ascontiguousarray(flat[:padded_size].reshape(padded_shape)[interior])


def _list_chords(radii: np.ndarray, reaches: list[int], strides: list[int], box: bool) -> dict[int, list[int]]:
    """Decompose the footprint into lines along the last axis. Return their flat start offsets by line length."""
    offsets = np.indices([2 * reach + 1 for reach in reaches]).reshape(len(reaches), -1).T - reaches
    is_inside = box | (np.square(offsets / np.maximum(radii, 0.5)).sum(1) <= 1 + 1e-9)
    line_length = 2 * reaches[-1] + 1
    lengths = is_inside.reshape(-1, line_length).sum(1)
    centers = (offsets[reaches[-1] :: line_length] * strides).sum(1)
    chords = defaultdict(list)
    for length, center in zip(lengths.tolist(), centers.tolist(), strict=True):
        if length:
            chords[length].append(center - length // 2)
    return chords


def _pack_chunks(flat: np.ndarray, chunk_size: int, margin: int) -> np.ndarray:
    """Return bytes whose bit n is chunk n of the boolean array `flat`, with `margin` elements before and after."""
    packed = np.zeros(chunk_size + 2 * margin, np.uint8)
    for bit in reversed(range(BITS_PER_BYTE)):
        packed += packed
        packed |= flat[bit * chunk_size :][: len(packed)].view(np.uint8)
    return packed


def _reduce_chords(flat: np.ndarray, chords: dict[int, list[int]], margin: int, reducer: np.ufunc) -> np.ndarray:
    """Return the reduction over `chords` for each element of `flat` but the first and last `margin`."""
    result = flat[margin : len(flat) - margin].copy()
    runs = flat  # runs[i] is the reduction of flat[i : i + run_length].
    run_length = 1
    for length, starts in sorted(chords.items()):
        while run_length < length:
            step = min(length - run_length, run_length)
            runs = reducer(runs[:-step], runs[step:])
            run_length += step
        for start in starts:
            reducer(result, runs[margin + start :][: len(result)], out=result)
    return result
