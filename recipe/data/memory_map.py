"""Read memory-mapped columns without keeping their pages in the process's resident memory."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from weakref import WeakSet

import numpy as np
import pyarrow as pa

ROWS_PER_WINDOW = 1 << 17
MIN_RELEASED_BYTES = 32 << 20  # a smaller file stays resident
_large_mappings: WeakSet[mmap.mmap] = WeakSet()


def map_file(path: Path) -> pa.Buffer:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(mapping) >= MIN_RELEASED_BYTES:
        _large_mappings.add(mapping)
    return pa.py_buffer(mapping)


def release_mapped_pages() -> None:
    """The pages stay in the page cache, and the next read maps them again."""
    for mapping in _large_mappings:
        mapping.madvise(mmap.MADV_DONTNEED)


def iterate_values(
    column: pa.ChunkedArray, rows: np.ndarray, window_size: int = ROWS_PER_WINDOW
) -> Iterator[pa.ChunkedArray]:
    """Yield the values at the ascending `rows`, for `window_size` rows of `column` at a time."""
    bounds = np.searchsorted(
        rows, np.arange(window_size, len(column), window_size, dtype=rows.dtype)
    )
    for window_rows in filter(len, np.split(rows, bounds)):
        values = column[window_rows[0] : window_rows[-1] + 1]
        if len(window_rows) < len(values):  # Arrow's `take` would concatenate the chunks
            mask = np.zeros(len(values), bool)
            mask[window_rows - window_rows[0]] = True
            values = values.filter(mask)
        yield values
        release_mapped_pages()


def map_values(
    column: pa.ChunkedArray,
    rows: np.ndarray,
    function: Callable[[pa.ChunkedArray], pa.ChunkedArray],
) -> np.ndarray:
    """Return the results of the element-wise `function` for the values at the ascending `rows`."""
    results = np.empty(len(rows), function(column[:0]).to_numpy().dtype)
    start = 0
    for values in iterate_values(column, rows):
        results[start : start + len(values)] = function(values).to_numpy()
        start += len(values)
    return results
