"""The encoder-only routines of the papers' codecs. They choose what is stored, so no decoder depends on them."""

from functools import partial

import numpy as np

from mixvox.arrays import Float32, Float64, UInt8
from mixvox.dsp.amplitude_warping import Warping, warp_with_correction
from mixvox.dsp.linear_prediction import compute_autocorrelation, convert_filters_to_lsf, solve_levinson
from mixvox.quantizers import uniform
from mixvox.quantizers.search.step import find_step_for_budget
from mixvox.units import ceil_div

_LPC_WINDOW = np.hanning(280 + 2)[1:-1]  # 35 ms at 8 kHz, without the two zeros at the ends
_WHITE_NOISE_CORRECTION = 1e-7  # Noise at −70 dB is added to the autocorrelation, so that a tone has a stable filter.
_STEP_SEARCH_STRIDES = (8, 1)  # A search on every eighth frame gives the starting point for the search on all frames.


def warp_to_vectors(samples: Float32, warping: Warping, dimension: int, shape_gain: bool) -> tuple[Float64, float]:
    """Return the warped, zero-padded `samples` as normalised rows of `dimension` values, and the block's level.

    With `shape_gain` the loudest row has an RMS of 1, and otherwise all rows together do. The level is the factor that
    restores the original scale after the inverse warp.
    """
    peak = float(np.abs(samples).max(initial=0)) or 1.0
    padded = np.zeros(ceil_div(len(samples), dimension) * dimension, np.float32)
    padded[: len(samples)] = samples / np.float64(peak)
    vectors = warp_with_correction(padded, warping).reshape(-1, dimension).astype(np.float64)
    powers = np.vecdot(vectors, vectors) / dimension
    rms = float(np.sqrt(powers.max() if shape_gain else powers.mean()))
    return vectors / (rms or 1), peak * rms ** (1 / warping.exponent)


def separate_gains(vectors: Float64, gain_table: Float64) -> tuple[UInt8, Float64]:
    """Return the index in `gain_table` of each row's RMS, and the rows divided by those gains, which are the shapes.

    This is the open-loop shape-gain quantiser of Samuelsson's section 2.4. Index 0 stands for silence.
    """
    thresholds = _compute_gain_thresholds(gain_table, silence_threshold=gain_table[1] / 4)
    gain_indices = np.searchsorted(thresholds, np.sqrt(np.vecdot(vectors, vectors) / vectors.shape[1]))
    return gain_indices.astype(np.uint8), vectors / gain_table[np.maximum(gain_indices, 1), None]


def quantize_frame_gains(gains: Float32, gain_table: Float64, min_level: float) -> tuple[float, UInt8]:
    """Return the block's level, which is the largest of `gains`, and the index in `gain_table` of each gain / level."""
    level = float(np.float32(max(float(gains.max()), min_level)))
    thresholds = _compute_gain_thresholds(gain_table, silence_threshold=0)
    return level, np.searchsorted(thresholds, gains / level).astype(np.uint8)


def _compute_gain_thresholds(gain_table: Float64, silence_threshold: float) -> Float64:
    """Return the decision thresholds of `gain_table`. Between non-zero gains, they are the geometric means."""
    return np.append(silence_threshold, np.sqrt(gain_table[1:-1] * gain_table[2:]))


def estimate_lsf(samples: Float32, order: int, frame_length: int, hop_length: int, model_count: int) -> Float64:
    """Return (`model_count`, `order`) line spectral frequencies in cycles per sample, by the autocorrelation method.

    Window j is centred on the frame that starts at sample j × `hop_length`. Silence gives a flat spectrum.
    """
    window_length = len(_LPC_WINDOW)
    padded = np.pad(samples, ((window_length - frame_length) // 2, window_length + hop_length))
    segments = np.lib.stride_tricks.sliding_window_view(padded, window_length)[::hop_length][:model_count]
    autocorrelations = compute_autocorrelation(segments * _LPC_WINDOW, order)
    autocorrelations[:, 0] *= 1 + _WHITE_NOISE_CORRECTION
    return convert_filters_to_lsf(solve_levinson(autocorrelations)[0])


def encode_within_budget(
    coefficients: Float64, deviations: Float64, byte_budget: int, min_step: float
) -> tuple[float, bytes]:
    """Return the smallest uniform step at which `coefficients` are entropy coded in `byte_budget`, and those bytes.

    `coefficients` and their standard `deviations` have the shape (frames, K).
    """
    step = 2 ** (-8 * byte_budget / coefficients.size) / 8  # The initial estimate halves with each bit per value.
    for stride in _STEP_SEARCH_STRIDES:
        subset = coefficients[::stride]
        encode_at_step = partial(uniform.encode, subset, deviations[::stride])
        subset_budget = ceil_div(byte_budget * len(subset), len(coefficients))
        step, data = find_step_for_budget(encode_at_step, subset_budget, step, min_step, subset.size)
    return step, data
