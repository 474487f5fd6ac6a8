"""Features that tell the networks where each bin lies relative to the harmonics of the frame's pitch.

`lag` is a pitch period in samples at `spec.SAMPLE_RATE`, and `k` is the index of a bin.

Normative (bit-exact).
"""

import numpy as np

from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.kernels.compiler.jit import compile_inlined
from mixvox.kernels.integer_layers import Q8_ONE

_PHASE_BITS = 16
_MAX_DETUNING = 2 * Q8_ONE


@compile_inlined
def compute_comb(lag: int, k: int) -> int:
    """Return a triangle wave over frequency, in Q8: 1 on a harmonic, and −1 midway between two harmonics."""
    return np.int16(Q8_ONE - (abs(_compute_harmonic_phase(lag, k)) >> 6))  # type: ignore[return-value]


@compile_inlined
def compute_detuning(lag: int, k: int) -> int:
    """Return the signed distance in bins from the nearest harmonic to bin `k`, in Q8 and clamped to ±2.

    That distance determines how far the harmonic's phase advances in one hop, relative to the bin's basis function.
    """
    harmonic_spacing = np.int32(2 * BIN_COUNT * Q8_ONE // lag)
    detuning = np.int32(_compute_harmonic_phase(lag, k) * harmonic_spacing) >> _PHASE_BITS
    return min(max(detuning, -_MAX_DETUNING), _MAX_DETUNING)  # type: ignore[return-value]


@compile_inlined
def _compute_harmonic_phase(lag: int, k: int) -> np.int32:
    """Return the bin's centre frequency divided by the pitch, as a signed 16-bit fraction that is 0 on a harmonic."""
    return np.int32(np.int16(np.int16(2 * k + 1) * np.int16((lag << _PHASE_BITS) // (4 * BIN_COUNT))))
