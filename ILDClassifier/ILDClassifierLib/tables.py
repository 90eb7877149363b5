"""Filling the panel's tables, which are as tall as their rows and never wider than the panel."""

import html
from collections.abc import Collection, Sequence
from typing import Any

import qt
from slicer.i18n import tr as _

from lungcad_core.patterns import format_title

ROW_HEIGHT = 22
MAX_VISIBLE_ROWS = 10


def getAbbreviation(pattern: str) -> str:
    """Return a name that is narrow enough for a column header."""
    names = {"normal": _("Nor"), "ground_glass": _("GG"), "consolidation": _("Con"), "reticular": _("Ret")}
    names |= {"emphysema": _("Emp"), "honeycombing": _("HC"), "ambiguous": _("Amb"), "unusable": _("Unu")}
    return names.get(pattern, pattern)


def fillTable(
    table: Any,
    headers: Sequence[str],
    rows: Sequence[Sequence[Any]],
    stretchColumn: int = 0,
    boldCells: Collection[tuple[int, int]] = (),
) -> None:
    """A cell is text, an integer or a pixmap. `boldCells` holds (row, column) pairs."""
    table.visible = bool(rows)
    table.rowCount = 0
    table.columnCount = len(headers)
    table.rowCount = len(rows)
    table.setHorizontalHeaderLabels(list(headers))
    table.verticalHeader().minimumSectionSize = table.verticalHeader().defaultSectionSize = ROW_HEIGHT
    header = table.horizontalHeader()
    header.minimumSectionSize = 30
    header.setSectionResizeMode(qt.QHeaderView.ResizeToContents)
    header.setSectionResizeMode(stretchColumn, qt.QHeaderView.Stretch)
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            if not isinstance(cell, str | int):
                _setPixmapCell(table, row, column, cell)
                continue
            item = qt.QTableWidgetItem(str(cell))
            if column > stretchColumn:
                item.setTextAlignment(qt.Qt.AlignCenter)
            elif cell:  # The text may be elided.
                setPlainToolTip(item, str(cell))
            if (row, column) in boldCells:
                font = item.font()
                font.setBold(True)
                item.setFont(font)
            table.setItem(row, column, item)
    height = sum(table.rowHeight(row) for row in range(min(len(rows), MAX_VISIBLE_ROWS)))
    table.setFixedHeight(height + header.sizeHint.height() + 2 * table.frameWidth)


def setPlainToolTip(item: Any, text: str) -> None:
    item.setToolTip(f"<p>{html.escape(text)}</p>")


def setPatternToolTips(table: Any, patterns: Sequence[str]) -> None:
    """Give the abbreviated headers of the columns after the first their full names as tool tips."""
    for column, pattern in enumerate(patterns, 1):
        table.horizontalHeaderItem(column).setToolTip(format_title(pattern))


def fillConfusionTable(table: Any, title: str, patterns: Sequence[str], counts: Sequence[Sequence[int]]) -> None:
    rows = [
        [format_title(pattern), *(count or "·" for count in row)] for pattern, row in zip(patterns, counts, strict=True)
    ]
    diagonal = {(row, row + 1) for row in range(len(rows))}
    fillTable(table, [title, *map(getAbbreviation, patterns)], rows, boldCells=diagonal)
    setPatternToolTips(table, patterns)


def _setPixmapCell(table: Any, row: int, column: int, pixmap: Any) -> None:
    label = qt.QLabel()
    label.setPixmap(pixmap)
    label.setAlignment(qt.Qt.AlignCenter)
    table.setCellWidget(row, column, label)
    table.setRowHeight(row, max(pixmap.height() + 8, ROW_HEIGHT))
