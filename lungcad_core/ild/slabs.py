"""Labelling a volume slab by slab, with any kind of pattern model."""

from collections.abc import Iterator

import numpy as np

from lungcad_core.ild.model import ClassifiesPatterns
from lungcad_core.ild.stacks import SparseStackModel
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.hounsfield import PADDING_BELOW_HU
from lungcad_core.imaging.resampling.windows import PixelSize

SLAB_DEPTH = 6
MARGIN_MM = 6


def add_wall_margin(box: tuple[slice, ...], pixel_mm: PixelSize) -> Box:
    """Return `box` widened by MARGIN_MM within its slices, so that the network sees the chest wall."""
    rows, columns = (
        slice(max(span.start - round(MARGIN_MM / step_mm), 0), span.stop + round(MARGIN_MM / step_mm))
        for span, step_mm in zip(box[1:], pixel_mm, strict=True)
    )
    return box[0], rows, columns


def label_slabs(
    model: ClassifiesPatterns, hu: np.ndarray, lung: np.ndarray, pixel_mm: PixelSize, heights_mm: np.ndarray
) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Yield boxes of the axial `hu` that together cover `lung`, each with its label values."""
    scanned_lung = lung & (hu > PADDING_BELOW_HU)
    if isinstance(model, SparseStackModel):
        yield from (((slab,), labels) for slab, labels in model.label_stack(hu, scanned_lung, pixel_mm, heights_mm))
        return
    for slab in (slice(start, start + SLAB_DEPTH) for start in range(0, len(hu), SLAB_DEPTH)):
        if lung[slab].any():
            box = add_wall_margin((slab, *find_bounding_box(lung[slab])[1:]), pixel_mm)
            yield box, model.label_slices(np.ascontiguousarray(hu[box]), scanned_lung[box], pixel_mm)
