"""Convert the forms in which a user passes audio to clips."""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from recipe.audio.discovery import find_recordings
from recipe.audio.errors import AudioError
from recipe.audio.loading import Clip, open_clip
from recipe.audio.types import Waveform
from recipe.errors import RecipeError

# A path, a Clip, (array, sample_rate), a Hugging Face audio row, a file's bytes or a file object.
Source = Any
Sources = Any  # a Source, or an iterable of them
ARRAY_LABEL, BYTES_LABEL = "<array>", "<bytes>"
BYTES_TYPES = (bytes, bytearray, memoryview)
PROBE_SECONDS = 0.1


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def _is_pair(source: object) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and any(map(_is_number, source))


def _is_single(source: Sources) -> bool:
    single_types = (str, Clip, Mapping, Tensor, *BYTES_TYPES)
    is_samples = isinstance(source, np.ndarray) and source.dtype.kind not in "OU"
    is_collection = isinstance(source, Iterable) and not isinstance(source, single_types)
    return not is_collection or is_samples or _is_pair(source) or hasattr(source, "read")


def _convert_row(row: Mapping[str, Any]) -> Clip:
    label = row.get("path")
    if "array" in row and _is_number(row.get("sampling_rate")):
        return Clip(
            str(label or ARRAY_LABEL), data=Waveform(row["array"], float(row["sampling_rate"]))
        )
    if isinstance(row.get("bytes"), BYTES_TYPES):
        return Clip(str(label or BYTES_LABEL), data=bytes(row["bytes"]))
    if "array" not in row and (source := row.get("audio", label)) is not None:
        return make_clip(source)
    raise RecipeError(
        f"an audio row needs 'array' and 'sampling_rate', 'bytes' or 'path', got {list(row)}"
    )


def _read_file_object(file: Any) -> Clip:
    """Read from the current position, or from the start if the file is at its end."""
    try:
        data = file.read()
        if not data and hasattr(file, "seekable") and file.seekable():
            file.seek(0)
            data = file.read()
    except UnicodeError:
        data = ""
    except (OSError, ValueError) as error:
        raise RecipeError(f"cannot read the file object: {error}") from None
    if isinstance(data, str):
        raise RecipeError("the file object is in text mode: open it with 'rb'")
    name = getattr(file, "name", None)
    return Clip(name if isinstance(name, str) else BYTES_LABEL, data=bytes(data))


def make_clip(source: Source, track: int | None = None) -> Clip:
    if isinstance(source, Clip):
        clip = source
    elif isinstance(source, str | os.PathLike):
        clip = Clip(os.fspath(source))
    elif isinstance(source, BYTES_TYPES):
        clip = Clip(BYTES_LABEL, data=bytes(source))
    elif isinstance(source, Mapping):
        clip = _convert_row(source)
    elif _is_pair(source):  # Gradio gives the sample rate first
        samples, sample_rate = source if _is_number(source[1]) else reversed(source)
        clip = Clip(ARRAY_LABEL, data=Waveform(samples, float(sample_rate)))
    elif hasattr(source, "read"):
        clip = _read_file_object(source)
    elif hasattr(source, "get_all_samples"):  # the torchcodec decoder that `datasets` returns
        decoded = source.get_all_samples()
        clip = Clip(ARRAY_LABEL, data=Waveform(decoded.data, decoded.sample_rate))
    else:
        raise RecipeError(
            "audio must be a path, (array, sample_rate), a row with 'array' and 'sampling_rate', "
            f"bytes or a binary file object, got {type(source).__name__}"
        )
    return clip if track is None else clip._replace(track=track)


def _split_channels(clip: Clip) -> list[Clip]:
    try:
        with open_clip(clip) as decoder:
            blocks = decoder.read_blocks(0, PROBE_SECONDS)
            channel_count = max((len(block.samples) for block in blocks), default=1)
    except AudioError:  # decoding reports it
        channel_count = 1
    return [clip._replace(channel=channel) for channel in range(channel_count)]


def find_clips(sources: Sources, track: int | None = None, channels: str = "mix") -> Iterator[Clip]:
    """Replace each directory by the audio files under it, in order of name."""
    if channels not in ("mix", "separate"):
        raise RecipeError(f"channels must be mix or separate, got {channels!r}")
    for source in [sources] if _is_single(sources) else sources:
        is_directory = isinstance(source, str | os.PathLike) and os.path.isdir(source)
        source_clip = make_clip(source, track)
        paths = find_recordings(source_clip.path) if is_directory else []
        for clip in (source_clip._replace(path=path) for path in paths or [source_clip.path]):
            yield from _split_channels(clip) if channels == "separate" else [clip]
