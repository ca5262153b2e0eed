"""Parquet files, and datasets on the Hugging Face Hub."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet

from recipe.data.readers.parsing import AudioFinder, create_parse_error
from recipe.data.readers.records import RecordReader
from recipe.data.readers.utterance import Columns, Row, Rows, Utterance
from recipe.errors import RecipeError

ROWS_PER_READ = 64  # small, because each row may contain an audio file
DOWNLOAD_THREAD_COUNT = 8
# A file on the Hub or in an archive. Other URLs in a row are never requested.
REPOSITORY_PATH = re.compile(r"hf://[^:]+|(zip|tar)://[^:]+::(hf://)?[^:]+")


def _read_batches(
    source: object, batches: Iterable[pa.Table], columns: Columns, find_audio: Callable[[str], str]
) -> Rows:
    reader, row_number = RecordReader(source, columns, find_audio), 1
    try:
        for batch in batches:
            for row in batch.select(reader.get_used_columns(tuple(batch.column_names))).to_pylist():
                yield reader.read_row(row, row_number)
                row_number += 1
    except (ValueError, pa.ArrowException) as error:
        raise create_parse_error(source, row_number, error, "row") from None


def read_parquet(file: Path, columns: Columns, root: Path) -> Rows:
    try:
        with parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            batches = table.iter_batches(ROWS_PER_READ)
            yield from _read_batches(file, batches, columns, AudioFinder(file, root))
    except (OSError, pa.ArrowException) as error:
        raise RecipeError(f"cannot read {file}: {error}") from None


def read_hub(
    name: str, subset: str | None, revision: str | None, split: str, columns: Columns
) -> Rows:
    """Stream the split: without streaming, `datasets` downloads all the others too."""
    from datasets import load_dataset_builder
    from datasets.utils.file_utils import xopen

    def download_audio(utterance: Row) -> Row:
        if not isinstance(utterance, Utterance):
            return utterance
        if utterance.audio is not None or not REPOSITORY_PATH.fullmatch(utterance.path):
            return utterance
        try:
            with xopen(utterance.path, "rb") as file:
                return utterance._replace(audio=file.read())
        except FileNotFoundError:
            return utterance

    try:
        builder = load_dataset_builder(name, subset, revision=revision)
        builder.config.decode_num_threads = 0  # its decoding needs torchcodec; Arrow gives bytes
        batches = builder.as_streaming_dataset(split).with_format("arrow").iter(ROWS_PER_READ)
        utterances = _read_batches(f"{name}/{split}", batches, columns, str)
        with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool:
            while chunk := list(islice(utterances, ROWS_PER_READ)):
                yield from pool.map(download_audio, chunk)
    except RecipeError:
        raise
    except Exception as error:  # the Hub, the network and each format raise their own types
        raise RecipeError(f"cannot read split {split!r} of {name}: {error}") from None
