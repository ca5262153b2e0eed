"""Fine-tune a tiny random Parakeet model through the training command."""

import pytest
import torch
import yaml

from recipe.checkpoint.averaging import average_checkpoints
from recipe.checkpoint.format import get_model_weights, load_model, read_checkpoint
from recipe.cli.train import main as train_command
from recipe.errors import RecipeError
from recipe.model.subsampling import Subsampling
from recipe.training.module import SpeechModule
from tests.checkpoint.tiny_parakeet import write_tiny_parakeet
from tests.training.runner import read_metrics

TEXTS = ["one two", "six", "seven eight nine", "oh", "four five"]


@pytest.fixture
def finetune(run_command, write_manifest, tmp_path):
    write_tiny_parakeet(tmp_path / "parakeet")

    def finetune(*options, name="run", texts=TEXTS, expected_status=0):
        data = [f"data.{split}={write_manifest(texts)}" for split in ("train", "dev", "test")]
        common = "data=files", "finetune.checkpoint=parakeet", "trainer.enable_progress_bar=false"
        limits = "trainer.max_steps=2", "trainer.accelerator=cpu", "trainer.precision=32"
        arguments = *data, *common, *limits, f"output_dir={name}", "logger=none", *options
        status, _, stderr = run_command(train_command, *arguments)
        assert status == expected_status, stderr
        return stderr if status else tmp_path / name

    return finetune


@pytest.fixture
def set_dev_wers(monkeypatch):
    def set_dev_wers(*wers):
        score, remaining = SpeechModule._score_split, iter(wers)
        monkeypatch.setattr(
            SpeechModule, "_score_split", lambda *args: 0 * score(*args) + next(remaining, wers[-1])
        )

    return set_dev_wers


def list_changed_weights(path):
    source, weights = (load_model(model).model.state_dict() for model in ("parakeet", path))
    return {name for name in source if not torch.equal(source[name], weights[name])}


def test_frozen_layers_are_unchanged_and_absent_from_last_checkpoint(finetune, set_dev_wers):
    set_dev_wers(90, 80)
    directory = finetune("finetune.layers=1")
    changed = list_changed_weights(directory / "best.ckpt")
    assert changed == list_changed_weights(directory / "last.ckpt")
    assert {"head.output.weight", "encoder.blocks.2.attention.position_bias"} <= changed
    assert all(name.startswith(("head.", "encoder.blocks.2.")) for name in changed)
    last = read_checkpoint(directory / "last.ckpt")
    stored = [name for name in get_model_weights(last) if not name.startswith("features.")]
    assert all(name.startswith(("head.", "encoder.blocks.2.")) for name in stored)
    assert len(last["optimizer_states"][0]["state"]) == len(stored)


def test_best_checkpoint_is_the_starting_model_if_training_does_harm(finetune, set_dev_wers):
    set_dev_wers(10, 20)
    directory = finetune()
    assert not list_changed_weights(directory / "best.ckpt")
    assert read_metrics(directory)["dev_wer"] == read_metrics(directory)["initial_dev_wer"] == 10


def test_lora_checkpoints_equal_the_trained_model(finetune, set_dev_wers, monkeypatch):
    set_dev_wers(90, 80)
    inputs, outputs = (torch.randn(1, 8000), torch.tensor([8000])), []
    monkeypatch.setattr(
        SpeechModule,
        "on_validation_start",
        lambda self: outputs.append(self.model.encode(*inputs)[0]),
    )
    directory = finetune("finetune.layers=null", "finetune.lora_rank=2", "optim.lr=1e-2")
    assert not torch.allclose(outputs[0], outputs[1], atol=1e-2)
    for name in ("best.ckpt", "last.ckpt"):
        encoded = load_model(directory / name).model.encode(*inputs)[0]
        torch.testing.assert_close(encoded, outputs[1], atol=1e-4, rtol=0)
    best, last = (read_checkpoint(directory / name) for name in ("best.ckpt", "last.ckpt"))
    assert not any("lora" in name for name in best["state_dict"])
    assert all("lora" in name for name in last["state_dict"] if "encoder" in name)


def test_cache_runs_frozen_blocks_once_and_keeps_the_result(finetune, monkeypatch):
    row_counts = []

    def count_rows(module, inputs):
        if isinstance(module, Subsampling):
            row_counts.append(len(inputs[0]))

    options = "finetune.layers=1", "trainer.max_steps=6", "optim=sgd", "encoder.dropout=0"
    with torch.nn.modules.module.register_module_forward_pre_hook(count_rows):
        cached = finetune(*options)
    assert sum(row_counts) == 3 * len(TEXTS)  # each clip of each split
    monkeypatch.setattr("recipe.training.finetuning.has_constant_inputs", lambda _: False)
    uncached = finetune(*options, "activation_checkpointing=true", name="uncached")
    weights = (read_checkpoint(run / "last.ckpt")["state_dict"] for run in (cached, uncached))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [[], ["finetune.lora_rank=2"]])
def test_run_interrupted_at_any_step_resumes(finetune, monkeypatch, options):
    options = [*options, "trainer.max_steps=4", "checkpoint_minutes=0"]
    expected, step = finetune(*options, name="uninterrupted"), SpeechModule.training_step
    for failing_step in (0, 2):

        def fail(self, *arguments, failing_step=failing_step):
            if self.global_step == failing_step:
                raise OSError("injected failure")
            return step(self, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(SpeechModule, "training_step", fail)
            finetune(*options, expected_status=1)
    runs = finetune(*options), expected
    torch.testing.assert_close(*(read_checkpoint(run / "last.ckpt")["state_dict"] for run in runs))
    assert read_metrics(runs[0])["initial_dev_wer"] == read_metrics(expected)["initial_dev_wer"]


def test_changed_source_model_is_rejected(finetune, tmp_path):
    directory = finetune("finetune.layers=1")
    write_tiny_parakeet(tmp_path / "parakeet", seed=1)
    assert "have changed" in finetune("finetune.layers=1", "trainer.max_steps=3", expected_status=1)
    with pytest.raises(RecipeError, match="have changed"):
        load_model(directory / "last.ckpt")
    (tmp_path / "parakeet").rename(tmp_path / "moved")
    with pytest.raises(RecipeError, match="needs the frozen layers"):
        load_model(directory / "last.ckpt")
    assert "Suno.ai" in load_model(directory / "best.ckpt").attribution


def test_attribution_survives_further_fine_tuning_and_averaging(finetune):
    finetune(name="first")
    directory = finetune("finetune.checkpoint=first/best.ckpt")
    attribution = average_checkpoints([directory / "best.ckpt"] * 2)["attribution"]
    assert attribution.count("CC BY 4.0") == attribution.count("modified by fine-tuning") == 1


def test_pretrained_defaults_apply_only_to_unset_options(finetune):
    directory = finetune("optim.lr=1e-5", "augment=default")
    config = yaml.safe_load((directory / "config.yaml").read_text())
    assert (config["optim"]["name"], config["optim"]["lr"]) == ("adamw", 1e-5)
    assert config["data"]["batch_seconds"] == 20 and config["data"]["epochs"] < 20
    assert (config["augment"]["frequency_masks"], config["splice"]["share"]) == (2, 0)
    assert config["noise"]["share"] == 0
    directory = finetune("noise.min_snr_db=0", name="noisy")
    assert yaml.safe_load((directory / "config.yaml").read_text())["noise"]["share"] > 0


def test_missing_characters_extend_the_vocabulary(finetune):
    source = load_model("parakeet")
    loaded = load_model(finetune(texts=[*TEXTS[:4], "four 5"]) / "best.ckpt")
    assert loaded.tokenizer.pieces == [*source.tokenizer.pieces, "5"]
    assert loaded.tokenizer.decode(loaded.tokenizer.encode(["four 5"])[0]) == "four 5"


def test_capitalized_words_split_and_start_as_their_lower_case_forms(finetune):
    texts = ["One two.", "Six?", "Seven, Eight nine.", "Oh!", "Four five."]
    directory = finetune("text.normalization=none", "optim.lr=0", texts=texts)
    source, loaded = load_model("parakeet"), load_model(directory / "best.ckpt")
    assert list(map(loaded.tokenizer.decode, loaded.tokenizer.encode(texts))) == texts
    for word in ("One", "Six", "Seven", "Eight"):
        (tokens,), (expected,) = loaded.tokenizer.encode([word]), source.tokenizer.encode([word])
        actual_weight, expected_weight = (m.model.head.output.weight for m in (loaded, source))
        assert torch.equal(actual_weight[tokens], expected_weight[expected])
        assert (
            loaded.model.head.output.bias[tokens] < source.model.head.output.bias[expected]
        ).any()


@pytest.mark.parametrize(
    ("vocabulary", "transform", "expected"),
    [("keep", str.capitalize, "extend"), ("extend", str.upper, "replace")],
)
def test_capitals_that_the_vocabulary_cannot_take_are_rejected(
    finetune, vocabulary, transform, expected
):
    options = "text.normalization=none", f"finetune.vocabulary={vocabulary}"
    stderr = finetune(*options, texts=list(map(transform, TEXTS)), expected_status=1)
    assert f"use finetune.vocabulary={expected}" in stderr


@pytest.mark.parametrize("loss", ["ctc", "rnnt"])
def test_tdt_encoder_trains_under_a_new_head_and_vocabulary(finetune, tmp_path, loss):
    write_tiny_parakeet(tmp_path / "tdt", "tdt")
    directory = finetune("finetune.checkpoint=tdt", f"loss={loss}", texts=["да", "юг"] * 2)
    loaded, source = load_model(directory / "best.ckpt"), load_model("tdt", requires_head=False)
    assert "д" in "".join(loaded.tokenizer.pieces)
    assert loaded.model.head.has_label_context == (loss == "rnnt")
    output_gain = loaded.model.encoder.blocks[-1].norm.weight.detach()
    torch.testing.assert_close(output_gain, torch.ones(32), atol=0.01, rtol=0)
    frozen = (model.model.encoder.subsampling.state_dict() for model in (loaded, source))
    torch.testing.assert_close(*frozen, atol=0, rtol=0)


def test_transducer_starts_from_the_ctc_head(finetune, set_dev_wers):
    set_dev_wers(10, 20)  # so that best.ckpt is the starting model
    directory = finetune("loss=rnnt")
    first, last = (load_model(directory / name).model for name in ("best.ckpt", "last.ckpt"))
    encoder_step = (last.encoder.blocks[-1].norm.bias - first.encoder.blocks[-1].norm.bias).abs()
    head_step, head = (last.head.project.bias - first.head.project.bias).abs(), first.head
    assert (head_step.max() / encoder_step.max()).item() == pytest.approx(0.02, rel=0.2)
    ctc = load_model("parakeet").model.head
    encoded = 0.3 * torch.randn(20, 32)
    start = torch.full((20, head.context), head.blank)
    logits = head.joint(head.project(encoded), head.predictor(start))
    torch.testing.assert_close(logits, ctc.output(encoded), atol=0.05, rtol=0)
    start[:, -1] = 7
    change = head.joint(head.project(encoded), head.predictor(start)) - logits
    assert (change.argmin(1) == 7).all()
