"""The interface that the decoders implement."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from recipe.audio.errors import AudioError

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768_000
BLOCK_SAMPLES = 1 << 20  # per channel; bounds the memory of a decoder
END_OF_FILE_SECONDS = 1e9
INT16_SCALE = np.float32(2**-15)


class Block(NamedTuple):
    samples: np.ndarray  # float32, (channel_count, sample_count)
    sample_rate: int


class Waveform(NamedTuple):
    """A user's audio in memory."""

    samples: Any  # an array, a tensor or a list, in a form that `arrays.convert_samples` takes
    sample_rate: float


class Decoder(Protocol):
    """An open file, for one call of either `measure_seconds` or `read_blocks`."""

    warnings: list[str]  # complete once `read_blocks` is exhausted
    estimated_seconds: float  # from the header; 0 if unknown

    def measure_seconds(self) -> float: ...

    def read_blocks(self, start_seconds: float, stop_seconds: float) -> Iterator[Block]: ...


def validate_sample_rate(sample_rate: float) -> int:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise AudioError(
            f"the sample rate must be in [{MIN_SAMPLE_RATE}, {MAX_SAMPLE_RATE}] Hz, "
            f"got {sample_rate:.10g}"
        )
    return round(sample_rate)


def validate_finite(samples: np.ndarray) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise AudioError("the audio contains NaN or infinity")
    return samples
