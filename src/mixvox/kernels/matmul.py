"""Small matrix products on the calling thread.

BLAS would wake its threads for these, and they would then spin for longer than the product takes. Only a process-wide
setting prevents that, which a library must not change. Rounding varies by machine, so parsing cannot use this module.

Normative (within a tolerance).
"""

import numpy as np

from mixvox.arrays import Float32
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.simd import LANES
from mixvox.kernels.tiles import create_tile

# Independent accumulators hide the latency of each addition. Six vectors occupy twelve of AVX2's sixteen registers.
_ACCUMULATOR_COUNT = 6
_multiply_six_rows = create_tile(_ACCUMULATOR_COUNT, 1, bias_in=None, is_fused=True)
_multiply_five_rows = create_tile(_ACCUMULATOR_COUNT - 1, 1, bias_in=None, is_fused=True)
_multiply_six_vectors = create_tile(1, _ACCUMULATOR_COUNT, bias_in=None, is_fused=True)
_multiply_one_vector = create_tile(1, 1, bias_in=None, is_fused=True)
_NO_LOWER_BOUND = np.float32(-np.inf)


@compile_nonallocating
def multiply_matrices(left: Float32, right: Float32, out: Float32) -> None:
    """Set out = left @ right, where `right` has a multiple of LANES columns.

    Every output is summed in the same order, so it does not depend on the other rows and columns.
    """
    (row_count, depth), column_count = left.shape, right.shape[1]
    if len(right) != depth or out.shape != (row_count, column_count) or column_count % LANES:
        raise ValueError("the shapes of left, right and out do not match")
    if right.strides[1] != right.itemsize or out.strides[1] != out.itemsize:
        raise ValueError("the rows of right and out must be contiguous")
    height = _ACCUMULATOR_COUNT if row_count >= _ACCUMULATOR_COUNT else 1
    if row_count % _ACCUMULATOR_COUNT and not row_count % (_ACCUMULATOR_COUNT - 1):  # as in the MDCT's factors
        height = _ACCUMULATOR_COUNT - 1
    width = _ACCUMULATOR_COUNT * LANES if height == 1 and column_count >= _ACCUMULATOR_COUNT * LANES else LANES
    for first_row in range(0, row_count, height):
        for first_column in range(0, column_count, width):
            # The last tile in each direction overlaps the one before it.
            row, column = min(first_row, row_count - height), min(first_column, column_count - width)
            scalars = np.intp(left[row].ctypes.data), left.strides[0], left.strides[1]
            vectors = np.intp(right[0, column:].ctypes.data), LANES * right.itemsize, right.strides[0]
            results = np.intp(out[row, column:].ctypes.data), out.strides[0], LANES * out.itemsize
            if height == _ACCUMULATOR_COUNT:
                _multiply_six_rows(scalars, vectors, results, depth, _NO_LOWER_BOUND)
            elif height > 1:
                _multiply_five_rows(scalars, vectors, results, depth, _NO_LOWER_BOUND)
            elif width > LANES:
                _multiply_six_vectors(scalars, vectors, results, depth, _NO_LOWER_BOUND)
            else:
                _multiply_one_vector(scalars, vectors, results, depth, _NO_LOWER_BOUND)
