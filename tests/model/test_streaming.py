import pytest
import torch
import torch.nn.functional as F

from recipe.errors import RecipeError
from recipe.model.streaming import StreamingStep
from tests.model.helpers import FASTCONFORMER, build_small_model, make_small_batch


def build_streaming_model(**options):
    return build_small_model(streaming=True, left_context_frames=5, **options).double().eval()


def run_steps(step, audio):
    caches, frames = step.create_caches(1), []
    for start in range(0, len(audio) + 1, step.chunk_samples):
        output, caches = step.encode_chunk(audio[start : start + step.chunk_samples], caches)
        frames.append(output)
    return torch.cat(frames)


@pytest.mark.parametrize("chunk_ms", [80, 240, 640])
@pytest.mark.parametrize("options", [{}, {"loss": "rnnt", "subsampling": 8, **FASTCONFORMER}])
@torch.no_grad()
def test_steps_equal_one_masked_pass_over_a_batch(options, chunk_ms):
    model = build_streaming_model(**options)
    step = StreamingStep(model, chunk_ms)
    audio, lengths = torch.randn(3, 11_111).double(), torch.tensor([11_111, 5120, 70])
    model.encoder.chunk_frames = step.chunk_frames
    encoded, counts = model.encode(audio, lengths)
    for row, expected in enumerate(model.head.compute_frame_outputs(encoded)):
        actual = run_steps(step, audio[row, : lengths[row]])
        torch.testing.assert_close(actual, expected[: counts[row]], rtol=0, atol=1e-10)


@torch.no_grad()
def test_full_attention_equals_one_long_chunk():
    model = build_streaming_model()
    audio, lengths, *_ = make_small_batch(dtype=torch.float64)
    expected = model.head.compute_frame_outputs(model.encode(audio, lengths)[0])[0]
    torch.testing.assert_close(run_steps(StreamingStep(model, 1000), audio[0]), expected)


def test_features_have_no_look_ahead_and_ignore_gain_and_leading_silence():
    features = build_streaming_model().features
    audio = torch.randn(1, 4000).double() * torch.linspace(0.01, 1, 4000)

    def compute_features(audio):
        return features(audio, torch.tensor([audio.shape[1]]))[0][0]

    expected = compute_features(audio)
    torch.testing.assert_close(compute_features(audio[:, :1600])[:20], expected[:20])
    torch.testing.assert_close(compute_features(1e-4 * audio), expected)
    torch.testing.assert_close(compute_features(F.pad(audio, (8000, 0)))[100:], expected)
    assert compute_features(0 * audio).isfinite().all()


@pytest.mark.parametrize("options", [{}, FASTCONFORMER])
def test_training_draws_chunk_sizes_and_has_a_second_derivative(options):
    model = build_streaming_model(dropout=0, **options).train()
    features, lengths = torch.randn(1, 200, 12).double().expand(16, -1, -1), torch.full((16,), 200)
    first_frames = model.encoder(features, lengths)[0][:, 0, 0]
    assert len(first_frames.round(decimals=9).unique()) > 4
    weights = list(model.encoder.parameters())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss = model.encode(*make_small_batch(dtype=torch.float64)[:2])[0].exp().sum()
        gradients = torch.autograd.grad(loss, weights, create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in weights)


def test_invalid_options_are_rejected():
    with pytest.raises(RecipeError, match=r"cannot stream.*encoder.streaming=true"):
        StreamingStep(build_small_model())
    for chunk_ms in (0, 0.64, float("nan"), 1e9):
        with pytest.raises(RecipeError, match="chunk_ms must be from 40"):
            StreamingStep(build_streaming_model(), chunk_ms)
    with pytest.raises(RecipeError, match=r"needs features.front_end=standard"):
        build_streaming_model(front_end="nemo")
