"""The header of a packet, which is range-coded at the start of the packet's only slice.

A packet may carry in-band forward error correction (FEC): the previous packet's frames, coded again at a lower rate
parameter. docs/formats/adaptive-packets.md specifies the format.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Int32
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams, get_slice_coder
from mixvox.codecs.adaptive.model import ProbabilityTables
from mixvox.entropy.tables import code_bypass_bits, code_flag, code_value_with_mean
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.integer_layers import Q8_ONE

_ATTENUATION_BITS = 4
_FEC_OFFSET_BITS = 3
_FEC_OFFSET_STEP = Q8_ONE >> _FEC_OFFSET_BITS
_MIN_RATE_PARAMETER, _MAX_RATE_PARAMETER, _RATE_PARAMETER_STEP = -3 * Q8_ONE, 6 * Q8_ONE, Q8_ONE // 32

# The values that the header's fields can store.
PACKET_ATTENUATIONS = range(1 << _ATTENUATION_BITS)
PACKET_RATE_PARAMETERS = range(_MIN_RATE_PARAMETER, _MAX_RATE_PARAMETER + 1, _RATE_PARAMETER_STEP)
FEC_RATE_OFFSETS = range(0, Q8_ONE + 1, _FEC_OFFSET_STEP)

# The fields' distributions, in Q8. That of the rate parameter counts multiples of _RATE_PARAMETER_STEP.
_HAS_AUDIO_LOGIT = 6 * Q8_ONE
_HAS_FEC_LOGIT = -Q8_ONE
_RATE_MEAN, _RATE_LOG_SCALE, _RATE_SHAPE_INDEX = -8 * Q8_ONE, 9 * Q8_ONE // 2, 2


class PacketHeader(NamedTuple):
    """The values that apply to all the frames of a packet."""

    has_audio: bool = False  # a packet without audio is concealed, like a lost packet
    attenuation: int = 0  # the reference level, in octaves under full scale
    rate_parameter: int = 0
    fec_rate_offset: int = 0  # how far the FEC frames' rate parameter lies under `rate_parameter`; 0 if there are none

    def build_rate_parameters(self, frame_count: int) -> Int32:
        """Return the rate parameters of `frame_count` FEC frames, if there are any, then of as many primary frames."""
        fec_parameters = [self.rate_parameter - self.fec_rate_offset] * frame_count if self.fec_rate_offset else []
        return np.array(fec_parameters + [self.rate_parameter] * frame_count, np.int32)


def code_packet_header(streams: SliceStreams, tables: ProbabilityTables, header: PacketHeader) -> PacketHeader:
    """Write `header` or read a header, and return it. For reading, `header` must be `PacketHeader()`."""
    return PacketHeader(*_code_fields(streams, tables, *header))


@compile_nonallocating
def _code_fields(
    streams: SliceStreams,
    tables: ProbabilityTables,
    has_audio: bool,
    attenuation: int,
    rate_parameter: int,
    fec_rate_offset: int,
) -> tuple[bool, int, int, int]:
    coder = get_slice_coder(streams, 0)
    if not code_flag(coder, tables.flags, _HAS_AUDIO_LOGIT, has_audio):
        return False, 0, 0, 0
    attenuation = code_bypass_bits(coder, _ATTENUATION_BITS, attenuation)

    rate_index = rate_parameter // _RATE_PARAMETER_STEP
    rate_index = code_value_with_mean(coder, tables.values, _RATE_MEAN, _RATE_LOG_SCALE, _RATE_SHAPE_INDEX, rate_index)
    rate_parameter = min(max(rate_index * _RATE_PARAMETER_STEP, _MIN_RATE_PARAMETER), _MAX_RATE_PARAMETER)

    if code_flag(coder, tables.flags, _HAS_FEC_LOGIT, fec_rate_offset > 0):
        offset_index = code_bypass_bits(coder, _FEC_OFFSET_BITS, fec_rate_offset // _FEC_OFFSET_STEP - 1)
        fec_rate_offset = _FEC_OFFSET_STEP * (1 + offset_index)
    return True, attenuation, rate_parameter, fec_rate_offset
