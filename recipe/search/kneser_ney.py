"""Estimate an interpolated modified Kneser-Ney model (Chen and Goodman, 1998), as lmplz does."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from recipe.search.automaton import Array, compute_offsets, move_to_children
from recipe.search.ngram import END, MIN_LOG10, START, NgramModel, Ngrams

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)  # for an order with too few rare n-grams to estimate them


class _Counts(NamedTuple):
    """The distinct n-grams of one order, sorted by parent and then by word."""

    parents: Array  # the index of the n-gram without its last word, in the previous order
    suffixes: Array  # the index of the n-gram without its first word
    word_ids: Array
    counts: Array


def _count_ngrams(text: Array, word_count: int, end_id: int) -> Iterator[_Counts]:
    """Yield the counts of each order in turn, until no sentence is long enough."""
    zeros, word_ids = np.zeros(word_count, np.int32), np.arange(word_count, dtype=np.int32)
    ngrams = _Counts(zeros, zeros, word_ids, np.bincount(text, minlength=word_count))
    offsets = np.array([0, word_count], np.int32)
    indices = text.copy()  # of the n-gram that starts at each position; -1: there is none
    while True:
        yield ngrams
        indices[text == end_id] = -1  # no n-gram crosses a sentence boundary
        indices, text = indices[:-1], text[1:]
        keys = np.multiply(indices, word_count, dtype=np.int64)
        keys += text
        keys.sort()
        keys = keys[np.searchsorted(keys, 0) :]
        if not len(keys):
            return
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        counts, keys = np.diff(starts, append=len(keys)).astype(np.int32), keys[starts]
        parents, word_ids = (part.astype(np.int32) for part in np.divmod(keys, word_count))
        del starts, keys
        suffixes = ngrams.suffixes[parents]
        move_to_children(offsets, ngrams.word_ids, suffixes, word_ids)
        offsets = compute_offsets(parents, len(ngrams.parents))
        move_to_children(offsets, word_ids, indices, text)
        ngrams = _Counts(parents, suffixes, word_ids, counts)


def _estimate_discounts(counts: Array) -> Array:
    """Return the discounts of the counts 0, 1, 2, and 3 or more."""
    frequencies = np.bincount(np.minimum(counts, 5), minlength=5)[1:5]
    ranks = np.arange(1, 4)
    with np.errstate(all="ignore"):
        ratio = frequencies[0] / (frequencies[0] + 2 * frequencies[1])
        discounts = ranks - (ranks + 1) * ratio * frequencies[1:] / frequencies[:3]
    is_valid = ((discounts > 0) & (discounts <= ranks)).all()
    return np.append(0, discounts if is_valid else FALLBACK_DISCOUNTS)


def _interpolate(ngrams: _Counts, lower_probs: Array) -> tuple[Array, Array]:
    """Return each n-gram's probability, and the backoff weight of each of the previous order."""
    discounts = _estimate_discounts(ngrams.counts)[np.minimum(ngrams.counts, 3)]
    totals = np.bincount(ngrams.parents, ngrams.counts, len(lower_probs))
    reserved = np.bincount(ngrams.parents, discounts, len(lower_probs))
    backoffs = np.divide(reserved, totals, out=np.ones_like(totals), where=totals > 0)
    probs = (ngrams.counts - discounts) / totals[ngrams.parents]
    probs += backoffs[ngrams.parents] * lower_probs[ngrams.suffixes]
    return probs, backoffs


def estimate_model(
    text: Array, words: list[str], max_order: int, max_ngram_count: float = np.inf
) -> NgramModel:
    """Estimate a model of `text`: int32 indices of `words`, with each sentence in START and END.

    An order above 2 is left out if the model would then have over `max_ngram_count` n-grams.
    """
    start_id = words.index(START)
    counted: list[_Counts] = []
    for ngrams in _count_ngrams(text, len(words), words.index(END)):
        max_ngram_count -= len(ngrams.counts)
        if len(counted) >= 2 and max_ngram_count < 0:
            break
        counted.append(ngrams)
        if len(counted) == max_order:
            break
    counted[0].counts[start_id] = 0  # START is never predicted
    probs = np.array([1 / (len(words) - 1)])
    orders: list[Ngrams] = []
    while counted:
        ngrams = counted.pop(0)
        if counted:  # count distinct left neighbours. An n-gram that starts a sentence has none.
            neighbour_counts = np.bincount(counted[0].suffixes, minlength=len(ngrams.counts))
            np.copyto(ngrams.counts, neighbour_counts, where=neighbour_counts > 0)
        probs, backoffs = _interpolate(ngrams, probs)
        if orders:
            orders[-1].log10_backoffs[:] = np.log10(backoffs)
        log10_probs = np.log10(probs).clip(max=0).astype(np.float32)
        log10_backoffs = np.zeros_like(log10_probs)
        orders.append(Ngrams(ngrams.parents, ngrams.word_ids, log10_probs, log10_backoffs))
    orders[0].log10_probs[start_id] = MIN_LOG10
    return NgramModel(words, orders)
