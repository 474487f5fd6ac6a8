"""Detection of the segments that contain only a stationary background. The test errs towards activity.

The energy of Gaussian noise in a time-frequency tile has a known variance, which depends only on the tile's area. A
segment is stationary if none of its tiles exceeds the local minimum spectrum by more than that variance explains. A
word fails this test. A tone or a modem can pass it, so the sound must also resemble noise: its spectrum has no tone or
peak, and its energy varies as much as that of noise would.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Array, Float32, Float64
from mixvox.codecs.adaptive.encoder.segment_spectra import (
    BIN_WIDTH_HZ,
    BINS_PER_INDEPENDENT_POWER,
    compute_segment_spectra,
    split_noise_and_peak_power,
    suppress_tonal_components,
)
from mixvox.codecs.adaptive.encoder.segments import (
    MAX_WORD_SEGMENTS,
    POWER_EPSILON,
    apply_opening,
    dilate_mask,
    find_runs,
)

HANGOVER_SEGMENTS = 3  # a faint word extends this far on each side of its detectable part

# Bands, in bins.
_MAINS_BAND = slice(40 // BIN_WIDTH_HZ, 190 // BIN_WIDTH_HZ)  # hum's first three harmonics, which include its strongest
_SPEECH_BAND = slice(300 // BIN_WIDTH_HZ, 8000 // BIN_WIDTH_HZ)
_FIRST_SPEECH_OCTAVE = slice(_SPEECH_BAND.start, 2 * _SPEECH_BAND.start)

_RUMBLE_DENSITY_RATIO = 4  # noise below _SPEECH_BAND is rumble if it is this much denser than in _FIRST_SPEECH_OCTAVE
_GEOMETRIC_TO_ARITHMETIC_MEAN = math.exp(-np.euler_gamma)  # their ratio for the power of noise in one bin
_MIN_HUM_POWER_RATIO = 2  # a background is hum if its tonal components multiply its power by more than this

# The test for non-stationarity. Small tiles detect a harmonic or a click, and large tiles detect a whisper.
_BAND_EDGES_HZ = (30, 100, 200, 300, 450, 600, 800, 1000, 1300, 1600, 2000, 2500, 3200, 4000, 5000, 6500, 8000)
_TILE_BAND_COUNTS = 1, 4
_LONG_TILE_SEGMENTS = 4  # a short tile has one segment
_TILE_DEVIATIONS = 5  # there are 1,000 tiles per second, and the local minimum spectrum is itself below the mean
_NOISE_DRIFT_RATIO = 10 ** (1 / 10)  # the noise of a real room drifts by a further 1 dB
_SMOOTHING_SEGMENTS = 8  # spectra are averaged over this length before their minimum is taken
_MIN_STATIONARY_SEGMENTS = 6  # a shorter run is too short to classify reliably

# The tests for a tone or a modem.
_MIN_PEAK_POWER_FRACTION = 0.25  # in one tone or in spectral peaks. The whine of a fan or a screen has less
_MAIN_LOBE_RADIUS_BINS = 2  # of the Hann window
_MAX_HUM_HARMONIC_RATIO = 2  # of a harmonic of hum to the strongest bin in the octave below it
_MIN_VARIANCE_RATIO = 0.65  # of the energy's variance to that of noise. QAM has under 0.5, and PSK and FSK far less
_VARIANCE_DEVIATIONS = 3  # lowers that threshold for a short run, whose variance estimate is noisy
_MAX_IDLE_LINE_POWER = 10 ** (-66 / 10)  # an idle G.711 line alternates between ±1, so its envelope is constant too


class Stationarity(NamedTuple):
    """One value for each segment."""

    powers: Float64  # excluding rumble and hum
    noise_floor: Float64  # the maximum power that can be noise
    has_foreground: Array  # whether the segment certainly contains more than the background
    is_stationary: Array  # whether it certainly contains only the background
    is_hum: Array  # whether it is stationary, with more power in hum than in noise


def analyze_stationarity(samples: Float32, sample_rate: int) -> Stationarity:
    """Classify each segment of `samples`, which must last at least 0.4 s."""
    spectra = compute_segment_spectra(samples, sample_rate)
    # Words have little effect on a geometric mean.
    background: Array = np.exp(np.log(spectra).mean(axis=0)) / f32(_GEOMETRIC_TO_ARITHMETIC_MEAN)
    noise = suppress_tonal_components(background)
    noise_floor = np.full(len(spectra), split_noise_and_peak_power(noise[: _SPEECH_BAND.stop])[0])
    low_band_noise = noise[: _SPEECH_BAND.start]
    low_band_noise.clip(max=_RUMBLE_DENSITY_RATIO * noise[_FIRST_SPEECH_OCTAVE].mean(), out=low_band_noise)
    powers = (spectra @ (noise / background)).astype(np.float64)

    # Weak bins are raised to the mean noise density, so that fluctuations in an empty band do not count.
    floored_background = np.maximum(background, noise[_SPEECH_BAND].mean())
    has_foreground = _detect_nonstationarity((spectra + (floored_background - background)) / floored_background)
    is_stationary, is_hum = np.zeros((2, len(spectra)), bool)
    for start, stop in find_runs(~dilate_mask(has_foreground, HANGOVER_SEGMENTS), _MIN_STATIONARY_SEGMENTS):
        run = slice(start, stop)
        mean = spectra[run].mean(axis=0)
        noise = suppress_tonal_components(mean)
        if _has_tone(mean, noise) or _has_spectral_peak(noise) or _has_constant_envelope(spectra[run], mean, noise):
            has_foreground[run] = True
            noise_floor[run] = POWER_EPSILON
            powers[run] = spectra[run, _MAINS_BAND.stop :].sum(axis=1)
        else:
            is_stationary[run] = True
            is_hum[run] = mean[_MAINS_BAND.start :].sum() > _MIN_HUM_POWER_RATIO * noise[_MAINS_BAND.start :].sum()
    return Stationarity(powers, noise_floor, has_foreground, is_stationary, is_hum)


def _detect_nonstationarity(whitened_spectra: Float32) -> Array:
    """Return whether each segment is in a tile that exceeds the local minimum spectrum by more than noise would."""
    averaging_matrix, short_thresholds, long_thresholds = _build_tiles(whitened_spectra.shape[1])
    energies = whitened_spectra @ averaging_matrix
    minima = apply_opening(_compute_moving_average(energies, _SMOOTHING_SEGMENTS), MAX_WORD_SEGMENTS)
    # The reference is the lower of the preceding and the following minimum, so a step between backgrounds is detected.
    segments = np.arange(len(energies))
    preceding, following = (
        minima.take(segments - delay, axis=0, mode="clip") for delay in (_SMOOTHING_SEGMENTS - 1, 0)
    )
    ratios = energies / np.minimum(preceding, following)
    exceeds_short = ratios > short_thresholds
    # A click is limited to the long tiles' threshold. Otherwise it would mark every long tile that overlaps it.
    limited_ratios = np.where(exceeds_short, long_thresholds, ratios)
    exceeds_long = _compute_moving_average(limited_ratios, _LONG_TILE_SEGMENTS) > long_thresholds
    is_in_long_tile = np.convolve(exceeds_long.any(axis=1), np.ones(_LONG_TILE_SEGMENTS, bool))
    return np.asarray(exceeds_short.any(axis=1) | is_in_long_tile)


@lru_cache(maxsize=8)
def _build_tiles(bin_count: int) -> tuple[Float32, Float32, Float32]:
    """Return a matrix that averages bins into bands, and each band's threshold for short and for long tiles."""
    edges = [*(edge_hz // BIN_WIDTH_HZ for edge_hz in _BAND_EDGES_HZ if edge_hz // BIN_WIDTH_HZ < bin_count), bin_count]
    bands = [(edges[n], edges[n + count]) for count in _TILE_BAND_COUNTS for n in range(len(edges) - count)]
    averaging_matrix = np.zeros((bin_count, len(bands)), np.float32)
    for band, (start, stop) in enumerate(bands):
        averaging_matrix[start:stop, band] = 1 / (stop - start)
    # The mean of n independent powers has a cube root that is nearly normal, with variance 1 / 9n (Wilson–Hilferty).
    independent_counts = np.count_nonzero(averaging_matrix, axis=0) / BINS_PER_INDEPENDENT_POWER
    short_thresholds, long_thresholds = (
        _NOISE_DRIFT_RATIO * (1 + _TILE_DEVIATIONS / np.sqrt(9 * independent_counts * segment_count)) ** 3
        for segment_count in (1, _LONG_TILE_SEGMENTS)
    )
    return averaging_matrix, short_thresholds.astype(np.float32), long_thresholds.astype(np.float32)


def _compute_moving_average(rows: Array, length: int) -> Array:
    """Return the mean of every `length` consecutive rows."""
    output_count = len(rows) - length + 1
    return np.asarray(sum(rows[start : start + output_count] for start in range(length)) / length)


def _has_tone(spectrum: Float32, noise: Float32) -> bool:
    """Return whether `spectrum` has a strong tone other than hum. `noise` is `spectrum` without its tones."""
    peak_bin = _MAINS_BAND.stop + int(spectrum[_MAINS_BAND.stop :].argmax())
    main_lobe = slice(peak_bin - _MAIN_LOBE_RADIUS_BINS, peak_bin + _MAIN_LOBE_RADIUS_BINS + 1)
    # A higher harmonic of hum is weaker than the first three, and not much stronger than the octave below it.
    lower_octave_peak = spectrum[peak_bin // 2 : main_lobe.start].max()
    is_hum = spectrum[peak_bin] < min(spectrum[_MAINS_BAND].max(), _MAX_HUM_HARMONIC_RATIO * lower_octave_peak)
    tone_power = (spectrum - noise)[main_lobe].sum()
    return bool(tone_power > _MIN_PEAK_POWER_FRACTION * spectrum[_MAINS_BAND.stop :].sum() and not is_hum)


def _has_spectral_peak(spectrum: Float32) -> bool:
    noise_power, peak_power = split_noise_and_peak_power(spectrum)
    return peak_power > _MIN_PEAK_POWER_FRACTION * (noise_power + peak_power)


def _has_constant_envelope(spectra: Float32, mean_spectrum: Float32, noise: Float32) -> bool:
    """Return whether the energy of `spectra` varies less than that of Gaussian noise with the spectrum `noise`.

    This detects a modem whose flat spectrum covers the whole band.
    """
    if mean_spectrum[_SPEECH_BAND].sum() > (1 + _MIN_PEAK_POWER_FRACTION) * noise[_SPEECH_BAND].sum():
        return False  # the harmonics of hum have a constant envelope too
    weights = (noise / mean_spectrum)[_SPEECH_BAND]
    energies = (spectra[:, _SPEECH_BAND] @ weights).astype(np.float64)
    expected_variance = BINS_PER_INDEPENDENT_POWER * np.square(noise[_SPEECH_BAND], dtype=np.float64).sum()
    min_ratio = min(_MIN_VARIANCE_RATIO, math.exp(-_VARIANCE_DEVIATIONS * math.sqrt(2 / len(energies))))
    return bool(energies.var(ddof=1) < min_ratio * expected_variance and energies.mean() > _MAX_IDLE_LINE_POWER)
