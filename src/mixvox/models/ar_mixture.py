"""Mixtures of zero-mean autoregressive Gaussians (Samuelsson, section 3). `ar_kmeans` fits them.

The `ar-gmm` codec allocates its bits from the spectra of these models, so they must be identical on every machine.

Normative (bit-exact).
"""

import math
from dataclasses import dataclass

import numpy as np

from mixvox.arrays import Float32, Float64
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import compute_cos_cycles
from mixvox.models.mixture import GaussianMixture

_MIN_POWER_RESPONSE = 1e-12  # This floor on |A|² keeps the spectrum finite at a zero on the unit circle.


@dataclass(frozen=True, eq=False)
class ArMixture:
    """M autoregressive models of order p. Model files use the field names as tensor names."""

    weights: Float64  # (M,)
    filters: Float64  # (M, p + 1): the coefficients 1, a_1, …, a_p of A(z)
    excitations: Float64  # (M,): the excitation variances σ²

    def to_gaussian_mixture(self, dimension: int) -> GaussianMixture:
        """Return the mixture for vectors of an even `dimension`, with the real DFT as the shared KLT (eq. 13)."""
        spectra = _compute_power_spectra(self.filters, self.excitations, dimension)
        variances = np.hstack([spectra, spectra[:, 1:-1]])
        return GaussianMixture(self.weights, np.zeros_like(variances), variances, _build_real_dft(dimension)[None])


def _build_real_dft(dimension: int) -> Float32:
    """Return the orthonormal matrix whose rows give the coefficients a_0 … a_{K/2} and b_1 … b_{K/2−1}.

    The paper omits the factor √2 that makes the rows orthonormal.
    """
    rows = np.fft.rfft(np.eye(dimension), axis=0, norm="ortho")
    rows[1:-1] *= math.sqrt(2)
    return np.ascontiguousarray(np.vstack([rows.real, rows.imag[1:-1]]), np.float32)


@jit.compile_strict
def _compute_power_spectra(filters: Float64, excitations: Float64, dft_size: int) -> Float64:
    """Return σ²/|A|² with shape (M, dft_size // 2 + 1). A library's FFT would not be identical on every machine."""
    cosines, sines = np.empty(dft_size), np.empty(dft_size)
    for n in range(dft_size):
        cosines[n], sines[n] = compute_cos_cycles(n / dft_size), compute_cos_cycles(n / dft_size - 0.25)
    spectra = np.empty((len(filters), dft_size // 2 + 1))
    for m in range(len(filters)):
        for k in range(dft_size // 2 + 1):
            real = imaginary = 0.0
            for n in range(filters.shape[1]):
                real += filters[m, n] * cosines[k * n % dft_size]
                imaginary += filters[m, n] * sines[k * n % dft_size]
            spectra[m, k] = excitations[m] / max(real * real + imaginary * imaginary, _MIN_POWER_RESPONSE)
    return spectra
