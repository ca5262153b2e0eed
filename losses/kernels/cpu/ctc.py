"""The CTC forward-backward recursion, vectorised over eight labels. For each frame:

    blank_input[u] = blank[u] + label[u - 1]
    label_input[u] = label[u] + (blank[u] if label u repeats label u - 1 else blank_input[u])
    blank[u], label[u] = blank_input[u] * p(blank), label_input[u] * p(label u)

The backward pass is the same recursion on the reversed frames and labels. At every `LANES`-th step
it drops the outer vectors whose states all have a negligible occupancy: that removes only the paths
through those states.
"""

from typing import Any

import numpy as np
from numpy import empty

from losses.jit import callable_from_njit
from losses.kernels.cpu import extended_float as xfloat
from losses.kernels.cpu import simd, softmax
from losses.kernels.cpu.extended_float import LANES, ExtendedFloat
from losses.kernels.cpu.simd import inline, kernel, task
from losses.kernels.cpu.threads import ThreadConfig, parallel_for
from losses.types import TOKEN_SLOT

Array = np.ndarray
PREFETCH_FRAMES = 3
# Prefetches issued for each vector of labels. A burst for a whole frame would stall the processor.
PREFETCHES_PER_VECTOR = 4
# A mantissa never falls below 1, and grows at most sixfold in a frame.
NORMALIZATION_INTERVAL = 32
# With fewer labels, pruning takes longer than it saves.
MIN_PRUNED_LABELS = 4 * LANES


@callable_from_njit
def allocate_scratch(
    thread_count: int,
    frame_count: int,
    token_count: int,
    arc_count: int,
    needs_occupancy: bool,
    logits_tangent: Any,
) -> Any:
    padded_count = (min(token_count, frame_count) // LANES + 1) * LANES
    # The current frame's blank and label states, then `label_input` of two backward steps.
    state_size = 4 * padded_count + xfloat.THREAD_BUFFER_PADDING
    alpha_size = LANES + (frame_count * padded_count if needs_occupancy else 0)
    checkpoint_size = 2 * (LANES + padded_count) * (frame_count // LANES if needs_occupancy else 0)
    score_width = min(-(-arc_count // LANES) * LANES, padded_count)
    order = 0 if logits_tangent is None else 1
    return (
        # Mantissas, exponents and, in a second-order pass, tangents.
        empty((thread_count, 2 + order, alpha_size)),
        empty((thread_count, 2 + order, state_size)),
        # Each label's column in the scores, each column's class, and the classes to prefetch.
        empty((thread_count, 3, state_size), np.int64),
        # Whether each label repeats the previous one, and each label's occupancy in one frame.
        empty((thread_count, 2, state_size)),
        # Packed arc probabilities and score tangents.
        empty((thread_count, 1 + order, frame_count, score_width)),
        # The forward `blank_input` and `label_input` of each frame at which the backward prunes.
        empty((thread_count, 2, checkpoint_size)),
    )


@inline
def _initialize_state(
    slots: Array, token_count: int, is_backward: bool, workspace: Any, logits_tangent: Any
) -> int:
    """Initialise `workspace` for one direction. Return the token count padded to whole vectors."""
    _, state, columns, is_repeat = workspace
    padded_count = (token_count // LANES + 1) * LANES
    for u in range(padded_count):
        columns[u] = slots[token_count - 1 - u if is_backward else u] if u < token_count else 0
        is_repeat[u] = u > 0 and columns[u] == columns[u - 1]
    xfloat.fill_one_hot(state, 2 * padded_count, 0, logits_tangent)
    return padded_count


@inline
def _advance_labels(
    scores: Array,
    score_tangents: Array,
    u: int,
    blank_probability: ExtendedFloat,
    previous_vector: ExtendedFloat,
    workspace: Any,
    logits_tangent: Any,
) -> tuple[ExtendedFloat, ExtendedFloat, ExtendedFloat, ExtendedFloat]:
    """Advance labels u to u + 7 by a frame. Return their old and new states, and the inputs."""
    _, state, columns, is_repeat = workspace
    blanks = xfloat.load(state, 2 * u, logits_tangent)
    labels = xfloat.load(state, 2 * u + LANES, logits_tangent)
    blank_input = xfloat.add(blanks, xfloat.shift_up(previous_vector, labels))
    label_input = xfloat.add(
        labels, xfloat.select(simd.load(is_repeat, u, LANES, 0.0), blanks, blank_input)
    )
    label_probability = xfloat.unpack(
        simd.gather(scores, columns, u), simd.gather(score_tangents, columns, u)
    )
    new_labels = xfloat.multiply(label_input, label_probability)
    xfloat.store(state, 2 * u, xfloat.multiply(blank_input, blank_probability), logits_tangent)
    xfloat.store(state, 2 * u + LANES, new_labels, logits_tangent)
    return labels, new_labels, blank_input, label_input


@inline
def _get_blank_probability(scores: Array, score_tangents: Array) -> ExtendedFloat:
    return xfloat.unpack(simd.splat(scores, scores[0]), simd.splat(scores, score_tangents[0]))


@inline
def _get_active_range(step: int, frame_count: int, token_count: int) -> range:
    """Return the first label of each vector that a complete path can visit at `step`."""
    first_label = max(token_count - (frame_count - step) - 1, 0) // LANES * LANES
    return range(first_label, min(step + 1, token_count) + 1, LANES)


@inline
def _get_checkpoint_offsets(step: int, token_count: int) -> tuple[int, int]:
    """Return where the checkpoints hold the inputs of blank 0 and label 0 for a backward `step`.

    `LANES` zeros precede each. The offsets are 0 if `step` does not prune.
    """
    if step % LANES != LANES - 1 or token_count < MIN_PRUNED_LABELS:
        return 0, 0
    row_size = (token_count // LANES + 2) * LANES
    blank_offset = LANES + 2 * row_size * (step // LANES)
    return blank_offset, blank_offset + row_size


@inline
def _prune_states(
    state: Array,
    checkpoints: Array,
    step: int,
    token_count: int,
    labels: range,
    z_terms: tuple[float, float, float],
    min_occupancy: float,
    logits_tangent: Any,
) -> tuple[int, int]:
    """Drop the negligible outer vectors. Return the labels that the next `LANES` steps reach."""
    blank_offset, label_offset = _get_checkpoint_offsets(step, token_count)
    start, stop = labels.stop, labels.start
    for u in labels:
        first_lane = token_count - u - LANES
        blanks = xfloat.reverse(xfloat.load(checkpoints, blank_offset + first_lane + 1, None))
        tokens = xfloat.reverse(xfloat.load(checkpoints, label_offset + first_lane, None))
        path_sum = xfloat.add(
            xfloat.multiply(blanks, xfloat.load(state, 2 * u, None)),
            xfloat.multiply(tokens, xfloat.load(state, 2 * u + LANES, None)),
        )
        if simd.any_nonzero(xfloat.compute_occupancy(path_sum, z_terms, min_occupancy, None)):
            start, stop = min(start, u), u + LANES
    for u in range(stop, labels.stop, LANES):
        xfloat.fill_zero(state, 2 * u, 2 * (u + LANES), logits_tangent)
    return start, stop + LANES


@inline
def _normalize_state(state: Array, step: int, labels: range, logits_tangent: Any) -> None:
    """Normalise the states of `labels` at every `NORMALIZATION_INTERVAL`-th step."""
    if step % NORMALIZATION_INTERVAL == NORMALIZATION_INTERVAL - 1:
        for u in labels:
            for offset in (2 * u, 2 * u + LANES):
                normalized = xfloat.normalize(xfloat.load(state, offset, logits_tangent))
                xfloat.store(state, offset, normalized, logits_tangent)


@inline
def _gather_frame(
    logits: softmax.StridedRows,
    logits_tangent: Any,
    log_normalizers: Array,
    row: int,
    t: int,
    class_count: int,
    classes: Array,
    scores: Array,
) -> bool:
    """Fill `scores[:, t]` for `classes`, padded to whole vectors. Return whether all are valid.

    Unless `log_normalizers` is empty, apply log_softmax and fill the frame's normaliser too.
    """
    x = row_tangent = softmax.get_row(logits, row, t, 0, class_count)
    if logits_tangent is not None:
        row_tangent = softmax.get_row(logits_tangent, row, t, 0, class_count)
    log_normalizer = mean = 0.0
    if log_normalizers.size:
        log_normalizer, mean = softmax.compute_log_sum_exp(x, row_tangent, logits_tangent)
        log_normalizers[0, row, t, 0] = log_normalizer
        if logits_tangent is not None:
            log_normalizers[1, row, t, 0] = mean
    invalid_lanes = simd.splat(scores, 0.0)
    for j in range(0, len(classes), LANES):
        values = simd.gather(x, classes, j) - log_normalizer
        invalid_lanes = xfloat.mark_invalid_scores(values, invalid_lanes)
        simd.store(scores[0, t], j, LANES, xfloat.pack_exp(values, x))
        if logits_tangent is not None:
            simd.store(scores[1, t], j, LANES, simd.gather(row_tangent, classes, j) - mean)
    return not simd.any_nonzero(invalid_lanes)


@inline
def _get_beta_offset(step: int, padded_count: int) -> int:
    """Return where the state holds `label_input` of a backward `step`. Two steps alternate."""
    return (2 + step % 2) * padded_count


@inline
def _accumulate_occupancy(
    step: int,
    frame_count: int,
    token_count: int,
    labels: range,
    z_terms: tuple[float, float, float],
    min_occupancy: float,
    workspace: Any,
    label_occupancy: Array,
    out: Array,
    logits_tangent: Any,
) -> float:
    """Add each label's occupancy at a backward `step` to its arc in `out`, and return their sum."""
    alphas, state, columns, _ = workspace
    t, padded_count = frame_count - 1 - step, (token_count // LANES + 1) * LANES
    start, stop = token_count, 0  # the vectors outside this range are zero
    for u in labels:
        alpha = xfloat.load(alphas, t * padded_count + token_count - u, logits_tangent)
        beta = xfloat.load(state, _get_beta_offset(step, padded_count) + u, logits_tangent)
        values = xfloat.compute_occupancy(
            xfloat.multiply(xfloat.reverse(alpha), beta), z_terms, min_occupancy, logits_tangent
        )
        simd.store(label_occupancy, u, LANES, values)
        if simd.any_nonzero(values):
            start, stop = min(start, u), u + LANES
    total = 0.0
    # Outside these bounds, `alphas` is uninitialised.
    for u in range(max(start, token_count - 1 - t), min(stop, step + 1, token_count)):
        value = label_occupancy[np.uint64(u)]
        out[np.uint64(columns[np.uint64(u)])] += out.dtype.type(value)
        total += value
    return total


@task
def compute_utterance(
    job: int,
    thread: int,
    row_order: Array,
    logits: softmax.StridedRows,
    logits_tangent: Any,
    class_count: int,
    arc_classes: Array,
    log_normalizers: Array,
    label_links: Array,
    lengths: Array,
    log_z: Array,
    occupancy: Array,
    min_occupancy: float,
    buffers: Any,
) -> None:
    """Compute log Z and, unless `occupancy` is empty, the arc occupancy of one utterance.

    Each loop iteration also does the independent work of a neighbouring frame, which the processor
    overlaps with the recursion.
    """
    workspace = buffers[0][thread], buffers[1][thread], buffers[2][thread, 0], buffers[3][thread, 0]
    alphas, state, _, _ = workspace
    needs_occupancy, scores, checkpoints = (
        len(occupancy) > 0,
        buffers[4][thread],
        buffers[5][thread],
    )
    row = row_order[job] if len(row_order) else job
    frame_count, token_count = lengths[row, 0], lengths[row, 1]
    xfloat.zero_row(occupancy, row)
    if token_count > frame_count:
        log_z[row] = -np.inf if logits_tangent is None else 0.0
        return
    arc_count = softmax.count_arcs(arc_classes[row, 0])
    classes = buffers[2][thread, 1, : -(-arc_count // LANES) * LANES]
    for j in range(len(classes)):
        classes[j] = arc_classes[row, 0, j if j < arc_count else 0]
    padded_count = _initialize_state(
        label_links[row, TOKEN_SLOT], token_count, False, workspace, logits_tangent
    )
    # One index in each cache line that a frame reads. Hardware prefetching misses large strides.
    line_size = simd.get_lane_count(logits[0])
    prefetch_indices = buffers[2][thread, 2, : min(-(-class_count // line_size), arc_count)]
    for j in range(len(prefetch_indices)):
        prefetch_indices[j] = j * line_size if class_count <= line_size * arc_count else classes[j]
    is_valid = True
    for t in range(-1, frame_count):
        if t + 1 < frame_count:
            is_valid &= _gather_frame(
                logits, logits_tangent, log_normalizers, row, t + 1, class_count, classes, scores
            )
        if t < 0:
            continue
        frame_scores, score_tangents = scores[0, t], scores[-1, t]
        blank_probability = _get_blank_probability(frame_scores, score_tangents)
        previous_vector, prefetch_count = xfloat.make_zero(state), 0
        prefetch_frame = min(t + 1 + PREFETCH_FRAMES, frame_count - 1)
        upcoming = softmax.get_row(logits, row, prefetch_frame, 0, class_count)
        blank_offset, label_offset = _get_checkpoint_offsets(
            frame_count - 1 - t, token_count if needs_occupancy else 0
        )
        if blank_offset:
            xfloat.fill_zero(checkpoints, blank_offset - LANES, label_offset + padded_count, None)
        for u in _get_active_range(t, frame_count, token_count):
            for _ in range(PREFETCHES_PER_VECTOR):
                if prefetch_count < len(prefetch_indices):
                    simd.prefetch(upcoming, prefetch_indices[np.uint64(prefetch_count)])
                    prefetch_count += 1
            previous_vector, new_labels, blank_input, label_input = _advance_labels(
                frame_scores,
                score_tangents,
                u,
                blank_probability,
                previous_vector,
                workspace,
                logits_tangent,
            )
            if needs_occupancy:
                xfloat.store(alphas, LANES + t * padded_count + u, new_labels, logits_tangent)
            if blank_offset:
                xfloat.store(checkpoints, blank_offset + u, blank_input, None)
                xfloat.store(checkpoints, label_offset + u, label_input, None)
        for index in range(prefetch_count, len(prefetch_indices)):
            simd.prefetch(upcoming, prefetch_indices[np.uint64(index)])
        _normalize_state(state, t, _get_active_range(t, frame_count, token_count), logits_tangent)
    last_offset = 2 * (padded_count - LANES)
    previous_vector = (
        xfloat.load(state, last_offset - LANES, logits_tangent)
        if last_offset
        else xfloat.make_zero(state)
    )
    labels = xfloat.shift_up(
        previous_vector, xfloat.load(state, last_offset + LANES, logits_tangent)
    )
    final_states = xfloat.add(xfloat.load(state, last_offset, logits_tangent), labels)
    z_terms = xfloat.store_log_z(
        final_states, token_count % LANES, is_valid, log_z, row, logits_tangent
    )
    if np.isnan(z_terms[0]):
        xfloat.fill_row_with_nan(occupancy, row, frame_count, token_count)
    if not (needs_occupancy and z_terms[0] > 0):
        return

    _initialize_state(label_links[row, TOKEN_SLOT], token_count, True, workspace, logits_tangent)
    band_start, band_stop, active_range = 0, padded_count, range(0)
    for step in range(frame_count + 1):
        t, previous_range = frame_count - 1 - step, active_range
        if t >= 0:
            frame_scores, score_tangents = scores[0, t], scores[-1, t]
            blank_probability = _get_blank_probability(frame_scores, score_tangents)
            previous_vector = xfloat.make_zero(state)
            reachable = _get_active_range(step, frame_count, token_count)
            active_range = range(
                max(reachable.start, band_start), min(reachable.stop, band_stop), LANES
            )
            for u in active_range:
                previous_vector, _, _, label_input = _advance_labels(
                    frame_scores,
                    score_tangents,
                    u,
                    blank_probability,
                    previous_vector,
                    workspace,
                    logits_tangent,
                )
                offset = _get_beta_offset(step, padded_count) + u
                xfloat.store(state, offset, label_input, logits_tangent)
            _normalize_state(state, step, active_range, logits_tangent)
            if _get_checkpoint_offsets(step, token_count)[0]:
                band_start, band_stop = _prune_states(
                    state, checkpoints, step, token_count, active_range, z_terms, min_occupancy,
                    logits_tangent,
                )  # fmt: skip
        if step:
            out = occupancy[row, t + 1, 0]
            label_sum = _accumulate_occupancy(
                step - 1, frame_count, token_count, previous_range, z_terms, min_occupancy,
                workspace, buffers[3][thread, 1], out, logits_tangent,
            )  # fmt: skip
            # The blank has the remainder: a frame's occupancies sum to 1, and their tangents to 0.
            if scores[0, t + 1, 0] > -xfloat.MAX_EXPONENT:
                out[0] = (1.0 if logits_tangent is None else 0.0) - label_sum


@kernel
def compute_alpha_beta(thread_config: ThreadConfig, job_count: int, arguments: Any) -> None:
    parallel_for(thread_config, job_count, compute_utterance, arguments)
