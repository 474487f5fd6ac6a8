"""The search for the component whose companded quantiser gives the lowest error (Samuelsson, eq. 2-7).

Up to 12 bits per dimension, the search is a float32 approximation whose cost does not depend on the number of bits.
"""

import numpy as np

from mixvox.arrays import Float32, Float64, Int64
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import convert_to_float32, evaluate_polynomial_fused
from mixvox.kernels.matmul import multiply_matrices
from mixvox.kernels.simd import allocate_aligned
from mixvox.quantizers.companded import quantize_array, reconstruct_array

_MAX_APPROXIMATE_CELLS = 1 << 14  # `_quantize_approximately` cannot resolve more cells than this.
_MAX_APPROXIMATE_BITS_PER_DIMENSION = 12  # With more bits, most dimensions would exceed that number of cells.
_LANES = 64  # Vectors are always searched in blocks of this size, so that a code does not depend on its batch.
_MAX_MAGNITUDE = 1e15  # Values are clipped to this, so that their squares fit in float32.
_MAX_TAIL_ARGUMENT = 8

# The approximate search has a table of these parameters for each component and dimension.
_PARAMETER_COUNT = 5
_MEAN, _INVERSE_SCALE, _CELL_COUNT, _SCALE, _ERROR_FACTOR = range(_PARAMETER_COUNT)

# fmt: off
# The mass in both tails beyond z is this polynomial in z, to the power −16 (Abramowitz and Stegun, 26.2.19).
_TAIL_POLYNOMIAL = convert_to_float32(5.383e-6, 4.88906e-5, 3.80036e-5, 0.0032776263, 0.0211410061, 0.049867347, 1)
# This fits z as a polynomial in 1 − t^¼, for that mass t >= 2^−14. Its error is below 3% of the narrowest cell.
_QUANTILE_POLYNOMIAL = convert_to_float32(
    61.913826, -214.55383, 327.11315, -288.60902, 167.26806,
    -69.489634, 24.028713, -7.4389716, 5.0119316, 3.6414438e-06,
)
# fmt: on


class ComponentSearch:
    """Finds the best component of a `CompandedMixtureQuantizer` of `bits` bits.

    Each array has a row for each component, except that all may share one basis. `scales` are σ times the width c.
    """

    def __init__(self, means: Float64, bases: Float32, scales: Float64, cell_counts: Int64, bits: int) -> None:
        self._means, self._bases, self._scales, self._cell_counts = means, bases, scales, cell_counts
        self._is_approximate = bits <= _MAX_APPROXIMATE_BITS_PER_DIMENSION * means.shape[1]
        # To preserve precision in float32, vectors are centred on the mixture and divided by its largest scale.
        self._centre, self._max_scale = means.mean(axis=0), scales.max()
        table = np.empty((*means.shape, _PARAMETER_COUNT), np.float32)
        table[..., _MEAN] = np.vecdot(bases, (means - self._centre)[:, None]) / self._max_scale
        table[..., _SCALE], table[..., _INVERSE_SCALE] = scales / self._max_scale, self._max_scale / scales
        # A dimension with too many cells is quantised with fewer, and its error is scaled down in proportion.
        table[..., _CELL_COUNT] = np.minimum(cell_counts, _MAX_APPROXIMATE_CELLS)
        table[..., _ERROR_FACTOR] = table[..., _CELL_COUNT] / cell_counts
        self._table = table

    def find_best_components(self, vectors: Float64) -> Int64:
        """Return the label of the best component for each of (rows, K) `vectors`."""
        if not self._is_approximate:
            return self._search_exactly(vectors)
        rows = np.clip((vectors - self._centre) / self._max_scale, -_MAX_MAGNITUDE, _MAX_MAGNITUDE).astype(np.float32)
        return _search_approximately(rows, self._bases, self._table, allocate_aligned((3, rows.shape[1], _LANES)))

    def _search_exactly(self, vectors: Float64) -> Int64:
        errors = np.empty((len(self._means), len(vectors)))
        for m, (mean, scales, counts) in enumerate(zip(self._means, self._scales, self._cell_counts, strict=True)):
            coefficients = np.vecdot((vectors - mean)[:, None], self._bases[m % len(self._bases)].astype(np.float64))
            residuals = coefficients - reconstruct_array(quantize_array(coefficients, counts, scales), counts, scales)
            errors[m] = np.vecdot(residuals, residuals)
        labels: Int64 = errors.argmin(axis=0)
        return labels


@jit.compile_fastmath_inlined
def _quantize_approximately(magnitude: np.float32, cell_count: np.float32) -> np.float32:
    """Approximate `quantize_value` without branches. Return the mass in both tails beyond the reconstruction point."""
    half = np.float32(0.5)
    argument = min(magnitude, np.float32(_MAX_TAIL_ARGUMENT))
    tail_mass = np.float32(1) / evaluate_polynomial_fused(_TAIL_POLYNOMIAL, argument)
    for _ in range(4):  # Four squarings give the 16th power.
        tail_mass *= tail_mass
    return np.float32(np.floor(tail_mass * (half * cell_count)) + half) * (np.float32(2) / cell_count)


@jit.compile_fastmath_inlined
def _reconstruct_approximately(tail_mass: np.float32) -> np.float32:
    """Return the magnitude of the reconstruction point that `_quantize_approximately` selected."""
    return evaluate_polynomial_fused(_QUANTILE_POLYNOMIAL, np.float32(1) - np.sqrt(np.sqrt(tail_mass)))


@jit.compile_fastmath
def _search_approximately(rows: Float32, bases: Float32, table: Float32, scratch: Float32) -> Int64:
    """Return the best label for each row. `scratch` is an aligned (3, K, _LANES) buffer."""
    block, coefficients, tail_masses = scratch[0], scratch[1], scratch[2]
    labels = np.zeros(len(rows), np.int64)
    errors, min_errors = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    for start in range(0, len(rows), _LANES):
        row_count = min(_LANES, len(rows) - start)
        for k in range(len(block)):
            for lane in range(_LANES):
                block[k, lane] = rows[start + lane, k] if lane < row_count else 0
        for m in range(len(table)):
            if m < len(bases):  # A shared basis is applied only once.
                multiply_matrices(bases[m], block, coefficients)
            _compute_errors(coefficients, table[m], tail_masses, errors)
            for lane in range(row_count):
                if m == 0 or errors[lane] < min_errors[lane]:
                    labels[start + lane], min_errors[lane] = m, errors[lane]
    return labels


@jit.compile_fastmath
def _compute_errors(coefficients: Float32, table: Float32, tail_masses: Float32, errors: Float32) -> None:
    """Set `errors` to one component's squared error in each lane. `tail_masses` is scratch.

    The basis is orthonormal, so the error can be measured in the KLT domain. Two passes are faster than one, whose
    dependency chain would be too long for the processor to overlap iterations.
    """
    for k in range(len(table)):
        mean, inverse_scale, cell_count = table[k, _MEAN], table[k, _INVERSE_SCALE], table[k, _CELL_COUNT]
        for lane in range(_LANES):
            magnitude = abs(coefficients[k, lane] - mean) * inverse_scale
            tail_masses[k, lane] = _quantize_approximately(magnitude, cell_count)
    for lane in range(_LANES):
        errors[lane] = 0
    for k in range(len(table)):
        mean, scale, error_factor = table[k, _MEAN], table[k, _SCALE], table[k, _ERROR_FACTOR]
        for lane in range(_LANES):
            magnitude = abs(coefficients[k, lane] - mean)
            error = error_factor * (magnitude - scale * _reconstruct_approximately(tail_masses[k, lane]))
            errors[lane] += error * error
