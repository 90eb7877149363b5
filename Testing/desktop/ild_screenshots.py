"""The pictures of the ILD tutorial, for `take_screenshots.py`.

The two readers are scripted. To provide counts and training data, the collection is filled with simulated ROIs, which
both label correctly except for one in eight. Training uses a small effort.
"""

import shutil

import numpy as np
import slicer
from driver import (
    answer_file_dialog,
    click_and_wait,
    drag_in_slice,
    open_panel,
    press_keys,
    save_screenshot,
    select_item,
    wait_until,
)
from ild_workflow import enter_reader


def add_simulated_rois(collection):
    import lungcad_core as lc
    from lungcad_core.ild.simulated_rois import simulated_rois
    from lungcad_core.patterns import PATTERNS

    examples = simulated_rois(120)
    rng = np.random.default_rng(0)
    with collection.transaction():
        for index, label in enumerate(examples.labels):
            scan = lc.Scan.from_array(examples.context[index], (*examples.pixel_mm[index], 1))
            point_lps = scan.point_at([0, 48, 48])
            roi_id = collection.add(scan, point_lps, "", examples.patients[index], examples.scanners[index])
            collection.label(roi_id, "Reader A", label)
            second_label = PATTERNS[PATTERNS.index(label) - 2] if rng.random() < 1 / 8 else label
            collection.label(roi_id, "Reader B", second_label)


def copy_sample_scans(directory):
    """Write the sample, and two copies of it that are never opened."""
    from lungcad_core.samples import demo_scan_path

    directory.mkdir()
    for name in ("LIDC-IDRI-0001", "case-02", "case-03"):
        shutil.copy(demo_scan_path(), directory / f"{name}.nii.gz")
    return directory


def capture_classify_tab():
    """Show the exam that is open."""
    panel = open_panel("ILDClassifier")
    slicer.util.resetSliceViews()
    panel.ct.jumpTo(panel.sceneExam.selectedRow.positionLps)
    save_screenshot("ild-classify")
    press_keys("E")
    select_item(panel.classifyTab.ui.brushBox, "Ground glass")
    drag_in_slice((-45, 75, -120), (-58, 78, -120), (-72, 80, -120))
    save_screenshot("ild-brush")
    press_keys("ZE")


def capture_place_tab(directory):
    panel = open_panel("ILDClassifier")
    tab = panel.placeTab
    panel.openTab(tab)
    answer_file_dialog(directory / "site")
    click_and_wait(panel, panel.ui.newButton)
    add_simulated_rois(panel.study.collection)
    answer_file_dialog(copy_sample_scans(directory / "scans"))
    click_and_wait(panel, tab.ui.folderButton)
    click_and_wait(panel, tab.ui.nextButton)
    wait_until(lambda: panel.ct)
    tab.ui.progressSection.collapsed = False
    click_and_wait(panel, tab.ui.placeButton)
    drag_in_slice((-93, -5, -120))
    press_keys("N")
    click_and_wait(panel, tab.ui.proposeButton)
    tab.ui.lobeTable.cellClicked(next(row for row, (_, roi) in enumerate(tab.rows) if roi and roi.flags), 0)
    save_screenshot("ild-place")


def capture_reading_tabs():
    panel = open_panel("ILDClassifier")
    enter_reader(panel, panel.labelTab, "Reader A")
    press_keys("11")
    save_screenshot("ild-label")
    press_keys("111")
    enter_reader(panel, panel.labelTab, "Reader B")
    press_keys("11511")

    slicer.mrmlScene.Clear(0)  # Consensus is shown from the stored slices.
    tab = panel.consensusTab
    enter_reader(panel, tab, "Reader A")
    true_labels = panel.study.collection.labels("Reader A")
    while not tab.queue.current.lobe:
        tab.answerButtons[true_labels[tab.queue.current.id]].click()
    save_screenshot("ild-consensus")
    press_keys("1")
    save_screenshot("ild-agreement", panel.widget)


def capture_train_tab():
    from ILDClassifierLib import train_tab

    train_tab.EFFORT = 0.01
    panel = open_panel("ILDClassifier")
    panel.openTab(panel.trainTab)
    click_and_wait(panel, panel.trainTab.ui.trainButton)
    save_screenshot("ild-train", panel.widget)
