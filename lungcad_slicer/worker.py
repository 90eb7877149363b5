"""The child's side of a `Job`, and the files that the two processes exchange. Runs without the Slicer application.

Each line on standard input names the directory of a job. The process ends when that input does, as when Slicer ends.
"""

import dataclasses
import gc
import json
import multiprocessing
import os
import pkgutil
import queue
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, NoReturn

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.scan import Scan, ScanDetails
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.progress import Progress

REQUEST = "request.json"
OUTCOME = "outcome.json"
PROGRESS = "progress.jsonl"
GRACE_SECONDS = 1.0
"""A cancelled job stops at its next report of progress. If that takes longer than this, the process ends."""
GPU_FAULT = re.compile(r"\b(CUDA|cuDNN|CUBLAS\w*|MPS)\b")
"""torch 2.2 raises a plain RuntimeError for a GPU that is full, too old or without its driver."""


@contextmanager
def translate_gpu_errors() -> Iterator[None]:
    """Make a GPU's failure, also where it lies behind another error, one that the user can act on."""
    try:
        yield
    except (RuntimeError, LungCADError) as error:
        fault = error.__cause__ or error
        if not (isinstance(fault, RuntimeError) and GPU_FAULT.search(str(fault))):
            raise
        problem = "The GPU could not do this work. Choose CPU under Settings at the top of the panel, and try again."
        raise LungCADError(problem, detail=str(fault).partition("\n")[0]) from error


class ModelProvider:
    """Keeps one `ModelSet` for a process, and reloads only the models whose choice changes."""

    def __init__(self) -> None:
        self._choices = {"device": "auto"}
        self._models = ModelSet()

    def get_models(self, choices: dict[str, str]) -> ModelSet:
        """`choices` has the `device`, and a shipped name or a path for each role that the user can choose."""
        if choices["device"] != self._choices["device"]:
            self._choices = {"device": choices["device"]}
            self._models = ModelSet(choices["device"])
        if changes := {role: source for role, source in choices.items() if source != self._choices.get(role)}:
            self._models = self._models.with_models(**changes)
            self._choices |= changes
        return self._models


def call_function(request: dict[str, Any], model_provider: ModelProvider, progress: Progress) -> Any:
    """Call the request's `function` with its `arguments`, of which `models` becomes a `ModelSet`."""
    arguments = dict(request["arguments"])
    if "models" in arguments:
        arguments["models"] = model_provider.get_models(arguments["models"])
    return pkgutil.resolve_name(request["function"])(**arguments, progress=progress)


def save_payload(path: Path, content: Any) -> None:
    """Write `content` as JSON, with each array in a file beside it."""
    file_names: dict[int, str] = {}  # By the array's identity, since a result may hold one array twice.

    def encode_value(value: Any) -> Any:
        if isinstance(value, Scan):
            return {"$scan": {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}}
        if isinstance(value, ScanDetails):
            return {"$details": vars(value)}
        if isinstance(value, np.ndarray):
            if id(value) not in file_names:
                file_names[id(value)] = f"{path.stem}-{len(file_names)}.npy"
                np.save(path.with_name(file_names[id(value)]), value, allow_pickle=False)
            return {"$array": file_names[id(value)]}
        return value.item() if isinstance(value, np.generic) else os.fspath(value)

    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(content, default=encode_value))
    partial_path.replace(path)


def load_payload(path: Path) -> Any:
    """What `save_payload` wrote. Arrays are memory-mapped, and copied from their files only where they change."""
    mmap_mode: Literal["c"] | None = None if os.name == "nt" else "c"  # Windows cannot delete a file that is mapped.

    def decode_value(value: dict[str, Any]) -> Any:
        match value:
            case {"$scan": fields}:
                return Scan(**fields)
            case {"$details": fields}:
                return ScanDetails(**fields | {"files": tuple(map(Path, fields["files"]))})
            case {"$array": name}:
                return np.asarray(np.load(path.with_name(name), mmap_mode, allow_pickle=False))
        return value

    return json.loads(path.read_text(), object_hook=decode_value)


def read_last_progress(directory: Path) -> tuple[float, str] | None:
    """The fraction and message of the last whole line that the worker has written."""
    lines = (directory / PROGRESS).read_text().split("\n")[:-1]
    return tuple(json.loads(lines[-1])) if lines else None


class _Cancelled(BaseException):
    """Not an `Exception`, which the job's function might catch."""


def _exit_process() -> NoReturn:
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)


def _read_requests(stream: IO[bytes], directories: queue.SimpleQueue[Path]) -> None:
    directory = None
    for line in stream:
        directories.put(directory := Path(json.loads(line)))
    if directory:  # It holds a patient's scan, and Slicer may have crashed.
        shutil.rmtree(directory, ignore_errors=True)
    _exit_process()


def _exit_if_cancel_times_out(directory: Path, ended: threading.Event) -> None:
    while (directory / REQUEST).exists():
        if ended.wait(0.05):
            return
    if not ended.wait(GRACE_SECONDS):
        _exit_process()


def _compute_outcome(directory: Path, model_provider: ModelProvider) -> dict[str, Any]:
    def report_progress(fraction: float, message: str) -> None:
        if not (directory / REQUEST).exists():
            raise _Cancelled
        with (directory / PROGRESS).open("a") as file:
            print(json.dumps([float(fraction), message]), file=file)

    try:
        request = load_payload(directory / REQUEST)
        with translate_gpu_errors():
            return {"result": call_function(request, model_provider, report_progress)}
    except LungCADError as error:
        # A GPU that has failed may stay unusable for as long as the process lives.
        return {"error": str(error), "must_restart": isinstance(error.__cause__, RuntimeError)}
    except (_Cancelled, OSError):
        if (directory / REQUEST).exists():
            raise
        return {}


def _run_job(directory: Path, model_provider: ModelProvider) -> None:
    ended = threading.Event()
    threading.Thread(target=_exit_if_cancel_times_out, args=[directory, ended], daemon=True).start()
    outcome = _compute_outcome(directory, model_provider)
    ended.set()
    save_payload(directory / OUTCOME, outcome if (directory / REQUEST).exists() else {})


def _preload_models(model_provider: ModelProvider, device: str) -> None:
    with suppress(LungCADError):  # The job that needs the model reports the error.
        pkgutil.resolve_name("lungcad_core.exam.jobs")
        model_provider.get_models({"device": device, "nodule": "nodule", "pattern": "ild"}).load_all()
    gc.freeze()  # or each collection would walk through all of torch


def main(device: str | None = None) -> None:
    """Given a `device`, load the shipped models onto it before the first job."""
    # On Windows, loading a library hangs while a thread waits on standard input itself.
    stream = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    directories = queue.SimpleQueue[Path]()
    threading.Thread(target=_read_requests, args=[stream, directories], daemon=True).start()
    model_provider = ModelProvider()
    if device:
        _preload_models(model_provider, device)
    while True:
        _run_job(directories.get(), model_provider)
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
