"""Retakes the manual's screenshots inside desktop Slicer. It downloads the sample CT once.

Slicer --testing --additional-module-paths NoduleClassifier ILDClassifier --python-script THIS_FILE
"""

import sys
import tempfile
from pathlib import Path

import slicer

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[1] / "core")]

import driver
import ild_screenshots
import nodule_screenshots

WINDOW_SIZE = (1280, 840)

driver.resize_window(*WINDOW_SIZE)
nodule_screenshots.capture_analysis()
ild_screenshots.capture_classify_tab()
nodule_screenshots.capture_comparison()
nodule_screenshots.capture_guidelines()
slicer.mrmlScene.Clear(0)
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
    ild_screenshots.capture_place_tab(Path(directory))
    ild_screenshots.capture_reading_tabs()
    ild_screenshots.capture_train_tab()
slicer.util.exit()
