"""Entropy coding of small integers under an adaptive binary model, which needs no stored probabilities.

An integer is binarised as in an Exp-Golomb code. Each binary decision has its own context, which counts the zeros and
ones that it has coded so far. A value that recurs therefore soon costs almost no bits, whatever its magnitude.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Int16, Int64, UInt8
from mixvox.entropy import range_coder
from mixvox.entropy.range_coder import TOTAL_FREQUENCY
from mixvox.kernels.compiler.jit import compile_nonallocating

_MAX_SUFFIX_BITS = 10  # The suffix is the bits of a code number after its leading 1.
MAX_MAGNITUDE = (1 << _MAX_SUFFIX_BITS) - 1
MAX_BYTES_PER_VALUE = 32  # The worst case is 20 decisions of up to 11 bits each.
_MAX_TOTAL_COUNT = 1024  # A context's counts are halved at this total, so that it tracks changing statistics.


def create_models(model_count: int) -> Int16:
    """Return the initial counts of `model_count` independent models, with shape (models, contexts, 2)."""
    return np.zeros((model_count, 2 << _MAX_SUFFIX_BITS, 2), np.int16)


@compile_nonallocating
def code_value(is_reading: bool, state: Int64, buffer: UInt8, model: Int16, value: int) -> int:
    """Write a `value` within ±MAX_MAGNITUDE, or read one, and return it. `model` is updated in place."""
    code_number = 2 * value if value > 0 else 1 - 2 * value  # This maps 0, 1, −1, 2, … to 1, 2, 3, 4, …

    # The length of the suffix is coded in unary, in the contexts 1, 2, 4, …
    suffix_bits = 0
    while suffix_bits < _MAX_SUFFIX_BITS:
        if not _code_bit(is_reading, state, buffer, model[1 << suffix_bits], code_number >> suffix_bits > 1):
            break
        suffix_bits += 1

    # The suffixes of each length form a binary tree, whose contexts lie between those powers of two.
    node = 1
    for bit_index in range(suffix_bits - 1, -1, -1):
        bit = code_number >> bit_index & 1 == 1
        node = 2 * node + _code_bit(is_reading, state, buffer, model[(1 << suffix_bits) + node], bit)
    return -(node >> 1) if node & 1 else node >> 1  # The leaf is the code number.


@compile_nonallocating
def _code_bit(is_reading: bool, state: Int64, buffer: UInt8, counts: Int16, bit: bool) -> bool:
    """Write or read one decision under a context's `counts` of zeros and ones, update them, and return the decision."""
    # This is the Krichevsky-Trofimov estimator.
    zero_frequency = TOTAL_FREQUENCY * (2 * counts[0] + 1) // (2 * (counts[0] + counts[1]) + 2)
    if is_reading:
        bit = not range_coder.is_target_below(state, zero_frequency)
    start, stop = (zero_frequency, TOTAL_FREQUENCY) if bit else (0, zero_frequency)
    if is_reading:
        range_coder.consume_interval(state, buffer, start, stop)
    else:
        range_coder.encode_interval(state, buffer, start, stop)
    counts[int(bit)] += 1
    if counts[0] + counts[1] >= _MAX_TOTAL_COUNT:
        counts[0], counts[1] = counts[0] >> 1, counts[1] >> 1
    return bit
