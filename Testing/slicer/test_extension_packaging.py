"""The extension as its CMake files install it, and as a source checkout. It covers every module directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import harness
import pytest
import slicer

MODULES = harness.list_module_directories()
NAMES = [directory.name for directory in MODULES]
HERE = Path(__file__).parent


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def list_files(directory):
    paths = (file for file in directory.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(directory) for file in paths if not file.name.startswith(".")}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if not shutil.which("cmake"):
        pytest.skip("Needs CMake: apt-get install cmake g++ make")
    directory = tmp_path_factory.mktemp("build")
    run_command("cmake", "-S", harness.ROOT, "-B", directory, f"-DSlicer_DIR={HERE / 'cmake'}")
    run_command("cmake", "--install", directory, "--prefix", directory / "installed")
    return directory


@pytest.fixture(scope="module")
def installed(build):
    return build / "installed" / "qt-scripted-modules"


def test_every_file_is_installed_once(installed):
    expected = [file for directory in MODULES for file in list_files(directory) - {Path("CMakeLists.txt")}]
    for package in ("lungcad_core", "lungcad_slicer"):
        expected += [package / file for file in list_files(harness.ROOT / package)]
    assert sorted(list_files(installed)) == sorted(expected)
    assert Path("lungcad_core/weights/nodule.safetensors") in expected


def test_each_self_test_is_registered_with_ctest(build):
    listed = json.loads(run_command("ctest", "--show-only=json-v1", cwd=build))
    assert sorted(test["name"] for test in listed["tests"]) == [f"py_{name}" for name in NAMES]


def test_the_catalog_entry_agrees_with_cmake(build):
    entry = json.loads((harness.ROOT / "Resources/LungCAD.json").read_text())
    metadata = dict(line.split("=", 1) for line in (build / "metadata.txt").read_text().splitlines())
    assert all(metadata.values())
    assert entry["build_dependencies"] == [metadata["DEPENDS"]]
    assert entry["scm_url"].removesuffix(".git") == metadata["HOMEPAGE"]
    assert "scm_revision" not in entry, "With a revision, the catalog counts the whole git history against its 100 MB"
    for url in (metadata["ICONURL"], *metadata["SCREENSHOTURLS"].split()):
        assert url in (harness.ROOT / "CMakeLists.txt").read_text(), "The catalog does not expand variables"
        assert (harness.ROOT / url.partition("/raw/main/")[2]).is_file()


@pytest.mark.parametrize(
    "remote", ["git@host.test:team/SlicerLungCAD.git", "https://token@host.test/team/SlicerLungCAD/"]
)
def test_one_command_sets_every_url(tmp_path, remote):
    (tmp_path / "Resources").mkdir()
    for name in ("CMakeLists.txt", "Resources/LungCAD.json", "Resources/set_repository_url.py"):
        shutil.copy(harness.ROOT / name, tmp_path / name)
    run_command(sys.executable, tmp_path / "Resources/set_repository_url.py", remote)
    homepage = "https://host.test/team/SlicerLungCAD"
    assert json.loads((tmp_path / "Resources/LungCAD.json").read_text())["scm_url"] == f"{homepage}.git"
    cmake_text = (tmp_path / "CMakeLists.txt").read_text()
    assert cmake_text.count(homepage) == cmake_text.count("://") == 3


def run_python_for_json(*arguments, directory):
    """From a new process, to which only the harness is importable."""
    output = run_command(sys.executable, *arguments, cwd=directory, env=os.environ | {"PYTHONPATH": str(HERE)})
    return json.loads(output.splitlines()[-1])


def test_a_checkouts_modules_find_the_packages_beside_them(tmp_path):
    start = """
import json, sys, harness
with harness.get_application().run_session(sys.argv[1:]):
    import lungcad_core, lungcad_slicer
    print(json.dumps([lungcad_core.__file__, lungcad_slicer.__file__]))
"""
    files = run_python_for_json("-c", start, *MODULES, directory=tmp_path)
    assert [Path(file).parents[1] for file in files] == [harness.ROOT] * 2


def test_installed_modules_start_without_their_packages_and_pass_their_self_tests(installed, tmp_path):
    report = run_python_for_json("-m", "harness", installed, directory=tmp_path)
    assert report["tested"] == NAMES
    assert report["package_directories"] == [str(installed)] * 2
    unbundled = {"torch", "sklearn", "skimage", "safetensors", "matplotlib", "jinja2", "joblib", "click"}
    assert not unbundled & set(report["imported"])


@pytest.mark.parametrize("directory", MODULES, ids=NAMES)
def test_each_module_describes_itself_and_fits_the_panel(app, directory):
    module = slicer.util.getModule(directory.name)
    assert module.title and module.categories and module.contributors and module.acknowledgementText
    assert "not a medical device" in module.helpText
    assert (directory / f"Resources/Icons/{directory.name}.svg").is_file()
    # Slicer reads this file in the system's encoding when a checkout is dropped on its window.
    assert Path(module.path).read_bytes().isascii()
    app.open_module(directory.name)
    assert app.panel.widget().minimumSizeHint().width() <= 380
