"""The reference level and the classification of each frame of a block: inactive, hum or click."""

import math
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array, Float32, Float64, Int32
from mixvox.codecs.adaptive.encoder.interferers import measure_hop_levels
from mixvox.codecs.adaptive.encoder.level_quantizer import quantize_levels
from mixvox.codecs.adaptive.encoder.spectrogram import Spectrogram
from mixvox.codecs.adaptive.spec import BIN_COUNT, SAMPLE_RATE
from mixvox.units import ceil_div

_INACTIVE_RMS_RATIO = 10 ** (35 / 20)  # of an inactive frame's level to its noise. Training covers 25 to 65 dB

# The high band would bias the level if it exceeds the core band in this fraction of the frames, or has this fraction
# of the energy.
_MAX_HIGH_BAND_FRACTION = 0.25
_NEGLIGIBLE_HIGH_BAND_RATIO = 3000  # a frame's high band is ignored if its energy is this far below the block's mean
_LOUD_HIGH_BAND_RATIO = 4  # to the core band's energy. Above it, the high band's coding error can exceed the speech's
_MAX_HIGH_BAND_RMS_RATIO = 10 ** (85 / 20)  # the bitstream cannot represent a high band much further above the level

_CLICK_PEAK_RANGE = 10 ** (60 / 20)  # a click further below the block's peak is only noise in the lowest bit
_CLICK_TO_LEVEL_RATIO = 2  # in RMS. At a ratio of 1, a click's flat spectrum would be coded like a fricative
_MAX_CLICK_CREST_FACTOR = 200  # exceeded only where the window attenuates most of the click


class FrameLevels(NamedTuple):
    """The arrays have one value for each frame."""

    reference_rms: Float64
    attenuations: Int32  # the quantised reference levels
    noise_rms: Float64  # of stationary noise above about 250 Hz, without tones and modems
    is_inactive: Array
    is_hum: Array  # whether the frame contains only hum, which tolerates more distortion
    is_click: Array  # whether it contains only clicks
    is_speech_beside_interferer: Array  # whether the block has an interferer, and this frame was measured without it
    relative_noise_rms: float  # the stationary noise over the reference level, averaged with 0 for inactive hops
    has_loud_high_band: bool  # whether the high band is far louder than the core band, excluding clicks


class _HighBandSummary(NamedTuple):
    biases_level: bool = False
    is_loud: bool = False  # as `FrameLevels.has_loud_high_band`
    max_frame_rms: float = 0


def measure_frame_levels(
    spectrogram: Spectrogram, sample_count: int, sample_rate: int, keep_noise: bool, level_factor: float
) -> FrameLevels:
    """Return the levels of a block of `sample_count` samples, multiplied by `level_factor`.

    A frame takes the higher level of its two hops, and is inactive or hum only if both are. With `keep_noise`, no frame
    is either. Only the core band's steps follow the level, so a strong high band is excluded from the measurement.
    """
    hop, is_click = spectrogram.hops.shape[1], _detect_clicks(spectrogram)
    high_band = _summarize_high_band(spectrogram.mdct, is_click) if hop > BIN_COUNT else _HighBandSummary()
    if high_band.biases_level:
        core_samples = spectrogram.core_hops[1:].ravel()[: ceil_div(sample_count * BIN_COUNT, hop)]
        samples = core_samples * np.float32(math.sqrt(BIN_COUNT / hop))
        hop_levels, is_interferer = measure_hop_levels(samples, spectrogram.core_mdct, SAMPLE_RATE, BIN_COUNT)
    else:
        samples = spectrogram.hops[1:].ravel()[:sample_count]
        hop_levels, is_interferer = measure_hop_levels(samples, spectrogram.mdct, sample_rate, hop)

    frame_indices, hop_count = np.arange(len(is_click)), len(is_interferer)
    first_hops, last_hops = np.maximum(frame_indices - 1, 0), np.minimum(frame_indices, hop_count - 1)
    levels = np.maximum(hop_levels.reference_rms[first_hops], hop_levels.reference_rms[last_hops])
    if is_click.any():
        click_levels = _measure_click_rms(spectrogram, is_click) / _CLICK_TO_LEVEL_RATIO
        levels[is_click] = np.minimum(levels[is_click], click_levels)
    levels = level_factor * np.maximum(levels, high_band.max_frame_rms / _MAX_HIGH_BAND_RMS_RATIO)
    is_inactive = hop_levels.is_inactive[first_hops] & hop_levels.is_inactive[last_hops] & ~is_click & (not keep_noise)
    if is_inactive.any():
        max_noise_rms = hop_levels.noise_rms[first_hops][is_inactive].max()
        levels[is_inactive] = np.maximum(levels[is_inactive], max_noise_rms * _INACTIVE_RMS_RATIO)
    active_noise_ratios = (hop_levels.noise_rms / hop_levels.reference_rms)[~hop_levels.is_inactive]
    return FrameLevels(
        reference_rms=levels,
        attenuations=quantize_levels(levels),
        noise_rms=hop_levels.noise_rms[first_hops],
        is_inactive=is_inactive,
        is_hum=hop_levels.is_hum[first_hops] & hop_levels.is_hum[last_hops] & (not keep_noise),
        is_click=is_click,
        is_speech_beside_interferer=~(is_interferer[first_hops] | is_interferer[last_hops]) & is_interferer.any(),
        relative_noise_rms=float(active_noise_ratios.sum()) / hop_count,
        has_loud_high_band=high_band.is_loud,
    )


def _summarize_high_band(mdct: Float32, is_click: Array) -> _HighBandSummary:
    """Compare the energy of the high band of `mdct` with that of its core band."""
    core_energies, high_energies = (np.vecdot(band, band) for band in (mdct[:, :BIN_COUNT], mdct[:, BIN_COUNT:]))
    core_energy, high_energy = float(core_energies.sum()), float(high_energies.sum())
    total_energy, frame_count = core_energy + high_energy, len(mdct)
    negligible_energy = total_energy / frame_count / _NEGLIGIBLE_HIGH_BAND_RATIO
    dominated_frame_count = int((high_energies > np.maximum(core_energies, negligible_energy)).sum())
    dominates_frames = dominated_frame_count > _MAX_HIGH_BAND_FRACTION * frame_count
    return _HighBandSummary(
        biases_level=dominates_frames or high_energy > _MAX_HIGH_BAND_FRACTION * total_energy,
        is_loud=float(high_energies @ ~is_click) > _LOUD_HIGH_BAND_RATIO * core_energy,
        max_frame_rms=math.sqrt(high_energies.max() / mdct.shape[1]),
    )


def _measure_click_rms(spectrogram: Spectrogram, is_click: Array) -> Float32:
    """Return the RMS of the core band in each frame that `is_click` selects."""
    rms = np.linalg.norm(spectrogram.core_mdct[is_click], axis=1) / math.sqrt(spectrogram.hops.shape[1])
    return np.asarray(np.maximum(rms, spectrogram.sparse_peaks[is_click] / _MAX_CLICK_CREST_FACTOR))


def _detect_clicks(spectrogram: Spectrogram) -> Array:
    """Return whether each frame contains only clicks.

    A click makes both of the frames that overlap it sparse. The onset of a longer sound makes only one sparse.
    """
    is_sparse = spectrogram.sparse_peaks > spectrogram.peak / _CLICK_PEAK_RANGE
    is_sparse_pair = is_sparse[1:] & is_sparse[:-1]
    return np.asarray(np.concatenate([is_sparse_pair, [False]]) | np.concatenate([[False], is_sparse_pair]))
