"""Collecting brush strokes on a CT from the slice views."""

import functools
import math
from collections.abc import Callable
from typing import Any

import slicer
from slicer.i18n import tr as _

from lungcad_slicer import binding

Ras = tuple[float, ...]
PRESS_EVENTS = ("LeftButtonPressEvent", "LeftButtonDoubleClickEvent")
MOVE_EVENT = "MouseMoveEvent"
RELEASE_EVENT = "LeftButtonReleaseEvent"
OBSERVER_PRIORITY = 1.0
"""Higher than that of the slice views' own mouse observers."""


class BrushTool:
    """While active, calls `onStroke` with the world RAS along each drag in a view that shows the volume.

    It consumes only the left button, so the views still scroll, pan and zoom. Discs show the brush and its trail.
    """

    def __init__(self, onStroke: Callable[[list[Ras]], None]) -> None:
        self._onStroke = onStroke
        self._cursorNode: Any = None
        self._stroke: list[Ras] = []
        self._observerTags: dict[tuple[Any, str], int] = {}

    @property
    def active(self) -> bool:
        return self._cursorNode is not None

    def startPainting(self, volume: Any, diameterMm: float) -> None:
        self.stopPainting()
        self._cursorNode = binding.addBoundNode(
            "vtkMRMLMarkupsFiducialNode", _("LungCAD brush"), volume, transient=True
        )
        self._cursorNode.SetLocked(True)
        display = self._cursorNode.GetDisplayNode()
        display.SetPointLabelsVisibility(False)
        display.SetGlyphType(display.Circle2D)
        display.SetSelectedColor(1, 0.9, 0.3)
        display.SetOpacity(0.4)
        display.SetUseGlyphScale(False)
        display.SetGlyphSize(diameterMm)
        layoutManager = slicer.app.layoutManager()  # None without a main window
        for view, _volume in binding.getBackgroundVolumes():
            if widget := layoutManager and layoutManager.sliceWidget(view.GetLayoutName()):
                interactor = widget.sliceView().interactor()
                onMouse = functools.partial(self._onMouse, view, volume)
                for event in (*PRESS_EVENTS, MOVE_EVENT, RELEASE_EVENT):
                    self._observerTags[interactor, event] = interactor.AddObserver(event, onMouse, OBSERVER_PRIORITY)

    def stopPainting(self) -> None:
        for (interactor, _event), tag in self._observerTags.items():
            interactor.RemoveObserver(tag)
        if self._cursorNode:
            binding.removeNode(self._cursorNode)
        self._cursorNode = None
        self._stroke = []
        self._observerTags = {}

    def _onMouse(self, view: Any, volume: Any, interactor: Any, event: str) -> None:
        if (view, volume) not in binding.getBackgroundVolumes():
            return
        ras = tuple(view.GetXYToRAS().MultiplyPoint((*interactor.GetEventPosition(), 0, 1))[:3])
        if not (self._stroke or event in PRESS_EVENTS):
            self._moveCursor(ras)
            return
        interactor.GetCommand(self._observerTags[interactor, event]).AbortFlagOn()
        self._stroke.append(ras)
        if event == RELEASE_EVENT:
            stroke = self._stroke
            self._stroke = []
            self._moveCursor(ras)
            self._onStroke(stroke)
        elif len(self._stroke) == 1:
            self._moveCursor(ras)
        else:
            lastRas = self._cursorNode.GetNthControlPointPositionWorld(self._cursorNode.GetNumberOfControlPoints() - 1)
            if math.dist(lastRas, ras) > self._cursorNode.GetDisplayNode().GetGlyphSize() / 4:
                self._cursorNode.AddControlPointWorld(ras)

    def _moveCursor(self, ras: Ras) -> None:
        if self._cursorNode.GetNumberOfControlPoints() == 1:
            self._cursorNode.SetNthControlPointPositionWorld(0, *ras)
        else:
            self._cursorNode.RemoveAllControlPoints()
            self._cursorNode.AddControlPointWorld(ras)
