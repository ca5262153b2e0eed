"""Relative positions, frozen blocks and LoRA on a GPU, against the CPU."""

import pytest
import torch

from recipe.training.config import FinetuneConfig
from recipe.training.frozen_layers import freeze_layers
from tests.model.helpers import FASTCONFORMER, build_small_model, make_small_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def compute_gradient(device, options, layers, lora_rank, dtype):
    model = build_small_model(subsampling=8, dropout=0.0, front_end="nemo", **options)
    freeze_layers(model, FinetuneConfig("random", "keep", False, layers, lora_rank))
    model.encoder.enable_activation_checkpointing()
    model.augment.eval()
    audio, *rest = make_small_batch()
    with torch.autocast(device, dtype, enabled=dtype is not None):
        losses = model.to(device)(audio.to(device), *rest)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(losses.sum(), weights)
    return losses.detach().cpu(), torch.cat([part.flatten() for part in gradients]).cpu()


@pytest.mark.parametrize("options", [FASTCONFORMER, {"separable_subsampling": True}])
@pytest.mark.parametrize(("layers", "lora_rank"), [(None, 0), (1, 0), (None, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.01), (torch.bfloat16, 0.15)])
def test_gpu_loss_and_gradient_equal_the_cpus(options, layers, lora_rank, dtype, tolerance):
    expected = compute_gradient("cpu", options, layers, lora_rank, None)
    actual = compute_gradient("cuda", options, layers, lora_rank, dtype)
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert (actual_value - expected_value).norm() <= tolerance * expected_value.norm()
