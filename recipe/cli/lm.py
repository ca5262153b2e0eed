"""The `asr-lm` command."""

import gzip
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from recipe.cli.arguments import CommandParser
from recipe.cli.console import translate_command_errors
from recipe.cli.output_paths import reject_existing_paths, reject_input_paths
from recipe.errors import RecipeError
from recipe.runtime.files import atomic_write

GZIP_LEVEL = 3  # several times faster than the default of 9


def _find_manifest(path: Path) -> Path:
    """Replace a Kaldi or Sphinx transcript file, whose lines have ids, by its corpus's manifest."""
    if path.name == "text" and path.with_name("wav.scp").exists():
        return path.with_name("wav.scp")
    if path.suffix == ".transcription" and path.with_suffix(".fileids").exists():
        return path.with_suffix(".fileids")
    return path


def _read_sentences(path: Path, options: Namespace) -> Iterator[str]:
    """Yield the transcripts of a corpus's training split, or the lines of a text file."""
    from recipe.data.readers import READERS, find_sources
    from recipe.data.readers.parsing import read_lines
    from recipe.data.readers.utterance import Columns, Utterance

    name = path.name.lower().removesuffix(".gz")
    if path.is_dir() or name.endswith((*READERS, ".tar")):
        columns = Columns(audio=options.audio_column, text=options.text_column)
        sources = find_sources(path, "train", columns, Path.cwd())
        rows = chain.from_iterable(source.read() for source in sources)
        texts = (row.text for row in rows if isinstance(row, Utterance))
        try:
            return chain([next(texts, "")], texts)
        except RecipeError:  # a .txt file is a manifest only if it has a header
            if path.is_dir() or not name.endswith(".txt") or name.endswith(".trans.txt"):
                raise
    return (line for _, line in read_lines(path))


def _train_model(options: Namespace) -> None:
    from recipe.checkpoint.format import load_model
    from recipe.search.arpa import write_arpa
    from recipe.search.language_model import train_language_model

    output, paths = options.output, list(map(_find_manifest, options.text))
    for path in paths:
        if not path.exists():
            raise RecipeError(f"no such file or directory: {path}")
    if output.is_dir():
        raise RecipeError(f"--output must be a file, got the directory {output}")
    reject_input_paths([output], [options.checkpoint, *options.text, *paths], "--output")
    reject_existing_paths([output], options)
    tokenizer = load_model(options.checkpoint).tokenizer
    sentences = chain.from_iterable(_read_sentences(path, options) for path in paths)
    model = train_language_model(sentences, tokenizer, options.order)
    output.parent.mkdir(parents=True, exist_ok=True)
    is_compressed = output.suffix.lower() == ".gz"
    with atomic_write(output) as file:
        with (
            gzip.GzipFile("", "wb", GZIP_LEVEL, file, 0) if is_compressed else nullcontext(file)
        ) as stream:
            write_arpa(model, stream)
        reject_existing_paths([output], options)  # it may have been created in the meantime
    ngram_count = sum(len(ngrams.parents) for ngrams in model.orders)
    print(f"{output}: order {len(model.orders)}, {ngram_count:,} n-grams")


def main() -> None:
    parser = CommandParser(
        description="Train a Kneser-Ney n-gram model over a checkpoint's tokens, for --lm."
    )
    add = parser.add_argument
    add("checkpoint", type=Path)
    add("text", nargs="+", type=Path, help="text with a sentence to a line, manifests or corpora")
    add("-o", "--output", type=Path, required=True, help="the ARPA file; .gz compresses it")
    add("--order", type=int, help="default: chosen from the vocabulary and the amount of text")
    add("--text-column", help="in a manifest; default: as in training")
    add("--audio-column", help="in a manifest; default: as in training")
    parser.add_overwrite_option()
    options = parser.parse_intermixed_args()
    with translate_command_errors():
        _train_model(options)
