"""Kernel caches: their invalidation, and directories that are not writable."""

import os
import runpy
from pathlib import Path

import pytest
from numba.core import caching

from losses import jit


def add_one(x):
    return x + 1


def test_kernel_is_cached_only_if_a_directory_is_writable(monkeypatch):
    assert jit.cached_njit()(add_one).stats.cache_path

    def refuse_directory(locator):
        raise PermissionError(locator.get_cache_path())

    # Permissions would not restrict root.
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse_directory)
    kernel = jit.cached_njit()(add_one)
    assert kernel(1) == 2
    assert kernel.stats.cache_path is None


def test_kernel_is_compiled_again_after_a_change_to_another_file(tmp_path):
    (tmp_path / "kernel.py").write_text("def read_constant():\n    return CONSTANT\n")
    for constant in (1, 22):
        (tmp_path / "constant.py").write_text(f"CONSTANT = {constant}\n")
        namespace = runpy.run_path(tmp_path / "constant.py") | {"__name__": __name__}
        exec(
            compile((tmp_path / "kernel.py").read_text(), tmp_path / "kernel.py", "exec"), namespace
        )
        jit._get_source_stamp.cache_clear()
        assert jit.cached_njit()(namespace["read_constant"])() == constant


@pytest.mark.parametrize("is_writable", [False, True])
def test_triton_cache_moves_only_from_a_read_only_home(is_writable, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"TRITON_HOME": str(tmp_path)})
    monkeypatch.setattr(os, "access", lambda path, mode: is_writable or path != tmp_path)
    jit.ensure_triton_cache()
    directory = os.environ.get("TRITON_CACHE_DIR")
    assert directory is None if is_writable else Path(directory).is_dir()
