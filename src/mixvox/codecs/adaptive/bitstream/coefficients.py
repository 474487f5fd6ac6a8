"""The context model: a distribution for each quantisation index of the core band, given all earlier symbols.

A frame starts with a flag for each group of bins, which is set if the group is significant. The indices of the
significant groups follow, first at the even bins and then at the odd bins, so the bin networks run on half of a frame
at a time. In the lowest groups a stationary harmonic makes an index predictable from the signed indices around it, so
the distribution there also has a mean.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32, Int16, Int32, Int64
from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.bitstream.frames import MAX_CONTEXT_MAGNITUDE, Frames, normalize_lag
from mixvox.codecs.adaptive.bitstream.harmonics import compute_comb, compute_detuning
from mixvox.codecs.adaptive.bitstream.rate_parameter import compute_operating_point
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams, get_slice_coder
from mixvox.codecs.adaptive.bitstream.spectral_curves import compute_bin_positions, interpolate_integer_curve
from mixvox.codecs.adaptive.model import (
    CoefficientLayers,
    ParityNetworks,
    ProbabilityTables,
    count_planes,
    get_plane,
    run_bin_network,
)
from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_COUNT, GROUP_SIZE, KNOT_COUNT, PREDICTED_GROUPS, SLICE_FRAMES
from mixvox.entropy.tables import SHAPE_COUNT, Coder, code_flag, code_value, code_value_with_mean
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating, compile_strict
from mixvox.kernels.integer_layers import (
    LINEAR,
    Q8_ONE,
    RELU,
    allocate_output_row,
    append_inputs,
    apply_to_rows,
    compute_log2_q8,
)

# The indices of the planes: those of `spec.CONTEXT_PLANES`, and then the bin networks' outputs.
(
    _PREVIOUS_MAGNITUDE,
    _AVERAGE_MAGNITUDE,
    _COMB,
    _LOG_SCALE,
    _CONTEXT_FEATURE,
    _LOG_STEP_REDUCTION,
    _POSITION,
    _SIGNIFICANT_NEIGHBOURS,
    _EVEN_MAGNITUDE,
    _EVEN_SUM,
    _PREDICTION_FEATURE,
    _DETUNING,
    _PREVIOUS_DETUNING,
    _LOG_STEP_CHANGE,
    _CONTEXT_OUTPUTS,
    _GATE_OUTPUTS,
) = range(len(spec.CONTEXT_PLANES) + 2)

# The offsets of the frame context network's outputs: `spec.CONTEXT_CURVES`, and then the logits of the groups' flags.
_LOG_SCALE_KNOTS, _COMB_STRENGTH_KNOTS, _CONTEXT_FEATURE_KNOTS, _PREDICTION_FEATURE_KNOTS, _FLAG_LOGITS = (
    n * KNOT_COUNT for n in range(len(spec.CONTEXT_CURVES) + 1)
)

_PREDICTED_BINS = PREDICTED_GROUPS * GROUP_SIZE
_PREDICTOR_RADIUS = 3  # the largest offset in `spec.MEAN_TAPS`
_INITIAL_LOG_MAGNITUDE = spec.INITIAL_LOG_MAGNITUDE * Q8_ONE
_MAX_LAG_CHANGE = 16  # the frame context network does not distinguish larger changes of the pitch lag


class _Context(NamedTuple):
    """The context model's state and scratch buffers. All the 16-bit arrays are in Q8."""

    # The frame context network's activations, with one row each.
    frame_inputs: Int16
    frame_hidden: Int16
    frame_outputs: Int16

    planes: Int16  # the bin networks' inputs, outputs and hidden values

    # One value for each bin.
    log_steps: Int16
    log_step_reductions: Int16
    log_magnitudes: Int16  # of the previous frame's dequantised coefficients
    average_log_magnitudes: Int16  # a running average of `log_magnitudes`
    curve_scratch: Float32

    # The indices that the means are predicted from, starting at bin −_PREDICTOR_RADIUS. Row 0 holds the previous
    # frame's, negated at odd bins, and row 1 holds the current frame's.
    predictor_inputs: Int32

    significant_groups: Int64  # the indices of the current frame's significant groups, in the first elements
    group_sums: Int64  # for each group, the sum of the magnitudes of the indices that have been coded


@compile_strict
def code_coefficients(
    streams: SliceStreams, layers: CoefficientLayers, tables: ProbabilityTables, frames: Frames
) -> None:
    """Write or read `frames.indices`, and set `frames.group_magnitudes`. For reading, both must hold zeros."""
    feature_count = frames.hyper_features.shape[1] - frames.latents.shape[1]
    context = _Context(
        frame_inputs=np.empty((1, feature_count + GROUP_COUNT + spec.FRAME_CONTEXT_CONDITION_COUNT), np.int16),
        frame_hidden=allocate_output_row(layers.frame_hidden),
        frame_outputs=allocate_output_row(layers.frame_output),
        planes=np.zeros((count_planes(layers.odd.gates), spec.PLANE_SIZE), np.int16),  # that network needs the most
        log_steps=np.empty(BIN_COUNT, np.int16),
        log_step_reductions=np.empty(BIN_COUNT, np.int16),
        log_magnitudes=np.empty(BIN_COUNT, np.int16),
        average_log_magnitudes=np.empty(BIN_COUNT, np.int16),
        curve_scratch=np.empty(BIN_COUNT, np.float32),
        predictor_inputs=np.zeros((2, _PREDICTED_BINS + 2 * _PREDICTOR_RADIUS), np.int32),
        significant_groups=np.empty(GROUP_COUNT, np.int64),
        group_sums=np.empty(GROUP_COUNT, np.int64),
    )
    _code_each_frame(streams, layers, tables, frames, context)


@compile_nonallocating
def _code_each_frame(
    streams: SliceStreams, layers: CoefficientLayers, tables: ProbabilityTables, frames: Frames, context: _Context
) -> None:
    compute_bin_positions(get_plane(context.planes, _POSITION))
    for t in range(len(frames.indices)):
        coder, indices = get_slice_coder(streams, t), frames.indices[t, : frames.bin_count]
        if t % SLICE_FRAMES == 0:
            for k in range(BIN_COUNT):
                context.log_magnitudes[k] = context.average_log_magnitudes[k] = _INITIAL_LOG_MAGNITUDE
        _run_frame_network(layers, frames, t, context)
        _interpolate_log_steps(frames, t, context)

        groups = context.significant_groups[: _code_group_flags(coder, tables, indices, context)]
        if len(groups):
            stop_bin = min((groups[-1] + 2) * GROUP_SIZE, BIN_COUNT)  # a group's taps extend into the next group
            _set_context_planes(frames.pitch_lags[t], groups, stop_bin, context)
            _set_prediction_planes(frames, t, context)
            _code_half_frame(coder, layers.even, tables, groups, 0, indices, context)
            _set_even_bin_planes(frames.indices[t], groups, stop_bin, context)
            _code_half_frame(coder, layers.odd, tables, groups, 1, indices, context)

        for group in groups:
            frames.group_magnitudes[t, group] = compute_log2_q8(1 + context.group_sums[group]) >> 2
        _update_magnitude_history(frames.indices[t], context)


@compile_nonallocating
def _run_frame_network(layers: CoefficientLayers, frames: Frames, t: int, context: _Context) -> None:
    """Compute `context.frame_outputs` for frame `t`."""
    point, is_slice_start = compute_operating_point(frames.rate_parameters[t]), t % SLICE_FRAMES == 0
    lag = frames.pitch_lags[t]
    lag_change = lag - (spec.INITIAL_LAG if is_slice_start else frames.pitch_lags[t - 1])

    remaining_inputs = append_inputs(context.frame_inputs[0], frames.hyper_features[t, : -frames.latents.shape[1]])
    for group in range(GROUP_COUNT):
        remaining_inputs[group] = 0 if is_slice_start else frames.group_magnitudes[t - 1, group]
    conditions = remaining_inputs[GROUP_COUNT:]
    conditions[0] = normalize_lag(lag)
    conditions[1] = min(abs(lag_change), _MAX_LAG_CHANGE) * Q8_ONE // 8
    conditions[2] = point.log_step_offset >> 2
    conditions[3] = point.rate_conditioning

    apply_to_rows(layers.frame_hidden, context.frame_inputs, context.frame_hidden, RELU)
    apply_to_rows(layers.frame_output, context.frame_hidden, context.frame_outputs, LINEAR)


@compile_nonallocating
def _interpolate_log_steps(frames: Frames, t: int, context: _Context) -> None:
    """Set each bin's log step and log step reduction for frame `t`, and the plane of changes from frame `t` − 1."""
    changes = get_plane(context.planes, _LOG_STEP_CHANGE)
    append_inputs(changes, context.log_steps[:_PREDICTED_BINS])  # saves the previous frame's log steps
    interpolate_integer_curve(frames.log_steps[t], context.curve_scratch, context.log_steps)
    for k in range(_PREDICTED_BINS):
        changes[k] = context.log_steps[k] - changes[k] if t % SLICE_FRAMES else 0
    interpolate_integer_curve(frames.log_step_reductions[t], context.curve_scratch, context.log_step_reductions)


@compile_nonallocating
def _code_group_flags(coder: Coder, tables: ProbabilityTables, indices: Float32, context: _Context) -> int:
    """Write or read the flags, list the significant groups in `context.significant_groups`, and return their count."""
    # Each group has two logits, and the flag of the group below selects one of them.
    logits, significant_count, is_significant = context.frame_outputs[0, _FLAG_LOGITS:], 0, False
    for group in range((len(indices) + GROUP_SIZE - 1) // GROUP_SIZE):
        logit = 4 * logits[is_significant * GROUP_COUNT + group] + 2 * context.log_step_reductions[group * GROUP_SIZE]
        is_significant = False
        if not coder.is_reading:
            for index in indices[group * GROUP_SIZE : (group + 1) * GROUP_SIZE]:
                is_significant |= index != 0
        is_significant = code_flag(coder, tables.flags, logit, is_significant)
        context.significant_groups[significant_count], context.group_sums[group] = group, 0
        significant_count += is_significant
    return significant_count


@compile_nonallocating
def _set_context_planes(lag: int, groups: Int64, stop_bin: int, context: _Context) -> None:
    """Set the context networks' input planes that do not depend on the current frame's indices, up to `stop_bin`."""
    planes, outputs, scratch = context.planes, context.frame_outputs[0], context.curve_scratch
    log_steps, reductions = context.log_steps, context.log_step_reductions
    previous_plane, average_plane = get_plane(planes, _PREVIOUS_MAGNITUDE), get_plane(planes, _AVERAGE_MAGNITUDE)
    reduction_plane, comb_plane = get_plane(planes, _LOG_STEP_REDUCTION), get_plane(planes, _COMB)
    neighbour_plane = get_plane(planes, _SIGNIFICANT_NEIGHBOURS)

    interpolate_integer_curve(outputs[_LOG_SCALE_KNOTS:], scratch, get_plane(planes, _LOG_SCALE))
    interpolate_integer_curve(outputs[_COMB_STRENGTH_KNOTS:], scratch, comb_plane)
    interpolate_integer_curve(outputs[_CONTEXT_FEATURE_KNOTS:], scratch, get_plane(planes, _CONTEXT_FEATURE))
    # Magnitudes are relative to the hyper-decoder's nominal step, which is the log step plus its reduction.
    for k in range(stop_bin):
        previous_plane[k] = np.int16(context.log_magnitudes[k] - log_steps[k] - reductions[k]) >> 1
    for k in range(stop_bin):
        average_plane[k] = np.int16(context.average_log_magnitudes[k] - log_steps[k] - reductions[k]) >> 1
    for k in range(stop_bin):
        reduction_plane[k], comb_plane[k] = reductions[k] >> 1, comb_plane[k] * compute_comb(lag, k) >> 8
    for n, group in enumerate(groups):
        neighbour_count = (n > 0 and groups[n - 1] == group - 1) + (n + 1 < len(groups) and groups[n + 1] == group + 1)
        for k in range(GROUP_SIZE):
            # An unsigned index saves Numba from testing for a negative one.
            neighbour_plane[np.uint64(group * GROUP_SIZE + k)] = (neighbour_count - 1) * Q8_ONE


@compile_nonallocating
def _set_prediction_planes(frames: Frames, t: int, context: _Context) -> None:
    """Set the gate networks' own input planes for frame `t`, and the predictor's inputs from frame `t` − 1."""
    planes, has_previous = context.planes, np.int32(t % SLICE_FRAMES > 0)
    lag, previous_lag = frames.pitch_lags[t], frames.pitch_lags[t - has_previous]
    previous_indices = frames.indices[t - has_previous]
    detuning_plane, previous_detuning_plane = get_plane(planes, _DETUNING), get_plane(planes, _PREVIOUS_DETUNING)

    knot_values = context.frame_outputs[0, _PREDICTION_FEATURE_KNOTS:]
    interpolate_integer_curve(knot_values, context.curve_scratch, get_plane(planes, _PREDICTION_FEATURE))
    for k in range(_PREDICTED_BINS):
        detuning_plane[k] = compute_detuning(lag, k)
        previous_detuning_plane[k] = has_previous * compute_detuning(previous_lag, k)
    for k in range(_PREDICTED_BINS + _PREDICTOR_RADIUS):
        sign = 1 - 2 * (k & 1)
        context.predictor_inputs[0, _PREDICTOR_RADIUS + k] = has_previous * sign * _clamp_index(previous_indices[k])


@compile_nonallocating
def _set_even_bin_planes(indices: Float32, groups: Int64, stop_bin: int, context: _Context) -> None:
    """Set the planes and the predictor's inputs that describe the even bins of `indices` to the odd bins' networks.

    The encoder's `indices` already hold the odd bins and the decoder's do not, but no tap reads those values.
    """
    magnitude_plane, sum_plane = get_plane(context.planes, _EVEN_MAGNITUDE), get_plane(context.planes, _EVEN_SUM)
    reductions = context.log_step_reductions
    for k in range(stop_bin):
        magnitude_plane[k] = np.int16(compute_log_magnitude(indices[k], 2) - Q8_ONE - reductions[k]) >> 1
    for k in range(_PREDICTED_BINS + _PREDICTOR_RADIUS):
        context.predictor_inputs[1, _PREDICTOR_RADIUS + k] = _clamp_index(indices[k])
    for group in groups:
        log_sum = compute_log2_q8(1 + context.group_sums[group])
        for offset in range(1, GROUP_SIZE, 2):
            odd_bin = np.uint64(group * GROUP_SIZE + offset)
            sum_plane[odd_bin] = (log_sum - reductions[odd_bin]) >> 1


@compile_nonallocating
def _code_half_frame(
    coder: Coder,
    networks: ParityNetworks,
    tables: ProbabilityTables,
    groups: Int64,
    parity: int,
    indices: Float32,
    context: _Context,
) -> None:
    """Write or read the `indices` of the significant `groups`, at even bins if `parity` is 0 and else at odd bins."""
    predicted_count = 0
    while predicted_count < len(groups) and groups[predicted_count] < PREDICTED_GROUPS:
        predicted_count += 1
    run_bin_network(networks.context, context.planes, groups)
    run_bin_network(networks.gates, context.planes, groups[:predicted_count])

    outputs = get_plane(context.planes, _CONTEXT_OUTPUTS)  # for each pair of bins: a log scale, then a shape
    scale_plane, comb_plane = get_plane(context.planes, _LOG_SCALE), get_plane(context.planes, _COMB)
    for group in groups:
        magnitude_sum = 0
        for even_bin in range(group * GROUP_SIZE, min((group + 1) * GROUP_SIZE, len(indices)), 2):
            k = np.uint64(even_bin + parity)
            scale_output, shape_output = outputs[np.uint64(even_bin)], outputs[np.uint64(even_bin + 1)]
            log_scale = scale_output + 2 * scale_plane[k] + comb_plane[k] + context.log_step_reductions[k]
            # The shape is twice the network's output, rounded, and counted from the middle of the table.
            shape = min(max(((shape_output + Q8_ONE // 4) >> 7) + SHAPE_COUNT // 2, 0), SHAPE_COUNT - 1)
            if group < PREDICTED_GROUPS:
                mean, correction = _predict_index(context.planes, context.predictor_inputs, even_bin, parity)
                index = code_value_with_mean(coder, tables.values, mean, log_scale + correction, shape, int(indices[k]))
            else:
                index = code_value(coder, tables.values, log_scale, shape, int(indices[k]))
            indices[k] = index
            magnitude_sum += min(abs(index), MAX_CONTEXT_MAGNITUDE)
        context.group_sums[group] += magnitude_sum


@compile_inlined
def _predict_index(planes: Int16, predictor_inputs: Int32, even_bin: int, parity: int) -> tuple[int, int]:
    """Return the mean of the index at bin `even_bin` + `parity`, and a correction to its log scale, both in Q8."""

    def get_gate_output(n: int) -> np.int16:
        return np.int16(planes[_GATE_OUTPUTS + n // 2, np.uint64(spec.PLANE_MARGIN + even_bin + n % 2)])

    mean, previous_tap_count, current_tap_count = 0, 2 * _PREDICTOR_RADIUS + 1, _PREDICTOR_RADIUS + 1
    for n in range(previous_tap_count):
        mean += get_gate_output(n) * predictor_inputs[0, np.uint64(even_bin + parity + n)]
    if not parity:
        return mean, int(get_gate_output(previous_tap_count))
    for n in range(current_tap_count):
        mean += get_gate_output(previous_tap_count + n) * predictor_inputs[1, np.uint64(even_bin + 1 + 2 * n)]
    return mean, int(get_gate_output(previous_tap_count + current_tap_count))


@compile_nonallocating
def _update_magnitude_history(indices: Float32, context: _Context) -> None:
    """Store log2((|index| + ½) × step) for each bin of a completed frame, and update its running average."""
    averages = context.average_log_magnitudes
    for k in range(BIN_COUNT):
        log_magnitude = compute_log_magnitude(indices[k], 2) - Q8_ONE + context.log_steps[k]
        context.log_magnitudes[k] = log_magnitude
        averages[k] += (log_magnitude - averages[k]) >> spec.MAGNITUDE_AVERAGE_SHIFT


@compile_inlined
def compute_log_magnitude(index: np.float32, multiplier: int) -> int:
    """Return log2(1 + `multiplier` × |`index`|) in Q8, with |`index`| clamped to MAX_CONTEXT_MAGNITUDE."""
    magnitude = np.int32(min(abs(index), np.float32(MAX_CONTEXT_MAGNITUDE)))
    return compute_log2_q8(magnitude * np.int32(multiplier) + 1)  # type: ignore[arg-type]


@compile_inlined
def _clamp_index(index: np.float32) -> np.int32:
    return np.int32(min(max(index, np.float32(-MAX_CONTEXT_MAGNITUDE)), np.float32(MAX_CONTEXT_MAGNITUDE)))
