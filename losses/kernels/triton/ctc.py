"""The CTC recursion and occupancy. `losses.kernels.triton.lattice` describes the arguments.

`scores` has one column for each arc or, if `arc_classes` is given, one for each class. The kernels
then read the caller's log-probabilities in place.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from losses import types
from losses.kernels.triton import lattice
from losses.kernels.triton.extended_float import (
    add,
    from_log,
    make_one_hot,
    multiply,
    normalize,
    select,
    shift_up,
)
from losses.kernels.triton.lattice import NEG_INF, load_with_tangent

TOKEN_SLOT, NEXT_TOKEN, FIRST_TOKEN = map(
    tl.constexpr, (types.TOKEN_SLOT, types.NEXT_TOKEN, types.FIRST_TOKEN)
)
_SIZE_ARGUMENTS = [*lattice.SIZE_ARGUMENTS, "arc_count", "link_width"]


@triton.jit
def _get_column(arc_classes, row, arc_count, slot, mask):
    return slot if arc_classes is None else tl.load(arc_classes + row * arc_count + slot, mask, 0)


@triton.jit
def _load_steps(source, first_step, PREFETCH: tl.constexpr, HAS_BOUNDARY: tl.constexpr):
    """Return each step's label scores, blank score and boundary state.

    Steps beyond the last frame emit the blank with probability 1, which leaves Z in the last lane.
    """
    arrays, offsets, strides, is_token, frame_count = source
    scores, score_tangents, states, state_tangents = arrays
    steps = ()
    for index in tl.static_range(PREFETCH):
        step = first_step + index
        frame_offset, is_frame = step * strides[0], step < frame_count
        label = load_with_tangent(
            scores, score_tangents, offsets[0] + frame_offset, is_token & is_frame, NEG_INF
        )
        blank = load_with_tangent(scores, score_tangents, offsets[1] + frame_offset, is_frame, 0)
        boundary = lattice.load_boundary(
            states, state_tangents, offsets[2] + (step - 1) * strides[1],
            (step > 0) & (step <= frame_count), HAS_BOUNDARY,
        )  # fmt: skip
        steps += ((label, blank, boundary),)  # type: ignore[assignment]
    return steps


@triton.jit(do_not_specialize=[*_SIZE_ARGUMENTS, "block_start"])
def compute_alpha_beta(
    scores, score_tangents, lengths, states, state_tangents, log_z, batch_stride, frame_stride,
    max_frames, state_width, arc_classes, label_links, arc_count, link_width, result, block_start,
    BLOCK: tl.constexpr, PREFETCH: tl.constexpr, HAS_BOUNDARY: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Store the label states. Beta is the same recursion on reversed frames and labels."""
    has_tangent: tl.constexpr = score_tangents is not None
    row, is_backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    frame_stride, state_stride = frame_stride.to(tl.int64), state_width.to(tl.int64)
    frame_count = tl.load(lengths + 2 * row).to(tl.int32)
    token_count = tl.load(lengths + 2 * row + 1).to(tl.int32)
    if token_count > frame_count:
        lattice.store_log_z(log_z, result, row, NEG_INF, 0.0, has_tangent)
    elif block_start <= token_count:
        u = block_start + tl.arange(0, BLOCK)
        is_token, direction = u < token_count, 1 - 2 * is_backward
        slots = label_links + (3 * row + TOKEN_SLOT) * link_width
        slots += tl.where(is_backward == 1, token_count - 1 - u, u)
        slot = tl.load(slots, is_token, 0)
        is_repeat = slot == tl.load(slots - direction, is_token & (u > 0), 0)
        frame_offset = row * batch_stride + is_backward * (frame_count - 1) * frame_stride
        state_offset = (is_backward * tl.num_programs(0) + row) * max_frames * state_stride
        offsets = (
            frame_offset + _get_column(arc_classes, row, arc_count, slot, is_token),
            frame_offset + _get_column(arc_classes, row, arc_count, 0, True),
            state_offset + block_start - 1,
        )
        strides = direction * frame_stride, state_stride
        arrays = scores, score_tangents, states, state_tangents
        source = arrays, offsets, strides, is_token, frame_count

        blank, label = make_one_hot(u == 0, COMPUTE_DTYPE), make_one_hot(u < 0, COMPUTE_DTYPE)
        is_valid, steps = u >= 0, _load_steps(source, 0, PREFETCH, HAS_BOUNDARY)
        for first_step in range(0, frame_count + 1, PREFETCH):
            next_steps = _load_steps(source, first_step + PREFETCH, PREFETCH, HAS_BOUNDARY)
            for index in tl.static_range(PREFETCH):
                label_score, blank_score, boundary = steps[index]
                blank_input = add(
                    blank, shift_up(label, from_log(boundary, COMPUTE_DTYPE), has_tangent)
                )
                label_input = add(label, select(is_repeat, blank, blank_input))
                label = multiply(label_input, from_log(label_score, COMPUTE_DTYPE))
                blank = multiply(blank_input, from_log(blank_score, COMPUTE_DTYPE))
                step = first_step + index
                lattice.store_state(
                    states, state_tangents, state_offset + step * state_stride + u, label,
                    is_token & (step < frame_count),
                )  # fmt: skip
                is_valid &= lattice.are_scores_valid(label_score, blank_score)
            blank, label, steps = normalize(blank), normalize(label), next_steps
        if is_backward == 0:
            z = lattice.reduce_log_z(log_z, row, blank, u == token_count, is_valid, HAS_BOUNDARY)
            lattice.store_log_z(log_z, result, row, z[0], z[1], has_tangent)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def compute_occupancy(
    scores, score_tangents, lengths, states, state_tangents, log_z, batch_stride, frame_stride,
    max_frames, state_width, arc_classes, label_links, arc_count, link_width, out,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, MIN_LOG_OCCUPANCY: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Sum the occupancy of each class's tokens, following `label_links`.

    The blank's occupancy is the remainder, since a frame's occupancies sum to 1.
    """
    has_tangent: tl.constexpr = score_tangents is not None
    row, batch_size, t, frame_count, token_count = lattice.locate_frames(lengths, max_frames, ROWS)
    label_links += 3 * row * link_width
    out += (row * max_frames + t) * arc_count
    frame_offset = row * batch_stride + t * frame_stride
    alpha_offset = (row * max_frames + t) * state_width
    beta_frame = (batch_size + row) * max_frames + frame_count - 1 - t
    beta_offset = beta_frame * state_width + token_count - 1
    label_occupancy = tl.zeros([ROWS, 1], COMPUTE_DTYPE)
    for first_slot in range(0, arc_count, BLOCK):
        slot = first_slot + tl.arange(0, BLOCK)[None]
        u = tl.load(label_links + FIRST_TOKEN * link_width + slot, slot < arc_count, -1)
        score_offset = frame_offset + _get_column(arc_classes, row, arc_count, slot, u >= 0)
        score = load_with_tangent(
            scores, score_tangents, score_offset, (t < frame_count) & (u >= 0), NEG_INF
        )
        class_occupancy = tl.zeros([ROWS, BLOCK], COMPUTE_DTYPE)
        while tl.max(u) >= 0:
            is_valid = (t < frame_count) & (u >= 0)
            alpha = load_with_tangent(states, state_tangents, alpha_offset + u, is_valid, NEG_INF)
            beta = load_with_tangent(states, state_tangents, beta_offset - u, is_valid, NEG_INF)
            # Alpha and beta both include the label's score, so it is subtracted once.
            class_occupancy += lattice.compute_occupancy(
                alpha[0] - score[0].to(tl.float64) + beta[0],
                alpha[1] - score[1].to(tl.float64) + beta[1],
                log_z, row, is_valid, MIN_LOG_OCCUPANCY, has_tangent, COMPUTE_DTYPE,
            )  # fmt: skip
            u = tl.load(label_links + NEXT_TOKEN * link_width + u, u >= 0, -1)
        tl.store(out + slot, class_occupancy, (t < max_frames) & (slot > 0) & (slot < arc_count))
        label_occupancy += tl.sum(class_occupancy, 1, keep_dims=True)
    row_log_z = tl.load(log_z + 2 * row).broadcast_to(label_occupancy.shape)
    blank_offset = frame_offset + _get_column(arc_classes, row, arc_count, 0, True)
    blank_score = tl.load(scores + blank_offset, t < frame_count, NEG_INF).to(tl.float64)
    blank_occupancy = (0.0 if has_tangent else 1.0) - label_occupancy
    blank_occupancy = tl.where(row_log_z != row_log_z, float("nan"), blank_occupancy)
    is_possible = (blank_score != NEG_INF) & (row_log_z != NEG_INF)
    tl.store(out, tl.where(is_possible, blank_occupancy, 0), t < max_frames)
