"""Entropy-coded trellis-coded quantisation (TCQ) of one Gaussian vector.

Each value is reconstructed at a *point*, which is an integer number of steps. The state of Ungerboeck's 8-state code
determines whether the next point is even or odd, so only `index = point >> 1` is coded, and the parity of that index
selects the next state. At high rate, the best path is within 0.5 dB of the rate-distortion bound, whereas a scalar
quantiser is 1.5 dB from it. `search.trellis` finds that path.

A *relative variance* is a variance divided by the squared step.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Float64, Int64, UInt8
from mixvox.entropy.gaussian import BATCH_SIZE, BATCH_TYPE, decode_batch, decode_index, encode_batch
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating, compile_strict
from mixvox.kernels.elementary import LN2, compute_exp, compute_log
from mixvox.kernels.simd import allocate_stack_record

STATE_COUNT = 8
FEEDBACK_POLYNOMIAL, FORWARD_POLYNOMIAL = 0o13, 0o04  # These are the code's parity-check polynomials.
WATER_LEVEL = 0.232  # At this relative variance, reverse water-filling has the same rate as this quantiser.
# Below this relative variance, an odd point costs more than it gains. Such a dimension bypasses the trellis: its point
# is even, and the state does not change.
MIN_TRELLIS_VARIANCE = 0.55

# The relative variance of the points is the source's minus this offset, but at least this fraction of the source's.
_POINT_VARIANCE_OFFSET, _MIN_POINT_VARIANCE_FRACTION = 0.53, 0.3
_MIN_LOG_WATER_LEVEL, _MAX_LOG_WATER_LEVEL, _BISECTION_COUNT = -128.0, 64.0, 20


@compile_inlined
def _get_next_state(trellis_state: int, index: int) -> int:
    return (trellis_state ^ FEEDBACK_POLYNOMIAL * (trellis_state & 1) ^ FORWARD_POLYNOMIAL * (index & 1)) >> 1


@compile_inlined
def _compute_index_scale(relative_variance: float) -> float:
    """Return the standard deviation of the Gaussian under which an index is coded.

    It is less than the source's, because the points vary less than the source, and because integrating the Gaussian
    over each cell adds variance again.
    """
    point_variance = max(relative_variance - _POINT_VARIANCE_OFFSET, _MIN_POINT_VARIANCE_FRACTION * relative_variance)
    return float(np.sqrt(point_variance)) / 2


@compile_nonallocating
def write_points(coder_state: Int64, buffer: UInt8, points: Float64, variances: Float64, step: float) -> None:
    """Write one vector's `points`, which `search.trellis.quantize_rows` chose for the same `variances` and `step`."""
    inverse_step_squared, batch = 1 / (step * step), allocate_stack_record(BATCH_TYPE)
    for start in range(0, len(points), BATCH_SIZE):
        batch_points, batch_variances = points[start : start + BATCH_SIZE], variances[start : start + BATCH_SIZE]
        for n in range(len(batch_points)):
            point = int(batch_points[n])
            batch.indices[n], batch.means[n] = point >> 1, -0.5 * np.int32(point & 1)
        for n in range(len(batch_points)):
            batch.scales[n] = _compute_index_scale(batch_variances[n] * inverse_step_squared)
        encode_batch(coder_state, buffer, batch, len(batch_points))


@compile_strict
def read_values(coder_state: Int64, buffer: UInt8, values: Float64, variances: Float64, step: float) -> None:
    """Read the points that `write_points` wrote, and set `values` to those points times `step`."""
    trellis_state, inverse_step_squared = 0, 1 / (step * step)
    for k in range(len(values)):
        relative_variance = variances[k] * inverse_step_squared
        parity = trellis_state & 1 if relative_variance >= MIN_TRELLIS_VARIANCE else 0
        index = decode_index(coder_state, buffer, -0.5 * parity, _compute_index_scale(relative_variance))
        values[k] = (2.0 * index + parity) * step
        if relative_variance >= MIN_TRELLIS_VARIANCE:
            trellis_state = _get_next_state(trellis_state, index)


@compile_strict
def read_point_batch(coder_states: Int64, buffers: UInt8, relative_variances: Float64, points: Float64) -> None:
    """Read one vector's points from each of up to BATCH_SIZE streams, in lockstep so that the loops vectorise.

    `relative_variances` is (K, streams), and `points` is (streams, K).
    """
    stream_count, batch = min(len(points), BATCH_SIZE), allocate_stack_record(BATCH_TYPE)
    trellis_states, parities = np.zeros(stream_count, np.int64), np.empty(stream_count, np.int64)
    for k in range(len(relative_variances)):
        for n in range(stream_count):
            parities[n] = trellis_states[n] & (relative_variances[k, n] >= MIN_TRELLIS_VARIANCE)
            batch.means[n] = -0.5 * np.int32(parities[n])
            batch.scales[n] = _compute_index_scale(relative_variances[k, n])
        decode_batch(coder_states, buffers, batch)
        for n in range(stream_count):
            state, is_in_trellis = trellis_states[n], relative_variances[k, n] >= MIN_TRELLIS_VARIANCE
            trellis_states[n] = _get_next_state(state, batch.indices[n]) if is_in_trellis else state
        for n in range(stream_count):
            points[n, k] = 2.0 * batch.indices[n] + parities[n]


@compile_strict
def find_step_for_bits(variances: Float64, probabilities: Float64, bits: float) -> float:
    """Return the step at which a vector takes about `bits` bits on average.

    A vector has row m of the (M, K) `variances` with the probability `probabilities[m]`.
    """
    low, high = _MIN_LOG_WATER_LEVEL, _MAX_LOG_WATER_LEVEL
    for _ in range(_BISECTION_COUNT):
        middle, nats = (low + high) / 2, 0.0
        inverse_water_level = compute_exp(-middle)
        for m in range(len(variances)):
            for k in range(variances.shape[1]):
                # This is reverse water-filling, except for the 1: near the water level the encoder seldom spends bits.
                ratio = variances[m, k] * inverse_water_level - 1
                nats += probabilities[m] * compute_log(ratio) / 2 if ratio > 1 else 0.0
        low, high = (middle, high) if nats > max(bits, 0.0) * LN2 else (low, middle)
    return float(np.sqrt(compute_exp(high) / WATER_LEVEL))
