"""Stands in for `slicer.ScriptedLoadableModule` and for the C++ classes that host a scripted module."""

import importlib.util
import sys
import unittest
from pathlib import Path

import slicer
from PySide6 import QtCore, QtWidgets

from .pythonqt import wrap_value


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent = parent
        self.moduleName = type(self).__name__

    def resourcePath(self, filename):
        return str(Path(self.parent.path).parent / "Resources" / filename)


class ScriptedLoadableModuleWidget:
    def __init__(self, parent=None):
        super().__init__()
        self.moduleName = type(self).__name__.removesuffix("Widget")
        self.parent = parent
        self.layout = parent.layout()

    def resourcePath(self, filename):
        return str(Path(slicer.util.modulePath(self.moduleName)).parent / "Resources" / filename)

    def setup(self):
        pass

    def cleanup(self):
        pass


class ScriptedLoadableModuleLogic:
    def __init__(self, parent=None):
        super().__init__()
        self.moduleName = type(self).__name__.removesuffix("Logic")

    def getParameterNode(self):
        node = slicer.mrmlScene.GetSingletonNode(self.moduleName, "vtkMRMLScriptedModuleNode")
        if node is None:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self.moduleName)
            node.SetName(self.moduleName)
            slicer.mrmlScene.AddNode(node)
        return node


class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message):
        slicer.app.processEvents()

    def runTest(self):
        for name in [name for name in dir(self) if "test" in name and callable(getattr(self, name))]:
            self.setUp()
            getattr(self, name)()
            self.tearDown()


class qSlicerScriptedLoadableModuleWidget(QtWidgets.QWidget):
    isEntered = QtCore.Property(bool, lambda self: self._entered)

    def __init__(self, widget_class):
        super().__init__()
        self._entered = False
        QtWidgets.QVBoxLayout(self).setContentsMargins(0, 0, 0, 0)
        self._widget = widget_class(wrap_value(self))
        self._widget.setup()

    def self(self):
        return self._widget

    def _reload_widget(self):
        """As the Reload button does: a new widget, set up but not entered."""
        self._widget.cleanup()
        for child in self.findChildren(QtWidgets.QWidget, options=QtCore.Qt.FindDirectChildrenOnly):
            child.hide()
        self._widget = type(self._widget)(wrap_value(self))
        self._widget.setup()

    def _set_entered(self, entered):
        self._entered = entered
        (self._widget.enter if entered else self._widget.exit)()


class Module:
    """A module as Slicer loads it at start-up. Its widget is built when first asked for."""

    __slots__ = (
        *("name", "path", "title", "categories", "dependencies", "contributors", "helpText", "acknowledgementText"),
        *("_source", "_host"),
    )

    def __init__(self, path):
        self.name = path.stem
        self.path = str(path)
        self._host = None
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(self.name, path)
        self._source = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._source)
        getattr(self._source, self.name)(self)

    def widgetRepresentation(self):
        if self._host is None:
            self._host = qSlicerScriptedLoadableModuleWidget(getattr(self._source, f"{self.name}Widget"))
        return wrap_value(self._host)
