"""The Analyse button, and the keys that accept, reject and step through the findings."""

from collections.abc import Callable

from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.exam.session import ExamSession
from lungcad_slicer.finding_rows import FindingRow

from .base_panel import FINDING_TAB, PRIOR_TAB, NodulePanelBase
from .comparison_views import zoomForReading
from .prior_tab import PriorTab


class ReviewController:
    def __init__(self, panel: NodulePanelBase, priorTab: PriorTab) -> None:
        self._panel = panel
        self._priorTab = priorTab
        ui = panel.ui
        panel.connect(ui.analyseButton, "clicked()", self._onAnalyseClicked)
        panel.connect(ui.acceptButton, "clicked()", lambda: self._reviewSelectedRow(self._acceptRow))
        panel.connect(ui.rejectButton, "clicked()", lambda: self._reviewSelectedRow(_rejectRow))
        panel.connect(ui.nextButton, "clicked()", lambda: self._stepSelection(1))
        panel.connect(ui.undoButton, "clicked()", self._onUndoClicked)
        panel.addShortcut("Shift+Space", lambda: self._stepSelection(-1))
        panel.addShortcut("A", ui.acceptButton.click)
        panel.addShortcut("X", ui.rejectButton.click)
        panel.addShortcut("Space", ui.nextButton.click)
        panel.addShortcut("Z", ui.undoButton.click)
        panel.addShortcut("Ctrl+Z", ui.undoButton.click)

    def _onAnalyseClicked(self) -> None:
        panel = self._panel
        exam = panel.sceneExam
        panel.requireIdle()
        if exam is None or not self._priorTab.applySelectedPrior():
            return
        wasSearched = exam.session.is_searched
        previousKeys = set(exam.rows)

        def onAnalysed() -> None:
            hasNewFindings = not previousKeys.issuperset(exam.rows)
            if hasNewFindings:
                zoomForReading(exam.ct)
            panel.currentTab = PRIOR_TAB if exam.priorCT else FINDING_TAB
            panel.refreshWidgets()
            panel.showNextUnreviewed([])
            if not exam.session.is_searched:
                panel.showStatus(exam.session.exam.not_searched or "", problem=True)
            elif wasSearched and not hasNewFindings:
                panel.showStatus(_("The search found nothing that is not listed already."))

        panel.analyseExam(onAnalysed)

    def _reviewSelectedRow(self, decide: Callable[[ExamSession, FindingRow], None]) -> None:
        panel = self._panel
        exam = panel.sceneExam
        row = panel.selectedRow
        if not (exam and row):
            return
        keys = list(exam.rows)
        index = keys.index(row.key)
        nextKeys = keys[index + 1 :] + keys[:index]
        panel.applyDecision(decide, row)
        if row.key in exam.unreviewedKeys and exam.rows[row.key].hasUnconfirmedMatch:  # The match was not on screen.
            panel.currentTab = PRIOR_TAB
            nextKeys = [row.key]
        panel.showNextUnreviewed(nextKeys)

    def _acceptRow(self, session: ExamSession, row: FindingRow) -> None:
        if row.trace:
            session.review_trace(row.key, gone=True)
        elif row.opacity:
            session.accept_opacity(row.key)
        elif row.error:
            raise LungCADError(f"{session.records[row.key].name}: {row.error}")
        else:
            session.accept_nodule(row.key, confirm_match=row.hasUnconfirmedMatch and self._priorTab.views.isActive)

    def _stepSelection(self, step: int) -> None:
        """Select the row `step` rows away, skipping rejected rows and wrapping around."""
        exam = self._panel.sceneExam
        if exam and exam.selectedKey:
            keys = [key for key, row in exam.rows.items() if key == exam.selectedKey or not row.rejected]
            self._panel.showFinding(keys[(keys.index(exam.selectedKey) + step) % len(keys)])

    def _onUndoClicked(self) -> None:
        panel = self._panel
        if panel.sceneExam:
            panel.sceneExam.undoDecision()
            panel.commitAndRefresh()
            panel.showFinding(panel.sceneExam.selectedKey)
            panel.updateGuidance()


def _rejectRow(session: ExamSession, row: FindingRow) -> None:
    if row.trace:
        session.review_trace(row.key, gone=False)
    elif row.opacity:
        session.reject_opacity(row.key)
    else:
        session.reject_nodule(row.key)
