"""Build a tokenizer from the training transcripts and count their tokens, with caching."""

import hashlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from recipe.data.cache import ensure_cached, get_cache_path
from recipe.data.memory_map import iterate_values
from recipe.data.table import ROWS_PER_CHUNK
from recipe.errors import RecipeError
from recipe.runtime.log import log_notice
from recipe.text.tokenizer import (
    TRAINER_VERSION,
    TextStatistics,
    Tokenizer,
    TokenizerConfig,
    train_tokenizer,
)

SAMPLE_CHARACTERS = 3_000_000


class Transcripts:
    """The ascending `rows` of the text `column` of the table that is cached under `table_key`."""

    def __init__(
        self, column: pa.ChunkedArray, rows: np.ndarray, cache_directory: Path, table_key: str
    ) -> None:
        self.column, self.rows, self.cache_directory = column, rows, cache_directory
        self.cache_key = table_key, hashlib.sha1(rows.data).hexdigest()

    def _iterate_chunks(self) -> Iterator[list[str]]:
        return (part.to_pylist() for part in iterate_values(self.column, self.rows, ROWS_PER_CHUNK))

    def _compute_text_statistics(self) -> tuple[list[str], set[str], int]:
        """Return a sample of the transcripts, and the alphabet and character count of all."""
        is_in_alphabet, character_count = np.zeros(0x110000, bool), 0
        for texts in self._iterate_chunks():
            code_points = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
            is_in_alphabet[code_points] = True
            character_count += len(code_points)
        stride = character_count // SAMPLE_CHARACTERS + 1
        sample = [text for texts in self._iterate_chunks() for text in texts[::stride]]
        return sample, set(map(chr, np.flatnonzero(is_in_alphabet))), character_count

    def _load_tokenizer(self, file: Path) -> Tokenizer:
        try:
            tokenizer = Tokenizer(file.read_bytes())
            tokenizer.encode(["a"])
        except OSError as error:
            raise RecipeError(f"tokenizer.model: cannot read {file}: {error.strerror}") from None
        except (RuntimeError, ValueError):
            raise RecipeError(f"tokenizer.model: {file} is not a SentencePiece model") from None
        if "<0x80>" in tokenizer.pieces:
            raise RecipeError(f"tokenizer.model: {file} has byte pieces, which are not supported")
        texts = list(filter(None, next(self._iterate_chunks())))
        pairs = zip(texts, map(tokenizer.decode, tokenizer.encode(texts)), strict=True)
        if mismatches := [(text, decoded) for text, decoded in pairs if text != decoded]:
            text, decoded = mismatches[0]
            message = (
                f"tokenizer.model cannot encode {len(mismatches):,} of the first {len(texts):,} "
                f"transcripts, after normalisation: {text!r} becomes {decoded!r}"
            )
            if len(mismatches) > len(texts) / 2:
                raise RecipeError(message)
            log_notice(message)
        return tokenizer

    def build_tokenizer(
        self, config: TokenizerConfig, frame_count: int, has_label_context: bool
    ) -> Tokenizer:
        if config.model:
            return self._load_tokenizer(Path(config.model).expanduser())
        inputs = TRAINER_VERSION, self.cache_key, config, frame_count, has_label_context
        cache_file = get_cache_path(self.cache_directory, ".model", *inputs)

        def write_model(file: BinaryIO) -> None:
            statistics = TextStatistics(
                *self._compute_text_statistics(), frame_count, has_label_context
            )
            file.write(train_tokenizer(statistics, config).model)

        return Tokenizer(ensure_cached(cache_file, write_model).read_bytes())

    def _compute_token_counts(self, tokenizer: Tokenizer) -> np.ndarray:
        counts, start = np.empty((2, len(self.rows)), np.int32), 0
        chunk_count = -(-len(self.column) // ROWS_PER_CHUNK)
        for texts in tqdm(
            self._iterate_chunks(), "Counting tokens", chunk_count, delay=2, leave=False
        ):
            targets = tokenizer.encode(texts)
            lengths = np.fromiter(map(len, targets), int)
            token_ids = np.fromiter(chain.from_iterable(targets), int)
            row_indices = np.arange(len(targets)).repeat(lengths)
            is_repeat = (token_ids[1:] == token_ids[:-1]) & (row_indices[1:] == row_indices[:-1])
            repeat_counts = np.bincount(row_indices[1:][is_repeat], minlength=len(targets))
            counts[:, start : start + len(texts)] = lengths, repeat_counts
            start += len(texts)
        return counts

    def count_tokens(self, tokenizer: Tokenizer) -> np.ndarray:
        """Return a (2, N) array: each transcript's token count and adjacent repeat count."""
        cache_file = get_cache_path(self.cache_directory, ".npy", self.cache_key, tokenizer.model)
        return np.load(
            ensure_cached(
                cache_file, lambda file: np.save(file, self._compute_token_counts(tokenizer))
            )
        )
