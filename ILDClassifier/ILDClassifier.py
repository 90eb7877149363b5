"""The ILD Classifier module. Slicer imports this file at start-up, before LungCAD's packages may be installed."""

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

# In a source checkout, the packages are in the parent directory. Once installed, they are beside this file.
if (Path(__file__).parents[1] / "lungcad_core").is_dir():
    sys.path.insert(0, str(Path(__file__).parents[1]))

from lungcad_slicer.widget import LungCADWidget, openPanelForTest, registerModule


class ILDClassifier(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        registerModule(parent)
        parent.title = _("ILD Classifier")
        parent.helpText = _(
            "<p>For a map of six lung patterns, choose a chest CT and press <b>Analyse</b> under Classify. "
            "Press E for a brush that corrects the patterns, lungs and lobes.</p>"
            "<p>For a model of your own, work through the tabs from the left: place ROIs, have two readers label them "
            "blind with the keys 1 to 6, settle their differences, and train. Every ROI and label goes straight into "
            "the collection's file, so there is nothing to save. For research use; not a medical device.</p>"
        )


class ILDClassifierWidget(LungCADWidget):
    def createPanel(self) -> Any:
        from ILDClassifierLib.panel import ILDPanel

        return ILDPanel(self.resourcePath("UI/ILDClassifier.ui"), ILDClassifierLogic())


class ILDClassifierLogic(ScriptedLoadableModuleLogic):
    def mapLungs(self, volume: Any, model: str = "ild") -> Any:
        """Map a CT volume without the panel, add the map to its exam and the scene, and return the `PatternMap`."""
        from ILDClassifierLib.logic import mapVolume

        return mapVolume(volume, model)


class ILDClassifierTest(ScriptedLoadableModuleTest):
    def setUp(self) -> None:
        slicer.mrmlScene.Clear(0)

    def test_phantom(self) -> None:
        """Place, label and map a generated chest through the panel, and get the numbers of the Python package."""
        panel = openPanelForTest(self, "ILDClassifier")
        from ILDClassifierLib.self_test import checkPanel

        checkPanel(self, panel)
        self.delayDisplay("Test passed")
