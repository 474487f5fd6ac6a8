"""Estimators of the gain (standard deviation) of a Gaussian model (Ozerov and Kleijn, section 3).

Maximum likelihood (ML, eq. 10) is the optimal criterion under constrained entropy. Under constrained resolution, the
distortion of a value y in the compander's tail grows as exp(y²/3λ), so the optimal model is wider. The
constrained-resolution minimum description length criterion (CR-MDL, eq. 11-12) gives that model.

CR-MDL is convex in the precision 1/σ², so Newton's method (eq. 13) runs on the precision, and not on σ as in the paper.
Each exponent is taken relative to the largest, so that nothing overflows.
"""

import numpy as np

from mixvox.arrays import Array, Float64

_MAX_ITERATIONS = 50
_TOLERANCE = 1e-3  # Newton's method stops at this relative step. The remaining error is about its square.


def ml_gain(normalised: Array) -> Array:
    """Return the ML gain of each row of (rows, K) values that have been divided by the model's standard deviations."""
    peak, squares = _compute_relative_squares(normalised, axis=1)
    return np.asarray(peak * np.sqrt(squares.mean(axis=1)))


def cr_mdl_gain(normalised: Array) -> Array:
    """Return the CR-MDL gain of each row, which minimises eq. 14. `normalised` is as for `ml_gain`."""
    peak, squares = _compute_relative_squares(normalised, axis=1)
    squares[peak == 0] = 1
    squares_minus_peak = squares - 1
    precision = np.ones_like(peak, squares.dtype)  # This is peak² / 3σ², which is at least 1 at the minimum.
    for _ in range(_MAX_ITERATIONS):
        terms = np.exp(squares_minus_peak * precision[:, None])
        total = terms.sum(axis=1)
        terms *= squares
        mean, second_moment = terms.sum(axis=1) / total, np.einsum("nk,nk->n", terms, squares) / total
        step = (mean - 1 / precision) / (second_moment - mean**2 + 1 / precision**2)
        precision = np.maximum(precision - step, 1)
        if np.all(np.abs(step) <= _TOLERANCE * precision):
            break
    return np.asarray(peak / np.sqrt(3 * precision))


def estimate_cr_mdl_variances(coefficients: Array) -> Float64:
    """Return the K variances of one Gaussian that minimise eq. 12 for (rows, K) `coefficients` in its KLT domain."""
    peak, squares = _compute_relative_squares(coefficients.astype(np.float64), axis=0)
    squares[:, peak == 0] = 1
    dimension = len(peak)
    precision = np.ones(dimension)
    for _ in range(_MAX_ITERATIONS):
        terms = np.exp(squares * precision - precision.max())
        terms *= squares / terms.sum()
        mean = terms.sum(axis=0)
        gradient = mean - 1 / (dimension * precision)
        diagonal = np.einsum("nk,nk->k", terms, squares) + 1 / (dimension * precision**2)
        step = np.linalg.solve(np.diag(diagonal) - np.outer(mean, mean), gradient)
        max_relative_step = np.abs(step / precision).max()
        precision -= step / max(1, 2 * max_relative_step)  # With this γ in eq. 13, no precision changes by over half.
        if max_relative_step <= _TOLERANCE:
            break
    return np.asarray(peak**2 / (3 * precision))


def _compute_relative_squares(values: Array, axis: int) -> tuple[Array, Array]:
    """Return the peak magnitudes along `axis`, and the squares of `values` divided by the squared peaks."""
    peak = np.abs(values).max(axis=axis, keepdims=True)
    return peak.squeeze(axis), np.square(values / np.where(peak > 0, peak, 1))
