"""The table of findings, which both modules show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import qt
from slicer.i18n import tr as _

from lungcad_core.exam.opacity import Opacity
from lungcad_core.nodule.result import Nodule
from lungcad_slicer.finding_rows import FindingRow
from lungcad_slicer.panel_base import PanelBase

NAME, LOBE, IMAGE, TYPE, SIZE, VOLUME, CHANGE, CATEGORY, SUSPICION = range(9)
COLUMN_COUNT = 9
MAX_VISIBLE_ROWS = 4
ROW_HEIGHT = 20
MAX_NAME_LENGTH = 8
REJECTED_COLOUR = "#909090"


@dataclass(frozen=True)
class TableRow:
    cells: tuple[str, ...]
    toolTip: str
    needsReview: bool
    rejected: bool


class FindingTable:
    """Configures and fills a QTableWidget. `onRowChosen` is called with the key of a row that the user selects.

    Empty columns are hidden, and the category replaces the suspicion.
    """

    def __init__(self, panel: PanelBase, table: Any, onRowChosen: Callable[[str], None]) -> None:
        self._table = table
        self._onRowChosen = onRowChosen
        self._keys: list[str] = []
        self._tableRows: list[TableRow] = []
        self._isUpdating = False
        table.editTriggers = qt.QAbstractItemView.NoEditTriggers
        table.selectionMode = qt.QAbstractItemView.SingleSelection
        table.selectionBehavior = qt.QAbstractItemView.SelectRows
        table.horizontalScrollBarPolicy = qt.Qt.ScrollBarAlwaysOff
        table.showGrid = False
        table.wordWrap = False
        table.tabKeyNavigation = False
        table.verticalHeader().visible = False
        table.verticalHeader().minimumSectionSize = ROW_HEIGHT
        table.verticalHeader().defaultSectionSize = ROW_HEIGHT
        table.columnCount = COLUMN_COUNT
        for column, (title, toolTip) in enumerate(_listColumns()):
            item = qt.QTableWidgetItem(title)
            item.setToolTip(toolTip)
            table.setHorizontalHeaderItem(column, item)
        header = table.horizontalHeader()
        header.defaultAlignment = qt.Qt.AlignLeft | qt.Qt.AlignVCenter
        header.setSectionResizeMode(qt.QHeaderView.ResizeToContents)
        header.highlightSections = False
        header.minimumSectionSize = 20
        header.stretchLastSection = True
        panel.connect(table, "itemSelectionChanged()", lambda: self._onRowSelected(table.currentRow()))
        panel.connect(table, "cellClicked(int,int)", lambda row, column: self._onRowSelected(row))

    def showRows(self, rows: Mapping[str, FindingRow], selectedKey: str | None) -> None:
        table = self._table
        tableRows = [_formatRow(row) for row in rows.values()]
        self._keys = list(rows)
        self._isUpdating = True
        try:
            table.visible = bool(tableRows)
            if tableRows != self._tableRows:
                table.rowCount = len(tableRows)
                for index, tableRow in enumerate(tableRows):
                    if index >= len(self._tableRows) or tableRow != self._tableRows[index]:
                        self._fillRow(index, tableRow)
                self._tableRows = tableRows
                self._fitToContent()
            if selectedKey and selectedKey in rows:
                table.selectRow(self._keys.index(selectedKey))
        finally:
            self._isUpdating = False

    def _onRowSelected(self, index: int) -> None:
        if index >= 0 and not self._isUpdating:
            self._onRowChosen(self._keys[index])

    def _fillRow(self, index: int, tableRow: TableRow) -> None:
        font = qt.QFont(self._table.font)
        font.setItalic(tableRow.needsReview)
        font.setStrikeOut(tableRow.rejected)
        for column, text in enumerate(tableRow.cells):
            item = qt.QTableWidgetItem(text)
            item.setFont(font)
            item.setToolTip(tableRow.toolTip)
            if tableRow.rejected:
                item.setForeground(qt.QBrush(qt.QColor(REJECTED_COLOUR)))
            self._table.setItem(index, column, item)

    def _fitToContent(self) -> None:
        table = self._table
        isShown = [any(row.cells[column] for row in self._tableRows) for column in range(COLUMN_COUNT)]
        isShown[SUSPICION] = isShown[SUSPICION] and not isShown[CATEGORY]
        for column in range(COLUMN_COUNT):
            table.setColumnHidden(column, not isShown[column])
        rowsHeight = min(len(self._tableRows), MAX_VISIBLE_ROWS) * ROW_HEIGHT
        table.setFixedHeight(rowsHeight + table.horizontalHeader().sizeHint.height() + 2 * table.frameWidth)


def _listColumns() -> list[tuple[str, str]]:
    """The title and tool tip of each column."""
    return [
        (_("No."), _("A tick once you have accepted it.")),
        (_("Lobe"), ""),
        (_("Se:Im"), _("Series and image number.")),
        (_("Type"), _("Solid, part-solid (PSN) or ground-glass (GGN), or the kind of opacity.")),
        (_("mm"), _("The mean of the axes.")),
        (_("mm³"), _("Volume. An opacity's is in ml.")),
        (_("Change"), _("In mean diameter since the prior, in mm.")),
        (_("Category"), _("The Lung-RADS category, or the next step by Fleischner or BTS.")),
        (_("Suspicion"), _("Not a probability of cancer.")),
    ]


def _formatRow(row: FindingRow) -> TableRow:
    cells = dict.fromkeys(range(COLUMN_COUNT), "")
    toolTipLines = []
    if row.opacity:
        cells |= _formatOpacityCells(row.opacity)
        toolTipLines.append(row.opacity.name)
    elif row.trace:
        cells |= _formatSizeCells(row.trace.prior)
        cells[CHANGE] = _("Gone") if row.trace.status == "gone" else "?"
        toolTipLines.append(_("On the prior"))
    elif row.record:
        nodule = row.record.nodule
        name = nodule.name.removeprefix("Nodule ")
        cells[NAME] = name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…"
        toolTipLines.append(nodule.name)
        if not row.error:
            cells |= _formatSizeCells(nodule)
            cells[LOBE] = row.lobe or ""
            cells[IMAGE] = f"{nodule.series_number or ''}:{nodule.image_number}" if nodule.image_number else ""
            cells[CHANGE] = _formatChange(row)
            cells[SUSPICION] = _formatSuspicionCell(nodule)
        if row.advice and not row.error:
            cells[CATEGORY] = row.advice.label.replace("CT at ", "").replace(" months", " mo")
            toolTipLines.append(f"{row.advice.rule}: {row.advice.summary}")
    if not (row.needsReview or row.rejected):
        cells[NAME] = "✓" + cells[NAME]
    toolTip = f"<p>{'<br>'.join(map(escape, toolTipLines))}</p>"
    return TableRow(tuple(cells.values()), toolTip, row.needsReview, row.rejected)


def _formatSizeCells(nodule: Nodule) -> dict[int, str]:
    return {
        TYPE: {"solid": _("Solid"), "part-solid": _("PSN"), "non-solid": _("GGN")}[nodule.type],
        SIZE: f"{nodule.mean_diameter_mm:.1f}",
        VOLUME: "" if nodule.volume_mm3 is None else f"{nodule.volume_mm3:.0f}",
    }


def _formatSuspicionCell(nodule: Nodule) -> str:
    """As in the report, a mass and a doubtful nodule get no percentage."""
    if nodule.is_mass:
        return _("Mass")
    if nodule.is_doubtful:
        return _("Doubtful")
    return f"{nodule.suspicion:.0%} {nodule.reading}"


def _formatOpacityCells(opacity: Opacity) -> dict[int, str]:
    kinds = {
        "multifocal": _("Multifocal"),
        "consolidation": _("Consol."),
        "effusion": _("Effusion"),
        "pneumothorax": _("PTX"),
    }
    sides = {"right": _("Right"), "left": _("Left"), "both": _("Both")}
    return {
        LOBE: opacity.lobes[0] if len(opacity.lobes) == 1 else sides[opacity.side],
        TYPE: kinds[opacity.kind],
        VOLUME: "" if opacity.volume_ml is None else f"{opacity.volume_ml:.0f} ml",
    }


def _formatChange(row: FindingRow) -> str:
    if row.change is None:
        return ""
    labels = {None: "?", "new": _("New"), "stable": _("Stable"), "denser": _("Denser")}
    return labels.get(row.change.growth) or f"{row.change.diameter_change_mm:+.1f}"
