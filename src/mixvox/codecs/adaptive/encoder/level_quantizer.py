"""Quantisation of reference levels to the attenuations that a payload header stores."""

import numpy as np

from mixvox.arrays import Array, Int32
from mixvox.codecs.adaptive.bitstream.payload_header import ATTENUATION_UNITS_PER_OCTAVE, MAX_ATTENUATION, MAX_LOG_LEVEL


def quantize_levels(levels: Array) -> Int32:
    """Return the nearest valid attenuation to each of `levels`, which are RMS values relative to full scale."""
    attenuations = np.rint(ATTENUATION_UNITS_PER_OCTAVE * (MAX_LOG_LEVEL - np.log2(levels)))
    return np.asarray(attenuations.clip(0, MAX_ATTENUATION), np.int32)
