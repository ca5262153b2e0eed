"""SIMD vectors of probabilities with an extended exponent range, which do not underflow.

An `ExtendedFloat` is (mantissa, exponent, tangent), all float64. Its value is
mantissa * 2 ** exponent, and its directional derivative is tangent * 2 ** exponent. Zero has the
exponent -inf. Sums and products need no exp or log.

The `tangent_input` arguments are only compared with None, which Numba does at compile time. For
None the tangent is never loaded or stored, and LLVM eliminates its arithmetic.
"""

import math
from typing import Any

import numpy as np

from losses.kernels.cpu import simd
from losses.kernels.cpu.simd import LOG2_E, inline, power_of_two, where_less
from losses.types import MAX_LOG_Z

ExtendedFloat = tuple[Any, Any, Any]
LANES = 8
MAX_EXPONENT = MAX_LOG_Z * LOG2_E
# The exponent that `pack_exp` gives a score of -inf. Sums of it stay finite.
MASKED_EXPONENT = -(2.0**100)
# Padding between per-thread buffers, in elements. Prevents false sharing caused by hardware
# prefetching.
THREAD_BUFFER_PADDING = 512


def allocate_scratch(thread_count: int, size: int, tangent_input: Any) -> np.ndarray:
    return np.empty((thread_count, 2 if tangent_input is None else 3, size))


@inline
def load(buffer: np.ndarray, offset: int, tangent_input: Any) -> ExtendedFloat:
    tangent = simd.splat(buffer, 0.0)
    if tangent_input is not None:
        tangent = simd.load(buffer, (2, offset), LANES, 0.0)
    return (
        simd.load(buffer, (0, offset), LANES, 0.0),
        simd.load(buffer, (1, offset), LANES, 0.0),
        tangent,
    )


@inline
def store(buffer: np.ndarray, offset: int, x: ExtendedFloat, tangent_input: Any) -> None:
    simd.store(buffer, (0, offset), LANES, x[0])
    simd.store(buffer, (1, offset), LANES, x[1])
    if tangent_input is not None:
        simd.store(buffer, (2, offset), LANES, x[2])


@inline
def make_zero(like: np.ndarray) -> ExtendedFloat:
    return simd.splat(like, 0.0), simd.splat(like, -np.inf), simd.splat(like, 0.0)


@inline
def fill_zero(buffer: np.ndarray, start: int, stop: int, tangent_input: Any) -> None:
    for offset in range(start, stop, LANES):
        store(buffer, offset, make_zero(buffer), tangent_input)


@inline
def fill_one_hot(buffer: np.ndarray, size: int, one_index: int, tangent_input: Any) -> None:
    """Set the first `size` elements to zero, then the element at `one_index` to one."""
    fill_zero(buffer, 0, size, tangent_input)
    buffer[0, one_index], buffer[1, one_index] = 1.0, 0.0


@inline
def exp(score: Any, score_tangent: Any) -> ExtendedFloat:
    exponent = simd.rint(score * LOG2_E)
    fraction = score * LOG2_E - exponent
    # For -inf the fraction is NaN, and for a huge score it is a rounding error of any size.
    mantissa = simd.exp2m1(where_less(fraction * fraction, 1.0, fraction, 0.0)) + 1.0
    return mantissa, exponent, mantissa * score_tangent


@inline
def pack_exp(score: Any, like: np.ndarray) -> Any:
    """Return exp(score) as exponent + (mantissa - 1), for a mantissa in [1, 2).

    It is as precise as the dtype of `like`, and `unpack` is much faster than `exp`.
    """
    log2_value = where_less(MASKED_EXPONENT, score * LOG2_E, score * LOG2_E, MASKED_EXPONENT)
    exponent = simd.rint(log2_value)
    excess = simd.exp2m1(log2_value - exponent, like)
    # A mantissa below 1 is doubled, and its exponent decremented.
    return exponent + excess + where_less(excess, 0.0, excess, 0.0)


@inline
def unpack(packed: Any, score_tangent: Any) -> ExtendedFloat:
    exponent = simd.floor(packed)
    mantissa = packed - exponent + 1.0
    return mantissa, exponent, mantissa * score_tangent


@inline
def add(a: ExtendedFloat, b: ExtendedFloat) -> ExtendedFloat:
    exponent = where_less(a[1], b[1], b[1], a[1])
    a_scale, b_scale = power_of_two(a[1] - exponent), power_of_two(b[1] - exponent)
    return a[0] * a_scale + b[0] * b_scale, exponent, a[2] * a_scale + b[2] * b_scale


@inline
def multiply(a: ExtendedFloat, b: ExtendedFloat) -> ExtendedFloat:
    return a[0] * b[0], a[1] + b[1], a[2] * b[0] + a[0] * b[2]


@inline
def normalize(x: ExtendedFloat) -> ExtendedFloat:
    """Rescale so that the mantissa is in [1, 2)."""
    exponent_shift = simd.binary_exponent(x[0])
    scale = power_of_two(0.0 - exponent_shift)
    return x[0] * scale, x[1] + exponent_shift, x[2] * scale


@inline
def select(mask: Any, then: ExtendedFloat, otherwise: ExtendedFloat) -> ExtendedFloat:
    return (
        where_less(0.0, mask, then[0], otherwise[0]),
        where_less(0.0, mask, then[1], otherwise[1]),
        where_less(0.0, mask, then[2], otherwise[2]),
    )


@inline
def shift_up(previous_vector: ExtendedFloat, x: ExtendedFloat) -> ExtendedFloat:
    shift = simd.shift_up
    return (
        shift(previous_vector[0], x[0]),
        shift(previous_vector[1], x[1]),
        shift(previous_vector[2], x[2]),
    )


@inline
def shift_down(x: ExtendedFloat, next_vector: ExtendedFloat) -> ExtendedFloat:
    shift = simd.shift_down
    return shift(x[0], next_vector[0]), shift(x[1], next_vector[1]), shift(x[2], next_vector[2])


@inline
def reverse(x: ExtendedFloat) -> ExtendedFloat:
    return simd.reverse(x[0]), simd.reverse(x[1]), simd.reverse(x[2])


@inline
def store_log_z(
    x: ExtendedFloat, lane: int, is_valid: bool, log_z: np.ndarray, row: int, tangent_input: Any
) -> tuple[float, float, float]:
    """Write log Z, or its tangent if `tangent_input` is not None, from one lane of Z.

    Beyond `MAX_EXPONENT`, a small Z counts as 0 and a large one as invalid. Return (1 / mantissa,
    exponent, tangent of log Z) for `compute_occupancy`. The first is 0 if Z is 0, and NaN if Z is
    invalid.
    """
    mantissa, exponent = simd.get_lane(x[0], lane), simd.get_lane(x[1], lane)
    if not is_valid or exponent > MAX_EXPONENT:
        log_z[row] = np.nan
        return np.nan, 0.0, 0.0
    if exponent < -MAX_EXPONENT:
        log_z[row] = -np.inf if tangent_input is None else 0.0
        return 0.0, 0.0, 0.0
    log_z_tangent = simd.get_lane(x[2], lane) / mantissa
    log_z[row] = math.log(mantissa) + exponent / LOG2_E if tangent_input is None else log_z_tangent
    return 1 / mantissa, exponent, log_z_tangent


@inline
def compute_occupancy(
    path_sum: ExtendedFloat,
    z_terms: tuple[float, float, float],
    min_occupancy: float,
    tangent_input: Any,
) -> Any:
    """Return path_sum / Z, or its tangent if `tangent_input` is not None.

    The result is 0 where path_sum / Z is below `min_occupancy`.
    """
    inverse_mantissa, exponent, log_z_tangent = z_terms
    log2_scale = path_sum[1] - exponent
    # The lower bound avoids slow subnormal products.
    scale = power_of_two(where_less(-768.0, log2_scale, log2_scale, -768.0)) * inverse_mantissa
    result = occupancy = path_sum[0] * scale
    if tangent_input is not None:
        result = (path_sum[2] - path_sum[0] * log_z_tangent) * scale
    return where_less(min_occupancy, occupancy, result, 0.0)


@inline
def mark_invalid_scores(scores: Any, invalid_lanes: Any) -> Any:
    """Set `invalid_lanes` to 1 where a score is NaN, +inf or above `MAX_LOG_Z`."""
    return where_less(scores, MAX_LOG_Z, invalid_lanes, 1.0)


@inline
def are_scores_valid(scores: np.ndarray, count: int) -> bool:
    invalid_lanes = simd.splat(scores, 0.0)
    for offset in range(0, count, LANES):
        values = simd.load(scores, offset, count - offset, 0.0)
        invalid_lanes = mark_invalid_scores(values, invalid_lanes)
    return not simd.any_nonzero(invalid_lanes)


@inline
def zero_row(occupancy: np.ndarray, row: int) -> None:
    size = occupancy.size // max(len(occupancy), 1)
    for offset in range(0, size, simd.get_lane_count(occupancy)):
        simd.store(occupancy, (row, 0, 0, offset), size - offset, 0.0)


@inline
def fill_row_with_nan(occupancy: np.ndarray, row: int, frame_count: int, token_count: int) -> None:
    """Set the occupancy of one utterance's valid cells to NaN."""
    for t in range(frame_count if len(occupancy) else 0):
        for g in range(min(occupancy.shape[2], token_count + 1)):
            for j in range(occupancy.shape[3]):
                occupancy[row, t, g, j] = np.nan
