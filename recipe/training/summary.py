"""A run's start summary, final metrics and final summary."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from recipe.data.corpus import Corpus
from recipe.data.mixing import describe_sets
from recipe.data.split import Split
from recipe.evaluation.results import (
    REPORT,
    format_normalized_rate,
    format_set_lines,
    select_detail_metrics,
)
from recipe.training.callbacks.skipped_utterances import SKIPPED
from recipe.training.checkpoint_io import BEST
from recipe.training.module import SpeechModule

EXAMPLE_COUNT = 3
LEAK_NOTE = "overlaps train"

Summaries = dict[str, dict[str, Any]]  # the result of `summarize_scores`, by split


def _describe_devices(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    count = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
    return f"{count}{name}, precision {trainer.precision}"


def _describe_split(split: Split, corpus: Corpus) -> Iterator[str]:
    notes = ["held out of train"] if split is corpus.dev and corpus.dev_is_held_out else []
    if blank_count := split.count_blank_transcripts():
        notes.append(f"{blank_count:,} with a blank transcript")
    if unusable_count := int(split.find_unusable().sum()):
        notes.append(f"{unusable_count:,} unusable")
    if split.name in corpus.leaking_splits:
        notes.append(LEAK_NOTE)
    size = f"{len(split):,} utterances, {split.seconds.sum() / 3600:,.2f} hours"
    yield f"{split.name:<6} {size}{_format_notes(notes)}"
    if split is corpus.train and len(split.set_names) > 1:
        yield from (f"{'':<6} {line}" for line in describe_sets(split, corpus.weights))
    for reason, row_count in split.excluded_counts.items():
        yield f"{'':<6} left out {row_count:,} rows: {reason}"


def _format_notes(notes: list[str]) -> str:
    return f" ({'; '.join(notes)})" if notes else ""


def format_start_summary(module: SpeechModule, trainer: Trainer, directory: Path) -> str:
    corpus = module.corpus
    splits = filter(None, (corpus.train, corpus.dev, corpus.test))
    lines = [line for split in splits for line in _describe_split(split, corpus)]
    parameter_count = sum(weight.numel() for weight in module.parameters())
    trained_count = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    trained = f" ({trained_count / 1e6:.2f}M trained)" if trained_count < parameter_count else ""
    listing = f", listed in {SKIPPED}" if corpus.skipped else ""
    lines += [
        f"skips  {len(corpus.skipped):,} training clips{listing}",
        f"model  {parameter_count / 1e6:.2f}M parameters{trained}, "
        f"{len(corpus.tokenizer):,} tokens",
        f"device {_describe_devices(trainer)}",
        f"output {directory}",
    ]
    return "\n".join(lines)


def build_final_metrics(
    module: SpeechModule, summaries: Summaries, best_dev_wer: float, averaged_wer: float | None
) -> dict[str, Any]:
    corpus, stats, test_summary = module.corpus, module.stats, summaries.get("test", {})
    skipped = sum(skip.split == "train" for skip in module.skipped)
    dev_wer = best_dev_wer if math.isfinite(best_dev_wer) else None
    metric = module.get_metric_name("dev" if corpus.dev else "test").lower()
    return {
        "metric": metric,
        "dev_wer": dev_wer,
        **({"dev_cer": dev_wer} if metric == "cer" else {}),
        "initial_dev_wer": stats.initial_dev_wer,
        "test_wer": test_summary.get("wer"),
        "test_cer": test_summary.get("cer"),
        **select_detail_metrics("dev", summaries.get("dev", {})),
        **select_detail_metrics("test", test_summary),
        "averaged": averaged_wer == best_dev_wer,  # whether best.ckpt holds the mean weights
        "averaged_dev_wer": averaged_wer,
        "train_loss": stats.loss,
        "steps": module.global_step,
        "non_finite_steps": stats.non_finite_steps,
        "train_seconds": stats.seconds,
        "audio_seconds_per_second": stats.audio_seconds / max(stats.seconds, 1e-9),
        "train_utterances": len(corpus.train) + len(corpus.skipped) - skipped,
        "skipped_utterances": skipped,
        "excluded_utterances": corpus.train.excluded_counts.total(),
        "blank_transcripts": corpus.train.count_blank_transcripts(),
        "splits_overlapping_train": corpus.leaking_splits,
        "undecodable_evaluation_utterances": len(module.skipped) - skipped,
    }


def format_final_summary(
    module: SpeechModule,
    summaries: Summaries,
    metrics: dict[str, Any],
    directory: Path,
    *,
    synthetic: bool,
) -> str:
    lines = []
    utterances = module.utterances.get("test" if module.corpus.test else "dev", [])
    for item in utterances[:: max(len(utterances) // EXAMPLE_COUNT, 1)][:EXAMPLE_COUNT]:
        lines += [f"reference   {item.reference}", f"hypothesis  {item.hypothesis}", ""]
    if module.skipped:
        lines.append(f"{len(module.skipped):,} clips were unusable: see {directory / SKIPPED}")
    if metrics["non_finite_steps"]:
        lines.append(f"{metrics['non_finite_steps']:,} steps were skipped as non-finite")
    if (initial_wer := metrics["initial_dev_wer"]) is not None:
        lines.append(f"before fine-tuning: {initial_wer:.2f}% on dev")
    for split in ("dev", "test"):
        if (wer := metrics[f"{split}_wer"]) is not None:
            notes = ["synthetic speech"] if synthetic else []
            notes += [LEAK_NOTE] if split in module.corpus.leaking_splits else []
            summary = summaries.get(split, {})
            rate = f"{module.get_metric_name(split)} {wer:.2f}%{_format_notes(notes)}"
            lines.append(f"{split} {rate}{format_normalized_rate(summary, 'wer')}")
            lines += format_set_lines(summary)
    if utterances:
        lines.append(f"report {directory / REPORT}")
    return "\n".join([*lines, f"checkpoint {directory / BEST}"])
