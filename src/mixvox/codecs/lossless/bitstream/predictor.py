"""Prediction by weighted recursive least squares (RLS), in one loop that both writes and reads a channel's integers.

Each past sample is weighted by the inverse variance of the errors around it, which makes the fit maximum-likelihood.
Textbook RLS forgets by scaling up its whole matrix at each sample. This scales down the noise variance instead.

Normative (bit-exact).
"""

import math

import numpy as np

from mixvox.arrays import Float64, Int64, UInt8
from mixvox.codecs.lossless.bitstream.distribution import MAX_MAGNITUDE, code_integer
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating
from mixvox.kernels.least_squares import ORDER, compute_dot, downdate_and_multiply, scale_and_accumulate
from mixvox.kernels.simd import allocate_stack_record

MAX_FRAME_COUNT = 1 << 16  # so the noise gain stays above 1e-179, and nothing underflows
REFERENCE_LAGS = range(4, -4, -1)  # the reference channel is complete, so its later samples are inputs too

_FORGETTING_FACTOR = 1 - 1 / 160  # speech changes with each phoneme, so the memory is short
_FAST_RATE, _SLOW_RATE = 1 / 8, 1 / 64  # of two moving averages of the error's magnitude
_FAST_SHARE = 5 / 8  # of the scale
_MIN_SCALE = 1 / 32  # at which digital silence takes about 0.0003 bits per sample
_MIN_NOISE_SCALE = 1 / 4  # so that a run of exact predictions does not outweigh all other samples
_REFERENCE_INPUT_COUNT, _FIRST_REFERENCE_OFFSET = len(REFERENCE_LAGS), ORDER - REFERENCE_LAGS[0]
_VECTOR = np.float64, (ORDER,)
_STATE = np.dtype(
    [("covariance", np.float64, (ORDER, ORDER)), ("gain", *_VECTOR), ("weights", *_VECTOR), ("inputs", *_VECTOR)]
)


def code_integers(
    is_reading: bool,
    state: Int64,
    buffer: UInt8,
    integers: Float64,
    reference: Float64 | None,
    levels: Float64,
    initial_scale: float,
) -> bool:
    """Write `integers`, or read into them. `reference` has those of another channel, and `levels` any G.711 values.

    Return False if an integer that was read exceeds MAX_MAGNITUDE.
    """
    padding = np.zeros(ORDER)
    history = np.concatenate([padding, integers])
    # Without a reference, its inputs are the channel's own oldest ones.
    side_inputs = history if reference is None else np.concatenate([padding, reference, padding])
    side_inputs = side_inputs[0 if reference is None else _FIRST_REFERENCE_OFFSET :]
    is_valid = _code_history(is_reading, state, buffer, history, side_inputs, levels, initial_scale)
    integers[:] = history[ORDER:]
    return is_valid


@compile_nonallocating
def _code_history(
    is_reading: bool,
    state: Int64,
    buffer: UInt8,
    history: Float64,
    side_inputs: Float64,
    levels: Float64,
    initial_scale: float,
) -> bool:
    rls = allocate_stack_record(_STATE)
    for index in range(ORDER):
        rls.weights[index] = 0
    noise_gain, fast_average, slow_average = 1.0, initial_scale, initial_scale
    _reset_covariance(rls.covariance, rls.gain, noise_gain)
    for frame in range(len(history) - ORDER):
        for index in range(ORDER):
            source = side_inputs if index < _REFERENCE_INPUT_COUNT else history
            rls.inputs[index] = source[np.uint64(frame + index)]
        prediction = compute_dot(rls.weights, rls.inputs)
        prediction = prediction if abs(prediction) <= MAX_MAGNITUDE else 0.0
        scale = _FAST_SHARE * fast_average + (1 - _FAST_SHARE) * slow_average
        value = code_integer(is_reading, state, buffer, levels, prediction, scale, int(history[ORDER + frame]))
        if abs(value) > MAX_MAGNITUDE:
            return False
        history[ORDER + frame] = value

        error = value - prediction
        magnitude = abs(error) + _MIN_SCALE
        fast_average += _FAST_RATE * (magnitude - fast_average)
        slow_average += _SLOW_RATE * (magnitude - slow_average)
        # This also completes the previous sample's update of the covariance.
        downdate_and_multiply(rls.covariance, rls.gain, rls.inputs)
        prediction_variance = compute_dot(rls.gain, rls.inputs)
        if not prediction_variance >= 0:  # rounding has made the covariance indefinite, as a pure tone does
            _reset_covariance(rls.covariance, rls.gain, noise_gain)
            continue
        if prediction_variance > 0:  # nothing is forgotten during digital silence
            noise_gain *= _FORGETTING_FACTOR
        noise_scale = (fast_average + slow_average) / 2 + _MIN_NOISE_SCALE
        precision = 1 / (prediction_variance + noise_gain * (noise_scale * noise_scale))
        scale_and_accumulate(rls.gain, rls.weights, math.sqrt(precision), error * precision)
    return True


@compile_inlined
def _reset_covariance(covariance: Float64, gain: Float64, variance: float) -> None:
    for row in range(ORDER):
        gain[row] = 0
        for column in range(ORDER):
            covariance[row, column] = variance if row == column else 0
