"""The Classify tab: the CT's exam with its pattern map, and the six probabilities at a click."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import qt
from slicer.i18n import tr as _

import lungcad_core as lc
from lungcad_core.annotation.placement import Corner, RoiCropper
from lungcad_core.exam.jobs import create_job
from lungcad_core.reporting.stamps import format_stamp
from lungcad_slicer.exam_summary import ExamSummary
from lungcad_slicer.exports import chooseExportDirectory
from lungcad_slicer.models import ModelChooser
from lungcad_slicer.styles import MUTED_STYLE

from . import pattern_tables, pixmaps
from .base_panel import BasePanel
from .brush_section import BrushSection, formatStaleMessage, requireCurrentMap
from .roi_markups import PROBE_COLOUR, RoiMarkup
from .tab import Tab

if TYPE_CHECKING:
    from lungcad_core.exam.result import Exam


class ClassifyTab(Tab):
    needsCollection = False
    needsCT = True

    def __init__(self, panel: BasePanel) -> None:
        super().__init__(panel, _("Classify"), "ILDClassify.ui")
        self._probeCorner: Corner | None = None
        self._probeReading: Any = None
        self._reportPath: Path | None = None
        self._reportedExam: Exam | None = None
        self._wasStale = False
        ui = self.ui
        ui.notesLabel.styleSheet = ui.evidenceLabel.styleSheet = ui.changeLabel.styleSheet = MUTED_STYLE
        self.modelChooser = ModelChooser(
            panel, ui.modelBox, "ild", panel.moduleLogic, self._onModelChosen, _("Starter model (ild)")
        )
        self.summary = ExamSummary(panel)
        ui.summaryArea.layout().addWidget(self.summary.widget)
        self.brushSection = BrushSection(panel, ui)
        panel.connect(ui.clickButton, "clicked(bool)", self._onClickModeToggled)
        panel.connect(ui.mapButton, "clicked()", self._onMap)
        panel.connect(ui.opacitySlider, "valueChanged(int)", self._onOpacityChanged)
        panel.connect(ui.compareButton, "clicked()", self._onCompare)
        panel.connect(ui.exportButton, "clicked()", self._onExport)
        panel.connect(ui.reportButton, "clicked()", self._onOpenReport)
        panel.connect(ui.lobeSelector, "nodeActivated(vtkMRMLNode*)", self._onLobesChosen)
        for selector in (ui.lobeSelector, ui.priorSelector):
            panel.clearWhenRemoved(selector)

    @property
    def exam(self) -> Exam | None:
        return self.panel.sceneExam.session.exam if self.panel.sceneExam else None

    def onCTChanged(self) -> None:
        self._probeCorner = self._probeReading = self._reportedExam = None
        self.brushSection.stopBrush()
        self.ui.priorSelector.setCurrentNode(None)

    def onSceneSynchronized(self) -> None:
        isStale = bool(self.panel.sceneExam and self.panel.sceneExam.patternNodes.isStale)
        if isStale != self._wasStale:
            self._wasStale = isStale
            self.panel.updateGuidance()

    def getGuidance(self) -> str:
        if self.panel.clickTool.active:
            return _("Click in the lung, in any slice view. Right-click or press N to finish.")
        if self.brushSection.brush.active:
            return self.brushSection.getGuidance()
        if self.sceneExam.patternNodes.isStale:
            return formatStaleMessage()
        if self.exam and self.exam.patterns:
            return _("Scroll through the views to check the map before you trust its figures.")
        return _("Analyse the CT, or press N and click a spot for its six probabilities.")

    def updateWidgets(self) -> None:
        ui = self.ui
        sceneExam = self.panel.sceneExam
        exam = self.exam
        patterns = exam.patterns if exam else None
        ui.mapButton.enabled = ui.clickButton.enabled = sceneExam is not None
        ui.brushButton.enabled = ui.exportButton.enabled = patterns is not None
        ui.outcome.visible = ui.notesLabel.visible = ui.opacityRow.visible = patterns is not None
        ui.dicomBox.visible = bool(patterns and self.ct.scan.details.files)
        ui.reportButton.visible = exam is not None and exam is self._reportedExam
        ui.lobeSelector.setCurrentNode(sceneExam and sceneExam.patternNodes.sourceNode)
        if sceneExam and sceneExam.priorCT and not ui.priorSelector.currentNode():
            ui.priorSelector.setCurrentNode(sceneExam.priorCT.volume)
        self._showProbe()
        self.brushSection.updateWidgets()
        if exam and patterns:
            self._showMap(exam)
        self.modelChooser.updateComboBox()
        ui.settingsSection.text = _("Settings: {}").format(ui.modelBox.currentText[:32])
        ui.evidenceLabel.visible = False  # It stays hidden if the model's file cannot be read.
        modelStamp = self.modelChooser.readCard().create_stamp()
        ui.evidenceLabel.text = format_stamp(modelStamp)
        ui.evidenceLabel.visible = not (patterns and patterns.model == modelStamp)  # The map's notes include it.

    def onKey(self, key: str) -> None:
        if key == "N":
            self.ui.clickButton.click()
        elif key == "C":
            self.panel.copyReportText()
        else:
            self.brushSection.onKey(key)

    def stopTools(self) -> None:
        self.brushSection.stopBrush()

    def onClick(self, lps: np.ndarray) -> None:
        cropper = RoiCropper(self.ct.scan)
        corner = cropper.find_corner(lps)
        self._probeReading = lc.classify_roi(self.ct.scan, lps, self.modelChooser.loadModel())
        self._probeCorner = corner
        self.ct.jumpTo(cropper.get_point(corner))
        self._showProbe()
        self.panel.updateGuidance()

    def onRoiDragged(self, key: str, lps: np.ndarray) -> None:
        self.onClick(lps)

    def _showMap(self, exam: Exam) -> None:
        ui = self.ui
        patterns = exam.patterns
        assert patterns
        pattern_tables.showSummary(ui.summaryTable, patterns)
        ui.densityLabel.text = pattern_tables.formatDensitometry(patterns.regions["lungs"])
        ui.chartLabel.setPixmap(pixmaps.renderLobeChart(patterns.to_dict()))
        pattern_tables.showLobes(ui.mapTable, patterns)
        pattern_tables.showDensitometry(ui.densityTable, patterns)
        pattern_tables.showZones(ui.zoneTable, patterns)
        pattern_tables.showChange(ui.changeTable, ui.changeLabel, exam.change)
        flagMessages = {flag.message for flag in exam.quality}
        notes = [note for note in patterns.notes if note not in flagMessages]
        ui.notesLabel.text = " ".join([*notes, format_stamp(patterns.model)])
        if node := self.sceneExam.patternNodes.getNode("labels"):
            ui.opacitySlider.value = round(100 * node.GetDisplayNode().GetOpacity2DFill())

    def _showProbe(self) -> None:
        pattern_tables.showProbabilities(self.ui.probabilityTable, self._probeReading)
        markups = {"probe": RoiMarkup(self._probeCorner, "ROI", PROBE_COLOUR)} if self._probeCorner else {}
        self.panel.roiMarkups.showMarkups(markups)

    def _onClickModeToggled(self, isEnabled: bool) -> None:
        self.panel.setClickMode(self.ui.clickButton, False)
        if isEnabled:
            self.modelChooser.loadModel()  # so that the first click is fast
            self.panel.setClickMode(self.ui.clickButton, True)

    def _onModelChosen(self) -> None:
        corner = self._probeCorner
        self._probeCorner = self._probeReading = None
        if corner:
            self.onClick(np.array(RoiCropper(self.ct.scan).get_point(corner)))
        self.panel.updateWidgets()

    def _onLobesChosen(self, node: Any) -> None:
        if self.panel.sceneExam:
            self.panel.sceneExam.patternNodes.sourceNode = node

    def _onMap(self) -> None:
        self.panel.clickTool.stop()
        self.stopTools()
        self.panel.requireIdle()
        self.panel.runStages(["patterns"], segments=self.sceneExam.patternNodes.takeUserSegments())

    def _onOpacityChanged(self, percent: int) -> None:
        if self.panel.sceneExam and (node := self.panel.sceneExam.patternNodes.getNode("labels")):
            node.GetDisplayNode().SetOpacity2DFill(percent / 100)

    def _onCompare(self) -> None:
        volume = self.ui.priorSelector.currentNode()
        if volume in (None, self.ct.volume):
            raise lc.LungCADError(_("Load this patient's earlier CT, and choose it beside Compare."))
        priorCT = self.sceneExam.priorCT
        if (priorCT and priorCT.volume is volume) or self.panel.choosePrior(volume):
            self.panel.runStages(["pattern_change"])

    def _onExport(self) -> None:
        sceneExam = requireCurrentMap(self.panel)
        outputDirectory = chooseExportDirectory("lungcad-ild")
        if outputDirectory is None:
            return
        exam = self.panel.completeExam()

        def onExported(_result: None) -> None:
            self._reportPath = outputDirectory / "report.html"
            self._reportedExam = exam
            self.panel.updateWidgets()
            self.panel.showStatus(_("The report, table, segmentations and JSON are in {}").format(outputDirectory))

        arguments = {"request": create_job(sceneExam.session, None), "output_directory": outputDirectory}
        arguments["dicom"] = self.ui.dicomBox.visible and self.ui.dicomBox.checked
        self.panel.startJob("lungcad_slicer.ild_jobs:export_exam", arguments, onExported, needsScene=False)

    def _onOpenReport(self) -> None:
        qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(self._reportPath)))
