"""Format a transcription as text, JSON or subtitles."""

import html
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict

from recipe.inference.words import Transcription, Word
from recipe.text.characters import is_opening_punctuation, is_punctuation

MAX_CUE_CHARACTERS, MAX_CUE_SECONDS, MAX_CUE_PAUSE_SECONDS = 42, 6.0, 1.0
CUE_END_PADDING_SECONDS = 0.5
JSON_WORD_FIELDS = ("word", "start", "end", "confidence")


def _join_words(words: list[Word]) -> str:
    return "".join(" " * word.has_leading_space + word.word for word in words).strip()


def _format_timestamp(seconds: float, decimal_separator: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    whole_seconds, fraction = divmod(milliseconds, 1000)
    return (
        f"{minutes // 60:02}:{minutes % 60:02}:{whole_seconds:02}{decimal_separator}{fraction:03}"
    )


def _build_cues(result: Transcription, decimal_separator: str) -> Iterator[tuple[str, str]]:
    """Yield each cue's timing line and text."""
    groups: list[list[Word]] = []
    for word in result.words:
        if groups and (
            word.start == groups[-1][0].start  # avoids a cue of zero duration
            or word.end == groups[-1][-1].end  # as for a tag that alignment skipped
            or (is_punctuation(word.word) and not is_opening_punctuation(word.word[-1]))
            or (
                word.start - groups[-1][-1].end < MAX_CUE_PAUSE_SECONDS
                and word.end - groups[-1][0].start <= MAX_CUE_SECONDS
                and len(_join_words([*groups[-1], word])) <= MAX_CUE_CHARACTERS
            )
        ):
            groups[-1].append(word)
        else:
            groups.append([word])
    max_ends = [group[0].start for group in groups[1:]] + [result.seconds]
    for group, max_end in zip(groups, max_ends, strict=False):
        end = min(group[-1].end + CUE_END_PADDING_SECONDS, max_end)
        timestamps = (_format_timestamp(time, decimal_separator) for time in (group[0].start, end))
        yield " --> ".join(timestamps), _join_words(group)


def format_srt(result: Transcription) -> str:
    cues = []
    for number, (times, text) in enumerate(_build_cues(result, ","), 1):
        # SRT has no escapes. A word joiner keeps players from reading text as a tag or an arrow.
        escaped_text = re.sub(r"[<{]|--(?=>)", "\\g<0>\u2060", text)
        cues.append(f"{number}\n{times}\n{escaped_text}\n\n")
    return "".join(cues)


def format_vtt(result: Transcription) -> str:
    cues = (
        f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _build_cues(result, ".")
    )
    return "WEBVTT\n\n" + "".join(cues)


def format_json(result: Transcription) -> str:
    fields = asdict(result) | {
        "words": [
            {name: getattr(word, name) for name in JSON_WORD_FIELDS} for word in result.words
        ],
        "nbest": [alternative._asdict() for alternative in result.nbest],
    }
    return json.dumps(fields, ensure_ascii=False) + "\n"


def _escape_path(path: str) -> str:
    return path.translate({9: "\\t", 10: "\\n", 13: "\\r"})


def format_text(result: Transcription) -> str:
    channel = "" if result.channel is None else f"{result.channel}\t"
    return f"{_escape_path(result.path)}\t{channel}{result.text}\n"


def format_word_lines(result: Transcription) -> str:
    path = _escape_path(result.path)
    return "".join(f"{path}\t{w.start:.2f}\t{w.end:.2f}\t{w.word}\n" for w in result.words)


FORMATS: dict[str, Callable[[Transcription], str]] = {
    "text": format_text,
    "json": format_json,
    "srt": format_srt,
    "vtt": format_vtt,
}
