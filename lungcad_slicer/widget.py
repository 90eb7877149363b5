"""What every LungCAD module does at start-up, and the widget that Slicer talks to."""

from typing import TYPE_CHECKING, Any

import slicer
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleWidget

from lungcad_slicer import binding, layouts
from lungcad_slicer.dependencies import InstallPanel
from lungcad_slicer.segment_selectors import startSelectorGuard

if TYPE_CHECKING:
    from lungcad_slicer.panel import Panel


def registerModule(module: Any) -> None:
    """Fill in what the modules' descriptions share, and keep saved results on their own scans from start-up on."""
    module.categories = ["LungCAD"]
    module.dependencies = ["Markups", "Segmentations", "Volumes"]
    module.contributors = ["The LungCAD contributors"]
    module.acknowledgementText = _(
        "For research use; not a medical device. The models were trained on public data, among them LIDC-IDRI from "
        "The Cancer Imaging Archive. Each model's card credits its sources."
    )
    slicer.app.connect("startupCompleted()", binding.startWatcher)
    slicer.app.connect("startupCompleted()", startSelectorGuard)
    slicer.app.connect("startupCompleted()", layouts.registerLayouts)


def openPanelForTest(test: Any, moduleName: str) -> Any:
    """Open a module for its self-test, which is skipped until the packages are installed."""
    if slicer.util.mainWindow():
        slicer.util.selectModule(moduleName)
    return slicer.util.getModuleWidget(moduleName).panel or test.skipTest("Open the module and press Install first.")


class LungCADWidget(ScriptedLoadableModuleWidget):
    """Offers to install what is missing, and only then imports and builds the module's `panel`."""

    def __init__(self, parent: Any = None) -> None:
        self.panel: Any = None  # set first: without a parent, the base class calls setup() itself
        super().__init__(parent)

    def createPanel(self) -> "Panel":
        raise NotImplementedError

    def setup(self) -> None:
        super().setup()
        binding.startWatcher()
        startSelectorGuard()
        self.installer = InstallPanel(self._showPanel)
        self.layout.addWidget(self.installer.widget)
        self.installer.updateState()

    def enter(self) -> None:
        if self.panel:
            self.panel.enter()
        else:
            self.installer.updateState()  # another module may have installed the packages

    def exit(self) -> None:
        if self.panel:
            self.panel.exit()

    def cleanup(self) -> None:
        (self.panel.cleanup if self.panel else self.installer.close)()

    def _showPanel(self) -> None:
        self.panel = self.createPanel()
        self.installer.close()
        self.layout.addWidget(self.panel.widget)
        if self.parent.isEntered:  # after installing or Reload, Slicer does not call enter() again
            self.panel.enter()
