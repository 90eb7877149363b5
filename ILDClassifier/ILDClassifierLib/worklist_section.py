"""The Place tab's worklist: each scan with the lobes that it lacks, and the button for the next one."""

from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from lungcad_core.annotation.worklist import DONE, NEW, OPEN, SET_ASIDE, UNREADABLE, WorkItem

from . import tables
from .base_panel import BasePanel
from .logic import DATABASE


class WorklistSection:
    def __init__(self, panel: BasePanel, ui: Any) -> None:
        self._panel = panel
        self._ui = ui
        self._study = panel.study
        self._listedItems: list[WorkItem] | None = None
        panel.connect(ui.folderButton, "clicked()", self._onChooseDirectory)
        panel.connect(ui.databaseButton, "clicked()", lambda: self._loadWorklist(DATABASE))
        panel.connect(ui.nextButton, "clicked()", self._onNextScan)
        panel.connect(ui.asideButton, "clicked(bool)", self._onSetAside)
        panel.connect(ui.scanTable, "cellClicked(int,int)", self._onRowClicked)

    @property
    def currentIndex(self) -> int | None:
        """The index of the scan in the views or, if they show no CT, of the one that was last opened."""
        ct = self._panel.ct
        return self._study.findWorklistIndex(ct.scan.fingerprint) if ct else self._study.openedIndex

    def updateWidgets(self) -> None:
        ui = self._ui
        worklist = self._study.worklist
        currentIndex = self.currentIndex
        items = worklist.items() if worklist else []
        ui.nextButton.visible = ui.asideButton.visible = bool(items)
        ui.nextButton.enabled = bool(worklist and worklist.find_next_index(currentIndex) is not None)
        ui.asideButton.enabled = currentIndex is not None
        ui.asideButton.checked = currentIndex is not None and items[currentIndex].state == SET_ASIDE
        pendingCount = sum(item.state in (NEW, OPEN) for item in items)
        ui.worklistSection.text = (
            _("Worklist: {:,} of {:,} scans to do").format(pendingCount, len(items)) if items else _("Worklist")
        )
        if not (items or self._panel.ct):
            ui.worklistSection.collapsed = False
        if items != self._listedItems:
            self._listedItems = items
            rows = [(f"{number}  {item.source.name}", _formatState(item)) for number, item in enumerate(items, 1)]
            tables.fillTable(ui.scanTable, (_("Scan"), _("Lobes without an ROI")), rows)
            for row, item in enumerate(items):
                if item.problem:
                    tables.setPlainToolTip(ui.scanTable.item(row, 1), item.problem)
        ui.scanTable.clearSelection()
        if currentIndex is not None:
            ui.scanTable.selectRow(currentIndex)

    def _onChooseDirectory(self) -> None:
        title = _("A folder of scans")
        if directory := qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title, str(Path.home())):
            self._loadWorklist(directory)

    def _loadWorklist(self, location: str) -> None:
        with self._panel.showBusy(_("Listing the scans…")):
            self._study.loadWorklist(location)
        self._panel.updateWidgets()

    def _onNextScan(self) -> None:
        with self._panel.showBusy(_("Reading the scan…")):
            isOpened = self._study.openNextScan(self.currentIndex)
        if not isOpened:
            self._panel.updateWidgets()
            self._panel.showStatus(_("No other waiting scan can be read. The worklist says why."), problem=True)

    def _onSetAside(self, isSetAside: bool) -> None:
        if self._study.worklist and (index := self.currentIndex) is not None:
            self._study.worklist.set_aside(index, isSetAside)
        self._panel.updateWidgets()

    def _onRowClicked(self, row: int, column: int) -> None:
        try:
            if row != self.currentIndex or not self._panel.ct:
                with self._panel.showBusy(_("Reading the scan…")):
                    self._study.openScan(row)
        finally:
            self.updateWidgets()


def _formatState(item: WorkItem) -> str:
    texts = {NEW: _("Not yet opened"), DONE: "✓", SET_ASIDE: _("Set aside"), UNREADABLE: _("Cannot be read")}
    return texts.get(item.state) or " ".join(item.lacking or ())
