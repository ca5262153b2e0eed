"""The RNN-T forward-backward recursion, in strips of eight token positions.

    alpha[t, u] = alpha[t - 1, u] * p(blank at t - 1, u) + alpha[t, u - 1] * p(label at t, u - 1)

Lane k of a strip is k frames behind lane 0, so each vector is a segment of an anti-diagonal.
`boundary_state` stores each step's vector for the next strip.
"""

from typing import Any

import numpy as np

from losses.kernels.cpu import extended_float as xfloat
from losses.kernels.cpu import simd
from losses.kernels.cpu.extended_float import LANES, ExtendedFloat
from losses.kernels.cpu.simd import inline, kernel, task
from losses.kernels.cpu.threads import ThreadConfig, parallel_for

Array = np.ndarray
MAX_LANE_LAG = LANES - 1


def allocate_scratch(
    thread_count: int,
    frame_count: int,
    token_count: int,
    arc_count: int,
    needs_occupancy: bool,
    score_tangents: Array | None,
) -> tuple[Array, ...]:
    strip_size = (frame_count + MAX_LANE_LAG) * LANES
    alphas = xfloat.allocate_scratch(
        thread_count,
        strip_size * (token_count // LANES + 1) if needs_occupancy else 0,
        score_tangents,
    )
    return (
        alphas,
        xfloat.allocate_scratch(thread_count, strip_size + LANES * LANES, score_tangents),
        np.empty((thread_count, 4, strip_size)),
    )


@inline
def _get_strip_indices(t: int, first_token: int, lane: int) -> tuple[Any, Any]:
    """Return a cell's offset in the strip, and its token index.

    Both are unsigned, so that Numba omits the negative-index check.
    """
    return np.uint64((t + lane) * LANES + lane), np.uint64(first_token + lane)


@inline
def _copy_skewed(
    source: Array, frame_count: int, first_token: int, lane_count: int, out: Array, fill: float
) -> None:
    """Copy a strip's blank and label columns to `out[0]` and `out[1]`, along anti-diagonals."""
    for offset in range(0, (frame_count + MAX_LANE_LAG) * LANES, LANES):
        simd.store(out, (0, offset), LANES, fill)
        simd.store(out, (1, offset), LANES, fill)
    for t in range(frame_count):
        for lane in range(lane_count):
            skewed_offset, u = _get_strip_indices(t, first_token, lane)
            out[0, skewed_offset], out[1, skewed_offset] = source[t, u, 0], source[t, u, 1]


@inline
def _load_strip(
    scores: Array,
    score_tangents: Any,
    row: int,
    frame_count: int,
    first_token: int,
    lane_count: int,
    skewed: Array,
) -> None:
    """Copy a strip's scores to `skewed[:2]`, and their tangents to `skewed[2:]`."""
    _copy_skewed(scores[row], frame_count, first_token, lane_count, skewed, -np.inf)
    if score_tangents is not None:
        _copy_skewed(score_tangents[row], frame_count, first_token, lane_count, skewed[2:], 0.0)


@inline
def _load_arc_probability(skewed: Array, arc_index: int, offset: int) -> ExtendedFloat:
    score_index, tangent_index = (arc_index, offset), (arc_index + 2, offset)
    return xfloat.exp(
        simd.load(skewed, score_index, LANES, 0.0), simd.load(skewed, tangent_index, LANES, 0.0)
    )


@task
def compute_utterance(
    job: int,
    thread: int,
    row_order: Array,
    scores: Array,
    score_tangents: Any,
    lengths: Array,
    log_z: Array,
    occupancy: Array,
    min_occupancy: float,
    buffers: Any,
) -> None:
    """Compute log Z and, unless `occupancy` is empty, the arc occupancy of one utterance."""
    alphas, boundary_state, skewed = buffers[0][thread], buffers[1][thread], buffers[2][thread]
    needs_occupancy = len(occupancy) > 0
    row = row_order[job] if len(row_order) else job
    frame_count, token_count = lengths[row, 0], lengths[row, 1]
    xfloat.zero_row(occupancy, row)
    strip_size, is_valid = (frame_count + MAX_LANE_LAG) * LANES, True
    xfloat.fill_one_hot(
        boundary_state,
        strip_size + LANES * LANES,
        MAX_LANE_LAG * LANES + MAX_LANE_LAG,
        score_tangents,
    )
    blank_term = xfloat.make_zero(boundary_state)
    for first_token in range(0, token_count + 1, LANES):
        lane_count = min(token_count + 1 - first_token, LANES)
        _load_strip(scores, score_tangents, row, frame_count, first_token, lane_count, skewed)
        is_valid &= xfloat.are_scores_valid(skewed[0], strip_size)
        is_valid &= xfloat.are_scores_valid(skewed[1], strip_size)
        blank_term = label_term = xfloat.make_zero(boundary_state)
        for offset in range(0, (frame_count + lane_count - 1) * LANES, LANES):
            shifted_label_term = xfloat.shift_up(
                xfloat.load(boundary_state, offset + MAX_LANE_LAG * LANES, score_tangents),
                label_term,
            )
            alpha = xfloat.normalize(xfloat.add(blank_term, shifted_label_term))
            blank_term = xfloat.multiply(alpha, _load_arc_probability(skewed, 0, offset))
            label_term = xfloat.multiply(alpha, _load_arc_probability(skewed, 1, offset))
            xfloat.store(boundary_state, offset, label_term, score_tangents)
            if needs_occupancy:
                xfloat.store(
                    alphas, first_token // LANES * strip_size + offset, alpha, score_tangents
                )
    z_terms = xfloat.store_log_z(
        blank_term, token_count % LANES, is_valid, log_z, row, score_tangents
    )
    if np.isnan(z_terms[0]):
        xfloat.fill_row_with_nan(occupancy, row, frame_count, token_count)
    if not (needs_occupancy and z_terms[0] > 0):
        return

    xfloat.fill_one_hot(
        boundary_state, strip_size + LANES * LANES, strip_size + token_count % LANES, score_tangents
    )
    # The initial beta is 1 after the last frame of the last token, and 0 elsewhere.
    beta = xfloat.load(boundary_state, strip_size, score_tangents)
    xfloat.store(boundary_state, strip_size, xfloat.make_zero(boundary_state), score_tangents)
    for first_token in range(token_count // LANES * LANES, -1, -LANES):
        lane_count = min(token_count + 1 - first_token, LANES)
        _load_strip(scores, score_tangents, row, frame_count, first_token, lane_count, skewed)
        for offset in range((frame_count + lane_count - 2) * LANES, -1, -LANES):
            next_token_beta = xfloat.shift_down(
                beta, xfloat.load(boundary_state, offset, score_tangents)
            )
            blank_term = xfloat.multiply(beta, _load_arc_probability(skewed, 0, offset))
            label_term = xfloat.multiply(next_token_beta, _load_arc_probability(skewed, 1, offset))
            beta = xfloat.normalize(xfloat.add(blank_term, label_term))
            xfloat.store(boundary_state, offset + MAX_LANE_LAG * LANES, beta, score_tangents)
            alpha = xfloat.load(alphas, first_token // LANES * strip_size + offset, score_tangents)
            for arc_index, suffix_term in ((0, blank_term), (1, label_term)):
                arc_occupancy = xfloat.compute_occupancy(
                    xfloat.multiply(alpha, suffix_term), z_terms, min_occupancy, score_tangents
                )
                simd.store(skewed, (np.int64(arc_index), offset), LANES, arc_occupancy)
        beta = xfloat.make_zero(boundary_state)
        for t in range(frame_count):
            for lane in range(lane_count):
                skewed_offset, u = _get_strip_indices(t, first_token, lane)
                occupancy[row, t, u, 0] = skewed[0, skewed_offset]
                occupancy[row, t, u, 1] = skewed[1, skewed_offset]


@kernel
def compute_alpha_beta(thread_config: ThreadConfig, job_count: int, arguments: Any) -> None:
    parallel_for(thread_config, job_count, compute_utterance, arguments)
