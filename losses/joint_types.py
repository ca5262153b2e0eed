"""Data types and constants shared by the joint's scorer and its kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from losses.types import JointInputs

# Dropout draws an integer in [0, DROPOUT_LEVELS) for each hidden unit.
DROPOUT_LEVELS = 1 << 24
# The joint's derivatives skip cells whose occupancy is at most this threshold. Together they hold
# about this fraction of the total occupancy, less than the rounding error of the matrix products.
OCCUPANCY_PRUNE_THRESHOLD = {
    torch.float16: 2**-16,
    torch.bfloat16: 2**-16,
    torch.float32: 2**-22,
    torch.float64: 0.0,
}

# Tangents of the joint's inputs and of its hidden layer. None in a first-order pass.
JointTangents = tuple[JointInputs, Tensor] | None


class Tile(NamedTuple):
    """A subset of the joint's cells that is processed at once, with the kernels' arguments."""

    joint: JointInputs
    arc_classes: Tensor
    cells: Any  # an item of `Backend.split_cells`
    is_relu: bool
    dropout_threshold: int  # dropout probability * DROPOUT_LEVELS
    dropout_seed: int
