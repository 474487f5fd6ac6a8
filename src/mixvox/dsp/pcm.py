"""Conversion between sample formats: int16, int32, and floating point with full scale 1."""

from collections.abc import Sequence

import numpy as np

from mixvox.arrays import Array

FLOAT32 = np.dtype(np.float32)


def convert_samples(samples: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return `samples` in the format `dtype`, without a copy if they have it.

    Integers are rounded and saturate, and NaN becomes the integer 0.
    """
    return samples if samples.dtype == dtype else _change_format(samples, dtype)


def concatenate_samples(chunks: Sequence[Array]) -> Array:
    """Join chunks in their own sample format or, if their formats differ, in a float format that holds them all."""
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks
    if len(dtypes := {chunk.dtype for chunk in chunks}) > 1:
        chunks = [convert_samples(chunk, np.result_type(FLOAT32, *dtypes)) for chunk in chunks]
    return np.concatenate(chunks)


@np.errstate(invalid="ignore", over="ignore")  # the samples of a lossless file may be any floats
def _change_format(samples: Array, dtype: np.dtype[np.generic]) -> Array:
    if samples.dtype.kind == dtype.kind == "f":
        return samples.astype(dtype)
    gain = _get_full_scale(dtype) / _get_full_scale(samples.dtype)
    if dtype.kind == "f":
        converted: Array = np.multiply(samples, gain, dtype=dtype)
        return converted
    # float32 is faster, and holds every int16 value, but not every int32 value.
    is_float32_exact = samples.dtype == np.float32 and dtype == np.int16
    scaled: Array = np.multiply(samples, gain, dtype=np.float32 if is_float32_exact else np.float64)
    scaled[np.isnan(scaled)] = 0
    full_scale = _get_full_scale(dtype)
    return np.rint(scaled, out=scaled).clip(-full_scale, full_scale - 1, out=scaled).astype(dtype)


def _get_full_scale(dtype: np.dtype[np.generic]) -> int:
    return 1 if dtype.kind == "f" else 1 << (8 * dtype.itemsize - 1)
