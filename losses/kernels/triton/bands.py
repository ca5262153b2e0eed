"""Kernels that select the joint's cells, without a host synchronisation.

Each frame selects one contiguous range of token positions, its band. The bands' cells, in order,
are the rows of the joint's matrices. `band_starts` holds each band's first token, and `band_ends`
the cumulative row count at its end. Frames are indexed by b * T + t.

A tile is a range of rows. Its `cells` are (table, row count, table width, U + 1). The table lists
each row's utterance, frame and position (b * (U + 1) + u). Only the device knows the row count, so
the host launches every tile that could have rows, and the programs of an empty tile exit at once.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["total_frames", "max_frames", "position_count"])
def find_bands(
    lengths, occupancy, band_starts, band_sizes, total_frames, max_frames, position_count,
    THRESHOLD: tl.constexpr, FRAMES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Select the valid cells or, with `occupancy`, each frame's hull of those above THRESHOLD."""
    frame = tl.program_id(0) * FRAMES + tl.arange(0, FRAMES)
    in_bounds = frame < total_frames
    if occupancy is None:
        lengths += 2 * (frame // max_frames)
        is_valid = frame % max_frames < tl.load(lengths, in_bounds, 0)
        start, stop = tl.zeros_like(frame), tl.load(lengths + 1, is_valid, -1).to(tl.int32) + 1
    else:
        start, stop = tl.zeros_like(frame) + position_count, tl.zeros_like(frame)
        for first_token in range(0, position_count, TOKENS):
            u = first_token + tl.arange(0, TOKENS)[None]
            arcs = occupancy + 2 * (frame.to(tl.int64)[:, None] * position_count + u)
            mask = in_bounds[:, None] & (u < position_count)
            # A NaN occupancy is not pruned.
            is_pruned = tl.load(arcs, mask, 0) + tl.load(arcs + 1, mask, 0) <= THRESHOLD
            start = tl.minimum(start, tl.min(tl.where(is_pruned, position_count, u), 1))
            stop = tl.maximum(stop, tl.max(tl.where(is_pruned, 0, u + 1), 1))
    tl.store(band_starts + frame, start, in_bounds)
    tl.store(band_sizes + frame, tl.maximum(stop - start, 0), in_bounds)


@triton.jit
def load_bands(band_starts, band_ends, frame, mask):
    """Return each frame's first token, first row and end row. Masked frames have no rows."""
    first_row = tl.load(band_ends + frame - 1, mask & (frame > 0), 0)
    return tl.load(band_starts + frame, mask, 0), first_row, tl.load(band_ends + frame, mask, 0)


@triton.jit(
    do_not_specialize=["first_row", "table_width", "total_frames", "max_frames", "position_count"]
)
def list_cells(
    band_starts, band_ends, table, row_count, first_row, table_width, total_frames, max_frames,
    position_count, ROWS: tl.constexpr,
):  # fmt: skip
    """Fill the `table` and `row_count` of the tile that starts at `first_row`."""
    count = tl.minimum(tl.load(band_ends + total_frames - 1) - first_row, table_width)
    if tl.program_id(0) == 0:
        tl.store(row_count, tl.maximum(count, 0))
    if tl.program_id(0) * ROWS < count:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        global_row = row.to(tl.int64) + first_row
        # Binary search for the first frame whose band ends after the row.
        frame, candidate_count = tl.zeros_like(row), total_frames
        while candidate_count > 1:
            step = candidate_count // 2
            frame += tl.where(tl.load(band_ends + frame + step - 1) <= global_row, step, 0)
            candidate_count -= step
        start, band_row, _ = load_bands(band_starts, band_ends, frame, row < count)
        utterance = frame // max_frames
        position = utterance * position_count + start + (global_row - band_row)
        tl.store(table + row, utterance, row < count)
        tl.store(table + table_width + row, frame, row < count)
        tl.store(table + 2 * table_width + row, position, row < count)


@triton.jit
def load_cells(cells, row, is_valid):
    """Return the rows' utterances, frames, positions and flat indices into (B, T, U + 1)."""
    table, _, table_width, position_count = cells
    utterance = tl.load(table + row, is_valid, 0)
    frame = tl.load(table + table_width + row, is_valid, 0)
    position = tl.load(table + 2 * table_width + row, is_valid, 0)
    return utterance, frame, position, (frame - utterance).to(tl.int64) * position_count + position
