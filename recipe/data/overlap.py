"""Find the training clips that share audio, a speaker or a sentence with an evaluation split."""

import hashlib
import re
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as arrow

from recipe.audio.errors import AudioError
from recipe.audio.file_range import FileRange, open_range
from recipe.data.cache import ensure_cached, get_cache_path
from recipe.data.split import Split

# Adjacent segments, whose times are rounded, may overlap by this much.
OVERLAP_TOLERANCE_SECONDS = 0.02
MAX_RECORDING_SECONDS = 1e6
ALL_CHANNELS = -1
ROWS_PER_SORT = 1 << 20
# In the file name of a speed-perturbed copy: Kaldi's sp0.9-NAME, and Lhotse's NAME_sp0.9.
SPEED_AFFIX = r"sp\d\.\d+-|[_-]sp\d\.\d+"


def _get_spans(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's start and end. A whole file ends at MAX_RECORDING_SECONDS."""
    starts = split.get_column("offset", np.nan)
    ends = np.nan_to_num(starts + split.get_column("seconds", np.nan), nan=MAX_RECORDING_SECONDS)
    limits = 0, MAX_RECORDING_SECONDS
    return np.nan_to_num(starts).clip(*limits), ends.clip(*limits)


def _find_intersections(
    split: Split, keys: np.ndarray, other: Split, other_keys: np.ndarray
) -> np.ndarray:
    """Mark the rows whose time span intersects that of a row of `other` with the same key."""
    result = np.isin(keys, other_keys)
    if not result.any():
        return result
    # Each key gets its own interval on one time axis, so that one sort and one search suffice.
    unique_keys = np.unique(other_keys)
    shift, other_shift = (
        2 * MAX_RECORDING_SECONDS * np.searchsorted(unique_keys, values)
        for values in (keys[result], other_keys)
    )
    starts, ends = (times + shift for times in _get_spans(split.select(split.name, result)))
    other_starts, other_ends = (times + other_shift for times in _get_spans(other))
    order = np.argsort(other_starts)
    latest_ends = np.append(-np.inf, np.maximum.accumulate(other_ends[order]))
    earlier_count = np.searchsorted(other_starts[order], ends - OVERLAP_TOLERANCE_SECONDS)
    result[result] = latest_ends[earlier_count] > starts + OVERLAP_TOLERANCE_SECONDS
    return result


def _find_shared_audio(
    split: Split, recordings: np.ndarray, other: Split, other_recordings: np.ndarray
) -> np.ndarray:
    """Two channels of a recording are different audio, unless they have the same transcript."""
    result = np.isin(recordings, other_recordings)
    split, recordings = split.select(split.name, result), recordings[result]
    keys, other_keys = (
        recordings ^ split.get_column("text_hash"),
        other_recordings ^ other.get_column("text_hash"),
    )
    is_shared = _find_intersections(split, keys, other, other_keys)
    channels, other_channels = (part.get_column("channel", ALL_CHANNELS) for part in (split, other))
    for channel in np.unique(other_channels):
        rows = (channels == channel) | (channels == ALL_CHANNELS) | (channel == ALL_CHANNELS)
        other_rows = other_channels == channel
        is_shared[rows] |= _find_intersections(
            split.select(split.name, rows),
            recordings[rows],
            other.select(other.name, other_rows),
            other_recordings[other_rows],
        )
    result[result] = is_shared
    return result


def _find_candidates(train: Split, other: Split, column: str) -> np.ndarray:
    """Mark the rows with a value of `column` that `other` has. Each rule examines only those."""
    return train.find_values(column, other.get_arrow_column(column))


def find_shared_spans(train: Split, other: Split) -> np.ndarray:
    """Mark the rows of `train` that overlap a clip of `other` in the same file, however named."""
    result = _find_candidates(train, other, "file_id")
    if train.table is not other.table:
        result |= _find_candidates(train, other, "path_hash")
    train = train.select(train.name, result)
    file_ids, other_ids = train.get_column("file_id"), other.get_column("file_id")
    if train.table is not other.table:
        # Equal paths are one file, also if inode numbers changed between reading the two tables.
        paths, other_paths = (split.get_arrow_column("path_hash") for split in (train, other))
        matches = arrow.index_in(paths, other_paths.combine_chunks(), skip_nulls=True)
        indices = matches.fill_null(-1).to_numpy()
        file_ids[indices >= 0] = other_ids[indices[indices >= 0]]
    result[result] = _find_shared_audio(train, file_ids, other, other_ids)
    return result


def _hash_file(path: str, member: dict[str, Any] | None) -> int:
    try:
        with open_range(FileRange(**member)) if member else open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha1").digest()  # type: ignore[call-overload]
    except (OSError, AudioError):  # such a clip is skipped when it is decoded
        digest = hashlib.sha1(path.encode()).digest()
    return int.from_bytes(digest[:8], signed=True)


def _hash_contents(split: Split, cache_directory: Path) -> np.ndarray:
    file_ids, first_rows, inverse = np.unique(
        split.get_column("file_id"), return_index=True, return_inverse=True
    )

    def write_hashes(file: BinaryIO) -> None:
        columns = (split.get_arrow_column(name).take(first_rows) for name in ("path", "member"))
        hashes = map(_hash_file, *(column.to_pylist() for column in columns))
        np.save(file, np.fromiter(hashes, np.int64))

    cache_file = get_cache_path(
        cache_directory, ".npy", hashlib.sha1(file_ids.tobytes()).hexdigest()
    )
    return np.load(ensure_cached(cache_file, write_hashes))[inverse]


def find_copies(train: Split, other: Split, cache_directory: Path) -> np.ndarray:
    """Mark the rows of `train` whose file has the same bytes as that of a clip of `other`.

    Only files that have the size and the transcript of such a clip are read.
    """
    result = _find_candidates(train, other, "text_hash")
    train = train.select(train.name, result)
    sizes, other_sizes = train.get_column("file_size"), other.get_column("file_size")
    keys = sizes << 32 | train.get_column("text_hash")
    other_keys = other_sizes << 32 | other.get_column("text_hash")
    is_other_file = ~np.isin(train.get_column("file_id"), other.get_column("file_id"))
    is_similar = np.isin(keys, other_keys) & (sizes > 0) & is_other_file
    result[result] = is_similar
    if result.any():
        other = other.select(other.name, np.isin(other_keys, keys[is_similar]))
        train = train.select(train.name, is_similar)
        hashes, other_hashes = (_hash_contents(part, cache_directory) for part in (train, other))
        result[result] = _find_shared_audio(train, hashes, other, other_hashes)
    return result


def _list_unperturbed_names(split: Split) -> list[tuple[tuple[str, int], bool]]:
    """Return each row's file stem without SPEED_AFFIX and text hash, and whether it had one."""
    stems = (
        re.subn(SPEED_AFFIX, "", Path(path).stem)
        for path in split.get_arrow_column("path").to_pylist()
    )
    pairs = zip(stems, split.get_column("text_hash").tolist(), strict=True)
    return [((stem, text_hash), count > 0) for (stem, count), text_hash in pairs]


def find_perturbed_copies(train: Split, other: Split) -> np.ndarray:
    """Mark the rows of `train` that are a clip of `other` at another speed, in another file."""
    result = _find_candidates(train, other, "text_hash")
    train = train.select(train.name, result)
    has_affix = partial(arrow.match_substring_regex, pattern=SPEED_AFFIX)
    if not any(split.map_column("path", has_affix).any() for split in (train, other)):
        return np.zeros_like(result)
    other_names = set(_list_unperturbed_names(other))
    result[result] = [
        (name, True) in other_names or (is_perturbed and (name, False) in other_names)
        for name, is_perturbed in _list_unperturbed_names(train)
    ]
    return result


def find_common_voice_rows(split: Split) -> np.ndarray:
    return split.map_column("speaker", arrow.is_valid)


def find_shared_values(train: Split, other: Split, column: str) -> np.ndarray:
    """Among Common Voice rows, mark those of `train` with a value of `column` that `other` has."""
    is_common_voice = find_common_voice_rows(train)
    if not is_common_voice.any():
        return is_common_voice
    values = other.get_arrow_column(column).filter(find_common_voice_rows(other))
    unknown = pa.scalar(0 if column == "speaker" else "")
    known_values = values.filter(arrow.not_equal(values, unknown))
    return is_common_voice & train.find_values(column, known_values)


def find_repeated_spans(split: Split) -> np.ndarray:
    """Mark each row that starts where another, unmarked one does in the same file and channel."""
    part_count = len(split) // ROWS_PER_SORT + 1  # bounds the memory; a file is in one part
    part_indices = (split.get_column("file_id") % part_count).astype(np.int16)
    result = np.zeros(len(split), bool)
    for index in range(part_count):
        mask = part_indices == index
        result[mask] = _find_repeated_starts(split.select(split.name, mask))
    return result


def _find_repeated_starts(split: Split) -> np.ndarray:
    file_ids, channels = split.get_column("file_id"), split.get_column("channel", ALL_CHANNELS)
    starts = split.get_column("offset")
    order = np.lexsort((starts, channels, file_ids))
    result = np.zeros(len(split), bool)
    result[order[1:]] = (
        (np.diff(file_ids[order]) == 0)
        & (np.diff(channels[order]) == 0)
        & (np.diff(starts[order]) < OVERLAP_TOLERANCE_SECONDS)
    )
    return result
