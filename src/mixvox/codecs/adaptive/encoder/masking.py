"""Simultaneous masking of a signal by another that is heard with it, as a pair's side signal is by its main signal.

The masked signal's coding noise need be no fainter than the masker's, so its reference level is raised to the masker's.
Where its whole spectrum is masked, only its envelope matters, so its rate parameter is lowered too.
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32, Float64, Int32
from mixvox.codecs.adaptive.encoder.frame_levels import FrameLevels
from mixvox.codecs.adaptive.encoder.level_quantizer import quantize_levels
from mixvox.codecs.adaptive.encoder.segments import POWER_EPSILON, apply_opening, dilate_mask
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.kernels.integer_layers import Q8_ONE

_BAND_STARTS = np.array([4, 12, 20, 32, 44, 60, 80, 104, 136, 176, 240])  # in bins; from 100 Hz up, about 2 Bark apart
_BAND_WIDTHS = np.diff(_BAND_STARTS, append=BIN_COUNT)

# A sound is *exposed* if it is far stronger than the masker for a syllable, like a faint word of opposite polarity in a
# pause. It did not affect the masker's level, and so must keep its own.
_MIN_EXPOSED_POWER_RATIO = 4
_MIN_EXPOSED_FRAMES = 5
_EXPOSED_RADIUS_FRAMES = 10

# A band is masked if its power is below this fraction of the masker's. Noise filling can replace noise but not a tone,
# so a band with spectral peaks must be fainter.
_MAX_MASKED_NOISE_RATIO = 10 ** (-6 / 10)
_MAX_MASKED_PEAK_RATIO = 10 ** (-25 / 10)
_MAX_NOISE_KURTOSIS = 6.5  # of a band's coefficients. That of Gaussian noise is 3
_THRESHOLD_POWER = 1e-4  # of the perceptual entropy, relative to the masker's reference level

# A frame's rate parameter is reduced, in Q8, if its unmasked bands have almost no perceptual entropy, if it has only
# stationary noise, or if that entropy is low.
_MAX_MASKED_ENTROPY, _MASKED_REDUCTION = 1.3, 3 * Q8_ONE // 2
_MAX_BACKGROUND_RATIO, _BACKGROUND_REDUCTION = 3, Q8_ONE
_MAX_FAINT_ENTROPY, _FAINT_REDUCTION = 4, Q8_ONE // 4
_MIN_RUN_FRAMES = 12  # a shorter run saves fewer bits than its two changes of rate parameter take
_REDUCTION_STEP = Q8_ONE // 4
# The faintest high band that a frame can store is this far below its level, and each step of reduction doubles it.
_HIGH_BAND_RANGE_OCTAVES = 11


class Masker(NamedTuple):
    """The masking signal during each frame of the masked one."""

    reference_rms: Float64
    band_powers: Float64  # (frames, bands), from `compute_band_powers`
    gains: Float64  # with which it is heard, relative to the masked signal


def compute_band_powers(mdct: Float32) -> Float64:
    """Return the contribution of each band to the mean square of each frame's samples."""
    return np.asarray(_sum_bands(np.square(mdct[:, :BIN_COUNT], dtype=np.float64)) / mdct.shape[1])


def apply_masking(mdct: Float32, levels: FrameLevels, masker: Masker) -> tuple[FrameLevels, Int32]:
    """Return the raised levels of the signal whose transform is `mdct`, and each frame's rate reduction."""
    band_powers = compute_band_powers(mdct)
    power_ratios = band_powers.sum(axis=1) / (masker.band_powers.sum(axis=1) + POWER_EPSILON)
    is_exposed = apply_opening(power_ratios, _MIN_EXPOSED_FRAMES) > _MIN_EXPOSED_POWER_RATIO
    is_exposed = dilate_mask(is_exposed, _EXPOSED_RADIUS_FRAMES)
    keeps_level = levels.is_inactive | is_exposed
    reference_rms = np.maximum(levels.reference_rms, masker.gains * masker.reference_rms * ~keeps_level)

    entropies = _measure_unmasked_entropies(mdct, band_powers, masker)
    is_background = band_powers[:, 1:].sum(axis=1) < _MAX_BACKGROUND_RATIO * np.square(levels.noise_rms)
    is_masked = levels.is_inactive | (entropies < _MAX_MASKED_ENTROPY)
    conditions = is_masked, is_masked | is_background, is_masked | is_background | (entropies < _MAX_FAINT_ENTROPY)
    reductions = np.select(
        [apply_opening(condition, _MIN_RUN_FRAMES) for condition in conditions],
        [_MASKED_REDUCTION, _BACKGROUND_REDUCTION, _FAINT_REDUCTION],
    )
    if mdct.shape[1] > BIN_COUNT:
        high_band = mdct[:, BIN_COUNT : 2 * BIN_COUNT]
        high_band_power = float(np.vecdot(high_band, high_band).mean()) / mdct.shape[1] + POWER_EPSILON
        margin_octaves = np.log2(np.sqrt(high_band_power) / reference_rms) + _HIGH_BAND_RANGE_OCTAVES
        reductions = np.minimum(reductions, _REDUCTION_STEP * np.floor(margin_octaves.clip(min=0)))
    raised_levels = levels._replace(reference_rms=reference_rms, attenuations=quantize_levels(reference_rms))
    return raised_levels, np.asarray(reductions * ((masker.gains > 0) & (levels.is_inactive | ~is_exposed)), np.int32)


def _measure_unmasked_entropies(mdct: Float32, band_powers: Float64, masker: Masker) -> Float64:
    """Return each frame's perceptual entropy in its unmasked bands, Σ ln(1 + power / threshold)."""
    fourth_moments = _sum_bands(np.square(np.square(mdct[:, :BIN_COUNT], dtype=np.float64))) / mdct.shape[1] ** 2
    has_peaks = _BAND_WIDTHS * fourth_moments > _MAX_NOISE_KURTOSIS * np.square(band_powers)
    power_gains = np.square(masker.gains)[:, None]
    max_ratios = np.where(has_peaks, _MAX_MASKED_PEAK_RATIO, _MAX_MASKED_NOISE_RATIO)
    is_unmasked = band_powers > max_ratios * power_gains * masker.band_powers
    thresholds = _THRESHOLD_POWER * power_gains * np.square(masker.reference_rms)[:, None] + POWER_EPSILON
    return np.asarray(np.vecdot(np.log1p(band_powers / thresholds), is_unmasked))


def _sum_bands(values: Float64) -> Float64:
    """Return the sum of each row of `values` over each band. A band above the Nyquist frequency has the sum 0."""
    padded = np.pad(values, [(0, 0), (0, BIN_COUNT - values.shape[1])]) if values.shape[1] < BIN_COUNT else values
    return np.asarray(np.add.reduceat(padded, _BAND_STARTS, axis=1))
