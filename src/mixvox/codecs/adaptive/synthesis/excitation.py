"""The harmonic excitation, which keeps voiced speech voiced where its coefficients are not coded.

Rectifying the decoded source band gives pulses at its pitch, whose harmonics extend over the whole core band. They
are mixed with time-domain noise. Both have a gain that varies within the frame, so a burst or an onset can be shorter
than the MDCT's window.

Normative (within a tolerance).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.spec import BIN_COUNT, GAIN_KNOT_COUNT
from mixvox.codecs.adaptive.synthesis.network import TEMPORAL_GAINS_OFFSET, FrameChunk
from mixvox.codecs.adaptive.synthesis.random_signs import generate_random_sign
from mixvox.codecs.adaptive.synthesis.scaling import MAX_LOG_GAIN, Q8_TO_FLOAT
from mixvox.dsp import mdct
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating
from mixvox.kernels.elementary import approximate_exp2, clamp_float32
from mixvox.kernels.simd import LANES, store_ramp

_HOP = BIN_COUNT  # the excitation is always generated at `spec.SAMPLE_RATE`
_GAIN_KNOT_DISTANCE = 2 * _HOP // (GAIN_KNOT_COUNT - 1)  # in samples
_NOISE_AMPLITUDE = f32(0.25)  # relative to pulses of unit power
_PULSE_POWER_FLOOR = f32(1e-6)


@compile_fastmath
def compute_excitation(plan: mdct.MdctPlan, chunk: FrameChunk, source: Float32) -> Float32:
    """Return the excitation's MDCT, with a row of BIN_COUNT for each frame of `chunk`.

    `source` holds the source band's spectrum for those frames, with one more frame before and after them.
    """
    windows = _generate_windows(chunk, mdct.compute_imdct(plan, source, is_mdst=False))
    return mdct.compute_mdct(plan, windows, is_mdst=False, stride=2)


@compile_fastmath
def _generate_windows(chunk: FrameChunk, source_hops: Float32) -> Float32:
    """Return the excitation's samples. Rows 2n and 2n + 1 are the two hops of frame n's window.

    Consecutive frames share a hop of `source_hops` but apply different gains to it.
    """
    windows = np.empty((2 * len(chunk.network_outputs), _HOP), f32)
    pulses, noise = np.zeros((2, _HOP), f32), np.empty((2, _HOP), f32)  # ring buffers for the latest two hops
    gain_knots, gains = np.empty(2 * GAIN_KNOT_COUNT, f32), np.empty((2, 2 * _HOP), f32)
    energy, previous_energy = f32(0), f32(0)
    for hop_index in range(len(source_hops)):
        samples, new_pulses = source_hops[hop_index], pulses[hop_index % 2]
        energy, previous_energy = f32(0), energy
        for i in range(_HOP - 1):
            new_pulses[i + 1] = pulse = abs(samples[i + 1]) - abs(samples[i])
            energy += pulse * pulse
        for i in range(_HOP):
            sign = generate_random_sign(chunk.seed, chunk.first_frame + hop_index - 1, i)
            noise[hop_index % 2, i] = _NOISE_AMPLITUDE * sign
        if not hop_index:
            continue

        # This hop completes the window of frame n. The first pulse of a window is defined as 0.
        n = hop_index - 1
        pulses[n % 2, 0], new_pulses[0] = 0, abs(samples[0]) - abs(source_hops[n, _HOP - 1])
        for knot in range(2 * GAIN_KNOT_COUNT):
            log_gain = f32(2) * Q8_TO_FLOAT * f32(chunk.network_outputs[n, TEMPORAL_GAINS_OFFSET + knot])
            gain_knots[knot] = approximate_exp2(clamp_float32(log_gain, -MAX_LOG_GAIN, MAX_LOG_GAIN))
        pulse_power = (previous_energy + energy + new_pulses[0] * new_pulses[0]) / f32(2 * _HOP)
        _interpolate_gain(gain_knots, f32(1) / np.sqrt(pulse_power + _PULSE_POWER_FLOOR), gains[0])
        _interpolate_gain(gain_knots[GAIN_KNOT_COUNT:], f32(1), gains[1])
        for half in range(2):
            hop_pulses, hop_noise, out = pulses[(n + half) % 2], noise[(n + half) % 2], windows[2 * n + half]
            pulse_gains, noise_gains = gains[0, half * _HOP :], gains[1, half * _HOP :]
            for i in range(_HOP):
                out[i] = pulse_gains[i] * hop_pulses[i] + noise_gains[i] * hop_noise[i]
    return windows


@compile_fastmath_nonallocating
def _interpolate_gain(knot_values: Float32, scale: np.float32, out: Float32) -> None:
    """Write a gain for each sample of a window to `out`, by interpolating `scale` × `knot_values` linearly."""
    for knot in range(GAIN_KNOT_COUNT - 1):
        start = scale * knot_values[knot]
        slope = scale * (knot_values[knot + 1] - knot_values[knot]) * f32(1 / _GAIN_KNOT_DISTANCE)
        for offset in range(0, _GAIN_KNOT_DISTANCE, LANES):
            store_ramp(out, knot * _GAIN_KNOT_DISTANCE + offset, start + f32(offset) * slope, slope)
