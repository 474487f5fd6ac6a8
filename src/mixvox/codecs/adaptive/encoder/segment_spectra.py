"""Power spectra of segments, and tests for what noise lacks: tonal components, spectral peaks and voicing."""

from functools import lru_cache

import numpy as np
from numpy import float32 as f32
from numpy.lib.stride_tricks import sliding_window_view

from mixvox.arrays import Array, Float32
from mixvox.codecs.adaptive.encoder.segments import POWER_EPSILON, SEGMENTS_PER_SECOND, apply_opening
from mixvox.units import ceil_div

# A window spans two segments, so the bins are narrow enough to resolve the harmonics of mains hum.
BIN_WIDTH_HZ = SEGMENTS_PER_SECOND // 2
BINS_PER_INDEPENDENT_POWER = 35 / 18  # a Hann window correlates adjacent bins of noise

_ROUNDING_NOISE_RATIO = f32(1e-14)  # a bin with this fraction of the largest power contains only rounding error
_MAX_TONE_BINS = 7  # the peak of a stationary tone is narrower than this
_MAX_NOISE_BIN_RATIO = 4  # in a spectrum averaged over a pause, no bin of noise exceeds its neighbours by more

# The spectrum of noise is flat or falling. A 200 Hz band of it is seldom 10 dB above both a lower and a higher band.
_BAND_BINS = 200 // BIN_WIDTH_HZ
_MIN_PEAK_RATIO = 10

# The voicing test.
_HARMONIC_BAND_HZ = 200, 2000
_PITCH_RANGE_HZ = 80, 400
_CORRELATION_RATE_HZ = 8000  # the sample rate of the autocorrelation


def compute_segment_spectra(samples: Float32, sample_rate: int) -> Float32:
    """Return power spectra with shape (segments, bins). `samples` must span at least two segments.

    Each window is centred on its segment, and each row sums to the window's mean square.
    """
    segment_length = sample_rate // SEGMENTS_PER_SECOND
    starts = np.arange(ceil_div(len(samples), segment_length)) * segment_length - segment_length // 2
    spectra = np.square(_compute_magnitudes(samples, starts, 2 * segment_length)[:, :segment_length])
    spectra += spectra.max() * _ROUNDING_NOISE_RATIO + f32(POWER_EPSILON)
    return spectra


def suppress_tonal_components(spectrum: Float32) -> Float32:
    """Return `spectrum` with each narrow peak limited to the power that the noise around it could have."""
    return np.asarray(np.minimum(spectrum, _MAX_NOISE_BIN_RATIO * apply_opening(spectrum, _MAX_TONE_BINS)))


def split_noise_and_peak_power(spectrum: Float32) -> tuple[float, float]:
    """Return the power that could be noise, and the power of the spectral peaks above it.

    The band below 200 Hz is excluded, because telephones and microphones attenuate it.
    """
    bands = spectrum[_BAND_BINS : len(spectrum) // _BAND_BINS * _BAND_BINS].reshape(-1, _BAND_BINS).sum(axis=1)
    baseline = np.maximum(np.minimum.accumulate(bands), np.minimum.accumulate(bands[::-1])[::-1])
    noise = np.where(bands > _MIN_PEAK_RATIO * baseline, baseline, bands)
    return float(noise.sum()), float((bands - noise).sum())


def detect_voicing(samples: Float32, sample_rate: int, segment_indices: Array, min_correlation: float) -> Array:
    """Return whether each listed segment's normalised autocorrelation exceeds `min_correlation` at a pitch lag."""
    segment_length = sample_rate // SEGMENTS_PER_SECOND
    first_bin, last_bin = (frequency_hz // SEGMENTS_PER_SECOND for frequency_hz in _HARMONIC_BAND_HZ)
    # The autocorrelation is of magnitudes instead of powers, so that one formant is not mistaken for a pitch.
    magnitudes = _compute_magnitudes(samples, segment_indices * segment_length, segment_length)[:, : last_bin + 1]
    magnitudes[:, :first_bin] = 0
    correlation = np.fft.irfft(magnitudes, _CORRELATION_RATE_HZ // SEGMENTS_PER_SECOND)
    max_lag, min_lag = (_CORRELATION_RATE_HZ // pitch_hz for pitch_hz in _PITCH_RANGE_HZ)
    return np.asarray(correlation[:, min_lag:max_lag].max(axis=1) > min_correlation * correlation[:, 0])


def _compute_magnitudes(samples: Float32, starts: Array, window_length: int) -> Float32:
    """Return the magnitude spectrum of the window at each of `starts`, shifted if necessary to fit in `samples`."""
    frames = sliding_window_view(samples, window_length)[starts.clip(0, len(samples) - window_length)]
    frames -= frames.mean(axis=1, keepdims=True)
    frames *= _build_window(window_length)
    # With the default norm, NumPy would convert to double precision, and take several times as long.
    return np.asarray(np.abs(np.fft.rfft(frames, norm="forward")), np.float32)


@lru_cache(maxsize=8)
def _build_window(length: int) -> Float32:
    """Return a Hann window, scaled so that a one-sided power spectrum sums to the mean square."""
    window = np.hanning(length + 1)[:-1]
    return np.asarray(window * np.sqrt(2 / np.mean(window**2)), np.float32)
