"""The innermost loop of a float32 matrix product, as LLVM IR.

A *tile* is a small block of the output whose accumulators stay in registers. Numba does not do that by itself.

Normative (bit-exact), except for fused tiles.
"""

from typing import Any, Literal

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mixvox.kernels.simd import LANES, emit_broadcast


def create_tile(
    row_count: int, column_count: int, bias_in: Literal["scalars", "vectors"] | None, is_fused: bool = False
) -> Any:
    """Return an intrinsic `(scalars, vectors, out, depth, lower_bound)` that computes one tile:

        out[r, c] = max(lower_bound, bias + Σ scalars[r, k] · vectors[k, c]), summed over k < depth,

    where each column c is a SIMD vector. An operand is (address, stride of r or c, stride of k), in bytes; `out` has
    the strides of r and of c. The bias is entry k = depth of the operand that `bias_in` names, or zero. A fused tile is
    faster, but its rounding depends on the processor.
    """
    flags = ("contract",) if is_fused else ()

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        scalars, vectors, out = (cgutils.unpack_tuple(builder, operand) for operand in arguments[:3])
        depth, lower_bound = arguments[3:]
        vector_type = ir.VectorType(ir.FloatType(), LANES)

        def emit_pointer(operand: Any, first_index: int, second_index: Any, value_type: Any) -> Any:
            address = builder.add(operand[0], builder.mul(operand[1], depth.type(first_index)))
            address = builder.add(address, builder.mul(operand[2], second_index))
            return builder.inttoptr(address, value_type.as_pointer())

        def load_scalar(r: int, k: Any) -> Any:
            return emit_broadcast(builder, builder.load(emit_pointer(scalars, r, k, ir.FloatType())))

        def load_vector(c: int, k: Any) -> Any:
            return builder.load(emit_pointer(vectors, c, k, vector_type), align=4)

        def load_bias(r: int, c: int) -> Any:
            if bias_in is None:
                return vector_type(None)
            return load_vector(c, depth) if bias_in == "vectors" else load_scalar(r, depth)

        accumulators = {
            (r, c): cgutils.alloca_once_value(builder, load_bias(r, c))
            for r in range(row_count)
            for c in range(column_count)
        }
        with cgutils.for_range(builder, depth) as loop:
            for (r, c), accumulator in accumulators.items():
                product = builder.fmul(load_scalar(r, loop.index), load_vector(c, loop.index), flags=flags)
                builder.store(builder.fadd(builder.load(accumulator), product, flags=flags), accumulator)
        for (r, c), accumulator in accumulators.items():
            value, bound = builder.load(accumulator), emit_broadcast(builder, lower_bound)
            value = builder.select(builder.fcmp_ordered(">", value, bound), value, bound)
            builder.store(value, emit_pointer(out, r, depth.type(c), vector_type), align=4)

    def resolve_signature(context: Any, scalars: Any, vectors: Any, out: Any, depth: Any, lower_bound: Any) -> Any:
        operand_type = types.UniTuple(types.intp, 3)
        return types.void(operand_type, operand_type, operand_type, types.intp, types.float32), emit_code

    return intrinsic(resolve_signature)
