"""Runs the unmodified modules on Slicer's real libraries (slicer-core) and real Qt (PySide6), with no display.

`get_application()` starts the one stand-in Slicer of this process. Tests get it from the `app` fixture.
"""

import ctypes.util
import functools
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

TESTING = Path(__file__).parents[2]
ROOT = TESTING.parent
SYSTEM_PACKAGES = "libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libxkbcommon0 libdbus-1-3 fonts-dejavu-core"


def find_setup_command():
    """The command that installs what the harness lacks, or None."""
    if not all(map(importlib.util.find_spec, ("slicer_core", "PySide6"))):
        return "python run.py test"
    if sys.platform == "linux" and not all(map(ctypes.util.find_library, ("EGL", "GL", "xkbcommon", "dbus-1"))):
        return f"apt-get install {SYSTEM_PACKAGES}"
    return None


def list_module_directories(root=ROOT):
    """The directory of each scripted module in a checkout: those that hold a Python file of their own name."""
    return sorted(directory for directory in root.iterdir() if (directory / f"{directory.name}.py").is_file())


@functools.cache
def get_application():
    os.environ["QT_QPA_PLATFORM"] = "offscreen"
    # `slicer` imports all that it finds in any directory of that name on the path, and Testing/slicer is one.
    with mock.patch.object(sys, "path", [entry for entry in sys.path if Path(entry).resolve() != TESTING.resolve()]):
        import slicer  # noqa: F401
    from .user import User

    return User()
