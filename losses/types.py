"""Data types shared by the public functions, the operators and the kernels.

Both losses read logits of shape (B, T, G, V): utterances, frames, token positions and classes. A
cell is one (b, t, g) index. Each cell has J arcs, and an arc's score is the logit of one class. For
CTC, G = 1 and the arcs are the blank and each distinct label. For RNN-T, G = U + 1 and the arcs are
the blank and the next label. CTC's logits keep torch's (T, B, V) shape: see `get_cell_layout`.

A tangent is a directional derivative, as in forward-mode differentiation.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, from_numpy

from losses.buffers import NUMPY_DTYPES
from losses.jit import callable_from_njit

# Indices into dimension 1 of `LatticeMetadata.label_links`.
TOKEN_SLOT, NEXT_TOKEN, FIRST_TOKEN = range(3)
# Indices into the header of `LatticeMetadata.array`, which starts with the four `TableSizes`.
CELL_COUNT, MAX_TOKEN_COUNT, DROPOUT_SEED, HEADER_SIZE = 4, 5, 6, 8
# Beyond this magnitude of log Z, rounding corrupts the occupancy. An utterance below -MAX_LOG_Z
# counts as having no path, and one above MAX_LOG_Z gives NaN.
MAX_LOG_Z = 2.0**36
TableSizes = Sequence[int]  # B, G, J, and the width of `label_links`
_INT64 = np.dtype(np.int64)


@callable_from_njit
def get_table_offsets(sizes: TableSizes) -> tuple[int, ...]:
    """Return the start of each table in `LatticeMetadata.array`, and that array's size.

    The starts are even: Triton compiles a kernel again for a pointer not aligned to 16 bytes.
    """
    batch_size, position_count, arc_count, link_width = sizes
    lengths = HEADER_SIZE + 2 * batch_size
    arc_classes = lengths + 2 * batch_size
    label_links = arc_classes + (batch_size * position_count * arc_count + 1) // 2 * 2
    return HEADER_SIZE, lengths, arc_classes, label_links, label_links + 3 * batch_size * link_width


@callable_from_njit
def split_tables(array: ndarray, sizes: TableSizes, loss_dtype: np.dtype) -> tuple[ndarray, ...]:
    """Return views of the loss weights, the lengths, the arc classes and the label links."""
    batch_size, position_count, arc_count, link_width = sizes
    loss_weights, lengths, arc_classes, label_links, _ = get_table_offsets(sizes)
    arc_classes_end = arc_classes + batch_size * position_count * arc_count
    return (
        array[loss_weights:lengths].view(loss_dtype)[:batch_size],
        array[lengths:arc_classes].reshape(batch_size, 2),
        array[arc_classes:arc_classes_end].reshape(batch_size, position_count, arc_count),
        array[label_links:].reshape(batch_size, 3, link_width),
    )


class LatticeMetadata:
    """Validated targets and lengths, in the layout that the kernels read.

    All tables are in one int64 buffer, so that one copy takes them to a GPU. Each `host_` attribute
    is a NumPy view of it. The property without the prefix is the same table on the device.
    """

    def __init__(self, sizes: TableSizes, dtype: torch.dtype, pin_memory: bool) -> None:
        """Allocate the tables, uninitialised. `dtype` is that of the loss."""
        self.offsets = *_, size = get_table_offsets(sizes)
        if pin_memory:
            self._pinned = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)
        self.array = array = self._pinned.numpy() if pin_memory else ndarray(size, _INT64)
        self.dtype = dtype
        self.device_buffer: Tensor | None = None  # None on the CPU
        self._views: list[Any] = [None] * 4
        self.host_loss_weights, self.host_lengths, self.host_arc_classes, self.host_label_links = (
            split_tables(array, sizes, NUMPY_DTYPES[dtype])
        )

    def copy_to_device(self, device: torch.device) -> None:
        """Start copying the filled, pinned tables to a GPU."""
        self.device_buffer = self._pinned.to(device, non_blocking=True)

    def _get_device_table(self, table: ndarray, index: int) -> Tensor:
        """Return the host's `table`, which starts at `offsets[index]`, as a view on the device."""
        view, buffer = self._views[index], self.device_buffer
        if view is None and buffer is None:
            view = self._views[index] = from_numpy(table)
        elif view is None and buffer is not None:
            buffer = buffer.view(self.dtype) if table is self.host_loss_weights else buffer
            strides = [math.prod(table.shape[axis + 1 :]) for axis in range(table.ndim)]
            offset = 8 * self.offsets[index] // table.itemsize
            view = self._views[index] = buffer.as_strided(table.shape, strides, offset)
        return view

    @property
    def loss_weights(self) -> Tensor:
        """(B,): the factor of each utterance's log Z in the loss: -1, unless it is a mean."""
        return self._get_device_table(self.host_loss_weights, 0)

    @property
    def lengths(self) -> Tensor:
        """(B, 2): each utterance's frame count and token count."""
        return self._get_device_table(self.host_lengths, 1)

    @property
    def arc_classes(self) -> Tensor:
        """(B, G, J): each arc's class, or -1. The blank comes first."""
        return self._get_device_table(self.host_arc_classes, 2)

    @property
    def label_links(self) -> Tensor:
        """(B, 3, U + 1) for CTC, and (B, 3, 0) for RNN-T.

        TOKEN_SLOT: each token's arc index (slot) in J. NEXT_TOKEN: the next token of the same
        class, or -1. FIRST_TOKEN: each slot's first token. The GPU kernel traverses these linked
        lists to sum repeated labels in a deterministic order.
        """
        return self._get_device_table(self.host_label_links, 3)

    @property
    def host_sizes(self) -> tuple[int, int]:
        """The valid cell count and the maximum token count."""
        return self.array.item(CELL_COUNT), self.array.item(MAX_TOKEN_COUNT)

    @property
    def dropout_seed(self) -> int:
        return int(self.array[DROPOUT_SEED])


class Options(NamedTuple):
    """Non-tensor arguments of the operators."""

    lattice: str  # "ctc" or "rnnt"
    normalize: bool  # whether the kernels apply log_softmax
    blank: int
    reduction: str = "none"
    zero_infinity: bool = False
    activation: str = ""
    dropout: float = 0.0
    clamp: float = -1.0
    fastemit_lambda: float = 0.0


class JointInputs(NamedTuple):
    """The joint network's contiguous input tensors, or their tangents."""

    encoded: Tensor
    predicted: Tensor
    weight: Tensor
    bias: Tensor


class SoftmaxHessianTerms(NamedTuple):
    """Inputs of the softmax term of the Hessian-vector product."""

    occupancy: Tensor  # (B, T, G, J)
    means: Tensor  # (B, T, G): the softmax-weighted mean of the logits tangent


def get_cell_layout(logits: Tensor) -> tuple[Sequence[int], Sequence[int]]:
    """Return the (B, T, G, V) shape of `logits`, and the strides of B, T and G.

    Three dimensions are CTC's (T, B, V).
    """
    shape, strides = logits.shape, logits.stride()
    if len(shape) == 3:
        return (shape[1], shape[0], 1, shape[2]), (strides[1], strides[0], 0)
    return shape, strides[:3]


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def get_min_log2_occupancy(dtype: torch.dtype) -> float:
    """Return log2 of the occupancy below which an arc is treated as zero.

    The threshold is far below the rounding error of a sum in `dtype`.
    """
    return -200.0 if dtype == torch.float64 else -48.0
