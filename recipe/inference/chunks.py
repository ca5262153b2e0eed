"""Split a recording into chunks that resemble the model's training clips.

Features are normalised per clip, so a long pause or a change of level affects every frame of a
chunk. So cuts are made at pauses and level changes, and stationary background is excluded.
Continuous speech is cut with overlap.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recipe.audio.loading import Clip, open_clip, stream_audio
from recipe.inference.activity import (
    FRAMES_PER_SECOND,
    Activity,
    compute_sliding_max,
    detect_activity,
    find_digital_silence,
    find_runs,
    get_frame_samples,
    has_clear_syllables,
    is_voiced,
    measure_frame_ranges,
)

MIN_LIMIT_SECONDS, MAX_LIMIT_SECONDS = 3, 30  # bounds of the chunk duration limit
SINGLE_CHUNK_RATIO = 1.5  # a recording of up to this multiple of the limit is one chunk
BLOCK_SECONDS = 120  # of audio planned at once
OVERLAP_FRACTION = 0.4

# Frames and radii are in frames of the activity detector.
LONG_PAUSE_FRAMES = 20  # always a cut
SHORT_PAUSE_FRAMES = 8  # a cut if the chunk would be too long, or would contain digital silence
MARGIN_FRAMES = 12  # of a pause, kept beside the speech
# Shorter clips have shorter pauses: below this chunk limit, the three lengths above are scaled.
MIN_UNSCALED_LIMIT_FRAMES = 300
MIN_SPEECH_FRAMES = 8  # less activity between long pauses is a click
MAX_BREATH_FRAMES = 35
MAX_SINGLE_CHUNK_SILENCE_FRAMES = 50
# An event ends where its level is this far below the nearby peak.
DECAY_RADIUS, DECAY_DB = 15, 30
# An event is faint this far below the peak of its context. Between a faint and a normal event,
# a level difference of LEVEL_STEP_DB is a cut.
CONTEXT_RADIUS, FAINT_DB = 100, 20
LEVEL_STEP_DB = 12
NOISE_STEP_DB = 10  # a margin ends where the background rises by this

Span = tuple[int, int]


class Chunk(NamedTuple):
    start: float  # seconds into the recording
    end: float
    audio: Tensor


class Event(NamedTuple):
    """A run of active frames."""

    start: int
    end: int
    level: float
    is_faint: bool


def _find_events(audio: Tensor, sample_rate: int, activity: Activity) -> Iterator[Event]:
    """Yield all events but breaths and clicks, which are short and unvoiced, beside louder ones."""
    levels = activity.levels
    context_peaks = compute_sliding_max(levels, CONTEXT_RADIUS)
    is_sustained = levels > compute_sliding_max(levels, DECAY_RADIUS) - DECAY_DB
    for start, end in find_runs(activity.is_active & is_sustained).tolist():
        peak_index = start + int(levels[start:end].argmax())
        is_faint = levels[peak_index] < context_peaks[peak_index] - FAINT_DB
        is_noise = is_faint and (
            end - start < MIN_SPEECH_FRAMES
            or (end - start <= MAX_BREATH_FRAMES and not is_voiced(audio, sample_rate, peak_index))
        )
        if not is_noise:
            yield Event(start, end, float(levels[peak_index]), bool(is_faint))


def contains_speech(activity: Activity, start: int, end: int) -> bool:
    """Test whether a span has activity that is longer than a click and not a chance peak."""
    runs = (start + find_runs(activity.is_active[start:end])).tolist()
    # A word may fill a very short clip.
    min_length = min(MIN_SPEECH_FRAMES, len(activity.levels) // 2)
    return any(
        last - first >= min_length and activity.is_salient[first:last].any() for first, last in runs
    )


def _score_cut(left: Event, right: Event, is_digital_silence: np.ndarray, scale: float) -> float:
    """Return the pause's scaled length, plus LONG_PAUSE_FRAMES if a cut is required."""
    pause = (right.start - left.end) / scale
    is_splice = pause >= SHORT_PAUSE_FRAMES and is_digital_silence[left.end : right.start].any()
    is_step = left.is_faint != right.is_faint and abs(left.level - right.level) >= LEVEL_STEP_DB
    return pause + LONG_PAUSE_FRAMES * bool(is_splice or is_step)


def _split_at_pauses(
    events: list[Event], activity: Activity, max_frames: int, scale: float
) -> Iterator[Span]:
    """Split at the best cuts until each part fits `max_frames`, or has no pause left."""
    scores = np.array(
        [_score_cut(*pair, activity.is_digital_silence, scale) for pair in pairwise(events)]
    )
    pending = [(0, len(events) - 1)] if events else []
    while pending:
        first, last = pending.pop()
        start, end = events[first].start, events[last].end
        min_score = SHORT_PAUSE_FRAMES if end - start > max_frames else LONG_PAUSE_FRAMES
        if scores[first:last].max(initial=0) >= min_score:
            index = first + int(scores[first:last].argmax())
            pending += [(index + 1, last), (first, index)]
        elif contains_speech(activity, start, end):
            yield start, end


def _measure_margin(activity: Activity, edge: int, frames: range) -> int:
    """Count the `frames` beside `edge` that precede digital silence or a louder background."""
    is_louder = activity.noise_levels[frames] > activity.noise_levels[edge] + NOISE_STEP_DB
    return int(np.append(activity.is_digital_silence[frames] | is_louder, True).argmax())


def plan_chunks(audio: Tensor, sample_rate: int, activity: Activity, max_frames: int) -> list[Span]:
    """Choose spans of at most `max_frames` that cover the speech."""
    scale = min(max_frames / MIN_UNSCALED_LIMIT_FRAMES, 1)
    margin = round(scale * MARGIN_FRAMES)
    events = list(_find_events(audio, sample_rate, activity))
    phrases = list(_split_at_pauses(events, activity, max_frames - 2 * margin, scale))
    midpoints = ((end + start) // 2 for (_, end), (start, _) in pairwise(phrases))
    bounds = pairwise([0, *midpoints, len(activity.levels)])
    spans = []
    for (start, end), (min_start, max_end) in zip(phrases, bounds, strict=False):
        is_signal = ~activity.is_digital_silence[start:end]
        start, end = start + int(is_signal.argmax()), end - int(is_signal[::-1].argmax())
        start -= _measure_margin(activity, start, range(start - 1, min_start - 1, -1)[:margin])
        end += _measure_margin(activity, end - 1, range(end, max_end)[:margin])
        excess = max(end - start - max_frames, 0)
        chunk_count = math.ceil(excess / (max_frames * (1 - OVERLAP_FRACTION))) + 1
        starts = np.linspace(start, start + excess, chunk_count).astype(int).tolist()
        spans += [(chunk_start, min(chunk_start + max_frames, end)) for chunk_start in starts]
    return spans


class Recording:
    """Iteration decodes the clip once and yields its chunks in order. It may raise AudioError."""

    def __init__(self, clip: Clip, sample_rate: int, clip_seconds: float) -> None:
        self.clip, self.sample_rate = clip, sample_rate
        self.limit_seconds = min(max(clip_seconds, MIN_LIMIT_SECONDS), MAX_LIMIT_SECONDS)
        self.frame_samples = get_frame_samples(sample_rate)
        self.seconds = 0.0  # the header's estimate, until iteration ends
        self.is_segmented = False
        self.warnings: list[str] = []

    def get_completed_fraction(self, seconds: float) -> float:
        return min(seconds / self.seconds, 1) if self.seconds > 0 else 0.0

    def __iter__(self) -> Iterator[Chunk]:
        block_samples = BLOCK_SECONDS * FRAMES_PER_SECOND * self.frame_samples
        pending = np.empty(0, np.float32)
        sample_offset = 0  # the index of pending[0] in the recording
        with open_clip(self.clip) as decoder:
            self.seconds = self.clip.duration or decoder.estimated_seconds - self.clip.offset
            for samples in stream_audio(decoder, self.clip, self.sample_rate):
                pending = np.concatenate([pending, samples]) if len(pending) else samples
                while len(pending) > block_samples:
                    chunks, sample_count = self._cut_block(
                        pending[:block_samples], sample_offset, False
                    )
                    yield from chunks
                    pending, sample_offset = pending[sample_count:], sample_offset + sample_count
            self.warnings[:] = decoder.warnings
        self.seconds = (sample_offset + len(pending)) / self.sample_rate
        yield from self._cut_block(pending, sample_offset, True)[0]

    def _cut_block(
        self, samples: np.ndarray, sample_offset: int, is_last: bool
    ) -> tuple[list[Chunk], int]:
        """Return the block's chunks, and the count of samples consumed."""
        audio = torch.from_numpy(samples)
        if is_last and self.seconds <= SINGLE_CHUNK_RATIO * self.limit_seconds:
            frame_ranges = measure_frame_ranges(samples, self.sample_rate)
            silence_lengths = np.diff(find_runs(find_digital_silence(frame_ranges)))
            if silence_lengths.max(initial=0) <= MAX_SINGLE_CHUNK_SILENCE_FRAMES:
                has_speech = has_clear_syllables(frame_ranges) or contains_speech(
                    detect_activity(audio, self.sample_rate), 0, len(frame_ranges)
                )
                return [Chunk(0.0, self.seconds, audio)] if has_speech else [], len(audio)
        activity = detect_activity(audio, self.sample_rate)
        self.is_segmented = True
        # Frames near the end of a block are planned again, with their context in the next block.
        consumed_frame_count = len(activity.levels) - (0 if is_last else 2 * CONTEXT_RADIUS)
        max_frames = int(self.limit_seconds * FRAMES_PER_SECOND)
        chunks = []
        for start, end in plan_chunks(audio, self.sample_rate, activity, max_frames):
            if end > consumed_frame_count:
                consumed_frame_count = min(start, consumed_frame_count)
                break
            chunk_audio = audio[start * self.frame_samples : end * self.frame_samples].clone()
            start_seconds = (sample_offset + start * self.frame_samples) / self.sample_rate
            end_seconds = start_seconds + len(chunk_audio) / self.sample_rate
            chunks.append(Chunk(start_seconds, end_seconds, chunk_audio))
        return chunks, consumed_frame_count * self.frame_samples
