"""A compact view of the whole exam, for a module that does not review findings itself."""

import qt
from slicer.i18n import tr as _

from lungcad_slicer.finding_table import FindingTable
from lungcad_slicer.panel import Panel, openModuleAt
from lungcad_slicer.scene_exam import SceneExam
from lungcad_slicer.styles import highlightPrimaryButton


def getImpressionText(exam: SceneExam) -> str:
    """The impression as both modules show it, or why there is none yet."""
    session = exam.session
    if exam.errorMessage:
        return exam.errorMessage
    if not (session.exam.nodules or session.inspection or session.patterns):
        return ""  # A quality flag that is still to come may rule out a negative result.
    return session.exam.impression if exam.hasFindingResults or session.patterns else ""


def getAnalyseButtonText(exam: SceneExam | None) -> str:
    return _("Analyse again") if exam and exam.session.is_searched else _("Analyse")


class ExamSummary:
    """`widget` holds the Analyse, Review and Copy buttons, the findings and the impression. It updates itself."""

    def __init__(self, panel: Panel) -> None:
        self._panel = panel
        self.analyseButton = qt.QPushButton()
        self.analyseButton.toolTip = _("Find nodules and opacities, and map the patterns.")
        self.reviewButton = qt.QPushButton(_("Review"))
        self.reviewButton.toolTip = _("Open Nodule Classifier at the selected finding.")
        self.copyButton = qt.QPushButton(_("Copy (C)"))
        self.copyButton.toolTip = _("Copy the findings and impression. They name no patient.")
        self.findingTable = qt.QTableWidget()
        self.impressionLabel = qt.QLabel()
        self.impressionLabel.textFormat = qt.Qt.PlainText
        self.impressionLabel.wordWrap = True
        self.impressionLabel.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Preferred)

        self.widget = qt.QWidget()
        layout = qt.QVBoxLayout(self.widget)
        layout.setContentsMargins(0, 0, 0, 0)
        buttonLayout = qt.QHBoxLayout()
        for button in (self.analyseButton, self.reviewButton, self.copyButton):
            button.minimumHeight = 30
            buttonLayout.addWidget(button, 1)
        layout.addLayout(buttonLayout)
        layout.addWidget(self.findingTable)
        layout.addWidget(self.impressionLabel)

        self._table = FindingTable(panel, self.findingTable, panel.showFinding)
        panel.connect(self.analyseButton, "clicked()", panel.analyseExam)
        panel.connect(self.reviewButton, "clicked()", self._onReviewClicked)
        panel.connect(self.copyButton, "clicked()", panel.copyReportText)
        panel.examListeners.append(self._updateWidgets)
        self._updateWidgets()

    def _updateWidgets(self) -> None:
        exam = self._panel.sceneExam
        self._table.showRows(exam.rows if exam else {}, exam.selectedKey if exam else None)
        self.impressionLabel.text = getImpressionText(exam) if exam else ""
        self.impressionLabel.visible = bool(self.impressionLabel.text)
        self.analyseButton.text = getAnalyseButtonText(exam)
        self.analyseButton.enabled = exam is not None and self._panel.job is None
        self.reviewButton.enabled = bool(exam and exam.hasFindingResults)
        self.copyButton.enabled = bool(exam and (exam.hasFindingResults or exam.session.patterns))
        primaryButton = self.analyseButton
        if exam and self.copyButton.enabled:
            primaryButton = self.reviewButton if exam.unreviewedKeys else self.copyButton
        highlightPrimaryButton(primaryButton, self.analyseButton, self.reviewButton, self.copyButton)

    def _onReviewClicked(self) -> None:
        if exam := self._panel.sceneExam:
            openModuleAt("NoduleClassifier", exam.selectedKey)
