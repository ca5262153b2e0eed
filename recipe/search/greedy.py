"""Greedy search, on the model's device: over a batch, or resumable over one utterance."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe.search.types import Emission

LOOKAHEAD_FRAMES = 16


class Transducer(NamedTuple):
    """What greedy search needs of an RNN-T head."""

    predictor: Callable[[Tensor], Tensor]
    joint: Callable[[Tensor, Tensor], Tensor]
    blank: int
    context: int
    max_symbols_per_frame: int


def remove_blanks(tokens: Tensor, blank: int) -> list[list[int]]:
    return [[token for token in row if token != blank] for row in tokens.tolist()]


def ctc_greedy(logits: Tensor, lengths: Tensor, blank: int) -> list[list[int]]:
    """Take each frame's best class from (B, T, V) logits, merge repeats and drop blanks."""
    best = logits.argmax(2).cpu()
    repeated = best == F.pad(best, (1, 0), value=blank)[:, :-1]
    padding = torch.arange(best.shape[1]) >= lengths[:, None]
    return remove_blanks(best.masked_fill(repeated | padding, blank), blank)


def _emit_labels(
    model: Transducer, encoded: Tensor, lengths: Tensor, contexts: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Loop over labels, not frames: in each iteration, every row advances to its next label.

    The prediction only changes with a label, so an iteration scores several frames at once and
    skips the blanks before the first label among them. Yield each row's label or the blank, with
    its frame and logits. `contexts` is updated in place.
    """
    device, blank = encoded.device, model.blank
    lengths = lengths.to(device)
    rows = torch.arange(len(encoded), device=device)
    window_offsets = torch.arange(LOOKAHEAD_FRAMES, device=device)
    frame = torch.zeros_like(rows)
    symbols_in_frame = torch.zeros_like(rows)
    while (frame < lengths).any():
        window = frame[:, None] + window_offsets
        frames = encoded[rows[:, None], window.clamp(max=encoded.shape[1] - 1)]
        logits = model.joint(frames, model.predictor(contexts)[:, None])
        best = logits.argmax(2)
        is_label = (best != blank) & (window < lengths[:, None])
        is_label[:, 0] &= symbols_in_frame < model.max_symbols_per_frame
        has_label, skipped_frames = is_label.max(1)
        token = best[rows, skipped_frames].where(has_label, blank)
        frame = frame + skipped_frames.where(has_label, LOOKAHEAD_FRAMES)
        symbols_in_frame = (symbols_in_frame * (skipped_frames == 0) + 1) * has_label
        shifted_contexts = torch.cat([contexts[:, 1:], token[:, None]], 1)
        contexts.copy_(shifted_contexts.where(has_label[:, None], contexts))
        yield token, frame, logits[rows, skipped_frames]


def rnnt_greedy(model: Transducer, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
    """Search (B, T, H) projected frames."""
    contexts = torch.full((len(encoded), model.context), model.blank, device=encoded.device)
    blanks = contexts[:, 0].clone()
    tokens = [token for token, _, _ in _emit_labels(model, encoded, lengths, contexts)]
    return remove_blanks(torch.stack([blanks, *tokens], 1), model.blank)


class GreedySearch:
    """The base of the greedy implementations of `Search`, in which every token is final at once."""

    frame_count = 0

    def get_pending(self) -> list[Emission]:
        return []

    def finish(self) -> list[Emission]:
        return []


class CTCGreedySearch(GreedySearch):
    def __init__(self, blank: int) -> None:
        self.blank = self.previous_class = blank

    def accept(self, frames: Tensor) -> list[Emission]:
        emissions = []
        log_probs, classes = frames.max(1)
        for log_prob, best_class in zip(log_probs.tolist(), classes.tolist(), strict=True):
            if best_class not in (self.blank, self.previous_class):
                emissions.append(Emission(best_class, self.frame_count, log_prob))
            self.previous_class = best_class
            self.frame_count += 1
        return emissions


class RNNTGreedySearch(GreedySearch):
    def __init__(self, model: Transducer) -> None:
        self.model, self.context = model, [model.blank] * model.context

    @torch.inference_mode()
    def accept(self, frames: Tensor) -> list[Emission]:
        contexts = torch.tensor([self.context], device=frames.device)
        labels = _emit_labels(self.model, frames[None], torch.tensor([len(frames)]), contexts)
        emissions = [
            Emission(int(token), self.frame_count + int(frame), float(logits.log_softmax(1).max()))
            for token, frame, logits in labels
            if token != self.model.blank
        ]
        self.context = contexts[0].tolist()
        self.frame_count += len(frames)
        return emissions
