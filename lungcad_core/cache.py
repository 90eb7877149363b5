"""The location of LungCAD's cache directory."""

import os
from pathlib import Path

import platformdirs.unix


def get_cache_directory() -> Path:
    """LUNGCAD_CACHE, or `lungcad` in the user's cache: ~/.cache/lungcad, and under LOCALAPPDATA on Windows."""
    # Not ~/Library/Caches on macOS: the manual gives one path for every Unix.
    directories = platformdirs.PlatformDirs if os.name == "nt" else platformdirs.unix.Unix
    return Path(
        os.environ.get("LUNGCAD_CACHE") or directories("lungcad", appauthor=False, opinion=False).user_cache_path
    )
