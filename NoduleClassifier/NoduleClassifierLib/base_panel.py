"""The state and actions of the Nodule Classifier's panel that its tabs use."""

from collections.abc import Callable
from typing import Any

from lungcad_core.exam.session import ExamSession
from lungcad_slicer.finding_rows import FindingRow
from lungcad_slicer.panel import Panel

from .mip_slab import MipSlab

FINDING_TAB, PRIOR_TAB, PATIENT_TAB, GUIDELINES_TAB, RESULT_TAB = range(5)


class NodulePanelBase(Panel):
    def __init__(self, formPath: str) -> None:
        super().__init__(formPath)
        self.currentTab = FINDING_TAB
        self.mipSlab = MipSlab()
        self._isRefreshing = False  # While widgets are being filled, their signals do not come from the user.

    @property
    def selectedRow(self) -> FindingRow | None:
        return self.sceneExam.selectedRow if self.sceneExam else None

    @property
    def hasResults(self) -> bool:
        return bool(self.sceneExam and self.sceneExam.hasFindingResults)

    def refreshWidgets(self) -> None:
        """Show `sceneExam` on `currentTab`."""
        raise NotImplementedError

    def commitAndRefresh(self) -> None:
        if self.sceneExam is None:
            return
        with self._deferredSync.suppressRequests():
            wasRefreshed = self.sceneExam.commit() and self.entered
        if not wasRefreshed:
            self.refreshWidgets()

    def applyDecision(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Call `action(session, *arguments)` as one undo step, then commit and refresh."""
        if self.sceneExam and not self._isRefreshing:
            try:
                with self.sceneExam.session.group_decisions():
                    action(self.sceneExam.session, *arguments)
            finally:
                self.commitAndRefresh()

    def connectToSession(self, sender: Any, signal: str, action: Callable[..., Any]) -> None:
        """Call `applyDecision` with `action` and the signal's arguments."""
        self.connect(sender, signal, lambda *arguments: self.applyDecision(action, *arguments))

    def connectToNodule(self, sender: Any, signal: str, action: Callable[..., Any]) -> None:
        """As `connectToSession`, with the selected nodule's key after the session. Does nothing without one."""

        def applyToNodule(session: ExamSession, *arguments: Any) -> None:
            row = self.selectedRow
            if row and row.record and not row.rejected:
                action(session, row.key, *arguments)

        self.connectToSession(sender, signal, applyToNodule)

    def showFinding(self, key: str | None) -> None:
        """Also switch to a tab that shows the finding."""
        row = self.sceneExam.rows.get(key or "") if self.sceneExam else None
        if row is None:
            return
        previousTab = self.currentTab
        if row.opacity:
            self.currentTab = FINDING_TAB
        elif row.trace or self.currentTab == RESULT_TAB:
            self.currentTab = PRIOR_TAB if row.trace or row.change else FINDING_TAB
        wasSelected = row is self.selectedRow
        with self._deferredSync.suppressRequests():
            super().showFinding(key)
        if wasSelected or previousTab != self.currentTab:
            self.refreshWidgets()

    def showNextUnreviewed(self, preferredKeys: list[str]) -> None:
        """Show the first unreviewed finding of `preferredKeys`, or else any. If none is left, show the result."""
        unreviewedKeys = self.sceneExam.unreviewedKeys if self.sceneExam else []
        if key := next((key for key in (*preferredKeys, *unreviewedKeys) if key in unreviewedKeys), None):
            self.showFinding(key)
        else:
            self.currentTab = RESULT_TAB
            self.refreshWidgets()
        self.updateGuidance()
