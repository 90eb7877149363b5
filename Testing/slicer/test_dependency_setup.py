"""First use. pip itself is never run: these check what Slicer's installers are asked for, and what the user sees."""

import importlib.metadata
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import harness
import pytest
import slicer
from harness.pythonqt import unwrap_value
from packaging.requirements import Requirement

from lungcad_slicer import dependencies


@pytest.fixture
def torch_extension(monkeypatch):
    asked = []

    class PyTorchUtilsLogic:
        def installTorch(self, askConfirmation=False, forceComputationBackend=None, torchVersionRequirement=None):
            asked.append(torchVersionRequirement)
            slicer.packaging.absent.discard("torch")

    monkeypatch.setitem(sys.modules, "PyTorchUtils", SimpleNamespace(PyTorchUtilsLogic=PyTorchUtilsLogic))
    return asked


@pytest.fixture
def widget(app):
    slicer.packaging.absent = {"torch", "scikit-learn"}
    return app.open_module("NoduleClassifier")


def press_install(app, widget, agree=True):
    app.dialogs.answers.append(agree)
    app.click_widget(widget.installer.button)
    return widget.installer.label.text


def test_the_requirements_are_those_of_the_package():
    listed = re.search(r"^dependencies = \[(.*?)^\]", (harness.ROOT / "pyproject.toml").read_text(), re.S | re.M)
    assert sorted(dependencies.REQUIREMENTS) == sorted(re.findall(r'"(.+?)"', listed[1]))


def test_one_button_installs_what_is_missing_and_opens_the_panel(app, widget, torch_extension):
    assert widget.panel is None
    assert "scikit-learn, torch." in widget.installer.label.text
    assert not slicer.packaging.installs
    press_install(app, widget)
    ((requirements, pins),) = slicer.packaging.installs
    assert (torch_extension, requirements) == ([">=2.2"], ["scikit-learn>=1.10"])
    for name in ("numpy", "scipy", "pydicom", "pillow", "simpleitk", "vtk"):
        assert f"{name}=={importlib.metadata.version(name)}" in map(str.lower, pins)
    assert widget.panel.entered and widget.panel.widget.visible and not widget.installer.widget.visible


def test_declining_installs_nothing_and_can_be_reconsidered(app, widget, torch_extension):
    assert "Nothing was installed" in press_install(app, widget, agree=False)
    assert not torch_extension and not slicer.packaging.installs
    press_install(app, widget)
    assert widget.panel


def test_a_failure_says_what_to_do_and_can_be_retried(app, widget, torch_extension):
    slicer.packaging.failure = subprocess.CalledProcessError(1, "pip install")
    assert "internet connection" in press_install(app, widget)
    slicer.packaging.failure = None
    press_install(app, widget)
    assert widget.panel and len(torch_extension) == 1


def test_a_missing_pytorch_extension_is_named(app, widget):
    assert "Install the PyTorch extension" in press_install(app, widget)
    assert not slicer.packaging.installs


def test_on_a_mac_numpy_is_replaced_after_saying_so_and_stays_replaced(app, widget, torch_extension, monkeypatch):
    monkeypatch.setattr(dependencies, "MAC_NUMPY", "numpy<99")
    check_requirement = slicer.packaging.pip_check

    def check_as_on_mac(requirement):
        """Installing PyTorch also installs numpy 1."""
        return bool(torch_extension) if requirement == "numpy<99" else check_requirement(requirement)

    monkeypatch.setattr(slicer.packaging, "pip_check", check_as_on_mac)
    press_install(app, widget)
    ((requirements, constraints),) = slicer.packaging.installs
    assert "replace Slicer's numpy" in app.dialogs.shown[0] and requirements == ["scikit-learn>=1.10"]
    assert [line for line in constraints if line.startswith("numpy")] == ["numpy<99"]


def test_the_packages_that_slicer_bundles_meet_the_requirements_and_are_pinned():
    bundled = map(Requirement, (harness.TESTING / "slicer/constraints.txt").read_text().splitlines()[1:])
    versions = {requirement.name.lower(): str(requirement.specifier).removeprefix("==") for requirement in bundled}
    assert versions.keys() <= dependencies.BUNDLED
    for requirement in map(Requirement, dependencies.REQUIREMENTS):
        if version := versions.get(requirement.name.lower()):
            assert version in requirement.specifier, requirement


def test_an_old_slicer_is_told_so(app, monkeypatch):
    monkeypatch.setitem(vars(unwrap_value(slicer.app)), "_minorVersion", 10)
    monkeypatch.delitem(sys.modules, "slicer.packaging")
    widget = app.open_module("NoduleClassifier")
    assert "Slicer 5.12 or newer" in widget.installer.label.text and not widget.installer.button.visible


def test_training_survives_in_a_process_that_has_drawn_with_opengl():
    """Without the guard in learning/devices.py, Mesa's LLVM and triton's end this in a segmentation fault."""
    code = (
        "import harness, lungcad_core.learning.devices; harness.get_application(); import torch;"
        "weight = torch.ones(1, requires_grad=True); weight.sum().backward(); torch.optim.SGD([weight], 1).step();"
        "print(weight.item())"
    )
    paths = os.pathsep.join(map(str, [harness.ROOT, harness.TESTING / "slicer"]))
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"0.0"), done.stderr
