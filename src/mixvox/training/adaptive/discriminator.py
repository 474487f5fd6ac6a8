"""A discriminator that learns to tell decoded speech from original speech, on spectrograms at three resolutions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mixvox.training.adaptive.stft import compute_stft

# Window size, hop size, and the first layer's stride over (time, frequency), which shortens the longer axis.
_RESOLUTIONS = ((64, 32, (2, 1)), (320, 160, (1, 2)), (1024, 256, (1, 2)))
_INPUT_CHANNELS = 4  # compressed magnitude, log power, local contrast and frequency
_POWER_FLOOR = 1e-6
_LEAKY_SLOPE = 0.2


class AdversarialTerms(NamedTuple):
    """One value for each clip."""

    feature_matching: Tensor
    adversarial: Tensor  # how far the decoded clip's score is below the original's
    hinge: Tensor  # the discriminator's own loss


class Discriminator(nn.Module):
    """Checkpoints store the attribute names `stacks`, `layers` and `score`, so those must not change."""

    def __init__(self) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(_ConvolutionStack(*resolution) for resolution in _RESOLUTIONS)

    def forward(self, original: Tensor, decoded: Tensor) -> AdversarialTerms:
        terms = torch.stack([torch.stack(stack(original, decoded)) for stack in self.stacks])
        return AdversarialTerms(*terms.mean(0))


class _ConvolutionStack(nn.Module):
    def __init__(self, window_size: int, hop_size: int, first_stride: tuple[int, int]) -> None:
        super().__init__()
        self.window_size, self.hop_size = window_size, hop_size
        shapes = (_INPUT_CHANNELS, 16, first_stride), (16, 32, (2, 2)), (32, 32, (2, 2)), (32, 32, (1, 1))
        self.layers = nn.ModuleList(nn.Conv2d(inputs, outputs, 3, stride, 1) for inputs, outputs, stride in shapes)
        self.score = nn.Conv2d(32, 1, 3, padding=1)

    def forward(self, original: Tensor, decoded: Tensor) -> AdversarialTerms:
        expected_features, actual_features = self._compute_features(original), self._compute_features(decoded)
        original_score, decoded_score = self.score(expected_features[-1]), self.score(actual_features[-1])
        distances = [
            (actual - expected.detach()).abs().mean((1, 2, 3)) / expected.detach().abs().mean()
            for expected, actual in zip(expected_features, actual_features, strict=True)
        ]
        return AdversarialTerms(
            feature_matching=torch.stack(distances).mean(0),
            adversarial=(original_score.detach() - decoded_score).relu().mean((1, 2, 3)),
            hinge=((1 - original_score).relu() + (1 + decoded_score).relu()).mean((1, 2, 3)),
        )

    def _compute_features(self, samples: Tensor) -> list[Tensor]:
        """Return the output of each layer."""
        power = compute_stft(samples, self.window_size, self.hop_size).compute_power()
        log_power = (power[:, None] + _POWER_FLOOR).log()
        contrast = log_power - functional.avg_pool2d(log_power, 5, 1, 2, count_include_pad=False)
        frequency = torch.linspace(-1, 1, log_power.shape[-1], device=samples.device).expand_as(log_power)
        hidden = torch.cat([(0.15 * log_power).exp(), 0.2 * log_power + 1, 0.5 * contrast, frequency], 1)
        hidden = hidden.contiguous(memory_format=torch.channels_last)
        features = []
        for layer in self.layers:
            hidden = functional.leaky_relu(layer(hidden), _LEAKY_SLOPE)
            features.append(hidden)
        return features
