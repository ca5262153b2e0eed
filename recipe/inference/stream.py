"""Transcribe audio as it arrives, at a constant cost per chunk."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipe.audio.loading import AudioError, Clip, open_clip, stream_audio
from recipe.audio.rechunking import Rechunker
from recipe.errors import RecipeError
from recipe.inference.activity import detect_activity
from recipe.inference.chunks import contains_speech
from recipe.inference.encoding import ChunkEncoder, ProgressCallback
from recipe.inference.partial import PartialTranscript
from recipe.inference.words import Token, Transcription
from recipe.model.streaming import StreamingStep
from recipe.search.types import Emission, SearchOptions

STREAM_LABEL = "<stream>"
COMMIT_SECONDS = 2.0  # beam search makes a token final after at most twice this
GATE_CONTEXT_SECONDS, GATE_OPEN_SECONDS, GATE_PREROLL_SECONDS = 2.0, 1.0, 1.0


class SilenceGate:
    """Withholds the frames of long silences from the search: few corpora train on them."""

    def __init__(self, sample_rate: int, frame_seconds: float) -> None:
        self.sample_rate, self.frame_seconds = sample_rate, frame_seconds
        self.context = np.empty(0, np.float32)
        self.open_seconds = 0.0  # until the next test
        self.preroll: list[Tensor] = []  # the last withheld frames: detection lags an onset
        self.passed_count = 0
        # For each gap: the frames passed before it, and the frames dropped up to its end.
        self.gap_starts, self.dropped_counts = [0], [0]

    def _update_state(self, chunk: np.ndarray) -> bool:
        window = np.concatenate([self.context, chunk])
        self.context = window[-round(GATE_CONTEXT_SECONDS * self.sample_rate) :]
        self.open_seconds -= len(chunk) / self.sample_rate
        if self.open_seconds <= 0 and len(window):
            activity = detect_activity(torch.from_numpy(window), self.sample_rate)
            if contains_speech(activity, 0, len(activity.levels)):
                self.open_seconds = GATE_OPEN_SECONDS
        return self.open_seconds > 0

    def filter_frames(self, chunk: np.ndarray, frames: Tensor) -> Tensor:
        """Return the frames to search, given those of the next `chunk`."""
        frames = torch.cat([*self.preroll, frames])
        if self._update_state(chunk):
            self.preroll, self.passed_count = [], self.passed_count + len(frames)
            return frames
        self.preroll = [frames[-round(GATE_PREROLL_SECONDS / self.frame_seconds) :]]
        if self.gap_starts[-1] != self.passed_count:
            self.gap_starts.append(self.passed_count)
            self.dropped_counts.append(self.dropped_counts[-1])
        self.dropped_counts[-1] += len(frames) - len(self.preroll[0])
        return frames[:0]

    def get_start_seconds(self, frame: int) -> float:
        """Return the time in the recording of a frame, given its index among those passed."""
        dropped_count = self.dropped_counts[bisect_right(self.gap_starts, frame) - 1]
        return (frame + dropped_count) * self.frame_seconds


class Stream:
    """One recording, for one thread. It has a transcript for each of `searches`."""

    def __init__(
        self,
        encoder: ChunkEncoder,
        searches: Sequence[SearchOptions],
        sample_rate: float | None = None,
        chunk_ms: float | None = None,
    ) -> None:
        self.encoder, self.step = encoder, StreamingStep(encoder.model, chunk_ms)
        if any(options.nbest > 1 for options in searches):
            raise RecipeError("a stream has one hypothesis: nbest must be 1")
        try:
            sample_rate = encoder.sample_rate if sample_rate is None else sample_rate
            self.rechunker = Rechunker(sample_rate, encoder.sample_rate, self.step.chunk_samples)
        except AudioError as error:
            raise RecipeError(str(error)) from None
        commit_frames = round(COMMIT_SECONDS / encoder.frame_seconds)
        with torch.inference_mode():
            self.searches = [
                encoder.model.head.start_search(options._replace(commit_frames=commit_frames))
                for options in searches
            ]
        self.transcripts = [PartialTranscript(STREAM_LABEL) for _ in searches]
        self.caches = self.step.create_caches(1)
        self.gate = SilenceGate(encoder.sample_rate, encoder.frame_seconds)
        self.seconds = 0.0  # of the decoded chunks
        self.is_finished = False

    @property
    def final_text(self) -> str:
        """The start of the latest result's text, which no later audio changes."""
        return self.transcripts[0].final_text

    def accept(self, samples: Any) -> Transcription:
        """Take the next block of samples, of any size, and return the result so far."""
        self._reject_finished()
        try:
            self.rechunker.append(samples)
        except (AudioError, ValueError) as error:
            raise RecipeError(f"invalid samples: {error}") from None
        for chunk in self.rechunker.read_chunks():
            self._decode_chunk(chunk)
        return self.transcripts[0].result

    def finish(self) -> Transcription:
        """Decode the remaining samples, and return the final result."""
        self._reject_finished()
        self.is_finished = True
        for chunk in self.rechunker.finish():
            self._decode_chunk(chunk)
        for search, transcript in zip(self.searches, self.transcripts, strict=True):
            transcript.update(self._create_tokens(search.finish()), [], self.rechunker.seconds)
        return self.transcripts[0].result

    def _reject_finished(self) -> None:
        if self.is_finished:
            raise RecipeError("the stream is finished: call model.stream() for a new one")

    def _create_tokens(self, emissions: list[Emission]) -> list[Token]:
        tokens = []
        for token, frame, log_prob in emissions:
            start = self.gate.get_start_seconds(frame)
            end = min(start + self.encoder.frame_seconds, self.rechunker.seconds)
            tokens.append(Token(self.encoder.token_texts[token], min(start, end), end, log_prob))
        return tokens

    @torch.inference_mode()
    def _decode_chunk(self, chunk: np.ndarray) -> None:
        samples = torch.from_numpy(chunk).to(self.encoder.device)
        frames, self.caches = self.step.encode_chunk(samples, self.caches)
        frames = self.gate.filter_frames(chunk, frames)
        self.seconds += len(chunk) / self.encoder.sample_rate
        for search, transcript in zip(self.searches, self.transcripts, strict=True):
            final_tokens = self._create_tokens(search.accept(frames))
            pending_tokens = self._create_tokens(search.get_pending())
            transcript.update(final_tokens, pending_tokens, round(self.seconds, 6))


def stream_clips(
    encoder: ChunkEncoder,
    clips: Iterable[Clip],
    searches: Sequence[SearchOptions],
    chunk_ms: float | None,
    on_progress: ProgressCallback,
) -> Iterator[list[Transcription]]:
    """As `Transcriber.run_searches`, with a stream for each clip."""
    for index, clip in enumerate(clips):
        stream, error, warnings = Stream(encoder, searches, None, chunk_ms), None, []
        try:
            with open_clip(clip) as decoder:
                for samples in stream_audio(decoder, clip, encoder.sample_rate):
                    stream.accept(samples)
                warnings = decoder.warnings
            stream.finish()
        except AudioError as audio_error:
            error = str(audio_error)
        results = [Transcription("") if error else item.result for item in stream.transcripts]
        fields: dict[str, Any] = {
            "path": clip.path,
            "channel": clip.channel,
            "error": error,
            "warnings": warnings,
        }
        yield [replace(result, **fields) for result in results]
        on_progress(index + 1)
