"""Selection of the kernel back end for a device."""

import functools
from collections.abc import Callable

from torch import Tensor

from losses.kernels.backend import Backend


# mypy checks each package against `Backend` at these two return statements.
@functools.cache
def _load_cpu_backend() -> Backend:
    from losses.kernels import cpu

    return cpu


@functools.cache
def _load_triton_backend() -> Backend:
    from losses.kernels import triton

    return triton


BACKENDS: dict[str, Callable[[], Backend]] = {
    "cpu": _load_cpu_backend,
    "cuda": _load_triton_backend,
}


def get_backend(tensor: Tensor) -> Backend:
    """Return the back end for `tensor`. Triton is imported on first use, so a CPU needs none."""
    if tensor.is_cpu:
        return BACKENDS["cpu"]()
    if tensor.is_cuda:
        return BACKENDS["cuda"]()
    raise ValueError(f"the losses support the devices cpu and cuda, not {tensor.device.type}")
