"""Viterbi alignment: the highest-scoring path through a lattice."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from losses.arguments import Integers
from losses.jit import cached_njit
from losses.operators import run_with_scorer
from losses.targets import build_metadata
from losses.types import TOKEN_SLOT, Options

Array = np.ndarray


class Alignment(NamedTuple):
    """The best path of each utterance.

    Padding tokens and utterances without a path have `starts` and `ends` of -1, and `scores` of 0.
    """

    starts: Tensor  # (B, U): each token's first frame
    ends: Tensor  # (B, U): one past its last frame
    scores: Tensor  # (B, U): its mean log-probability over those frames
    total: Tensor  # (B,): the path's log-probability; -inf if there is none


@cached_njit(nogil=True)
def _find_ctc_path(
    scores: Array, slots: Array, starts: Array, ends: Array, mean_scores: Array
) -> float:
    """Fill one utterance's `starts`, `ends` and `mean_scores`, and return the path's score."""
    frame_count, state_count = len(scores), 2 * len(slots) + 1
    columns = np.zeros(state_count, np.int64)  # odd states are labels
    for u in range(len(slots)):
        columns[2 * u + 1] = slots[u]
    best_scores = np.full(state_count, -np.inf)
    best_scores[0] = 0.0
    backpointers = np.zeros((frame_count, state_count), np.int8)
    for t in range(frame_count):
        for s in range(min(state_count - 1, 2 * t + 1), -1, -1):
            for jump in range(1, min(s, 2 if s > 1 and columns[s] != columns[s - 2] else 1) + 1):
                if best_scores[s - jump] > best_scores[s]:
                    best_scores[s], backpointers[t, s] = best_scores[s - jump], jump
            best_scores[s] += scores[t, 0, columns[s]]
    s = (
        state_count - 2
        if state_count > 1 and best_scores[-2] > best_scores[-1]
        else state_count - 1
    )
    path_score = best_scores[s]
    for t in range(frame_count - 1 if np.isfinite(path_score) else -1, -1, -1):
        if s % 2:
            u = s // 2
            starts[u], ends[u] = t, max(ends[u], t + 1)
            mean_scores[u] += (scores[t, 0, columns[s]] - mean_scores[u]) / (ends[u] - t)
        s -= backpointers[t, s]
    return path_score


@cached_njit(nogil=True)
def _find_rnnt_path(
    scores: Array, token_count: int, starts: Array, ends: Array, mean_scores: Array
) -> float:
    """Fill one utterance's `starts`, `ends` and `mean_scores`, and return the path's score."""
    best_scores = np.full(token_count + 1, -np.inf)
    best_scores[0] = 0.0
    entered_by_label = np.zeros((len(scores), token_count + 1), np.bool_)
    for t in range(len(scores)):
        for u in range(token_count):
            if best_scores[u] + scores[t, u, 1] > best_scores[u + 1]:
                best_scores[u + 1] = best_scores[u] + scores[t, u, 1]
                entered_by_label[t, u + 1] = True
        for u in range(token_count + 1):
            best_scores[u] += scores[t, u, 0]
    t, u = len(scores) - 1, token_count if np.isfinite(best_scores[token_count]) else 0
    while u:
        if entered_by_label[t, u]:
            u -= 1
            starts[u], ends[u], mean_scores[u] = t, t + 1, scores[t, u, 1]
        else:
            t -= 1
    return best_scores[token_count]


def find_best_paths(inputs: list[Tensor], labels: list[Integers], options: Options) -> Alignment:
    """Compute arc scores on the inputs' device, then search on the CPU: backtracking is serial."""
    metadata = build_metadata(inputs, labels, options)
    scores = run_with_scorer(
        lambda scorer: scorer.compute_scores().cpu().double().numpy(),
        [x.detach() for x in inputs],
        metadata,
        options,
    )
    targets = torch.as_tensor(labels[0])
    shape = (len(scores), targets.shape[1] if targets.ndim == 2 else metadata.host_sizes[1])
    starts, ends, mean_scores = np.full(shape, -1), np.full(shape, -1), np.zeros(shape)
    path_scores, label_links = np.full(len(scores), -np.inf), metadata.host_label_links
    for row, (frame_count, token_count) in enumerate(metadata.host_lengths.tolist()):
        arc_scores, outputs = scores[row, :frame_count], (starts[row], ends[row], mean_scores[row])
        if not (arc_scores[:, : token_count + 1] < np.inf).all():
            path_scores[row] = np.nan
        elif options.lattice == "rnnt":
            path_scores[row] = _find_rnnt_path(arc_scores, token_count, *outputs)
        elif token_count <= frame_count:
            path_scores[row] = _find_ctc_path(
                arc_scores, label_links[row, TOKEN_SLOT, :token_count], *outputs
            )
    first_input = inputs[0]
    dtypes = [torch.int64] * 2 + [torch.promote_types(first_input.dtype, torch.float32)] * 2
    fields = zip((starts, ends, mean_scores, path_scores), dtypes, strict=True)
    return Alignment(
        *(torch.from_numpy(field).to(first_input.device, dtype) for field, dtype in fields)
    )
