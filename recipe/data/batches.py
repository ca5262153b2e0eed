"""Build a batch from the utterances that the sampler selected."""

import math
from bisect import bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset

from recipe.audio.loading import AudioError, load_audio
from recipe.data.audio import make_clip
from recipe.data.corpus import SkippedUtterance
from recipe.data.memory_map import release_mapped_pages
from recipe.data.spans import DURATION_TOLERANCE_SECONDS, SEGMENT_PAST_END_REASON
from recipe.data.split import Split
from recipe.text.tokenizer import Tokenizer


class Batch(NamedTuple):
    audio: Tensor  # (B, samples)
    lengths: Tensor
    targets: Tensor  # (B, U)
    target_lengths: Tensor
    rows: list[int]  # in the table; empty if no clip loaded: the tensors then hold one silent row
    failures: list[SkippedUtterance]  # clips that did not load


class BatchDataset(Dataset[Batch]):
    """Indexed by a list of indices in the split."""

    def __init__(
        self,
        split: Split,
        tokenizer: Tokenizer,
        sample_rate: int,
        *,
        max_seconds: float = math.inf,
        keep_audio: bool = False,
    ) -> None:
        self.split, self.tokenizer, self.sample_rate = split, tokenizer, sample_rate
        self.max_seconds, self.keep_audio = max_seconds, keep_audio
        self.decoded: dict[int, Tensor] = {}
        self.chunks = split.table.to_batches()
        self.chunk_starts = [0, *accumulate(map(len, self.chunks))]

    def _read_rows(self, row_indices: list[int]) -> list[dict[str, Any]]:
        """A table's `take` would copy whole columns, and its `slice` searches chunks linearly."""
        slices = []
        for index in row_indices:
            chunk_index = bisect_right(self.chunk_starts, index) - 1
            slices.append(self.chunks[chunk_index].slice(index - self.chunk_starts[chunk_index], 1))
        rows = pa.Table.from_batches(slices, self.split.table.schema).to_pylist()
        release_mapped_pages()
        return rows

    def _load_row(self, index: int, row: dict[str, Any]) -> Tensor:
        if index in self.decoded:
            return self.decoded[index]
        if row["problem"]:
            raise AudioError(row["problem"])
        # Training planned its batches by the stated duration; evaluation takes a file as it is.
        clip, planned = make_clip(row, self.sample_rate), math.isfinite(self.max_seconds)
        if planned and clip.duration is None:
            clip = clip._replace(duration=row["seconds"] + 2 * DURATION_TOLERANCE_SECONDS)
        audio = load_audio(clip, self.sample_rate)
        if abs(len(audio) / self.sample_rate - row["seconds"]) > DURATION_TOLERANCE_SECONDS:
            if row["offset"] is not None:
                raise AudioError(SEGMENT_PAST_END_REASON)
            if planned:
                raise AudioError("its audio does not have the stated duration")
        if self.keep_audio:
            self.decoded[index] = audio
        return audio

    def __getitem__(self, indices: list[int]) -> Batch:
        return self.build_batch(indices, torch.empty(0))

    def build_batch(self, indices: list[int], buffer: Tensor) -> Batch:
        """The audio is a view of the flat `buffer`, if it fits there."""
        waves, texts, rows, failures = [], [], [], []
        row_indices = self.split.rows[indices].tolist()
        for index, row in zip(row_indices, self._read_rows(row_indices), strict=True):
            try:
                waves.append(self._load_row(index, row))
                texts.append(row["text"])
                rows.append(index)
            except AudioError as error:
                failures.append(SkippedUtterance(self.split.name, index, row["path"], str(error)))
        # A rank without clips still takes its step, or the others would wait for it.
        waves = waves or [torch.zeros(self.sample_rate)]
        targets = [torch.tensor(t, dtype=torch.long) for t in self.tokenizer.encode(texts or [""])]
        return Batch(
            *_pad_rows(waves, buffer), *_pad_rows(targets, targets[0].new_empty(0)), rows, failures
        )


def _pad_rows(rows: list[Tensor], buffer: Tensor) -> tuple[Tensor, Tensor]:
    lengths = [len(row) for row in rows]
    shape = len(rows), max(lengths)
    size = math.prod(shape)
    padded = buffer[:size].view(shape) if size <= len(buffer) else buffer.new_empty(shape)
    for destination, row in zip(padded.numpy(), rows, strict=True):
        destination[: len(row)], destination[len(row) :] = row.numpy(), 0
    return padded, torch.tensor(lengths)
