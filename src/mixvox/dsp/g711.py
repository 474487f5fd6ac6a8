"""The value of each code of G.711's two companding laws, as a 16-bit sample.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Array, Float32

_CODES = np.arange(256)
_SIGN_BIT = 0x80  # set for a positive value
MULAW_NEGATIVE_ZERO = 0x7F


def _apply_signs(magnitudes: Array) -> Float32:
    return magnitudes.astype(np.float32) * np.where(_CODES & _SIGN_BIT, np.float32(1), np.float32(-1))


def _compute_mulaw_values() -> Float32:
    segments, steps = np.divmod(~_CODES & 0x7F, 16)
    return _apply_signs(((8 * steps + 132) << segments) - 132)


def _compute_alaw_values() -> Float32:
    segments, steps = np.divmod((_CODES ^ 0x55) & 0x7F, 16)
    return _apply_signs(np.where(segments, (8 * steps + 132) << segments, 16 * steps + 8))


# These are floats, so that μ-law's two codes for zero remain distinct, as +0 and −0.
MULAW_VALUES, ALAW_VALUES = _compute_mulaw_values(), _compute_alaw_values()
