"""The default codec as one differentiable function. `mixvox.codecs.adaptive` computes the same with compiled kernels.

The forward pass rounds for real instead of adding noise, so its bit counts are those that files will have.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mixvox.training.adaptive.analysis import compute_unrounded_indices, run_analysis_network
from mixvox.training.adaptive.batch import Batch
from mixvox.training.adaptive.entropy_model import code_coefficients, code_latents
from mixvox.training.adaptive.frames import FrameParameters
from mixvox.training.adaptive.parameters import CodecParameters
from mixvox.training.adaptive.rounding import round_straight_through, shape_gradient
from mixvox.training.adaptive.synthesis import synthesize_samples


class EncoderOutput(NamedTuple):
    indices: Tensor  # a plane
    frames: FrameParameters
    bits: Tensor  # (clips, frames, 4): of the latents, the pitch lag, the significance flags and the indices


class CodecOutput(NamedTuple):
    samples: Tensor
    bits: Tensor  # as in `EncoderOutput`


class Network(CodecParameters):
    def forward(self, batch: Batch) -> CodecOutput:
        indices, frames, bits = self.encode(batch)
        return CodecOutput(synthesize_samples(self, indices, frames, batch), bits)

    def encode(self, batch: Batch) -> EncoderOutput:
        """Return the quantised frames and their bit counts, without synthesis."""

        def mask_gradient(x: Tensor, *mask_shape: int) -> Tensor:
            """Return `x`, detached for the clips that train only the entropy models."""
            return torch.where(batch.is_in_conditioning_range.reshape(mask_shape), x, x.detach())

        unrounded_latents, rounding_parameters = run_analysis_network(self, batch)
        frames, latent_bits, lag_bits = code_latents(self, mask_gradient(unrounded_latents, -1, 1, 1), batch)
        frames = frames._replace(log_steps=mask_gradient(frames.log_steps, -1, 1))
        unrounded = compute_unrounded_indices(self, batch, frames, rounding_parameters)
        unrounded = shape_gradient(mask_gradient(unrounded, -1, 1))
        flag_bits, index_bits = code_coefficients(self, unrounded, frames, batch)
        indices = round_straight_through(unrounded)
        return EncoderOutput(indices, frames, torch.stack([latent_bits, lag_bits, flag_bits, index_bits], 2))
