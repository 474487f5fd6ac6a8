"""Aligned arrays, and SIMD operations as LLVM IR. Numba would unroll loops of one vector's length as scalar code.

Normative (bit-exact).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from mixvox.arrays import Array

LANES = 16  # elements in a SIMD vector
_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """Return an array of zeros that is aligned to a cache line, where vector loads are twice as fast."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][:size].view(dtype).reshape(shape)


def copy_aligned(values: Array) -> Array:
    """Return a float32 copy of `values` that is aligned to a cache line."""
    copy = allocate_aligned(values.shape)
    copy[:] = values
    return copy


def emit_broadcast(builder: Any, value: Any, lane_count: int = LANES) -> Any:
    """Emit LLVM IR for a vector that has `value` in every lane."""
    first_lane = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), lane_count)(None))


def _emit_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def store_ramp(context: Any, out: Any, offset: Any, start: Any, slope: Any) -> Any:
    """Set out[offset + n] = start + n · slope for n < LANES. `out` is contiguous float32, and is long enough."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), LANES)
        increments = builder.fmul(emit_broadcast(builder, arguments[3]), vector([float(n) for n in range(LANES)]))
        ramp = builder.fadd(emit_broadcast(builder, arguments[2]), increments)
        builder.store(ramp, _emit_vector_pointer(context, builder, out, arguments[0], arguments[1], vector), align=4)

    return types.void(out, types.intp, types.float32, types.float32), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def count_less_equal(context: Any, table: Any, offset: Any, limit: Any) -> Any:
    """Return how many of the 2 × LANES values from table[offset] are at most `limit`. `table` is contiguous int16."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(16), 2 * LANES)
        pointer = _emit_vector_pointer(context, builder, table, arguments[0], arguments[1], vector)
        values = builder.load(pointer, align=2)
        is_less_equal = builder.icmp_signed("<=", values, emit_broadcast(builder, arguments[2], 2 * LANES))
        return builder.zext(builder.ctpop(builder.bitcast(is_less_equal, ir.IntType(2 * LANES))), ir.IntType(64))

    return types.int64(table, types.intp, types.int16), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def allocate_stack_record(context: Any, record_type: Any) -> Any:
    """Return an uninitialised record on the stack, which is valid until the calling kernel returns.

    The compiler knows that its arrays do not overlap, so short loops over them vectorise without alias checks.
    A record from a new array is unsafe: it holds no reference, so the array would be freed immediately.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            record = builder.alloca(context.get_data_type(signature.return_type))
        record.align = _CACHE_LINE_BYTES
        return record

    return record_type.dtype(record_type), emit_code


def create_vector_operation(formula: Callable[..., tuple[Any, ...]]) -> Any:
    """Return an intrinsic that applies `formula` to the first LANES floats of each array in a tuple.

    The arrays are contiguous, and the results are stored in the first of them. `formula` may add, subtract and
    multiply. Each lane is rounded as a scalar would be.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = cgutils.unpack_tuple(builder, arguments[0])
        vector = ir.VectorType(context.get_value_type(signature.args[0][0].dtype), LANES)
        pointers = [
            _emit_vector_pointer(context, builder, array_type, array, ir.IntType(64)(0), vector)
            for array_type, array in zip(signature.args[0], arrays, strict=True)
        ]
        results = formula(*(_Operand(builder, builder.load(pointer, align=4)) for pointer in pointers))
        for pointer, result in zip(pointers, results, strict=False):
            builder.store(result.value, pointer, align=4)

    return intrinsic(lambda context, arrays: (types.void(arrays), emit_code))


class _Operand:
    """A vector whose arithmetic operators emit LLVM IR."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: _Operand) -> _Operand:
        return _Operand(self.builder, self.builder.fadd(self.value, other.value))

    def __sub__(self, other: _Operand) -> _Operand:
        return _Operand(self.builder, self.builder.fsub(self.value, other.value))

    def __mul__(self, other: _Operand) -> _Operand:
        return _Operand(self.builder, self.builder.fmul(self.value, other.value))
