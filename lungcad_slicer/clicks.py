"""Collecting clicks on a CT with Slicer's place mode."""

from collections.abc import Callable
from typing import Any

import slicer
import vtk
from slicer.i18n import tr as _

from lungcad_slicer import binding
from lungcad_slicer.events import Deferred


class ClickTool(slicer.util.VTKObservationMixin):
    """While active, calls `onClick` with the world RAS of each click in a view that shows the volume.

    The clicks land in a point list that exists only meanwhile and is never saved, so none leaves anything behind.
    Slicer ends place mode on a right click, or when another tool is picked; `onStopped` follows every end.
    """

    def __init__(self, onClick: Callable[[tuple[float, ...]], None], onStopped: Callable[[], None]) -> None:
        super().__init__()
        self._onClick = onClick
        self._onStopped = onStopped
        self._pointsNode: Any = None
        self._wasPersistent = 0
        self._deferredRead = Deferred(self._readClicks)

    @property
    def active(self) -> bool:
        return self._pointsNode is not None

    def start(self, volume: Any) -> None:
        self.stop()
        logic = slicer.app.applicationLogic()
        interaction = logic.GetInteractionNode()
        selection = logic.GetSelectionNode()
        self._pointsNode = binding.addBoundNode(
            "vtkMRMLMarkupsFiducialNode", _("LungCAD click"), volume, transient=True
        )
        display = self._pointsNode.GetDisplayNode()
        display.SetPointLabelsVisibility(False)
        display.SetGlyphType(display.Cross2D)
        self._wasPersistent = interaction.GetPlaceModePersistence()
        self._startPlacing()
        self.addObserver(self._pointsNode, self._pointsNode.PointPositionDefinedEvent, self._deferredRead.request)
        self.addObserver(interaction, interaction.InteractionModeChangedEvent, self._deferredRead.request)
        self.addObserver(selection, vtk.vtkCommand.ModifiedEvent, self._deferredRead.request)
        self.addObserver(slicer.mrmlScene, slicer.mrmlScene.NodeRemovedEvent, self._deferredRead.request)

    def stop(self) -> None:
        if not self.active:
            return
        self.removeObservers()
        logic = slicer.app.applicationLogic()
        interaction = logic.GetInteractionNode()
        interaction.SetPlaceModePersistence(self._wasPersistent)
        if logic.GetSelectionNode().GetActivePlaceNodeID() in (self._pointsNode.GetID(), None, ""):
            slicer.modules.markups.logic().SetActiveList(None)  # also ends place mode
        binding.removeNode(self._pointsNode)
        self._pointsNode = None
        self._onStopped()

    def close(self) -> None:
        self.stop()
        self._deferredRead.close()

    def _startPlacing(self) -> None:
        interaction = slicer.app.applicationLogic().GetInteractionNode()
        slicer.modules.markups.logic().SetActiveList(self._pointsNode)
        interaction.SetPlaceModePersistence(1)
        interaction.SetCurrentInteractionMode(interaction.Place)

    def _readClicks(self) -> None:
        points = self._pointsNode
        if points is None:
            return
        clicks = [
            tuple(points.GetNthControlPointPositionWorld(index))
            for index in range(points.GetNumberOfControlPoints())
            if points.GetNthControlPointPositionStatus(index) == points.PositionDefined
        ]
        if clicks:
            points.RemoveAllControlPoints()
        logic = slicer.app.applicationLogic()
        interaction = logic.GetInteractionNode()
        isPlacing = interaction.GetCurrentInteractionMode() == interaction.Place
        if not (isPlacing and points.GetScene() and logic.GetSelectionNode().GetActivePlaceNodeID() == points.GetID()):
            self.stop()
        for click in clicks:
            self._onClick(click)
        if clicks and self.active:
            self._startPlacing()  # any markup that was added in answer has taken over place mode
