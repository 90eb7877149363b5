"""Long work in a child process, with progress and cancel.

A thread would not do: Slicer holds Python's interpreter lock while it waits for the user. One process stays
between jobs, with its libraries and models loaded.
"""

import json
import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.progress import Progress
from lungcad_slicer import worker
from lungcad_slicer.device import getSelectedDevice

POLL_MS = 15


def _readEnvironment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("LUNGCAD", "PYTHON", "CUDA"))}


class _Worker:
    """A child process that does one job after another."""

    idle: "_Worker | None" = None

    def __init__(self, *arguments: str) -> None:
        self._environment = _readEnvironment()
        self._startTime = time.monotonic()
        self._log = tempfile.TemporaryFile(dir=slicer.app.temporaryPath)  # noqa: SIM115
        self.process = subprocess.Popen(
            [shutil.which("PythonSlicer") or "PythonSlicer", "-m", worker.__name__, *arguments],
            bufsize=0,
            cwd=Path(__file__).parents[1],  # the child does not inherit sys.path
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    @classmethod
    def acquireWorker(cls, *arguments: str) -> "_Worker":
        """The idle worker, if it is running and its environment variables are unchanged; else a new one."""
        idleWorker = cls.idle
        cls.idle = None
        if idleWorker and idleWorker.process.poll() is None and idleWorker._environment == _readEnvironment():
            return idleWorker
        if idleWorker:
            idleWorker.stopProcess()
        return cls(*arguments)

    def sendJob(self, directory: Path) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{json.dumps(str(directory))}\n".encode())

    def releaseWorker(self) -> None:
        """Keep this worker for the next job. Of two idle workers the older stays, since it has loaded the models."""
        idleWorker = _Worker.idle
        if self.process.poll() is not None or (idleWorker and idleWorker._startTime < self._startTime):
            self.stopProcess()
            return
        if idleWorker:
            idleWorker.stopProcess()
        _Worker.idle = self

    def readLog(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def stopProcess(self) -> None:
        """Killing the process would stop only Slicer's launcher. The worker ends itself once its input is closed."""
        assert self.process.stdin
        self.process.stdin.close()
        self._log.close()
        if self.process.poll() is None:
            qt.QTimer.singleShot(POLL_MS, self.stopProcess)


def startWorker() -> None:
    """Start a process that loads the libraries and models, so that the first job need not wait for that."""
    with suppress(OSError):  # The first job will say so.
        _Worker.acquireWorker(getSelectedDevice()).releaseWorker()


class Job:
    """Calls `function`, named as "package.module:name", with `arguments` and `progress=` in another Python.

    Arguments and the result are JSON values, numpy arrays and `Scan`s, nested freely. An argument named `models`
    holds `ExamStore.modelChoices`, and arrives as the worker's `ModelSet`. Unless the job is cancelled,
    exactly one of `onDone(result)` and `onFailed(message)` follows, on the GUI thread.
    """

    def __init__(
        self,
        function: str,
        arguments: dict[str, Any],
        onProgress: Progress,
        onDone: Callable[[Any], None],
        onFailed: Callable[[str], None],
    ) -> None:
        self._onProgress = onProgress
        self._onDone = onDone
        self._onFailed = onFailed
        self._lastProgress: tuple[float, str] | None = None
        self._directory = Path(tempfile.mkdtemp(prefix="lungcad-job-", dir=slicer.app.temporaryPath))
        try:
            worker.save_payload(self._directory / worker.REQUEST, {"function": function, "arguments": arguments})
            (self._directory / worker.PROGRESS).touch()
            self._worker = _Worker.acquireWorker()
            self._worker.sendJob(self._directory)
        except OSError as error:
            shutil.rmtree(self._directory, ignore_errors=True)
            raise LungCADError(_("The work could not be started."), detail=error) from error
        self.running = True
        self._timer = qt.QTimer()
        self._timer.connect("timeout()", self._pollWorker)
        self._timer.start(POLL_MS)

    def cancel(self) -> None:
        """Stop the work, and call nothing more."""
        if self.running:
            self._stopPolling()
            self._cancelRequest()

    def _stopPolling(self) -> None:
        self.running = False
        self._timer.stop()
        self._timer.disconnect("timeout()", self._pollWorker)

    def _hasEnded(self) -> bool:
        return self._worker.process.poll() is not None or (self._directory / worker.OUTCOME).exists()

    def _cancelRequest(self) -> None:
        """The worker stops once its request is gone. Windows keeps a file that is open, so try until it has stopped."""
        if self._hasEnded():
            shutil.rmtree(self._directory, ignore_errors=True)
            self._worker.releaseWorker()
            return
        for file in self._directory.glob(f"{Path(worker.REQUEST).stem}*"):
            with suppress(OSError):
                file.unlink()
        qt.QTimer.singleShot(POLL_MS, self._cancelRequest)

    def _pollWorker(self) -> None:
        if not self._hasEnded():
            if (update := worker.read_last_progress(self._directory)) and update != self._lastProgress:
                self._lastProgress = update
                self._onProgress(*update)
            return
        self._stopPolling()
        outcomePath = self._directory / worker.OUTCOME
        outcome = dict[str, Any]()
        try:
            if outcomePath.exists():
                outcome = worker.load_payload(outcomePath)
            else:
                logging.error(self._worker.readLog())
        finally:
            shutil.rmtree(self._directory, ignore_errors=True)
            (self._worker.stopProcess if outcome.get("must_restart") else self._worker.releaseWorker)()
        if "result" in outcome:
            self._onDone(outcome["result"])
        else:
            crashMessage = _("The work stopped unexpectedly (exit code {code}). View > Error Log has the details.")
            self._onFailed(outcome.get("error") or crashMessage.format(code=self._worker.process.returncode))
