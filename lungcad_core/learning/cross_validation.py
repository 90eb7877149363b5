"""Running the folds of an experiment, here or on a cluster, so that an interrupted one resumes; and comparing them."""

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

from lungcad_core.cache import get_cache_directory
from lungcad_core.errors import LungCADError
from lungcad_core.files import write_atomically, write_json
from lungcad_core.learning.classifier import Run
from lungcad_core.learning.devices import choose_device
from lungcad_core.learning.model_file import Arrays
from lungcad_core.parallel import run_tasks
from lungcad_core.progress import Progress, ignore_progress
from lungcad_core.version import __version__

GPU_FOLD_COUNT = 100


@dataclass(frozen=True)
class Compute:
    """Where folds run: on `jobs` local processes, or on the Dask cluster at `scheduler`.

    Finished folds are kept in `directory`, which every worker must see. Without one, they are kept in the user's cache
    until the experiment ends.
    """

    jobs: int | None = None
    scheduler: str | None = None
    device: str = "auto"
    directory: Path | None = None
    progress: Progress = ignore_progress
    insecure: bool = False
    """Accept a remote scheduler without TLS."""


@dataclass(frozen=True, eq=False)
class Fold:
    """One training on the rows `train`, scored on the rows `test`. Folds of one `series` may train together."""

    method: str
    train: np.ndarray
    test: np.ndarray
    seed: int = 0
    effort: float = 1.0
    settings: dict[str, Any] = field(default_factory=dict)
    series: str = ""

    @property
    def kind(self) -> str:
        return json.dumps([self.method, self.effort, self.settings, self.series], sort_keys=True)


Predict = Callable[[Arrays, Sequence[Fold], Run], list[np.ndarray]]
"""For folds of one kind, a prediction for each test row of each. It must be importable by the workers."""


def run_folds(predict: Predict, data: Arrays, folds: Sequence[Fold], compute: Compute) -> list[np.ndarray]:
    """Each fold's predictions. Those that an earlier run on the same data finished are not made again."""
    digest = _compute_digest(__version__, *data.values())
    directory = (
        compute.directory
        or get_cache_directory() / "experiments" / f"{digest}-{_compute_digest(*map(_hash_fold, folds))}"
    ).resolve()
    paths = {fold: directory / f"{digest}-{_hash_fold(fold)}.json" for fold in folds}
    done = {fold: stored for fold in folds if (stored := _read_predictions(paths[fold], fold)) is not None}
    on_gpu = compute.device in ("cuda", "mps") if compute.scheduler else choose_device(compute.device).type != "cpu"
    size = GPU_FOLD_COUNT if on_gpu else 1
    groups = []
    for _, same_kind in groupby((fold for fold in folds if fold not in done), lambda fold: fold.kind):
        pending = list(same_kind)
        groups += [pending[start : start + size] for start in range(0, len(pending), size)]
    # Workers read the images from this file, and not each task from the network.
    images = directory / f"{digest}-{os.getpid()}.npz"
    try:
        compute.progress(len(done) / len(folds), f"{len(done)} of {len(folds)} folds")
        with write_atomically(images) as partial:
            np.savez(partial, **data)
        tasks = [(number, predict, images, group, compute.device) for number, group in enumerate(groups)]
        jobs = compute.jobs or (1 if on_gpu else None)
        for number, results in run_tasks(_run_fold_group, tasks, jobs, compute.scheduler, insecure=compute.insecure):
            for fold, predictions in zip(groups[number], results, strict=True):
                write_json(paths[fold], predictions)
                done[fold] = np.array(predictions)
            compute.progress(len(done) / len(folds), f"{len(done)} of {len(folds)} folds")
    finally:
        for stale_file in directory.glob(f"{digest}-*.npz"):
            stale_file.unlink(missing_ok=True)
    if not compute.directory:
        shutil.rmtree(directory, ignore_errors=True)
    return [done[fold] for fold in folds]


def _run_fold_group(task: tuple[int, Predict, Path, list[Fold], str]) -> tuple[int, list[list]]:
    number, predict, images, folds, device = task
    threads = torch.get_num_threads()
    # On one thread, sums are taken in the same order wherever the fold runs.
    torch.set_num_threads(1)
    try:
        results = predict(_load_arrays(images), folds, Run(folds[0].seed, folds[0].effort, device))
    finally:
        torch.set_num_threads(threads)
    return number, [predictions.tolist() for predictions in results]


def _load_arrays(path: Path) -> Arrays:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise LungCADError("Workers cannot read the images. Give --out a folder that they all see.", path) from error


def _read_predictions(path: Path, fold: Fold) -> np.ndarray | None:
    try:
        return np.reshape(json.loads(path.read_bytes()), len(fold.test))
    except (OSError, ValueError):
        return None


def _hash_fold(fold: Fold) -> str:
    return _compute_digest(fold.kind, str(fold.seed), fold.train, fold.test)


def _compute_digest(*parts: str | np.ndarray) -> str:
    digest = hashlib.sha256()
    for part in map(np.asarray, parts):
        digest.update(f"{part.dtype} {part.shape}".encode() + part.tobytes())
    return digest.hexdigest()[:16]


def check_methods(methods: Sequence[str], known: Sequence[str]) -> list[str]:
    """`methods` without repeats, or an error that lists the known ones."""
    unknown = [method for method in methods if method not in known]
    if unknown or not methods:
        problem = f"There is no method {unknown[0]!r}" if unknown else "No method was named"
        raise LungCADError(f"{problem}. Choose from: {', '.join(known)}.")
    return list(dict.fromkeys(methods))


def compute_confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> list[list[int]]:
    """Counts with a row for each true class and a column for each predicted one."""
    return [[int(((truth == row) & (predicted == column)).sum()) for column in classes] for row in classes]


def compare_folds(first: np.ndarray, second: np.ndarray, folds: int) -> dict[str, float | None]:
    """The mean of `first - second` over the same folds, where both are finite, with two two-sided p values.

    `p_unpaired` is the ILD paper's t-test, which takes the folds as independent, and so shrinks with every repeat.
    `p_corrected` is the paired test of Nadeau and Bengio (2003), which allows for their shared training data.
    """
    is_finite = np.isfinite(first) & np.isfinite(second)
    first = first[is_finite]
    second = second[is_finite]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Folds that all score the same have no p value.
        difference = np.mean(first - second)
        variance = np.var(first - second, ddof=1)
        t = difference / np.sqrt(variance * (1 / max(len(first), 1) + 1 / (folds - 1))) if variance > 1e-18 else np.nan
        unpaired = stats.ttest_ind(first, second).pvalue if np.var(first) + np.var(second) > 1e-18 else np.nan
    values = {"difference": difference, "p_unpaired": unpaired, "p_corrected": 2 * stats.t.sf(abs(t), len(first) - 1)}
    return {name: float(value) if np.isfinite(value) else None for name, value in values.items()}
