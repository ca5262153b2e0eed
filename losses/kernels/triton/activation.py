"""The joint's hidden layer, dropout(activation(encoded + predicted)), and its derivatives.

`inputs` is (encoded, predicted). `tangents` is their tangents, or None. Rows of the hidden layer
and of its gradient are `hidden_stride` apart. `losses.kernels.triton.bands` defines rows and bands.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from losses import joint_types
from losses.kernels.triton.bands import load_bands, load_cells

DROPOUT_LEVELS = tl.constexpr(joint_types.DROPOUT_LEVELS)
_VARYING_ARGUMENTS = ["table_width", "position_count", "seed", "dropout_threshold"]


@triton.jit
def _hash32(x):
    """MurmurHash3's finaliser, as in the CPU kernels."""
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _tanh(x, APPROXIMATE: tl.constexpr):
    if APPROXIMATE:  # relative error 2^-11, the rounding error of float16
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        decay = tl.exp(-2 * tl.abs(x))
        y = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
        if x.dtype == tl.float32:  # near 0, 1 - decay loses precision: use the Taylor series
            square = x * x
            y = tl.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), y)
    return y


@triton.jit
def _compute_activation(x, ORDER: tl.constexpr, RELU: tl.constexpr, APPROXIMATE: tl.constexpr):
    """Return the activation's ORDER-th derivative."""
    if RELU:
        y = tl.where(x < 0, 0, x) if ORDER == 0 else (x > 0).to(x.dtype) * (2 - ORDER)
    else:
        y = _tanh(x, APPROXIMATE)
        if ORDER > 0:
            y = 1 - y * y if ORDER == 1 else 2 * y * (y * y - 1)
    return y


@triton.jit
def _apply_dropout(y, cell, h, seed, dropout_threshold):
    """Cells and hidden units are hashed separately, so an element costs one multiplication."""
    cell_key = _hash32(_hash32(cell ^ seed) + (cell >> 32).to(tl.uint32))
    bits = (cell_key ^ _hash32(h + seed)) * 0x9E3779B1
    levels = tl.full([], DROPOUT_LEVELS, y.dtype)
    dropout_scale = levels / tl.maximum(levels - dropout_threshold, 1)
    # The level is the upper 24 bits.
    is_retained = bits > (dropout_threshold - 1).to(tl.uint32) * 256 + 255
    return y * tl.where(is_retained, dropout_scale, 0)


@triton.jit
def _load_rows(matrix, row, h, hidden_size, is_valid, COMPUTE_DTYPE: tl.constexpr):
    pointer = matrix + row.to(tl.int64) * hidden_size + h
    return tl.load(pointer, is_valid & (h < hidden_size), 0).to(COMPUTE_DTYPE)


@triton.jit(do_not_specialize=_VARYING_ARGUMENTS)
def compute_hidden(
    table, row_count, table_width, position_count, inputs, tangents, seed, dropout_threshold,
    hidden_size, hidden_stride, hidden,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RELU: tl.constexpr, DROPOUT: tl.constexpr,
    APPROXIMATE: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Write the tile's hidden layer, or with `tangents` its tangent."""
    cells, count = (table, row_count, table_width, position_count), tl.load(row_count)
    if tl.program_id(0) * ROWS < count:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        _, frame, position, cell = load_cells(cells, row, row < count)
        row, frame, position, cell = row[:, None], frame[:, None], position[:, None], cell[:, None]
        is_valid = row < count
        for first_unit in range(0, hidden_size, COLUMNS):
            h = first_unit + tl.arange(0, COLUMNS)[None]
            x = _load_rows(inputs[0], frame, h, hidden_size, is_valid, COMPUTE_DTYPE)
            x += _load_rows(inputs[1], position, h, hidden_size, is_valid, COMPUTE_DTYPE)
            y = _compute_activation(x, 0 if tangents is None else 1, RELU, APPROXIMATE)
            if tangents is not None:
                d_x = _load_rows(tangents[0], frame, h, hidden_size, is_valid, COMPUTE_DTYPE)
                d_x += _load_rows(tangents[1], position, h, hidden_size, is_valid, COMPUTE_DTYPE)
                y *= d_x
            if DROPOUT:
                y = _apply_dropout(y, cell, h, seed, dropout_threshold)
            tl.store(hidden + row * hidden_stride + h, y, is_valid & (h < hidden_stride))


@triton.jit(do_not_specialize=[*_VARYING_ARGUMENTS, "first_row", "max_frames", "group_size"])
def accumulate_input_grads(
    table, row_count, table_width, position_count, inputs, tangents, seed, dropout_threshold,
    hidden_size, hidden_stride, grad_hidden, band_starts, band_ends, first_row, max_frames,
    group_size, grad_encoded, grad_predicted,
    FRAMES: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, RELU: tl.constexpr,
    DROPOUT: tl.constexpr, APPROXIMATE: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
):  # fmt: skip
    """Add grad_hidden * activation' to the inputs' gradients, a block of frames at a time.

    With `tangents`, add grad_hidden * activation'' * tangents instead. A program takes groups of
    `group_size` blocks. If a group is a whole utterance, each address has one writer, so the atomic
    additions have a fixed order.
    """
    cells, count = (table, row_count, table_width, position_count), tl.load(row_count)
    if count > 0:
        h = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None]
        blocks_per_utterance = tl.cdiv(max_frames, FRAMES)
        first_block = _get_frame_block(cells, 0, max_frames, FRAMES)
        end_block = _get_frame_block(cells, count - 1, max_frames, FRAMES) + 1
        first_group = first_block // group_size + tl.program_id(1)
        for group in range(first_group, tl.cdiv(end_block, group_size), tl.num_programs(1)):
            for block in range(
                tl.maximum(group * group_size, first_block),
                tl.minimum((group + 1) * group_size, end_block),
            ):
                utterance = block // blocks_per_utterance
                t = block % blocks_per_utterance * FRAMES + tl.arange(0, FRAMES)
                frame = utterance * max_frames + t
                start, band_row, end_row = load_bands(band_starts, band_ends, frame, t < max_frames)
                # Clip the bands to the tile. Token u of a frame is in row `row_offset` + u.
                row_offset = band_row - first_row - start
                start = tl.maximum(band_row - first_row, 0) - row_offset
                stop = tl.minimum(end_row - first_row, count) - row_offset
                first_token = tl.min(tl.where(start < stop, start, position_count).to(tl.int32))
                end_token = tl.max(tl.where(start < stop, stop, 0).to(tl.int32))
                frame, has_rows = frame[:, None], (start < stop)[:, None]
                start, stop = start.to(tl.int32)[:, None], stop.to(tl.int32)[:, None]
                row_offset = row_offset.to(tl.int32)[:, None]

                encoded = _load_rows(inputs[0], frame, h, hidden_size, has_rows, COMPUTE_DTYPE)
                if tangents is not None:
                    d_encoded = _load_rows(
                        tangents[0], frame, h, hidden_size, has_rows, COMPUTE_DTYPE
                    )
                frame_sums = tl.zeros([FRAMES, COLUMNS], COMPUTE_DTYPE)
                for u in tl.range(first_token, end_token, num_stages=STAGES):
                    in_band = has_rows & (start <= u) & (u < stop)
                    position = utterance * position_count + u
                    y = _load_rows(
                        grad_hidden, row_offset + u, h, hidden_stride, in_band, COMPUTE_DTYPE
                    )
                    x = encoded + _load_rows(
                        inputs[1], position, h, hidden_size, True, COMPUTE_DTYPE
                    )
                    y *= _compute_activation(x, 1 if tangents is None else 2, RELU, APPROXIMATE)
                    if tangents is not None:
                        y *= d_encoded + _load_rows(
                            tangents[1], position, h, hidden_size, True, COMPUTE_DTYPE
                        )
                    if DROPOUT:
                        cell = frame.to(tl.int64) * position_count + u
                        y = _apply_dropout(y, cell, h, seed, dropout_threshold)
                    y = tl.where(in_band, y, 0)
                    frame_sums += y
                    if grad_predicted is not None:
                        token_sums = tl.sum(y, 0, keep_dims=True)
                        _add_rows(grad_predicted, position, h, hidden_size, token_sums, True)
                if grad_encoded is not None:
                    _add_rows(grad_encoded, frame, h, hidden_size, frame_sums, has_rows)


@triton.jit
def _get_frame_block(cells, row, max_frames, FRAMES: tl.constexpr):
    """Return the index of the row's block of frames. No block spans two utterances."""
    utterance, frame, _, _ = load_cells(cells, row, True)
    return utterance * tl.cdiv(max_frames, FRAMES) + (frame - utterance * max_frames) // FRAMES


@triton.jit
def _add_rows(matrix, row, h, hidden_size, values, is_valid):
    pointer = matrix + row.to(tl.int64) * hidden_size + h
    tl.atomic_add(pointer, values, is_valid & (h < hidden_size), sem="relaxed")
