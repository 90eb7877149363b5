"""The part of a slice view's controller that changes the scene by itself."""

import vtk


class SegmentSelector:
    """As in Slicer 5.12, it hides a segment of the next segmentation when its current one is removed."""

    def __init__(self, scene):
        self._scene = scene
        self._is_blocked = False
        scene.AddObserver(scene.NodeAboutToBeRemovedEvent, self._on_node_removing, 10.0)

    def blockSignals(self, is_blocked):
        was_blocked, self._is_blocked = self._is_blocked, is_blocked
        return was_blocked

    def currentNode(self):
        return self._scene.GetFirstNodeByClass("vtkMRMLSegmentationNode")

    def currentNodeChanged(self, node):
        assert node is self.currentNode()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _on_node_removing(self, scene, event, node):
        if self._is_blocked or not node.IsA("vtkMRMLSegmentationNode") or node is not self.currentNode():
            return
        next_node = scene.GetNthNodeByClass(1, "vtkMRMLSegmentationNode")
        if display_node := next_node and next_node.GetDisplayNode():
            for segment_id in display_node.GetVisibleSegmentIDs()[:1]:
                display_node.SetSegmentVisibility(segment_id, False)
