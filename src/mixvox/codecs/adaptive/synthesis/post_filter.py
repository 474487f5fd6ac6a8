"""The post-filter: a gain on each bin of the core band that brings the local power closer to a target.

Quantisation and noise filling both leave a band's power a few decibels from its correct value. An MDCT coefficient also
varies with the signal's phase, so the filter measures and scales the complex spectrum that the MDCT and MDST form.

Normative (within a tolerance).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int16
from mixvox.codecs.adaptive.bitstream.spectral_curves import interpolate_curve
from mixvox.codecs.adaptive.spec import BIN_COUNT, KNOT_COUNT
from mixvox.codecs.adaptive.synthesis.moving_averages import AVERAGE_SCRATCH_SHAPE, compute_moving_averages
from mixvox.codecs.adaptive.synthesis.network import (
    CONTRAST,
    CURVE_COUNT,
    NARROW_WEIGHT,
    TARGET_LEVEL,
    WIDE_WEIGHT,
    FrameChunk,
)
from mixvox.codecs.adaptive.synthesis.scaling import Q8_TO_FLOAT, compute_correction_weight
from mixvox.dsp import mdct
from mixvox.kernels.compiler.jit import compile_fastmath, compile_nonallocating
from mixvox.kernels.elementary import approximate_log2

_LOG_STEP_REDUCTION = CURVE_COUNT  # the row of `curves` that follows the synthesis network's
_POWER_FLOOR = f32(1e-6)  # in squared steps
_BASE_WEIGHT = f32(0.2)  # is added to the narrow and the wide weight curves


@compile_fastmath
def apply_post_filter(plan: mdct.MdctPlan, chunk: FrameChunk, steps: Float32, coefficients: Float32) -> Float32:
    """Filter the MDCT `coefficients` in place, and return the MDST coefficients of the remainder of the change.

    `coefficients` holds the frames of `chunk`, with one more frame before and after them that is not changed. `plan`
    is for the core band's bins that lie under the Nyquist frequency.
    """
    mdst = mdct.compute_mdct(plan, mdct.compute_imdct(plan, coefficients, is_mdst=False), is_mdst=True, stride=1)
    _apply_gains(chunk, steps, coefficients[1:-1], mdst)
    return mdst


@compile_fastmath
def _apply_gains(chunk: FrameChunk, steps: Float32, mdct_rows: Float32, mdst_rows: Float32) -> None:
    """Add half of the filter's change to `mdct_rows`, and replace `mdst_rows` with the other half.

    Either transform alone reconstructs the whole signal, which is why each carries half of the change.
    """
    bin_count = chunk.frames.bin_count
    curves, average_scratch = np.empty((CURVE_COUNT + 1, BIN_COUNT), f32), np.empty(AVERAGE_SCRATCH_SHAPE, f32)
    powers, gains = np.full(BIN_COUNT, _POWER_FLOOR), np.empty(BIN_COUNT, f32)
    for n in range(len(mdct_rows)):
        real, imaginary, frame_steps = mdct_rows[n], mdst_rows[n], steps[n]
        for curve in range(TARGET_LEVEL, CURVE_COUNT):
            interpolate_curve(chunk.network_outputs[n, curve * KNOT_COUNT :], curves[curve])
        for k in range(bin_count):
            inverse_step = f32(1) / frame_steps[k]
            real_steps, imaginary_steps = real[k] * inverse_step, imaginary[k] * inverse_step
            powers[k] = f32(0.5) * (real_steps * real_steps + imaginary_steps * imaginary_steps) + _POWER_FLOOR

        # The gain is a weighted sum of differences between log powers.
        narrow, wide = compute_moving_averages(powers, average_scratch)
        wide_errors = narrow  # each element is overwritten after its last use
        for k in range(bin_count):
            log_target = f32(4) * Q8_TO_FLOAT * curves[TARGET_LEVEL, k] - f32(4)
            log_narrow = approximate_log2(narrow[k])
            gain = (Q8_TO_FLOAT * curves[NARROW_WEIGHT, k] + _BASE_WEIGHT) * (log_target - log_narrow)
            gains[k] = gain + Q8_TO_FLOAT * curves[CONTRAST, k] * (approximate_log2(powers[k]) - log_narrow)
            wide_errors[k] = log_target - approximate_log2(wide[k])
        # Soft clipping, and division by the bin's own magnitude, limit the change to about one step.
        for k in range(bin_count):
            gain = f32(0.25) * (gains[k] + (Q8_TO_FLOAT * curves[WIDE_WEIGHT, k] + _BASE_WEIGHT) * wide_errors[k])
            gains[k] = f32(0.5) * gain / np.sqrt((f32(1) + gain * gain) * (f32(1) + powers[k]))

        log_step_reductions = chunk.frames.log_step_reductions[chunk.first_frame + n]
        if _is_any_positive(log_step_reductions):
            interpolate_curve(log_step_reductions, curves[_LOG_STEP_REDUCTION])
            for k in range(bin_count):
                gains[k] *= compute_correction_weight(curves[_LOG_STEP_REDUCTION, k])
        for k in range(bin_count):
            real[k], imaginary[k] = real[k] + gains[k] * real[k], gains[k] * imaginary[k]


@compile_nonallocating
def _is_any_positive(values: Int16) -> bool:
    has_positive = False
    for value in values:
        has_positive |= value > 0
    return has_positive
