"""The parts of the metadata and the reduction that only a GPU uses, run on CPU tensors."""

import math

import pytest
import torch

from losses.reduction import reduce_log_z
from losses.targets import build_metadata
from losses.types import Options
from tests.losses.cases import make_case


@pytest.mark.parametrize("kind", ["ctc", "rnnt"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_device_tables_are_aligned_views_equal_to_host_tables(kind, dtype):
    case = make_case(kind, (7, 4, 6), (2, 0, 1), dtype=dtype)
    labels = [case.targets, case.frame_counts, case.token_counts]
    metadata = build_metadata(case.inputs, labels, Options(kind, False, 0, "mean"))
    metadata.device_buffer = torch.from_numpy(metadata.array).clone()
    for name in ("loss_weights", "lengths", "arc_classes", "label_links"):
        table = getattr(metadata, name)
        assert table.tolist() == getattr(metadata, f"host_{name}").tolist()
        assert table.is_contiguous()
        assert table.data_ptr() % 16 == 0


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("log_z", [[-2.0, -math.inf, -3.0], [-1.0, math.nan, -math.inf]])
def test_device_reduction_matches_host_reduction(reduction, zero_infinity, log_z):
    case, options = make_case("ctc"), Options("ctc", False, 0, reduction, zero_infinity)
    labels = [case.targets, case.frame_counts, case.token_counts]
    metadata, log_z = build_metadata(case.inputs, labels, options), torch.tensor(log_z).double()
    expected = reduce_log_z(log_z, metadata, options)
    metadata.device_buffer = torch.from_numpy(metadata.array).clone()
    torch.testing.assert_close(reduce_log_z(log_z, metadata, options), expected, equal_nan=True)


@pytest.mark.parametrize("target_dtype", [torch.int32, torch.float16])
def test_labels_copied_from_a_device_give_the_same_tables(target_dtype):
    class DeviceTensor(torch.Tensor):
        is_cpu = False

    case, options = make_case("ctc"), Options("ctc", False, 0)
    labels = [case.targets.to(target_dtype), [7, 4, 6], case.token_counts]
    expected = build_metadata(case.inputs, labels, options).array
    labels[::2] = [x.as_subclass(DeviceTensor) for x in labels[::2]]
    assert build_metadata(case.inputs, labels, options).array.tolist() == expected.tolist()
