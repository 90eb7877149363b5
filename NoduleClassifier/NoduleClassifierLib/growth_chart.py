"""A small chart of one nodule's growth."""

from typing import Any

import qt
from slicer.i18n import tr as _

from lungcad_core.nodule.follow_up.change import Change

from .comparison_views import PRIOR_COLOUR

WIDTH = 330
HEIGHT = 84
LEFT = 78
RIGHT = WIDTH - 78
TOP = 8
BOTTOM = HEIGHT - 18
GREY = "#808080"
CURRENT_COLOUR = "#2b8cd0"
SCALE = 2  # sharp on dense screens too


def drawGrowthChart(change: Change) -> Any:
    """The mean diameter on the prior and now, on an axis from 0 mm. The band is the measurement uncertainty."""
    sizes = change.comparison
    uncertaintyMm = change.uncertainty_mm or 0
    assert sizes
    priorMm = sizes["before"]["mean_mm"]
    currentMm = sizes["now"]["mean_mm"]

    def getY(mm: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * max(mm, 0) / max(currentMm, priorMm + uncertaintyMm))

    pixmap = qt.QPixmap(SCALE * WIDTH, SCALE * HEIGHT)
    pixmap.setDevicePixelRatio(SCALE)
    pixmap.fill(qt.QColor(0, 0, 0, 0))
    painter = qt.QPainter(pixmap)
    try:
        painter.setRenderHint(qt.QPainter.Antialiasing)
        top = getY(priorMm + uncertaintyMm)
        bottom = getY(priorMm - uncertaintyMm)
        painter.fillRect(qt.QRect(LEFT, top, RIGHT - LEFT, max(bottom - top, 1)), qt.QColor(128, 128, 128, 60))
        painter.setPen(qt.QColor(GREY))
        painter.drawLine(LEFT, BOTTOM, RIGHT, BOTTOM)
        painter.drawLine(LEFT, getY(priorMm), RIGHT, getY(currentMm))
        days = _("{days} days").format(days=change.days) if change.days else ""
        for x, text in ((LEFT, _("Prior")), ((LEFT + RIGHT) // 2, days), (RIGHT, _("Now"))):
            painter.drawText(qt.QRect(x - 50, BOTTOM, 100, HEIGHT - BOTTOM), qt.Qt.AlignCenter, text)
        priorColour = qt.QColor(*(round(255 * part) for part in PRIOR_COLOUR))
        for x, mm, colour, labelX in (
            (LEFT, priorMm, priorColour, 0),
            (RIGHT, currentMm, qt.QColor(CURRENT_COLOUR), RIGHT),
        ):
            painter.setPen(colour)
            painter.setBrush(qt.QBrush(colour))
            painter.drawEllipse(x - 4, getY(mm) - 4, 8, 8)
            painter.drawText(qt.QRect(labelX, getY(mm) - 8, LEFT, 16), qt.Qt.AlignCenter, f"{mm:.1f} mm")
    finally:
        painter.end()
    return pixmap
