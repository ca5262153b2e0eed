"""Parts that the CTC and RNN-T kernels share.

In a recursion, one program processes one utterance (grid axis 0) in one direction (axis 1), with
one token position per lane and its state in registers. It loads the scores of `PREFETCH` steps
while it computes the steps before them. A target longer than `BLOCK` takes one launch per block,
which reads its boundary state, that of the token just before it, from the previous launch.

`states` is (directions, B, T, U + 1): the float64 logs of alpha and beta. `state_tangents` and
`score_tangents` have the layouts of their values, and are None in a first-order pass.
`log_z` is (B, 2): log Z and its tangent in float64. `result` gets one of them, in the loss's dtype.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from losses import types
from losses.kernels.triton import extended_float
from losses.kernels.triton.extended_float import NEG_INF

MAX_LOG_Z = tl.constexpr(types.MAX_LOG_Z)
SIZE_ARGUMENTS = ["batch_stride", "frame_stride", "max_frames", "state_width"]


@triton.jit
def load_with_tangent(values, tangents, offset, mask, other):
    value = tl.load(values + offset, mask, other)
    return value, tl.zeros_like(value) if tangents is None else tl.load(tangents + offset, mask, 0)


@triton.jit
def store_state(states, state_tangents, offset, state, mask):
    value, tangent = extended_float.to_log(state)
    tl.store(states + offset, value, mask)
    if state_tangents is not None:
        tl.store(state_tangents + offset, tangent, mask)


@triton.jit
def load_boundary(states, state_tangents, offset, mask, HAS_BOUNDARY: tl.constexpr):
    boundary = tl.full([], NEG_INF, tl.float64), tl.full([], 0, tl.float64)
    if HAS_BOUNDARY:
        boundary = load_with_tangent(states, state_tangents, offset, mask, NEG_INF)
    return boundary


@triton.jit
def are_scores_valid(label_score, blank_score):
    label_score, blank_score = tl.broadcast(
        label_score[0].to(tl.float64), blank_score[0].to(tl.float64)
    )
    return (label_score <= MAX_LOG_Z) & (blank_score <= MAX_LOG_Z)


@triton.jit
def store_log_z(log_z, result, row, value, tangent, HAS_TANGENT: tl.constexpr):
    tl.store(log_z + 2 * row, value)
    tl.store(log_z + 2 * row + 1, tangent)
    tl.store(result + row, tangent if HAS_TANGENT else value)


@triton.jit
def reduce_log_z(log_z, row, state, is_last_lane, is_valid, HAS_BOUNDARY: tl.constexpr):
    """Return log Z and its tangent, from the lane where `is_last_lane`.

    Both are NaN if this block or an earlier one read a score that is NaN or above MAX_LOG_Z.
    """
    value, tangent = extended_float.to_log(state)
    value = tl.sum(tl.where(is_last_lane, value, 0))
    has_path = value >= -MAX_LOG_Z
    tangent = tl.where(has_path, tl.sum(tl.where(is_last_lane, tangent, 0)), 0)
    if HAS_BOUNDARY:
        previous_log_z = tl.load(log_z + 2 * row).broadcast_to(is_valid.shape)
        is_valid &= previous_log_z == previous_log_z
    is_valid = (tl.min(is_valid.to(tl.int32)) > 0) & (value <= MAX_LOG_Z)
    value = tl.where(has_path, value, NEG_INF)
    return tl.where(is_valid, value, float("nan")), tl.where(is_valid, tangent, float("nan"))


@triton.jit
def locate_frames(lengths, max_frames, ROWS: tl.constexpr):
    """Return an occupancy program's utterance, batch size, frames (a column) and lengths."""
    block_count = tl.cdiv(max_frames, ROWS)
    row = (tl.program_id(0) // block_count).to(tl.int64)
    t = (tl.program_id(0) % block_count * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    frame_count, token_count = tl.load(lengths + 2 * row), tl.load(lengths + 2 * row + 1)
    return row, tl.num_programs(0) // block_count, t, frame_count, token_count


@triton.jit
def compute_occupancy(
    value, tangent, log_z, row, is_valid, MIN_LOG_OCCUPANCY: tl.constexpr,
    HAS_TANGENT: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Return exp(value) / Z, or its tangent if `HAS_TANGENT`."""
    row_log_z = tl.load(log_z + 2 * row).broadcast_to(value.shape)
    log_occupancy = (value - row_log_z).to(COMPUTE_DTYPE)
    is_nonzero = is_valid & (row_log_z > NEG_INF) & (log_occupancy > MIN_LOG_OCCUPANCY)
    occupancy = tl.exp(tl.where(is_nonzero, log_occupancy, 0))
    if HAS_TANGENT:
        occupancy *= (tangent - tl.load(log_z + 2 * row + 1)).to(COMPUTE_DTYPE)
    return tl.where(
        is_valid & (row_log_z != row_log_z), float("nan"), tl.where(is_nonzero, occupancy, 0)
    )
