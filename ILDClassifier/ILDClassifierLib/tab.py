"""The base class of the panel's tabs."""

import numpy as np
import slicer

from lungcad_core.annotation.collection import RoiCollection
from lungcad_slicer.ct import CT
from lungcad_slicer.scene_exam import SceneExam

from .base_panel import BasePanel


class Tab:
    """A tab is shown and updated only while the panel has the collection and the reader that it needs."""

    needsCollection = True
    needsReader = False
    needsCT = False
    isBlind = False
    """Whether the models' results are hidden while it is open."""

    def __init__(self, panel: BasePanel, title: str, formName: str) -> None:
        self.panel = panel
        self.title = title
        self.widget = slicer.util.loadUI(str(panel.formDirectory / formName))
        self.widget.setMRMLScene(slicer.mrmlScene)
        self.ui = slicer.util.childWidgetVariables(self.widget)

    @property
    def collection(self) -> RoiCollection:
        assert self.panel.study.collection
        return self.panel.study.collection

    @property
    def ct(self) -> CT:
        assert self.panel.ct
        return self.panel.ct

    @property
    def sceneExam(self) -> SceneExam:
        assert self.panel.sceneExam
        return self.panel.sceneExam

    def updateWidgets(self) -> None:
        """Fill the form, and draw the tab's ROIs."""
        raise NotImplementedError

    def getGuidance(self) -> str:
        """Return what the user can do next."""
        raise NotImplementedError

    def onCTChanged(self) -> None:
        """Called on every tab, whether current or not."""

    def onCollectionChanged(self) -> None:
        """Called on every tab, whether current or not."""

    def onKey(self, key: str) -> None:
        """One of the panel's shortcuts was activated."""

    def stopTools(self) -> None:
        """Release the slice views to another tab, module, CT or tool."""

    def onClick(self, lps: np.ndarray) -> None:
        """A slice view was clicked."""

    def onRoiDragged(self, key: str, lps: np.ndarray) -> None:
        """An ROI was dropped with its centre here. It returns to its position unless the tab redraws it."""
