"""The context model of the core band: a mixture of two Gaussians for each index, given all earlier symbols.

Three networks compute the mixtures. The frame network gives each bin a first log scale, from the latents and the
previous frame. The context network corrects it from neighbouring magnitudes. The predictor gives the low bins a mean.

A frame's even bins are coded before its odd bins, so that the last two networks can run on half of a frame at a time.
A row of BIN_COUNT values in `_History` or `_FrameNetwork` is in that order. The constant factors on the networks'
features bring each to a range of about ±1.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int64
from mixvox.codecs.legacy import spec, two_gaussians
from mixvox.codecs.legacy.latents import Frames
from mixvox.codecs.legacy.model import Layers
from mixvox.codecs.legacy.range_decoder import RangeDecoder
from mixvox.codecs.legacy.spec import AVERAGE_WEIGHT, BIN_COUNT, SILENT_LOG_MAGNITUDE
from mixvox.codecs.legacy.two_gaussians import LOG_SCALE, LOG_SCALE_OFFSET, MEAN, PARAMETER_COUNT, WEIGHT
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.dense import LINEAR, RELU, apply_to_columns, apply_to_rows
from mixvox.kernels.elementary import approximate_exp2, approximate_log2
from mixvox.kernels.simd import allocate_aligned

_HALF_BINS = BIN_COUNT // 2  # the bins of one parity
_HALF_PREDICTED_BINS = spec.PREDICTED_BINS // 2  # those of them that have a mean
_HISTORY_FRAMES = 4  # the current frame, and the three earlier frames that hold neighbours
_MARGIN = 2  # zeros on each side of a half frame, for the neighbours past its ends
_MIN_POWER = f32(0.02)  # in squared steps; keeps the predictor from scaling up neighbours that are all 0


class CoreBand(NamedTuple):
    """Each array has the shape (frames, BIN_COUNT). Synthesis uses the mixtures as well as the indices."""

    indices: Float32  # integers
    means: Float32  # of each index's mixture
    log_scales: Float32


class _History(NamedTuple):
    """The context that the bins which have been read provide for later bins."""

    # Ring buffers of the shape (_HISTORY_FRAMES, parity, _HALF_BINS with margins).
    log_magnitudes: Float32  # relative to SILENT_LOG_MAGNITUDE
    values: Float32  # the dequantised coefficients

    relative_magnitudes: Float32  # (1, BIN_COUNT): the previous frame's log magnitudes, relative to its nominal steps
    average_magnitudes: Float32  # (BIN_COUNT,): a running average of `relative_magnitudes`


class _HalfFrame(NamedTuple):
    """The current frame's bins of one parity. Each row has _HALF_BINS values."""

    nominal_log_steps: Float32
    log_step_deltas: Float32  # the log step in use minus the nominal one
    indices: Float32
    mixtures: Float32  # a row for each parameter


class _FrameNetwork(NamedTuple):
    """The frame network's layers and activations."""

    history_layer: Float32
    output_layer: Float32
    latent_terms: Float32  # (frames, width): the latents' contribution to the hidden layer
    hidden: Float32  # (1, width)
    log_scales: Float32  # (1, BIN_COUNT)


class _ContextNetwork(NamedTuple):
    """The context network's layers and activations, for one parity."""

    neighbours: Int64  # as `_locate_neighbours` returns them
    hidden_layer: Float32
    output_layer: Float32
    features: Float32
    hidden: Float32


class _Predictor(NamedTuple):
    """The predictor's layers and activations, for one parity. Each row has _HALF_PREDICTED_BINS values."""

    neighbours: Int64  # as `_locate_neighbours` returns them
    factor_layer: Float32
    hidden_layer: Float32
    output_layer: Float32
    neighbour_values: Float32  # in the current bin's nominal steps
    inverse_steps: Float32
    energies: Float32  # the sum of the squares of `neighbour_values`
    inverse_rms: Float32
    features: Float32
    factors: Float32
    hidden: Float32
    outputs: Float32  # a correction to each mixture parameter after the mean, and then a tap for each neighbour


class _Networks(NamedTuple):
    frame: _FrameNetwork
    contexts: tuple[_ContextNetwork, _ContextNetwork]  # indexed by parity
    predictors: tuple[_Predictor, _Predictor]


def read_core_band(decoder: RangeDecoder, layers: Layers, frames: Frames) -> CoreBand:
    """Read the core band's indices for all of `frames`."""
    history_shape = _HISTORY_FRAMES, 2, _HALF_BINS + 2 * _MARGIN
    history = _History(
        log_magnitudes=np.zeros(history_shape, np.float32),
        values=np.zeros(history_shape, np.float32),
        relative_magnitudes=np.zeros((1, BIN_COUNT), np.float32),
        average_magnitudes=np.zeros(BIN_COUNT, np.float32),
    )
    nominal_log_steps, log_step_deltas, half_indices = allocate_aligned((3, _HALF_BINS))
    half = _HalfFrame(nominal_log_steps, log_step_deltas, half_indices, allocate_aligned((PARAMETER_COUNT, _HALF_BINS)))
    networks = _Networks(
        frame=_create_frame_network(layers, frames),
        contexts=(_create_context_network(layers, frames, 0), _create_context_network(layers, frames, 1)),
        predictors=(_create_predictor(layers, 0), _create_predictor(layers, 1)),
    )
    indices = np.zeros((len(frames.log_steps), BIN_COUNT), np.float32)
    core_band = CoreBand(indices, np.empty_like(indices), np.empty_like(indices))
    _read_frames(decoder, networks, history, half, frames, core_band)
    return core_band


def _locate_neighbours(neighbours: spec.Neighbours, parity: int) -> Int64:
    """Return a row for each neighbour of bin `parity`: frames earlier, parity, and index in a row of `_History`."""
    return np.array([(age, (parity + offset) % 2, _MARGIN + (parity + offset) // 2) for age, offset in neighbours])


_CONTEXT_NEIGHBOURS = [_locate_neighbours(spec.CONTEXT_NEIGHBOURS[parity], parity) for parity in (0, 1)]
_PREDICTOR_NEIGHBOURS = [_locate_neighbours(spec.PREDICTOR_NEIGHBOURS[parity], parity) for parity in (0, 1)]


def _create_frame_network(layers: Layers, frames: Frames) -> _FrameNetwork:
    width = layers.output_counts["frame_past"]
    return _FrameNetwork(
        history_layer=layers["frame_past"],
        output_layer=layers["frame_out"],
        latent_terms=layers.apply_linear("frame_side", frames.hyper_features).reshape(-1, width),
        hidden=allocate_aligned((1, width)),
        log_scales=allocate_aligned((1, BIN_COUNT)),
    )


def _create_context_network(layers: Layers, frames: Frames, parity: int) -> _ContextNetwork:
    hidden_name, output_name = f"context.{parity}.hidden", f"context.{parity}.out"
    features = layers.allocate_inputs(hidden_name, _HALF_BINS)
    features[-2], features[-1] = layers.bin_positions[parity::2], frames.operating_point.rate_conditioning
    hidden = layers.allocate_outputs(hidden_name, _HALF_BINS)
    return _ContextNetwork(_CONTEXT_NEIGHBOURS[parity], layers[hidden_name], layers[output_name], features, hidden)


def _create_predictor(layers: Layers, parity: int) -> _Predictor:
    factor_name, hidden_name, output_name = (f"predictor.{parity}.{name}" for name in ("factors", "hidden", "out"))
    neighbours = _PREDICTOR_NEIGHBOURS[parity]
    features = layers.allocate_inputs(factor_name, _HALF_PREDICTED_BINS)
    features[-3] = layers.bin_positions[parity::2][:_HALF_PREDICTED_BINS]
    inverse_steps, energies, inverse_rms = allocate_aligned((3, _HALF_PREDICTED_BINS))
    return _Predictor(
        neighbours=neighbours,
        factor_layer=layers[factor_name],
        hidden_layer=layers[hidden_name],
        output_layer=layers[output_name],
        neighbour_values=allocate_aligned((len(neighbours), _HALF_PREDICTED_BINS)),
        inverse_steps=inverse_steps,
        energies=energies,
        inverse_rms=inverse_rms,
        features=features,
        factors=layers.allocate_outputs(factor_name, _HALF_PREDICTED_BINS),
        hidden=layers.allocate_outputs(hidden_name, _HALF_PREDICTED_BINS),
        outputs=layers.allocate_outputs(output_name, _HALF_PREDICTED_BINS),
    )


@compile_nonallocating
def _read_frames(
    decoder: RangeDecoder, networks: _Networks, history: _History, half: _HalfFrame, frames: Frames, core_band: CoreBand
) -> None:
    for t in range(len(core_band.indices)):
        _run_frame_network(networks.frame, t, history)
        for parity in range(2):
            for k in range(_HALF_BINS):
                bin_index = np.uint64(2 * k + parity)  # unsigned, so that Numba does not test for a negative index
                half.nominal_log_steps[k] = frames.nominal_log_steps[t, bin_index]
                half.log_step_deltas[k] = frames.log_steps[t, bin_index] - frames.nominal_log_steps[t, bin_index]
                half.indices[k] = core_band.indices[t, bin_index]
            _run_context_network(networks.contexts[parity], networks.frame, t, parity, history, half)
            _run_predictor(networks.predictors[parity], networks.frame, t, parity, history, half)
            for k in range(_HALF_BINS):  # before `decode_values` overwrites the log scales
                core_band.log_scales[t, np.uint64(2 * k + parity)] = half.mixtures[LOG_SCALE, k]

            coded_count = (frames.bin_count + 1 - parity) // 2
            two_gaussians.decode_values(decoder.state, decoder.buffer, half.indices[:coded_count], half.mixtures)
            for k in range(_HALF_BINS):
                bin_index = np.uint64(2 * k + parity)
                core_band.indices[t, bin_index], core_band.means[t, bin_index] = half.indices[k], half.mixtures[MEAN, k]
            _update_history(history, t, parity, coded_count, half)


@compile_nonallocating
def _run_frame_network(network: _FrameNetwork, t: int, history: _History) -> None:
    """Compute `network.log_scales` for frame `t`."""
    apply_to_rows(network.history_layer, history.relative_magnitudes, network.hidden, LINEAR)
    hidden = network.hidden[0]
    for n in range(len(hidden)):
        hidden[n] = max(hidden[n] + network.latent_terms[t, n], RELU)
    apply_to_rows(network.output_layer, network.hidden, network.log_scales, LINEAR)


@compile_nonallocating
def _run_context_network(
    network: _ContextNetwork, frame: _FrameNetwork, t: int, parity: int, history: _History, half: _HalfFrame
) -> None:
    """Set `half.mixtures` to zero-mean mixtures, from the neighbouring magnitudes."""
    neighbours, mixtures = network.neighbours, half.mixtures
    frame_log_scales = frame.log_scales[0, parity * _HALF_BINS :]
    averages = history.average_magnitudes[parity * _HALF_BINS :]
    for n in range(len(neighbours)):
        ring_index, feature = (t - neighbours[n, 0]) % _HISTORY_FRAMES, network.features[n]
        log_magnitudes = history.log_magnitudes[ring_index, neighbours[n, 1], neighbours[n, 2] :]
        for k in range(_HALF_BINS):
            feature[k] = f32(0.5) * (log_magnitudes[k] + f32(SILENT_LOG_MAGNITUDE) - half.nominal_log_steps[k])
    bin_features = network.features[len(neighbours) :]  # the last two, position and rate conditioning, are constant
    for k in range(_HALF_BINS):
        bin_features[0, k] = frame_log_scales[k]
        bin_features[1, k] = f32(0.25) * half.nominal_log_steps[k]
        bin_features[2, k] = f32(0.5) * half.log_step_deltas[k]
        bin_features[3, k] = averages[k]

    apply_to_columns(network.hidden_layer, network.features, network.hidden, RELU)
    outputs = mixtures  # the three outputs are written to the first rows, and then each is moved to its own row
    apply_to_columns(network.output_layer, network.hidden, outputs, LINEAR)
    for k in range(_HALF_BINS):
        log_scale, log_scale_offset, weight = outputs[0, k], outputs[1, k], outputs[2, k]
        mixtures[MEAN, k] = 0
        mixtures[LOG_SCALE, k] = log_scale + (f32(2) * frame_log_scales[k] - half.log_step_deltas[k])
        mixtures[LOG_SCALE_OFFSET, k] = log_scale_offset
        mixtures[WEIGHT, k] = weight


@compile_nonallocating
def _run_predictor(
    network: _Predictor, frame: _FrameNetwork, t: int, parity: int, history: _History, half: _HalfFrame
) -> None:
    """Give the low bins a mean: a linear prediction from their signed neighbours, with taps that a network chooses."""
    neighbours, neighbour_values, tap_count = network.neighbours, network.neighbour_values, len(network.neighbours)
    for k in range(_HALF_PREDICTED_BINS):
        network.inverse_steps[k], network.energies[k] = approximate_exp2(-half.nominal_log_steps[k]), 0
    for n in range(tap_count):
        ring_index, scaled = (t - neighbours[n, 0]) % _HISTORY_FRAMES, neighbour_values[n]
        values = history.values[ring_index, neighbours[n, 1], neighbours[n, 2] :]
        for k in range(_HALF_PREDICTED_BINS):
            scaled[k] = values[k] * network.inverse_steps[k]
            network.energies[k] += scaled[k] * scaled[k]

    # The network's inputs are the neighbours normalised to unit power, and that power's logarithm.
    bin_features = network.features[tap_count:]  # row 3, the position, is constant
    for k in range(_HALF_PREDICTED_BINS):
        power = network.energies[k] / f32(tap_count) + _MIN_POWER * approximate_exp2(f32(2) * half.log_step_deltas[k])
        network.inverse_rms[k] = f32(1) / np.sqrt(power)
        bin_features[0, k] = f32(0.25) * approximate_log2(power)
    for n in range(tap_count):
        for k in range(_HALF_PREDICTED_BINS):
            network.features[n, k] = neighbour_values[n, k] * network.inverse_rms[k]
    frame_log_scales = frame.log_scales[0, parity * _HALF_BINS :]
    first_unit, second_unit = frame.hidden[0, 0], frame.hidden[0, 1]
    for k in range(_HALF_PREDICTED_BINS):
        bin_features[1, k] = frame_log_scales[k]
        bin_features[2, k] = f32(0.5) * half.log_step_deltas[k]
        bin_features[4, k] = first_unit
        bin_features[5, k] = second_unit

    # Products of two linear maps measure how the neighbours correlate, whatever their common sign.
    apply_to_columns(network.factor_layer, network.features, network.factors, LINEAR)
    products, multipliers = network.factors, network.factors[len(network.factors) // 2 :]
    for n in range(len(multipliers)):
        for k in range(_HALF_PREDICTED_BINS):
            products[n, k] *= multipliers[n, k]
    apply_to_columns(network.hidden_layer, products, network.hidden, RELU)
    apply_to_columns(network.output_layer, network.hidden, network.outputs, LINEAR)

    means, other_parameters = half.mixtures[MEAN], half.mixtures[LOG_SCALE:]
    taps = network.outputs[PARAMETER_COUNT - 1 :]
    for n in range(tap_count):
        for k in range(_HALF_PREDICTED_BINS):
            means[k] += taps[n, k] * neighbour_values[n, k]
    for k in range(_HALF_PREDICTED_BINS):
        means[k] *= approximate_exp2(-half.log_step_deltas[k])  # from nominal steps to the steps in use
    for n in range(PARAMETER_COUNT - 1):
        for k in range(_HALF_PREDICTED_BINS):
            other_parameters[n, k] += network.outputs[n, k]


@compile_nonallocating
def _update_history(history: _History, t: int, parity: int, coded_count: int, half: _HalfFrame) -> None:
    """Add `half` to `history`. Only its first `coded_count` bins lie under the Nyquist frequency."""
    log_magnitudes = history.log_magnitudes[t % _HISTORY_FRAMES, parity, _MARGIN:]
    values = history.values[t % _HISTORY_FRAMES, parity, _MARGIN:]
    relative_magnitudes = history.relative_magnitudes[0, parity * _HALF_BINS :]
    averages = history.average_magnitudes[parity * _HALF_BINS :]
    for k in range(coded_count):
        log_magnitude = approximate_log2(abs(half.indices[k]) + f32(0.5)) + half.log_step_deltas[k]  # in nominal steps
        log_magnitudes[k] = log_magnitude + half.nominal_log_steps[k] - f32(SILENT_LOG_MAGNITUDE)
        relative_magnitudes[k] = f32(0.5) * (log_magnitude + f32(1))
    for k in range(_HALF_BINS):
        values[k] = half.indices[k] * approximate_exp2(half.nominal_log_steps[k] + half.log_step_deltas[k])
        averages[k] += f32(AVERAGE_WEIGHT) * (relative_magnitudes[k] - averages[k])
