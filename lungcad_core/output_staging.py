"""Writing an output directory under a lock, and replacing only unmodified files that LungCAD wrote.

A hidden checksum manifest in each directory holds the SHA-256 digests of the files that were written there.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike, translate_write_errors, write_json

CHECKSUM_MANIFEST = ".lungcad-files.json"
LOCK_FILE = ".lungcad.lock"
STAGING_PREFIX = ".partial-lungcad-"
LOCK_TIMEOUT_SECONDS = 120
MTIME_TOLERANCE_SECONDS = 2
"""FAT stores even seconds, and copying a directory takes time."""

type Checksums = dict[str, list[str]]
"""The digests that each file, by its relative path, may have if it is unmodified."""


class WouldOverwriteError(LungCADError):
    """Writing would destroy a file that may be the user's work. `overwrite=True` permits it."""

    @classmethod
    def from_cause(cls, cause: str, directory: PathLike) -> "WouldOverwriteError":
        remedy = "Choose another place or, to replace what is there, add --overwrite (in Python, overwrite=True)."
        return cls(f"{cause} {remedy}", directory)


@contextmanager
def lock_directory(directory: PathLike, timeout_seconds: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
    """Create `directory` and exclude other processes and threads that lock it. Raises after `timeout_seconds`.

    The lock is re-entrant within a thread, and the operating system releases it when the process dies.
    A directory that was created here and is still empty at the end is removed.
    """
    import filelock  # Deferred, as it imports asyncio.

    directory = Path(directory)
    with translate_write_errors(directory):
        is_new = not directory.exists()
        lock_path = directory.resolve() / LOCK_FILE
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_path, is_singleton=True)
        try:
            lock.acquire(timeout_seconds)
        except filelock.Timeout as error:
            message = "Another LungCAD run is writing to the output directory. Wait for it, or choose another."
            raise LungCADError(message, directory) from error
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # filelock makes a waiter retry if the file that it locked has been unlinked.
                lock_path.unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                directory.rmdir()


@contextmanager
def stage_output_directory(
    directory: PathLike, overwrite: bool = False, obsolete: Collection[str] = (), last: Sequence[str] = ()
) -> Iterator[Path]:
    """Lock `directory` and yield an empty staging directory, whose files move there if the block raises nothing.

    The files named in `last` move last. Those in `obsolete` are deleted, if LungCAD wrote them. Unless `overwrite`,
    WouldOverwriteError is raised and nothing changes if a file that would be lost is foreign or has been modified.
    """
    directory = Path(directory)
    with lock_directory(directory), translate_write_errors(directory):
        remove_stale_staging(directory)
        staging_directory = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=directory))
        try:
            yield staging_directory
            _commit_staged_files(staging_directory, directory, overwrite, obsolete, last)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _commit_staged_files(
    staging_directory: Path, directory: Path, overwrite: bool, obsolete: Collection[str], last: Sequence[str]
) -> None:
    staged_checksums = {
        path.relative_to(staging_directory).as_posix(): [compute_file_digest(path)]
        for path in staging_directory.rglob("*")
        if path.is_file()
    }
    old_checksums = _read_checksums(directory)
    deleted_names = [name for name in obsolete if name in old_checksums and name not in staged_checksums]
    interim_checksums = old_checksums | {
        name: [*old_checksums.get(name, ()), *digests] for name, digests in staged_checksums.items()
    }
    if not overwrite:
        _check_checksums(directory, [*staged_checksums, *deleted_names], interim_checksums)
    _write_checksums(directory, interim_checksums)  # After an interruption, old and new files are both recognised.
    for name in deleted_names:
        (directory / name).unlink(missing_ok=True)
    for name in [*(staged_checksums.keys() - set(last)), *last]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / name).replace(directory / name)
    final_checksums = {name: digests for name, digests in old_checksums.items() if name not in deleted_names}
    final_checksums |= staged_checksums
    if final_checksums != interim_checksums:
        _write_checksums(directory, final_checksums)


def remove_stale_staging(directory: Path) -> None:
    """Remove the partial output of killed runs. The caller holds the lock of `directory`."""
    for path in directory.glob(".partial-*"):
        with suppress(OSError):
            if path.name.startswith(STAGING_PREFIX):
                shutil.rmtree(path)
            elif re.match(r"\.partial-\d+-", path.name):
                path.unlink()


def require_unmodified_files(directory: PathLike, names: Iterable[str]) -> None:
    """Raise as `stage_output_directory` would for the files `names`, so that a long run can fail early."""
    with translate_write_errors(directory):
        _check_checksums(Path(directory), names, _read_checksums(Path(directory)))


def create_checksum_manifest(directory: Path, names: Iterable[str], written_last: str) -> None:
    """Add a manifest to a directory that has none. A file newer than the file `written_last` counts as modified."""
    with translate_write_errors(directory):
        if not (directory / written_last).exists() or (directory / CHECKSUM_MANIFEST).exists():
            return
        finish_time = (directory / written_last).stat().st_mtime + MTIME_TOLERANCE_SECONDS
        paths = [directory / name for name in (*names, written_last) if (directory / name).is_file()]
        checksums = {
            path.name: [compute_file_digest(path)] if path.stat().st_mtime <= finish_time else [] for path in paths
        }
        _write_checksums(directory, checksums)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_checksums(directory: Path, names: Iterable[str], checksums: Checksums) -> None:
    modified_names = [
        name
        for name in sorted(names)
        if (directory / name).exists() and compute_file_digest(directory / name) not in checksums.get(name, ())
    ]
    if modified_names:
        listing = ", ".join(modified_names)
        cause = f"The directory holds {listing}, which LungCAD did not write or which has been edited since."
        raise WouldOverwriteError.from_cause(cause, directory)


def _read_checksums(directory: Path) -> Checksums:
    with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
        manifest = json.loads((directory / CHECKSUM_MANIFEST).read_bytes())
        return {name: list(digests) for name, digests in manifest.items()}
    return {}


def _write_checksums(directory: Path, checksums: Checksums) -> None:
    write_json(directory / CHECKSUM_MANIFEST, dict(sorted(checksums.items())))
