"""Train and evaluate on shards, with sampling weights."""

import json
from unittest import mock

import pytest

from recipe.cli.evaluate import main as evaluate_command
from recipe.training.callbacks import gradinit
from tests.data.test_shards import write_tar
from tests.fixtures.make_shards import DIRECTORY, encode_tone
from tests.training.runner import assert_bitwise_equal
from tests.training.test_resume import signal_self


def test_weighted_run_on_shards_resumes_exactly_and_is_evaluated(runner, capsys, run_command):
    for index in range(3):
        members = {"a.flac": encode_tone(1 + index / 4), "a.txt": "ten"}
        write_tar(runner.root / f"s-{index}.tar", members)
    options = [f"data.train=[s-{{0..1}}.tar,{DIRECTORY}/webdataset]", "data.weights=[1,3]"]
    options += [f"data.dev={DIRECTORY}/shar/opus", "data.test=s-2.tar", "data.batch_seconds=2"]
    options += ["trainer.max_steps=11"]  # past the first alignment pass
    uninterrupted = runner.run_in_process("uninterrupted", *options)
    summary = capsys.readouterr().out
    assert "s-{0..1}.tar: 2 utterances" in summary and "(2.00 passes per epoch)" in summary
    with signal_self(3), pytest.raises(SystemExit):
        runner.run_in_process("interrupted", *options)
    assert_bitwise_equal(runner.run_in_process("interrupted", *options), uninterrupted)

    options = [f"checkpoint={uninterrupted}/best.ckpt", "report.audio=true", "output_dir=out"]
    assert run_command(evaluate_command, *options, "data.test=s-{1..2}.tar")[0] == 0
    rows = map(json.loads, (runner.root / "out/utterances.jsonl").read_text().splitlines())
    assert [(row["path"], row["seconds"]) for row in rows] == [
        (f"{runner.root}/s-1.tar/a.flac", 1.25),
        (f"{runner.root}/s-2.tar/a.flac", 1.5),
    ]
    assert (runner.root / "out/report.html").read_text().count("data:audio/flac") == 2


def test_gradinit_reads_no_set_of_weight_zero(runner):
    write_tar(runner.root / "s.tar", {"a.flac": encode_tone(1), "a.txt": "ten"})
    options = ["data.train=[s.tar,train.jsonl]", "data.weights=[1,0]", "trainer.max_steps=1"]
    with mock.patch.object(
        gradinit, "compute_loss_per_token", wraps=gradinit.compute_loss_per_token
    ) as compute_loss:
        runner.run_in_process("run", *options, "+gradinit=true", "init.iterations=2")
    assert {row for call in compute_loss.call_args_list for row in call.args[1].rows} == {0}
