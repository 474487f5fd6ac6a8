"""Symmetric eigendecomposition whose results, including signs and order, are the same on every machine.

LAPACK's are not. The method is Householder reduction to tridiagonal form, then implicit QR steps with Wilkinson's shift
(Golub and Van Loan, section 8.3). `ar-klt` parses with these eigenvalues, so the order of operations is in its format.

Normative (bit-exact).
"""

import math
from typing import Any

import numpy as np

from mixvox.arrays import Float64
from mixvox.kernels.compiler import jit
from mixvox.kernels.simd import LANES, allocate_stack_record, create_vector_operation

_CONVERGENCE_THRESHOLD = 1e-14
_MAX_QR_STEPS = 30  # for each eigenvalue; two are typical
_MIN_SQUARED_NORM = 1e-200  # a smaller column needs no reflection

# Within one matrix each step depends on the previous one, so SIMD lanes process LANES matrices in parallel.
# The last axis of every array is the lane.
_QR_STATE_TYPE = np.dtype(
    [(name, np.int64, LANES) for name in ("first", "last", "steps")]
    + [(name, np.float64, LANES) for name in ("lead", "bulge", "radius", "cos", "sin")]
)
type QrState = Any  # a record of that type: the row range of each matrix's QR step, and its current rotation
_SUMS_TYPE = np.dtype([(name, np.float64, LANES) for name in ("scale", "total")])

_store_product = create_vector_operation(lambda _, a, b: (a * b,))
_add_product = create_vector_operation(lambda total, a, b: (total + a * b,))
_subtract_product = create_vector_operation(lambda total, a, b: (total - a * b,))
_subtract_products = create_vector_operation(lambda total, a, b, c, d: (total - (a * b + c * d),))
_rotate_rows = create_vector_operation(
    lambda upper, lower, cos, sin: (cos * upper + sin * lower, cos * lower - sin * upper)
)


@jit.compile_strict
def decompose_symmetric(matrices: Float64) -> Float64:
    """Replace (count, n, n) symmetric matrices of norm near 1 by rows of eigenvectors, and return their eigenvalues."""
    count, size, _ = matrices.shape
    values, state = np.empty((count, size)), allocate_stack_record(_QR_STATE_TYPE)
    matrix, basis = np.empty((size, size, LANES)), np.empty((size, size, LANES))
    diagonal, off_diagonal, product = np.empty((size, LANES)), np.empty((size, LANES)), np.empty((size, LANES))
    for start in range(0, count, LANES):
        batch = matrices[start : start + LANES]
        for i in range(size):
            for j in range(size):
                for n in range(LANES):
                    matrix[i, j, n], basis[i, j, n] = batch[min(n, len(batch) - 1), i, j], i == j
        _reduce_to_tridiagonal(matrix, basis, off_diagonal, product)
        for n in range(LANES):
            state.last[n], state.steps[n] = size - 1, 0
            for i in range(size):
                diagonal[i, n] = matrix[i, i, n]
        end_row = size
        while end_row:
            end_row = _start_qr_step(diagonal, off_diagonal, state)
            for k in range(end_row):
                _apply_givens_rotation(k, diagonal, off_diagonal, basis, state)
        for n in range(len(batch)):
            for i in range(size):
                values[start + n, i] = diagonal[i, n]
                for j in range(size):
                    batch[n, i, j] = basis[i, j, n]
    return values


@jit.compile_nonallocating
def _reduce_to_tridiagonal(matrix: Float64, basis: Float64, off_diagonal: Float64, product: Float64) -> None:
    """Store the diagonal in `matrix` and the rest in `off_diagonal`, and apply the reflections to `basis`."""
    size, sums = len(matrix), allocate_stack_record(_SUMS_TYPE)
    scale, total = sums.scale, sums.total
    for k in range(size - 1):
        normal = matrix[k]
        _compute_dot_product(normal, normal, k + 1, total)
        for n in range(LANES):
            off_diagonal[k, n] = -math.copysign(math.sqrt(total[n]), normal[k + 1, n])
            scale[n] = 0 if total[n] < _MIN_SQUARED_NORM else 1 / (total[n] - normal[k + 1, n] * off_diagonal[k, n])
            normal[k + 1, n] -= off_diagonal[k, n]

        for i in range(k + 1, size):
            _compute_dot_product(matrix[i], normal, k + 1, total)
            _store_product((product[i], scale, total))
        _compute_dot_product(product, normal, k + 1, total)
        for n in range(LANES):
            total[n] *= scale[n] / 2
        for i in range(k + 1, size):
            _subtract_product((product[i], total, normal[i]))
        for i in range(k + 1, size):
            for j in range(k + 1, size):
                _subtract_products((matrix[i, j], normal[i], product[j], product[i], normal[j]))

        for j in range(1, size):  # no reflection changes the first column
            _compute_dot_product(basis[:, j], normal, k + 1, total)
            _store_product((total, total, scale))
            for i in range(k + 1, size):
                _subtract_product((basis[i, j], normal[i], total))


@jit.compile_inlined
def _compute_dot_product(left: Float64, right: Float64, first: int, out: Float64) -> None:
    for n in range(LANES):
        out[n] = 0
    for i in range(first, len(left)):
        _add_product((out, left[i], right[i]))


@jit.compile_nonallocating
def _start_qr_step(diagonal: Float64, off_diagonal: Float64, state: QrState) -> int:
    """Deflate converged eigenvalues and compute the next shift. Return the last row of the step in any lane."""
    end_row = 0
    for n in range(LANES):
        last = state.last[n]
        while last and (state.steps[n] == _MAX_QR_STEPS or not abs(off_diagonal[last - 1, n]) > _CONVERGENCE_THRESHOLD):
            last, state.steps[n] = last - 1, 0
        first = last
        while first and abs(off_diagonal[first - 1, n]) > _CONVERGENCE_THRESHOLD:
            first -= 1
        state.first[n], state.last[n], state.steps[n] = first, last, state.steps[n] + 1
        if last:
            half_gap = (diagonal[last - 1, n] - diagonal[last, n]) / 2
            squared_off_diagonal = off_diagonal[last - 1, n] * off_diagonal[last - 1, n]
            root = math.copysign(math.sqrt(half_gap * half_gap + squared_off_diagonal), half_gap)
            shift = diagonal[last, n] - squared_off_diagonal / (half_gap + root)
            state.lead[n], state.bulge[n], end_row = (
                diagonal[first, n] - shift,
                off_diagonal[first, n],
                max(end_row, last),
            )
    return end_row


@jit.compile_nonallocating
def _apply_givens_rotation(k: int, diagonal: Float64, off_diagonal: Float64, basis: Float64, state: QrState) -> None:
    """Chase the bulge past rows k and k + 1. A lane whose step does not include them gets the identity rotation."""
    count = min(off_diagonal.shape[1], LANES)  # a loop of a constant length would be unrolled, and not vectorised
    for n in range(count):
        lead, bulge = state.lead[n], state.bulge[n]
        state.radius[n] = radius = math.sqrt(lead * lead + bulge * bulge)
        is_rotated = (state.first[n] <= k) & (k < state.last[n]) & (radius != 0)
        cos, sin = lead / radius, bulge / radius
        state.cos[n], state.sin[n] = cos if is_rotated else 1.0, sin if is_rotated else 0.0
    for n in range(count):
        if state.first[n] <= k < state.last[n]:
            cos, sin = state.cos[n], state.sin[n]
            if k > state.first[n]:
                off_diagonal[k - 1, n] = state.radius[n]
            update = sin * (diagonal[k + 1, n] - diagonal[k, n]) + 2 * cos * off_diagonal[k, n]
            diagonal[k, n] += sin * update
            diagonal[k + 1, n] -= sin * update
            off_diagonal[k, n] = state.lead[n] = cos * update - off_diagonal[k, n]
            if k + 1 < state.last[n]:
                state.bulge[n] = sin * off_diagonal[k + 1, n]
                off_diagonal[k + 1, n] *= cos
    for j in range(len(basis)):
        _rotate_rows((basis[k, j], basis[k + 1, j], state.cos, state.sin))
