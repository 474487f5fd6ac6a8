"""The range-coded form of one channel of a slice.

A sample with full scale 1 is truncated to an *integer* multiple of 2^exponent, and only that integer is predicted. So
equal values cost the same in every sample format. The lower bits of a float are its *remainder*. An *exception* is a
sample whose integer is 0 but whose bits are not: −0, an infinity, a NaN or a tiny value.

Normative (bit-exact).
"""

import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array, Float64, Int16, Int64, UInt8
from mixvox.codecs.lossless.bitstream.predictor import code_integers
from mixvox.dsp import g711
from mixvox.dsp.pcm import convert_samples
from mixvox.entropy import adaptive_binary, range_coder
from mixvox.errors import DamagedError
from mixvox.kernels.compiler.jit import compile_nonallocating


class Alphabet(IntEnum):
    LINEAR, MULAW, ALAW = range(3)


LEVELS: Mapping[int, Float64] = {
    Alphabet.LINEAR: np.empty(0),
    Alphabet.MULAW: np.unique(g711.MULAW_VALUES).astype(np.float64),  # its negative zero is an exception
    Alphabet.ALAW: np.unique(g711.ALAW_VALUES).astype(np.float64),
}
EXPONENT_RANGE = range(-960, 1024)  # so that no sample or remainder is subnormal in float64
MAX_SCALE_BITS = 33
MAX_PRECISION = 53

_HEADER_FIELDS = struct.Struct("<BhB?BB")
_ZERO, _SIGN_BIT_ONLY, _LITERAL = range(3)  # the kinds of sample whose integer is 0
_WORD_BITS = 16  # a literal is coded in words of this size


class ChannelHeader(NamedTuple):
    alphabet: int
    exponent: int
    precision: int  # the significant bits of an integer and its remainder together; 0 if there are no remainders
    has_exceptions: bool
    reference_distance: int  # how many channels earlier the reference channel is; 0 for none
    scale_bits: int  # the initial scale is 2^scale_bits


def pack_channel(header: ChannelHeader, samples: Array, integers: Float64, reference: Float64 | None) -> bytes | None:
    """Return the coded form of contiguous `samples`, or None if it would be no smaller than they are."""
    state, buffer = range_coder.start_encoder(), np.empty(samples.nbytes, np.uint8)
    code_integers(False, state, buffer, integers, reference, LEVELS[header.alphabet], 2.0**header.scale_bits)
    if header.precision:
        widths = _compute_remainder_widths(integers, header.precision)
        values = convert_samples(np.where(integers, samples, 0), np.dtype(np.float64))
        remainders = np.ldexp(np.abs(values * 2.0**-header.exponent - integers), widths)
        _code_fields(False, state, buffer, remainders.astype(np.int64), widths)
    if header.has_exceptions:
        bits = view_bits(samples)[integers == 0]
        kinds = np.select([bits == 0, bits == _get_sign_bit(samples)], [_ZERO, _SIGN_BIT_ONLY], _LITERAL)
        _code_kinds(False, state, buffer, adaptive_binary.create_models(1)[0], kinds)
        words = bits[kinds == _LITERAL].view("<u2").astype(np.int64)
        _code_fields(False, state, buffer, words, np.full_like(words, _WORD_BITS))
    size = range_coder.finish_encoder(state, buffer)
    is_smaller = _HEADER_FIELDS.size + size < samples.nbytes
    return _HEADER_FIELDS.pack(*header) + buffer[:size].tobytes() if is_smaller else None


def parse_channel(data: bytes, samples: Array, earlier_integers: list[Float64 | None]) -> Float64:
    """Decode `data` into contiguous `samples`, and return their integers. An earlier channel may have none."""
    header, reference = _parse_header(data, earlier_integers)
    buffer = np.frombuffer(data, np.uint8)[_HEADER_FIELDS.size :].copy()  # writable, so one kernel serves both ways
    state, integers = range_coder.start_decoder(buffer), np.zeros(len(samples))
    if not code_integers(True, state, buffer, integers, reference, LEVELS[header.alphabet], 2.0**header.scale_bits):
        raise DamagedError("a lossless channel has an integer that is out of range")
    values = integers
    if header.precision:
        widths, remainders = _compute_remainder_widths(integers, header.precision), np.zeros(len(samples), np.int64)
        _code_fields(True, state, buffer, remainders, widths)
        values = integers + np.copysign(np.ldexp(remainders, -widths), integers)
    with np.errstate(over="ignore"):  # only a corrupt exponent overflows, and the checksum reveals that
        samples[:] = convert_samples(values * 2.0**header.exponent, samples.dtype)
    if header.has_exceptions:
        indices = np.flatnonzero(integers == 0)
        kinds, bits = np.zeros(len(indices), np.int64), view_bits(samples)
        _code_kinds(True, state, buffer, adaptive_binary.create_models(1)[0], kinds)
        bits[indices[kinds == _SIGN_BIT_ONLY]] = _get_sign_bit(samples)
        literal_indices = indices[kinds == _LITERAL]
        words = np.zeros(len(literal_indices) * 8 * samples.itemsize // _WORD_BITS, np.int64)
        _code_fields(True, state, buffer, words, np.full_like(words, _WORD_BITS))
        bits[literal_indices] = words.astype("<u2").view(bits.dtype)
    return integers


def view_bits(samples: Array) -> Array:
    """Return `samples` as unsigned integers, whose comparison distinguishes −0 from 0 and one NaN from another."""
    return samples.view(f"<u{samples.itemsize}")


def _get_sign_bit(samples: Array) -> int:
    return 1 << (8 * samples.itemsize - 1)


def _parse_header(data: bytes, earlier_integers: list[Float64 | None]) -> tuple[ChannelHeader, Float64 | None]:
    """Return the validated header, and the integers of the reference channel if there is one."""
    if len(data) < _HEADER_FIELDS.size:
        raise DamagedError(f"a lossless channel has {len(data)} bytes, too few for its header")
    header = ChannelHeader(*_HEADER_FIELDS.unpack_from(data))
    distance = header.reference_distance
    reference = earlier_integers[-distance] if 0 < distance <= len(earlier_integers) else None
    if (
        header.alphabet not in LEVELS
        or header.exponent not in EXPONENT_RANGE
        or header.precision > MAX_PRECISION
        or header.scale_bits > MAX_SCALE_BITS
        or (distance and reference is None)
    ):
        raise DamagedError(f"a lossless channel has an invalid header: {header}")
    return header, reference


def _compute_remainder_widths(integers: Float64, precision: int) -> Int64:
    bit_lengths = np.frexp(integers)[1].astype(np.int64)
    return np.where(integers, np.maximum(precision - bit_lengths, 0), 0)


@compile_nonallocating
def _code_fields(is_reading: bool, state: Int64, buffer: UInt8, values: Int64, widths: Int64) -> None:
    """Write `values`, or read into them, each as its width in bypass bits."""
    for index in range(len(values)):
        if is_reading:
            values[index] = range_coder.decode_bypass_bits(state, buffer, widths[index])
        else:
            range_coder.encode_bypass_bits(state, buffer, values[index], widths[index])


@compile_nonallocating
def _code_kinds(is_reading: bool, state: Int64, buffer: UInt8, model: Int16, kinds: Int64) -> None:
    for index in range(len(kinds)):
        kinds[index] = adaptive_binary.code_value(is_reading, state, buffer, model, kinds[index])
