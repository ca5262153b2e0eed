"""Kernel caches that tolerate a read-only installation and home directory, as in a container."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

from losses.registry import Function

# Marks a Python function that compiled code can call too.
callable_from_njit: Callable[[Function], Function] = register_jitable


@functools.cache
def _get_source_stamp(directory: Path) -> list[tuple[float, int]]:
    paths = sorted({*directory.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return [(x.st_mtime, x.st_size) for x in map(os.stat, paths)]


def cached_njit(**options: Any) -> Callable[[Any], Any]:
    """Return `numba.njit(cache=True, **options)`, which works without a writable cache directory.

    In that case Numba's own decorator raises at import. Numba also invalidates a cache only when
    the function's own file changes, although it holds the code of its callees: here a change to
    any module in its directory or in this one does.
    """

    def decorate(function: Any) -> Any:
        dispatcher = numba.njit(**options)(function)
        with suppress(RuntimeError):  # "no locator available": each process then compiles
            if not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
                dispatcher.enable_caching()
                stamp = _get_source_stamp(Path(function.__code__.co_filename).parent)
                dispatcher._cache._cache_file._source_stamp = stamp
        return dispatcher

    return decorate


def ensure_triton_cache() -> None:
    """Give Triton a temporary cache directory if it cannot write its default one.

    Triton cannot run uncached.
    """
    default = Path(os.environ.get("TRITON_HOME", os.path.expanduser("~")), ".triton", "cache")
    nearest_existing = next(path for path in (default, *default.parents) if os.path.exists(path))
    if "TRITON_CACHE_DIR" not in os.environ and not os.access(nearest_existing, os.W_OK):
        with suppress(OSError):  # no temporary directory either: the CPU kernels still work
            directory = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="triton-")
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
