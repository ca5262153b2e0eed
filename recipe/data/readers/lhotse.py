"""Lhotse's cuts, and its pairs of recordings and supervisions. A supervision is an utterance."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from recipe.data.readers.commands import parse_conversion
from recipe.data.readers.json_objects import read_objects
from recipe.data.readers.parsing import AudioFinder, create_parse_error
from recipe.data.readers.utterance import (
    NO_RECORDING,
    NO_TRANSCRIPT,
    Columns,
    LegacyColumns,
    Rows,
    Utterance,
)

TIME_TOLERANCE_SECONDS = 0.02
STRUCTURE_ERRORS = (KeyError, TypeError, IndexError, AttributeError)


def _to_list(channels: Any) -> list[Any]:
    return channels if isinstance(channels, list) else [channels]


def _locate_channel(recording: dict[str, Any], channel: Any) -> tuple[str, int | None]:
    """Return the file that holds `channel`, and its index there unless the file has no other."""
    source = next((item for item in recording["sources"] if channel in item["channels"]), None)
    if source is None:
        raise ValueError(f"the recording has no channel {channel}")
    index = source["channels"].index(channel) if len(source["channels"]) > 1 else None
    if source["type"] == "command":
        name, selected = parse_conversion(source["source"])
        return name, index if selected is None else selected
    if source["type"] == "shar":
        raise ValueError("the recording tar file of this Shar shard is missing from its directory")
    if source["type"] != "file":
        raise ValueError(f"only audio files can be read, not a source of type {source['type']!r}")
    return source["source"], index


class SupervisionReader:
    """Reads the supervisions of one manifest."""

    def __init__(self, find_audio: Callable[[str], str], columns: Columns) -> None:
        self.find_audio, self.is_legacy = find_audio, isinstance(columns, LegacyColumns)
        self.seen_offsets: dict[int, float] = {}  # by a hash of the supervision

    def read_cut(self, cut: dict[str, Any]) -> Iterator[Utterance]:
        if "recording" not in cut:
            raise ValueError("the cut has no recording: mixed and feature-only cuts cannot be read")
        try:
            for supervision in cut["supervisions"] or [{"start": 0, "duration": cut["duration"]}]:
                available = _to_list(cut["channel"])
                channels = _to_list(supervision.get("channel", available))
                if not self.is_legacy:
                    channels = [channel for channel in channels if channel in available] or channels
                start = float(cut["start"]) + float(supervision["start"])
                utterance = self.read_supervision(supervision, cut["recording"], channels, start)
                if self.is_legacy or not self._is_repeated(supervision, utterance):
                    yield utterance
        except STRUCTURE_ERRORS as error:
            raise ValueError(f"not a Lhotse cut: {error!r}") from None

    def _is_repeated(self, supervision: dict[str, Any], utterance: Utterance) -> bool:
        """Each cut that overlaps a supervision lists it. Ids alone need not be unique."""
        identity = utterance._replace(offset=None, mix=tuple(utterance.mix or ()))  # type: ignore[arg-type]
        key, offset = hash((supervision.get("id"), identity)), utterance.offset or 0.0
        previous_offset, self.seen_offsets[key] = self.seen_offsets.get(key, math.inf), offset
        return abs(previous_offset - offset) < TIME_TOLERANCE_SECONDS

    def read_supervision(
        self,
        supervision: dict[str, Any],
        recording: dict[str, Any],
        channels: list[Any],
        start: float,
    ) -> Utterance:
        # Transforms are not applied, so times are converted back to those of the file.
        speed = math.prod(
            float(transform["kwargs"]["factor"])
            for transform in recording.get("transforms") or ()
            if transform["name"] in ("Speed", "Tempo")
        )
        if self.is_legacy or start > -TIME_TOLERANCE_SECONDS:
            start = max(start, 0)
        locations = [_locate_channel(recording, channel) for channel in channels]
        path, index, mix = self.find_audio(locations[0][0]), locations[0][1], None
        if len(channels) > 1:
            sources = recording["sources"]
            is_whole_file = any(set(channels) == set(source["channels"]) for source in sources)
            if not (is_whole_file or self.is_legacy):
                mix = [(self.find_audio(name), channel or 0) for name, channel in locations]
            index = None
        seconds, text = float(supervision["duration"]) * speed, supervision.get("text")
        if not isinstance(text, str):  # such as NaN: the JSON decoder leaves other numbers as text
            text = None
        problem = NO_TRANSCRIPT if text is None else None
        return Utterance(path, text or "", start * speed, seconds, index, None, problem, mix)


def find_pair(file: Path) -> tuple[Path, Path] | None:
    """Return the supervisions and the recordings manifest, if `file` is one of such a pair."""
    supervisions = file.with_name(file.name.replace("recordings", "supervisions"))
    recordings = file.with_name(file.name.replace("supervisions", "recordings"))
    is_pair = supervisions != recordings and supervisions.is_file() and recordings.is_file()
    return (supervisions, recordings) if is_pair and ".json" in file.name else None


def read_pair(supervisions: Path, recordings_file: Path, columns: Columns, root: Path) -> Rows:
    recordings = {}
    for number, recording, unit in read_objects(recordings_file):
        if not {"id", "sources"} <= recording.keys():
            raise create_parse_error(recordings_file, number, "not a Lhotse recording", unit)
        recordings[str(recording["id"])] = {k: recording.get(k) for k in ("sources", "transforms")}
    reader = SupervisionReader(AudioFinder(recordings_file, root), columns)
    for number, supervision, unit in read_objects(supervisions):
        try:
            if (name := supervision["recording_id"]) in recordings:
                channels = _to_list(supervision.get("channel", "0"))
                start = float(supervision["start"])
                yield reader.read_supervision(supervision, recordings[name], channels, start)
            else:
                text = str(supervision.get("text") or "")
                yield Utterance(f"{recordings_file}#{name}", text, problem=NO_RECORDING)
        except STRUCTURE_ERRORS as error:
            cause = f"not a Lhotse supervision: {error!r}"
            raise create_parse_error(supervisions, number, cause, unit) from None
        except ValueError as error:
            raise create_parse_error(supervisions, number, error, unit) from None
