"""One exam through both modules, with only Slicer's own API, so that it runs in desktop Slicer and in the harness."""

from pathlib import Path

import qt
import slicer
from driver import open_panel, wait_until

SCAN_PATH = Path(__file__).parents[1] / "released" / "scan.nrrd"


def copy_report(panel):
    qt.QApplication.clipboard().clear()
    panel.copyReportText()
    return qt.QApplication.clipboard().text()


def analyse_scan():
    """Load the scan while a panel is open, and press Analyse. Returns the text that both modules copy."""
    panel = open_panel("NoduleClassifier")
    volume = slicer.util.loadVolume(str(SCAN_PATH), {"name": "Chest", "singleFile": True})
    wait_until(lambda: panel.ct)
    assert volume.GetDisplayNode().GetWindow() == 1500
    panel.ui.analyseButton.click()
    wait_until(lambda: panel.job is None)
    assert panel.sceneExam.session.patterns and panel.sceneExam.rows, panel.header.statusLabel.text
    text = copy_report(panel)
    assert text == copy_report(open_panel("ILDClassifier"))
    return text


def show_3d_view():
    """Switch to the reading layout, and wait for the surface of each finding."""
    panel = open_panel("NoduleClassifier")
    panel.header.layoutButton.click()
    wait_until(lambda: panel.sceneExam.surfaceNodes.keys() >= panel.sceneExam.rows.keys())


def review_and_compare(scene_path):
    """Review the findings, compare with a copy of the scan, and reopen the saved scene."""
    panel = open_panel("NoduleClassifier")
    ui = panel.ui
    volume = panel.ct.volume
    for button in (ui.mipButton, ui.mipButton, panel.header.windowButton, ui.rejectButton, ui.undoButton):
        button.click()
    prior_volume = slicer.util.loadVolume(str(SCAN_PATH), {"name": "Prior", "singleFile": True, "show": False})
    slicer.util.setSliceViewerLayers(background=volume)
    wait_until(lambda: panel.ct and panel.ct.volume is volume)
    ui.priorSelector.setCurrentNode(prior_volume)
    ui.compareButton.click()
    wait_until(lambda: panel.job is None)
    assert panel.priorTab.views.isActive, panel.header.statusLabel.text
    for _ in range(2 * len(panel.sceneExam.rows)):
        if panel.sceneExam.unreviewedKeys:
            ui.acceptButton.click()
    assert not panel.sceneExam.unreviewedKeys
    ui.copyButton.click()
    text = copy_report(panel)

    assert slicer.mrmlScene.WriteToMRB(str(scene_path))
    slicer.mrmlScene.Clear(0)
    assert slicer.mrmlScene.ReadFromMRB(str(scene_path), False)
    wait_until(lambda: panel.ct and panel.ct.volume.GetName() == "Chest")
    assert copy_report(panel) == text
    for node in slicer.util.getNodesByClass("vtkMRMLSegmentationNode"):
        segment_ids = node.GetSegmentation().GetSegmentIDs()
        assert all(map(node.GetDisplayNode().GetSegmentVisibility, segment_ids)), node.GetName()
