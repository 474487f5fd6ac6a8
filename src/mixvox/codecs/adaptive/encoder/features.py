"""The inputs of the analysis network, and the pitch search. Training computes its features with the same code.

The scales and offsets bring each input to a range of about ±1. Models are trained on them, so they cannot change
without retraining. Logarithms are to base 2.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Array, Float32, Int32
from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.bitstream.harmonics import compute_comb
from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_COUNT, GROUP_SIZE, KNOT_COUNT, MIN_LAG, TIME_FEATURE_COUNT
from mixvox.codecs.adaptive.synthesis.moving_averages import compute_moving_averages
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating
from mixvox.kernels.elementary import approximate_log2, clamp_float32, compute_sum

# The spectrum.
_POWER_FLOOR = f32(1e-7)
_KNOTS = np.array(spec.KNOTS)
_LOG_MAGNITUDE_SCALE = f32(0.3)
_LOG_BAND_POWER_SCALE = f32(0.15)

# The temporal envelopes. A frame's window has eight subframes of 5 ms, and each has the energy of four filters.
_SUBFRAME_LENGTH = BIN_COUNT // 4
_FILTER_COUNT = 4
_MAX_FILTER_ORDER = 4
_ENVELOPE_POWER_FLOOR = f32(1e-6)
_LOG_ENVELOPE_SCALE = f32(0.35)

# The pitch search correlates the fine structure of the log spectrum with a cosine comb for each lag.
_LAG_COUNT = 1 << spec.LAG_BITS
_PITCH_BIN_COUNT = 96  # up to 2.4 kHz
_PITCH_POWER_FLOOR = f32(2**-7)  # fainter harmonics are quantised to zero, so they must not affect the lag
_MAX_FINE_STRUCTURE = 2  # in log magnitude
_COMB_TAPER = np.linspace(1, 0.4, _PITCH_BIN_COUNT)[:, None]
_COMB_PHASES = np.pi * (np.arange(_PITCH_BIN_COUNT)[:, None] + 0.5) * (MIN_LAG + np.arange(_LAG_COUNT)) / BIN_COUNT
_COMBS = (np.cos(_COMB_PHASES) * _COMB_TAPER).astype(f32)
_BITS_SAVED_PER_SQUARED_CORRELATION = f32(0.016)  # an estimate for the coefficients' entropy model
# The estimated bits to code each lag delta from 1 − _LAG_COUNT up, beyond the bits of an unchanged lag.
_LAG_DELTAS = np.abs(np.arange(1 - _LAG_COUNT, _LAG_COUNT))
_LAG_DELTA_BITS = np.where(_LAG_DELTAS > spec.MAX_LAG_DELTA, 9, (_LAG_DELTAS > 0) * (1.5 + _LAG_DELTAS / 4)).astype(f32)
_SCORE_UNITS_PER_BIT = f32(256)
_HARMONICITY_SCALE = f32(1 / 1024)  # the comb is in Q8, so this leaves a factor of ¼


class Features(NamedTuple):
    """One row for each frame."""

    network_inputs: Float32  # band powers, bin magnitudes, temporal envelopes, group harmonicities, lag and lag delta
    log_magnitudes: Float32  # of each bin
    smoothed_log_magnitudes: Float32  # from the wide moving average of the power around each bin
    pitch_lags: Int32


def compute_features(
    mdct: Float32, mdst: Float32, samples: Float32, inverse_gains: Float32, is_slice_start: Array
) -> Features:
    """Return the features of core-band frames.

    `mdct` and `mdst` have shape (frames, BIN_COUNT), and `samples` are the (frames + 1) × BIN_COUNT samples that they
    cover. `inverse_gains` scale each frame to a reference level of 1. The previous lag is reset where
    `is_slice_start` is true.
    """
    frame_count = len(mdct)
    network_inputs = np.empty((frame_count, spec.FEATURE_COUNT), f32)
    log_magnitudes, smoothed_log_magnitudes = np.empty((2, frame_count, BIN_COUNT), f32)
    features = Features(network_inputs, log_magnitudes, smoothed_log_magnitudes, np.empty(frame_count, np.int32))
    _compute_frame_features(
        mdct, mdst, _compute_subframe_energies(samples), inverse_gains, is_slice_start, _COMBS, features
    )
    return features


@compile_fastmath
def _compute_subframe_energies(samples: Float32) -> Float32:
    """Return, for each subframe in turn, the energy of the samples and of their first, second and fourth differences.

    Each higher order emphasises a higher band. Subframe 0 has no earlier samples, so it starts 4 samples late.
    """
    energies = np.empty((len(samples) // _SUBFRAME_LENGTH, _FILTER_COUNT), f32)
    for n in range(len(energies)):
        x = samples[max(n * _SUBFRAME_LENGTH - _MAX_FILTER_ORDER, 0) :]
        order_0 = order_1 = order_2 = order_4 = f32(0)
        for i in range(_SUBFRAME_LENGTH):
            order_0 += x[i + 4] ** 2
            order_1 += (x[i + 4] - x[i + 3]) ** 2
            order_2 += (x[i + 4] - f32(2) * x[i + 3] + x[i + 2]) ** 2
            order_4 += (x[i + 4] + x[i] - f32(4) * (x[i + 3] + x[i + 1]) + f32(6) * x[i + 2]) ** 2
        energies[n, 0], energies[n, 1], energies[n, 2], energies[n, 3] = order_0, order_1, order_2, order_4
    return energies.ravel()


@compile_fastmath
def _compute_frame_features(
    mdct: Float32,
    mdst: Float32,
    subframe_energies: Float32,
    inverse_gains: Float32,
    is_slice_start: Array,
    combs: Float32,
    features: Features,
) -> None:
    """Write every field of `features`."""
    power, floored_log_magnitude = np.empty(BIN_COUNT, f32), np.empty(BIN_COUNT, f32)
    fine_structure, scratch = np.empty(BIN_COUNT, f32), np.empty((3, 2 * BIN_COUNT), f32)
    correlations, lag = np.empty(_LAG_COUNT, f32), spec.INITIAL_LAG
    for t in range(len(mdct)):
        band_inputs = features.network_inputs[t]
        bin_inputs = band_inputs[KNOT_COUNT:]
        envelope_inputs = bin_inputs[BIN_COUNT:]
        pitch_inputs = envelope_inputs[TIME_FEATURE_COUNT:]
        log_magnitude, smoothed_log_magnitude = features.log_magnitudes[t], features.smoothed_log_magnitudes[t]
        squared_gain = inverse_gains[t] * inverse_gains[t]

        for k in range(BIN_COUNT):
            power[k] = f32(0.5) * squared_gain * (mdct[t, k] ** 2 + mdst[t, k] ** 2) + _POWER_FLOOR
        _, smoothed_power = compute_moving_averages(power, scratch)
        for k in range(BIN_COUNT):
            log_power, smoothed_log_power = approximate_log2(power[k]), approximate_log2(smoothed_power[k])
            log_magnitude[k], smoothed_log_magnitude[k] = f32(0.5) * log_power, f32(0.5) * smoothed_log_power
        for k in range(BIN_COUNT):
            bin_inputs[k] = _LOG_MAGNITUDE_SCALE * log_magnitude[k] + f32(1)
        _compute_band_inputs(power, band_inputs)
        _compute_envelope_inputs(subframe_energies[t * TIME_FEATURE_COUNT // 2 :], squared_gain, envelope_inputs)

        for k in range(BIN_COUNT):
            floored_log_magnitude[k] = f32(0.5) * approximate_log2(power[k] + _PITCH_POWER_FLOOR)
        _, spectral_envelope = compute_moving_averages(floored_log_magnitude, scratch)
        for k in range(BIN_COUNT):
            deviation = floored_log_magnitude[k] - spectral_envelope[k]
            fine_structure[k] = clamp_float32(deviation, -_MAX_FINE_STRUCTURE, _MAX_FINE_STRUCTURE)
        previous_lag = spec.INITIAL_LAG if is_slice_start[t] else lag
        lag = _search_pitch_lag(fine_structure, previous_lag, combs, correlations)
        features.pitch_lags[t] = lag

        # A group's harmonicity is the correlation of its fine structure with the comb of the selected lag.
        for k in range(BIN_COUNT):
            fine_structure[k] *= f32(compute_comb(lag, k)) * _HARMONICITY_SCALE
        for group in range(GROUP_COUNT):
            pitch_inputs[group] = compute_sum(fine_structure[group * GROUP_SIZE : (group + 1) * GROUP_SIZE])
        # The lag and its delta are normalised as in `normalize_lag` and in `bitstream.coefficients`.
        pitch_inputs[GROUP_COUNT] = lag / 64 - 2
        pitch_inputs[GROUP_COUNT + 1] = min(abs(lag - previous_lag), 16) / 8


@compile_fastmath_nonallocating
def _compute_band_inputs(power: Float32, inputs: Float32) -> None:
    """Write KNOT_COUNT `inputs`: the log mean power between each pair of adjacent knots, and then of all bins."""
    total_energy = f32(0)
    for n in range(KNOT_COUNT - 1):
        band_energy = f32(0)
        for k in range(np.uint64(_KNOTS[n]), np.uint64(_KNOTS[n + 1])):
            band_energy += power[k]
        inputs[n] = band_energy / f32(_KNOTS[n + 1] - _KNOTS[n])
        total_energy += band_energy
    inputs[KNOT_COUNT - 1] = total_energy / f32(BIN_COUNT)
    for n in range(KNOT_COUNT):
        inputs[n] = _LOG_BAND_POWER_SCALE * approximate_log2(inputs[n]) + f32(1)


@compile_fastmath_nonallocating
def _compute_envelope_inputs(subframe_energies: Float32, squared_gain: np.float32, inputs: Float32) -> None:
    """Write each filter's log power in a window's eight subframes, minus its mean over the middle four."""
    for n in range(TIME_FEATURE_COUNT):
        power = subframe_energies[n] * squared_gain / f32(_SUBFRAME_LENGTH)
        inputs[n] = _LOG_ENVELOPE_SCALE * approximate_log2(power + _ENVELOPE_POWER_FLOOR)
    for i in range(_FILTER_COUNT):
        mean = (inputs[8 + i] + inputs[12 + i] + inputs[16 + i] + inputs[20 + i]) / f32(4)  # subframes 2 to 5
        for n in range(i, TIME_FEATURE_COUNT, _FILTER_COUNT):
            inputs[n] -= mean


@compile_fastmath_nonallocating
def _search_pitch_lag(fine_structure: Float32, previous_lag: int, combs: Float32, correlations: Float32) -> int:
    """Return the lag that maximises the estimated bits saved, minus the bits of coding the lag.

    If no lag has a net saving, the result is `previous_lag`. `correlations` is a scratch buffer of _LAG_COUNT values.
    """
    for n in range(_LAG_COUNT):
        correlations[n] = 0
    for k in range(0, _PITCH_BIN_COUNT, 4):
        x0, x1, x2, x3 = fine_structure[k], fine_structure[k + 1], fine_structure[k + 2], fine_structure[k + 3]
        for n in range(_LAG_COUNT):
            correlations[n] += x0 * combs[k, n] + x1 * combs[k + 1, n] + x2 * combs[k + 2, n] + x3 * combs[k + 3, n]
    lag_bits = _LAG_DELTA_BITS[_LAG_COUNT - 1 - (previous_lag - MIN_LAG) :]
    # Each key packs a score and its index into one integer, so that the argmax is a maximum, which is vectorised.
    best_key = np.int32(-(1 << 30))
    for n in range(_LAG_COUNT):
        saved_bits = _BITS_SAVED_PER_SQUARED_CORRELATION * max(correlations[n], f32(0)) ** 2 - lag_bits[n]
        score = np.int32(saved_bits * _SCORE_UNITS_PER_BIT)
        best_key = max(best_key, np.int32(score * np.int32(_LAG_COUNT) + np.int32(n)))
    return MIN_LAG + int(best_key) % _LAG_COUNT
