"""An on-disk cache of files that are slow to build, keyed by a hash of their inputs."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from filelock import FileLock

from recipe.runtime.files import atomic_write
from recipe.runtime.log import log_notice_once

CACHE_VERSION = 6  # increment when a code change invalidates existing cache files


def get_cache_path(directory: Path, suffix: str, *inputs: object) -> Path:
    key = hashlib.sha256(repr((CACHE_VERSION, inputs)).encode()).hexdigest()[:24]
    return directory / f"{key}{suffix}"


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    """Return a directory that is deleted when the process exits."""
    return TemporaryDirectory(prefix="conformer-recipe-")


def ensure_cached(
    path: Path,
    write_content: Callable[[BinaryIO], object],
    is_stale: Callable[[Path], bool] = lambda _: False,
) -> Path:
    """Write `path` if it is missing or stale, under a lock shared by all ranks and runs.

    Return the file to read: `path`, or a temporary file if its directory is read-only.
    """
    if path.exists() and not is_stale(path):  # writes are atomic, so reading needs no lock
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        log_notice_once(
            f"data.cache_dir={path.parent} is read-only and lacks files for this data and "
            "tokenizer; they are built in a temporary directory on every start"
        )
        path = Path(_get_temporary_directory().name, path.name)
    with FileLock(f"{path}.lock"):
        if not path.exists() or is_stale(path):
            with atomic_write(path) as file:
                write_content(file)
    return path
