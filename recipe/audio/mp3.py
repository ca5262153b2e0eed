"""The frame and tag structure of MP3 (MPEG audio Layer III) files."""

import re
from functools import cache

TAG_PATTERN = re.compile(rb"ID3|TAG|APETAGEX|LYRICSBEGIN")
ID3V2_PATTERN = re.compile(rb"ID3[\2-\4]\0.([\0-\x7f]{4})", re.DOTALL)
ID3V1_BYTES = 128
# Sync word, version and layer; bit rate, sample rate and padding; channel mode.
FRAME_HEADER_PATTERN = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef].", re.DOTALL)
# The first frame may hold the frame count, byte count and encoder delay instead of audio.
XING_PATTERN = re.compile(
    rb"\xff[\xe2-\xfb].{11,36}?(?:(?:Xing|Info)(?:\0\0\0[\3\7\x0b\x0f](?P<frames>....)"
    rb"(?P<bytes>....)(?P<delay>.{104}(?:LAME|Lav[fc]))?)?"
    rb"|VBRI.{6}(?P<vbri_bytes>....)(?P<vbri_frames>....))",
    re.DOTALL,
)
# In kbit/s by the header's index, for MPEG-2 and for MPEG-1.
BIT_RATES = (
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
)
MPEG1_SAMPLE_RATES = (44_100, 48_000, 32_000)
SAMPLE_RATE_DIVISORS = {0xE2: 4, 0xF2: 2, 0xFA: 1}  # by version: MPEG-2.5, 2 and 1


def get_id3v2_size(match: re.Match[bytes]) -> int:
    """Return the size of the tag that ID3V2_PATTERN matched. The size field has 7 bits per byte."""
    return 10 + sum(byte << shift for byte, shift in zip(match[1], (21, 14, 7, 0), strict=True))


def has_frame_header(data: bytes) -> bool:
    return bool(FRAME_HEADER_PATTERN.match(data)) and data[2] & 0x0C != 0x0C


def get_samples_per_frame(version_byte: int) -> int:
    return 1152 if version_byte >= 0xFA else 576


def get_sample_rate(version_byte: int, rate_byte: int) -> int:
    return MPEG1_SAMPLE_RATES[rate_byte >> 2 & 3] // SAMPLE_RATE_DIVISORS[version_byte & ~1]


def get_mean_frame_size(version_byte: int, rate_byte: int) -> float:
    """Return the bytes per frame at the bit rate in the second and third byte of a header."""
    bit_rate = 1000 * BIT_RATES[version_byte >= 0xFA][rate_byte >> 4]
    sample_rate = get_sample_rate(version_byte, rate_byte)
    return get_samples_per_frame(version_byte) // 8 * bit_rate / sample_rate


def _get_frame_size(version_byte: int, rate_byte: int) -> int:
    padding = rate_byte >> 1 & 1
    return int(get_mean_frame_size(version_byte, rate_byte)) + padding


def is_partial_frame(data: bytes) -> bool:
    return has_frame_header(data) and len(data) < _get_frame_size(data[1], data[2])


@cache
def _compile_frame_pattern(version_byte: int, fixed_bits: int, is_mono: bool) -> re.Pattern[bytes]:
    """Match one frame of any bit rate. `fixed_bits` are the sample rate and the private bit."""
    channel_mode = rb"[\xc0-\xff]" if is_mono else rb"[\0-\xbf]"
    rate_bytes = [byte for byte in range(0x10, 0xF0) if byte & 0x0D == fixed_bits]
    alternatives = b"|".join(
        rb"\x%02x%s.{%d}" % (byte, channel_mode, _get_frame_size(version_byte, byte) - 4)
        for byte in rate_bytes
    )
    return re.compile(rb"\xff\x%02x(?:%s)" % (version_byte, alternatives), re.DOTALL)


def count_uniform_samples(data: bytes) -> int:
    """Return the sample count of `data` if it is only whole frames of one format, or else 0."""
    if not has_frame_header(data):
        return 0
    pattern = _compile_frame_pattern(data[1], data[2] & 0x0D, data[3] >= 0xC0)
    remainder, frame_count = pattern.subn(b"", data)
    if remainder and not (len(remainder) == ID3V1_BYTES and remainder.startswith(b"TAG")):
        return 0
    return frame_count * get_samples_per_frame(data[1])
