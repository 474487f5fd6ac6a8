"""High-rate relations between rate and distortion for a sequence of Gaussian models (Ozerov and Kleijn, eq. 5, 7-9).

`values` are (vectors, K) coefficients with the mean removed, and `variances` broadcast to their shape. The paper's
intercept ψ is per vector. Here it is divided by K, so all rates are in bits per sample.
"""

import numpy as np
from scipy.special import log_ndtr, logsumexp

from mixvox.arrays import Array

_QUANTIZATION_COEFFICIENT = 1 / 12  # This is the paper's C for a scalar quantiser.


def compute_resolution_intercept(values: Array, variances: Array) -> float:
    """Return ψ under constrained resolution (eq. 8)."""
    log_variances = np.broadcast_to(np.log(variances), values.shape)
    log_density = -(np.log(2 * np.pi) + log_variances + values**2 / variances) / 2
    log_terms = log_variances.mean(axis=1, keepdims=True) - log_variances / 3 - 2 / 3 * log_density
    factor = 3 * (2 * np.pi) ** (2 / 3) * _QUANTIZATION_COEFFICIENT / values.size
    return float(np.log2(factor) + logsumexp(log_terms) / np.log(2)) / 2


def compute_entropy_intercept(values: Array, variances: Array) -> float:
    """Return ψ under constrained entropy (eq. 9)."""
    deviance = np.mean(np.log(2 * np.pi * variances) + values**2 / variances)
    return float(np.log2(_QUANTIZATION_COEFFICIENT) + deviance / np.log(2)) / 2


def predict_distortion(bits_per_sample: float, intercept: float) -> float:
    """Return the mean squared error at the rate `bits_per_sample`, given the `intercept` ψ (eq. 7)."""
    return float(4 ** (intercept - bits_per_sample))


def compute_code_length(quantized: Array, variances: Array, step: float) -> float:
    """Return the bits that an ideal entropy coder spends on `quantized`, which are multiples of `step` (eq. 5)."""
    log_cdf_inner, log_cdf_outer = (
        log_ndtr((edge - np.abs(quantized)) / np.sqrt(variances)) for edge in (step / 2, -step / 2)
    )
    return float(-np.sum(log_cdf_inner + np.log(-np.expm1(log_cdf_outer - log_cdf_inner))) / np.log(2))
