"""The test behind "Reload and Test". It needs no download."""

import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path

import numpy as np
import slicer

import lungcad_core as lc
from lungcad_core.reporting.outputs import write_exam
from lungcad_core.samples import phantom
from lungcad_slicer import segments
from lungcad_slicer.ct import addVolume
from lungcad_slicer.finding_table import SIZE

from .panel import NodulePanel

TIMEOUT_S = 300


def checkPanel(test: unittest.TestCase, panel: NodulePanel) -> None:
    """Place a point on each of the phantom's nodules as a click does, and compare with the Python package."""
    chest = phantom()
    addVolume(chest.scan, "Phantom")
    panel.enter()
    exam = panel.sceneExam
    assert exam is not None, panel.header.statusLabel.text
    panel.ui.addButton.click()
    pointsNode = slicer.mrmlScene.GetNodeByID(slicer.app.applicationLogic().GetSelectionNode().GetActivePlaceNodeID())
    for pointLps in chest.nodules_lps:
        pointsNode.AddControlPointWorld(exam.ct.convertLpsToWorld(pointLps))
    waitUntil(lambda: pointsNode.GetNumberOfDefinedControlPoints() == 0)
    panel.ui.addButton.click()

    test.assertEqual(panel.ui.findingTable.rowCount, len(chest.nodules_lps), panel.header.statusLabel.text)
    for pointLps, (key, record) in zip(chest.nodules_lps, exam.session.records.items(), strict=True):
        expected = lc.assess_nodule(chest.scan, pointLps, exam.session.models.nodule)
        test.assertAlmostEqual(record.nodule.suspicion, expected.suspicion, places=3)
        sizeText = panel.ui.findingTable.item(list(exam.rows).index(key), SIZE).text()
        test.assertEqual(sizeText, f"{expected.mean_diameter_mm:.1f}")
        drawnMask = segments.getSegmentMask(exam.ct, exam.nodes.getNode("outlines"), key)
        test.assertTrue(np.array_equal(drawnMask, expected.mask_on(chest.scan)))
    with tempfile.TemporaryDirectory() as directory:
        write_exam(exam.session.exam, directory)
        test.assertTrue(Path(directory, "report.html").is_file())


def waitUntil(condition: Callable[[], bool]) -> None:
    """Process events until `condition()` is true. Raises TimeoutError after `TIMEOUT_S`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after {TIMEOUT_S} s.")
        time.sleep(0.02)
        slicer.app.processEvents()
