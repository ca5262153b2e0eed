"""Prepare a run's splits and tokenizer, and select the training clips to skip."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as arrow
import torch

from recipe.data.cache import ensure_cached, get_cache_path
from recipe.data.config import DataConfig
from recipe.data.leakage import choose_held_out_rows, exclude_overlap, load_official_test_split
from recipe.data.memory_map import ROWS_PER_WINDOW, iterate_values
from recipe.data.overlap import find_repeated_spans, find_shared_spans
from recipe.data.readers.utterance import DAMAGED_SHARD
from recipe.data.spans import DURATION_TOLERANCE_SECONDS
from recipe.data.split import Split, load_split
from recipe.data.transcripts import Transcripts
from recipe.errors import RecipeError
from recipe.heads import get_head_class
from recipe.heads.base import Head
from recipe.model.config import ModelConfig
from recipe.text.normalization import STANDARD, Normalizer
from recipe.text.tokenizer import Tokenizer, TokenizerConfig

# Evaluation during training does not chunk a clip, so its memory is quadratic in the duration.
MAX_EVALUATION_SECONDS = 300
DURATION_SAMPLE_SIZE = 256
TOO_SHORT_REASON = "too short for its transcript"


class SkippedUtterance(NamedTuple):
    split: str
    row: int
    path: str
    reason: str


@dataclass
class CorpusState:
    """The split state that `last.ckpt` stores, so that a resumed run has the same splits."""

    held_out_rows: list[int] | None = None  # of the training table; None: not chosen yet
    is_legacy: bool = False  # the run was started by version 0.1.0, and keeps its reading rules
    sampled_seconds: list[float] = field(default_factory=list)  # of training rows; NaN: unusable

    def has_other_audio(self, other: "CorpusState") -> bool:
        """Return whether most clips have changed in duration. A few may have been repaired."""
        pairs = zip(self.sampled_seconds, other.sampled_seconds, strict=False)
        changed_count = sum(abs(a - b) > DURATION_TOLERANCE_SECONDS for a, b in pairs)
        return changed_count > max(len(self.sampled_seconds) / 2, 1)


@dataclass
class Corpus:
    train: Split
    dev: Split | None
    test: Split | None
    tokenizer: Tokenizer
    skipped: list[SkippedUtterance]
    dev_is_held_out: bool
    state: CorpusState = field(default_factory=CorpusState)
    leaking_splits: list[str] = field(default_factory=list)  # those that overlap `train`
    weights: list[float] | None = None  # of the sets of `train`

    def compute_fingerprint(self) -> str:
        """Hash the transcripts of train and dev. Audio may move, go missing or be repaired."""
        digest = hashlib.sha1()
        for split in filter(None, (self.train, None if self.dev_is_held_out else self.dev)):
            rows = np.arange(len(split.table), dtype=np.int32)
            for hashes in iterate_values(split.table["text_hash"], rows):
                digest.update(hashes.to_numpy().tobytes())
            for texts in iterate_values(split.table["text"], rows):
                digest.update(arrow.binary_length(texts).to_numpy().tobytes())
        return digest.hexdigest()


def load_splits(
    config: DataConfig, normalizer: Normalizer, *, is_legacy: bool
) -> tuple[Split, Split | None, Split | None, str]:
    """Return the train, dev and test splits, and the cache key of the train table."""
    if is_legacy:
        config = config.with_legacy_columns()
    (train, cache_key), (dev, _), (test, _) = (
        load_split(name, config, normalizer) for name in ("train", "dev", "test")
    )
    if train is None:
        raise RecipeError("data.train is not set: expected a manifest or a corpus directory")
    if is_legacy and config.preset == "common_voice":
        for other in filter(None, (dev, test)):
            if not (is_shared := find_shared_spans(train, other)).all():
                train = train.exclude({f"audio that is in {other.name}": is_shared})
    return train, dev, test, cache_key


def _check_evaluation_length(split: Split, config: DataConfig) -> None:
    max_seconds = max(MAX_EVALUATION_SECONDS, config.max_clip_seconds)
    if split.seconds.max() > max_seconds:
        path = split.table["path"][int(split.seconds.argmax())]
        raise RecipeError(
            f"data.{split.name} has a clip of over {max_seconds:g} seconds, the limit for "
            f"evaluation during training: {path}. Cut it into segments, or use asr-evaluate"
        )


def _check_evaluation_audio(split: Split) -> None:
    if split.find_unusable().all():
        raise RecipeError(
            f"all {len(split):,} clips of data.{split.name} are unusable, such as "
            f"{split.table['path'][0]}: {split.table['problem'][0]}"
        )


def _skip_rows(
    train: Split, mask: np.ndarray, reason: str | None
) -> tuple[Split, list[SkippedUtterance]]:
    """Remove the rows in `mask`. If `reason` is None, each row's `problem` is its reason."""
    removed = train.select("train", mask)
    paths, problems = (removed.get_arrow_column(name).to_pylist() for name in ("path", "problem"))
    skipped = [
        SkippedUtterance("train", row, path, reason or problem)
        for row, path, problem in zip(removed.rows.tolist(), paths, problems, strict=True)
    ]
    return train.select("train", ~mask), skipped


def check_skipped_fraction(
    skipped: list[SkippedUtterance], clip_count: int, max_fraction: float
) -> None:
    if len(skipped) > max_fraction * clip_count or len(skipped) == clip_count:
        ((reason, _),) = Counter(skip.reason for skip in skipped).most_common(1)
        example_path = next(skip.path for skip in skipped if skip.reason == reason)
        count_text = (
            f"all {clip_count}" if len(skipped) == clip_count else f"{len(skipped)} of {clip_count}"
        )
        limit_text = (
            "" if len(skipped) == clip_count else f", over data.max_skipped_share={max_fraction}"
        )
        raise RecipeError(
            f"{count_text} training clips are unusable{limit_text}. "
            f"The most common cause: {reason} ({example_path})"
        )


def _sample_durations(train: Split) -> list[float]:
    is_sampled = np.zeros(len(train.table), bool)
    is_sampled[:: len(is_sampled) // DURATION_SAMPLE_SIZE + 1] = True
    sample = train.select("train", is_sampled[train.rows])
    return np.where(sample.find_unusable(), np.nan, sample.get_column("seconds")).tolist()


def _choose_dev_rows(train: Split, config: DataConfig, table_key: str) -> list[int]:
    candidates = train.select("train", train.seconds <= config.max_clip_seconds)

    def write_rows(file: BinaryIO) -> None:
        distinct_rows = candidates.rows[~find_repeated_spans(candidates)]
        np.save(file, choose_held_out_rows(distinct_rows, config.dev_share))

    inputs = table_key, hashlib.sha1(candidates.rows.data).hexdigest(), config.dev_share
    cache_file = get_cache_path(config.cache_directory, ".npy", *inputs)
    return np.load(ensure_cached(cache_file, write_rows)).tolist()


def _list_windows(split: Split) -> list[slice]:
    """Computing by windows bounds the memory of intermediate arrays."""
    starts = range(0, len(split), ROWS_PER_WINDOW)
    return [slice(start, start + ROWS_PER_WINDOW) for start in starts]


def count_frames(split: Split, model: ModelConfig) -> torch.Tensor:
    frame_counts = torch.empty(len(split), dtype=torch.int32)
    for window in _list_windows(split):
        sample_counts = torch.tensor(split.seconds[window] * model.features.sample_rate).long()
        frame_counts[window] = model.count_encoder_frames(sample_counts)
    return frame_counts


def _measure_targets(
    train: Split, head: type[Head], frame_counts: torch.Tensor, token_counts: np.ndarray
) -> np.ndarray:
    """Set `train.cells`, and mark the rows that have too few frames for their tokens."""
    is_too_short = np.empty(len(train), bool)
    for window in _list_windows(train):
        frames = frame_counts[window].long()
        tokens, repeats = torch.from_numpy(token_counts[:, window]).long()
        if (cells := head.count_joint_cells(frames, tokens).numpy()).any():
            train.cells[window] = cells.clip(max=np.iinfo(train.cells.dtype).max)
        is_too_short[window] = (frames < head.count_min_frames(tokens, repeats)).numpy()
    return is_too_short


def prepare_corpus(
    config: DataConfig,
    model: ModelConfig,
    tokenizer_config: TokenizerConfig,
    tokenizer: Tokenizer | None,
    normalizer: Normalizer | None = None,
    state: CorpusState | None = None,
) -> Corpus:
    """Load the splits, and read or train a tokenizer unless one is given.

    `normalizer` defaults to that of `tokenizer`. A resumed run passes its stored `state`.
    """
    normalizer = normalizer or (tokenizer.normalizer if tokenizer else STANDARD)
    state = replace(state or CorpusState())
    train, dev, test, cache_key = load_splits(config, normalizer, is_legacy=state.is_legacy)
    dev_is_held_out, leaking_splits = dev is None, []
    state.sampled_seconds = _sample_durations(train)

    def exclude_leaks(other: Split) -> Split:
        disjoint, has_leak = exclude_overlap(
            train, other, config, is_held_out=dev_is_held_out and other.name == "dev"
        )
        if has_leak or (state.is_legacy and len(disjoint) < len(train)):
            leaking_splits.append(other.name)
        return train if state.is_legacy else disjoint

    for split in filter(None, (dev, test)):
        _check_evaluation_length(split, config)
        if not state.is_legacy:
            _check_evaluation_audio(split)
        train = exclude_leaks(split)
    if test is None and (official_test := load_official_test_split(train, config, normalizer)):
        train = exclude_leaks(official_test)

    # These do not count against `max_skipped_share`: the shard's notice has reported them.
    is_lost = train.find_values("problem", pa.array([DAMAGED_SHARD]))
    train = train if is_lost.all() else train.exclude({DAMAGED_SHARD: is_lost})
    train, skipped = _skip_rows(train, train.find_unusable(), None)
    if dev_is_held_out:
        if state.held_out_rows is None:
            state.held_out_rows = _choose_dev_rows(train, config, cache_key)
        is_held_out = np.isin(train.rows, state.held_out_rows)
        train, dev = train.select("train", ~is_held_out), train.select("dev", is_held_out) or None
        if train and dev:
            train = exclude_leaks(dev)
    reason = f"longer than data.max_clip_seconds={config.max_clip_seconds:g}"
    train, long_clips = _skip_rows(train, train.seconds > config.max_clip_seconds, reason)
    skipped += long_clips
    if not train:
        check_skipped_fraction(skipped, len(skipped), config.max_skipped_share)

    pa.default_memory_pool().release_unused()  # the overlap checks' temporary columns
    frame_counts = count_frames(train, model)
    transcripts = Transcripts(train.table["text"], train.rows, config.cache_directory, cache_key)
    head = get_head_class(model.loss)
    tokenizer = tokenizer or transcripts.build_tokenizer(
        tokenizer_config, int(frame_counts.sum()), head.has_label_context
    )
    tokenizer = Tokenizer(tokenizer.model, normalizer)
    is_too_short = _measure_targets(train, head, frame_counts, transcripts.count_tokens(tokenizer))
    train, short_clips = _skip_rows(train, is_too_short, TOO_SHORT_REASON)
    skipped += short_clips
    weights = config.weights
    return Corpus(
        train, dev, test, tokenizer, skipped, dev_is_held_out, state, leaking_splits, weights
    )
