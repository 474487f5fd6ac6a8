"""The terms of distortion that come from networks: Whisper's features, and a discriminator."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from mixvox.training.adaptive.batch import TELEPHONE_SPEECH, WIDEBAND_SPEECH, Batch
from mixvox.training.adaptive.discriminator import Discriminator
from mixvox.training.adaptive.whisper_distance import WhisperDistance

# The weights of the Whisper distance, feature matching and the adversarial term, as multiples
# of the mean fixed distortion.
_TERM_WEIGHTS = (1.6, 0.5, 0.15)
_TELEPHONE_WEIGHT = 0.4
# The terms trade waveform SNR for naturalness, so they fade out between these rate conditionings: 11 and 25 kb/s.
_FADE_START, _FADE_END = 0.15, 0.7
_MEAN_UPDATE_RATE = 0.02
_ADVERSARIAL_RAMP_STEPS = 200  # an untrained discriminator's gradient is noise


class LearnedTerms(NamedTuple):
    distortion: Tensor  # of each clip, in the units of the fixed distortion
    discriminator_loss: Tensor


class LearnedLosses(nn.Module):
    running_means: Tensor  # of the fixed distortion, then of each term
    term_weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.whisper_distance, self.discriminator = WhisperDistance(), Discriminator()
        self.register_buffer("running_means", torch.zeros(1 + len(_TERM_WEIGHTS)))
        self.register_buffer("term_weights", torch.tensor(_TERM_WEIGHTS))

    def forward(self, batch: Batch, decoded: Tensor, fixed_distortion: Tensor, step: int) -> LearnedTerms:
        """Return the weighted sum of the terms. Running means normalise each, since it drifts during training."""
        clip_weights = compute_clip_weights(batch)
        whisper = self.whisper_distance(batch.samples, decoded)
        feature_matching, adversarial, hinge = self.discriminator(batch.samples, decoded)
        terms = torch.stack([whisper, feature_matching, adversarial], 1)

        batch_means = clip_weights @ torch.cat([fixed_distortion[:, None], terms], 1).detach() / len(terms)
        self.running_means.lerp_(batch_means, _MEAN_UPDATE_RATE)
        scales = self.term_weights * self.running_means[0] / (self.running_means[1:] + 1e-9)
        scales[1:] *= min(step / _ADVERSARIAL_RAMP_STEPS, 1)
        return LearnedTerms(clip_weights * (terms @ scales), (clip_weights * hinge).mean())


def compute_clip_weights(batch: Batch) -> Tensor:
    """Return the weight of the learned terms for each clip: 0 unless it is speech at a low or middle rate."""
    fade = ((_FADE_END - batch.rate_conditioning.mean((1, 2))) / (_FADE_END - _FADE_START)).clamp(0, 1)
    kind_weights = (batch.kind == WIDEBAND_SPEECH) + _TELEPHONE_WEIGHT * (batch.kind == TELEPHONE_SPEECH)
    return fade * batch.is_in_conditioning_range * kind_weights
