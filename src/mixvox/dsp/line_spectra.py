"""Conversion from line spectral frequencies (LSFs), the form of an AR model that quantises and interpolates well.

A filter of even order splits into a symmetric and an antisymmetric polynomial, whose zeros alternate on the unit
circle. The LSFs are the angles of those zeros, in cycles per sample. `ar-klt` parses with the results, so the order of
operations is part of its format.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Float64
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import compute_cos_cycles

_MAX_REFLECTION = 0.99999  # keeps a filter stable


@jit.compile_nonallocating
def _convert_lsf_to_filter(frequencies: Float64, polynomials: Float64, taps: Float64) -> None:
    """Store the filter in `taps`. `polynomials` is scratch space for the symmetric and the antisymmetric one."""
    for n in range(len(taps)):
        polynomials[0, n] = polynomials[1, n] = n == 0
    for k in range(len(frequencies)):
        polynomial, middle_tap = polynomials[k % 2], -2 * compute_cos_cycles(frequencies[k])
        for n in range(len(taps) - 1, 0, -1):
            polynomial[n] += middle_tap * polynomial[n - 1] + (polynomial[n - 2] if n > 1 else 0.0)
    for n in range(1, len(taps)):
        taps[n] = ((polynomials[0, n] + polynomials[0, n - 1]) + (polynomials[1, n] - polynomials[1, n - 1])) / 2


@jit.compile_strict
def convert_lsf_to_autocorrelation(frequencies: Float64, lag_count: int) -> Float64:
    """Return a valid autocorrelation of unit power, with `lag_count` lags, for each row of any `frequencies`."""
    row_count, order = frequencies.shape
    correlations, polynomials, filters = (
        np.ones((row_count, lag_count)),
        np.empty((2, order + 1)),
        np.empty((order + 1, order + 1)),
    )
    for row in range(row_count):
        # Levinson's recursion backwards gives the reflection coefficients, on the diagonal of `filters`.
        _convert_lsf_to_filter(frequencies[row], polynomials, filters[order])
        for p in range(order, 0, -1):
            filters[p, p] = reflection = min(max(filters[p, p], -_MAX_REFLECTION), _MAX_REFLECTION)
            for n in range(1, p):
                filters[p - 1, n] = (filters[p, n] - reflection * filters[p, p - n]) / (1 - reflection * reflection)
        # Run it forwards again, so that each filter is stable even if a coefficient was clipped.
        # The filter of each order predicts the next lag.
        for lag in range(1, lag_count):
            p, total = min(lag, order), 0.0
            for n in range(1, p if lag <= order else 0):
                filters[p, n] = filters[p - 1, n] + filters[p, p] * filters[p - 1, p - n]
            for n in range(1, p + 1):
                total -= filters[p, n] * correlations[row, lag - n]
            correlations[row, lag] = total
    return correlations
