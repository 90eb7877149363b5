"""A reader at the Nodule Classifier, for tests."""

import json

import numpy as np
import qt
import slicer

from lungcad_slicer import segments

TO_RAS = np.array([-1, -1, 1])


class Reader:
    def __init__(self, app):
        self.app = app
        self.open_panel()

    def open_panel(self):
        self.panel = self.app.open_module("NoduleClassifier").panel
        self.ui = self.panel.ui

    @property
    def exam(self):
        return self.panel.sceneExam

    @property
    def status(self):
        return self.panel.header.statusLabel.text

    @property
    def rows(self):
        """Of each row its number, size, type and suspicion."""
        return [[row[name] for name in ("No.", "mm", "Type", "Suspicion")] for row in self.cells]

    @property
    def cells(self):
        """Each row by the columns' headings."""
        table = self.ui.findingTable
        headings = [table.horizontalHeaderItem(column).text() for column in range(table.columnCount)]
        return [
            {name: table.item(row, column).text() for column, name in enumerate(headings)}
            for row in range(table.rowCount)
        ]

    @property
    def nodules(self):
        return [record.nodule for record in self.exam.session.state.listed_records]

    def click_nodules(self, *points_ras, view="Red"):
        """Press N, click each point, and press N again. Returns the LPS of the pixels that were hit."""
        self.app.views[view].setFocus()
        self.app.press_key("N")
        points_lps = [self.app.click_at(point, view) * TO_RAS for point in points_ras]
        self.last_status = self.status
        self.app.press_key("N")
        return points_lps

    def analyse_exam(self):
        self.app.click_widget(self.ui.analyseButton)
        self.app.wait_until(lambda: self.panel.job is None)

    def copy_report(self):
        """Press C, and return what can then be pasted."""
        qt.QApplication.clipboard().clear()
        self.app.press_key("C")
        return qt.QApplication.clipboard().text()

    @property
    def tab_title(self):
        return self.panel.tabBar.tabText(self.panel.tabBar.currentIndex)

    def open_tab(self, title):
        tabs = self.panel.tabBar
        self.app.click_tab(tabs, [tabs.tabText(index) for index in range(tabs.count)].index(title))

    def compare_with(self, name):
        self.app.select_item(self.ui.priorSelector, name)
        self.app.click_widget(self.ui.compareButton)
        self.app.wait_until(lambda: self.panel.job is None)

    def export_exam(self, parent_directory):
        """Export into a new directory in `parent`, and return its result.json."""
        self.app.dialogs.answers.append(parent_directory)
        self.app.click_widget(self.ui.exportButton)
        return json.loads(max(parent_directory.glob("lungcad-nodules-*/result.json")).read_bytes())

    def get_marker_ras(self, index):
        """Of the listed nodule at `index`, in order of creation."""
        return np.array(self.exam.nodes.getNode("markers").GetNthControlPointPositionWorld(index))

    def read_segment(self, index):
        """The mask of the listed nodule at `index`, through Slicer's own export."""
        key = self.exam.session.state.listed_records[index].key
        outlines_node = self.exam.nodes.getNode("outlines")
        return slicer.util.arrayFromSegmentBinaryLabelmap(outlines_node, key, self.exam.ct.volume) > 0

    def paint_segment(self, key, mask, role="outlines"):
        """Replace a segment through the call that Segment Editor's effects use."""
        brush_node = segments.addSegmentation(self.exam.ct, "Brush")
        box = tuple(slice(0, length) for length in mask.shape)
        labelmap = segments.putSegment(self.exam.ct, brush_node, "brush", box, mask).GetRepresentation(
            segments.LABELMAP
        )
        logic = slicer.modules.segmentations.logic()
        assert logic.SetBinaryLabelmapToSegment(labelmap, self.exam.nodes.getNode(role), key)
        slicer.mrmlScene.RemoveNode(brush_node)
        self.app.process_events()

    def reopen_scene(self, path, volume_name="Chest"):
        self.app.save_scene(path)
        self.app.close_scene()
        self.app.load_scene(path)
        self.app.select_item(self.panel.header.volumeSelector, volume_name)

    def read_column(self, heading):
        return [row[heading] for row in self.cells]


def count_coloured_pixels(view):
    """How many of a view's pixels are not grey."""
    return int((np.ptp(view.render_pixels(), axis=2) > 40).sum())


def list_scene_nodes():
    """What a saved scene would hold of markups, segmentations and results."""
    kinds = ("vtkMRMLMarkupsNode", "vtkMRMLMarkupsDisplayNode", "vtkMRMLSegmentationNode", "vtkMRMLScriptedModuleNode")
    return {node.GetID() for kind in kinds for node in slicer.util.getNodesByClass(kind) if not node.GetSingletonTag()}


def apply_transform(volume, shift_ras, linear=((1, 0, 0), (0, 1, 0), (0, 0, 1))):
    """Put a volume under a new transform, and return that."""
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = shift_ras
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    transform.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(matrix))
    volume.SetAndObserveTransformNodeID(transform.GetID())
    return transform
