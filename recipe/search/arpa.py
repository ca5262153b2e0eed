"""Read and write n-gram models in the ARPA format. Arrow splits and joins the text in blocks."""

import gzip
import re
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as arrow

from recipe.errors import RecipeError
from recipe.search.automaton import Array, compute_offsets, move_to_children
from recipe.search.ngram import MIN_LOG10, NgramModel, Ngrams

BLOCK_BYTES, BLOCK_ROW_COUNT = 1 << 22, 1 << 17
GZIP_MAGIC, KENLM_MAGIC = b"\x1f\x8b", b"mmap lm "
DIGEST_COMMENT = "# asr-lm vocabulary "  # before the data, where readers allow comments
SECTION_HEADER = re.compile(rb"\\(data\\|\d+-grams:|end\\)[ \t\r]*$", re.MULTILINE)
DECLARED_COUNT = re.compile(rb"ngram\s+\d+\s*=\s*(\d+)")


def _format_rows(model: NgramModel, order: int, rows: slice) -> pa.Buffer:
    ngrams, words = model.orders[order - 1], pa.array(model.words)
    word_columns, indices = [], rows
    for prefix_ngrams in reversed(model.orders[:order]):
        word_columns.append(words.take(prefix_ngrams.word_ids[indices]))
        indices = prefix_ngrams.parents[indices]
    fields = [ngrams.log10_probs[rows], arrow.binary_join_element_wise(*word_columns[::-1], " ")]
    if order < len(model.orders):
        fields.append(ngrams.log10_backoffs[rows])
    texts = (arrow.cast(field, pa.string()) for field in fields)
    lines = arrow.binary_join_element_wise(*texts, "\t")
    return arrow.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()


def write_arpa(model: NgramModel, file: BinaryIO | BufferedIOBase) -> None:
    counts = [len(ngrams.parents) for ngrams in model.orders]
    comments = [DIGEST_COMMENT + model.vocabulary_digest] if model.vocabulary_digest else []
    declarations = (f"ngram {order}={count}" for order, count in enumerate(counts, 1))
    file.write("\n".join([*comments, "\\data\\", *declarations, ""]).encode())
    for order, count in enumerate(counts, 1):
        file.write(f"\n\\{order}-grams:\n".encode())
        for start in range(0, count, BLOCK_ROW_COUNT):
            file.write(_format_rows(model, order, slice(start, start + BLOCK_ROW_COUNT)))
            file.write(b"\n")
    file.write(b"\n\\end\\\n")


class _SectionReader:
    """Splits a file at its section headers."""

    def __init__(self, file: BufferedIOBase) -> None:
        self.file, self.unread = file, b""
        self.header: str | None = None  # that ended the last section; None: the end of the file

    def read_section(self) -> Iterator[bytes]:
        """Yield blocks of whole lines, up to the next header."""
        while block := self.unread or self.file.read(BLOCK_BYTES) + self.file.readline(BLOCK_BYTES):
            headers = SECTION_HEADER.finditer(block)
            match = next((m for m in headers if _starts_line(block, m.start())), None)
            self.unread = block[match.end() :] if match else b""
            yield block[: match.start()] if match else block
            if match:
                self.header = match[0].decode().strip()
                return
        self.header = None

    def expect_header(self, header: str) -> None:
        if self.header != header:
            raise ValueError(f"expected {header}, found {self.header or 'the end of the file'}")


def _starts_line(block: bytes, offset: int) -> bool:
    return (
        not block[block.rfind(b"\n", 0, offset) + 1 : offset].decode("utf-8-sig", "replace").strip()
    )


def _parse_rows(block: bytes, order: int) -> tuple[list[pa.Array], Array, Array]:
    """Return a column for each word position, and the log10 probabilities and backoffs."""
    lines = arrow.split_pattern(pa.array([block]).cast(pa.string()), "\n").flatten()
    lines = arrow.ascii_trim_whitespace(lines)
    lines = lines.filter(arrow.not_equal(lines, ""))
    rows = arrow.ascii_split_whitespace(lines)
    offsets, fields = rows.offsets.to_numpy(), rows.flatten()
    starts, backoff_counts = offsets[:-1], np.diff(offsets) - order - 1
    if (is_invalid := (backoff_counts < 0) | (backoff_counts > 1)).any():
        raise ValueError(f"{lines[is_invalid.argmax()].as_py()!r:.80} is not a {order}-gram row")

    def parse_numbers(indices: Array) -> Array:
        numbers = fields.take(indices).cast(pa.float32()).to_numpy().clip(min=MIN_LOG10)
        if not np.isfinite(numbers).all():
            raise ValueError(f"a {order}-gram has a score that is NaN or infinite")
        return numbers

    log10_backoffs = np.zeros(len(rows), np.float32)
    log10_backoffs[backoff_counts > 0] = parse_numbers(starts[backoff_counts > 0] + order + 1)
    word_columns = [fields.take(starts + position + 1) for position in range(order)]
    return word_columns, parse_numbers(starts), log10_backoffs


def _read_unigrams(blocks: Iterator[bytes]) -> NgramModel:
    columns, log10_probs, log10_backoffs = zip(*(_parse_rows(b, 1) for b in blocks), strict=True)
    words = [word for (column,) in columns for word in column.to_pylist()]
    if len(set(words)) < len(words):
        raise ValueError("a 1-gram is listed twice")
    ids = np.arange(len(words), dtype=np.int32)
    scores = map(np.concatenate, (log10_probs, log10_backoffs))
    return NgramModel(words, [Ngrams(np.zeros_like(ids), ids, *scores)])


def _read_next_order(blocks: Iterator[bytes], model: NgramModel) -> Ngrams:
    order, words = len(model.orders) + 1, pa.array(model.words)
    parent_counts = [1, *(len(ngrams.parents) for ngrams in model.orders)]
    offsets = list(map(compute_offsets, (ngrams.parents for ngrams in model.orders), parent_counts))
    parts = []
    for block in blocks:
        columns, log10_probs, log10_backoffs = _parse_rows(block, order)
        ids = arrow.index_in(pa.concat_arrays(columns), words).fill_null(-1).to_numpy()
        ids = ids.reshape(order, -1).copy()
        parents = np.zeros(ids.shape[1], np.int32)
        for ngrams, order_offsets, word_ids in zip(model.orders, offsets, ids, strict=False):
            move_to_children(order_offsets, ngrams.word_ids, parents, word_ids)
        if (is_orphan := (parents < 0) | (ids[-1] < 0)).any():
            ngram = " ".join(column[is_orphan.argmax()].as_py() for column in columns)
            raise ValueError(f"the context or the last word of {ngram!r} has no row")
        parts.append((parents, ids[-1].copy(), log10_probs, log10_backoffs))
    ngrams = Ngrams(*map(np.concatenate, zip(*parts, strict=True)))
    keys = ngrams.parents.astype(np.int64) * len(words) + ngrams.word_ids
    rows = keys.argsort(kind="stable")
    return Ngrams(*(column[rows] for column in ngrams))


def _read_model(file: BufferedIOBase, max_word_count: int) -> NgramModel:
    reader = _SectionReader(file)
    preamble = next(sections := reader.read_section(), b"")
    if preamble.startswith(KENLM_MAGIC):
        raise ValueError("it is a KenLM binary. Pass the ARPA file that it was built from")
    if next(sections, None) is not None or reader.header != "\\data\\":
        raise ValueError("it does not start with an ARPA \\data\\ section in UTF-8")
    counts = list(map(int, DECLARED_COUNT.findall(b"".join(reader.read_section()))))
    if not counts:
        raise ValueError("the \\data\\ section has no n-gram counts")
    if counts[0] > max_word_count:
        raise ValueError(
            f"it has {counts[0]:,} words, far more than the checkpoint has tokens. Search needs a "
            "model over tokens, not words: train one with asr-lm"
        )
    for order, count in enumerate(counts, 1):
        reader.expect_header(f"\\{order}-grams:")
        if order == 1:
            model = _read_unigrams(reader.read_section())
        else:
            model.orders.append(_read_next_order(reader.read_section(), model))
        if (row_count := len(model.orders[-1].parents)) != count:
            raise ValueError(f"it has {row_count:,} of {count:,} declared {order}-grams")
    reader.expect_header("\\end\\")
    digest = re.search(rf"{DIGEST_COMMENT}(\w+)", preamble.decode(errors="replace"))
    return model._replace(vocabulary_digest=digest[1] if digest else None)


def read_arpa(path: Path, max_word_count: int) -> NgramModel:
    """Read a plain or gzipped file. `max_word_count` rejects a word-level model before its rows."""
    try:
        with path.open("rb") as file:
            is_compressed = file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)
            return _read_model(gzip.open(file) if is_compressed else file, max_word_count)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RecipeError(f"cannot read the language model {path}: {cause}") from None
