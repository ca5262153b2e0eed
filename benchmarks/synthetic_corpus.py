"""A synthetic corpus with LibriSpeech's lengths: modulated noise, and invented words."""

import json
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.workloads import draw_librispeech_shapes
from recipe.audio.loading import Clip

SAMPLE_RATE = 16_000
FRAME_SECONDS = 0.04
WORDS_PER_SECOND = 2.7  # as in train-clean-100
WORD_COUNT = 5000


def _write_audio(path: Path, sample_count: int, rng: np.random.Generator) -> None:
    noise = np.convolve(rng.normal(size=sample_count), np.hanning(7), "same")
    samples = (700 * noise * (1.05 + np.sin(np.arange(sample_count) / 700))).astype(np.int16)
    if path.suffix != ".wav":
        import soundfile

        soundfile.write(path, samples, SAMPLE_RATE)
        return
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


def write_corpus(directory: Path, file_count: int, row_count: int, audio_format: str) -> Path:
    """Return a manifest whose rows cycle through the files, each with its own transcript."""
    rng = np.random.default_rng(0)
    seconds = (
        draw_librispeech_shapes(rng, file_count)[:, 0] + rng.random(file_count)
    ) * FRAME_SECONDS
    paths = [directory / f"{index}.{audio_format}" for index in range(file_count)]
    for path, duration in zip(paths, seconds, strict=True):
        _write_audio(path, int(duration * SAMPLE_RATE), rng)
    syllables = [consonant + vowel for consonant in "bcdfghklmnprstvwy" for vowel in "aeiou"]
    words = np.array(
        ["".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(WORD_COUNT)]
    )
    manifest = directory / f"{audio_format}.jsonl"
    with manifest.open("w") as file:
        for row in range(row_count):
            index = row % file_count
            ranks = WORD_COUNT ** rng.random(round(WORDS_PER_SECOND * seconds[index]))  # Zipf's law
            text = " ".join(words[ranks.astype(int) - 1])
            print(json.dumps({"audio_filepath": str(paths[index]), "text": text}), file=file)
    return manifest


def _load_wav(clip: Clip, *_: Any) -> torch.Tensor:
    with wave.open(clip.path) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return torch.from_numpy(samples * np.float32(2**-15))


def _measure_wav(clip: Clip) -> float:
    with wave.open(clip.path) as file:
        return file.getnframes() / SAMPLE_RATE


@contextmanager
def read_wav_without_decoders() -> Iterator[None]:
    """Read this corpus's WAV files with the standard library, in place of soundfile."""
    with (
        mock.patch("recipe.data.validation.measure_seconds", _measure_wav),
        mock.patch("recipe.data.batches.load_audio", _load_wav),
    ):
        yield
