"""Paths for in-memory data, for the readers that accept only a path.

On Linux the data stays in memory and vanishes with the process. Elsewhere it is written to a temporary directory.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

HAS_MEMORY_FILES = sys.platform == "linux" and hasattr(os, "memfd_create")


@contextmanager
def create_temporary_file(content: bytes) -> Iterator[Path]:
    """Yield the path of a file that holds `content`. Its name has no suffix."""
    if not HAS_MEMORY_FILES:
        with create_temporary_directory({"data": content}) as directory:
            yield directory / "data"
        return
    with os.fdopen(os.memfd_create("lungcad"), "wb") as file:
        file.write(content)
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")


@contextmanager
def create_temporary_directory(contents: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield a private directory with a file for each name in `contents`."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as open_files:
        for name, content in contents.items():
            if HAS_MEMORY_FILES:
                Path(directory, name).symlink_to(open_files.enter_context(create_temporary_file(content)))
            else:
                Path(directory, name).write_bytes(content)
        yield Path(directory)
