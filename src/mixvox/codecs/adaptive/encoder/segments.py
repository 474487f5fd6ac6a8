"""Powers of the 50 ms segments on which levels and voice activity are measured, and operations on their sequences."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import ArrayLike

from mixvox.arrays import Array, Float32, Float64
from mixvox.kernels.compiler.jit import compile_fastmath
from mixvox.kernels.elementary import compute_sum
from mixvox.units import ceil_div

SEGMENTS_PER_SECOND = 20
MAX_WORD_SEGMENTS = 2 * SEGMENTS_PER_SECOND  # a sound that is stationary for longer is background, or a tone or modem
POWER_EPSILON = 1e-36  # keeps power ratios finite in digital silence

# A segment is split into two bands by fitting a polynomial to each 10 ms subsegment. The fit has no state, so a DC
# offset causes no transient, and it is several times as fast as a filter. Five terms capture the band below about
# 250 Hz, and attenuate 50 Hz by more than 50 dB in the residual.
_SUBSEGMENT_COUNT = 5
_POLYNOMIAL_TERMS = 5


class SegmentPowers(NamedTuple):
    """The mean square of each segment, split into three parts."""

    dc: Float64
    low_band: Float64  # above DC, up to about 250 Hz: rumble, hum and the lowest harmonics of a voice
    speech_band: Float64  # all higher frequencies


def compute_segment_powers(samples: Float32, sample_rate: int) -> SegmentPowers:
    """Return the powers of each `sample_rate // SEGMENTS_PER_SECOND` samples.

    An incomplete last segment is extended backwards, so it overlaps the previous one.
    """
    segment_length = sample_rate // SEGMENTS_PER_SECOND
    powers = np.empty((len(SegmentPowers._fields), ceil_div(len(samples), segment_length)))
    if len(samples) < segment_length:
        samples = np.resize(samples, segment_length)
    basis = _build_polynomial_basis(segment_length // _SUBSEGMENT_COUNT)
    _compute_band_powers(np.ascontiguousarray(samples, np.float32), segment_length, basis, powers)
    return SegmentPowers(*powers + POWER_EPSILON)


@lru_cache(maxsize=8)
def _build_polynomial_basis(length: int) -> Float32:
    """Return orthonormal polynomials of increasing degree, with shape (_POLYNOMIAL_TERMS, length)."""
    monomials = np.vander(np.linspace(-1, 1, length), _POLYNOMIAL_TERMS, increasing=True)
    return np.ascontiguousarray(np.linalg.qr(monomials)[0].T, np.float32)


@compile_fastmath
def _compute_band_powers(samples: Float32, segment_length: int, basis: Float32, powers: Float64) -> None:
    """Write the fields of `SegmentPowers` to the rows of `powers`."""
    subsegment_length, weights = basis.shape[1], np.empty(_POLYNOMIAL_TERMS, np.float32)
    fitted_length = _SUBSEGMENT_COUNT * subsegment_length
    for segment in range(powers.shape[1]):
        start = min(segment * segment_length, len(samples) - segment_length)
        mean = compute_sum(samples[start : start + segment_length]) / f32(segment_length)
        low_band_energy = speech_band_energy = f32(0)
        for subsegment_start in range(start, start + fitted_length, subsegment_length):
            subsegment = samples[subsegment_start : subsegment_start + subsegment_length]
            for term in range(_POLYNOMIAL_TERMS):
                weight = f32(0)
                for n in range(subsegment_length):
                    weight += (subsegment[n] - mean) * basis[term, n]
                weights[term] = weight
                low_band_energy += weight * weight
            residual_energy = f32(0)
            for n in range(subsegment_length):
                residual = subsegment[n] - mean
                for term in range(_POLYNOMIAL_TERMS):
                    residual -= weights[term] * basis[term, n]
                residual_energy += residual * residual
            speech_band_energy += residual_energy
        powers[0, segment] = mean * mean
        powers[1, segment] = low_band_energy / fitted_length
        powers[2, segment] = speech_band_energy / fitted_length


def find_runs(mask: ArrayLike, min_length: int = 1) -> list[list[int]]:
    """Return the start and stop index of each run of at least `min_length` true values."""
    padded = np.concatenate([[False], mask, [False]])
    edges = (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2)
    return list(edges[edges[:, 1] - edges[:, 0] >= min_length].tolist())


def dilate_mask(mask: Array, radius: int) -> Array:
    """Return whether each element is within `radius` elements of a true value."""
    return np.convolve(mask, np.ones(2 * radius + 1))[radius : radius + len(mask)] > 0


def apply_dilation(values: Array, radius: int) -> Array:
    """Return the maximum of the non-negative `values` within `radius` rows of each row."""
    padding = np.zeros((radius, *values.shape[1:]), values.dtype)
    return _reduce_sliding_windows(np.maximum, np.concatenate([padding, values, padding]), 2 * radius + 1)


def apply_opening(values: Array, width: int) -> Array:
    """Return the morphological opening of `values` along axis 0.

    It removes every peak that is narrower than `width`, and preserves steps and slopes.
    """
    width = min(width, len(values))
    eroded = _reduce_sliding_windows(np.minimum, values, width)
    padding = np.zeros((width - 1, *values.shape[1:]), values.dtype)
    return _reduce_sliding_windows(np.maximum, np.concatenate([padding, eroded, padding]), width)


def _reduce_sliding_windows(extremum: np.ufunc, values: Array, width: int) -> Array:
    """Return the `extremum` of every `width` consecutive rows. The span doubles in each pass."""
    span = 1
    while span < width:
        step = min(span, width - span)
        values, span = extremum(values[:-step], values[step:]), span + step
    return values
