"""Selection of the rate parameter: from a table for a quality, or by a search for a size.

The tables give rate parameters as real numbers. The bitstream has them in Q8, that is, multiplied by Q8_ONE.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from mixvox.arrays import Array
from mixvox.codecs.adaptive.bitstream.rate_parameter import RATE_PARAMETERS
from mixvox.codecs.adaptive.encoder.frame_levels import FrameLevels
from mixvox.kernels.integer_layers import Q8_ONE
from mixvox.units import bytes_to_bitrate

type PayloadEncoder = Callable[[int], bytes]  # encodes the same frames at the given rate parameter

_RATE_PARAMETERS_BY_QUALITY = (-0.83, -0.6, -0.4, -0.2, -0.05, 0.1, 0.27, 0.47, 0.85, 1.45, 2.2)

# Stationary noise masks the coding error. These reductions keep noisy speech under twice the bit rate of clean speech.
_NOISE_LEVELS_DB = (-14, -9, -4)  # relative to the reference level
_NOISE_RATE_REDUCTIONS = (0, 0.25, 0.55)
_HUM_RATE_REDUCTION = 0.5
_REDUCTION_FADE_QUALITIES = 2  # the reductions fade to 0 over this range below _KEEP_NOISE_MIN_QUALITY

# Nothing masks the coding error of a tone or a click, and both take few bits.
_TONE_RATE_INCREASE = 0.5
_MIN_CLICK_RATE_PARAMETER = Q8_ONE // 4

# From these targets up, noise is coded like any other sound.
_KEEP_NOISE_MIN_QUALITY = 9
_KEEP_NOISE_MIN_KBPS = 48
_HIGH_RATE_LEVEL_FACTOR = 1.7

# The bit rates of typical speech at 16 kHz. They affect only how fast the search for a size converges.
_TYPICAL_RATE_PARAMETERS = Q8_ONE * np.array((-5, -1.75, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2, 3, 5, 11))
_TYPICAL_LOG_KBPS = np.log((0.5, 1, 2.3, 4, 5.65, 8.7, 13.5, 19.9, 35, 68, 99, 164, 361))
_RELATIVE_SIZE_TOLERANCE = 0.02
_MAX_SECANT_STEPS = 5  # the search then changes to bisection
_MIN_SECANT_SLOPE, _MAX_SECANT_SLOPE = 0.25, 4


def should_keep_noise(quality: float, bitrate: float | None) -> bool:
    """Return whether background noise keeps its waveform. `quality` applies only if `bitrate`, in kb/s, is None."""
    return quality >= _KEEP_NOISE_MIN_QUALITY if bitrate is None else bitrate >= _KEEP_NOISE_MIN_KBPS


def select_level_factor(bitrate: float | None) -> float:
    """Return the factor to apply to the reference levels at `bitrate` kb/s.

    With a higher level, the same size needs a higher rate parameter. The error is then whiter, and so has less energy.
    """
    return _HIGH_RATE_LEVEL_FACTOR if bitrate is not None and bitrate >= _KEEP_NOISE_MIN_KBPS else 1


def convert_quality_to_rate_parameter(quality: float) -> float:
    """Return the unrounded Q8 rate parameter for clean speech at a `quality` from 0 to 10."""
    return Q8_ONE * float(np.interp(quality, range(len(_RATE_PARAMETERS_BY_QUALITY)), _RATE_PARAMETERS_BY_QUALITY))


def select_rate_parameters(quality: float, levels: FrameLevels, is_tonal: bool) -> Array:
    """Return each frame's rate parameter at `quality`: lower in noise or hum, and higher for tones and clicks."""
    noise_db = 20 * math.log10(levels.relative_noise_rms + 1e-9)
    noise_reduction = np.interp(noise_db, _NOISE_LEVELS_DB, _NOISE_RATE_REDUCTIONS)
    fade = min(max(_KEEP_NOISE_MIN_QUALITY - quality, 0) / _REDUCTION_FADE_QUALITIES, 1)
    reductions = np.maximum(noise_reduction, _HUM_RATE_REDUCTION * levels.is_hum) * fade
    increases = _TONE_RATE_INCREASE * (is_tonal & ~levels.is_speech_beside_interferer)
    rate_parameters = convert_quality_to_rate_parameter(quality) + Q8_ONE * (increases - reductions)
    np.maximum(rate_parameters, _MIN_CLICK_RATE_PARAMETER, where=levels.is_click, out=rate_parameters)
    return np.asarray(np.rint(rate_parameters), np.int32)


def encode_to_nearest_size(encode: PayloadEncoder, target_bytes: float, duration_seconds: float) -> bytes:
    """Return the payload whose size is nearest to `target_bytes`. Speech usually takes two or three passes."""
    payloads = []
    for _, payload in search_rate_parameters(encode, target_bytes, duration_seconds, RATE_PARAMETERS):
        payloads.append(payload)
        if abs(len(payload) - target_bytes) <= max(_RELATIVE_SIZE_TOLERANCE * target_bytes, 1):
            break
    return min(payloads, key=lambda payload: abs(len(payload) - target_bytes))


def search_rate_parameters(
    encode: PayloadEncoder,
    target_bytes: float,
    duration_seconds: float,
    candidates: range,
    initial_estimate: float | None = None,
) -> Iterator[tuple[int, bytes]]:
    """Yield rate parameters from `candidates` and their payloads, whose sizes converge to `target_bytes`.

    The caller stops when a payload is acceptable. Otherwise the search ends when the bracket contains no candidate.
    """

    def linearize_size(byte_count: float) -> float:
        """Return the rate parameter at which typical speech has this size. It is nearly linear in the actual one."""
        log_kbps = math.log(bytes_to_bitrate(max(byte_count, 1), duration_seconds))
        return float(np.interp(log_kbps, _TYPICAL_LOG_KBPS, _TYPICAL_RATE_PARAMETERS))

    linear_target = linearize_size(target_bytes)
    estimate = linear_target if initial_estimate is None else initial_estimate
    trials: list[tuple[int, float]] = []
    while candidates:
        index = min(max(round((estimate - candidates.start) / candidates.step), 0), len(candidates) - 1)
        rate_parameter = candidates[index]
        payload = encode(rate_parameter)
        yield rate_parameter, payload
        candidates = candidates[index + 1 :] if len(payload) < target_bytes else candidates[:index]

        linear_size, slope = linearize_size(len(payload)), 1.0
        if trials:
            previous_parameter, previous_size = trials[-1]
            slope = (linear_size - previous_size) / (rate_parameter - previous_parameter)
            slope = min(max(slope, _MIN_SECANT_SLOPE), _MAX_SECANT_SLOPE)
        trials.append((rate_parameter, linear_size))
        if len(trials) < _MAX_SECANT_STEPS:
            estimate = rate_parameter + (linear_target - linear_size) / slope
        else:
            estimate = (candidates.start + candidates.stop) / 2
