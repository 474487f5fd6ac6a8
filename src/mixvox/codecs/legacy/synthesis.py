"""Synthesis of the core band at `spec.SAMPLE_RATE`: refinement and noise filling, then the post-filter.

A network moves each coefficient from the centre of its quantiser cell to a better estimate, and substitutes noise where
the index is 0. Nothing here moves a coefficient by more than a few steps.

Normative (within a tolerance).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, UInt8
from mixvox.codecs.legacy.bin_network import (
    PLANE_MARGIN,
    BinNetwork,
    allocate_plane,
    gather_neighbours,
    run_bin_network,
)
from mixvox.codecs.legacy.coefficients import CoreBand
from mixvox.codecs.legacy.latents import Frames, compute_correction_weight
from mixvox.codecs.legacy.model import Layers
from mixvox.codecs.legacy.post_filter import apply_post_filter
from mixvox.codecs.legacy.spec import BIN_COUNT, KNOT_COUNT, REFINEMENT_NEIGHBOURS
from mixvox.dsp.mdct import compute_signal_imdct
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.dense import get_neighbour_rows
from mixvox.kernels.elementary import approximate_exp2, clamp_float32, soft_clip

_REFINEMENT_KNOTS = 4 * KNOT_COUNT  # two curves for each frame of a pair; the post-filter's curves follow them
_MAX_LOG_SCALE_FEATURE = 4  # a mixture's log scale is clamped to this magnitude before the network reads it
_MAX_MAGNITUDE_CORRECTION = f32(0.5)  # in steps, so that this correction alone keeps a coefficient in its cell

# The noise's amplitude, in steps, is _MAX_NOISE × soft_clip(level). These constants define the logarithm of the level.
_MAX_NOISE = f32(0.7)
_BASE_LOG_NOISE_LEVEL = f32(-3)
_MIN_LOG_NOISE_LEVEL, _MAX_LOG_NOISE_LEVEL = -14, 4


def synthesize_core_band(layers: Layers, frames: Frames, core_band: CoreBand, noise_sign_bits: UInt8) -> Float32:
    """Return the normalised samples, from one hop before the signal to the end of its last frame."""
    frame_count = len(core_band.indices)
    log_magnitudes = np.log2(np.abs(core_band.indices) + 1)
    pooled_magnitudes = layers.apply_linear("pool", log_magnitudes).reshape(-1, 2 * KNOT_COUNT)
    hidden = layers.apply_relu("refine_in", frames.hyper_features, pooled_magnitudes)
    hidden += layers.apply_relu("refine_context", *get_neighbour_rows(hidden))
    knot_values = layers.apply_linear("refine_out", hidden, frames.latents)
    curves = layers.interpolate_curves(knot_values[:, :_REFINEMENT_KNOTS]).reshape(frame_count, 2, BIN_COUNT)

    magnitude_plane = allocate_plane(frame_count, BIN_COUNT)
    magnitude_plane[1:-1, PLANE_MARGIN:-PLANE_MARGIN] = log_magnitudes
    point = frames.operating_point
    network = BinNetwork.from_layers(layers, "refining", REFINEMENT_NEIGHBOURS, layers.bin_positions, point)
    coefficients = np.zeros((frame_count + 2, BIN_COUNT), np.float32)  # with a silent frame at each end
    _refine_coefficients(network, frames, core_band, magnitude_plane, curves, noise_sign_bits, coefficients[1:-1])
    coefficients[:, frames.bin_count :] = 0

    samples = compute_signal_imdct(coefficients, (frame_count + 1) * BIN_COUNT)
    return apply_post_filter(layers, frames, samples, knot_values[:, _REFINEMENT_KNOTS:])


@compile_nonallocating
def _refine_coefficients(
    network: BinNetwork,
    frames: Frames,
    core_band: CoreBand,
    magnitude_plane: Float32,
    curves: Float32,
    noise_sign_bits: UInt8,
    out: Float32,
) -> None:
    """Write the refined coefficients to `out`. Each loop over the bins is kept short, so that it is vectorised."""
    features = network.bin_features
    magnitude_corrections, mean_weights, log_noise_levels = network.outputs[0], network.outputs[1], network.outputs[2]
    noise, corrections = log_noise_levels, magnitude_corrections  # in steps; each overwrites its own source
    for t in range(len(out)):
        indices, feature_curve, noise_curve = core_band.indices[t], curves[t, 0], curves[t, 1]
        mean_offsets = out[t]  # from each index towards its mixture's mean; the row is unused until the last loop
        for k in range(BIN_COUNT):
            mean_offsets[k] = soft_clip(core_band.means[t, k] - indices[k])

        gather_neighbours(network, magnitude_plane, t)
        for k in range(BIN_COUNT):
            log_scale = clamp_float32(core_band.log_scales[t, k], -_MAX_LOG_SCALE_FEATURE, _MAX_LOG_SCALE_FEATURE)
            features[0, k] = f32(0.5) * log_scale
            features[1, k] = abs(mean_offsets[k])
        for k in range(BIN_COUNT):
            features[2, k] = feature_curve[k]
            features[3, k] = noise_curve[k]
        run_bin_network(network)

        for k in range(BIN_COUNT):
            log_level = log_noise_levels[k] + f32(2) * noise_curve[k] + _BASE_LOG_NOISE_LEVEL
            level = approximate_exp2(clamp_float32(log_level, _MIN_LOG_NOISE_LEVEL, _MAX_LOG_NOISE_LEVEL))
            noise[k] = soft_clip(level) * (_MAX_NOISE if noise_sign_bits[t, k] else -_MAX_NOISE)
        for k in range(BIN_COUNT):
            sign = clamp_float32(indices[k], -1, 1)
            magnitude_term = _MAX_MAGNITUDE_CORRECTION * soft_clip(magnitude_corrections[k]) * sign
            corrections[k] = magnitude_term + soft_clip(mean_weights[k]) * mean_offsets[k]
        for k in range(BIN_COUNT):
            weight = compute_correction_weight(frames.log_steps[t, k], frames.nominal_log_steps[t, k])
            # Where the index is 0, the noise keeps its full level at every bit rate.
            noisy = indices[k] + weight * noise[k] if indices[k] else noise[k]
            out[t, k] = (noisy + weight * corrections[k]) * approximate_exp2(frames.log_steps[t, k])
