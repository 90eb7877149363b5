"""Reading zip and tar archives into memory, so that a killed process leaves no patient data on disk."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from lungcad_core.errors import LungCADError

ARCHIVE_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_BYTES = 5_000_000_000
MAX_MEMBER_COUNT = 100_000


@dataclass(frozen=True, eq=False)
class InputFile:
    """A file on disk or, with `content`, an archive member whose `path` continues that of its archive."""

    path: Path
    content: bytes | None = field(default=None, repr=False)

    @property
    def size_bytes(self) -> int:
        return self.path.stat().st_size if self.content is None else len(self.content)

    def open_stream(self) -> BinaryIO:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_ENDINGS) and path.is_file()


def read_archive(archive: Path) -> list[InputFile]:
    """Return the regular files in `archive`. Raises if it is damaged, encrypted or past the limits."""
    read_members = _read_zip_members if archive.suffix.lower() == ".zip" else _read_tar_members
    try:
        return [
            InputFile(archive.joinpath(*PurePosixPath(name.replace("\\", "/").lstrip("/")).parts), content)
            for name, content in read_members(archive)
        ]
    except (LungCADError, MemoryError):
        raise
    except Exception as error:  # Each compression method raises its own exception types.
        message = "The archive cannot be unpacked: it is damaged or encrypted. Copy it again, or unpack it yourself."
        raise LungCADError(message, archive, error) from error


def _read_zip_members(archive: Path) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(archive) as zip_file:
        members = zip_file.infolist()
        _check_limits(archive, len(members), sum(member.file_size for member in members))
        for member in members:
            if not member.is_dir():
                yield member.filename, zip_file.read(member)


def _read_tar_members(archive: Path) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(archive) as tar_file:
        total_bytes = 0
        for member_count, member in enumerate(tar_file, 1):
            total_bytes += member.size
            _check_limits(archive, member_count, total_bytes)
            if member.isfile() and (stream := tar_file.extractfile(member)):
                yield member.name, stream.read()


def _check_limits(archive: Path, member_count: int, total_bytes: int) -> None:
    if member_count > MAX_MEMBER_COUNT or total_bytes > MAX_BYTES:
        limits = f"{MAX_MEMBER_COUNT:,} files and {MAX_BYTES // 10**9} GB"
        raise LungCADError(f"The archive is past the limit of {limits}. Unpack it, and give one study.", archive)
