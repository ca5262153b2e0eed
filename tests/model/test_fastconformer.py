import pytest
import torch
from torch.autograd import gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel

from recipe.model.attention import RelativeSelfAttention, build_relative_tables
from recipe.ops.padded import PaddedLayout
from tests.model.helpers import FASTCONFORMER, build_small_model, make_small_batch


@pytest.mark.parametrize("frame_count", [1, 5])
def test_relative_attention_equals_its_definition(frame_count):
    torch.manual_seed(0)
    layer, x = RelativeSelfAttention(4, 1).double(), torch.randn(1, frame_count, 4).double()
    for bias in (layer.content_bias, layer.position_bias):
        torch.nn.init.normal_(bias)
    indices = torch.arange(frame_count)
    angles = (indices[:, None] - indices)[..., None] * torch.tensor([1, 0.01], dtype=x.dtype)
    offset_keys = layer.position(torch.stack([angles.sin(), angles.cos()], -1).flatten(2))
    query, key = layer.query_key(layer.norm(x[0])).chunk(2, 1)
    scores = (query + layer.content_bias) @ key.T
    scores += ((query + layer.position_bias)[:, None] * offset_keys).sum(2)
    expected = layer.output((scores / 2).softmax(1) @ layer.value(layer.norm(x[0])))
    layout = PaddedLayout(torch.ones(1, frame_count, dtype=torch.bool))
    actual = layer(x, layout, build_relative_tables(indices, 4, x.dtype))
    torch.testing.assert_close(actual[0], expected)


def test_encoder_has_a_second_derivative():
    encoder = build_small_model(subsampling=8, **FASTCONFORMER).encoder.double().eval()
    features = torch.randn(2, 20, 12, dtype=torch.float64, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        assert gradgradcheck(
            lambda x: encoder(x, torch.tensor([20, 11]))[0], features, fast_mode=True
        )


def test_nemo_features_of_silence_and_short_clips_are_zero():
    features, (audio, *_) = build_small_model(front_end="nemo").features, make_small_batch()
    audio[0] = 0
    values, frame_counts = features(audio, torch.tensor([4000, 1, 159]))
    assert frame_counts.tolist() == [50, 1, 1]
    assert not values.any()


@pytest.mark.parametrize("first_block", [0, 1, 2])
def test_upper_blocks_complete_the_lower_blocks(first_block):
    encoder = build_small_model(**FASTCONFORMER).encoder.eval()
    inputs = torch.randn(2, 20, 12), torch.tensor([20, 11])
    actual = encoder.apply_upper_blocks(*encoder(*inputs, first_block), first_block)
    torch.testing.assert_close(actual, encoder(*inputs)[0])


def test_activation_checkpointing_saves_less_and_keeps_the_gradient():
    def compute_gradient(model):
        saved = []
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            loss = model(*make_small_batch()).sum()
        return torch.autograd.grad(loss, list(model.parameters())), len(saved)

    model = build_small_model(**FASTCONFORMER)
    expected, expected_count = compute_gradient(model)
    model.encoder.enable_activation_checkpointing()
    actual, saved_count = compute_gradient(model)
    torch.testing.assert_close(actual, expected)
    assert saved_count < expected_count / 3
