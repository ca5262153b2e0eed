"""Launchers of the Numba softmax and lattice kernels. `Backend` documents the public ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, empty_like, from_numpy

from losses import buffers
from losses.buffers import NUMPY_DTYPES, read_as_array
from losses.kernels.cpu import ctc, rnnt, softmax
from losses.kernels.cpu.extended_float import THREAD_BUFFER_PADDING
from losses.kernels.cpu.threads import ThreadConfig, get_thread_config
from losses.types import (
    LatticeMetadata,
    SoftmaxHessianTerms,
    get_cell_layout,
    get_min_log2_occupancy,
)

# Several jobs per thread balance the load, since padding makes their costs unequal.
JOBS_PER_THREAD = 8
EMPTY_NORMALIZERS = np.empty((0, 0, 0, 0))
# Costs of one lattice cell and of starting a row of logits, relative to reading one logit.
LATTICE_CELL_COST, ROW_COST = 8, 100
# From this cell count, sorting the utterances by size saves more time than it takes.
MIN_SORTED_CELLS = 50_000
# A gradient of this size leaves the cache anyway, and is written twice as fast without being read.
MIN_NONTEMPORAL_BYTES, NONTEMPORAL_ROW_SIZES = 2**23, range(128, 2**16)
# From this size malloc maps new pages, which the operating system has zeroed.
MIN_MAPPED_BYTES = 2**25
UNSORTED = np.empty(0, np.int64)
EMPTY_ARRAYS: dict[torch.dtype, np.ndarray] = {
    torch.float32: np.empty(0, np.float32),
    torch.float64: np.empty(0, np.float64),
}
MIN_OCCUPANCY = {dtype: 2 ** get_min_log2_occupancy(dtype) for dtype in EMPTY_ARRAYS}


def _to_strided_rows(x: Tensor) -> softmax.StridedRows:
    """Return the kernels' view of `x`. It holds no reference, so the caller must keep `x` alive."""
    strides = x.stride()
    if len(strides) == 3:  # see `get_cell_layout`
        return EMPTY_ARRAYS[x.dtype], x.data_ptr(), strides[1], strides[0], 0
    return EMPTY_ARRAYS[x.dtype], x.data_ptr(), strides[0], strides[1], strides[2]


def _upcast_half(x: Tensor) -> Tensor:
    return x if x.dtype in EMPTY_ARRAYS else x.float()


def plan_softmax_jobs(
    pair_count: int, position_count: int, class_count: int
) -> tuple[ThreadConfig, int, int]:
    """Split (utterance, frame) pairs into jobs. Return the threads, the job count and job size."""
    cost = pair_count * position_count * (class_count + ROW_COST)
    thread_config = get_thread_config(pair_count, cost)
    chunk_size = max(-(-pair_count // (thread_config[2] * JOBS_PER_THREAD)), 1)
    return thread_config, -(-pair_count // chunk_size), chunk_size


def _launch_softmax_kernel(
    kernel: Callable[..., None],
    shape: Sequence[int],
    rows: softmax.StridedRows,
    logits_tangent: Tensor | None,
    *arguments: Any,
) -> None:
    """Run a softmax kernel on logits of `shape`, in parallel over (utterance, frame) pairs."""
    batch_size, frame_count, position_count, class_count = shape
    tangent_rows = None
    if logits_tangent is not None:
        logits_tangent = _upcast_half(logits_tangent)
        tangent_rows = _to_strided_rows(logits_tangent)
    thread_config, job_count, chunk_size = plan_softmax_jobs(
        batch_size * frame_count, position_count, class_count
    )
    kernel(thread_config, job_count, (chunk_size, rows, tangent_rows, class_count, *arguments))


def gather_classes(
    logits: Tensor,
    logits_tangent: Tensor | None,
    arc_classes: np.ndarray,
    lengths: np.ndarray,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    """`Backend.gather_arc_scores` for float32 or float64 logits, with explicit tables."""
    shape, rows = get_cell_layout(logits)[0], _to_strided_rows(logits)
    cell_shape = (1 if logits_tangent is None else 2, *shape[:3])
    scores = buffers.empty_array((*cell_shape, arc_classes.shape[2]), np.float64)
    log_normalizers = np.zeros(cell_shape)
    arrays = arc_classes, lengths, normalize, scores, log_normalizers
    _launch_softmax_kernel(softmax.gather_arc_scores, shape, rows, logits_tangent, *arrays)
    return from_numpy(scores), from_numpy(log_normalizers)


def gather_arc_scores(
    logits: Tensor, logits_tangent: Tensor | None, metadata: LatticeMetadata, normalize: bool
) -> tuple[Tensor, Tensor]:
    tables = metadata.host_arc_classes, metadata.host_lengths
    return gather_classes(_upcast_half(logits), logits_tangent, *tables, normalize)


def _allocate_gradient(logits: Tensor, has_softmax: bool) -> tuple[Tensor, bool, int]:
    """Return the tensor, whether it is zeroed, and the row buffers' size for `scatter_rows`."""
    dtype = logits.dtype if logits.dtype in EMPTY_ARRAYS else torch.float32
    size, class_count = logits.numel() * dtype.itemsize, logits.shape[-1]
    if size >= MIN_MAPPED_BYTES:
        values = buffers.advise_huge_pages(
            from_numpy(np.zeros(logits.numel(), NUMPY_DTYPES[dtype]))
        )
        strides = empty_like(logits, device="meta").stride()
        return values.as_strided(logits.shape, strides).detach(), True, 0
    is_nontemporal = size >= MIN_NONTEMPORAL_BYTES and class_count in NONTEMPORAL_ROW_SIZES
    is_nontemporal &= not has_softmax  # its arithmetic hides the reads
    out = buffers.advise_huge_pages(empty_like(logits, dtype=dtype))
    return out, False, class_count + THREAD_BUFFER_PADDING if is_nontemporal else 0


def scatter_arc_gradients(
    logits: Tensor,
    logits_tangent: Tensor | None,
    arc_classes: Tensor,
    arc_weights: Tensor,
    log_normalizers: Tensor | None,
    grad_log_z: Tensor,
    clamp: float,
    hessian_terms: SoftmaxHessianTerms | None,
    out: Tensor | None = None,
) -> Tensor:
    """See `Backend`. `out` may be the logits or their tangent, to compute in place."""
    is_zeroed, row_buffer_size = False, 0
    if out is None:
        out, is_zeroed, row_buffer_size = _allocate_gradient(logits, log_normalizers is not None)
    row_buffers = np.empty((torch.get_num_threads(), row_buffer_size), NUMPY_DTYPES[out.dtype])
    statistics = EMPTY_NORMALIZERS
    if log_normalizers is not None:
        statistics = read_as_array(log_normalizers).astype(np.float64, copy=False)[None]
    if hessian_terms is not None:
        statistics = np.stack([statistics[0], read_as_array(hessian_terms.means)])
    weights = read_as_array(arc_weights)
    occupancy = weights if hessian_terms is None else read_as_array(hessian_terms.occupancy)
    rows = out_rows = _to_strided_rows(out)
    if log_normalizers is not None:  # the kernel reads the logits only for the softmax term
        source = _upcast_half(logits)
        rows = _to_strided_rows(source)
    _launch_softmax_kernel(
        softmax.scatter_arc_gradients, weights.shape[:3] + out.shape[-1:], rows, logits_tangent,
        read_as_array(arc_classes), weights, occupancy, statistics, read_as_array(grad_log_z),
        clamp, out_rows, is_zeroed, row_buffers,
    )  # fmt: skip
    return out if out.dtype == logits.dtype else out.to(logits.dtype)


def _launch_lattice_kernel(
    lattice: Any,
    inputs: tuple[Any, ...],
    metadata: LatticeMetadata,
    frame_count: int,
    dtype: torch.dtype,
    needs_occupancy: bool,
) -> tuple[Tensor, Tensor]:
    """Run the recursion of the module `lattice`. `inputs[1]` is the tangent of `inputs[0]`."""
    lengths, (cell_count, max_tokens) = metadata.host_lengths, metadata.host_sizes
    batch_size, position_count, arc_count = metadata.host_arc_classes.shape
    shape = (batch_size, frame_count, position_count, arc_count) if needs_occupancy else (0,) * 4
    log_z = buffers.empty_array((batch_size,), EMPTY_ARRAYS[dtype].dtype)
    occupancy = buffers.empty_array(shape, log_z.dtype)
    row_order = UNSORTED
    if cell_count >= MIN_SORTED_CELLS:  # longest first, to balance the threads' loads
        row_order = (-lengths[:, 0] * (lengths[:, 1] + 1)).argsort()
    thread_config = get_thread_config(batch_size, cell_count * LATTICE_CELL_COST)
    scratch = lattice.allocate_scratch(
        thread_config[2], frame_count, max_tokens, arc_count, needs_occupancy, inputs[1]
    )
    min_occupancy = MIN_OCCUPANCY[dtype]
    arguments = row_order, *inputs, lengths, log_z, occupancy, min_occupancy, scratch
    lattice.compute_alpha_beta(thread_config, batch_size, arguments)
    return from_numpy(log_z), from_numpy(occupancy)


def run_rnnt_forward_backward(
    scores: Tensor,
    score_tangents: Tensor | None,
    metadata: LatticeMetadata,
    dtype: torch.dtype,
    needs_occupancy: bool,
) -> tuple[Tensor, Tensor]:
    inputs = tuple(
        None if x is None else read_as_array(x).astype(np.float64, copy=False)
        for x in (scores, score_tangents)
    )
    return _launch_lattice_kernel(rnnt, inputs, metadata, scores.shape[1], dtype, needs_occupancy)


def run_ctc_forward_backward(
    logits: Tensor,
    logits_tangent: Tensor | None,
    metadata: LatticeMetadata,
    normalize: bool,
    needs_occupancy: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    logits, tangent_rows = _upcast_half(logits), None
    if logits_tangent is not None:
        logits_tangent = _upcast_half(logits_tangent)
        tangent_rows = _to_strided_rows(logits_tangent)
    (frame_count, batch_size, class_count), log_normalizers = logits.shape, EMPTY_NORMALIZERS
    if normalize:
        log_normalizers = np.zeros((1 if tangent_rows is None else 2, batch_size, frame_count, 1))
    inputs = (
        _to_strided_rows(logits),
        tangent_rows,
        class_count,
        metadata.host_arc_classes,
        log_normalizers,
        metadata.host_label_links,
    )
    log_z, occupancy = _launch_lattice_kernel(
        ctc, inputs, metadata, frame_count, logits.dtype, needs_occupancy
    )
    return log_z, occupancy, from_numpy(log_normalizers) if normalize else None
