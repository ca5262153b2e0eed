"""One process, from the options to the directory."""

import math
import os
from itertools import chain, repeat
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recipe.data.corpus import Split
from recipe.model.recognizer import Recognizer
from recipe.runtime import system_resources
from recipe.training import datamodule
from recipe.training.callbacks.memory_check import find_largest_batches
from recipe.training.run_directory import find_output_directory
from tests.data.helpers import compose_config, write_audio, write_jsonl
from tests.training.runner import (
    load_checkpoint,
    patch_training_step,
    read_all_files,
    read_metrics,
    write_manifest,
)


def read_scalars(directory, name):
    # TensorBoard orders files by name, and the counter that ends a name is not padded.
    for path in list(directory.glob("tensorboard/events.*")):
        path.rename(path.with_suffix(f".{path.suffix[1:]:0>6}"))
    events = EventAccumulator(str(directory / "tensorboard")).Reload().Scalars(name)
    return [(event.step, event.value) for event in events]


@pytest.mark.parametrize("loss", ["ctc", "rnnt"])
def test_run_lowers_loss_and_writes_result_files(runner, loss):
    options = ("trainer.max_steps=30", "trainer.log_every_n_steps=1", "optim.lr=0.02")
    directory = runner.run_in_process("run", f"loss={loss}", *options)
    losses = [value for _, value in read_scalars(directory, "train_loss")]
    assert np.mean(losses[-4:]) < 0.9 * np.mean(losses[:4])
    results = read_metrics(directory)
    assert results["train_loss"] == pytest.approx(losses[-1])
    assert results["steps"] == len(losses) == 30
    assert (results["train_utterances"], results["skipped_utterances"]) == (7, 0)
    for name in ("dev_wer", "test_wer", "train_seconds", "audio_seconds_per_second"):
        assert 0 < results[name] < math.inf
    assert loss in OmegaConf.load(directory / "config.yaml").loss._target_.lower()
    assert load_checkpoint(directory / "last.ckpt")["global_step"] == 30
    assert load_checkpoint(directory / "best.ckpt")["tally"]["dev_wer"] == results["dev_wer"]


def test_missing_splits_have_null_error_rates(runner):
    options = ("data.dev=null", "data.test=null", "data.dev_share=0", "trainer.max_steps=2")
    directory = runner.run_in_process("run", *options, "trainer.val_check_interval=1")
    assert read_metrics(directory)["dev_wer"] is read_metrics(directory)["test_wer"] is None
    assert (directory / "best.ckpt").exists()


def test_validation_follows_interval_without_extra_final_run(runner):
    options = ("trainer.val_check_interval=4", "trainer.accumulate_grad_batches=2")
    steps = [
        step
        for step, _ in read_scalars(
            runner.run_in_process("a", *options, "trainer.max_steps=6"), "dev_wer"
        )
    ]
    other = [
        step
        for step, _ in read_scalars(
            runner.run_in_process("b", *options, "trainer.max_steps=5"), "dev_wer"
        )
    ]
    assert steps[:3] == [2, 4, 6]
    assert other[:3] == [2, 4, 5]
    assert len(steps) == len(other)


def test_time_limit_ends_the_run(runner):
    def advance_clock(module, batch):
        module.stats.seconds = 1000.0 * module.global_step

    with patch_training_step(advance_clock):
        directory = runner.run_in_process("run", "trainer.max_time=00:01:00:00")
    assert read_metrics(directory)["steps"] == 5


def test_non_finite_batch_changes_neither_weights_nor_optimiser(runner):
    states = []

    def inject_nan(module, batch):
        moments = module.trainer.optimizers[0].state.values()
        tensors = [*module.parameters(), *(t for state in moments for t in state.values())]
        states.append(torch.cat([tensor.detach().flatten() for tensor in tensors]))
        return batch._replace(audio=batch.audio * math.nan) if module.global_step == 2 else batch

    with patch_training_step(inject_nan):
        directory = runner.run_in_process("run", "trainer.max_steps=5")
    assert torch.equal(states[2], states[3])
    assert not torch.equal(states[3], states[4])
    assert states[4].isfinite().all()
    assert read_metrics(directory)["non_finite_steps"] == 1


def test_diverged_run_stops_and_names_the_rate(runner):
    nan_injection = patch_training_step(
        lambda _, batch: batch._replace(audio=batch.audio * math.nan)
    )
    with nan_injection, pytest.raises(SystemExit, match=r"diverged.*optim\.lr"):
        runner.run_in_process("run", "trainer.max_steps=100")


def test_out_of_memory_precedes_first_step_and_names_options(runner):
    steps = []
    full = mock.patch.object(Recognizer, "forward", side_effect=torch.OutOfMemoryError)
    message = r"out of memory: lower data\.batch_seconds=5 or data\.batch_cells"
    counted = patch_training_step(lambda *_: steps.append(1))
    with full, counted, pytest.raises(SystemExit, match=message):
        runner.run_in_process("run", "loss=rnnt")
    assert not steps


def test_largest_batches_are_those_of_most_audio_attention_and_cells():
    seconds, cells = np.array([9.0, 4, 4, 4, 2, 2, 1]), np.array([9, 4, 4, 4, 50, 2, 1])
    split = Split("train", None, np.arange(7), seconds, cells)
    assert find_largest_batches(split, [[0], [1, 2, 3], [4, 5], [6], []]) == [
        [1, 2, 3],
        [0],
        [4, 5],
    ]


@pytest.mark.parametrize("slot_margin", [1.1, 0.7])  # the second sends some batches by pipe
def test_workers_give_the_batches_of_the_main_process(runner, monkeypatch, slot_margin):
    monkeypatch.setattr(datamodule, "SLOT_MARGIN", slot_margin)

    def collect_batches(worker_count):
        batches = []
        with patch_training_step(lambda _, batch: batches.append(batch)):
            runner.run_in_process(
                f"{worker_count}", "trainer.max_steps=15", f"data.workers={worker_count}"
            )
        return batches

    torch.testing.assert_close(collect_batches(2), collect_batches(0), rtol=0, atol=0)


def test_cores_follow_affinity_quota_and_slurm(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(system_resources, "CPU_QUOTA", tmp_path / "cpu.max")
    assert system_resources.count_cores_per_rank(2) == 8
    system_resources.CPU_QUOTA.write_text("600000 100000\n")
    assert system_resources.count_cores_per_rank(2) == 3
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "5")
    assert system_resources.count_cores_per_rank(4) == 5


def list_run_directories(root):
    return sorted(path.parent for path in Path(root).rglob("metrics.json"))


@pytest.mark.parametrize("name", [None, "sweep"])
def test_each_job_of_a_sweep_has_its_own_directory(runner, name):
    with mock.patch("recipe.training.run_directory.datetime") as clock:
        clock.now.return_value.__format__ = lambda *_: "the-same-second"
        root = runner.run_in_process(name, "--multirun", "seed=3,4", "trainer.max_steps=1")
    assert [
        OmegaConf.load(directory / "config.yaml").seed for directory in list_run_directories(root)
    ] == [
        3,
        4,
    ]


def test_requeued_slurm_job_finds_its_directory(runner, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    runner.run_in_process(None, "trainer.max_steps=1")
    (directory,) = list_run_directories(runner.run_in_process(None, "trainer.max_steps=2"))
    assert directory.name.startswith("slurm-77")
    assert "resume from step 1" in capsys.readouterr().out
    assert (
        len(list_run_directories(runner.run_in_process(None, "trainer.max_steps=1", "seed=1"))) == 2
    )


@pytest.mark.parametrize(
    ("options", "expected_hash"),
    [([], "457608"), (["report.audio=true"], "457608"), (["report.audio=false"], "561762")],
)
def test_slurm_directory_of_version_0_1_0_is_found(runner, monkeypatch, options, expected_hash):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    expected = Path(f"outputs/slurm-77-{expected_hash}")
    expected.mkdir(parents=True)
    assert find_output_directory(compose_config(runner.root, *options)) == expected
    assert find_output_directory(compose_config(runner.root, "text.lowercase=false")) != expected


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.json", "report.html", "skipped.jsonl", "utterances.jsonl"]
)
def test_foreign_file_in_output_directory_is_not_replaced(runner, name):
    (directory := runner.root / "run").mkdir()
    file = write_manifest(directory / name, "train", 7)
    expected = read_all_files(directory)
    options = [f"data.train={file}"] if name == "utterances.jsonl" else []
    with pytest.raises(SystemExit, match=f"refusing to replace .*{name}"):
        runner.run_in_process("run", "trainer.max_steps=1", *options)
    assert read_all_files(directory) == expected


def test_unspaced_text_is_selected_and_reported_by_cer(runner, capsys):
    texts = ["今天下雨", "明天下雪", "", "[noise]", "今天下雪"]
    rows = [
        {"path": write_audio(runner.root / f"{index}.wav").name, "text": text}
        for index, text in enumerate(texts)
    ]
    train = write_jsonl(runner.root / "zh_train.jsonl", rows)
    dev = write_jsonl(runner.root / "zh_dev.jsonl", rows[-1:])
    options = f"data.train={train}", f"data.dev={dev}", "data.test=null", "trainer.max_steps=3"
    hypotheses = chain(["今", "今天下雨"], repeat("今天"))

    def recognize(model, *_):
        return module.corpus.tokenizer.encode([next(hypotheses)])

    def remember_module(current_module, _):
        nonlocal module
        module = current_module

    module = None
    with (
        patch_training_step(remember_module),
        mock.patch.object(Recognizer, "recognize", recognize),
    ):
        directory = runner.run_in_process("run", *options, "trainer.val_check_interval=1")
    assert load_checkpoint(directory / "best.ckpt")["global_step"] == 2
    output, results = capsys.readouterr().out, read_metrics(directory)
    assert (results["metric"], results["dev_cer"]) == ("cer", 25)
    assert "dev CER 25.00%" in output and "WER" not in output
    assert "2 with a blank transcript" in output and results["blank_transcripts"] == 2
    assert "left out 1 rows: audio that is in dev" in output and results["excluded_utterances"] == 1
