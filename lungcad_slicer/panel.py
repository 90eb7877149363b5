"""The base class of both modules' panels, with the actions on the exam that they share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import qt
import slicer
import vtk
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.exam.jobs import apply_job_result, create_job
from lungcad_core.exam.result import Exam
from lungcad_core.imaging.checks.priors import DoubtfulPriorError
from lungcad_core.learning.model_set import ModelSet
from lungcad_slicer import binding
from lungcad_slicer.ct_panel import CTPanel
from lungcad_slicer.quality import RUN_STAGE
from lungcad_slicer.scene_exam import SceneExam
from lungcad_slicer.styles import confirmAction
from lungcad_slicer.view_3d import ExamView3D

COMPARISON_STAGES = ("prior", "pattern_change")


def openModuleAt(moduleName: str, key: str | None) -> None:
    """Open a LungCAD module, and show the finding with this key."""
    slicer.util.selectModule(moduleName)
    panel = slicer.util.getModuleWidget(moduleName).panel
    panel.wrapErrors(panel.showFinding)(key)


class Panel(CTPanel):
    """A subclass overrides `onCTChanged` and `onExamChanged`, and extends `enter`, `exit` and `cleanup`."""

    def __init__(self, formPath: str) -> None:
        super().__init__(formPath)
        self.examListeners: list[Callable[[], None]] = []
        """Called when `sceneExam` changes or is replaced, and when a job starts or ends."""
        self._nodeObservers = slicer.util.VTKObservationMixin()
        self._observedNodes: tuple[Any, ...] = ()
        self._deferredSync = self.createDeferred(self._synchronizeScene)
        self.view3D = ExamView3D(self.wrapErrors(self.showFinding), lambda: bool(self.job or self.quality.isRunning))
        self.store.listeners.append(self._onExamCommitted)
        self._cleanupCallbacks += [
            functools.partial(self.store.listeners.remove, self._onExamCommitted),
            self._nodeObservers.removeObservers,
            self.view3D.close,
        ]
        self.addObserver(binding.startWatcher().changed, vtk.vtkCommand.ModifiedEvent, self._deferredSync.request)
        self.addObserver(slicer.mrmlScene, slicer.mrmlScene.NodeRemovedEvent, self._deferredSync.request)

    def onExamChanged(self) -> None:
        """Called, while the module is open, after a commit has changed `sceneExam`."""

    def onSceneSynchronized(self) -> None:
        """Called after nodes or views may have changed, and any edits have been passed to the session."""

    def enter(self) -> None:
        super().enter()
        self._updateExamViews()
        self._deferredSync.request()

    def exit(self) -> None:
        super().exit()
        self.view3D.setActive(False)

    def loadModel(self, role: str, models: ModelSet | None = None) -> Any:
        """The model in this role of `models`, by default the shared set. The status line announces its loading."""
        models = models or self.store.updateModels()
        if hasattr(models.get_choice(role), "card"):
            return getattr(models, role)
        with self.showBusy(_("Loading the model. This takes a few seconds, once…")):
            return getattr(models, role)

    def showFinding(self, key: str | None) -> None:
        """Select the finding with this key, and centre the views on it."""
        exam = self.sceneExam
        if exam is None or key not in exam.rows:
            return
        exam.selectedKey = key
        positionLps = exam.rows[key].positionLps
        if positionLps is not None:
            exam.ct.jumpTo(positionLps, centred=True)
        exam.commit()

    def choosePrior(self, volume: Any) -> bool:
        """Compare with `volume`, or with None. Returns False if the user chooses to keep the current prior."""
        exam = self._requireExam()
        if volume is (exam.priorCT and exam.priorCT.volume):
            return True
        hasConfirmedMatch = any(record.has_confirmed_match for record in exam.session.records.values())
        if hasConfirmedMatch and not confirmAction(_("Discard the matches that you have confirmed?")):
            return False
        try:
            exam.setPriorVolume(volume)
        except DoubtfulPriorError as error:
            if not _confirmDoubtfulPrior(error):
                raise
            exam.setPriorVolume(volume, insist=True)
        return True

    def analyseExam(self, onDone: Callable[[], Any] | None = None) -> None:
        """Detect nodules, map the patterns unless that has been done, and compare both with the prior, if any."""
        exam = self._requireExam()
        stages = ["nodules", "prior"]
        segments = None
        if exam.session.patterns is None:
            segments = exam.patternNodes.takeUserSegments()
            stages.insert(0 if segments else 1, "patterns")  # The user's lobes must replace the anatomy first.
        if exam.session.pattern_change is None:
            stages.append("pattern_change")
        self.runStages(stages, onDone, required=False, segments=segments)

    def runStages(self, stages: Sequence[str], onDone: Callable[[], Any] | None = None, **options: Any) -> None:
        """Run stages of `lungcad_core.exam.jobs` in order, with these `options`, in the worker process.

        Each result goes to the exam that was open at this call. `onDone` is called only if that exam is still open.
        A comparison is skipped without a prior, and "pattern_change" also without a map.
        """
        exam = self._requireExam()
        startStages = functools.partial(self._startStage, exam, list(stages), options, onDone)
        if {"nodules", "patterns"} & set(stages) and not options.get("segments"):
            self.runAfterLungCheck(startStages)
        else:
            self.requireIdle()
            startStages()

    def completeExam(self) -> Exam:
        """The exam, after running in this process whatever was left to the background. Raises if it has no result."""
        exam = self._requireExam()
        self.requireIdle()
        self._importEdits(exam)
        if exam.errorMessage:
            raise LungCADError(exam.errorMessage)
        try:
            if exam.session.pending_stages:
                with self.showBusy(_("Completing the exam…")):
                    self.quality.stopJob()
                    exam.session.complete()
            else:
                exam.session.complete()
        finally:
            exam.commit()
        return exam.session.exam

    def copyReportText(self) -> None:
        """Copy the findings and impression to the clipboard, if there are any."""
        exam = self.sceneExam
        if exam is None or not (exam.hasFindingResults or exam.session.patterns):
            return
        qt.QApplication.clipboard().setText(self.completeExam().text)
        message = _("Findings and impression are copied.")
        if exam.unreviewedKeys:
            message += " " + _("They say what you have not confirmed.")
        self.showStatus(message)

    def _requireExam(self) -> SceneExam:
        if self.sceneExam is None:
            raise LungCADError(self.refusalMessage or _("Load a chest CT first."))
        return self.sceneExam

    def _startStage(
        self, exam: SceneExam, stages: list[str], options: dict[str, Any], onDone: Callable[[], Any] | None
    ) -> None:
        session = exam.session
        while stages and not _isStageApplicable(exam, stages[0]):
            stages = stages[1:]
        if not stages:
            if not (exam is self.sceneExam and self.entered):
                self.showStatus(_("The analysis of {name} has ended.").format(name=exam.ct.volume.GetName()))
            elif onDone:
                onDone()
            else:
                self.updateGuidance()
            return
        stage = stages[0]
        comparedInputs = (session.prior, session.patterns if stage == "pattern_change" else None)

        def onStageDone(result: dict[str, Any]) -> None:
            if not self.store.containsExam(exam):
                raise LungCADError(_("The CT was changed or removed during the analysis. Analyse it again."))
            self._importEdits(exam)
            currentInputs = (session.prior, session.patterns if stage == "pattern_change" else None)
            if stage in COMPARISON_STAGES and any(map(_isDifferentObject, currentInputs, comparedInputs)):
                self._startStage(exam, stages, options, onDone)  # The result is out of date.
            elif _applyResult(exam, stage, result):
                self._startStage(exam, stages[1:], options, onDone)
            else:
                self._startStage(exam, stages, options | {"insist": True}, onDone)

        arguments = {"request": create_job(session, stage, **options), "models": self.store.modelChoices}
        self.startJob(RUN_STAGE, arguments, onStageDone)

    def _importEdits(self, exam: SceneExam) -> list[str]:
        if exam.nodes.getDraggedKey():
            return []
        with self._deferredSync.suppressRequests():
            return exam.synchronize(confirmAction, functools.partial(self.loadModel, "nodule"))

    def _synchronizeScene(self) -> None:
        """Edits made in other modules, such as Segment Editor, are imported when the user returns."""
        exam = self.sceneExam
        if not (self.entered and exam and self.store.containsExam(exam)):
            return
        try:
            if messages := self._importEdits(exam):
                self.showStatus(" ".join(messages))
        finally:
            self._observeNodes()
            self.onSceneSynchronized()

    def _setExam(self, exam: SceneExam | None, refusalMessage: str = "") -> None:
        hasChanged = exam is not self.sceneExam
        super()._setExam(exam, refusalMessage)
        if hasChanged:
            self._updateExamViews()
            self._deferredSync.request()

    def _showJob(self, job: Any, status: str) -> None:
        super()._showJob(job, status)
        for listener in self.examListeners:
            listener()

    def _onLungCheckEnded(self) -> None:
        if self.sceneExam and self.store.containsExam(self.sceneExam):
            self._importEdits(self.sceneExam)
        super()._onLungCheckEnded()

    def _onExamCommitted(self, exam: SceneExam) -> None:
        if exam is self.sceneExam and self.entered:
            self._updateExamViews()
            self.onExamChanged()

    def _updateExamViews(self) -> None:
        self._observeNodes()
        self.quality.showFlags()
        self.view3D.setExam(self.sceneExam)
        self.view3D.setActive(self.entered)
        for listener in self.examListeners:
            listener()

    def _observeNodes(self) -> None:
        roles = ("markers", "outlines", "opacities")
        nodes = tuple(self.sceneExam and self.sceneExam.nodes.getNode(role) for role in roles)
        if nodes == self._observedNodes:
            return
        self._observedNodes = nodes
        markersNode, *segmentationNodes = nodes
        observers = self._nodeObservers
        observers.removeObservers()
        if markersNode:
            observers.addObserver(markersNode, markersNode.PointEndInteractionEvent, self._onMarkerReleased)
            for event in (markersNode.PointPositionDefinedEvent, markersNode.PointRemovedEvent):
                observers.addObserver(markersNode, event, self._deferredSync.request)
        events = slicer.vtkSegmentation
        for node in filter(None, segmentationNodes):
            observers.addObserver(node, events.SourceRepresentationModified, self._onSegmentEdited)
            for event in (events.SegmentAdded, events.SegmentRemoved, events.SegmentModified):
                observers.addObserver(node, event, self._deferredSync.request)

    def _onMarkerReleased(self, *_: Any) -> None:
        if self.sceneExam and (key := self.sceneExam.nodes.getDraggedKey()) in self.sceneExam.rows:
            self.sceneExam.selectedKey = key
        self._deferredSync.request()

    def _onSegmentEdited(self, *_: Any) -> None:
        if self.sceneExam:
            self.sceneExam.nodes.hideAxes()  # They are out of date until the segment is measured.
        self._deferredSync.request()


def _isDifferentObject(first: object, second: object) -> bool:
    return first is not second


def _isStageApplicable(exam: SceneExam, stage: str) -> bool:
    session = exam.session
    if stage == "pattern_change":
        return session.prior is not None and session.patterns is not None
    return stage != "prior" or session.prior is not None


def _confirmDoubtfulPrior(error: DoubtfulPriorError) -> bool:
    return confirmAction(_("{doubt} Compare with it even so?").format(doubt=error))


def _applyResult(exam: SceneExam, stage: str, result: dict[str, Any]) -> bool:
    """Returns False if the user insists on a doubtful prior, and the stage must run again for that."""
    try:
        apply_job_result(exam.session, result)
    except DoubtfulPriorError as error:
        if not _confirmDoubtfulPrior(error):
            exam.setPriorVolume(None)
            raise
        if stage == "pattern_change":
            return False
        apply_job_result(exam.session, result, insist=True)
    finally:
        exam.commit()
    return True
