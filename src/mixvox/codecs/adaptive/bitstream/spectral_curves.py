"""Linear interpolation from values at `spec.KNOTS` to a value for each bin.

The networks describe smooth functions of frequency, such as the log step, by their values at the knots. The distances
between knots are powers of 2, so the interpolation is exact in float32.

Normative (bit-exact).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int16
from mixvox.codecs.adaptive.spec import BIN_COUNT, KNOT_COUNT, KNOTS
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating
from mixvox.kernels.integer_layers import Q8_ONE
from mixvox.kernels.simd import LANES, store_ramp

MAX_KNOT_VALUE = 32 * Q8_ONE - 1  # keeps the sum of a few curves within 16 bits

_INVERSE_KNOT_DISTANCES = tuple(f32(1 / distance) for distance in np.diff(KNOTS))


@compile_nonallocating
def interpolate_curve(knot_values: Int16, out: Float32) -> None:
    """Write BIN_COUNT values to `out`, from the first KNOT_COUNT of `knot_values` clamped to ±MAX_KNOT_VALUE."""
    right = f32(min(max(knot_values[0], -MAX_KNOT_VALUE), MAX_KNOT_VALUE))
    for n in range(KNOT_COUNT - 1):
        left, right = right, f32(min(max(knot_values[n + 1], -MAX_KNOT_VALUE), MAX_KNOT_VALUE))
        slope = (right - left) * _INVERSE_KNOT_DISTANCES[n]
        # This always stores LANES values. The next segment overwrites those that lie past the next knot.
        store_ramp(out, KNOTS[n], left, slope)
        if KNOTS[n + 1] - KNOTS[n] > LANES:
            store_ramp(out, KNOTS[n] + LANES, left + slope * f32(LANES), slope)


@compile_nonallocating
def interpolate_integer_curve(knot_values: Int16, scratch: Float32, out: Int16) -> None:
    """Write the result of `interpolate_curve` to `out`, rounded down. `scratch` has BIN_COUNT elements."""
    interpolate_curve(knot_values, scratch)
    for k in range(BIN_COUNT):
        out[k] = np.int32(np.floor(scratch[k]))


@compile_inlined
def compute_bin_positions(out: Int16) -> None:
    """Write each bin's frequency to `out`, on a scale from 0 to 1 in Q8 on which the knots are evenly spaced."""
    for n in range(KNOT_COUNT - 1):
        for k in range(KNOTS[n], KNOTS[n + 1]):
            out[k] = n * Q8_ONE // KNOT_COUNT + (k - KNOTS[n]) * Q8_ONE // KNOT_COUNT // (KNOTS[n + 1] - KNOTS[n])
