"""WebDataset: the members of a tar file that share a key are one utterance."""

import codecs
import json
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from recipe.audio.file_range import FileRange, open_range
from recipe.audio.loading import AUDIO_SUFFIXES
from recipe.data.readers.columns import DEFAULT_NAMES, normalize_column_name
from recipe.data.readers.json_objects import DECODER
from recipe.data.readers.records import SKIP_COLUMN, RecordReader
from recipe.data.readers.tar_index import TarIndex
from recipe.data.readers.utterance import (
    DAMAGED_SHARD,
    NO_RECORDING,
    NO_TRANSCRIPT,
    Columns,
    ExcludedRow,
    Rows,
    Utterance,
)
from recipe.errors import RecipeError

AUDIO_FIELDS = {"audio", *(suffix[1:] for suffix in AUDIO_SUFFIXES)}
TEXT_FIELDS = ("txt", *DEFAULT_NAMES["text"], "trans", "lab")  # in order of precedence

Sample = dict[str, tuple[str, FileRange]]  # each field's member name and location


def _get_suffix(field: str) -> str:
    return field.rpartition(".")[2]


def _rank_text_field(field: str) -> tuple[int, int]:
    """Prefer an earlier suffix of TEXT_FIELDS, and then `txt` to `normalized.txt`."""
    suffix = _get_suffix(field)
    return TEXT_FIELDS.index(suffix) if suffix in TEXT_FIELDS else 0, len(field)


def _find_fields(sample: Sample, suffixes: Container[str], option: str | None = None) -> list[str]:
    """Return the field that `option` names, or without it those that end in one of `suffixes`."""
    if option:
        return [field for field in sample if field == option.lower().lstrip(".")]
    return [field for field in sample if _get_suffix(field) in suffixes]


def _group_samples(index: TarIndex) -> list[Sample]:
    """A key ends at the first dot of a base name. Its members need not be adjacent."""
    samples: list[Sample] = []
    latest_samples: dict[str, Sample] = {}
    for name, location in index.members:
        directory, _, base_name = name.rpartition("/")
        stem, _, field = base_name.partition(".")
        if stem and field:  # not a hidden file, such as the ._NAME that macOS adds
            key, field = f"{directory}/{stem}", field.lower()
            if key not in latest_samples or field in latest_samples[key]:
                samples.append({})
                latest_samples[key] = samples[-1]
            latest_samples[key][field] = name, location
    return samples


def _split_dotted_keys(sample: Sample) -> list[Sample]:
    """Separate a.1.wav and a.1.txt from a.2.wav and a.2.txt, which all have the key `a`."""
    parts: dict[str, Sample] = defaultdict(dict)
    for field, member in sample.items():
        parts[field.rpartition(".")[0]][field] = member
    paired_count = sum(len(part) > 1 for part in parts.values())
    has_several_clips = len(_find_fields(sample, AUDIO_FIELDS)) > 1
    return list(parts.values()) if has_several_clips and paired_count > 1 else [sample]


def _read_text(location: FileRange) -> str:
    with open_range(location) as file:
        content = file.read()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig")


class _SampleReader:
    """A sample's audio is already cut, so the times in its JSON apply only if options name them."""

    def __init__(self, index: TarIndex, columns: Columns) -> None:
        self.index, self.columns = index, columns
        span_options = columns.offset, columns.duration, columns.end, columns.channel
        self.span_keys = {normalize_column_name(name) for name in span_options if name}
        self.used_keys = {*self.span_keys, "duration", normalize_column_name(SKIP_COLUMN)}
        text_keys = [columns.text] if columns.text else DEFAULT_NAMES["text"]
        self.text_keys = list(map(normalize_column_name, text_keys))
        options = Columns(None, None, *span_options, columns.ignore)
        self.records = RecordReader(index.path, options, index.get_label)
        self.seen_names: dict[str, None] = {}  # of fields and JSON keys, for an error message

    def _read_json(self, sample: Sample) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for field in _find_fields(sample, ["json"]):
            if isinstance(content := DECODER.decode(_read_text(sample[field][1])), dict):
                self.seen_names |= dict.fromkeys(content)
                values |= {normalize_column_name(key): value for key, value in content.items()}
        return values

    def _read_record(self, sample: Sample) -> dict[str, Any]:
        fields = _find_fields(sample, TEXT_FIELDS, self.columns.text)
        values = self._read_json(sample) if self.span_keys or not fields else {}
        text = next((values[key] for key in self.text_keys if key in values), None)
        if fields:
            text = _read_text(sample[min(fields, key=_rank_text_field)][1])
        return {key: values[key] for key in self.used_keys if key in values} | {"text": text}

    def read_sample(self, sample: Sample) -> Iterator[Utterance | ExcludedRow]:
        self.seen_names |= dict.fromkeys(sample)
        fields = _find_fields(sample, AUDIO_FIELDS, self.columns.audio)
        name, location = sample[fields[0]] if fields else next(iter(sample.values()))
        label = self.index.get_label(name)
        if len(fields) > 1:
            raise RecipeError(
                f"{label}: its sample has several audio members ({', '.join(fields)}); "
                "set data.columns.audio to one of them"
            )
        try:
            row = self.records.read_row(self._read_record(sample) | {"audio": name}, 0)
        except UnicodeError:
            row = Utterance(label, "", problem="its transcript is not UTF-8 text")
        except json.JSONDecodeError:
            row = Utterance(label, "", problem="its JSON member is not valid")
        except ValueError as error:
            raise RecipeError(f"{label}: {error}") from None
        if isinstance(row, Utterance):
            if not fields and row.problem:  # a file such as a licence or an index
                return
            if self.index.is_damaged and (not fields or row.problem == NO_TRANSCRIPT):
                row = row._replace(problem=DAMAGED_SHARD)
            elif not fields:
                row = row._replace(problem=NO_RECORDING)
            row = row._replace(member=location if fields else None)
        yield row


def read_webdataset(shards: list[Path], columns: Columns) -> Rows:
    has_usable_row = False
    for shard in shards:
        index = TarIndex(shard)
        yield from index.report_damage()
        reader = _SampleReader(index, columns)
        for group in _group_samples(index):
            for sample in [group] if columns.audio else _split_dotted_keys(group):
                for row in reader.read_sample(sample):
                    has_usable_row |= isinstance(row, ExcludedRow) or not row.problem
                    yield row
        if index.members and not (has_usable_row or index.is_damaged):
            raise RecipeError(
                f"no sample of {shard} has both audio and a transcript. Its fields and JSON keys "
                f"are {str(list(reader.seen_names))[:200]}: set data.columns.audio=NAME or "
                "data.columns.text=NAME. For a NeMo set, name its manifest"
            )
