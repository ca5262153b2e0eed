"""Decode with libsndfile, which opens a file several times faster than FFmpeg."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import soundfile

from recipe.audio.errors import AudioError, TruncatedAudioError
from recipe.audio.types import (
    BLOCK_SAMPLES,
    INT16_SCALE,
    Block,
    validate_finite,
    validate_sample_rate,
)

UNKNOWN_SAMPLE_COUNT = 1 << 40  # libsndfile reports at least this if the header has no length
INT16_SUBTYPES = {"PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"}


class SequentialSoundFile(soundfile.SoundFile):
    """Suppresses the seek that `read` appends, which decodes a frame again and corrupts MP3."""

    def seekable(self) -> bool:
        return False

    def supports_seek(self) -> bool:
        return super().seekable()


def open_sound_file(file: BinaryIO, min_sample_count: int) -> SequentialSoundFile | None:
    """Return None if the file needs FFmpeg."""
    file.seek(0)
    try:  # libsndfile closes the duplicate descriptor, also on failure
        sound = SequentialSoundFile(os.dup(file.fileno()) if isinstance(file, io.FileIO) else file)
    except soundfile.LibsndfileError:
        return None
    # libsndfile cannot seek in GSM, and only estimates the length of MP3 inside WAV.
    subtype = sound.subtype
    is_supported = subtype != "GSM610" and (not subtype.startswith("MPEG") or sound.format == "MP3")
    if is_supported and min_sample_count <= sound.frames < UNKNOWN_SAMPLE_COUNT:
        return sound
    sound.close()
    return None


class LibsndfileDecoder:
    def __init__(self, sound: SequentialSoundFile, sample_count: int | None = None) -> None:
        self.sound, self.sample_rate = sound, validate_sample_rate(sound.samplerate)
        self.sample_count = sample_count or sound.frames
        self.estimated_seconds = self.sample_count / self.sample_rate
        self.warnings: list[str] = []

    def measure_seconds(self) -> float:
        return self.estimated_seconds

    def _read_samples(self, sample_count: int) -> np.ndarray:
        subtype = self.sound.subtype
        # Exact, and NumPy's vectorised conversion is faster than libsndfile's.
        dtype = "int16" if subtype in INT16_SUBTYPES else "float32"
        samples = self.sound.read(sample_count, dtype, always_2d=True).T
        if samples.shape[1] < sample_count:
            raise TruncatedAudioError(f"it ends before the declared {self.estimated_seconds:.2f} s")
        if dtype == "int16":
            return np.multiply(samples, INT16_SCALE, dtype=np.float32, order="C")
        return validate_finite(samples) if subtype in ("FLOAT", "DOUBLE") else samples

    def read_blocks(self, start_seconds: float, stop_seconds: float) -> Iterator[Block]:
        start = max(round(start_seconds * self.sample_rate), 0)
        stop = min(round(stop_seconds * self.sample_rate), self.sample_count)
        if start >= stop:
            return
        try:
            if start and self.sound.supports_seek():
                self.sound.seek(start)
            else:
                for position in range(0, start, BLOCK_SAMPLES):
                    self._read_samples(min(start - position, BLOCK_SAMPLES))
            for position in range(start, stop, BLOCK_SAMPLES):
                samples = self._read_samples(min(stop - position, BLOCK_SAMPLES))
                yield Block(samples, self.sample_rate)
        except soundfile.LibsndfileError as error:
            raise AudioError(f"the file is truncated or corrupt: {error}") from None
