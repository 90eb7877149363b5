"""Runs jobs in the tests' process, whose models are loaded and whose networks' results are cached."""

import functools
import tempfile
from pathlib import Path

import qt

from lungcad_core.errors import LungCADError
from lungcad_slicer import worker
from lungcad_slicer.exam_store import getExamStore


class InProcessJob:
    """Replaces `jobs.Job`. It runs when events are next processed, and serializes its request and result."""

    requests = []  # noqa: RUF012
    is_paused = False
    """While a test sets this, jobs stay running."""

    def __init__(self, function, arguments, on_progress, on_done, on_failed):
        self.running = True
        self.requests.append({"function": function, "arguments": arguments})
        qt.QTimer.singleShot(0, functools.partial(self.run_request, self.requests[-1], on_done, on_failed))

    def cancel(self):
        self.running = False

    def run_request(self, request, on_done, on_failed):
        if not self.running:
            return
        if self.is_paused:
            qt.QTimer.singleShot(10, functools.partial(self.run_request, request, on_done, on_failed))
            return
        self.running = False
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, worker.OUTCOME)
            worker.save_payload(path.with_name(worker.REQUEST), request)
            request = worker.load_payload(path.with_name(worker.REQUEST))
            try:
                worker.save_payload(path, worker.call_function(request, getExamStore().modelProvider, lambda *_: None))
            except LungCADError as error:
                on_failed(str(error))
                return
            result = worker.load_payload(path)
        on_done(result)
