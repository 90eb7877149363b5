"""Stand-ins for what the Slicer application does outside the scene: dialogs, files, pip and the DICOM database."""

import functools
import importlib.metadata
import os
import shlex
import sys
from pathlib import Path

import pydicom
import slicer
from packaging.requirements import Requirement
from PySide6 import QtGui, QtWidgets
from PySide6.QtTest import QTest

read_version = functools.cache(importlib.metadata.version)


class Dialogs:
    """A test queues what the user will answer in `answers`, and reads what was asked from `shown`."""

    def __init__(self):
        self.answers = []
        self.shown = []
        self.opened = []

    def pop_answer(self, text):
        self.shown.append(text)
        assert self.answers, f"No answer was queued for the dialog: {text}"
        return self.answers.pop(0)

    def messageBox(self, text, parent=None, standardButtons=None, textFormat=None, **_):
        import qt

        if textFormat != qt.Qt.PlainText and QtGui.Qt.mightBeRichText(text):  # as QMessageBox would show it
            text = QtGui.QTextDocumentFragment.fromHtml(text).toPlainText()
        box = qt.QMessageBox
        if standardButtons in (None, box.Ok):
            self.shown.append(text)
            return box.Ok
        return standardButtons & (box.Ok | box.Yes if self.pop_answer(text) else box.Cancel | box.No)

    def create_qt_classes(self):
        def choose_path(parent, title, *_):
            return str(self.pop_answer(title))  # PythonQt returns the name alone, and "" for Cancel

        class QFileDialog:
            getOpenFileName = getSaveFileName = getExistingDirectory = staticmethod(choose_path)
            getOpenFileNames = staticmethod(lambda parent, title, *_: tuple(map(str, self.pop_answer(title))))

        class QDesktopServices:
            openUrl = staticmethod(lambda url: self.opened.append(Path(url.toLocalFile())))

        return {"QFileDialog": QFileDialog, "QDesktopServices": QDesktopServices}


class IOManager:
    """Behind `slicer.util.loadVolume`."""

    def loadNodes(self, filetype, properties, loaded, messages):
        assert filetype == "VolumeFile"
        path = properties["fileName"]
        name = properties.get("name", Path(path).name.partition(".")[0])
        volume = slicer.modules.volumes.logic().AddArchetypeVolume(path, name, 0)
        if volume:
            loaded.AddItem(volume)
            self._show_loading_dialog(volume)
            if properties.get("show", True):
                slicer.util.setSliceViewerLayers(background=volume, fit=True)
        return volume is not None

    def _show_loading_dialog(self, volume):
        """Slicer's modal Loading dialog processes events before the volume has its final display node."""
        dialog = QtWidgets.QDialog(modal=True)
        active_window = QtWidgets.QApplication.activeWindow()
        dialog.show()
        for _ in range(4):
            slicer.app.processEvents()
        slicer.mrmlScene.RemoveNode(volume.GetDisplayNode())
        volume.CreateDefaultDisplayNodes()
        dialog.close()
        if active_window:
            active_window.activateWindow()
            QTest.qWaitForWindowActive(active_window)


class DicomDatabase:
    """The accessors of ctkDICOMDatabase. Like PythonQt, they give tuples."""

    def __init__(self):
        self.files = {}

    def fileForInstance(self, uid):
        return self.files.get(uid, "")

    def instanceValue(self, uid, tag):
        element = pydicom.dcmread(self.files[uid], stop_before_pixels=True).get(int(tag.replace(",", ""), 16))
        return "" if element is None else "\\".join(map(str, element.value if element.VM > 1 else [element.value]))

    def _list_values(self, keyword, filter_keyword=None, value=None):
        headers = [pydicom.dcmread(file, stop_before_pixels=True) for file in self.files.values()]
        matching_headers = [
            header for header in headers if filter_keyword is None or header.get(filter_keyword) == value
        ]
        return tuple(dict.fromkeys(str(getattr(header, keyword, "")) for header in matching_headers))

    def patients(self):
        return self._list_values("PatientID")

    def nameForPatient(self, patient):
        return self._list_values("PatientName", "PatientID", patient)[0]

    def studiesForPatient(self, patient):
        return self._list_values("StudyInstanceUID", "PatientID", patient)

    def seriesForStudy(self, study):
        return self._list_values("SeriesInstanceUID", "StudyInstanceUID", study)

    def descriptionForSeries(self, series):
        return self._list_values("SeriesDescription", "SeriesInstanceUID", series)[0]

    def filesForSeries(self, series):
        return self._list_values("filename", "SeriesInstanceUID", series)

    def fileValue(self, file, tag):
        return self.instanceValue(next(uid for uid, path in self.files.items() if str(path) == file), tag)


class Packaging:
    """`slicer.packaging`. It installs nothing: a test lists names in `absent`, and reads `installs`."""

    def __init__(self):
        self.absent = set()
        self.installs = []
        self.failure = None

    def pip_check(self, requirement):
        requirement = Requirement(requirement)
        if requirement.marker and not requirement.marker.evaluate():
            return True
        return requirement.name not in self.absent and read_version(requirement.name) in requirement.specifier

    def pip_ensure(self, requirements, constraints=None, *, prompt_install=True, requester=None):
        """As in Slicer, a requirement that is met does not reach pip."""
        requirements = [requirement for requirement in requirements if not self.pip_check(requirement)]
        self.installs.append((requirements, Path(constraints).read_text().splitlines()))
        if self.failure:
            raise self.failure
        self.absent -= {Requirement(requirement).name for requirement in requirements}


def add_python_launcher(directory):
    """Put a `PythonSlicer` on the path. Like Slicer's, it starts Python as its own child and waits."""
    launcher = directory / "PythonSlicer"
    launcher.write_text(f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@"\nexit $?\n')
    launcher.chmod(0o755)
    os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"
