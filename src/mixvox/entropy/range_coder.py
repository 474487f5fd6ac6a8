"""A range coder that kernels can call, because the probabilities are computed inside kernels.

A symbol is an interval [start, stop) of cumulative frequency within [0, TOTAL_FREQUENCY), and its probability is
(stop − start) / TOTAL_FREQUENCY. The coder has no probability model, so the caller supplies each interval:

    encoder   start_encoder, then encode_interval for each symbol, then finish_encoder
    decoder   start_decoder, then peek_target and consume_interval for each symbol

The coder's state is a small integer array, which is passed together with the byte buffer. Neither direction accesses
memory outside that buffer: the decoder reads zeros past its end, and the encoder only counts the bytes that do not fit.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Int64, UInt8
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating, compile_strict

PRECISION_BITS = 24
TOTAL_FREQUENCY = 1 << PRECISION_BITS

_WINDOW_BITS = 56  # The state holds this many bits of the code value.
_RENORMALIZATION_BITS = 16  # Renormalisation moves two bytes between the state and the buffer.
_MIN_RANGE = 1 << (_WINDOW_BITS - _RENORMALIZATION_BITS)  # A smaller range is renormalised.
_MAX_BYPASS_BITS_PER_SYMBOL = 16
_MAX_ESCAPE_BITS = 62

# The fields of the state. In the encoder, _LOW is the lower end of the current range. In the decoder, it is the code
# value minus that lower end. _POSITION is the offset of the next byte in the buffer.
STATE_SIZE = 3
_LOW, _RANGE, _POSITION = range(STATE_SIZE)


@compile_strict
def start_encoder() -> Int64:
    """Return the state of an encoder that has written nothing."""
    state = np.empty(STATE_SIZE, np.int64)
    state[_LOW], state[_RANGE], state[_POSITION] = 0, 1 << _WINDOW_BITS, 0
    return state


@compile_nonallocating
def _write_top_bytes(state: Int64, buffer: UInt8) -> None:
    """Move the top two bytes of the state's lower end to `buffer`, and propagate its carry into the earlier bytes."""
    position, low = state[_POSITION], state[_LOW]
    if position + 2 <= len(buffer):
        carry, carry_position = low >> _WINDOW_BITS, position - 1
        while carry and carry_position >= 0:
            carry += buffer[carry_position]
            buffer[carry_position] = carry & 0xFF
            carry, carry_position = carry >> 8, carry_position - 1
        buffer[position] = (low >> (_WINDOW_BITS - 8)) & 0xFF
        buffer[position + 1] = (low >> (_WINDOW_BITS - 16)) & 0xFF
    state[_LOW], state[_POSITION] = (low & (_MIN_RANGE - 1)) << _RENORMALIZATION_BITS, position + 2


@compile_inlined
def encode_interval(state: Int64, buffer: UInt8, start: int, stop: int) -> None:
    """Write the symbol whose interval is [start, stop), where 0 <= start < stop <= TOTAL_FREQUENCY."""
    unit = state[_RANGE] >> PRECISION_BITS
    state[_LOW] += unit * start
    state[_RANGE] = unit * (stop - start)
    while 0 < state[_RANGE] < _MIN_RANGE:
        _write_top_bytes(state, buffer)
        state[_RANGE] <<= _RENORMALIZATION_BITS


@compile_strict
def finish_encoder(state: Int64, buffer: UInt8) -> int:
    """Terminate the stream and return its size in bytes, which exceeds `len(buffer)` if the buffer overflowed.

    The final code value is rounded up within the range so that it ends in zeros. Trailing zero bytes are not counted,
    because the decoder supplies them.
    """
    rounding_mask = _MIN_RANGE - 1
    while rounding_mask * 2 + 1 < state[_RANGE]:
        rounding_mask = rounding_mask * 2 + 1
    state[_LOW] = (state[_LOW] + rounding_mask) & ~rounding_mask
    _write_top_bytes(state, buffer)
    size = int(state[_POSITION])
    while 0 < size <= len(buffer) and buffer[size - 1] == 0:
        size -= 1
    return size


@compile_inlined
def _read_byte(state: Int64, buffer: UInt8) -> None:
    """Shift the next byte of `buffer` into the code value, or a zero if the buffer has ended."""
    position = state[_POSITION]
    state[_LOW] = (state[_LOW] << 8) | (buffer[position] if position < len(buffer) else 0)
    state[_POSITION] = position + 1


@compile_strict
def start_decoder(buffer: UInt8) -> Int64:
    """Return the state of a decoder at the start of `buffer`."""
    state = np.empty(STATE_SIZE, np.int64)
    restart_decoder(state, buffer)
    return state


@compile_nonallocating
def restart_decoder(state: Int64, buffer: UInt8) -> None:
    """Set an existing `state` to that of a decoder at the start of `buffer`."""
    state[_LOW], state[_RANGE], state[_POSITION] = 0, 1 << _WINDOW_BITS, 0
    for _ in range(_WINDOW_BITS // 8):
        _read_byte(state, buffer)


@compile_inlined
def peek_target(state: Int64) -> int:
    """Return the target: a cumulative frequency that lies in the next symbol's interval.

    The caller finds the symbol whose interval contains the target, and passes that interval to `consume_interval`.
    """
    unit = np.uint64(state[_RANGE] >> PRECISION_BITS)
    return int(min(np.uint64(state[_LOW]) // unit, np.uint64(TOTAL_FREQUENCY - 1)))


@compile_inlined
def is_target_below(state: Int64, threshold: int) -> bool:
    """Return `peek_target(state) < threshold` without a division. `threshold` must be below TOTAL_FREQUENCY."""
    return bool(state[_LOW] < (state[_RANGE] >> PRECISION_BITS) * threshold)


@compile_inlined
def consume_interval(state: Int64, buffer: UInt8, start: int, stop: int) -> None:
    """Advance the decoder past the symbol whose interval is [start, stop)."""
    unit = state[_RANGE] >> PRECISION_BITS
    state[_RANGE] = unit * (stop - start)
    state[_LOW] = min(max(state[_LOW] - unit * start, 0), state[_RANGE] - 1)  # Only corrupt input needs the clamp.
    while 0 < state[_RANGE] < _MIN_RANGE:
        _read_byte(state, buffer)
        _read_byte(state, buffer)
        state[_RANGE] <<= _RENORMALIZATION_BITS


@compile_nonallocating
def encode_bypass_bits(state: Int64, buffer: UInt8, value: int, bit_count: int) -> None:
    """Write the low `bit_count` bits (0 to 62) of `value` as equiprobable bits, most significant first."""
    while bit_count > 0:
        symbol_bits = min(bit_count, _MAX_BYPASS_BITS_PER_SYMBOL)
        bit_count -= symbol_bits
        symbol, shift = (value >> bit_count) & ((1 << symbol_bits) - 1), PRECISION_BITS - symbol_bits
        encode_interval(state, buffer, symbol << shift, (symbol + 1) << shift)


@compile_nonallocating
def decode_bypass_bits(state: Int64, buffer: UInt8, bit_count: int) -> int:
    """Read the `bit_count` bits that `encode_bypass_bits` wrote, and return them as an unsigned integer."""
    value = 0
    while bit_count > 0:
        symbol_bits = min(bit_count, _MAX_BYPASS_BITS_PER_SYMBOL)
        bit_count -= symbol_bits
        shift = PRECISION_BITS - symbol_bits
        symbol = peek_target(state) >> shift
        consume_interval(state, buffer, symbol << shift, (symbol + 1) << shift)
        value = value << symbol_bits | symbol
    return value


@compile_nonallocating
def encode_escape(state: Int64, buffer: UInt8, value: int) -> None:
    """Write 0 <= value < 2**62 as an Exp-Golomb code in bypass bits.

    A probability model uses this code after its escape symbol, for a value that is outside its alphabet.
    """
    suffix_bits = 0
    while (value + 1) >> (suffix_bits + 1):
        suffix_bits += 1
        encode_bypass_bits(state, buffer, 1, 1)
    encode_bypass_bits(state, buffer, 0, 1)
    encode_bypass_bits(state, buffer, value + 1, suffix_bits)


@compile_nonallocating
def decode_escape(state: Int64, buffer: UInt8) -> int:
    """Read and return the value that `encode_escape` wrote."""
    suffix_bits = 0
    while decode_bypass_bits(state, buffer, 1) and suffix_bits < _MAX_ESCAPE_BITS:
        suffix_bits += 1
    return (1 << suffix_bits | decode_bypass_bits(state, buffer, suffix_bits)) - 1
