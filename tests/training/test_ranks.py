"""Several ranks, on the CPU."""

import json
import math
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from recipe.runtime.distributed import gather_from_ranks
from recipe.training.launch import ProcessTopology, detect_launcher_topology
from tests.training.runner import (
    PROCESS_TIMEOUT_SECONDS,
    load_checkpoint,
    patch_training_step,
    read_metrics,
)

# At a rate of zero the weights stay put, and SGD's first momentum is the gradient.
ONE_GRADIENT = (
    "optim=sgd",
    "optim.lr=0",
    "optim.weight_decay=0",
    "trainer.gradient_clip_val=0",
    "trainer.max_steps=1",
    "trainer.precision=32",
    "loss=rnnt",
)


def disable_randomness(module, batch):
    module.model.eval()
    module.on_test_end = lambda: Path(f"transcripts{module.global_rank}").write_text(
        json.dumps([(item.reference, item.hypothesis) for item in module.utterances["test"]])
    )


def read_gradient(directory):
    state = load_checkpoint(directory / "last.ckpt")["optimizer_states"][0]["state"]
    return torch.cat([state[index]["momentum_buffer"].flatten() for index in sorted(state)])


def test_two_ranks_match_single_process_gradient_and_transcripts(runner):
    expected = []

    def differentiate(module, batch):
        disable_randomness(module, batch)
        assert len(batch.rows) == 7
        losses = module.model(batch.audio, batch.lengths, batch.targets, batch.target_lengths)
        groups = module.trainer.optimizers[0].param_groups
        weights = [weight for group in groups for weight in group["params"]]
        per_token = losses.sum() / (batch.target_lengths + 1).sum()
        expected.extend(part.flatten() for part in torch.autograd.grad(per_token, weights))

    with patch_training_step(differentiate):
        one = runner.run_in_process("one", *ONE_GRADIENT, "data.batch_seconds=1000")
    transcripts = json.loads(Path("transcripts0").read_text())
    assert len(transcripts) == 5
    assert len({hypothesis for _, hypothesis in transcripts}) > 1
    # One clip to a batch: in the fourth, and in the whole dev set, the second rank has none.
    options = ("data.batch_seconds=0.1", "trainer.accumulate_grad_batches=4")
    runner.run_ranks("two", *ONE_GRADIENT, *options, count=2, action=disable_randomness)
    for directory in (one, runner.root / "two"):
        torch.testing.assert_close(read_gradient(directory), torch.cat(expected))
    for rank in range(2):
        assert json.loads(Path(f"transcripts{rank}").read_text()) == transcripts
    for name in ("dev_wer", "test_wer", "test_cer", "train_loss"):
        assert read_metrics(runner.root / "two")[name] == pytest.approx(read_metrics(one)[name])


def inject_nan_on_rank_one(module, batch):
    rank, step = module.global_rank, module.global_step
    with torch.inference_mode():  # as evaluation on GPUs is
        assert gather_from_ranks([rank]) == [0, 1]
    weights = torch.cat([weight.detach().flatten() for weight in module.parameters()])
    torch.save((batch.rows, weights), f"seen{rank}-{step}")
    return batch._replace(audio=batch.audio * math.nan) if (rank, step) == (1, 1) else batch


def test_two_nodes_share_gradinit_directory_and_data_and_skip_non_finite_step(runner):
    options = ("+gradinit=true", "init.iterations=2", "data.batch_seconds=0.1")
    options += ("trainer.max_epochs=2",)
    outputs = runner.run_ranks(None, *options, count=2, nodes=2, action=inject_nan_on_rank_one)
    assert outputs[1] == ""
    assert "warn" not in outputs[0].lower()
    (directory,) = (runner.root / "outputs").iterdir()
    assert (directory / "gradinit.json").exists()
    assert (read_metrics(directory)["steps"], read_metrics(directory)["non_finite_steps"]) == (8, 1)
    seen = [[load_checkpoint(f"seen{rank}-{step}") for rank in range(2)] for step in range(8)]
    rows = [row for step in seen for batch_rows, _ in step for row in batch_rows]
    assert sorted(rows[:7]) == sorted(rows[7:]) == list(range(7))
    assert rows[:7] != rows[7:]
    assert all(torch.equal(first[1], second[1]) for first, second in seen)
    moved = [not torch.equal(seen[step][0][1], seen[step + 1][0][1]) for step in range(3)]
    assert moved == [True, False, True]


def test_ranks_with_different_options_are_rejected(runner):
    outputs = runner.run_ranks("run", "seed=${oc.env:RANK}", count=2, status=1)
    assert all("ranks 0 and 1 differ in seed" in output for output in outputs)


def test_command_spawns_ranks_and_forwards_signals(runner):
    process = runner.start("run", "trainer.devices=2", "trainer.max_steps=100000")
    last, deadline = runner.root / "run/last.ckpt", time.monotonic() + PROCESS_TIMEOUT_SECONDS
    while not last.exists() and process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    os.kill(process.pid, signal.SIGINT)
    output = runner.wait_for_exit(process, 128 + signal.SIGINT)
    step = load_checkpoint(last)["global_step"]
    assert output.count("Saved step") == output.count(f"Saved step {step}.") == 1
    assert (
        read_metrics(runner.run_in_process("run", f"trainer.max_steps={step + 1}"))["steps"]
        == step + 1
    )


def test_srun_variables_determine_topology(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "120034", "SLURM_NTASKS": "8"})
    assert detect_launcher_topology() is None  # a batch script that does not use srun
    os.environ.update(SLURM_STEP_NUM_TASKS="8", SLURM_STEP_NUM_NODES="2", SLURM_PROCID="5")
    os.environ.update(SLURM_LOCALID="1", SLURM_STEP_NODELIST="gpu[03-04]")
    assert detect_launcher_topology() == ProcessTopology(devices=4, num_nodes=2)
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    assert [os.environ[name] for name in names] == ["5", "1", "1", "8", "gpu03", "15034"]
