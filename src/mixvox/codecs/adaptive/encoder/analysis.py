"""The analysis network, and the quantisation of the core band.

For each frame, the network outputs the latents and the parameters of a learned rounding offset. The offset moves each
coefficient towards the index with the better rate-distortion trade-off, so the encoder needs no search.
`training.adaptive.analysis` computes the same functions in PyTorch, with the same constants.
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Array, Float32, Int16
from mixvox.codecs.adaptive.bitstream.frames import Frames, compute_bandwidth_conditioning
from mixvox.codecs.adaptive.bitstream.harmonics import compute_comb
from mixvox.codecs.adaptive.bitstream.latents import MAX_LATENT
from mixvox.codecs.adaptive.bitstream.rate_parameter import compute_operating_point
from mixvox.codecs.adaptive.bitstream.spectral_curves import interpolate_curve
from mixvox.codecs.adaptive.encoder.features import Features
from mixvox.codecs.adaptive.model import AnalysisLayers, PackedModel
from mixvox.codecs.adaptive.spec import ANALYSIS_CONDITION_COUNT, BIN_COUNT, KNOT_COUNT, SLICE_FRAMES
from mixvox.codecs.adaptive.synthesis.moving_averages import compute_moving_averages
from mixvox.codecs.adaptive.synthesis.scaling import Q8_TO_FLOAT, compute_correction_weight
from mixvox.entropy.tables import MAX_VALUE
from mixvox.kernels.compiler.jit import compile_fastmath, compile_strict
from mixvox.kernels.elementary import approximate_exp2, clamp_float32, soft_clip
from mixvox.kernels.integer_layers import LINEAR, Q8_ONE, RELU, append_inputs, apply_to_rows
from mixvox.kernels.simd import LANES

_MAX_ACTIVATION = np.iinfo(np.int16).max

# These three are in quantiser steps.
MAX_ROUNDING_OFFSET = 0.75
DEAD_ZONE_OFFSET = 0.15  # of the plain quantiser whose energy error is an input of the rounding offset
_MIN_NONZERO_MAGNITUDE = f32(0.2)  # no rounding offset raises a smaller magnitude to ½

# The scales of that energy error, and of its two moving averages, as inputs of the rounding offset.
BIN_ERROR_SCALE, NARROW_ERROR_SCALE, WIDE_ERROR_SCALE = 2, 10, 15


class CoreBandAnalysis:
    """Runs the layers that do not depend on the rate parameter once, and the others in each pass of a rate search."""

    def __init__(
        self, model: PackedModel, mdct: Float32, inverse_gains: Float32, features: Features, is_inactive: Array
    ) -> None:
        """`features` may start with context frames, which the other arrays lack and which are not coded."""
        coded = slice(-len(mdct), None)
        inputs = np.rint(features.network_inputs * f32(Q8_ONE)).astype(np.int16)
        self._layers, self._mdct, self._inverse_gains, self._is_inactive = (
            model.analysis_layers,
            mdct,
            inverse_gains,
            is_inactive,
        )
        self._features = Features._make(rows[coded] for rows in features)
        self._inputs = inputs[coded]
        self._hidden = _run_context_layers(self._layers, inputs, model.widths.analysis)[coded]
        self._outputs = np.empty((len(mdct), LANES * len(self._layers.output_layer)), np.int16)

    def select_latents(self, frames: Frames) -> None:
        """Write the latents and the pitch lags of `frames`, for their rate parameters."""
        frames.pitch_lags[:] = self._features.pitch_lags
        _select_latents(self._layers, self._inputs, self._hidden, self._is_inactive, frames, self._outputs)

    def select_indices(self, frames: Frames) -> None:
        """Write the indices of `frames`. The latents must have been selected and coded, since they set the steps."""
        _select_indices(self._mdct, self._inverse_gains, self._features, self._outputs, frames)


@compile_strict
def _run_context_layers(layers: AnalysisLayers, inputs: Int16, width: int) -> Int16:
    """Return each frame's `width` activations, which depend on it and on its two neighbours.

    Each row ends with ANALYSIS_CONDITION_COUNT zeros, which `_select_latents` overwrites.
    """
    frame_count = len(inputs)
    embeddings = np.zeros((frame_count + 2, width), np.int16)  # with a zero row at each end
    context = np.empty((frame_count, 3 * width), np.int16)
    hidden = np.zeros((frame_count, width + ANALYSIS_CONDITION_COUNT), np.int16)
    apply_to_rows(layers.input_layer, inputs, embeddings[1:-1], RELU)
    for t in range(frame_count):
        append_inputs(append_inputs(append_inputs(context[t], embeddings[t]), embeddings[t + 1]), embeddings[t + 2])
    apply_to_rows(layers.context_layer, context, hidden, RELU)
    for t in range(frame_count):
        for n in range(width):
            hidden[t, n] = min(hidden[t, n] + embeddings[t + 1, n], _MAX_ACTIVATION)  # a residual connection
    return hidden


@compile_strict
def _select_latents(
    layers: AnalysisLayers, inputs: Int16, hidden: Int16, is_inactive: Array, frames: Frames, outputs: Int16
) -> None:
    """Run the last two layers into `outputs`, and quantise the first outputs of each frame to `frames.latents`."""
    width = hidden.shape[1] - ANALYSIS_CONDITION_COUNT
    conditioned = np.empty((len(hidden), width + KNOT_COUNT), np.int16)
    for t in range(len(hidden)):
        conditioning = hidden[t, width:]
        conditioning[0] = compute_operating_point(frames.rate_parameters[t]).rate_conditioning
        conditioning[1] = compute_bandwidth_conditioning(frames.bin_count)
        conditioning[2] = 2 * Q8_ONE * is_inactive[t]
        conditioning[3] = Q8_ONE * (t % SLICE_FRAMES == 0)
        append_inputs(conditioned[t, width:], inputs[t, :KNOT_COUNT])  # a skip connection from the band powers
    apply_to_rows(layers.conditioning_layer, hidden, conditioned, RELU)
    apply_to_rows(layers.output_layer, conditioned, outputs, LINEAR)
    for t in range(len(hidden)):
        inverse_step = compute_operating_point(frames.rate_parameters[t]).inverse_latent_step
        latents = frames.latents[t]
        for n in range(len(latents)):
            unrounded_q8 = outputs[t, n] * inverse_step >> 9  # half of the product of two Q8 values
            latents[n] = min(max((unrounded_q8 + Q8_ONE // 2) >> 8, -MAX_LATENT), MAX_LATENT)


@compile_fastmath
def _select_indices(mdct: Float32, inverse_gains: Float32, features: Features, outputs: Int16, frames: Frames) -> None:
    """Divide each coefficient by its step, add the rounding offset to its magnitude, and round to `frames.indices`."""
    rows, scratch = np.empty((6, BIN_COUNT), f32), np.empty((3, 2 * BIN_COUNT), f32)
    log_step, log_step_reduction, activation = rows[0], rows[1], rows[2]
    scaled, offset, energy_error = rows[3], rows[4], rows[5]
    for t in range(len(mdct)):
        rounding_parameters = outputs[t, frames.latents.shape[1] :]
        lag, gain, indices = frames.pitch_lags[t], inverse_gains[t], frames.indices[t]
        interpolate_curve(frames.log_steps[t], log_step)
        interpolate_curve(frames.log_step_reductions[t], log_step_reduction)
        interpolate_curve(rounding_parameters, activation)
        for k in range(BIN_COUNT):
            scaled[k] = gain * mdct[t, k] * approximate_exp2(-Q8_TO_FLOAT * log_step[k])

        # The indices of the bins from `end_index` up are zero with any offset, so they are skipped.
        end_index = np.int32(0)
        for k in range(BIN_COUNT):
            rounded = np.rint(abs(scaled[k]) - f32(DEAD_ZONE_OFFSET))
            energy_error[k] = soft_clip(f32(0.5) * (rounded * rounded - scaled[k] * scaled[k]))
            end_index = max(end_index, np.int32(np.int32(k + 1) * np.int32(abs(scaled[k]) > _MIN_NONZERO_MAGNITUDE)))
        bin_count = min(int(end_index + -end_index % LANES), frames.bin_count)
        narrow_error, wide_error = compute_moving_averages(energy_error, scratch)

        # The offset's activation is a curve plus a weighted sum of six inputs. The network outputs curve and weights.
        weights = rounding_parameters[KNOT_COUNT:]
        log_magnitude, smoothed_log_magnitude = features.log_magnitudes[t], features.smoothed_log_magnitudes[t]
        bin_weight, smoothed_weight = f32(weights[0]), f32(weights[1])
        comb_weight, magnitude_weight = f32(weights[2]), f32(weights[3])
        narrow_weight, wide_weight = f32(weights[4]), f32(weights[5])
        for k in range(bin_count):
            bin_log_ratio = log_magnitude[k] - Q8_TO_FLOAT * log_step[k]
            smoothed_log_ratio = smoothed_log_magnitude[k] - Q8_TO_FLOAT * log_step[k] + f32(1)
            bin_term = bin_weight * soft_clip(f32(0.5) * bin_log_ratio)
            activation[k] += bin_term + smoothed_weight * soft_clip(f32(0.5) * smoothed_log_ratio)
        for k in range(bin_count):
            activation[k] += comb_weight * Q8_TO_FLOAT * f32(compute_comb(lag, k))
            neighbour_error = f32(NARROW_ERROR_SCALE) * narrow_error[k] - f32(BIN_ERROR_SCALE) * energy_error[k]
            activation[k] += narrow_weight * neighbour_error + wide_weight * f32(WIDE_ERROR_SCALE) * wide_error[k]
        for k in range(bin_count):
            # The first factor, which is also one of the six inputs, fades the offset out near a magnitude of zero.
            offset[k] = soft_clip(f32(2) * abs(scaled[k]))
            offset[k] *= soft_clip(f32(0.5) * Q8_TO_FLOAT * (activation[k] + magnitude_weight * offset[k]))
        for k in range(bin_count):
            correction_weight = compute_correction_weight(log_step_reduction[k])
            magnitude = abs(scaled[k]) + f32(MAX_ROUNDING_OFFSET) * offset[k] * correction_weight
            indices[k] = np.copysign(np.rint(clamp_float32(magnitude, 0, MAX_VALUE)), scaled[k])
