"""The training batch, which the dataset produces and the network and the losses consume.

A *plane* is a tensor with shape (bins, clips, frames), so that the neighbours of a bin are contiguous slices. Every
other per-frame tensor has shape (clips, frames, values).
"""

from typing import NamedTuple

from torch import Tensor

from mixvox.codecs.adaptive.spec import GROUP_SIZE, PREDICTED_GROUPS

# The kinds of clip. Each has its own loss weights.
WIDEBAND_SPEECH, TELEPHONE_SPEECH, NONSPEECH, INACTIVE = range(4)

PREDICTED_BIN_COUNT = PREDICTED_GROUPS * GROUP_SIZE  # the bins whose indices have a predicted mean


class Batch(NamedTuple):
    samples: Tensor  # (clips, length): the target, which is the hops that two frames cover
    features: Tensor  # (clips, frames, FEATURE_COUNT): the inputs of the analysis network
    hop_signs: Tensor  # (clips, frames + 1, BIN_COUNT): a random ±1 for each sample, for time-domain noise

    # These have shape (clips, frames, 1). The flags are 0 or 1.
    pitch_lags: Tensor
    is_slice_start: Tensor  # the entropy models are reset here
    lacks_lookahead: Tensor  # the next frame is not available, as at the end of a packet
    is_inactive: Tensor
    bandwidth_conditioning: Tensor  # 0 at 16 kHz, and 1 at 8 kHz
    # The fields of an `OperatingPoint`, as real numbers, with the same shape.
    rate_conditioning: Tensor
    log_step_offset: Tensor
    max_log_step: Tensor
    inverse_latent_step: Tensor

    # Planes.
    mdct: Tensor
    log_magnitudes: Tensor
    smoothed_log_magnitudes: Tensor
    comb: Tensor
    detuning: Tensor  # of the first PREDICTED_BIN_COUNT bins
    bin_signs: Tensor  # a random ±1 for each bin, for spectral noise

    # These have shape (clips,).
    is_in_conditioning_range: Tensor  # of all its rate parameters. Other clips train only the entropy models
    kind: Tensor
