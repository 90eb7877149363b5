"""A combo box for one field of the guidelines' `Patient` or `Facts`."""

from collections.abc import Sequence
from typing import Any

from slicer.i18n import tr as _

from lungcad_core.nodule.guidelines.inputs import CHOICES


class ChoiceBox:
    """Fills `comboBox` with one of `titles` for each of `CHOICES[fieldName]`, after "Not given" if `isOptional`."""

    def __init__(self, comboBox: Any, fieldName: str, titles: Sequence[str], isOptional: bool = True) -> None:
        self.comboBox = comboBox
        self.fieldName = fieldName
        self.values: list[Any] = list(CHOICES[fieldName])
        if isOptional:
            comboBox.addItem(_("Not given"))
            self.values.insert(0, None)
        for title in titles:
            comboBox.addItem(title)

    def showValue(self, inputs: Any) -> None:
        """Select the value that this field has in `inputs`."""
        self.comboBox.currentIndex = self.values.index(getattr(inputs, self.fieldName))
