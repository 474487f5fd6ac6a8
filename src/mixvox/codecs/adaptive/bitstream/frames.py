"""The core band's symbols for a sequence of frames, and the conditioning inputs that several networks share.

Normative (bit-exact).
"""

from typing import NamedTuple, Self

import numpy as np

from mixvox.arrays import Float32, Int16, Int32
from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_COUNT, KNOT_COUNT, Widths
from mixvox.kernels.compiler.jit import compile_inlined
from mixvox.kernels.integer_layers import Q8_ONE

# The entropy models clamp an index to this magnitude before they use it as context, so that no sum overflows.
MAX_CONTEXT_MAGNITUDE = 1 << 19


class Frames(NamedTuple):
    """Each array has one row for each frame, and row 0 is the first frame of a slice."""

    bin_count: int  # the core band's bins that lie under the Nyquist frequency; the indices of the others are 0
    rate_parameters: Int32  # in Q8

    # The symbols, which the encoder writes and the decoder reads.
    latents: Int32  # (frames, latent count): the quantised latents, in steps
    pitch_lags: Int32  # in samples at `spec.SAMPLE_RATE`
    indices: Float32  # (frames, BIN_COUNT): the quantisation indices of the MDCT coefficients, which are integers

    # Values in Q8 that `code_frames` derives from the symbols, both when it writes and when it reads.
    hyper_features: Int16  # the hyper-decoder's second hidden layer, followed by the dequantised latents
    log_steps: Int16  # (frames, KNOT_COUNT): the logarithm of the quantiser step at each knot
    log_step_reductions: Int16  # (frames, KNOT_COUNT): how far `log_steps` lies under the hyper-decoder's choice
    group_magnitudes: Int16  # (frames, GROUP_COUNT): log2(1 + the sum of the group's |indices|) / 4

    @classmethod
    def create_empty(cls, widths: Widths, bin_count: int, rate_parameters: Int32) -> Self:
        """Return one frame of zeros for each of `rate_parameters`."""
        frame_count = len(rate_parameters)
        return cls(
            bin_count,
            rate_parameters,
            np.zeros((frame_count, widths.latent_count), np.int32),
            np.zeros(frame_count, np.int32),
            np.zeros((frame_count, BIN_COUNT), np.float32),
            np.zeros((frame_count, widths.hyper_features + widths.latent_count), np.int16),
            np.zeros((frame_count, KNOT_COUNT), np.int16),
            np.zeros((frame_count, KNOT_COUNT), np.int16),
            np.zeros((frame_count, GROUP_COUNT), np.int16),
        )


@compile_inlined
def compute_bandwidth_conditioning(bin_count: int) -> int:
    """Return the networks' bandwidth input in Q8: 0 at sample rates from 16 kHz upwards, and 1 at 8 kHz."""
    return 2 * Q8_ONE * (BIN_COUNT - bin_count) // BIN_COUNT


@compile_inlined
def normalize_lag(lag: int) -> int:
    """Return the networks' pitch input in Q8, which is `lag` / 64 − 2."""
    return lag * Q8_ONE // 64 - 2 * Q8_ONE
