"""Compare Parakeet in this project's encoder with transformers.

python -m benchmarks.pretrained parity MANIFEST    the largest differences in float32
python -m benchmarks.pretrained speed MANIFEST     transcription time and WER, on the CPU
python -m benchmarks.pretrained memory MANIFEST    peak memory for one long recording
python -m benchmarks.pretrained gpu                speed and fine-tuning memory, on random weights

MANIFEST has JSON lines with `audio_filepath` and `text`. `gpu` needs no audio decoder.
"""

import argparse
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import recipe
from benchmarks.measure import describe_hardware, print_table
from benchmarks.pretrained_gpu import run_gpu_benchmark
from recipe.audio.loading import Clip, load_audio
from recipe.checkpoint.format import load_model
from recipe.inference.encoding import pad_rows
from recipe.text.normalization import normalize

SAMPLE_RATE = 16_000
PARITY_CLIP_COUNT = 4
Row = dict[str, object]


def _load_waveforms(paths: list[str]) -> list[Tensor]:
    return [load_audio(Clip(path), SAMPLE_RATE) for path in paths]


@torch.inference_mode()
def compare_outputs(model_id: str, paths: list[str]) -> Iterator[Row]:
    """Run one ragged batch through both implementations."""
    import transformers

    waveforms, loaded = _load_waveforms(paths), load_model(model_id, requires_head=False)
    processor = transformers.AutoProcessor.from_pretrained(model_id)
    oracle_class = transformers.ParakeetForCTC if loaded.has_head else transformers.ParakeetForTDT
    oracle: Any = oracle_class.from_pretrained(model_id, dtype=torch.float32)
    inputs = processor([waveform.numpy() for waveform in waveforms], sampling_rate=SAMPLE_RATE)
    expected = oracle.encoder(**inputs)
    is_valid, expected_frames = expected.attention_mask.bool(), expected.last_hidden_state
    features, lengths = loaded.model.features(*pad_rows(waveforms))
    encoded, frame_counts = loaded.model.encoder(features, lengths)
    errors = {
        "features": features - inputs["input_features"],
        "encoder output": (encoded - expected_frames)[is_valid],
    }
    if loaded.has_head:
        expected_log_probs = oracle.ctc_head(expected_frames).log_softmax(2)
        log_probs = loaded.model.head.compute_frame_outputs(encoded)
        errors["log-probabilities"] = (log_probs - expected_log_probs)[is_valid]
    for name, error in errors.items():
        yield {"Output": name, "Largest difference": f"{error.abs().max():.1e}"}
    if loaded.has_head:
        tokens = expected_log_probs.argmax(2).masked_fill(~is_valid, oracle.config.pad_token_id)
        texts = map(loaded.tokenizer.decode, loaded.model.head.search(encoded, frame_counts))
        is_same = list(texts) == processor.batch_decode(tokens)
        yield {"Output": "transcripts", "Largest difference": "none" if is_same else "DIFFERENT"}


def compare_speed(options: argparse.Namespace, rows: list[dict[str, str]]) -> Iterator[Row]:
    """Neither side's time includes loading. Only this project's includes decoding the files."""
    import transformers

    from recipe.scoring import Transcript, word_error_rate

    paths, references = [row["audio_filepath"] for row in rows], [row["text"] for row in rows]
    arrays = [waveform.numpy() for waveform in _load_waveforms(paths)]
    audio_seconds = sum(map(len, arrays)) / SAMPLE_RATE

    def measure(name: str, transcribe: Callable[[], list[Any]]) -> Row:
        start, cpu_start = time.perf_counter(), time.process_time()
        texts = transcribe()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        pairs = map(Transcript, map(normalize, references), map(normalize, texts))
        timing = {
            "Seconds": seconds,
            "CPU seconds": cpu_seconds,
            "x real time": audio_seconds / seconds,
        }
        return {"System": name, **timing, "WER": word_error_rate(list(pairs))}

    for name, int8 in (("ours", None), ("ours, --no-int8", False)):
        yield measure(name, partial(recipe.load(options.model, "cpu", int8=int8).transcribe, paths))
    pipeline: Any = transformers.pipeline(
        "automatic-speech-recognition", options.model, dtype=torch.float32, device="cpu"
    )

    def run_pipeline(batch_size: int) -> list[str]:
        return [result["text"] for result in pipeline(arrays, batch_size=batch_size)]

    for batch_size in options.batch_sizes:
        yield measure(f"transformers, batch size {batch_size}", partial(run_pipeline, batch_size))


def measure_memory(model_id: str, paths: list[str], minutes: float) -> Iterator[Row]:
    """Transcribe the clips, repeated in one file. The peak includes loading the model."""
    import soundfile

    with TemporaryDirectory() as directory:
        path, waveforms = Path(directory) / "long.wav", cycle(_load_waveforms(paths))
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
            while file.frames < 60 * minutes * SAMPLE_RATE:
                file.write(next(waveforms).numpy())
        (text,) = recipe.load(model_id, "cpu").transcribe([path])
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    yield {"Minutes": minutes, "Words": len((text or "").split()), "Peak GB": peak_bytes / 1e9}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["parity", "speed", "memory", "gpu"])
    parser.add_argument("manifest", nargs="?", type=Path)
    parser.add_argument("--model", default="nvidia/parakeet-ctc-0.6b")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 2, 8])
    parser.add_argument("--minutes", type=float, default=60, help="of the long recording")
    parser.add_argument(
        "--small", action="store_true", help="a quick trial of `gpu`, on any device"
    )
    options = parser.parse_args(arguments)
    if options.mode == "gpu":
        run_gpu_benchmark(small=options.small)
        return
    if not options.manifest:
        parser.error(f"{options.mode} needs a manifest")
    rows = [json.loads(line) for line in options.manifest.read_text().splitlines()]
    paths = [row["audio_filepath"] for row in rows]
    print(describe_hardware("cpu"))
    if options.mode == "parity":
        print_table(compare_outputs(options.model, paths[:PARITY_CLIP_COUNT]))
    elif options.mode == "speed":
        print_table(compare_speed(options, rows))
    else:
        print_table(measure_memory(options.model, paths, options.minutes))


if __name__ == "__main__":
    main(sys.argv[1:])
