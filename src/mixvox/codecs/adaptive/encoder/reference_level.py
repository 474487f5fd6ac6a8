"""The reference level and the voice activity decision (VAD) of each segment of a block.

The level is constant over the ordinary speech of one talker. A talkspurt that is too faint for that level gets a lower
one, unless it is certainly background. Levels are powers inside this module, and RMS values in its results.
A segment is *quiet* if it is 9 dB below the level, and *faint* if it is 17 dB below.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array, Float32, Float64
from mixvox.codecs.adaptive.encoder.segment_spectra import detect_voicing
from mixvox.codecs.adaptive.encoder.segments import (
    MAX_WORD_SEGMENTS,
    SEGMENTS_PER_SECOND,
    SegmentPowers,
    apply_opening,
    compute_segment_powers,
    dilate_mask,
    find_runs,
)
from mixvox.codecs.adaptive.encoder.stationarity import HANGOVER_SEGMENTS, analyze_stationarity

# A typical talker, −22 dBFS. The background is compared with this when the actual talker is quiet or absent.
_NOMINAL_POWER = 10 ** (-22 / 10)

# Power ratios.
_QUIET_TALKER_RATIO = 8  # a talker whose peaks are 9 dB below the level is coded at a lower quality
_SYLLABLE_RANGE = 50  # every syllable of the talker who sets the level comes within 17 dB of it
_ACTIVITY_RANGE = 100  # the level is the mean of the segments that are at most 20 dB below the overall mean
_DYNAMIC_RANGE = 1e7  # 70 dB below min(level, _NOMINAL_POWER), there is only dither and crosstalk
_FOREGROUND_SNR = 10  # speech rises 10 dB above the background within a word, and the background alone does not
_ZEROED_WORD_RATIO = 1e3  # a word 30 dB below the level would be quantised to zero
_MIN_WORD_MODULATION = 2  # the power of a word varies by more than 3 dB, and that of hum does not
_MIN_LEVEL_TO_NOISE_RATIO = 6  # noise 8 dB below the level preserves a faint word; closer, it takes too many bits
_MAX_LEVEL_TO_HUM_RATIO = 300  # hum keeps its waveform at 25 dB below the level
_MIN_LEVEL_CHANGE = 2  # a talkspurt gets its own level only if that is more than 3 dB lower

# Normalised autocorrelations at the pitch lag.
_VOICED_CORRELATION = 0.21  # most vowels exceed this, and few breaths do
_STRONGLY_VOICED_CORRELATION = 0.33  # faint hum does not exceed this

# Durations.
_MIN_SYLLABLE_SEGMENTS = 3
_DECAY_SEGMENTS = 4  # the decay of a loud word
_BREATH_SEGMENTS = 10  # breaths and mouth clicks this close to speech are too frequent to code at their own level
_PHRASE_SEGMENTS = 30  # one talker is seldom quiet for this long without pausing
_MIN_INACTIVE_SEGMENTS = SEGMENTS_PER_SECOND  # a shorter run saves few bits, and may be a prolonged fricative
_NOISE_WINDOW_SEGMENTS = 6 * SEGMENTS_PER_SECOND  # within this time, any talker leaves a gap that reveals the noise

_GAP_QUANTILE_DIVISOR = 5  # rumble is measured in the quietest fifth of the segments


class Levels(NamedTuple):
    """One value for each segment, or for each hop."""

    reference_rms: Float64  # never zero
    is_inactive: Array  # whether there is certainly only faint, stationary noise. Hum does not count as noise
    noise_rms: Float64  # of stationary noise above about 250 Hz, without tones and modems. In music, an upper bound
    is_hum: Array  # whether there is certainly only stationary hum


def measure_speech_rms(samples: Float32, sample_rate: int) -> float:
    """Return the RMS of the active segments of `samples`, excluding DC and rumble."""
    return float(np.sqrt(compute_active_mean(_exclude_rumble(compute_segment_powers(samples, sample_rate)))))


def measure_segment_levels(samples: Float32, sample_rate: int) -> Levels:
    """Return the levels of each `sample_rate // SEGMENTS_PER_SECOND` samples of one channel of one block."""
    analysis = _SegmentAnalysis(samples, sample_rate)
    segment_count = len(analysis.powers)
    levels = np.full(segment_count, analysis.default_reference_power)
    analysis.assign_talkspurt_levels(levels, 0, segment_count)
    is_inactive, is_hum = np.zeros(segment_count, bool), np.zeros(segment_count, bool)
    for start, stop in find_runs(analysis.is_stationary, _MIN_INACTIVE_SEGMENTS):
        power = analysis.ac_powers[start:stop].mean()
        if analysis.is_hum[start]:
            levels[start:stop] = max(
                analysis.default_reference_power, min(power * _MAX_LEVEL_TO_HUM_RATIO, _NOMINAL_POWER)
            )
            is_hum[start:stop] = True
        else:
            is_inactive[start:stop] = power < max(analysis.default_reference_power, _NOMINAL_POWER) / _SYLLABLE_RANGE
    return Levels(np.sqrt(levels), is_inactive, np.sqrt(analysis.noise_floor), is_hum)


def compute_active_mean(powers: Float64, mask: Array | bool = True) -> float:
    """Return the mean of the `powers` in `mask` that are at most 20 dB below the overall mean, or 0 if none is."""
    active_powers = powers[(powers >= powers.sum() / (len(powers) * _ACTIVITY_RANGE)) & mask]
    return float(active_powers.sum()) / max(len(active_powers), 1)


def _exclude_rumble(powers: SegmentPowers) -> Float64:
    """Return each segment's power, with the low band attenuated until it is 10 dB below the speech in speech gaps."""
    segment_count = len(powers.low_band)
    gap_indices = powers.speech_band.argsort()[: segment_count // _GAP_QUANTILE_DIVISOR + 1]
    rumble_power = powers.low_band[gap_indices].sum() / len(gap_indices)
    speech_power = powers.speech_band.sum() / segment_count
    return powers.speech_band + powers.low_band * min(1.0, float(speech_power / (_FOREGROUND_SNR * rumble_power)))


class _SegmentAnalysis:
    """The measurements of a block's segments. Attributes with a name from `Stationarity` have the same meaning."""

    def __init__(self, samples: Float32, sample_rate: int) -> None:
        self.samples, self.sample_rate = samples, sample_rate
        bands = compute_segment_powers(samples, sample_rate)
        self.ac_powers = bands.low_band + bands.speech_band
        self.powers = _exclude_rumble(bands)
        # The power of noise can be far below its mean in one segment, but seldom in two consecutive ones.
        smoothed = (bands.speech_band + np.concatenate([bands.speech_band[1:], bands.speech_band[-1:]])) / 2
        self.noise_floor = apply_opening(smoothed, _NOISE_WINDOW_SEGMENTS)
        self.local_snrs = bands.speech_band / apply_opening(smoothed, MAX_WORD_SEGMENTS)
        self.has_foreground = self.local_snrs > _FOREGROUND_SNR
        self.is_stationary, self.is_hum = np.zeros((2, len(self.powers)), bool)
        self._analyze_gaps(self.has_foreground & (self.powers > compute_active_mean(self.powers) / _SYLLABLE_RANGE))

        active_power = compute_active_mean(self.powers, ~self.is_stationary) or float(self.ac_powers.mean())
        total_power = float((self.ac_powers + bands.dc).sum()) / len(self.powers)
        self.min_reference_power = min(max(active_power, total_power), _NOMINAL_POWER) / _DYNAMIC_RANGE
        self.default_reference_power = max(active_power, self.min_reference_power)

    def _analyze_gaps(self, is_speech: Array) -> None:
        """Refine the measurements between the segments that are certainly speech.

        Spectral analysis is slow, so it is skipped for a gap that lies entirely within _BREATH_SEGMENTS of speech.
        """
        segment_length = self.sample_rate // SEGMENTS_PER_SECOND
        is_far_from_speech = ~dilate_mask(is_speech, _BREATH_SEGMENTS)
        for start, stop in find_runs(~is_speech, _BREATH_SEGMENTS + 1):
            gap = slice(start, stop)
            if is_far_from_speech[gap].any():
                gap_samples = self.samples[start * segment_length : stop * segment_length]
                stationarity = analyze_stationarity(gap_samples, self.sample_rate)
                self.powers[gap] = np.minimum(stationarity.powers, self.ac_powers[gap])
                self.noise_floor[gap] = np.minimum(stationarity.noise_floor, self.noise_floor[gap])
                self.has_foreground[gap] = stationarity.has_foreground
                self.is_stationary[gap] = stationarity.is_stationary
                self.is_hum[gap] = stationarity.is_hum
        self.is_stationary &= ~dilate_mask(is_speech, HANGOVER_SEGMENTS)

    def assign_talkspurt_levels(self, levels: Float64, range_start: int, range_stop: int) -> None:
        """Lower `levels[range_start:range_stop]`, which are all equal, for each talkspurt that is too faint."""
        outer_reference_power = levels[range_start]
        for start, stop in self._find_faint_talkspurts(outer_reference_power, range_start, range_stop):
            # An end that does not adjoin the background may contain the decay of a louder word, so it is not measured.
            start_trim = _DECAY_SEGMENTS if start > range_start and not self.is_stationary[start - 1] else 0
            stop_trim = _DECAY_SEGMENTS if stop < range_stop and not self.is_stationary[stop] else 0
            can_trim = stop - start > start_trim + stop_trim
            measured = slice(start + start_trim, stop - stop_trim) if can_trim else slice(start, stop)
            noise_limit = _MIN_LEVEL_TO_NOISE_RATIO * self.noise_floor[measured].min()
            level = max(compute_active_mean(self.powers[measured]), noise_limit, self.min_reference_power)
            if level < outer_reference_power / _MIN_LEVEL_CHANGE:
                assigned_indices = start + np.flatnonzero(self.powers[start:stop] < _QUIET_TALKER_RATIO * level)
                levels[assigned_indices[0] : assigned_indices[-1] + 1] = level
                # The talkspurt may contain a third talker, who is fainter still.
                self.assign_talkspurt_levels(levels, assigned_indices[0], assigned_indices[-1] + 1)

    def _find_faint_talkspurts(self, level: float, range_start: int, range_stop: int) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each sound that is too faint for `level` and is not the main talker's."""
        is_unassigned = np.zeros(len(self.powers), bool)
        is_unassigned[range_start:range_stop] = ~self.is_stationary[range_start:range_stop]
        is_audible = self.powers > self.min_reference_power
        is_quiet = self.powers < level / _QUIET_TALKER_RATIO
        is_faint = self.powers < level / _SYLLABLE_RANGE
        has_foreground = self.has_foreground & is_audible

        # A quieter talker who speaks for at least a phrase.
        for start, stop in find_runs(is_unassigned & is_quiet, _PHRASE_SEGMENTS):
            interior = slice(start + _DECAY_SEGMENTS, stop - _DECAY_SEGMENTS)
            if np.count_nonzero((has_foreground & ~is_faint)[interior]) > _MIN_SYLLABLE_SEGMENTS:
                is_unassigned[start:stop] = False
                yield start, stop

        # A syllable more than _BREATH_SEGMENTS from the main talker, or any sound at twice that distance.
        is_main_talker = ~is_faint & dilate_mask(~is_quiet, _BREATH_SEGMENTS)
        is_unassigned &= ~is_main_talker
        is_candidate = has_foreground & is_unassigned
        is_far_from_speech = is_candidate & ~dilate_mask(is_main_talker, _BREATH_SEGMENTS)
        if is_far_from_speech.any():
            is_isolated = is_far_from_speech & ~dilate_mask(is_main_talker, 2 * _BREATH_SEGMENTS)
            for start, stop in find_runs(dilate_mask(is_candidate, HANGOVER_SEGMENTS) & is_unassigned):
                if is_isolated[start:stop].any() or find_runs(is_far_from_speech[start:stop], _MIN_SYLLABLE_SEGMENTS):
                    is_unassigned[start:stop] = False
                    yield start, stop

        # Closer to the main talker, only voicing distinguishes a word from a breath.
        for start, stop in find_runs(is_unassigned, 2 * _DECAY_SEGMENTS):
            if self._has_voiced_word(start + np.flatnonzero(is_audible[start:stop]), level):
                yield start, stop

    def _has_voiced_word(self, segment_indices: Array, level: float) -> bool:
        """Return whether the listed segments contain a voiced syllable.

        Hum is periodic too. So the syllable must rise above the background, or be strongly voiced and vary in power.
        """
        above_noise = segment_indices[self.local_snrs[segment_indices] > _FOREGROUND_SNR / 2]
        if len(above_noise) > _MIN_SYLLABLE_SEGMENTS:
            is_voiced = detect_voicing(self.samples, self.sample_rate, above_noise, _VOICED_CORRELATION)
            if is_voiced.sum() >= _MIN_SYLLABLE_SEGMENTS:
                return True
        subthreshold_indices = segment_indices[self.powers[segment_indices] < level / _ZEROED_WORD_RATIO]
        if len(subthreshold_indices) <= _MIN_SYLLABLE_SEGMENTS:
            return False
        voiced = subthreshold_indices[
            detect_voicing(self.samples, self.sample_rate, subthreshold_indices, _STRONGLY_VOICED_CORRELATION)
        ]
        if len(voiced) < _MIN_SYLLABLE_SEGMENTS:
            return False
        return bool(self.powers[voiced].max() > _MIN_WORD_MODULATION * self.powers[subthreshold_indices].min())
