"""The joint's tiles, bands and 16-bit path."""

import pytest
import torch

from benchmarks.workloads import PUBLISHED_JOINT
from losses import kernels
from losses.joint_types import OCCUPANCY_PRUNE_THRESHOLD
from tests.losses.cases import (
    assert_matches_reference,
    compute_derivatives,
    compute_relative_error,
    make_case,
)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_half_joint_matches_reference_across_tiles(is_deterministic, device, small_blocks):
    """The blank is in the second block of classes, and the logits are peaked, so bands vary."""
    options = {"class_count": 19, "hidden_size": 18, "blank": 17, "scale": 6}
    case = make_case("joint", (11, 6), (5, 2), dtype=torch.float16, device=device, **options)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        assert_matches_reference(case, order=1)
    finally:
        torch.use_deterministic_algorithms(False)


def test_half_joint_gradient_does_not_overflow_with_large_weights(device):
    case = make_case("joint", [2], [1], scale=1000, dtype=torch.float16, device=device)
    assert_matches_reference(case, order=1, tolerance=1e-2)


def test_gradient_skips_cells_below_the_prune_threshold(device, monkeypatch):
    """No cell's occupancy is above 2, so every tile is empty."""
    monkeypatch.setitem(OCCUPANCY_PRUNE_THRESHOLD, torch.float64, 2.0)
    case = make_case("joint", [3], [1], device=device)
    values, *gradients = compute_derivatives(case.compute_loss, case.inputs, order=1)
    assert values.item() == pytest.approx(case.compute_reference_loss().item())
    assert not any(gradient.any() for gradient in gradients)


def test_dropout_mask_is_the_same_on_every_back_end(device, backend, monkeypatch):
    if backend == "numba":
        pytest.skip("the reference")
    case = make_case("joint", (3, 2), (2, 1), hidden_size=20, dropout=0.3)

    def compute_seeded_derivatives(case):
        torch.manual_seed(0)
        return compute_derivatives(case.compute_loss, case.inputs, order=1)

    actual = compute_seeded_derivatives(case.to(device))
    monkeypatch.setitem(kernels.BACKENDS, "cpu", kernels._load_cpu_backend)
    pairs = zip(actual, compute_seeded_derivatives(case), strict=True)
    assert all(compute_relative_error(*pair) < 1e-10 for pair in pairs)


def test_dropout_of_one_removes_the_hidden_layer(device):
    case = make_case("joint", [3], [1], device=device)
    encoded, predicted, *layer = case.inputs
    expected = case.compute_reference_loss(encoded * 0, predicted * 0, *layer)
    assert case.compute_loss(dropout=1.0).item() == pytest.approx(expected.item())


def test_published_workloads_have_the_published_cell_counts():
    lengths = (workload.make_inputs("meta")[1][1:] for workload in PUBLISHED_JOINT)
    cell_counts = [int(frames.long() @ (tokens.long() + 1)) for frames, tokens in lengths]
    assert cell_counts == [282_687, 2_300_131, 41_122_726]
