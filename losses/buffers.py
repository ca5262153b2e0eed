"""Allocation of the kernels' outputs, and NumPy views of their inputs."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

HUGE_PAGE_BYTES = 1 << 21
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
# The address space from address 1, as a buffer. NumPy refuses a buffer at address 0.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1))
NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name) for name in ("int32", "int64", "float32", "float64")
}


def read_as_array(tensor: Tensor) -> ndarray:
    """Return a CPU tensor's values as a contiguous array, valid only while `tensor` is alive.

    `Tensor.numpy` dispatches operators, and makes the tensor's `resize_` fail afterwards.
    """
    address, dtype = tensor.data_ptr(), NUMPY_DTYPES.get(tensor.dtype)
    if address and dtype is not None and tensor.is_contiguous():
        return ndarray(tensor.shape, dtype, _ADDRESS_SPACE, address - 1)
    wide_dtype = torch.float64 if tensor.is_floating_point() else torch.int64
    values = tensor.detach().to(wide_dtype) if dtype is None else tensor.detach()
    return values.clone(memory_format=torch.contiguous_format).numpy()


def advise_huge_pages(tensor: Tensor) -> Tensor:
    """Request transparent huge pages for a large, newly allocated CPU tensor, and return it.

    With small pages, the page faults take longer than the kernel that fills the tensor.
    """
    if tensor.nbytes >= 2 * HUGE_PAGE_BYTES and tensor.is_cpu and _madvise:
        alignment_offset = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + alignment_offset)
        size = ctypes.c_size_t(tensor.nbytes - alignment_offset)
        _madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


# A fraction of the cost of a torch allocation. NumPy requests huge pages itself.
empty_array = np.empty


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return advise_huge_pages(like.new_empty(shape, dtype=dtype))


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return empty(like, shape, dtype).zero_()
