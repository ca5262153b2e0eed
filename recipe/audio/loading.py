"""Decode a clip to mono at the model's sample rate."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recipe.audio.arrays import ArrayDecoder
from recipe.audio.conversion import mix_to_mono, resample_blocks
from recipe.audio.errors import AudioError
from recipe.audio.file_range import FileRange
from recipe.audio.types import END_OF_FILE_SECONDS, Decoder, Waveform

AUDIO_SUFFIXES = set(
    ".3g2 .3ga .3gp .3gpp .aac .ac3 .aif .aifc .aiff .amr .ape .asf .au .avi .awb .caf .dts .eac3 "
    ".f4a .flac .flv .gsm .m2ts .m4a .m4b .m4r .m4v .mka .mkv .mov .mp2 .mp3 .mp4 .mpeg .mpg .mpga "
    ".mts .mxf .nist .oga .ogg .ogv .opus .rf64 .snd .sph .spx .ts .tta .vob .w64 .wav .wave .weba "
    ".webm .wma .wmv .wv".split()
)


class Clip(NamedTuple):
    path: str
    offset: float = 0.0
    duration: float | None = None  # None: to the end of the file
    channel: int | None = None  # None: the mean of all channels
    data: bytes | FileRange | Waveform | None = None  # the content; `path` is then a label
    track: int | None = None  # index among the audio tracks; None: 0, with a warning about others


def open_clip(clip: Clip) -> AbstractContextManager[Decoder]:
    if isinstance(clip.data, Waveform):
        return nullcontext(ArrayDecoder(clip.data, clip.track))
    from recipe.audio.decoders import open_decoder  # imports av and soundfile

    source = str(clip.path) if clip.data is None else clip.data
    return open_decoder(source, clip.track, will_seek=clip.offset > 0)


def measure_seconds(clip: Clip) -> float:
    """Return the time from the clip's offset to the end of its file."""
    with open_clip(clip._replace(offset=0.0)) as decoder:
        return decoder.measure_seconds() - clip.offset


def stream_audio(decoder: Decoder, clip: Clip, sample_rate: int) -> Iterator[np.ndarray]:
    """Yield the clip as consecutive mono blocks. `decoder` comes from `open_clip(clip)`."""
    stop_seconds = END_OF_FILE_SECONDS if clip.duration is None else clip.offset + clip.duration
    source_rate = None
    blocks = decoder.read_blocks(clip.offset, stop_seconds)
    for source_rate, group in groupby(blocks, attrgetter("sample_rate")):
        mono_blocks = (mix_to_mono(block.samples, clip.channel) for block in group)
        yield from resample_blocks(mono_blocks, source_rate, sample_rate)
    if source_rate is None:
        raise AudioError("no audio samples")


def load_audio(clip: Clip, sample_rate: int) -> Tensor:
    """Return the clip, or as much of it as lies before the end of its file."""
    with open_clip(clip) as decoder:
        blocks = list(stream_audio(decoder, clip, sample_rate))
    return torch.from_numpy(blocks[0] if len(blocks) == 1 else np.concatenate(blocks))
