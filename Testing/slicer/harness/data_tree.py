"""The Data module's tree."""

import slicer


class DataTree:
    """The names that qMRMLSubjectHierarchyTreeView lists.

    It reads a node's exclusion attribute only when the tree is rebuilt, which happens at the end
    of a batch process. Changing the attribute alone has no effect.
    """

    def __init__(self, scene):
        self._scene = scene
        self._excluded_nodes = []
        scene.AddObserver(scene.EndBatchProcessEvent, self._rebuild_rows, 1.0)

    @property
    def names(self):
        nodes = slicer.util.getNodesByClass("vtkMRMLDisplayableNode", self._scene)
        return [node.GetName() for node in nodes if not (node.GetHideFromEditors() or node in self._excluded_nodes)]

    def _rebuild_rows(self, *_):
        attribute = slicer.vtkMRMLSubjectHierarchyConstants.GetSubjectHierarchyExcludeFromTreeAttributeName()
        nodes = slicer.util.getNodesByClass("vtkMRMLDisplayableNode", self._scene)
        self._excluded_nodes = [node for node in nodes if node.GetAttribute(attribute)]
