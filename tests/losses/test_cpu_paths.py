"""The CPU's special paths: small CTC calls, the pruned backward pass and large gradients."""

import itertools
import random

import pytest
import torch

import losses
from losses.kernels.cpu import launch, small_ctc
from tests.losses.cases import assert_matches_reference, compute_derivatives, make_case


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_fused", [False, True])
def test_small_ctc_call_equals_general_path(is_fused, dtype, monkeypatch):
    rng = random.Random(0)
    forms = itertools.product(["none", "mean", "sum"], [torch.int32, torch.int64, list, tuple])
    for seed, (reduction, form) in enumerate(forms):
        rows = [(rng.randint(0, 30), rng.randint(0, 12)) for _ in range(rng.randint(0, 4))]
        frame_counts, token_counts = zip((20, 5), *rows, strict=True)
        case = make_case(
            "ctc", frame_counts, token_counts, class_count=19, blank=18, seed=seed, dtype=dtype
        )
        (x,), targets = case.inputs, case.targets
        if rng.random() < 0.5:  # batch-major, with padding between the rows
            x = torch.cat([x, x], 2).transpose(0, 1).contiguous().transpose(0, 1)[..., :19]
        if rng.random() < 0.5:
            targets = targets[torch.arange(targets.shape[1]) < case.token_counts[:, None]]
        lengths = [case.frame_counts, case.token_counts]
        if form in (list, tuple):
            labels = [targets, *(form(counts.tolist()) for counts in lengths)]
        else:
            labels = [values.to(form) for values in (targets, *lengths)]
        results = {}
        for max_elements in (2**20, -1):
            monkeypatch.setattr(small_ctc, "MAX_ELEMENTS", max_elements)
            loss = losses.ctc_loss(x, *labels, -1, reduction, seed % 2, fused_log_softmax=is_fused)
            weights = torch.arange(2 * loss.numel(), dtype=dtype).sub(2.5)[::2].view_as(loss)
            results[loss.grad_fn.name()] = loss, *torch.autograd.grad(loss, x, weights)
        small, general = results["SmallCtcLossBackward"], results["EagerLossBackward"]
        torch.testing.assert_close(small, general, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1, 12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pruned_backward_pass_matches_reference(scale, dtype):
    case = make_case("ctc", [150, 101, 64], [70, 32, 39], scale=scale, dtype=dtype)
    assert_matches_reference(case)


def test_pruning_keeps_distant_alignments_that_wait_in_blanks():
    """Each label is spoken either in the first 64 frames or in the last 64."""
    targets = torch.arange(64)[None] % 2 + 1
    x = torch.full((200, 1, 3), -60.0)
    x[..., 0] = 0
    for first_frame in (0, 136):
        x[first_frame + torch.arange(64), 0, targets[0]] = 0
    case = make_case("ctc", [200], [64]).replace(inputs=[x.requires_grad_()], targets=targets)
    assert_matches_reference(case)


@pytest.mark.parametrize("kind", ["ctc", "ctc_fused", "rnnt"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", ["MIN_NONTEMPORAL_BYTES", "MIN_MAPPED_BYTES"])
def test_large_gradient_paths_give_the_same_derivatives(threshold, kind, dtype, monkeypatch):
    case = make_case(kind, class_count=131, dtype=dtype)
    expected = compute_derivatives(case.compute_loss, case.inputs)
    monkeypatch.setattr(launch, threshold, 0)
    if threshold == "MIN_MAPPED_BYTES":  # that buffer is initialised, so it must not be poisoned
        monkeypatch.setattr("losses.buffers.advise_huge_pages", lambda tensor: tensor)
    actual = compute_derivatives(case.compute_loss, case.inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
