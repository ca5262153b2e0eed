"""Time one loader worker on loose files and on a shard of them, beside bare soundfile decoding.

Run `python -m benchmarks.loader`. Speeds are audio seconds per second, in 600-second batches.
"""

import io
import json
import tarfile
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import soundfile
from lightning import Trainer

from benchmarks.bare_config import build_config
from benchmarks.measure import describe_hardware, print_table
from benchmarks.synthetic_corpus import SAMPLE_RATE, write_corpus
from recipe.runtime.log import suppress_library_logs
from recipe.training.datamodule import SpeechData
from recipe.training.initialization import build_corpus_and_model
from recipe.training.loader import PREFETCH_BATCHES

FILE_COUNT = 256
ROUND_COUNT, BATCHES_PER_ROUND = 3, 20
WARM_UP_BATCHES = PREFETCH_BATCHES + 1  # the worker starts, and touches each shared slot


def write_shard(manifest: Path) -> Path:
    """Write the manifest's rows as one WebDataset shard."""
    with tarfile.open(shard := manifest.with_suffix(".tar"), "w") as tar:
        for index, row in enumerate(map(json.loads, manifest.read_text().splitlines())):
            path = Path(row["audio_filepath"])
            for suffix, content in {
                path.suffix: path.read_bytes(),
                ".txt": row["text"].encode(),
            }.items():
                member = tarfile.TarInfo(f"{index}{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return shard


def create_data_module(train: Path) -> SpeechData:
    options = {"data": "files", "data.train": str(train), "data.cache_dir": str(train.parent)}
    config = build_config(options | {"data.batch_seconds": 600, "data.workers": 1})
    data = SpeechData(build_corpus_and_model(config)[0], config.data, SAMPLE_RATE, config.seed)
    data.trainer = Trainer(accelerator="cpu", logger=False)
    return data


def time_worker(data: SpeechData, indices: list[list[int]]) -> float:
    batches = iter(data.create_loader(data.corpus.train, indices))
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    start = time.perf_counter()
    sample_count = sum(int(batch.lengths.sum()) for batch in islice(batches, BATCHES_PER_ROUND))
    return sample_count / SAMPLE_RATE / (time.perf_counter() - start)


def time_soundfile(paths: list[str]) -> float:
    start = time.perf_counter()
    sample_count = sum(len(soundfile.read(path, dtype="float32")[0]) for path in paths)
    return sample_count / SAMPLE_RATE / (time.perf_counter() - start)


def measure_loader(audio_format: str, directory: Path) -> dict[str, object]:
    manifest = write_corpus(directory, FILE_COUNT, FILE_COUNT, audio_format)
    loose, sharded = map(create_data_module, (manifest, write_shard(manifest)))
    indices = list(islice(loose.train_sampler.stream(0), WARM_UP_BATCHES + BATCHES_PER_ROUND))
    train = loose.corpus.train
    rows = [row for batch in indices[WARM_UP_BATCHES:] for row in train.rows[batch]]
    paths = train.table["path"].take(rows).to_pylist()
    speeds = [
        (time_worker(loose, indices), time_worker(sharded, indices), time_soundfile(paths))
        for _ in range(ROUND_COUNT)
    ]
    loose_speed, shard_speed, bare_speed = map(max, zip(*speeds, strict=True))
    return {
        "Format": audio_format,
        "Loose files": loose_speed,
        "Shard": shard_speed,
        "soundfile.read": bare_speed,
        "Loose / soundfile": loose_speed / bare_speed,
        "Shard / loose": shard_speed / loose_speed,
    }


def measure_formats() -> Iterator[dict[str, object]]:
    for audio_format in ("flac", "wav", "mp3"):
        with tempfile.TemporaryDirectory() as directory:
            yield measure_loader(audio_format, Path(directory))


if __name__ == "__main__":
    suppress_library_logs()
    print(describe_hardware("cpu"))
    print_table(measure_formats())
