"""The part of the panel that its tabs depend on."""

from pathlib import Path
from typing import Any

import numpy as np

from lungcad_slicer.clicks import ClickTool
from lungcad_slicer.panel import Panel

from .logic import StudyLogic
from .roi_markups import RoiMarkups


class BasePanel(Panel):
    """`reader` is the name under which the current tab records answers."""

    def __init__(self, formPath: str, moduleLogic: Any) -> None:
        super().__init__(formPath)
        self.formDirectory = Path(formPath).parent
        self.moduleLogic = moduleLogic
        self.study = StudyLogic()
        self.reader = ""
        self.clickTool = ClickTool(self.wrapErrors(self.onClick), self.onClicksStopped)
        self.roiMarkups = RoiMarkups(self, self.onRoiDragged)

    def updateWidgets(self) -> None:
        """Render the current tab from the collection and the scene."""
        raise NotImplementedError

    def setClickMode(self, button: Any, isEnabled: bool) -> None:
        """Start or stop forwarding clicks in the slice views to the current tab. `button` is checked meanwhile."""
        raise NotImplementedError

    def onClick(self, ras: tuple[float, ...]) -> None:
        raise NotImplementedError

    def onClicksStopped(self) -> None:
        raise NotImplementedError

    def onRoiDragged(self, key: str, lps: np.ndarray) -> None:
        raise NotImplementedError
