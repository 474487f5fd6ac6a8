"""The high band, above 8 kHz, where speech is mostly noise. Its entropy model is a set of fixed formulas.

Each subband has an energy and a resolution in every pair of frames. Resolution 0 selects noise of that energy. Any
other resolution sets the quantiser step with which the subband's coefficients are coded.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Array, Float32, Int64, UInt8
from mixvox.codecs.legacy import two_gaussians
from mixvox.codecs.legacy.range_decoder import RangeDecoder
from mixvox.codecs.legacy.spec import BIN_COUNT, OperatingPoint
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.elementary import approximate_log2, clamp_float32

# The first bin of each subband. They are 1 kHz wide up to 16 kHz, 2 kHz wide up to 24 kHz, and then 6 kHz wide.
_SUBBAND_START_BINS = np.array([*range(BIN_COUNT, 320, 20), *range(320, 480, 40), *range(480, 1920, 120)])
_MAX_ENERGY = 64
_MAX_RESOLUTION = 48
_MAX_LOG_RMS = 16  # above any real signal, and low enough that a corrupt payload cannot cause an overflow


class _MixtureShape(NamedTuple):
    """The parameters of a mixture other than its mean and its scale."""

    log_scale_offset: float
    weight: float


# An energy is predicted to have changed since the previous pair by a fraction of what the subband below it did. Its
# scale grows with that subband's change and prediction error, and with its own previous change.
_CHANGE_PREDICTION_WEIGHT = f32(0.75)
_BASE_SCALE = f32(0.5)
_LOWEST_SUBBAND_BASE_SCALE = f32(0.9)
_SCALE_PER_VARIATION = f32(0.15)
_SILENT_SUBBAND_SCALE = f32(0.15)  # a silent subband nearly always stays silent
_ENERGY_SHAPE = _MixtureShape(0.3, 1.0)

# If a subband's coefficients were coded in the previous pair, its resolution is predicted to follow its energy.
# If it was noise, the resolution is usually 0 again, but the distribution has a wide tail.
_AFTER_CODED_SCALE, _AFTER_CODED_SHAPE = f32(1.2), _MixtureShape(0.5, 1.0)
_AFTER_NOISE_SCALE, _AFTER_NOISE_SHAPE = f32(0.5), _MixtureShape(2.5, 6.0)

# An index's variance is a weighted mean of the one that the resolution implies, a running average over the lower bins,
# and the square of the same bin's index in the previous frame.
_IMPLIED_WEIGHT, _LOWER_BINS_WEIGHT, _PREVIOUS_FRAME_WEIGHT = f32(0.2), f32(0.5), f32(0.3)
_NEAREST_BIN_WEIGHT = f32(0.4)  # in that running average
_INDEX_SHAPE = _MixtureShape(0.0, 0.0)


class HighBand(NamedTuple):
    """The high band's symbols, which are all integers."""

    energies: Float32  # (pairs, subbands): 0 for silence, or else the log RMS on the scale of `_compute_rms_and_steps`
    resolutions: Float32  # (pairs, subbands)
    indices: Float32  # (frames, bins above BIN_COUNT)


def read_high_band(decoder: RangeDecoder, pair_count: int, bin_count: int) -> HighBand:
    """Read the symbols of `pair_count` pairs of frames that have `bin_count` bins above the core band."""
    band_edges = _compute_band_edges(bin_count)
    shape = pair_count, len(band_edges) - 1
    high_band = HighBand(np.zeros(shape, f32), np.zeros(shape, f32), np.zeros((2 * pair_count, bin_count), f32))
    _read_subbands(decoder, np.empty((two_gaussians.PARAMETER_COUNT, 1), f32), high_band, band_edges)
    return high_band


def _compute_band_edges(bin_count: int) -> Int64:
    """Return the first bin of each subband and then `bin_count`, all counted from BIN_COUNT."""
    start_bins = _SUBBAND_START_BINS[: _SUBBAND_START_BINS.searchsorted(BIN_COUNT + bin_count)]
    return np.append(start_bins - BIN_COUNT, bin_count)


@compile_nonallocating
def _read_subbands(decoder: RangeDecoder, scratch: Float32, high_band: HighBand, band_edges: Int64) -> None:
    energies, resolutions, indices = high_band
    for pair in range(len(energies)):
        change = residual = f32(0)  # the latest energy's change from the previous pair, and its prediction error
        for band in range(energies.shape[1]):
            previous_energy = energies[pair - 1, band] if pair else f32(0)
            previous_change = abs(previous_energy - energies[pair - 2, band]) if pair > 1 else f32(1)
            mean = max(previous_energy + _CHANGE_PREDICTION_WEIGHT * change, f32(0))
            if band and not mean:
                scale = _SILENT_SUBBAND_SCALE
            else:
                variation = abs(change) + residual + previous_change
                scale = (_BASE_SCALE if band else _LOWEST_SUBBAND_BASE_SCALE) + _SCALE_PER_VARIATION * variation
            _read_value(decoder, scratch, energies[pair, band:], mean, scale, _ENERGY_SHAPE)
            energies[pair, band] = energy = clamp_float32(energies[pair, band], 0, _MAX_ENERGY)
            change, residual = energy - previous_energy, abs(energy - mean)
            if not energy:
                continue

            previous_resolution, out = resolutions[pair - 1, band] if pair else f32(0), resolutions[pair, band:]
            if previous_resolution:
                _read_value(decoder, scratch, out, previous_resolution + change, _AFTER_CODED_SCALE, _AFTER_CODED_SHAPE)
            else:
                _read_value(decoder, scratch, out, f32(0), _AFTER_NOISE_SCALE, _AFTER_NOISE_SHAPE)
            out[0] = resolution = clamp_float32(out[0], 0, _MAX_RESOLUTION)
            if resolution:
                for t in range(2 * pair, 2 * pair + 2):
                    _read_indices(decoder, scratch, resolution, indices, t, band_edges[band], band_edges[band + 1])


@compile_nonallocating
def _read_indices(
    decoder: RangeDecoder, scratch: Float32, resolution: np.float32, indices: Float32, t: int, start: int, stop: int
) -> None:
    """Read `indices[t, start:stop]`, which is one subband of one frame."""
    implied_variance = f32(1 << (int(resolution) - 1))
    lower_variance = implied_variance
    for k in range(start, stop):
        previous_index = indices[t - 1, k] if t else f32(0)
        variance = _IMPLIED_WEIGHT * implied_variance + _LOWER_BINS_WEIGHT * lower_variance
        variance += _PREVIOUS_FRAME_WEIGHT * previous_index * previous_index
        _read_value(decoder, scratch, indices[t, k:], f32(0), np.sqrt(variance), _INDEX_SHAPE)
        lower_variance += _NEAREST_BIN_WEIGHT * (indices[t, k] * indices[t, k] - lower_variance)


@compile_nonallocating
def _read_value(
    decoder: RangeDecoder, scratch: Float32, out: Float32, mean: np.float32, scale: np.float32, shape: _MixtureShape
) -> None:
    """Read one integer into `out[0]`. `scratch` holds the parameters of one mixture."""
    scratch[two_gaussians.MEAN, 0] = mean
    scratch[two_gaussians.LOG_SCALE, 0] = approximate_log2(scale)
    scratch[two_gaussians.LOG_SCALE_OFFSET, 0] = shape.log_scale_offset
    scratch[two_gaussians.WEIGHT, 0] = shape.weight
    two_gaussians.decode_values(decoder.state, decoder.buffer, out[:1], scratch)


def synthesize_high_band(high_band: HighBand, point: OperatingPoint, noise_sign_bits: UInt8) -> Float32:
    """Return the MDCT coefficients, with the shape (frames, bins above BIN_COUNT)."""
    bin_count = high_band.indices.shape[1]
    rms, steps = _compute_rms_and_steps(high_band, point)
    signs = 2 * noise_sign_bits.astype(np.float32) - 1
    coded = high_band.indices.reshape(-1, 2, bin_count) * _expand_to_bins(steps, bin_count)
    noise = signs.reshape(-1, 2, bin_count) * _expand_to_bins(rms * (high_band.resolutions == 0), bin_count)
    return np.asarray(coded + noise).reshape(-1, bin_count)


def _compute_rms_and_steps(high_band: HighBand, point: OperatingPoint) -> tuple[Float32, Float32]:
    """Return the RMS and the quantiser step of each subband of each pair.

    At higher bit rates the energy scale starts lower and has finer units. At resolution 1 the step equals the RMS, and
    each further unit makes it 3 dB smaller.
    """
    min_log_rms = -11.5 - 4 * point.rate_conditioning - 2.5 * min(point.log_step_offset, 6)
    octaves_per_unit = 1 - min(point.rate_conditioning, 0.25) + 0.5 * max(-point.rate_conditioning, 0)
    log_rms = np.minimum(min_log_rms + octaves_per_unit * high_band.energies, _MAX_LOG_RMS)
    rms = np.exp2(log_rms) * (high_band.energies > 0)
    return rms, rms * np.exp2((1 - high_band.resolutions) / 2)


def _expand_to_bins(values: Array, bin_count: int) -> Array:
    """Return (pairs, subbands) `values` as (pairs, 1, `bin_count`), which broadcasts over each pair's two frames."""
    return np.repeat(values, np.diff(_compute_band_edges(bin_count)), axis=1)[:, None]
