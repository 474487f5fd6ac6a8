"""The hyperprior and the context model, which give the bits of every symbol.

They are the real-valued versions of `latents` and `coefficients` in `codecs.adaptive.bitstream`. The numeric scales and
offsets are those of the format, which docs/formats/adaptive.md specifies in units of 1/256.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_SIZE, INITIAL_LOG_MAGNITUDE, KNOT_COUNT
from mixvox.training.adaptive.batch import PREDICTED_BIN_COUNT, Batch
from mixvox.training.adaptive.distributions import (
    LAPLACIAN_SHAPE,
    LATENT_SHAPE,
    compute_flag_bits,
    compute_value_bits,
    convert_output_to_shape,
)
from mixvox.training.adaptive.frames import FrameParameters, compute_group_magnitudes, normalize_lags
from mixvox.training.adaptive.layers import (
    apply_relu,
    broadcast_to_bins,
    build_running_average_matrix,
    gather_taps,
    interleave_bins,
    multiply_in_float32,
    pad_to_all_bins,
    shift_frames,
    sum_groups,
)
from mixvox.training.adaptive.parameters import CodecParameters
from mixvox.training.adaptive.rounding import (
    attach_rate_gradient,
    compute_alternative_direction,
    round_straight_through,
)


def code_latents(model: CodecParameters, unrounded: Tensor, batch: Batch) -> tuple[FrameParameters, Tensor, Tensor]:
    """Quantise the latents and run the hyper-decoder.

    Return the frames' parameters, the bits of their latents and the bits of their pitch lags, each (clips, frames).
    """
    rounded = round_straight_through(unrounded)
    latents, previous_lags = rounded / batch.inverse_latent_step, _get_previous_lags(batch)
    hyper_features = _run_hyper_decoder(model, latents, previous_lags, batch)
    outputs = model.get_layer("trunk_out")(hyper_features, latents)
    step_outputs, lag_outputs, next_prior = outputs.split([KNOT_COUNT, 2, 2 * model.widths.latent_count], -1)

    prior = _get_previous_frames(next_prior, batch) + batch.is_slice_start * _run_initial_prior(model, latents, batch)
    means, log_scales = prior.chunk(2, -1)
    means, log_scales = means * batch.inverse_latent_step, 2 * log_scales + 0.75 * batch.rate_conditioning
    bits, alternative_bits = (
        compute_value_bits((rounded.detach() + change - means).abs(), log_scales, LATENT_SHAPE)
        for change in (0, compute_alternative_direction(unrounded))
    )
    lag_bits = _compute_lag_bits(lag_outputs, (batch.pitch_lags - previous_lags).abs())

    frames = FrameParameters(
        latents, hyper_features, *_compute_log_steps(model, step_outputs, batch), _build_band_mask(batch)
    )
    return frames, attach_rate_gradient(bits, alternative_bits, unrounded).sum(2), lag_bits[..., 0]


def _run_hyper_decoder(model: CodecParameters, latents: Tensor, previous_lags: Tensor, batch: Batch) -> Tensor:
    """Return the last hidden layer, given the latents of three frames and the running average of earlier ones."""
    previous = _get_previous_frames(latents, batch)
    averaging_matrix = build_running_average_matrix(batch.is_slice_start, spec.LATENT_AVERAGE_SHIFT)
    average = multiply_in_float32(averaging_matrix, latents)
    history = latents, previous, _get_previous_frames(previous, batch), average
    conditioning = batch.rate_conditioning, batch.bandwidth_conditioning, batch.is_slice_start
    hidden = apply_relu(model.get_layer("trunk_in")(*history, *conditioning, normalize_lags(previous_lags)))
    return apply_relu(model.get_layer("trunk")(hidden))


def _run_initial_prior(model: CodecParameters, latents: Tensor, batch: Batch) -> Tensor:
    """Return the means and log scales for the start of a slice, where a latent depends only on earlier passes."""
    passes = torch.arange(spec.INITIAL_PRIOR_PASSES, device=latents.device)[:, None, None, None]
    conditioning = (x.expand(len(passes), -1, -1, -1) for x in (batch.rate_conditioning, batch.bandwidth_conditioning))
    hidden = apply_relu(model.get_layer("start_in")(latents * (model.latent_passes < passes), *conditioning))
    return torch.sum(model.get_layer("start_out")(hidden) * (model.latent_passes.repeat(2) == passes), 0)


def _compute_lag_bits(outputs: Tensor, lag_deltas: Tensor) -> Tensor:
    """Return the bits of a flag, followed by either the absolute lag or a delta-coded one."""
    is_absolute = (lag_deltas > spec.MAX_LAG_DELTA).float()
    bits = compute_flag_bits(4 * outputs[..., :1] - 4, is_absolute) + is_absolute * spec.LAG_BITS
    delta_bits = compute_value_bits(lag_deltas * (1 - is_absolute), 2 * outputs[..., 1:], LAPLACIAN_SHAPE)
    return bits + (1 - is_absolute) * delta_bits


def _compute_log_steps(model: CodecParameters, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the planes `log_steps` and `log_step_reductions` of `FrameParameters`."""
    tilt = 2.5 * torch.arange(KNOT_COUNT, device=outputs.device) / KNOT_COUNT
    unreduced = (2 * outputs - 1.5 * batch.rate_conditioning - tilt).clamp(*spec.LOG_STEP_LIMITS)
    log_steps = torch.minimum(unreduced - batch.log_step_offset, batch.max_log_step)
    return model.interpolate_curve(log_steps), model.interpolate_curve((unreduced - log_steps).detach())


def _build_band_mask(batch: Batch) -> Tensor:
    bin_centres = torch.arange(BIN_COUNT, device=batch.mdct.device)[:, None, None] + 0.5
    return (bin_centres < BIN_COUNT * (1 - batch.bandwidth_conditioning[..., 0] / 2)).float()


def code_coefficients(
    model: CodecParameters, unrounded: Tensor, frames: FrameParameters, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Return the bits of the significance flags, and of the indices in significant groups, each (clips, frames)."""
    indices = unrounded.detach().round()
    magnitudes = indices.abs()
    group_sums = sum_groups(magnitudes)
    is_significant = group_sums.clamp(max=1)
    is_lower_significant = functional.pad(is_significant, (0, 0, 0, 0, 1, -1))
    is_higher_significant = functional.pad(is_significant, (0, 0, 0, 0, -1, 1))

    outputs = _run_frame_context(model, magnitudes, frames, batch)
    curve_count = len(spec.CONTEXT_CURVES)
    knot_values, logit_outputs = outputs[..., : curve_count * KNOT_COUNT], outputs[..., curve_count * KNOT_COUNT :]
    curves = [model.interpolate_curve(x) for x in knot_values.chunk(curve_count, -1)]
    # A flag has one logit for use after an insignificant group, and one for use after a significant group.
    logits_after_0, logits_after_1 = (4 * logit_outputs.permute(2, 0, 1)).chunk(2)
    logits = logits_after_0 + is_lower_significant * (logits_after_1 - logits_after_0)
    logits = logits + 2 * frames.log_step_reductions[::GROUP_SIZE]
    flag_bits = compute_flag_bits(logits, is_significant) * frames.band_mask[::GROUP_SIZE]

    planes = _build_context_planes(model, indices, curves, frames, batch)
    planes["significant_neighbours"] = broadcast_to_bins(is_lower_significant + is_higher_significant - 1)
    means, log_scales, shapes = _predict_distributions(model, planes, frames)
    alternatives = indices + compute_alternative_direction(unrounded)
    bits, alternative_bits = (
        compute_value_bits((x - means).abs(), log_scales, shapes) * frames.band_mask for x in (indices, alternatives)
    )

    # An alternative index that makes its group significant, or that zeroes the group's only nonzero index, also adds
    # or removes the bits of the rest of the group.
    group_bits = broadcast_to_bins((sum_groups(bits) - logits).detach())
    is_coded = broadcast_to_bins(is_significant)
    alternative_sums = broadcast_to_bins(group_sums) - magnitudes + alternatives.abs()
    adds_group, removes_group = 1 - is_coded, (1 - alternative_sums.clamp(max=1)) * is_coded
    coded_bits = bits * is_coded
    alternative_bits = (
        alternative_bits + adds_group * (group_bits - bits) + removes_group * (bits - group_bits - alternative_bits)
    )
    return flag_bits.sum(0), attach_rate_gradient(coded_bits, alternative_bits, unrounded).sum(0)


def _run_frame_context(model: CodecParameters, magnitudes: Tensor, frames: FrameParameters, batch: Batch) -> Tensor:
    """Return each frame's knot values for CONTEXT_CURVES, followed by two logits for each group."""
    hidden = model.get_layer("context_in")(
        frames.hyper_features,
        _get_previous_frames(compute_group_magnitudes(magnitudes), batch),
        normalize_lags(batch.pitch_lags),
        (batch.pitch_lags - _get_previous_lags(batch)).abs().clamp(max=16) / 8,
        batch.log_step_offset / 4,
        batch.rate_conditioning,
    )
    outputs: Tensor = model.get_layer("context_out")(apply_relu(hidden))
    return outputs


def _build_context_planes(
    model: CodecParameters, indices: Tensor, curves: list[Tensor], frames: FrameParameters, batch: Batch
) -> dict[str, Tensor]:
    """Return the planes that the taps in `spec` name, except for "significant_neighbours"."""
    log_scale, comb_strength, context_feature, prediction_feature = curves
    magnitudes, log_steps, reductions = indices.abs(), frames.log_steps.detach(), frames.log_step_reductions
    unreduced_log_steps = log_steps + reductions
    # These are relative to INITIAL_LOG_MAGNITUDE, so that the zeros before the start of a slice have that value.
    log_magnitudes = (magnitudes + 0.5).log2() + log_steps - INITIAL_LOG_MAGNITUDE
    averaging_matrix = build_running_average_matrix(batch.is_slice_start, spec.MAGNITUDE_AVERAGE_SHIFT).mT
    average = multiply_in_float32(log_magnitudes.transpose(0, 1), averaging_matrix).transpose(0, 1)
    alternating_signs = (1 - 2 * (torch.arange(BIN_COUNT, device=indices.device) % 2))[:, None, None]

    def normalize_magnitudes(plane: Tensor) -> Tensor:
        return 0.5 * (plane + INITIAL_LOG_MAGNITUDE - unreduced_log_steps)

    return {
        "previous_magnitude": normalize_magnitudes(_get_previous_plane(log_magnitudes, batch)),
        "average_magnitude": normalize_magnitudes(average),
        "comb": comb_strength * batch.comb,
        "log_scale": log_scale,
        "context_feature": context_feature,
        "log_step_reduction": 0.5 * reductions,
        "position": model.bin_positions,
        "even_magnitude": normalize_magnitudes(log_magnitudes),
        "even_sum": broadcast_to_bins(0.5 * (1 + sum_groups(magnitudes[::2])).log2()) - 0.5 * reductions,
        "prediction_feature": prediction_feature,
        "detuning": batch.detuning,
        "previous_detuning": _get_previous_plane(batch.detuning, batch),
        "log_step_change": (log_steps - _get_previous_plane(log_steps, batch)) * (1 - batch.is_slice_start[..., 0]),
        "indices": indices,
        "previous_indices": _get_previous_plane(indices, batch) * alternating_signs,
    }


def _predict_distributions(
    model: CodecParameters, planes: dict[str, Tensor], frames: FrameParameters
) -> tuple[Tensor, Tensor, Tensor]:
    """Return planes with the mean, the log scale and the shape parameter of each index."""
    outputs_by_parity = []
    for parity, (name, taps) in enumerate(spec.CONTEXT_TAPS.items()):
        hidden = apply_relu(model.get_layer(f"{name}_in").apply_to_taps(planes, taps, range(parity, BIN_COUNT, 2)))
        outputs_by_parity.append(model.get_layer(f"{name}_out").apply_to_planes(hidden))
    log_scales, shape_outputs = (interleave_bins(even, odd) for even, odd in zip(*outputs_by_parity, strict=True))
    means, log_scale_offsets = _predict_means(model, planes)
    log_scales = log_scales + log_scale_offsets + 2 * planes["log_scale"] + planes["comb"] + frames.log_step_reductions
    return means, log_scales, convert_output_to_shape(shape_outputs)


def _predict_means(model: CodecParameters, planes: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return each index's mean, and an offset for its log scale. Both are 0 from PREDICTED_BIN_COUNT up.

    The mean is a sum of neighbouring indices, each multiplied by a gate that a small network outputs.
    """
    means, log_scale_offsets = [], []
    for parity, (name, taps) in enumerate(spec.GATE_TAPS.items()):
        bins = range(parity, PREDICTED_BIN_COUNT, 2)
        hidden = apply_relu(model.get_layer(f"{name}_gates_in").apply_to_taps(planes, taps, bins))
        outputs = model.get_layer(f"{name}_gates_out").apply_to_planes(hidden)
        means.append((outputs[:-1] * torch.stack(gather_taps(planes, spec.MEAN_TAPS[name], bins))).sum(0))
        log_scale_offsets.append(outputs[-1])
    return pad_to_all_bins(interleave_bins(*means)), pad_to_all_bins(interleave_bins(*log_scale_offsets))


def _get_previous_frames(x: Tensor, batch: Batch) -> Tensor:
    """Return the previous frame's values for each frame of `x`, or zeros at the start of a slice."""
    return shift_frames(x) * (1 - batch.is_slice_start)


def _get_previous_plane(plane: Tensor, batch: Batch) -> Tensor:
    """Return the same as `_get_previous_frames`, for a plane."""
    return functional.pad(plane, (1, -1)) * (1 - batch.is_slice_start[..., 0])


def _get_previous_lags(batch: Batch) -> Tensor:
    return _get_previous_frames(batch.pitch_lags - spec.INITIAL_LAG, batch) + spec.INITIAL_LAG
