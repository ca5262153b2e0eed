import json

import pytest
import torch

from recipe.checkpoint.format import load_model, read_checkpoint
from recipe.cli.train import main as train_command
from recipe.training.callbacks.history import MIN_LOSS_POINTS, TrainingHistory
from recipe.training.callbacks.weight_averaging import WeightAveraging
from recipe.training.module import SpeechModule
from tests.fixtures.make import get_checkpoint_path

TEXTS = ["a b c", "one", "the cat sat", "so", "x y"]
FROM_CTC = f"finetune.checkpoint={get_checkpoint_path('ctc')}"
RUSSIAN = ["да", "дж a", "юг", "щи", "мы"]


@pytest.fixture
def run_finetuning(run_command, write_manifest, tmp_path):
    def run_finetuning(*options, texts=TEXTS, invoke=run_command):
        data = [f"data.{split}={write_manifest(texts)}" for split in ("train", "dev")]
        common = "data=files", "output_dir=run", "trainer.enable_progress_bar=false"
        outcome = invoke(train_command, *data, *common, "trainer.max_steps=2", *options)
        if invoke is not run_command:
            return outcome
        assert outcome[0] == 0, outcome[2]
        return load_model(tmp_path / "run/best.ckpt")

    return run_finetuning


def have_equal_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def test_fine_tuning_starts_from_the_checkpoints_model(checkpoint, run_finetuning):
    source, finetuned = (
        load_model(checkpoint),
        run_finetuning(f"finetune.checkpoint={checkpoint}", "optim.lr=1e-6"),
    )
    assert finetuned.tokenizer.model == source.tokenizer.model
    assert finetuned.model.config.loss == source.model.config.loss
    assert not have_equal_weights(finetuned.model, source.model)
    torch.testing.assert_close(
        finetuned.model.state_dict(), source.model.state_dict(), atol=1e-4, rtol=0
    )


def test_frozen_ctc_encoder_with_rnnt_head_has_no_backward_pass(run_finetuning):
    source, requires_grad_flags = load_model(get_checkpoint_path("ctc")), []

    def record_requires_grad(module, inputs, outputs):
        if isinstance(module, type(source.model.encoder)):
            requires_grad_flags.append(outputs[0].requires_grad)

    with torch.nn.modules.module.register_module_forward_hook(record_requires_grad):
        finetuned = run_finetuning(
            FROM_CTC, "loss=rnnt", "finetune.freeze_encoder=true", "optim.lr=1e-6"
        )
    assert set(requires_grad_flags) == {False}
    assert have_equal_weights(finetuned.model.encoder, source.model.encoder)
    assert finetuned.model.config.loss["joint_dim"] == source.model.config.encoder.dim
    heads = finetuned.model.head.ctc.state_dict(), source.model.head.state_dict()
    torch.testing.assert_close(*heads, atol=1e-4, rtol=0)


def test_replaced_vocabulary_keeps_weights_of_common_tokens(checkpoint, run_finetuning):
    options = f"finetune.checkpoint={checkpoint}", "finetune.vocabulary=replace", "optim.lr=1e-6"
    source, finetuned = (
        load_model(checkpoint),
        run_finetuning(*options, "tokenizer.units=char", texts=RUSSIAN),
    )
    assert "д" in finetuned.tokenizer.pieces
    rows = (
        loaded.model.head.output.weight[[loaded.tokenizer.pieces.index("a"), -1]]
        for loaded in (source, finetuned)
    )
    torch.testing.assert_close(*rows, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["finetune.freeze_encoder=true"], "need finetune.checkpoint"),
        (["finetune.checkpoint=none.ckpt"], "none.ckpt"),
        ([FROM_CTC, "finetune.vocabulary=new"], "extend, keep or replace"),
        ([FROM_CTC, "finetune.layers=-1"], "finetune.layers must be 0 or more"),
        ([FROM_CTC, "finetune.layers=0", "finetune.lora_rank=2"], "needs a trained block"),
        ([FROM_CTC, "finetune.vocabulary=extend"], "use finetune.vocabulary=replace"),
        ([FROM_CTC, "encoder.heads=4"], "encoder.heads is 2"),
        ([FROM_CTC, "encoder=small"], "encoder.dim is 16"),
        ([FROM_CTC, "features.sample_rate=8000"], "features.sample_rate is 16000"),
        ([FROM_CTC, "tokenizer.size=50"], "tokenizer.size needs"),
        ([FROM_CTC, "+gradinit=true"], "gradinit"),
        ([FROM_CTC], "use finetune.vocabulary=replace"),
        (["tokenizer.model=data.jsonl"], "not a SentencePiece model"),
    ],
)
def test_invalid_option_gives_one_line_error(run_finetuning, run_expecting_error, options, message):
    assert message in run_finetuning(*options, texts=RUSSIAN, invoke=run_expecting_error)


@pytest.mark.parametrize(("averaged_wer", "is_selected"), [(40.0, True), (60.0, False)])
def test_averaged_weights_are_selected_unless_dev_wer_increases(
    run_finetuning, tmp_path, monkeypatch, averaged_wer, is_selected
):
    wers, snapshots = iter([90.0, 50.0, averaged_wer, 50.0]), []
    score, end_batch = SpeechModule._score_split, WeightAveraging.on_train_batch_end

    def record_snapshot(self, trainer, module, *rest):
        snapshots.append(module.model.head.output.weight.detach().clone())
        end_batch(self, trainer, module, *rest)

    monkeypatch.setattr(
        SpeechModule, "_score_split", lambda *arguments: 0 * score(*arguments) + next(wers)
    )
    monkeypatch.setattr(WeightAveraging, "on_train_batch_end", record_snapshot)
    finetuned = run_finetuning(FROM_CTC, "trainer.max_steps=30", "average_share=0.5")
    expected = (snapshots[19] + snapshots[29]) / 2 if is_selected else snapshots[29]
    torch.testing.assert_close(finetuned.model.head.output.weight.detach(), expected)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["averaged"], metrics["dev_wer"]) == (is_selected, min(averaged_wer, 50))
    assert read_checkpoint(tmp_path / "run/last.ckpt")["callbacks"]["Finish"]["snapshots"] == 2
    assert (tmp_path / "run/report.html").read_text().count("<svg") == 2


def test_loss_history_is_bounded_and_covers_every_step():
    history = TrainingHistory()
    for step in range(1, 5001):
        history.record_loss(step, 2.0)
    assert MIN_LOSS_POINTS <= len(history.loss_points) <= 2 * MIN_LOSS_POINTS
    assert [sum(column) for column in zip(*history.loss_points, strict=True)][1:] == [10_000, 5000]


def test_resume_restores_averaged_weights_and_history(
    run_finetuning, run_command, tmp_path, monkeypatch
):
    options = FROM_CTC, "trainer.max_steps=30", "average_share=1", "trainer.val_check_interval=12"
    run_finetuning(*options)
    (tmp_path / "run").rename(tmp_path / "uninterrupted")
    step = SpeechModule.training_step

    def fail_at_step_26(self, *arguments):
        if self.global_step == 26:
            raise OSError("injected failure")
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SpeechModule, "training_step", fail_at_step_26)
        assert run_finetuning(*options, invoke=lambda *arguments: run_command(*arguments))[0] == 1
    run_finetuning(*options)
    paths = (tmp_path / name / "last.ckpt" for name in ("run", "uninterrupted"))
    resumed, uninterrupted = (read_checkpoint(path)["callbacks"]["Finish"] for path in paths)
    assert resumed["snapshots"] == 3
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "um a"),
        (["finetune.vocabulary=replace"], "a"),
        (["finetune.vocabulary=replace", "text.normalization=none"], "[um] A"),
    ],
)
def test_kept_vocabulary_keeps_its_normalization(run_finetuning, tmp_path, options, expected):
    source = f"finetune.checkpoint={get_checkpoint_path('ctc').with_name('v1_ctc.ckpt')}"
    finetuned = run_finetuning(source, *options, texts=["[um] A"])
    assert finetuned.tokenizer.normalize("[um] A") == expected
    assert json.loads((tmp_path / "run/utterances.jsonl").read_text())["reference"] == expected
