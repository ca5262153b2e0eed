"""Kernels that gather arc scores from logits, and scatter arc gradients back to the logits.

`losses.kernels.cpu.softmax` gives the formulas.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from losses.kernels.triton.extended_float import LOG2_E, NEG_INF
from losses.kernels.triton.lattice import MAX_LOG_Z

_SIZE_ARGUMENTS = ["row_count", "frame_count", "position_count", "arc_count"]


@triton.jit
def init_softmax_state(ROWS: tl.constexpr, COMPUTE_DTYPE: tl.constexpr):
    return (
        tl.full([ROWS], NEG_INF, COMPUTE_DTYPE),
        tl.zeros([ROWS], COMPUTE_DTYPE),
        tl.zeros([ROWS], COMPUTE_DTYPE),
    )


@triton.jit
def _exp(x):
    # Unlike `tl.exp`, this is one instruction in float32: it flushes denormal results to zero.
    return tl.exp2(x * LOG2_E)


@triton.jit
def _get_shift(maximum):
    """Logits that are all below -MAX_LOG_Z count as masked: their sum of exps is 0."""
    return tl.where(maximum >= -MAX_LOG_Z, maximum, 0)


@triton.jit
def compute_softmax_state(x, tangent, HAS_TANGENT: tl.constexpr):
    """Return each row's (maximum, sum of exps, sum of exps * tangent) for a block of logits."""
    maximum = tl.max(x, 1)
    terms = _exp(x - _get_shift(maximum)[:, None])
    weighted_sum = tl.sum(terms * tangent, 1) if HAS_TANGENT else tl.zeros_like(maximum)
    return maximum, tl.sum(terms, 1), weighted_sum


@triton.jit
def merge_softmax_states(a, b):
    maximum = tl.maximum(a[0], b[0])
    shift = _get_shift(maximum)
    a_scale, b_scale = _exp(a[0] - shift), _exp(b[0] - shift)
    return maximum, a[1] * a_scale + b[1] * b_scale, a[2] * a_scale + b[2] * b_scale


@triton.jit
def finalize_softmax_state(state):
    """Return the float64 logsumexp and the mean tangent. Both are 0 if every class is masked."""
    maximum, exp_sum, weighted_sum = state
    is_masked = exp_sum == 0
    exp_sum = tl.where(is_masked, 1, exp_sum)
    return tl.where(is_masked, 0, maximum).to(tl.float64) + tl.log(exp_sum), weighted_sum / exp_sum


@triton.jit
def compute_softmax(x, log_normalizer):
    high = log_normalizer.to(x.dtype)
    x -= high[:, None]
    if log_normalizer.dtype != x.dtype:  # in two parts, so that no logit is converted to float64
        x += (high - log_normalizer).to(x.dtype)[:, None]
    return _exp(x)


@triton.jit
def _unravel_row(row, frame_count, position_count):
    return (
        row // (frame_count * position_count),
        row // position_count % frame_count,
        row % position_count,
    )


@triton.jit
def _get_row_offset(b, t, g, strides):
    return (b * strides[0] + t * strides[1] + g * strides[2])[:, None]


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def gather_arc_scores(
    logits, strides, logits_tangent, tangent_strides, arc_classes, lengths, scores, log_normalizers,
    row_count, frame_count, position_count, arc_count, class_count,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ARC_BLOCK: tl.constexpr, NORMALIZE: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    HAS_TANGENT: tl.constexpr = logits_tangent is not None
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    b, t, g = _unravel_row(row, frame_count, position_count)
    in_bounds = row < row_count
    is_valid = (t < tl.load(lengths + 2 * b, in_bounds, 0)) & (
        g <= tl.load(lengths + 2 * b + 1, in_bounds, 0)
    )
    logits += _get_row_offset(b, t, g, strides)
    if HAS_TANGENT:
        logits_tangent += _get_row_offset(b, t, g, tangent_strides)
    state = init_softmax_state(ROWS, COMPUTE_DTYPE)
    if NORMALIZE:
        for block_start in range(0, class_count, BLOCK):
            v = block_start + tl.arange(0, BLOCK)[None]
            mask = is_valid[:, None] & (v < class_count)
            x = tl.load(logits + v, mask, NEG_INF).to(COMPUTE_DTYPE)
            tangent = tl.load(logits_tangent + v, mask, 0).to(COMPUTE_DTYPE) if HAS_TANGENT else x
            state = merge_softmax_states(state, compute_softmax_state(x, tangent, HAS_TANGENT))
    log_normalizer, mean = finalize_softmax_state(state)
    if NORMALIZE:
        tl.store(log_normalizers + row, log_normalizer, in_bounds)
        if HAS_TANGENT:
            tl.store(log_normalizers + row_count + row, mean, in_bounds)
    for block_start in range(0, arc_count, ARC_BLOCK):
        j = block_start + tl.arange(0, ARC_BLOCK)[None]
        mask = is_valid[:, None] & (j < arc_count)
        v = tl.load(arc_classes + (b * position_count + g)[:, None] * arc_count + j, mask, -1)
        score = tl.load(logits + v, v >= 0, NEG_INF).to(tl.float64) - log_normalizer[:, None]
        tl.store(scores + row[:, None] * arc_count + j, score, mask)
        if HAS_TANGENT:
            score_tangent = tl.load(logits_tangent + v, v >= 0, 0).to(tl.float64) - mean[:, None]
            tl.store(scores + (row_count + row[:, None]) * arc_count + j, score_tangent, mask)


@triton.jit
def _sum_arcs(arc_values, row, in_bounds, arc_count, ARC_BLOCK: tl.constexpr):
    sums = tl.zeros([row.shape[0], ARC_BLOCK], arc_values.dtype.element_ty)
    for block_start in range(0, arc_count, ARC_BLOCK):
        j = block_start + tl.arange(0, ARC_BLOCK)[None]
        mask = in_bounds[:, None] & (j < arc_count)
        sums += tl.load(arc_values + row[:, None] * arc_count + j, mask, 0)
    return tl.sum(sums, 1, keep_dims=True)


@triton.jit
def _compute_gradient(value, v, mask, scale, softmax_terms, CLAMP: tl.constexpr):
    """Return the gradient of the classes `v`, whose arcs' weights are `value`."""
    if len(softmax_terms) > 0:
        logits, log_normalizer, factor = softmax_terms[:3]
        if len(softmax_terms) > 3:
            logits_tangent, occupancy_sum, mean = softmax_terms[3:]
            tangent = tl.load(logits_tangent + v, mask, 0).to(value.dtype)
            factor = factor + occupancy_sum * (tangent - mean)
        x = tl.load(logits + v, mask, NEG_INF).to(value.dtype)
        value -= compute_softmax(x, log_normalizer) * factor
    if CLAMP > 0:
        bound = tl.full([], CLAMP, value.dtype)
        value = tl.where(value > bound, bound, tl.where(value < -bound, -bound, value))
    return tl.where(mask, value * scale, 0)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def scatter_arc_gradients(
    logits, strides, logits_tangent, tangent_strides, out, out_strides, arc_classes, arc_weights,
    log_normalizers, hessian_terms, grad_log_z, row_count, frame_count, position_count, arc_count,
    class_count,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ARC_BLOCK: tl.constexpr, CLAMP: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Write the softmax term for every class, then overwrite the classes that have an arc."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    b, t, g = _unravel_row(row, frame_count, position_count)
    in_bounds = row < row_count
    scale = tl.load(grad_log_z + b, in_bounds, 0).to(COMPUTE_DTYPE)[:, None]
    out += _get_row_offset(b, t, g, out_strides)
    softmax_terms, has_softmax_term = (), tl.zeros([ROWS, 1], tl.int1)
    if log_normalizers is not None:
        weight_sum = _sum_arcs(arc_weights, row, in_bounds, arc_count, ARC_BLOCK)
        log_normalizer = tl.load(log_normalizers + row, in_bounds, 0)
        logits += _get_row_offset(b, t, g, strides)
        softmax_terms = logits, log_normalizer, weight_sum  # type: ignore[assignment]
        has_softmax_term = weight_sum != 0
        if hessian_terms is not None:
            occupancy_sum = _sum_arcs(hessian_terms[0], row, in_bounds, arc_count, ARC_BLOCK)
            mean = tl.load(hessian_terms[1] + row, in_bounds, 0).to(COMPUTE_DTYPE)[:, None]
            logits_tangent += _get_row_offset(b, t, g, tangent_strides)
            softmax_terms += (logits_tangent, occupancy_sum, mean)  # type: ignore[assignment]
            has_softmax_term |= occupancy_sum != 0
    for block_start in range(0, class_count, BLOCK):
        v = block_start + tl.arange(0, BLOCK)[None]
        zeros, mask = tl.zeros([ROWS, BLOCK], COMPUTE_DTYPE), has_softmax_term & (v < class_count)
        gradient = _compute_gradient(zeros, v, mask, scale, softmax_terms, CLAMP)
        tl.store(out + v, gradient, in_bounds[:, None] & (v < class_count))
    tl.debug_barrier()  # orders the two stores to an address, which different threads make
    arc_classes += (b * position_count + g)[:, None] * arc_count
    for block_start in range(0, arc_count, ARC_BLOCK):
        j = block_start + tl.arange(0, ARC_BLOCK)[None]
        is_arc = in_bounds[:, None] & (j < arc_count)
        weight = tl.load(arc_weights + row[:, None] * arc_count + j, is_arc, 0)
        arc_class = tl.load(arc_classes + j, is_arc, -1)
        is_arc = (weight != 0) & (arc_class >= 0)
        arc_gradient = _compute_gradient(weight, arc_class, is_arc, scale, softmax_terms, CLAMP)
        tl.store(out + arc_class, arc_gradient, is_arc)
