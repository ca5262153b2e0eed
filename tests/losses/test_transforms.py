"""The losses under `vmap`, forward mode, batched gradients and tracing."""

import io

import pytest
import torch
from torch.autograd import functional, gradcheck, gradgradcheck
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import losses
from tests.losses.cases import make_case

parametrize_losses = pytest.mark.parametrize("kind", ["ctc_fused", "rnnt", "joint"])


def make_small_case(kind, device, **options):
    return make_case(kind, (3, 2), (2, 1), class_count=3, hidden_size=2, device=device, **options)


@parametrize_losses
@pytest.mark.parametrize("batched", ["inputs", "last input", "labels", "all"])
def test_per_sample_gradients_match_loop(kind, batched, compiled_device):
    cases = [
        make_case(kind, *lengths, seed=seed, device=compiled_device)
        for seed, lengths in enumerate([((6, 4), (3, 0)), ((5, 6), (1, 3)), ((6, 6), (3, 2))])
    ]
    input_count = len(cases[0].inputs)
    is_batched = {
        "inputs": [True] * input_count + [False] * 3,
        "last input": [False] * (input_count - 1) + [True] + [False] * 3,
        "labels": [False] * input_count + [True] * 3,
        "all": [True] * (input_count + 3),
    }[batched]
    samples = [[*c.inputs, c.targets, c.frame_counts, c.token_counts] for c in cases]
    samples = [
        [x if flag else shared for x, shared, flag in zip(s, samples[0], is_batched, strict=True)]
        for s in samples
    ]

    def compute_total(*arguments, method="compute_loss"):
        *inputs, targets, frame_counts, token_counts = arguments
        case = cases[0].replace(
            targets=targets, frame_counts=frame_counts, token_counts=token_counts
        )
        return getattr(case, method)(*inputs).square().sum()

    # The mapped dimension is the last, so that no slice is contiguous.
    columns = zip(zip(*samples, strict=True), is_batched, strict=True)
    arguments = [torch.stack(column, -1) if flag else column[0] for column, flag in columns]
    in_dims = tuple(-1 if flag else None for flag in is_batched)
    gradients = vmap(grad(compute_total, tuple(range(input_count))), in_dims)(*arguments)
    for index, sample in enumerate(samples):
        expected_total = compute_total(*sample, method="compute_reference_loss")
        expected = torch.autograd.grad(expected_total, sample[:input_count])
        assert_close([x[index] for x in gradients], list(expected))


@parametrize_losses
def test_nested_vmap_matches_loop_and_backpropagates(kind, device):
    case = make_small_case(kind, device)
    x, *rest = case.inputs
    scales = torch.tensor([[1.0, 2.0], [-1.0, 0.5]]).to(x)
    actual = vmap(vmap(lambda scale: case.compute_loss(x * scale, *rest)))(scales).flatten(0, 1)
    expected = torch.stack([case.compute_reference_loss(x * s, *rest) for s in scales.flatten()])
    assert_close(actual.cpu(), expected)
    assert_close(*(torch.autograd.grad(values.square().sum(), x) for values in (actual, expected)))


@parametrize_losses
@pytest.mark.parametrize(
    "transform",
    [
        jacrev,
        jacfwd,
        hessian,
        lambda f: jacrev(jacrev(f)),
        lambda f: jacrev(jacfwd(f)),
        lambda f: lambda x: functional.jacobian(f, x, vectorize=True),
        lambda f: lambda x: functional.hessian(lambda x: f(x).sum(), x, vectorize=True),
    ],
    ids=["rev", "fwd", "hessian", "rev-rev", "rev-fwd", "vectorized", "vectorized-hessian"],
)
def test_jacobians_and_hessians_match_reference(kind, transform, compiled_device):
    case = make_small_case(kind, compiled_device)
    x, *rest = (x.detach() for x in case.inputs)
    actual, expected = (
        transform(lambda x, loss=loss: loss(x, *rest).to(x).square())(x)
        for loss in (case.compute_loss, case.compute_reference_loss)
    )
    assert_close(actual, expected)


@parametrize_losses
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reduced_loss_passes_gradcheck_in_every_mode(kind, reduction, compiled_device):
    case = make_small_case(kind, compiled_device, reduction=reduction)
    options = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-12}
    assert gradcheck(case.compute_loss, case.inputs, check_forward_ad=True, **options)
    assert gradgradcheck(case.compute_loss, case.inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda f: jacfwd(jacfwd(f)), {}, "forward mode over forward mode"),
        (lambda f: jacrev(hessian(f)), {}, "third derivative"),
        (lambda f: jacfwd(jacrev(jacrev(f))), {}, "third derivative"),
        (jacfwd, {"clamp": 0.1}, "no forward-mode derivative"),
    ],
)
def test_unsupported_transform_raises(transform, options, message):
    case = make_case("rnnt", [1], [0], class_count=2, **options)
    with pytest.raises(NotImplementedError, match=message):
        transform(case.compute_loss)(*case.inputs)


def test_vmap_follows_its_randomness_argument_for_dropout():
    case = make_case("joint", dropout=0.5)
    x, *rest = case.inputs
    same, different = (
        vmap(lambda x: case.compute_loss(x, *rest), randomness=randomness)(torch.stack([x, x]))
        for randomness in ("same", "different")
    )
    assert torch.equal(*same)
    assert not torch.equal(*different)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_traced_module_is_saved_and_accepts_other_lengths():
    module, file = losses.CTCLoss(), io.BytesIO()
    first, second = make_case("ctc"), make_case("ctc", (5, 9), (1, 4))
    example = first.inputs[0].detach(), first.targets, first.frame_counts, first.token_counts
    torch.jit.save(torch.jit.trace(module, example), file)
    file.seek(0)
    arguments = *second.inputs, second.targets, second.frame_counts, second.token_counts
    actual, expected = torch.jit.load(file)(*arguments), module(*arguments)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, second.inputs) for loss in (actual, expected)))


def test_compiler_does_not_trace_the_kernels_after_a_graph_break():
    case, graphs = make_case("ctc"), []
    loss, expected = (
        case.compute_loss().sum(),
        torch.autograd.grad(case.compute_loss().sum(), case.inputs),
    )

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    # The gradient of an eager loss is a graph break, so its Python frames run under the compiler.
    actual = torch.compile(lambda: torch.autograd.grad(loss, case.inputs), backend=record_graph)()
    assert_close(actual, expected)
    assert not graphs


def test_lazy_zero_tensor_is_read_as_zeros():
    case = make_case("ctc")
    zeros = torch.autograd.grad(case.inputs[0].sgn().sum(), case.inputs)[0]
    assert_close(case.compute_loss(zeros), case.compute_reference_loss(torch.zeros(zeros.shape)))


def test_functionalized_loss_matches_eager():
    case = make_case("ctc")
    assert_close(functionalize(case.compute_loss)(*case.inputs), case.compute_loss())
