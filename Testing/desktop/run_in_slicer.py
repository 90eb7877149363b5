"""The script that `python run.py test-slicer PATH_TO_SLICER` runs inside desktop Slicer.

It runs both modules' self-tests and the workflows, and exits with 1 on a failure, a traceback or a critical message.
"""

import logging
import re
import sys
import tempfile
import traceback
from pathlib import Path

import slicer
import vtk

MODULE_NAMES = ("NoduleClassifier", "ILDClassifier")
END_MARKER = "LungCAD's workflows have ended."
PLANTED_TEXT = "planted by LungCAD's test"
ERROR_PATTERN = re.compile(
    r"^\[(?:ERROR|CRITICAL|FATAL)\]\[(?:Qt|VTK|ITK|Python)\].*|^.*Traceback \(most recent.*", re.M
)
"""Slicer logs all of standard error as critical, including warnings, so from there only a traceback counts."""


def find_log_errors(log_text):
    """The lines of Slicer's log file that fail the run."""
    errors = ERROR_PATTERN.findall(log_text)
    if END_MARKER not in log_text:
        errors.append("Slicer wrote no complete log, so its messages could not be checked.")
    return errors


def read_log(log_path):
    for _ in range(3):  # Log entries arrive through queued connections.
        slicer.app.processEvents()
    return log_path.read_text(errors="replace")


def plant_errors():
    """Log one message from each source that `ERROR_PATTERN` must detect."""
    logging.error(PLANTED_TEXT)
    vtk.vtkOutputWindow.GetInstance().DisplayErrorText(f"{PLANTED_TEXT}\n")
    slicer.qMRMLSegmentSelectorWidget().setSelectedSegmentIDs([])  # Qt logs this misuse as critical.
    print(f"Traceback (most recent call last): {PLANTED_TEXT}", file=sys.stderr, flush=True)


def check_detection(log_path):
    """Raise unless planted errors reach the log and are found. Returns the length of the log so far."""
    print("The next four errors are planted, to check that errors are detected.", flush=True)
    plant_errors()
    log_text = read_log(log_path)
    sources = {re.match(r"\[\w+\]\[(\w+)\]", line)[1] for line in ERROR_PATTERN.findall(log_text)}
    assert sources >= {"Python", "VTK", "Qt", "Stream"}, f"Only the errors planted in {sources} were detected."
    return len(log_text)


def run_workflows(directory):
    sys.path.insert(0, str(Path(__file__).parent))
    import exam_workflow
    import ild_workflow
    import reading_workflow
    from driver import open_panel

    for name in MODULE_NAMES:
        open_panel(name)
        test = getattr(sys.modules[name], f"{name}Test")()
        test.setUp()
        test.test_phantom()
    slicer.mrmlScene.Clear(0)
    exam_workflow.analyse_scan()
    reading_workflow.check_small_screen()
    reading_workflow.check_keys()
    exam_workflow.show_3d_view()
    reading_workflow.pick_finding_in_3d()
    exam_workflow.review_and_compare(directory / "scene.mrb")
    slicer.mrmlScene.Clear(0)
    ild_workflow.place_rois(directory)
    ild_workflow.label_and_settle()
    ild_workflow.train_model()
    ild_workflow.map_and_repaint(directory)
    slicer.mrmlScene.Clear(0)


def main():
    directory = Path(tempfile.mkdtemp(prefix="lungcad-test-", dir=slicer.app.temporaryPath))
    log_path = directory / "slicer.log"
    log_path.touch()
    log_model = slicer.app.errorLogModel()
    log_model.filePath = str(log_path)
    log_model.fileLoggingEnabled = True
    errors = []
    start_offset = 0
    try:
        start_offset = check_detection(log_path)
        run_workflows(directory)
    except Exception:
        errors.append(traceback.format_exc())
    logging.warning(END_MARKER)
    errors += find_log_errors(read_log(log_path)[start_offset:])
    print(*errors, f"{'FAILED' if errors else 'Passed'}. The log is {log_path}", sep="\n")
    slicer.util.exit(1 if errors else 0)


if __name__ == "__main__":
    main()
