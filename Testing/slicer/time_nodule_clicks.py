"""Time from a mouse click to the filled card: `python Testing/slicer/time_nodule_clicks.py DICOM_DIRECTORY L,P,S...`.

The model is loaded beforehand. Drawing the views, which Slicer does on the graphics card, is not counted. The panel's
share is all but `assess_nodule`.
"""

import sys
import time

import harness
import numpy as np

sys.path.insert(0, str(harness.ROOT))

with harness.get_application().run_session(harness.list_module_directories()) as app:
    from nodule_reading import TO_RAS, Reader

    from lungcad_core.exam import session_nodules

    assess = session_nodules.assess_nodule
    cpu_times_s = []

    def time_assessment(*arguments):
        start = time.process_time()
        nodule = assess(*arguments)
        cpu_times_s.append(time.process_time() - start)
        return nodule

    session_nodules.assess_nodule = time_assessment
    reader = Reader(app)
    app.load_dicom(sys.argv[1])
    for run in ("first", "later"):
        app.click_widget(reader.ui.addButton)
        for point in sys.argv[2:]:
            ras = np.array(point.split(","), float) * TO_RAS
            app.views["Red"].node.JumpSliceByOffsetting(*ras)
            wall = time.perf_counter()
            cpu = time.process_time()
            app.click_at(ras)
            wall = time.perf_counter() - wall
            cpu = time.process_time() - cpu
            times = (
                f"{1000 * wall:.0f} ms ({1000 * cpu:.0f} ms of CPU, {1000 * (cpu - cpu_times_s[-1]):.0f} the panel's)"
            )
            print(f"{run}: {times} for {reader.rows[-1][1]} mm")
        app.click_widget(reader.ui.addButton)
        while reader.rows:
            app.click_widget(reader.ui.deleteButton)
