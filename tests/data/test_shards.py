"""WebDataset, Lhotse Shar and NeMo's tarred sets."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from recipe.audio import file_range
from recipe.audio.loading import AudioError, Clip, load_audio
from recipe.data import table
from recipe.data.audio import make_clip
from recipe.data.readers.utterance import DAMAGED_SHARD, NO_FILE, NO_RECORDING, NO_TRANSCRIPT
from recipe.data.split import load_split
from recipe.errors import RecipeError
from tests.data.helpers import compose_config, decode_split, load_corpus, write_file, write_jsonl
from tests.fixtures.make_shards import DIRECTORY, encode_tone

AUDIO = encode_tone(0.5)


def write_tar(path, members, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def write_webdataset(path, texts, **options):
    members = [item for text in texts for item in ((f"{text}.flac", AUDIO), (f"{text}.txt", text))]
    return write_tar(path, members, **options)


def write_nemo(directory):
    """As convert_to_tarred_audio_dataset.py does, with --force_codec=flac for the last shard."""
    write_tar(directory / "audio_0.tar", {"_x_long.wav": encode_tone(2, "wav")})
    write_tar(directory / "audio_1.tar", {"_x_a.flac": AUDIO})
    shards = [
        [
            {"audio_filepath": "_x_long.wav", "offset": 0.5, "duration": 0.25, "text": "one"},
            {"audio_filepath": "_x_long-sub1.wav", "offset": 1.0, "duration": 1.0, "text": "two"},
        ],
        [{"audio_filepath": "_x_a.wav", "duration": 0.5, "text": "three"}],
    ]
    shards = [[row | {"shard_id": index} for row in rows] for index, rows in enumerate(shards)]
    for index, rows in enumerate(shards):
        write_jsonl(directory / f"sharded_manifests/manifest_{index}.json", rows)
    write_file(directory / "metadata.yaml", "version: 0\n")
    return write_jsonl(directory / "tarred_audio_manifest.json", [*shards[0], *shards[1]])


def decode_entry(tmp_path, entry, name="train", **options):
    return decode_split(compose_config(tmp_path, **{name: entry}, **options), name)


def list_texts(tmp_path, entry, name="train", **options):
    return [text for text, _ in decode_entry(tmp_path, entry, name, **options)]


@pytest.mark.parametrize("entry", ["", "*", "shard-{000000..000001}.tar", "shard-00000{0,1}.tar"])
def test_files_that_webdataset_wrote(tmp_path, entry):
    expected = [("one", 0.2), ("two", 0.3), ("three", 0.4), ("four", 0.5)]
    config = compose_config(tmp_path, train=DIRECTORY / "webdataset" / entry)
    assert decode_split(config) == expected
    split = load_split("train", config.data)[0]
    assert split.seconds.tolist() == pytest.approx([0.2, 0.3, 0.4, 0.5])
    assert split.table["audio"].null_count == 4


@pytest.mark.parametrize(
    "entry", ["flac", "opus", "flac/*", "flac/cuts.*.jsonl.gz", "flac/recording.00000{0..1}.tar"]
)
def test_files_that_lhotse_wrote(tmp_path, entry):
    expected = [("one", 0.2), ("two", 0.3), ("three", 0.1), ("one", 0.4)]
    assert decode_entry(tmp_path, DIRECTORY / "shar" / entry) == expected


@pytest.mark.parametrize(
    "entry",
    [
        "",
        "*",
        "tarred_audio_manifest.json",
        "audio__OP_0..1_CL_.tar",
        "sharded_manifests",
        "sharded_manifests/manifest__OP_0..1_CL_.json",
    ],
)
def test_nemo_tarred_set(tmp_path, entry):
    write_nemo(tmp_path / "nemo")
    expected = [("one", 0.25), ("two", 1.0), ("three", 0.5)]
    assert decode_entry(tmp_path, tmp_path / "nemo" / entry) == expected


def test_nemo_subset_missing_shard_and_later_version(tmp_path):
    manifest = write_nemo(directory := tmp_path / "nemo")
    assert list_texts(tmp_path, directory / "audio_1.tar") == ["three"]
    rows = list(map(json.loads, manifest.read_text().splitlines()))
    write_jsonl(directory / "tarred_audio_manifest_version_1.json", [rows[0], rows[2], rows[1]])
    assert list_texts(tmp_path, directory) == ["one", "three", "two"]
    for file in directory.glob("tarred*"):
        file.unlink()
    assert list_texts(tmp_path, directory / "audio_0.tar") == ["one", "two"]
    (directory / "audio_1.tar").unlink()
    assert decode_entry(tmp_path, directory)[2] == ("three", NO_FILE)


@pytest.mark.parametrize("suffix", ["flac", "wav", "mp3", "opus"])
@pytest.mark.parametrize("offset", [0, 2.5])
def test_member_decodes_as_its_file_does(tmp_path, monkeypatch, suffix, offset):
    content = encode_tone(3, suffix)
    shard = write_tar(tmp_path / "a.tar", {"a.txt": "a", f"a.{suffix}": content, "b.txt": "b"})
    split = load_split("train", compose_config(tmp_path, train=shard).data)[0]
    clip = make_clip(split.table.to_pylist()[0])._replace(offset=offset)
    expected = load_audio(Clip("", offset, data=content), 16000)
    assert torch.equal(load_audio(clip, 16000), expected)
    monkeypatch.setattr(file_range.open_range, "__defaults__", (0,))  # as for a large member
    assert torch.equal(load_audio(clip, 16000), expected)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes read on Linux")
@pytest.mark.parametrize("suffix", ["flac", "wav", "mp3", "opus"])
def test_indexing_reads_headers_only(tmp_path, suffix):
    def count_bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    content = encode_tone(15, suffix, 16000)
    members = [item for i in range(20) for item in ((f"{i}.{suffix}", content), (f"{i}.txt", "a"))]
    config = compose_config(tmp_path, train=write_tar(tmp_path / "a.tar", members))
    decode_entry(tmp_path, DIRECTORY / "webdataset")  # lazy imports read files too
    initial_count = count_bytes_read()
    assert load_split("train", config.data)[0].seconds.tolist() == [15] * 20
    assert (count_bytes_read() - initial_count) / 20 < min(8000, len(content) / 4)


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_and_archives_made_by_hand(tmp_path, tar_format):
    long_name = f"./v1.0/{'é' * 80}/{'x' * 120}"
    members = [
        (f"{long_name}.TXT", "\ufefflong\r\n"),
        ("._a.1.flac", "macOS metadata"),
        *((f"a.{index}.flac", encode_tone(index)) for index in (1, 2)),
        ("a.2.txt", "two".encode("utf-16")),
        ("a.1.txt", "one"),
        (f"{long_name}.FLAC", AUDIO),
        ("LICENSE", "MIT"),
        ("index.json", "{}"),
        *[("b.flac", AUDIO), ("b.txt", "repeated")] * 2,
    ]
    shard = write_tar(tmp_path / "a.tar", members, format=tar_format)
    with tarfile.open(shard, "a") as tar:
        for name, target in (("c.flac", "a.1.flac"), ("c.txt", "b.txt")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.LNKTYPE, target
            tar.addfile(link)
    shard.write_bytes(shard.read_bytes() + write_webdataset(tmp_path / "b", ["last"]).read_bytes())
    repeated = [("repeated", 0.5), ("repeated", 0.5), ("repeated", 1)]
    expected = [("long", 0.5), ("one", 1), ("two", 2), *repeated, ("last", 0.5)]
    assert decode_entry(tmp_path, shard) == expected


def test_incomplete_samples_are_unusable(tmp_path):
    members = {f"{key}.flac": AUDIO for key in "acdef"} | {"a.txt": "", "b.txt": "no audio"}
    members |= {"d.json": "{", "e.txt": b"caf\xe9", "f.json": '{"text": null}'}
    members |= {"g.wav": encode_tone(1, "wav")[:4000], "g.txt": "g"}
    assert [row[1] for row in decode_entry(tmp_path, write_tar(tmp_path / "a.tar", members))] == [
        0.5,
        NO_TRANSCRIPT,
        "its JSON member is not valid",
        "its transcript is not UTF-8 text",
        NO_TRANSCRIPT,
        NO_RECORDING,
        "the file is truncated: it has 4,000 of 16,044 declared bytes",
    ]


def test_column_options_select_members_and_json_keys(tmp_path):
    metadata = json.dumps({"Label": "from json", "from": 0.5, "to": 0.75})
    members = {"a.clean.flac": AUDIO, "a.noisy.flac": encode_tone(1), "a.json": metadata}
    shard = write_tar(tmp_path / "a.tar", members | {"a.fr": "from member"})
    with pytest.raises(RecipeError, match=r"clean.flac, noisy.flac\); set data.columns.audio"):
        decode_entry(tmp_path, shard)
    with pytest.raises(RecipeError, match=r"both audio and a transcript.*'Label'.*columns.text"):
        decode_entry(tmp_path, shard, columns={"audio": "noisy.flac"})
    columns = {"audio": "noisy.flac", "text": "fr"}
    assert decode_entry(tmp_path, shard, columns=columns) == [("from member", 1)]
    columns |= {"text": "label", "offset": "from", "end": "to"}
    assert decode_entry(tmp_path, shard, columns=columns) == [("from json", 0.25)]


def test_patterns_directories_and_lists(tmp_path):
    root = tmp_path / "corpus [v{1,2}]"
    for name in ("train-2", "train-10", "more/train-1", "dev-0"):
        write_webdataset(root / f"{name}.tar", [name.replace("/", " ").replace("-", "")])
    write_file(root / "train-2.tar.md5", "")
    write_file(root / "train.json", '{"shardlist": [{"url": "train-2.tar", "nsamples": 1}]}')
    assert list_texts(tmp_path, root) == ["more train1", "train2", "train10"]
    assert list_texts(tmp_path, root, "dev") == ["dev0"]
    expected = ["train2", "train10", "dev0", "more train1"]
    assert list_texts(tmp_path, ["train*", "**/*-[01].tar"], root=root) == expected
    with pytest.raises(RecipeError, match=r"no such file or directory: .*train-3\.tar$"):
        decode_entry(tmp_path, root / "train-{2..99999999999}.tar")


@pytest.mark.parametrize(("name", "mode"), [("a.tar.gz", "w:gz"), ("a.tar", "w:xz")])
def test_compressed_shard_is_rejected(tmp_path, name, mode):
    write_webdataset(tmp_path / "shards" / name, ["a"], mode=mode)
    with pytest.raises(RecipeError, match=f"{name} is compressed"):
        decode_entry(tmp_path, tmp_path / "shards")


@pytest.mark.parametrize("extra_bytes", [0, 100, 700])  # at a boundary, in a header, in the audio
def test_truncated_shard_is_named_and_its_whole_members_are_used(tmp_path, capsys, extra_bytes):
    shard = write_webdataset(tmp_path / "s/0.tar", ["a", "b", "c"])
    with tarfile.open(shard) as tar:
        os.truncate(shard, tar.getmember("c.flac").offset + extra_bytes)
    write_webdataset(tmp_path / "s/1.tar", ["d"])
    write_file(tmp_path / "s/2.tar", "")
    assert list_texts(tmp_path, tmp_path / "s") == ["a", "b", "d"]
    notices = capsys.readouterr().err.splitlines()
    assert [message.split()[1] for message in notices] == [str(shard), str(tmp_path / "s/2.tar")]


def test_rows_lost_from_a_shard_do_not_stop_training(tmp_path, capsys):
    directory = shutil.copytree(DIRECTORY / "shar/flac", tmp_path / "shar")
    os.truncate(directory / "recording.000000.tar", 5000)
    corpus = load_corpus(compose_config(tmp_path, train=directory, dev_share=0))
    assert corpus.train.get_arrow_column("text").to_pylist() == ["one", "one"]
    assert corpus.train.excluded_counts == {DAMAGED_SHARD: 2} and not corpus.skipped
    assert "recording.000000.tar is truncated" in capsys.readouterr().err
    (directory / "recording.000000.tar").unlink()
    with pytest.raises(RecipeError, match=r"cuts\.000000.* recording tar file .* is missing"):
        decode_entry(tmp_path, directory)


def test_replaced_shard_is_indexed_again_and_never_misread(tmp_path, monkeypatch):
    shard = write_webdataset(tmp_path / "a.tar", ["old"])
    os.utime(shard, (0, 0))
    config = compose_config(tmp_path, train=shard)
    (row,) = load_split("train", config.data)[0].table.to_pylist()
    with monkeypatch.context() as patch:
        patch.setattr(table, "_write_table", lambda *_: pytest.fail("the table was rebuilt"))
        assert decode_split(config) == [("old", 0.5)]
    write_webdataset(shard, ["new"])
    with pytest.raises(AudioError, match="shard has changed"):
        load_audio(make_clip(row), 16000)
    assert decode_split(config) == [("new", 0.5)]


def test_leaks_are_found_by_member(tmp_path):
    other_audio = AUDIO[:-1] + b"?"  # of the same size
    members = {"copy.flac": AUDIO, "copy.txt": "x", "other.flac": other_audio, "other.txt": "x"}
    members |= {"sp0.9-x.flac": encode_tone(0.6), "sp0.9-x.txt": "x"}
    members |= {"kept.flac": encode_tone(1), "kept.txt": "kept"}
    write_tar(tmp_path / "s/0.tar", members)
    dev = write_webdataset(tmp_path / "s/1.tar", ["x", "y"])
    corpus = load_corpus(compose_config(tmp_path, train=tmp_path / "s", dev=dev))
    paths = corpus.train.get_arrow_column("path").to_pylist()
    assert paths == [f"{tmp_path}/s/0.tar/{name}.flac" for name in ("other", "kept")]
    assert len(load_corpus(compose_config(tmp_path, train=dev)).train) == 1  # one is held out
