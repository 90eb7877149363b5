"""Writing a label array to a segmentation, and updating a small part of it without recreating its segments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import slicer
from vtk.util.numpy_support import vtk_to_numpy

from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.volume_files.segmentations import Segment
from lungcad_slicer import segments
from lungcad_slicer.covered_labels import Lesions
from lungcad_slicer.ct import CT


class LabelPatcher:
    """`segmentsById` is in the order of the label values 1, 2, ..."""

    def __init__(self, ct: CT, node: Any, segmentsById: Mapping[str, Segment]) -> None:
        self._ct = ct
        self._node = node
        self._segmentsById = segmentsById
        self._lastWriteTime: Any = None

    def writeLabels(self, labels: np.ndarray, boxes: Sequence[Box] | None = None, lesions: Lesions = ()) -> None:
        """Make the segmentation equal to `labels`, but empty in `lesions`. With `boxes`, they differ only there."""
        # Slicer may crop, split or renumber a labelmap, so one that was modified since the last write is replaced.
        isUnmodified = self._lastWriteTime and segments.getModifiedTime(self._node) == self._lastWriteTime
        if boxes is None or not (isUnmodified and all(self._patchLabelmap(labels, box) for box in boxes)):
            self._replaceSegments(labels)
        if labelmap := self._getLabelmap():
            for box, mask in lesions:
                target, patchBox = _getOverlap(labelmap, box)
                target[mask[patchBox]] = 0
            labelmap.GetPointData().GetScalars().Modified()
            labelmap.Modified()
        self._lastWriteTime = segments.getModifiedTime(self._node)

    def _replaceSegments(self, labels: np.ndarray) -> None:
        segmentation = self._node.GetSegmentation()
        with slicer.util.NodeModify(self._node):
            for segmentId in set(self._segmentsById) & set(segmentation.GetSegmentIDs()):
                segmentation.RemoveSegment(segmentId)
            if labels.max():
                segments.putLabels(self._ct, self._node, labels, self._segmentsById)

    def _getLabelmap(self) -> Any:
        """The labelmap that all segments share, or None if there is no segment."""
        segment = self._node.GetSegmentation().GetSegment(next(iter(self._segmentsById)))
        return segment and segment.GetRepresentation(segments.LABELMAP)

    def _patchLabelmap(self, labels: np.ndarray, box: Box) -> bool:
        """Return False, and write nothing, if a label in `box` lies outside the labelmap's extent."""
        target, patchBox = _getOverlap(self._getLabelmap(), box)
        patch = labels[box][patchBox]
        if np.count_nonzero(patch) != np.count_nonzero(labels[box]):
            return False
        target[:] = patch
        return True


def _getOverlap(labelmap: Any, box: Box) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Return a writable view of the labelmap's voxels in `box`, and their indices relative to the corner of `box`."""
    first, last = np.reshape(labelmap.GetExtent(), (3, 2))[::-1].T
    corner = np.array([span.start for span in box])
    start, stop = np.clip([corner, [span.stop for span in box]], first, last + 1)
    voxels = vtk_to_numpy(labelmap.GetPointData().GetScalars()).reshape(last - first + 1)
    offset = np.maximum(start - corner, 0)
    return voxels[tuple(map(slice, start - first, stop - first))], tuple(map(slice, offset, offset + stop - start))
