"""Score a split's hypotheses, for `asr-evaluate` and for the end of training."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recipe.audio.loading import Clip
from recipe.data.audio import locate_clip
from recipe.data.split import Split
from recipe.errors import RecipeError
from recipe.runtime.files import atomic_write
from recipe.scoring import (
    Errors,
    compute_confidence_interval,
    count_errors,
    is_mostly_unspaced,
    split_words,
    sum_errors,
)
from recipe.text.normalization import STANDARD, Normalizer

REPORT, UTTERANCES, METRICS = "report.html", "utterances.jsonl", "metrics.json"
NORMALIZED_PREFIX = "normalized_"  # of a rate without case and punctuation


@dataclass
class ReportConfig:
    worst: int
    audio: bool

    def __post_init__(self) -> None:
        if self.worst < 0:
            raise RecipeError(f"report.worst must be at least 0, got {self.worst}")


@dataclass
class ScoredUtterance:
    get_clip: Callable[[], Clip]  # lazy, because a table row may contain the audio bytes
    seconds: float
    reference: str
    hypothesis: str
    error: str | None = None  # why the audio could not be read; its words count as deleted
    set_name: str | None = None  # None: the split has one set
    normalizer: Normalizer = STANDARD  # which has been applied to `reference`

    @cached_property
    def normalized(self) -> "ScoredUtterance":
        """This utterance without case and punctuation, as a default model would be scored."""
        normalize = self.normalizer.enable_all_steps().normalize
        reference, hypothesis = normalize(self.reference), normalize(self.hypothesis)
        return ScoredUtterance(self.get_clip, self.seconds, reference, hypothesis, self.error)

    @cached_property
    def word_errors(self) -> Errors:
        return count_errors(split_words(self.reference), split_words(self.hypothesis))

    @cached_property
    def character_errors(self) -> Errors:
        return count_errors(self.reference, self.hypothesis)


def score_row(
    split: Split, index: int, normalizer: Normalizer, hypothesis: str = "", error: str | None = None
) -> ScoredUtterance:
    """`index` is a row of the table, whose text `normalizer` has normalised."""
    table, names = split.table, split.set_names
    text, seconds, problem = (table[name][index].as_py() for name in ("text", "seconds", "problem"))
    return ScoredUtterance(
        lambda: locate_clip(table.slice(index, 1).to_pylist()[0]),
        max(seconds or 0.0, 0.0),
        text,
        hypothesis,
        error or problem,
        names[split.get_set_indices(np.array([index]))[0]] if len(names) > 1 else None,
        normalizer,
    )


def _build_count_fields(errors: Errors, unit_name: str) -> dict[str, int]:
    counts = errors._asdict()
    return {unit_name: counts.pop("units"), **counts}


def _summarize_errors(
    utterances: Sequence[ScoredUtterance], prefix: str, is_unspaced: bool, intervals: bool
) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for name, unit_name in (("wer", "words"), ("cer", "characters")):
        uses_words = is_unspaced or name == "wer"
        counts = [item.word_errors if uses_words else item.character_errors for item in utterances]
        total = sum_errors(counts)
        summary[f"{prefix}{name}"] = total.rate
        if intervals:
            summary[f"{prefix}{name}_interval"] = compute_confidence_interval(counts)
        summary[f"{prefix}{name}_counts"] = _build_count_fields(total, unit_name)
    return summary


def _summarize_set(utterances: Sequence[ScoredUtterance], intervals: bool) -> dict[str, Any]:
    is_unspaced = is_mostly_unspaced(utterance.reference for utterance in utterances)
    summary: dict[str, Any] = {"metric": "cer" if is_unspaced else "wer"}
    summary |= _summarize_errors(utterances, "", is_unspaced, intervals)
    if any(utterance.normalizer.keeps_formatting for utterance in utterances):
        normalized = [utterance.normalized for utterance in utterances]
        summary |= _summarize_errors(normalized, NORMALIZED_PREFIX, is_unspaced, intervals)
    return summary | {
        "utterances": len(utterances),
        "unreadable_utterances": sum(bool(utterance.error) for utterance in utterances),
        "audio_seconds": sum(utterance.seconds for utterance in utterances),
    }


def summarize_scores(
    utterances: Sequence[ScoredUtterance], *, intervals: bool = True
) -> dict[str, Any]:
    """Return the totals and, if the split has several sets, the same for each under `sets`."""
    sets = defaultdict(list)
    for utterance in utterances:
        if utterance.set_name is not None:
            sets[utterance.set_name].append(utterance)
    summary = _summarize_set(utterances, intervals)
    if sets:
        summary["sets"] = {name: _summarize_set(items, intervals) for name, items in sets.items()}
    return summary


def select_detail_metrics(split_name: str, summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rates without case and punctuation, and the sets, by their key in metrics.json."""
    names = f"{NORMALIZED_PREFIX}wer", f"{NORMALIZED_PREFIX}cer", "sets"
    return {f"{split_name}_{name}": summary[name] for name in names if name in summary}


def select_logged_rates(split_name: str, summary: Mapping[str, Any]) -> dict[str, float]:
    """Return the rates for loggers, by names such as `dev_wer` and `dev_normalized_wer/SET`."""
    sets = {f"/{name}": scores for name, scores in summary.get("sets", {}).items()}
    return {
        f"{split_name}_{prefix}{name}{suffix}": scores[f"{prefix}{name}"]
        for suffix, scores in ({"": summary} | sets).items()
        for prefix in ("", NORMALIZED_PREFIX)
        for name in dict.fromkeys(["wer", scores["metric"]])
        if f"{prefix}{name}" in scores
    }


def format_normalized_rate(summary: Mapping[str, Any], name: str) -> str:
    """Return a clause to append to the rate `name`, or "" if `summary` has no normalised rate."""
    rate = summary.get(f"{NORMALIZED_PREFIX}{name}")
    return "" if rate is None else f"; {rate:.2f}% without case and punctuation"


def format_set_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    for set_name, scores in summary.get("sets", {}).items():
        name = scores["metric"]
        rate = f"{name.upper()} {scores[name]:.2f}%{format_normalized_rate(scores, name)}"
        yield f"  {set_name}: {rate}"


def write_utterances(utterances: Sequence[ScoredUtterance], path: Path) -> None:
    with atomic_write(path) as file:
        for item in utterances:
            clip = item.get_clip()
            row: dict[str, Any] = {
                "path": clip.path,
                "offset": clip.offset,
                "seconds": item.seconds,
                "reference": item.reference,
                "hypothesis": item.hypothesis,
                **_build_count_fields(item.word_errors, "words"),
                "error": item.error,
            }
            if item.normalizer.keeps_formatting:
                row["normalized"] = _build_count_fields(item.normalized.word_errors, "words")
            if item.set_name is not None:
                row["set"] = item.set_name
            file.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode())
