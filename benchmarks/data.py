"""Measure the start of `train.py` on a large manifest, and the sampler's balance and padding.

    python -m benchmarks.data [--rows N] [--directory DIRECTORY] [--shapes FILE] [OVERRIDE...]

The manifest is synthetic: each row is an 11-second segment, on average, of a silent one-hour file,
with about 3 random words per second. `--directory` keeps it and its cache for the next run, which
then skips the first start. Memory is read from /proc, so this runs on Linux only.
"""

import argparse
import multiprocessing
import os
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from recipe.data.sampler import BucketSampler

SAMPLE_RATE = 16000
FRAMES_PER_SECOND = 25  # in the shapes file
ROWS_PER_FILE, MIN_SECONDS, MAX_SECONDS = 320, 4, 18
PHRASE_COUNT = 10_000  # of each length; a transcript is two phrases
SIMULATED_RANKS, SIMULATED_BATCH_SECONDS = 256, 600


def write_silence(path: Path, seconds: float) -> None:
    """Write a sparse WAV file, which takes no disk space."""
    size = 2 * round(seconds * SAMPLE_RATE)
    format_fields = 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16
    fields = b"RIFF", size + 36, b"WAVEfmt ", *format_fields, b"data", size
    path.write_bytes(struct.pack("<4sI8sIHHIIHH4sI", *fields))
    os.truncate(path, size + 44)


def draw_durations(row_count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(MIN_SECONDS, MAX_SECONDS, row_count).round(2)


def write_corpus(directory: Path, row_count: int) -> None:
    rng, letters = np.random.default_rng(0), list("etaoinshrdlucmfwypvbgk")
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 7))) for _ in range(20_000)])
    zipf_words = words[(len(words) ** rng.random((PHRASE_COUNT, 2 * MAX_SECONDS))).astype(int)]
    phrases = [
        [" ".join(row) for row in zipf_words[:, : 3 * seconds // 2].tolist()]
        for seconds in range(MAX_SECONDS + 1)
    ]
    (directory / "audio").mkdir(parents=True)
    parts = np.split(draw_durations(row_count), range(ROWS_PER_FILE, row_count, ROWS_PER_FILE))
    with (directory / "train.jsonl").open("w") as manifest:
        for index, durations in enumerate(parts):
            write_silence(directory / (path := f"audio/{index}.wav"), durations.sum())
            offsets = (durations.cumsum() - durations).round(2).tolist()
            pairs = rng.integers(PHRASE_COUNT, size=(len(durations), 2)).tolist()
            for offset, seconds, (a, b) in zip(offsets, durations.tolist(), pairs, strict=True):
                text = f"{phrases[int(seconds)][a]} {phrases[int(seconds)][b]}"
                span = f'"offset": {offset}, "duration": {seconds}'
                manifest.write(f'{{"audio_filepath": "{path}", {span}, "text": "{text}"}}\n')


def read_memory_megabytes(file: str, field: str, process: object = "self") -> float:
    lines = Path("/proc", str(process), file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def measure_start(overrides: list[str], launch_time: float) -> str:
    """Run the training command in this new process, and describe it after its first step."""
    from recipe.cli.train import main as train_command
    from recipe.training.module import SpeechModule

    results, run_step = [], SpeechModule.training_step

    def record_step(*arguments: Any) -> Any:
        workers = [child.pid for child in multiprocessing.active_children()]
        sizes = [read_memory_megabytes("smaps_rollup", "Private_Dirty", pid) for pid in workers]
        results.append(
            f"{time.time() - launch_time:.1f} s | {time.process_time():.1f} s | "
            f"{read_memory_megabytes('status', 'VmHWM'):,.0f} MiB | {max(sizes, default=0):.0f} MiB"
        )
        return run_step(*arguments)

    sys.argv[1:] = overrides
    with mock.patch.object(SpeechModule, "training_step", record_step), redirect_stdout(sys.stderr):
        train_command()
    return f"{results[1]} | {read_memory_megabytes('status', 'VmHWM'):,.0f} MiB"


def measure_starts(directory: Path, output_directory: Path, overrides: list[str]) -> Iterator[str]:
    options = [
        "data=files",
        f"data.root={directory}",
        "data.train=train.jsonl",
        "trainer.accelerator=cpu",
    ]
    options += [f"data.cache_dir={directory}/cache", "trainer.limit_val_batches=0", *overrides]
    runs = [("First", "first", 2), ("Cached", "run", 2), ("Resumed", "run", 4)]
    for label, name, step_count in runs[(directory / "cache").exists() :]:
        arguments = [f"output_dir={output_directory / name}", f"trainer.max_steps={step_count}"]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            result = executor.submit(measure_start, options + arguments, time.time()).result()
        yield f"| {label} | {result} |"


def measure_balance(row_count: int) -> str:
    """Compare the audio that the simulated ranks get in an epoch, and in each of its steps."""
    seconds = draw_durations(row_count)
    limits: Any = {"max_seconds": SIMULATED_BATCH_SECONDS, "max_cells": 1}
    sampler = BucketSampler(seconds, np.zeros(row_count), **limits, world_size=SIMULATED_RANKS)
    steps = [
        [seconds[batch[rank::SIMULATED_RANKS]].sum() for rank in range(SIMULATED_RANKS)]
        for batch in sampler.iterate_global_batches(0)
    ]
    totals, step_maxima = np.sum(steps, axis=0), np.max(steps, axis=1)
    return (
        f"{len(steps):,} steps each; the most audio is {totals.max() / totals.min() - 1:.2%} over "
        f"the least; a step's most is {step_maxima.sum() / totals.mean() - 1:.2%} over its mean"
    )


def compute_padding_fraction(shapes: Path, batch_seconds: int, world_size: int) -> float:
    frame_counts = np.loadtxt(shapes, skiprows=1, usecols=0)
    seconds, cells = frame_counts / FRAMES_PER_SECOND, np.zeros(len(frame_counts))
    sampler = BucketSampler(
        seconds, cells, max_seconds=batch_seconds, max_cells=10**9, world_size=world_size
    )
    batches = [frame_counts[batch] for batch in sampler.epoch(0) if len(batch)]
    return 1 - sum(map(np.sum, batches)) / sum(len(batch) * batch.max() for batch in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--shapes", type=Path, help="a TSV with a header, of frame counts at 25 Hz")
    parser.add_argument("overrides", nargs="*", help="for train.py, such as loss=rnnt")
    arguments = parser.parse_args()
    print(
        "| Start | To the first step | CPU | Peak RSS | A worker's own memory | Peak of the run |"
    )
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        directory = (arguments.directory or Path(name)).resolve() / str(arguments.rows)
        if not directory.exists():
            write_corpus(directory, arguments.rows)
        for line in measure_starts(directory, Path(name), arguments.overrides):
            print(line, flush=True)
    print(f"\n{SIMULATED_RANKS} simulated ranks: {measure_balance(arguments.rows)}")
    if arguments.shapes:
        for seconds, world_size in ((60, 1), (200, 1), (600, 1), (600, 8)):
            fraction = compute_padding_fraction(arguments.shapes, seconds, world_size)
            print(f"Padding, {world_size} x {seconds} s batches: {fraction:.1%} of frames")


if __name__ == "__main__":
    main()
