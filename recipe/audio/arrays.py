"""Read samples from a NumPy array or a tensor, through the interface of the file decoders."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from recipe.audio.errors import AudioError
from recipe.audio.types import BLOCK_SAMPLES, Block, Waveform, validate_finite, validate_sample_rate

MAX_CHANNEL_COUNT = 64
PCM_BIT_DEPTHS = (16, 24, 32, 64)


def _arrange_channels(samples: Any) -> np.ndarray:
    """Return `samples` as (channel_count, sample_count), without a copy where possible."""
    if isinstance(samples, Tensor):
        samples = samples.detach().cpu()
        samples = samples.float() if samples.is_floating_point() else samples  # such as bfloat16
    try:
        array = np.asarray(samples)
    except ValueError:
        raise AudioError("the samples are rows of different lengths") from None
    if array.dtype.kind not in "fiu":
        raise AudioError(f"the samples must be integers or floats, got {array.dtype}")
    if not array.size:
        return array.reshape(1, 0)
    channels = np.atleast_2d(array.squeeze())
    if array.ndim == 0 or channels.ndim > 2 or min(channels.shape) > MAX_CHANNEL_COUNT:
        raise AudioError(
            f"the samples must have a time axis and up to {MAX_CHANNEL_COUNT} channels, "
            f"got the shape {array.shape}"
        )
    return channels.T if len(channels) > channels.shape[1] else channels


def _scale_samples(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return a float32 copy with full scale at 1."""
    with np.errstate(over="ignore"):
        scaled = samples.astype(np.float32, order="C")
    if samples.dtype.kind == "f":
        return validate_finite(scaled)
    scaled *= np.float32(2.0 ** (1 - bit_depth))
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def _find_bit_depth(samples: np.ndarray) -> int:
    """A wide signed type often holds narrower samples, as in an array made from a list of ints."""
    if samples.dtype.kind != "i" or samples.itemsize <= 2:
        return 8 * samples.itemsize
    peak = max(int(samples.max(initial=0)), -1 - int(samples.min(initial=0)))
    return next(depth for depth in PCM_BIT_DEPTHS if peak.bit_length() < depth)


def convert_samples(samples: Any) -> np.ndarray:
    """Return float32 (channel_count, sample_count). Of two axes, the shorter is the channels'."""
    channels = _arrange_channels(samples)
    return _scale_samples(channels, _find_bit_depth(channels))


class ArrayDecoder:
    """Implements `Decoder`. It converts a block at a time, and never writes to the array."""

    def __init__(self, waveform: Waveform, track: int | None) -> None:
        if track:
            raise AudioError(f"no such audio track: got {track}, and an array has 1")
        self.sample_rate = validate_sample_rate(waveform.sample_rate)
        self.samples = _arrange_channels(waveform.samples)
        self.estimated_seconds = self.samples.shape[1] / self.sample_rate
        self.warnings: list[str] = []

    def measure_seconds(self) -> float:
        return self.estimated_seconds

    def read_blocks(self, start_seconds: float, stop_seconds: float) -> Iterator[Block]:
        start, stop = (round(time * self.sample_rate) for time in (start_seconds, stop_seconds))
        samples, bit_depth = self.samples[:, start:stop], _find_bit_depth(self.samples)
        for position in range(0, samples.shape[1], BLOCK_SAMPLES):
            block = samples[:, position : position + BLOCK_SAMPLES]
            yield Block(_scale_samples(block, bit_depth), self.sample_rate)
