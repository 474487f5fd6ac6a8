"""The short-time Fourier transform of the losses, with a fast gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_HANN_MEAN_SQUARE = 0.375


class Stft(NamedTuple):
    """Both parts have shape (clips, windows, bins), without the bin at the Nyquist frequency."""

    real: Tensor
    imaginary: Tensor

    def compute_cross_power(self, other: Stft) -> Tensor:
        """Return the real part of the product with the conjugate of `other`."""
        return self.real * other.real + self.imaginary * other.imaginary

    def compute_power(self) -> Tensor:
        return self.compute_cross_power(self)


def compute_stft(samples: Tensor, window_length: int, hop: int) -> Stft:
    """Return the transform of `samples`, (clips, length). `window_length` must be a multiple of `hop`.

    The Hann window is scaled so that white noise has its mean square as the power of every bin.
    """
    window = torch.hann_window(window_length, device=samples.device) / (_HANN_MEAN_SQUARE * window_length) ** 0.5
    return Stft(*_StftFunction.apply(samples, window, hop))


class _StftFunction(torch.autograd.Function):
    """PyTorch's own gradient uses a complex FFT, and its compiler cannot vectorise interleaved complex numbers."""

    @staticmethod
    def forward(context: Any, samples: Tensor, window: Tensor, hop: int) -> tuple[Tensor, Tensor]:
        context.window, context.hop, context.sample_count = window, hop, samples.shape[1]
        bins = torch.fft.rfft(samples.unfold(1, len(window), hop) * window)[..., :-1]
        return bins.real.contiguous(), bins.imag.contiguous()

    @staticmethod
    def backward(context: Any, real: Tensor, imaginary: Tensor) -> tuple[Tensor, None, None]:
        window_length, hop, window_count = len(context.window), context.hop, real.shape[1]
        bins = torch.complex(real, imaginary)
        bins[..., 0] *= 2  # the inverse real FFT counts all the other bins twice
        chunks = (torch.fft.irfft(bins, window_length) * (context.window * window_length / 2)).split(hop, -1)
        hops = real.new_zeros(len(real), window_count + len(chunks) - 1, hop)
        for n, chunk in enumerate(chunks):
            hops[:, n : n + window_count] += chunk
        return functional.pad(hops.flatten(1), (0, context.sample_count - hops[0].numel())), None, None
