"""Combine a language model and hotwords into the scores that beam search adds."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from recipe.search.automaton import build_automaton, build_scorer
from recipe.search.hotwords import build_hotword_scorer, measure_length
from recipe.search.types import Fusion


@cache
def build_empty_fusion(vocabulary_size: int) -> Fusion:
    no_nodes = np.zeros(0, np.int32)
    automaton = build_automaton(no_nodes, no_nodes, no_nodes, no_nodes)
    scorer = build_scorer(automaton, [()] * (vocabulary_size + 1), 0, 0)
    return Fusion(scorer, scorer, np.zeros(vocabulary_size), np.zeros(vocabulary_size))


def add_hotwords(
    fusion: Fusion, phrases: Sequence[str], token_texts: Sequence[str], weight: float
) -> Fusion:
    max_bonuses = weight * np.array(list(map(measure_length, token_texts)))
    return fusion._replace(
        hotwords=build_hotword_scorer(phrases, token_texts, weight),
        max_scores=fusion.max_scores + max_bonuses,
    )
