import io
import json
import os
import sys

import numpy as np
import pytest
import soundfile
import torch

import recipe
from recipe.audio.arrays import convert_samples
from recipe.cli import align, transcribe
from recipe.errors import RecipeError
from tests.fixtures.make import generate_random_tones, get_checkpoint_path

CTC = get_checkpoint_path("ctc")


@pytest.fixture
def call(tmp_path):
    """Return the path of a stereo file at 8 kHz, and its (sample_count, 2) samples."""
    samples = np.stack([generate_random_tones(3, seed)[::2] for seed in (1, 2)], 1)
    soundfile.write(tmp_path / "call.wav", samples, 8000)
    return tmp_path / "call.wav", soundfile.read(tmp_path / "call.wav", dtype="int16")[0]


def test_audio_in_memory_gives_the_result_of_its_file(checkpoint, call):
    model, (path, samples) = recipe.load(checkpoint), call
    samples.flags.writeable = False
    (written := io.BytesIO()).write(path.read_bytes())
    sources = [
        (samples, 8000),
        (8000, samples),
        [torch.tensor(samples.T / 2**15, requires_grad=True), torch.tensor(8000)],
        {"array": samples.tolist(), "sampling_rate": 8000.0, "path": None},
        {"audio": {"bytes": path.read_bytes(), "path": "call.wav"}, "text": "a"},
        {"bytes": None, "path": str(path)},
        path.read_bytes(),
        written,
    ]
    (expected,), expected_alignment = model.details(path), model.align(path, "a b").words
    assert expected.words
    assert model.transcribe(iter(sources)) == [expected.text] * len(sources)
    for source in sources:
        assert [result.words for result in model.details(source)] == [expected.words]
        assert model.align(source, "a b").words == expected_alignment
    assert model.transcribe((path, path)) == [expected.text] * 2


@pytest.mark.parametrize(
    "samples",
    [
        np.array([-128, 0, 64], np.int8),
        np.array([0, 128, 192], np.uint8),
        np.array([-(2**15), 0, 2**14], ">i2"),
        np.array([-(2**15), 0, 2**14], np.int64),
        np.array([-(2**23), 0, 2**22], np.int32),
        np.array([-(2**31), 0, 2**30], np.int32),
        np.array([[-1], [0], [0.5]], np.float16),
        torch.tensor([[[-1, 0, 0.5]]], dtype=torch.bfloat16),
    ],
)
def test_each_dtype_is_scaled_to_full_scale(samples):
    converted = convert_samples(samples)
    assert (converted.tolist(), converted.dtype) == ([[-1, 0, 0.5]], np.float32)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((np.array([0, np.nan]), 16_000), "NaN"),
        ((np.zeros(0), 16_000), "no audio samples"),
        ((np.zeros(9), 16), "sample rate"),
        ((np.zeros(9, complex), 16_000), "complex"),
        ((np.zeros((80, 300)), 16_000), "shape"),
        (b"text", "audio"),
    ],
)
def test_invalid_audio_in_memory_fails_only_its_own_result(clips, source, message):
    with pytest.warns(UserWarning, match=message):
        texts = recipe.load(CTC).transcribe([source, clips[0]])
    assert [text is None for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros(9), "sample_rate"),
        ([torch.zeros(9)], "sample_rate"),
        ({"array": np.zeros(9), "path": "a.wav"}, "sampling_rate"),
        (io.StringIO("text"), "'rb'"),
    ],
)
def test_source_of_an_unknown_form_is_rejected(source, message):
    with pytest.raises(RecipeError, match=message):
        recipe.load(CTC).transcribe(source)


def test_channels_are_transcribed_separately(call, tmp_path, run_command):
    model, (path, samples) = recipe.load(CTC), call
    left, right = model.transcribe([(channel, 8000) for channel in samples.T])
    assert left != right
    assert model.transcribe((samples, 8000), channels="separate") == [left, right]
    arguments = transcribe.main, CTC, path, "--channels=separate"
    assert run_command(*arguments) == (0, f"{path}\t0\t{left}\n{path}\t1\t{right}\n", "")
    results = json.loads(run_command(*arguments, "missing.wav", "--format=json")[1])
    assert [(r["channel"], r["text"]) for r in results] == [(0, left), (1, right), (0, "")]
    assert run_command(*arguments, "--format=srt", "--output-dir=out")[0] == 0
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == ["call.0.srt", "call.1.srt"]


def test_commands_read_standard_input(clips, monkeypatch, run_command, run_expecting_error):
    def pipe_clip():
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(clips[0].read_bytes())))

    pipe_clip()
    (expected,) = recipe.load(CTC).transcribe(clips[0])
    assert run_command(transcribe.main, CTC, "-") == (0, f"-\t{expected}\n", "")
    pipe_clip()
    assert json.loads(run_command(align.main, CTC, "-", "--text=a")[1])[0]["words"]
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor), open(write_descriptor, "wb") as writer:
        writer.write(clips[0].read_bytes())  # fits the pipe's buffer
        writer.close()
        assert expected in run_command(transcribe.main, CTC, f"/dev/fd/{read_descriptor}")[1]
    assert "more than once" in run_expecting_error(transcribe.main, CTC, "-", "-")


def test_log_probs_are_the_model_outputs_on_a_regular_time_grid():
    model, samples = recipe.load(CTC), generate_random_tones(1.5, 0).astype(np.float32)
    encoded, _ = model.model.encode(torch.tensor(samples)[None], torch.tensor([len(samples)]))
    expected = model.model.head.compute_frame_outputs(encoded)[0]
    torch.testing.assert_close(model.compute_log_probs((samples, 16_000)), expected)
    delayed = np.concatenate([np.zeros(160_000, np.float32), samples])
    log_probs = model.compute_log_probs((delayed, 16_000))
    is_token = log_probs.argmax(1) < len(model.tokenizer)
    assert len(log_probs) == pytest.approx(11.5 / model.frame_seconds, abs=1)
    assert 10 <= is_token.nonzero().min() * model.frame_seconds < 10.5
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(len(log_probs)))
