"""Measure a streaming model, or any model's int8 export.

python -m benchmarks.streaming chunks CHECKPOINT MANIFEST  # WER at each chunk size
python -m benchmarks.streaming joined CHECKPOINT MANIFEST  # WER of other levels and of one stream
python -m benchmarks.streaming speed CHECKPOINT MANIFEST   # one thread, by block size and over time
python -m benchmarks.streaming int8 CHECKPOINT MANIFEST    # size, WER and speed of each export

Speeds are in multiples of real time, by the process's CPU time.
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import recipe
from benchmarks.inference_checks import PAUSES, format_wer, join_waveforms, read_manifest
from benchmarks.measure import print_table
from recipe.audio.loading import load_audio
from recipe.checkpoint.format import load_model
from recipe.inference.transcriber import Transcriber

CHUNK_MS = (160, 320, 640, 1280)
PERIOD_SECONDS, PERIOD_COUNT = 600, 6
Rows = Iterator[dict[str, object]]


class Inputs(NamedTuple):
    checkpoint: Path
    model: Transcriber
    waveforms: list[np.ndarray]
    texts: list[str]


def run_stream(stream: Any, audio: np.ndarray, block_samples: int | None = None) -> Any:
    size = block_samples or len(audio)
    for start in range(0, len(audio), size):
        stream.accept(audio[start : start + size])
    return stream.finish()


@torch.inference_mode()
def run_masked_pass(model: Transcriber, audio: np.ndarray, chunk_frames: int | None) -> str:
    with mock.patch.object(model.model.encoder, "chunk_frames", chunk_frames):
        (tokens,) = model.model.recognize(torch.from_numpy(audio)[None], torch.tensor([len(audio)]))
    return model.tokenizer.decode(tokens)


def measure_chunk_sizes(inputs: Inputs) -> Rows:
    _, model, waveforms, texts = inputs
    for chunk_ms in CHUNK_MS:
        actual = [run_stream(model.stream(chunk_ms=chunk_ms), w, 999).text for w in waveforms]
        chunk_frames = round(chunk_ms / 1000 / model.frame_seconds)
        expected = (run_masked_pass(model, waveform, chunk_frames) for waveform in waveforms)
        equal = f"{sum(map(str.__eq__, actual, expected))} of {len(texts)}"
        yield {"Chunk": chunk_ms, "WER": format_wer(texts, [*actual]), "Equal to one pass": equal}
    offline = model.transcribe([(waveform, model.sample_rate) for waveform in waveforms])
    yield {"Chunk": "offline", "WER": format_wer(texts, offline), "Equal to one pass": ""}


def measure_joined(inputs: Inputs) -> Rows:
    _, model, waveforms, texts = inputs
    for gain in (1, 0.01):
        hypotheses = [run_stream(model.stream(), gain * waveform).text for waveform in waveforms]
        yield {"Input": f"clips, gain {gain}", "WER": format_wer(texts, hypotheses)}
    for min_pause, max_pause, noise in PAUSES:
        audio, _ = join_waveforms(waveforms, model.sample_rate, min_pause, max_pause, noise)
        yield {
            "Input": f"one stream, pauses of {min_pause:g} to {max_pause:g} s, noise {noise:g}",
            "WER": format_wer([" ".join(texts)], [run_stream(model.stream(), audio).text]),
        }


def measure_speed(inputs: Inputs) -> Rows:
    model, sample_rate = inputs.model, inputs.model.sample_rate
    audio = np.resize(np.concatenate(inputs.waveforms), PERIOD_SECONDS * sample_rate)

    def measure_row(name: str, stream: Any, seconds: int, block_samples: int) -> dict[str, object]:
        start = time.process_time()
        for index in range(0, seconds * sample_rate, block_samples):
            stream.accept(audio[index : index + block_samples])
        speed = seconds / (time.process_time() - start)
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        return {"Case": name, "Speed": f"{speed:.0f}x", "Peak RSS (MB)": peak_megabytes}

    stream = model.stream()
    for period in range(1, PERIOD_COUNT + 1):
        name = f"to minute {period * PERIOD_SECONDS // 60}"
        yield measure_row(name, stream, PERIOD_SECONDS, sample_rate // 10)
    run_stream(model.stream(beam=16), audio[:sample_rate])  # loads the compiled search
    for options in ({"chunk_ms": 160}, {"beam": 16}):
        yield measure_row(str(options), model.stream(**options), 60, sample_rate // 10)
    for block_samples in (16, 160, 60 * sample_rate):
        yield measure_row(f"blocks of {block_samples} samples", model.stream(), 60, block_samples)


def measure_int8(inputs: Inputs) -> Rows:
    import onnxruntime

    from recipe.inference import onnx_model
    from recipe.inference.export import export_onnx

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    seconds = sum(map(len, inputs.waveforms)) / inputs.model.sample_rate
    transcribers: dict[str, Callable[[onnx_model.OnnxModel, np.ndarray], str]] = {
        "model.onnx": lambda model, audio: model.transcribe(audio[None], np.array([len(audio)]))[0],
        "stream.onnx": lambda model, audio: run_stream(onnx_model.OnnxStream(model), audio),
    }
    for int8 in (False, True):
        with TemporaryDirectory() as directory:
            paths = export_onnx(load_model(inputs.checkpoint), Path(directory), int8)
            exported = onnx_model.OnnxModel(directory, options)
            for path in (path for path in paths if path.name in transcribers):
                transcribers[path.name](exported, inputs.waveforms[0])  # creates the session
                start = time.process_time()
                hypotheses = [transcribers[path.name](exported, w) for w in inputs.waveforms]
                yield {
                    "File": f"{path.name}, {'int8' if int8 else 'float32'}",
                    "Bytes": path.stat().st_size,
                    "Directory's bytes": sum(file.stat().st_size for file in paths),
                    "Speed": f"{seconds / (time.process_time() - start):.0f}x",
                    "WER": format_wer(inputs.texts, [*hypotheses]),
                }


def main() -> None:
    benchmarks = {
        "chunks": measure_chunk_sizes,
        "joined": measure_joined,
        "speed": measure_speed,
        "int8": measure_int8,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("manifest", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, (clips, texts) = recipe.load(options.checkpoint, "cpu"), read_manifest(options.manifest)
    waveforms = [load_audio(clip, model.sample_rate).numpy() for clip in clips]
    texts = list(map(model.tokenizer.normalize, texts))
    print_table(benchmarks[options.benchmark](Inputs(options.checkpoint, model, waveforms, texts)))


if __name__ == "__main__":
    main()
