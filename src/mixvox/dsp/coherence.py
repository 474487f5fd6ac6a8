"""The magnitude-squared coherence between channels, on which beamforming and diarisation depend."""

import numpy as np

from mixvox.arrays import Array, Float32, Float64

BAND_HZ = 2000, 6000
MIN_ARRAY_CHANNELS = 3

_MAX_NYQUIST_FRACTION = 0.9
_MIN_FRAME_SECONDS = 0.03
_MAX_SAMPLES_PER_PASS = 1 << 20  # bounds the memory of the spectra
_POWER_EPSILON = 1e-30


class CrossSpectra:
    """Accumulates the cross-spectra of all pairs of channels in BAND_HZ, by Welch's method without overlap."""

    def __init__(self, sample_rate: int, channel_count: int) -> None:
        frame_length = 1 << int(_MIN_FRAME_SECONDS * sample_rate).bit_length()
        self._window = np.hanning(frame_length).astype(np.float32)
        max_hz = min(BAND_HZ[1], _MAX_NYQUIST_FRACTION * sample_rate / 2)
        self._bins = slice(*np.searchsorted(np.fft.rfftfreq(frame_length, 1 / sample_rate), (BAND_HZ[0], max_hz)))
        shape = max(self._bins.stop - self._bins.start, 0), channel_count, channel_count
        self._cross_powers = np.zeros(shape, np.complex128)
        self._chance_powers = np.zeros(shape)  # the expected |cross power|² if the phases were independent
        self.frame_count = 0

    def add_signals(self, signals: Float32) -> None:
        """Add `signals` of shape (channels, samples). Samples after the last complete frame are ignored."""
        frame_length = len(self._window)
        frame_count = signals.shape[1] // frame_length
        frames = signals[:, : frame_count * frame_length].reshape(len(signals), frame_count, frame_length)
        self.frame_count += frame_count
        frames_per_pass = max(_MAX_SAMPLES_PER_PASS // (len(signals) * frame_length), 1)
        for start in range(0, frame_count, frames_per_pass):
            spectra = np.fft.rfft(frames[:, start : start + frames_per_pass] * self._window, norm="ortho")
            spectra = np.ascontiguousarray(spectra[..., self._bins].transpose(2, 0, 1), np.complex128)
            powers = np.square(np.abs(spectra))
            self._cross_powers += spectra @ spectra.conj().mT
            self._chance_powers += powers @ powers.mT

    def compute_densities(self) -> Float64:
        """Return the mean power of each bin and channel, which is 1 for white noise with a variance of 1."""
        return np.asarray(self._get_powers() / (self.frame_count * np.square(self._window).mean()))

    def _get_powers(self) -> Float64:
        return np.asarray(self._cross_powers.diagonal(axis1=1, axis2=2).real + _POWER_EPSILON)

    def compute_coherences(self) -> Float64:
        """Return each pair's mean coherence over the band, without the bias of a short signal. The diagonal is 0."""
        powers = self._get_powers()
        power_products = powers[:, :, None] * powers[:, None, :]
        excess = np.square(np.abs(self._cross_powers)) - self._chance_powers
        # The added term keeps the result near 0 if a single frame has all the power.
        coherences: Array = (excess / ((1 + 1e-6) * power_products - self._chance_powers)).sum(axis=0) / max(
            len(powers), 1
        )
        np.fill_diagonal(coherences, 0)
        return coherences


def find_array_channels(coherences: Float64, min_coherence: float) -> Array:
    """Return the channels of every group of at least MIN_ARRAY_CHANNELS that `min_coherence` connects."""
    is_coherent = coherences >= min_coherence
    is_hub = is_coherent.sum(axis=1) >= MIN_ARRAY_CHANNELS - 1
    return np.flatnonzero(is_hub | is_coherent[is_hub].any(axis=0))
