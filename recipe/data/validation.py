"""Check the readers' utterances against their audio files."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from recipe.audio.durations import read_declared_seconds
from recipe.audio.file_range import FileRange, open_range
from recipe.audio.loading import AudioError, Clip, load_audio, measure_seconds
from recipe.data.readers.utterance import NO_FILE, Utterance
from recipe.data.spans import has_duration_mismatch, has_span_mismatch, resolve_span
from recipe.errors import RecipeError

THREAD_COUNT = 8
# Opening a million files takes minutes. After the first rows, a chunk's stated durations are used
# if those of a sample are correct. `BatchDataset` detects any other mismatch when it decodes.
SAMPLE_STRIDE = 256


class FileStatus(NamedTuple):
    file_id: int
    size: int = 0
    ctime_ns: int | None = None


def hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content).digest()[:8], signed=True)


def get_file_status(path: str) -> FileStatus:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return FileStatus(hash_bytes(os.path.normpath(path).encode(errors="replace")))
    # Not the device number: a network file system has a different one on each machine.
    file_id = hash((status.st_ino, status.st_size, status.st_mtime_ns))  # integers are not salted
    return FileStatus(file_id, status.st_size, status.st_ctime_ns)


def _get_audio_status(clip: Clip) -> FileStatus:
    if isinstance(clip.data, FileRange):
        shard_id = get_file_status(clip.data.path).file_id
        return FileStatus(hash((shard_id, clip.data.start)), clip.data.size)
    if isinstance(clip.data, bytes):
        return FileStatus(hash_bytes(clip.data))
    return get_file_status(clip.path)


def _locate_file(utterance: Utterance) -> Clip:
    return Clip(utterance.path, data=utterance.member or utterance.audio)


def _measure_file(clip: Clip) -> float | str:
    """Return the duration in seconds, or the error message."""
    try:
        if isinstance(clip.data, FileRange):
            with suppress(OSError), open_range(clip.data, max_preloaded_bytes=0) as file:
                if seconds := read_declared_seconds(file, clip.data.size):
                    return seconds
        return measure_seconds(clip)
    except AudioError as error:
        return str(error)


def _has_channel(utterance: Utterance, channel: int) -> bool:
    try:
        load_audio(_locate_file(utterance)._replace(duration=0.1, channel=channel), 16_000)
    except AudioError:
        return False
    return True


class DurationValidator:
    """Sets each utterance's measured duration, or its `problem` if it is unusable."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool, self.corrected_count = pool, 0
        self.channel_examples: dict[int, Utterance] = {}

    def _map_in_parallel(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        part_size = len(items) // THREAD_COUNT + 1
        parts = (items[start : start + part_size] for start in range(0, len(items), part_size))
        part_results = self.pool.map(lambda part: list(map(function, part)), parts)
        return [result for part in part_results for result in part]

    def _measure_durations(self, chunk: list[Utterance], indices: Iterable[int]) -> int:
        """Update `chunk` at `indices` with measured durations, and return the mismatch count."""
        stated = {index: chunk[index] for index in indices if not chunk[index].problem}
        files = list(dict.fromkeys(map(_locate_file, stated.values())))
        durations = dict(zip(files, self._map_in_parallel(_measure_file, files), strict=True))
        segmented_paths = {utterance.path for utterance in chunk if utterance.offset is not None}
        for index, utterance in stated.items():
            if isinstance(duration := durations[_locate_file(utterance)], str):
                chunk[index] = utterance._replace(problem=duration)
            else:
                chunk[index] = resolve_span(utterance, duration, utterance.path in segmented_paths)
            self.corrected_count += chunk[index].offset is None and has_duration_mismatch(
                utterance, chunk[index]
            )
        return sum(
            has_span_mismatch(utterance, chunk[index]) for index, utterance in stated.items()
        )

    def validate_chunk(self, chunk: list[Utterance], measures_all: bool) -> list[FileStatus]:
        """Update `chunk`, and return the status of each utterance's file."""
        clips = list(map(_locate_file, chunk))
        files = list(dict.fromkeys(clips))
        file_statuses = dict(
            zip(files, self._map_in_parallel(_get_audio_status, files), strict=True)
        )
        statuses = [file_statuses[clip] for clip in clips]
        unverified_indices = []
        for index, utterance in enumerate(chunk):
            if statuses[index].ctime_ns is None and clips[index].data is None:
                chunk[index] = utterance._replace(problem=utterance.problem or NO_FILE)
            elif (utterance.offset or 0) < 0:
                chunk[index] = utterance._replace(problem="the segment starts before its recording")
            elif (utterance.seconds or 0) <= 0 or utterance.audio is not None:
                unverified_indices.append(index)
        all_indices = range(len(chunk))
        measures_all = (
            measures_all or self._measure_durations(chunk, all_indices[::SAMPLE_STRIDE]) > 0
        )
        self._measure_durations(chunk, all_indices if measures_all else unverified_indices)
        for utterance in chunk:
            if utterance.channel is not None and not utterance.problem:
                self.channel_examples[utterance.channel] = utterance
        return statuses

    def check_channel_numbering(self) -> None:
        """Reject channels that are counted from 1: each row would get the next channel's audio."""
        if not self.channel_examples or 0 in self.channel_examples:
            return
        channel, utterance = max(self.channel_examples.items())
        if not _has_channel(utterance, channel) and _has_channel(utterance, channel - 1):
            raise RecipeError(
                f"{utterance.path} has no channel {channel}, and no row has channel 0: "
                "the manifest must count channels from 0"
            )
