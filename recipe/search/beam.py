"""Beam search that can be resumed with further frames. Numba runs it on the CPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recipe.search import prefixes
from recipe.search.ctc_kernel import search_ctc
from recipe.search.fusion import build_empty_fusion
from recipe.search.rnnt_kernel import search_rnnt
from recipe.search.types import Emission, Hypothesis, SearchOptions


class BeamModel(NamedTuple):
    """What beam search needs of a head."""

    kernel: Callable[..., np.ndarray]
    vocabulary_size: int
    context: int = 1  # the count of last tokens on which the scores depend
    max_symbols_per_frame: int = 1
    arguments: tuple[Any, ...] = ()  # the kernel's last ones


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().contiguous().numpy()


def create_ctc_model(vocabulary_size: int) -> BeamModel:
    return BeamModel(search_ctc, vocabulary_size)


def create_rnnt_model(
    tables: Tensor, predictor: nn.Linear, output: nn.Linear, max_symbols_per_frame: int
) -> BeamModel:
    """`search_rnnt` gives the layers' meaning."""
    layers = [(_to_array(layer.weight.T), _to_array(layer.bias)) for layer in (predictor, output)]
    context, class_count, _ = tables.shape
    arguments = (_to_array(tables), *layers, max_symbols_per_frame)
    return BeamModel(search_rnnt, class_count - 1, context, max_symbols_per_frame, arguments)


class BeamSearch:
    """Implements `Search`."""

    def __init__(self, model: BeamModel, options: SearchOptions) -> None:
        self.model, self.width, self.commit_frames = model, options.beam, options.commit_frames
        self.fusion = options.fusion or build_empty_fusion(model.vocabulary_size)
        self.max_per_state = options.nbest if options.fusion else options.beam
        self.frame_count = 0
        self.beam = np.zeros(1, prefixes.PREFIX)
        self.beam["in_token"], self.beam["parent_hash"] = -np.inf, -1
        self.beam["token"] = blank = model.vocabulary_size
        self.beam["lm_state"] = self.fusion.language_model.start_state
        self.beam["hotword_state"] = self.fusion.hotwords.start_state
        self.contexts = np.full((1, model.context), blank, np.int64)
        # Each prefix's emissions after the final ones, as plain tuples.
        self.paths: list[list[tuple[int, int, float]]] = [[]]

    def _advance(self, frames: np.ndarray) -> None:
        model = self.model
        capacity = len(frames) * self.width * model.max_symbols_per_frame
        tree = prefixes.create_tree(self.beam, self.contexts, capacity)
        state = self.frame_count, self.beam, tree, self.contexts.size
        options = self.fusion, self.width, self.max_per_state
        self.beam = model.kernel(frames, *state, *options, *model.arguments)
        self.frame_count += len(frames)
        source_rows, self.contexts, ends, nodes = prefixes.backtrack_paths(
            tree, self.beam, self.contexts
        )
        emissions, ends = nodes[list(Emission._fields)].tolist(), ends.cumsum().tolist()
        self.paths = [
            self.paths[row] + emissions[start:end]
            for row, start, end in zip(source_rows.tolist(), [0, *ends], ends, strict=False)
        ]

    def _drop_divergent_prefixes(self, end_frame: int) -> None:
        """Keep the prefixes that equal the best one before `end_frame`."""
        heads = [[item for item in path if item[1] < end_frame] for path in self.paths]
        rows = [row for row, head in enumerate(heads) if head == heads[0]]
        self.beam, self.contexts = self.beam[rows], self.contexts[rows]
        self.paths = [self.paths[row] for row in rows]

    def accept(self, frames: Tensor) -> list[Emission]:
        remaining = _to_array(frames)
        while len(remaining):
            count = self.commit_frames - self.frame_count % self.commit_frames
            self._advance(remaining[:count])
            remaining = remaining[count:]
            if self.frame_count % self.commit_frames == 0:
                self._drop_divergent_prefixes(self.frame_count - self.commit_frames)
        pairs = zip(min(self.paths), max(self.paths), strict=False)  # these two differ first
        final = [item for item, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        self.paths = [path[len(final) :] for path in self.paths]
        return list(map(Emission._make, final))

    def get_pending(self) -> list[Emission]:
        return list(map(Emission._make, self.paths[0]))

    def _rank_prefixes(self) -> list[tuple[int, float]]:
        """Return each prefix's row and its score as a whole utterance, best first."""
        scores = prefixes.compute_final_scores(self.beam, self.fusion).tolist()
        return sorted(enumerate(scores), key=lambda pair: -pair[1])

    def finish(self) -> list[Emission]:
        return list(map(Emission._make, self.paths[self._rank_prefixes()[0][0]]))

    def list_hypotheses(self, frames: Tensor, count: int) -> list[Hypothesis]:
        """Search the whole utterance `frames`, and return up to `count` hypotheses, best first."""
        final = self.accept(frames)
        return [
            Hypothesis([token for token, _, _ in [*final, *self.paths[row]]], score)
            for row, score in self._rank_prefixes()[:count]
        ]


def search_batch(
    model: BeamModel, frames: Tensor, lengths: Tensor, options: SearchOptions
) -> list[list[Hypothesis]]:
    """Return the n-best list of each row of (B, T, ...) `frames`, with a row to a thread."""

    def search_row(row: Tensor, length: int) -> list[Hypothesis]:
        return BeamSearch(model, options).list_hypotheses(row[:length], options.nbest)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(search_row, frames.cpu(), lengths.tolist()))
