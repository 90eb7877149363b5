"""The base class of the Label and Consensus tabs, in which one key answers each ROI."""

import functools
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from lungcad_core.annotation.listing import Roi
from lungcad_core.annotation.queues import RoiQueue
from lungcad_core.annotation.vocabulary import ANSWERS
from lungcad_core.patterns import format_title
from lungcad_slicer.styles import MUTED_STYLE

from . import pixmaps
from .base_panel import BasePanel
from .roi_viewer import RoiViewer
from .tab import Tab

BUTTON_COLUMN_COUNT = 3
BUTTON_STYLE = "text-align: left; padding: 2px 3px"


class ReadingTab(Tab):
    """The answers lie above the image, so that a small screen cuts off neither them nor the ROI."""

    needsReader = True
    isBlind = True
    queueClass: type[RoiQueue]

    def __init__(self, panel: BasePanel, title: str) -> None:
        super().__init__(panel, title, "ILDReading.ui")
        self.queue: Any = None
        self.viewer = RoiViewer(panel, self.ui)
        self.answerButtons = {}
        ui = self.ui
        ui.captionLabel.styleSheet = ui.axesLabel.styleSheet = MUTED_STYLE
        for number, answer in enumerate(ANSWERS, 1):
            button = self.answerButtons[answer] = qt.QPushButton(f"{number} {format_title(answer)}")
            button.setIcon(pixmaps.renderSwatch(answer))
            panel.connect(button, "clicked()", functools.partial(self._onAnswer, answer))
        self.skipButton = qt.QPushButton(_("0 Later"))
        self.skipButton.toolTip = _("Leave this ROI until the end.")
        for index, button in enumerate([*self.answerButtons.values(), self.skipButton]):
            button.styleSheet = BUTTON_STYLE
            button.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
            ui.answers.layout().addWidget(button, *divmod(index, BUTTON_COLUMN_COUNT))
        panel.connect(self.skipButton, "clicked()", self._onSkip)
        panel.connect(ui.undoButton, "clicked()", self._onUndo)
        panel.connect(ui.scanButton, "clicked()", self._onOpenScan)

    def onCollectionChanged(self) -> None:
        self.queue = None

    def onKey(self, key: str) -> None:
        buttons = {str(number): button for number, button in enumerate([self.skipButton, *self.answerButtons.values()])}
        button = (buttons | {"Z": self.ui.undoButton, "O": self.ui.scanButton}).get(key)
        if button is not None and button.visible:
            button.click()
        elif key in ("U", "D"):
            self.viewer.stepSlice(1 if key == "U" else -1)

    def stopTools(self) -> None:
        self.viewer.releaseViews()

    def updateWidgets(self) -> None:
        if self.queue and self.queue.reader == self.panel.reader:
            self.queue.reload_rois()
        else:
            self.queue = self.queueClass(self.collection, self.panel.reader)
        self._showQueue()

    def _onAnswer(self, answer: str) -> None:
        self.queue.submit_answer(answer)
        self._onQueueChanged()

    def _onSkip(self) -> None:
        self.queue.skip_roi()
        self._onQueueChanged()

    def _onUndo(self) -> None:
        self.queue.undo_answer()
        self._onQueueChanged()

    def _onQueueChanged(self) -> None:
        if not self.queue.pending:
            self.queue.reload_rois()  # Other processes may have added ROIs.
        self._showQueue()
        self.panel.updateGuidance()

    def _onOpenScan(self) -> None:
        if (index := self.panel.study.findWorklistIndex(self.queue.current.scan)) is not None:
            with self.panel.showBusy(_("Reading the scan…")):
                self.panel.study.openScan(index)

    def _showQueue(self) -> None:
        ui = self.ui
        queue = self.queue
        ui.doneBar.visible = queue.total_count > 0
        ui.doneBar.maximum = max(queue.total_count, 1)
        ui.doneBar.value = queue.total_count - len(queue.pending)
        ui.question.visible = queue.current is not None
        ui.undoButton.visible = bool(queue.current or queue.undo_stack)
        ui.undoButton.enabled = bool(queue.undo_stack)
        ui.undoButton.text = _("Undo (Z)")
        if queue.undo_stack:
            ui.undoButton.text = _("Undo {answer} (Z)").format(answer=format_title(queue.undo_stack[-1].answer))
        if queue.current:
            self._showRoi(queue.current)
        else:
            self.panel.roiMarkups.showMarkups({})
            self.stopTools()

    def _showRoi(self, roi: Roi) -> None:
        """Show the ROI on its scan if that is in the scene, and otherwise on its stored slices."""
        ct = self.panel.ct
        volume = self.panel.study.findVolume(roi.scan, ct)
        self.ui.scanButton.visible = volume is None and self.panel.study.findWorklistIndex(roi.scan) is not None
        isScanShown = ct is not None and ct.volume is volume
        self.viewer.showRoi(self.collection, roi, ct if isScanShown else None)
        if volume and not isScanShown:  # The panel follows the views, and then shows the ROI again.
            slicer.util.setSliceViewerLayers(background=volume, fit=True)
