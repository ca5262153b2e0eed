"""Resolve each entry of data.train, data.dev or data.test to sources, for each `data.preset`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from recipe.data.cache import get_cache_path
from recipe.data.config import DataConfig
from recipe.data.download import download_archive
from recipe.data.readers import SPONTANEOUS_SPEECH_PREFIX, find_sources
from recipe.data.readers.hugging_face import read_hub
from recipe.data.readers.lhotse import find_pair
from recipe.data.readers.utterance import Rows, Source, Utterance
from recipe.errors import RecipeError
from recipe.runtime.log import log_notice_once

DEMO_DIRECTORY = Path(__file__).parent / "demo"
LIBRISPEECH_SPLITS = (
    "train-clean-100 train-clean-360 train-other-500 dev-clean dev-other test-clean test-other"
).split()
# AN4 has no dev set. These speakers of its training set, 78 utterances, serve as one.
AN4_DEV_SPEAKERS = {"ffmm", "fsaf2", "mcsc", "mjbh", "mmdg", "msjm"}


def _find_file_sources(entry: str, split: str, config: DataConfig) -> list[Source]:
    root = DEMO_DIRECTORY if config.synthetic_demo else config.root_directory
    return find_sources(root / Path(entry).expanduser(), split, config.columns, root)


def _download_to_cache(url: str, label: str, config: DataConfig) -> Path:
    return download_archive(
        url, get_cache_path(config.cache_directory / "downloads", f"-{label}", url)
    )


def _find_librispeech_sources(entry: str, split: str, config: DataConfig) -> list[Source]:
    if config.root:
        root = config.root_directory
    elif entry in LIBRISPEECH_SPLITS:
        root = _download_to_cache(f"{str(config.url).rstrip('/')}/{entry}.tar.gz", entry, config)
    else:
        raise RecipeError(f"data.{split}: {entry!r} is not one of {', '.join(LIBRISPEECH_SPLITS)}")
    root = root / "LibriSpeech" if (root / "LibriSpeech").is_dir() else root
    if not (root / entry).exists():
        available_splits = ", ".join(name for name in LIBRISPEECH_SPLITS if (root / name).is_dir())
        raise RecipeError(
            f"data.{split}: {root} has no {entry}; it has {available_splits or 'no split'}"
        )
    return find_sources(root / entry, split, config.columns, root)


def _find_an4_sources(entry: str, split: str, config: DataConfig) -> list[Source]:
    if entry not in ("train", "dev", "test"):
        return _find_file_sources(entry, split, config)
    root = (
        config.root_directory if config.root else _download_to_cache(str(config.url), "an4", config)
    )
    fileids_path = f"etc/an4_{'test' if entry == 'test' else 'train'}.fileids"
    file = [*root.glob(fileids_path), *root.glob(f"*/{fileids_path}"), root / fileids_path][0]
    (unfiltered_source,) = find_sources(file, split, config.columns, root)

    def read_rows() -> Rows:
        for utterance in unfiltered_source.read():
            assert isinstance(utterance, Utterance)
            if (Path(utterance.path).parent.name in AN4_DEV_SPEAKERS) == (entry == "dev"):
                yield utterance

    # A trimmed copy may lack the dev speakers.
    return [Source(read_rows, unfiltered_source.files, entry)] if next(read_rows(), None) else []


def _find_common_voice_sources(entry: str, split: str, config: DataConfig) -> list[Source]:
    if not config.root:
        raise RecipeError("data=common_voice needs data.root: a language directory with clips/")
    root = config.root_directory
    if entry in ("train", "dev", "test") and any(root.glob(f"{SPONTANEOUS_SPEECH_PREFIX}*.tsv")):
        return find_sources(root, entry, config.columns, root)
    if not (root / "clips").is_dir():
        raise RecipeError(f"{root} has no clips/: set data.root to a language directory")
    if entry == split and not (root / f"{entry}.tsv").exists():
        if split != "train":
            log_notice_once(f"{root} has no {entry}.tsv")
            return []
        log_notice_once(f"{root} has no train.tsv, so training reads validated.tsv")
        entry = "validated"
    return _find_file_sources(entry if "." in entry else f"{entry}.tsv", split, config)


def _find_hub_sources(entry: str, split: str, config: DataConfig) -> list[Source]:
    if not config.name:
        raise RecipeError("data=hub needs data.name, such as data.name=openslr/librispeech_asr")
    local_path = Path(config.name).expanduser().resolve()
    name = str(local_path) if local_path.is_dir() else config.name
    files = sorted(filter(Path.is_file, local_path.rglob("*"))) if local_path.is_dir() else []
    settings = (name, config.subset, config.revision, entry, config.columns)
    return [Source(partial(read_hub, *settings), files, settings)]


PRESETS: dict[str, Callable[[str, str, DataConfig], list[Source]]] = {
    "files": _find_file_sources,
    "librispeech": _find_librispeech_sources,
    "an4": _find_an4_sources,
    "common_voice": _find_common_voice_sources,
    "hub": _find_hub_sources,
}


def find_entry_sources(split: str, config: DataConfig) -> list[list[Source]]:
    """Return the sources of each entry of `split`."""
    if config.preset not in PRESETS:
        raise RecipeError(f"data.preset must be one of {', '.join(PRESETS)}, got {config.preset!r}")
    entry_sources: list[list[Source]] = []
    listed_pairs = set()
    for entry in config.list_entries(split):
        entry_sources.append([])
        for source in PRESETS[config.preset](entry, split, config):
            # The two manifests of a Lhotse pair are one source, also when both are listed.
            pair = find_pair(source.files[0]) if source.files else None
            if not (pair and pair in listed_pairs):
                entry_sources[-1].append(source)
            listed_pairs.add(pair)
    return entry_sources
