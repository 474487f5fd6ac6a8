"""Range coding of one integer under Student's t distribution with 8 degrees of freedom, whose CDF is algebraic.

The number line is divided into *cells*, and the symbol is the cell that contains the integer. For linear samples the
cells are centred on the prediction, and widen with the scale. For G.711 there is one for each of the law's `levels`.

Normative (bit-exact).
"""

import math
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float64, Int64, UInt8
from mixvox.entropy import range_coder
from mixvox.entropy.range_coder import PRECISION_BITS, TOTAL_FREQUENCY
from mixvox.kernels.compiler.jit import compile_inlined

MAX_MAGNITUDE = 1 << 32
_LINEAR_CELL_COUNT = 1024
_CENTRE_CELL = _LINEAR_CELL_COUNT // 2
_MAX_CELLS_PER_SCALE = 16  # with at least half as many, the density is nearly constant within a cell
_CELL_FREQUENCY = 2  # is reserved for each cell, so that its interval is not empty even after rounding
_SQUARED_WIDTH_PER_SCALE = 10.0
_QUANTILE_BITS = 11


class _Cells(NamedTuple):
    """The cells and the distribution of one integer."""

    levels: Float64  # empty for linear samples
    cell_count: int
    origin: int  # the lowest integer in the centre cell
    shift: int  # a linear cell contains 2^shift integers
    prediction: float
    squared_width: float


def _evaluate_cdf[Real: (float, Float64)](sine: Real) -> Real:
    """Return the CDF at the error e for which `sine` is e / √(squared width + e²)."""
    square = sine * sine
    return 0.5 + sine * (35 + square * (square * (21 - 5 * square) - 35)) / 32


def _compute_quantiles() -> Float64:
    """Return approximate errors at evenly spaced probabilities, in scales. They only start the decoder's search."""
    sines = np.linspace(-0.99, 0.99, 1000)
    probabilities = (np.arange(1 << _QUANTILE_BITS) + 0.5) / (1 << _QUANTILE_BITS)
    errors = sines * np.sqrt(_SQUARED_WIDTH_PER_SCALE / (1 - sines * sines))
    return np.interp(probabilities, _evaluate_cdf(sines), errors)


_QUANTILES = _compute_quantiles()
_evaluate_scalar_cdf = compile_inlined(_evaluate_cdf)


@compile_inlined
def code_integer(
    is_reading: bool, state: Int64, buffer: UInt8, levels: Float64, prediction: float, scale: float, value: int
) -> int:
    """Write `value`, or read one, and return it. `scale` is the expected magnitude of its error from `prediction`."""
    shift = 0
    while _MAX_CELLS_PER_SCALE << shift <= int(scale):
        shift += 1
    cell_count = len(levels) or _LINEAR_CELL_COUNT
    origin, squared_width = math.floor(prediction), _SQUARED_WIDTH_PER_SCALE * (scale * scale)
    cells = _Cells(levels, cell_count, origin, shift, prediction, squared_width)
    cell = _read_cell(state, buffer, cells, scale) if is_reading else _write_cell(state, buffer, cells, value)
    if len(levels):
        return int(levels[cell])

    quotient, low_bits = cell - _CENTRE_CELL, value - origin
    if cell == 0 or cell == cell_count - 1:  # the outermost cells extend to infinity
        if is_reading:
            excess = min(range_coder.decode_escape(state, buffer), 4 * MAX_MAGNITUDE >> shift)
        else:
            excess = abs((low_bits >> shift) - quotient)
            range_coder.encode_escape(state, buffer, excess)
        quotient += excess if cell else -excess
    if not is_reading:
        range_coder.encode_bypass_bits(state, buffer, low_bits, shift)
        return value
    return origin + (quotient << shift) + range_coder.decode_bypass_bits(state, buffer, shift)


@compile_inlined
def _write_cell(state: Int64, buffer: UInt8, cells: _Cells, value: int) -> int:
    cell = _find_cell(cells, value)
    range_coder.encode_interval(state, buffer, _compute_start(cells, cell), _compute_start(cells, cell + 1))
    return cell


@compile_inlined
def _read_cell(state: Int64, buffer: UInt8, cells: _Cells, scale: float) -> int:
    target = range_coder.peek_target(state)
    estimate = cells.prediction + scale * _QUANTILES[target >> (PRECISION_BITS - _QUANTILE_BITS)]
    cell = _find_cell(cells, math.floor(estimate + 0.5))
    start, stop = _compute_start(cells, cell), _compute_start(cells, cell + 1)
    while target < start:
        cell -= 1
        start, stop = _compute_start(cells, cell), start
    while target >= stop:
        cell += 1
        start, stop = stop, _compute_start(cells, cell + 1)
    range_coder.consume_interval(state, buffer, start, stop)
    return cell


@compile_inlined
def _find_cell(cells: _Cells, value: int) -> int:
    """Return the linear cell that contains `value`, or the cell of the highest level that does not exceed it."""
    if not len(cells.levels):
        return min(max(((value - cells.origin) >> cells.shift) + _CENTRE_CELL, 0), cells.cell_count - 1)
    cell = 0
    for bit_index in range(7, -1, -1):
        candidate = min(cell + (1 << bit_index), cells.cell_count - 1)
        cell = candidate if cells.levels[candidate] <= value else cell
    return cell


@compile_inlined
def _compute_start(cells: _Cells, cell: int) -> int:
    """Return the cumulative frequency of the cells below `cell`."""
    if cell == 0:
        return 0
    if cell == cells.cell_count:
        return TOTAL_FREQUENCY
    if len(cells.levels):
        edge = (cells.levels[cell - 1] + cells.levels[cell]) / 2
    else:
        edge = cells.origin + ((cell - _CENTRE_CELL) << cells.shift) - 0.5
    error = edge - cells.prediction
    probability = _evaluate_scalar_cdf(error / math.sqrt(cells.squared_width + error * error))
    return int(probability * (TOTAL_FREQUENCY - _CELL_FREQUENCY * cells.cell_count)) + _CELL_FREQUENCY * cell
