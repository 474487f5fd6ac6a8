"""Detection of the channels of a microphone array, and the quality that keeps their coherence.

Noise filling is independent in each channel, so coherence survives only where the waveform does. With an SNR of s in
both channels it falls by (s / (1 + s))², so keeping 0.9 of it takes 13 dB throughout the band.
"""

import numpy as np

from mixvox.codecs.per_channel.mono_codec import Signals
from mixvox.dsp.coherence import MIN_ARRAY_CHANNELS, CrossSpectra, find_array_channels

_MIN_COHERENCE = 0.1
# The quality that is needed, by the geometric mean power of the band relative to that of white noise at the same RMS.
_BAND_LEVELS_DB = -45, -20
_QUALITIES = 10, 9


def select_array_qualities(signals: Signals, sample_rate: int) -> dict[int, float]:
    """Return the minimum quality of each of `signals` that belongs to an array."""
    if len(signals) < MIN_ARRAY_CHANNELS:
        return {}
    indices, rows = list(signals), np.stack(list(signals.values()))
    spectra = CrossSpectra(sample_rate, len(rows))
    spectra.add_signals(rows)
    if not len(array_rows := find_array_channels(spectra.compute_coherences(), _MIN_COHERENCE)):
        return {}
    densities, qualities = spectra.compute_densities(), {}
    for row in array_rows:
        level_db = 10 * np.log10(densities[:, row] / rows[row].var(dtype=np.float64)).mean()
        qualities[indices[row]] = float(np.interp(level_db, _BAND_LEVELS_DB, _QUALITIES))
    return qualities
