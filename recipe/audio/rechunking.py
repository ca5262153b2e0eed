"""Convert blocks of live audio, of any size, rate and type, to mono chunks of one size."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from recipe.audio.arrays import MAX_CHANNEL_COUNT, convert_samples
from recipe.audio.conversion import Resampler, mix_to_mono
from recipe.audio.errors import AudioError
from recipe.audio.types import validate_sample_rate

RESAMPLER_DELAY_SAMPLES = 32  # an upper bound, at the lower of the two rates


class Rechunker:
    """Mixes and resamples at fixed positions, so its output is the same for any block sizes."""

    def __init__(self, source_rate: float, target_rate: int, chunk_samples: int) -> None:
        self.source_rate = validate_sample_rate(source_rate)
        self.resampler = Resampler(self.source_rate, target_rate)
        self.chunk_samples, ratio = chunk_samples, self.source_rate / target_rate
        self.source_chunk_samples = chunk_samples * ratio
        # The position in the input at which the next chunk can be completed.
        self.boundary = self.source_chunk_samples
        self.boundary += RESAMPLER_DELAY_SAMPLES * max(ratio, 1) if ratio != 1 else 0
        self.sample_count = self.converted_count = 0  # of the input
        self.blocks: list[np.ndarray] = []  # not converted yet
        self.output = np.empty(0, np.float32)  # less than a chunk
        self.channel_axis: int | None = None
        self.channel_count: int | None = None

    @property
    def seconds(self) -> float:
        return self.sample_count / self.source_rate

    def _convert_block(self, samples: Any) -> np.ndarray:
        """Return float32 (channel_count, sample_count), with one layout and scale in all blocks."""
        if isinstance(samples, bytes | bytearray):
            raise AudioError("got bytes: for 16-bit PCM, pass numpy.frombuffer(data, 'int16')")
        if is_tensor := isinstance(samples, Tensor):
            samples = samples.detach().cpu()
            samples = samples.float() if samples.is_floating_point() else samples
        array = np.atleast_1d(samples)
        if array.dtype.kind == "i" and array.itemsize > 2:
            array = array / 2**15  # its bit depth is unknown, and the features ignore the gain
        if array.ndim > 2:
            raise AudioError(f"the samples must have one or two axes, got the shape {array.shape}")
        if array.ndim == 1 or not array.size:
            return convert_samples(array.reshape(-1))
        if self.channel_axis is None:
            # In a very short block, follow torchaudio for tensors and sounddevice for arrays.
            is_short = max(array.shape) <= MAX_CHANNEL_COUNT
            self.channel_axis = int(not is_tensor if is_short else np.argmin(array.shape))
        channels = array.T if self.channel_axis else array
        return convert_samples(channels.reshape(-1)).reshape(channels.shape)

    def append(self, samples: Any) -> None:
        """Copy a block. An invalid one raises AudioError or ValueError, and is ignored."""
        block = self._convert_block(samples)
        if not block.size:
            return
        if len(block) != (self.channel_count or min(len(block), MAX_CHANNEL_COUNT)):
            expected = self.channel_count or f"up to {MAX_CHANNEL_COUNT}"
            raise AudioError(f"the block has {len(block)} channels, expected {expected}")
        self.channel_count = len(block)
        self.sample_count += block.shape[1]
        self.blocks.append(block)

    def _convert_until(self, position: int) -> list[np.ndarray]:
        if position == self.converted_count:
            return []
        joined = np.concatenate(self.blocks, 1) if len(self.blocks) > 1 else self.blocks[0]
        head, tail = np.split(joined, [position - self.converted_count], 1)
        self.blocks, self.converted_count = [tail], position
        return self.resampler.accept(mix_to_mono(head))

    def _pop_chunks(self, parts: list[np.ndarray]) -> Iterator[np.ndarray]:
        self.output = np.concatenate([self.output, *parts])
        while len(self.output) >= self.chunk_samples:
            chunk, self.output = np.split(self.output, [self.chunk_samples])
            yield chunk

    def read_chunks(self) -> Iterator[np.ndarray]:
        """Yield the chunks that the appended blocks complete."""
        while self.sample_count >= self.boundary:
            parts = self._convert_until(int(self.boundary))
            self.boundary += self.source_chunk_samples
            yield from self._pop_chunks(parts)

    def finish(self) -> Iterator[np.ndarray]:
        """Yield the remaining chunks. The last one is short, and may be empty."""
        yield from self._pop_chunks(self._convert_until(self.sample_count))
        yield from self._pop_chunks(self.resampler.finish())
        yield self.output
