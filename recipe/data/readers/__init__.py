"""Recognise the corpus at a path. Each layout has a reader that yields utterances."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from recipe.data.readers import kaldi, lhotse
from recipe.data.readers.delimited import CLIP_DURATIONS, read_delimited
from recipe.data.readers.hugging_face import read_parquet
from recipe.data.readers.json_rows import read_json
from recipe.data.readers.librispeech_sphinx import read_librispeech, read_sphinx
from recipe.data.readers.shards import ShardFinder, find_nemo_manifest, is_shard_list, is_tar
from recipe.data.readers.splits import SPLIT_WORDS, find_split, find_words, select_split
from recipe.data.readers.utterance import Columns, Rows, Source
from recipe.errors import RecipeError
from recipe.runtime.log import log_notice_once
from recipe.runtime.path_patterns import expand_path, get_natural_sort_key

Reader = Callable[[Path, Columns, Path], Rows]

# File name suffix: its reader, and the sidecar files that the reader also opens.
READERS: dict[str, tuple[Reader, tuple[str, ...]]] = {
    ".scp": (kaldi.read_kaldi, kaldi.FILES[1:]),
    ".trans.txt": (read_librispeech, ()),
    ".fileids": (read_sphinx, ("{stem}.transcription",)),
    ".parquet": (read_parquet, ()),
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".manifest"), (read_json, ())),
    **dict.fromkeys((".csv", ".tsv", ".txt"), (read_delimited, (CLIP_DURATIONS,))),
}
DIRECTORY_MANIFESTS = {"wav.scp", "metadata.csv", "metadata.jsonl", "metadata.parquet"}
# In a directory, a manifest has one of these suffixes, or one of these words in its name.
MANIFEST_SUFFIXES = (".trans.txt", ".fileids", ".parquet")
MANIFEST_WORDS = {"cuts", "manifest", "validated", *SPLIT_WORDS}
NOT_MANIFEST_WORDS = {"recordings", "supervisions", "sentences"}
SPONTANEOUS_SPEECH_PREFIX = "ss-corpus-"  # Common Voice's


def _match_suffix(name: str) -> str | None:
    return next(filter(name.lower().removesuffix(".gz").endswith, READERS), None)


def _is_manifest(name: str) -> bool:
    suffix = _match_suffix(name)
    if suffix in (None, ".txt", ".scp") or name.startswith("."):
        return False
    if suffix in MANIFEST_SUFFIXES or name.startswith(SPONTANEOUS_SPEECH_PREFIX):
        return True
    words = set(find_words(name))
    return bool(words & MANIFEST_WORDS and not words & NOT_MANIFEST_WORDS)


def _select_manifests(directory: str, names: list[str]) -> list[str]:
    if nemo_manifest := find_nemo_manifest(names):
        return [nemo_manifest]
    if any(map(is_tar, names)):
        names = [name for name in names if not is_shard_list(Path(directory, name))]
    supervisions = (name for name in sorted(names) if "supervisions" in name)
    return (
        sorted(DIRECTORY_MANIFESTS.intersection(names))[-1:]
        or sorted(filter(_is_manifest, names))
        or [name for name in supervisions if lhotse.find_pair(Path(directory, name))]
    )


def _find_manifests(root: Path) -> list[Path]:
    """Return the manifests under `root`, or if there are none its tar files.

    The search does not descend below a manifest.
    """
    files: list[Path] = []
    tar_files: list[Path] = []
    visited_paths = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited_paths:  # links can form a loop
            names = subdirectories[:] = []
        visited_paths.add(real_path)
        manifests = _select_manifests(directory, names)
        files += [Path(directory, name) for name in manifests]
        tar_files += [Path(directory, name) for name in filter(is_tar, names)]
        subdirectories[:] = (
            [] if manifests else sorted(name for name in subdirectories if not name.startswith("."))
        )
    shards = [file for file in tar_files if file.suffix.lower() == ".tar"]
    return files or sorted(shards or tar_files, key=get_natural_sort_key)


def _find_split_manifests(directory: Path, split: str) -> list[Path]:
    """Return the manifests in `directory` whose relative path names `split`; see `find_split`."""
    manifests_by_split: dict[str | None, list[Path]] = {}
    for file in _find_manifests(directory):
        manifests_by_split.setdefault(find_split(str(file.relative_to(directory))), []).append(file)
    if not manifests_by_split:
        raise RecipeError(f"found no manifest or known corpus layout in {directory}")
    if split in manifests_by_split:
        files = manifests_by_split[split]
    elif len(manifests_by_split) == 1:
        ((other_split, files),) = manifests_by_split.items()
        if other_split:
            log_notice_once(
                f"{directory} has no {split} split, so data.{split} reads its {other_split} split"
            )
    else:
        raise RecipeError(f"{directory} has no {split} split: set data.{split} to a path inside it")
    if len({_match_suffix(file.name) for file in files}) > 1:
        examples = ", ".join({_match_suffix(file.name): str(file) for file in files}.values())
        raise RecipeError(f"{directory} has several kinds of manifest; name one: {examples}")
    return files


def _create_source(file: Path, split: str, columns: Columns, root: Path) -> Source:
    if (suffix := _match_suffix(file.name)) is None:
        raise RecipeError(
            f"{file} is not a manifest: expected a name that ends in {', '.join(READERS)} or .tar"
        )
    if pair := lhotse.find_pair(file):
        return Source(partial(lhotse.read_pair, *pair, columns, root), list(pair), (columns, root))
    reader, sidecar_names = READERS[suffix]
    sidecar_files = [file.with_name(name.format(stem=file.stem)) for name in sidecar_names]
    read = partial(select_split, partial(reader, file, columns, root), split, file)
    return Source(read, [file, *sidecar_files], (columns, root, split))


def find_sources(path: Path, split: str, columns: Columns, root: Path) -> list[Source]:
    """Return the sources of a file, of `split` in a directory, or of what a pattern matches."""
    files = []
    matches = expand_path(path, f"data.{split}")
    has_shards = any(is_tar(match.name) for match in matches)
    for match in matches:
        if has_shards and not is_tar(match.name):  # shards find their manifests themselves
            continue
        if match.is_dir():
            files += _find_split_manifests(match.resolve(), split)
        else:  # a manifest that is a link, as in the Hub's cache, has its audio beside the link
            files.append(match.parent.resolve() / match.name)
    shards = ShardFinder()
    manifests = [file for file in dict.fromkeys(files) if not shards.add_file(file)]
    sources = [_create_source(file, split, columns, root) for file in manifests]
    return sources + shards.create_sources(split, columns)
