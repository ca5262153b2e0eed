"""Kernels that gather arc scores from logits, and scatter arc gradients back to the logits.

A strided (B, T, G, V) tensor is passed as `StridedRows`: an empty array of its dtype, its address
and the strides of B, T and G. `logits_tangent` has the same form, or is None.
"""

import math
from typing import Any

import numpy as np

from losses.kernels.cpu import simd
from losses.kernels.cpu.simd import LOG2_E, inline, kernel, task, where_less
from losses.kernels.cpu.threads import ThreadConfig, parallel_for
from losses.types import MAX_LOG_Z

Array = np.ndarray
StridedRows = tuple[Array, int, int, int, int]
# Probabilities below 2 ** MIN_EXPONENT are flushed to zero, to avoid slow subnormal products.
MIN_EXPONENT = -64.0


@simd.returns_view
def get_row(rows: StridedRows, b: int, t: int, g: int, class_count: int) -> Array:
    offset = b * rows[2] + t * rows[3] + g * rows[4]
    return simd.view_memory(rows[0], rows[1] + offset * rows[0].itemsize, class_count)


@inline
def _get_job_range(
    job: int, chunk_size: int, rows: StridedRows, batch_size: int, frame_count: int
) -> tuple[int, int, int]:
    """Return a job's first (b, t) pair and its count of pairs, in the memory order of `rows`."""
    first = job * chunk_size
    b, t = divmod(first, frame_count)
    if rows[3] > rows[2]:
        t, b = divmod(first, batch_size)
    return b, t, min(chunk_size, batch_size * frame_count - first)


@inline
def _get_next_pair(
    b: int, t: int, rows: StridedRows, batch_size: int, frame_count: int
) -> tuple[int, int]:
    if rows[3] > rows[2]:  # time-major, as for CTC
        return (b + 1, t) if b + 1 < batch_size else (0, t + 1)
    return (b, t + 1) if t + 1 < frame_count else (b + 1, 0)


@inline
def count_arcs(arc_classes: Array) -> int:
    """Return the number of valid classes in `arc_classes`, whose -1 padding comes last."""
    low, high = 0, len(arc_classes)
    if high and arc_classes[np.uint64(high - 1)] >= 0:
        return high
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if arc_classes[np.uint64(middle)] >= 0 else (low, middle)
    return low


@inline
def _gather_row(x: Array, arc_classes: Array, shift: float, fill: float, out: Array) -> None:
    """Write `x[arc_classes] - shift` to `out`, and `fill` to the remaining elements."""
    valid_arc_count = count_arcs(arc_classes)
    for j in range(valid_arc_count):
        out[j] = x[np.uint64(arc_classes[j])] - shift
    for j in range(valid_arc_count, len(out), simd.get_lane_count(out)):
        simd.store(out, j, len(out) - j, fill)


@inline
def _sum_array(values: Array) -> float:
    sums = simd.splat(values, 0.0)
    for j in range(0, len(values), simd.get_lane_count(values)):
        sums = sums + simd.load(values, j, len(values) - j, 0.0)
    return np.float64(simd.lane_sum(sums))


@inline
def _exp(x: Any, shift: float, correction: float) -> Any:
    """Return exp(x - shift + correction). `shift` must be exact in the lanes' dtype."""
    y = (x - shift) * LOG2_E + correction * LOG2_E
    exponent = simd.rint(y)
    scale = simd.power_of_two(exponent)
    return where_less(y, MIN_EXPONENT, 0.0, simd.exp2m1(y - exponent) * scale + scale)


@inline
def compute_log_sum_exp(x: Array, row_tangent: Array, logits_tangent: Any) -> tuple[float, float]:
    """Return logsumexp(x), and the softmax-weighted mean of `row_tangent`."""
    class_count, lane_count = len(x), simd.get_lane_count(x)
    lane_maxima = simd.splat(x, -np.inf)
    for v in range(0, class_count, lane_count):
        values = simd.load(x, v, class_count - v, -np.inf)
        lane_maxima = where_less(lane_maxima, values, values, lane_maxima)
    maximum = simd.lane_max(lane_maxima)
    # Below this bound the logarithm of the sum would be lost in rounding: the row counts as masked.
    maximum = maximum if maximum >= -MAX_LOG_Z else 0.0
    sums = weighted_sums = simd.splat(x, 0.0)
    for v in range(0, class_count, lane_count):
        terms = _exp(simd.load(x, v, class_count - v, -np.inf), maximum, 0.0)
        sums = sums + terms
        if logits_tangent is not None:
            weighted_sums = weighted_sums + terms * simd.load(row_tangent, v, class_count - v, 0.0)
    total = np.float64(simd.lane_sum(sums))
    if total == 0:  # every class is masked: the scores stay as they are
        return 0.0, 0.0
    return maximum + math.log(total), simd.lane_sum(weighted_sums) / total


@inline
def _zero_row(row: Array) -> None:
    """The last vector overlaps the one before it, since a masked store is slow on some CPUs."""
    lane_count = simd.get_lane_count(row)
    for v in range(0, len(row) - lane_count, lane_count):
        simd.store(row, v, lane_count, 0.0)
    simd.store(row, max(len(row) - lane_count, 0), len(row), 0.0)


@inline
def _copy_nontemporal(source: Array, out: Array) -> None:
    """Copy a row of at least one vector. `parallel_for`'s atomic job counter orders the stores."""
    lane_count = simd.get_lane_count(out)
    start = -np.int64(out.ctypes.data) // out.itemsize % lane_count
    stop = len(out) - (len(out) - start) % lane_count
    for v in range(start):
        simd.store_nontemporal(out, v, source[v])
    for v in range(start, stop, lane_count):
        simd.store_nontemporal(out, v, simd.load(source, v, lane_count, 0.0))
    for v in range(stop, len(out)):
        simd.store_nontemporal(out, v, source[np.uint64(v)])


@task
def gather_rows(
    job: int,
    thread: int,
    chunk_size: int,
    logits: StridedRows,
    logits_tangent: Any,
    class_count: int,
    arc_classes: Array,
    lengths: Array,
    normalize: bool,
    scores: Array,
    log_normalizers: Array,
) -> None:
    """Fill `scores[0]` and `log_normalizers[0]`, and index 1 of both with their tangents."""
    batch_size, frame_count, position_count = scores.shape[1:4]
    b, t, pair_count = _get_job_range(job, chunk_size, logits, batch_size, frame_count)
    for _ in range(pair_count):
        for g in range(min(position_count, lengths[b, 1] + 1) if t < lengths[b, 0] else 0):
            x = row_tangent = get_row(logits, b, t, g, class_count)
            if logits_tangent is not None:
                row_tangent = get_row(logits_tangent, b, t, g, class_count)
            log_normalizer = mean = 0.0
            if normalize:
                log_normalizer, mean = compute_log_sum_exp(x, row_tangent, logits_tangent)
                log_normalizers[0, b, t, g] = log_normalizer
                if logits_tangent is not None:
                    log_normalizers[1, b, t, g] = mean
            _gather_row(x, arc_classes[b, g], log_normalizer, -np.inf, scores[0, b, t, g])
            if logits_tangent is not None:
                _gather_row(row_tangent, arc_classes[b, g], mean, 0.0, scores[1, b, t, g])
        b, t = _get_next_pair(b, t, logits, batch_size, frame_count)


@task
def scatter_rows(
    job: int,
    thread: int,
    chunk_size: int,
    logits: StridedRows,
    logits_tangent: Any,
    class_count: int,
    arc_classes: Array,
    arc_weights: Array,
    occupancy: Array,
    log_normalizers: Array,
    grad_log_z: Array,
    clamp: float,
    out: StridedRows,
    is_zeroed: bool,
    row_buffers: Array,
) -> None:
    """Write the gradient of each row of logits to `out`.

    It is grad_log_z * clamp(scatter(arc_weights) - softmax * (sum(arc_weights) + hessian_term)).
    With `logits_tangent`, hessian_term is sum(occupancy) * (logits_tangent - its mean); otherwise
    it is 0. If `log_normalizers` is empty, the softmax term is omitted. Unless `row_buffers` is
    empty, each row is computed in the thread's buffer, then written past the cache.
    """
    batch_size, frame_count, position_count, arc_count = arc_weights.shape
    lane_count = simd.get_lane_count(out[0])
    b, t, pair_count = _get_job_range(job, chunk_size, out, batch_size, frame_count)
    for _ in range(pair_count):
        for g in range(position_count):
            row = out_row = get_row(out, b, t, g, class_count)
            if row_buffers.size:
                row = row_buffers[thread, :class_count]
            weight_sum = occupancy_sum = 0.0
            if len(log_normalizers):
                weight_sum = _sum_array(arc_weights[b, t, g])
                if logits_tangent is not None:
                    occupancy_sum = _sum_array(occupancy[b, t, g])
            scale = row.dtype.type(1.0 if clamp > 0 else grad_log_z[b])
            if weight_sum == 0 and occupancy_sum == 0:
                if not is_zeroed:
                    _zero_row(row)
            else:
                x = get_row(logits, b, t, g, class_count)
                log_normalizer = log_normalizers[0, b, t, g]
                shift = simd.get_lane(simd.splat(x, log_normalizer), 0)
                for v in range(0, class_count, lane_count):
                    factor = simd.splat(x, -weight_sum * scale)
                    if logits_tangent is not None:
                        row_tangent = simd.load(
                            get_row(logits_tangent, b, t, g, class_count), v, class_count - v, 0.0
                        )
                        factor = factor - (row_tangent - log_normalizers[1, b, t, g]) * (
                            occupancy_sum * scale
                        )
                    softmax = _exp(
                        simd.load(x, v, class_count - v, -np.inf), shift, shift - log_normalizer
                    )
                    simd.store(row, v, class_count - v, softmax * factor)
            cell_classes = arc_classes[b, g]
            cell_weights = arc_weights[b, t, g]
            has_nonzero_weight = False
            next_weights = arc_weights[b, min(t + 1, frame_count - 1), g]
            for j in range(0, arc_count, lane_count):
                simd.prefetch(next_weights, j)
                if simd.any_nonzero(simd.load(cell_weights, j, arc_count - j, 0.0)):
                    has_nonzero_weight = True
                    for k in range(np.uint64(j), np.uint64(min(j + lane_count, arc_count))):
                        if cell_classes[k] < 0:
                            break
                        row[np.uint64(cell_classes[k])] += cell_weights[k] * scale
            for v in range(0, class_count if clamp > 0 and has_nonzero_weight else 0, lane_count):
                values = simd.load(row, v, class_count - v, 0.0)
                values = where_less(values, -clamp, -clamp, values)
                values = where_less(clamp, values, clamp, values)
                simd.store(row, v, class_count - v, values * grad_log_z[b])
            if row_buffers.size:
                _copy_nontemporal(row, out_row)
        b, t = _get_next_pair(b, t, out, batch_size, frame_count)


@kernel
def gather_arc_scores(thread_config: ThreadConfig, job_count: int, arguments: Any) -> None:
    parallel_for(thread_config, job_count, gather_rows, arguments)


@kernel
def scatter_arc_gradients(thread_config: ThreadConfig, job_count: int, arguments: Any) -> None:
    parallel_for(thread_config, job_count, scatter_rows, arguments)
