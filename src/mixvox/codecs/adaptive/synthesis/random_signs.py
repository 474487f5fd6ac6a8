"""Counter-based pseudo-random signs for noise filling.

A sign is a hash of its position, so a partial decode generates the same noise as a full one.

Normative (within a tolerance).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.kernels.compiler.jit import compile_inlined

# The counter values that each frame reserves. The first BIN_COUNT are for the time-domain noise in the frame's second
# hop, and BIN_COUNT + k is for the spectral noise of bin k.
SIGNS_PER_FRAME = 1 << 13

_FIRST_MULTIPLIER = np.uint32(0x9E3779B1)
_SECOND_MULTIPLIER = np.uint32(0x85EBCA6B)


@compile_inlined
def generate_random_sign(seed: int, frame_index: int, sign_index: int) -> np.float32:
    """Return 1 or −1, according to the top bit of a 32-bit multiplicative hash of the arguments."""
    state = np.uint32(np.uint32(seed + frame_index * SIGNS_PER_FRAME + sign_index) * _FIRST_MULTIPLIER)
    state = np.uint32(np.uint32(state ^ (state >> np.uint32(15))) * _SECOND_MULTIPLIER)
    return f32(1) if np.int32(state) >= 0 else f32(-1)
