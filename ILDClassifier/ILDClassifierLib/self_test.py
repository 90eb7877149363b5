"""The check that "Reload and Test" runs. It needs no download."""

import tempfile
import time
import unittest
from pathlib import Path

import numpy as np
import slicer

import lungcad_core as lc
from lungcad_core.samples import phantom
from lungcad_slicer.ct import addVolume

from .panel import ILDPanel


def checkPanel(test: unittest.TestCase, panel: ILDPanel) -> None:
    """Take the phantom from proposed ROIs to a consensus, then map it and compare with the Python package."""
    scan = phantom().scan
    previousPath = panel.study.collection and panel.study.collection.path
    addVolume(scan, "Phantom")
    panel.enter()
    with tempfile.TemporaryDirectory() as directory:
        try:
            panel.setCollection(lc.RoiCollection.open(Path(directory, "test.lungcad"), create=True))
            _checkLabelling(test, panel)
        finally:
            panel.setCollection(lc.RoiCollection.open(previousPath) if previousPath else None)

    tab = panel.classifyTab
    panel.openTab(tab)
    tab.ui.mapButton.click()
    _waitForJob(panel)
    assert tab.exam and tab.exam.patterns, panel.header.statusLabel.text
    expected = lc.map_patterns(scan, model=tab.modelChooser.current)
    test.assertGreater(np.mean(tab.exam.patterns.labels == expected.labels), 0.999)
    test.assertAlmostEqual(float(tab.ui.mapTable.item(0, 1).text()), expected.percent["normal"], delta=0.6)


def _waitForJob(panel: ILDPanel) -> None:
    while panel.job:
        time.sleep(0.02)
        slicer.app.processEvents()


def _checkLabelling(test: unittest.TestCase, panel: ILDPanel) -> None:
    panel.openTab(panel.placeTab)
    panel.placeTab.ui.proposalBox.currentIndex = 0
    panel.placeTab.ui.proposeButton.click()
    _waitForJob(panel)
    collection = panel.placeTab.collection
    rois = collection.rois()
    test.assertGreater(len(rois), 2, panel.header.statusLabel.text)
    test.assertEqual(len(panel.roiMarkups.nodes), len(rois))
    panel.openTab(panel.labelTab)
    for reader, firstAnswer in (("A", "normal"), ("B", "emphysema")):
        panel.setReader(reader)
        for _ in rois:
            panel.labelTab.answerButtons[firstAnswer if panel.labelTab.queue.current == rois[0] else "normal"].click()
    panel.openTab(panel.consensusTab)
    panel.setReader("A")
    test.assertEqual(panel.consensusTab.ui.opinionsLabel.text, "A: Normal  ·  B: Emphysema")
    panel.consensusTab.answerButtons["normal"].click()
    test.assertEqual(collection.consensus(), {roi.id: "normal" for roi in rois})
