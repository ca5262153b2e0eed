import math

import numpy as np
import pytest

from losses import buffers, kernels
from losses.kernels.cpu import small_ctc
from tests.triton_backends import INTERPRETER, require_backend


@pytest.fixture(autouse=True)
def nan_filled_buffers(monkeypatch):
    """Fill new buffers with NaN, to expose elements that no kernel writes."""
    monkeypatch.setattr(buffers, "advise_huge_pages", lambda tensor: tensor.fill_(math.nan))
    monkeypatch.setattr(buffers, "empty_array", lambda shape, dtype: np.full(shape, np.nan, dtype))


def _select_backend(backend, monkeypatch):
    device = require_backend(backend)
    if backend == "interpreter":
        monkeypatch.setitem(kernels.BACKENDS, "cpu", kernels.BACKENDS["cuda"])
        monkeypatch.setattr(small_ctc, "MAX_ELEMENTS", -1)
        # Fewer programs are faster to interpret, and each then takes several blocks.
        monkeypatch.setattr("losses.kernels.triton.joint.INPUT_GRAD_PROGRAMS_PER_MULTIPROCESSOR", 2)
    return device


@pytest.fixture(params=["numba", INTERPRETER, "cuda"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend, monkeypatch):
    """Run the test on each back end."""
    return _select_backend(backend, monkeypatch)


@pytest.fixture(params=["numba", "cuda"])
def compiled_device(request, monkeypatch):
    """Run the test on each compiled back end. The interpreter is too slow for large inputs."""
    return _select_backend(request.param, monkeypatch)


@pytest.fixture
def small_blocks(monkeypatch, backend):
    """Reduce the block and tile sizes, so that a small input crosses their boundaries."""
    if backend == "numba":
        monkeypatch.setattr("losses.kernels.cpu.joint._get_tile_size", lambda joint: 13)
        return
    lane_count = 4 if backend == "interpreter" else 32
    for name, value in {
        "launch.MAX_RECURSION_LANES": lane_count,
        "launch.MAX_WIDE_RECURSION_LANES": lane_count,
        "launch.SOFTMAX_BLOCK_SIZE": 32,
        "launch.MAX_ARC_COLUMNS": 4,
        "launch.OCCUPANCY_COLUMNS": 8,
        "launch.OCCUPANCY_ROWS": 4,
        "joint.MAX_TILE_ROWS": 48 if backend == "interpreter" else 1000,
        "joint.MATMUL_BLOCKS": dict.fromkeys((2, 4, 8), (16, 16, 16)),
        "joint.HIDDEN_OPTIONS": {"ROWS": 32, "COLUMNS": 16, "num_warps": 1},
        "joint.INPUT_GRAD_OPTIONS": {"FRAMES": 4, "COLUMNS": 16, "STAGES": 2, "num_warps": 1},
        "joint.BAND_TOKENS": 8,
        "joint.TABLE_ROWS": 32,
    }.items():
        monkeypatch.setattr(f"losses.kernels.triton.{name}", value)
