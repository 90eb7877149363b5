"""The combo box that selects a shipped model or a model file."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from lungcad_core.learning.model_file import ModelCard, find_model, list_shipped_models, read_card
from lungcad_core.learning.model_set import TASKS
from lungcad_slicer.exam_store import MODEL_PARAMETER, resolveModelSource
from lungcad_slicer.panel import Panel

MAX_RECENT_FILES = 8


class ModelChooser:
    """Fills `comboBox` with the models for `task`.

    The choice is saved with the scene, in the parameter node of `logic`, and a new scene inherits it. Recent model
    files are kept in the application settings.
    """

    def __init__(
        self, panel: Panel, comboBox: Any, task: str, logic: Any, onChosen: Callable[[], None], defaultTitle: str = ""
    ) -> None:
        self._panel = panel
        self._comboBox = comboBox
        self._task = task
        self._role = next(role for role, roleTask in TASKS.items() if roleTask == task)
        self._logic = logic
        self._onChosen = onChosen
        self._titles = {task: defaultTitle or task}
        self._settingName = f"LungCAD/models/{task}"
        self._lastSource = task
        self._recentFiles = list(filter(os.path.isfile, json.loads(slicer.util.settingsValue(self._settingName, "[]"))))
        self._sources = [card.name for card in list_shipped_models(task)] + self._recentFiles
        panel.connect(comboBox, "activated(int)", self._onActivated)
        panel.addObserver(slicer.mrmlScene, slicer.mrmlScene.EndCloseEvent, self._onSceneClosed)
        self.updateComboBox()

    @property
    def current(self) -> str:
        """The shipped name, or the path, of the selected model."""
        return self._logic.getParameterNode().GetParameter(MODEL_PARAMETER) or self._lastSource

    def readCard(self) -> ModelCard:
        return read_card(find_model(self.current))

    def loadModel(self) -> Any:
        """The selected model. The first call imports torch, and says so in the status line."""
        return self._panel.loadModel(self._role)

    def selectModel(self, nameOrPath: str) -> None:
        """Use this model from now on. If it cannot be loaded, this raises and the selection is unchanged."""
        store = self._panel.store
        try:
            choices = store.modelChoices | {self._role: resolveModelSource(nameOrPath)}
            self._panel.loadModel(self._role, store.modelProvider.get_models(choices))
            self._logic.getParameterNode().SetParameter(MODEL_PARAMETER, nameOrPath)
            self._lastSource = nameOrPath
            self.addModelFile(nameOrPath)
        finally:
            self.updateComboBox()
        self._onChosen()

    def addModelFile(self, path: str) -> None:
        """List a model file without selecting it."""
        if path not in self._sources:
            self._sources.append(path)
            self._recentFiles.append(path)
            qt.QSettings().setValue(self._settingName, json.dumps(self._recentFiles[-MAX_RECENT_FILES:]))
        self.updateComboBox()

    def updateComboBox(self) -> None:
        """Show the scene's choice, and pass it to the sessions."""
        source = self.current
        if source != self._task:
            self._logic.getParameterNode().SetParameter(MODEL_PARAMETER, source)
        if source not in self._sources:
            self._sources.append(source)
        self._comboBox.clear()
        for listedSource in self._sources:
            self._comboBox.addItem(self._titles.get(listedSource, Path(listedSource).name))
        self._comboBox.addItem(_("Open a model file…"))
        self._comboBox.currentIndex = self._sources.index(source)
        self._panel.store.updateModels()

    def _onSceneClosed(self, *_: Any) -> None:
        """The other module's Analyse button reads the choice from the scene."""
        self.updateComboBox()

    def _onActivated(self, index: int) -> None:
        if index < len(self._sources):
            source = self._sources[index]
        else:
            source = qt.QFileDialog.getOpenFileName(
                slicer.util.mainWindow(), _("Open a model"), "", _("LungCAD models (*.safetensors)")
            )
        if source and source != self.current:
            self.selectModel(source)
        else:
            self.updateComboBox()
