"""Recognise sharded corpora by their file names, and pair each manifest with its tar files."""

import os
import re
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from recipe.data.readers.columns import DEFAULT_NAMES
from recipe.data.readers.json_objects import read_objects
from recipe.data.readers.splits import select_split
from recipe.data.readers.tar_index import COMPRESSED_SUFFIXES
from recipe.data.readers.tarred_manifests import read_nemo, read_shar
from recipe.data.readers.utterance import Columns, Source
from recipe.data.readers.webdataset import read_webdataset
from recipe.runtime.path_patterns import get_natural_sort_key

SHAR_FILE = re.compile(r"(?P<field>[^.]+)(?P<number>\.\d+)?\.(tar|jsonl|jsonl\.gz)")
SHARD_LIST_HEAD_BYTES = 4096
NEMO_SHARD = re.compile(r"audio_(\d+)\.tar")
NEMO_MANIFEST = re.compile(r"tarred_audio_manifest(_version_\d+)?\.json")
NEMO_SHARD_MANIFEST = re.compile(r"manifest_(\d+)\.json")
NEMO_MANIFEST_DIRECTORY = "sharded_manifests"


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", *COMPRESSED_SUFFIXES)) and not name.startswith(".")


def is_shard_list(file: Path) -> bool:
    """Return whether `file` is JSON with tar files and no transcripts: a WebDataset's index."""
    if file.suffix != ".json" or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        head = stream.read(SHARD_LIST_HEAD_BYTES).decode(errors="replace").lower()
    return '.tar"' in head and not any(f'"{name}"' in head for name in DEFAULT_NAMES["text"])


def find_nemo_manifest(names: Iterable[str]) -> str | None:
    """Return the latest version, which repeats the rows of the earlier ones."""
    return max(filter(NEMO_MANIFEST.fullmatch, names), key=get_natural_sort_key, default=None)


def _find_shar_pair(file: Path) -> tuple[Path, Path] | None:
    """Return the cuts and the recording tar of the Shar shard that `file` is a field of."""
    match = SHAR_FILE.fullmatch(file.name)
    if not match or not (match["number"] or match["field"] in ("cuts", "recording")):
        return None
    number = match["number"] or ""
    shard = file.with_name(f"recording{number}.tar")
    candidates = (file.with_name(f"cuts{number}.jsonl{suffix}") for suffix in (".gz", ""))
    cuts = next(filter(Path.is_file, candidates), None)
    return (cuts, shard) if cuts and shard.is_file() else None


class ShardFinder:
    """Collects the files of one entry that belong to shards, and creates their sources."""

    def __init__(self) -> None:
        self.shar_pairs: dict[tuple[Path, Path], None] = {}
        self.webdataset_shards: list[Path] = []
        self.nemo_manifests: dict[Path, dict[int, Path]] = {}  # named, with the shards beside them
        self.nemo_subsets: dict[Path, dict[int, Path]] = {}  # the manifests of named shards
        self._list_nemo_files = cache(self._list_nemo_files)  # type: ignore[method-assign]

    def _list_nemo_files(self, directory: Path) -> tuple[str | None, dict[int, Path]]:
        """Return the name of the whole manifest in `directory`, and the shards by id."""
        names = os.listdir(directory) if os.access(directory, os.R_OK) else []
        matches = filter(None, map(NEMO_SHARD.fullmatch, names))
        shards = dict(sorted((int(match[1]), directory / match[0]) for match in matches))
        return find_nemo_manifest(names), shards

    def _add_nemo_shard(self, file: Path) -> bool:
        if not (match := NEMO_SHARD.fullmatch(file.name)):
            return False
        shard_id, whole_name = int(match[1]), self._list_nemo_files(file.parent)[0]
        manifest = file.parent / NEMO_MANIFEST_DIRECTORY / f"manifest_{shard_id}.json"
        if whole_name:
            manifest = file.with_name(whole_name)
        if manifest.is_file():
            self.nemo_subsets.setdefault(manifest, {})[shard_id] = file
        return manifest.is_file()

    def _add_nemo_manifest(self, file: Path) -> bool:
        if ".json" not in file.name:
            return False
        shards = (
            self._list_nemo_files(file.parent)[1] or self._list_nemo_files(file.parent.parent)[1]
        )
        if not (shards and "shard_id" in next(read_objects(file), (0, {}))[1]):
            return False
        if file.parent.name == NEMO_MANIFEST_DIRECTORY and (
            match := NEMO_SHARD_MANIFEST.fullmatch(file.name)
        ):
            shard_id = int(match[1])
            shards = {shard_id: shards[shard_id]} if shard_id in shards else {}
        self.nemo_manifests[file] = shards
        return True

    def add_file(self, file: Path) -> bool:
        """Return whether `file` is a shard, or a manifest of shards."""
        if pair := _find_shar_pair(file):
            self.shar_pairs[pair] = None
            return True
        if not is_tar(file.name):
            return self._add_nemo_manifest(file)
        if not self._add_nemo_shard(file):
            self.webdataset_shards.append(file)
        return True

    def create_sources(self, split: str, columns: Columns) -> list[Source]:
        sources = [
            Source(partial(read_shar, *pair, columns), list(pair), columns)
            for pair in self.shar_pairs
        ]
        for manifest, shards in (self.nemo_subsets | self.nemo_manifests).items():
            is_subset = manifest not in self.nemo_manifests
            read = partial(read_nemo, manifest, shards, is_subset, columns)
            files, settings = [manifest, *shards.values()], (columns, split, is_subset)
            sources.append(Source(partial(select_split, read, split, manifest), files, settings))
        if files := self.webdataset_shards:
            sources.append(Source(partial(read_webdataset, files, columns), files, columns))
        return sources
