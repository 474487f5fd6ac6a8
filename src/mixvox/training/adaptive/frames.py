"""The per-frame values that the latents determine, and the network inputs that several stages derive from a frame."""

from typing import NamedTuple

from torch import Tensor

from mixvox.training.adaptive.layers import sum_groups


class FrameParameters(NamedTuple):
    """What the encoder and the decoder both know about each frame before its indices are coded."""

    latents: Tensor  # dequantised
    hyper_features: Tensor  # the last hidden layer of the hyper-decoder
    # Planes.
    log_steps: Tensor
    log_step_reductions: Tensor  # how far `log_steps` are below those that the hyper-decoder output
    band_mask: Tensor  # 1 below the clip's Nyquist frequency

    def compute_correction_weights(self) -> Tensor:
        """Return the weight of the perceptual corrections. They only add error at reduced steps, so they fade out."""
        return (-self.log_step_reductions.clamp(min=0)).exp2()


def normalize_lags(pitch_lags: Tensor) -> Tensor:
    return pitch_lags / 64 - 2


def compute_group_magnitudes(magnitudes: Tensor) -> Tensor:
    """Return the scaled log sum of each group's index `magnitudes`, with shape (clips, frames, GROUP_COUNT)."""
    return (0.25 * (1 + sum_groups(magnitudes)).log2()).permute(1, 2, 0)
