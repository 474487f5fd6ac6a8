"""The encoder's analysis network and its learned rounding offset, as in `codecs.adaptive.encoder.analysis`."""

from torch import Tensor

from mixvox.codecs.adaptive.encoder.analysis import (
    BIN_ERROR_SCALE,
    DEAD_ZONE_OFFSET,
    MAX_ROUNDING_OFFSET,
    NARROW_ERROR_SCALE,
    WIDE_ERROR_SCALE,
)
from mixvox.codecs.adaptive.spec import KNOT_COUNT
from mixvox.training.adaptive.batch import Batch
from mixvox.training.adaptive.frames import FrameParameters
from mixvox.training.adaptive.layers import (
    apply_relu,
    compute_moving_averages,
    get_next_frames,
    shift_frames,
    soft_clip,
)
from mixvox.training.adaptive.parameters import CodecParameters


def run_analysis_network(model: CodecParameters, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each frame's unrounded latents, in steps, and the parameters of its rounding offset."""
    hidden = apply_relu(model.get_layer("analysis_in")(batch.features))
    context = shift_frames(hidden), hidden, get_next_frames(hidden, batch.lacks_lookahead)
    hidden = hidden + apply_relu(model.get_layer("analysis_context")(*context))
    conditioning = batch.rate_conditioning, batch.bandwidth_conditioning, 2 * batch.is_inactive, batch.is_slice_start
    hidden = apply_relu(model.get_layer("analysis_rated")(hidden, *conditioning))
    outputs = model.get_layer("analysis_out")(hidden, batch.features[..., :KNOT_COUNT])
    latent_count = model.widths.latent_count
    return outputs[..., :latent_count] * batch.inverse_latent_step / 2, outputs[..., latent_count:]


def compute_unrounded_indices(
    model: CodecParameters, batch: Batch, frames: FrameParameters, rounding_parameters: Tensor
) -> Tensor:
    """Return the plane of coefficients divided by their steps, plus the rounding offset."""
    scaled, log_steps = batch.mdct * (-frames.log_steps).exp2(), frames.log_steps.detach()
    soft_signs = soft_clip(2 * scaled)
    activation = model.interpolate_curve(rounding_parameters[..., :KNOT_COUNT])
    magnitudes = scaled.detach().abs()
    energy_errors = soft_clip(0.5 * ((magnitudes - DEAD_ZONE_OFFSET).round().square() - magnitudes.square()))
    narrow_errors, wide_errors = compute_moving_averages(energy_errors)
    inputs = (
        soft_clip(0.5 * (batch.log_magnitudes - log_steps)),
        soft_clip(0.5 * (batch.smoothed_log_magnitudes - log_steps) + 0.5),
        batch.comb,
        soft_signs.detach().abs(),
        NARROW_ERROR_SCALE * narrow_errors - BIN_ERROR_SCALE * energy_errors,
        WIDE_ERROR_SCALE * wide_errors,
    )
    for n, plane in enumerate(inputs):
        activation = activation + rounding_parameters[..., KNOT_COUNT + n] * plane
    offsets = MAX_ROUNDING_OFFSET * frames.compute_correction_weights() * soft_clip(0.5 * activation) * soft_signs
    return (scaled + offsets) * frames.band_mask
