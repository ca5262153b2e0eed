"""The RNN-T recursion and occupancy. `losses.kernels.triton.lattice` describes the arguments."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from losses.kernels.triton import lattice
from losses.kernels.triton.extended_float import (
    add,
    from_log,
    make_one_hot,
    multiply,
    normalize,
    shift_up,
)
from losses.kernels.triton.lattice import NEG_INF, load_with_tangent


@triton.jit
def _load_steps(source, first_step, PREFETCH: tl.constexpr, HAS_BOUNDARY: tl.constexpr):
    """Return each step's scores of the label and blank arcs into each lane, and its boundary state.

    Outside the lattice the blank has probability 1, so a lane holds its state.
    """
    arrays, offsets, strides, masks, frame_count = source
    scores, score_tangents, states, state_tangents = arrays
    is_position, has_label, is_backward = masks
    steps = ()
    for index in tl.static_range(PREFETCH):
        step = first_step + index
        frame = step - tl.arange(0, is_position.shape[0])
        label = load_with_tangent(
            scores, score_tangents, offsets[0] + step * strides[0],
            has_label & (frame >= 0) & (frame < frame_count), NEG_INF,
        )  # fmt: skip
        blank_frame = frame + is_backward - 1
        blank = load_with_tangent(
            scores, score_tangents, offsets[1] + step * strides[0],
            is_position & (blank_frame >= 0) & (blank_frame < frame_count), 0,
        )  # fmt: skip
        boundary = lattice.load_boundary(
            states, state_tangents, offsets[2] + step * strides[1], step < frame_count, HAS_BOUNDARY
        )
        steps += ((label, blank, boundary),)  # type: ignore[assignment]
    return steps


@triton.jit(do_not_specialize=[*lattice.SIZE_ARGUMENTS, "block_start"])
def compute_alpha_beta(
    scores, score_tangents, lengths, states, state_tangents, log_z, batch_stride, frame_stride,
    max_frames, state_width, result, block_start,
    BLOCK: tl.constexpr, PREFETCH: tl.constexpr, HAS_BOUNDARY: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Iterate over anti-diagonals. Beta counts frames and tokens from the last cell."""
    has_tangent: tl.constexpr = score_tangents is not None
    row, is_backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    frame_stride, state_stride = frame_stride.to(tl.int64), state_width.to(tl.int64)
    frame_count = tl.load(lengths + 2 * row).to(tl.int32)
    token_count = tl.load(lengths + 2 * row + 1).to(tl.int32)
    if block_start <= token_count:
        lanes = tl.arange(0, BLOCK)
        u = block_start + lanes
        # Each lane's cell at step 0. Alpha takes the arcs into a cell, and beta those out of it.
        cell_offset = row * batch_stride + tl.where(
            is_backward == 1,
            (frame_count - 1 + lanes) * frame_stride + 2 * (token_count - u),
            2 * u - lanes * frame_stride,
        )
        state_offset = (is_backward * tl.num_programs(0) + row) * max_frames * state_stride
        offsets = (
            cell_offset + 2 * is_backward - 1,
            cell_offset + (is_backward - 1) * frame_stride,
            state_offset + block_start - 1,
        )
        strides = (1 - 2 * is_backward) * frame_stride, state_stride
        masks = u <= token_count, (u > 0) & (u <= token_count), is_backward
        arrays = scores, score_tangents, states, state_tangents
        source = arrays, offsets, strides, masks, frame_count

        state = make_one_hot(u == 0, COMPUTE_DTYPE)
        is_valid, steps = u >= 0, _load_steps(source, 0, PREFETCH, HAS_BOUNDARY)
        # One more step than there are diagonals takes the final blank.
        step_count = frame_count + tl.minimum(token_count - block_start, BLOCK - 1) + 1
        for first_step in range(0, step_count, PREFETCH):
            next_steps = _load_steps(source, first_step + PREFETCH, PREFETCH, HAS_BOUNDARY)
            for index in tl.static_range(PREFETCH):
                label_score, blank_score, boundary = steps[index]
                previous_state = shift_up(state, from_log(boundary, COMPUTE_DTYPE), has_tangent)
                state = add(
                    multiply(state, from_log(blank_score, COMPUTE_DTYPE)),
                    multiply(previous_state, from_log(label_score, COMPUTE_DTYPE)),
                )
                frame = first_step + index - lanes
                lattice.store_state(
                    states, state_tangents, state_offset + frame * state_stride + u, state,
                    masks[0] & (frame >= 0) & (frame < frame_count),
                )  # fmt: skip
                is_valid &= lattice.are_scores_valid(label_score, blank_score)
            state, steps = normalize(state), next_steps
        if is_backward == 0:
            z = lattice.reduce_log_z(log_z, row, state, u == token_count, is_valid, HAS_BOUNDARY)
            lattice.store_log_z(log_z, result, row, z[0], z[1], has_tangent)


@triton.jit(do_not_specialize=lattice.SIZE_ARGUMENTS)
def compute_occupancy(
    scores, score_tangents, lengths, states, state_tangents, log_z, batch_stride, frame_stride,
    max_frames, state_width, out,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, MIN_LOG_OCCUPANCY: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    row, batch_size, t, frame_count, token_count = lattice.locate_frames(lengths, max_frames, ROWS)
    frame_offset = row * batch_stride + t * frame_stride
    for first_column in range(0, frame_stride, BLOCK):
        column = first_column + tl.arange(0, BLOCK)[None]
        u, is_label = column // 2, column % 2
        is_valid = (t < frame_count) & (u + is_label <= token_count)
        remaining_frames = frame_count - 2 - t + is_label
        remaining_tokens = token_count - u - is_label
        arc = load_with_tangent(scores, score_tangents, frame_offset + column, is_valid, NEG_INF)
        alpha_offset = (row * max_frames + t) * state_width + u
        alpha = load_with_tangent(states, state_tangents, alpha_offset, is_valid, NEG_INF)
        beta_frame = (batch_size + row) * max_frames + remaining_frames
        beta, beta_tangent = load_with_tangent(
            states, state_tangents, beta_frame * state_width + remaining_tokens,
            is_valid & (remaining_frames >= 0), NEG_INF,
        )  # fmt: skip
        beta = tl.where((remaining_frames < 0) & (remaining_tokens == 0), 0.0, beta)
        occupancy = lattice.compute_occupancy(
            alpha[0] + arc[0] + beta, alpha[1] + arc[1] + beta_tangent, log_z, row, is_valid,
            MIN_LOG_OCCUPANCY, score_tangents is not None, COMPUTE_DTYPE,
        )  # fmt: skip
        tl.store(out + frame_offset + column, occupancy, (t < max_frames) & (column < frame_stride))
