import io
import json
import os
import random
import sys
import threading

import numpy as np
import pytest
import soundfile
import torch

import recipe
from recipe.audio.arrays import convert_samples
from recipe.audio.loading import load_audio
from recipe.audio.pipe import read_pipe
from recipe.audio.sources import make_clip
from recipe.cli import evaluate, transcribe
from recipe.errors import RecipeError
from recipe.inference.partial import PartialTranscript
from recipe.inference.words import Token, group_words, join_tokens
from tests.fixtures.make import generate_random_tones

PIPE_TIMEOUT_SECONDS = 60
ONE_LOSS = pytest.mark.parametrize("checkpoint", ["ctc"], indirect=True)


@pytest.fixture
def model(streaming_checkpoint):
    return recipe.load(streaming_checkpoint, "cpu")


def run_stream(model, audio, block_samples=10**9, **options):
    stream = model.stream(**options)
    for start in range(0, len(audio), block_samples):
        stream.accept(audio[start : start + block_samples])
        stream.accept([])
    return stream.finish()


def encode_audio(audio, file_format="WAV"):
    soundfile.write(file := io.BytesIO(), audio, 16_000, format=file_format)
    return file.getvalue()


@pytest.mark.parametrize("sample_rate", [16_000, 44_100, 8000])
def test_any_block_size_equals_one_masked_pass(model, sample_rate):
    source = generate_random_tones(4)[: 2 * sample_rate + 77]
    audio = load_audio(make_clip((source, sample_rate)), 16_000)
    model.model.encoder.chunk_frames = 8
    (tokens,) = model.model.recognize(audio[None], torch.tensor([len(audio)]))
    expected = run_stream(model, source, sample_rate=sample_rate, chunk_ms=320)
    assert len(expected.text) > 10
    assert expected.text == model.tokenizer.decode(tokens)
    assert expected.seconds == len(source) / sample_rate
    for block_samples in (1 if sample_rate == 8000 else 37, 5120):
        actual = run_stream(model, source, block_samples, sample_rate=sample_rate, chunk_ms=320)
        assert actual == expected


@ONE_LOSS
def test_types_and_channel_layouts_give_one_result(model):
    pcm = (generate_random_tones(1.5) * 2**15).astype(np.int16)
    expected = run_stream(model, pcm / 2**15)
    assert expected.words
    for audio in (pcm, pcm.tolist(), torch.from_numpy(pcm), pcm.astype(np.int32) << 16):
        assert run_stream(model, audio, 999) == expected
    assert run_stream(model, np.stack([pcm, -pcm], 1), 13) == expected  # the last block is (2, 2)
    stream, buffer = model.stream(), torch.empty(2, 10, dtype=torch.int16)
    for block in torch.from_numpy(pcm).split(10):
        stream.accept(buffer.copy_(block))  # a sound card reuses its buffer
    assert stream.finish() == expected


def test_beam_search_revises_only_the_text_that_is_not_final(model):
    audio, stream = generate_random_tones(6), model.stream(beam=4, hotwords=["abc"])
    results = [(stream.accept(block), stream.final_text) for block in np.split(audio, 12)]
    final = stream.finish()
    assert results[-1][1] and final == run_stream(model, audio, beam=4, hotwords=["abc"])
    for result, final_text in results:
        assert result.text.startswith(final_text) and final.text.startswith(final_text)
        assert result.text.split() == [word.word for word in result.words]


@ONE_LOSS
@pytest.mark.parametrize("noise", [0, 0.003])
def test_silence_gives_no_words_and_times_include_it(model, noise):
    silence = np.random.default_rng(0).normal(0, noise, 12 * 16_000)
    assert run_stream(model, silence).words == run_stream(model, []).words == []
    tones = generate_random_tones(2)
    words = run_stream(model, np.concatenate([silence, tones, silence, tones])).words
    starts = np.array([word.start for word in words])
    assert starts.min() > 10 and starts.max() > 26 and words[-1].end <= 28
    assert not ((starts > 18) & (starts < 24)).any()


def test_partial_transcript_equals_grouping_all_tokens():
    generator = random.Random(0)
    for _ in range(200):
        texts = generator.choices(["a", " b", " ", "", "你", " 好", ","], k=9)
        tokens = [Token(text, index, index + 1) for index, text in enumerate(texts)]
        transcript = PartialTranscript("")
        for index in range(0, 9, 2):
            transcript.update(tokens[index : index + 2], tokens[index + 2 : index + 4], 0)
            assert transcript.result.words == group_words(tokens[: index + 4])
            assert transcript.result.text == join_tokens(tokens[: index + 4])


@ONE_LOSS
def test_misuse_is_rejected_and_leaves_the_stream_intact(model, checkpoint):
    with pytest.raises(RecipeError, match="cannot stream"):
        recipe.load(checkpoint).stream()
    with pytest.raises(RecipeError, match="sample rate must be"):
        model.stream(sample_rate=16)
    audio, stream = generate_random_tones(1), model.stream()
    stream.accept(audio)
    invalid_blocks = {"NaN": [np.nan], "bytes": b"ab", "2 channels": np.zeros((99, 2))}
    for message, block in invalid_blocks.items():
        with pytest.raises(RecipeError, match=message):
            stream.accept(block)
    assert stream.finish() == run_stream(model, audio)
    for call in (stream.finish, lambda: stream.accept(audio)):
        with pytest.raises(RecipeError, match="finished"):
            call()


def make_pipe_data(audio, kind):
    """A WAV writer that cannot seek declares a size of 0, 2 GiB or 4 GiB."""
    wav = encode_audio(audio)
    if isinstance(kind, int):
        size = kind.to_bytes(4, "little")
        return wav[:4] + size + wav[8:40] + size + wav[44:]
    trailer = b"LIST\4\0\0\0INFO" * (kind == "WAV")
    return wav[44:] if kind == "raw" else encode_audio(audio, kind) + trailer


@pytest.mark.parametrize("kind", ["raw", "WAV", "WAVEX", "FLAC", "AU", 0, 0x7FFFF000, 0xFFFFFFFF])
def test_pipe_is_decoded_before_its_end(kind):
    pcm = (generate_random_tones(5) * 2**15).astype(np.int16)
    data = make_pipe_data(pcm, kind)

    class SlowFile(io.BytesIO):
        def read1(self, size):
            return self.read(min(size, 333))

    file = SlowFile(data)
    blocks = read_pipe(file, 16_000 if kind in ("raw", "WAV") else None, None)
    first = next(blocks)
    assert file.tell() < (0.7 if kind == "FLAC" else 0.15) * len(data)
    actual = convert_samples(np.concatenate([samples for samples, _ in (first, *blocks)], 1))
    np.testing.assert_array_equal(actual[0], pcm / 2**15)


@pytest.mark.filterwarnings("error")
def test_interrupt_ends_a_pipe():
    class InterruptedFile(io.BytesIO):
        def read1(self, size):
            if data := self.read(size):
                return data
            raise KeyboardInterrupt

    blocks = read_pipe(InterruptedFile(encode_audio(generate_random_tones(1), "FLAC")), None, None)
    assert sum(samples.shape[1] for samples, _ in blocks) == 16_000


@ONE_LOSS
@pytest.mark.parametrize("kind", ["raw", 0xFFFFFFFF])
def test_command_prints_before_its_input_ends(
    model, streaming_checkpoint, kind, run_command, monkeypatch
):
    pcm = (generate_random_tones(2) * 2**15).astype(np.int16)
    read_descriptor, write_descriptor = os.pipe()
    has_printed, observed = threading.Event(), []

    def write_input():
        with open(write_descriptor, "wb", 0) as file:
            file.write(make_pipe_data(pcm, kind))
            observed.append(has_printed.wait(PIPE_TIMEOUT_SECONDS))

    monkeypatch.setattr(sys.stdout, "flush", has_printed.set)
    (writer := threading.Thread(target=write_input)).start()
    with open(read_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        flags = ["--raw-rate", 16_000] * (kind == "raw")
        output = run_command(transcribe.main, streaming_checkpoint, "--stream", "-", *flags)
    writer.join()
    assert observed == [True]
    assert output[:2] == (0, f"-\t{run_stream(model, pcm).text}\n")


@ONE_LOSS
def test_files_are_transcribed_and_scored_at_a_chunk_size(
    model, streaming_checkpoint, clips, write_manifest, run_command, tmp_path
):
    texts = [run_stream(model, soundfile.read(clip)[0], chunk_ms=80).text for clip in clips]
    assert texts != model.transcribe(clips)
    arguments = streaming_checkpoint, "--stream", "--chunk-ms", 80, *clips, "missing.wav"
    status, stdout, stderr = run_command(transcribe.main, *arguments)
    assert status == 1 and "missing.wav: no such file" in stderr
    assert [line.split("\t")[1] for line in stdout.splitlines()] == texts
    options = f"checkpoint={streaming_checkpoint}", f"data.test={write_manifest(texts)}"
    assert run_command(evaluate.main, *options, "chunk_ms=80", "output_dir=scores")[0] == 0
    assert json.loads((tmp_path / "scores/metrics.json").read_text())["wer"] == 0
