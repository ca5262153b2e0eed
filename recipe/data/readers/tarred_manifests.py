"""Manifests whose audio is in tar files beside them: Lhotse Shar, and NeMo's tarred sets."""

import os
import re
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from recipe.audio.file_range import FileRange
from recipe.data.readers.json_objects import read_objects
from recipe.data.readers.lhotse import STRUCTURE_ERRORS, SupervisionReader
from recipe.data.readers.parsing import create_parse_error
from recipe.data.readers.records import RecordReader
from recipe.data.readers.tar_index import TarIndex
from recipe.data.readers.utterance import NO_FILE, NO_RECORDING, Columns, Rows, Utterance

SHAR_METADATA_SUFFIXES = ("json", "nometa", "nodata")
NEMO_SEGMENT_SUFFIX = re.compile(r"-sub\d+$")  # of a member's further rows


def _attach_file_source(cut: dict[str, Any], path: str) -> dict[str, Any]:
    (source,) = cut["recording"]["sources"]
    return cut | {"recording": {"sources": [source | {"type": "file", "source": path}]}}


def read_shar(cuts: Path, shard: Path, columns: Columns) -> Rows:
    index = TarIndex(shard)
    yield from index.report_damage()
    members: dict[str, deque[tuple[str, FileRange]]] = defaultdict(deque)  # ids may repeat
    for name, location in index.members:
        cut_id, _, suffix = name.rpartition(".")
        if suffix not in SHAR_METADATA_SUFFIXES:
            members[cut_id].append((name, location))
    for number, cut, unit in read_objects(cuts):
        try:
            cut_id = cut["id"].removeprefix("./")
            name, member = members[cut_id].popleft() if members[cut_id] else (cut_id, None)
            if "recording" not in cut:
                yield Utterance(index.get_label(name), "", problem=NO_RECORDING)
                continue
            supervisions = SupervisionReader(index.get_label, columns)
            for utterance in supervisions.read_cut(_attach_file_source(cut, name)):
                yield index.attach_member(utterance, member)
        except STRUCTURE_ERRORS as error:
            raise create_parse_error(cuts, number, f"not a Lhotse cut: {error!r}", unit) from None
        except ValueError as error:
            raise create_parse_error(cuts, number, error, unit) from None


class _NemoShard:
    def __init__(self, path: Path) -> None:
        self.index = TarIndex(path)
        # Also by stem, because a transcoded member has another extension than its row.
        self.members = {os.path.splitext(item[0])[0]: item for item in self.index.members}
        self.members |= {item[0]: item for item in self.index.members}

    def locate_audio(self, utterance: Utterance) -> Utterance:
        stem = os.path.splitext(utterance.path)[0]
        keys = utterance.path, stem, NEMO_SEGMENT_SUFFIX.sub("", stem)
        name, member = next(filter(None, map(self.members.get, keys)), (utterance.path, None))
        return self.index.attach_member(utterance._replace(path=self.index.get_label(name)), member)


def read_nemo(manifest: Path, shards: dict[int, Path], is_subset: bool, columns: Columns) -> Rows:
    """Read the rows of `shards`, by `shard_id`. Unless `is_subset`, any other row is unusable."""
    records = RecordReader(manifest, columns, str, is_json=True)
    # The converter orders the rows by shard, so an index is kept only once it is needed again.
    retained: dict[int, _NemoShard] = {}
    seen_ids: set[int] = set()
    current_id, shard = None, None
    for number, record, unit in read_objects(manifest):
        try:
            shard_id = int(record.get("shard_id") or "")
        except (TypeError, ValueError):
            raise create_parse_error(manifest, number, "no integer shard_id", unit) from None
        if is_subset and shard_id not in shards:
            continue
        try:
            row = records.read_row(record, number)
        except ValueError as error:
            raise create_parse_error(manifest, number, error, unit) from None
        if not isinstance(row, Utterance):
            yield row
        elif shard_id not in shards:
            yield row._replace(path=f"audio_{shard_id}.tar/{row.path}", problem=NO_FILE)
        else:
            if shard is None or shard_id != current_id:
                shard = retained.get(shard_id) or _NemoShard(shards[shard_id])
                if shard_id in seen_ids:
                    retained[shard_id] = shard
                else:
                    yield from shard.index.report_damage()
                current_id = shard_id
                seen_ids.add(shard_id)
            yield shard.locate_audio(row)
