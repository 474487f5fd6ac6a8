"""The hyperprior: a latent vector for each pair of frames, and the hyper-decoder that derives the steps from them.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32
from mixvox.codecs.legacy import two_gaussians
from mixvox.codecs.legacy.model import Layers
from mixvox.codecs.legacy.range_decoder import RangeDecoder
from mixvox.codecs.legacy.spec import AVERAGE_WEIGHT, BIN_COUNT, LATENT_HISTORY_PAIRS, LOG_STEP_LIMITS, OperatingPoint
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating
from mixvox.kernels.dense import LINEAR, RELU, apply_to_rows, get_neighbour_rows
from mixvox.kernels.elementary import approximate_exp2

# The log steps fall linearly with the rate conditioning and with the bin's position. The hyper-decoder adds the rest.
_LOG_STEP_RATE_SLOPE = 1.5
_LOG_STEP_POSITION_SLOPE = 2.5
# Without this offset, an average of zeros would decay to subnormal numbers, on which some processors are slow.
_SUBNORMAL_GUARD = f32(1e-20)


class Frames(NamedTuple):
    """What the latents determine about a block's frames, before any coefficient is read."""

    operating_point: OperatingPoint
    bin_count: int  # the core band's bins that lie under the Nyquist frequency
    latents: Float32  # (pairs, latent count), dequantised
    hyper_features: Float32  # (pairs, width): the hyper-decoder's last hidden layer
    nominal_log_steps: Float32  # (frames, BIN_COUNT): the log steps that the hyper-decoder chose
    log_steps: Float32  # those in use, after the operating point's offset and maximum


class _Prior(NamedTuple):
    """The layers and activations of the network that predicts a latent vector. Each activation has one row."""

    input_layer: Float32
    hidden_layer: Float32
    output_layer: Float32
    inputs: Float32  # LATENT_HISTORY_PAIRS vectors, newest first; their running average; the conditions
    first_hidden: Float32  # the outputs of `input_layer`
    second_hidden: Float32  # the outputs of `hidden_layer`, as a view of `output_layer_inputs`
    output_layer_inputs: Float32  # `second_hidden`, followed by the newest vector
    outputs: Float32
    mixtures: Float32  # a view of `outputs` with a row for each mixture parameter


def read_latents(
    decoder: RangeDecoder, layers: Layers, pair_count: int, point: OperatingPoint, bin_count: int
) -> Float32:
    """Read and return the quantised latents, which are integers of the shape (`pair_count`, latent count)."""
    latent_count = layers.latent_count
    initial_history = np.zeros((1, (LATENT_HISTORY_PAIRS + 1) * latent_count), np.float32)
    output_layer_inputs = np.empty((1, layers.output_counts["prior_hidden"] + latent_count), np.float32)
    outputs = np.empty((1, layers.output_counts["prior_out"]), np.float32)
    prior = _Prior(
        input_layer=layers["prior_in"],
        hidden_layer=layers["prior_hidden"],
        output_layer=layers["prior_out"],
        inputs=np.hstack([initial_history, _build_conditions(point, bin_count, 1)]),
        first_hidden=np.empty((1, layers.output_counts["prior_in"]), np.float32),
        second_hidden=output_layer_inputs[:, :-latent_count],
        output_layer_inputs=output_layer_inputs,
        outputs=outputs,
        mixtures=outputs.reshape(two_gaussians.PARAMETER_COUNT, latent_count),
    )
    latents = np.zeros((pair_count, latent_count), np.float32)
    _read_vectors(decoder, prior, latents, _compute_latent_step(point))
    return latents


@compile_nonallocating
def _read_vectors(decoder: RangeDecoder, prior: _Prior, latents: Float32, step: np.float32) -> None:
    latent_count = latents.shape[1]
    history, average = prior.inputs[0], prior.inputs[0, LATENT_HISTORY_PAIRS * latent_count :]
    newest = prior.output_layer_inputs[0, prior.second_hidden.shape[1] :]
    for pair in range(len(latents)):
        apply_to_rows(prior.input_layer, prior.inputs, prior.first_hidden, RELU)
        apply_to_rows(prior.hidden_layer, prior.first_hidden, prior.second_hidden, RELU)
        for n in range(latent_count):
            newest[n] = history[n]
        apply_to_rows(prior.output_layer, prior.output_layer_inputs, prior.outputs, LINEAR)
        for n in range(latent_count):
            prior.mixtures[two_gaussians.MEAN, n] /= step
        two_gaussians.decode_values(decoder.state, decoder.buffer, latents[pair], prior.mixtures)

        # Shift the history by one vector, and insert the new vector at its start.
        for n in range((LATENT_HISTORY_PAIRS - 1) * latent_count - 1, -1, -1):
            history[n + latent_count] = history[n]
        for n in range(latent_count):
            history[n] = latents[pair, n] * step
            average[n] += f32(AVERAGE_WEIGHT) * (history[n] - average[n]) + _SUBNORMAL_GUARD


def run_hyper_decoder(layers: Layers, latents: Float32, point: OperatingPoint, bin_count: int) -> Frames:
    """Return the frames that the quantised `latents` describe. Each pair also depends on the two adjacent pairs."""
    dequantized = latents * _compute_latent_step(point)
    conditions = _build_conditions(point, bin_count, len(latents))
    hidden = layers.apply_relu("envelope_in", *get_neighbour_rows(dequantized), conditions)
    features = layers.apply_relu("envelope_hidden", hidden)

    nominal = layers.interpolate_curves(2 * layers.apply_linear("envelope_out", features, dequantized))
    rate_term = f32(_LOG_STEP_RATE_SLOPE * point.rate_conditioning)
    nominal -= rate_term + f32(_LOG_STEP_POSITION_SLOPE) * layers.bin_positions
    nominal.clip(*LOG_STEP_LIMITS, out=nominal)
    log_steps = nominal - f32(point.log_step_offset)
    np.minimum(log_steps, f32(point.max_log_step), out=log_steps)
    return Frames(point, bin_count, dequantized, features, nominal, log_steps)


def _build_conditions(point: OperatingPoint, bin_count: int, pair_count: int) -> Float32:
    """Return the rate conditioning and the bandwidth conditioning, repeated in `pair_count` rows."""
    return np.full((pair_count, 2), (point.rate_conditioning, 2 - 2 * bin_count / BIN_COUNT), np.float32)


def _compute_latent_step(point: OperatingPoint) -> np.float32:
    """Return the latents' quantiser step, which is smaller at higher bit rates."""
    return f32(approximate_exp2(f32(-2 - 0.75 * point.rate_conditioning)))


@compile_inlined
def compute_correction_weight(log_step: np.float32, nominal_log_step: np.float32) -> np.float32:
    """Return the weight of a network's correction: 1 at the nominal step, and less at the untrained finer steps."""
    return approximate_exp2(min(log_step - nominal_log_step, f32(0)))
