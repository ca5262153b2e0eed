"""The types that the searches share. Importing them does not load Numba."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor


class Hypothesis(NamedTuple):
    tokens: list[int]
    score: float  # log-probability over the alignments that the search kept, plus fusion scores


class Emission(NamedTuple):
    token: int
    frame: int  # counted from the search's first frame
    log_prob: float  # of the token in that frame, without fusion scores


class Search(Protocol):
    """A search over one utterance. Its result does not depend on how the frames are divided."""

    def accept(self, frames: Tensor) -> list[Emission]:
        """Advance by (T, ...) `Head.compute_frame_outputs`. Return the tokens that became final."""

    def get_pending(self) -> list[Emission]:
        """Return the best hypothesis's tokens after the final ones. Later frames may alter them."""

    def finish(self) -> list[Emission]:
        """End the utterance, and return the tokens after the final ones."""


class Automaton(NamedTuple):
    """A weighted trie with failure links. Nodes are in breadth-first order, and 0 is the root."""

    offsets: np.ndarray  # the children of node i are offsets[i] to offsets[i + 1], sorted by label
    labels: np.ndarray  # of the arc into each node
    weights: np.ndarray  # of the arc into each node
    suffixes: np.ndarray  # the node of the longest proper suffix: the failure link
    backoffs: np.ndarray  # the weight of the failure link


class Scorer(NamedTuple):
    """Scores a token sequence by an automaton, in which each token is a sequence of labels."""

    automaton: Automaton
    token_offsets: np.ndarray  # token i is token_labels[token_offsets[i] : token_offsets[i + 1]]
    token_labels: np.ndarray  # its last entry ends an utterance
    start_state: int
    scale: float


class Fusion(NamedTuple):
    """The scores that beam search adds for each token."""

    language_model: Scorer
    hotwords: Scorer
    token_bonuses: np.ndarray
    max_scores: np.ndarray  # an upper bound of each token's sum of the three, for pruning


class SearchOptions(NamedTuple):
    beam: int = 1  # 1: greedy search
    nbest: int = 1
    fusion: Fusion | None = None
    # At each multiple of this frame count, the best prefix's tokens from before the previous
    # multiple become final. That bounds the pending tokens, and so the time and memory of a call.
    commit_frames: int = 1024
