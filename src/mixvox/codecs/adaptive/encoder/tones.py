"""Detection and removal of stationary tones, so that the level of speech under a tone can be measured."""

import numpy as np

from mixvox.arrays import Float32, Float64

# Frames contain only one or two tones if their strongest _TONE_BIN_COUNT bins have this fraction of the energy.
_TONE_BIN_COUNT = 8
_MIN_TONE_ENERGY_FRACTION = 0.97

_TONE_POWER_RANGE = 100  # a bin within 20 dB of the strongest contains a tone
_NOTCH_TRANSITION_BINS = 3, 7  # the notch filter's gain rises from 0 to 1 between these distances from a tone


def has_only_tones(mdct: Float32) -> bool:
    """Return whether the frames of `mdct` contain almost nothing but one or two stationary tones."""
    energies = np.sort(_compute_bin_energies(mdct))
    return bool(energies[-_TONE_BIN_COUNT:].sum() > _MIN_TONE_ENERGY_FRACTION * energies.sum())


def remove_tones(samples: Float32, mdct: Float32, hop: int, fade_length: int) -> Float32:
    """Return `samples` with a notch at each tone of `mdct`, their transform.

    The first and last `fade_length` samples are faded.
    """
    energies = _compute_bin_energies(mdct)
    tone_bins = np.flatnonzero(energies > energies.max() / _TONE_POWER_RANGE)
    distances = np.abs(np.arange(hop)[:, None] - tone_bins).min(axis=1)
    bin_gains = np.interp(distances, _NOTCH_TRANSITION_BINS, (0, 1))
    gains = np.interp(np.fft.rfftfreq(len(samples), 1 / (2 * hop)), np.arange(hop) + 0.5, bin_gains)
    positions = np.arange(len(samples))
    fades = np.minimum(np.minimum(positions, positions[::-1]) / fade_length, 1)
    spectrum = np.fft.rfft(samples * _apply_raised_cosine(fades)) * _apply_raised_cosine(gains)
    return np.fft.irfft(spectrum, len(samples)).astype(np.float32)


def _compute_bin_energies(mdct: Float32) -> Float32:
    return np.asarray(np.einsum("tk,tk->k", mdct, mdct))


def _apply_raised_cosine(ramp: Float64) -> Float64:
    """Return a smooth version of a linear ramp from 0 to 1, whose corners would cause leakage in the other domain."""
    return np.asarray(np.sin(np.pi / 2 * ramp) ** 2)
