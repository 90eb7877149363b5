"""Ties a result node to the scan that it came from.

A bound node follows its volume's transform, and is drawn only in the views that show that volume, and only while the
volume still has the voxels that it had. This holds whichever module is open. A segmentation stays on its voxels
whatever is hardened. Markups whose positions are out of date are hidden, for their owner to draw again.
"""

import functools
import json
import zlib
from typing import Any

import numpy as np
import slicer
import vtk

VOLUME = "LungCAD.volume"
GEOMETRY = "LungCAD.ijkToRas"
VOXELS = "LungCAD.voxels"
THICKNESS = "LungCAD.thickness"
"""The slice thickness that the user has stated for a volume. It counts as geometry, since it decides what is a gap."""
ORIENTATION = "LungCAD.orientation"
"""The true orientation that the user has stated for a volume. It counts as geometry too: it decides sides and lobes."""
STATED = (THICKNESS, ORIENTATION)
DISPLACED = "LungCAD.displaced"
"""The attribute of bound markups that were taken off their volume's transform, and may have been hardened."""
OPINION = "LungCAD.opinion"
"""The attribute of a bound node that shows what a model thinks, which a blind reader must not see."""
VIEW_TYPE = "LungCAD.viewType"
"""The attribute of a bound node that is shown only in "2D" or only in "3D" views."""


def getIjkToRas(volume: Any) -> np.ndarray:
    """The volume's own geometry, before any transform."""
    matrix = vtk.vtkMatrix4x4()
    volume.GetIJKToRASMatrix(matrix)
    return slicer.util.arrayFromVTKMatrix(matrix)


def computeVoxelChecksum(volume: Any) -> str:
    """A checksum of a sparse grid of the voxels, which takes milliseconds. Empty while the volume has no image."""
    image = volume.GetImageData()
    scalars = image and image.GetPointData().GetScalars()
    if not scalars or scalars.GetNumberOfValues() != image.GetNumberOfPoints():  # they differ while it is resized
        return ""
    voxels = slicer.util.arrayFromVolume(volume)
    sample = voxels[:: 1 + len(voxels) // 64, ::7, ::7]
    return f"{voxels.shape} {zlib.crc32(np.ascontiguousarray(sample, np.float32).data):x}"


def bindNode(node: Any, volume: Any) -> Any:
    """Bind `node` to `volume` as it is now, and return it."""
    node.SetNodeReferenceID(VOLUME, volume.GetID())
    _storeGeometry(node, volume)
    node.SetAttribute(VOXELS, computeVoxelChecksum(volume))
    startWatcher().observeAll()
    return node


def addBoundNode(className: str, name: str, volume: Any, transient: bool = False) -> Any:
    """A `transient` node is never saved.

    It is hidden from editors before it is added: otherwise it gets a hierarchy item, which is saved as an empty row.
    So it cannot be a segmentation, for which Slicer requires that item.
    """
    selection = slicer.app.applicationLogic().GetSelectionNode()
    placedClass = selection.GetActivePlaceNodeClassName()
    placedId = selection.GetActivePlaceNodeID()
    node = slicer.mrmlScene.CreateNodeByClass(className)
    node.UnRegister(None)  # Python holds it now
    node.SetName(slicer.mrmlScene.GetUniqueNameByString(name))
    if transient:
        node.SetHideFromEditors(True)
        node.SetSaveWithScene(False)
    slicer.mrmlScene.AddNode(node)
    if node.IsA("vtkMRMLMarkupsNode"):  # Slicer has made it the one that the user's next point goes to
        selection.SetReferenceActivePlaceNodeClassName(placedClass)
        selection.SetReferenceActivePlaceNodeID(placedId)
    if node.IsA("vtkMRMLDisplayableNode"):
        node.CreateDefaultDisplayNodes()
        node.GetDisplayNode().SetSaveWithScene(not transient)
    return bindNode(node, volume)


def getBoundNodes(volume: Any, className: str) -> list[Any]:
    """The nodes that were bound to this volume when it had the voxels that it has now."""
    checksum = computeVoxelChecksum(volume)
    return [
        node
        for node in slicer.util.getNodesByClass(className)
        if node.GetNodeReference(VOLUME) is volume and node.GetAttribute(VOXELS) == checksum
    ]


def hasMoved(node: Any) -> bool:
    """Whether the volume's geometry has changed since `node` was bound, as when a transform is hardened."""
    boundIjkToRas = json.loads(node.GetAttribute(GEOMETRY))
    volume = node.GetNodeReference(VOLUME)
    hasSameStatedValues = all(node.GetAttribute(name) == volume.GetAttribute(name) for name in STATED)
    return not (hasSameStatedValues and np.allclose(boundIjkToRas, getIjkToRas(volume), atol=1e-4))


def _storeGeometry(node: Any, volume: Any) -> None:
    node.SetAttribute(GEOMETRY, json.dumps(getIjkToRas(volume).tolist()))
    for name in STATED:
        node.SetAttribute(name, volume.GetAttribute(name))


def removeNode(node: Any) -> None:
    """Remove a node with its display and storage nodes."""
    helperNodes = [node.GetNthDisplayNode(i) for i in range(node.GetNumberOfDisplayNodes())] + [node.GetStorageNode()]
    for ownedNode in (node, *helperNodes):
        if ownedNode and slicer.mrmlScene.IsNodePresent(ownedNode):
            slicer.mrmlScene.RemoveNode(ownedNode)


def getBackgroundVolumes() -> list[tuple[Any, Any]]:
    """Each slice view's node, with the volume that it shows or None."""
    scene = slicer.mrmlScene
    pairs = [
        (
            scene.GetSingletonNode(compositeNode.GetLayoutName(), "vtkMRMLSliceNode"),
            compositeNode.GetBackgroundVolumeID(),
        )
        for compositeNode in slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode")
        if compositeNode.GetLayoutName()
    ]
    return [(view, scene.GetNodeByID(volumeId) if volumeId else None) for view, volumeId in pairs if view]


class Watcher(slicer.util.VTKObservationMixin):
    """Keeps bound nodes in step with the scene. `changed` fires when a view or a volume may have changed.

    While it is `blind`, nodes marked as an OPINION are out of the views and of the Data module's tree. `hiddenNodes`
    are out of the views. Neither is saved with the scene. Call `update` after changing either.
    """

    def __init__(self) -> None:
        super().__init__()
        self.changed = vtk.vtkObject()
        self.blind = False
        self.hiddenNodes: list[Any] = []
        self._updating = False
        scene = slicer.mrmlScene
        scene.AddObserver(scene.EndBatchProcessEvent, self.observeAll)
        scene.AddObserver(scene.NodeAddedEvent, self._onNodeAddedOrRemoved)
        scene.AddObserver(scene.NodeRemovedEvent, self._onNodeAddedOrRemoved)
        self.observeAll()

    def update(self, *_: Any) -> None:
        if self._updating or slicer.mrmlScene.IsBatchProcessing():
            return
        self._updating = True
        needsTreeRebuild = False
        try:
            views = getBackgroundVolumes()
            checksum = functools.cache(computeVoxelChecksum)
            for node in _listDisplayableNodes():
                volume = node.GetNodeReference(VOLUME)
                isValid = volume is not None and node.GetAttribute(VOXELS) == checksum(volume)
                if isValid and node.IsA("vtkMRMLSegmentationNode") and hasMoved(node):
                    _followGeometry(node, volume)
                isValid = isValid and not (hasMoved(node) or node.GetAttribute(DISPLACED))
                if isValid and node.GetTransformNodeID() != volume.GetTransformNodeID():
                    node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
                if node.GetAttribute(OPINION):
                    isValid = isValid and not self.blind
                    needsTreeRebuild |= _excludeFromTree(node, self.blind)
                isValid = isValid and node not in self.hiddenNodes
                _showInViews(node, [view.GetID() for view, shownVolume in views if isValid and shownVolume is volume])
        finally:
            self._updating = False
        if needsTreeRebuild:  # The Data tree reads the exclusion attribute only at the end of a batch process.
            slicer.mrmlScene.StartState(slicer.mrmlScene.BatchProcessState)
            slicer.mrmlScene.EndState(slicer.mrmlScene.BatchProcessState)
        self.changed.Modified()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeAddedOrRemoved(self, scene: Any, event: str, node: Any) -> None:
        if node.IsA("vtkMRMLVolumeNode") or node.IsA("vtkMRMLSliceCompositeNode") or node.GetAttribute(VOXELS):
            self.observeAll()

    def _onTransformed(self, node: Any, event: str) -> None:
        """A bound node was moved to another transform, or to none, apart from its volume: put it back."""
        volume = node.GetNodeReference(VOLUME)
        if self._updating or volume is None or node.GetTransformNodeID() == volume.GetTransformNodeID():
            return
        if volume.GetParentTransformNode() and not node.GetTransformNodeID():
            if node.IsA("vtkMRMLMarkupsNode"):
                node.SetAttribute(DISPLACED, "1")
            elif node.GetAttribute(VOXELS) == computeVoxelChecksum(volume) and _isHardened(node, volume):
                _undoHardening(node, volume)
        self.update()

    def observeAll(self, *_: Any) -> None:
        self.removeObservers()
        for node in _listDisplayableNodes():
            self.addObserver(node, node.TransformModifiedEvent, self._onTransformed)
        for compositeNode in slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode"):
            self.addObserver(compositeNode, vtk.vtkCommand.ModifiedEvent, self.update)
        for volume in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode"):
            for event in (vtk.vtkCommand.ModifiedEvent, volume.ImageDataModifiedEvent, volume.TransformModifiedEvent):
                self.addObserver(volume, event, self.update)
        self.update()


def _listDisplayableNodes() -> list[Any]:
    return [node for node in slicer.util.getNodesByClass("vtkMRMLDisplayableNode") if node.GetAttribute(VOXELS)]


def _followGeometry(segmentation: Any, volume: Any) -> None:
    """Move a segmentation to where its voxels now lie."""
    currentIjkToRas = getIjkToRas(volume)
    boundIjkToRas = json.loads(segmentation.GetAttribute(GEOMETRY))
    segmentation.ApplyTransformMatrix(slicer.util.vtkMatrixFromArray(currentIjkToRas @ np.linalg.inv(boundIjkToRas)))
    _storeGeometry(segmentation, volume)


def _isHardened(segmentation: Any, volume: Any) -> bool:
    """Hardening also moves the grid that Segment Editor works on, which until then spans the volume."""
    converter = slicer.vtkSegmentationConverter
    matrix = vtk.vtkMatrix4x4()
    extent = [0] * 6
    grid = segmentation.GetSegmentation().GetConversionParameter(converter.GetReferenceImageGeometryParameterName())
    converter.DeserializeImageGeometry(grid, matrix, extent)

    def computeCorners(toRas: np.ndarray, extent: Any) -> np.ndarray:
        return toRas @ np.vstack([np.reshape(extent, (3, 2)) + np.array([-0.5, 0.5]), [1, 1]])

    expected = computeCorners(getIjkToRas(volume), volume.GetImageData().GetExtent())
    return not np.allclose(computeCorners(slicer.util.arrayFromVTKMatrix(matrix), extent), expected, 0, 0.01)


def _undoHardening(segmentation: Any, volume: Any) -> None:
    worldToVolume = vtk.vtkGeneralTransform()
    volume.GetParentTransformNode().GetTransformFromWorld(worldToVolume)
    segmentation.ApplyTransform(worldToVolume)
    segmentation.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    segmentation.SetReferenceImageGeometryParameterFromVolumeNode(volume)


def _excludeFromTree(node: Any, excluded: bool) -> bool:
    """Returns whether the node's attribute has changed."""
    name = slicer.vtkMRMLSubjectHierarchyConstants.GetSubjectHierarchyExcludeFromTreeAttributeName()
    if bool(node.GetAttribute(name)) == excluded:
        return False
    node.SetAttribute(name, "1" if excluded else None)
    return not node.GetHideFromEditors()


def _showInViews(node: Any, viewIds: list[str]) -> None:
    display = node.GetDisplayNode()
    if display is None:
        return
    if viewIds:
        viewIds = viewIds + [view.GetID() for view in slicer.util.getNodesByClass("vtkMRMLViewNode")]
    if list(display.GetViewNodeIDs()) != viewIds:
        display.SetViewNodeIDs(viewIds)
    # To Slicer, no views means every view.
    display.SetVisibility2D(bool(viewIds) and node.GetAttribute(VIEW_TYPE) != "3D")
    display.SetVisibility3D(bool(viewIds) and node.GetAttribute(VIEW_TYPE) != "2D")


@functools.cache
def startWatcher() -> Watcher:
    """The one watcher, started by the first call."""
    return Watcher()
