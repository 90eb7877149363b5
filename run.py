"""Sets up what LungCAD needs inside this directory, with any Python 3.9 or newer, and runs it.

python run.py demo              or any other `lungcad` command
python run.py test [OPTIONS]    every test; pytest takes the options
python run.py test-slicer PATH  both modules' workflows in the desktop Slicer at PATH
python run.py lint              ruff, mypy and import-linter
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVS = ROOT / ".envs"
PYTHON = (ROOT / ".python-version").read_text().strip()
SLICER_PYTHON = "3.12"
NO_TESTS = 5  # pytest's exit code when it selects none
FETCH_PYTHON = """
import asyncio, sys, rattler
packages = rattler.solve(["conda-forge"], sys.argv[2:], virtual_packages=rattler.VirtualPackage.detect())
asyncio.run(rattler.install(asyncio.run(packages), sys.argv[1], show_progress=False))
"""


def get_python_path(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT, stdout=sys.stderr)


def ensure_tool(requirement: str) -> Path:
    """The Python of a small environment that holds only this package."""
    directory = ENVS / requirement.partition(">")[0]
    if not (directory / "ready").exists():
        venv.create(directory, clear=True, symlinks=os.name != "nt", with_pip=True)
        run_command(get_python_path(directory), "-m", "pip", "install", "--quiet", requirement)
        (directory / "ready").touch()
    return get_python_path(directory)


def find_interpreter(uv: list, version: str) -> Path:
    """This machine's Python of that version, or else one from conda-forge."""
    process = subprocess.run([*uv, "python", "find", "--system", "--no-project", version], capture_output=True)
    if not process.returncode:
        return Path(os.fsdecode(process.stdout.strip()))
    print(f"Fetching Python {version} from conda-forge", file=sys.stderr)
    directory = ENVS / f"python{version}"
    run_command(ensure_tool("py-rattler>=0.30"), "-c", FETCH_PYTHON, directory, f"python {version}.*", "python-gil")
    return directory / ("python.exe" if os.name == "nt" else "bin/python")


def ensure_environment(directory: Path, version: str, project: str, *options: object) -> Path:
    """The Python of an environment with `project` installed. Once it is complete, this needs no network."""
    uv = [ensure_tool("uv>=0.14"), "-m", "uv"]
    if not get_python_path(directory).exists():
        run_command(*uv, "venv", "--allow-existing", "--python", find_interpreter(uv, version), directory)
    run_command(*uv, "pip", "install", "--python", directory, "--editable", project, *options)
    return get_python_path(directory)


def run_tests(options: list) -> int:
    """The Slicer modules' tests run on Slicer's version of Python, and all others on the project's."""
    bundled_versions = ("--constraint", ROOT / "Testing/slicer/constraints.txt")
    slicer_python = ensure_environment(ENVS / "slicer", SLICER_PYTHON, ".[test,harness]", *bundled_versions)
    suites = {
        ensure_environment(ROOT / ".venv", PYTHON, ".[fast,test]"): "--ignore=Testing/slicer",
        slicer_python: "--override-ini=testpaths=Testing/slicer",
    }
    pytest = ["-m", "pytest", "--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile", "--no-loadscope-reorder"]
    env = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", **os.environ}  # One core a worker, and one order of tests.
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process that a test starts would compile torch anew.
    codes = {
        subprocess.call([python, *pytest, suite_option, *options], cwd=ROOT, env=env)
        for python, suite_option in suites.items()
    }
    return int(codes - {NO_TESTS} != {0})


def run_desktop_tests(path: Path) -> int:
    """`path` is Slicer's launcher, its installation directory, or Slicer.app."""
    candidates = (path, path / "Slicer", path / "Slicer.exe", path / "Contents/MacOS/Slicer")
    launcher = next((candidate for candidate in candidates if candidate.is_file()), None)
    if launcher is None:
        sys.exit(f"There is no Slicer at {path}. Give its launcher, or the directory that it is installed in.")
    module_options = ["--additional-module-paths", ROOT / "NoduleClassifier", ROOT / "ILDClassifier"]
    script_options = ["--python-script", ROOT / "Testing/desktop/run_in_slicer.py"]
    command = [launcher.resolve(), "--no-splash", "--testing", *module_options, *script_options]
    return subprocess.call(list(map(str, command)))


def main(arguments: list) -> int:
    if arguments[:1] == ["test"]:
        return run_tests(arguments[1:])
    if arguments[:1] == ["test-slicer"]:
        if len(arguments) != 2:
            sys.exit("Usage: python run.py test-slicer PATH_TO_SLICER")
        return run_desktop_tests(Path(arguments[1]))
    if arguments == ["lint"]:
        tools = ensure_environment(ROOT / ".venv", PYTHON, ".[dev]").parent
        for name, *options in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]):
            run_command(tools / name, *options)
        os.environ["PYTHONPATH"] = os.pathsep.join(["ILDClassifier", "NoduleClassifier"])
        run_command(tools / "lint-imports", ".ci/panels.toml")
        return 0
    return subprocess.call([ensure_environment(ROOT / ".venv", PYTHON, "."), "-m", "lungcad_core", *arguments])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
    except subprocess.CalledProcessError as error:
        sys.exit(f"This step failed, for the reason above: {' '.join(map(str, error.cmd))}")
