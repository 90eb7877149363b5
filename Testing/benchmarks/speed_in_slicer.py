"""For speed.py, as speed_in_python.py but through the panels in the Slicer harness, without drawing the views."""

import json
import sys
from pathlib import Path

import numpy as np
from timing import timed

sys.path.insert(0, str(Path(__file__).parents[1] / "slicer"))

import harness

device, point, *directories = sys.argv[1:]


def run_empty_job(app, panel):
    """Meshing no masks costs only the round trip to the worker."""
    panel.startJob("lungcad_slicer.surfaces:extract_meshes", {"masks": {}}, lambda _: None)
    app.wait_until(lambda: panel.job is None)


def map_patterns(app, panel):
    panel.runStages(["patterns"])
    app.wait_until(lambda: panel.job is None)
    assert panel.sceneExam.session.patterns, panel.header.statusLabel.text


def measure_times(app, directory):
    app.load_dicom(directory)
    reader = Reader(app)
    ras = np.array(point.split(","), float) * TO_RAS
    seconds = {"empty job": timed(lambda: run_empty_job(app, reader.panel), 3)}
    app.views["Red"].node.JumpSliceByOffsetting(*ras)
    clicks = []
    for _ in range(4):
        app.click_widget(reader.ui.addButton)
        clicks.append(timed(lambda: app.click_at(ras)))
        app.click_widget(reader.ui.addButton)
        assert reader.nodules, reader.status
        app.click_widget(reader.ui.deleteButton)
    panel = app.open_module("ILDClassifier").panel
    for name in ("first map", "second map"):
        seconds[name] = timed(lambda: map_patterns(app, panel))
    app.close_scene()
    return seconds | {"click": float(np.median(clicks[1:]))}


with harness.get_application().run_session(harness.list_module_directories()) as app:
    from nodule_reading import TO_RAS, Reader

    from lungcad_slicer import quality
    from lungcad_slicer.device import chooseDevice

    chooseDevice(device)
    quality.DELAY_MS = 10**9  # The check in the background would share the cores with what is timed.
    for directory in directories:
        print(json.dumps(measure_times(app, directory)), flush=True)
