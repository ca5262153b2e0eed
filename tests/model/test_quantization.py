import pytest
import torch
from torch import nn

from recipe.checkpoint.format import load_model
from recipe.inference.encoding import ChunkEncoder
from recipe.model.quantization import Int8Linear, has_int8_kernels
from tests.checkpoint.tiny_parakeet import write_tiny_parakeet

pytestmark = pytest.mark.skipif(not has_int8_kernels(torch.device("cpu")), reason="needs x86")


@pytest.mark.parametrize("has_bias", [True, False])
@torch.no_grad()
def test_int8_layer_tolerates_outlier_channels_and_ignores_other_rows(has_bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 96, has_bias), torch.randn(3, 40, 256)
    x[..., 0] = 100 * x[..., 0] + 500
    layer.weight[:, 0] /= 100
    x[2, 0] = 0
    quantized, expected = Int8Linear(layer, x[0]), layer(x[1:])
    assert (quantized(x[1:]) - expected).norm() < 0.02 * expected.norm()
    torch.testing.assert_close(quantized(x[1:2, :5]), quantized(x)[1:2, :5])


@torch.no_grad()
def test_int8_is_the_default_only_for_a_wide_encoder(tmp_path, monkeypatch):
    write_tiny_parakeet(tmp_path)
    inputs = 0.1 * torch.randn(1, 16_000), torch.tensor([16_000])

    def encode(int8):
        return ChunkEncoder(load_model(tmp_path), "cpu", int8=int8).model.encode(*inputs)[0]

    expected, quantized = encode(False), encode(True)
    assert 0 < (quantized - expected).norm() < 0.05 * expected.norm()
    assert torch.equal(encode(None), expected)
    monkeypatch.setattr("recipe.inference.encoding.MIN_INT8_DIM", 32)
    assert torch.equal(encode(None), quantized)
