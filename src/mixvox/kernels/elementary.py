"""Elementary functions that avoid libm, whose last bits vary by machine and whose calls prevent vectorisation.

The `approximate_` functions work in float32. Only encoders use the two fastmath helpers, `evaluate_polynomial_fused`
and `compute_sum`, whose results vary by machine.

Normative (bit-exact).
"""

import math

import numpy as np

from mixvox.arrays import Float32
from mixvox.kernels.compiler import jit

LN2 = 0.6931471805599453
_SQRT_HALF = 0.7071067811865476
# The layout of a float32.
_MANTISSA_BITS, _MANTISSA_MASK, _EXPONENT_BIAS, _BITS_OF_ONE = 23, 0x7FFFFF, 127, 0x3F800000

# Taylor series, with the highest power first.
_ATANH_SERIES = tuple(2 / n for n in range(21, 0, -2))
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(14, -1, -1))
_COS_SERIES = tuple((-1) ** n / math.factorial(2 * n) for n in range(14, -1, -1))


def convert_to_float32(*coefficients: float) -> tuple[np.float32, ...]:
    """Return float32 constants. Python floats would widen a float32 loop to float64."""
    return tuple(map(np.float32, coefficients))


# Least-squares fits on Chebyshev nodes of log2(1 + x) and 2^x, for x in [0, 1].
_LOG2_POLYNOMIAL = convert_to_float32(
    -0.025124334, 0.11930351, -0.27463185, 0.45553344, -0.71756008, 1.4424756, 2.1107749e-06
)
_EXP2_POLYNOMIAL = convert_to_float32(0.01368401, 0.051717917, 0.241621, 0.69296969, 1.0000036)


@jit.compile_inlined
def evaluate_polynomial[Real: (float, np.float32)](coefficients: tuple[Real, ...], x: Real) -> Real:
    """Evaluate a polynomial by Horner's rule. `coefficients` start with the highest power."""
    total = coefficients[0]
    for n in range(1, len(coefficients)):
        total = total * x + coefficients[n]
    return total


@jit.compile_strict
def compute_log(x: float) -> float:
    """Return the natural logarithm of a positive `x`."""
    mantissa, exponent = math.frexp(x)
    if mantissa < _SQRT_HALF:
        mantissa, exponent = 2 * mantissa, exponent - 1
    ratio = (mantissa - 1) / (mantissa + 1)
    return exponent * LN2 + ratio * evaluate_polynomial(_ATANH_SERIES, ratio * ratio)


@jit.compile_strict
def compute_exp(x: float) -> float:
    exponent = math.floor(x / LN2 + 0.5)
    return math.ldexp(evaluate_polynomial(_EXP_SERIES, x - exponent * LN2), exponent)


@jit.compile_strict
def compute_cos_cycles(cycles: float) -> float:
    """Return cos(2π·cycles)."""
    angle = 2 * math.pi * (cycles - math.floor(cycles + 0.5))
    return evaluate_polynomial(_COS_SERIES, angle * angle)


@jit.compile_fastmath_inlined
def evaluate_polynomial_fused(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    """Evaluate a polynomial as `evaluate_polynomial` does, with fused multiply-adds."""
    total = coefficients[0]
    for n in range(1, len(coefficients)):
        total = total * x + coefficients[n]
    return total


@jit.compile_fastmath_inlined
def compute_sum(values: Float32) -> np.float32:
    """Return the sum. A kernel that calls Numba's `np.sum` imports SciPy when it is loaded, which takes 0.1 s."""
    total = np.float32(0)
    for n in range(len(values)):
        total += values[n]
    return total


@jit.compile_inlined
def approximate_log2(x: np.float32) -> np.float32:
    """Return log2(x) with an absolute error under 4e-6, for a positive normal `x`."""
    bits = np.float32(x).view(np.int32)
    mantissa = np.int32((bits & _MANTISSA_MASK) | _BITS_OF_ONE).view(np.float32)
    exponent = np.int32((bits >> _MANTISSA_BITS) - _EXPONENT_BIAS)
    return np.float32(exponent) + evaluate_polynomial(_LOG2_POLYNOMIAL, mantissa - np.float32(1))


@jit.compile_inlined
def approximate_exp2(x: np.float32) -> np.float32:
    """Return 2^x with a relative error under 4e-6, for |x| < 126."""
    integer_part = np.floor(x)
    power_of_two = np.int32((np.int32(integer_part) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float32)
    return evaluate_polynomial(_EXP2_POLYNOMIAL, x - integer_part) * power_of_two


@jit.compile_inlined
def clamp_float32(x: np.float32, low: float, high: float) -> np.float32:
    """Clamp `x`. NaN becomes `low`, so that no output of an invalid model can put an index out of range."""
    x = x if x > np.float32(low) else np.float32(low)
    return x if x < np.float32(high) else np.float32(high)


@jit.compile_inlined
def soft_clip(x: np.float32) -> np.float32:
    """Return x / √(1 + x²), a fast sigmoid from −1 to 1."""
    return np.float32(x / np.sqrt(np.float32(1) + x * x))
