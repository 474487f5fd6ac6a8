"""Noise filling: a substitute for each coefficient of the core band whose index is 0.

The substitute is a mix of the harmonic excitation and of spectral noise, in the proportion that the voicing curve sets.

Normative (within a tolerance).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int16
from mixvox.codecs.adaptive.bitstream.harmonics import compute_comb
from mixvox.codecs.adaptive.bitstream.spectral_curves import interpolate_curve
from mixvox.codecs.adaptive.spec import BIN_COUNT, KNOT_COUNT
from mixvox.codecs.adaptive.synthesis.moving_averages import AVERAGE_SCRATCH_SHAPE, compute_moving_averages
from mixvox.codecs.adaptive.synthesis.network import NOISE_COMB_STRENGTH, NOISE_LEVEL, VOICING, FrameChunk
from mixvox.codecs.adaptive.synthesis.random_signs import generate_random_sign
from mixvox.codecs.adaptive.synthesis.refinement import RefinedFrames
from mixvox.codecs.adaptive.synthesis.scaling import Q8_TO_FLOAT
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating
from mixvox.kernels.elementary import approximate_exp2, clamp_float32

_CURVES = NOISE_LEVEL, NOISE_COMB_STRENGTH, VOICING

# The noise's RMS, in steps, is _MAX_NOISE_RMS × soft_clip(level). These constants define the logarithm of the level.
_MAX_NOISE_RMS = f32(0.7)
_LOG_LEVEL_OFFSET = f32(2)
_MIN_LOG_LEVEL, _MAX_LOG_LEVEL = -14, 4

_EXCITATION_POWER_FLOOR = f32(1e-9)


@compile_fastmath
def apply_noise_filling(chunk: FrameChunk, refined: RefinedFrames, excitation: Float32, out: Float32) -> None:
    """Write the core band's coefficients to `out`, with one row for each frame of `chunk`, and zero the other bins.

    `excitation` is whitened in place, so that the synthesis network's curves alone set the noise's spectral envelope.
    """
    frames = chunk.frames
    curves, average_scratch = np.empty((len(_CURVES), BIN_COUNT), f32), np.empty(AVERAGE_SCRATCH_SHAPE, f32)
    rows = np.empty((4, BIN_COUNT), f32)
    levels, unvoiced, excitation_gains, powers = rows[0], rows[1], rows[2], rows[3]
    for n in range(len(out)):
        t = chunk.first_frame + n
        indices, values, steps = frames.indices[t], refined.values[n], refined.steps[n]
        for curve in _CURVES:
            interpolate_curve(chunk.network_outputs[n, curve * KNOT_COUNT :], curves[curve])
        _compute_noise_levels(curves, frames.pitch_lags[t], refined.noise_residuals[n], levels[: frames.bin_count])

        # One square root serves both to soft-clip the level and to give the mix unit power.
        for k in range(frames.bin_count):
            voicing = f32(2) * Q8_TO_FLOAT * curves[VOICING, k] + f32(1)
            gain = _MAX_NOISE_RMS * levels[k] / np.sqrt((f32(1) + levels[k] * levels[k]) * (f32(1) + voicing * voicing))
            gain = f32(0) if indices[k] else gain
            unvoiced[k] = (values[k] + gain * generate_random_sign(chunk.seed, t, BIN_COUNT + k)) * steps[k]
            excitation_gains[k] = gain * voicing * steps[k]

        spectrum, coefficients = excitation[n], out[n]
        for k in range(len(coefficients)):
            coefficients[k] = 0
        for k in range(BIN_COUNT):
            powers[k] = spectrum[k] * spectrum[k]
        _, envelope = compute_moving_averages(powers, average_scratch)
        for k in range(frames.bin_count):
            spectrum[k] /= np.sqrt(envelope[k] + _EXCITATION_POWER_FLOOR)
            coefficients[k] = unvoiced[k] + excitation_gains[k] * spectrum[k]


@compile_fastmath_nonallocating
def _compute_noise_levels(curves: Float32, lag: int, residuals: Int16, out: Float32) -> None:
    """Write each bin's noise level to `out`: a smooth curve, a comb at the harmonics of `lag`, and `residuals`."""
    for k in range(len(out)):
        comb_term = curves[NOISE_COMB_STRENGTH, k] * f32(compute_comb(lag, k)) * Q8_TO_FLOAT
        log_level = (f32(2) * curves[NOISE_LEVEL, k] + comb_term + f32(residuals[k])) * Q8_TO_FLOAT - _LOG_LEVEL_OFFSET
        out[k] = approximate_exp2(clamp_float32(log_level, _MIN_LOG_LEVEL, _MAX_LOG_LEVEL))
