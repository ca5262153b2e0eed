"""The entries of a split as sets: their names and rows."""

import numpy as np
import pytest

from recipe.data.split import load_split
from tests.data.helpers import compose_config, write_audio, write_jsonl


def write_set(path, row_count):
    rows = [
        {"audio": str(write_audio(path.with_name(f"{path.stem}{index}.wav"))), "text": path.stem}
        for index in range(row_count)
    ]
    return str(write_jsonl(path, [*rows, rows[0] | {"_skipme": True}]))


def test_each_row_keeps_its_set_after_others_are_excluded(tmp_path):
    write_set(tmp_path / "a/x/test.jsonl", 1)
    write_set(tmp_path / "a/y/test.jsonl", 2)
    entries = [str(tmp_path / "a"), write_set(tmp_path / "b.jsonl", 2)]
    split = load_split("test", compose_config(tmp_path, test=entries).data)[0]
    assert split.get_set_indices(split.rows).tolist() == [0, 0, 0, 1, 1]
    split = split.exclude({"a test": np.array([1, 0, 0, 1, 0], bool)})
    assert split.get_set_indices(split.rows).tolist() == [0, 0, 1]
    assert split.set_names == ["a", "b.jsonl"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["x/a.jsonl"], ["a.jsonl"]),
        (["x/a.jsonl", "y/a.jsonl"], ["x/a.jsonl", "y/a.jsonl"]),
        (["a.jsonl", "a.jsonl"], ["a.jsonl (1)", "a.jsonl (2)"]),
    ],
)
def test_set_names_are_short_and_unique(tmp_path, files, expected):
    entries = [write_set(tmp_path / file, 1) for file in files]
    assert load_split("dev", compose_config(tmp_path, dev=entries).data)[0].set_names == expected
