"""A user's actions in desktop Slicer, as Qt events that pass through the application's own widgets and shortcuts."""

from pathlib import Path

import numpy as np
import qt
import slicer

LPS_TO_RAS = np.array([-1, -1, 1])
SCREENSHOT_DIRECTORY = Path(__file__).parents[2] / "Resources" / "Screenshots"


def process_events():
    for _ in range(4):  # A zero timer may start another.
        slicer.app.processEvents()


def wait_until(condition):
    from NoduleClassifierLib.self_test import waitUntil

    process_events()
    waitUntil(condition)


def open_panel(module_name):
    slicer.util.selectModule(module_name)
    process_events()
    panel = slicer.util.getModuleWidget(module_name).panel
    assert panel, f"Open {module_name} in this Slicer and press Install first."
    return panel


def click_and_wait(panel, button):
    """Click `button`, and wait for the job that it starts."""
    assert button.visible and button.enabled, f"{button.text} is hidden or disabled"
    button.click()
    wait_until(lambda: panel.job is None)


def answer_file_dialog(path):
    """Enter `path` in the next file dialog that opens."""

    def enter_path():
        dialog = qt.QApplication.activeModalWidget()
        if dialog is None:
            qt.QTimer.singleShot(50, enter_path)
            return
        slicer.util.findChild(dialog, "fileNameEdit").text = str(path)
        dialog.accept()

    qt.QApplication.setAttribute(qt.Qt.AA_DontUseNativeDialogs)
    qt.QTimer.singleShot(0, enter_path)


def select_item(combo_box, text):
    index = combo_box.findText(text)
    assert index >= 0, f"{combo_box.name} has no item {text!r}"
    combo_box.currentIndex = index
    combo_box.activated(index)
    process_events()


def press_keys(characters):
    """Press the key of each digit or capital letter."""
    activate_window()
    for character in characters:
        for event_type in (qt.QEvent.KeyPress, qt.QEvent.KeyRelease):
            event = qt.QKeyEvent(event_type, ord(character), qt.Qt.NoModifier, character.lower())
            qt.QApplication.sendEvent(slicer.util.mainWindow(), event)
        process_events()


def drag_in_view(view, positions):
    """Press the left button at the first of `positions`, and release it at the last. They are VTK display positions."""
    widget = view.VTKWidget()
    scale = widget.devicePixelRatioF()
    points = [qt.QPointF(float(x / scale), float(widget.height - 1 - y / scale)) for x, y in positions]
    left, none = qt.Qt.LeftButton, qt.Qt.NoButton
    events = [(qt.QEvent.MouseMove, points[0], none, none), (qt.QEvent.MouseButtonPress, points[0], left, left)]
    events += [(qt.QEvent.MouseMove, point, none, left) for point in points[1:]]
    events.append((qt.QEvent.MouseButtonRelease, points[-1], left, none))
    for arguments in events:
        qt.QApplication.sendEvent(widget, qt.QMouseEvent(*arguments, qt.Qt.NoModifier))
        process_events()


def drag_in_slice(*points_lps):
    """Scroll the red view to the first point, and drag through all. One point gives a click."""
    view = slicer.app.layoutManager().sliceWidget("Red").sliceView()
    points_ras = np.multiply(points_lps, LPS_TO_RAS)
    view.mrmlSliceNode().JumpSliceByOffsetting(*points_ras[0])
    xy_to_ras = slicer.util.arrayFromVTKMatrix(view.mrmlSliceNode().GetXYToRAS())
    drag_in_view(view, [np.rint(np.linalg.solve(xy_to_ras, [*point, 1])[:2]) for point in points_ras])


def click_in_3d(point_lps):
    view = slicer.app.layoutManager().threeDWidget(0).threeDView()
    view.forceRender()
    renderer = view.renderWindow().GetRenderers().GetFirstRenderer()
    renderer.SetWorldPoint(*np.multiply(point_lps, LPS_TO_RAS), 1)
    renderer.WorldToDisplay()
    drag_in_view(view, [np.rint(renderer.GetDisplayPoint()[:2])])


def resize_window(width, height):
    window = slicer.util.mainWindow()
    window.showNormal()
    window.resize(width, height)
    process_events()


def activate_window():
    """Shortcuts work only in the active window."""
    window = slicer.util.mainWindow()
    window.activateWindow()
    wait_until(lambda: window.isActiveWindow)


def require_on_screen(*widgets):
    """Assert that each widget is wholly visible without scrolling."""
    process_events()
    for widget in widgets:
        visible_size = widget.visibleRegion().boundingRect().size()
        assert widget.visible and visible_size == widget.size, f"{widget.name or widget.text} is not wholly on screen"


def save_screenshot(name, widget=None):
    """Save `widget`, by default the main window without its status bar, for the manual."""
    for _ in range(5):  # Each level of nested layouts takes one pass.
        process_events()
    slicer.util.forceRenderAllViews()
    window = slicer.util.mainWindow()
    pixmap = widget.grab() if widget else window.grab(qt.QRect(0, 0, window.width, window.statusBar().y))
    assert pixmap.save(str(SCREENSHOT_DIRECTORY / f"{name}.png"))
