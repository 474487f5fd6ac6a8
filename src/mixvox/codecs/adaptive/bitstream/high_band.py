"""The symbols of the high band, which is the spectrum above 8 kHz.

There is too little such speech to train on, so the entropy model is a set of fixed formulas. The high band is divided
into subbands, and each has an energy and a resolution in every frame. Resolution 0 selects bandwidth extension at that
energy. Any other resolution sets the quantiser step with which the subband's coefficients are coded.

Normative (bit-exact).
"""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from mixvox.arrays import Float32, Int32, Int64
from mixvox.codecs.adaptive.bitstream.frames import MAX_CONTEXT_MAGNITUDE
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams, get_slice_coder
from mixvox.codecs.adaptive.model import ProbabilityTables
from mixvox.codecs.adaptive.spec import BIN_COUNT, SLICE_FRAMES
from mixvox.entropy.tables import Coder, code_flag, code_value, code_value_with_mean
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating
from mixvox.kernels.integer_layers import Q8_ONE, compute_log2_q8

MAX_ENERGY_INDEX = 64
MAX_RESOLUTION = 40

# The first bin of each subband. They are 1 kHz wide up to 16 kHz, 2 kHz wide up to 24 kHz, and then 6 kHz wide.
_SUBBAND_START_BINS = np.array([*range(BIN_COUNT, 640, 40), *range(640, 960, 80), *range(960, 3840, 240)])

# Shape parameters of `entropy.tables`, in which 0 is Laplacian and 3 is nearly Gaussian.
_ENERGY_SHAPE_INDEX = 2
_RESOLUTION_SHAPE_INDEX = 0
_COEFFICIENT_SHAPE_INDEX = 3

# An energy's scale, in Q8, is a base value plus a multiple of how much the neighbouring energies have varied.
_BASE_SCALE = 90
_LOWEST_SUBBAND_BASE_SCALE = 160
_SCALE_PER_VARIATION = 27
_SILENT_SUBBAND_SCALE = 24  # replaces that sum if the predicted energy is 0, except in the lowest subband
_FIRST_ENERGY_VARIATION = 40  # a slice's first energy has nothing to be predicted from

# The logit of the flag that a subband's coefficients are coded, by whether they were in the previous frame.
_LOGIT_AFTER_CODED = 2 * Q8_ONE
_LOGIT_AFTER_EXTENDED = -7 * Q8_ONE
# The distribution of a resolution if the subband's coefficients were not coded in the previous frame.
_INITIAL_RESOLUTION_MEAN = 3
_INITIAL_RESOLUTION_LOG_SCALE = 2 * Q8_ONE


class HighBand(NamedTuple):
    """The high band's symbols, with one row for each frame. At sample rates up to 16 kHz the rows are empty."""

    band_edges: Int64  # the first bin of each subband and then the end of the last, counted from BIN_COUNT
    energy_indices: Int32  # (frames, subbands): 0 for silence, or else a log RMS; `synthesis.high_band` has the scale
    resolutions: Int32  # (frames, subbands)
    indices: Float32  # (frames, bins above BIN_COUNT): integers, which are undefined where the resolution is 0

    @classmethod
    def create_empty(cls, frame_count: int, hop: int) -> Self:
        """Return a silent high band for frames of `hop` bins."""
        band_edges = _compute_band_edges(hop)
        shape = frame_count, len(band_edges) - 1
        indices = np.empty((frame_count, band_edges[-1]), np.float32)
        return cls(band_edges, np.zeros(shape, np.int32), np.zeros(shape, np.int32), indices)


@lru_cache(maxsize=16)
def _compute_band_edges(hop: int) -> Int64:
    start_bins = _SUBBAND_START_BINS[: _SUBBAND_START_BINS.searchsorted(hop)]
    return np.append(start_bins - BIN_COUNT, max(hop - BIN_COUNT, 0))


@compile_nonallocating
def code_high_band(streams: SliceStreams, tables: ProbabilityTables, high_band: HighBand) -> None:
    """Write `high_band`, or read into one that `HighBand.create_empty` returned."""
    energies, resolutions, indices = high_band.energy_indices, high_band.resolutions, high_band.indices
    for t in range(len(energies)):
        coder, frame_in_slice = get_slice_coder(streams, t), t % SLICE_FRAMES
        change = residual = 0  # the latest energy's change from the previous frame, and its prediction error
        for band in range(energies.shape[1]):
            previous_energy = energies[t - 1, band] if frame_in_slice else 0
            previous_resolution = resolutions[t - 1, band] if frame_in_slice else 0
            if frame_in_slice > 1:
                previous_change = abs(previous_energy - energies[t - 2, band])
            else:
                previous_change = 1 if frame_in_slice or band else _FIRST_ENERGY_VARIATION

            # The energy is predicted to change by three quarters as much as that of the subband below it did.
            mean_eighths = max(8 * previous_energy + 6 * change, 0)
            variation = abs(change) + residual + previous_change
            energy = _code_energy(coder, tables, band, mean_eighths, variation, energies[t, band])
            energies[t, band] = energy
            change, residual = energy - previous_energy, abs(energy - ((mean_eighths + 4) >> 3))

            logit = _LOGIT_AFTER_CODED if previous_resolution else _LOGIT_AFTER_EXTENDED
            if energy and code_flag(coder, tables.flags, logit, resolutions[t, band] > 0):
                resolution = _code_resolution(coder, tables, previous_resolution, change, resolutions[t, band])
                resolutions[t, band] = resolution
                start, stop = high_band.band_edges[band], high_band.band_edges[band + 1]
                previous_indices = indices[t - 1, start : stop if previous_resolution else start]
                _code_indices(coder, tables, resolution, previous_indices, indices[t, start:stop])


@compile_inlined
def _code_energy(
    coder: Coder, tables: ProbabilityTables, band: int, mean_eighths: int, variation: int, energy: int
) -> int:
    """Write or read the `energy` of subband `band`, whose predicted value is `mean_eighths` / 8, and return it."""
    if band and not mean_eighths:
        scale = _SILENT_SUBBAND_SCALE
    else:
        scale = (_BASE_SCALE if band else _LOWEST_SUBBAND_BASE_SCALE) + _SCALE_PER_VARIATION * variation
    log_scale = compute_log2_q8(scale) - 8 * Q8_ONE  # `scale` is itself in Q8
    energy = code_value_with_mean(
        coder, tables.values, Q8_ONE // 8 * mean_eighths, log_scale, _ENERGY_SHAPE_INDEX, energy
    )
    return min(max(energy, 0), MAX_ENERGY_INDEX)


@compile_inlined
def _code_resolution(
    coder: Coder, tables: ProbabilityTables, previous_resolution: int, energy_change: int, resolution: int
) -> int:
    """Write or read a positive `resolution`, which is predicted to follow the energy, and return it."""
    mean = previous_resolution + energy_change if previous_resolution else _INITIAL_RESOLUTION_MEAN
    log_scale = 0 if previous_resolution else _INITIAL_RESOLUTION_LOG_SCALE
    resolution = mean + code_value(coder, tables.values, log_scale, _RESOLUTION_SHAPE_INDEX, resolution - mean)
    return min(max(resolution, 1), MAX_RESOLUTION)


@compile_nonallocating
def _code_indices(
    coder: Coder, tables: ProbabilityTables, resolution: int, previous_indices: Float32, indices: Float32
) -> None:
    """Write or read one subband's `indices`. `previous_indices` is empty if the previous frame did not code them.

    An index's scale is a weighted mean of three magnitudes, each in sixteenths of a step: the one that `resolution`
    implies, a running average over the lower bins, and that of the same bin in the previous frame.
    """
    implied = (13 if resolution % 2 else 18) << (resolution - 1) // 2  # grows by about √2 for each unit of resolution
    lower_average = implied
    for k in range(len(indices)):
        if len(previous_indices):
            previous = 16 * int(min(abs(previous_indices[k]), MAX_CONTEXT_MAGNITUDE))
        else:
            previous = lower_average
        log_scale = compute_log2_q8(1 + (3 * implied + 9 * lower_average + 4 * previous) // 16) - 7 * Q8_ONE // 2
        index = code_value(
            coder, tables.values, log_scale, _COEFFICIENT_SHAPE_INDEX, 0 if coder.is_reading else int(indices[k])
        )
        indices[k] = index
        lower_average += (16 * min(abs(index), MAX_CONTEXT_MAGNITUDE) - lower_average) >> 2
