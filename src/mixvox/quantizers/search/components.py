"""The analysis that both trellis encoders share: selecting each row's component, and applying that component's KLT.

Nothing here uses BLAS, whose results depend on the matrix sizes, so a row's result does not depend on its batch.
"""

import numpy as np

from mixvox.arrays import Float32, Float64, Int64
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import LN2
from mixvox.kernels.matmul import multiply_matrices
from mixvox.kernels.simd import LANES
from mixvox.quantizers.trellis import WATER_LEVEL
from mixvox.quantizers.trellis_mixture import TrellisMixture

_MAX_FLOAT32_RMS_STEPS = 2.0**14  # Above this RMS, the float32 rounding error of a long row approaches the step.
_BLOCK_ROWS = 48  # This many rows are transformed at once, so that they fit in the CPU cache.
_REFINEMENT_PASSES = 2  # Each pass adds about 18 bits of precision.


def analyze_rows(mixture: TrellisMixture, rows: Float64, step: float) -> tuple[Float64, Int64]:
    """Return the coefficients and the label of each row, for the component that codes it best at about this `step`."""
    floored_variances = np.maximum(mixture.variances, WATER_LEVEL * step**2)
    base_costs = (np.log(floored_variances).sum(axis=1) + 2 * LN2 * mixture.label_bits).astype(np.float32)
    rows_float32, precisions = rows.astype(np.float32), (1 / floored_variances).astype(np.float32)
    labels = _classify_rows(rows_float32, mixture.means, mixture.transposed_bases, precisions, base_costs)
    coefficients = _apply_klt(rows_float32, labels, labels.argsort(), mixture.means, mixture.transposed_bases)
    _refine_coefficients(mixture, rows, step, coefficients, labels)
    return coefficients, labels


def _refine_coefficients(
    mixture: TrellisMixture, rows: Float64, step: float, coefficients: Float64, labels: Int64
) -> None:
    """Apply iterative refinement, in place, to the `coefficients` that float32 does not resolve to within `step`."""
    powers = np.vecdot(rows, rows) / mixture.dimension + 1  # The 1 accounts for the components' means.
    if (imprecise := np.flatnonzero(powers > (_MAX_FLOAT32_RMS_STEPS * step) ** 2)).size:
        zero_means, imprecise_labels = np.zeros_like(mixture.means), labels[imprecise]
        order, bases = imprecise_labels.argsort(), mixture.transposed_bases
        for _ in range(_REFINEMENT_PASSES):
            reconstructed = mixture.reconstruct_rows(coefficients[imprecise], imprecise_labels)
            residuals = (rows[imprecise] - reconstructed).astype(np.float32)
            coefficients[imprecise] += _apply_klt(residuals, imprecise_labels, order, zero_means, bases)


@jit.compile_fastmath
def _classify_rows(
    rows: Float32, means: Float32, transposed_bases: Float32, precisions: Float32, base_costs: Float32
) -> Int64:
    """Return, for each row, the label that minimises its base cost plus the squared Mahalanobis distance.

    The dimensions below the water level share one precision, so only the other (active) dimensions are transformed.
    """
    labels, min_costs = np.zeros(len(rows), np.int64), np.full(len(rows), np.inf)
    centred = np.empty((_BLOCK_ROWS, rows.shape[1]), np.float32)
    coefficients = np.empty((_BLOCK_ROWS, transposed_bases.shape[2]), np.float32)
    for m in range(len(means)):
        mean, precision, active_count = means[m], precisions[m], 0
        while precision[active_count] != precision[-1]:
            active_count += 1
        width = (active_count + LANES - 1) // LANES * LANES
        for start in range(0, len(rows), _BLOCK_ROWS):
            row_count = min(_BLOCK_ROWS, len(rows) - start)
            for n in range(row_count):
                _subtract_mean(rows[start + n], mean, centred[n])
            multiply_matrices(centred[:row_count], transposed_bases[m, :, :width], coefficients[:row_count, :width])
            for n in range(row_count):
                cost = base_costs[m] + _compute_mahalanobis(centred[n], coefficients[n, :active_count], precision)
                if cost < min_costs[start + n]:
                    labels[start + n], min_costs[start + n] = m, cost
    return labels


@jit.compile_fastmath_inlined
def _compute_mahalanobis(centred: Float32, active_coefficients: Float32, precision: Float32) -> np.float32:
    """Return the squared Mahalanobis distance. The energy outside `active_coefficients` has the last precision."""
    distance = inactive_energy = np.float32(0)
    for j in range(len(centred)):
        inactive_energy += centred[j] * centred[j]
    for k in range(len(active_coefficients)):
        distance += precision[k] * active_coefficients[k] * active_coefficients[k]
        inactive_energy -= active_coefficients[k] * active_coefficients[k]
    return np.float32(distance + precision[-1] * max(inactive_energy, np.float32(0)))


@jit.compile_fastmath
def _apply_klt(rows: Float32, labels: Int64, order: Int64, means: Float32, transposed_bases: Float32) -> Float64:
    """Return each row's coefficients. `order` sorts the labels, so that rows of a component share a matrix product."""
    coefficients, start, width = np.empty(rows.shape), 0, transposed_bases.shape[2]
    centred, block = np.empty((_BLOCK_ROWS, rows.shape[1]), np.float32), np.empty((_BLOCK_ROWS, width), np.float32)
    while start < len(order):
        row_indices = _get_next_block(labels, order, start)
        m, row_count = labels[row_indices[0]], len(row_indices)
        for n in range(row_count):
            _subtract_mean(rows[row_indices[n]], means[m], centred[n])
        multiply_matrices(centred[:row_count], transposed_bases[m, :, :width], block[:row_count, :width])
        for n in range(row_count):
            row_coefficients = coefficients[row_indices[n]]
            for k in range(len(row_coefficients)):
                row_coefficients[k] = block[n, k]
        start += row_count
    return coefficients


@jit.compile_inlined_view
def _get_next_block(labels: Int64, order: Int64, start: int) -> Int64:
    """Return up to _BLOCK_ROWS consecutive elements of `order`, from `start`, whose rows have the same label."""
    stop = start + 1
    while stop < min(start + _BLOCK_ROWS, len(order)) and labels[order[stop]] == labels[order[start]]:
        stop += 1
    return order[start:stop]


@jit.compile_fastmath_inlined
def _subtract_mean(row: Float32, mean: Float32, centred: Float32) -> None:
    for j in range(len(row)):
        centred[j] = row[j] - mean[j]


@jit.compile_fastmath
def compute_clipping_errors(rows: Float64, bounds: Float64) -> Float64:
    """Return the mean squared error that clipping to the (2, K) `bounds` would add to each row."""
    errors = np.empty(len(rows))
    for n in range(len(rows)):
        total = 0.0
        for k in range(rows.shape[1]):
            total += (max(bounds[0, k] - rows[n, k], 0.0) + max(rows[n, k] - bounds[1, k], 0.0)) ** 2
        errors[n] = total / rows.shape[1]
    return errors
