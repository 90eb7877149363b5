"""The Nodule Classifier module. Slicer imports this file at start-up, before LungCAD's packages may be installed."""

import sys
from pathlib import Path
from typing import Any

import slicer
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleLogic,
    ScriptedLoadableModuleTest,
)

# In a source checkout, the packages lie one directory up. Once installed, they lie beside this file.
if (Path(__file__).parents[1] / "lungcad_core").is_dir():
    sys.path.insert(0, str(Path(__file__).parents[1]))

from lungcad_slicer.widget import LungCADWidget, openPanelForTest, registerModule


class NoduleClassifier(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        registerModule(parent)
        parent.title = _("Nodule Classifier")
        parent.helpText = _(
            "<p>Choose a chest CT and press <b>Analyse</b>. Go through the list with <b>A</b> to accept, <b>X</b> "
            "to reject and <b>Space</b> for the next. <b>N</b> adds a nodule by a click, <b>M</b> shows a MIP, "
            "<b>W</b> switches the window, <b>L</b> the layout, <b>Z</b> undoes, "
            "and <b>C</b> copies findings and impression.</p>"
            "<p>A nodule's <i>suspicion</i> is the chance that the radiologists of the LIDC study would rate it above "
            "3 of 5. That is not a probability of cancer. The card's other tabs compare with a prior CT, and apply "
            "Fleischner, Lung-RADS or BTS, Brock and Mayo. "
            "Results are saved with the scene. For research use; not a medical device.</p>"
        )


class NoduleClassifierWidget(LungCADWidget):
    def createPanel(self) -> Any:
        from NoduleClassifierLib.panel import NodulePanel

        return NodulePanel(self.resourcePath("UI/NoduleClassifier.ui"), NoduleClassifierLogic())


class NoduleClassifierLogic(ScriptedLoadableModuleLogic):
    def findings(self, volume: Any) -> Any:
        """The `NoduleFindings` of a CT volume, through which a script can add and read nodules without the panel."""
        from NoduleClassifierLib.logic import NoduleFindings

        return NoduleFindings(volume)


class NoduleClassifierTest(ScriptedLoadableModuleTest):
    def setUp(self) -> None:
        slicer.mrmlScene.Clear(0)

    def test_phantom(self) -> None:
        """Assess the nodules of a generated chest through the panel, and get the numbers of the Python package."""
        panel = openPanelForTest(self, "NoduleClassifier")
        from NoduleClassifierLib.self_test import checkPanel

        checkPanel(self, panel)
        self.delayDisplay("Test passed")
