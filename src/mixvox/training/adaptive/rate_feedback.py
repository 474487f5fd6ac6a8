"""Feedback on the weight of the rate, so that each quality keeps its bit rate when distortion terms are added."""

import torch
from torch import Tensor, nn

from mixvox.training.adaptive.batch import TELEPHONE_SPEECH, WIDEBAND_SPEECH, Batch
from mixvox.training.adaptive.network import Network

_KNOT_SPACING, _FIRST_KNOT = 0.45, -1.25  # in rate conditioning; the last knot is at its maximum, 1
# The values to which the offsets converge with the learned losses, for wideband and for telephone speech.
_INITIAL_OFFSETS = ((0.5, 0.5, 0.7, 0.8, 0.4, 0.0), (0.25, 0.25, 0.35, 0.4, 0.2, 0.0))
_FEEDBACK_GAIN = 0.02
_MAX_OFFSET = 2.0


class RateFeedback(nn.Module):
    """An offset to the log Lagrange multiplier for each kind of speech, piecewise linear in the rate conditioning."""

    offsets: Tensor

    def __init__(self, reference: Network) -> None:
        """`reference` is the network whose bit rates are to be kept."""
        super().__init__()
        self.reference = reference.requires_grad_(False)
        self.register_buffer("offsets", torch.tensor(_INITIAL_OFFSETS))

    def compute_rate_factors(self, batch: Batch) -> Tensor:
        """Return the factor by which to multiply the rate cost of each clip."""
        return (self._compute_knot_weights(batch) * self.offsets).sum((1, 2)).exp()

    @torch.no_grad()
    def update_offsets(self, batch: Batch, bits: Tensor) -> None:
        """Move each offset by the log ratio of the clips' `bits` to the reference's bits on the same clips."""
        weights = self._compute_knot_weights(batch)
        actual, expected = (
            (weights * x.sum((1, 2))[:, None, None]).sum(0) + 1 for x in (bits, self.reference.encode(batch).bits)
        )
        confidence = weights.sum(0).clamp(max=1)
        self.offsets.add_(_FEEDBACK_GAIN * confidence * (actual / expected).log()).clamp_(-_MAX_OFFSET, _MAX_OFFSET)

    def _compute_knot_weights(self, batch: Batch) -> Tensor:
        """Return interpolation weights of shape (clips, kinds, knots), which are 0 for clips other than speech."""
        positions = ((batch.rate_conditioning.mean((1, 2)) - _FIRST_KNOT) / _KNOT_SPACING).clamp(min=0)
        knots = torch.arange(self.offsets.shape[1], device=positions.device)
        kind_mask = torch.stack([batch.kind == WIDEBAND_SPEECH, batch.kind == TELEPHONE_SPEECH], 1)
        kind_mask &= batch.is_in_conditioning_range[:, None]
        return kind_mask[..., None] * (1 - (positions[:, None, None] - knots).abs()).relu()
