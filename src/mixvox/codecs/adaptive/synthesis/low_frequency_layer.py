"""Synthesis of the low-frequency layer, which is a uniform dequantiser followed by a long inverse MDCT.

Normative (within a tolerance).
"""

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.bitstream.low_frequency_layer import LOW_FREQUENCY_BIN_COUNT, LOW_FREQUENCY_HOP_FACTOR
from mixvox.codecs.adaptive.synthesis.scaling import compute_gains
from mixvox.dsp import mdct
from mixvox.units import ceil_div


def add_low_frequency_layer(indices: Float32, attenuation: int, hop_range: range, hops: Float32) -> None:
    """Add the layer's signal to `hops`, which has a row of samples for each ordinary hop in `hop_range`.

    `indices` holds all the long frames of the block, and only those that overlap `hop_range` are transformed.
    """
    hop = hops.shape[1]
    first_long_frame, hop_offset = divmod(hop_range.start, LOW_FREQUENCY_HOP_FACTOR)
    stop_long_frame = ceil_div(hop_range.stop, LOW_FREQUENCY_HOP_FACTOR) + 1
    step = float(compute_gains(np.array(attenuation), hop))
    layer_hops = synthesize_low_frequency_layer(indices[first_long_frame:stop_long_frame], step, hop)
    hops += layer_hops[hop_offset:][: len(hops)]


def synthesize_low_frequency_layer(indices: Float32, step: float, hop: int) -> Float32:
    """Return the signal between the centres of the first and last long frames of `indices`, in rows of `hop`."""
    coefficients = np.zeros((len(indices), LOW_FREQUENCY_HOP_FACTOR * hop), np.float32)
    coefficients[:, :LOW_FREQUENCY_BIN_COUNT] = indices * np.float32(step)
    return mdct.compute_signal_imdct(coefficients, coefficients.size).reshape(-1, hop)
