"""The core band's post-filter, which works on a short-time Fourier transform long enough to resolve harmonics.

It brings each band's energy closer to a target, and sharpens the spectrum by deepening the valleys between harmonics.
There is one window of four hops for each pair of frames, so each MDCT bin corresponds to two DFT bins.

Normative (within a tolerance).
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.lib.stride_tricks import sliding_window_view

from mixvox.arrays import Float32
from mixvox.codecs.legacy.bin_network import (
    PLANE_MARGIN,
    BinNetwork,
    allocate_plane,
    gather_neighbours,
    run_bin_network,
)
from mixvox.codecs.legacy.latents import Frames, compute_correction_weight
from mixvox.codecs.legacy.model import Layers
from mixvox.codecs.legacy.spec import BIN_COUNT, POWER_FLOOR, SHARPENED_BINS, SHARPENING_NEIGHBOURS
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.elementary import approximate_exp2, approximate_log2, clamp_float32, soft_clip

_HOP = 2 * BIN_COUNT
_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP) + 0.5) / (2 * _HOP)).astype(np.float32)
_MAX_MAGNITUDE_FEATURE = 3  # the network reads a DFT bin's magnitude only up to 36 dB from its step


class _PairCurves(NamedTuple):
    """The filter's parameters for each pair of frames. Each array has the shape (pairs, BIN_COUNT)."""

    band_gains: Float32  # the gain that would correct each band's energy, before soft clipping
    sharpening_features: Float32  # an input of the sharpening network


def apply_post_filter(layers: Layers, frames: Frames, samples: Float32, knot_values: Float32) -> Float32:
    """Return the filtered `samples`.

    `knot_values` has three curves for each pair: the target level, the weight of that target, and a sharpening feature.
    """
    padded = np.zeros(len(samples) + BIN_COUNT, np.float32)
    output = padded[BIN_COUNT // 2 : -BIN_COUNT // 2]
    output[:] = samples
    spectra = np.fft.rfft(sliding_window_view(padded, 2 * _HOP)[::_HOP] * _WINDOW, norm="ortho")

    spectra[:, :-1] *= _compute_gains(layers, frames, np.abs(spectra[:, :-1]), knot_values)
    spectra[:, -1] = 0
    change = np.fft.irfft(spectra, norm="ortho")
    change *= _WINDOW
    hops = padded.reshape(-1, _HOP)
    hops[:-1] += change[:, :_HOP]
    hops[1:] += change[:, _HOP:]
    return output


def _compute_gains(layers: Layers, frames: Frames, magnitudes: Float32, knot_values: Float32) -> Float32:
    """Return, for each DFT bin, the fraction of its value that is to be added to it."""
    powers = 2 * magnitudes * magnitudes + f32(POWER_FLOOR)
    nominal_log_steps = (frames.nominal_log_steps[::2] + frames.nominal_log_steps[1::2]) / 2
    log_steps = (frames.log_steps[::2] + frames.log_steps[1::2]) / 2
    target_levels, target_weights, sharpening_features = np.split(knot_values, 3, axis=1)
    band_powers = layers.apply_linear("pool", (powers[:, ::2] + powers[:, 1::2]) / 2)
    level_errors = 2 * target_levels - 2 + layers.apply_linear("pool", nominal_log_steps) - np.log2(band_powers) / 2
    curves = _PairCurves(
        band_gains=layers.interpolate_curves(target_weights / np.hypot(1, target_weights) * level_errors / 2),
        sharpening_features=layers.interpolate_curves(sharpening_features),
    )

    positions = layers.bin_positions[: SHARPENED_BINS // 2].repeat(2)
    network = BinNetwork.from_layers(layers, "sharpening", SHARPENING_NEIGHBOURS, positions, frames.operating_point)
    magnitude_plane = allocate_plane(len(powers), SHARPENED_BINS + PLANE_MARGIN)
    relative_powers = gains = powers  # each overwrites the array that it is computed from
    _divide_by_steps(powers, log_steps, magnitude_plane)
    _convert_powers_to_gains(network, frames, curves, magnitude_plane, relative_powers, np.empty(BIN_COUNT, np.float32))
    return gains


@compile_nonallocating
def _divide_by_steps(powers: Float32, log_steps: Float32, magnitude_plane: Float32) -> None:
    """Divide `powers` in place by the squared steps, and write the results' logarithms to `magnitude_plane`."""
    for pair in range(len(powers)):
        row, features = powers[pair], magnitude_plane[pair + 1, PLANE_MARGIN:]
        for k in range(BIN_COUNT):
            inverse_squared_step = approximate_exp2(f32(-2) * log_steps[pair, k])
            row[2 * k] *= inverse_squared_step
            row[2 * k + 1] *= inverse_squared_step
        for k in range(SHARPENED_BINS + PLANE_MARGIN):
            feature = f32(0.25) * approximate_log2(row[k])
            features[k] = clamp_float32(feature, -_MAX_MAGNITUDE_FEATURE, _MAX_MAGNITUDE_FEATURE)


@compile_nonallocating
def _convert_powers_to_gains(
    network: BinNetwork,
    frames: Frames,
    curves: _PairCurves,
    magnitude_plane: Float32,
    relative_powers: Float32,
    weights: Float32,
) -> None:
    """Replace each of `relative_powers` with its bin's gain. `weights` is a scratch buffer of BIN_COUNT values."""
    band_gains, features, corrections = network.bin_features[0], network.bin_features[1], network.outputs[0]
    for pair in range(len(relative_powers)):
        gather_neighbours(network, magnitude_plane, pair)
        for k in range(SHARPENED_BINS):
            band_gains[k], features[k] = curves.band_gains[pair, k >> 1], curves.sharpening_features[pair, k >> 1]
        run_bin_network(network)

        t = 2 * pair
        for k in range(BIN_COUNT):
            first_weight = compute_correction_weight(frames.log_steps[t, k], frames.nominal_log_steps[t, k])
            second_weight = compute_correction_weight(frames.log_steps[t + 1, k], frames.nominal_log_steps[t + 1, k])
            weights[k] = f32(0.5) * (first_weight + second_weight) if k < frames.bin_count else f32(0)

        # This factor keeps a bin from moving by more than one step.
        powers = gains = relative_powers[pair]
        for k in range(2 * BIN_COUNT):
            gains[k] = f32(1) / np.sqrt(f32(1) + powers[k])
        sharpened_gains = corrections
        for k in range(SHARPENED_BINS):
            sharpened_gains[k] = soft_clip(corrections[k] + band_gains[k])
        for k in range(SHARPENED_BINS):
            gains[k] *= sharpened_gains[k] * weights[k >> 1]
        for k in range(SHARPENED_BINS // 2, BIN_COUNT):
            band_gain = soft_clip(curves.band_gains[pair, k]) * weights[k]
            gains[2 * k] *= band_gain
            gains[2 * k + 1] *= band_gain
