"""Files inside a shard: their declared durations, and the decoder of plain WAV."""

import io

import numpy as np
import pytest
import soundfile
import torch

from recipe.audio.durations import read_declared_seconds
from recipe.audio.file_range import FileRange
from recipe.audio.loading import Clip, load_audio, measure_seconds

FORMATS = [
    ("FLAC", "PCM_24", 44100),
    ("WAV", "PCM_16", 22050),
    ("WAVEX", "PCM_16", 48000),
    ("WAV", "PCM_24", 8000),
    ("WAV", "FLOAT", 8000),
    ("WAV", "ULAW", 8000),
    ("OGG", "VORBIS", 22050),
    ("OGG", "OPUS", 16000),
    ("MP3", None, 44100),
    ("MP3", None, 16000),
]


def encode_noise(audio_format, subtype, sample_rate):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (12345, 2))
    soundfile.write(file := io.BytesIO(), samples, sample_rate, subtype, format=audio_format)
    return file.getvalue()


@pytest.mark.parametrize("options", FORMATS)
def test_declared_duration_is_the_decoded_one(options):
    content = encode_noise(*options)
    assert read_declared_seconds(io.BytesIO(content), len(content)) == 12345 / options[2]
    assert read_declared_seconds(io.BytesIO(content[:20]), 20) is None
    if options[0] != "FLAC":  # which declares no size
        assert read_declared_seconds(io.BytesIO(content[:2000]), 2000) is None


@pytest.mark.parametrize("options", FORMATS[1:5])
@pytest.mark.parametrize(("offset", "duration", "channel"), [(0, None, None), (0.1, 0.05, 1)])
def test_wav_in_a_range_decodes_as_libsndfile_does(tmp_path, options, offset, duration, channel):
    content = encode_noise(*options)
    (path := tmp_path / "shard").write_bytes(b"before" + content + b"after" * 100)
    location = FileRange(str(path), 6, len(content), path.stat().st_mtime_ns)
    actual, expected = (Clip("", offset, duration, channel, data) for data in (location, content))
    assert torch.equal(load_audio(actual, 16000), load_audio(expected, 16000))
    assert measure_seconds(actual) == measure_seconds(expected)


@pytest.mark.parametrize("sample_rate", [44100, 48000])
@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
def test_mp3_without_a_length_header_is_declared_only_at_a_constant_bit_rate(sample_rate, mode):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 50_000) * np.linspace(0, 1, 50_000) ** 8
    options = {"format": "MP3", "bitrate_mode": mode, "compression_level": 0.5}
    soundfile.write(file := io.BytesIO(), samples, sample_rate, **options)
    content = file.getvalue()
    content = content[content.index(content[:2], 200) :]  # from the second frame
    expected = measure_seconds(Clip("", data=content)) if mode == "CONSTANT" else None
    assert read_declared_seconds(io.BytesIO(content), len(content)) == expected
