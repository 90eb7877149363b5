"""The quality flags at the top of a panel, and the background job that finds the lungs for them."""

from collections.abc import Callable
from typing import Any

import qt
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.exam.jobs import apply_job_result, create_job
from lungcad_core.imaging.description import Flag
from lungcad_slicer import jobs
from lungcad_slicer.exam_store import ExamStore
from lungcad_slicer.scene_exam import SceneExam

DELAY_MS = 500
"""A CT must stay open for this long before the job starts, so that browsing volumes starts none."""
RUN_STAGE = "lungcad_core.exam.jobs:run_job"
MAX_HEIGHT = 52
"""In pixels. More flags scroll, so that the panel's primary action stays on screen."""


class QualityBanner:
    """Shows the image's flags at once, and the rest when the session's "anatomy" stage has run in the background.

    `onEnded` is called when that stage has succeeded or failed.
    """

    def __init__(self, header: Any, store: ExamStore, onEnded: Callable[[], None]) -> None:
        self._header = header
        self._store = store
        self._onEnded = onEnded
        self._exam: SceneExam | None = None
        self._job: jobs.Job | None = None
        self._errorMessage = ""
        self._timer = qt.QTimer()
        self._timer.setSingleShot(True)
        self._timer.connect("timeout()", self._startJob)
        self.showFlags()

    @property
    def done(self) -> bool:
        return bool(self._exam and self._exam.session.inspection)

    @property
    def isRunning(self) -> bool:
        return bool(self._job and self._job.running)

    @property
    def flags(self) -> tuple[Flag, ...]:
        if self._exam is None:
            return ()
        imageFlags = () if self.done else self._exam.ct.pictureFlags
        return tuple(dict.fromkeys((*imageFlags, *self._exam.session.exam.quality)))

    def checkExam(self, exam: SceneExam | None) -> None:
        self.stopJob()
        self._exam = exam
        self._errorMessage = ""
        if exam and not self.done:
            self._timer.start(DELAY_MS)
        self.showFlags()

    def startNow(self) -> None:
        """Start the job without the delay, unless it is running."""
        if not self.isRunning:
            self._timer.stop()
            self._startJob()

    def cancel(self) -> None:
        """As the panel's job, only the wait is cancelled: the flags are needed regardless."""

    def stopJob(self) -> None:
        self._timer.stop()
        if self._job:
            self._job.cancel()

    def close(self) -> None:
        self.stopJob()
        self._timer.disconnect("timeout()", self._startJob)

    def showFlags(self) -> None:
        header = self._header
        text = "\n".join(f"⚠ {flag.message}" for flag in self.flags)
        if text != header.qualityLabel.text:
            header.qualityLabel.text = text
            textHeight = header.qualityLabel.heightForWidth(max(header.statusLabel.width, 300))
            header.qualityArea.setFixedHeight(min(max(textHeight, 0), MAX_HEIGHT))
        header.qualityArea.visible = bool(text)
        header.checkLabel.text = "" if self.done or not self._exam else self._errorMessage or _("Checking the lungs…")

    def _startJob(self) -> None:
        if not (self._exam and self._exam.isCurrent()):
            return
        if self.done:
            self._onEnded()
            return
        arguments = {"request": create_job(self._exam.session, "anatomy"), "models": self._store.modelChoices}
        try:
            self._job = jobs.Job(RUN_STAGE, arguments, lambda *_: None, self._onDone, self._onFailed)
        except LungCADError as error:
            self._onFailed(str(error))

    def _onDone(self, result: dict[str, Any]) -> None:
        if self._exam and self._exam.isCurrent():
            apply_job_result(self._exam.session, result)
        self.showFlags()
        self._onEnded()

    def _onFailed(self, message: str) -> None:
        self._errorMessage = _("The lungs could not be checked. {cause}").format(cause=message)
        self.showFlags()
        self._onEnded()
