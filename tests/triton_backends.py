"""Run Triton kernels in the interpreter or on a GPU, whichever this process uses."""

import dataclasses
import functools
import os

import pytest
import torch

INTERPRETING = os.environ["TRITON_INTERPRET"] == "1"
NUMPY_NOISE = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
INTERPRETER = pytest.param("interpreter", marks=NUMPY_NOISE)


@functools.cache
def _speed_up_interpreter():
    """The interpreter patches all of triton.language at every nested call. Once will do."""
    import triton.language as tl
    from triton.runtime import interpreter

    patched_modules = set()

    def patch_once(function, patch=interpreter._patch_lang):
        is_new_launch = tl.core.is_builtin(tl.load)
        if is_new_launch:
            patched_modules.clear()
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    # Outside debug mode these checks are computed, but their results are discarded.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def require_backend(backend):
    """Skip the test unless `backend` can run, and return its device."""
    if backend == "interpreter":
        pytest.importorskip("triton")
        if not INTERPRETING:
            pytest.skip("Triton is running on a GPU")
        _speed_up_interpreter()
    elif backend == "cuda" and (INTERPRETING or not torch.cuda.is_available()):
        pytest.skip("no GPU")
    return "cuda" if backend == "cuda" else "cpu"
