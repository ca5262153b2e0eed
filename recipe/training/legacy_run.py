"""Recover the corpus state of a run that version 0.1.0 started, which stored only a hash of it."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from recipe.data.corpus import TOO_SHORT_REASON, CorpusState, count_frames, load_splits
from recipe.data.leakage import choose_held_out_rows
from recipe.data.split import Split
from recipe.data.transcripts import Transcripts
from recipe.heads import get_head_class
from recipe.text.tokenizer import Tokenizer, TokenizerConfig
from recipe.training.callbacks.skipped_utterances import SKIPPED
from recipe.training.config import TrainConfig

DATA_SIGNATURE = re.compile(r"([\d,]+) train and ([\d,]+) dev utterances \(hash (\w+)\)")
LOCATION_OPTIONS = ("preset", "root", "name", "subset", "train", "dev")


def _read_skipped_rows(directory: Path) -> tuple[list[int], list[int]]:
    """Return the training rows that were skipped before dev was held out, and those after."""
    file = directory / SKIPPED
    try:
        skips = [json.loads(line) for line in file.read_bytes().splitlines()]
        reasons = {skip["row"]: skip["reason"] for skip in skips if skip["split"] == "train"}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return [], []
    too_short = [row for row, reason in reasons.items() if reason == TOO_SHORT_REASON]
    return [row for row, reason in reasons.items() if reason != TOO_SHORT_REASON], too_short


def _hash_splits(*splits: Split | None) -> str:
    digest = hashlib.sha1()
    for split in filter(None, splits):
        digest.update(split.rows.astype(np.int64).tobytes() + split.seconds.tobytes())
        for chunk in split.table["text"].chunks:
            digest.update(chunk.buffers()[-1] or b"")
    return digest.hexdigest()


def _has_same_text(
    config: TrainConfig, options: dict[str, Any], tokenizer: Tokenizer, train: Split, key: str
) -> bool:
    """Identify the data without its durations, which change with the audio and the decoder."""
    is_kept = options["finetune.checkpoint"] and options["finetune.vocabulary"] == "keep"
    if is_kept or options["tokenizer.model"]:
        return all(
            options[f"data.{name}"] == getattr(config.data, name) for name in LOCATION_OPTIONS
        )
    # The scores of a tokenizer's pieces depend on every training transcript.
    units = TokenizerConfig(options["tokenizer.units"], options["tokenizer.size"], None)
    texts = Transcripts(train.table["text"], train.rows, config.data.cache_directory, key)
    frame_count = int(count_frames(train, config.model).sum())
    retrained = texts.build_tokenizer(
        units, frame_count, get_head_class(config.loss).has_label_context
    )
    return retrained.model == tokenizer.model


def recover_corpus_state(
    config: TrainConfig,
    directory: Path,
    options: dict[str, Any],
    tokenizer: Tokenizer,
    failed_rows: list[int],
) -> CorpusState | None:
    """Return the state that reproduces the run's splits, or None if `config` names other data.

    `options` are the run's stored ones, and `failed_rows` those that failed to decode mid-epoch.
    """
    signature = DATA_SIGNATURE.fullmatch(options["data"])
    assert signature is not None
    train_count, dev_count = (int(signature[group].replace(",", "")) for group in (1, 2))
    listed, dev, _, key = load_splits(config.data, tokenizer.normalizer, is_legacy=True)
    skipped_rows, too_short_rows = _read_skipped_rows(directory)
    was_skipped = np.isin(listed.rows, skipped_rows) & ~np.isin(listed.rows, failed_rows)
    is_unusable = listed.find_unusable() | (listed.seconds > options["data.max_clip_seconds"])
    # skipped.jsonl may be missing, or list mid-epoch failures that last.ckpt does not.
    for skipped in (was_skipped, was_skipped & is_unusable, is_unusable):
        train, held_out_rows, run_dev = listed.select("train", ~skipped), None, dev
        if dev is None:
            held_out_rows = choose_held_out_rows(train.rows, options["data.dev_share"]).tolist()
            is_held_out = np.isin(train.rows, held_out_rows)
            train, run_dev = train.select("train", ~is_held_out), train.select("dev", is_held_out)
        trained = train.select("train", ~np.isin(train.rows, too_short_rows))
        if (len(trained), len(run_dev or ())) != (train_count, dev_count):
            continue
        has_same_hash = _hash_splits(trained, run_dev).startswith(signature[3])
        if has_same_hash or _has_same_text(config, options, tokenizer, train, key):
            return CorpusState(held_out_rows, is_legacy=True)
    return None
