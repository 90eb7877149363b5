"""Masks into and out of a segmentation that is bound to a CT, touching only the voxels around each."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import slicer
from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.volume_files.segmentations import Segment
from lungcad_slicer import binding
from lungcad_slicer.ct import CT

LABELMAP = slicer.vtkSegmentationConverter.GetSegmentationBinaryLabelmapRepresentationName()


def addSegmentation(ct: CT, name: str) -> Any:
    node = binding.addBoundNode("vtkMRMLSegmentationNode", name, ct.volume)
    node.SetReferenceImageGeometryParameterFromVolumeNode(ct.volume)  # so that Segment Editor works on the CT's grid
    return node


def putSegment(ct: CT, node: Any, segmentId: str, box: Box, mask: np.ndarray) -> Any:
    """Make `mask`, which covers `scan.hu[box]`, the segment of this ID, and return it. One that exists is replaced."""
    segment = slicer.vtkSegment()
    segmentation = node.GetSegmentation()
    segment.AddRepresentation(LABELMAP, _createLabelmap(ct, box, mask))
    nextSegmentId = ""
    if oldSegment := segmentation.GetSegment(segmentId):
        segment.SetName(oldSegment.GetName())
        segment.SetColor(oldSegment.GetColor())
        ids = [*segmentation.GetSegmentIDs(), ""]
        nextSegmentId = ids[ids.index(segmentId) + 1]
        segmentation.RemoveSegment(segmentId)
    segmentation.AddSegment(segment, segmentId, nextSegmentId)
    return segment


def putLabels(ct: CT, node: Any, labels: np.ndarray, segments: Mapping[str, Segment]) -> None:
    """Add a segment for each ID, from the values 1, 2, ... of an array like `scan.hu`. They share one labelmap."""
    box = find_bounding_box(labels)
    labelmap = _createLabelmap(ct, box, labels[box])
    with slicer.util.NodeModify(node):
        for value, (segmentId, appearance) in enumerate(segments.items(), 1):
            segment = slicer.vtkSegment()
            segment.SetName(appearance.name)
            segment.SetColor(appearance.colour)
            segment.SetLabelValue(value)
            segment.AddRepresentation(LABELMAP, labelmap)
            node.GetSegmentation().AddSegment(segment, segmentId)


def getSegmentLabels(ct: CT, node: Any, segmentIds: Iterable[str]) -> np.ndarray:
    """The array that `putLabels` took, as it is now."""
    labels = np.zeros(ct.scan.hu.shape, np.uint8)
    for value, segmentId in enumerate(segmentIds, 1):
        if node.GetSegmentation().GetSegment(segmentId):
            box, mask = _readSegment(ct, node, segmentId)
            np.copyto(labels[box], value, where=mask)
    return labels


def getModifiedTime(node: Any) -> list[tuple[str, int]]:
    """Differs after any edit of a segmentation, and costs nothing to ask."""
    segmentation = node.GetSegmentation()
    source = segmentation.GetSourceRepresentationName()
    return [
        (key, segmentation.GetSegment(key).GetRepresentation(source).GetMTime()) for key in segmentation.GetSegmentIDs()
    ]


def _createLabelmap(ct: CT, box: Box, values: np.ndarray) -> Any:
    labelmap = slicer.vtkOrientedImageData()
    labelmap.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(ct.ijkToRas))
    labelmap.SetExtent([int(end) for span in box[::-1] for end in (span.start, span.stop - 1)])
    labelmap.GetPointData().SetScalars(numpy_to_vtk(values.astype(np.uint8).ravel(), deep=True))
    return labelmap


def getSegmentMask(ct: CT, node: Any, segmentId: str) -> np.ndarray:
    """A segment of any segmentation as a boolean array like `scan.hu`."""
    mask = np.zeros(ct.scan.hu.shape, bool)
    box, boxMask = _readSegment(ct, node, segmentId)
    mask[box] = boxMask
    return mask


def _readSegment(ct: CT, node: Any, segmentId: str) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return a box of `scan.hu` that contains the segment, and the segment's mask in that box."""
    segment = node.GetSegmentation().GetSegment(segmentId)
    labelmap = segment.GetRepresentation(LABELMAP)
    if labelmap is None or not _isOnSameGrid(ct, node, labelmap):
        return (slice(None),) * 3, slicer.util.arrayFromSegmentBinaryLabelmap(node, segmentId, ct.volume) > 0
    if labelmap.IsEmpty():
        return (slice(0),) * 3, np.zeros((0, 0, 0), bool)
    first, last = np.reshape(labelmap.GetExtent(), (3, 2))[::-1].T
    labels = vtk_to_numpy(labelmap.GetPointData().GetScalars()).reshape(last - first + 1)
    start = np.clip(first, 0, ct.scan.hu.shape)
    stop = np.clip(last + 1, 0, ct.scan.hu.shape)
    inside = labels[tuple(map(slice, start - first, stop - first))]
    return tuple(map(slice, start, stop)), inside == segment.GetLabelValue()


def _isOnSameGrid(ct: CT, node: Any, labelmap: Any) -> bool:
    matrix = slicer.util.vtkMatrixFromArray(np.eye(4))
    labelmap.GetImageToWorldMatrix(matrix)
    sameFrame = node.GetTransformNodeID() == ct.volume.GetTransformNodeID()
    return sameFrame and (
        labelmap.IsEmpty() or np.allclose(slicer.util.arrayFromVTKMatrix(matrix), ct.ijkToRas, 0, 1e-4)
    )
