"""The joint's hidden layer, dropout(activation(encoded + predicted)), and its derivatives.

`inputs` is (encoded, predicted), of shapes (B, T, H) and (B, U + 1, H). `tangents` is their
tangents, or None.
"""

from typing import Any

import numpy as np

from losses.joint_types import DROPOUT_LEVELS
from losses.kernels.cpu import simd
from losses.kernels.cpu.simd import LOG2_E, inline, kernel, task, where_less
from losses.kernels.cpu.threads import ThreadConfig, parallel_for

Array = np.ndarray
ArrayPair = tuple[Array, Array]
Settings = tuple[bool, int, int]  # is_relu, dropout_threshold, dropout_seed
TANH_SATURATION = 20.0


@inline
def _hash32(x: Any) -> Any:
    """MurmurHash3's finaliser, as in the Triton kernels."""
    x = np.uint32(x)
    x = np.uint32(np.uint32(x ^ (x >> 16)) * np.uint32(0x85EBCA6B))
    x = np.uint32(np.uint32(x ^ (x >> 13)) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ (x >> 16))


@inline
def _fill_dropout_mask(mask: Array, cell: int, first_unit: int, settings: Settings) -> None:
    """Fill `mask` with the dropout factors of one cell, from hidden unit `first_unit`."""
    _, dropout_threshold, seed = settings
    key = _hash32(_hash32(cell ^ seed) + (cell >> 32))
    dropout_scale = DROPOUT_LEVELS / max(DROPOUT_LEVELS - dropout_threshold, 1)
    for h in range(len(mask) if dropout_threshold else 0):
        level = np.int32(np.uint32((key ^ _hash32(first_unit + h + seed)) * 0x9E3779B1) >> 8)
        mask[h] = dropout_scale if level >= np.int32(dropout_threshold) else 0.0


@inline
def _tanh(x: Any) -> Any:
    x = where_less(x, -TANH_SATURATION, -TANH_SATURATION, x)
    y = where_less(TANH_SATURATION, x, TANH_SATURATION, x) * (2 * LOG2_E)
    exponent = simd.rint(y)
    scale = simd.power_of_two(exponent)
    expm1 = simd.exp2m1(y - exponent) * scale + (scale - 1.0)
    return expm1 / (expm1 + 2.0)


@inline
def _load_preactivation(pair: ArrayPair, b: int, t: int, u: int, h: int, count: int) -> Any:
    return simd.load(pair[0], (b, t, h), count, 0.0) + simd.load(pair[1], (b, u, h), count, 0.0)


@inline
def _compute_activation(x: Any, order: int, is_relu: bool) -> Any:
    """Return the activation (`order` 0), or its first or second derivative."""
    if is_relu:
        return where_less(x, 0.0, 0.0, x) if order == 0 else where_less(0.0, x, 2.0 - order, 0.0)
    y = _tanh(x)
    if order == 0:
        return y
    return 1.0 - y * y if order == 1 else (y * y - 1.0) * y * 2.0


@inline
def _unravel_cell(cell: int, inputs: ArrayPair) -> tuple[int, int, int]:
    frame, u = divmod(cell, inputs[1].shape[1])
    b, t = divmod(frame, inputs[0].shape[1])
    return b, t, u


@task
def _compute_hidden(
    job: int,
    thread: int,
    chunk_size: int,
    cell_indices: Array,
    inputs: ArrayPair,
    tangents: Any,
    settings: Settings,
    masks: Array,
    out: Array,
) -> None:
    """Write the hidden layer of each cell to `out`, or its tangent if `tangents` is not None."""
    mask, hidden_size, lane_count = masks[thread], out.shape[1], simd.get_lane_count(out)
    for row in range(job * chunk_size, min(job * chunk_size + chunk_size, len(cell_indices))):
        b, t, u = _unravel_cell(cell_indices[row], inputs)
        _fill_dropout_mask(mask, cell_indices[row], 0, settings)
        for h in range(0, hidden_size, lane_count):
            x = _load_preactivation(inputs, b, t, u, h, hidden_size - h)
            factor = simd.load(mask, h, hidden_size - h, 0.0)
            if tangents is not None:
                y = _compute_activation(x, 1, settings[0]) * _load_preactivation(
                    tangents, b, t, u, h, hidden_size - h
                )
            else:
                y = _compute_activation(x, 0, settings[0])
            simd.store(out, (row, h), hidden_size - h, y * factor)


@task
def _accumulate_input_grads(
    job: int,
    thread: int,
    chunk_size: int,
    cell_indices: Array,
    inputs: ArrayPair,
    tangents: Any,
    settings: Settings,
    masks: Array,
    grad_hidden: Array,
    input_grads: ArrayPair,
) -> None:
    """Add grad_hidden * activation' to each non-empty array in `input_grads`.

    With `tangents`, add grad_hidden * activation'' * tangents instead. Threads process disjoint
    columns, so the summation order is deterministic.
    """
    mask, lane_count = masks[thread], simd.get_lane_count(masks)
    first_unit, stop_unit = job * chunk_size, min(job * chunk_size + chunk_size, len(mask))
    for row in range(len(cell_indices)):
        b, t, u = _unravel_cell(cell_indices[row], inputs)
        _fill_dropout_mask(mask[first_unit:stop_unit], cell_indices[row], first_unit, settings)
        for h in range(first_unit, stop_unit, lane_count):
            count = stop_unit - h
            x = _load_preactivation(inputs, b, t, u, h, count)
            y = simd.load(grad_hidden, (row, h), count, 0.0) * simd.load(mask, h, count, 0.0)
            if tangents is not None:
                y = (
                    y
                    * _compute_activation(x, 2, settings[0])
                    * _load_preactivation(tangents, b, t, u, h, count)
                )
            else:
                y = y * _compute_activation(x, 1, settings[0])
            for out, index in ((input_grads[0], (b, t, h)), (input_grads[1], (b, u, h))):
                if len(out):
                    simd.store(out, index, count, simd.load(out, index, count, 0.0) + y)


@kernel
def compute_hidden(thread_config: ThreadConfig, job_count: int, arguments: Any) -> None:
    parallel_for(thread_config, job_count, _compute_hidden, arguments)


@kernel
def accumulate_input_grads(thread_config: ThreadConfig, job_count: int, arguments: Any) -> None:
    parallel_for(thread_config, job_count, _accumulate_input_grads, arguments)
