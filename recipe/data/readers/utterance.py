"""The types that the readers share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from recipe.audio.file_range import FileRange

NO_FILE = "no such file"
DAMAGED_SHARD = "lost from a truncated shard"
NO_TRANSCRIPT = "no transcript"
NO_RECORDING = "no audio is listed for it"
NO_OFFSET = "the segment has no offset"


class SpanKind(Enum):
    """How `offset` and `seconds` relate to the audio file."""

    SEGMENT = auto()  # a segment of the file
    PREFIX = auto()  # at most `seconds` from the start: NeMo's duration without an offset
    SEGMENT_OR_ORIGIN = auto()  # a segment, or the span in the recording that the file is cut from


class Utterance(NamedTuple):
    """One manifest row, in the form that every reader yields."""

    path: str
    text: str
    offset: float | None = None  # None: the whole file, regardless of `seconds`
    seconds: float | None = None  # None: measure it
    channel: int | None = None  # None: the mean of all channels
    audio: bytes | None = None  # the embedded audio file; `path` is then only a label
    problem: str | None = None  # the reason why the utterance is unusable
    mix: list[tuple[str, int]] | None = None  # several (path, channel) pairs to average
    speaker: str | None = None  # set for Common Voice only, whose splits share no speaker
    span_kind: SpanKind = SpanKind.SEGMENT
    split: str | None = None  # the value of the manifest's `split` column
    member: FileRange | None = None  # the audio file inside a shard; `path` is then only a label


class ExcludedRow(NamedTuple):
    """A row that is not an utterance of the split. It is counted, and is not an error."""

    reason: str


class Notice(NamedTuple):
    """A message that is stored with the table, and shown whenever it is loaded."""

    message: str


Row = Utterance | ExcludedRow | Notice
Rows = Iterator[Row]


class Source(NamedTuple):
    """A part of a split. Its rows depend on `files` and `settings` alone."""

    read: Callable[[], Rows]
    files: list[Path]
    settings: object = None


@dataclass
class Columns:
    """Column names that override the default ones, and columns to `ignore`."""

    audio: str | None = None
    text: str | None = None
    offset: str | None = None
    duration: str | None = None
    end: str | None = None
    channel: str | None = None
    ignore: list[str] = field(default_factory=list)


class LegacyColumns(Columns):
    """Makes the readers yield the rows that version 0.1.0 did, to resume a run that it started."""
