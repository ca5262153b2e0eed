from functools import partial

import hydra
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from recipe.cli.hydra_command import validate_config
from recipe.model.augment import Augment
from recipe.model.conformer import ResidualDropout
from recipe.model.layers import Linear
from recipe.model.recognizer import Recognizer
from recipe.ops.padded import PaddedLayout
from recipe.training.config import TrainConfig
from tests.model.helpers import AUGMENT, FASTCONFORMER, HEADS, build_small_model, make_small_batch


@pytest.mark.parametrize("loss", HEADS)
@pytest.mark.parametrize("subsampling", [4, 8])
@pytest.mark.parametrize("options", [{}, FASTCONFORMER])
def test_utterance_does_not_depend_on_its_batch(loss, subsampling, options):
    model = build_small_model(loss, subsampling, **options).eval()
    audio, lengths, targets, tokens = batch = make_small_batch()
    encoded, frames = model.encode(audio, lengths)
    assert torch.equal(frames, model.config.count_encoder_frames(lengths))
    for row, length in enumerate(lengths):
        one = slice(row, row + 1)
        alone = audio[one, :length], lengths[one]
        torch.testing.assert_close(model.encode(*alone)[0], encoded[one, : frames[row]])
        torch.testing.assert_close(model(*alone, targets[one], tokens[one]), model(*batch)[one])
        assert model.recognize(*alone) == model.recognize(audio, lengths)[one]


@pytest.mark.parametrize("loss", HEADS)
def test_silence_and_a_single_sample_train_every_weight_finitely(loss):
    model = build_small_model(loss)
    audio, lengths, targets, tokens = make_small_batch()
    audio[0], lengths[1] = 0, 1
    model(audio, lengths, targets, tokens).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_one_compiled_graph_trains_every_block_and_shape(monkeypatch):
    graphs = []
    count = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", count)
    compiled, eager = build_small_model(dropout=0.0).encoder, build_small_model(dropout=0.0).encoder
    compiled.compile_padded_blocks()
    for rows, frames in [(3, 52), (5, 80), (7, 200)]:
        inputs = torch.randn(rows, frames, 12), torch.full((rows,), frames)
        torch.testing.assert_close(compiled(*inputs), eager(*inputs))
    assert len(graphs) == 1


def test_cached_features_equal_computed_features():
    features, (audio, lengths, *_) = build_small_model().features, make_small_batch()
    features.feature_cache = {}
    torch.testing.assert_close(
        features.get_cached_features(audio, lengths, [7, 3, 5]), features(audio, lengths)
    )
    again = features.get_cached_features(torch.zeros(2, 2950), lengths[[2, 1]], [5, 3])
    torch.testing.assert_close(again, features(audio[[2, 1], :2950], lengths[[2, 1]]))


def test_features_ignore_loudness():
    features, (audio, lengths, *_) = build_small_model().features, make_small_batch()
    torch.testing.assert_close(features(audio / 1000, lengths), features(audio, lengths))


def test_augmentation_stays_inside_each_length():
    torch.manual_seed(0)
    lengths = torch.tensor([400, 50] * 100)
    features = (torch.arange(400) < lengths[:, None]).float()[..., None].repeat(1, 1, 12)
    masked, stretched = Augment(AUGMENT)(features, lengths)
    assert ((stretched / lengths - 1).abs() < 0.13).all()
    inside = torch.arange(masked.shape[1]) < stretched[:, None]
    assert not masked[~inside].any()
    silent = (masked.sum(2) == 0) & inside
    for rows in (slice(0, None, 2), slice(1, None, 2)):  # long and short clips lose the same share
        assert silent[rows].sum() / inside[rows].sum() == pytest.approx(0.115, abs=0.02)


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    result = ResidualDropout(0.25)(torch.zeros(100_001), torch.ones(100_001), 0.5)
    assert (result == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert result.mean() == pytest.approx(0.5, abs=0.01)


def test_linear_equals_torch_at_a_size_that_takes_the_fast_kernel():
    torch.manual_seed(0)
    layer, x = Linear(96, 160), torch.randn(5, 90, 96, requires_grad=True)

    def compute_derivatives(y):
        inputs = [x, *layer.parameters()]
        first = torch.autograd.grad(y.square().mean(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum(part.square().sum() for part in first), inputs)

    torch.testing.assert_close(
        compute_derivatives(layer(x)), compute_derivatives(F.linear(x, *layer.parameters()))
    )


def test_depthwise_equals_torch_and_has_a_second_derivative():
    layer, x = torch.nn.Conv2d(3, 3, (5, 1), groups=3).double(), torch.randn(2, 6, 3).double()
    layout = PaddedLayout(torch.ones(2, 6, dtype=torch.bool))
    expected = F.conv1d(x.mT, layer.weight[..., 0], layer.bias, padding=2, groups=3).mT
    torch.testing.assert_close(layout.convolve(x, layer.weight, layer.bias), expected)

    def apply(x, weight):
        return layout.convolve(x, weight, layer.bias)

    inputs = x.requires_grad_(), layer.weight
    assert gradcheck(apply, inputs)
    assert gradgradcheck(apply, inputs)


@pytest.mark.parametrize(
    ("preset", "millions"),
    [("tiny", 0.65), ("small", 10), ("medium", 30), ("large", 118), ("fastconformer", 109)],
)
def test_preset_sizes(preset, millions):
    with hydra.initialize_config_module("conf", version_base="1.3"):
        config = validate_config(hydra.compose("train", [f"encoder={preset}"]), TrainConfig)
    weights = sum(weight.numel() for weight in Recognizer(config.model, 500).parameters())
    assert weights / 1e6 == pytest.approx(millions, rel=0.06)


@pytest.mark.parametrize("sample_count", [1, 799, 800, 4000])
def test_joined_spectrum_equals_the_spectrum_of_each_row(sample_count):
    features, audio = build_small_model().features, make_small_batch()[0][:, :sample_count]
    torch.testing.assert_close(features.compute_joined_spectrum(audio), features.spectrum(audio))


def test_stretched_lengths_fit_the_frame_limit():
    torch.manual_seed(0)
    features, lengths = torch.ones(2, 500, 12), torch.tensor([500, 500])
    totals = [int(Augment(AUGMENT)(features, lengths, 1000)[1].sum()) for _ in range(30)]
    assert 1000 <= max(totals) <= 1002  # each length is rounded up
    assert min(totals) < 970  # a batch that fits keeps its tempos


def test_auxiliary_ctc_loss_is_added_with_its_weight():
    model, (audio, lengths, *targets) = build_small_model("rnnt").eval(), make_small_batch()
    head, inputs = model.head, (*model.encode(audio, lengths), *targets)
    total, auxiliary = head(*inputs), head.ctc(*inputs)
    head.ctc = None
    torch.testing.assert_close(total, head(*inputs) + 0.3 * auxiliary)
