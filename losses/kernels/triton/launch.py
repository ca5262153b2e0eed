"""Launchers of the softmax and lattice kernels. `Backend` documents the public ones.

No launcher synchronises with the GPU.
"""

import math
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from losses import buffers
from losses.kernels.triton import ctc, rnnt, softmax
from losses.types import (
    LatticeMetadata,
    SoftmaxHessianTerms,
    get_accumulation_dtype,
    get_cell_layout,
    get_min_log2_occupancy,
)

WARP_SIZE = 32
MIN_RECURSION_LANES, MAX_RECURSION_LANES, MAX_RECURSION_WARPS = 32, 2048, 16
# Tangents and float64 need more registers per lane, so they have fewer lanes and prefetch less.
MAX_WIDE_RECURSION_LANES = 256
PREFETCH_STEPS, WIDE_PREFETCH_STEPS = 8, 2
SOFTMAX_BLOCK_SIZE = 2048  # elements per softmax program: rows * columns
MAX_SOFTMAX_ROWS = 8  # twice as many at the minimum width. Each row takes registers.
MIN_SOFTMAX_COLUMNS, MAX_ARC_COLUMNS = 32, 128
OCCUPANCY_ROWS, OCCUPANCY_COLUMNS = 8, 32
# Without a limit the assembler aims at fewer registers, and spills.
MAX_REGISTERS, MAX_LATTICE_REGISTERS = 255, 128


def get_compute_dtype(dtype: torch.dtype) -> Any:
    return tl.float64 if dtype == torch.float64 else tl.float32


# Triton's versions of these two take microseconds on the host.
def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _attach_strides(x: Tensor | None) -> tuple[Tensor | None, tuple[int, ...] | None]:
    return x, None if x is None else tuple(get_cell_layout(x)[1])


def _get_row_layout(logits: Tensor, arc_classes: Tensor) -> tuple[tuple[int], tuple[int, ...]]:
    """Return the softmax kernels' grid, and their size arguments and block sizes."""
    batch_size, frame_count, position_count, class_count = get_cell_layout(logits)[0]
    row_count, arc_count = batch_size * frame_count * position_count, arc_classes.shape[2]
    block_size = SOFTMAX_BLOCK_SIZE // (2 if logits.dtype == torch.float64 else 1)
    columns = min(max(_round_up_to_power_of_two(class_count), MIN_SOFTMAX_COLUMNS), block_size)
    rows = min(block_size // columns, MAX_SOFTMAX_ROWS * (1 + (columns == MIN_SOFTMAX_COLUMNS)))
    arc_columns = 2 if arc_count == 2 else min(columns, MAX_ARC_COLUMNS)
    sizes = row_count, frame_count, position_count, arc_count, class_count
    return (divide_up(row_count, rows),), (*sizes, rows, columns, arc_columns)


def gather_arc_scores(
    logits: Tensor, logits_tangent: Tensor | None, metadata: LatticeMetadata, normalize: bool
) -> tuple[Tensor, Tensor]:
    cell_shape = (1 if logits_tangent is None else 2, *get_cell_layout(logits)[0][:3])
    scores = buffers.empty(logits, (*cell_shape, metadata.arc_classes.shape[2]), torch.float64)
    log_normalizers = buffers.empty(logits, cell_shape, torch.float64)
    grid, sizes = _get_row_layout(logits, metadata.arc_classes)
    softmax.gather_arc_scores[grid](
        *_attach_strides(logits), *_attach_strides(logits_tangent), metadata.arc_classes,
        metadata.lengths, scores, log_normalizers, *sizes, normalize,
        get_compute_dtype(logits.dtype), maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return scores, log_normalizers


def scatter_arc_gradients(
    logits: Tensor,
    logits_tangent: Tensor | None,
    arc_classes: Tensor,
    arc_weights: Tensor,
    log_normalizers: Tensor | None,
    grad_log_z: Tensor,
    clamp: float,
    hessian_terms: SoftmaxHessianTerms | None,
) -> Tensor:
    out = buffers.advise_huge_pages(torch.empty_like(logits))
    grid, sizes = _get_row_layout(logits, arc_classes)
    softmax.scatter_arc_gradients[grid](
        *_attach_strides(None if log_normalizers is None else logits),
        *_attach_strides(logits_tangent), *_attach_strides(out), arc_classes, arc_weights,
        log_normalizers, hessian_terms and tuple(hessian_terms), grad_log_z, *sizes, max(clamp, 0),
        get_compute_dtype(logits.dtype), maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return out


def _run_lattice(
    kernels: ModuleType,
    scores: Tensor,
    score_tangents: Tensor | None,
    metadata: LatticeMetadata,
    dtype: torch.dtype,
    needs_occupancy: bool,
    *table_arguments: Any,
) -> tuple[Tensor, Tensor]:
    (batch_size, frame_count, *_), (batch_stride, frame_stride, _) = get_cell_layout(scores)
    state_width, direction_count = metadata.host_sizes[1] + 1, 1 + needs_occupancy
    if kernels is ctc:  # a longer target has no path
        state_width = min(state_width, frame_count + 1)
    state_shape = direction_count, batch_size, frame_count, state_width
    states = buffers.empty(scores, state_shape, torch.float64)
    state_tangents = None
    if score_tangents is not None:
        state_tangents = buffers.empty(scores, state_shape, torch.float64)
    arguments = (
        scores, score_tangents, metadata.lengths, states, state_tangents,
        buffers.empty(scores, (batch_size, 2), torch.float64), batch_stride, frame_stride,
        frame_count, state_width, *table_arguments,
    )  # fmt: skip

    result, compute_dtype = buffers.empty(scores, (batch_size,), dtype), get_compute_dtype(dtype)
    is_wide = score_tangents is not None or dtype == torch.float64
    lane_count = max(_round_up_to_power_of_two(state_width), MIN_RECURSION_LANES)
    lane_count = min(lane_count, MAX_WIDE_RECURSION_LANES if is_wide else MAX_RECURSION_LANES)
    warp_count = min(divide_up(lane_count, WARP_SIZE), MAX_RECURSION_WARPS)
    prefetch = WIDE_PREFETCH_STEPS if is_wide else PREFETCH_STEPS
    if lane_count >= MAX_RECURSION_WARPS * WARP_SIZE:  # fewer registers, and longer steps
        prefetch = max(prefetch * warp_count * WARP_SIZE // (2 * lane_count), 1)
    for block_start in range(0, state_width, lane_count):
        kernels.compute_alpha_beta[batch_size, direction_count](
            *arguments, result, block_start, lane_count, prefetch, block_start > 0, compute_dtype,
            num_warps=warp_count, maxnreg=MAX_LATTICE_REGISTERS,
        )  # fmt: skip

    arc_shape = batch_size, frame_count, *metadata.host_arc_classes.shape[1:]
    occupancy = buffers.empty(scores, arc_shape if needs_occupancy else (0,), dtype)
    if needs_occupancy:
        kernels.compute_occupancy[(batch_size * divide_up(frame_count, OCCUPANCY_ROWS),)](
            *arguments, occupancy, OCCUPANCY_ROWS, OCCUPANCY_COLUMNS,
            get_min_log2_occupancy(dtype) * math.log(2), compute_dtype,
            maxnreg=MAX_LATTICE_REGISTERS,
        )  # fmt: skip
    return result, occupancy


def run_rnnt_forward_backward(
    scores: Tensor,
    score_tangents: Tensor | None,
    metadata: LatticeMetadata,
    dtype: torch.dtype,
    needs_occupancy: bool,
) -> tuple[Tensor, Tensor]:
    return _run_lattice(rnnt, scores, score_tangents, metadata, dtype, needs_occupancy)


def run_ctc_forward_backward(
    logits: Tensor,
    logits_tangent: Tensor | None,
    metadata: LatticeMetadata,
    normalize: bool,
    needs_occupancy: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    scores, score_tangents, log_normalizers, arc_classes = logits, None, None, None
    if normalize or logits_tangent is not None:
        gathered, log_normalizers = gather_arc_scores(logits, logits_tangent, metadata, normalize)
        scores, score_tangents = gathered[0], None if logits_tangent is None else gathered[1]
    else:
        arc_classes = metadata.arc_classes
    log_z, occupancy = _run_lattice(
        ctc, scores, score_tangents, metadata, get_accumulation_dtype(logits), needs_occupancy,
        arc_classes, metadata.label_links, metadata.host_arc_classes.shape[2],
        metadata.host_label_links.shape[2],
    )  # fmt: skip
    return log_z, occupancy, log_normalizers
