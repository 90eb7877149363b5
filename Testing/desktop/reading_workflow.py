"""What only desktop Slicer can show of reading an exam: real views, shortcuts, window layout and the Data tree."""

import numpy as np
import slicer
from driver import click_in_3d, open_panel, press_keys, require_on_screen, resize_window

SMALL_WINDOW_SIZE = (1366, 700)
"""The client area of a maximised window on a 1366 x 768 screen, less the title bar and the task bar."""


def check_small_screen():
    """With an analysed exam, the primary action and what each key answers are visible without scrolling."""
    resize_window(*SMALL_WINDOW_SIZE)
    slicer.util.selectModule("Data")
    summary = open_panel("ILDClassifier").classifyTab.summary
    require_on_screen(summary.analyseButton, summary.copyButton)
    panel = open_panel("NoduleClassifier")
    ui = panel.ui
    panel.showFinding(next(key for key, row in panel.sceneExam.rows.items() if row.record))
    require_on_screen(ui.analyseButton, ui.findingTable, ui.acceptButton, ui.suspicionLabel)
    press_keys("C")
    require_on_screen(ui.categoryLabel, ui.copyButton)


def check_keys():
    panel = open_panel("NoduleClassifier")
    display_node = panel.ct.volume.GetDisplayNode()
    for expected_window in (400, 1500):
        press_keys("W")
        assert display_node.GetWindow() == expected_window
    press_keys("M")
    assert slicer.mrmlScene.GetSingletonNode("Red", "vtkMRMLSliceNode").GetSlabReconstructionThickness() == 10
    press_keys("M")


def pick_finding_in_3d():
    exam = open_panel("NoduleClassifier").sceneExam
    rows = [row for row in exam.rows.values() if row.record and row.key != exam.selectedKey]
    front_row = min(rows, key=lambda row: row.positionLps[1])
    click_in_3d(np.asarray(front_row.record.measured.centre_lps))
    assert exam.selectedKey == front_row.key
