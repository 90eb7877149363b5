"""The lowest layer of a module's panel: its forms, status line, signal connections, shortcuts and background job."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import qt
import slicer
import vtk
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_slicer import jobs
from lungcad_slicer.events import Deferred, refreshScreen
from lungcad_slicer.styles import PROBLEM_STYLE, setStyleSheet
from lungcad_slicer.worker import translate_gpu_errors

SMALL_WINDOW_HEIGHT = 860
"""In pixels. In a lower main window, Slicer's Data Probe would push the panel's answers off screen."""


class PanelBase(slicer.util.VTKObservationMixin):
    """`widget` holds the shared `header` above the module's form, `ui`."""

    def __init__(self, formPath: str) -> None:
        super().__init__()
        self.job: Any = None
        """What the progress bar shows. It has a `cancel` method."""
        self.entered = False
        self._jobNeedsScene = True
        self._collapsedProbe: Any = None
        self._shortcuts: list[Any] = []
        self._optionalSelectors: list[Any] = []
        self._cleanupCallbacks: list[Callable[[], Any]] = []

        self.widget = qt.QWidget()
        layout = qt.QVBoxLayout(self.widget)
        layout.setContentsMargins(6, 2, 6, 2)
        layout.spacing = 4
        forms = [slicer.util.loadUI(path) for path in (str(Path(__file__).with_name("header.ui")), formPath)]
        for stretch, form in enumerate(forms):
            layout.addWidget(form, stretch)
            form.setMRMLScene(slicer.mrmlScene)
        self.header, self.ui = map(slicer.util.childWidgetVariables, forms)
        self.header.jobRow.visible = False
        self.connect(self.header.cancelButton, "clicked()", self.cancelJob)
        scene = slicer.mrmlScene
        self.addObserver(scene, scene.StartCloseEvent, self._onSceneClosing)
        self.addObserver(scene, scene.NodeAboutToBeRemovedEvent, self._onNodeAboutToBeRemoved)

    def enter(self) -> None:
        self._setEntered(True)
        window = slicer.util.mainWindow()
        probe = window and window.findChild("ctkCollapsibleButton", "DataProbeCollapsibleWidget")
        if probe and not probe.collapsed and window.height < SMALL_WINDOW_HEIGHT:
            probe.collapsed = True
            self._collapsedProbe = probe

    def exit(self) -> None:
        self._setEntered(False)
        if self._collapsedProbe:
            self._collapsedProbe.collapsed = False
            self._collapsedProbe = None

    def cleanup(self) -> None:
        self.exit()
        self.cancelJob()
        self.removeObservers()
        while self._cleanupCallbacks:
            self._cleanupCallbacks.pop()()

    def onJobChanged(self) -> None:
        """Called when a job has started or ended."""

    def showStatus(self, text: str, problem: bool = False) -> None:
        self.header.statusLabel.text = text
        setStyleSheet(self.header.statusLabel, PROBLEM_STYLE if problem else "")

    @contextmanager
    def showBusy(self, text: str) -> Iterator[None]:
        """Show `text` and a wait cursor during a blocking call."""
        previousText = self.header.statusLabel.text
        self.showStatus(text)
        qt.QApplication.setOverrideCursor(qt.QCursor(qt.Qt.WaitCursor))
        try:
            refreshScreen()
            yield
        finally:
            qt.QApplication.restoreOverrideCursor()
            self.showStatus(previousText)

    def wrapErrors(self, action: Callable[..., Any]) -> Callable[..., None]:
        """`action`, with its errors shown in the status line. Any but a `LungCADError` also goes to Slicer's log."""

        def runAction(*arguments: Any) -> None:
            try:
                with translate_gpu_errors():
                    action(*arguments)
            except LungCADError as error:
                self.showStatus(str(error), problem=True)
            except Exception:
                self.showStatus(_("LungCAD met an internal error. View > Error Log has the details."), problem=True)
                raise

        return runAction

    def connect(self, sender: Any, signal: str, action: Callable[..., Any]) -> None:
        """Until `cleanup`, call `action` through `wrapErrors` with exactly the arguments in the signature `signal`."""
        slot = self.wrapErrors(action)
        sender.connect(signal, slot)
        self._cleanupCallbacks.append(functools.partial(sender.disconnect, signal, slot))

    def createDeferred(self, action: Callable[[], Any]) -> Deferred:
        deferred = Deferred(self.wrapErrors(action))
        self._cleanupCallbacks.append(deferred.close)
        return deferred

    def addShortcut(self, keys: str, action: Callable[[], Any]) -> None:
        """`keys` work anywhere in the main window while this module is open, except in a text field."""
        shortcut = qt.QShortcut(qt.QKeySequence(keys), slicer.util.mainWindow() or self.widget)
        shortcut.enabled = self.entered
        shortcut.autoRepeat = False
        self.connect(shortcut, "activated()", action)
        self._shortcuts.append(shortcut)

    def clearWhenRemoved(self, selector: Any) -> None:
        """Select None in a qMRMLNodeComboBox when its node is deleted. By itself it selects a neighbouring node."""
        self._optionalSelectors.append(selector)

    def startJob(
        self, function: str, arguments: dict[str, Any], onDone: Callable[[Any], Any], needsScene: bool = True
    ) -> None:
        """Run a `Job` under the header's progress bar.

        It continues after a change of CT and, unless `needsScene`, after the scene is closed. So `onDone` must store
        the result with the volume that it came from, which may no longer exist.
        """
        self.requireIdle()
        self._jobNeedsScene = needsScene
        self.showStatus("")

        def onJobDone(result: Any) -> None:
            self._showJob(None, "")
            onDone(result)

        def onJobFailed(message: str) -> None:
            self._showJob(None, "")
            self.showStatus(message, problem=True)

        job = jobs.Job(function, arguments, self._onProgress, self.wrapErrors(onJobDone), onJobFailed)
        self._showJob(job, _("Starting…"))

    def requireIdle(self) -> None:
        if self.job:
            raise LungCADError(_("Wait for the work that is running, or cancel it."))

    def cancelJob(self) -> None:
        if self.job:
            self.job.cancel()
            self._showJob(None, _("Cancelled."))

    def _showJob(self, job: Any, status: str) -> None:
        self.job = job
        self.header.jobRow.visible = job is not None
        self.header.sampleButton.enabled = job is None
        self._onProgress(0, status)
        self.onJobChanged()

    def _onProgress(self, fraction: float, message: str) -> None:
        # No busy indicator: without a GPU, its animation redraws the views and takes a core from the job.
        self.header.progressBar.value = round(100 * fraction)
        if not (self.job and self.header.statusLabel.styleSheet == PROBLEM_STYLE):  # Progress must not hide an error.
            self.showStatus(message)

    def _setEntered(self, entered: bool) -> None:
        self.entered = entered
        for shortcut in self._shortcuts:
            shortcut.enabled = entered

    def _onSceneClosing(self, *_: Any) -> None:
        if self._jobNeedsScene:
            self.cancelJob()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeAboutToBeRemoved(self, scene: Any, event: str, node: Any) -> None:
        for selector in self._optionalSelectors:
            if selector.currentNode() is node:
                selector.setCurrentNode(None)
