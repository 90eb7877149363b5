"""The Result tab, and the buttons that copy and export the exam."""

from pathlib import Path

import qt
from slicer.i18n import tr as _

from lungcad_core.exam.result import Exam
from lungcad_core.nodule.guidelines import Patient
from lungcad_core.nodule.guidelines.guidance import choose_guideline
from lungcad_core.reporting.outputs import write_exam
from lungcad_slicer.exam_summary import getImpressionText
from lungcad_slicer.exports import chooseExportDirectory
from lungcad_slicer.panel import openModuleAt
from lungcad_slicer.scene_exam import SceneExam

from .base_panel import RESULT_TAB, NodulePanelBase


class ResultTab:
    def __init__(self, panel: NodulePanelBase) -> None:
        self._panel = panel
        self.ui = panel.ui
        self._reportPath: Path | None = None
        self._exportedExam: Exam | None = None
        panel.connect(self.ui.copyButton, "clicked()", self._onCopyClicked)
        panel.connect(self.ui.exportButton, "clicked()", self._onExportClicked)
        panel.connect(self.ui.reportButton, "clicked()", self._onOpenReportClicked)
        panel.connect(self.ui.patternsButton, "clicked()", self._onPatternsClicked)
        panel.addShortcut("C", self._onCopyClicked)

    def showResult(self, sceneExam: SceneExam) -> None:
        ui = self.ui
        exam = sceneExam.session.exam
        ui.impressionLabel.text = getImpressionText(sceneExam)
        if sceneExam.errorMessage or not ui.impressionLabel.text:
            ui.categoryLabel.text = _("No result yet")
            ui.dominantLabel.visible = False
            return
        if category := exam.category:
            caveat = _(" (unconfirmed)") if exam.nodules and not category.confirmed else ""
            ui.categoryLabel.text = f"{category.guideline}: {category.code}{caveat}"
        elif choose_guideline(exam.patient or Patient()):
            ui.categoryLabel.text = _("No category")
        else:
            ui.categoryLabel.text = _("Choose the setting")
        dominantIndex = exam.dominant
        ui.dominantLabel.visible = dominantIndex is not None
        if dominantIndex is not None:
            ui.dominantLabel.text = _("Dominant: {name}").format(name=exam.nodules[dominantIndex].name)

    def updateExportButtons(self) -> None:
        ui = self.ui
        sceneExam = self._panel.sceneExam
        for widget in (ui.patternsButton, ui.exportButton, ui.dicomBox):
            widget.visible = self._panel.hasResults
        ui.dicomBox.enabled = bool(sceneExam and sceneExam.ct.scan.details.files)
        if sceneExam is None or sceneExam.session.exam is not self._exportedExam:
            self._reportPath = None  # That report no longer matches the panel.
            self._exportedExam = None
        ui.reportButton.visible = self._reportPath is not None

    def _onPatternsClicked(self) -> None:
        if sceneExam := self._panel.sceneExam:
            openModuleAt("ILDClassifier", sceneExam.selectedKey)

    def _onCopyClicked(self) -> None:
        if self._panel.hasResults:
            self._panel.currentTab = RESULT_TAB
            self._panel.refreshWidgets()
        self._panel.copyReportText()

    def _onExportClicked(self) -> None:
        panel = self._panel
        exam = panel.completeExam()
        if directory := chooseExportDirectory("lungcad-nodules"):
            with panel.showBusy(_("Writing the report…")):
                write_exam(exam, directory, self.ui.dicomBox.checked)
            self._reportPath = directory / "report.html"
            self._exportedExam = exam
            panel.showStatus(_("The report, table, segmentation and JSON are in {folder}").format(folder=directory))
            self.updateExportButtons()

    def _onOpenReportClicked(self) -> None:
        qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(self._reportPath)))
