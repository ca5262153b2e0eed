"""Read the duration that a file declares. Opening a decoder reads far more of the file."""

import re
import struct
from typing import BinaryIO

from recipe.audio.mp3 import (
    ID3V2_PATTERN,
    XING_PATTERN,
    get_id3v2_size,
    get_mean_frame_size,
    get_sample_rate,
    get_samples_per_frame,
    has_frame_header,
)
from recipe.audio.wav import parse_wav_header

HEAD_BYTES = 512
# A last Ogg page is seldom longer than the first of these. None is longer than the second.
OGG_TAIL_BYTES = 4608, 65_307
OGG_LAST_PAGE_PATTERN = re.compile(rb"OggS\0[\4\5](?P<granule>.{8})(?P<serial>.{4})", re.DOTALL)
OPUS_GRANULE_RATE = 48_000
MP3_PROBE_COUNT, PADDING_BIT = 4, 2


def _read_flac_seconds(head: bytes) -> float:
    (fields,) = struct.unpack_from(">Q", head, 18)  # in the STREAMINFO block
    return (fields & (1 << 36) - 1) / (fields >> 44)


def _read_ogg_seconds(file: BinaryIO, head: bytes, file_size: int) -> float:
    packet = head[28:]  # the first page has one segment
    if packet.startswith(b"OpusHead"):
        granule_rate, (skipped_count,) = OPUS_GRANULE_RATE, struct.unpack_from("<H", packet, 10)
    elif packet.startswith(b"\1vorbis"):
        (granule_rate,), skipped_count = struct.unpack_from("<I", packet, 12), 0
    else:
        return 0
    for byte_count in OGG_TAIL_BYTES:
        file.seek(max(file_size - byte_count, 0))
        if pages := OGG_LAST_PAGE_PATTERN.findall(file.read(byte_count)):
            granule, serial = pages[-1]
            sample_count = int.from_bytes(granule, "little", signed=True) - skipped_count
            return sample_count / granule_rate if serial == head[14:18] else 0
    return 0


def _count_constant_frames(file: BinaryIO, head: bytes, offset: int, file_size: int) -> int:
    """Return the frame count if frames lie where a constant bit rate puts them, or else 0."""
    frame_bytes = get_mean_frame_size(head[1], head[2])
    frame_count = round((file_size - offset) / frame_bytes)
    if abs(frame_count * frame_bytes - (file_size - offset)) > 1:
        return 0
    headers = [head[:2] + bytes([head[2] & ~PADDING_BIT | bit]) for bit in (0, PADDING_BIT)]
    for index in range(1, MP3_PROBE_COUNT + 1):
        frame_index = (frame_count - 1) * index // MP3_PROBE_COUNT
        file.seek(max(offset + int(frame_index * frame_bytes) - 1, 0))
        if not any(map(file.read(6).__contains__, headers)):
            return 0
    return frame_count


def _read_mp3_seconds(file: BinaryIO, head: bytes, file_size: int) -> float:
    offset = 0
    if tag := ID3V2_PATTERN.match(head):
        offset = file.seek(get_id3v2_size(tag))
        head = file.read(HEAD_BYTES)
    if not has_frame_header(head):
        return 0
    if not (xing := XING_PATTERN.match(head)):
        frame_count, trimmed_count = _count_constant_frames(file, head, offset, file_size), 0
    elif xing["delay"] and int.from_bytes(xing["bytes"]) == file_size - offset:
        # The LAME tag has the encoder's delay and padding, as two 12-bit sample counts.
        counts = divmod(int.from_bytes(head[xing.end() + 17 : xing.end() + 20]), 1 << 12)
        frame_count, trimmed_count = int.from_bytes(xing["frames"]), sum(counts)
    else:
        return 0
    sample_count = frame_count * get_samples_per_frame(head[1]) - trimmed_count
    return sample_count / get_sample_rate(head[1], head[2])


def read_declared_seconds(file: BinaryIO, file_size: int) -> float | None:
    """Return the duration of a FLAC, WAV, Ogg or MP3 file, or None if a decoder must measure it."""
    head = file.read(HEAD_BYTES)
    try:
        if head.startswith(b"fLaC"):
            seconds = _read_flac_seconds(head)
        elif layout := parse_wav_header(head, file_size):
            seconds = layout.sample_count / layout.sample_rate
        elif head.startswith(b"OggS"):
            seconds = _read_ogg_seconds(file, head, file_size)
        else:
            seconds = _read_mp3_seconds(file, head, file_size)
    except (struct.error, ZeroDivisionError):  # an invalid header
        return None
    return seconds if seconds > 0 else None
