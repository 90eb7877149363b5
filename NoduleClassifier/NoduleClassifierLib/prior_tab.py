"""The prior selector, and the Prior tab."""

from typing import Any

import slicer
from slicer.i18n import tr as _

from lungcad_core.exam.session import ExamSession
from lungcad_core.nodule.follow_up.change import Change
from lungcad_core.nodule.follow_up.pairing import Trace
from lungcad_slicer.clicks import ClickTool
from lungcad_slicer.ct import CT
from lungcad_slicer.finding_rows import FindingRow
from lungcad_slicer.scene_exam import SceneExam
from lungcad_slicer.styles import MUTED_STYLE, setSpinBoxValue

from .base_panel import PRIOR_TAB, NodulePanelBase
from .comparison_views import ComparisonViews
from .growth_chart import drawGrowthChart


class PriorTab:
    def __init__(self, panel: NodulePanelBase) -> None:
        self._panel = panel
        self.ui = ui = panel.ui
        self.views = ComparisonViews()
        self.clickTool = ClickTool(panel.wrapErrors(self._onPriorClicked), lambda: ui.pickButton.setChecked(False))
        self._selectorState: Any = None
        self._attemptedPrior: CT | None = None  # After a cancelled or failed comparison, only Compare starts another.
        self._deferredMatch = panel.createDeferred(self._matchRemainingNodules)
        ui.priorNotesLabel.styleSheet = MUTED_STYLE
        panel.clearWhenRemoved(ui.priorSelector)
        panel.connect(ui.compareButton, "clicked()", self._onCompareClicked)
        panel.connectToSession(ui.daysBox, "valueChanged(int)", lambda session, days: session.set_days(days or None))
        panel.connectToNodule(ui.matchButton, "clicked()", ExamSession.confirm_match)
        panel.connectToNodule(ui.newButton, "clicked()", ExamSession.mark_as_new)
        panel.connect(ui.pickButton, "clicked(bool)", self._onPickClicked)
        panel.addObserver(slicer.mrmlScene, slicer.mrmlScene.EndImportEvent, self._onSceneImported)

    def updateSelector(self) -> None:
        """The selector's row is hidden until the scene has a second volume."""
        ui = self.ui
        exam = self._panel.sceneExam
        priorCT = exam.priorCT if exam else None
        volumeCount = slicer.mrmlScene.GetNumberOfNodesByClass("vtkMRMLScalarVolumeNode")
        ui.priorRow.visible = exam is not None and volumeCount > 1
        ui.compareButton.visible = self._panel.hasResults
        if (exam, priorCT) != self._selectorState:
            self._selectorState = (exam, priorCT)
            ui.priorSelector.setCurrentNode(priorCT and priorCT.volume)
        if priorCT:
            self._deferredMatch.request()

    def showRow(self, exam: SceneExam, row: FindingRow | None) -> None:
        ui = self.ui
        change = row.change if row and row.isMeasuredNodule else None
        trace = row.trace if row else None
        interval = exam.session.interval
        ui.noPriorLabel.visible = exam.priorCT is None
        ui.comparison.visible = bool(exam.priorCT and (change or trace))
        if not (interval and row and (change or trace)):
            self.clickTool.stop()
            if exam.session.registration:
                self.views.showScans(exam, row.positionLps if row else None)
            else:
                self.views.restoreViews()
            return
        setSpinBoxValue(ui.daysBox, interval.days or 0)
        ui.priorNotesLabel.text = " ".join(interval.notes)
        ui.priorNotesLabel.visible = bool(interval.notes)
        ui.matchRow.visible = change is not None
        ui.chartLabel.visible = bool(change and change.comparison)
        if change:
            self._showChange(exam, row, change)
        elif trace:
            self._showTrace(exam, row, trace)
        if row.rejected:
            status = _("Rejected.")
        elif change.match.confirmed if change else row.accepted:
            status = _("You have confirmed this.")
        else:
            status = _("Unconfirmed.")
        ui.matchLabel.text = status + " " + _("The green view shows the prior, and the yellow view this CT.")

    def closeViews(self) -> None:
        self.clickTool.stop()
        self.views.restoreViews()

    def applySelectedPrior(self) -> bool:
        """Make the selector's volume the prior. Returns False if the reader chooses to keep the current one."""
        panel = self._panel
        isApplied = panel.choosePrior(self.ui.priorSelector.currentNode())
        self._attemptedPrior = panel.sceneExam.priorCT if panel.sceneExam else None
        if not isApplied:
            self._selectorState = None
            self.updateSelector()
        return isApplied

    def _showChange(self, exam: SceneExam, row: FindingRow, change: Change) -> None:
        ui = self.ui
        match = change.match
        ui.changeLabel.text = change.summary
        ui.matchButton.enabled = row.hasUnconfirmedMatch
        ui.newButton.enabled = not (match.status == "new" and match.confirmed)
        if change.comparison:
            ui.chartLabel.setPixmap(drawGrowthChart(change))
        self.views.showNodule(exam, row.positionLps, match.point_lps, match.prior, change.nodule.long_axis_mm)

    def _showTrace(self, exam: SceneExam, row: FindingRow, trace: Trace) -> None:
        statuses = {
            "gone": _("No longer seen"),
            "not found": _("Not found, but this CT does not show that it has gone"),
        }
        status = statuses.get(trace.status, _("Its position could not be located on this CT"))
        template = _("{status}: the prior shows a {n.type} nodule of {n.mean_diameter_mm:.1f} mm.")
        self.ui.changeLabel.text = template.format(status=status, n=trace.prior)
        self.views.showNodule(exam, row.positionLps, None, trace.prior, trace.prior.long_axis_mm)

    def _matchRemainingNodules(self) -> None:
        """Runs deferred, so that a click's result is shown first."""
        panel = self._panel
        exam = panel.sceneExam
        if not (panel.entered and exam and exam.priorCT and panel.store.containsExam(exam)) or panel.job:
            return
        pendingStages = exam.session.pending_stages
        if "prior" in pendingStages and exam.priorCT is not self._attemptedPrior:
            self._attemptedPrior = exam.priorCT
            panel.runStages(["prior"])
        elif "matches" in pendingStages:
            with panel.showBusy(_("Finding the nodule on the prior…")):
                exam.session.match_nodules()
            panel.commitAndRefresh()
            panel.updateGuidance()

    def _onSceneImported(self, *_: Any) -> None:
        self._selectorState = None  # The import has reset the selector to None.

    def _onCompareClicked(self) -> None:
        panel = self._panel
        exam = panel.sceneExam
        panel.requireIdle()
        if exam is None or not self.applySelectedPrior():
            return

        def onCompared() -> None:
            self._attemptedPrior = None
            panel.refreshWidgets()
            if exam.session.is_searched and exam.unreviewedKeys:
                panel.showNextUnreviewed([exam.selectedKey or ""])
            panel.updateGuidance()

        panel.currentTab = PRIOR_TAB
        panel.refreshWidgets()
        panel.runStages(["prior", "pattern_change"], onCompared)

    def _onPickClicked(self, checked: bool) -> None:
        self.clickTool.stop()
        exam = self._panel.sceneExam
        if checked and exam and exam.priorCT:
            self._panel.loadModel("nodule")
            self.clickTool.start(exam.priorCT.volume)
            self.ui.pickButton.checked = True
            self._panel.showStatus(_("Click this nodule in the view that shows the prior."))

    def _onPriorClicked(self, ras: tuple[float, ...]) -> None:
        panel = self._panel
        exam = panel.sceneExam
        if exam and exam.priorCT and (row := exam.selectedRow) and row.isMeasuredNodule:
            panel.applyDecision(ExamSession.match_at, row.key, panel.mipSlab.findClickedPoint(exam.priorCT, ras))
            self.clickTool.stop()
            panel.showStatus("")
