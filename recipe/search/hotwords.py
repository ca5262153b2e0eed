"""Score hotwords by an Aho-Corasick automaton over characters, so that any tokenization matches.

Each matched character earns a bonus at once, which keeps the prefix in the beam. A failure link
takes back the bonus of an incomplete phrase.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from recipe.search.automaton import build_automaton, build_scorer
from recipe.search.types import Scorer
from recipe.text.scripts import UNSPACED

BOUNDARY = "\0"  # marks where a word can start or end
END_OF_TEXT = "\1"  # is in no phrase, so it fails every incomplete match
UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")


def _mark_boundaries(text: str) -> str:
    """Put BOUNDARY around each character that is not part of a word between spaces."""
    return "".join(
        character
        if unicodedata.category(character)[0] in "LMN" and not UNSPACED_CHARACTER.match(character)
        else f"{BOUNDARY}{character}{BOUNDARY}"
        for character in text
    )


def measure_length(text: str) -> int:
    """Count characters. A wide one, as in Chinese, is a syllable and counts twice."""
    return sum(1 + (unicodedata.east_asian_width(c) == "W") for c in text if c != BOUNDARY)


def build_hotword_scorer(
    phrases: Sequence[str], token_texts: Sequence[str], weight: float
) -> Scorer:
    """Give each occurrence of a phrase, as whole words, `weight` times its length."""
    patterns = {f"{BOUNDARY}{_mark_boundaries(p).strip(BOUNDARY)}{BOUNDARY}" for p in phrases}
    prefixes = {pattern[: end + 1] for pattern in patterns for end in range(len(pattern))}
    texts = sorted(prefixes, key=lambda text: (len(text), text))
    nodes = {text: node for node, text in enumerate(["", *texts])}
    parents = [nodes[text[:-1]] for text in texts]
    weights = [measure_length(text[-1]) for text in texts]
    labels = [ord(text[-1]) for text in texts]
    automaton = build_automaton(
        np.array(parents, np.int32), np.array(labels), np.array(weights), np.zeros(len(texts))
    )
    # For each node: the length of the longest phrase that ends there, and of its incomplete part.
    phrase_lengths, pending_lengths = [0], [0]
    for text, parent, length, suffix in zip(
        texts, parents, weights, automaton.suffixes[1:], strict=True
    ):
        phrase_lengths.append(measure_length(text) if text in patterns else phrase_lengths[suffix])
        pending_lengths.append(max(pending_lengths[parent] + length - phrase_lengths[-1], 0))
    automaton.backoffs[:] = np.minimum(
        np.take(pending_lengths, automaton.suffixes) - pending_lengths, 0
    )
    marked_tokens = [*map(_mark_boundaries, token_texts), BOUNDARY + END_OF_TEXT]
    token_labels = [list(map(ord, text)) for text in marked_tokens]
    return build_scorer(automaton, token_labels, ord(BOUNDARY), weight)
