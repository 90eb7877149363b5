"""The package as a whole: its start-up, its wheel and its recipes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pooch
import pytest
import torch
from simulated_gpu import simulate_gpu

import lungcad_core as lc

ROOT = Path(lc.__file__).parent.parent


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True, **options
    ).stdout


@pytest.mark.parametrize("arguments", ["--help", "models", "nodule --help"])
def test_light_commands_do_not_import_torch(arguments):
    code = f"import sys; from lungcad_core.cli import main; main({arguments.split()}, standalone_mode=False)"
    assert run_python("-c", code + "; print('torch' in sys.modules)", cwd=ROOT).endswith("False\n")


def test_every_public_name_resolves():
    assert all(getattr(lc, name) for name in lc.__all__)


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(ROOT / "lungcad_core", source / "lungcad_core", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    options = ("--no-deps", "--no-build-isolation", "--offline", "--no-cache", "--python", sys.executable)
    run_python("-m", "uv", "pip", "install", *options, "--target", site, source)
    environment = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run_python("-c", "import lungcad_core; print(lungcad_core.__file__)", **environment)
    result = json.loads(run_python("-m", "lungcad_core", "demo", "--phantom", "--json", **environment))
    assert len(result["nodules"]) == 2 and result["patterns"]["percent"]["honeycombing"] > 0.5
    assert "Lung patterns" in (tmp_path / "lungcad-demo/report.html").read_text(encoding="utf-8")


def test_a_wrong_download_is_refused_and_not_kept(tmp_path, monkeypatch, lungcad):
    monkeypatch.setenv("LUNGCAD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", lambda _, url, file, *more: Path(file).write_text("Log in"))
    assert "--phantom" in lungcad("demo", "--out", tmp_path / "out", fails=True)
    assert not list(tmp_path.rglob("*.*"))


@pytest.fixture(scope="module")
def little_data(data, tmp_path_factory):
    """A few patients of each set, in the same layout."""
    directory = tmp_path_factory.mktemp("data")
    for name in ("scans/gapped/LIDC-IDRI-0004.nii.gz", "patterns/emphysema.npz"):
        (directory / name).parent.mkdir(parents=True)
        shutil.copyfile(data / name, directory / name)
    return directory


def test_the_starter_recipe_gives_a_scored_model_that_loads(little_data, tmp_path, lungcad):
    options = "--out", tmp_path / "mine.safetensors", "--effort", 0.0002, "--json"
    with simulate_gpu():
        card = lungcad("train", "starter", little_data, *options)
    assert card["figures"] and all(figure["baseline"] is not None for figure in card["figures"])
    assert lc.load_model(tmp_path / "mine.safetensors").card.version == card["version"]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.safetensors"]


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="no GPU")
def test_the_gpu_agrees_with_the_cpu(phantom):
    maps = [lc.map_patterns(phantom.scan, device=device) for device in ("cpu", "auto")]
    assert maps[0].percent == pytest.approx(maps[1].percent, abs=0.2)
    models = [lc.load_model("nodule", device=device) for device in ("cpu", "auto")]
    first, second = (lc.assess_nodule(phantom.scan, phantom.nodules_lps[0], model) for model in models)
    assert (first.suspicion, first.volume_mm3) == pytest.approx((second.suspicion, second.volume_mm3), rel=0.01)
