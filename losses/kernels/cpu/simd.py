"""A 64-byte SIMD vector type for Numba. LLVM lowers it to the CPU's vector registers.

Auto-vectorised loops fall back to scalar code on short rows, and most rows here are short.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from losses.jit import cached_njit

# Kernels never allocate, so they need no reference counts (`_nrt`).
_jit: Any = functools.partial(numba.njit, error_model="numpy", _nrt=False)
intrinsic: Callable[[Any], Any] = numba.extending.intrinsic
kernel = cached_njit(**_jit.keywords, nogil=True)
task = _jit(no_cpython_wrapper=True)
inline = _jit(forceinline=True, no_cpython_wrapper=True)
# For functions that return an array view: without reference counts, Numba must inline them.
returns_view = _jit(inline="always")

LOG2_E = math.log2(math.e)
_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype, self.lane_count = dtype, 512 // dtype.bitwidth
        self.fraction_bits, self.bias = {32: (23, 127), 64: (52, 1023)}[dtype.bitwidth]
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lane_count))


class _VectorEmitter:
    """Emits LLVM instructions for one vector type."""

    def __init__(self, context: Any, builder: ir.IRBuilder, vector: Vector) -> None:
        self.context = context
        self.builder = builder
        self.vector = vector
        self.lane_count = vector.lane_count
        self.float_type = context.get_value_type(vector)
        self.integer_type = ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lane_count)

    def shuffle(self, first: Any, second: Any, lanes: Any) -> Any:
        order = ir.Constant(ir.VectorType(_INT32, self.lane_count), list(lanes))
        return self.builder.shuffle_vector(first, second, order)

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lane_count), None)
        first = self.builder.insert_element(empty, scalar, _INT32(0))
        return self.shuffle(first, first, [0] * self.lane_count)

    def to_vector(self, value: Any, numba_type: types.Type) -> Any:
        if isinstance(numba_type, Vector):
            return value
        return self.splat(self.context.cast(self.builder, value, numba_type, self.vector.dtype))

    def call_intrinsic(self, name: str, result: Any, *args: Any) -> Any:
        full_name = "llvm." + name.format(f"v{self.lane_count}f{self.vector.dtype.bitwidth}")
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, full_name), args
        )

    def get_address(self, numba_type: types.Array, array: Any, index: Any) -> Any:
        indices = cgutils.unpack_tuple(self.builder, index) if numba_type.ndim > 1 else [index]
        view = self.context.make_array(numba_type)(self.context, self.builder, array)
        return cgutils.get_item_pointer(self.context, self.builder, numba_type, view, indices)

    def get_vector_address(self, numba_type: types.Array, array: Any, index: Any) -> Any:
        return self.builder.bitcast(
            self.get_address(numba_type, array, index), self.float_type.as_pointer()
        )

    def mask_first_lanes(self, count: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(_INT32, self.lane_count), list(range(self.lane_count)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, _INT32)))

    def is_full_vector(self, count: Any) -> Any:
        return self.builder.icmp_signed(">=", count, count.type(self.lane_count))

    def reduce_lanes(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        for step in (8, 4, 2, 1):
            if step < self.lane_count:
                swapped = (lane ^ step for lane in range(self.lane_count))
                value = combine(value, self.shuffle(value, value, swapped))
        return self.builder.extract_element(value, _INT32(0))

    def where_less(self, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), then, otherwise)


def _find_vector_type(numba_types: Any) -> Vector | None:
    return next((numba_type for numba_type in numba_types if isinstance(numba_type, Vector)), None)


def _make_lanewise_generator(build: Callable[..., Any]) -> Callable[..., Any]:
    """Return a Numba code generator that broadcasts scalar arguments, then calls `build`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _find_vector_type(signature.args)
        assert vector is not None
        emitter = _VectorEmitter(context, builder, vector)
        return build(emitter, *map(emitter.to_vector, args, signature.args))

    return generate


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: _find_vector_type((a, b)))
    generate = _make_lanewise_generator(
        lambda emitter, a, b: getattr(emitter.builder, instruction)(a, b, flags=["contract"])
    )
    for numba_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *numba_types)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)


def _make_array_generator(array: Any, build: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, _, args: build(
        _VectorEmitter(context, builder, Vector(array.dtype)), *args
    )


@intrinsic
def get_lane_count(_: Any, array: Any) -> Any:
    count = Vector(array.dtype).lane_count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def splat(_: Any, array: Any, value: Any) -> Any:
    """Broadcast `value` to a vector of `array`'s dtype."""
    build = _make_array_generator(
        array, lambda emitter, _, scalar: emitter.to_vector(scalar, value)
    )
    return Vector(array.dtype)(array, value), build


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any, fill: Any) -> Any:
    """Load a vector starting at `array[index]`. Lanes >= `count` are not read, and hold `fill`."""

    def build(emitter: _VectorEmitter, data: Any, index_value: Any, size: Any, scalar: Any) -> Any:
        address = emitter.get_vector_address(array, data, index_value)
        result = cgutils.alloca_once(emitter.builder, emitter.float_type)
        with emitter.builder.if_else(emitter.is_full_vector(size), likely=True) as (full, partial):
            with full:
                emitter.builder.store(emitter.builder.load(address, align=1), result)
            with partial:
                args = (
                    address,
                    _INT32(1),
                    emitter.mask_first_lanes(size),
                    emitter.to_vector(scalar, fill),
                )
                emitter.builder.store(
                    emitter.call_intrinsic("masked.load.{}.p0", emitter.float_type, *args), result
                )
        return emitter.builder.load(result)

    return Vector(array.dtype)(array, index, types.intp, fill), _make_array_generator(array, build)


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, value: Any) -> Any:
    """Store at most `count` lanes, starting at `array[index]`."""

    def build(emitter: _VectorEmitter, data: Any, index_value: Any, size: Any, lanes: Any) -> Any:
        address = emitter.get_vector_address(array, data, index_value)
        lanes = emitter.to_vector(lanes, value)
        with emitter.builder.if_else(emitter.is_full_vector(size), likely=True) as (full, partial):
            with full:
                emitter.builder.store(lanes, address, align=1)
            with partial:
                args = lanes, address, _INT32(1), emitter.mask_first_lanes(size)
                emitter.call_intrinsic("masked.store.{}.p0", ir.VoidType(), *args)
        return emitter.context.get_dummy_value()

    return types.none(array, index, types.intp, value), _make_array_generator(array, build)


@intrinsic
def store_nontemporal(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store an element, or a vector at an aligned address, without reading its cache line."""

    def build(emitter: _VectorEmitter, data: Any, index_value: Any, stored: Any) -> Any:
        builder, bits = emitter.builder, array.dtype.bitwidth
        if not isinstance(value, Vector):  # x86 has the instruction only for integers
            stored = builder.bitcast(stored, ir.IntType(bits))
        address = emitter.get_address(array, data, index_value)
        store = builder.store(stored, builder.bitcast(address, stored.type.as_pointer()))
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))
        return emitter.context.get_dummy_value()

    return types.none(array, types.intp, value), _make_array_generator(array, build)


@intrinsic
def view_memory(_: Any, like: Any, address: Any, count: Any) -> Any:
    """Return the `count` elements at `address` as an array of the one-dimensional type `like`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        view = context.make_array(like)(context, builder, args[0])
        view.data = builder.inttoptr(args[1], view.data.type)
        view.nitems, view.shape = args[2], cgutils.pack_array(builder, [args[2]])
        view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)  # not owned
        return view._getvalue()

    return like(like, types.intp, types.intp), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index]` into the cache."""

    def build(emitter: _VectorEmitter, data: Any, index_value: Any) -> Any:
        read, locality, data_cache = map(_INT32, (0, 2, 1))
        address = emitter.builder.bitcast(
            emitter.get_address(array, data, index_value), cgutils.voidptr_t
        )
        emitter.call_intrinsic("prefetch.p0", ir.VoidType(), address, read, locality, data_cache)
        return emitter.context.get_dummy_value()

    return types.none(array, types.intp), _make_array_generator(array, build)


@intrinsic
def gather(_: Any, array: Any, indices: Any, start: Any) -> Any:
    """Read `array[indices[start + lane]]` into a float64 vector."""
    vector = Vector(types.float64)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        emitter, (data, index_data, first) = _VectorEmitter(context, builder, vector), args
        lanes_type = ir.VectorType(context.get_value_type(array.dtype), vector.lane_count)
        result = ir.Constant(lanes_type, None)
        for lane in range(vector.lane_count):
            position = builder.add(first, first.type(lane))
            index = builder.load(emitter.get_address(indices, index_data, position))
            value = builder.load(emitter.get_address(array, data, index))
            result = builder.insert_element(result, value, _INT32(lane))
        return builder.fpext(result, emitter.float_type)

    return vector(array, indices, types.intp), generate


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Select `then` in lanes where `a < b`, and `otherwise` in all others, including NaN lanes."""
    vector = _find_vector_type((a, b, then, otherwise))
    return vector and (
        vector(a, b, then, otherwise),
        _make_lanewise_generator(_VectorEmitter.where_less),
    )


@intrinsic
def any_nonzero(_: Any, x: Any) -> Any:
    def build(emitter: _VectorEmitter, value: Any) -> Any:
        flags = emitter.builder.fcmp_unordered("!=", value, emitter.float_type(0.0))
        bits = ir.IntType(x.lane_count)
        return emitter.builder.icmp_unsigned("!=", emitter.builder.bitcast(flags, bits), bits(0))

    return types.boolean(x), _make_lanewise_generator(build)


@intrinsic
def lane_sum(_: Any, x: Any) -> Any:
    return x.dtype(x), _make_lanewise_generator(
        lambda emitter, x: emitter.reduce_lanes(x, emitter.builder.fadd)
    )


@intrinsic
def lane_max(_: Any, x: Any) -> Any:
    build = _make_lanewise_generator(
        lambda emitter, x: emitter.reduce_lanes(x, lambda a, b: emitter.where_less(a, b, b, a))
    )
    return x.dtype(x), build


@intrinsic
def get_lane(_: Any, x: Any, index: Any) -> Any:
    return x.dtype(x, types.intp), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def shift_up(_: Any, previous_vector: Any, x: Any) -> Any:
    """Shift `x` up by one lane. Lane 0 takes the last lane of `previous_vector`."""
    build = _make_lanewise_generator(
        lambda emitter, a, b: emitter.shuffle(a, b, range(x.lane_count - 1, 2 * x.lane_count - 1))
    )
    return x(previous_vector, x), build


@intrinsic
def shift_down(_: Any, x: Any, next_vector: Any) -> Any:
    """Shift `x` down by one lane. The last lane takes lane 0 of `next_vector`."""
    return x(x, next_vector), _make_lanewise_generator(
        lambda emitter, a, b: emitter.shuffle(a, b, range(1, x.lane_count + 1))
    )


@intrinsic
def reverse(_: Any, x: Any) -> Any:
    return x(x), _make_lanewise_generator(
        lambda emitter, x: emitter.shuffle(x, x, reversed(range(emitter.lane_count)))
    )


@intrinsic
def rint(_: Any, x: Any) -> Any:
    return x(x), _make_lanewise_generator(
        lambda emitter, x: emitter.call_intrinsic("rint.{}", emitter.float_type, x)
    )


@intrinsic
def floor(_: Any, x: Any) -> Any:
    return x(x), _make_lanewise_generator(
        lambda emitter, x: emitter.call_intrinsic("floor.{}", emitter.float_type, x)
    )


@intrinsic
def power_of_two(_: Any, k: Any) -> Any:
    """Return 2 ** k for integer-valued k, by setting the exponent bits.

    The result is 0 for NaN and below the normal range.
    """

    def build(emitter: _VectorEmitter, x: Any) -> Any:
        min_exponent = emitter.float_type(float(-k.bias))
        x = emitter.where_less(min_exponent, x, x, min_exponent)
        biased = emitter.builder.fadd(x, emitter.float_type(2.0**k.fraction_bits + k.bias))
        bits = emitter.builder.bitcast(biased, emitter.integer_type)
        return emitter.builder.bitcast(
            emitter.builder.shl(bits, emitter.integer_type(k.fraction_bits)), emitter.float_type
        )

    return k(k), _make_lanewise_generator(build)


@intrinsic
def binary_exponent(_: Any, x: Any) -> Any:
    """Return floor(log2(x)) for x >= 0, read from the exponent bits."""

    def build(emitter: _VectorEmitter, value: Any) -> Any:
        builder, integer_offset = emitter.builder, 2.0**x.fraction_bits
        field = builder.lshr(
            builder.bitcast(value, emitter.integer_type), emitter.integer_type(x.fraction_bits)
        )
        shifted = builder.or_(
            field, builder.bitcast(emitter.float_type(integer_offset), emitter.integer_type)
        )
        return builder.fsub(
            builder.bitcast(shifted, emitter.float_type),
            emitter.float_type(integer_offset + x.bias),
        )

    return x(x), _make_lanewise_generator(build)


@intrinsic
def exp2m1(_: Any, x: Any, like: Any = None) -> Any:
    """Return 2 ** x - 1 for |x| <= 1/2, by its Taylor series.

    The precision is that of the array `like`, or else of the lanes.
    """
    degree = {32: 8, 64: 12}[(like if isinstance(like, types.Array) else x).dtype.bitwidth]

    def build(emitter: _VectorEmitter, value: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return emitter.call_intrinsic("fmuladd.{}", emitter.float_type, a, b, c)

        # Odd and even terms form two independent Horner chains, which halves the latency.
        square = emitter.builder.fmul(value, value)
        terms = [
            emitter.float_type(math.log(2) ** n / math.factorial(n)) for n in range(degree, 0, -1)
        ]
        even, odd = (
            functools.reduce(lambda total, term: multiply_add(total, square, term), chain)
            for chain in (terms[::2], terms[1::2])
        )
        return emitter.builder.fmul(multiply_add(even, value, odd), value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return build(_VectorEmitter(context, builder, x), args[0])

    return x(x, types.none if like is None else like), generate
