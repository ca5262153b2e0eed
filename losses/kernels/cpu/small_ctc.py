"""A small first-order CTC call as one compiled call forward and one backward.

The general path runs the same compiled functions through about 70 Python calls, which take longer
than a small lattice. Here the compiled code does the launchers' work, and receives addresses. It
declines every input that it does not support, and every invalid one: the general path then takes
the call, and raises the errors.
"""

from array import array
from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor, empty_like

from losses import buffers
from losses.jit import cached_njit, callable_from_njit
from losses.kernels.cpu import ctc, simd, softmax
from losses.kernels.cpu.launch import (
    EMPTY_ARRAYS,
    EMPTY_NORMALIZERS,
    LATTICE_CELL_COST,
    MIN_OCCUPANCY,
    UNSORTED,
    plan_softmax_jobs,
)
from losses.kernels.cpu.threads import ThreadConfig, get_thread_config, parallel_for
from losses.reduction import reduce_on_host
from losses.registry import exclude_from_compiler
from losses.targets import VALID, fill_tables, get_table_sizes
from losses.types import MAX_TOKEN_COUNT, Options, TableSizes, get_table_offsets, split_tables

Array = np.ndarray
IntegerBuffer = tuple[int, int, int]  # address, element count and item size
# In logits, and in lattice cells times their cost. A larger call needs huge pages and sorted rows.
MAX_ELEMENTS = 2**20
INTEGER_SIZES = {torch.int32: 4, torch.int64: 8}


@callable_from_njit
def _read_integers(address: int, count: int, item_size: int) -> Array:
    if item_size == 4:
        return simd.view_memory(np.empty(0, np.int32), address, count).astype(np.int64)
    return simd.view_memory(np.empty(0, np.int64), address, count)


@cached_njit(nogil=True)
def _run_forward(
    tables: Array, loss: Array, occupancy: Array, log_normalizers: Array, min_occupancy: float,
    thread_config: ThreadConfig, sizes: TableSizes, targets: IntegerBuffer,
    input_lengths: IntegerBuffer, target_lengths: IntegerBuffer, address: int, time_stride: int,
    batch_stride: int, frame_count: int, class_count: int, label_stride: int, max_tokens: int,
    blank: int, is_mean: bool, zero_infinity: bool,
) -> bool:  # fmt: skip
    """Fill the four arrays. Return whether the labels are valid."""
    loss_weights, lengths, arc_classes, label_links = split_tables(tables, sizes, loss.dtype)
    status, _, _ = fill_tables(
        _read_integers(*targets), label_stride, _read_integers(*input_lengths),
        _read_integers(*target_lengths), frame_count, max_tokens, class_count, blank, is_mean,
        tables, loss_weights, lengths, arc_classes, label_links,
    )  # fmt: skip
    if status != VALID:
        return False
    log_z = np.empty_like(loss_weights)
    scratch = ctc.allocate_scratch(
        thread_config[2], frame_count, tables[MAX_TOKEN_COUNT], sizes[2], len(occupancy) > 0, None
    )
    arguments = (
        UNSORTED.copy(), (log_z, address, batch_stride, time_stride, 0), None, class_count,
        arc_classes, log_normalizers, label_links, lengths, log_z, occupancy, min_occupancy,
        scratch,
    )  # fmt: skip
    parallel_for(thread_config, len(log_z), ctc.compute_utterance, arguments)
    reduce_on_host(log_z, loss_weights, zero_infinity, loss)
    return True


@exclude_from_compiler
def compute_loss(
    log_probs: Tensor, labels: Sequence[Any], options: Options, needs_occupancy: bool
) -> tuple[Array, Array, Array, Array] | None:
    """Return the metadata's array, the loss, the occupancy and the log normalisers, or None."""
    frame_count, batch_size, class_count = log_probs.shape
    time_stride, batch_stride, class_stride = log_probs.stride()
    like, targets = EMPTY_ARRAYS.get(log_probs.dtype), labels[0]
    if like is None or class_stride != 1 or type(targets) is not Tensor:
        return None
    label_buffers: list[IntegerBuffer] = []
    converted = []  # keeps the addresses valid
    for values in labels:
        if type(values) in (list, tuple) and set(map(type, values)) == {int}:
            converted.append(values := array("q", values))
            label_buffer = *values.buffer_info(), 8
        elif type(values) is Tensor and values.is_cpu and values.is_contiguous():
            label_buffer = values.data_ptr(), values.numel(), INTEGER_SIZES.get(values.dtype, 0)
        else:
            return None
        if 0 in label_buffer:
            return None
        label_buffers.append(label_buffer)
    target_buffer, input_lengths, target_lengths = label_buffers
    if not input_lengths[1] == target_lengths[1] == batch_size:
        return None
    target_shape = targets.shape
    sizes = get_table_sizes((batch_size, frame_count, 1, class_count), target_shape, options)
    lattice_cost = batch_size * frame_count * sizes[3] * LATTICE_CELL_COST
    if max(lattice_cost, batch_size * frame_count * class_count) > MAX_ELEMENTS:
        return None

    tables = np.empty(get_table_offsets(sizes)[-1], np.int64)
    loss = buffers.empty_array(batch_size if options.reduction == "none" else (), like.dtype)
    occupancy = buffers.empty_array(
        (batch_size * needs_occupancy, frame_count, 1, sizes[2]), like.dtype
    )
    log_normalizers = EMPTY_NORMALIZERS
    if options.normalize:
        log_normalizers = np.zeros((1, batch_size, frame_count, 1))
    is_valid = _run_forward(
        tables, loss.ravel(), occupancy, log_normalizers, MIN_OCCUPANCY[log_probs.dtype],
        get_thread_config(batch_size, lattice_cost), sizes, target_buffer, input_lengths,
        target_lengths, log_probs.data_ptr(), time_stride, batch_stride, frame_count, class_count,
        target_shape[-1] * (len(target_shape) - 1), target_shape[-1],
        index(options.blank) % class_count, options.reduction == "mean",
        bool(options.zero_infinity),
    )  # fmt: skip
    return (tables, loss, occupancy, log_normalizers) if is_valid else None


@cached_njit(nogil=True)
def _run_backward(
    tables: Array, occupancy: Array, thread_config: ThreadConfig, job_count: int, chunk_size: int,
    address: int, time_stride: int, batch_stride: int, out_address: int, out_time_stride: int,
    out_batch_stride: int, class_count: int, normalizer_address: int, grad_address: int,
    grad_stride: int,
) -> None:  # fmt: skip
    batch_size, frame_count = occupancy.shape[:2]
    sizes = tables[0], tables[1], tables[2], tables[3]
    loss_weights, _, arc_classes, _ = split_tables(tables, sizes, occupancy.dtype)
    grad_output = simd.view_memory(loss_weights, grad_address, batch_size * grad_stride + 1)
    grad_log_z = np.empty_like(loss_weights)
    for row in range(batch_size):
        grad_log_z[row] = loss_weights[row] * grad_output[row * grad_stride]
    shape = (int(normalizer_address > 0), batch_size, frame_count, 1)
    count = shape[0] * batch_size * frame_count
    log_normalizers = simd.view_memory(np.empty(0), normalizer_address, count).reshape(shape)
    arguments = (
        chunk_size, (grad_log_z, address, batch_stride, time_stride, 0), None, class_count,
        arc_classes, occupancy, occupancy, log_normalizers, grad_log_z, -1.0,
        (grad_log_z, out_address, out_batch_stride, out_time_stride, 0), False,
        np.empty((0, 0), occupancy.dtype),
    )  # fmt: skip
    parallel_for(thread_config, job_count, softmax.scatter_rows, arguments)


def compute_gradient(
    log_probs: Tensor,
    tables: Array,
    grad_output: Tensor,
    occupancy: Tensor,
    log_normalizers: Tensor | None = None,
) -> Tensor | None:
    """Return the gradient of sum(grad_output * loss), or None for an unsupported layout."""
    time_stride, batch_stride, class_stride = log_probs.stride()
    grad_address = grad_output.data_ptr()
    if class_stride != 1 or not grad_address or grad_output.is_neg():
        return None
    normalizer_address = 0
    if log_normalizers is not None:
        log_normalizers = log_normalizers.contiguous()
        normalizer_address = log_normalizers.data_ptr()
    frame_count, batch_size, class_count = log_probs.shape
    out = buffers.advise_huge_pages(empty_like(log_probs))
    thread_config, job_count, chunk_size = plan_softmax_jobs(
        batch_size * frame_count, 1, class_count
    )
    _run_backward(
        tables, buffers.read_as_array(occupancy), thread_config, job_count, chunk_size,
        log_probs.data_ptr(), time_stride, batch_stride, out.data_ptr(), *out.stride()[:2],
        class_count, normalizer_address, grad_address, sum(grad_output.stride()),
    )  # fmt: skip
    return out
