"""A streaming model on a GPU, where it trains padded and eager."""

from pathlib import Path

import pytest
import torch

from recipe.model.streaming import StreamingStep
from tests.gpu.test_training import options, train  # noqa: F401
from tests.model.helpers import build_small_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("loss", ["ctc", "rnnt"])
def test_streaming_model_trains_after_gradinit(options, loss):  # noqa: F811
    is_captured, losses, _ = train(
        options | {"loss": loss, "encoder.streaming": True, "gradinit": True}
    )
    assert not is_captured and losses[-1] < 0.9 * losses[0]
    assert Path(options["output_dir"], "gradinit.json").exists()


@torch.no_grad()
def test_steps_and_masked_pass_equal_the_cpu():
    model, audio = build_small_model(streaming=True).double().eval(), torch.randn(9000).double()
    model.encoder.chunk_frames = 4

    def run_masked_pass(audio):
        encoded, _ = model.encode(audio[None], torch.tensor([len(audio)]))
        return model.head.compute_frame_outputs(encoded)[0].cpu()

    expected = run_masked_pass(audio)
    step = StreamingStep(model.cuda(), 160)
    torch.testing.assert_close(run_masked_pass(audio.cuda()), expected)
    caches, frames = step.create_caches(1), []
    for chunk in audio.cuda().split(step.chunk_samples):
        output, caches = step.encode_chunk(chunk, caches)
        frames.append(output.cpu())
    torch.testing.assert_close(torch.cat(frames), expected)
