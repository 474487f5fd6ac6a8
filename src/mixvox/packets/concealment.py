"""Packet loss concealment by pitch-period repetition."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mixvox.arrays import Float32

# The periods and the decay are for samples at _REFERENCE_RATE_HZ, and are scaled for other sample rates.
_REFERENCE_RATE_HZ = 8000
_MIN_PERIOD = 20  # 400 Hz
_MAX_PERIOD = 140  # 57 Hz
_DECAY_PER_SAMPLE = 0.9985


def extrapolate_signal(history: Float32, sample_count: int, sample_rate: int) -> Float32:
    """Return `sample_count` samples that continue `history`, by repeating its last pitch period with a decay.

    `history` must last at least 20 ms. The period maximises the normalised correlation with its last quarter.
    """
    min_period = _MIN_PERIOD * sample_rate // _REFERENCE_RATE_HZ
    max_period = _MAX_PERIOD * sample_rate // _REFERENCE_RATE_HZ
    template_length = len(history) // 4
    candidates = sliding_window_view(history[:-min_period], template_length)[::-1][: max_period - min_period + 1]
    correlations = candidates @ history[-template_length:] / np.sqrt(np.vecdot(candidates, candidates) + 1e-30)
    period = min_period + correlations.argmax()
    decay = _DECAY_PER_SAMPLE ** (np.arange(sample_count) * (_REFERENCE_RATE_HZ / sample_rate))
    return (np.resize(history[-period:], sample_count) * decay).astype(np.float32)


def crossfade_to_following(concealed: Float32, following: Float32, sample_rate: int) -> Float32:
    """Return `concealed`, crossfaded into a backward extrapolation of the `following` samples."""
    backward = extrapolate_signal(following[::-1], len(concealed), sample_rate)[::-1]
    return np.asarray(concealed + (backward - concealed) * np.linspace(0, 1, len(concealed)), np.float32)
