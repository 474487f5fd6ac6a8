"""Linear prediction by the autocorrelation method, on batches of frames.

A filter is a row (1, a_1, …, a_p), for the process x(t) = −Σ a_i x(t − i) + u(t).
"""

import numpy as np

from mixvox.arrays import Array, Float64


def compute_autocorrelation(frames: Array, order: int) -> Float64:
    """Return Σ x(t)·x(t + lag) for each row of `frames` and each lag up to `order`, which is below the row length."""
    frames = np.asarray(frames, np.float64)
    length = frames.shape[1]
    return np.stack([np.vecdot(frames[:, lag:], frames[:, : length - lag]) for lag in range(order + 1)], axis=1)


def solve_levinson(correlations: Float64) -> tuple[Float64, Float64]:
    """Return a stable filter and its residual energy for each row of `correlations`, of shape (rows, order + 1)."""
    filters = np.zeros_like(correlations)
    filters[:, 0] = 1
    error_energies = correlations[:, 0].copy()
    for n in range(1, correlations.shape[1]):
        residual_correlation = np.vecdot(filters[:, :n], correlations[:, n:0:-1])
        # Silence, or a signal that is already predicted to within rounding, leaves the filter as it is.
        is_stable = np.abs(residual_correlation) < error_energies
        reflection = np.divide(-residual_correlation, error_energies, out=np.zeros(len(filters)), where=is_stable)
        filters[:, : n + 1] += reflection[:, None] * filters[:, n::-1]
        error_energies *= 1 - reflection**2
    return filters, error_energies


def convert_filters_to_lsf(filters: Float64) -> Float64:
    """Return the ascending line spectral frequencies of each stable filter, in cycles per sample.

    `filters` has shape (rows, order + 1). The order is even, and at least 4.
    """
    half, padded = filters.shape[1] // 2, np.pad(filters, ((0, 0), (0, 1)))
    cosines = []
    for sign in (1, -1):
        # Divide out the zero at z = −sign. The quotient is a Chebyshev series in cos ω.
        signs = (-sign) ** np.arange(half + 1)
        series = (np.cumsum((padded + sign * padded[:, ::-1])[:, : half + 1] * signs, axis=1) * signs)[:, ::-1]
        series[:, 0] /= 2
        # Its roots are the eigenvalues of its colleague matrix.
        colleague = np.tile((np.eye(half, k=1) + np.eye(half, k=-1)) / 2, (len(filters), 1, 1))
        colleague[:, 0, 1] = 1
        colleague[:, -1] -= series[:, :-1] / 2
        cosines.append(np.linalg.eigvals(colleague).real)
    return np.sort(np.arccos(np.clip(np.hstack(cosines), -1, 1)) / (2 * np.pi), axis=1)
