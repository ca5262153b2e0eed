"""Build and traverse an `Automaton`: an n-gram model, or the Aho-Corasick automaton of hotwords."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import njit

from losses.jit import cached_njit
from recipe.search.types import Automaton, Scorer

Array = np.ndarray

# Sums may be reordered, so that they vectorise. Infinities keep their meaning.
OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract"},
    "no_cfunc_wrapper": True,
}
kernel: Any = cached_njit(**OPTIONS)
# For a kernel that allocates nothing. It does not count references to its array arguments.
LEAF_OPTIONS: dict[str, Any] = OPTIONS | {"_nrt": False}
leaf_kernel: Any = cached_njit(**LEAF_OPTIONS)
# For a leaf that Python must not call. It compiles faster without the wrapper.
INNER_OPTIONS: dict[str, Any] = LEAF_OPTIONS | {"no_cpython_wrapper": True}
inner_kernel: Any = njit(**INNER_OPTIONS)


@inner_kernel
def _find_child(offsets: Array, labels: Array, node: int, label: int) -> int:
    """Return the child of `node` that has `label`, or -1."""
    first, count = offsets[node], offsets[node + 1] - offsets[node]
    while count > 1:
        half = count >> 1
        first += half * (labels[first + half] <= label)
        count -= half
    return first if count and labels[first] == label else -1


@leaf_kernel
def move_to_children(offsets: Array, labels: Array, nodes: Array, next_labels: Array) -> None:
    """Replace each of `nodes` by its child with the next label, or by -1 if there is none."""
    for index, node in enumerate(nodes):
        if node >= 0:
            nodes[index] = _find_child(offsets, labels, node, next_labels[index])


@leaf_kernel
def follow_label(automaton: Automaton, node: int, label: int) -> tuple[int, float]:
    """Return the next node and the path's weight. At the root, an unknown label has weight 0."""
    weight = 0.0
    while True:
        child = _find_child(automaton.offsets, automaton.labels, node, label)
        if child >= 0:
            return child, weight + automaton.weights[child]
        if node == 0:
            return 0, weight
        weight += automaton.backoffs[node]
        node = automaton.suffixes[node]


@leaf_kernel
def score_token(scorer: Scorer, state: int, token: int) -> tuple[int, float]:
    """Return the state after `token` and its score. The blank's index ends the utterance."""
    automaton, score = scorer.automaton, 0.0
    for index in range(scorer.token_offsets[token], scorer.token_offsets[token + 1]):
        state, weight = follow_label(automaton, state, scorer.token_labels[index])
        score += weight
    # A leaf is equivalent to its suffix, and equal states let hypotheses recombine.
    offsets = automaton.offsets
    while state and offsets[state] == offsets[state + 1] and not automaton.backoffs[state]:
        state = automaton.suffixes[state]
    return state, scorer.scale * score


@leaf_kernel
def _link_suffixes(automaton: Automaton) -> None:
    for parent in range(1, len(automaton.labels)):
        suffix = automaton.suffixes[parent]
        for node in range(automaton.offsets[parent], automaton.offsets[parent + 1]):
            automaton.suffixes[node] = follow_label(automaton, suffix, automaton.labels[node])[0]


def compute_offsets(parents: Array, parent_count: int) -> Array:
    """Return the start of each parent's run in the sorted `parents`, and then their end."""
    offsets = np.zeros(parent_count + 1, np.int32)
    np.cumsum(np.bincount(parents, minlength=parent_count), out=offsets[1:])
    return offsets


def build_automaton(parents: Array, labels: Array, weights: Array, backoffs: Array) -> Automaton:
    """Link the nodes after the root, which are sorted by parent and then by label."""

    def prepend_root(values: Array, dtype: type) -> Array:
        return np.concatenate([[0], values], dtype=dtype, casting="unsafe")

    automaton = Automaton(
        compute_offsets(parents, len(labels) + 1) + 1,
        prepend_root(labels, np.int32),
        prepend_root(weights, np.float32),
        np.zeros(len(labels) + 1, np.int32),
        prepend_root(backoffs, np.float32),
    )
    _link_suffixes(automaton)
    return automaton


def build_scorer(
    automaton: Automaton, token_labels: Sequence[Sequence[int]], start_label: int, scale: float
) -> Scorer:
    """`token_labels` has the labels of each token, and then those that end an utterance."""
    return Scorer(
        automaton,
        np.cumsum([0, *map(len, token_labels)], dtype=np.int32),
        np.array([label for labels in token_labels for label in labels], np.int32),
        follow_label(automaton, 0, start_label)[0],
        float(scale),
    )
