"""Write the readers' utterances to one memory-mapped Arrow table."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as arrow
from tqdm import tqdm

from recipe.audio.loading import AUDIO_SUFFIXES
from recipe.data.cache import ensure_cached, get_cache_path
from recipe.data.memory_map import iterate_values, map_file, map_values, release_mapped_pages
from recipe.data.readers.utterance import NO_FILE, Notice, Source, Utterance
from recipe.data.validation import (
    THREAD_COUNT,
    DurationValidator,
    FileStatus,
    get_file_status,
    hash_bytes,
)
from recipe.errors import RecipeError
from recipe.runtime.log import log_notice, log_notice_once
from recipe.text.normalization import Normalizer

SCHEMA = pa.schema(
    {
        "path": pa.string(),
        "text": pa.string(),
        "offset": pa.float64(),
        "seconds": pa.float64(),
        "channel": pa.int32(),
        "audio": pa.binary(),
        "member": pa.struct(  # a FileRange
            {"path": pa.string(), "start": pa.int64(), "size": pa.int64(), "mtime_ns": pa.int64()}
        ),
        "problem": pa.string(),
        "mix": pa.list_(pa.struct({"path": pa.string(), "channel": pa.int32()})),
        "speaker": pa.int64(),  # a hash; 0 if unknown; null outside Common Voice
        "text_hash": pa.uint32(),
        "path_hash": pa.int64(),  # null if the audio is embedded
        "file_id": pa.int64(),  # equal for all the paths of one file
        "file_size": pa.int64(),
        "ctime_ns": pa.int64(),  # null if the audio is not a file of its own
    }
)
TABLE_VERSION = 3  # increment when a code change invalidates the cached tables
ROWS_PER_CHUNK, BYTES_PER_CHUNK = 8192, 64 << 20
ROWS_ALWAYS_CHECKED = 2 * ROWS_PER_CHUNK
MAX_HASHED_BYTES = 256 << 20  # of all the manifests of a split


@dataclass
class TableMetadata:
    """Stored as JSON after the table's stream."""

    source_row_counts: list[int] = field(default_factory=list)
    excluded_counts: dict[str, int] = field(default_factory=dict)  # by reason
    notices: list[str] = field(default_factory=list)


def _build_batch(
    chunk: list[Utterance], statuses: list[FileStatus], normalizer: Normalizer
) -> pa.RecordBatch:
    columns: dict[str, Any] = dict(zip(Utterance._fields, zip(*chunk, strict=True), strict=True))
    try:
        columns["text"] = list(map(normalizer.normalize, columns["text"]))
        columns["text_hash"] = [zlib.crc32(text.encode()) for text in columns["text"]]
        columns["path_hash"] = [
            hash_bytes(row.path.encode()) if row.audio is None else None for row in chunk
        ]
        columns["speaker"] = [
            hash_bytes(name.encode()) if name else None if name is None else 0
            for name in columns["speaker"]
        ]
        columns["file_id"], columns["file_size"], columns["ctime_ns"] = zip(*statuses, strict=True)
        return pa.record_batch([columns[name] for name in SCHEMA.names], schema=SCHEMA)
    except UnicodeEncodeError as error:
        raise RecipeError(f"a path or transcript is not valid text: {error.object!r}") from None


def _read_chunks(sources: Sequence[Source], metadata: TableMetadata) -> Iterator[list[Utterance]]:
    chunk, byte_count = [], 0
    excluded_counts = metadata.excluded_counts
    for source in sources:
        metadata.source_row_counts.append(0)
        for row in source.read():
            if isinstance(row, Utterance):
                chunk.append(row)
                metadata.source_row_counts[-1] += 1
                byte_count += len(row.audio or b"")
            elif isinstance(row, Notice):
                metadata.notices.append(row.message)
            else:
                excluded_counts[row.reason] = excluded_counts.get(row.reason, 0) + 1
            if len(chunk) == ROWS_PER_CHUNK or byte_count > BYTES_PER_CHUNK:
                yield chunk
                chunk, byte_count = [], 0
    if chunk:
        yield chunk


def _write_table(sources: Sequence[Source], normalizer: Normalizer, file: BinaryIO) -> None:
    metadata = TableMetadata()
    with (
        tqdm(desc="Reading", unit=" clips", delay=2, leave=False) as progress_bar,
        ThreadPoolExecutor(THREAD_COUNT) as pool,
        pa.ipc.new_stream(file, SCHEMA) as writer,
    ):
        validator, row_count = DurationValidator(pool), 0
        for chunk in _read_chunks(sources, metadata):
            statuses = validator.validate_chunk(chunk, measures_all=row_count < ROWS_ALWAYS_CHECKED)
            writer.write_batch(_build_batch(chunk, statuses, normalizer))
            row_count += len(chunk)
            progress_bar.update(len(chunk))
    file.write(json.dumps(asdict(metadata)).encode())
    validator.check_channel_numbering()
    if validator.corrected_count:
        log_notice(
            f"{validator.corrected_count:,} stated durations were wrong; the measured ones are used"
        )


def _map_table(path: Path) -> tuple[pa.Table, TableMetadata]:
    file, batches = pa.BufferReader(map_file(path)), []
    for batch in pa.ipc.open_stream(file):
        batches.append(batch)
        release_mapped_pages()
    return pa.Table.from_batches(batches, SCHEMA), TableMetadata(**json.loads(file.read()))


def _has_changed_audio(table_file: Path) -> bool:
    """Return whether the audio file of one of the first rows, or of an unusable row, changed."""
    table = _map_table(table_file)[0]

    def read_values(column: str, rows: np.ndarray) -> Iterator[Any]:
        return (value for part in iterate_values(table[column], rows) for value in part.to_pylist())

    is_checked = map_values(table["problem"], np.arange(len(table), dtype=np.int32), arrow.is_valid)
    problems = read_values("problem", np.flatnonzero(is_checked))
    if sum(problem == NO_FILE for problem in problems) > len(table) / 2:
        return True  # the audio may now be under another base directory of `AudioFinder`
    is_checked[:ROWS_ALWAYS_CHECKED] = True
    rows = np.flatnonzero(is_checked)
    files = zip(read_values("path", rows), read_values("ctime_ns", rows), strict=True)
    return any(get_file_status(path).ctime_ns != ctime_ns for path, ctime_ns in files)


def _hash_manifest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha1").hexdigest()


def _compute_file_versions(sources: Sequence[Source]) -> dict[Path, object]:
    """Return each file's hash, or its size and ctime if hashing on every run would be slow."""
    statuses = {file: file.stat() for source in sources for file in source.files if file.is_file()}
    unhashed_suffixes = {".parquet", ".tar", *AUDIO_SUFFIXES}
    manifests = [file for file in statuses if file.suffix.lower() not in unhashed_suffixes]
    if sum(statuses[file].st_size for file in manifests) > MAX_HASHED_BYTES:
        manifests = []
    versions = {file: (status.st_size, status.st_ctime_ns) for file, status in statuses.items()}
    return {**versions, **{file: _hash_manifest(file) for file in manifests}}


def load_table(
    sources: Sequence[Source], cache_directory: Path, normalizer: Normalizer
) -> tuple[pa.Table, str, TableMetadata]:
    """Return the table, a key that changes when `sources` are edited, and its metadata."""
    versions = _compute_file_versions(sources)
    source_versions = [
        (source.settings, [(file, versions.get(file)) for file in source.files])
        for source in sources
    ]
    cache_file = get_cache_path(
        cache_directory, ".arrow", TABLE_VERSION, source_versions, normalizer
    )
    write_table = partial(_write_table, sources, normalizer)
    cache_file = ensure_cached(cache_file, write_table, _has_changed_audio)
    table, metadata = _map_table(cache_file)
    for message in metadata.notices:
        log_notice_once(message)
    return table, cache_file.stem, metadata
