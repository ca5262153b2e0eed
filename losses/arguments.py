"""Argument checks shared by the public functions.

None of them reads a tensor's values, so none synchronises with a GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

Integers = Tensor | Sequence[int] | int
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_float_tensor(name: str, tensor: Tensor, *dimensions: str) -> None:
    if tensor.ndim != len(dimensions):
        shape = ", ".join(dimensions)
        raise ValueError(f"{name} must have the shape ({shape}), not {tuple(tensor.shape)}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be a 16, 32 or 64-bit float tensor, not {tensor.dtype}")


def check_fastemit_lambda(fastemit_lambda: float) -> float:
    if not fastemit_lambda >= 0:
        raise ValueError(f"fastemit_lambda must not be negative, but is {fastemit_lambda}")
    return float(fastemit_lambda)


def check_reduction(reduction: str) -> str:
    if reduction == "elementwise_mean":  # torch's deprecated name
        return "mean"
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    return reduction
