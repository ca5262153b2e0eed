"""Decode audio from a pipe as it arrives, without its length and without seeking."""

import math
import re
import struct
from collections.abc import Iterator
from io import BufferedIOBase, BytesIO
from typing import Any, NamedTuple

import av
import numpy as np

from recipe.audio.errors import AudioError
from recipe.audio.frames import convert_frame
from recipe.audio.packets import CONTAINER_FORMATS, select_track

SIGNATURE_BYTES, READ_BYTES, MAX_WAV_HEADER_BYTES = 12, 1 << 16, 1 << 20
MIN_PLACEHOLDER_SIZE = 0x7FFF0000  # arecord and sox declare about 2 GiB when they write to a pipe
CONTAINER_SIGNATURE = re.compile(rb"RIFF|RF64|fLaC|OggS|FORM|caff|\.snd|\x1aE\xdf\xa3")
WAV_FORMAT = struct.Struct("<HHI6xH")  # format tag, channel count, sample rate, bit depth
WAV_EXTENSIBLE_TAG = 0xFFFE
WAV_DTYPES = {(1, 8): "u1", (1, 16): "<i2", (1, 32): "<i4"}  # by format tag and bit depth

# (channel_count, sample_count) samples of any dtype, and their sample rate.
Blocks = Iterator[tuple[np.ndarray, int]]


class PcmFormat(NamedTuple):
    dtype: str
    channel_count: int
    sample_rate: int
    byte_count: float = math.inf


class _PipeReader:
    def __init__(self, file: BufferedIOBase) -> None:
        self.file, self.head = file, bytearray()

    def peek(self, size: int) -> bytes:
        """Wait for `size` more bytes. `read` returns them again."""
        self.head += (data := self.file.read(size))
        return data

    def read(self, size: int) -> bytes:
        """Return the bytes that are available, without waiting for `size`."""
        data, self.head = self.head[:size], self.head[size:]
        try:
            return bytes(data) or self.file.read1(size)
        except KeyboardInterrupt:  # ends the input; in PyAV's callback it would print a traceback
            self.file = BytesIO()
            return b""


def _read_wav_header(reader: _PipeReader) -> PcmFormat | None:
    """Consume the header if it declares integer PCM, of which FFmpeg would wait for 64 KiB."""
    tag = channel_count = sample_rate = bit_depth = 0
    while header := reader.peek(8):
        identifier, size = header[:4], int.from_bytes(header[4:], "little")
        if identifier == b"data" and channel_count and (dtype := WAV_DTYPES.get((tag, bit_depth))):
            reader.head.clear()
            byte_count = size if 0 < size < MIN_PLACEHOLDER_SIZE else math.inf
            return PcmFormat(dtype, channel_count, sample_rate, byte_count)
        if identifier == b"data" or len(reader.head) + size > MAX_WAV_HEADER_BYTES:
            break
        body = reader.peek(size + size % 2)
        if identifier == b"fmt " and len(body) >= WAV_FORMAT.size:
            tag, channel_count, sample_rate, bit_depth = WAV_FORMAT.unpack_from(body)
            tag = int.from_bytes(body[24:26], "little") if tag == WAV_EXTENSIBLE_TAG else tag
    return None


def _read_pcm_blocks(reader: _PipeReader, pcm: PcmFormat) -> Blocks:
    frame_bytes = np.dtype(pcm.dtype).itemsize * pcm.channel_count
    remaining_count, buffer = pcm.byte_count, b""
    while remaining_count and (data := reader.read(int(min(READ_BYTES, remaining_count)))):
        remaining_count, buffer = remaining_count - len(data), buffer + data
        end = len(buffer) - len(buffer) % frame_bytes
        samples, buffer = np.frombuffer(buffer[:end], pcm.dtype), buffer[end:]
        yield samples.reshape(-1, pcm.channel_count).T, pcm.sample_rate


def _decode_blocks(reader: Any, track: int) -> Blocks:
    options = {"format_whitelist": CONTAINER_FORMATS, "analyzeduration": "1"}
    try:
        with av.open(reader, "r", container_options=options) as container:
            for frame in container.decode(select_track(container, track)):
                yield convert_frame(frame), frame.sample_rate
    except av.FFmpegError as error:
        raise AudioError(
            f"unreadable audio: {error.strerror}. In a pipe, raw 16-bit PCM needs --raw-rate, "
            "and MP4 needs its index at the start"
        ) from None


def read_pipe(file: BufferedIOBase, raw_rate: int | None, track: int | None) -> Blocks:
    """With `raw_rate`, data without a header is mono, 16-bit little-endian PCM at that rate."""
    reader, pcm = _PipeReader(file), None
    if not (signature := reader.peek(SIGNATURE_BYTES)):
        raise AudioError("no audio samples")
    if signature.startswith(b"RIFF") and not track:
        pcm = _read_wav_header(reader)
    elif raw_rate is not None and not CONTAINER_SIGNATURE.match(signature):
        pcm = PcmFormat("<i2", 1, raw_rate)
    yield from _read_pcm_blocks(reader, pcm) if pcm else _decode_blocks(reader, track or 0)
