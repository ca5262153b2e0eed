"""The GPU's training step, without a GPU: packed, compiled once, replayed and never read back."""

import contextlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recipe.data.batches import Batch
from recipe.model.config import NoiseConfig
from recipe.model.conformer import Conformer
from recipe.model.waveform_augment import NoiseBank, WaveformAugment
from recipe.training import cuda_graph
from recipe.training.module import SpeechModule
from recipe.training.optim import DeviceOptimizer, OptimConfig
from recipe.training.signals import StopRequest
from recipe.training.stats import TrainingLimits
from tests.model.helpers import build_small_model, make_small_batch
from tests.training.runner import load_checkpoint, patch_training_step
from tests.triton_backends import NUMPY_NOISE, require_backend

pytestmark = NUMPY_NOISE


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays recorded operators on recorded tensors, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "read a device value"
        outputs = operator(*arguments, **keywords or {})
        if not operator.is_view:
            self.calls.append((operator, arguments, keywords or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, arguments, keywords, outputs in self.calls:
            with torch.autocast("cpu", enabled=False):
                results = operator(*arguments, **keywords)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if isinstance(output, torch.Tensor) and output is not result:
                    output.data.copy_(result)


def record_graphs(*functions):
    graphs = [RecordedGraph() for _ in functions]
    for graph, function in zip(graphs, functions, strict=True):
        with graph:
            function()
    return [graph.replay for graph in graphs]


@pytest.fixture
def recorded_graphs(monkeypatch):
    require_backend("interpreter")
    monkeypatch.setattr(cuda_graph, "capture_graphs", record_graphs)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(
        "recipe.training.callback_list.uses_cuda_graphs", lambda config, _: config.compile
    )
    monkeypatch.setattr(Conformer, "compile_padded_blocks", lambda _: None)


SHORT_RUN = (
    "optim=sgd",
    "encoder.dropout=0",
    "encoder.heads=1",
    "encoder.kernel_size=3",
    "augment.time_stretch=0",  # the static step limits it to the frame budget
    "data.batch_seconds=4",
    "trainer.precision=32",
    "trainer.max_steps=3",
)


def assert_same_training(actual_directory, expected_directory):
    actual, expected = (
        load_checkpoint(path / "last.ckpt") for path in (actual_directory, expected_directory)
    )
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"])
    states = (checkpoint["optimizer_states"][0]["state"] for checkpoint in (actual, expected))
    torch.testing.assert_close(*states)


def test_replayed_run_equals_the_eager_run_with_accumulation_and_resume(runner, recorded_graphs):
    options = (*SHORT_RUN, "loss=rnnt", "trainer.accumulate_grad_batches=2", "optim.decay_share=0")
    options += ("optim.warmup_share=0",)
    encoders = []
    with patch_training_step(lambda module, _: encoders.append(module.model.static_encoder)):
        runner.run_in_process("replayed", *options, "compile=true", "trainer.max_steps=1")
        replayed = runner.run_in_process("replayed", *options, "compile=true")
    assert len(encoders) == 6 and all(encoders)
    assert_same_training(replayed, runner.run_in_process("eager", *options))


def test_replayed_frozen_encoder_equals_the_eager_one(runner, recorded_graphs, capsys):
    pretrained = runner.run_in_process("pretrained", *SHORT_RUN) / "best.ckpt"
    options = (*SHORT_RUN, f"finetune.checkpoint={pretrained}", "finetune.freeze_encoder=true")
    replayed = runner.run_in_process("replayed", *options, "compile=true")
    assert "eagerly" not in capsys.readouterr().err
    assert_same_training(replayed, runner.run_in_process("eager", *options))


def fail_capture(*functions):
    raise RuntimeError("operation not permitted when stream is capturing\nsecond line")


def record_without_backward(*functions):
    return [record_graphs(*functions)[0], lambda: None]


@pytest.mark.parametrize(
    ("capture", "reason"),
    [(fail_capture, "stream is capturing"), (record_without_backward, "gradient differs")],
)
def test_bad_capture_is_reported_in_one_line_and_training_is_eager(
    runner, recorded_graphs, monkeypatch, capsys, capture, reason
):
    monkeypatch.setattr(cuda_graph, "capture_graphs", capture)
    options, packing_flags = (*SHORT_RUN, "compile=true", "trainer.enable_progress_bar=false"), []
    with patch_training_step(lambda m, _: packing_flags.append(m.model.encoder.allows_packing)):
        directory = runner.run_in_process("run", *options)
    assert packing_flags == [False] * 3
    (line,) = capsys.readouterr().err.splitlines()
    assert "trains eagerly" in line and reason in line
    assert_same_training(directory, runner.run_in_process("eager", *SHORT_RUN))


def rerun_functions(*functions):
    return [torch.enable_grad()(function) for function in functions]


def test_inductor_compiles_once_for_batches_of_different_lengths(monkeypatch):
    require_backend("interpreter")
    monkeypatch.setattr(cuda_graph, "capture_graphs", rerun_functions)
    torch.compiler.reset()
    counters.clear()
    encoder, reference = (
        build_small_model(dropout=0.5).encoder,
        build_small_model(dropout=0.0).encoder,
    )
    gradients = {weight: torch.zeros_like(weight) for weight in encoder.parameters()}
    captured = cuda_graph.CapturedEncoder(encoder, 32, gradients)
    captured.capture(torch.zeros(1, 1, 12), contextlib.nullcontext)
    inputs = torch.randn(1, 40, 12), torch.tensor([40])
    assert not torch.allclose(captured(*inputs)[0], captured(*inputs)[0], atol=0.1)
    for block in encoder.blocks:
        block.add.probability.zero_()
    for lengths in map(torch.tensor, ([40, 40], [13, 13, 13, 13, 13], [97])):
        features = torch.randn(len(lengths), lengths[0], 12)
        actual, expected = captured(features, lengths)[0], reference(features, lengths)[0]
        torch.testing.assert_close(actual, expected)
        torch._foreach_zero_(list(gradients.values()))
        actual.sin().mean().backward()
        expected_gradients = torch.autograd.grad(expected.sin().mean(), [*reference.parameters()])
        torch.testing.assert_close(tuple(gradients.values()), expected_gradients)
    assert counters["stats"]["unique_graphs"] == 2  # the subsampling, and one for all blocks
    assert counters["inductor"]


@pytest.mark.parametrize(("loss", "optim"), [("ctc", "muon"), ("rnnt", "adamw"), ("ctc", "sgd")])
def test_whole_step_reads_no_device_value(monkeypatch, loss, optim):
    """A meta tensor has no values, so any read raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    model = build_small_model(loss)
    model.splice_fraction, model.word_boundaries = 1.0, {0: [(1, 10, 14)], 2: [(1, 8, 9)]}
    model.waveform_augment = augment = WaveformAugment(NoiseConfig(1, 1, 1, 1, 1, 0), 8000)
    augment.noise_bank = NoiseBank(torch.empty(2, 900, device="meta"), torch.tensor([True, False]))
    augment.impulse_responses = torch.empty(2, 8000, device="meta")
    config = OptimConfig(optim, 0.01, 0.1, 0.1, 0.5)
    corpus, limits = SimpleNamespace(skipped=[]), TrainingLimits(10, 100, 5)
    module = SpeechModule(model, corpus, config, limits, 0, StopRequest()).to("meta")
    module.trainer = mock.Mock(
        global_step=0, global_rank=0, world_size=1, accumulate_grad_batches=1
    )
    optimizer = DeviceOptimizer(model, model.encoder, config, max_norm=1.0)
    audio, *rest = make_small_batch()
    batch = Batch(audio.to("meta"), *rest, [0, 1, 2], [])

    def run_closure():
        optimizer.zero_grad()
        module.training_step(batch, 0).backward()
        module.on_before_optimizer_step(optimizer)

    module.on_train_start()
    with RecordedOperators() as operators:
        optimizer.step(run_closure)
    assert {
        "packed_attention_grad",
        "packed_depthwise_weight_grad",
        "compute_gradients",
    } <= operators.names
    assert module.last_step.token_count == 8


class RecordedOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.add(name := operator.overloadpacket.__name__)
        if name in ("_fused_adamw_", "_fused_sgd_"):  # in place; torch has no meta kernels for them
            return None
        return operator(*arguments, **keywords or {})


def test_gpu_check_imports_no_package_that_a_bare_gpu_machine_lacks():
    absent = ["av", "datasets", "hydra", "omegaconf", "rapidfuzz", "soundfile"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.gpu_check"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=False
    )
    assert result.returncode == 0
