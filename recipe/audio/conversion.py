"""Convert decoded blocks to mono at one sample rate."""

from collections.abc import Iterable, Iterator

import numpy as np

from recipe.audio.errors import AudioError
from recipe.audio.types import validate_sample_rate

# A channel whose correlation with the loudest one is below this has inverted polarity.
INVERTED_CORRELATION = -0.5


def _get_polarities(samples: np.ndarray) -> np.ndarray:
    """Return 1 or -1 for each channel, relative to channel 0."""
    centered = samples - samples.mean(1, keepdims=True)
    powers = np.einsum("ct,ct->c", centered, centered)
    covariances = np.einsum("ct,t->c", centered, centered[powers.argmax()])
    is_inverted = covariances < INVERTED_CORRELATION * np.sqrt(powers) * np.sqrt(powers.max())
    return np.where(is_inverted == is_inverted[0], 1, -1)


def mix_to_mono(samples: np.ndarray, channel: int | None = None) -> np.ndarray:
    """Select a channel of (channel_count, sample_count), or average all without cancellation."""
    channel_count = len(samples)
    if channel is not None and not 0 <= channel < channel_count:
        raise AudioError(f"no such channel: got {channel}, and the file has {channel_count}")
    if channel_count == 1:
        return samples[0]
    if channel is not None:
        return samples[channel].copy()
    samples = np.ascontiguousarray(samples)
    mixed = samples[0].copy()
    for row, polarity in zip(samples[1:], _get_polarities(samples)[1:], strict=True):
        (np.add if polarity > 0 else np.subtract)(mixed, row, out=mixed)
    mixed /= channel_count
    return mixed


class Resampler:
    """Resamples consecutive mono float32 blocks. The filter's size is bounded for any ratio."""

    def __init__(self, source_rate: int, target_rate: int) -> None:
        self.source_rate, self.target_rate = validate_sample_rate(source_rate), target_rate
        self.input_count = self.output_count = 0
        self.filter = None
        if self.source_rate != target_rate:
            import av

            self.filter = av.AudioResampler("flt", "mono", target_rate)

    def accept(self, samples: np.ndarray) -> list[np.ndarray]:
        if self.filter is None or not len(samples):
            return [samples]
        import av

        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
        frame.sample_rate = self.source_rate
        outputs = [output.to_ndarray()[0] for output in self.filter.resample(frame)]
        self.input_count += len(samples)
        self.output_count += sum(map(len, outputs))
        return outputs

    def finish(self) -> list[np.ndarray]:
        if not self.input_count:
            return []
        total_count = max(round(self.input_count * self.target_rate / self.source_rate), 1)
        missing_count = total_count - self.output_count
        # Silence flushes the inputs that the filter has buffered.
        silence = np.zeros(self.source_rate // 10 + 64, np.float32)
        return [np.concatenate(self.accept(silence))[:missing_count]]


def resample_blocks(
    blocks: Iterable[np.ndarray], source_rate: int, target_rate: int
) -> Iterator[np.ndarray]:
    resampler = Resampler(source_rate, target_rate)
    for block in blocks:
        yield from resampler.accept(block)
    yield from resampler.finish()
