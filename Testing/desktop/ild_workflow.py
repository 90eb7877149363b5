"""The ILD Classifier in desktop Slicer, from placing ROIs to a repainted map by the site's own model."""

from dataclasses import replace

import slicer
from driver import (
    answer_file_dialog,
    click_and_wait,
    drag_in_slice,
    open_panel,
    press_keys,
    process_events,
    require_on_screen,
    select_item,
    wait_until,
)

LUNG_POINT_LPS = (100, 130, 160)


def list_data_tree_names():
    """The names that the Data module's tree shows."""
    tree = slicer.util.findChild(slicer.util.getModule("Data").widgetRepresentation(), "SubjectHierarchyTreeView")
    model = tree.sortFilterProxyModel()
    root = model.index(0, 0)
    return {model.data(model.index(row, 0, root)) for row in range(model.rowCount(root))}


def enter_reader(panel, tab, name):
    panel.openTab(tab)
    panel.ui.readerEdit.text = name
    panel.ui.readerEdit.editingFinished()
    panel.ui.readerEdit.returnPressed()
    process_events()


def place_rois(directory):
    """Place five ROIs on each of two generated patients, one of them by a click."""
    from lungcad_core.samples import phantom
    from lungcad_slicer.ct import addVolume

    panel = open_panel("ILDClassifier")
    slicer.app.layoutManager().setLayout(slicer.vtkMRMLLayoutNode.SlicerLayoutOneUpRedSliceView)
    panel.openTab(panel.placeTab)
    answer_file_dialog(directory / "site")
    click_and_wait(panel, panel.ui.newButton)
    scan = phantom().scan
    for offset_hu in (0, 1):
        volume = addVolume(replace(scan, hu=scan.hu + offset_hu), "Phantom")
        wait_until(lambda volume=volume: panel.ct and panel.ct.volume is volume)
        click_and_wait(panel, panel.placeTab.ui.placeButton)
        drag_in_slice(LUNG_POINT_LPS)
        press_keys("N")
        assert len(panel.study.collection.rois(panel.ct.scan)) == 1, panel.header.statusLabel.text
        click_and_wait(panel, panel.placeTab.ui.proposeButton)
    require_on_screen(panel.placeTab.ui.proposeButton, panel.placeTab.ui.lobeTable)


def label_and_settle():
    """Two readers label by key, and differ on one ROI."""
    panel = open_panel("ILDClassifier")
    roi_ids = [roi.id for roi in panel.study.collection.rois()]
    tab = panel.labelTab
    for reader, first_key in (("A", "1"), ("B", "2")):
        enter_reader(panel, tab, reader)
        require_on_screen(*tab.answerButtons.values(), tab.ui.undoButton, tab.ui.pictureLabel)
        for _ in roi_ids:
            index = roi_ids.index(tab.queue.current.id)
            press_keys("15"[index % 2] if index else first_key)
        assert len(panel.study.collection.labels(reader)) == len(roi_ids), panel.header.statusLabel.text
    enter_reader(panel, panel.consensusTab, "A")
    require_on_screen(*panel.consensusTab.answerButtons.values(), panel.consensusTab.ui.opinionsLabel)
    press_keys("1")
    assert len(panel.study.collection.consensus()) == len(roi_ids)


def train_model():
    from ILDClassifierLib import train_tab

    train_tab.EFFORT = 0.002
    panel = open_panel("ILDClassifier")
    tab = panel.trainTab
    panel.openTab(tab)
    click_and_wait(panel, tab.ui.trainButton)
    assert tab.modelPath and tab.modelPath.is_file(), panel.header.statusLabel.text
    tab.ui.detailsSection.collapsed = False
    process_events()
    click_and_wait(panel, tab.ui.useButton if tab.ui.useButton.visible else tab.ui.classifyButton)


def map_and_repaint(directory):
    from lungcad_core.patterns import HONEYCOMBING

    panel = open_panel("ILDClassifier")
    tab = panel.classifyTab
    click_and_wait(panel, tab.ui.mapButton)
    session = panel.sceneExam.session
    assert session.patterns.model["name"] == panel.trainTab.modelPath.stem
    for shown_tab in (panel.placeTab, tab):
        panel.openTab(shown_tab)
        assert ("Lung patterns" in list_data_tree_names()) == (not shown_tab.isBlind)
    press_keys("E")
    select_item(tab.ui.brushBox, "Honeycombing")
    drag_in_slice(LUNG_POINT_LPS, (100, 110, 160))
    press_keys("E")
    assert (session.patterns.labels[session.patterns.repainted] == HONEYCOMBING).sum() > 100
    answer_file_dialog(directory)
    click_and_wait(panel, tab.ui.exportButton)
    assert (directory / "lungcad-ild-1/report.html").is_file(), panel.header.statusLabel.text
    panel.setCollection(None)
