"""A block of a recording: the unit that a codec encodes and that the container stores.

Normative (bit-exact).
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

GAIN_FIELD = struct.Struct("<f")
IMPLICIT_GAINS = (1, -1)  # a duplicate channel's code implies these gains; any other is stored in a GAIN_FIELD


class SampleRates(NamedTuple):
    """The two sample rates of a file, in Hz."""

    sample: int  # of the recording
    coded: int  # at which the codec represents it


class DuplicateChannel(NamedTuple):
    """A channel that equals the channel at index `source`, which is not itself a duplicate, times `gain` (−1 to 1)."""

    source: int
    gain: float


type ChannelData = bytes | DuplicateChannel | None  # a payload, a duplicate, or no data


class Block(NamedTuple):
    block_index: int
    is_last: bool
    frame_count: int
    channels: Sequence[ChannelData]
