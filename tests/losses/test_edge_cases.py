"""Edge cases and invalid inputs, including those on which torch's and torchaudio's losses fail."""

import math

import pytest
import torch

import losses
from tests.losses.cases import KINDS, assert_matches_reference, compute_derivatives, make_case

parametrize_kinds = pytest.mark.parametrize("kind", KINDS)
parametrize_losses = pytest.mark.parametrize("kind", ["ctc_fused", "rnnt", "joint"])


@parametrize_losses
@pytest.mark.parametrize("extra_padding", [0, 2])
def test_empty_targets_match_reference(kind, extra_padding, device):
    case = make_case(kind, (3, 2), (0, 0), extra_padding=extra_padding, device=device)
    assert_matches_reference(case)
    options = {"zero_infinity": True} if case.is_ctc else {}
    mean = case.compute_loss(reduction="mean", **options).item()
    assert mean == pytest.approx(case.compute_reference_loss().mean().item())


@parametrize_losses
@pytest.mark.parametrize("token_count", [127, 128, 512, 896, 897, 1024, 1025, 2048, 5000])
def test_long_targets_match_reference(kind, token_count, compiled_device):
    frame_count = token_count + 40 if kind == "ctc_fused" else 3
    case = make_case(
        kind,
        [frame_count],
        [token_count],
        class_count=4,
        dtype=torch.float32,
        device=compiled_device,
    )
    case = case.replace(targets=torch.arange(token_count)[None] % 3 + 1)
    if kind != "ctc_fused":
        return assert_matches_reference(case, order=1)
    # The reference would need gigabytes of memory. torch's CPU kernel is accurate in float64.
    (x,) = case.to("cpu", torch.float64).inputs
    arguments = case.targets, case.frame_counts, case.token_counts
    expected_loss = torch.nn.functional.ctc_loss(x.log_softmax(2), *arguments, reduction="sum")
    (expected,) = torch.autograd.grad(expected_loss, x)
    (actual,) = torch.autograd.grad(case.compute_loss(), case.inputs)
    assert case.compute_loss().item() == pytest.approx(expected_loss.item(), rel=1e-6)
    assert (actual.cpu() - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", ["ctc", "ctc_fused"])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_alignment_has_zero_derivatives(kind, zero_infinity, device):
    case = make_case(kind, (3, 3, 2), (3, 3, 3), device=device, zero_infinity=zero_infinity)
    case = case.replace(targets=torch.tensor([[1, 1, 2], [1, 2, 1], [1, 2, 3]]))
    values, gradient, hvp, loss_tangents = compute_derivatives(case.compute_loss, case.inputs)
    assert values[::2].tolist() == [0 if zero_infinity else math.inf] * 2
    assert values[1].item() == pytest.approx(case.compute_reference_loss()[1].item())
    assert not (gradient[:, ::2].any() or hvp[:, ::2].any() or loss_tangents[::2].any())
    assert gradient[:, 1].any()
    (squared_loss_gradient,) = torch.autograd.grad(case.compute_loss().square().sum(), case.inputs)
    assert squared_loss_gradient.isfinite().all()


@pytest.mark.parametrize("extra_padding", [0, 2])
def test_ctc_with_zero_frames_is_finite_only_for_empty_target(extra_padding, device):
    case = make_case("ctc_fused", (0, 0), (0, 1), extra_padding=extra_padding, device=device)
    values, gradient, *_ = compute_derivatives(case.compute_loss, case.inputs)
    assert values.tolist() == [0, math.inf]
    assert not gradient.any()


@parametrize_losses
def test_empty_batch_returns_empty_loss(kind, device):
    case = make_case(kind, device=device)
    first = case.inputs[0][:, :0] if case.is_ctc else case.inputs[0][:0]
    inputs = [first, case.inputs[1][:0], *case.inputs[2:]] if kind == "joint" else [first]
    case = case.replace(
        targets=case.targets[:0],
        frame_counts=case.frame_counts[:0],
        token_counts=case.token_counts[:0],
    )
    values, *gradients = compute_derivatives(case.compute_loss, inputs, order=1)
    assert values.shape == (0,)
    assert not any(gradient.any() for gradient in gradients)


@parametrize_kinds
@pytest.mark.parametrize("mask", [-math.inf, -1e30])
def test_masked_classes_match_reference(kind, mask, device):
    case = make_case(kind, dtype=torch.float32, device=device)
    case = case.replace(targets=case.targets.clamp(max=3))
    with torch.no_grad():
        case.inputs[-1][..., 4] = mask
        if kind != "joint":  # also mask some of the paths
            case.inputs[0][1, 0, ..., 0] = mask if case.is_ctc else torch.tensor([0, 0, mask, 0])
            case.inputs[0][0, 0, ..., case.targets[0, 0]] = mask
    assert_matches_reference(case)


@pytest.mark.parametrize("kind", ["ctc_fused", "rnnt"])
@pytest.mark.parametrize("mask", [-math.inf, -1e30])
def test_fully_masked_frame_gives_infinite_loss(kind, mask, device):
    case = make_case(kind, device=device)
    case.inputs[0].data[0, 0] = mask
    values, *rest = compute_derivatives(case.compute_loss, case.inputs)
    assert values.isinf().tolist() == [True, False, False]
    assert all(result.isfinite().all() for result in rest)


@parametrize_kinds
def test_large_logits_match_reference(kind, device):
    assert_matches_reference(make_case(kind, scale=300, device=device), tolerance=1e-8)
    float32_case = make_case(kind, scale=300, dtype=torch.float32, device=device)
    assert_matches_reference(float32_case, order=1, tolerance=5e-5 if kind == "joint" else None)


@parametrize_kinds
def test_nan_input_affects_only_its_row(kind, device):
    case = make_case(kind, device=device)
    baseline = compute_derivatives(case.compute_loss, case.inputs, order=1)
    last_frame = (5, 2, 0) if case.is_ctc else (2, 5, 0) if kind == "joint" else (2, 5, 0, 0)
    case.inputs[0].data[last_frame] = math.nan
    values, gradient, *_ = compute_derivatives(case.compute_loss, case.inputs, order=1)
    assert values.isnan().tolist() == [False, False, True]
    rows, baseline_rows = (x.transpose(0, 1) if case.is_ctc else x for x in (gradient, baseline[1]))
    assert rows[2].isnan().any()
    torch.testing.assert_close(rows[:2], baseline_rows[:2])


@parametrize_kinds
@pytest.mark.parametrize("padding_value", [-1, -100])
def test_padding_is_ignored(kind, padding_value, device):
    case = make_case(kind, extra_padding=2, device=device)
    case.targets[torch.arange(5) >= case.token_counts[:, None]] = padding_value
    for x, padding in zip(case.inputs, case.get_padding_masks(), strict=False):
        x.data[padding] = math.nan
    assert_matches_reference(case)  # the reference runs each row separately
    _, *results = compute_derivatives(case.compute_loss, case.inputs)
    for derivatives in (results, results[len(case.inputs) :]):
        assert not any(
            x[padding].any()
            for x, padding in zip(derivatives, case.get_padding_masks(), strict=False)
        )


@pytest.mark.parametrize("kind", ["rnnt", "joint"])
def test_rnnt_accepts_more_tokens_than_frames(kind, device):
    assert_matches_reference(make_case(kind, (1, 2), (9, 5), device=device))


@parametrize_losses
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [[1, 2, 5], [0, 0, 0], [1, 1, 0]]}, r"targets\[0, 2\] is 5"),
        ({"targets": [[1, 2, 3], [0, 0, 0], [1, -1, 0]]}, r"targets\[2, 1\] is -1"),
        ({"targets": [[1, 2, 3], [0, 0, 0], [0, 1, 0]]}, r"targets\[2, 0\] is 0.*blank"),
        ({"targets": [[1, 2.5, 3], [0, 0, 0], [1, 1, 0]]}, r"targets\[0, 1\] is 2.5"),
        ({"targets": [[1, 2, 3]]}, r"targets must have the shape \(3, U\)"),
        ({"frame_counts": [7, 8, 6]}, r"_lengths\[1\] is 8"),
        ({"frame_counts": [7, 4, -1]}, r"_lengths\[2\] is -1"),
        ({"frame_counts": [7, 4]}, r"_lengths must hold 3"),
        ({"token_counts": [4, 0, 2]}, r"target_lengths\[0\] is 4"),
        ({"token_counts": [3, -2, 2]}, r"target_lengths\[1\] is -2"),
    ],
)
def test_invalid_targets_and_lengths_raise_value_error(kind, change, message, device):
    tensors = {name: torch.tensor(value, device=device) for name, value in change.items()}
    with pytest.raises(ValueError, match=message):
        make_case(kind, device=device).replace(**tensors).compute_loss()


@parametrize_losses
def test_invalid_options_and_shapes_raise_value_error(kind):
    case = make_case(kind)
    first, *rest = case.inputs
    for inputs, options, message in [
        ((), {"blank": 5}, "blank is 5"),
        ((), {"reduction": "average"}, "reduction must be"),
        ((first[None], *rest), {}, "must have the shape"),
        ((first.long(), *rest), {}, "float tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.compute_loss(*inputs, **options)


@pytest.mark.parametrize("kind", ["rnnt", "joint"])
def test_rnnt_rejects_zero_frames(kind, device):
    with pytest.raises(ValueError, match=r"_lengths\[1\] is 0"):
        make_case(kind, (3, 0), (1, 0), device=device).compute_loss()


def test_ctc_accepts_all_torch_argument_forms(device):
    case = make_case("ctc", device=device)
    (x,), expected = case.inputs, case.compute_reference_loss().detach()
    concatenated = torch.cat(
        [row[:count] for row, count in zip(case.targets, case.token_counts, strict=True)]
    )
    for targets, frame_counts, token_counts in [
        (concatenated.int(), (7, 4, 6), [3, 0, 2]),
        (
            concatenated.float().to(device),
            case.frame_counts.int().to(device),
            case.token_counts[:, None],
        ),
    ]:
        values = losses.ctc_loss(x, targets, frame_counts, token_counts, reduction="none")
        torch.testing.assert_close(values.cpu(), expected)
    unbatched = losses.ctc_loss(
        x[:, 0], concatenated[:3], torch.tensor(7), torch.tensor(3), 0, "none"
    )
    torch.testing.assert_close(unbatched.cpu(), expected[0])
    with pytest.raises(ValueError, match="holds 4 labels, but target_lengths sum to 5"):
        losses.ctc_loss(x, concatenated[:4], case.frame_counts, case.token_counts)


def test_masked_ctc_blank_has_exactly_zero_gradient(device):
    case = make_case("ctc", [12], [5], class_count=8, device=device)
    case.inputs[0].data[1::2, 0, case.blank] = -math.inf
    value, gradient, *_ = compute_derivatives(case.compute_loss, case.inputs, order=1)
    assert value.isfinite().all()
    assert not gradient[1::2, 0, case.blank].any()


@pytest.mark.parametrize("kind", ["ctc", "rnnt_unfused"])
@pytest.mark.parametrize("score", [math.nan, math.inf])
def test_invalid_label_score_gives_nan_loss(kind, score, device, backend, small_blocks):
    """Only the first label's score is invalid, and the target spans more than one block."""
    token_count = 5 if backend == "interpreter" else 40
    case = make_case(kind, [token_count + 3], [token_count], device=device)
    case = case.replace(targets=torch.arange(token_count)[None] % 2 + 2)
    case.targets[0, 0] = 1
    case.inputs[0].data[(1, 0, 1) if case.is_ctc else (0, 1, 0, 1)] = score
    assert case.compute_loss().isnan().all()


@pytest.mark.parametrize("kind", ["ctc", "rnnt_unfused"])
def test_alignment_of_nan_input_has_no_path(kind, device):
    """Only one label score is NaN, so other paths of that utterance have finite scores."""
    case = make_case(kind, device=device)
    label = case.targets[2, 0]
    case.inputs[0].data[(1, 2, label) if case.is_ctc else (2, 1, 0, label)] = math.nan
    alignment = case.align()
    assert alignment.total.isnan().tolist() == [False, False, True]
    assert alignment.starts[2].tolist() == alignment.ends[2].tolist() == [-1, -1, -1]


@parametrize_losses
def test_fractional_length_raises_value_error(kind):
    case = make_case(kind).replace(frame_counts=torch.tensor([7, 3.5, 6]))
    with pytest.raises(ValueError, match=r"_lengths\[1\] is 3.5, but must be an integer"):
        case.compute_loss()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("rnnt", {"fastemit_lambda": -0.5}, "fastemit_lambda must not be negative, but is -0.5"),
        ("joint", {"fastemit_lambda": math.nan}, "fastemit_lambda .* is nan"),
        ("joint", {"dropout": 1.5}, "dropout must be between 0 and 1, not 1.5"),
        ("joint", {"activation": "gelu"}, "activation must be 'tanh' or 'relu', not 'gelu'"),
    ],
)
def test_invalid_rnnt_option_raises_value_error(kind, options, message):
    with pytest.raises(ValueError, match=message):
        make_case(kind).compute_loss(**options)


@pytest.mark.parametrize("kind", ["ctc", "rnnt_unfused"])
@pytest.mark.parametrize("mask", [-1e9, -1e18, -1e30, torch.finfo(torch.float32).min])
def test_huge_negative_score_gives_right_gradient_or_no_path(kind, mask, device):
    """Every path takes the masked label exactly once, at one of three frames."""
    case = make_case(kind, [3], [1], class_count=3, dtype=torch.float32, device=device)
    case.targets.fill_(1)
    (x,) = case.inputs
    x.data.zero_()[..., 1] = mask
    loss = case.compute_loss()
    (gradient,) = torch.autograd.grad(loss, x)
    if mask == -1e9:
        assert loss.item() == pytest.approx(1e9)
        assert gradient[..., 1].reshape(3, -1)[:, 0].tolist() == pytest.approx([-1 / 3] * 3, 1e-5)
    else:
        assert loss.item() == math.inf
        assert not gradient.any()


@pytest.mark.parametrize("kind", ["ctc", "rnnt_unfused"])
def test_huge_positive_score_gives_nan_loss(kind, device):
    case = make_case(kind, [3], [1], device=device)
    case.inputs[0].data[..., case.blank] = 1e30
    assert case.compute_loss().isnan().all()


def test_ctc_accepts_tensors_and_numpy_for_python_integers():
    case = make_case("ctc")
    expected = case.compute_loss(reduction="mean")
    case = case.replace(
        targets=case.targets.byte(),
        frame_counts=[torch.tensor([7]), 4, torch.tensor(6)],
        token_counts=case.token_counts.short().numpy(),
        blank=torch.tensor(0),
    )
    assert torch.equal(case.compute_loss(reduction="elementwise_mean"), expected)


def test_arguments_stay_resizable():
    """Some training loops reuse their label tensors through `resize_`."""
    case = make_case("ctc")
    labels = case.targets, case.frame_counts, case.token_counts
    case.compute_loss()
    assert [len(x.resize_(100)) for x in labels] == [100] * 3
