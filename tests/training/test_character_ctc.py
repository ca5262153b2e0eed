"""The auxiliary CTC loss on characters."""

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf

import recipe
from recipe.heads.character_ctc import CharacterCTC
from recipe.training import initialization
from tests.training.runner import assert_bitwise_equal, load_checkpoint, patch_training_step
from tests.training.test_resume import signal_self

SPELLINGS = ["", " ab", "b", " cab"]
ALPHABET = " abc"
SUBWORD_OPTIONS = "tokenizer.units=bpe", "tokenizer.size=50", "trainer.max_steps=3", "logger=none"
WEIGHT_NAME = "model.character_ctc.head.output.weight"


@pytest.mark.parametrize("target_lengths", [[3, 2, 0], [0, 0, 0]])
def test_loss_is_weighted_ctc_of_the_spelled_targets(target_lengths):
    torch.manual_seed(0)
    module, encoded = CharacterCTC(5, SPELLINGS, 0.25), torch.randn(3, 12, 5)
    targets, lengths = torch.tensor([[1, 2, 3], [3, 0, 1], [2, 2, 2]]), torch.tensor([12, 7, 3])
    texts = [
        "".join(SPELLINGS[token] for token in row[:count])
        for row, count in zip(targets, target_lengths, strict=True)
    ]
    expected = F.ctc_loss(
        module.head.output(encoded).log_softmax(2).transpose(0, 1),
        torch.tensor([ALPHABET.index(character) for character in "".join(texts)]).long(),
        lengths,
        torch.tensor([len(text) for text in texts]),
        blank=len(ALPHABET),
        reduction="none",
    )
    actual = module(encoded, lengths, targets, torch.tensor(target_lengths))
    torch.testing.assert_close(actual, 0.25 * expected)


def test_utterance_with_more_characters_than_frames_adds_no_loss():
    encoded = torch.ones(2, 4, 5, requires_grad=True)
    module, targets = CharacterCTC(5, SPELLINGS, 1), torch.tensor([[3], [3]])
    losses = module(encoded, torch.tensor([3, 4]), targets, torch.tensor([1, 1]))
    losses.sum().backward()
    assert losses[0] == 0 < losses[1]
    assert not encoded.grad[0].any() and encoded.grad[1].any()


def test_run_trains_the_loss_and_resumes_exactly_and_inference_omits_it(runner):
    options, gradients = SUBWORD_OPTIONS, []

    def record_gradient(module, _):
        module.model.character_ctc.head.output.weight.register_hook(gradients.append)

    with patch_training_step(record_gradient):
        expected = runner.run_in_process("uninterrupted", *options)
    assert gradients[0].any()
    with signal_self(1), pytest.raises(SystemExit):
        runner.run_in_process("interrupted", *options)
    with pytest.raises(SystemExit, match=r"character_ctc_weight was 0\.3"):
        runner.run_in_process("interrupted", *options, "character_ctc_weight=0")
    assert_bitwise_equal(runner.run_in_process("interrupted", *options), expected)
    assert WEIGHT_NAME in load_checkpoint(expected / "best.ckpt")["state_dict"]
    assert recipe.load(expected / "best.ckpt").transcribe([(torch.ones(8000), 8000)]) != [None]


@pytest.mark.parametrize(
    ("options", "max_hours", "expected_weight"),
    [
        ([], 10, 0.3),
        ([], 0, 0),
        (["tokenizer.units=char"], 10, 0),
        (["loss=rnnt"], 10, 0),
        (["loss=rnnt", "character_ctc_weight=0.5"], 0, 0.5),
        (["encoder.subsampling=8", "tokenizer.size=100"], 10, 0),  # too few frames
    ],
)
def test_weight_is_chosen_and_saved(runner, monkeypatch, options, max_hours, expected_weight):
    monkeypatch.setattr(initialization, "CHARACTER_CTC_MAX_HOURS", max_hours)
    directory = runner.run_in_process("run", *SUBWORD_OPTIONS, *options)
    assert OmegaConf.load(directory / "config.yaml").character_ctc_weight == expected_weight
    weights = load_checkpoint(directory / "last.ckpt")["state_dict"]
    assert (WEIGHT_NAME in weights) == bool(expected_weight)


def test_fine_tuning_has_no_auxiliary_loss_by_default(runner):
    source = runner.run_in_process("source", *SUBWORD_OPTIONS) / "best.ckpt"
    directory = runner.run_in_process("run", f"finetune.checkpoint={source}", "trainer.max_steps=1")
    assert WEIGHT_NAME not in load_checkpoint(directory / "last.ckpt")["state_dict"]


def test_run_that_predates_the_option_resumes_without_the_loss(runner):
    expected = runner.run_in_process("uninterrupted", *SUBWORD_OPTIONS, "character_ctc_weight=0")
    with signal_self(0), pytest.raises(SystemExit):
        runner.run_in_process("old", *SUBWORD_OPTIONS, "character_ctc_weight=0")
    checkpoint = load_checkpoint(path := runner.root / "old/last.ckpt")
    del checkpoint["run"]["character_ctc_weight"]
    torch.save(checkpoint, path)
    assert_bitwise_equal(runner.run_in_process("old", *SUBWORD_OPTIONS), expected)


@pytest.mark.parametrize("weight", ["-1", "inf", "nan"])
def test_invalid_weight_is_rejected(runner, weight):
    with pytest.raises(SystemExit, match="character_ctc_weight must be 0 or more"):
        runner.run_in_process("run", f"character_ctc_weight={weight}")
