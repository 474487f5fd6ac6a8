"""Selection of the parameters above 8 kHz: each band's energy, and its quantiser resolution.

A band with resolution 0 is made by bandwidth extension. Loud bands, tones and clicks get a higher resolution, and so
coded coefficients. A log RMS is to base 2, and relative to the reference level.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Array, Float32, Int32, Int64
from mixvox.codecs.adaptive.bitstream.high_band import MAX_ENERGY_INDEX, MAX_RESOLUTION, HighBand
from mixvox.codecs.adaptive.bitstream.rate_parameter import compute_operating_point
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.codecs.adaptive.synthesis.high_band import compute_energy_scale, compute_rms_and_step
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating
from mixvox.kernels.elementary import approximate_log2, clamp_float32
from mixvox.kernels.integer_layers import Q8_ONE

_POWER_EPSILON = f32(1e-30)
_SILENT_LOG_RMS = f32(-50)

# Bandwidth extension cannot reproduce a tone or a click, so those have a minimum resolution. These values apply at a
# rate conditioning of 0. The maximum conditioning adds 2.
_MIN_TONE_RESOLUTION = 4  # also for clicks
_MIN_WIDE_TONE_RESOLUTION = 2  # a tone is further above the RMS of a wide band, so it needs less
_NO_MIN_RESOLUTION = -2
_MAX_NARROW_BAND_BINS = 80
_CLICK_RESOLUTION_TAPER = 2  # the reduction at the top of the band, so that a falling rate narrows a click gradually

# A band contains a tone if its strongest bin has both this fraction of its energy and this energy.
_MIN_TONE_FRACTION = 0.35
_MIN_TONE_ENERGY = 2.0**-5
_MIN_TONE_TO_CORE_RATIO = 10  # a fainter tone also counts if it has this many times the energy of the core band
_MIN_LEAKAGE_DROP = 2  # in log RMS, from a band of noise to its leakage in the adjacent band

# A band contains a click if it is louder than _MIN_CLICK_LOG_RMS, and far louder than 40 ms earlier and later.
_MIN_CLICK_LOG_RMS = -4.5
_MIN_CLICK_RISE = 3  # in log RMS
_CLICK_CONTEXT_FRAMES = 2

# The waveform of loud noise would take most of the bits. So the step of a band of noise is relative to its sustained
# log RMS plus this margin, and its resolution is then 0 below quality 9.
_NOISE_MARGIN = 3
_MIN_NOISE_TO_PEAK_RATIO = 5.5  # of a band's energy to its strongest bin's. Noise has more, and two tones have less
_STATIONARY_STRIDE_FRAMES = 12  # a stationary sound lasts twice this long, and a fricative or a sweep does not
_MAX_STATIONARY_RISE = 1  # of a stationary sound's log RMS above its sustained part
_FIRST_NONSPEECH_BIN = 640  # 16 kHz, above which no fricative is loud
_NONSPEECH_MARGIN = 7.5  # with a size target, a stationary sound there gets only the bits that speech cannot use
_MAX_SPEECH_LOG_RMS = 2  # of the whole high band

# Quantisation.
_ENERGY_HYSTERESIS = 0.75  # a band keeps its previous energy index within this distance, so stationary noise is cheap
_MAX_LOG_STEP_OFFSET = 3 * Q8_ONE  # the upper limit on the `log_step_offset` that is added to `max_log_step`
_LOG_STEP_MARGIN = 3.5  # the high band's log step lies this far below that sum
_RESOLUTION_PER_OCTAVE = 2  # resolution 1 has a step equal to the band's RMS, and 2 more halve the step


class HighBandAnalysis(NamedTuple):
    """Arrays with shape (frames, bands)."""

    log_rms: Float32
    log_step_references: Float32  # the log RMS that the step is relative to. It is 0 for the reference level
    min_resolutions: Float32  # at a rate conditioning of 0


@compile_fastmath
def analyze_high_band(
    mdct: Float32, mdst: Float32, inverse_gains: Float32, band_edges: Int64, is_click: Array, has_size_target: bool
) -> HighBandAnalysis:
    """Return the measurements that do not depend on the rate parameter.

    `inverse_gains` scale each frame to a reference level of 1. `band_edges` are bin indices, counted from BIN_COUNT.
    """
    frame_count, band_count = len(mdct), len(band_edges) - 1
    fields, is_noise = np.empty((3, frame_count, band_count), f32), np.empty((frame_count, band_count), np.bool_)
    log_rms, log_references, min_resolutions = fields[0], fields[1], fields[2]

    # Measure each band, and detect tones.
    for t in range(frame_count):
        core_energy, high_band_energy = (
            _measure_energy_and_peak(mdct[t, :BIN_COUNT], mdst[t], inverse_gains[t])[0],
            f32(0),
        )
        for b in range(band_count):
            start, stop = BIN_COUNT + band_edges[b], BIN_COUNT + band_edges[b + 1]
            energy, peak = _measure_energy_and_peak(mdct[t, start:stop], mdst[t, start:stop], inverse_gains[t])
            log_rms[t, b] = _compute_log_rms(energy, stop - start)
            is_noise[t, b] = energy > _MIN_NOISE_TO_PEAK_RATIO * peak
            min_tone_energy = min(_MIN_TONE_ENERGY, _MIN_TONE_TO_CORE_RATIO * float(core_energy))
            is_tone = peak > max(_MIN_TONE_FRACTION * float(energy), min_tone_energy)
            is_wide = stop - start > _MAX_NARROW_BAND_BINS
            tone_resolution = _MIN_WIDE_TONE_RESOLUTION if is_wide else _MIN_TONE_RESOLUTION
            min_resolutions[t, b] = tone_resolution if is_tone else _NO_MIN_RESOLUTION
            high_band_energy += energy
        # A high band that is far louder than the reference level is coded relative to its own RMS.
        total_log_rms = _compute_log_rms(high_band_energy, BIN_COUNT)
        for b in range(band_count):
            log_references[t, b] = total_log_rms if total_log_rms > (0 if is_click[t] else _MAX_SPEECH_LOG_RMS) else 0

    # Compare each band with nearby frames, to detect clicks and stationary sounds.
    for t in range(frame_count):
        earlier, later = max(t - _CLICK_CONTEXT_FRAMES, 0), min(t + _CLICK_CONTEXT_FRAMES, frame_count - 1)
        for b in range(band_count):
            current, context = log_rms[t, b], max(log_rms[earlier, b], log_rms[later, b])
            if current > _MIN_CLICK_LOG_RMS and (is_click[t] or current > context + _MIN_CLICK_RISE):
                taper = _CLICK_RESOLUTION_TAPER * is_click[t] * band_edges[b] / band_edges[-1]
                min_resolutions[t, b] = _MIN_TONE_RESOLUTION - taper
                continue
            first_bin, log_reference = BIN_COUNT + band_edges[b], log_references[t, b]
            sustained = _measure_sustained_log_rms(log_rms, t, b, first_bin)
            if has_size_target and first_bin >= _FIRST_NONSPEECH_BIN and sustained > current - _MAX_STATIONARY_RISE:
                log_references[t, b] = max(log_reference, sustained + _NONSPEECH_MARGIN)
                min_resolutions[t, b] = _NO_MIN_RESOLUTION
            elif is_noise[t, b]:
                log_references[t, b] = max(log_reference, sustained + _NOISE_MARGIN)
            # The leakage of loud noise into an adjacent band resembles a tone.
            for neighbour in (max(b - 1, 0), min(b + 1, band_count - 1)):
                if is_noise[t, neighbour] and log_rms[t, neighbour] > max(current + _MIN_LEAKAGE_DROP, 0):
                    min_resolutions[t, b] = _NO_MIN_RESOLUTION
    return HighBandAnalysis(log_rms, log_references, min_resolutions)


@compile_fastmath_nonallocating
def _measure_energy_and_peak(mdct: Float32, mdst: Float32, gain: np.float32) -> tuple[np.float32, np.float32]:
    """Return the sum and the maximum of the energies of the `len(mdct)` complex bins, after scaling by `gain`."""
    total_energy, peak_bits = f32(0), np.int32(0)
    for k in range(len(mdct)):
        energy = (gain * mdct[k]) ** 2 + (gain * mdst[k]) ** 2
        total_energy += energy
        peak_bits = max(peak_bits, f32(energy).view(np.int32))  # an integer maximum is vectorised
    return total_energy, np.int32(peak_bits).view(f32)


@compile_fastmath_nonallocating
def _compute_log_rms(energy: np.float32, bin_count: int) -> np.float32:
    """Return the log RMS of one real coefficient, given the `energy` of `bin_count` complex bins."""
    return f32(0.5) * approximate_log2(energy / f32(2 * bin_count) + _POWER_EPSILON)


@compile_fastmath_nonallocating
def _measure_sustained_log_rms(log_rms: Float32, t: int, b: int, first_bin: int) -> np.float32:
    """Return the log RMS that band `b` sustains for two strides, either up to frame `t` or from it on."""
    # A packet is too short for this test, so every sound above the range of speech counts as sustained.
    if len(log_rms) <= 4 * _STATIONARY_STRIDE_FRAMES and first_bin >= _FIRST_NONSPEECH_BIN:
        return f32(log_rms[t, b])
    sustained = _SILENT_LOG_RMS
    for stride in (-_STATIONARY_STRIDE_FRAMES, _STATIONARY_STRIDE_FRAMES):
        if 0 <= t + 2 * stride < len(log_rms):
            sustained = max(sustained, min(log_rms[t, b], log_rms[t + stride, b], log_rms[t + 2 * stride, b]))
    return sustained


@compile_fastmath
def quantize_high_band(
    mdct: Float32, inverse_gains: Float32, analysis: HighBandAnalysis, rate_parameters: Int32, high_band: HighBand
) -> None:
    """Write the energies, the resolutions and the indices of `high_band`, for each frame's rate parameter."""
    for t in range(len(mdct)):
        point = compute_operating_point(rate_parameters[t])
        min_log_rms, energy_step = compute_energy_scale(point)
        log_step = (point.max_log_step + min(point.log_step_offset, _MAX_LOG_STEP_OFFSET)) / Q8_ONE - _LOG_STEP_MARGIN
        for b in range(len(high_band.band_edges) - 1):
            log_rms = analysis.log_rms[t, b]
            previous_energy_index = high_band.energy_indices[t - 1, b] if t else 0
            unrounded = clamp_float32((log_rms - min_log_rms) / energy_step, 0, MAX_ENERGY_INDEX)
            energy_index = (
                previous_energy_index
                if abs(unrounded - previous_energy_index) < _ENERGY_HYSTERESIS
                else round(unrounded)
            )
            high_band.energy_indices[t, b] = energy_index

            min_resolution = max(analysis.min_resolutions[t, b] + 2 * point.rate_conditioning / Q8_ONE, 0)
            octaves_above_step = log_rms - analysis.log_step_references[t, b] - log_step
            resolution = max(1 + _RESOLUTION_PER_OCTAVE * octaves_above_step, min_resolution)
            high_band.resolutions[t, b] = resolution = min(int(resolution), MAX_RESOLUTION) if energy_index else 0
            if resolution:
                scale = inverse_gains[t] / compute_rms_and_step(point, energy_index, int(resolution))[1]
                for k in range(high_band.band_edges[b], high_band.band_edges[b + 1]):
                    high_band.indices[t, k] = np.rint(mdct[t, BIN_COUNT + k] * scale)
