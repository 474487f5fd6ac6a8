"""The range decoder of one payload, bundled into one argument for the kernels.

Normative (bit-exact).
"""

from typing import NamedTuple, Self

import numpy as np

from mixvox.arrays import Int64, UInt8
from mixvox.entropy import range_coder


class RangeDecoder(NamedTuple):
    """The two arguments that the decoding functions of `entropy.range_coder` take."""

    state: Int64
    buffer: UInt8

    @classmethod
    def from_payload(cls, payload: bytes) -> Self:
        buffer = np.frombuffer(payload, np.uint8).copy()  # Numba would compile every kernel again for a read-only array
        return cls(range_coder.start_decoder(buffer), buffer)
