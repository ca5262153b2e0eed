"""One split of a corpus: a selection of rows of a cached table."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as arrow

from recipe.data.config import DataConfig
from recipe.data.memory_map import iterate_values, map_values
from recipe.data.presets import find_entry_sources
from recipe.data.table import load_table
from recipe.errors import RecipeError
from recipe.text.normalization import STANDARD, Normalizer


@dataclass
class Split:
    """The ascending row indices `rows` of `table`, with `seconds` and `cells` for each index."""

    name: str
    table: pa.Table
    rows: np.ndarray
    seconds: np.ndarray
    cells: np.ndarray
    manifests: list[Path] = field(default_factory=list)
    excluded_counts: Counter[str] = field(default_factory=Counter)  # row counts, by reason
    # A set is one entry of data.train, data.dev or data.test, and a range of rows of `table`.
    set_names: list[str] = field(default_factory=list)
    set_ends: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, name: str, mask: np.ndarray) -> "Split":
        selection = slice(None) if mask.all() else mask  # a slice shares the arrays' memory
        rows, seconds = self.rows[selection], self.seconds[selection]
        # Zeros, as CTC has, take no memory until they are written.
        cells = self.cells[selection] if self.cells.any() else np.zeros(len(rows), self.cells.dtype)
        counts = self.excluded_counts if name == self.name else Counter[str]()
        return replace(
            self, name=name, rows=rows, seconds=seconds, cells=cells, excluded_counts=counts
        )

    def get_set_indices(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the index in `set_names` for each of `rows`, which are row indices of `table`."""
        return np.searchsorted(self.set_ends, rows, "right")

    def exclude(self, masks: dict[str, np.ndarray]) -> "Split":
        """Remove and count the rows that the disjoint `masks` mark, each for its reason."""
        counts = self.excluded_counts + Counter({key: int(masks[key].sum()) for key in masks})
        is_excluded = np.any(list(masks.values()), axis=0)
        return replace(self.select(self.name, ~is_excluded), excluded_counts=counts)

    def get_arrow_column(self, column: str) -> pa.ChunkedArray:
        """Return the values of `column` for `rows`."""
        parts = iterate_values(self.table[column], self.rows)
        chunks = [chunk for part in parts for chunk in part.chunks]
        return pa.chunked_array(chunks, self.table[column].type)

    def map_column(self, column: str, function: Callable[[Any], Any]) -> np.ndarray:
        """Apply an element-wise Arrow `function` to the values of `column` for `rows`."""
        return map_values(self.table[column], self.rows, function)

    def get_column(self, column: str, null_value: float = 0) -> np.ndarray:
        """Return the values of a numeric `column` for `rows`."""
        return self.map_column(column, lambda values: values.fill_null(null_value))

    def find_values(self, column: str, values: pa.ChunkedArray | pa.Array) -> np.ndarray:
        """Mark the rows whose `column` is one of `values`, and is not null."""
        return self.map_column(
            column, partial(arrow.is_in, value_set=values.unique(), skip_nulls=True)
        )

    def find_unusable(self) -> np.ndarray:
        return self.map_column("problem", arrow.is_valid)

    def count_blank_transcripts(self) -> int:
        is_blank = self.get_column("text_hash") == 0  # the CRC-32 of no bytes
        return int((is_blank & ~self.find_unusable()).sum())


def _name_sets(entries: list[str]) -> list[str]:
    """Return a unique name for each entry: its path below the entries' common directory."""
    paths = [Path(os.path.normpath(entry).lstrip("/")) for entry in entries]
    common_directory = os.path.commonpath([path.parent for path in paths])
    names = [str(path.relative_to(common_directory)) for path in paths]
    return [
        f"{name} ({index + 1})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def load_split(
    name: str, config: DataConfig, normalizer: Normalizer = STANDARD, *, allow_empty: bool = False
) -> tuple[Split | None, str]:
    """Return the split, if it is configured, and its table's cache key."""
    entry_sources = find_entry_sources(name, config)
    sources = list(chain.from_iterable(entry_sources))
    if not sources:
        return None, ""
    table, cache_key, metadata = load_table(sources, config.cache_directory, normalizer)
    excluded_counts = Counter(metadata.excluded_counts)
    if not (len(table) or allow_empty):
        causes = "".join(
            f"; {count:,} rows are {reason}" for reason, count in excluded_counts.items()
        )
        raise RecipeError(f"data.{name} has no utterances: {getattr(config, name)}{causes}")
    rows, cells = np.arange(len(table), dtype=np.int32), np.zeros(len(table), np.int32)
    seconds = map_values(table["seconds"], rows, lambda values: values.fill_null(0))
    seconds[map_values(table["problem"], rows, arrow.is_valid)] = 0
    seconds.clip(min=1e-3, out=seconds)
    manifests = [source.files[0] for source in sources if source.files]
    row_counts = iter(metadata.source_row_counts)
    set_ends = list(accumulate(sum(islice(row_counts, len(entry))) for entry in entry_sources))
    set_names = _name_sets(config.list_entries(name))
    split = Split(
        name, table, rows, seconds, cells, manifests, excluded_counts, set_names, set_ends
    )
    return split, cache_key
