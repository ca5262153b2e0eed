"""RNN-T beam search over one utterance, compiled by Numba. `prefixes` describes the beam."""

import numpy as np

from recipe.search.automaton import Array, inner_kernel, kernel
from recipe.search.prefixes import (
    PREFIX,
    ZERO,
    Prefix,
    add_node,
    extend_hash,
    extend_prefix,
    get_threshold,
    insert_prefix,
)
from recipe.search.types import Fusion

CACHE_SLOT_COUNT = 256
Layer = tuple[Array, Array]  # an (inputs, outputs) weight and a bias


@inner_kernel
def _apply_linear(x: Array, layer: Layer, result: Array) -> None:
    weight, bias = layer
    for j in range(len(result)):
        result[j] = bias[j]
    for i in range(len(x)):
        value, row = x[i], weight[i]
        if value:  # ReLU leaves many zeros
            for j in range(len(result)):
                result[j] += value * row[j]


@inner_kernel
def _compute_prediction(
    tree: Array, node: int, tables: Array, layer: Layer, hidden: Array, result: Array
) -> None:
    hidden[:] = 0
    for position in range(len(tables) - 1, -1, -1):
        for i, value in enumerate(tables[position, tree[node].token]):
            hidden[i] += value
        node = tree[node].parent
    for i, value in enumerate(hidden):
        hidden[i] = max(value, np.float32(0))
    _apply_linear(hidden, layer, result)


@inner_kernel
def _compute_joint_log_probs(
    frame: Array, predicted: Array, layer: Layer, hidden: Array, result: Array
) -> None:
    one, two = np.float32(1), np.float32(2)
    for i in range(len(hidden)):
        hidden[i] = one - two / (np.exp(two * (frame[i] + predicted[i])) + one)  # tanh
    _apply_linear(hidden, layer, result)
    max_logit, total = result[0], np.float32(0)
    for logit in result:
        max_logit = max(max_logit, logit)
    for logit in result:
        total += np.exp(logit - max_logit)
    log_normalizer = max_logit + np.log(total)
    for j in range(len(result)):
        result[j] -= log_normalizer


@inner_kernel
def _hash_context(tree: Array, node: int, context: int) -> int:
    """Hash the tokens of the `context` nodes that end at `node`."""
    context_hash = ZERO
    for _ in range(context):
        context_hash, node = extend_hash(context_hash, tree[node].token), tree[node].parent
    return context_hash


@inner_kernel
def _merge_prefix(prefixes: Array, count: int, prefix: Prefix, total: float) -> int:
    """Add `prefix` with the score `total` to the first `count` prefixes. Return the new count."""
    for other in prefixes[:count]:
        if other.hash == prefix.hash:
            other.node = prefix.node if total > other.total else other.node
            other.total = np.logaddexp(other.total, total)
            return count
    prefixes[count] = prefix
    prefixes[count].total = total
    return count + 1


@kernel
def search_rnnt(
    frames: Array,
    first_frame: int,
    beam: Array,
    tree: Array,
    node_count: int,
    fusion: Fusion,
    width: int,
    max_per_state: int,
    tables: Array,
    predictor: Layer,
    output: Layer,
    max_symbols_per_frame: int,
) -> Array:
    """Frame-synchronous search (Saon et al., ICASSP 2020) over (T, H) projected frames.

    The prediction is `predictor(relu(sum of tables[position, token]))` over the context, and the
    logits are `output(tanh(frame + prediction))`.
    """
    context, class_count, dim = tables.shape
    blank = class_count - 1
    # A direct-mapped cache, by context: most prefixes share theirs with another, or with the past.
    cached_hashes = np.zeros(CACHE_SLOT_COUNT, np.int64)
    cached_frames = np.empty(CACHE_SLOT_COUNT, np.int64)
    predictions = np.empty((CACHE_SLOT_COUNT, dim), np.float32)
    cached_log_probs = np.empty((CACHE_SLOT_COUNT, class_count), np.float32)
    hidden, log_probs = np.empty(dim, np.float32), np.empty((width, class_count), np.float32)
    finished = np.empty(width * (max_symbols_per_frame + 1), PREFIX)  # by this frame's blank
    survivors, candidate = np.empty(width, PREFIX), np.empty(1, PREFIX)[0]
    extended, spare = np.empty(width, PREFIX), np.empty(width, PREFIX)
    for index, frame in enumerate(frames):
        finished_count = survivor_count = ZERO
        for symbol_count in range(max_symbols_per_frame + 1):
            for row, prefix in enumerate(beam):
                context_hash = _hash_context(tree, prefix.node, context)
                slot = context_hash % CACHE_SLOT_COUNT
                predicted, scores = predictions[slot], cached_log_probs[slot]
                if cached_hashes[slot] != context_hash:
                    cached_hashes[slot], cached_frames[slot] = context_hash, -1
                    _compute_prediction(tree, prefix.node, tables, predictor, hidden, predicted)
                if cached_frames[slot] != index:
                    cached_frames[slot] = index
                    _compute_joint_log_probs(frame, predicted, output, hidden, scores)
                for token in range(class_count):
                    log_probs[row, token] = scores[token]
                total = prefix.total + scores[blank]
                finished_count = _merge_prefix(finished, finished_count, prefix, total)
            survivor_count = count = ZERO
            for prefix in finished[:finished_count]:
                survivor_count = insert_prefix(survivors, survivor_count, prefix, max_per_state)
            # A prefix that is below a full beam before its blank would not enter the beam.
            threshold = get_threshold(survivors, survivor_count)
            for row in range(len(beam) if symbol_count < max_symbols_per_frame else 0):
                parent = beam[row]
                for token in range(blank):
                    log_prob = log_probs[row, token]
                    if parent.total + log_prob + fusion.max_scores[token] > threshold:
                        extend_prefix(candidate, parent, parent.total, token, log_prob, fusion)
                        if candidate.total > threshold:
                            count = insert_prefix(extended, count, candidate, max_per_state)
                            threshold = max(threshold, get_threshold(extended, count))
            if not count:
                break
            beam, extended, spare = extended[:count], spare, extended
            for prefix in beam:
                add_node(tree, node_count, prefix, first_frame + index)
                node_count += 1
        if survivor_count:
            beam = survivors[:survivor_count].copy()
    return beam
