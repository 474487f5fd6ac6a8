"""The reference level and the voice activity decision (VAD) for packets, computed from past samples alone.

The level follows a decaying peak of the frame power. A frame is active if a band rises above its running average by
more than noise would. Powers are relative to full scale, and a frame is 20 ms.
"""

import math

import numpy as np

from mixvox.arrays import Float32, Float64, Int64
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating

_MIN_POWER = 1e-14

# Voice activity. Band powers are natural logarithms.
_BAND_EDGES = np.array([4, 12, 28, 48, 72, 104, 136, 200, 280])  # in bins. Lower bins may contain rumble
_BACKGROUND_UPDATE_RATE = 1 / 8
# A band of noise stays within five standard deviations of its mean, in the Wilson–Hilferty approximation.
_MAX_BAND_RISES = 3 * np.log(1 + 5 * np.sqrt(2 / (9 * np.diff(_BAND_EDGES))))
_MAX_MEAN_RISE = 0.46  # the mean of all bands of noise stays within 2 dB
_MAX_ADJACENT_BAND_RISE = math.log(5)  # a band that exceeds the next lower one by more contains a tone or a modem
_MIN_INACTIVE_FRAMES = 25
_NOMINAL_POWER = 10 ** (-22 / 10)  # a typical talker
_MIN_INACTIVE_RATIO = 300  # inactive frames are at least 25 dB below the level or _NOMINAL_POWER, whichever is higher
_INACTIVE_POWER_RATIO = 1000  # of an inactive frame's level to its power: 30 dB. Training covers 25 to 65 dB

# The peak follower.
_PEAK_TO_LEVEL_RATIO = 5  # of the loudest frames of a phrase to its level
_HANGOVER_FRAMES = 5  # one syllable. The peak is then held until the next activity
_NEAR_PEAK_RATIO = 16  # a talker comes within 12 dB of their peak at least once in _PHRASE_FRAMES
_PHRASE_FRAMES = 40
_SLOW_DECAY = 0.99  # of the peak per frame, while the same talker speaks
_FAST_DECAY = 0.8  # of the peak per frame, once the talker has changed to a quieter one

# An interferer (a tone, beep or sweep) has a flat envelope for longer than a syllable does. If the power drops steeply
# just after it, the peak was the interferer's, and is reset.
_MAX_FLAT_RATIO = 1.12  # between the powers of consecutive hops
_MIN_FLAT_FRAMES = 5
_MIN_RESET_RATIO = 10  # of the peak to the frame's power
_RESET_WINDOW_FRAMES = 4

# Indices in the state. It is one array, because each array that is passed to a kernel adds time to every packet.
_PEAK_POWER = 0
_FRAME_POWER = 1
_FRAMES_SINCE_PEAK = 2
_FRAMES_SINCE_ACTIVITY = 3
_HOP_POWER = 4
_FLAT_FRAME_COUNT = 5
_FRAMES_SINCE_INTERFERER = 6
_BACKGROUND = 7  # the running average of each band's log power starts here


class LevelTracker:
    """Follows the level and the activity of one stream, whose frames have `hop` bins."""

    def __init__(self, hop: int) -> None:
        self._band_edges = _BAND_EDGES[min(hop, BIN_COUNT) >= _BAND_EDGES]
        self._state = np.zeros(_BACKGROUND + len(self._band_edges) - 1)
        self._state[_FRAMES_SINCE_INTERFERER] = _RESET_WINDOW_FRAMES
        self._state[_BACKGROUND:] = math.log(_MIN_POWER)

    def process_frames(self, mdct: Float32, hops: Float32) -> None:
        """Update the state. Row t of `hops` is the second half of the samples that row t of `mdct` was made from."""
        _update_state(mdct, hops, self._band_edges, self._state)

    @property
    def is_inactive(self) -> bool:
        """Whether the last _MIN_INACTIVE_FRAMES certainly contained only faint, stationary noise."""
        state = self._state
        if state[_FRAMES_SINCE_ACTIVITY] < _MIN_INACTIVE_FRAMES:
            return False
        level = max(state[_PEAK_POWER] / _PEAK_TO_LEVEL_RATIO, _NOMINAL_POWER)
        return bool(state[_FRAME_POWER] < level / _MIN_INACTIVE_RATIO)

    def compute_reference_rms(self, is_inactive: bool) -> float:
        """Return the current reference level. `is_inactive` says whether the frames will be coded as inactive."""
        inactive_level = is_inactive * _INACTIVE_POWER_RATIO * self._state[_FRAME_POWER]
        return math.sqrt(max(self._state[_PEAK_POWER] / _PEAK_TO_LEVEL_RATIO, inactive_level, _MIN_POWER))


@compile_fastmath
def _update_state(mdct: Float32, hops: Float32, band_edges: Int64, state: Float64) -> None:
    background = state[_BACKGROUND:]
    for t, frame in enumerate(mdct):
        power, total_rise, is_active = 0.0, 0.0, False
        for b in range(len(background)):
            band_energy = 0.0
            for k in range(band_edges[b], band_edges[b + 1]):
                band_energy += frame[k] * frame[k]
            rise = math.log(band_energy / (band_edges[b + 1] - band_edges[b]) + _MIN_POWER) - background[b]
            background[b] += _BACKGROUND_UPDATE_RATE * rise
            is_active |= rise > _MAX_BAND_RISES[b] or (
                b > 0 and background[b] > background[b - 1] + _MAX_ADJACENT_BAND_RISE
            )
            power += band_energy / len(frame)
            total_rise += rise
        is_active |= total_rise > _MAX_MEAN_RISE * len(background)
        state[_FRAMES_SINCE_ACTIVITY] = 0 if is_active else state[_FRAMES_SINCE_ACTIVITY] + 1
        if state[_FRAMES_SINCE_ACTIVITY] < _HANGOVER_FRAMES:
            is_near_peak = power * _NEAR_PEAK_RATIO > state[_PEAK_POWER]
            state[_FRAMES_SINCE_PEAK] = 0 if is_near_peak else state[_FRAMES_SINCE_PEAK] + 1
            state[_PEAK_POWER] *= _SLOW_DECAY if state[_FRAMES_SINCE_PEAK] < _PHRASE_FRAMES else _FAST_DECAY
        state[_PEAK_POWER] = max(state[_PEAK_POWER], power)
        state[_FRAME_POWER] = power
        _reset_peak_after_interferer(hops[t], state)


@compile_fastmath_nonallocating
def _reset_peak_after_interferer(hop_samples: Float32, state: Float64) -> None:
    """Set the peak to the frame's power if an interferer that set the peak has just ended.

    The envelope is measured on the samples, because the MDCT power of a tone varies with its phase.
    """
    power, previous_power = 0.0, state[_HOP_POWER]
    for sample in hop_samples:
        power += sample * sample / len(hop_samples)
    is_flat = max(power, previous_power) < _MAX_FLAT_RATIO * min(power, previous_power)
    state[_HOP_POWER] = power
    state[_FLAT_FRAME_COUNT] = state[_FLAT_FRAME_COUNT] + 1 if is_flat else 0

    peak = state[_PEAK_POWER]
    is_at_peak = peak / _PEAK_TO_LEVEL_RATIO < power < peak * _PEAK_TO_LEVEL_RATIO
    is_interferer = state[_FLAT_FRAME_COUNT] >= _MIN_FLAT_FRAMES and is_at_peak
    state[_FRAMES_SINCE_INTERFERER] = 0 if is_interferer else state[_FRAMES_SINCE_INTERFERER] + 1
    if 0 < state[_FRAMES_SINCE_INTERFERER] <= _RESET_WINDOW_FRAMES and state[_FRAME_POWER] * _MIN_RESET_RATIO < peak:
        state[_PEAK_POWER] = state[_FRAME_POWER]
