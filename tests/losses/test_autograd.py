"""Interaction of the losses with autograd, autocast, torch.func and torch.compile."""

import contextlib
import itertools

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

from tests.losses.cases import KINDS, compute_derivatives, compute_relative_error, make_case

parametrize_kinds = pytest.mark.parametrize("kind", KINDS)
parametrize_losses = pytest.mark.parametrize("kind", ["ctc_fused", "rnnt", "joint"])


@parametrize_kinds
def test_loss_passes_gradcheck_and_gradgradcheck(kind, device, backend):
    case = make_case(kind, (4, 2, 3), (2, 0, 1), class_count=3, hidden_size=2, device=device)
    options = {"fast_mode": backend == "interpreter", "nondet_tol": 1e-12 * (backend == "cuda")}
    assert gradcheck(case.compute_loss, case.inputs, **options)
    assert gradgradcheck(case.compute_loss, case.inputs, **options)


def test_joint_with_dropout_passes_gradgradcheck(compiled_device):
    case = make_case(
        "joint", (4, 2), (2, 1), class_count=3, hidden_size=3, device=compiled_device, dropout=0.3
    )

    def compute_seeded_loss(*inputs):
        torch.manual_seed(0)
        return case.compute_loss(*inputs)

    assert gradcheck(compute_seeded_loss, case.inputs, nondet_tol=1e-12)
    assert gradgradcheck(compute_seeded_loss, case.inputs, nondet_tol=1e-12)


@parametrize_losses
def test_gradient_is_scaled_by_grad_output_per_row(kind, device):
    case = make_case(kind, device=device)
    original_inputs = [x.detach().clone() for x in case.inputs]
    values, expected_values = case.compute_loss(), case.compute_reference_loss()
    for weights in map(torch.tensor, ([2.0, 2.0, 2.0], [0.0, -3.0, 65536.0])):
        actual = grad(values @ weights.to(values), case.inputs, retain_graph=True)
        expected = grad(expected_values @ weights.double(), case.inputs, retain_graph=True)
        torch.testing.assert_close(actual, expected)
    summed_gradients = grad(values.sum() + case.compute_loss().sum(), case.inputs)
    torch.testing.assert_close(summed_gradients, grad(2 * expected_values.sum(), case.inputs))
    assert all(map(torch.equal, original_inputs, case.inputs))


@parametrize_losses
def test_gradient_matches_reference_under_autocast_and_grad_scaler(kind, device):
    case = make_case(kind, dtype=torch.float32, device=device)
    expected_gradients = grad(case.compute_reference_loss().mean(), case.inputs)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    with torch.autocast(device, torch.float16):
        loss = case.compute_loss().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(case.inputs))
    assert loss.dtype == torch.float32
    tolerance = 3e-3 if kind == "joint" and device == "cuda" else 1e-5
    for x, expected in zip(case.inputs, expected_gradients, strict=True):
        assert compute_relative_error(x.grad, expected) < tolerance


class OperatorRecorder(TorchDispatchMode):
    """Records the arguments and results of the `conformer_losses` operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.namespace == "conformer_losses":
            self.calls[function.name().split("::")[1]] = function, args, result
        return result


@parametrize_losses
def test_frozen_inputs_save_no_tensors(kind, device):
    case = make_case(kind, device=device)
    expected, frozen = case.compute_loss().detach(), [x.detach() for x in case.inputs]
    for mode, inputs in [
        (torch.enable_grad, frozen),
        (torch.no_grad, ()),
        (torch.inference_mode, ()),
    ]:
        with mode(), OperatorRecorder() as recorder:
            assert torch.equal(case.compute_loss(*inputs), expected)
        _, _, (_, saved_tensors) = recorder.calls["compute_loss"]
        assert saved_tensors == []


def test_joint_differentiates_only_trainable_inputs(device, backend):
    case = make_case("joint", (3, 2), (2, 0), device=device)
    subsets = list(itertools.product([False, True], repeat=4))[1:]
    for subset in (s for s in subsets if backend != "interpreter" or sum(s) == 1):
        trainable_inputs = list(itertools.compress(case.inputs, subset))
        inputs = [
            x if is_trainable else x.detach()
            for x, is_trainable in zip(case.inputs, subset, strict=True)
        ]
        with OperatorRecorder() as recorder:
            actual = compute_derivatives(
                lambda *_, x=inputs: case.compute_loss(*x), trainable_inputs
            )
        torch.testing.assert_close(
            actual,
            compute_derivatives(
                lambda *_, x=inputs: case.compute_reference_loss(*x), trainable_inputs
            ),
        )
        assert len(recorder.calls["compute_gradients"][2]) == len(trainable_inputs)


@parametrize_losses
def test_third_derivative_raises(kind, device):
    case = make_case(kind, device=device)
    x = case.inputs[0]
    (first,) = grad(case.compute_loss().sum(), x, create_graph=True)
    (second,) = grad(first.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="third derivative"):
        grad(second.sum() + x.sum(), x)


@pytest.mark.parametrize(
    ("kind", "option"),
    [("rnnt", "clamp"), ("rnnt", "fastemit_lambda"), ("joint", "fastemit_lambda")],
)
def test_second_derivative_raises_under_clamp_or_fastemit(kind, option, device):
    case = make_case(kind, device=device, **{option: 0.1})
    with pytest.raises(NotImplementedError, match="no second derivative"):
        compute_derivatives(case.compute_loss, case.inputs)


@parametrize_losses
def test_functional_transforms_match_reference(kind, device):
    case = make_case(kind, device=device)
    x, *rest = case.inputs
    direction = torch.randn_like(x)

    def apply_transforms(loss):
        def compute_total(x):
            return loss(x, *rest).square().sum()

        compute_penalty_gradient = torch.func.grad(
            lambda x: torch.func.grad(compute_total)(x).square().sum()
        )
        hvp = torch.autograd.functional.hvp(compute_total, x, direction)[1]
        return torch.func.grad(compute_total)(x), compute_penalty_gradient(x), hvp

    torch.testing.assert_close(
        apply_transforms(case.compute_loss), apply_transforms(case.compute_reference_loss)
    )


@parametrize_losses
def test_compiled_loss_matches_eager(kind, device, backend):
    if backend == "interpreter":
        pytest.skip("the compiled graph does not depend on the back end")
    torch.compiler.reset()
    case = make_case(kind, dtype=torch.float32, device=device)
    options = {"blank": 0, "reduction": "mean"} | (
        {"fused_log_softmax": True} if case.is_ctc else {}
    )
    function = case.get_function()
    compiled = torch.compile(function, fullgraph=True)
    for batch in (case, make_case(kind, (9, 5), (4, 1), dtype=torch.float32, device=device)):
        arguments = *batch.inputs, batch.targets, batch.frame_counts, batch.token_counts
        actual, eager = (f(*arguments, **options) for f in (compiled, function))
        torch.testing.assert_close(actual, eager)
        torch.testing.assert_close(grad(actual, batch.inputs), grad(eager, batch.inputs))


@parametrize_kinds
def test_operators_pass_opcheck(kind, device, backend):
    case = make_case(kind, (3, 2), (2, 0), device=device)
    with OperatorRecorder() as recorder:
        compute_derivatives(case.compute_loss, case.inputs)
    assert recorder.calls.keys() == {
        "compute_loss",
        "compute_gradients",
        "compute_hvp",
    }
    for name, (operator, args, _) in recorder.calls.items():
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # The backward of `compute_hvp` is the third derivative, which raises.
        if name != "compute_hvp" and backend != "interpreter":
            checks.append("test_aot_dispatch_dynamic")
        outcome = torch.library.opcheck(operator, args, test_utils=checks)
        assert set(outcome.values()) == {"SUCCESS"}


@parametrize_losses
def test_repeated_call_is_bitwise_identical(kind, device, backend):
    sizes = ((7, 4), (3, 2)) if backend == "interpreter" else ((200, 150, 180), (60, 40, 50))
    case = make_case(
        kind, *sizes, class_count=20, hidden_size=64, dtype=torch.float32, device=device
    )
    default_results = compute_derivatives(case.compute_loss, case.inputs)
    torch.use_deterministic_algorithms(kind == "joint")
    try:
        first, second = (compute_derivatives(case.compute_loss, case.inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert all(
        compute_relative_error(*pair) < 1e-5 for pair in zip(first, default_results, strict=True)
    )


def test_float16_joint_gradient_does_not_underflow(device):
    """Each cell's `grad_logits` is below float16's smallest subnormal, but their sum is not."""
    frame_count, class_count, grad_output = 256, 16, 2**-22
    case = make_case(
        "joint", [frame_count], [0], class_count=class_count, dtype=torch.float16, device=device
    )
    inputs = [torch.zeros_like(x, requires_grad=True) for x in case.inputs]
    (grad_bias,) = grad(case.compute_loss(*inputs).sum() * grad_output, inputs[3])
    # The only path is all blanks, so each frame contributes softmax - one_hot(blank).
    expected = torch.full((class_count,), 1 / class_count)
    expected[case.blank] -= 1
    actual = grad_bias.float().cpu() / (frame_count * grad_output)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0)


@parametrize_losses
@pytest.mark.parametrize("mode", [contextlib.nullcontext, OperatorRecorder])
def test_undefined_upstream_gradient_reaches_hooks_as_zeros(kind, mode):
    case, gradients = make_case(kind), []
    case.inputs[0].register_hook(gradients.append)
    with mode():
        torch._C._functions.UndefinedGrad()(case.compute_loss()).sum().backward()
    assert torch.equal(*gradients, torch.zeros_like(case.inputs[0]))


@parametrize_losses
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_eager_loss_is_one_autograd_node(kind, reduction):
    case = make_case(kind, reduction=reduction)
    loss = case.compute_loss()  # in torch 2.11, `grad_fn` does not keep its node alive
    nodes = [node for node, _ in loss.grad_fn.next_functions if node]
    assert [id(node.variable) for node in nodes] == [id(x) for x in case.inputs]
