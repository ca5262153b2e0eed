"""Assemble FFmpeg's frames into blocks, with silence in the gaps between them."""

from collections.abc import Iterable, Iterator

import av
import numpy as np

from recipe.audio.types import BLOCK_SAMPLES, Block, validate_finite


def convert_frame(frame: av.AudioFrame) -> np.ndarray:
    """Return (channel_count, sample_count) float32 samples, with full scale at 1."""
    samples: np.ndarray = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    if samples.dtype.kind == "f":
        return validate_finite(samples.astype(np.float32, copy=False))
    scale = np.float32(2.0 ** (1 - 8 * samples.itemsize))
    scaled = np.multiply(samples, scale, dtype=np.float32, order="C")
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def _drain_fifo(fifo: av.AudioFifo, end: int, start: int, stop: int) -> Iterator[Block]:
    """Yield the samples in [`start`, `stop`) of a FIFO whose last sample is at `end` - 1."""
    if (frame := fifo.read()) is None:
        return
    position = end - frame.samples
    samples = convert_frame(frame)[:, max(start - position, 0) : max(stop - position, 0)]
    if samples.size:
        yield Block(samples, frame.sample_rate)


def assemble_blocks(
    frames: Iterable[tuple[int, av.AudioFrame]], start_seconds: float, stop_seconds: float
) -> Iterator[Block]:
    """Yield the time span from `frames`, each given with its index at its own sample rate."""
    # The FIFO joins frames in C, so that conversion to NumPy runs once per block.
    fifo = av.AudioFifo()
    sample_rate = start = stop = end = block_end = 0
    for position, frame in frames:
        frame.pts = None  # the FIFO rejects rounded timestamps
        if position == end < block_end:
            try:
                fifo.write(frame)
                end += frame.samples
                continue
            except ValueError:  # the frame has another sample rate, layout or format
                pass
        yield from _drain_fifo(fifo, end, start, stop)
        if frame.sample_rate != sample_rate:
            end = round(end * frame.sample_rate / (sample_rate or 1))
            sample_rate = frame.sample_rate
            start, stop = round(start_seconds * sample_rate), round(stop_seconds * sample_rate)
        gap_end = min(position, stop)
        for gap_start in range(max(end, start), gap_end, BLOCK_SAMPLES):
            shape = frame.layout.nb_channels, min(gap_end - gap_start, BLOCK_SAMPLES)
            yield Block(np.zeros(shape, np.float32), sample_rate)
        if position >= stop:
            return
        end = position + frame.samples
        if end > start:
            fifo, block_end = av.AudioFifo(), min(position + BLOCK_SAMPLES, stop)
            fifo.write(frame)
    yield from _drain_fifo(fifo, end, start, stop)
