"""The orthonormal DCT-IV of an even size, as a kernel. The overhead of calling NumPy's FFT would dominate a packet.

With z(n) = x(2n) + i·x(size − 1 − 2n), the DCT-IV is the conjugate of a DFT of half the size, with twiddle factors
before and after it. That DFT is one Cooley–Tukey step: arrange the values as a table, multiply it by a matrix on the
right, by twiddle factors element by element, and by a matrix on the left. Those three absorb the outer twiddle factors.

Normative (within a tolerance).
"""

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating
from mixvox.kernels.matmul import multiply_matrices
from mixvox.kernels.simd import LANES, copy_aligned, create_vector_operation
from mixvox.units import ceil_div

# The right matrix, the twiddle factors and the left matrix. Each has its real parts, and then its imaginary parts.
type DctFactors = tuple[Float32, Float32, Float32]
type DctScratch = tuple[Float32, Float32, Float32, Float32]  # the input table, and the table after each step

_multiply_complex = create_vector_operation(
    lambda _, __, real, imaginary, cos, sin: (real * cos - imaginary * sin, real * sin + imaginary * cos)
)


def compute_dct_factors(size: int) -> DctFactors:
    """Return the factors for the table shape with the fewest operations. A large prime factor of `size` is slow."""
    half = size // 2
    divisors = (np.flatnonzero(half % np.arange(1, half + 1) == 0) + 1).tolist()
    width = min(divisors, key=lambda width: half // width * _round_up_to_lanes(width) * (width + half // width))
    columns, rows = np.arange(width), np.arange(half // width)[:, None]

    def compute_twiddles(n: Array, k: Array) -> Array:
        return np.exp(-2j * np.pi / half * n * k).astype(np.complex64)

    # An input's index is n = height·column + row, and an output's is k = column + width·row.
    # The outer twiddle factors add ¼ to each.
    padding = (0, 0), (0, _round_up_to_lanes(width) - width)
    right = np.pad(compute_twiddles(len(rows) * columns[:, None], columns + 1 / 4), padding)
    twiddles = np.pad(compute_twiddles(rows + 1 / 4, columns + 1 / 4) * half**-0.5, padding)
    left = compute_twiddles(rows.T + 1 / 4, width * rows)
    return (
        copy_aligned(np.block([[right.real, right.imag], [-right.imag, right.real]])),
        copy_aligned(np.hstack([twiddles.real, twiddles.imag])),
        copy_aligned(np.block([[left.real, -left.imag], [-left.imag, -left.real]])),
    )


def _round_up_to_lanes(width: int) -> int:
    return LANES * ceil_div(width, LANES)


@compile_fastmath
def allocate_dct_scratch(factors: DctFactors) -> DctScratch:
    height, complex_width = factors[1].shape
    return (
        np.empty((len(factors[0]), height), np.float32),
        np.empty((height, complex_width), np.float32),
        np.empty((2 * height, complex_width // 2), np.float32),
        np.empty((2 * height, complex_width // 2), np.float32),
    )


@compile_fastmath_nonallocating
def compute_dct(values: Float32, factors: DctFactors, scratch: DctScratch, out: Float32) -> None:
    """Transform the first `size` of `values`, where `factors` are for that size. `out` may be `values`."""
    (right, twiddles, left), (table, multiplied, twiddled, result) = factors, scratch
    height, width, padded_width = len(twiddles), len(right) // 2, twiddled.shape[1]
    half, flat = height * width, table.reshape(-1)
    # An unsigned index needs no check for negative values, which would prevent vectorisation.
    imaginary, last = flat[half:], np.uint64(2 * half - 1)
    for n in range(half):
        flat[n], imaginary[n] = values[2 * n], values[last - np.uint64(2 * n)]
    multiply_matrices(table.T, right, multiplied)
    for row in range(height):
        for column in range(0, padded_width, LANES):
            value, twiddle = multiplied[row, column:], twiddles[row, column:]
            out_real, out_imaginary = twiddled[row, column:], twiddled[height + row, column:]
            _multiply_complex((out_real, out_imaginary, value, value[padded_width:], twiddle, twiddle[padded_width:]))
    multiply_matrices(left, twiddled, result)
    if width < padded_width:
        for row in range(2 * height):
            for k in range(width):
                flat[np.uint64(row * width + k)] = result[row, k]
    else:
        flat = result.reshape(-1)
    for n in range(half):
        out[2 * n], out[2 * n + 1] = flat[n], flat[last - np.uint64(n)]
