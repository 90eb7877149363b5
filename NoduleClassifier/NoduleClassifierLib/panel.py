"""The Nodule Classifier's panel: its buttons, its table and the choice of tab."""

from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from lungcad_slicer import binding
from lungcad_slicer.clicks import ClickTool
from lungcad_slicer.exam_summary import getAnalyseButtonText
from lungcad_slicer.finding_table import FindingTable
from lungcad_slicer.models import ModelChooser
from lungcad_slicer.pattern_nodes import VISIBLE_ROLES
from lungcad_slicer.styles import highlightPrimaryButton

from .base_panel import FINDING_TAB, GUIDELINES_TAB, PATIENT_TAB, PRIOR_TAB, RESULT_TAB, NodulePanelBase
from .finding_tab import FindingTab
from .guidelines_tab import GuidelinesTab
from .patient_tab import PatientTab
from .prior_tab import PriorTab
from .result_tab import ResultTab
from .review_controller import ReviewController


class NodulePanel(NodulePanelBase):
    def __init__(self, formPath: str, logic: Any) -> None:
        super().__init__(formPath)
        ui = self.ui
        self._clickedExam: Any = None  # The exam for which the click tool was started.
        self._clickTool = ClickTool(self.wrapErrors(self.addNoduleAt), self._onClickToolStopped)
        self.table = FindingTable(self, ui.findingTable, self.showFinding)
        self.findingTab = FindingTab(self)
        self.priorTab = PriorTab(self)
        self.patientTab = PatientTab(self)
        self.guidelinesTab = GuidelinesTab(self)
        self.resultTab = ResultTab(self)
        self.reviewController = ReviewController(self, self.priorTab)
        self.tabBar = qt.QTabBar()  # A QTabWidget would make every page as tall as the tallest.
        for title in (_("Finding"), _("Prior"), _("Patient"), _("Guidelines"), _("Result")):
            self.tabBar.addTab(title)
        ui.tabHolder.layout().addWidget(self.tabBar)
        self.connect(self.tabBar, "currentChanged(int)", self._onTabChosen)
        self.modelChooser = ModelChooser(self, ui.modelBox, "nodule", logic, self._onModelChosen)
        self.addShortcut("N", ui.addButton.click)
        self.addShortcut("M", ui.mipButton.click)
        self.addShortcut("W", self.cycleWindow)
        self.connect(ui.addButton, "clicked(bool)", self._onAddClicked)
        self.connect(ui.mipButton, "clicked(bool)", self.mipSlab.setEnabled)
        for field in (ui.nameEdit, ui.daysBox, ui.ageBox, ui.countBox, ui.longBox, ui.shortBox, ui.solidBox):
            self.connect(field, "editingFinished()", field.clearFocus)  # A focused field receives the shortcut keys.
        self.connect(ui.modelSection, "contentsCollapsed(bool)", lambda collapsed: self._showModelCard())
        self.refreshWidgets()

    def exit(self) -> None:
        super().exit()
        self._stopTools()
        self._updateNodeStates()

    def cleanup(self) -> None:
        super().cleanup()
        self._clickTool.close()
        self.priorTab.clickTool.close()

    def onCTChanged(self) -> None:
        self._stopTools()
        if self.ct and all(volume is not self.ct.volume for _view, volume in binding.getBackgroundVolumes()):
            slicer.util.setSliceViewerLayers(background=self.ct.volume, fit=True)  # It was shown only as the prior.
        self.currentTab = FINDING_TAB
        self.ui.dicomBox.checked = False
        if self.ct:
            self.modelChooser.updateComboBox()
        self.refreshWidgets()

    def onExamChanged(self) -> None:
        self.refreshWidgets()

    def onSceneSynchronized(self) -> None:
        self.refreshWidgets()

    def onJobChanged(self) -> None:
        self._updateButtons()

    def updateGuidance(self) -> None:
        if self.sceneExam is None:
            super().updateGuidance()
        elif self._clickTool.active:
            self.showStatus(_("Click each nodule. Right-click or press N to finish."))
        elif count := len(self.sceneExam.unreviewedKeys):
            self.showStatus(_("{count} to review. Press A to accept this one, or X to reject it.").format(count=count))
        elif self.hasResults:
            self.showStatus(_("Nothing is left to review. Press N and click any nodule that was missed."))
        else:
            self.showStatus(_("Analyse searches and maps the whole CT. Press N to click a nodule yourself."))

    def addNoduleAt(self, ras: tuple[float, ...]) -> None:
        """Handle a click at this world RAS position of a slice view."""
        exam = self.sceneExam
        if exam is None:
            return
        listedKeys = {key for key, row in exam.rows.items() if not row.rejected}
        key = exam.addNodule(self.mipSlab.findClickedPoint(exam.ct, ras))
        if self.currentTab == RESULT_TAB:
            self.currentTab = FINDING_TAB
        self.commitAndRefresh()
        exam.ct.jumpTo(exam.rows[key].positionLps)
        if key in listedKeys:
            name = exam.session.records[key].name
            self.showStatus(_("That nodule is listed already, as {name}.").format(name=name))
        else:
            self.updateGuidance()

    def refreshWidgets(self) -> None:
        exam = self.sceneExam
        self._updateNodeStates()
        wasRefreshing = self._isRefreshing
        self._isRefreshing = True
        try:
            self.table.showRows(exam.rows if exam else {}, exam.selectedKey if exam else None)
            self.priorTab.updateSelector()
            self.resultTab.updateExportButtons()
            self._showCurrentTab()
            self._updateButtons()
        finally:
            self._isRefreshing = wasRefreshing

    def _stopTools(self) -> None:
        self._clickTool.stop()
        self.priorTab.closeViews()
        self.mipSlab.restoreViews()

    def _updateButtons(self) -> None:
        ui = self.ui
        exam = self.sceneExam
        for button in (ui.addButton, ui.drawButton, ui.mipButton):
            button.enabled = exam is not None
        ui.analyseButton.enabled = exam is not None and not self.job
        ui.analyseButton.text = getAnalyseButtonText(exam)
        ui.mipButton.checked = self.mipSlab.isEnabled
        ui.undoButton.enabled = bool(exam and exam.canUndo())
        ui.reviewRow.visible = self.selectedRow is not None or ui.undoButton.enabled
        for button in (ui.acceptButton, ui.rejectButton, ui.nextButton):
            button.enabled = self.selectedRow is not None
        if not (exam and (exam.session.is_searched or exam.session.records)):
            primaryButton = ui.analyseButton
        elif self.currentTab == RESULT_TAB:
            primaryButton = ui.copyButton
        else:
            primaryButton = ui.acceptButton if exam and exam.unreviewedKeys else None
        highlightPrimaryButton(primaryButton, ui.analyseButton, ui.acceptButton, ui.copyButton)

    def _showCurrentTab(self) -> None:
        ui = self.ui
        exam = self.sceneExam
        row = self.selectedRow
        tab = self.currentTab
        ui.card.visible = self.hasResults
        self.tabBar.currentIndex = tab
        isMeasuredNodule = bool(row and row.isMeasuredNodule)
        ui.priorPage.visible = tab == PRIOR_TAB
        ui.patientPage.visible = tab == PATIENT_TAB
        ui.guidelinesPage.visible = tab == GUIDELINES_TAB and isMeasuredNodule
        ui.resultPage.visible = tab == RESULT_TAB
        self.findingTab.showRow(row, tab == FINDING_TAB)
        ui.notesLabel.visible = bool(ui.notesLabel.text) and tab not in (PATIENT_TAB, RESULT_TAB)
        isShown = self.entered and self.hasResults
        if not (isShown and tab == PRIOR_TAB):
            self.priorTab.closeViews()
        if not (exam and isShown):
            return
        if tab == PRIOR_TAB:
            self.priorTab.showRow(exam, row)
        elif tab == GUIDELINES_TAB and row and isMeasuredNodule:
            self.guidelinesTab.showGuidance(exam.session, row.key)
        elif tab in (PATIENT_TAB, RESULT_TAB):
            self.patientTab.showPatient(exam.session)
        if tab == RESULT_TAB:
            self.resultTab.showResult(exam)

    def _onTabChosen(self, tab: int) -> None:
        if self._isRefreshing:
            return
        self.currentTab = tab
        exam = self.sceneExam
        if tab == GUIDELINES_TAB and exam and exam.session.records and not self.quality.done:
            with self.showBusy(_("Finding the lobes…")):  # The reader confirms the lobe on this tab.
                self.quality.stopJob()
                exam.session.inspect_scan()
            self.quality.startNow()  # It has nothing left to do but release an action that awaits it.
        self.commitAndRefresh()

    def _onAddClicked(self, checked: bool) -> None:
        self.ui.addButton.checked = False
        self._clickTool.stop()
        if checked and self.sceneExam:
            self.modelChooser.loadModel()
            self.sceneExam.keepEmptyNodes(True)
            self._clickedExam = self.sceneExam
            self._clickTool.start(self.sceneExam.ct.volume)
            self.ui.addButton.checked = True
            self.updateGuidance()

    def _onClickToolStopped(self) -> None:
        if self.store.containsExam(self._clickedExam):
            self._clickedExam.keepEmptyNodes(False)
        self.ui.addButton.checked = False
        self.updateGuidance()

    def _showModelCard(self) -> None:
        self.modelChooser.updateComboBox()
        card = self.modelChooser.readCard()
        self.ui.evidenceLabel.text = f"{card.summary}\n\n{card.checked_on}".strip()

    def _onModelChosen(self) -> None:
        self._showModelCard()
        if self.sceneExam and self.sceneExam.session.records:
            self.sceneExam.session.remeasure_nodules()
            name = self.modelChooser.readCard().name
            self.showStatus(_("This CT's nodules were scored again, with {name}.").format(name=name))
        self.commitAndRefresh()

    def _updateNodeStates(self) -> None:
        """While this module is open, markers can be dragged, and the pattern map does not tint the lungs."""
        exam = self.sceneExam
        if markersNode := exam and exam.nodes.getNode("markers"):
            markersNode.SetLocked(not self.entered)  # In other modules, a draggable marker would intercept the brush.
        mapNodes = list(filter(None, map(exam.patternNodes.getNode, VISIBLE_ROLES))) if exam and self.entered else []
        watcher = binding.startWatcher()
        if mapNodes != watcher.hiddenNodes:
            watcher.hiddenNodes = mapNodes
            watcher.update()
