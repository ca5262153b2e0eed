"""The joint's output layer and its derivatives, on tensor cores.

`losses.kernels.triton.bands` defines a tile's rows. `layer` is (hidden, weight, bias), and
`layer_tangents` is their tangents, or None. Rows of the hidden layer and of the weight are padded
with zeros to `hidden_stride`, and rows of `grad_logits` to `class_stride`. The bias is padded with
-inf to whole blocks.

The kernels are persistent. A program has one block of columns (grid axis 0) and iterates over
blocks of rows (axis 1), so concurrent programs share their rows through the L2 cache. Hoisting
invariants out of that loop would spill registers. In a launch, each address of a gradient has one
writer, so the atomic additions are deterministic.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from losses.kernels.triton.bands import load_cells
from losses.kernels.triton.softmax import (
    compute_softmax,
    compute_softmax_state,
    finalize_softmax_state,
    init_softmax_state,
    merge_softmax_states,
)

NEG_INF = tl.constexpr(float("-inf"))
_jit = triton.jit(do_not_specialize=["table_width", "position_count"])


@triton.jit
def _describe_matrix(data, shape, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the argument of `_load_block` and `_store_block`.

    16-bit matrices get a descriptor, which Hopper transfers with its tensor memory accelerator.
    """
    descriptor = data
    if data.dtype.element_ty.primitive_bitwidth == 16:
        descriptor = tl.make_tensor_descriptor(
            data, [shape[0], shape[1]], [shape[1], 1], [ROWS, COLUMNS]
        )
    return data, descriptor, shape, tl.arange(0, ROWS), tl.arange(0, COLUMNS)


@triton.jit
def _locate_block(matrix, first_row, first_column):
    data, _, shape, rows, columns = matrix
    row, column = (first_row + rows)[:, None], (first_column + columns)[None]
    return data + row * shape[1] + column, (row < shape[0]) & (column < shape[1])


@triton.jit
def _load_block(matrix, first_row, first_column):
    """Elements beyond the matrix's shape are zero."""
    if matrix[0].dtype.element_ty.primitive_bitwidth == 16:
        block = matrix[1].load([first_row, first_column])
    else:
        pointer, mask = _locate_block(matrix, first_row, first_column)
        block = tl.load(pointer, mask, 0)
    return block


@triton.jit
def _store_block(matrix, first_row, first_column, block):
    if matrix[0].dtype.element_ty.primitive_bitwidth == 16:
        matrix[1].store([first_row, first_column], block.to(matrix[0].dtype.element_ty))
    else:
        pointer, mask = _locate_block(matrix, first_row, first_column)
        tl.store(pointer, block, mask)


@triton.jit
def _dot(a, b, accumulator):
    # Three TF32 products give float32 accuracy.
    precision: tl.constexpr = "tf32x3" if a.dtype == tl.float32 else "ieee"
    return tl.dot(a, b, accumulator, input_precision=precision, out_dtype=accumulator.dtype)


@triton.jit
def _describe_layer(
    layer, row_count, hidden_stride, class_count,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    hidden = _describe_matrix(layer[0], (row_count, hidden_stride), ROWS, DEPTH)
    weight = _describe_matrix(layer[1], (class_count, hidden_stride), COLUMNS, DEPTH)
    return hidden, weight, layer[2]


@triton.jit
def _accumulate_projection(
    logits, hidden, weight, first_row, first_class, hidden_stride, DEPTH: tl.constexpr
):
    for first_unit in range(0, hidden_stride, DEPTH):
        left = _load_block(hidden, first_row, first_unit)
        logits = _dot(left, _load_block(weight, first_class, first_unit).T, logits)
    return logits


@triton.jit
def _compute_logits(
    layer, layer_tangents, first_row, first_class, hidden_stride,
    HAS_TANGENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Return a block of logits and its tangent."""
    columns = tl.arange(0, COLUMNS)
    d_x = tl.zeros([ROWS, COLUMNS], COMPUTE_DTYPE)
    x = (
        tl.load(layer[2] + first_class + columns)
        .to(COMPUTE_DTYPE)[None]
        .broadcast_to(ROWS, COLUMNS)
    )
    x = _accumulate_projection(x, layer[0], layer[1], first_row, first_class, hidden_stride, DEPTH)
    if HAS_TANGENT:
        d_x = _accumulate_projection(
            d_x, layer[0], layer_tangents[1], first_row, first_class, hidden_stride, DEPTH
        )
        d_x = _accumulate_projection(
            d_x, layer_tangents[0], layer[1], first_row, first_class, hidden_stride, DEPTH
        )
        d_x += tl.load(layer_tangents[2] + first_class + columns).to(COMPUTE_DTYPE)[None]
    return x, d_x


@triton.jit
def _match_column(column, COLUMNS: tl.constexpr):
    """Return whether each of a block's columns is `column`, a scalar or one value for each row.

    In a tensor-core layout, `columns // 8` is a constant for each register. Comparing the two parts
    separately therefore frees the registers that would hold `columns`.
    """
    columns = tl.arange(0, COLUMNS)[None]
    return (columns >> 3 == column >> 3) & (columns & 7 == column & 7)


@_jit
def project_and_gather(
    table, row_count, table_width, position_count, layer, layer_tangents, arc_classes,
    hidden_stride, class_count, scores, softmax_states,
    HAS_TANGENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Store the arcs' logits (or tangents) in `scores`, and each block's softmax state.

    `softmax_states` is (column blocks, 3, table width). The other logits are never stored.
    """
    cells, count = (table, row_count, table_width, position_count), tl.load(row_count)
    start, step = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    if start < count:
        matrices = _describe_layer(layer, count, hidden_stride, class_count, ROWS, COLUMNS, DEPTH)
        tangent_matrices = matrices
        if HAS_TANGENT:
            tangent_matrices = _describe_layer(
                layer_tangents, count, hidden_stride, class_count, ROWS, COLUMNS, DEPTH
            )
        first_class = tl.program_id(0) * COLUMNS
        blank_column = tl.load(arc_classes).to(tl.int32) - first_class
        softmax_states += 3 * tl.program_id(0) * table_width
        for first_row in tl.range(start, count, step, num_stages=1, disable_licm=True):
            row = first_row + tl.arange(0, ROWS)
            is_valid = row < count
            _, _, position, cell = load_cells(cells, row, is_valid)
            label = tl.load(arc_classes + 2 * position + 1, is_valid, -1).to(tl.int32)
            x, d_x = _compute_logits(
                matrices, tangent_matrices, first_row, first_class, hidden_stride,
                HAS_TANGENT, ROWS, COLUMNS, DEPTH, COMPUTE_DTYPE,
            )  # fmt: skip
            values, label_column = d_x if HAS_TANGENT else x, label - first_class
            label_value = tl.sum(
                tl.where(_match_column(label_column[:, None], COLUMNS), values, 0), 1
            )
            has_label = (label_column >= 0) & (label_column < COLUMNS)
            tl.store(scores + 2 * cell + 1, label_value, has_label)
            if (blank_column >= 0) & (blank_column < COLUMNS):
                blank_value = tl.sum(tl.where(_match_column(blank_column, COLUMNS), values, 0), 1)
                tl.store(scores + 2 * cell, blank_value, is_valid)
            state = compute_softmax_state(x, d_x, HAS_TANGENT)
            for index in tl.static_range(2 + HAS_TANGENT):
                tl.store(softmax_states + index * table_width + row, state[index], is_valid)


@_jit
def normalize_scores(
    table, row_count, table_width, position_count, arc_classes, block_count, softmax_states, scores,
    log_normalizers, HAS_TANGENT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Merge the `softmax_states` of `project_and_gather`, and subtract the result from `scores`."""
    cells, count = (table, row_count, table_width, position_count), tl.load(row_count)
    if tl.program_id(0) * ROWS < count:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        is_valid = row < count
        state = init_softmax_state(ROWS, softmax_states.dtype.element_ty)
        for block in range(block_count):
            pointer = softmax_states + 3 * block * table_width + row
            block_state = (
                tl.load(pointer, is_valid, 0),
                tl.load(pointer + table_width, is_valid, 0),
                tl.load(pointer + 2 * table_width, is_valid & HAS_TANGENT, 0),
            )
            state = merge_softmax_states(state, block_state)
        log_normalizer, mean = finalize_softmax_state(state)
        if HAS_TANGENT:
            log_normalizer = mean.to(tl.float64)
        _, _, position, cell = load_cells(cells, row, is_valid)
        has_label = tl.load(arc_classes + 2 * position + 1, is_valid, -1) >= 0
        blank_value = tl.load(scores + 2 * cell, is_valid, 0)
        label_value = tl.load(scores + 2 * cell + 1, has_label, 0 if HAS_TANGENT else NEG_INF)
        tl.store(log_normalizers + cell, log_normalizer, is_valid)
        tl.store(scores + 2 * cell, blank_value - log_normalizer, is_valid)
        tl.store(scores + 2 * cell + 1, label_value - log_normalizer, is_valid)


@triton.jit
def _load_arc_weights(arc_weights, cell, is_valid, scale):
    blank_weight = tl.load(arc_weights + 2 * cell, is_valid, 0) * scale
    return blank_weight[:, None], (tl.load(arc_weights + 2 * cell + 1, is_valid, 0) * scale)[
        :, None
    ]


@triton.jit
def _backpropagate_softmax(softmax, weights, blank_column, label_column, COLUMNS: tl.constexpr):
    """Return the logits' gradient for the `weights` of each row's blank and label arcs."""
    result = softmax * -(weights[0] + weights[1])
    result = tl.where(_match_column(label_column[:, None], COLUMNS), result + weights[1], result)
    if (blank_column >= 0) & (blank_column < COLUMNS):
        result = tl.where(_match_column(blank_column, COLUMNS), result + weights[0], result)
    return result


@_jit
def project_and_scatter(
    table, row_count, table_width, position_count, layer, layer_tangents, arc_classes,
    hidden_stride, class_count, class_stride, arc_weights, log_normalizers, grad_log_z,
    hessian_terms, outputs, grad_bias,
    HAS_TANGENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Recompute the logits, store their gradient in `outputs[0]`, and add it to `grad_bias`.

    If `HAS_TANGENT`, those get the gradient's tangent, and `outputs[1]` gets the gradient.
    `grad_bias` has one partial sum for each program on axis 1.
    """
    cells, count = (table, row_count, table_width, position_count), tl.load(row_count)
    start, step = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    if start < count:
        matrices = _describe_layer(layer, count, hidden_stride, class_count, ROWS, COLUMNS, DEPTH)
        tangent_matrices = matrices
        if HAS_TANGENT:
            tangent_matrices = _describe_layer(
                layer_tangents, count, hidden_stride, class_count, ROWS, COLUMNS, DEPTH
            )
        first_class = tl.program_id(0) * COLUMNS
        blank_column = tl.load(arc_classes).to(tl.int32) - first_class
        v, shape = first_class + tl.arange(0, COLUMNS), (count, class_stride)
        out = _describe_matrix(outputs[0], shape, ROWS, COLUMNS)
        for first_row in tl.range(start, count, step, num_stages=1, disable_licm=True):
            row = first_row + tl.arange(0, ROWS)
            is_valid = row < count
            utterance, _, position, cell = load_cells(cells, row, is_valid)
            label = tl.load(arc_classes + 2 * position + 1, is_valid, -1).to(tl.int32)
            scale = tl.load(grad_log_z + utterance, is_valid, 0)
            weights = _load_arc_weights(arc_weights, cell, is_valid, scale)
            # A huge normaliser gives the rows beyond `count` a softmax of zero.
            log_normalizer = tl.load(log_normalizers + cell, is_valid, 2.0**126)
            x, d_x = _compute_logits(
                matrices, tangent_matrices, first_row, first_class, hidden_stride,
                HAS_TANGENT, ROWS, COLUMNS, DEPTH, COMPUTE_DTYPE,
            )  # fmt: skip
            softmax, label_column = compute_softmax(x, log_normalizer), label - first_class
            result = _backpropagate_softmax(softmax, weights, blank_column, label_column, COLUMNS)
            if HAS_TANGENT:
                occupancy = _load_arc_weights(hessian_terms[0], cell, is_valid, scale)
                grad_logits = _backpropagate_softmax(
                    softmax, occupancy, blank_column, label_column, COLUMNS
                )
                second_out = _describe_matrix(outputs[1], shape, ROWS, COLUMNS)
                _store_block(second_out, first_row, first_class, grad_logits)
                mean = tl.load(hessian_terms[1] + cell, is_valid, 0).to(COMPUTE_DTYPE)
                result -= softmax * (occupancy[0] + occupancy[1]) * (d_x - mean[:, None])
            if grad_bias is not None:
                pointer = grad_bias + tl.program_id(1) * class_count + v
                tl.atomic_add(pointer, tl.sum(result, 0), v < class_count, sem="relaxed")
            _store_block(out, first_row, first_class, result)


@triton.jit
def compute_hidden_grad(
    row_count, grad_logits, weight, hidden_stride, class_count, class_stride, grad_hidden,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Store `grad_logits @ weight`."""
    count = tl.load(row_count)
    start, step = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    if start < count:
        left = _describe_matrix(grad_logits, (count, class_stride), ROWS, DEPTH)
        right = _describe_matrix(weight, (class_count, hidden_stride), DEPTH, COLUMNS)
        out = _describe_matrix(grad_hidden, (count, hidden_stride), ROWS, COLUMNS)
        first_unit = tl.program_id(0) * COLUMNS
        for first_row in tl.range(start, count, step, num_stages=1, disable_licm=True):
            result = tl.zeros([ROWS, COLUMNS], COMPUTE_DTYPE)
            for first_class in range(0, class_count, DEPTH):
                left_block = _load_block(left, first_row, first_class)
                result = _dot(left_block, _load_block(right, first_class, first_unit), result)
            _store_block(out, first_row, first_unit, result)


@triton.jit
def accumulate_weight_grad(
    row_count, grad_logits, hidden, hidden_size, hidden_stride, class_count, class_stride, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Add `grad_logits.T @ hidden` to `out`, which has one partial sum per program on axis 2."""
    count = tl.load(row_count)
    if tl.program_id(2) * DEPTH < count:
        left = _describe_matrix(grad_logits, (count, class_stride), DEPTH, ROWS)
        right = _describe_matrix(hidden, (count, hidden_stride), DEPTH, COLUMNS)
        first_unit, first_class = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS
        result = tl.zeros([ROWS, COLUMNS], COMPUTE_DTYPE)
        for first_row in range(tl.program_id(2) * DEPTH, count, tl.num_programs(2) * DEPTH):
            left_block = _load_block(left, first_row, first_class)
            result = _dot(left_block.T, _load_block(right, first_row, first_unit), result)
        v, h = first_class + tl.arange(0, ROWS)[:, None], first_unit + tl.arange(0, COLUMNS)[None]
        pointer = out + (tl.program_id(2) * class_count + v) * hidden_size + h
        tl.atomic_add(pointer, result, (v < class_count) & (h < hidden_size), sem="relaxed")
