"""Choosing the output directory of an export."""

import itertools
from pathlib import Path

import qt
import slicer
from slicer.i18n import tr as _

SETTING = "LungCAD/exportFolder"


def chooseExportDirectory(name: str) -> Path | None:
    """Ask for a parent directory, and return an unused path in it, so that no export replaces another."""
    startDirectory = slicer.util.settingsValue(SETTING, str(Path.home()))
    parent = qt.QFileDialog.getExistingDirectory(
        slicer.util.mainWindow(), _("Export into a new folder in"), startDirectory
    )
    if not parent:
        return None
    qt.QSettings().setValue(SETTING, parent)
    directories = (Path(parent, f"{name}-{number}") for number in itertools.count(1))
    return next(directory for directory in directories if not directory.exists())
