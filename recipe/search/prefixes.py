"""The beam of a search, and the Numba functions that CTC and RNN-T share.

A beam is an array of `PREFIX` records, best first. Equal prefixes have equal hashes, and the
probabilities of their alignments add up. A prefix's tokens are a path in a tree of `NODE` records.
The blank is the last class. Each search advances a beam by some frames, and returns the new beam.
"""

from typing import Any

import numpy as np

from recipe.search.automaton import Array, inner_kernel, kernel, score_token
from recipe.search.types import Fusion

NODE = np.dtype(
    [("token", np.int64), ("frame", np.int64), ("log_prob", np.float64), ("parent", np.int64)]
)
PREFIX = np.dtype(
    [
        ("total", np.float64),
        ("in_blank", np.float64),  # CTC: the alignments that end in a blank
        ("in_token", np.float64),  # CTC: the alignments that end in the last token
        ("hash", np.int64),
        ("parent_hash", np.int64),  # of the prefix without its last token
        ("last_two_tokens", np.int64),  # in 32 bits each
        ("lm_state", np.int64),
        ("hotword_state", np.int64),
        ("node", np.int64),
        ("is_new", np.int64),  # the last token has no node yet, and `node` is its parent
        ("token", np.int64),  # the last one
        ("log_prob", np.float64),  # of the last token, in the frame that emitted it
        ("fusion_score", np.float64),  # of the last token
    ]
)
HASH_MULTIPLIER = 0x5851F42D4C957F2D
ZERO: Any = np.int64(0)  # Numba would compile a callee once more for a literal 0
Prefix = Any  # a record of an array of PREFIX


@inner_kernel
def extend_hash(prefix_hash: int, token: int) -> int:
    mixed = (prefix_hash + token + 1) * HASH_MULTIPLIER
    return mixed ^ (mixed >> 29)


@inner_kernel
def extend_prefix(
    child: Prefix, parent: Prefix, parent_score: float, token: int, log_prob: float, fusion: Fusion
) -> None:
    """Fill `child` with `parent` and `token`. `parent_score` covers the extended alignments."""
    child.lm_state, lm_score = score_token(fusion.language_model, parent.lm_state, token)
    child.hotword_state, hotword_score = score_token(fusion.hotwords, parent.hotword_state, token)
    child.fusion_score = lm_score + hotword_score + fusion.token_bonuses[token]
    child.total = child.in_token = parent_score + log_prob + child.fusion_score
    child.in_blank, child.log_prob = -np.inf, log_prob
    child.hash, child.parent_hash = extend_hash(parent.hash, token), parent.hash
    child.node, child.is_new, child.token = parent.node, True, token
    child.last_two_tokens = (parent.token << 32) | token


@inner_kernel
def get_threshold(beam: Array, count: int) -> float:
    """Return the score that a prefix must exceed to enter `beam`, which has `count` prefixes."""
    return beam[-1].total if count == len(beam) else -np.inf


@inner_kernel
def insert_prefix(beam: Array, count: int, prefix: Prefix, max_per_state: int) -> int:
    """Insert `prefix` in order, and return the new count.

    Prefixes with equal fusion states and last two tokens count as one state, as they get the same
    scores from here on unless the head's context is longer. Only the best `max_per_state` stay.
    """
    if not prefix.total > get_threshold(beam, count):
        return count
    index, same_state_count = min(count, len(beam) - 1), 0
    for row in range(count if max_per_state < len(beam) else 0):
        other = beam[row]
        same_state_count += (
            (other.lm_state == prefix.lm_state)
            & (other.hotword_state == prefix.hotword_state)
            & (other.last_two_tokens == prefix.last_two_tokens)
        )
        if same_state_count == max_per_state:
            if other.total >= prefix.total:
                return count
            index = row
            break
    count = max(count, index + 1)
    while index and beam[index - 1].total < prefix.total:
        beam[index] = beam[index - 1]
        index -= 1
    beam[index] = prefix
    return count


@inner_kernel
def add_node(tree: Array, index: int, prefix: Prefix, frame: int) -> None:
    node = tree[index]
    node.token, node.log_prob = prefix.token, prefix.log_prob
    node.frame, node.parent = frame, prefix.node
    prefix.node, prefix.is_new = index, False


@kernel
def create_tree(beam: Array, contexts: Array, capacity: int) -> Array:
    """Start a tree with a chain of nodes for each prefix's last tokens, which are `contexts`."""
    tree = np.empty(contexts.size + capacity, NODE)
    for index, token in enumerate(contexts.flat):
        tree[index].token, tree[index].parent = token, index - 1
    for row in range(len(beam)):
        beam[row].node = (row + 1) * contexts.shape[1] - 1
    return tree


@kernel
def backtrack_paths(tree: Array, beam: Array, contexts: Array) -> tuple[Array, Array, Array, Array]:
    """Undo `create_tree`.

    Return each prefix's row in the first beam, its new contexts, its count of new nodes, and the
    new nodes of all prefixes.
    """
    source_rows, lengths = np.empty(len(beam), np.int64), np.zeros(len(beam), np.int64)
    new_contexts = np.empty((len(beam), contexts.shape[1]), np.int64)
    for row in range(len(beam)):
        node = beam[row].node
        for position in range(contexts.shape[1] - 1, -1, -1):
            new_contexts[row, position], node = tree[node].token, tree[node].parent
        node = beam[row].node
        while node >= contexts.size:
            lengths[row] += 1
            node = tree[node].parent
        source_rows[row] = node // contexts.shape[1]
    nodes, end = np.empty(lengths.sum(), NODE), 0
    for row in range(len(beam)):
        node, end = beam[row].node, end + lengths[row]
        for index in range(end - 1, end - 1 - lengths[row], -1):
            nodes[index] = tree[node]
            node = tree[node].parent
    return source_rows, new_contexts, lengths, nodes


@kernel
def compute_final_scores(beam: Array, fusion: Fusion) -> Array:
    """Score the end of the sentence, and take back the bonus of an incomplete hotword."""
    scores, end = np.empty(len(beam)), len(fusion.token_bonuses)
    for row in range(len(beam)):
        lm_score = score_token(fusion.language_model, beam[row].lm_state, end)[1]
        hotword_score = score_token(fusion.hotwords, beam[row].hotword_state, end)[1]
        scores[row] = beam[row].total + lm_score + hotword_score
    return scores
