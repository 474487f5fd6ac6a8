"""Conversion between users' arrays and the internal representation: float32, shape (frames, channels), full scale 1.

Normative (bit-exact) in `MAX_CHANNELS`, which the header has 5 bits for.
"""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mixvox.arrays import Array, Float32
from mixvox.dsp.pcm import FLOAT32, convert_samples
from mixvox.errors import MixvoxError

MAX_CHANNELS = 32
# 42 dB over full scale. Real recordings peak lower, and unscaled integers stored as floats nearly always peak higher.
MAX_PEAK = 128


def convert_to_float(samples: ArrayLike) -> Float32:
    """Validate `samples`, of shape (frames,) or (frames, channels), and return them in the internal representation."""
    array = reshape_to_2d(samples)
    check_sample_values(array)
    return convert_samples(array, FLOAT32)


def check_sample_values(samples: Array) -> None:
    """Raise `MixvoxError` unless `samples` are int16, int32, or finite floats within `MAX_PEAK`."""
    check_sample_format(samples.dtype)
    if samples.dtype.kind != "f":
        return
    peak = float(np.abs(samples).max(initial=0))
    if not np.isfinite(peak):
        raise MixvoxError("the samples include NaN or infinity")
    if peak > MAX_PEAK:
        raise MixvoxError(f"float samples have full scale 1, but the peak is {peak:.0f}; divide them by their scale")


def check_sample_format(dtype: np.dtype[np.generic]) -> None:
    if dtype.kind != "f" and not (dtype.kind == "i" and dtype.itemsize in (2, 4)):
        raise MixvoxError(f"the full scale of {dtype} samples is unknown; convert them to float, int16 or int32")


def reshape_to_2d(samples: ArrayLike) -> Array:
    """Return `samples` with shape (frames, channels) and the same dtype. Raise `MixvoxError` for an invalid shape."""
    array = np.asarray(samples)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not array.shape[1]:
        raise MixvoxError(f"samples must have shape (frames,) or (frames, channels), not {array.shape}")
    if array.shape[1] > MAX_CHANNELS:
        raise MixvoxError(
            f"shape {array.shape} means {array.shape[1]} channels, over the limit of {MAX_CHANNELS}; "
            "transpose a (channels, frames) array"
        )
    return array


def mix_to_mono(samples: Float32) -> Float32:
    """Return the mean of the channels, after inverting any that correlates negatively with the loudest one.

    Without the inversion, channels of opposite polarity would cancel.
    """
    correlations = samples.T @ samples
    signs = np.where(correlations[correlations.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
    return np.asarray((samples * signs).mean(axis=1), np.float32)


def check_output_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    """Return `dtype` as a NumPy dtype, or raise `MixvoxError` if samples cannot be decoded to it."""
    output_dtype = np.dtype(dtype)
    if output_dtype not in (np.float32, np.float64, np.int16, np.int32):
        raise MixvoxError(f"dtype must be float32, float64, int16 or int32, not {output_dtype}")
    return output_dtype
