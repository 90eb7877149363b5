"""The errors that a user can cause. Each message names the cause and the remedy."""

import os


class LungCADError(Exception):
    """A problem with the input, the settings or the machine that the user can correct.

    `message` names no file, so it may go into results that are shared. The `path` in question, and a `detail` such as
    a library's error text, may identify a patient: only `str(error)`, for the user's own screen, shows them.
    """

    def __init__(self, message: str, path: os.PathLike[str] | str | None = None, detail: object = "") -> None:
        super().__init__(message)
        self.message = message
        self.path = path
        self.detail = str(detail)

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"{self.path}: {self.message}" if self.path else self.message, self.detail]))


class NoNoduleError(LungCADError):
    """The point is inside the scan, but not in a nodule."""


class NoLungError(LungCADError):
    """The scan shows no lung."""
