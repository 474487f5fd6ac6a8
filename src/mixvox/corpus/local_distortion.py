"""Measures differences that are too short or too quiet to affect the half-second windows of `audio_comparison`.

    DTMF   A spectral peak that only one signal has, for two frames, such as a tone of a different DTMF digit.
    voice  The waveform error of voiced frames. Each frame is normalised by its own power, so quiet speech is
           compared even if it is close to a loud signal.

Each measure gives an error for each frame, from 0 for identical signals to at most 1. The terms *floor* and *AM/GM
ratio* are defined in `audio_comparison`.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mixvox.arrays import Array, Float32

MAX_LOCAL_HZ = 1750  # the highest DTMF tone is at 1633 Hz
POWER_EPSILON = 1e-20  # keeps logarithms and quotients finite in digital silence

_MIN_DTMF_HZ = 620  # the lowest DTMF tone is at 697 Hz
_DTMF_FRAMES, _DTMF_BINS = 2, 5  # this region of the spectrogram contains most of the power of a 40 ms tone
_DTMF_BAND_FLOOR_FRACTION = 0.2  # of the power in the DTMF band

_VOICE_BAND_HZ = 170, 1450
_MAX_RUMBLE_HZ = 100  # the higher bins outside the voice band are its *adjacent* bins
_SYLLABLE_FRAMES = 8  # the voice error is averaged over this many frames
_PRE_ECHO_FRACTION = 10 ** (-35 / 10)  # of a frame's power, which a codec may spread into each neighbouring frame
_MIN_VOICE_POWER = 10 ** (-83 / 10)  # of full scale. Below it, the residue of noise suppression can appear harmonic
_RUMBLE_FLOOR_FRACTION = 0.004  # a frame this far below rumble consists mostly of its leakage and its coding error
_MIN_CANDIDATE_ERROR = 0.35  # a syllable with a lower error cannot reach any limit, so its voicing is not measured

# These thresholds reject signals that are harmonic but are not speech.
_MIN_VOICE_BINS = 4  # speech occupies more bins than this, and a single tone does not
_MIN_SIGNAL_FRACTION = 0.1  # of the sum of both signals' powers; a weaker signal may be only the leakage of a tone
_MAX_ADJACENT_RATIO = 2  # of the adjacent bins' power to the voice band's; above it, the band holds only their leakage
_MIN_SYLLABLE_AM_GM_RATIO = 1.05  # a stationary buzz has a lower ratio
# A buzz is recognised by its stationary bins, so a syllable's envelope includes them, up to this multiple of the power
# of the other bins.
_MAX_STATIONARY_RATIO = 30

_PITCH_PERIODS_SECONDS = np.linspace(1 / 400, 1 / 70, 96)
_ENVELOPE_RADIUS_BINS = 12  # of the triangular filter that smooths a double-length spectrum to its envelope
_NOISE_HARMONICITY, _VOICE_HARMONICITY = 0.15, 0.25  # between these, a frame's voicing rises linearly from 0 to 1


class FramePairs(NamedTuple):
    """The aligned frames of two signals: the reference, then the decoded audio."""

    samples: tuple[Float32, Float32]  # each of shape (samples, channels)
    starts: Array  # the sample index at which each frame starts
    spectra: Array  # complex, of shape (signals, channels, frames, bins), up to MAX_LOCAL_HZ
    powers: Float32  # the squared magnitudes of `spectra`


class LocalDistortion:
    """Computes both measures for spectra of `bin_count` bins, from frames of `frame_length` samples."""

    def __init__(self, sample_rate: int, frame_length: int, bin_count: int) -> None:
        bin_width_hz = sample_rate / frame_length
        frequencies_hz = bin_width_hz * np.arange(bin_count)
        self._dtmf_bins = slice(int(np.searchsorted(frequencies_hz, _MIN_DTMF_HZ)), None)
        dtmf_distances = _compute_index_distances(len(frequencies_hz[self._dtmf_bins]))
        self._peak_filter = (dtmf_distances <= _DTMF_BINS // 2).astype(np.float32)  # sums the bins around each bin
        self._voice_bins = slice(*np.searchsorted(frequencies_hz, _VOICE_BAND_HZ))
        self._is_rumble = frequencies_hz <= _MAX_RUMBLE_HZ
        self._is_adjacent = ~self._is_rumble
        self._is_adjacent[self._voice_bins] = False

        # One frame cannot resolve the harmonics of a low-pitched voice, so voicing is measured on double-length frames.
        self._long_window = np.hanning(2 * frame_length).astype(np.float32)
        self._long_bins = np.arange(2 * self._voice_bins.start, 2 * self._voice_bins.stop)
        # There is one comb for each pitch period. Subtracting its response to the spectral envelope prevents a formant
        # or a spectral tilt from counting as a harmonic.
        combs = np.cos(np.pi * bin_width_hz * np.outer(self._long_bins, _PITCH_PERIODS_SECONDS))
        smoother = np.maximum(_ENVELOPE_RADIUS_BINS - _compute_index_distances(len(self._long_bins)), 0)
        self._combs = (combs - (smoother / smoother.sum(axis=0)) @ combs).astype(np.float32)

    def compute_dtmf_errors(self, frames: FramePairs, floors: Float32) -> Float32:
        """Return the DTMF error of each frame. It and `floors`, which are powers, have the shape (channels, frames)."""
        powers = frames.powers[..., self._dtmf_bins]
        if not powers.size:  # the bandwidth is too low for DTMF
            return np.zeros_like(floors)
        reference_magnitudes, decoded_magnitudes = np.sqrt(powers)
        total_powers = powers[0] + powers[1] + POWER_EPSILON
        # The geometric mean over the bins is near the arithmetic mean for noise, and far below it for tones. As a
        # floor, it therefore suppresses only the random peaks of noise.
        noise_power = np.exp(np.log(total_powers).mean(axis=-1)) * total_powers.shape[-1]
        frame_floors = _DTMF_BAND_FLOOR_FRACTION * total_powers.sum(axis=-1) + noise_power + 2 * floors
        error_powers, peak_powers = (
            _sum_following_frames(self._peak_filter @ array.mT, _DTMF_FRAMES)
            for array in (np.square(reference_magnitudes - decoded_magnitudes), total_powers)
        )
        peak_floors = _sum_following_frames(frame_floors, _DTMF_FRAMES)[:, None]
        errors: Float32 = np.asarray((error_powers / (peak_powers + peak_floors)).max(axis=1))
        errors[:, 1 - _DTMF_FRAMES :] = 0  # their sums are incomplete
        return errors

    def compute_voice_errors(
        self, frames: FramePairs, bin_weights: Float32, tone_error_powers: Float32, floor: float
    ) -> Float32:
        """Return the voice error of the syllable that starts at each frame, with shape (channels, frames).

        Args:
            frames: The signals to compare.
            bin_weights: Of shape (channels, frames, bins). They are 0 for the bins of stationary tones and 1 for
                the others, so that a tone does not mask an error at another frequency.
            tone_error_powers: Of shape (channels, frames). The coding error of a tone is harmonic too, so a decoded
                frame counts as voiced only if its power exceeds this.
            floor: The power below which a frame's error is attenuated.
        """
        (reference, decoded), powers, voice_weights = (
            array[..., self._voice_bins] for array in (frames.spectra, frames.powers, bin_weights)
        )
        voice_powers = np.vecdot(powers, voice_weights) + POWER_EPSILON  # (signals, channels, frames)
        total_power = voice_powers.sum(axis=0)
        neighbour_power = np.roll(total_power, 1, axis=-1) + np.roll(total_power, -1, axis=-1)
        floors = _PRE_ECHO_FRACTION * neighbour_power + 2 * max(floor, _MIN_VOICE_POWER)
        floors += _RUMBLE_FLOOR_FRACTION * np.vecdot(frames.powers[0], bin_weights * self._is_rumble)
        error_power = np.vecdot(np.square(np.abs(reference - decoded)), voice_weights)
        frame_errors = np.minimum(error_power, total_power) / (total_power + floors)

        # An error counts if either signal is voiced, so from here there is a copy of the errors for each signal.
        may_be_voice = np.vecdot(frames.powers, bin_weights * self._is_adjacent) < _MAX_ADJACENT_RATIO * voice_powers
        may_be_voice &= voice_powers > _MIN_SIGNAL_FRACTION * total_power
        may_be_voice[1] &= voice_powers[1] > tone_error_powers
        errors = frame_errors * may_be_voice
        envelope = np.minimum(powers.sum(axis=-1) + POWER_EPSILON, _MAX_STATIONARY_RATIO * voice_powers)
        mean_errors, mean_powers, mean_log_powers = _average_syllables(np.stack([errors, envelope, np.log(envelope)]))
        is_modulated = mean_powers > _MIN_SYLLABLE_AM_GM_RATIO * np.exp(mean_log_powers)
        is_candidate = (mean_errors > _MIN_CANDIDATE_ERROR) & is_modulated
        is_candidate[..., 1 - _SYLLABLE_FRAMES :] = False  # these syllables are incomplete

        # Voicing needs another FFT, so it is measured only in the frames of candidate syllables.
        is_in_candidate = _sum_following_frames(is_candidate[..., ::-1], _SYLLABLE_FRAMES)[..., ::-1]
        for samples, signal_errors, is_measured in zip(frames.samples, errors, is_in_candidate, strict=True):
            if is_measured.any():
                channel_indices, frame_indices = is_measured.nonzero()
                starts, weights = frames.starts[frame_indices], voice_weights[is_measured]
                signal_errors[is_measured] *= self._measure_voicing(samples, starts, channel_indices, weights)
        return np.asarray((_average_syllables(errors) * is_candidate).max(axis=0))

    def _measure_voicing(self, samples: Float32, starts: Array, channel_indices: Array, weights: Float32) -> Float32:
        """Return the voicing, from 0 for noise to 1 for voiced speech, of the frames at `starts` in `channel_indices`.

        `weights` has a row for each of these frames, with a weight for each bin of the voice band.
        """
        long_length = len(self._long_window)
        long_starts = (starts - long_length // 4).clip(0, len(samples) - long_length)  # keeps each frame's centre
        windowed = sliding_window_view(samples, long_length, axis=0)[long_starts, channel_indices] * self._long_window
        magnitudes = np.abs(np.fft.rfft(windowed, norm="ortho")[:, self._long_bins]) * weights.repeat(2, axis=1)
        magnitude_sums = magnitudes.sum(axis=1) + POWER_EPSILON
        # The squared sum divided by the sum of squares is the effective number of occupied double-length bins.
        is_broadband = magnitude_sums**2 > 2 * _MIN_VOICE_BINS * np.vecdot(magnitudes, magnitudes)
        harmonicity = (magnitudes @ self._combs).max(axis=1) / magnitude_sums * is_broadband
        return np.asarray(np.interp(harmonicity, (_NOISE_HARMONICITY, _VOICE_HARMONICITY), (0, 1)), np.float32)


@lru_cache(maxsize=8)
def get_local_distortion(sample_rate: int, frame_length: int, bin_count: int) -> LocalDistortion:
    """Return a cached `LocalDistortion`, because the files of a corpus mostly share these parameters."""
    return LocalDistortion(sample_rate, frame_length, bin_count)


def _compute_index_distances(size: int) -> Array:
    """Return the `size` × `size` matrix whose element (i, j) is |i − j|."""
    indices = np.arange(size)
    return np.asarray(np.abs(indices[:, None] - indices))


def _average_syllables(values: Float32) -> Float32:
    """Return the mean over the syllable that starts at each frame, along the last axis."""
    return np.asarray(_sum_following_frames(values, _SYLLABLE_FRAMES) / _SYLLABLE_FRAMES, np.float32)


def _sum_following_frames(values: Array, frame_count: int) -> Array:
    """Return the sum of `frame_count` frames from each frame on, along the last axis. For booleans it is their OR."""
    sums = values.copy()
    for offset in range(1, frame_count):
        sums[..., :-offset] += values[..., offset:]
    return sums
