"""Read plain WAV inside a shard, where libsndfile would call back into Python for each field."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from recipe.audio.errors import TruncatedAudioError
from recipe.audio.headers import SIZE_TOLERANCE_BYTES
from recipe.audio.types import BLOCK_SAMPLES, INT16_SCALE, Block, validate_sample_rate

PCM_FORMAT, EXTENSIBLE_FORMAT = 1, 0xFFFE
UNCOMPRESSED_FORMATS = {PCM_FORMAT, 3, 6, 7}  # also float, A-law and mu-law


class WavLayout(NamedTuple):
    sample_rate: int
    channel_count: int
    sample_count: int
    data_offset: int
    is_int16: bool


def parse_wav_header(head: bytes, file_size: int) -> WavLayout | None:
    """Return None unless `head` has the whole header of a complete, uncompressed WAV file."""
    offset, code = 12, None
    with suppress(struct.error):  # the header is longer than `head`
        while head[:4] == b"RIFF" and head[8:12] == b"WAVE":
            identifier, size = struct.unpack_from("<4sI", head, offset)
            offset += 8
            if identifier == b"fmt ":
                code, channel_count, sample_rate, bits = struct.unpack_from("<HHI6xH", head, offset)
                if code == EXTENSIBLE_FORMAT:
                    (code,) = struct.unpack_from("<H", head, offset + 24)
            elif identifier == b"data":
                is_complete = 0 <= file_size - offset - size <= SIZE_TOLERANCE_BYTES
                if not (is_complete and code in UNCOMPRESSED_FORMATS and channel_count * bits):
                    break
                sample_count = size // (channel_count * -(-bits // 8))
                is_int16 = code == PCM_FORMAT and bits == 16
                return WavLayout(sample_rate, channel_count, sample_count, offset, is_int16)
            offset += size + size % 2
    return None


class Int16WavDecoder:
    def __init__(self, file: BinaryIO, layout: WavLayout) -> None:
        self.file, self.layout = file, layout
        self.sample_rate = validate_sample_rate(layout.sample_rate)
        self.estimated_seconds = layout.sample_count / self.sample_rate
        self.warnings: list[str] = []

    def measure_seconds(self) -> float:
        return self.estimated_seconds

    def read_blocks(self, start_seconds: float, stop_seconds: float) -> Iterator[Block]:
        start = max(round(start_seconds * self.sample_rate), 0)
        stop = min(round(stop_seconds * self.sample_rate), self.layout.sample_count)
        frame_bytes = 2 * self.layout.channel_count
        self.file.seek(self.layout.data_offset + start * frame_bytes)
        for position in range(start, stop, BLOCK_SAMPLES):
            byte_count = min(stop - position, BLOCK_SAMPLES) * frame_bytes
            if len(content := self.file.read(byte_count)) < byte_count:
                raise TruncatedAudioError("its shard ends within it")
            samples = np.frombuffer(content, "<i2").reshape(-1, self.layout.channel_count).T
            scaled = np.multiply(samples, INT16_SCALE, dtype=np.float32, order="C")
            yield Block(scaled, self.sample_rate)
