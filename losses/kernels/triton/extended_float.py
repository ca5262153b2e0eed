"""Probabilities with an extended exponent range: the states of both recursions.

A state is (mantissa, exponent, tangent). Its value is mantissa * 2 ** exponent, and the tangent is
that of the value's logarithm. Zero has the exponent -inf and any positive mantissa.

The mantissa has the compute dtype. The exponent is a whole number in float64, since float32 would
round it after one masked score such as -1e9. Exponents follow a max-plus recursion of their own, so
no logarithm is on the path from one step to the next. Unused tangents are compiled away.
"""

# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))
NEG_INF = tl.constexpr(-math.inf)
# Adding and subtracting this rounds a float64 to a whole number, faster than a conversion does.
ROUNDING_CONSTANT = tl.constexpr(1.5 * 2**52)


@triton.jit
def make_one_hot(is_one, COMPUTE_DTYPE: tl.constexpr):
    exponent = tl.where(is_one, 0.0, NEG_INF).to(tl.float64)
    return tl.full(is_one.shape, 1, COMPUTE_DTYPE), exponent, tl.zeros_like(exponent)


@triton.jit
def from_log(log_and_tangent, COMPUTE_DTYPE: tl.constexpr):
    log2_value = log_and_tangent[0].to(tl.float64) * LOG2_E
    exponent = (log2_value + ROUNDING_CONSTANT) - ROUNDING_CONSTANT
    fraction = (log2_value - exponent).to(COMPUTE_DTYPE)
    # For -inf the fraction is NaN, and for a huge score it is a rounding error of any size.
    mantissa = tl.exp2(tl.where(tl.abs(fraction) < 1, fraction, 0))
    return mantissa, exponent, log_and_tangent[1].to(tl.float64)


@triton.jit
def to_log(x):
    return (x[1] + tl.log2(x[0])) * LN_2, x[2]


@triton.jit
def select(condition, then, otherwise):
    return (
        tl.where(condition, then[0], otherwise[0]),
        tl.where(condition, then[1], otherwise[1]),
        tl.where(condition, then[2], otherwise[2]),
    )


@triton.jit
def add(a, b):
    high, low = select(a[1] < b[1], b, a), select(a[1] < b[1], a, b)
    distance = tl.abs((a[1] - b[1]).to(a[0].dtype))  # NaN if both are zero
    low_term = low[0] * tl.where(distance == distance, tl.exp2(-distance), 0)
    mantissa = high[0] + low_term
    return mantissa, high[1], high[2] + (low[2] - high[2]) * (low_term / mantissa)


@triton.jit
def multiply(a, b):
    return a[0] * b[0], a[1] + b[1], a[2] + b[2]


@triton.jit
def normalize(x):
    """Rescale the mantissa into [1, 2). A step of a recursion changes it by a factor below 5."""
    dtype: tl.constexpr = x[0].dtype
    bits = x[0].to(tl.int64 if dtype == tl.float64 else tl.int32, bitcast=True)
    shift = (bits >> dtype.fp_mantissa_width) - dtype.exponent_bias
    mantissa = (bits - (shift << dtype.fp_mantissa_width)).to(dtype, bitcast=True)
    return mantissa, x[1] + shift.to(tl.float64), x[2]


@triton.jit
def shift_up(x, boundary, HAS_TANGENT: tl.constexpr):
    """Shift `x` up by one lane. Lane 0 takes `boundary`."""
    lanes = tl.arange(0, x[0].shape[0])
    source = tl.maximum(lanes - 1, 0)
    tangent = tl.gather(x[2], source, 0) if HAS_TANGENT else x[2]
    shifted = tl.gather(x[0], source, 0), tl.gather(x[1], source, 0), tangent
    return select(lanes == 0, boundary, shifted)
