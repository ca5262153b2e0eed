"""CTC beam search over one utterance, compiled by Numba. `prefixes` describes the beam."""

import numpy as np

from recipe.search.automaton import Array, inner_kernel, kernel
from recipe.search.prefixes import (
    PREFIX,
    ZERO,
    Prefix,
    add_node,
    extend_prefix,
    get_threshold,
    insert_prefix,
)
from recipe.search.types import Fusion


@inner_kernel
def _get_extension_score(prefix: Prefix, token: int) -> float:
    """In CTC, a token that repeats the last one must follow a blank."""
    return prefix.in_blank if token == prefix.token else prefix.total


@inner_kernel
def _advance_ctc(
    frame: Array, beam: Array, result: Array, scratch: Array, fusion: Fusion, max_per_state: int
) -> int:
    """Fill `result` with the best prefixes after `frame`, and return their count."""
    blank, count, candidate = len(frame) - 1, ZERO, scratch[0]
    for prefix in beam:
        scratch[0] = prefix
        candidate.in_blank = prefix.total + frame[blank]
        candidate.in_token += frame[prefix.token]
        for parent in beam:
            if parent.hash == prefix.parent_hash:
                score = _get_extension_score(parent, prefix.token) + prefix.fusion_score
                if score > prefix.total:  # most alignments emit the token in this frame
                    candidate.node, candidate.is_new = parent.node, True
                    candidate.log_prob = frame[prefix.token]
                candidate.in_token = np.logaddexp(candidate.in_token, score + frame[prefix.token])
        candidate.total = np.logaddexp(candidate.in_blank, candidate.in_token)
        count = insert_prefix(result, count, candidate, max_per_state)
    best_token = 0
    for token in range(blank):
        best_token = token if frame[token] > frame[best_token] else best_token
    threshold = get_threshold(result, count)
    for index in range(blank):  # the best token comes first, as it raises the threshold most
        token = best_token if index == 0 else index - (index <= best_token)
        max_score = frame[token] + fusion.max_scores[token]
        for parent in beam:
            if not parent.total + max_score > threshold:
                break
            score = _get_extension_score(parent, token)
            extend_prefix(candidate, parent, score, token, frame[token], fusion)
            is_candidate = candidate.total > threshold
            for row in range(len(beam) if is_candidate else 0):
                is_candidate &= beam[row].hash != candidate.hash  # or else it was added above
            if is_candidate:
                count = insert_prefix(result, count, candidate, max_per_state)
                threshold = get_threshold(result, count)
    return count


@kernel
def search_ctc(
    log_probs: Array,
    first_frame: int,
    beam: Array,
    tree: Array,
    node_count: int,
    fusion: Fusion,
    width: int,
    max_per_state: int,
) -> Array:
    """Prefix search (Hannun et al., arXiv 1408.2873) over (T, V) log-probabilities."""
    result, spare, scratch = np.empty(width, PREFIX), np.empty(width, PREFIX), np.empty(1, PREFIX)
    for index, frame in enumerate(log_probs):
        count = _advance_ctc(frame, beam, result, scratch, fusion, max_per_state)
        if count:  # 0 only if the scores are NaN
            beam, result, spare = result[:count], spare, result
        for prefix in beam:
            if prefix.is_new:
                add_node(tree, node_count, prefix, first_frame + index)
                node_count += 1
    return beam
