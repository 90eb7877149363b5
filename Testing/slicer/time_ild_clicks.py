"""Time the ILD Classifier's responses on the sample CT: `python Testing/slicer/time_ild_clicks.py`.

Rendering the views is not counted.
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np

sys.path += map(str, [harness.ROOT, *harness.list_module_directories()])


def print_median_time(name, *actions):
    durations = []
    for action in actions:
        start_times = np.array([time.perf_counter(), time.process_time()])
        action()
        durations.append([time.perf_counter(), time.process_time()] - start_times)
    wall_ms, cpu_ms = (1000 * statistics.median(column) for column in zip(*durations, strict=True))
    print(f"{name:40}{wall_ms:8.0f} ms{cpu_ms:8.0f} ms of CPU")


def time_responses(app, directory):
    from ild_reading import LPS_TO_RAS, Radiologist

    user = Radiologist(app)
    user.click_and_wait(user.panel.header.sampleButton)
    clicks = [partial(app.click_at, np.array([-50, 20, height]) * LPS_TO_RAS) for height in range(-160, -80, 5)]
    strokes = [partial(user.paint_stroke, (-50, 20, height), (-80, 20, height)) for height in range(-160, -80, 20)]
    print_median_time("Map the lungs, in the worker process", partial(user.click_and_wait, user.ui.mapButton))
    print_median_time("Load the model, once", partial(app.press_key, "N"))
    print_median_time("Click for probabilities", *clicks)
    print_median_time("Start the brush, once for each map", partial(app.press_key, "E"))
    print_median_time("A stroke of 30 mm", *strokes)
    print_median_time("Undo a stroke", *[partial(app.press_key, "Z")] * len(strokes))
    app.select_item(user.ui.brushBox, "Reticular")
    print_median_time("Repaint a pattern along 30 mm", *strokes)
    user.create_collection(directory / "site")
    user.collection.one_per_lobe = False
    app.press_key("N")
    print_median_time("Place an ROI", *clicks)
    user.enter_reader("A")
    answers = [partial(app.press_key, "1")] * (len(clicks) // 2 - 1)
    print_median_time("Label, and show the next ROI", *answers)
    app.close_scene()
    print_median_time("The same, from the stored slices", *answers)


if __name__ == "__main__":
    with (
        harness.get_application().run_session(harness.list_module_directories()) as application,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        time_responses(application, Path(temporary_directory))
