"""Refinement: a better estimate of each coefficient than the centre of its quantiser cell.

An index receives a magnitude correction, and a term from its neighbours over frequency, which shapes the quantisation
error over time. Together they move it by less than one step.

Normative (within a tolerance).
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int16, Int64
from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.bitstream.coefficients import compute_log_magnitude
from mixvox.codecs.adaptive.bitstream.harmonics import compute_comb
from mixvox.codecs.adaptive.bitstream.spectral_curves import compute_bin_positions, interpolate_curve
from mixvox.codecs.adaptive.model import BinNetwork, count_planes, get_plane, run_bin_network
from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_COUNT, GROUP_SIZE, KNOT_COUNT, REFINED_GROUPS
from mixvox.codecs.adaptive.synthesis.network import (
    MAGNITUDE_CORRECTION,
    NEIGHBOUR_WEIGHT_1,
    NEIGHBOUR_WEIGHT_2,
    NOISE_LEVEL,
    SOURCE_WEIGHT,
    FrameChunk,
)
from mixvox.codecs.adaptive.synthesis.scaling import MAX_LOG_GAIN, Q8_TO_FLOAT, compute_correction_weight
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating
from mixvox.kernels.elementary import approximate_exp2, clamp_float32, soft_clip
from mixvox.kernels.integer_layers import append_inputs

# The indices of the planes: those of `spec.REFINEMENT_PLANES`, and then the refinement network's two outputs.
(
    _MAGNITUDE_PLANE,
    _PREVIOUS_MAGNITUDE_PLANE,
    _COMB_PLANE,
    _MAGNITUDE_CORRECTION_PLANE,
    _NOISE_LEVEL_PLANE,
    _POSITION_PLANE,
    _MAGNITUDE_RESIDUAL_PLANE,
    _NOISE_RESIDUAL_PLANE,
) = range(len(spec.REFINEMENT_PLANES) + 2)

_CURVES = NOISE_LEVEL, SOURCE_WEIGHT, MAGNITUDE_CORRECTION, NEIGHBOUR_WEIGHT_1, NEIGHBOUR_WEIGHT_2
_LOG_STEP_REDUCTION = len(spec.REFINEMENT_CURVES)  # the row of `curves` that follows the synthesis network's


class RefinedFrames(NamedTuple):
    """The results of refinement. Each array has the shape (frames of the chunk, BIN_COUNT)."""

    steps: Float32  # each bin's quantiser step, including the frame's gain
    values: Float32  # the refined coefficients, in steps
    noise_residuals: Int16  # what the refinement network adds to the log noise level, in Q8


@compile_fastmath
def refine_coefficients(
    network: BinNetwork, chunk: FrameChunk, indices_before_chunk: Float32, source: Float32
) -> RefinedFrames:
    """Return the refined frames, and write each frame's weighted indices for the harmonic excitation to `source`."""
    frames, frame_count = chunk.frames, len(chunk.network_outputs)
    rows = np.empty((2, frame_count, BIN_COUNT), f32)
    refined = RefinedFrames(rows[0], rows[1], np.zeros((frame_count, BIN_COUNT), np.int16))
    curves, neighbour_scratch = np.empty((_LOG_STEP_REDUCTION + 1, BIN_COUNT), f32), np.empty(BIN_COUNT + 4, f32)
    planes, groups = np.zeros((count_planes(network), spec.PLANE_SIZE), np.int16), np.empty(GROUP_COUNT, np.int64)
    magnitude_residuals = get_plane(planes, _MAGNITUDE_RESIDUAL_PLANE)
    noise_residuals = get_plane(planes, _NOISE_RESIDUAL_PLANE)[: REFINED_GROUPS * GROUP_SIZE]
    compute_bin_positions(get_plane(planes, _POSITION_PLANE))

    for n in range(frame_count):
        t = chunk.first_frame + n
        indices, values, source_row = frames.indices[t], refined.values[n], source[n]
        _compute_steps(frames.log_steps[t], chunk.gains[t], frames.bin_count, refined.steps[n])
        for k in range(BIN_COUNT):
            source_row[k] = values[k] = 0
        group_count = _list_significant_groups(frames.group_magnitudes[t], groups)
        if group_count:
            stop_bin = min((groups[group_count - 1] + 2) * GROUP_SIZE, BIN_COUNT)  # taps extend into the next group
            for curve in _CURVES:
                interpolate_curve(chunk.network_outputs[n, curve * KNOT_COUNT :], curves[curve])
            interpolate_curve(frames.log_step_reductions[t], curves[_LOG_STEP_REDUCTION])

            previous_indices = frames.indices[t - 1] if n else indices_before_chunk
            _set_input_planes(indices, previous_indices, frames.pitch_lags[t], stop_bin, curves, planes)
            _run_refinement_network(network, groups[:group_count], planes)
            append_inputs(refined.noise_residuals[n], noise_residuals)
            _correct_indices(indices[:stop_bin], curves, magnitude_residuals, neighbour_scratch, values)
            _weight_source_band(indices[:stop_bin], curves, source_row)
    return refined


@compile_fastmath_nonallocating
def _compute_steps(log_step_knots: Int16, gain: np.float32, bin_count: int, steps: Float32) -> None:
    """Write the quantiser steps of the first `bin_count` bins to `steps`."""
    interpolate_curve(log_step_knots, steps)
    for k in range(bin_count):
        steps[k] = gain * approximate_exp2(Q8_TO_FLOAT * steps[k])


@compile_fastmath_nonallocating
def _list_significant_groups(group_magnitudes: Int16, groups: Int64) -> int:
    """Write the indices of the groups that have a non-zero index to the start of `groups`, and return their count."""
    group_count = 0
    for group in range(GROUP_COUNT):
        groups[group_count] = group
        group_count += group_magnitudes[group] > 0
    return group_count


@compile_fastmath_nonallocating
def _set_input_planes(
    indices: Float32, previous_indices: Float32, lag: int, stop_bin: int, curves: Float32, planes: Int16
) -> None:
    """Set the refinement network's input planes, as far as the taps of the groups that it runs on extend."""
    magnitudes, previous_magnitudes = get_plane(planes, _MAGNITUDE_PLANE), get_plane(planes, _PREVIOUS_MAGNITUDE_PLANE)
    corrections, noise_levels = get_plane(planes, _MAGNITUDE_CORRECTION_PLANE), get_plane(planes, _NOISE_LEVEL_PLANE)
    comb = get_plane(planes, _COMB_PLANE)
    stop_bin = min(stop_bin, (REFINED_GROUPS + 1) * GROUP_SIZE)
    for k in range(stop_bin):
        magnitudes[k] = compute_log_magnitude(indices[k], 1) >> 1
        previous_magnitudes[k] = compute_log_magnitude(previous_indices[k], 1) >> 1
    for k in range(stop_bin):
        comb[k] = compute_comb(lag, k)
        corrections[k] = np.int32(np.floor(curves[MAGNITUDE_CORRECTION, k]))
        noise_levels[k] = np.int32(np.floor(curves[NOISE_LEVEL, k]))


@compile_fastmath_nonallocating
def _run_refinement_network(network: BinNetwork, groups: Int64, planes: Int16) -> None:
    """Compute the two residual planes for those of `groups` that are under REFINED_GROUPS, and zero them elsewhere."""
    magnitude_residuals = get_plane(planes, _MAGNITUDE_RESIDUAL_PLANE)
    noise_residuals = get_plane(planes, _NOISE_RESIDUAL_PLANE)
    for k in range(BIN_COUNT):
        magnitude_residuals[k] = noise_residuals[k] = 0
    group_count = len(groups)
    while group_count and groups[group_count - 1] >= REFINED_GROUPS:
        group_count -= 1
    run_bin_network(network, planes, groups[:group_count])


@compile_fastmath_nonallocating
def _correct_indices(
    indices: Float32, curves: Float32, magnitude_residuals: Int16, padded: Float32, out: Float32
) -> None:
    """Write each index plus its corrections to `out`. `padded` is a scratch buffer of BIN_COUNT + 4 values."""
    padded[0] = padded[1] = padded[len(indices) + 2] = padded[len(indices) + 3] = 0
    for k in range(len(indices)):
        padded[k + 2] = soft_clip(f32(0.5) * indices[k])
    for k in range(len(indices)):
        adjacent_term = curves[NEIGHBOUR_WEIGHT_1, k] * (padded[k + 1] + padded[k + 3])
        neighbour_term = adjacent_term + curves[NEIGHBOUR_WEIGHT_2, k] * (padded[k] + padded[k + 4])
        out[k] = soft_clip(f32(0.5) * Q8_TO_FLOAT * neighbour_term)
    for k in range(len(indices)):
        neighbour_term = out[k]
        magnitude_term = soft_clip((f32(magnitude_residuals[k]) + curves[MAGNITUDE_CORRECTION, k]) * Q8_TO_FLOAT)
        correction = neighbour_term + magnitude_term * clamp_float32(indices[k], -1, 1)
        out[k] = indices[k] + f32(0.5) * correction * compute_correction_weight(curves[_LOG_STEP_REDUCTION, k])


@compile_fastmath_nonallocating
def _weight_source_band(indices: Float32, curves: Float32, out: Float32) -> None:
    """Write the indices of the source band to `out`, scaled by the source weight curve."""
    for k in range(min(len(indices), spec.SOURCE_BINS)):
        log_weight = clamp_float32(f32(2) * Q8_TO_FLOAT * curves[SOURCE_WEIGHT, k], -MAX_LOG_GAIN, MAX_LOG_GAIN)
        out[k] = indices[k] * approximate_exp2(log_weight)
