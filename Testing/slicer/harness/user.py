"""What a test does to the stand-in Slicer: the things that a person at its window can do."""

import contextlib
import sys
import time
from pathlib import Path
from unittest import mock

import pydicom
import slicer
import vtk
from PySide6 import QtCore, QtGui, QtWidgets
from PySide6.QtTest import QTest

from . import desktop, scripted, services, widgets
from .data_tree import DataTree
from .pythonqt import unwrap_value

LEFT = QtCore.Qt.LeftButton
RIGHT = QtCore.Qt.RightButton


DESKTOP_CHROME_HEIGHT = 68
"""In pixels, the task bar and a maximised window's title bar."""


class User:
    """Each action returns once the events that it caused have been handled, and raises what they raised."""

    def __init__(self):
        self.dialogs = services.Dialogs()
        self._application = desktop.start_application(self.dialogs)
        self._modules = []
        self._errors = []
        self.window = self._application._window
        self.views = self.window._views
        self.view_3d = self.window._view_3d
        self.panel = self.window._panel
        self.data_tree = DataTree(slicer.mrmlScene)
        self.window.show()
        self.window.activateWindow()
        QTest.qWaitForWindowActive(self.window)

    @contextlib.contextmanager
    def run_session(self, module_paths):
        """Slicer from start-up to exit. An exception in a slot or observer, or a VTK error, is raised here."""

        @vtk.calldata_type(vtk.VTK_STRING)
        def on_vtk_error(caller, event, text):
            self._errors.append(RuntimeError(text))

        log = vtk.vtkOutputWindow.GetInstance()
        tag = log.AddObserver("ErrorEvent", on_vtk_error)
        with mock.patch.object(sys, "excepthook", lambda kind, error, trace: self._errors.append(error)):
            try:
                for file in (file for path in module_paths for file in sorted(Path(path).glob("*.py"))):
                    self._modules.append(scripted.Module(file))
                    setattr(slicer.modules, file.stem.lower(), self._modules[-1])
                self._application.startupCompleted.emit()
                self._fit_views()
                yield self
                self.process_events()
            finally:
                self._quit_application()
                log.RemoveObserver(tag)
            self.process_events()

    def _quit_application(self):
        self.window._select_module(None)
        while self._modules:
            if host := self._modules.pop()._host:
                host.self().cleanup()
        slicer.app.disconnect("startupCompleted()")
        while widgets.scene_observer_tags:
            slicer.mrmlScene.RemoveObserver(widgets.scene_observer_tags.pop())
        slicer.mrmlScene.Clear(0)
        self.window._layout_node.SetViewArrangement(desktop.FOUR_UP)
        self.window._set_height(desktop.DEFAULT_WINDOW_HEIGHT)
        QtCore.QSettings().clear()
        for stand_in in (self.dialogs, slicer.packaging, slicer.dicomDatabase):
            stand_in.__init__()

    def process_events(self):
        for _ in range(4):  # a zero timer may start another
            slicer.app.processEvents()
        if self._errors:
            first = self._errors[0]
            self._errors = []
            raise first

    def wait_until(self, condition, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, "Timed out"
            time.sleep(0.02)
            self.process_events()

    @contextlib.contextmanager
    def remove_main_window(self):
        """As `Slicer --no-main-window`, which Slicer's generic module tests use."""
        logic = slicer.app.applicationLogic()
        slice_logics = logic.GetSliceLogics()
        logic.SetSliceLogics(None)
        try:
            yield
        finally:
            logic.SetSliceLogics(slice_logics)

    def resize_window(self, width, height):
        """Maximise the window on a screen of this size. The module panel's width is always 400."""
        self.window._set_height(height - DESKTOP_CHROME_HEIGHT)
        self.process_events()

    def is_on_screen(self, widget):
        """Whether all of `widget` is visible while the module panel is scrolled to its top."""
        qt_widget = unwrap_value(widget)
        bottom = qt_widget.mapTo(self.panel.widget(), qt_widget.rect().bottomLeft()).y()
        return qt_widget.isVisible() and bottom < self.panel.viewport().height()

    def open_module(self, name):
        slicer.util.selectModule(name)
        self.process_events()
        return slicer.util.getModule(name).widgetRepresentation().self()

    def reload_module(self, name):
        slicer.util.getModule(name)._host._reload_widget()
        return self.open_module(name)

    def run_self_test(self, name):
        getattr(sys.modules[name], f"{name}Test")().runTest()
        self.process_events()

    def load_volume(self, path):
        volume = slicer.util.loadVolume(path, {})
        self.process_events()
        return volume

    def load_dicom(self, directory):
        """Load a series as the DICOM module does: Slicer's reader, with the files entered in the database."""
        headers = [pydicom.dcmread(file, stop_before_pixels=True) for file in Path(directory).glob("*.dcm")]
        headers.sort(key=lambda header: float(header.ImagePositionPatient[2]))
        slicer.dicomDatabase.files |= {header.SOPInstanceUID: header.filename for header in headers}
        volume = slicer.util.loadVolume(headers[0].filename, {"name": "Chest CT"})
        volume.SetAttribute("DICOM.instanceUIDs", " ".join(header.SOPInstanceUID for header in headers))
        self.process_events()
        return volume

    def save_scene(self, path):
        assert slicer.mrmlScene.WriteToMRB(str(path))
        self.process_events()

    def close_scene(self):
        slicer.mrmlScene.Clear(0)
        self._fit_views()

    def load_scene(self, path):
        """Add a saved scene to the present one, as dropping the file on Slicer does."""
        assert slicer.mrmlScene.ReadFromMRB(str(path), False)
        self._fit_views()

    def _fit_views(self):
        self.window._update_layout()
        for view in self.views.values():
            view.fit()
        self.process_events()

    def _require_usable(self, widget):
        qt_widget = unwrap_value(widget)
        assert qt_widget.isVisible() and qt_widget.isEnabled(), f"{qt_widget.objectName()} is hidden or disabled"
        return qt_widget

    def click_widget(self, widget):
        qt_widget = self._require_usable(widget)
        on_indicator = isinstance(qt_widget, QtWidgets.QCheckBox | QtWidgets.QRadioButton)
        QTest.mouseClick(
            qt_widget,
            LEFT,
            pos=QtCore.QPoint(8, qt_widget.height() // 2) if on_indicator else qt_widget.rect().center(),
        )
        self.process_events()

    def click_cell(self, table, row, column=0):
        qt_widget = self._require_usable(table)
        QTest.mouseClick(
            qt_widget.viewport(), LEFT, pos=qt_widget.visualRect(qt_widget.model().index(row, column)).center()
        )
        self.process_events()

    def click_tab(self, bar, index):
        qt_widget = self._require_usable(bar)
        QTest.mouseClick(qt_widget, LEFT, pos=qt_widget.tabRect(index).center())
        self.process_events()

    def select_item(self, combo, text):
        qt_widget = self._require_usable(combo)
        qt_widget = getattr(qt_widget, "_box", qt_widget)
        row = [qt_widget.itemText(i) for i in range(qt_widget.count())].index(text)
        qt_widget.setCurrentIndex(row)
        qt_widget.activated.emit(row)
        self.process_events()

    def type_text(self, field, text):
        """Replace a field's text, and press Return."""
        qt_widget = self._require_usable(field)
        qt_widget.setFocus()
        qt_widget.selectAll()
        for kind in (QtCore.QEvent.KeyPress, QtCore.QEvent.KeyRelease):
            QtWidgets.QApplication.sendEvent(qt_widget, QtGui.QKeyEvent(kind, 0, QtCore.Qt.NoModifier, text))
        self.press_key("Return")

    def press_key(self, keys):
        """Press a key, or a combination such as "Ctrl+Z", wherever the focus is."""
        key = QtGui.QKeySequence(keys)[0]
        QTest.keyClick(self.window.focusWidget() or self.window, key.key(), key.keyboardModifiers())
        self.process_events()

    def _send_mouse_event(self, view, kind, position, button=QtCore.Qt.NoButton):
        event = QtGui.QMouseEvent(kind, position, view.mapToGlobal(position), button, button, QtCore.Qt.NoModifier)
        QtWidgets.QApplication.sendEvent(view, event)

    def _move_mouse_to(self, ras, view):
        view.setFocus()
        view.node.JumpSliceByOffsetting(*ras)
        position = view.convert_ras_to_position(ras)
        assert view.rect().contains(position), "The point is outside the view"
        self._send_mouse_event(view, QtCore.QEvent.MouseMove, position)
        return position

    def click_at(self, ras, view="Red", button=LEFT):
        """Scroll a view to a point and click it. Returns the RAS of the screen pixel that was hit."""
        view = self.views[view]
        position = self._move_mouse_to(ras, view)
        clicked_ras = view.convert_position_to_ras(position)
        self._send_mouse_event(view, QtCore.QEvent.MouseButtonPress, position, button)
        self._send_mouse_event(view, QtCore.QEvent.MouseButtonRelease, position, button)
        self.process_events()
        return clicked_ras

    def click_in_3d(self, ras):
        position = self.view_3d.convert_ras_to_position(ras)
        for kind in (QtCore.QEvent.MouseButtonPress, QtCore.QEvent.MouseButtonRelease):
            self._send_mouse_event(self.view_3d, kind, position, LEFT)
        self.process_events()

    def drag_mouse(self, from_ras, to_ras, view="Red"):
        view = self.views[view]
        start = self._move_mouse_to(from_ras, view)
        end = view.convert_ras_to_position(to_ras)
        self._send_mouse_event(view, QtCore.QEvent.MouseButtonPress, start, LEFT)
        for position in ((start + end) / 2, end):
            self._send_mouse_event(view, QtCore.QEvent.MouseMove, position)
            self.process_events()
        self._send_mouse_event(view, QtCore.QEvent.MouseButtonRelease, end, LEFT)
        self.process_events()

    def save_screenshot(self, path):
        for view in (*self.views.values(), self.view_3d):
            if view.isVisible():
                view.render_pixels()
        self.process_events()
        assert self.window.grab().save(str(path))
