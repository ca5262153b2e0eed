"""Transcribe a split as `asr-transcribe` does, and write its metrics and error report."""

import json
from dataclasses import dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from recipe.data.config import DataConfig
from recipe.data.split import Split, load_split
from recipe.errors import RecipeError
from recipe.evaluation.decoding import decode_split, list_tuning_candidates
from recipe.evaluation.report import write_report
from recipe.evaluation.results import (
    METRICS,
    REPORT,
    UTTERANCES,
    ReportConfig,
    format_normalized_rate,
    format_set_lines,
    select_detail_metrics,
    summarize_scores,
    write_utterances,
)
from recipe.inference.transcriber import Transcriber, load_transcriber
from recipe.runtime.log import logger
from recipe.runtime.output_directory import EVALUATE_COMMAND, OutputDirectory
from recipe.search.options import SearchConfig


@dataclass
class EvaluateConfig:
    checkpoint: str | None
    output_dir: str | None
    split: str
    beam: int | None
    lm: str | None
    lm_weight: float | None
    token_bonus: float | None
    tune: bool
    hotwords: str | None
    hotword_weight: float | None
    chunk_ms: float | None
    device: str | None
    batch_seconds: float | None
    int8: bool
    report: ReportConfig
    data: DataConfig


def _resolve_output_directory(output_dir: str | None) -> Path:
    path = Path(output_dir or f"outputs/evaluation_{datetime.now():%Y-%m-%d_%H-%M-%S}").expanduser()
    # A training run has files of the same names.
    is_training_run = (path / "config.yaml").exists() or any(path.glob("*.ckpt"))
    return path / "evaluation" if is_training_run else path


def _load_required_split(name: str, config: EvaluateConfig, transcriber: Transcriber) -> Split:
    split, _ = load_split(name, config.data, transcriber.tokenizer.normalizer)
    if split is None:
        raise RecipeError(f"data.{name} is not set: pass a manifest or a corpus directory")
    return split


def _describe_search(search: SearchConfig) -> dict[str, Any]:
    options = {name: value for name, value in vars(search).items() if value is not None}
    description = {"search": f"beam {search.width}" if search.width > 1 else "greedy"}
    return description | {name: options[name] for name in options if name not in ("beam", "nbest")}


def run_evaluation(config: EvaluateConfig) -> None:
    if not config.checkpoint:
        raise RecipeError("checkpoint is not set: pass checkpoint=FILE")
    if config.split not in ("train", "dev", "test"):
        raise RecipeError(f"split must be train, dev or test, got {config.split!r}")
    search_names = {field.name for field in fields(SearchConfig)} & vars(config).keys()
    search = SearchConfig(**{name: getattr(config, name) for name in search_names})
    if config.tune and not (config.lm and config.data.dev):
        raise RecipeError("tune=true needs lm and data.dev")
    transcriber = load_transcriber(
        config.checkpoint, config.device, config.batch_seconds, config.int8
    )
    builder = transcriber.search_builder
    candidates = list_tuning_candidates(builder, search) if config.tune else [search]
    candidates = list(map(builder.resolve_config, candidates))
    split = _load_required_split(config.split, config, transcriber)
    output = OutputDirectory(_resolve_output_directory(config.output_dir), EVALUATE_COMMAND)
    output.prepare((METRICS, UTTERANCES, REPORT), split.manifests)
    for reason, row_count in split.excluded_counts.items():
        logger.info(f"left out {row_count:,} rows: {reason}")

    tunes_separately = config.tune and config.split != "dev"
    first_split = _load_required_split("dev", config, transcriber) if tunes_separately else split
    search, utterances, decoder_warnings = decode_split(
        transcriber, first_split, candidates, config.chunk_ms
    )
    if config.tune:
        print(
            f"tuned on dev: lm_weight={search.lm_weight:g} token_bonus={search.token_bonus:g}, "
            f"the best of {len(candidates)} settings"
        )
    if tunes_separately:
        _, utterances, decoder_warnings = decode_split(
            transcriber, split, [search], config.chunk_ms
        )
    failed = [item for item in utterances if item.error]
    cause = f"{failed[0].get_clip().path}: {failed[0].error}" if failed else ""

    summary = summarize_scores(utterances)
    metadata = {
        "checkpoint": config.checkpoint,
        "data": f"{getattr(config.data, config.split)} ({config.data.preset})",
        **_describe_search(search),
        **({} if config.chunk_ms is None else {"chunk_ms": config.chunk_ms}),
    }
    synthetic_label = " (synthetic speech)" if config.data.synthetic_demo else ""
    # Also under the names that training uses.
    rates = {f"{config.split}_{name}": summary[name] for name in ("wer", "cer")}
    rates |= select_detail_metrics(config.split, summary)
    output.write_text(METRICS, json.dumps(rates | summary | metadata, indent=2) + "\n")
    with output.stage_file(UTTERANCES) as path:
        write_utterances(utterances, path)
    with output.stage_file(REPORT) as path:
        title = f"Evaluation on {config.split}{synthetic_label}"
        write_report(path, title, utterances, summary, config.report, metadata)
    if failed:
        logger.warning(f"{len(failed):,} unreadable clips count as deleted, such as {cause}")
    if decoder_warnings:
        logger.warning(
            f"{len(decoder_warnings):,} clips have decoder warnings, such as {decoder_warnings[0]}"
        )
    for name in ("wer", "cer") if summary["metric"] == "wer" else ("cer",):
        low, high = summary[f"{name}_interval"]
        counts = ", ".join(f"{count:,} {kind}" for kind, count in summary[f"{name}_counts"].items())
        rate = f"{name.upper()} {summary[name]:.2f}%{synthetic_label}"
        details = f"{counts}{format_normalized_rate(summary, name)}"
        print(f"{config.split} {rate}, 95% interval {low:.2f} to {high:.2f}; {details}")
    for line in format_set_lines(summary):
        print(line)
    print(f"report {output.path / REPORT}")
