"""Finding out which Python packages Slicer lacks, and installing them when the user asks."""

import importlib.metadata
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import qt
import slicer
from packaging.requirements import Requirement
from slicer.i18n import tr as _

TORCH_VERSION = ">=2.2"
TORCH = f"torch{TORCH_VERSION}"
REQUIREMENTS = (
    "chardet>=7.4",
    "click>=8.5",
    "filelock>=4.8",
    "highdicom>=0.27",
    "jinja2>=3.1",
    "joblib>=1.6",
    "lazy-loader>=0.6",
    "matplotlib>=3.11",
    "nibabel>=5.4",
    "numpy>=1.26",
    "openpyxl>=3.1",
    "pillow>=12.2",
    "platformdirs>=4.16",
    "pooch>=1.9",
    "pydicom>=3.0",
    "safetensors>=0.8",
    "scikit-image>=0.26",
    "scikit-learn>=1.10",
    "scipy>=1.17",
    "SimpleITK>=2.5",
    TORCH,
    "tqdm>=4.70",
)
# The last torch built for Intel Macs, which is what Slicer runs as on every Mac, cannot use numpy 2.
MAC_NUMPY = 'numpy<2; sys_platform == "darwin" and platform_machine == "x86_64"'
BUNDLED = {"chardet", "highdicom", "numpy", "pillow", "pydicom", "scipy", "simpleitk", "vtk"}


def listMissingRequirements() -> list[str]:
    """The requirements that are not met. Imports none of them."""
    from slicer.packaging import pip_check

    return [requirement for requirement in (*REQUIREMENTS, MAC_NUMPY) if not pip_check(requirement)]


def findBlockingProblem() -> str:
    """A message for a problem that installing packages would not solve, or an empty string."""
    if (slicer.app.majorVersion, slicer.app.minorVersion) < (5, 12):
        return _("LungCAD needs Slicer 5.12 or newer, from download.slicer.org.")
    if importlib.metadata.version("numpy").partition(".")[0] != np.__version__.partition(".")[0]:
        return _("Restart Slicer to finish the installation.")
    return ""


def isReady() -> bool:
    return not findBlockingProblem() and not listMissingRequirements()


def installRequirements(requirements: list[str]) -> None:
    """Install torch through the PyTorch extension, and the rest with pip, held to Slicer's own packages."""
    from slicer.packaging import pip_ensure

    if TORCH in requirements:
        try:
            from PyTorchUtils import PyTorchUtilsLogic
        except ImportError:
            raise RuntimeError(
                _("Install the PyTorch extension (View > Extensions Manager) and restart Slicer.")
            ) from None
        PyTorchUtilsLogic().installTorch(askConfirmation=False, torchVersionRequirement=TORCH_VERSION)

    pinnedNames = BUNDLED - {"numpy"} if MAC_NUMPY in requirements else BUNDLED
    pins = {
        f"{distribution.name}=={distribution.version}"
        for distribution in importlib.metadata.distributions()
        if _isNamedIn(distribution, pinnedNames)
    }
    # pip_ensure drops a requirement that is met, as this one is once PyTorch is installed. A constraint reaches pip.
    pins.add(MAC_NUMPY)
    with tempfile.TemporaryDirectory() as directory:
        constraints = Path(directory, "constraints.txt")
        constraints.write_text("\n".join(sorted(pins)))
        pipRequirements = [requirement for requirement in requirements if requirement != TORCH]
        pip_ensure(pipRequirements, constraints, prompt_install=False, requester="LungCAD")
    importlib.invalidate_caches()


def _isNamedIn(distribution: importlib.metadata.Distribution, names: set[str]) -> bool:
    return (distribution.name or "").lower() in names  # an interrupted pip leaves nameless directories behind


class InstallPanel:
    """Is shown instead of a module's panel until its packages are installed, then calls `onReady`."""

    def __init__(self, onReady: Callable[[], None]) -> None:
        self._onReady = onReady
        self.label = qt.QLabel()
        self.label.wordWrap = True
        self.label.textFormat = qt.Qt.PlainText
        self.button = qt.QPushButton(_("Install"))
        self.button.connect("clicked()", self._onInstall)
        self.widget = qt.QWidget()
        layout = qt.QVBoxLayout(self.widget)
        layout.addWidget(self.label)
        layout.addWidget(self.button)
        layout.addStretch(1)

    def updateState(self, note: str = "") -> None:
        if isReady():
            from lungcad_slicer.jobs import startWorker  # only now can it be imported

            startWorker()
            self._onReady()
            return
        problem = findBlockingProblem()
        self.button.visible = not problem
        self.label.text = problem or f"{self._formatMissingPackages()}\n\n{note}".strip()

    def close(self) -> None:
        self.button.disconnect("clicked()", self._onInstall)
        self.widget.hide()

    def _formatMissingPackages(self) -> str:
        names = ", ".join(Requirement(requirement).name for requirement in listMissingRequirements())
        return _("Before its first use, LungCAD needs these Python packages: {names}.").format(names=names)

    def _onInstall(self) -> None:
        requirements = listMissingRequirements()
        question = [
            self._formatMissingPackages(),
            _("Download them now? This takes a few minutes, and sends none of your data."),
        ]
        if MAC_NUMPY in requirements:
            question.append(_("PyTorch on macOS needs numpy 1, which will replace Slicer's numpy 2."))
        if not slicer.util.confirmOkCancelDisplay("\n\n".join(question), "LungCAD"):
            self.updateState(_("Nothing was installed."))
            return
        self.label.text = _("Installing. PyTorch is large, and can take several minutes…")
        self.button.enabled = False
        note = _("They are still missing. View > Error Log has the details.")
        try:
            with slicer.util.WaitCursor():
                installRequirements(requirements)
        except RuntimeError as error:
            note = str(error)
        except Exception:  # pip and the PyTorch extension fail in ways of their own
            logging.exception("LungCAD could not install its packages")
            note = _(
                "The installation failed. Check the internet connection and the free disk space, then try again. "
                "View > Error Log has the details."
            )
        self.button.enabled = True
        self.updateState(note)
