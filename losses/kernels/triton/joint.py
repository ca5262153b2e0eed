"""Launchers of the joint's Triton kernels. `Backend` documents the public functions."""

import contextvars
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from losses import buffers
from losses.joint_types import OCCUPANCY_PRUNE_THRESHOLD, JointTangents, Tile
from losses.kernels.triton import activation, bands, projection
from losses.kernels.triton.launch import MAX_REGISTERS, divide_up, get_compute_dtype
from losses.types import JointInputs, LatticeMetadata, SoftmaxHessianTerms, get_accumulation_dtype

SUPPORTS_HALF_MATMUL = True
TILE_BYTES = 416 << 20  # combined size of a tile's matrices
MAX_TILE_ROWS = 1 << 19
ROW_ALIGNMENT = 16  # elements; descriptors and vector accesses need aligned rows
PROGRAMS_PER_MULTIPROCESSOR = 2  # one's epilogue overlaps the other's matrix product
MAX_WEIGHT_SPLITS = 32
# Block shape of the matrix products, (rows, columns, depth), by element size in bytes.
MATMUL_BLOCKS = {2: (128, 128, 64), 4: (64, 64, 16), 8: (32, 32, 16)}
MATMUL_OPTIONS = {"num_warps": 8, "num_stages": 3}
MAX_HOPPER_REGISTERS = 128  # the limit for two programs on a multiprocessor
HIDDEN_OPTIONS = {"ROWS": 32, "COLUMNS": 128, "num_warps": 4}
INPUT_GRAD_OPTIONS = {"FRAMES": 8, "COLUMNS": 64, "STAGES": 4, "num_warps": 1}
INPUT_GRAD_PROGRAMS_PER_MULTIPROCESSOR = 32
BAND_FRAMES, BAND_TOKENS, TABLE_ROWS = 16, 64, 256


class Cells(NamedTuple):
    """The rows of one tile. `losses.kernels.triton.bands` describes the fields."""

    table: Tensor
    row_count: Tensor
    band_starts: Tensor
    band_ends: Tensor
    first_row: int


@functools.cache
def get_device_properties(device: torch.device) -> tuple[int, int]:
    """Return the compute capability and the multiprocessor count. The interpreter has neither."""
    if device.type == "cpu":
        return 0, 1
    properties = torch.cuda.get_device_properties(device)
    return 10 * properties.major + properties.minor, properties.multi_processor_count


def _get_matmul_blocks(weight: Tensor) -> tuple[int, int, int]:
    # Before Ampere, Triton multiplies without tensor cores, and needs registers as for float32.
    is_before_ampere = 0 < get_device_properties(weight.device)[0] < 80
    return MATMUL_BLOCKS[max(weight.itemsize, 4) if is_before_ampere else weight.itemsize]


def _align(size: int) -> int:
    return divide_up(size, ROW_ALIGNMENT) * ROW_ALIGNMENT


def _align_rows(weight: Tensor) -> Tensor:
    padding = -weight.shape[1] % ROW_ALIGNMENT
    return F.pad(weight, (0, padding)) if padding or weight.data_ptr() % 16 else weight


def _pad_layer(joint: JointInputs, bias_padding: float) -> tuple[Tensor, Tensor]:
    padding = -len(joint.bias) % _get_matmul_blocks(joint.weight)[1]
    bias = F.pad(joint.bias, (0, padding), value=bias_padding) if padding else joint.bias
    return _align_rows(joint.weight), bias


def _count_blocks(joint: JointInputs) -> tuple[int, int]:
    """Return the number of column blocks in the logits and in the hidden layer."""
    block_columns = _get_matmul_blocks(joint.weight)[1]
    class_count, hidden_size = joint.weight.shape
    return divide_up(class_count, block_columns), divide_up(hidden_size, block_columns)


def _count_splits(joint: JointInputs, block_count: int) -> int:
    """Return the number of programs for each of `block_count` blocks that fills the GPU once."""
    program_count = PROGRAMS_PER_MULTIPROCESSOR * get_device_properties(joint.weight.device)[1]
    return max(program_count // max(block_count, 1), 1)


def _count_weight_blocks(joint: JointInputs) -> tuple[int, int]:
    block_rows = _get_matmul_blocks(joint.weight)[0]
    return _count_blocks(joint)[1], divide_up(len(joint.weight), block_rows)


def get_split_counts(joint: JointInputs) -> tuple[int, int]:
    column_blocks, row_blocks = _count_weight_blocks(joint)
    weight_splits = min(_count_splits(joint, column_blocks * row_blocks), MAX_WEIGHT_SPLITS)
    return weight_splits, _count_splits(joint, _count_blocks(joint)[0])


def split_cells(
    joint: JointInputs, metadata: LatticeMetadata, occupancy: Tensor | None
) -> Iterator[Cells]:
    if not (max_row_count := metadata.host_sizes[0]):
        return
    (batch_size, max_frames, _), weight = joint.encoded.shape, joint.weight
    sizes = batch_size * max_frames, max_frames, joint.predicted.shape[1]
    band_starts, band_sizes = (weight.new_empty(sizes[0], dtype=torch.int32) for _ in range(2))
    bands.find_bands[(divide_up(sizes[0], BAND_FRAMES),)](
        metadata.lengths, occupancy, band_starts, band_sizes, *sizes,
        OCCUPANCY_PRUNE_THRESHOLD[weight.dtype], BAND_FRAMES, BAND_TOKENS,
    )  # fmt: skip
    band_ends = band_sizes.cumsum(0)

    # The loss needs the hidden layer and the softmax states; a gradient needs three matrices.
    class_stride, hidden_stride = map(_align, weight.shape)
    row_elements = hidden_stride + (
        6 * _count_blocks(joint)[0] if occupancy is None else hidden_stride + class_stride
    )
    max_tile_rows = min(max(TILE_BYTES // (row_elements * weight.itemsize), 1), MAX_TILE_ROWS)
    tile_rows = divide_up(max_row_count, divide_up(max_row_count, max_tile_rows))
    table = weight.new_empty((3, tile_rows), dtype=torch.int32)
    row_count = weight.new_empty((), dtype=torch.int32)
    for first_row in range(0, max_row_count, tile_rows):
        bands.list_cells[(divide_up(tile_rows, TABLE_ROWS),)](
            band_starts, band_ends, table, row_count, first_row, tile_rows, *sizes, TABLE_ROWS
        )
        yield Cells(table, row_count, band_starts, band_ends, first_row)


def _get_cell_arguments(tile: Tile) -> tuple[Any, ...]:
    table = tile.cells.table
    return table, tile.cells.row_count, table.shape[1], tile.joint.predicted.shape[1]


def _get_layer_sizes(tile: Tile) -> tuple[int, int, int, int]:
    class_count, hidden_size = tile.joint.weight.shape
    return hidden_size, _align(hidden_size), class_count, _align(class_count)


def _allocate_rows(tile: Tile, column_count: int) -> Tensor:
    weight = tile.joint.weight
    return buffers.empty(weight, (tile.cells.table.shape[1], _align(column_count)), weight.dtype)


def _launch_activation_kernel(
    kernel: Any, tile: Tile, joint_tangent: JointInputs | None, *arguments: Any, **options: Any
) -> None:
    weight = tile.joint.weight
    options["num_warps"] *= weight.itemsize // 2  # a thread holds as many bytes in any dtype
    inputs, tangents = (x and (x.encoded, x.predicted) for x in (tile.joint, joint_tangent))
    kernel(
        *_get_cell_arguments(tile), inputs, tangents, tile.dropout_seed, tile.dropout_threshold,
        *_get_layer_sizes(tile)[:2], *arguments, **options, RELU=tile.is_relu,
        maxnreg=MAX_REGISTERS,
        DROPOUT=tile.dropout_threshold > 0, COMPUTE_DTYPE=get_compute_dtype(weight.dtype),
        APPROXIMATE=weight.itemsize == 2 and get_device_properties(weight.device)[0] >= 75,
    )  # fmt: skip


def _launch_matmul_kernel(kernel: Any, tile: Tile, *arguments: Any) -> None:
    weight = tile.joint.weight
    blocks, options = _get_matmul_blocks(weight), MATMUL_OPTIONS
    is_aligned_half = weight.itemsize == 2 and weight.shape[1] % ROW_ALIGNMENT == 0
    if is_aligned_half and get_device_properties(weight.device)[0] == 90:  # others need more
        options = {"maxnreg": MAX_HOPPER_REGISTERS} | options

    def launch() -> None:
        # A kernel that creates descriptors needs scratch memory.
        triton.set_allocator(lambda size, *_: weight.new_empty(size, dtype=torch.int8))
        kernel(*arguments, *blocks, get_compute_dtype(weight.dtype), **options)

    # The allocator is a context variable, so the caller's own stays as it was.
    contextvars.copy_context().run(launch)


def compute_hidden(tile: Tile, joint_tangent: JointInputs | None = None) -> Tensor:
    hidden = _allocate_rows(tile, tile.joint.weight.shape[1])
    kernel = activation.compute_hidden[(divide_up(len(hidden), HIDDEN_OPTIONS["ROWS"]),)]
    _launch_activation_kernel(kernel, tile, joint_tangent, hidden, **HIDDEN_OPTIONS)
    return hidden


def _get_projection_arguments(
    tile: Tile, hidden: Tensor, tangents: JointTangents
) -> tuple[Any, ...]:
    layer = hidden, *_pad_layer(tile.joint, -math.inf)
    layer_tangents = tangents and (tangents[1], *_pad_layer(tangents[0], 0))
    return *_get_cell_arguments(tile), layer, layer_tangents, tile.arc_classes


def project_and_gather(
    tile: Tile, hidden: Tensor, tangents: JointTangents, scores: Tensor, log_normalizers: Tensor
) -> None:
    block_count, has_tangent = _count_blocks(tile.joint)[0], tangents is not None
    shape, dtype = (block_count, 3, len(hidden)), get_accumulation_dtype(hidden)
    softmax_states = buffers.empty(hidden, shape, dtype)
    _launch_matmul_kernel(
        projection.project_and_gather[block_count, _count_splits(tile.joint, block_count)], tile,
        *_get_projection_arguments(tile, hidden, tangents), *_get_layer_sizes(tile)[1:3], scores,
        softmax_states, has_tangent,
    )  # fmt: skip
    projection.normalize_scores[(divide_up(len(hidden), TABLE_ROWS),)](
        *_get_cell_arguments(tile), tile.arc_classes, block_count, softmax_states, scores,
        log_normalizers, has_tangent, TABLE_ROWS,
    )  # fmt: skip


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
    block_count, has_tangent = _count_blocks(tile.joint)[0], tangents is not None
    outputs = [_allocate_rows(tile, len(tile.joint.weight)) for _ in range(1 + has_tangent)]
    _launch_matmul_kernel(
        projection.project_and_scatter[block_count, _count_splits(tile.joint, block_count)], tile,
        *_get_projection_arguments(tile, hidden, tangents), *_get_layer_sizes(tile)[1:],
        arc_weights, log_normalizers, grad_log_z, hessian_terms and tuple(hessian_terms),
        tuple(outputs), grad_bias, has_tangent,
    )  # fmt: skip
    return outputs


def accumulate_input_grads(
    grad_encoded: Tensor | None,
    grad_predicted: Tensor | None,
    tile: Tile,
    grad_logits: Tensor,
    weight: Tensor,
    joint_tangent: JointInputs | None,
) -> None:
    cells, (_, max_frames, hidden_size) = tile.cells, tile.joint.encoded.shape
    grad_hidden, block_count = _allocate_rows(tile, hidden_size), _count_blocks(tile.joint)[1]
    _launch_matmul_kernel(
        projection.compute_hidden_grad[block_count, _count_splits(tile.joint, block_count)], tile,
        cells.row_count, grad_logits, _align_rows(weight), *_get_layer_sizes(tile)[1:], grad_hidden,
    )  # fmt: skip

    is_deterministic = torch.are_deterministic_algorithms_enabled()
    group_size = divide_up(max_frames, INPUT_GRAD_OPTIONS["FRAMES"]) if is_deterministic else 1
    block_count = divide_up(hidden_size, INPUT_GRAD_OPTIONS["COLUMNS"])
    program_count = INPUT_GRAD_PROGRAMS_PER_MULTIPROCESSOR * get_device_properties(weight.device)[1]
    grid = block_count, divide_up(program_count, max(block_count, 1))
    _launch_activation_kernel(
        activation.accumulate_input_grads[grid], tile, joint_tangent, grad_hidden,
        cells.band_starts, cells.band_ends, cells.first_row, max_frames, group_size, grad_encoded,
        grad_predicted, **INPUT_GRAD_OPTIONS,
    )  # fmt: skip


def accumulate_weight_grad(
    grad_weight: Tensor, tile: Tile, grad_logits: Tensor, hidden: Tensor
) -> None:
    grid = *_count_weight_blocks(tile.joint), len(grad_weight)
    _launch_matmul_kernel(
        projection.accumulate_weight_grad[grid], tile, tile.cells.row_count, grad_logits, hidden,
        *_get_layer_sizes(tile), grad_weight,
    )  # fmt: skip
