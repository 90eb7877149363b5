"""Deferring calls until the scene is in a consistent state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import qt
import slicer


class Deferred:
    """A call that runs once, however often it was asked for, when the current event and any scene batch are over.

    MRML announces changes while it is still making them: a volume has no voxels yet when it is added, and a point
    cannot be removed while it is being placed. The call also waits for modal dialogs: Slicer's Loading dialog processes
    events before a volume has its final display node.
    """

    isPaused = False

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._isSuppressed = False
        self._timer = qt.QTimer()
        self._timer.setSingleShot(True)
        self._timer.connect("timeout()", self._runWhenReady)

    def request(self, *_: Any) -> None:
        """Takes any arguments, so that it can be a slot or an observer."""
        if not self._isSuppressed:
            self._timer.start(0)

    @contextmanager
    def suppressRequests(self) -> Iterator[None]:
        """Ignore the requests that the owner's own changes cause."""
        wasSuppressed = self._isSuppressed
        self._isSuppressed = True
        try:
            yield
        finally:
            self._isSuppressed = wasSuppressed

    def close(self) -> None:
        self._timer.stop()
        self._timer.disconnect("timeout()", self._runWhenReady)

    def _runWhenReady(self) -> None:
        if Deferred.isPaused or slicer.mrmlScene.IsBatchProcessing() or qt.QApplication.activeModalWidget():
            self._timer.start(20)
        else:
            self._function()


def refreshScreen() -> None:
    """Process paint events, but no user input and no deferred call."""
    Deferred.isPaused = True
    try:
        slicer.app.processEvents(qt.QEventLoop.ExcludeUserInputEvents)
    finally:
        Deferred.isPaused = False
