"""The constrained-entropy quantiser (Ozerov and Kleijn, eq. 4-6): a uniform step, and range coding under Gaussians.

The `ar-klt` and `mlt` codecs store these codes. `search.step` finds the step at which they fill a byte budget.

Normative (bit-exact).
"""

import math

import numpy as np

from mixvox.arrays import Float64, UInt8
from mixvox.entropy import range_coder
from mixvox.entropy.gaussian import MAX_BYTES_PER_INDEX, decode_index, encode_index
from mixvox.errors import MixvoxError
from mixvox.kernels.compiler.jit import compile_strict

MAX_INDEX = 1 << 60

_MAX_TERMINATION_BYTES = 8


def encode(values: Float64, deviations: Float64, step: float) -> bytes:
    """Round `values` to multiples of `step`, and code them under zero-mean Gaussians.

    `deviations` are the standard deviations of the Gaussians, and broadcast to the shape of `values`.
    """
    flat_deviations = _check_and_flatten(np.broadcast_to(deviations, values.shape), step)
    if not (peak := np.abs(values).max(initial=0)) <= MAX_INDEX * step:
        raise MixvoxError(f"values must be finite and within 2^60 steps of zero: got {peak:g} with step={step:g}")
    buffer = np.empty(MAX_BYTES_PER_INDEX * values.size + _MAX_TERMINATION_BYTES, np.uint8)
    size = _encode_values(np.array(values, np.float64).reshape(-1), flat_deviations, float(step), buffer)
    return buffer[:size].tobytes()


def decode(data: bytes, deviations: Float64, step: float) -> Float64:
    """Return one value for each of `deviations`, in the same shape. Any `data` is valid."""
    buffer = np.frombuffer(data, np.uint8).copy()
    return _decode_values(buffer, _check_and_flatten(deviations, step), float(step)).reshape(deviations.shape)


def _check_and_flatten(deviations: Float64, step: float) -> Float64:
    """Check `step` and `deviations`, and return a one-dimensional copy of `deviations`."""
    if not 0 < step < math.inf:
        raise MixvoxError(f"step must be positive and finite, not {step}")
    if not np.all(deviations >= 0):
        raise MixvoxError(f"deviations must not be negative or NaN: got {np.min(deviations):g}")
    return np.array(deviations, np.float64).reshape(-1)


@compile_strict
def _encode_values(values: Float64, deviations: Float64, step: float, buffer: UInt8) -> int:
    """Write the stream to `buffer`, and return its size in bytes."""
    state = range_coder.start_encoder()
    for n in range(len(values)):
        encode_index(state, buffer, int(np.rint(values[n] / step)), 0.0, deviations[n] / step)
    return range_coder.finish_encoder(state, buffer)


@compile_strict
def _decode_values(buffer: UInt8, deviations: Float64, step: float) -> Float64:
    state, values = range_coder.start_decoder(buffer), np.empty(len(deviations))
    for n in range(len(values)):
        values[n] = decode_index(state, buffer, 0.0, deviations[n] / step) * step
    return values
