"""The user's choice of where networks run, which all modules share and Slicer remembers."""

import qt
import slicer

from lungcad_core.learning.devices import DEVICES

SETTING = "LungCAD/device"


def getSelectedDevice() -> str:
    name = slicer.util.settingsValue(SETTING, "auto")
    return name if name in DEVICES else "auto"


def chooseDevice(name: str) -> None:
    qt.QSettings().setValue(SETTING, name)
