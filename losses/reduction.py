"""The weighted sum that turns each utterance's log Z into the loss, and its backward.

The weights hold the sign and the divisor of a mean. On a GPU each function is one launch. On the
CPU they avoid torch operations, each of which takes as long as a small lattice.
"""

import math

import numpy as np
from torch import Tensor, from_numpy

from losses.buffers import read_as_array
from losses.jit import cached_njit
from losses.types import LatticeMetadata, Options

Array = np.ndarray


@cached_njit()
def reduce_on_host(log_z: Array, weights: Array, zero_infinity: bool, loss: Array) -> None:
    """Write `log_z * weights` to `loss`, or their sum if `loss` has one element."""
    total = 0.0
    for row in range(len(weights)):
        term = 0.0 if zero_infinity and log_z[row] == -np.inf else log_z[row] * weights[row]
        total += term
        if len(loss) > 1:
            loss[row] = term
    if len(loss) == 1:
        loss[0] = total


def reduce_log_z(log_z: Tensor, metadata: LatticeMetadata, options: Options) -> Tensor:
    """Return the loss for `log_z`, or its tangent for the tangent of log Z."""
    is_reduced = options.reduction != "none"
    if metadata.device_buffer is None:
        weights = metadata.host_loss_weights
        loss = np.empty(() if is_reduced else len(weights), weights.dtype)
        reduce_on_host(read_as_array(log_z), weights, options.zero_infinity, loss.ravel())
        return from_numpy(loss)
    if options.zero_infinity:
        log_z = log_z.nan_to_num(math.nan, math.inf, -0.0)
    return log_z.dot(metadata.loss_weights) if is_reduced else log_z.mul(metadata.loss_weights)


def compute_grad_log_z(grad_output: Tensor, metadata: LatticeMetadata) -> Tensor:
    """Return the (B,) gradient of sum(grad_output * loss) with respect to log Z. Read-only."""
    is_one = grad_output.is_cpu and not grad_output.ndim and grad_output.item() == 1
    return metadata.loss_weights if is_one else metadata.loss_weights.mul(grad_output)
