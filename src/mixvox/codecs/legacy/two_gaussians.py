"""Range decoding of integers, each under its own mixture of two Gaussians that share a mean.

Normative (bit-exact).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int64, UInt8
from mixvox.entropy import range_coder
from mixvox.entropy.gaussian import ENTRIES_PER_SIGMA, TABLE_CENTRE, TABLE_RADIUS_SIGMAS, evaluate_normal_cdf
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating
from mixvox.kernels.elementary import approximate_exp2, clamp_float32, soft_clip

# The rows of an array of mixtures.
PARAMETER_COUNT = 4
MEAN, LOG_SCALE, LOG_SCALE_OFFSET, WEIGHT = range(PARAMETER_COUNT)

MAX_VALUE = 2.0**40

_MIN_LOG_SCALE, _MAX_LOG_SCALE = -5, 24
_MAX_WEIGHT_PARAMETER = 100
_MIN_SYMBOL_FREQUENCY = 16  # every symbol has this frequency in addition to its share of the probability
_ESCAPE_START = range_coder.TOTAL_FREQUENCY - 256
# A value's low bits are bypass bits, as many as bring the two standard deviations under these limits.
_MAX_WIDE_SCALE, _MAX_NARROW_SCALE = 42, 8

# For each Gaussian, the slope and offset that map a symbol's lower edge to a position in the table of Φ, and then the
# weight of the first Gaussian.
type _CdfParameters = tuple[float, float, float, float, float]


@compile_nonallocating
def decode_values(state: Int64, buffer: UInt8, values: Float32, mixtures: Float32) -> None:
    """Read an integer into each element of `values`.

    `mixtures` has a row for each parameter and a column for each value. All rows but the means are overwritten. The
    standard deviations are 2^(LOG_SCALE ∓ (LOG_SCALE_OFFSET + ½)), and the first Gaussian has the weight
    (1 + soft_clip(WEIGHT)) / 2.
    """
    means, weights = mixtures[MEAN], mixtures[WEIGHT]
    log_scales = first_inverse_scales = mixtures[LOG_SCALE]
    offsets = second_inverse_scales = mixtures[LOG_SCALE_OFFSET]
    for n in range(len(means)):
        log_scale, offset = log_scales[n], offsets[n] + f32(0.5)
        means[n] = clamp_float32(means[n], -MAX_VALUE, MAX_VALUE)
        first_inverse_scales[n] = approximate_exp2(-clamp_float32(log_scale - offset, _MIN_LOG_SCALE, _MAX_LOG_SCALE))
        second_inverse_scales[n] = approximate_exp2(-clamp_float32(log_scale + offset, _MIN_LOG_SCALE, _MAX_LOG_SCALE))
        weight_parameter = clamp_float32(weights[n], -_MAX_WEIGHT_PARAMETER, _MAX_WEIGHT_PARAMETER)
        weights[n] = f32(0.5) + f32(0.5) * soft_clip(weight_parameter)

    for n in range(len(values)):
        # Each symbol stands for 2^bypass_bits consecutive values, and symbol 0 is centred on the rounded mean.
        rounded_mean = np.rint(means[n])
        first_inverse, second_inverse = np.float64(first_inverse_scales[n]), np.float64(second_inverse_scales[n])
        bypass_bits, symbols_per_value = 0, 1.0
        while (
            min(first_inverse, second_inverse) * _MAX_WIDE_SCALE < 1
            or max(first_inverse, second_inverse) * _MAX_NARROW_SCALE < 1
        ):
            bypass_bits, symbols_per_value = bypass_bits + 1, symbols_per_value / 2
            first_inverse, second_inverse = 2 * first_inverse, 2 * second_inverse
        half_symbol = 1 << bypass_bits >> 1
        mean_position = (np.float64(means[n] - rounded_mean) + half_symbol + 0.5) * symbols_per_value
        max_symbol = int(TABLE_RADIUS_SIGMAS / min(first_inverse, second_inverse)) + 2
        first_slope, second_slope = ENTRIES_PER_SIGMA * first_inverse, ENTRIES_PER_SIGMA * second_inverse
        first_offset = TABLE_CENTRE - mean_position * first_slope
        second_offset = TABLE_CENTRE - mean_position * second_slope
        cdf = first_slope, first_offset, second_slope, second_offset, np.float64(weights[n])

        symbol = _decode_symbol(state, buffer, max_symbol, cdf)
        low_bits = range_coder.decode_bypass_bits(state, buffer, bypass_bits) if bypass_bits else 0
        value = int(rounded_mean) - half_symbol + (symbol << bypass_bits) + low_bits
        values[n] = clamp_float32(f32(value), -MAX_VALUE, MAX_VALUE)


@compile_inlined
def _decode_symbol(state: Int64, buffer: UInt8, max_symbol: int, cdf: _CdfParameters) -> int:
    """Read a symbol by searching outwards from 0. One whose magnitude exceeds `max_symbol` follows an escape."""
    if not range_coder.is_target_below(state, _ESCAPE_START):
        range_coder.consume_interval(state, buffer, _ESCAPE_START, range_coder.TOTAL_FREQUENCY)
        excess = range_coder.decode_escape(state, buffer)
        return ((excess >> 1) + max_symbol + 1) * (1 - 2 * (excess & 1))

    symbol, start, stop = 0, _compute_interval_start(0, max_symbol, cdf), _compute_interval_start(1, max_symbol, cdf)
    while range_coder.is_target_below(state, start) and symbol > -max_symbol:
        symbol, start, stop = symbol - 1, _compute_interval_start(symbol - 1, max_symbol, cdf), start
    while not range_coder.is_target_below(state, stop) and symbol < max_symbol:
        symbol, start, stop = symbol + 1, stop, _compute_interval_start(symbol + 2, max_symbol, cdf)
    range_coder.consume_interval(state, buffer, start, stop)
    return symbol


@compile_inlined
def _compute_interval_start(symbol: int, max_symbol: int, cdf: _CdfParameters) -> int:
    """Return the cumulative frequency of the symbols from −`max_symbol` up to, but excluding, `symbol`."""
    first_slope, first_offset, second_slope, second_offset, weight = cdf
    probability = weight * evaluate_normal_cdf(symbol * first_slope + first_offset)
    probability += (1 - weight) * evaluate_normal_cdf(symbol * second_slope + second_offset)
    shared_frequency = _ESCAPE_START - (2 * max_symbol + 1) * _MIN_SYMBOL_FREQUENCY
    return int(probability * shared_frequency) + (symbol + max_symbol) * _MIN_SYMBOL_FREQUENCY
