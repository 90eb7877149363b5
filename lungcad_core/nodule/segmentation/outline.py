"""The segmentation of a nodule on an axial scan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lungcad_core.imaging.boxes import Box, find_bounding_box


@dataclass(frozen=True)
class Outline:
    """A boolean `mask` of the part `box` of a scan, and the probability that it is a nodule."""

    box: Box
    mask: np.ndarray
    confidence: float | None = None

    @classmethod
    def around(cls, mask: np.ndarray, corner: Sequence[int] = (0, 0, 0), confidence: float | None = None) -> "Outline":
        """Return the outline of a non-empty `mask` whose first voxel is at `corner`, cropped to its bounding box."""
        box = find_bounding_box(mask)
        slices, rows, columns = (_shift_span(span, offset) for span, offset in zip(box, corner, strict=True))
        return cls((slices, rows, columns), mask[box].astype(bool), confidence)

    @property
    def voxels(self) -> np.ndarray:
        return np.argwhere(self.mask) + np.array([span.start for span in self.box])

    def compute_centroid(self) -> np.ndarray:
        """Return the mean of `voxels`, without listing them."""
        profiles = [self.mask.sum(axes) for axes in ((1, 2), (0, 2), (0, 1))]
        spans = zip(self.box, profiles, strict=True)
        return np.array([np.average(np.arange(span.start, span.stop), weights=profile) for span, profile in spans])

    def crop_to(self, box: Box) -> np.ndarray:
        """Return the mask over another part of the scan, which may be larger or smaller."""
        result = np.zeros([span.stop - span.start for span in box], bool)
        targets = []
        sources = []
        for target, source in zip(box, self.box, strict=True):
            start = max(target.start, source.start)
            shared = slice(start, max(min(target.stop, source.stop), start))
            targets.append(_shift_span(shared, -target.start))
            sources.append(_shift_span(shared, -source.start))
        result[*targets] = self.mask[*sources]
        return result

    def shift_slices(self, offset: int) -> "Outline":
        return replace(self, box=(_shift_span(self.box[0], offset), *self.box[1:]))


def _shift_span(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)
