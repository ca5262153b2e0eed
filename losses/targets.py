"""Validation of targets and lengths on the host, and construction of `LatticeMetadata`.

`labels` is a list of the targets, the frame counts, the token counts and, optionally, the dropout
seed.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losses.buffers import read_as_array
from losses.jit import cached_njit
from losses.registry import exclude_from_compiler
from losses.types import (
    CELL_COUNT,
    DROPOUT_SEED,
    FIRST_TOKEN,
    MAX_TOKEN_COUNT,
    NEXT_TOKEN,
    TOKEN_SLOT,
    LatticeMetadata,
    Options,
    TableSizes,
    get_accumulation_dtype,
    get_cell_layout,
)

Array = np.ndarray
# The status of `fill_tables`.
VALID, INVALID_FRAME_COUNT, INVALID_TOKEN_COUNT, INVALID_LABEL_COUNT, INVALID_LABEL = range(5)


def get_lattice_shape(inputs: Sequence[Tensor]) -> Sequence[int]:
    """Return the (B, T, G, V) shape of the logits that `inputs` holds or defines."""
    if len(inputs) == 1:
        return get_cell_layout(inputs[0])[0]
    encoded, predicted, weight, _ = inputs
    return *encoded.shape[:2], predicted.shape[1], weight.shape[0]


def get_table_sizes(
    shape: Sequence[int], targets_shape: Sequence[int], options: Options, minimum: Any = min
) -> TableSizes:
    """Validate the shapes and the blank, and return the tables' sizes.

    They depend on no tensor's values, as `torch.compile` requires. For symbolic shapes, `minimum`
    is `torch.sym_min`.
    """
    batch_size, frame_count, position_count, class_count = shape
    if not -class_count <= options.blank < class_count:
        raise ValueError(f"blank is {options.blank}, but there are {class_count} classes")
    if position_count < 1:
        raise ValueError("the U + 1 dimension is 0, but even an empty target needs 1")
    is_concatenated = len(targets_shape) == 1 and options.lattice == "ctc"
    if not is_concatenated and (len(targets_shape) != 2 or targets_shape[0] != batch_size):
        raise ValueError(
            f"targets must have the shape ({batch_size}, U), not {tuple(targets_shape)}"
        )
    if options.lattice == "rnnt":
        return batch_size, position_count, 2, 0
    link_width = minimum(targets_shape[-1], frame_count) + 1  # a longer target has no path
    return batch_size, 1, minimum(link_width, class_count), link_width


def _copy_to_host(labels: Sequence[Any]) -> list[Array]:
    """Return `labels` as NumPy arrays, with at most one GPU synchronisation."""
    arrays: list[Any] = []
    device_tensors = {}
    for values in labels:
        if not isinstance(values, Tensor):
            if isinstance(values, (list, tuple)) and Tensor in map(type, values):
                values = [torch.as_tensor(x).item() for x in values]
            values = np.array(values)
        elif values.is_cpu:
            values = read_as_array(values)
        else:
            device_tensors[len(arrays)] = values
        arrays.append(values)
    if device_tensors:
        device = next(iter(device_tensors.values())).device
        parts = [x.to(device).flatten() for x in device_tensors.values()]
        packed = torch.cat([x.double() if x.is_floating_point() else x for x in parts])
        flat_values, start = packed.numpy(force=True), 0
        for index, tensor in device_tensors.items():
            arrays[index] = flat_values[start : start + tensor.numel()].reshape(tensor.shape)
            start += tensor.numel()
    return arrays


@cached_njit()
def fill_tables(
    labels: Array,
    stride: int,
    frame_counts: Array,
    token_counts: Array,
    max_frames: int,
    max_tokens: int,
    class_count: int,
    blank: int,
    is_mean: bool,
    buffer: Array,
    loss_weights: Array,
    lengths: Array,
    arc_classes: Array,
    label_links: Array,
) -> tuple[int, int, int]:
    """Validate the lengths and labels, and fill the tables of `LatticeMetadata`.

    Rows of `labels` start `stride` apart, or are concatenated if `stride` is 0. Return a status,
    and the row and the index of the first invalid value.
    """
    batch_size, is_ctc = len(lengths), label_links.shape[2] > 0
    buffer.fill(-1)  # the other tables are views of it
    buffer[0], buffer[1], buffer[2] = arc_classes.shape
    buffer[3] = label_links.shape[2]
    buffer[CELL_COUNT] = buffer[MAX_TOKEN_COUNT] = buffer[DROPOUT_SEED] = label_count = 0
    for row in range(batch_size):
        if not (0 if is_ctc else 1) <= frame_counts[row] <= max_frames or frame_counts[row] % 1:
            return INVALID_FRAME_COUNT, row, 0
        if not 0 <= token_counts[row] <= max_tokens or token_counts[row] % 1:
            return INVALID_TOKEN_COUNT, row, 0
        frame_count, token_count = int(frame_counts[row]), int(token_counts[row])
        lengths[row, 0], lengths[row, 1] = frame_count, token_count
        buffer[CELL_COUNT] += frame_count * (token_count + 1)
        buffer[MAX_TOKEN_COUNT] = max(buffer[MAX_TOKEN_COUNT], token_count)
        label_count += token_count
        mean_divisor = batch_size * (max(token_count, 1) if is_ctc else 1)
        loss_weights[row] = -1 / mean_divisor if is_mean else -1
    if not stride and batch_size > 1 and label_count != len(labels):
        return INVALID_LABEL_COUNT, 0, label_count

    slots, start = np.zeros(class_count if is_ctc else 0, np.int32), 0
    for row in range(batch_size):
        frame_count, token_count, slot_count = lengths[row, 0], lengths[row, 1], 1
        for position in range(arc_classes.shape[1]):
            arc_classes[row, position, 0] = blank
        for u in range(token_count):
            label = labels[start + u]
            if not 0 <= label < class_count or label == blank or label != int(label):
                return INVALID_LABEL, row, u
            if not is_ctc:
                arc_classes[row, u, 1] = label
        for u in range(token_count - 1 if is_ctc and token_count <= frame_count else -1, -1, -1):
            label_class = int(labels[start + u])
            if not slots[label_class]:
                slots[label_class], arc_classes[row, 0, slot_count] = slot_count, label_class
                slot_count += 1
            slot = label_links[row, TOKEN_SLOT, u] = slots[label_class]
            label_links[row, NEXT_TOKEN, u] = label_links[row, FIRST_TOKEN, slot]
            label_links[row, FIRST_TOKEN, slot] = u
        for slot in range(1, slot_count):
            slots[arc_classes[row, 0, slot]] = 0
        start += stride or token_count
    return VALID, 0, 0


def _get_length_names(inputs: Sequence[Tensor], options: Options) -> tuple[str, str]:
    """Return the public function's parameter names for the frame and token counts."""
    prefix = "input" if options.lattice == "ctc" else "logit" if len(inputs) == 1 else "encoded"
    return f"{prefix}_lengths", "target_lengths"


@exclude_from_compiler
def build_metadata(
    inputs: Sequence[Tensor], labels: Sequence[Any], options: Options
) -> LatticeMetadata:
    """Validate `labels` against `inputs`, and return their tables."""
    first_input, shape = inputs[0], get_lattice_shape(inputs)
    batch_size, max_frames, position_count, class_count = shape
    targets, frame_counts, token_counts, *seed = _copy_to_host(labels)
    sizes = get_table_sizes(shape, targets.shape, options)
    if frame_counts.size != batch_size or token_counts.size != batch_size:
        index, values = (0, frame_counts) if frame_counts.size != batch_size else (1, token_counts)
        name = _get_length_names(inputs, options)[index]
        raise ValueError(f"{name} must hold {batch_size} lengths, but has shape {values.shape}")

    metadata = LatticeMetadata(sizes, get_accumulation_dtype(first_input), first_input.is_cuda)
    array, is_ctc, width = metadata.array, options.lattice == "ctc", targets.shape[-1]
    blank = operator.index(options.blank) % class_count
    max_tokens = width if is_ctc else min(width, position_count - 1)
    stride = width if targets.ndim == 2 else 0
    status, row, index = fill_tables(
        targets.ravel(), stride, frame_counts.ravel(), token_counts.ravel(), max_frames, max_tokens,
        class_count, blank, options.reduction == "mean", array, metadata.host_loss_weights,
        metadata.host_lengths, metadata.host_arc_classes, metadata.host_label_links,
    )  # fmt: skip
    if status == INVALID_FRAME_COUNT:
        raise ValueError(
            f"{_get_length_names(inputs, options)[0]}[{row}] is {frame_counts.flat[row]}, but must "
            f"be an integer from {int(not is_ctc)} to {max_frames} (the T dimension)"
        )
    if status == INVALID_TOKEN_COUNT:
        limit = (
            "the width of targets" if max_tokens == width else "one less than the U + 1 dimension"
        )
        raise ValueError(
            f"target_lengths[{row}] is {token_counts.flat[row]}, but must be an integer "
            f"from 0 to {max_tokens} ({limit})"
        )
    if status == INVALID_LABEL_COUNT:
        raise ValueError(f"targets holds {width} labels, but target_lengths sum to {index}")
    if status == INVALID_LABEL:
        start = row * stride or metadata.host_lengths[:row, 1].sum()
        raise ValueError(
            f"targets[{row}, {index}] is {targets.flat[start + index]:.15g}, but a label must be "
            f"an integer from 0 to {class_count - 1} and not the blank, {blank}"
        )
    if seed:
        array[DROPOUT_SEED] = seed[0]
    if first_input.is_cuda:
        metadata.copy_to_device(first_input.device)
    return metadata


@exclude_from_compiler
def load_metadata(buffer: Tensor, first_input: Tensor) -> LatticeMetadata:
    """Return the metadata whose `array` is in `buffer`, for the device of `first_input`."""
    array = buffer.numpy(force=True)
    sizes, dtype = array[:CELL_COUNT].tolist(), get_accumulation_dtype(first_input)
    metadata = LatticeMetadata(sizes, dtype, first_input.is_cuda)
    metadata.array[:] = array
    if first_input.is_cuda:
        metadata.copy_to_device(first_input.device)
    return metadata
