"""The rates beside the total WER: without case and punctuation, and of each dev and test set."""

import csv
import json

import jiwer
import pytest

from recipe.cli.evaluate import main as evaluate_command
from recipe.text.normalization import normalize
from recipe.training.module import SpeechModule
from tests.training.runner import read_metrics

FROZEN_MODEL = "optim.lr=0", "trainer.max_steps=1", "trainer.precision=32", "logger=csv"


@pytest.fixture
def set_options(runner):
    """Add case and punctuation to the transcripts, and use two sets as both dev and test."""
    for split in ("train", "test"):
        path = runner.root / f"{split}.jsonl"
        rows = map(json.loads, path.read_text().splitlines())
        lines = [json.dumps(row | {"text": f"{row['text'].capitalize()}."}) for row in rows]
        path.write_text("\n".join(lines))
    (runner.root / "near.jsonl").write_text("\n".join(lines[:2]))
    (runner.root / "far.jsonl").write_text("\n".join(lines[2:]))
    return [f"data.{split}=[near.jsonl,far.jsonl]" for split in ("dev", "test")]


def read_utterances(directory):
    return list(map(json.loads, (directory / "utterances.jsonl").read_text().splitlines()))


def compute_expected_wer(rows, transform=str):
    columns = ([transform(row[key]) for row in rows] for key in ("reference", "hypothesis"))
    return pytest.approx(100 * jiwer.wer(*columns))


def test_training_reports_each_set_with_and_without_formatting(
    runner, set_options, monkeypatch, capsys
):
    def emit_unformatted_references(module, batch, batch_index):
        column = (module.corpus.test if module.trainer.testing else module.corpus.dev).table["text"]
        texts = [normalize(column[row].as_py()) if row else "" for row in batch.rows]
        module._hypotheses += zip(batch.rows, texts, strict=True)

    for name in ("validation_step", "test_step"):
        monkeypatch.setattr(SpeechModule, name, emit_unformatted_references)
    directory = runner.run_in_process("run", *FROZEN_MODEL, *set_options, "text.normalization=none")
    metrics, rows = read_metrics(directory), read_utterances(directory)
    stdout, page = capsys.readouterr().out, (directory / "report.html").read_text()
    (log_path,) = directory.rglob("metrics.csv")
    logged_rows = csv.DictReader(log_path.read_text().splitlines())
    logged = {name: float(value) for row in logged_rows for name, value in row.items() if value}
    assert [row["set"] for row in rows] == ["near.jsonl"] * 2 + ["far.jsonl"] * 3
    for split in ("dev", "test"):
        for name, transform in (("wer", str), ("normalized_wer", normalize)):
            key = f"{split}_{name}"
            assert metrics[key] == logged[key] == compute_expected_wer(rows, transform)
            for set_name, set_rows in (("near.jsonl", rows[:2]), ("far.jsonl", rows[2:])):
                rate = metrics[f"{split}_sets"][set_name][name]
                assert rate == logged[f"{key}/{set_name}"]
                assert rate == compute_expected_wer(set_rows, transform)
                assert stdout.count(f" {rate:.2f}%") >= 2
                assert page.count(f">{rate:.2f}%") >= 2
    assert metrics["test_wer"] > metrics["test_normalized_wer"] > 0
    assert metrics["test_sets"]["far.jsonl"]["normalized_wer"] == 0


def test_two_ranks_and_evaluate_give_the_same_set_rates(runner, set_options, run_command):
    runner.run_ranks("run", *FROZEN_MODEL, *set_options, "text.normalization=none", count=2)
    options = "checkpoint=run/best.ckpt", *set_options, "output_dir=scores"
    _, stdout, _ = run_command(evaluate_command, *options)
    trained, evaluated = (read_metrics(runner.root / name) for name in ("run", "scores"))
    for key in ("test_wer", "test_normalized_wer", "test_normalized_cer"):
        assert trained[key] == evaluated[key]
    for name, expected in evaluated["sets"].items():
        assert f"  {name}: WER {expected['wer']:.2f}%; " in stdout
        for split in ("dev", "test"):
            assert trained[f"{split}_sets"][name]["cer_counts"] == expected["cer_counts"]
    assert [scores["utterances"] for scores in evaluated["sets"].values()] == [2, 3]


def test_dev_sets_are_those_of_the_best_checkpoint(runner, set_options, monkeypatch):
    """The last weights are worse than those of step 1, and a test set follows."""

    def emit_by_weights(module, batch, batch_index):
        weight_sum = module.model.head.output.weight.sum().item()
        is_best = first_weight_sums.setdefault("sum", weight_sum) == weight_sum
        column = module.corpus.dev.table["text"]
        module._hypotheses += [(row, column[row].as_py() * is_best) for row in batch.rows]

    first_weight_sums = {}
    monkeypatch.setattr(SpeechModule, "validation_step", emit_by_weights)
    options = "trainer.max_steps=2", "trainer.val_check_interval=1", "logger=none"
    metrics = read_metrics(runner.run_in_process("run", set_options[0], *options))
    assert [scores["wer"] for scores in metrics["dev_sets"].values()] == [0, 0]
    assert not [key for key in metrics if "normalized" in key or key == "test_sets"]
