"""The decoder's refinement, noise filling and post-filter, as in `codecs.adaptive.synthesis`.

The numeric scales and offsets are those of the format, which docs/formats/adaptive.md specifies.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_SIZE, KNOT_COUNT
from mixvox.training.adaptive.batch import Batch
from mixvox.training.adaptive.frames import FrameParameters, compute_group_magnitudes, normalize_lags
from mixvox.training.adaptive.layers import (
    apply_relu,
    broadcast_to_bins,
    compute_moving_averages,
    get_next_frames,
    interleave_bins,
    multiply_in_float32,
    pad_to_all_bins,
    project_from_plane,
    project_to_plane,
    shift_frames,
    soft_clip,
    sum_groups,
)
from mixvox.training.adaptive.parameters import CodecParameters

_REFINED_BIN_COUNT = spec.REFINED_GROUPS * GROUP_SIZE


class _Curves(NamedTuple):
    """The planes that the synthesis network outputs: REFINEMENT_CURVES, then POST_FILTER_CURVES."""

    noise_level: Tensor
    noise_comb_strength: Tensor
    voicing: Tensor
    source_weight: Tensor
    magnitude_correction: Tensor
    neighbour_weight_1: Tensor
    neighbour_weight_2: Tensor
    target_level: Tensor
    narrow_weight: Tensor
    wide_weight: Tensor
    contrast: Tensor


def synthesize_samples(model: CodecParameters, indices: Tensor, frames: FrameParameters, batch: Batch) -> Tensor:
    """Return the decoded samples, with the shape of `batch.samples`."""
    constant_indices = indices.detach()
    magnitudes, signs = constant_indices.abs(), constant_indices.sign()
    curves, gain_knots = _run_synthesis_network(model, magnitudes, frames, batch)
    comb = curves.noise_comb_strength * batch.comb
    magnitude_offsets, noise_offsets = _run_refinement_network(model, magnitudes, curves, batch)

    # Refinement moves each value within its quantisation cell.
    neighbours = functional.pad(soft_clip(0.5 * constant_indices), (0, 0, 0, 0, 2, 2))
    neighbour_term = curves.neighbour_weight_1 * (neighbours[1:-3] + neighbours[3:-1])
    neighbour_term = neighbour_term + curves.neighbour_weight_2 * (neighbours[:-4] + neighbours[4:])
    magnitude_term = 0.5 * soft_clip(magnitude_offsets + curves.magnitude_correction) * signs
    refined = indices + frames.compute_correction_weights() * (magnitude_term + 0.5 * soft_clip(0.5 * neighbour_term))

    # Noise filling replaces each zero by a mixture of harmonic excitation and spectral noise.
    source = constant_indices * _convert_to_gain(curves.source_weight)
    excitation = _compute_excitation(model, source, gain_knots, batch)
    voicing = 2 * curves.voicing + 1
    noise = (voicing * excitation + batch.bin_signs) * (1 + voicing * voicing).rsqrt()
    noise_gain = 0.7 * soft_clip((2 * curves.noise_level + comb + noise_offsets - 2).clamp(-14, 4).exp2())
    mdct = (refined + (1 - signs.abs()) * noise_gain * noise) * frames.log_steps.exp2() * frames.band_mask
    return _apply_post_filter(model, mdct, curves, frames, batch)


def _run_synthesis_network(
    model: CodecParameters, magnitudes: Tensor, frames: FrameParameters, batch: Batch
) -> tuple[_Curves, Tensor]:
    """Return the curves over frequency, and the knot values of the excitation's two gains over time."""
    group_magnitudes = compute_group_magnitudes(magnitudes)
    hidden = model.get_layer("synthesis_in")(
        frames.hyper_features,
        group_magnitudes,
        get_next_frames(frames.hyper_features, batch.lacks_lookahead),
        get_next_frames(group_magnitudes, batch.lacks_lookahead),
        shift_frames(group_magnitudes),
        shift_frames(frames.latents),
        normalize_lags(batch.pitch_lags),
        batch.log_step_offset / 4,
    )
    outputs = model.get_layer("synthesis_out")(apply_relu(hidden), frames.latents)
    *knot_values, gain_knots = outputs.split(KNOT_COUNT, -1)
    return _Curves(*[model.interpolate_curve(x) for x in knot_values]), gain_knots


def _run_refinement_network(
    model: CodecParameters, magnitudes: Tensor, curves: _Curves, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Return offsets to the magnitude correction and to the noise level, for the bins of significant groups."""
    log_magnitudes = 0.5 * (magnitudes + 1).log2()
    planes = {
        "magnitude": log_magnitudes,
        "previous_magnitude": functional.pad(log_magnitudes, (1, -1)),
        "comb": batch.comb,
        "magnitude_correction": curves.magnitude_correction,
        "noise_level": curves.noise_level,
        "position": model.bin_positions,
    }
    even_bins = range(0, _REFINED_BIN_COUNT, 2)  # the outputs for each serve it and the odd bin above it
    hidden = apply_relu(model.get_layer("refinement_in").apply_to_taps(planes, spec.REFINEMENT_TAPS, even_bins))
    is_significant = broadcast_to_bins(sum_groups(magnitudes).clamp(max=1))
    pairs = model.get_layer("refinement_out").apply_to_planes(hidden).chunk(2)
    magnitude_offsets, noise_offsets = (pad_to_all_bins(interleave_bins(*pair)) * is_significant for pair in pairs)
    return magnitude_offsets, noise_offsets


def _compute_excitation(model: CodecParameters, source: Tensor, gain_knots: Tensor, batch: Batch) -> Tensor:
    """Return a plane with a flat spectral envelope, made from pitch pulses and time-domain noise.

    The pulses come from rectifying the source band. Each of the two components has its own gain over time.
    """
    windows = project_from_plane(source[: spec.SOURCE_BINS], model.mdct_basis[: spec.SOURCE_BINS])
    pulses = functional.pad(_add_overlaps(windows, batch).abs().diff(), (1, 0))
    noise = torch.cat([batch.hop_signs[:, :-1], batch.hop_signs[:, 1:]], -1)
    pulses = pulses * (pulses.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    pulse_gain, noise_gain = (
        multiply_in_float32(_convert_to_gain(x), model.gain_interpolation) for x in gain_knots.chunk(2, -1)
    )
    mixture = pulse_gain * pulses + 0.25 * noise_gain * noise
    spectrum = (model.mdct_basis @ mixture.flatten(0, 1).T).float().reshape(-1, *mixture.shape[:2])
    return spectrum * (compute_moving_averages(spectrum.square())[1] + 1e-9).rsqrt()


def _apply_post_filter(
    model: CodecParameters, mdct: Tensor, curves: _Curves, frames: FrameParameters, batch: Batch
) -> Tensor:
    """Return the samples of `mdct`, with a gain on each complex bin that moves its power towards a target."""
    windows = project_from_plane(mdct, model.mdct_basis)
    mdst = project_to_plane(model.mdst_basis, _add_overlaps(windows, batch)) * frames.band_mask
    power = 0.5 * (mdct.square() + mdst.square()) * (-2 * frames.log_steps).exp2() + 1e-6  # in squared steps
    bin_level, narrow_level, wide_level = (0.5 * x.log2() for x in (power, *compute_moving_averages(power)))
    narrow_term = (curves.narrow_weight + 0.2) * (2 * curves.target_level - 2 - narrow_level)
    wide_term = (curves.wide_weight + 0.2) * (2 * curves.target_level - 2 - wide_level)
    gain = soft_clip(0.5 * (narrow_term + wide_term + curves.contrast * (bin_level - narrow_level)))
    gain = 0.5 * gain * frames.compute_correction_weights() * (1 + power).rsqrt()  # no bin moves by more than a step
    # The MDCT and the MDST each reconstruct the whole signal, so each carries half of the correction.
    correction = (mdct * gain).flatten(1).T @ model.mdct_basis + (mdst * gain).flatten(1).T @ model.mdst_basis
    windows = windows + correction.float().reshape(windows.shape)
    return (windows[:, :-1, BIN_COUNT:] + windows[:, 1:, :BIN_COUNT]).flatten(1)


def _convert_to_gain(output: Tensor) -> Tensor:
    return (2 * output).clamp(-8, 8).exp2()


def _add_overlaps(windows: Tensor, batch: Batch) -> Tensor:
    """Return each frame's two hops after overlap-add with the adjacent `windows`."""
    first_half, second_half = windows.chunk(2, -1)
    first_hop = first_half + shift_frames(second_half)
    return torch.cat([first_hop, second_half + get_next_frames(first_half, batch.lacks_lookahead)], -1)
