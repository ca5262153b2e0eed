"""Loggers, callbacks, the user's own classes, and repeating a run from its saved config."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import recipe
from recipe.errors import RecipeError
from recipe.runtime import registry
from recipe.training.module import SpeechModule
from tests.training.runner import (
    DEMO,
    assert_bitwise_equal,
    call_train_command,
    load_checkpoint,
    patch_training_step,
    read_metrics,
)

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/extending.md").read_text()
COMMANDS = {
    re.search(r"my_package\.(\w+)", line)[1]: line.split()
    for line in re.findall(r"^asr-train (.*)", PAGE, re.MULTILINE)
}


@pytest.fixture
def example_package(runner, monkeypatch):
    (runner.root / "my_package.py").write_text(
        re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    )
    monkeypatch.syspath_prepend(runner.root)
    monkeypatch.setattr(registry, "_registered_targets", set())
    yield
    sys.modules.pop("my_package", None)


@pytest.mark.parametrize(
    ("name", "template"),
    [("PrintErrorRate", "step 2: {:.1f}% WER"), ("PrintingLogger", "at 2: {{'dev_wer': {}}}")],
)
def test_documented_callback_and_logger_see_dev_wer(
    runner, example_package, capsys, name, template
):
    directory = runner.run_in_process("run", "trainer.max_steps=2", *COMMANDS[name])
    assert template.format(read_metrics(directory)["dev_wer"]) in capsys.readouterr().out


@pytest.mark.parametrize("name", ["MLPHead", "StackingEncoder"])
def test_documented_class_trains_resumes_and_loads_only_once_registered(
    runner, example_package, monkeypatch, name
):
    runner.run_in_process("run", "trainer.max_steps=1", *COMMANDS[name])
    checkpoint = runner.run_in_process("run", "trainer.max_steps=2", *COMMANDS[name]) / "best.ckpt"
    target, audio = f"my_package.{name}", DEMO / "audio/adam.opus"
    registry._registered_targets.clear()
    del sys.modules["my_package"]
    with pytest.raises(RecipeError, match=f"{target}.*RECIPE_PLUGINS"):
        recipe.load(checkpoint)
    assert "my_package" not in sys.modules
    with monkeypatch.context() as patch:
        patch.setenv("RECIPE_PLUGINS", f"other.Class,{target}")
        expected = recipe.load(checkpoint).transcribe([audio])
    recipe.register(target)
    transcriber = recipe.load(checkpoint)
    assert name in {type(module).__name__ for module in transcriber.model.children()}
    assert transcriber.transcribe([audio]) == expected != [None]


def test_csv_logger_keeps_the_rows_of_each_restart_and_no_option_reaches_a_checkpoint(runner):
    options = (
        "logger=[csv,tensorboard]",
        "+logger.csv.prefix=secret",
        "trainer.log_every_n_steps=1",
    )
    runner.run_in_process("run", *options, "trainer.max_steps=2")
    directory = runner.run_in_process("run", *options, "trainer.max_steps=4")
    steps = [
        [row["step"] for row in csv.DictReader(path.read_text().splitlines()) if row["secret-lr"]]
        for path in sorted(directory.glob("csv/*/metrics.csv"))
    ]
    assert steps == [["0", "1"], ["2", "3"]]
    assert (directory / "tensorboard").exists()
    assert b"secret" not in (directory / "best.ckpt").read_bytes()


def test_csv_logger_writes_each_row_during_the_run(runner):
    path, line_counts = runner.root / "run/csv/version_0/metrics.csv", []

    def count_lines(*_):
        line_counts.append(len(path.read_text().splitlines()) if path.exists() else 0)

    options = "logger=csv", "trainer.max_steps=3", "trainer.val_check_interval=1"
    with patch_training_step(count_lines):
        runner.run_in_process("run", *options)
    assert line_counts[0] < line_counts[1] < line_counts[2]


def test_early_stopping_ends_the_run_and_a_rerun_takes_no_step(runner, monkeypatch):
    score_split, wers = SpeechModule._score_split, {2: 50.0, 4: 40.0}

    def replace_wer(module, split):
        score_split(module, split)
        return wers.get(module.global_step, 45.0)

    monkeypatch.setattr(SpeechModule, "_score_split", replace_wer)
    options = ("callbacks=early_stopping", "callbacks.early_stopping.patience=2")
    options += ("trainer.max_steps=100", "trainer.val_check_interval=2")
    for _ in ("new", "repeated"):
        directory = runner.run_in_process("run", *options)
        assert (read_metrics(directory)["steps"], read_metrics(directory)["dev_wer"]) == (8, 40)
    assert load_checkpoint(directory / "best.ckpt")["global_step"] == 4


def test_stop_during_accumulation_finishes_and_saves_the_step(runner):
    def request_stop(module, batch):
        module.trainer.should_stop |= module.global_step == 2 and not module.is_accumulating

    with patch_training_step(request_stop):
        directory = runner.run_in_process(
            "run", "trainer.max_steps=9", "trainer.accumulate_grad_batches=3"
        )
    assert (
        read_metrics(directory)["steps"]
        == load_checkpoint(directory / "last.ckpt")["global_step"]
        == 3
    )


def test_model_checkpoint_callback_monitors_dev_wer(runner):
    callback = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:dev_wer,dirpath:top}"
    options = ("trainer.max_steps=3", "trainer.val_check_interval=2")
    (path,) = (
        runner.run_in_process("run", f"+callbacks.top={callback}", *options) / "top"
    ).iterdir()
    assert load_checkpoint(path)["global_step"] == 2
    assert isinstance(recipe.load(path).model, torch.nn.Module)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("+callbacks.a._target_=no.Class", "callbacks.a: .*no.Class"),
        ("+callbacks.a._target_=builtins.dict", "callbacks.a: .* not a Lightning Callback"),
        ("+callbacks.a=1", "callbacks.a must be a mapping"),
        ("+trainer.logger=csv", "use the config group"),
        ("loss._target_=builtins.dict", "not a subclass of Head"),
    ],
)
def test_invalid_extension_is_named(runner, option, message):
    with pytest.raises(SystemExit, match=message):
        runner.run_in_process("run", option)


def test_saved_config_repeats_a_fine_tuning_run(runner):
    pretrained = (
        runner.run_in_process("pretrained", "trainer.max_steps=1", "loss=rnnt") / "best.ckpt"
    )
    options = (f"finetune.checkpoint={pretrained}", "encoder.dropout=0.3", "trainer.max_steps=3")
    original = runner.run_in_process("original", *options)
    call_train_command(
        ["--config-path", "original", "--config-name", "config", "output_dir=repeated"]
    )
    assert_bitwise_equal(runner.root / "repeated", original)
    assert not (runner.root / "outputs").exists()


def test_command_finds_its_configs_beside_another_conf_package(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/__init__.py").touch()
    (tmp_path / "conf/train.yaml").write_text("other: 1\n")
    code = f"import sys; sys.path.append({str(ROOT)!r}); from recipe.cli.train import main; main()"
    command = [sys.executable, "-c", code, "--cfg", "job"]
    assert "checkpoint_minutes" in subprocess.check_output(command, cwd=tmp_path, text=True)
