"""The innermost loops of `integer_layers`, as LLVM IR.

Processors multiply two pairs of int16 values and add the products in one instruction (`pmaddwd` on x86). Numba emits
neither that instruction nor a tile of accumulators in registers. Here a *word* is 32 bits that hold such a pair, and a
vector has LANES words.

Normative (bit-exact).
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mixvox.kernels.simd import LANES, emit_broadcast

WEIGHT_FRACTION_BITS = 12
GROUP_OUTPUTS = 4  # computed by one call of `multiply_two_groups`
VALUE_BYTES, WORD_BYTES = 2, 4

_MAX_INT16 = (1 << 15) - 1
_INT16, _INT32, _INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_WORD_VECTOR = ir.VectorType(_INT32, LANES)


class _TileEmitter:
    """Emits the LLVM IR that both kinds of tile share."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def offset_address(self, address: Any, *offsets: tuple[Any, Any]) -> Any:
        """Return `address` plus index × stride, for each (index, stride) in `offsets`."""
        for offset in offsets:
            index, stride = (_INT64(factor) if isinstance(factor, int) else factor for factor in offset)
            address = self.builder.add(address, self.builder.mul(index, stride))
        return address

    def load_value(self, address: Any, value_type: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, value_type.as_pointer()), align=VALUE_BYTES)

    def store_value(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=VALUE_BYTES)

    def broadcast_word(self, address: Any) -> Any:
        return emit_broadcast(self.builder, self.load_value(address, _INT32))

    def shuffle_lanes(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(list(lanes)))

    def accumulate_products(
        self, biases: list[Any], pair_count: Any, load_factors: Callable[[Any], list[tuple[Any, Any]]], activation: Any
    ) -> list[Any]:
        """Return each bias plus the products of its factors for every pair, rescaled and saturated to 16 bits."""
        builder = self.builder
        accumulators = [cgutils.alloca_once_value(builder, bias) for bias in biases]
        with cgutils.for_range(builder, pair_count) as loop:
            for accumulator, factors in zip(accumulators, load_factors(loop.index), strict=True):
                # LLVM recognises this sequence as one multiply-add instruction.
                values = (builder.bitcast(words, ir.VectorType(_INT16, 2 * LANES)) for words in factors)
                products = builder.mul(*(builder.sext(vector, ir.VectorType(_INT32, 2 * LANES)) for vector in values))
                even, odd = (self.shuffle_lanes(products, products, range(parity, 2 * LANES, 2)) for parity in (0, 1))
                pair_sums = builder.add(even, odd)
                builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)
        results = [builder.ashr(builder.load(total), _WORD_VECTOR(WEIGHT_FRACTION_BITS)) for total in accumulators]
        lower_bound = emit_broadcast(builder, builder.trunc(activation, _INT32))
        for comparison, bound in ((">", lower_bound), ("<", _WORD_VECTOR(_MAX_INT16))):
            results = [builder.select(builder.icmp_signed(comparison, value, bound), value, bound) for value in results]
        return results


def _create_intrinsic(emit_tile: Callable[..., None]) -> Any:
    """Return an intrinsic that takes one tuple of integers: the arguments of `emit_tile` after the emitter."""

    def resolve_signature(context: Any, operands: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emit_tile(_TileEmitter(builder), *cgutils.unpack_tuple(builder, arguments[0]))

        return types.void(types.UniTuple(types.int64, len(operands))), emit_code

    return intrinsic(resolve_signature)


def create_row_tile(row_count: int, panel_count: int) -> Any:
    """Return an intrinsic that applies `panel_count` panels of a layer to `row_count` rows. Strides are in bytes."""

    def emit_tile(
        emitter: _TileEmitter,
        inputs: Any,
        input_stride: Any,
        weights: Any,
        panel_stride: Any,
        out: Any,
        out_stride: Any,
        pair_count: Any,
        activation: Any,
    ) -> None:
        def load_weights(panel: int, pair: Any) -> Any:
            address = emitter.offset_address(weights, (panel, panel_stride), (pair, WORD_BYTES * LANES))
            return emitter.load_value(address, _WORD_VECTOR)

        def load_input(row: int, pair: Any) -> Any:
            return emitter.broadcast_word(emitter.offset_address(inputs, (row, input_stride), (pair, WORD_BYTES)))

        def load_factors(pair: Any) -> list[tuple[Any, Any]]:
            return [(load_input(row, pair), load_weights(panel, pair)) for row, panel in indices]

        indices = [(row, panel) for row in range(row_count) for panel in range(panel_count)]
        biases = [load_weights(panel, pair_count) for _, panel in indices]
        results = emitter.accumulate_products(biases, pair_count, load_factors, activation)
        for (row, panel), result in zip(indices, results, strict=True):
            values = emitter.builder.trunc(result, ir.VectorType(_INT16, LANES))
            emitter.store_value(values, emitter.offset_address(out, (row, out_stride), (panel, VALUE_BYTES * LANES)))

    return _create_intrinsic(emit_tile)


@_create_intrinsic
def multiply_two_groups(
    emitter: _TileEmitter,
    first_group: Any,
    second_group: Any,
    input_offsets: Any,
    weights: Any,
    layer_stride: Any,
    out_offset: Any,
    plane_stride: Any,
    pair_count: Any,
    activation: Any,
) -> None:
    """Compute GROUP_OUTPUTS outputs for two groups of LANES bins. Each group occupies half of a vector."""
    builder = emitter.builder

    def load_weights(output: int, pair: Any) -> Any:
        return emitter.broadcast_word(emitter.offset_address(weights, (pair, layer_stride), (output, WORD_BYTES)))

    def load_factors(pair: Any) -> list[tuple[Any, Any]]:
        offset = emitter.load_value(emitter.offset_address(input_offsets, (pair, layer_stride)), _INT32)
        offset, half_vector = builder.sext(offset, _INT64), ir.VectorType(_INT32, LANES // 2)
        low, high = (
            emitter.load_value(emitter.offset_address(group, (offset, VALUE_BYTES)), half_vector)
            for group in (first_group, second_group)
        )
        inputs = emitter.shuffle_lanes(low, high, range(LANES))
        return [(inputs, load_weights(output, pair)) for output in range(GROUP_OUTPUTS)]

    biases = [load_weights(output, pair_count) for output in range(GROUP_OUTPUTS)]
    results = emitter.accumulate_products(biases, pair_count, load_factors, activation)
    for plane, (even, odd) in enumerate(zip(results[::2], results[1::2], strict=True)):
        words = builder.or_(builder.and_(even, _WORD_VECTOR(0xFFFF)), builder.shl(odd, _WORD_VECTOR(16)))
        for group, lanes in ((first_group, range(LANES // 2)), (second_group, range(LANES // 2, LANES))):
            values = emitter.shuffle_lanes(words, words, lanes)
            emitter.store_value(values, emitter.offset_address(group, (1, out_offset), (plane, plane_stride)))
