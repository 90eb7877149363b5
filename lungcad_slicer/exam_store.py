"""The exams and models that both modules share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import slicer

from lungcad_core.learning.model_set import TASKS, ModelSet
from lungcad_slicer import binding
from lungcad_slicer.ct import CT
from lungcad_slicer.device import getSelectedDevice
from lungcad_slicer.scene_exam import SceneExam
from lungcad_slicer.worker import ModelProvider

MODEL_PARAMETER = "model"
MODULE_NAMES = {"nodule": "NoduleClassifier", "pattern": "ILDClassifier"}
"""For each role in a `ModelSet` that the user can choose, the module whose parameter node stores the choice."""


class ExamStore:
    """Holds one `SceneExam` for each CT that has been opened, for as long as its volume is in the scene."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[SceneExam], None]] = []
        """Called with an exam after a commit has changed it."""
        self.modelProvider = ModelProvider()
        self._exams: dict[Any, SceneExam] = {}
        self._checksums: dict[Any, str] = {}
        scene = slicer.mrmlScene
        scene.AddObserver(scene.StartCloseEvent, lambda *_: self._exams.clear())
        scene.AddObserver(scene.NodeRemovedEvent, self._discardRemovedVolumes)

    @property
    def modelChoices(self) -> dict[str, str]:
        """The selected device, and the name or absolute path of each selected model."""
        choices = {"device": getSelectedDevice()}
        for role, moduleName in MODULE_NAMES.items():
            node = slicer.mrmlScene.GetSingletonNode(moduleName, "vtkMRMLScriptedModuleNode")
            choices[role] = resolveModelSource((node and node.GetParameter(MODEL_PARAMETER)) or TASKS[role])
        return choices

    def updateModels(self) -> ModelSet:
        """Give every session the models of `modelChoices`, and return them. This loads none."""
        models = self.modelProvider.get_models(self.modelChoices)
        for exam in self._exams.values():
            exam.session.set_models(models)
        return models

    def getExam(self, volume: Any) -> SceneExam:
        """The exam of a CT volume. Raises LungCADError if the volume is not a usable CT."""
        models = self.updateModels()
        exam = self._exams.get(volume)
        if exam and exam.isCurrent():
            return exam
        checksum = binding.computeVoxelChecksum(volume)
        previousScan = exam.ct.scan if exam and self._checksums[volume] == checksum else None
        ct = CT(volume)
        _flags = ct.pictureFlags  # Raises if the values are not HU.
        self._exams[volume] = SceneExam(ct, models, self._notifyListeners, previousScan)
        self._checksums[volume] = checksum
        return self._exams[volume]

    def containsExam(self, exam: SceneExam) -> bool:
        """Whether `exam` is still the current one of its volume."""
        return self._exams.get(exam.ct.volume) is exam and exam.isCurrent()

    def _notifyListeners(self, exam: SceneExam) -> None:
        for listener in list(self.listeners):
            listener(exam)

    def _discardRemovedVolumes(self, *_: Any) -> None:
        for volume in [volume for volume in self._checksums if not slicer.mrmlScene.IsNodePresent(volume)]:
            self._checksums.pop(volume, None)
            exam = self._exams.pop(volume, None)
            if exam and not exam.session.records:  # Only pleural findings, which merely opening the CT has added.
                exam.nodes.removeNodes()


def resolveModelSource(nameOrPath: str) -> str:
    """Make a file's path absolute, since the worker process has another working directory."""
    path = Path(nameOrPath)
    return str(path.resolve()) if path.is_file() else nameOrPath


@functools.cache
def getExamStore() -> ExamStore:
    """The application's one store, which belongs to `slicer.mrmlScene`."""
    return ExamStore()
