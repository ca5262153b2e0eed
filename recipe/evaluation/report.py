"""Write the error report: one HTML file, without scripts or absolute paths."""

import base64
import heapq
import io
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np

from recipe.audio.loading import AudioError, Clip, load_audio
from recipe.evaluation.results import ReportConfig, ScoredUtterance
from recipe.runtime.files import write_text
from recipe.scoring import Edit, align_units, split_words, sum_errors

MAX_CONFUSIONS, DURATION_BIN_COUNT = 12, 6
EMBEDDED_SAMPLE_RATE, MAX_EMBEDDED_SECONDS = 16_000, 30
MAX_UNITS_SHOWN = 400
# The directories of an absolute path, which may contain spaces, within other text.
ABSOLUTE_DIRECTORY_PATTERN = re.compile(r"(?<![\w./~])/(?:[^/\n]*[^/\s'\"]/+)*(?=[^/\s'\"])")

Curves = Mapping[str, Mapping[int, float]]  # title -> step -> value


def _remove_directories(text: object) -> str:
    """Reduce each absolute path in `text` to its last component."""
    return ABSOLUTE_DIRECTORY_PATTERN.sub("", str(text))


def _build_audio_link(clip: Clip, report_path: Path) -> str | None:
    """Return the clip's URL relative to the report, or None if it is not a file of its own."""
    if clip.data is not None or not os.path.isfile(os.path.abspath(clip.path)):
        return None
    url = quote(os.fsencode(os.path.relpath(clip.path, report_path.parent)))
    if clip.duration is not None:
        return f"{url}#t={clip.offset:.3f},{clip.offset + clip.duration:.3f}"
    return f"{url}#t={clip.offset:.3f}" if clip.offset else url


def _encode_audio_url(item: ScoredUtterance) -> str | None:
    """Return the clip, or the start of a long one, as a data URL of FLAC."""
    import soundfile

    clip, flac = item.get_clip(), io.BytesIO()
    if item.seconds > MAX_EMBEDDED_SECONDS:
        clip = clip._replace(duration=MAX_EMBEDDED_SECONDS)
    try:
        audio = load_audio(clip, EMBEDDED_SAMPLE_RATE)[
            : MAX_EMBEDDED_SECONDS * EMBEDDED_SAMPLE_RATE
        ]
    except AudioError:
        return None
    soundfile.write(
        flac, (audio / audio.abs().max().clamp(min=1)).numpy(), EMBEDDED_SAMPLE_RATE, format="FLAC"
    )
    return f"data:audio/flac;base64,{base64.b64encode(flac.getvalue()).decode()}"


def _group_by_duration(utterances: Sequence[ScoredUtterance]) -> list[dict[str, Any]]:
    """Divide the utterances into bins of about equal count."""
    seconds = np.array([item.seconds for item in utterances])
    bins = np.searchsorted(
        np.quantile(seconds, np.arange(1, DURATION_BIN_COUNT) / DURATION_BIN_COUNT), seconds
    )
    return [
        {
            "min_seconds": seconds[indices].min(),
            "max_seconds": seconds[indices].max(),
            "count": len(indices),
            "rate": sum_errors(utterances[index].word_errors for index in indices).rate,
        }
        for indices in (np.flatnonzero(bins == bin_index).tolist() for bin_index in np.unique(bins))
    ]


def _compute_ticks(max_value: float) -> list[float]:
    """Return round values from 0 to `max_value` or the first one above it."""
    power = 10 ** math.floor(math.log10((max_value or 1) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= max_value)
    return [step * index for index in range(max(math.ceil(max_value / step), 1) + 1)]


def _build_chart(title: str, curve: Mapping[int, float]) -> dict[str, Any]:
    """Scale the points to the unit square. The y range ignores the first 10% of the steps."""
    last_step = max(curve)
    x_ticks, y_ticks = (
        _compute_ticks(max(last_step, 5)),
        _compute_ticks(max(value for step, value in curve.items() if step >= last_step / 10)),
    )
    points = [(step / x_ticks[-1], value / y_ticks[-1]) for step, value in curve.items()]
    return {
        "title": title,
        "x_ticks": x_ticks,
        "y_ticks": y_ticks,
        "points": points,
        "last_value": curve[last_step],
    }


def write_report(
    path: Path,
    title: str,
    utterances: Sequence[ScoredUtterance],
    summary: Mapping[str, Any],
    config: ReportConfig,
    metadata: Mapping[str, object],
    curves: Curves | None = None,
    dev_summary: Mapping[str, Any] | None = None,
) -> None:
    """`summary` is that of `utterances`. `dev_summary` adds a table of the dev sets."""
    # In text without spaces, `word_errors` counts characters, and words of other scripts.
    unit_name = "characters" if summary["metric"] == "cer" else "words"

    def align_utterance(item: ScoredUtterance) -> list[Edit]:
        return align_units(split_words(item.reference), split_words(item.hypothesis))

    def describe_utterance(item: ScoredUtterance) -> dict[str, Any]:
        clip = item.get_clip()
        link = _build_audio_link(clip, path)
        return {
            "errors": item.word_errors,
            "edits": align_utterance(item),
            "name": os.path.basename(clip.path),
            "offset": clip.offset,
            "seconds": item.seconds,
            "error": _remove_directories(item.error or ""),
            "link": link,
            "audio_url": _encode_audio_url(item) if config.audio else link,
        }

    incorrect = [item for item in utterances if item.word_errors.edits]
    worst = heapq.nlargest(
        config.worst, incorrect, lambda item: (item.word_errors.edits, item.word_errors.rate)
    )
    edit_counts = Counter(
        edit for item in incorrect for edit in align_utterance(item) if edit.kind != "equal"
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["remove_directories"] = _remove_directories
    page = environment.get_template("report.html").render(
        title=_remove_directories(title),
        metadata={name: _remove_directories(value) for name, value in metadata.items()},
        summary=summary,
        set_tables={"Error by set": summary, "Error by dev set": dev_summary or {}},
        unit_name=unit_name,
        incorrect_count=len(incorrect),
        charts=[_build_chart(name, curve) for name, curve in (curves or {}).items() if curve],
        bins=_group_by_duration(utterances),
        confusions={
            kind: [pair for pair in edit_counts.most_common() if pair[0].kind == kind][
                :MAX_CONFUSIONS
            ]
            for kind in ("replace", "delete", "insert")
        },
        worst=list(map(describe_utterance, worst)),
        max_units=MAX_UNITS_SHOWN,
    )
    write_text(path, page)
