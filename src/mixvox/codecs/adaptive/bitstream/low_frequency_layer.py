"""The symbols of an optional layer for loud rumble, hum or a DC offset under 100 Hz.

In frames of 20 ms, the quantisation error of such a sound leaks upwards into the speech. An encoder may therefore code
it first, with an MDCT that is 16 times as long, and subtract it from the signal. Most blocks do not have this layer.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32, Int16
from mixvox.codecs.adaptive.bitstream.frames import MAX_CONTEXT_MAGNITUDE
from mixvox.entropy import range_coder
from mixvox.entropy.tables import MAX_BYTES_PER_VALUE, Coder, code_value
from mixvox.kernels.compiler.jit import compile_strict
from mixvox.kernels.integer_layers import Q8_ONE, compute_log2_q8
from mixvox.units import ceil_div

LOW_FREQUENCY_HOP_FACTOR = 16  # the layer's hop divided by the codec's ordinary hop
LOW_FREQUENCY_BIN_COUNT = 64  # the layer's bins under 100 Hz, which are the only ones that it codes

_INDEX_SHAPE = 0  # the Laplacian shape of `entropy.tables`


class LowFrequencyLayer(NamedTuple):
    """The layer as a payload stores it. The default value means that the block has no such layer."""

    stream: bytes = b""  # the range-coded indices
    attenuation: int = 0  # gives the quantiser step, on the same scale as a frame's reference level


def write_low_frequency_indices(value_table: Int16, indices: Float32) -> bytes:
    """Return the stream for `indices`, which has the shape (long frames, LOW_FREQUENCY_BIN_COUNT)."""
    coder = Coder(False, range_coder.start_encoder(), np.empty(MAX_BYTES_PER_VALUE * indices.size, np.uint8))
    _code_indices(coder, value_table, indices)
    return coder.buffer[: range_coder.finish_encoder(coder.state, coder.buffer)].tobytes()


def read_low_frequency_indices(value_table: Int16, stream: bytes, frame_count: int) -> Float32:
    """Return the (long frames, LOW_FREQUENCY_BIN_COUNT) indices of a block that has `frame_count` ordinary frames."""
    long_frame_count = ceil_div(frame_count - 1, LOW_FREQUENCY_HOP_FACTOR) + 1
    indices = np.zeros((long_frame_count, LOW_FREQUENCY_BIN_COUNT), np.float32)
    data = np.frombuffer(bytearray(stream), np.uint8)
    _code_indices(Coder(True, range_coder.start_decoder(data), data), value_table, indices)
    return indices


@compile_strict
def _code_indices(coder: Coder, value_table: Int16, indices: Float32) -> None:
    """Write or read `indices`.

    An index's scale is a weighted mean of two magnitudes, each in sixteenths of a step: a running average of the same
    bin in earlier frames, and that of the bin below it.
    """
    averages = np.zeros(LOW_FREQUENCY_BIN_COUNT, np.int64)
    for t in range(len(indices)):
        magnitude = 16  # that of the latest index; one step is assumed below bin 0
        for k in range(LOW_FREQUENCY_BIN_COUNT):
            average = averages[k] if t else magnitude
            log_scale = compute_log2_q8(2 + (3 * average + magnitude) // 4) - 4 * Q8_ONE
            indices[t, k] = index = code_value(coder, value_table, log_scale, _INDEX_SHAPE, int(indices[t, k]))
            magnitude = 16 * min(abs(index), MAX_CONTEXT_MAGNITUDE)
            averages[k] = (2 * average + magnitude) // 3 if t else magnitude
