"""A backoff n-gram model, as one sorted array per order."""

from typing import NamedTuple

import numpy as np

from recipe.search.automaton import Array, build_automaton
from recipe.search.types import Automaton

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
MIN_LOG10 = -99.0  # ARPA's convention for a probability of 0


class Ngrams(NamedTuple):
    """The n-grams of one order, sorted by parent and then by word."""

    parents: Array  # the index of the n-gram without its last word, in the previous order
    word_ids: Array  # of the last word
    log10_probs: Array
    log10_backoffs: Array


class NgramModel(NamedTuple):
    words: list[str]  # the unigrams, in order
    orders: list[Ngrams]
    vocabulary_digest: str | None = None  # of the tokenizer that `asr-lm` used

    def build_automaton(self) -> Automaton:
        """Return the model with word ids as labels, and log10 weights."""
        first_nodes = np.cumsum([0, 1, *(len(ngrams.parents) for ngrams in self.orders)]).tolist()
        shifted_orders = (
            ngrams._replace(parents=ngrams.parents + first_node)
            for ngrams, first_node in zip(self.orders, first_nodes, strict=False)
        )
        return build_automaton(*map(np.concatenate, zip(*shifted_orders, strict=True)))
