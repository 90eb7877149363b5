"""Progress callbacks. To cancel the work, raise from the callback."""

from collections.abc import Callable

Progress = Callable[[float, str], None]
"""Called with the fraction done, from 0 to 1, and a description of the current step."""


def ignore_progress(fraction: float, message: str) -> None:
    """Ignore progress."""


def scale_progress(progress: Progress, start: float, stop: float) -> Progress:
    """Return the callback for a stage that spans the fractions `start` to `stop` of `progress`."""
    return lambda fraction, message: progress(start + fraction * (stop - start), message)
