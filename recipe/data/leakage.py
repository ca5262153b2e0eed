"""Keep the training split disjoint from the dev and test splits."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from recipe.data import overlap
from recipe.data.config import DataConfig
from recipe.data.readers.splits import find_split, find_words
from recipe.data.split import Split, load_split
from recipe.text.normalization import Normalizer

MAX_HELD_OUT_CLIPS = 2000


def choose_held_out_rows(candidate_rows: np.ndarray, fraction: float) -> np.ndarray:
    """Return a random subset of `candidate_rows` that does not depend on the run's seed."""
    row_count = len(candidate_rows)
    held_out_count = min(math.ceil(fraction * row_count), MAX_HELD_OUT_CLIPS, row_count - 1)
    return candidate_rows[np.random.default_rng(0).permutation(row_count) < held_out_count]


def exclude_overlap(
    train: Split, other: Split, config: DataConfig, *, is_held_out: bool = False
) -> tuple[Split, bool]:
    """Return `train` without the clips that leak into `other`, and whether a leak remains.

    A rule that would exclude every usable clip is not applied, so that an overfitting test can
    use the same data for both splits.
    """
    audio_reason = f"audio that is in {other.name}"
    rules: list[tuple[Callable[[Split, Split], np.ndarray], str]] = [
        (overlap.find_shared_spans, audio_reason),
        (partial(overlap.find_copies, cache_directory=config.cache_directory), audio_reason),
        (overlap.find_perturbed_copies, audio_reason),
    ]
    # Common Voice's train.tsv is disjoint already. validated.tsv and its other lists are not.
    is_train_split = all(find_split(file.name) == "train" for file in train.manifests)
    if not (is_held_out or (train.manifests and is_train_split)):
        rules += [
            (partial(overlap.find_shared_values, column=column), f"{noun} that is in {other.name}")
            for column, noun in (("speaker", "a speaker"), ("text", "a sentence"))
        ]
    has_leak, is_unusable, is_excluded = False, train.find_unusable(), np.zeros(len(train), bool)
    masks: dict[str, np.ndarray] = {}
    for find_shared, reason in rules:
        is_shared = find_shared(train, other) & ~is_excluded
        if is_shared.any() and (is_shared | is_excluded | is_unusable).all():
            has_leak = True
        else:
            masks[reason] = is_shared | masks.get(reason, False)
            is_excluded |= is_shared
    return (train.exclude(masks) if is_excluded.any() else train), has_leak


def load_official_test_split(
    train: Split, config: DataConfig, normalizer: Normalizer
) -> Split | None:
    """Return the test.tsv beside Common Voice's validated.tsv, if `train` is read from that."""
    validated_files = (
        file for file in train.manifests if find_words(file.name) == ["validated", "tsv"]
    )
    files = [
        str(test) for file in validated_files if (test := file.with_name("test.tsv")).is_file()
    ]
    if not files or not overlap.find_common_voice_rows(train).any():
        return None
    test_config = replace(config, preset="files", test=files)
    return load_split("test", test_config, normalizer, allow_empty=True)[0]
