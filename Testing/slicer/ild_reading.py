"""Drives the ILD Classifier's panel as a radiologist would."""

import numpy as np
from harness.pythonqt import unwrap_value
from PySide6 import QtWidgets

LPS_TO_RAS = np.array([-1, -1, 1])


class Radiologist:
    def __init__(self, app):
        self.app = app
        self.open_module()

    def open_module(self):
        self.panel = self.app.open_module("ILDClassifier").panel

    @property
    def ui(self):
        """The current tab's form."""
        return self.panel.currentTab.ui

    @property
    def status(self):
        return self.panel.header.statusLabel.text

    @property
    def collection(self):
        return self.panel.study.collection

    @property
    def session(self):
        return self.panel.sceneExam.session

    def open_tab(self, title):
        self.app.click_tab(self.panel.tabBar, [tab.title for tab in self.panel.tabs].index(title))

    def click_and_wait(self, button, *dialog_answers):
        """Click a button, answer its dialogs, and wait for the job that it starts."""
        self.app.dialogs.answers += dialog_answers
        self.app.click_widget(button)
        self.app.wait_until(lambda: self.panel.job is None)
        assert not self.app.dialogs.answers, self.status

    def create_collection(self, path):
        self.open_tab("Place")
        self.click_and_wait(self.panel.ui.newButton, path)

    def enter_reader(self, name, tab="Label"):
        self.open_tab(tab)
        self.app.type_text(self.panel.ui.readerEdit, name)

    def press_keys(self, keys):
        for key in keys:
            self.app.press_key(key)

    def label_rois(self, keys_by_id):
        """Press each pending ROI's key, in the queue's order."""
        while roi := self.panel.currentTab.queue.current:
            self.app.press_key(keys_by_id[roi.id])

    def expand_section(self, section):
        if section.collapsed:
            self.app.click_widget(unwrap_value(section)._bar)

    def paint_stroke(self, start_lps, end_lps, view="Red"):
        self.app.drag_mouse(np.multiply(start_lps, LPS_TO_RAS), np.multiply(end_lps, LPS_TO_RAS), view)

    def read_roi_image(self):
        """Return the grey values of the magnified ROI's 30 × 30 pixels."""
        image = unwrap_value(self.ui.pictureLabel).pixmap().toImage()
        positions = range(image.width() // 2 - 58, image.width() // 2 + 60, 4)
        return np.array([[image.pixelColor(x, y).blue() for x in positions] for y in positions])

    def click_points(self, *points_lps, view="Red"):
        """Press N, click each point, and press N again. Returns the LPS of the screen pixels that were hit."""
        self.app.views[view].setFocus()
        self.app.press_key("N")
        self.app.wait_until(lambda: self.panel.job is None)
        hits_lps = [self.app.click_at(point * LPS_TO_RAS, view) * LPS_TO_RAS for point in points_lps]
        self.last_status = self.status
        self.app.press_key("N")
        return hits_lps

    def get_roi_centres(self):
        """Return the world RAS of each displayed ROI's centre."""
        return {key: np.array(node.GetCenterWorld()) for key, node in self.panel.roiMarkups.nodes.items()}

    def list_visible_texts(self):
        texts = []
        for widget in self.app.panel.findChildren(QtWidgets.QWidget):
            if widget.isVisible() and isinstance(widget, QtWidgets.QLabel | QtWidgets.QAbstractButton):
                texts.append(widget.text())
            elif widget.isVisible() and isinstance(widget, QtWidgets.QTableWidget):
                texts += [cell for row in read_cells(widget) for cell in row]
        return texts


def read_cells(table):
    table = unwrap_value(table)
    items = [[table.item(row, column) for column in range(table.columnCount())] for row in range(table.rowCount())]
    return [[item.text() if item else "" for item in row] for row in items]
