"""The vector operations of recursive least squares, as LLVM IR, so that a whole vector stays in registers.

Every array is contiguous float64, and every vector has ORDER elements. No operation is fused or reordered.

Normative (bit-exact).
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mixvox.kernels.simd import emit_broadcast

ORDER = 24  # two such vectors fill 12 of AVX2's 16 registers
_LANE_COUNT = 4  # LLVM would split a vector of ORDER lanes into scalars, since that is not a power of two
_REGISTER = ir.VectorType(ir.DoubleType(), _LANE_COUNT)
_INDEX = ir.IntType(64)


def _emit_data_pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Emit a pointer to the first element of each argument that is an array."""
    return [
        context.make_array(argument_type)(context, builder, argument).data
        for argument_type, argument in zip(signature.args, arguments, strict=True)
        if isinstance(argument_type, types.Array)
    ]


def _emit_register_pointers(builder: Any, data: Any) -> list[Any]:
    """Emit a pointer to each group of _LANE_COUNT elements of the vector at `data`."""
    pointers = (builder.gep(data, [_INDEX(offset)]) for offset in range(0, ORDER, _LANE_COUNT))
    return [builder.bitcast(pointer, _REGISTER.as_pointer()) for pointer in pointers]


def _emit_loads(builder: Any, data: Any) -> list[Any]:
    return [builder.load(pointer, align=8) for pointer in _emit_register_pointers(builder, data)]


def _emit_stores(builder: Any, data: Any, vector: Any) -> None:
    for pointer, register in zip(_emit_register_pointers(builder, data), vector, strict=True):
        builder.store(register, pointer, align=8)


def _emit_scaling(builder: Any, vector: Any, scale: Any) -> list[Any]:
    scales = emit_broadcast(builder, scale, _LANE_COUNT)
    return [builder.fmul(register, scales) for register in vector]


@intrinsic  # type: ignore[untyped-decorator]
def compute_dot(context: Any, first: Any, second: Any) -> Any:
    """Return the dot product as (s0 + s2) + (s1 + s3), where s_j is the sum of the products j, j + 4, j + 8, …"""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = (_emit_loads(builder, data) for data in _emit_data_pointers(context, builder, signature, arguments))
        sums = reduce(builder.fadd, map(builder.fmul, *vectors, strict=True))
        s0, s1, s2, s3 = (builder.extract_element(sums, _INDEX(lane)) for lane in range(_LANE_COUNT))
        return builder.fadd(builder.fadd(s0, s2), builder.fadd(s1, s3))

    return types.float64(first, second), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def scale_and_accumulate(context: Any, vector: Any, total: Any, vector_scale: Any, total_scale: Any) -> Any:
    """Add total_scale · vector to `total`, and then multiply `vector` by `vector_scale`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_data, total_data = _emit_data_pointers(context, builder, signature, arguments)
        values = _emit_loads(builder, vector_data)
        scaled, increments = (_emit_scaling(builder, values, scale) for scale in arguments[2:])
        totals = map(builder.fadd, _emit_loads(builder, total_data), increments, strict=True)
        _emit_stores(builder, total_data, totals)
        _emit_stores(builder, vector_data, scaled)

    return types.void(vector, total, types.float64, types.float64), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def downdate_and_multiply(context: Any, matrix: Any, vector: Any, inputs: Any) -> Any:
    """Subtract the outer product of `vector` from the symmetric `matrix`, and then set `vector` to matrix · inputs.

    One pass over the rows does both, because the time is that of loading and storing them.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrix_data, vector_data, input_data = _emit_data_pointers(context, builder, signature, arguments)
        values = _emit_loads(builder, vector_data)
        sums = [cgutils.alloca_once_value(builder, _REGISTER(None)) for _ in values]
        with cgutils.for_range(builder, _INDEX(ORDER)) as loop:
            value, input_value = (builder.load(builder.gep(data, [loop.index])) for data in (vector_data, input_data))
            row_data = builder.gep(matrix_data, [builder.mul(loop.index, _INDEX(ORDER))])
            decrements = _emit_scaling(builder, values, value)
            row = list(map(builder.fsub, _emit_loads(builder, row_data), decrements, strict=True))
            _emit_stores(builder, row_data, row)
            for total, product in zip(sums, _emit_scaling(builder, row, input_value), strict=True):
                builder.store(builder.fadd(builder.load(total), product), total)
        _emit_stores(builder, vector_data, map(builder.load, sums))

    return types.void(matrix, vector, inputs), emit_code
