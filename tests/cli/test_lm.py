import gzip
import json
import shutil

import pytest

import recipe
from recipe.cli import evaluate, lm, transcribe
from recipe.inference.transcriber import Transcriber
from tests.fixtures.make import get_checkpoint_path

CTC = get_checkpoint_path("ctc")
TEXTS = ["One, two!", "the cat sat", "a tea", "to", "no one"]


@pytest.fixture
def train_model(tmp_path, run_command):
    def train_model(checkpoint, texts=TEXTS):
        (tmp_path / "text.txt").write_text("\n".join(texts))
        assert run_command(lm.main, checkpoint, "text.txt", "-o", "lm.arpa", "--overwrite")[0] == 0
        return tmp_path / "lm.arpa"

    return train_model


def test_each_layout_of_the_text_gives_the_same_model(
    tmp_path, write_manifest, train_model, run_command
):
    expected = train_model(CTC).read_bytes()
    (tmp_path / "kaldi").mkdir()
    files = {
        "windows.TXT": "\ufeff" + "\r\n \r\n".join(TEXTS).upper(),
        "table.txt": "path\ttext\n" + "".join(f"{i}.wav\t{t}\n" for i, t in enumerate(TEXTS)),
        "kaldi/wav.scp": "".join(f"u{index} {index}.wav\n" for index in range(len(TEXTS))),
        "kaldi/text": "".join(f"u{index} {text}\n" for index, text in enumerate(TEXTS)),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "first.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS[:2]).encode()))
    parts = ["first.txt.gz", write_manifest(TEXTS[2:])]
    for paths in [*([name] for name in [*files, "kaldi"]), parts]:
        assert run_command(lm.main, CTC, *paths, "-o", "new/lm.gz", "--overwrite")[0] == 0
        assert gzip.decompress((tmp_path / "new/lm.gz").read_bytes()) == expected, paths


def test_lm_command_rejects_invalid_input_and_keeps_files(
    tmp_path, train_model, run_expecting_error
):
    expected = train_model(CTC).read_bytes()
    (tmp_path / "empty.txt").write_text("...\n")
    (tmp_path / "wide.txt").write_text("one two", "utf-16")
    for arguments, message in [
        (["text.txt", "-o", "lm.arpa"], "--overwrite"),
        (["text.txt", "-o", "text.txt", "--overwrite"], "an input"),
        (["missing.txt", "-o", "lm.arpa", "--overwrite"], "missing.txt"),
        (["empty.txt", "-o", "lm.arpa", "--overwrite"], "no words"),
        (["wide.txt", "-o", "lm.arpa", "--overwrite"], "UTF-8"),
        (["text.txt", "-o", "lm.arpa", "--overwrite", "--order=0"], "order"),
    ]:
        assert message in run_expecting_error(lm.main, CTC, *arguments)
    assert (tmp_path / "lm.arpa").read_bytes() == expected


def test_language_model_and_hotwords_change_the_transcript(
    checkpoint, clips, tmp_path, train_model, run_command
):
    def transcribe_clip(*options):
        status, stdout, stderr = run_command(transcribe.main, checkpoint, clips[2], *options)
        assert status == 0
        return stdout.rstrip("\n").split("\t")[1], stderr

    plain, _ = transcribe_clip("--beam=16")
    assert "tea" not in plain
    path = train_model(checkpoint, ["tea"] * 50)
    assert transcribe_clip("--lm", path, "--lm-weight=20", "--token-bonus=1") == ("tea", "")
    (tmp_path / "names.txt").write_text("\ufeffTea\r\n\r\nλφψ\r\n")
    text, stderr = transcribe_clip("--hotwords=names.txt", "--hotword-weight=10")
    assert "tea" in text.split()
    assert "λφψ" in stderr
    model = recipe.load(checkpoint)
    assert model.transcribe(clips[2], hotwords=["tea"], hotword_weight=10) == [text]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lm=missing.arpa"], "missing.arpa"),
        (["--lm=lm.arpa", "--beam=1"], "beam"),
        (["--lm=lm.arpa", "--lm-weight=nan"], "lm_weight"),
        (["--lm-weight=1"], "lm is not"),
        (["--hotwords=missing.txt"], "missing.txt"),
        (["--hotwords=wide.txt"], "UTF-8"),
    ],
)
def test_invalid_search_option_is_rejected(clips, tmp_path, run_expecting_error, options, message):
    (tmp_path / "wide.txt").write_text("tea", "utf-16-le")
    assert message in run_expecting_error(transcribe.main, CTC, clips[0], *options)


def test_tuning_encodes_dev_once_and_applies_the_best_setting(
    clips, tmp_path, write_manifest, train_model, run_command, run_expecting_error, monkeypatch
):
    path, model = train_model(CTC), recipe.load(CTC)
    texts = model.transcribe(clips, lm=path, lm_weight=0, token_bonus=0)
    shutil.copy(write_manifest(texts), "test.jsonl")
    encode_chunks, encoded_chunks = Transcriber.encode_chunks, []
    monkeypatch.setattr(
        Transcriber,
        "encode_chunks",
        lambda self, chunks: encoded_chunks.extend(chunks) or encode_chunks(self, chunks),
    )
    arguments = evaluate.main, f"checkpoint={CTC}", "data.test=test.jsonl", "output_dir=out"
    run_command(*arguments, "lm=lm.arpa")
    default_wer = json.loads((tmp_path / "out/metrics.json").read_text())["wer"]
    arguments += "lm=lm.arpa", "tune=true"
    assert "data.dev" in run_expecting_error(*arguments)
    for split, pass_count in (("dev", 1), ("test", 2)):
        encoded_chunks.clear()
        _, stdout, _ = run_command(*arguments, "data.dev=data.jsonl", f"split={split}")
        metrics = json.loads((tmp_path / "out/metrics.json").read_text())
        assert len(encoded_chunks) == pass_count * len(clips)
        assert metrics["wer"] < default_wer
        weights = {name: metrics[name] for name in ("lm_weight", "token_bonus")}
        rows = map(json.loads, (tmp_path / "out/utterances.jsonl").read_text().splitlines())
        assert [row["hypothesis"] for row in rows] == model.transcribe(clips, lm=path, **weights)
        assert f"lm_weight={metrics['lm_weight']:g} " in stdout
