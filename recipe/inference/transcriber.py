"""Transcribe recordings of any length in batches, in bounded memory."""

import heapq
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipe.audio.loading import AudioError, Clip
from recipe.audio.sources import Source, Sources, find_clips, make_clip
from recipe.checkpoint.format import load_model
from recipe.inference.chunks import Chunk
from recipe.inference.encoding import ChunkEncoder, ProgressCallback, pad_rows
from recipe.inference.stream import Stream
from recipe.inference.words import (
    Alternative,
    Token,
    Transcription,
    append_chunk,
    group_words,
    join_tokens,
)
from recipe.search.options import SearchBuilder, SearchConfig
from recipe.search.types import SearchOptions

SORT_BUFFER_BATCH_COUNT = 12  # chunks for this many batches are sorted by length together
MAX_CPU_PADDING_SECONDS = 2.5  # in a batch; it costs about as much as the overhead of another one


def _ignore_progress(completed_count: float) -> None:
    pass


class ChunkHypothesis(NamedTuple):
    """One hypothesis for one chunk."""

    tokens: list[Token]
    score: float


class DecodedChunk(NamedTuple):
    start: float
    end: float
    hypotheses: list[list[ChunkHypothesis]]  # an n-best list for each search


@dataclass
class _RecordingJob:
    result: Transcription
    needs_token_times: bool
    chunks: list[DecodedChunk] = field(default_factory=list)
    is_fully_read: bool = False


class Transcriber(ChunkEncoder):
    """Audio is a path, `(array, sample_rate)`, a Hugging Face audio row, bytes or a file object.

    The `search` keywords are `beam`, `nbest`, `lm`, `lm_weight`, `token_bonus`, `hotwords` and
    `hotword_weight`: the fields of `SearchConfig`.
    """

    @cached_property
    def search_builder(self) -> SearchBuilder:
        return SearchBuilder(self.tokenizer, self.token_texts, self.model.head.has_label_context)

    def prepare_search(self, **search: Any) -> SearchOptions:
        return self.search_builder.build_options([SearchConfig(**search)])[0]

    def transcribe(
        self, paths: Sources, *, track: int | None = None, channels: str = "mix", **search: Any
    ) -> list[str | None]:
        """Return each recording's text, in order. Unreadable audio gives None and a warning."""
        texts = []
        for result in self.details(paths, words=False, track=track, channels=channels, **search):
            for message in filter(None, [*result.warnings, result.error]):
                warnings.warn(f"{result.path}: {message}", stacklevel=2)
            texts.append(None if result.error else result.text)
        return texts

    def details(
        self,
        paths: Sources,
        *,
        words: bool = True,
        track: int | None = None,
        channels: str = "mix",
        on_progress: ProgressCallback = _ignore_progress,
        **search: Any,
    ) -> Iterator[Transcription]:
        """Yield each recording's result in order, or with `channels="separate"` each channel's."""
        clips, searches = find_clips(paths, track, channels), [self.prepare_search(**search)]
        return (result for (result,) in self.run_searches(clips, searches, words, on_progress))

    def run_searches(
        self,
        clips: Iterable[Clip],
        searches: Sequence[SearchOptions],
        words: bool = False,
        on_progress: ProgressCallback = _ignore_progress,
    ) -> Iterator[list[Transcription]]:
        """Yield each clip's result for each of `searches`, from one pass of the encoder."""
        jobs: deque[_RecordingJob] = deque()
        pending_chunks: list[tuple[_RecordingJob, Chunk]] = []
        pending_seconds = 0.0

        def flush_pending_chunks() -> Iterator[list[Transcription]]:
            chunk_hypotheses = self._decode_chunks(pending_chunks, searches)
            for (job, chunk), hypotheses in zip(pending_chunks, chunk_hypotheses, strict=True):
                job.chunks.append(DecodedChunk(chunk.start, chunk.end, hypotheses))
            pending_chunks.clear()
            while jobs and jobs[0].is_fully_read:
                job = jobs.popleft()
                yield [
                    _merge_chunk_hypotheses(
                        job, index, options.nbest if options.beam > 1 else 0, words
                    )
                    for index, options in enumerate(searches)
                ]

        for index, clip in enumerate(clips):
            jobs.append(job := _RecordingJob(Transcription(clip.path, channel=clip.channel), words))
            try:
                recording = self.open_recording(clip)
                for chunk in recording:
                    job.needs_token_times |= recording.is_segmented
                    pending_chunks.append((job, chunk))
                    pending_seconds += chunk.end - chunk.start
                    if pending_seconds >= SORT_BUFFER_BATCH_COUNT * self.batch_seconds:
                        yield from flush_pending_chunks()
                        pending_seconds = 0
                        on_progress(index + recording.get_completed_fraction(chunk.end))
                job.result.seconds, job.result.warnings = recording.seconds, recording.warnings
            except AudioError as error:
                job.result.error = str(error)
            job.is_fully_read = True
        yield from flush_pending_chunks()

    def stream(
        self, sample_rate: float | None = None, *, chunk_ms: float | None = None, **search: Any
    ) -> Stream:
        """Start transcribing live audio. By default it has the model's rate, in 640 ms chunks."""
        return Stream(self, [self.prepare_search(**search)], sample_rate, chunk_ms)

    def align(
        self,
        path: Source,
        text: str,
        on_progress: ProgressCallback = _ignore_progress,
        *,
        track: int | None = None,
    ) -> Transcription:
        """Return the times of the words of `text`, the known transcript of `path`."""
        from recipe.inference.align import align_recording  # imports rapidfuzz

        return align_recording(self, make_clip(path, track), text, on_progress)

    def compute_log_probs(self, path: Source, *, track: int | None = None) -> Tensor:
        """Return (T, V + 1) CTC log-probabilities, `frame_seconds` apart. The blank is last."""
        from recipe.inference.log_probs import compute_log_probs

        return compute_log_probs(self, make_clip(path, track), _ignore_progress)

    def _choose_batch_size(self, sample_counts: list[int]) -> int:
        """Return how many of the chunks, whose `sample_counts` descend, form the next batch."""
        max_seconds = sample_counts[0] / self.sample_rate
        batch_size = int(min(self.batch_seconds / max_seconds, len(sample_counts)))
        if self.device.type == "cpu":  # it computes every padded frame
            paddings = accumulate(sample_counts[0] - count for count in sample_counts[:batch_size])
            max_padding = MAX_CPU_PADDING_SECONDS * self.sample_rate
            batch_size = sum(padding <= max_padding for padding in paddings)
        return max(batch_size, 1)

    @torch.inference_mode()
    def _decode_chunks(
        self, pending_chunks: list[tuple[_RecordingJob, Chunk]], searches: Sequence[SearchOptions]
    ) -> list[list[list[ChunkHypothesis]]]:
        """Return each chunk's n-best list for each search. Batches have similar lengths."""
        chunks = [chunk for _, chunk in pending_chunks]
        chunk_hypotheses: list[list[list[ChunkHypothesis]]] = [[] for _ in chunks]
        order = sorted(range(len(chunks)), key=lambda index: -len(chunks[index].audio))
        while order:
            batch_size = self._choose_batch_size([len(chunks[index].audio) for index in order])
            batch_indices, order = order[:batch_size], order[batch_size:]
            batch = [chunks[index] for index in batch_indices]
            encoded, lengths = self.encode_chunks(batch)
            needs_times = any(pending_chunks[index][0].needs_token_times for index in batch_indices)
            for options in searches:
                nbest_lists = self._search_batch(batch, encoded, lengths, options, needs_times)
                for index, hypotheses in zip(batch_indices, nbest_lists, strict=True):
                    chunk_hypotheses[index].append(hypotheses)
        return chunk_hypotheses

    def _search_batch(
        self,
        batch: list[Chunk],
        encoded: Tensor,
        lengths: Tensor,
        options: SearchOptions,
        needs_token_times: bool,
    ) -> list[list[ChunkHypothesis]]:
        beams = self.model.head.list_hypotheses(encoded, lengths, options)
        rows = [row for row, beam in enumerate(beams) for _ in beam]
        token_ids = [hypothesis.tokens for beam in beams for hypothesis in beam]
        if needs_token_times and any(token_ids):
            tokens = self._assign_token_times(
                encoded[rows], lengths[rows], token_ids, [batch[row] for row in rows]
            )
        else:
            tokens = [[Token(self.token_texts[token]) for token in row] for row in token_ids]
        token_rows = iter(tokens)
        return [[ChunkHypothesis(next(token_rows), score) for _, score in beam] for beam in beams]

    def _assign_token_times(
        self, encoded: Tensor, lengths: Tensor, token_ids: list[list[int]], chunks: list[Chunk]
    ) -> list[list[Token]]:
        targets = pad_rows([torch.tensor(row, dtype=torch.long) for row in token_ids])
        starts, ends, scores, _ = self.model.head.align(encoded, lengths, *targets)
        times = [(frames.double() * self.frame_seconds).tolist() for frames in (starts, ends)]
        return [
            [
                Token(
                    self.token_texts[token],
                    chunk.start + start,
                    min(chunk.start + end, chunk.end),
                    score,
                )
                for token, start, end, score in zip(*row, strict=False)
            ]
            for chunk, *row in zip(chunks, token_ids, *times, scores.tolist(), strict=True)
        ]


def load_transcriber(
    checkpoint: str | os.PathLike[str],
    device: str | None,
    batch_seconds: float | None,
    int8: bool | None = None,
) -> Transcriber:
    return Transcriber(load_model(checkpoint), device, batch_seconds, int8)


def _merge_chunk_hypotheses(
    job: _RecordingJob, search_index: int, nbest: int, words: bool
) -> Transcription:
    """Concatenate one hypothesis per chunk, for the `nbest` highest sums of their scores."""
    result = replace(job.result, nbest=[])
    if result.error:
        return result
    best_paths: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    for chunk in job.chunks:
        extended_paths = (
            (cost - hypothesis.score, (*ranks, rank))
            for cost, ranks in best_paths
            for rank, hypothesis in enumerate(chunk.hypotheses[search_index])
        )
        best_paths = heapq.nsmallest(max(nbest, 1), extended_paths)
    for path_index, (cost, ranks) in enumerate(best_paths):
        tokens: list[Token] = []
        previous_chunk_end = 0.0
        for (start, end, hypotheses), rank in zip(job.chunks, ranks, strict=True):
            append_chunk(tokens, hypotheses[search_index][rank].tokens, start, previous_chunk_end)
            previous_chunk_end = end
        text = join_tokens(tokens)
        if path_index == 0:
            result.text, result.words = text, group_words(tokens) if words else []
        if nbest and all(text != other.text for other in result.nbest):
            result.nbest.append(Alternative(text, -cost))
    return result
