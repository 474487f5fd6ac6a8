"""The companded scalar quantiser for a unit Gaussian (Samuelsson, eq. 3-6; Ozerov and Kleijn, eq. 1-3).

With N cells and the compander width c, a value y falls in cell ⌊N·Φ(y/c)⌋, and is reconstructed as c·Φ⁻¹ of that cell's
midpoint. The computational cost does not depend on N. Both directions work from the nearer tail of Φ, so they remain
accurate up to 2^31 cells.

Normative (bit-exact).
"""

import math

import numpy as np

from mixvox.arrays import Array, Float64, Int64
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import compute_log, evaluate_polynomial

OPTIMAL_WIDTH = math.sqrt(3)  # This is the paper's c_c, which is optimal at high rate.

_SQRT_HALF = 0.7071067811865476

# Wichura's rational approximations to Φ⁻¹ (Algorithm AS 241, 1988) are accurate to 1e-16 for tails down to e^−25.
_CENTRE_RADIUS, _CENTRE_RADIUS_SQUARED, _TAIL_ORIGIN = 0.425, 0.180625, 1.6
# fmt: off
_CENTRE_NUMERATOR = (
    2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
    13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665,
)
_CENTRE_DENOMINATOR = (
    5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
    5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0,
)
_TAIL_NUMERATOR = (
    0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
    3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835,
)
_TAIL_DENOMINATOR = (
    1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
    0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0,
)
# fmt: on


def taper_width(width: float, cell_counts: Array) -> Float64:
    """Return the compander `width`, reduced for each dimension that has few cells.

    From OPTIMAL_WIDTH, the distortion is within 1% of that of the best width for each cell count.
    """
    widths: Float64 = width * (cell_counts + 2) / (cell_counts + 4)
    return widths


@jit.compile_strict
def quantize_value(value: float, cell_count: int) -> int:
    """Return the cell of a `value` that has been divided by its standard deviation and by c (eq. 3 and 4)."""
    tail_mass = 0.5 * math.erfc(abs(value) * _SQRT_HALF)
    cells_from_edge = int(tail_mass * cell_count) if tail_mass < 0.5 else (cell_count - 1) // 2
    return cell_count - 1 - cells_from_edge if value >= 0 else cells_from_edge


@jit.compile_strict
def reconstruct_value(cell: int, cell_count: int) -> float:
    """Return the reconstruction point of `cell`, in the units of `quantize_value` (eq. 5 and 6)."""
    offset = (2 * cell + 1 - cell_count) / (2 * cell_count)  # This is the cell's midpoint minus ½.
    if abs(offset) <= _CENTRE_RADIUS:
        x = _CENTRE_RADIUS_SQUARED - offset * offset
        return offset * evaluate_polynomial(_CENTRE_NUMERATOR, x) / evaluate_polynomial(_CENTRE_DENOMINATOR, x)
    x = math.sqrt(-compute_log((min(cell, cell_count - 1 - cell) + 0.5) / cell_count)) - _TAIL_ORIGIN
    return math.copysign(evaluate_polynomial(_TAIL_NUMERATOR, x) / evaluate_polynomial(_TAIL_DENOMINATOR, x), offset)


def quantize_array(values: Array, cell_counts: Array | int, width: Array | float = OPTIMAL_WIDTH) -> Int64:
    """Return the cells of `values` of unit variance. `cell_counts` and `width` broadcast to their shape."""
    scaled = np.divide(values, width, dtype=np.float64)
    return _quantize_values(scaled.ravel(), _broadcast_and_flatten(cell_counts, values.shape)).reshape(values.shape)


def reconstruct_array(cells: Array, cell_counts: Array | int, width: Array | float = OPTIMAL_WIDTH) -> Float64:
    """Return the reconstruction points of the `cells` that `quantize_array` gave for the same arguments."""
    flat_cells = _broadcast_and_flatten(cells, cells.shape)
    flat_counts = _broadcast_and_flatten(cell_counts, cells.shape)
    return width * _reconstruct_values(flat_cells, flat_counts).reshape(cells.shape)


@jit.compile_strict
def _quantize_values(values: Float64, cell_counts: Int64) -> Int64:
    cells = np.empty(len(values), np.int64)
    for n in range(len(values)):
        cells[n] = quantize_value(values[n], cell_counts[n])
    return cells


@jit.compile_strict
def _reconstruct_values(cells: Int64, cell_counts: Int64) -> Float64:
    points = np.empty(len(cells))
    for n in range(len(cells)):
        points[n] = reconstruct_value(cells[n], cell_counts[n])
    return points


def _broadcast_and_flatten(integers: Array | int, shape: tuple[int, ...]) -> Int64:
    return np.broadcast_to(integers, shape).astype(np.int64, order="C").ravel()
