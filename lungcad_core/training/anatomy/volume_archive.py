"""A compact file of uint8 volumes, in which the anatomy recipes keep their labelled data."""

import io
from collections import defaultdict
from pathlib import Path

import numpy as np

from lungcad_core.files import write_bytes

HU_OFFSET = -1026
HU_STEP = 6
"""HU are stored as HU_OFFSET + HU_STEP × value."""
SOFT_TISSUE_RANGE_HU = (-190, 260)


def quantise_hu(hu: np.ndarray) -> np.ndarray:
    """Return `hu` as uint8. Outside SOFT_TISSUE_RANGE_HU only even values are used, which compress better."""
    values = ((hu - HU_OFFSET) / HU_STEP).round().clip(0, 255).astype(np.uint8)
    return np.where((hu > SOFT_TISSUE_RANGE_HU[0]) & (hu < SOFT_TISSUE_RANGE_HU[1]), values, values & 254)


def save_volumes(path: Path, groups: dict[str, list[np.ndarray]]) -> None:
    """Write lists of volumes [channel, slice, row, column], as differences between slices."""
    arrays = {
        f"{group}/{index}": np.diff(volume, axis=1, prepend=np.uint8(0))
        for group, volumes in groups.items()
        for index, volume in enumerate(volumes)
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    write_bytes(path, buffer.getvalue())


def load_volumes(path: Path) -> defaultdict[str, list[np.ndarray]]:
    groups = defaultdict(list)
    with np.load(path) as stored:
        for key in stored.files:
            groups[key.split("/")[0]].append(stored[key].cumsum(1, dtype=np.uint8))
    return groups
