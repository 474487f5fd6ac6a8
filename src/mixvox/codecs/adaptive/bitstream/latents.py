"""The hyperprior: each frame's latents and pitch lag, and the hyper-decoder that derives the quantiser steps from them.

The latents are a short learned description of a frame. The hyper-decoder also predicts the next frame's latents, so it
is their autoregressive prior. In a slice's first frame a smaller network, the initial prior, predicts them instead.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Int16, Int32
from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.bitstream.frames import Frames, compute_bandwidth_conditioning, normalize_lag
from mixvox.codecs.adaptive.bitstream.rate_parameter import OperatingPoint, compute_operating_point
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams, get_slice_coder
from mixvox.codecs.adaptive.model import LatentLayers, ProbabilityTables
from mixvox.codecs.adaptive.spec import KNOT_COUNT, LAG_BITS, MIN_LAG, SLICE_FRAMES
from mixvox.entropy.tables import Coder, code_bypass_bits, code_flag, code_value, code_value_with_mean
from mixvox.kernels.compiler.jit import compile_nonallocating, compile_strict
from mixvox.kernels.integer_layers import LINEAR, Q8_ONE, RELU, allocate_output_row, append_inputs, apply_to_rows

MAX_LATENT = 255  # the largest magnitude of a quantised latent

_MAX_LAG = MIN_LAG + (1 << LAG_BITS) - 1
_LAG_DELTA_SHAPE = 0  # the most heavy-tailed shape of `entropy.tables`
_MIN_LOG_STEP, _MAX_LOG_STEP = (Q8_ONE * limit for limit in spec.LOG_STEP_LIMITS)
_LOG_STEP_TILT_PER_KNOT = 5 * Q8_ONE // 2 // KNOT_COUNT  # a fixed spectral tilt of 2.5 octaves over the core band

# The hyper-decoder's outputs are a value for each knot's log step, the parameters of the pitch lag's distribution, and
# the prior of the next frame's latents. A prior is a mean for each latent, followed by a log scale for each.
_LAG_PARAMETERS_OFFSET = KNOT_COUNT
_PRIOR_OFFSET = KNOT_COUNT + spec.LAG_PARAMETER_COUNT


class _Activations(NamedTuple):
    """The inputs and outputs of the two networks' layers, in Q8. Each array has one row."""

    hyper_inputs: Int16  # the latents of three frames, newest first; the average of earlier frames'; four conditions
    hyper_hidden: Int16
    hyper_outputs: Int16
    initial_inputs: Int16  # the current frame's dequantised latents, which every frame stores here; two conditions
    initial_hidden: Int16
    initial_outputs: Int16


@compile_strict
def code_latents(streams: SliceStreams, layers: LatentLayers, tables: ProbabilityTables, frames: Frames) -> None:
    """Write or read `frames.latents` and `frames.pitch_lags`.

    In both directions this sets `frames.hyper_features`, `frames.log_steps` and `frames.log_step_reductions`.
    """
    latent_count = frames.latents.shape[1]
    activations = _Activations(
        hyper_inputs=np.empty((1, 4 * latent_count + spec.HYPER_DECODER_CONDITION_COUNT), np.int16),
        hyper_hidden=allocate_output_row(layers.hyper_hidden),
        hyper_outputs=allocate_output_row(layers.hyper_output),
        initial_inputs=np.empty((1, latent_count + spec.INITIAL_PRIOR_CONDITION_COUNT), np.int16),
        initial_hidden=allocate_output_row(layers.initial_prior_hidden),
        initial_outputs=allocate_output_row(layers.initial_prior_output),
    )
    _code_each_frame(streams, layers, tables, frames, activations)


@compile_nonallocating
def _code_each_frame(
    streams: SliceStreams, layers: LatentLayers, tables: ProbabilityTables, frames: Frames, activations: _Activations
) -> None:
    lag = spec.INITIAL_LAG
    for t in range(len(frames.latents)):
        coder = get_slice_coder(streams, t)
        point = compute_operating_point(frames.rate_parameters[t])
        is_slice_start = t % SLICE_FRAMES == 0
        if is_slice_start:
            lag = spec.INITIAL_LAG
            _reset_history(activations, point, frames.bin_count)

        _code_frame_latents(coder, layers, tables, activations, point, is_slice_start, frames.latents[t])
        _run_hyper_decoder(layers, activations, point, frames, t, lag)
        outputs = activations.hyper_outputs[0]
        lag = _code_pitch_lag(coder, tables, outputs[_LAG_PARAMETERS_OFFSET:], lag, frames.pitch_lags[t])
        frames.pitch_lags[t] = lag
        _compute_log_steps(outputs, point, frames.log_steps[t], frames.log_step_reductions[t])


@compile_nonallocating
def _reset_history(activations: _Activations, point: OperatingPoint, bin_count: int) -> None:
    """Zero the latents in both networks' inputs, and set the initial prior's conditions."""
    hyper_inputs, initial_inputs = activations.hyper_inputs[0], activations.initial_inputs[0]
    for n in range(len(hyper_inputs)):
        hyper_inputs[n] = 0
    for n in range(len(initial_inputs)):
        initial_inputs[n] = 0
    initial_inputs[-2] = point.rate_conditioning
    initial_inputs[-1] = compute_bandwidth_conditioning(bin_count)


@compile_nonallocating
def _code_frame_latents(
    coder: Coder,
    layers: LatentLayers,
    tables: ProbabilityTables,
    activations: _Activations,
    point: OperatingPoint,
    is_slice_start: bool,
    latents: Int32,
) -> None:
    """Write or read one frame's `latents`, and store their dequantised values in `activations.initial_inputs`."""
    latent_count, dequantized = len(latents), activations.initial_inputs[0]
    prior = activations.initial_outputs[0] if is_slice_start else activations.hyper_outputs[0, _PRIOR_OFFSET:]
    step_q16 = (Q8_ONE << 16) // point.inverse_latent_step
    for n in range(latent_count):
        if is_slice_start and n % (latent_count // spec.INITIAL_PRIOR_PASSES) == 0:
            apply_to_rows(layers.initial_prior_hidden, activations.initial_inputs, activations.initial_hidden, RELU)
            apply_to_rows(layers.initial_prior_output, activations.initial_hidden, activations.initial_outputs, LINEAR)
        mean = prior[n] * point.inverse_latent_step >> 8
        log_scale = 2 * prior[latent_count + n] + (3 * point.rate_conditioning >> 2)
        latent = code_value_with_mean(coder, tables.values, mean, log_scale, spec.LATENT_SHAPE_INDEX, latents[n])
        latents[n] = min(max(latent, -MAX_LATENT), MAX_LATENT)
        dequantized[n] = (latents[n] * step_q16 + 128) >> 8


@compile_nonallocating
def _run_hyper_decoder(
    layers: LatentLayers, activations: _Activations, point: OperatingPoint, frames: Frames, t: int, previous_lag: int
) -> None:
    """Add frame `t`'s latents to the history, then compute its hyper features and `activations.hyper_outputs`."""
    latent_count, inputs = frames.latents.shape[1], activations.hyper_inputs[0]
    dequantized = activations.initial_inputs[0, :latent_count]
    previous, second_previous = inputs[latent_count:], inputs[2 * latent_count :]
    average, conditions = inputs[3 * latent_count :], inputs[4 * latent_count :]
    for n in range(latent_count):
        average[n] += (inputs[n] - average[n]) >> spec.LATENT_AVERAGE_SHIFT
    append_inputs(second_previous, previous[:latent_count])
    append_inputs(previous, inputs[:latent_count])
    append_inputs(inputs, dequantized)
    conditions[0] = point.rate_conditioning
    conditions[1] = compute_bandwidth_conditioning(frames.bin_count)
    conditions[2] = Q8_ONE * (t % SLICE_FRAMES == 0)
    conditions[3] = normalize_lag(previous_lag)

    features = frames.hyper_features[t : t + 1]
    apply_to_rows(layers.hyper_hidden, activations.hyper_inputs, activations.hyper_hidden, RELU)
    apply_to_rows(layers.hyper_features, activations.hyper_hidden, features, RELU)
    append_inputs(features[0, -latent_count:], dequantized)
    apply_to_rows(layers.hyper_output, features, activations.hyper_outputs, LINEAR)


@compile_nonallocating
def _code_pitch_lag(coder: Coder, tables: ProbabilityTables, parameters: Int16, previous_lag: int, lag: int) -> int:
    """Write or read `lag`, and return it. A flag selects an absolute value or a difference from `previous_lag`."""
    absolute_logit, delta_log_scale = 4 * (parameters[0] - Q8_ONE), 2 * parameters[1]
    if code_flag(coder, tables.flags, absolute_logit, abs(lag - previous_lag) > spec.MAX_LAG_DELTA):
        return MIN_LAG + code_bypass_bits(coder, LAG_BITS, lag - MIN_LAG)
    delta = code_value(coder, tables.values, delta_log_scale, _LAG_DELTA_SHAPE, lag - previous_lag)
    return min(max(previous_lag + delta, MIN_LAG), _MAX_LAG)


@compile_nonallocating
def _compute_log_steps(hyper_outputs: Int16, point: OperatingPoint, log_steps: Int16, reductions: Int16) -> None:
    """Set one frame's `log_steps`, and their `reductions` from the nominal values that the hyper-decoder chose."""
    for n in range(KNOT_COUNT):
        nominal = 2 * hyper_outputs[n] - (3 * point.rate_conditioning >> 1) - _LOG_STEP_TILT_PER_KNOT * n
        nominal = min(max(nominal, _MIN_LOG_STEP), _MAX_LOG_STEP)
        log_steps[n] = log_step = min(nominal - point.log_step_offset, point.max_log_step)
        reductions[n] = nominal - log_step
