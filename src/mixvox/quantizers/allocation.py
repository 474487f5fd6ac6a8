"""Bit allocation between mixture components (Samuelsson, eq. 9) and between dimensions (eq. 10).

A quantiser of `bits` bits has 2^bits indices. Each component gets a *share* (a fraction) of them, and divides it among
its dimensions as cell counts whose product fits in that share. The cell counts determine how an index is parsed.

Normative (bit-exact).
"""

import math

import numpy as np

from mixvox.arrays import Float64, Int64
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import compute_exp, compute_log

MAX_CELLS = 1 << 31

_MAX_FLOAT_BITS = 1000  # Bit counts are limited to this where 2^−bits would underflow.
_SHARE_MARGIN = 1 - 2.0**-30  # Shares are reduced by this factor, so that rounding cannot make their sum too large.

_MAX_EXACT_PRODUCT = 2.0**53
_ROUND_UP = 1 + 2.0**-50  # This factor exceeds the rounding error of a product.
_RESCALE_THRESHOLD, _RESCALE_BITS = 2.0**512, 448  # A running product is rescaled so that it cannot overflow.
_RESCALE_FACTOR = 2.0**-_RESCALE_BITS
_MAX_OCCUPANCY_EXPONENT = 64

_MAX_BISECTIONS = 48
_WATER_LEVEL_RANGE = 2.0**-128  # This is the ratio of the lowest water level in the bisection to the highest.
_MIN_DEVIATION = 1e-150
_LOW_RATE_CELL_OFFSET = 0.6  # This corrects eq. 10 for few cells, by the law in `_compute_marginal_gain`.
_CELL_GROWTH_SHIFT = 6  # A large cell count grows by 1/64 at a time, which limits the number of greedy steps.


@jit.compile_strict
def compute_component_scores(weights: Float64, variances: Float64) -> Float64:
    """Return (ρ_m·v_m)^(K/(K+2)) for each component (eq. 9), scaled so that the largest is 1.

    v_m is the geometric mean of a row of the (M, K) `variances`. A component's share is proportional to its score.
    """
    component_count, dimension = variances.shape
    scores, max_log_score = np.empty(component_count), -np.inf
    for m in range(component_count):
        log_determinant = 0.0
        for k in range(dimension):
            log_determinant += compute_log(variances[m, k])
        scores[m] = (compute_log(weights[m]) + log_determinant / dimension) * dimension / (dimension + 2)
        max_log_score = max(max_log_score, scores[m])
    for m in range(component_count):
        scores[m] = compute_exp(scores[m] - max_log_score)
    return scores


def compute_component_shares(scores: Float64, weights: Float64, bits: int, total_share: float = 1.0) -> Float64:
    """Return each component's share of the 2^bits indices. The shares sum to `total_share`.

    While any component would get less than one index, the one with the lowest score (then weight) gets a share of 0.
    """
    order = np.lexsort((-weights, -scores))
    normalizers = np.cumsum(scores[order]) / total_share
    active_count = np.count_nonzero(scores[order] / normalizers >= math.ldexp(1, -min(bits, _MAX_FLOAT_BITS)))
    shares = np.zeros(len(scores))
    shares[order[:active_count]] = scores[order[:active_count]] / normalizers[active_count - 1]
    is_exact = np.isin(np.frexp(shares)[0], (0, 0.5)).all()  # Powers of two have no rounding error.
    return shares if is_exact else shares * _SHARE_MARGIN


def allocate(variances: Float64, bits: int, shares: Float64 | float = 1.0) -> Int64:
    """Return the cell counts for (rows, K) finite, non-negative `variances` (eq. 10).

    Every count is at least 1, and the product of each row is at most share·2^bits. `shares` is one positive number for
    all rows, or one for each row.
    """
    row_shares = np.full(len(variances), shares, np.float64)
    return _allocate_rows(np.array(variances, np.float64, order="C"), bits, row_shares)


@jit.compile_strict
def _allocate_rows(variances: Float64, bits: int, shares: Float64) -> Int64:
    cell_counts = np.empty(variances.shape, np.int64)
    for row in range(len(variances)):
        _allocate_by_water_filling(variances[row], bits, shares[row], cell_counts[row])
        _allocate_remainder(variances[row], bits, shares[row], cell_counts[row])
    return cell_counts


@jit.compile_strict
def _allocate_by_water_filling(variances: Float64, bits: int, share: float, cell_counts: Int64) -> None:
    """Set `cell_counts` for the lowest water level at which they fit, found by bisection of its logarithm."""
    dimension, deviations = len(variances), np.empty(len(variances))
    high_level = _MIN_DEVIATION
    for k in range(dimension):
        deviations[k] = math.sqrt(variances[k])
        high_level = max(high_level, deviations[k])
    low_level = high_level * _WATER_LEVEL_RANGE
    fitting_total, overflowing_total = dimension, dimension * MAX_CELLS  # These are the sums of the cell counts.
    for _ in range(_MAX_BISECTIONS):
        water_level = math.sqrt(low_level) * math.sqrt(high_level)
        total = _set_cell_counts(deviations, water_level, cell_counts)
        if _compute_occupancy(cell_counts, bits, share) <= 1:
            high_level, fitting_total = water_level, total
        else:
            low_level, overflowing_total = water_level, total
        if overflowing_total - fitting_total <= 1:
            break
    _set_cell_counts(deviations, high_level, cell_counts)


@jit.compile_strict
def _allocate_remainder(variances: Float64, bits: int, share: float, cell_counts: Int64) -> None:
    """Increase `cell_counts` greedily while they fit, each time in the dimension with the highest marginal gain."""
    occupancy = _compute_occupancy(cell_counts, bits, share)
    max_greedy_steps = 2 * len(variances) + 32
    for _ in range(max_greedy_steps):
        best_index, best_count, best_gain = -1, 0, 0.0
        for k in range(len(variances)):
            new_count = cell_counts[k] + 1 + (cell_counts[k] >> _CELL_GROWTH_SHIFT)
            if new_count <= MAX_CELLS and occupancy * new_count <= cell_counts[k]:
                gain = _compute_marginal_gain(variances[k], float(cell_counts[k]))
                if gain > best_gain:
                    best_index, best_count, best_gain = k, new_count, gain
        if best_index < 0:
            return
        cell_counts[best_index], previous_count = best_count, cell_counts[best_index]
        occupancy = _compute_occupancy(cell_counts, bits, share)
        if occupancy > 1:  # The test in the loop passed only because of rounding.
            cell_counts[best_index] = previous_count
            return


@jit.compile_inlined
def _set_cell_counts(deviations: Float64, water_level: float, cell_counts: Int64) -> int:
    """Set each cell count in proportion to its standard deviation over `water_level` (eq. 10), and return their sum."""
    total = 0
    for k in range(len(cell_counts)):
        cell_counts[k] = int(min(max(deviations[k] / water_level - _LOW_RATE_CELL_OFFSET, 1.0), MAX_CELLS))
        total += cell_counts[k]
    return total


@jit.compile_strict
def _compute_occupancy(cell_counts: Int64, bits: int, share: float) -> float:
    """Return the codebook occupancy: the product of `cell_counts` over share·2^bits. They fit if it is at most 1.

    The result is never an underestimate, except that its exponent is clamped far from 1.
    """
    product, exponent = 1.0, -bits
    for count in cell_counts:
        product *= count
        if product > _MAX_EXACT_PRODUCT:
            product *= _ROUND_UP if count & (count - 1) else 1.0  # Multiplication by a power of two is exact.
            if product > _RESCALE_THRESHOLD:
                product, exponent = product * _RESCALE_FACTOR, exponent + _RESCALE_BITS
    mantissa, shift = math.frexp(product / share)
    return math.ldexp(mantissa, max(-_MAX_OCCUPANCY_EXPONENT, min(exponent + shift, _MAX_OCCUPANCY_EXPONENT)))


@jit.compile_inlined
def _compute_marginal_gain(variance: float, n: float) -> float:
    """Return the distortion that is saved per bit by going from `n` cells to n + 1, up to a constant factor.

    The distortion of a Gaussian with N cells is close to 2.72 / (N(N + 1.72)) of its variance, for every N from 1.
    """
    return variance * (n + 1.36) * (n + 0.5) / (n * (n + 1.72) * (n + 1) * (n + 2.72))
