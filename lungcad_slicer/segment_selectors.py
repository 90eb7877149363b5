"""A workaround for Slicer 5.12's slice controllers, which hide segments when their selected segmentation changes.

The controller's segment selector keeps the checked segment IDs of its previous segmentation. When that is removed or a
scene is loaded, it reports that no segment of the next one is checked, and each controller hides one segment.
"""

import functools
from typing import Any

import slicer
import vtk

from lungcad_slicer.events import Deferred

OBSERVER_PRIORITY = 100.0
"""Higher than that of the selectors' scene models."""


class SegmentSelectorGuard:
    """Blocks the selectors' signals while a segmentation is removed, and during a batch process."""

    def __init__(self) -> None:
        self._deferredUnblock = Deferred(self._unblockSelectors)
        scene = slicer.mrmlScene
        scene.AddObserver(scene.StartBatchProcessEvent, self._blockSelectors, OBSERVER_PRIORITY)
        scene.AddObserver(scene.NodeAboutToBeRemovedEvent, self._onNodeAboutToBeRemoved, OBSERVER_PRIORITY)

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeAboutToBeRemoved(self, scene: Any, event: str, node: Any) -> None:
        if node.IsA("vtkMRMLSegmentationNode"):
            self._blockSelectors()

    def _blockSelectors(self, *_: Any) -> None:
        for selector in _listSelectors():
            selector.blockSignals(True)
        self._deferredUnblock.request()

    def _unblockSelectors(self) -> None:
        for selector in _listSelectors():
            if selector.blockSignals(False) and (node := selector.currentNode()):
                selector.currentNodeChanged(node)  # The controller then checks the visible segments.


def _listSelectors() -> list[Any]:
    layoutManager = slicer.app.layoutManager()  # None without a main window.
    widgets = map(layoutManager.sliceWidget, layoutManager.sliceViewNames()) if layoutManager else ()
    return [widget.sliceController().findChild("qMRMLSegmentSelectorWidget") for widget in widgets]


@functools.cache
def startSelectorGuard() -> SegmentSelectorGuard:
    return SegmentSelectorGuard()
