"""Entropy coding of integers and flags under stored probability tables, in integer arithmetic only.

The default codec's networks predict the parameters of a distribution, and these functions quantise those parameters to
select a row of a table in the model file. Means, log scales and logits are Q8 fixed point (in units of 1/256).

A *value table* has the axes of VALUE_TABLE_SHAPE, and is passed flattened:

    offset   the distance of the mean from the nearest integer, in eighths from 0 to ½
    scale    the base-2 logarithm of the scale, in eighths of an octave from MIN_LOG_SCALE
    shape    the shape parameter, from heavy tails to light tails
    symbol   the values −15 to 15, then an escape; each entry is the start of the symbol's interval

A *flag table* holds the frequency of a 0 for each logit from −12 to 12. Frequencies in both total 2^TABLE_BITS.

Each `code_*` function both writes and reads, as `Coder.is_reading` selects, and returns the value in either case. The
value argument is ignored when reading. A caller whose probabilities depend on earlier values thus needs only one
implementation for the encoder and the decoder.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Int16, Int64, UInt8
from mixvox.entropy import range_coder
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating
from mixvox.kernels.simd import count_less_equal

TABLE_BITS = 15
OFFSET_COUNT, SCALE_COUNT, SHAPE_COUNT, SYMBOL_COUNT = VALUE_TABLE_SHAPE = 5, 53, 9, 32
SCALES_PER_OCTAVE, MIN_LOG_SCALE = 8, -4.5
LOGIT_COUNT, ENTRIES_PER_LOGIT = 193, 8
MAX_VALUE = 1 << 40
MAX_BYTES_PER_VALUE = 20  # The worst case is the escape symbol, an escape code of 83 bits, and the bypass bits.

_MAX_DIRECT_MAGNITUDE = SYMBOL_COUNT // 2 - 1  # A larger magnitude is coded with the escape symbol.
_ESCAPE_SYMBOL = SYMBOL_COUNT - 1
_MAX_BYPASS_BITS = 36
_OCTAVE_SHIFT = 3  # This shift divides by SCALES_PER_OCTAVE.
_FREQUENCY_SCALE = range_coder.TOTAL_FREQUENCY >> TABLE_BITS  # This converts a table entry to the coder's units.
_ENTRIES_PER_OFFSET = SCALE_COUNT * SHAPE_COUNT * SYMBOL_COUNT

_FRACTION_BITS = 8
_HALF_Q8, _SIXTEENTH_Q8, _EIGHTH_SHIFT = 128, 16, 5
_MIN_LOG_SCALE_Q8 = int(MIN_LOG_SCALE * (1 << _FRACTION_BITS))


class Coder(NamedTuple):
    """One range-coded stream, which is being either written or read."""

    is_reading: bool
    state: Int64  # See `range_coder`.
    buffer: UInt8


def is_valid_table(table: Int16) -> bool:
    """Return whether every row of an unflattened value table starts at 0 and is strictly increasing."""
    return bool((table[..., 0] == 0).all() and (table[..., 1:] > table[..., :-1]).all())


@compile_inlined
def code_value_with_mean(coder: Coder, table: Int16, mean: int, log_scale: int, shape_index: int, value: int) -> int:
    """Write or read an integer whose distribution is centred on `mean`, and return it. See `code_value`.

    If the mean is below its nearest integer, the distribution is mirrored, which halves the size of the table.
    """
    rounded_mean = (mean + _HALF_Q8) >> _FRACTION_BITS
    offset_eighths = _round_to_eighths(mean - (rounded_mean << _FRACTION_BITS))
    sign = -1 if offset_eighths < 0 else 1
    offset_table = table[abs(offset_eighths) * _ENTRIES_PER_OFFSET :]
    return rounded_mean + sign * code_value(coder, offset_table, log_scale, shape_index, sign * (value - rounded_mean))


@compile_inlined
def code_value(coder: Coder, table: Int16, log_scale: int, shape_index: int, value: int) -> int:
    """Write or read an integer whose distribution is centred on 0, and return it.

    `table` is a flattened value table, `log_scale` is Q8, and 0 <= shape_index < SHAPE_COUNT.
    """
    scale_index = max(_round_to_eighths(log_scale - _MIN_LOG_SCALE_Q8), 0)
    # A distribution that is wider than the table's widest is nearly flat across adjacent values. Each octave of excess
    # therefore makes one low bit of the value a bypass bit, and the table codes only the remaining high part.
    excess_octaves = max(scale_index - SCALE_COUNT + SCALES_PER_OCTAVE, 0) >> _OCTAVE_SHIFT
    bypass_bit_count = min(excess_octaves, _MAX_BYPASS_BITS)
    scale_index = min(scale_index - SCALES_PER_OCTAVE * bypass_bit_count, SCALE_COUNT - 1)
    row_start = np.uint64((scale_index * SHAPE_COUNT + shape_index) * SYMBOL_COUNT)
    rounding_offset = 1 << bypass_bit_count >> 1
    high_part = (value + rounding_offset) >> bypass_bit_count

    if coder.is_reading:
        symbol = count_less_equal(table, row_start, range_coder.peek_target(coder.state) // _FREQUENCY_SCALE) - 1
    else:
        symbol = high_part + _MAX_DIRECT_MAGNITUDE if abs(high_part) <= _MAX_DIRECT_MAGNITUDE else _ESCAPE_SYMBOL
    entry = row_start + np.uint64(symbol)  # An unsigned index avoids Numba's test for a negative one.
    if symbol == _ESCAPE_SYMBOL:
        high_part = _code_escape(coder, table[entry] * _FREQUENCY_SCALE, high_part)
    else:
        _code_interval(coder, table[entry] * _FREQUENCY_SCALE, table[entry + np.uint64(1)] * _FREQUENCY_SCALE)
        high_part = symbol - _MAX_DIRECT_MAGNITUDE

    if not bypass_bit_count:
        return int(high_part)
    high_part = min(max(high_part, -MAX_VALUE >> bypass_bit_count), MAX_VALUE >> bypass_bit_count)
    low_part = code_bypass_bits(coder, bypass_bit_count, value + rounding_offset)
    return int((high_part << bypass_bit_count) + low_part - rounding_offset)


@compile_inlined
def code_flag(coder: Coder, table: Int16, logit: int, flag: bool) -> bool:
    """Write or read a flag under a flag table, and return it. `logit` is the log odds that the flag is set, in Q8."""
    entry = np.uint64(min(max(_round_to_eighths(logit) + LOGIT_COUNT // 2, 0), LOGIT_COUNT - 1))
    zero_frequency = table[entry] * _FREQUENCY_SCALE
    if coder.is_reading:
        flag = not range_coder.is_target_below(coder.state, zero_frequency)
    _code_interval(coder, zero_frequency if flag else 0, range_coder.TOTAL_FREQUENCY if flag else zero_frequency)
    return flag


@compile_nonallocating
def code_bypass_bits(coder: Coder, bit_count: int, value: int) -> int:
    """Write or read the low `bit_count` bits of `value` as equiprobable bits, and return those bits."""
    if coder.is_reading:
        return range_coder.decode_bypass_bits(coder.state, coder.buffer, bit_count)
    range_coder.encode_bypass_bits(coder.state, coder.buffer, value, bit_count)
    return value & ((1 << bit_count) - 1)


@compile_inlined
def _round_to_eighths(value_q8: int) -> int:
    """Return the nearest number of eighths, which is the resolution of the offset, scale and logit axes."""
    return (value_q8 + _SIXTEENTH_Q8) >> _EIGHTH_SHIFT


@compile_inlined
def _code_interval(coder: Coder, start: int, stop: int) -> None:
    if coder.is_reading:
        range_coder.consume_interval(coder.state, coder.buffer, start, stop)
    else:
        range_coder.encode_interval(coder.state, coder.buffer, start, stop)


@compile_nonallocating
def _code_escape(coder: Coder, escape_start: int, value: int) -> int:
    """Write or read the escape symbol, whose interval starts at `escape_start`, and then `value`. Return the value.

    The escape code is twice the amount by which the magnitude exceeds the alphabet, plus 1 if the value is negative.
    """
    _code_interval(coder, escape_start, range_coder.TOTAL_FREQUENCY)
    if not coder.is_reading:
        range_coder.encode_escape(coder.state, coder.buffer, 2 * (abs(value) - _MAX_DIRECT_MAGNITUDE - 1) + (value < 0))
        return value
    escape_code = range_coder.decode_escape(coder.state, coder.buffer)
    return min((escape_code >> 1) + _MAX_DIRECT_MAGNITUDE + 1, MAX_VALUE) * (1 - 2 * (escape_code & 1))
