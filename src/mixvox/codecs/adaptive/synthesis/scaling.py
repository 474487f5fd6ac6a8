"""Conversions from stored levels and fixed-point values to the linear factors that synthesis applies.

Normative (within a tolerance).
"""

import math

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int32
from mixvox.codecs.adaptive.bitstream.packet_header import PACKET_ATTENUATIONS
from mixvox.codecs.adaptive.bitstream.payload_header import (
    ATTENUATION_UNITS_PER_OCTAVE,
    HEADROOM_UNITS_PER_OCTAVE,
    MAX_LOG_LEVEL,
)
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.kernels.compiler.jit import compile_inlined
from mixvox.kernels.elementary import approximate_exp2
from mixvox.kernels.integer_layers import Q8_ONE

Q8_TO_FLOAT = f32(1 / Q8_ONE)
MAX_LOG_GAIN = 8  # a gain that a network outputs as a logarithm is clamped to this many octaves either side of 1


def compute_gains(attenuations: Int32, hop: int) -> Float32:
    """Return, for each of `attenuations`, the factor from the networks' scale to MDCT coefficients with `hop` bins.

    The factor √(hop / BIN_COUNT) gives a sound the same values on the networks' scale at every sample rate.
    """
    reference_levels = np.exp2(MAX_LOG_LEVEL - attenuations / ATTENUATION_UNITS_PER_OCTAVE)
    return np.asarray(reference_levels * math.sqrt(hop / BIN_COUNT), np.float32)


def compute_packet_gains(hop: int) -> Float32:
    """Return the result of `compute_gains` for each of PACKET_ATTENUATIONS."""
    return compute_gains(ATTENUATION_UNITS_PER_OCTAVE * (MAX_LOG_LEVEL + np.array(PACKET_ATTENUATIONS, np.int32)), hop)


def clip_to_peak(samples: Float32, headroom: int) -> None:
    """Clip `samples` in place to the original's peak amplitude, which `headroom` stores.

    This can only reduce the error, and it restores the flat tops of a recording that was clipped.
    """
    peak = float(2.0 ** (MAX_LOG_LEVEL - headroom / HEADROOM_UNITS_PER_OCTAVE))
    samples.clip(-peak, peak, out=samples)


@compile_inlined
def compute_correction_weight(log_step_reduction: np.float32) -> np.float32:
    """Return the weight, from 0 to 1, of a network's perceptual correction at a `log_step_reduction` in Q8.

    At steps finer than the hyper-decoder chose, such corrections only add error, so they shrink with the step.
    """
    return approximate_exp2(-Q8_TO_FLOAT * max(log_step_reduction, f32(0)))
