"""The pair header, which precedes each payload except the second of a pair. Its fields are unsigned LEB128 integers.

Normative (bit-exact).
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from mixvox.codecs.adaptive.bitstream.payload_header import MAX_HEADROOM
from mixvox.entropy.varint import HeaderReader, encode_varint
from mixvox.errors import DamagedError

TICKS_PER_SECOND = 50  # segments start at multiples of 20 ms
ANGLE_STEPS = 512  # in half a turn. Rounding an angle leaves at most −50 dB of the main signal in the side signal
ANGLES = range(-ANGLE_STEPS // 2, ANGLE_STEPS // 2)
MAX_DELAY_MS = 5  # sound travels 1.7 m in this time

_MAX_FIELD_BYTES = 3
_INDEPENDENT_HEADER = b"\0"


class PairHeader(NamedTuple):
    """How two channels are transformed. With no segments, they are coded independently."""

    delay: int = 0  # the samples by which the second channel lags the first
    start_ticks: tuple[int, ...] = ()  # the start of each segment. The first is 0
    angles: tuple[int, ...] = ()  # of each segment. An angle of 0 leaves the channels as they are
    headrooms: tuple[int, int] = (0, 0)  # the peak of each channel, on the scale of the payload header's field


def compute_max_delay(sample_rate: int) -> int:
    return sample_rate * MAX_DELAY_MS // 1000


def pack_pair_header(header: PairHeader, sample_rate: int) -> bytes:
    fields = [len(header.angles)]
    if header.angles:
        fields.append(header.delay + compute_max_delay(sample_rate))
        fields += header.headrooms
        fields += (stop - start - 1 for start, stop in pairwise(header.start_ticks))
        fields += (angle - ANGLES.start for angle in header.angles)
    return b"".join(map(encode_varint, fields))


def list_channel_groups(payloads: Mapping[int, bytes]) -> list[range]:
    """Return the indices of each pair and of each independent channel, given the payloads by channel index."""
    groups: list[range] = []
    for index in sorted(payloads):
        if groups and index in groups[-1]:
            continue
        is_pair = not payloads[index].startswith(_INDEPENDENT_HEADER)
        if is_pair and index + 1 not in payloads:
            raise DamagedError(f"channel {index} starts a pair, but channel {index + 1} has no payload")
        groups.append(range(index, index + 1 + is_pair))
    return groups


def unpack_pair_header(data: bytes, sample_count: int, sample_rate: int) -> tuple[PairHeader, bytes]:
    """Return the header that starts `data` and the payload that follows it, or raise `DamagedError`."""
    reader = HeaderReader(data, "pair header", _MAX_FIELD_BYTES)
    read_field = reader.read_field
    header, max_tick = PairHeader(), sample_count * TICKS_PER_SECOND // sample_rate + 1
    segment_count = read_field("segment count", max_tick)
    if not data.startswith(_INDEPENDENT_HEADER):
        if not segment_count:
            raise DamagedError("pair header's segment count is 0; expected at least 1")
        max_delay = compute_max_delay(sample_rate)
        delay = read_field("delay", 2 * max_delay) - max_delay
        headrooms = read_field("headroom", MAX_HEADROOM), read_field("headroom", MAX_HEADROOM)
        lengths = [read_field("segment length", max_tick) + 1 for _ in range(segment_count - 1)]
        angles = [ANGLES[read_field("angle", len(ANGLES) - 1)] for _ in range(segment_count)]
        header = PairHeader(delay, tuple(accumulate(lengths, initial=0)), tuple(angles), headrooms)
    return header, reader.get_remainder()
