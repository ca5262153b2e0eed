"""The joint network on the CPU. `Backend` documents the public functions.

A tile is small enough to stay in cache between the steps that process it. Its `cells` are
flat indices into (B, T, U + 1).
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losses import buffers
from losses.joint_types import OCCUPANCY_PRUNE_THRESHOLD, JointTangents, Tile
from losses.kernels.cpu import activation, launch
from losses.kernels.cpu.threads import get_thread_config
from losses.matmul import linear
from losses.types import JointInputs, LatticeMetadata, SoftmaxHessianTerms

SUPPORTS_HALF_MATMUL = False
TILE_ELEMENTS_PER_THREAD = 1 << 20
MIN_TILE_CELLS = 256
CACHE_LINE_ELEMENTS = 16  # in float32


def _get_tile_size(joint: JointInputs) -> int:
    cell_count = TILE_ELEMENTS_PER_THREAD * torch.get_num_threads() // sum(joint.weight.shape)
    return max(cell_count // MIN_TILE_CELLS, 1) * MIN_TILE_CELLS


def get_split_counts(joint: JointInputs) -> tuple[int, int]:
    return 1, 1


def split_cells(
    joint: JointInputs, metadata: LatticeMetadata, occupancy: Tensor | None
) -> Iterator[Tensor]:
    if occupancy is None:
        frame_counts, token_counts = metadata.host_lengths.T[..., None, None]
        t, u = np.arange(joint.encoded.shape[1]), np.arange(joint.predicted.shape[1])
        cell_mask = (t[:, None] < frame_counts) & (u <= token_counts)
    else:
        cell_occupancy = (occupancy[..., 0] + occupancy[..., 1]).numpy(force=True)
        # The negated comparison includes cells whose occupancy is NaN.
        cell_mask = ~(cell_occupancy <= OCCUPANCY_PRUNE_THRESHOLD[joint.weight.dtype])
    cell_indices, tile_size = torch.from_numpy(np.flatnonzero(cell_mask)), _get_tile_size(joint)
    for start in range(0, len(cell_indices), tile_size):
        yield cell_indices[start : start + tile_size]


def _launch_activation_kernel(
    kernel: Callable[..., None],
    tile: Tile,
    joint_tangent: JointInputs | None,
    item_count: int,
    alignment: int,
    *outputs: Any,
) -> None:
    """Split `item_count` rows or columns into one chunk per thread, a multiple of `alignment`."""
    inputs, tangents = (
        x and tuple(y.numpy(force=True) for y in x[:2]) for x in (tile.joint, joint_tangent)
    )
    hidden_size, dtype = tile.joint.weight.shape[1], tile.joint.weight.numpy(force=True).dtype
    thread_config = get_thread_config(item_count // alignment, len(tile.cells) * hidden_size)
    chunk_size = max(-(-item_count // (thread_config[2] * alignment)), 1) * alignment
    masks = np.ones((thread_config[2], hidden_size), dtype)
    settings = tile.is_relu, tile.dropout_threshold, tile.dropout_seed
    arguments = chunk_size, tile.cells.numpy(), inputs, tangents, settings, masks, *outputs
    kernel(thread_config, -(-item_count // chunk_size), arguments)


def _apply_linear(tile: Tile, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Only the last tile can have a size that is not a multiple of MIN_TILE_CELLS.
    return linear(x, weight, bias, is_uncommon_shape=len(tile.cells) % MIN_TILE_CELLS > 0)


def compute_hidden(tile: Tile, joint_tangent: JointInputs | None = None) -> Tensor:
    weight = tile.joint.weight
    hidden = buffers.empty(weight, (len(tile.cells), weight.shape[1]), weight.dtype)
    _launch_activation_kernel(
        activation.compute_hidden, tile, joint_tangent, len(hidden), 1, hidden.numpy()
    )
    return hidden


def _compute_logits(
    tile: Tile, hidden: Tensor, tangents: JointTangents
) -> tuple[Tensor, Tensor | None, Tensor, Any]:
    """Return the tile's logits, their tangent, its arc classes and its utterance indices.

    The tensors are shaped as a batch of one-cell utterances, for the softmax kernels.
    """
    joint, cell_indices, logits_tangent = tile.joint, tile.cells.numpy(), None
    if tangents is not None:
        logits_tangent = _apply_linear(tile, hidden, tangents[0].weight, tangents[0].bias).add_(
            _apply_linear(tile, tangents[1], joint.weight)
        )
        logits_tangent = logits_tangent[:, None, None]
    position_count = joint.predicted.shape[1]
    utterance_indices = cell_indices // (joint.encoded.shape[1] * position_count)
    arc_classes = (
        tile.arc_classes.numpy()
        .reshape(-1, 1, 2)
        .take(utterance_indices * position_count + cell_indices % position_count, 0)
    )
    logits = _apply_linear(tile, hidden, joint.weight, joint.bias)[:, None, None]
    return logits, logits_tangent, torch.from_numpy(arc_classes), utterance_indices


def _select_cells(tile: Tile, values: Tensor) -> Tensor:
    return values.flatten(0, 2).index_select(0, tile.cells)[:, None, None]


def project_and_gather(
    tile: Tile, hidden: Tensor, tangents: JointTangents, scores: Tensor, log_normalizers: Tensor
) -> None:
    logits, logits_tangent, arc_classes, _ = _compute_logits(tile, hidden, tangents)
    lengths = np.ones((len(logits), 2), np.int64)  # each cell is an utterance of one frame
    results = launch.gather_classes(logits, logits_tangent, arc_classes.numpy(), lengths, True)
    for out, values in zip((scores, log_normalizers), results, strict=True):
        out.flatten(0, 2).index_copy_(0, tile.cells, values[-1, :, 0, 0].to(out.dtype))


def project_and_scatter(
    tile: Tile,
    hidden: Tensor,
    tangents: JointTangents,
    arc_weights: Tensor,
    log_normalizers: Tensor,
    grad_log_z: Tensor,
    hessian_terms: SoftmaxHessianTerms | None,
    grad_bias: Tensor | None,
) -> list[Tensor]:
    logits, logits_tangent, arc_classes, utterance_indices = _compute_logits(tile, hidden, tangents)
    common_arguments = (
        _select_cells(tile, log_normalizers),
        grad_log_z[torch.from_numpy(utterance_indices)],
        -1.0,  # no clamp
    )
    arc_weights, results = _select_cells(tile, arc_weights), []
    if hessian_terms is not None:
        hessian_terms = SoftmaxHessianTerms(
            *(_select_cells(tile, values) for values in hessian_terms)
        )
        results.append(
            launch.scatter_arc_gradients(
                logits,
                logits_tangent,
                arc_classes,
                arc_weights,
                *common_arguments,
                hessian_terms,
                out=logits_tangent,
            )
        )
        arc_weights = hessian_terms.occupancy
    results.append(
        launch.scatter_arc_gradients(
            logits, None, arc_classes, arc_weights, *common_arguments, None, out=logits
        )
    )
    if grad_bias is not None:
        grad_bias += results[0][:, 0, 0].sum(0)
    return [result[:, 0, 0] for result in results]


def accumulate_input_grads(
    grad_encoded: Tensor | None,
    grad_predicted: Tensor | None,
    tile: Tile,
    grad_logits: Tensor,
    weight: Tensor,
    joint_tangent: JointInputs | None,
) -> None:
    grad_hidden = _apply_linear(tile, grad_logits, weight.T).numpy()
    empty_array = np.empty((0, 0, 0), grad_hidden.dtype)
    outputs = tuple(
        empty_array if x is None else x[0].numpy() for x in (grad_encoded, grad_predicted)
    )
    _launch_activation_kernel(
        activation.accumulate_input_grads,
        tile,
        joint_tangent,
        weight.shape[1],
        CACHE_LINE_ELEMENTS,
        grad_hidden,
        outputs,
    )


def accumulate_weight_grad(
    grad_weight: Tensor, tile: Tile, grad_logits: Tensor, hidden: Tensor
) -> None:
    grad_weight += _apply_linear(tile, grad_logits.T, hidden.T)
