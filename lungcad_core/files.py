"""Atomic file writes: a crash or a full disk never leaves a partial file under its final name."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lungcad_core.errors import LungCADError

PathLike = str | os.PathLike[str]


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Convert an OSError into a LungCADError about `path`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise LungCADError(f"Cannot write: {cause}. Free some space or choose another folder.", path, error) from error


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a hidden temporary path, which is renamed to `path` if the block raises nothing."""
    path = Path(path)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: PathLike, content: bytes) -> Path:
    """Write `content` atomically."""
    with write_atomically(path) as partial:
        partial.write_bytes(content)
    return Path(path)


def write_json(path: PathLike, content: Any) -> Path:
    """Write `content` as strict UTF-8 JSON, atomically."""
    return write_bytes(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False).encode())
