"""ROIs in the slice views. The markups only render the collection, so they are never saved with the scene."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import slicer

from lungcad_core.annotation.placement import Corner, RoiCropper
from lungcad_core.ild.rois import ROI_SIZE
from lungcad_slicer import binding
from lungcad_slicer.ct import CT
from lungcad_slicer.panel import Panel

DEFAULT_COLOUR = (1.0, 0.9, 0.3)
FLAGGED_COLOUR = (1.0, 0.45, 0.2)
PROBE_COLOUR = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class RoiMarkup:
    corner: Corner
    name: str
    colour: tuple[float, float, float] = DEFAULT_COLOUR
    isDraggable: bool = True
    fixedPixelMm: float | None = None


class RoiMarkups(slicer.util.VTKObservationMixin):
    """Each is a box one slice deep with no handles, dragged by its centre. Any other edit to it is reverted."""

    def __init__(self, panel: Panel, onDragged: Callable[[str, np.ndarray], None]) -> None:
        super().__init__()
        self._panel = panel
        self._onDragged = onDragged
        self.nodes: dict[str, Any] = {}
        self._markups: dict[str, RoiMarkup] = {}
        self._ct: CT | None = None
        self._droppedKey: str | None = None
        self._deferredUpdate = panel.createDeferred(self._handleEdits)

    def showMarkups(self, markups: dict[str, RoiMarkup], ct: CT | None = None) -> None:
        """Show these, and no others, on `ct` or else on the panel's CT."""
        self.removeObservers()
        ct = ct or self._panel.ct
        for key, node in list(self.nodes.items()):
            isIntact = node.GetScene() and node.GetNumberOfControlPoints() and not node.GetAttribute(binding.DISPLACED)
            if not (key in markups and isIntact and ct is self._ct):
                binding.removeNode(self.nodes.pop(key))
        self._markups = markups
        self._ct = ct if markups else None
        for key, markup in markups.items():
            assert ct
            node = self.nodes[key] = self.nodes.get(key) or _addNode(ct)
            _updateNode(ct, node, markup)
            node.SetLocked(not (markup.isDraggable and self._panel.entered))
            self.addObserver(node, node.PointEndInteractionEvent, self._onDropped)
            self.addObserver(node, node.PointRemovedEvent, self._deferredUpdate.request)
        if markups:
            self.addObserver(slicer.mrmlScene, slicer.mrmlScene.NodeRemovedEvent, self._onNodeRemoved)

    def lockNodes(self) -> None:
        for node in self.nodes.values():
            node.SetLocked(True)

    def _onDropped(self, droppedNode: Any, event: str) -> None:
        self._droppedKey = next(key for key, node in self.nodes.items() if node is droppedNode)
        self._deferredUpdate.request()

    def _onNodeRemoved(self, *_: Any) -> None:
        if not all(node.GetScene() for node in self.nodes.values()):
            self._deferredUpdate.request()

    def _handleEdits(self) -> None:
        key = self._droppedKey
        self._droppedKey = None
        if not (self._ct and self._panel.entered and self._ct.volume.GetScene() and self._ct.isCurrent()):
            return
        try:
            if key in self.nodes:
                self._onDragged(key, self._ct.convertLocalToLps(self.nodes[key].GetCenter()))
        finally:
            self.showMarkups(self._markups, self._ct)


def _addNode(ct: CT) -> Any:
    node = binding.addBoundNode("vtkMRMLMarkupsROINode", "ROI", ct.volume, transient=True)
    display = node.GetDisplayNode()
    display.SetFillVisibility(False)
    display.SetGlyphType(display.Cross2D)
    display.SetGlyphScale(2.0)
    display.SetTextScale(2.5)
    return node


def _updateNode(ct: CT, node: Any, markup: RoiMarkup) -> None:
    cropper = RoiCropper(ct.scan, fixed_pixel_mm=markup.fixedPixelMm)
    rowCount, columnCount = cropper.native_size
    centreIndex = np.add(markup.corner, (0, (ROI_SIZE - 1) / 2, (ROI_SIZE - 1) / 2))
    indexOffsets = np.array([[0, 0, 0], [0, 0, columnCount], [0, rowCount, 0], [0.25, 0, 0]])
    centre, *ends = (np.array(ct.convertLpsToLocal(lps)) for lps in cropper.axial.point_at(centreIndex + indexOffsets))
    widthVector, heightVector, quarterSliceVector = ends - centre
    sidesMm = np.linalg.norm([widthVector, heightVector], axis=1)
    normal = np.cross(widthVector, heightVector) / sidesMm.prod()
    objectToNode = np.eye(4)
    objectToNode[:3] = np.column_stack([widthVector / sidesMm[0], heightVector / sidesMm[1], normal, centre])
    with slicer.util.NodeModify(node):
        node.SetName(markup.name)
        node.SetSize(*sidesMm.tolist(), 4 * abs(float(quarterSliceVector @ normal)))
        node.GetObjectToNodeMatrix().DeepCopy(slicer.util.vtkMatrixFromArray(objectToNode))
    node.SetCenter(centre.tolist())
    node.SetNthControlPointVisibility(0, markup.isDraggable)
    display = node.GetDisplayNode()
    display.SetHandlesInteractive(False)
    display.SetSelectedColor(markup.colour)
    display.SetPropertiesLabelVisibility(False)
