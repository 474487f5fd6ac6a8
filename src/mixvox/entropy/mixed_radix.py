"""Fixed-length codes of any size: a vector's cell numbers as one mixed-radix integer (Samuelsson, eq. 8).

That integer is the vector's *index*. Its least significant digit is the first dimension, and each radix is at most
2^31. An index has two representations, both little-endian:

    code    a row of ⌈bits/8⌉ bytes, as it is stored
    limbs   a row of 32-bit words, on which kernels do multiple-precision arithmetic

Normative (bit-exact).
"""

import numpy as np
from numpy.typing import NDArray

from mixvox.arrays import Int64, UInt8
from mixvox.kernels.compiler import jit
from mixvox.units import bits_to_bytes

type Limbs = NDArray[np.uint32]

_LIMB_BITS = 32
_LIMB_MASK = (1 << _LIMB_BITS) - 1
_MAX_GROUP_RADIX = 1 << 31  # Consecutive digits share one pass over the limbs, up to this product of their radices.


def count_limbs(bits: int) -> int:
    """Return the number of limbs that hold any integer up to and including 2^bits."""
    return bits // _LIMB_BITS + 1


def count_limb_bytes(bits: int) -> int:
    """Return the size in bytes of `count_limbs(bits)` limbs."""
    return count_limbs(bits) * _LIMB_BITS // 8


def limbs_to_codes(limbs: Limbs, bits: int) -> UInt8:
    """Convert (rows, limbs) indices of `bits` bits to codes."""
    return np.ascontiguousarray(limbs.astype("<u4", copy=False).view(np.uint8)[:, : bits_to_bytes(bits)])


def codes_to_limbs(codes: UInt8, bits: int) -> Limbs:
    """Convert (rows, bytes) codes of `bits` bits to a new array of limbs."""
    padded = np.zeros((len(codes), count_limb_bytes(bits)), np.uint8)
    padded[:, : codes.shape[1]] = codes
    return padded.view("<u4").astype(np.uint32, copy=False)


@jit.compile_strict
def compose_index(digits: Int64, radices: Int64, index: Limbs) -> None:
    """Set `index` to the value of `digits`. On entry, `index` must be zero and have enough limbs."""
    k, used_limbs = len(radices) - 1, 0
    while k >= 0:
        carry, group_radix = np.int64(0), 1
        while k >= 0 and group_radix * radices[k] <= _MAX_GROUP_RADIX:
            carry, group_radix, k = carry * radices[k] + digits[k], group_radix * radices[k], k - 1
        used_limbs = min(used_limbs + 1, len(index))
        for n in range(used_limbs):
            carry += np.int64(index[n]) * group_radix
            index[n], carry = carry & _LIMB_MASK, carry >> _LIMB_BITS


@jit.compile_strict
def decompose_index(index: Limbs, radices: Int64, digits: Int64) -> None:
    """Set `digits` to those of `index` modulo the product of `radices`. This overwrites `index`."""
    group_start, used_limbs = 0, len(index)
    while group_start < len(radices):
        group_stop, group_radix = group_start, 1
        while group_stop < len(radices) and group_radix * radices[group_stop] <= _MAX_GROUP_RADIX:
            group_stop, group_radix = group_stop + 1, group_radix * radices[group_stop]
        while used_limbs and not index[used_limbs - 1]:
            used_limbs -= 1
        divisor, remainder = np.uint64(group_radix), np.uint64(0)  # Unsigned division is faster than signed.
        for n in range(used_limbs - 1, -1, -1):
            remainder = remainder << np.uint64(_LIMB_BITS) | np.uint64(index[n])
            index[n], remainder = remainder // divisor, remainder % divisor
        for k in range(group_start, group_stop):
            digits[k], remainder = remainder % np.uint64(radices[k]), remainder // np.uint64(radices[k])
        group_start = group_stop


@jit.compile_inlined
def add_offset(index: Limbs, offset: Limbs, sign: int) -> None:
    """Add `sign` × `offset` to `index` in place, where `sign` is 1 or −1."""
    carry = np.int64(0)
    for n in range(len(index)):
        carry += np.int64(index[n]) + sign * np.int64(offset[n])
        index[n], carry = carry & _LIMB_MASK, carry >> _LIMB_BITS


@jit.compile_inlined
def is_less_than(index: Limbs, other: Limbs) -> bool:
    """Return whether `index` is less than `other`, which has as many limbs."""
    n = len(index) - 1
    while n and index[n] == other[n]:
        n -= 1
    return bool(index[n] < other[n])


@jit.compile_strict
def _compose_indices(digits: Int64, radices: Int64, limbs: Limbs) -> None:
    for row in range(len(digits)):
        compose_index(digits[row], radices[row], limbs[row])


@jit.compile_strict
def _decompose_indices(limbs: Limbs, radices: Int64, digits: Int64) -> None:
    for row in range(len(digits)):
        decompose_index(limbs[row], radices[row], digits[row])


def pack_digits(digits: Int64, radices: Int64, bits: int) -> UInt8:
    """Return the codes of (rows, K) `digits`. `radices` is (K,) or (rows, K), with a product of at most 2^bits."""
    limbs = np.zeros((len(digits), count_limbs(bits)), np.uint32)
    _compose_indices(np.ascontiguousarray(digits, np.int64), np.broadcast_to(radices, digits.shape).copy(), limbs)
    return limbs_to_codes(limbs, bits)


def unpack_digits(codes: UInt8, radices: Int64, bits: int) -> Int64:
    """Return the (rows, K) digits that `pack_digits` packed."""
    digits = np.empty((len(codes), radices.shape[-1]), np.int64)
    _decompose_indices(codes_to_limbs(codes, bits), np.broadcast_to(radices, digits.shape).copy(), digits)
    return digits


def codes_to_bits(codes: UInt8, bits: int) -> UInt8:
    """Return the bits of each code as (rows, bits) zeros and ones, least significant first."""
    return np.unpackbits(codes, axis=1, count=bits, bitorder="little")


def bits_to_codes(bit_rows: UInt8) -> UInt8:
    """Return the codes whose bits are `bit_rows`. This is the inverse of `codes_to_bits`."""
    return np.packbits(bit_rows, axis=1, bitorder="little")


def join_codes(codes: UInt8, bits: int) -> bytes:
    """Concatenate codes of `bits` bits without padding between them, into ⌈rows × bits / 8⌉ bytes."""
    return np.packbits(codes_to_bits(codes, bits), bitorder="little").tobytes()


def split_codes(data: bytes, row_count: int, bits: int) -> UInt8:
    """Return the `row_count` codes that `join_codes` concatenated. The caller must check the size of `data`."""
    stream = np.unpackbits(np.frombuffer(data, np.uint8), count=row_count * bits, bitorder="little")
    return bits_to_codes(stream.reshape(row_count, bits))
