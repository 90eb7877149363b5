"""The panels' style sheets, and small helpers for their widgets."""

from typing import Any

import qt
import slicer

PROBLEM_COLOUR = "#d2532d"  # Legible in Slicer's light and dark themes.
PROBLEM_STYLE = f"color: {PROBLEM_COLOUR}"
MUTED_STYLE = "color: #808080"
PRIMARY_STYLE = (
    "QPushButton:enabled { background: #2b6cb0; color: white; font-weight: bold; border: none; border-radius: 3px }"
    "QPushButton:pressed { background: #1e4e80 }"
)
FLAG_STYLE = f"border-left: 3px solid {PROBLEM_COLOUR}; padding: 2px 4px; background: rgba(210, 83, 45, 30)"


def confirmAction(question: str) -> bool:
    """Show `question` as plain text, with OK and Cancel. Returns True for OK."""
    return slicer.util.confirmOkCancelDisplay(question, textFormat=qt.Qt.PlainText)


def highlightPrimaryButton(primaryButton: Any, *buttons: Any) -> None:
    """Apply the primary style to `primaryButton`, and clear it from the rest of `buttons`."""
    for button in buttons:
        setStyleSheet(button, PRIMARY_STYLE if button is primaryButton else "")


def setStyleSheet(widget: Any, style: str) -> None:
    """Set `style` only if it differs: setting it lays out and repaints the panel."""
    if widget.styleSheet != style:
        widget.styleSheet = style


def setSpinBoxValue(spinBox: Any, value: float) -> None:
    """Set `value` only if it differs: setting it also discards the text that the user is typing."""
    if spinBox.value != value:
        spinBox.value = value
