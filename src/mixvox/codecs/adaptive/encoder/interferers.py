"""The reference level of each hop, in a block where a tone, beep, sweep or burst may be louder than the speech.

Such an *interferer* would set the level, and the speech would be coded as if it were faint. So the interferers are
removed, the remainder is measured alone, and each interferer gets its own level. An interferer is detected by its
envelope, which is more regular or briefer than that of a syllable. All ratios are of powers.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Array, Float32, Float64
from mixvox.codecs.adaptive.encoder.reference_level import Levels, compute_active_mean, measure_segment_levels
from mixvox.codecs.adaptive.encoder.segments import (
    POWER_EPSILON,
    SEGMENTS_PER_SECOND,
    apply_opening,
    compute_segment_powers,
    find_runs,
)
from mixvox.codecs.adaptive.encoder.tones import has_only_tones, remove_tones
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating
from mixvox.kernels.elementary import compute_sum


class _Flatness(NamedTuple):
    """A sequence is flat where `hop_count` consecutive values are within `max_ratio` of one another."""

    hop_count: int
    max_ratio: float


_BEEP_FLATNESS = _Flatness(5, 1.15)
_BEAT_FLATNESS = _Flatness(25, 2.0)  # for two tones that beat, or for noise
_DECAY_FLATNESS = _Flatness(12, 1.15)  # for the ratio between consecutive hops, which is constant in a chime

_MAX_BURST_HOPS = 7  # a burst is shorter than this
_MIN_BURST_RATIO = 30  # a burst is 15 dB above the sound on both sides of it

_MIN_ENERGY_FRACTION = 0.5  # interferers with less of the block's energy raise the level by under 3 dB
_MIN_INTERFERER_RATIO = 6  # to the sustained power of the remainder. Noise under speech is flat too, but is not louder
_PARTIAL_HOP_RATIO = 10  # a hop this far below its interferer's mean contains only the start or the end of it

# Speech rises this far above its minimum for this long, and a background does not.
_MIN_MODULATION_RATIO = 5
_MIN_MODULATION_SEGMENTS = 2

_ADJACENT_SPEECH_RANGE = 1e10  # further below an interferer, the remainder contains only rounding error
_SIMULTANEOUS_SPEECH_RANGE = 1e7  # further below a tone, the notch filter's output contains only the tone's leakage
_MIN_TONE_HOPS = 25  # a shorter tone is not searched for simultaneous speech
_NOTCH_RINGING_HOPS = 3  # the notch filter rings for this long at each end


def measure_hop_levels(samples: Float32, mdct: Float32, sample_rate: int, hop: int) -> tuple[Levels, Array]:
    """Return the levels of each `hop` samples, and whether each hop contains an interferer.

    `mdct` is the transform of `samples`.
    """
    means, variances = _compute_hop_moments(samples, hop)
    dc_offset = np.sort(means)[len(means) // 2]
    powers = variances + np.square(means - dc_offset)
    is_flat, is_regular = _classify_envelope(powers)
    levels, is_interferer = _measure_around_interferers(samples, powers, is_regular, sample_rate, hop)
    for start, stop in find_runs(is_flat & ~levels.is_inactive, _MIN_TONE_HOPS):
        if has_only_tones(tone_mdct := mdct[start + 1 : stop]):
            min_power = powers[start:stop].max() / _SIMULTANEOUS_SPEECH_RANGE
            speech_rms = _measure_under_tones(samples[start * hop : stop * hop], tone_mdct, min_power, sample_rate, hop)
            levels.reference_rms[start:stop] = np.minimum(levels.reference_rms[start:stop], speech_rms)
    return levels, is_interferer


def _measure_around_interferers(
    samples: Float32, powers: Float64, is_regular: Array, sample_rate: int, hop: int
) -> tuple[Levels, Array]:
    """Return the result of `measure_hop_levels`, except that speech under a tone is not considered.

    The remainder is measured recursively, because it may contain fainter interferers and the ends of these ones.
    """
    is_interferer = _detect_interferers(powers, is_regular)
    if is_interferer.any():
        is_remainder = ~is_interferer
        remainder = samples[is_remainder.repeat(hop)[: len(samples)]]
        if _is_modulated(remainder, sample_rate, powers.max() / _ADJACENT_SPEECH_RANGE):
            levels = _create_interferer_levels(powers, is_interferer)
            remainder_levels, is_interferer[is_remainder] = _measure_around_interferers(
                remainder, powers[is_remainder], is_regular[is_remainder], sample_rate, hop
            )
            for values, remainder_values in zip(levels, remainder_levels, strict=True):
                values[is_remainder] = remainder_values
            return levels, is_interferer
    return _measure_speech_levels(samples, sample_rate, hop), np.zeros_like(is_interferer)


def _measure_under_tones(samples: Float32, mdct: Float32, min_power: float, sample_rate: int, hop: int) -> Float64:
    """Return each hop's reference RMS without the tones of `mdct`, or infinity where only a background remains."""
    ringing_length = _NOTCH_RINGING_HOPS * hop
    remainder = remove_tones(samples, mdct, hop, ringing_length)[ringing_length:-ringing_length]
    if not _is_modulated(remainder, sample_rate, min_power):
        return np.array(np.inf)
    levels = _measure_speech_levels(remainder, sample_rate, hop)
    return np.pad(np.where(levels.is_inactive, np.inf, levels.reference_rms), _NOTCH_RINGING_HOPS, "edge")


def _measure_speech_levels(samples: Float32, sample_rate: int, hop: int) -> Levels:
    """Return each hop's levels, for `samples` without interferers.

    A hop takes the higher level of the two segments that it may overlap. It is inactive or hum only if both are.
    """
    reference_rms, is_inactive, noise_rms, is_hum = measure_segment_levels(samples, sample_rate)
    hop_starts, segment_length = np.arange(0, len(samples), hop), sample_rate // SEGMENTS_PER_SECOND
    first = hop_starts // segment_length
    last = np.minimum((hop_starts + hop - 1) // segment_length, len(reference_rms) - 1)
    return Levels(
        reference_rms=np.maximum(reference_rms[first], reference_rms[last]),
        is_inactive=is_inactive[first] & is_inactive[last],
        noise_rms=noise_rms[first],
        is_hum=is_hum[first] & is_hum[last],
    )


@compile_fastmath
def _compute_hop_moments(samples: Float32, hop: int) -> tuple[Float64, Float64]:
    """Return the mean and the variance of each `hop` samples."""
    hop_count = (len(samples) + hop - 1) // hop
    means, variances = np.empty(hop_count), np.empty(hop_count)
    for t in range(hop_count):
        hop_samples = samples[t * hop : (t + 1) * hop]
        mean, energy = compute_sum(hop_samples) / f32(len(hop_samples)), f32(0)
        for n in range(len(hop_samples)):
            energy += (hop_samples[n] - mean) ** 2
        means[t], variances[t] = mean, energy / hop + POWER_EPSILON
    return means, variances


@compile_fastmath
def _classify_envelope(powers: Float64) -> tuple[Array, Array]:
    """Return whether the envelope is flat at each hop, and whether it is *regular*: flat or exponential."""
    is_flat, is_regular = np.zeros(len(powers), np.bool_), np.zeros(len(powers), np.bool_)
    ratios = np.ones(len(powers))
    for t in range(1, len(powers)):
        ratios[t] = powers[t] / powers[t - 1]
    _mark_flat_runs(powers, _BEEP_FLATNESS, is_flat)
    _mark_flat_runs(powers, _BEAT_FLATNESS, is_flat)
    _mark_flat_runs(ratios, _DECAY_FLATNESS, is_regular)
    for t in range(len(powers)):
        is_regular[t] |= is_flat[t]
    return is_flat, is_regular


@compile_fastmath_nonallocating
def _mark_flat_runs(values: Float64, flatness: _Flatness, is_flat: Array) -> None:
    """Set `is_flat` wherever `values` satisfy `flatness`, and leave its other elements unchanged."""
    for start in range(len(values) - flatness.hop_count + 1):
        minimum = maximum = values[start]
        stop = start
        while stop < start + flatness.hop_count and maximum < flatness.max_ratio * minimum:
            minimum, maximum = min(minimum, values[stop]), max(maximum, values[stop])
            stop += 1
        if maximum < flatness.max_ratio * minimum:
            for t in range(start, stop):
                is_flat[t] = True


def _detect_interferers(powers: Float64, is_regular: Array) -> Array:
    """Return whether each hop contains an interferer. All are false unless the interferers would set the level."""
    is_interferer = is_regular | (powers > _MIN_BURST_RATIO * apply_opening(powers, _MAX_BURST_HOPS))
    min_energy = _MIN_ENERGY_FRACTION * powers.sum()
    if is_interferer.all() or powers @ is_interferer < min_energy:
        return np.zeros_like(is_interferer)
    sustained_power = compute_active_mean(apply_opening(powers[~is_interferer], _MAX_BURST_HOPS))
    is_interferer &= powers > _MIN_INTERFERER_RATIO * sustained_power
    return is_interferer & bool(powers @ is_interferer >= min_energy)


def _is_modulated(samples: Float32, sample_rate: int, min_power: float) -> bool:
    """Return whether `samples` contain more than a stationary background, at a power above `min_power`."""
    powers = compute_segment_powers(samples, sample_rate).speech_band
    sustained_peak = apply_opening(powers, _MIN_MODULATION_SEGMENTS).max()
    return bool(sustained_peak > max(_MIN_MODULATION_RATIO * powers.min(), min_power))


def _create_interferer_levels(powers: Float64, is_interferer: Array) -> Levels:
    """Return levels that are valid for the interferers' hops only. The caller overwrites the others.

    Each interferer has one level, because every change of level takes bytes in the payload header.
    """
    levels = powers.copy()
    for start, stop in find_runs(is_interferer):
        mean_power = powers[start:stop].mean()
        levels[start:stop][powers[start:stop] > mean_power / _PARTIAL_HOP_RATIO] = mean_power
    return Levels(np.sqrt(levels), np.zeros_like(is_interferer), np.zeros_like(powers), np.zeros_like(is_interferer))
